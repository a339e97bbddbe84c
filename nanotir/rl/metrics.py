"""The numbers that a step writes to metrics.jsonl, and the episodes that it saves.

A value of None means that there was nothing to average.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanotir.chat import PYTHON, Chat
from nanotir.data import Problem
from nanotir.packing import MicroBatch, Row
from nanotir.ranks import gather
from nanotir.recipes import Config
from nanotir.rl.grading import Group, Verdict
from nanotir.rollout import Episode

GROUPS_SAVED = 8  # of each step, in episodes/
_MALFORMED = "malformed-call"  # counted as a tool; no function can have this name
_MOST_TOKENS_JOINED = 8  # while waiting for the end of a character, which may never come


class UpdateStats:
    """Means over the tokens that an update scores, which build up one micro-batch at a time."""

    def __init__(self, total_tokens: int) -> None:
        self._total_tokens = total_tokens
        self._parts: list[dict[str, float]] = []

    def add(self, micro: MicroBatch, logprobs: Tensor, loss_stats: dict[str, float]) -> None:
        """Note one micro-batch's numbers: those of its loss, and its gap to the sampler."""
        gaps = (logprobs.detach() - micro.column("sampler_logprobs"))[micro.batch.mask].abs()
        means = {"logprob_gap": gaps.mean(), **loss_stats}
        numbers = {name: torch.as_tensor(mean).item() for name, mean in means.items()}
        self._parts.append(numbers | {"tokens": len(gaps)})

    def over_all_ranks(self) -> dict[str, float]:
        """Return the means over every rank's micro-batches. All ranks must call this."""
        parts = [part for parts in gather(self._parts) for part in parts]
        return _token_means(parts) | {"tokens": self._total_tokens}


def _token_means(parts: list[dict[str, float]]) -> dict[str, float]:
    """Average each number over the parts that have it, weighted by their "tokens"."""
    parts = [part for part in parts if part["tokens"]]
    means = {}
    for name in _names_in(parts):
        having = [part for part in parts if name in part]
        means[name] = fmean([part[name] for part in having], [part["tokens"] for part in having])
    return means


def _names_in(parts: list[dict[str, float]]) -> list[str]:
    """Return every key of these dicts once, in the order in which they first come."""
    return list(dict.fromkeys(name for part in parts for name in part))


def rollout_metrics(groups: list[Group], chat: Chat, cfg: Config) -> dict[str, Any]:
    """Sum up a step's episodes. Pass the filter's dropped groups too, or accuracy cannot move."""
    all_terms = []
    has_equal_rewards = []
    for group in groups:
        pairs = zip(group.reward_terms, group.verdicts, strict=True)
        counted = [terms for terms, verdict in pairs if not verdict.is_void]
        all_terms += counted
        has_equal_rewards.append(len({terms["reward"] for terms in counted}) <= 1)

    metrics: dict[str, Any] = {}
    for name in _names_in(all_terms):  # a term that an episode lacks is 0 there
        metrics[name] = fmean(terms.get(name, 0) for terms in all_terms)
    metrics["accuracy"] = _accuracy(groups)
    metrics["zero_variance_groups"] = fmean(has_equal_rewards)
    # The entropy is the expected -log p of a sampled token, so the samples estimate it for free.
    episodes = [episode for group in groups for episode in group.episodes]
    model_tokens = sum(sum(episode.mask) for episode in episodes)
    metrics["entropy"] = -sum(sum(episode.logprobs) for episode in episodes) / model_tokens
    if cfg.tools:  # a tool that falls out of use should show as 0, and not as a gap in its curve
        for entry in (PYTHON, *cfg.tools):
            _, _, name = entry.rpartition(":")
            metrics[f"tool_calls/{name}"] = 0.0
    return metrics | episode_metrics(groups, chat)


def update_metrics(updates: list[dict[str, float]]) -> dict[str, Any]:
    """Sum up a step's updates. All that the loss has returned is kept."""
    metrics: dict[str, Any] = _token_means(updates)
    metrics.pop("tokens", None)
    gaps = [update["logprob_gap"] for update in updates if "logprob_gap" in update]
    metrics["logprob_gap"] = gaps[0] if gaps else None  # later updates see weights that have moved
    metrics["grad_norm"] = fmean(update["grad_norm"] for update in updates) if updates else None
    metrics["trained_tokens"] = round(sum(update["tokens"] for update in updates))
    return dict.fromkeys(["clip_fraction", "kl"], 0.0 if updates else None) | metrics


def episode_metrics(groups: Sequence[Group], chat: Chat) -> dict[str, Any]:
    """Return the numbers that RL steps and evaluations both report."""
    metrics: dict[str, Any] = {}
    for domain in sorted({group.problem.domain for group in groups}):
        in_domain = [group for group in groups if group.problem.domain == domain]
        metrics[f"accuracy_{domain}"] = _accuracy(in_domain)

    judged = [pair for group in groups for pair in group.judged]
    with_code = [verdict.correct for episode, verdict in judged if episode.calls]
    without_code = [verdict.correct for episode, verdict in judged if not episode.calls]
    metrics["accuracy_with_code"] = fmean(with_code) if with_code else None
    metrics["accuracy_without_code"] = fmean(without_code) if without_code else None
    metrics |= tool_use([episode for episode, _ in judged], chat)
    metrics["grader_failures"] = sum(bool(verdict.failure) for _, verdict in judged)
    return metrics


def tool_use(episodes: Sequence[Episode], chat: Chat) -> dict[str, Any]:
    """Describe how the episodes went, whether right or wrong."""
    calls = []
    turn_lengths = []
    lengths_before_call = []
    for episode in episodes:
        calls += episode.calls
        turn_lengths += [len(turn) for turn in episode.turns()]
        if episode.calls:
            reasoning = chat.tokenizer.encode(episode.calls[0].prose, add_special_tokens=False)
            lengths_before_call.append(len(reasoning))
    return {
        "tokens_per_turn": fmean(turn_lengths) if turn_lengths else 0.0,
        "tokens_before_call": fmean(lengths_before_call) if lengths_before_call else None,
        "response_tokens": fmean(episode.response_length for episode in episodes),
        "tool_calls": len(calls) / len(episodes),
        "tool_success": fmean(call.ok for call in calls) if calls else None,
        "code_ratio": fmean(bool(episode.calls) for episode in episodes),
        "truncated": fmean(episode.stop == "length" for episode in episodes),
        "stops": dict(Counter(episode.stop for episode in episodes)),
        **_use_by_tool(episodes),
    }


def _use_by_tool(episodes: Sequence[Episode]) -> dict[str, float]:
    """Give "tool_calls/NAME" and "tool_success/NAME" for each tool that was called."""
    outcomes = defaultdict(list)
    for episode in episodes:
        for call in episode.calls:
            name = _MALFORMED if call.malformed else call.name  # a model can make up any name
            outcomes[name].append(call.ok)
    metrics = {}
    for name in sorted(outcomes):
        metrics[f"tool_calls/{name}"] = len(outcomes[name]) / len(episodes)
        metrics[f"tool_success/{name}"] = fmean(outcomes[name])
    return metrics


def episode_record(
    chat: Chat, problem: Problem, episode: Episode, verdict: Verdict
) -> dict[str, Any]:
    """Return an episode as plain data: text to read, then tokens to inspect."""
    return {
        "question": problem.question,
        "answer": problem.answer,
        "domain": problem.domain,
        "row": problem.row,
        "correct": verdict.correct,
        "outcome": None if verdict.failure else verdict.outcome,
        "grader_failure": verdict.failure,  # of most episodes, the report reads only up to here
        "response": chat.decode(episode.tokens[episode.prompt_length :]),
        "pieces": chat.pieces(episode.tokens, episode.mask),
        **vars(episode),  # `asdict` would copy each number by itself, which is slow
        "tokens": list(episode.tokens),
        "mask": list(episode.mask),
        "logprobs": np.round(episode.logprobs, 4).tolist(),
        "calls": [asdict(call) for call in episode.calls],
    }


def step_records(chat: Chat, groups: list[Group], rows: Sequence[Row]) -> Iterator[Any]:
    """Yield the episodes of the first few groups in full. `rows` has one for each episode."""
    remaining_rows = iter(rows)
    decode = cache(chat.decode)
    for number, group in enumerate(groups[:GROUPS_SAVED]):
        for (episode, verdict), terms in zip(group.judged, group.reward_terms, strict=True):
            row = next(remaining_rows)
            record = episode_record(chat, group.problem, episode, verdict)
            record["accuracy"] = float(verdict.correct)
            record["group"] = number
            record["advantage"] = sum(row["advantages"]) / max(1, sum(row["mask"]))  # the mean
            record["trained"] = any(row["mask"])
            record["token_texts"] = token_texts(decode, episode.tokens)
            if len(set(row["advantages"]) - {0}) > 1:  # as in PPO, where each token has its own
                record["token_advantages"] = np.round(row["advantages"], 4).tolist()
            yield record | terms


def token_texts(decode: Callable[[tuple[int, ...]], str], tokens: Sequence[int]) -> list[str]:
    """Return each token's text. If a character spans tokens, all but the last of them get ""."""
    # Some tokenizers drop a space at the start of a text, so each token is decoded after another.
    lead = tuple(tokens[:1])
    lead_length = len(decode(lead))
    texts = []
    waiting: tuple[int, ...] = ()
    for count, token in enumerate(tokens, 1):
        waiting += (token,)
        text = decode(lead + waiting)[lead_length:]
        may_wait = count < len(tokens) and len(waiting) < _MOST_TOKENS_JOINED
        if may_wait and text.endswith("\N{REPLACEMENT CHARACTER}"):
            texts.append("")
        else:
            texts.append(text)
            waiting = ()
    return texts


def _accuracy(groups: Sequence[Group]) -> float:
    return fmean(correct for group in groups for correct in group.correct)
