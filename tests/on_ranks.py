"""What test_ranks.py runs on each rank: on_ranks.py TIMEOUT FUNCTION ARGUMENT..."""

import random
import resource
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch._inductor.config
from helpers import make_updates_once, padded_logprobs, token_level_rows, whole_batch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nanotir.chat import Chat
from nanotir.data import Problem
from nanotir.errors import TrainingError
from nanotir.hardware import cores_per_rank
from nanotir.packing import micro_batches, padded
from nanotir.policy import Policy, scorer
from nanotir.policy.fsdp import whole
from nanotir.process_group import joined
from nanotir.ranks import RANK, RANKS, gather, share
from nanotir.recipes import Config
from nanotir.rl.grading import Group, Verdict
from nanotir.rl.models import Models, load_models, score_rows
from nanotir.rollout import Agent, Episode
from nanotir.run.folder import RunFolder
from nanotir.sampler import Completion
from nanotir.train import backward, train_rl

# The (length, advantage) of each row. Each is a micro-batch, and these are dealt to the ranks.
UPDATES = {
    "unequal tokens": [(90, 1.0), (5, -2.0)],
    "unequal micro-batches": [(20, 1.0), (30, -1.0), (7, 0.5)],
    "one rank without signal": [(20, 3.0), (30, 0.0), (25, 0.0), (9, 0.0)],
    "no signal": [(20, 0.0), (30, 0.0)],
}


def update(model):
    results = {}
    for name, shapes in UPDATES.items():
        rng, cfg = random.Random(0), Config(micro_batch_tokens=1, recompute_old_logprobs=True)
        rows = [
            {
                "tokens": rng.choices(range(256), k=length),
                "mask": [0, 1, *rng.choices([0, 1], k=length - 2)],
                "advantages": [advantage] * length,
                "sampler_logprobs": [-6.0] * length,
            }
            for length, advantage in shapes
        ]
        policy = Policy(model, torch.float32, 0.01, gradient_checkpointing=True)
        for row, logprobs in zip(rows, score_rows(policy, rows, cfg), strict=True):
            row["old_logprobs"] = logprobs
        stats = backward(Models(policy), rows, cfg)
        named = dict(policy.model.named_parameters())
        grads = {n: whole(w.grad).clone() for n, w in named.items() if w.grad is not None}
        norm = policy.step(1e-4, max_grad_norm=0.1)
        state = {n: whole(tensor).clone() for n, tensor in policy.state().items()}
        results[name] = {"stats": stats, "grads": grads, "norm": norm, "state": state}
        if name == "unequal tokens":
            policy.save(Path(f"export-{RANKS}"), AutoTokenizer.from_pretrained(model), [2])
            own = [t.to_local() if RANKS > 1 else t for t in policy.state().values() if t.dim()]
            held = gather(sum(tensor.numel() for tensor in own))

    policy, cfg = Policy(model, torch.bfloat16, 0, True), Config(micro_batch_tokens=1, clip_high=99)
    backward(Models(policy), [row | {"advantages": [1.0] * len(row["mask"])} for row in rows], cfg)
    grad = torch.cat([whole(weight.grad).flatten() for weight in policy.model.parameters()])
    policy.step(1e-4, 1.0)
    bfloat16 = {"grad": grad, "dtypes": {str(t.dtype) for t in policy.state().values()}}

    # Only the first row overflows, and so on two ranks only one of them meets it.
    policy = Policy(model, torch.float16, 0, True)
    norms = []
    for advantages in ([1e6, 1.0], [1.0, 1.0]):
        pairs = zip(rows, advantages, strict=True)
        changed = [row | {"advantages": [one] * len(row["mask"])} for row, one in pairs]
        backward(Models(policy), changed, cfg)
        norms.append(policy.step(1e-4, 1.0))
    float16 = {"norms": norms, "scales": gather(policy.loss_scaler.get_scale())}

    if RANK == 0:
        saved = {"updates": results, "held": held, "bfloat16": bfloat16, "float16": float16}
        torch.save(saved, f"update-{RANKS}.pt")


def compiled(model):
    """Compiled, sharded and checkpointed, the policy must still equal the plain model."""
    plain = AutoModelForCausalLM.from_pretrained(model)
    family = sys.modules[type(plain).__module__]

    def code_of_transformers():
        return [dict(vars(owner)) for owner in (family, *map(type, plain.modules()))]

    torch._inductor.config.cpp.vec_isa_ok = False  # trying out vector instructions takes long
    scorer.LOGITS_CHUNK, scorer._MAX_KEPT_LOGITS = 16, 0
    code_before = code_of_transformers()
    policy = Policy(model, torch.float32, gradient_checkpointing=True, compile=True)
    # The groups differ in their lengths and in how many branches they have.
    for seed, (group_size, reply_tokens) in enumerate([(4, 11), (6, 7), (2, 19), (10, 4)]):
        rng, rows = random.Random(seed), []
        prompt = rng.choices(range(256), k=5 + seed)
        for first in range(group_size):
            reply = [first, *rng.choices(range(256), k=reply_tokens - 1)]
            rows.append({"tokens": prompt + reply, "mask": [0] * len(prompt) + [1] * len(reply)})
        tokens, mask = (padded([row[name] for row in rows]) for name in ("tokens", "mask"))
        expected = padded_logprobs(plain, tokens, 0.7) * mask
        expected.sum().backward()
        with torch.compiler.set_stance("fail_on_recompile" if seed > 0 else "default"):
            for micro in micro_batches(rows, 999):
                logprobs, _ = policy.score(micro.batch, 0.7)
                torch.testing.assert_close(logprobs, expected[micro.indices], atol=1e-4, rtol=0)
                policy.backward(logprobs.sum())

    # Rank 1 is left over, and scores no token at all.
    (micro,) = micro_batches(rows[:1], 999)
    policy.backward(policy.score(micro.batch, 0.7)[0].sum())
    (padded_logprobs(plain, tokens[:1], 0.7) * mask[:1]).sum().backward()

    expected_grads = {name: weight.grad for name, weight in plain.named_parameters()}
    grads = {name: whole(weight.grad) for name, weight in policy.model.named_parameters()}
    torch.testing.assert_close(grads, expected_grads, atol=1e-3, rtol=1e-4)
    assert {name.partition("/")[0] for name in policy.state()} == set(expected_grads)
    for before, after in zip(code_before, code_of_transformers(), strict=True):
        assert all(after[name] is value for name, value in before.items())
    policy.save(Path("export"), AutoTokenizer.from_pretrained(model), [2])
    print("graphs:", torch._dynamo.utils.counters["stats"]["unique_graphs"])


def critic(model):
    cfg = Config(
        advantage="ppo", dtype="float32", micro_batch_tokens=1, critic_warmup=0, critic_lr=1e-3
    )
    models = load_models(Policy(model, torch.float32), model, cfg)
    episodes = [Episode(list(range(n)), [0] + [1] * (n - 1), [-6.0] * n) for n in (9, 4, 20)]
    groups = [Group(None, episodes, [Verdict(1.0), Verdict(0.0), Verdict(0.0)])]
    for step in (1, 2):
        rows = token_level_rows(models, groups, cfg)
        (stats,) = make_updates_once(models, [rows], cfg, step)
    own = [t.to_local() if RANKS > 1 else t for t in models.critic.state().values() if t.dim()]
    if RANK == 0:
        held = sum(tensor.numel() for tensor in own)
        torch.save({"rows": rows, "stats": stats, "held": held}, f"critic-{RANKS}.pt")


def load(*models):
    """Only rank 0 may read the weights, and still each rank must score as the plain model does."""
    tokens = list(range(5, 25))
    for model in models:
        plain = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        policy = Policy(model if RANK == 0 else "no such folder", torch.float32)
        torch.testing.assert_close(
            dict(policy.weights()), dict(plain.named_parameters()), atol=0, rtol=0
        )
        batch = whole_batch(tokens)
        torch.testing.assert_close(
            policy.score(batch)[0], padded_logprobs(plain, batch.tokens[None])
        )


def faults(model, refused_model):
    """Each fault arises on one rank, and every rank must take it alike."""
    with pytest.raises(ValueError, match="packed and alone"):
        Policy(refused_model, torch.float32)

    policy = Policy(model, torch.float32)
    before = {name: whole(tensor).clone() for name, tensor in policy.state().items()}
    with pytest.raises(TrainingError):
        for _ in range(3):
            policy.backward(policy.score(whole_batch([1, 2, 3]))[0].sum())
            if RANK == 1:
                next(policy.model.parameters()).grad.to_local()[0, 0] = torch.nan
            policy.step(1e-2, 1.0)
    assert all(whole(tensor).equal(before[name]) for name, tensor in policy.state().items())

    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    with pytest.raises(OSError, match="File too large"):
        policy.save(Path("export"), AutoTokenizer.from_pretrained(model), [2])


class LongTailed:
    """A scripted sampler. Lengths are log-normal: alike within a group, and capped."""

    def __init__(self, cfg, end_token):
        self.cfg, self.end_token, self.queue = cfg, end_token, []
        self.tokens, self.cache_reads = Counter(), Counter()  # by step

    def add(self, request):
        self.queue.append(request)

    def busy(self):
        return bool(self.queue)

    def step(self):
        request = self.queue.pop()
        group = request.id // self.cfg.group_size
        typical = random.Random(f"group {group}").lognormvariate(3.2, 0.8)
        length = typical * random.Random(request.seed).lognormvariate(0, 0.4)
        length = min(1 + round(length), request.max_tokens)
        self.tokens[group // self.cfg.problems_per_step] += length
        self.cache_reads[group // self.cfg.problems_per_step] += length**2 / 2
        tokens = [30] * (length - 1) + [self.end_token]
        return [Completion(request.id, tokens, [-1.0] * length)]

    def load_weights(self, weights):
        list(weights)

    def sleep(self):
        pass


def balance(model):
    """Run `train_rl` with the paper's batch, at a hundredth of its lengths."""
    cfg = Config(model=model, steps=5, problems_per_step=64, group_size=16, save_every=None)
    cfg = replace(cfg, max_response_tokens=205, overlong_buffer=0, micro_batch_tokens=8192)
    chat = Chat(model, **cfg.prompting())
    sampler = LongTailed(cfg, chat.stop_ids[0])
    problems = [Problem(f"{number}?", "1") for number in range(320)]
    with RunFolder("run", "") as log:
        log.start(cfg)
        agent = Agent(chat, sampler, None, cfg.max_response_tokens, cfg.max_calls)
        train_rl(Policy(model, torch.float32), agent, problems, {}, log, cfg)
    for name in ("tokens", "cache_reads"):
        work = torch.tensor(
            [[one[step] for step in range(5)] for one in gather(getattr(sampler, name))]
        )
        print(f"{name}: {(work.amax(0) / work.float().mean(0)).mean():.3f}")


def slow(seconds):
    def work(own):
        time.sleep(float(seconds) * RANK)
        return list(range(5))[own]

    print("all have", share(5, work), "cores", cores_per_rank())


def fail():
    gather(None)  # or rank 1 could be gone while rank 0 is still connecting
    if RANK == 1:
        raise ValueError("only this rank is broken")
    gather(None)


if __name__ == "__main__":
    timeout, function, *arguments = sys.argv[1:]
    with joined(float(timeout)):
        globals()[function](*arguments)
