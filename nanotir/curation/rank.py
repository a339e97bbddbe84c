"""`curate.py rank`: how good is a trajectory?

A process reward model (PRM) judges every step, not only the answer. In the interface of
ReasonFlux-PRM, each step ends with a separator token, and at that token the model gives two logits,
for "bad" and "good". A trajectory's score is the mean probability of "good".
"""

import argparse
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from tqdm import tqdm
from transformers import AutoTokenizer, Qwen2Model, Qwen2PreTrainedModel

from nanotir.chat import PYTHON
from nanotir.console import report_selection
from nanotir.curation.inputs import as_row, right_trajectories
from nanotir.curation.sweep import write_rows
from nanotir.hardware import best_device, compute_dtype
from nanotir.ranks import share
from nanotir.recipes import Config

HEURISTIC = "words of reasoning per call, up to 100, times the share of calls with no error"

_Message = dict[str, Any]
_ENOUGH_WORDS = 100
_ERROR_LINE = re.compile(r"^(\w*(Error|Exception)\b|Bad arguments for )", re.MULTILINE)
_BLANK_LINE = re.compile(r"\n\s*\n")
_SEPARATOR = "<extra_0>"


def rank(args: argparse.Namespace, cfg: Config) -> None:
    """Score the correct trajectories, and write the --top best with their scores."""
    trajectories, dropped = right_trajectories(args.trajectories, args.limit, cfg)
    scorer = _load_scorer(args, cfg)

    def score_share(rank_slice: slice) -> list[float | None]:
        progress = tqdm(trajectories[rank_slice], leave=False, delay=2)
        return [scorer(trajectory.messages) for trajectory in progress]

    scores = share(len(trajectories), score_share)
    rows = []
    for trajectory, score in zip(trajectories, scores, strict=True):
        if score is None:
            dropped["too long for the PRM"] += 1
        else:
            rows.append(as_row(trajectory) | {"score": score})

    rows.sort(key=lambda row: -row["score"])
    best = rows[: args.top]
    if len(rows) > len(best):
        dropped["below the top"] = len(rows) - len(best)
    report_selection(f"Trajectories in {args.trajectories}", len(best), dropped)
    write_rows(args.out, best)


def _load_scorer(args: argparse.Namespace, cfg: Config) -> Callable[[list[_Message]], float | None]:
    """Return the function that scores a trajectory's messages: a PRM, or else the heuristic."""
    if not args.prm:
        print(f"Ranking by a heuristic, not a reward model: {HEURISTIC}")
        return heuristic_score
    print(f"Ranking by {args.prm}")
    return ProcessRewardModel(args.prm, compute_dtype(cfg.dtype)).score


def heuristic_score(messages: list[_Message]) -> float:
    """Score a trajectory from 0 to 1 with no model, by the rule that `HEURISTIC` states.

    It cannot judge the reasoning. It prefers what the paper does: think first, then call well.
    """
    outputs = [message["content"] for message in messages if message["role"] == "tool"]
    replies = [message["content"] for message in messages if message["role"] == "assistant"]
    calls = len(outputs)
    if calls == 0:
        return 0.0
    words = sum(len(reply.split()) for reply in replies)
    reasoning = min(words / calls, _ENOUGH_WORDS) / _ENOUGH_WORDS
    clean_calls = sum(not _ERROR_LINE.search(output) for output in outputs)
    return reasoning * clean_calls / calls


class _Network(Qwen2PreTrainedModel):
    """Qwen2 with the PRMs' head. The code that ships with them fails under transformers 5."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.model = Qwen2Model(config)
        self.score = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))
        self.post_init()


class ProcessRewardModel:
    """ReasonFlux-PRM, Qwen2.5-Math-PRM or their like, loaded from a Hub id or a folder."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        separator_ids = self._tokenizer.encode(_SEPARATOR, add_special_tokens=False)
        if len(separator_ids) != 1:
            raise ValueError(f"{name} has no token {_SEPARATOR}. Use a PRM like ReasonFlux-PRM.")
        self._separator_id = separator_ids[0]

        loaded: Any = _Network.from_pretrained(name, dtype=dtype, output_loading_info=True)
        model, report = loaded
        if missing := report["missing_keys"]:
            raise ValueError(f"{name} has no weight {min(missing)}. Use a PRM like ReasonFlux-PRM.")
        self._model = model.to(best_device()).eval()

    @torch.no_grad()
    def score(self, messages: list[_Message]) -> float | None:
        """Return the mean probability that a step is good, or None if the text is too long."""
        text = self._tokenizer.apply_chat_template(_question_and_steps(messages), tokenize=False)
        tokens = self._tokenizer.encode(text, add_special_tokens=False, return_tensors="pt")
        if tokens.shape[1] > self._model.config.max_position_embeddings:  # they are (1, T)
            return None

        tokens = tokens.to(best_device())
        states = self._model.model(input_ids=tokens, use_cache=False).last_hidden_state
        logits = self._model.score(states[tokens == self._separator_id])  # (steps, 2): bad, good
        if not logits.isfinite().all():  # NaN would be sorted anywhere
            raise ValueError("--prm gives scores that are not numbers. Pass --dtype float32.")
        p_good = logits.float().softmax(dim=-1)[:, 1]  # (steps,)
        return p_good.mean().item()


def _question_and_steps(messages: list[_Message]) -> list[_Message]:
    """Return the chat that a PRM reads: the question, then all that follows it as one reply.

    Each paragraph of the reply is a step, and ends with the separator.
    """
    roles = [message["role"] for message in messages]
    question_index = roles.index("user")
    question = messages[question_index]["content"]
    solution = "\n\n".join(_as_text(message) for message in messages[question_index + 1 :])

    # A separator that is in the text already would count as the end of a step.
    question = question.replace(_SEPARATOR, "")
    solution = solution.replace(_SEPARATOR, "")

    steps = _BLANK_LINE.split(solution.strip())
    reply = "".join(step.strip() + _SEPARATOR for step in steps)
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


def _as_text(message: _Message) -> str:
    """Write a message as plain text, with its calls or its tool output in Markdown fences."""
    if message["role"] == "tool":
        return f"```output\n{message['content']}\n```"
    parts = [message["content"]]
    for call in message.get("tool_calls", ()):
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        if name == PYTHON and "code" in arguments:
            code = arguments["code"]
        else:  # A named tool's call is shown as Python would make it.
            keywords = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
            code = f"{name}({keywords})"
        parts.append(f"```python\n{code}\n```")
    return "\n".join(parts)
