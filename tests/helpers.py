"""A tiny real model, a sampler that says what it is told to, and ways to start a script."""

import json
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pyarrow.parquet
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from nanotir.chat import call_message
from nanotir.data import Problem, Trajectory
from nanotir.rollout import Agent, Episode, ToolCall, rollout
from nanotir.sampler import Completion

ROOT = Path(__file__).resolve().parent.parent
LAUNCH = [sys.executable, "-m", "accelerate.commands.launch"]
END = "<|im_end|>"
TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools[0].function.name }} in <tool_call><|im_end|>\n"
    "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_tokenizer(template=TEMPLATE):
    """A token for each byte, plus "ab" and "\\n\\n". As in a base model, eos is not end-of-turn."""
    merges = [("a", "b"), ("Ċ", "Ċ")]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", END])
    backend.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])  # not special
    backend.add_tokens(["<tool_response>", "</tool_response>"])
    eos = "<|endoftext|>"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=eos, pad_token=eos, chat_template=template
    )


def save_tiny_model(folder, kind="llama", seed=0, template=TEMPLATE, **settings):
    tokenizer = tiny_tokenizer(template)
    shape = dict(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        max_position_embeddings=2048,
        initializer_range=0.2,  # large enough that the context matters
        attention_dropout=0.5,  # which must never be applied
        tie_word_embeddings=True,
    )
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape | settings))
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=1.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def trajectory(question="Q?", box="42", gold="42"):
    messages = [
        {"role": "user", "content": question},
        call_message("", "6*7"),
        {"role": "tool", "content": "42"},
        {"role": "assistant", "content": f"\\boxed{{{box}}}"},
    ]
    return Trajectory(messages, gold)


def call_text(chat, code, prose=""):
    """A call, as a model would write it in the chat's format."""
    if chat.format == "fenced":
        return f"{prose}```python\n{code}\n```\n"
    call = json.dumps({"name": "code_interpreter", "arguments": {"code": code}})
    return f"{prose}<tool_call>\n{call}\n</tool_call>{END}"


def ids(chat, text):
    return chat.tokenizer.encode(text, add_special_tokens=False)


class ScriptedSampler:
    """Answers request i with the next turn of scripts[i]: text, or a list of token ids."""

    def __init__(self, chat, scripts):
        self.chat, self.scripts = chat, [list(script) for script in scripts]
        self.requests, self.queue, self.stops = [], [], []

    def add(self, request):
        self.requests.append((request.id, list(request.tokens)))
        self.stops.append(request.stop_strings)
        self.queue.append(request)

    def busy(self):
        return bool(self.queue)

    def step(self):
        requests, self.queue = self.queue, []
        return [self.complete(request) for request in requests]

    def pause(self):
        requests, self.queue = self.queue, []
        return [Completion(request.id, [], []) for request in requests]

    def complete(self, request):
        turn = self.scripts[request.id].pop(0)
        tokens = ids(self.chat, turn) if isinstance(turn, str) else turn
        tokens = tokens[: request.max_tokens]
        assert request.is_finished(tokens, self.chat.tokenizer) or any(
            stop in self.chat.decode(tokens) for stop in request.stop_strings
        )
        return Completion(request.id, tokens, [-1.0] * len(tokens))


def play(chat, sandbox, *scripts, max_tokens=2000, max_calls=3, notice=""):
    """Play the scripts with the real sandbox. Each must end as it would alone."""
    sampler = ScriptedSampler(chat, scripts)
    agent = Agent(chat, sampler, sandbox, max_tokens, max_calls, budget_notice=notice)
    episodes = rollout(agent, ["Q?"] * len(scripts), seed=0)
    for script, episode in zip(scripts, episodes, strict=True):
        alone = replace(agent, sampler=ScriptedSampler(chat, [script]))
        assert rollout(alone, ["Q?"], seed=0) == [episode]
    return episodes, sampler


def drain(sampler, *requests):
    for request in requests:
        sampler.add(request)
    done = []
    while sampler.busy():
        done += sampler.step()
    return sorted(done, key=lambda completion: completion.id)


def padded_logprobs(model, tokens, temperature=1.0):
    """Each token's log-prob by transformers alone, with no packing. (B, T) -> (B, T)."""
    logprobs = (model(tokens).logits.float() / temperature).log_softmax(dim=-1)
    scores = logprobs[:, :-1].gather(dim=-1, index=tokens[:, 1:, None])[:, :, 0]
    return torch.nn.functional.pad(scores, (1, 0))  # nothing predicts the first token


def plain_logprobs(model, tokens, temperature=1.0):
    """The log-probs of tokens[1:], for one sequence."""
    row = torch.tensor([tokens], device=model.device)
    return padded_logprobs(model, row, temperature)[0, 1:].cpu()


def batch_of(sequences):
    """Pack pairs of tokens and mask into one batch."""
    from nanotir.packing import make_batch  # not at the top: a `Job` must set its rank first

    return make_batch([{"tokens": tokens, "mask": mask} for tokens, mask in sequences])


def whole_batch(tokens):
    return batch_of([(tokens, [1] * len(tokens))])


def train_once(policy, lr=1e-2):
    """Take one real update, which makes a fixed sequence more likely."""
    logprobs, _ = policy.score(whole_batch(list(range(20, 40))))
    policy.backward(-logprobs.mean())
    policy.step(lr=lr, max_grad_norm=1.0)


def majority(answers, gold):
    """The maj@k of replies that box these answers. None boxes nothing."""
    from nanotir.recipes import Config  # not at the top, for the same reason
    from nanotir.rl.evaluation import _vote
    from nanotir.rl.grading import Group, judge

    problem = Problem("Q?", gold)
    episodes = [Episode(reply=f"\\boxed{{{answer}}}" if answer else "") for answer in answers]
    return _vote(
        Group(problem, episodes, [judge(problem, one, None) for one in episodes]), Config()
    )


def make_updates_once(models, minibatches, cfg, step=1):
    """Put minibatches through train.py's `make_updates`, and return the stats of each."""
    from nanotir.run.progress import Updates  # not at the top, for the same reason
    from nanotir.train import make_updates

    updates = Updates(step, todo=list(minibatches), done=[])
    make_updates(models, updates, cfg)
    return updates.done


def token_level_rows(models, groups, cfg):
    """The rows of graded groups, with the advantages of PPO or Reinforce++."""
    from nanotir.train import make_row, reward_table, reward_terms
    from nanotir.variants.ppo import add_token_advantages  # not at the top, for the same reason

    cfg = replace(cfg, group_size=len(groups[0].episodes))
    for group in groups:
        group.reward_terms = [reward_terms(*pair, cfg) for pair in group.judged]
    rows = [make_row(episode, cfg) for group in groups for episode in group.episodes]
    add_token_advantages(models, rows, reward_table(groups, 1, cfg), cfg)
    return rows


def assert_matches(model, request, completion, tolerance=1e-4):
    assert gap(model, request, completion) < tolerance


def gap(model, request, completion):
    """The largest difference between the sampler's log-probs and those of `model`."""
    plain = plain_logprobs(model, request.tokens + completion.tokens, request.temperature or 1.0)
    return (plain[-len(completion.tokens) :] - torch.tensor(completion.logprobs)).abs().max()


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def data_flags(folder, letters, trajectories):
    """Write a problem for each letter, five to train on and the rest to score. Return the flags."""
    problems = [{"question": f"{letter}?", "answer": 42} for letter in letters]
    flags = ["--problems", write_jsonl(folder / "problems.jsonl", problems[:5])]
    flags += ["--eval-problems", write_jsonl(folder / "eval-problems.jsonl", problems[5:])]
    rows = [vars(one) for one in trajectories]
    return [*flags, "--trajectories", write_jsonl(folder / "trajectories.jsonl", rows)]


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def run_script(script, *flags, cwd):
    command = [sys.executable, str(ROOT / script), *map(str, flags)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


# Scripts are forked from a server that has done the slow imports.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    "tyro torch.distributed.fsdp torch.distributed.checkpoint torch._dynamo "
    "transformers.models.llama.modeling_llama transformers.models.auto.modeling_auto "
    "transformers.models.auto.tokenization_auto".split()
)


def _be_a_rank(argv, environment, cwd):
    os.environ.update(environment)
    os.chdir(cwd)
    with open(f"rank-{os.environ['RANK']}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(1)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


class Job:
    """A script on one or more real CPU ranks, given the variables that a launcher sets."""

    def __init__(self, script, *flags, cwd, ranks=1):
        with socket.create_server(("127.0.0.1", 0)) as free:
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        self.cwd, self.ranks = Path(cwd), []
        for rank in map(str, range(ranks)):
            own = shared | {"RANK": rank, "LOCAL_RANK": rank, "CUDA_VISIBLE_DEVICES": ""}
            arguments = [str(ROOT / script), *map(str, flags)], own, cwd
            self.ranks.append(_FORKS.Process(target=_be_a_rank, args=arguments, daemon=True))
            self.ranks[-1].start()

    def output(self):
        return "".join(file.read_text() for file in sorted(self.cwd.glob("rank-*.log")))

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert self.ranks[0].is_alive() and time.monotonic() < deadline, self.output()
            time.sleep(0.001)

    def freeze_when(self, condition):
        """Leave rank 0 suspended at a moment that may be too brief to act on."""
        rank = psutil.Process(self.ranks[0].pid)
        while True:
            self.wait_until(condition)
            rank.suspend()
            self.wait_until(lambda: rank.status() == psutil.STATUS_STOPPED)
            if condition():
                return
            rank.resume()

    def finish(self, status=0):
        for rank in self.ranks:
            rank.join(180)
            rank.kill()
        assert [rank.exitcode for rank in self.ranks] == [status] * len(self.ranks), self.output()
        return self.output()


ASKS = "{% if tools %}{{ tools | tojson }} in <tool_call>\n{% endif %}"
XML_CALL = (
    "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)


def chatml(head="", call="", opening="", each=""):
    return (
        head
        + "{% for m in messages %}"
        + each
        + "<|im_start|>{{ m.role }}\n{{ m.content }}"
        + "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
        + call
        + "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
        + opening
        + "{{ '' }}"
    )


def random_episode(length, seed=0, vocabulary=200):
    torch.manual_seed(seed)
    mask = torch.rand(length) < 0.7
    mask[:2] = torch.tensor([False, True])
    tokens = torch.randint(vocabulary, (length,)).tolist()
    logprobs = (-torch.rand(length) * mask).tolist()
    calls = [ToolCall("So", "6*7", "42", True, arguments={"tokens": [1, 2.0]})]
    return Episode(tokens, mask.int().tolist(), logprobs, 1, calls, "reply", "answer")


def take_weighted_step(policy, weight=1.0):
    logprobs, _ = policy.score(whole_batch(list(range(20, 40))))
    policy.backward(weight * logprobs.mean())
    return policy.step(lr=1e-3, max_grad_norm=1.0)


def loss_scale(policy):
    return policy.loss_scaler.get_scale()


def episode_that_ran(*programs):
    return Episode(calls=[ToolCall("", code, "", ok=True) for code in programs], reply="Done.")


STDIN_TESTS = {"inputs": ["1\n"], "outputs": ["2\n"]}


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return str(path)


def verl_row(source, question, truth):
    return {
        "data_source": source,
        "prompt": [{"role": "user", "content": question}],
        "ability": "any",
        "reward_model": {"ground_truth": truth, "style": "rule"},
    }


# From its third step on, the reward function does what the file `trouble` says.
TROUBLED_REWARD = """
import os, pathlib, signal, sys, time

def score(problem, episode):
    trouble, metrics = pathlib.Path("trouble"), pathlib.Path("run/metrics.jsonl")
    if trouble.exists() and metrics.exists() and metrics.read_text().count("\\n") >= 2:
        return eval(trouble.read_text())
    return episode.tokens[-1] % 2 == 0
"""


def assert_same_model(run, other):
    weights = (load_file(folder / "model" / "model.safetensors") for folder in (run, other))
    torch.testing.assert_close(*weights, atol=1e-6, rtol=0)


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".html"]
    return {file: file.read_bytes() for file in files}


def gradient(policy):
    flat = torch.cat([weight.grad.flatten() for weight in policy.model.parameters()])
    policy.model.zero_grad()
    return flat


SCRIPT_TOOLS = """
import asyncio, sqlite3, time
from typing import TypedDict

DATABASE = sqlite3.connect(":memory:")
THREE_AT_A_TIME = asyncio.Semaphore(3)
ALL_HERE = asyncio.Barrier(24)
scratch = None

def tool(function):
    function.__doc__ = "Work.\\n\\nArgs:\\n    n (int): A number."
    return function

@tool
def query(n: int):
    return DATABASE.execute("select ?", [n]).fetchone()[0]

@tool
async def query_async(n: int):
    return query(n)

@tool
def unsafe(n: int):
    global scratch
    scratch = n
    time.sleep(0.05)  # 24 of these take longer than the timeout
    return scratch

@tool
async def limited(n: int):
    async with THREE_AT_A_TIME:
        return await asyncio.sleep(0.01, n)

@tool
async def meet(n: int):
    await ALL_HERE.wait()
    return n

@tool
def own_loop(n: int):
    return asyncio.run(asyncio.sleep(0, n))

@tool
def blocked(n: int):
    time.sleep(3600)

@tool
async def blocks_the_loop(n: int):
    time.sleep(3600)

@tool
async def spins(n: int):
    while True: pass

@tool
async def waits(n: int):
    await asyncio.to_thread(time.sleep, 3600)

class Size(TypedDict):
    rows: int
    columns: int

@tool
def cells(n: list[Size]):
    return sum(size["rows"] * size["columns"] for size in n)

@tool
def echo(n: str | list[str] = "nothing"):
    return repr(n)
"""

QUESTION = {"role": "user", "content": "How many?"}


def says(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def prints(text):
    return {"role": "tool", "content": text}
