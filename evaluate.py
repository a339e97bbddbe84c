"""evaluate.py: how often is a model right on problems that it has not trained on?

With k episodes of a problem, c of them right:

    avg@k    c / k: the chance that one try is right
    pass@k   is any of the k right? What the model can reach at all
    maj@k    is the commonest answer right? What the model believes

Each is averaged over the problems.

    python evaluate.py --model M --problems F [F ...] --k K [--limit N] --out DIR

Imports: data, reward and rollout; and chat, policy, sampler and sandbox to build the agent.
"""

import argparse
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from chat import Chat
from data import Problem, load_problems
from policy import best_device, check_model, compute_dtype, prepare_process
from recipes import Config, exit_on_bad_input, parse_config
from reward import final_answer, is_correct, same_answer
from rollout import Agent, Episode, rollout
from runlog import RunLog, episode_record, episode_settings, results_table
from sampler import TransformersSampler
from sandbox import Sandbox

_Group = tuple[Problem, list[Episode]]


@dataclass(frozen=True)
class _Graded:
    """A problem's episodes with their verdicts, kept because a comparison can take seconds."""

    problem: Problem
    episodes: list[Episode]
    correct: list[bool]
    majority: float


def load_agent(cfg: Config, examples: Sequence[dict[str, Any]] = ()) -> Agent:
    check_model(cfg.model, cfg.max_prompt_tokens + cfg.max_response_tokens)
    chat = Chat(cfg.model, cfg.call_format, cfg.system_prompt, examples)
    dtype = compute_dtype(cfg.dtype)
    sampler = TransformersSampler(cfg.model, dtype, best_device(), cfg.sampler_batch)
    sandbox = Sandbox(timeout=cfg.tool_timeout, max_output=cfg.max_tool_output)
    return Agent(chat, sampler, sandbox, cfg.max_response_tokens, cfg.max_calls)


def load_sets(cfg: Config) -> dict[str, list[Problem]]:
    return {source: load_problems(source) for source in cfg.eval_problems or ()}


def sample_groups(agent: Agent, problems: list[Problem], k: int, **options: Any) -> list[_Group]:
    """Each problem with k episodes of it. `options` are those of `rollout`."""
    episodes = rollout(
        agent, [problem.question for problem in problems for _ in range(k)], **options
    )
    return [(problem, episodes[i * k : (i + 1) * k]) for i, problem in enumerate(problems)]


def evaluate(
    agent: Agent, sets: dict[str, list[Problem]], cfg: Config, title: str
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The scores over all sets, with each set's own under "sets"; and a record of each episode."""
    decoding = {"temperature": cfg.eval_temperature, "top_p": cfg.eval_top_p}
    by_set: dict[str, list[_Graded]] = {}
    for name, problems in sets.items():
        groups = sample_groups(
            agent, problems[: cfg.eval_limit], cfg.eval_k, seed=cfg.seed, progress=title, **decoding
        )
        by_set[name] = [_grade(problem, episodes) for problem, episodes in groups]
    graded = [group for own in by_set.values() for group in own]
    scores = _scores(graded) | {"sets": {name: _scores(own) for name, own in by_set.items()}}
    records = [
        episode_record(agent.chat, group.problem, episode, correct)
        for group in graded
        for episode, correct in zip(group.episodes, group.correct, strict=True)
    ]
    return scores, records


def _grade(problem: Problem, episodes: list[Episode]) -> _Graded:
    correct = [is_correct(episode.reply, problem.answer) for episode in episodes]
    vote = majority([final_answer(episode.reply) for episode in episodes], problem.answer)
    return _Graded(problem, episodes, correct, vote)


def _scores(groups: list[_Graded]) -> dict[str, Any]:
    k = len(groups[0].episodes)
    right = [sum(group.correct) for group in groups]
    return {
        "avg": fmean(right) / k,
        "pass": fmean(pass_at_k(k, count, k) for count in right),
        "maj": fmean(group.majority for group in groups),
        "k": k,
        "problems": len(groups),
        "interval": interval([count / k for count in right]),
        **tool_use([episode for group in groups for episode in group.episodes]),
    }


def pass_at_k(samples: int, right: int, k: int) -> float:
    """1 - C(n - c, k) / C(n, k): the chance that k of the n samples include a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def majority(answers: Sequence[str | None], gold: str) -> float:
    """Is the commonest answer right? Missing answers do not vote, and ties share the credit."""
    votes: Counter[str] = Counter()
    for answer in filter(None, answers):
        votes[next((seen for seen in (gold, *votes) if same_answer(answer, seen)), answer)] += 1
    winners = [answer for answer, count in votes.items() if count == max(votes.values())]
    return 1 / len(winners) if gold in winners else 0.0


def interval(scores: Sequence[float]) -> list[float]:
    """A 95% bootstrap interval for the mean. Pass one score a problem: its episodes are alike."""
    rng, values = np.random.default_rng(0), np.asarray(scores)
    means = [rng.choice(values, len(values)).mean() for _ in range(2000)]
    return np.percentile(means, [2.5, 97.5]).tolist()


def tool_use(episodes: Sequence[Episode]) -> dict[str, Any]:
    """How the episodes went, right or wrong."""
    calls = [call for episode in episodes for call in episode.calls]
    return {
        "response_tokens": fmean(episode.response_length for episode in episodes),
        "tool_calls": len(calls) / len(episodes),
        "tool_success": fmean(call.ok for call in calls) if calls else 0.0,
        "code_ratio": fmean(bool(episode.calls) for episode in episodes),
        "truncated": fmean(episode.stop == "length" for episode in episodes),
        "stops": dict(Counter(episode.stop for episode in episodes)),
    }


def _main() -> None:
    parser = argparse.ArgumentParser(
        description="Score a model on held-out problems, with the tool.",
        epilog="The flags of train.py that shape an episode work too, such as --call-format. "
        "For a model in a run folder, they default to that run's.",
        allow_abbrev=False,
    )
    parser.add_argument("--model", required=True, help="a Hub id or a folder")
    parser.add_argument("--problems", nargs="+", help="default: the demo's held-out problems")
    parser.add_argument("--k", type=int, help="episodes per problem (default: 1)")
    parser.add_argument("--limit", type=int, help="use only the first problems of each file")
    parser.add_argument("--out", help="folder for eval.json and the episodes (default: a new one)")
    args, other_flags = parser.parse_known_args()
    with exit_on_bad_input():
        prepare_process()
        cfg = parse_config(other_flags, episode_settings(args.model))
        given = {"eval_problems": args.problems and tuple(args.problems), "out": args.out}
        given |= {"model": args.model, "eval_k": args.k, "eval_limit": args.limit}
        cfg = replace(cfg, **{name: value for name, value in given.items() if value is not None})
        log, sets = RunLog(cfg.out, "eval"), load_sets(cfg)
        if not sets:
            raise ValueError("there is nothing to evaluate. Pass --problems FILE.")
        agent = load_agent(cfg)
        log.start(cfg)
    with agent.sandbox:
        scores, records = evaluate(agent, sets, cfg, "evaluate")
    log.write_eval(scores)
    log.write_episodes("eval", records)
    print(results_table(scores["sets"] | ({"all": scores} if len(sets) > 1 else {})))
    print(f"Saved in {log.folder}")


if __name__ == "__main__":
    _main()
