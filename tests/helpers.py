"""A tiny real model, and a sampler that says what it is told to."""

import json
import subprocess
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rollout import Agent, rollout
from sampler import Completion

ROOT = Path(__file__).resolve().parent.parent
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
        self.requests, self.queue = [], []

    def add(self, request):
        self.requests.append((request.id, list(request.tokens)))
        self.queue.append(request)

    def busy(self):
        return bool(self.queue)

    def step(self):
        requests, self.queue = self.queue, []
        return [self.complete(request) for request in requests]

    def complete(self, request):
        turn = self.scripts[request.id].pop(0)
        tokens = ids(self.chat, turn) if isinstance(turn, str) else turn
        if len(tokens) > request.max_tokens:
            tokens, finish = tokens[: request.max_tokens], "length"
        elif tokens[-1] in request.stop_ids:
            finish = "stop_id"
        else:
            assert any(stop in self.chat.decode(tokens) for stop in request.stop_strings)
            finish = "stop_string"
        return Completion(request.id, tokens, [-1.0] * len(tokens), finish)


def play(chat, sandbox, *scripts, max_tokens=2000, max_calls=3):
    """Roll the scripts out through the real loop and the real sandbox."""
    sampler = ScriptedSampler(chat, scripts)
    agent = Agent(chat, sampler, sandbox, max_tokens, max_calls)
    return rollout(agent, ["Q?"] * len(scripts), seed=0), sampler


def drain(sampler, *requests):
    for request in requests:
        sampler.add(request)
    done = []
    while sampler.busy():
        done += sampler.step()
    return sorted(done, key=lambda completion: completion.id)


def plain_logprobs(model, tokens, temperature=1.0):
    """Log-probs of tokens[1:], from an ordinary forward pass over that one sequence."""
    row = torch.tensor([tokens])
    logprobs = (model(row).logits[0, :-1] / temperature).log_softmax(-1)
    return logprobs.gather(1, row[0, 1:, None])[:, 0]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def run_script(script, *flags, cwd):
    command = [sys.executable, str(ROOT / script), *map(str, flags)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)
