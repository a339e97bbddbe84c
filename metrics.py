"""metrics.py: what a step writes to metrics.jsonl and episodes/. None means: nothing to average.

Imports: advantages.py for the reward's terms; judge, rollout, runlog and update for their types.
"""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from statistics import fmean
from typing import Any

from advantages import reward_terms
from chat import Chat
from judge import Group
from recipes import Config
from rollout import Episode
from runlog import episode_record
from update import Row

_GROUPS_SAVED = 8  # of each step, in episodes/


@contextmanager
def timed(metrics: dict[str, Any], name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    metrics[name] = metrics.get(name, 0.0) + time.perf_counter() - started


def rollout_metrics(groups: list[Group], cfg: Config) -> dict[str, Any]:
    """Pass the groups that the filter dropped too, or accuracy could not move."""
    terms = [[reward_terms(*pair, cfg) for pair in group.judged] for group in groups]
    return {
        **{name: fmean(own[name] for group in terms for own in group) for name in terms[0][0]},
        "accuracy": fmean(right for group in groups for right in group.correct),
        "zero_variance_groups": fmean(len({own["reward"] for own in g}) == 1 for g in terms),
        **episode_metrics(groups),
    }


def update_metrics(updates: list[dict[str, float]]) -> dict[str, Any]:
    means = ["entropy", "clip_fraction", "kl"]
    if not updates:
        return dict.fromkeys([*means, "logprob_gap", "grad_norm"]) | {"trained_tokens": 0}
    means += ["value_loss"] if "value_loss" in updates[0] else []
    tokens = [update["tokens"] or 1e-9 for update in updates]  # as weights, never all 0
    return {
        **{name: fmean([update[name] for update in updates], tokens) for name in means},
        "logprob_gap": updates[0]["logprob_gap"],  # later updates see weights that have moved
        "grad_norm": fmean(update["grad_norm"] for update in updates),
        "trained_tokens": round(sum(tokens)),
    }


def episode_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    """What RL steps and evaluations both report."""
    judged = [pair for group in groups for pair in group.judged]
    return {
        **{
            f"accuracy_{domain}": fmean(
                right for g in groups if g.problem.domain == domain for right in g.correct
            )
            for domain in sorted({group.problem.domain for group in groups})
        },
        "accuracy_with_code": _mean(v.correct for episode, v in judged if episode.calls),
        "accuracy_without_code": _mean(v.correct for episode, v in judged if not episode.calls),
        **tool_use([episode for episode, _ in judged]),
        "grader_failures": sum(bool(verdict.failure) for _, verdict in judged),
    }


def tool_use(episodes: Sequence[Episode]) -> dict[str, Any]:
    """How the episodes went, right or wrong."""
    calls = [call for episode in episodes for call in episode.calls]
    turns = [[len(list(run)) for own, run in groupby(e.mask) if own] for e in episodes]
    before_call = [own[0] for own, episode in zip(turns, episodes, strict=True) if episode.calls]
    return {
        "tokens_per_turn": fmean(length for own in turns for length in own),
        "tokens_before_call": fmean(before_call) if before_call else 0.0,
        "response_tokens": fmean(episode.response_length for episode in episodes),
        "tool_calls": len(calls) / len(episodes),
        "tool_success": fmean(call.ok for call in calls) if calls else 0.0,
        "code_ratio": fmean(bool(episode.calls) for episode in episodes),
        "truncated": fmean(episode.stop == "length" for episode in episodes),
        "stops": dict(Counter(episode.stop for episode in episodes)),
    }


def records(chat: Chat, batch: list[Group], rows: list[Row], cfg: Config) -> Iterator[Any]:
    """The first few groups in full. "advantage" is the mean over the episode's own tokens."""
    own_rows = iter(rows)
    for at, group in enumerate(batch[:_GROUPS_SAVED]):
        for (episode, verdict), row in zip(group.judged, own_rows, strict=False):
            advantage = sum(row["advantages"]) / max(1, sum(row["mask"]))
            record = episode_record(chat, group.problem, episode, verdict)
            record |= {"accuracy": float(verdict.correct), "group": at, "advantage": advantage}
            yield record | {"trained": any(row["mask"])} | reward_terms(episode, verdict, cfg)


def _mean(values: Iterable[float]) -> float | None:
    return fmean(listed) if (listed := list(values)) else None
