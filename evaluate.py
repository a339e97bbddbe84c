"""evaluate.py: how often is a model right on problems that it has not trained on?

With k episodes of a problem, c of them right:

    avg@k    c / k: the chance that one try is right
    pass@k   is any of the k right? What the model can reach at all. For j < k, the chance that
             j of them hold a right one
    maj@k    is the commonest answer right? What the model believes

Each is averaged over the problems.

    python evaluate.py --model M --problems F [F ...] --k K [--limit N] --out DIR
    python evaluate.py --model M --ask "What is 12 * 34?"

Imports: ask, data, judge, metrics, reward and rollout; for the agent also chat, policy, sandbox
and the samplers.
"""

import argparse
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from ask import ask
from chat import Chat
from data import Problem, load_problems
from judge import Group, Verdict, judge_all, load_reward_function, report_failures
from metrics import episode_metrics
from policy import check_model, compute_dtype
from ranks import RANK, best_device, joined, own_cores, share
from recipes import Config, exit_on_bad_input, parse_config
from reward import final_answer, same_answer
from rollout import Agent, Episode, rollout
from runlog import RunLog, episode_record, episode_settings, results_table
from sampler import Sampler, TransformersSampler
from sandbox import Sandbox
from vllm_sampler import VllmSampler, why_not_vllm


def load_chat(cfg: Config, examples: Sequence[dict[str, Any]] = ()) -> Chat:
    load_reward_function(cfg.reward_function)  # a mistake in it should show before any long work
    check_model(cfg.model, cfg.max_prompt_tokens + cfg.max_response_tokens)
    return Chat(cfg.model, examples=examples, **cfg.prompting())


def episode_tokens(cfg: Config, chat: Chat, problems: Iterable[Problem]) -> int:
    """The most that an episode can take. Evaluation leaves out no prompt for its length."""
    longest = max([cfg.max_prompt_tokens, *(len(chat.prompt(p.question)) for p in problems)])
    check_model(cfg.model, longest + cfg.max_response_tokens)
    return longest + cfg.max_response_tokens


def choose_sampler(cfg: Config) -> str:
    obstacle = None if cfg.sampler == "transformers" else why_not_vllm(cfg.model)
    if obstacle and cfg.sampler == "vllm":
        raise ValueError(f"{obstacle}. Or pass --sampler transformers.")
    name = "transformers" if obstacle or cfg.sampler == "transformers" else "vllm"
    print(f"Sampler: {name}" + (f" ({obstacle})" if obstacle else ""))
    if cfg.deterministic and name == "vllm":
        print("warning: --deterministic is exact only with --sampler transformers.")
    return name


def load_agent(cfg: Config, chat: Chat, problems: Iterable[Problem] = ()) -> Agent:
    """`problems` are those whose prompts may be longer than --max-prompt-tokens."""
    dtype, max_tokens = compute_dtype(cfg.dtype), episode_tokens(cfg, chat, problems)
    sampler: Sampler
    if choose_sampler(cfg) == "vllm":
        sampler = VllmSampler(
            cfg.model, dtype, max_tokens, cfg.sampler_batch, cfg.sampler_memory, cfg.seed + RANK
        )
    else:
        sampler = TransformersSampler(cfg.model, dtype, best_device(), cfg.sampler_batch)
    sandbox = Sandbox(own_cores(), cfg.tool_timeout, max_output=cfg.max_tool_output)
    print(
        "Sandbox guards:", ", ".join(n for n, on in sandbox.protections().items() if on) or "none"
    )
    budget = cfg.max_response_tokens, cfg.max_calls
    return Agent(chat, sampler, sandbox, *budget, cfg.deterministic, cfg.budget_notice)


def load_sets(cfg: Config) -> dict[str, list[Problem]]:
    return {source: load_problems(source, cfg.columns) for source in cfg.eval_problems or ()}


def sample_groups(
    agent: Agent, problems: list[Problem], k: int, cfg: Config, skipped: int = 0, **options: Any
) -> list[Group]:
    """k graded episodes of each problem, shared out among the ranks. `options` go to `rollout`.

    `skipped` problems come before these, so that a list gets the same draws however it is cut.
    """

    def own_episodes(own: slice) -> list[tuple[Episode, Verdict]]:
        asked = [problem for problem in problems[own] for _ in range(k)]
        first = (skipped + own.start) * k
        episodes = rollout(agent, [p.question for p in asked], first_index=first, **options)
        verdicts = judge_all(list(zip(asked, episodes, strict=True)), agent.sandbox, cfg)
        return list(zip(episodes, verdicts, strict=True))

    episodes, verdicts = map(list, zip(*share(len(problems), own_episodes), strict=True))
    report_failures(verdicts, cfg)
    parts = [slice(start, start + k) for start in range(0, len(episodes), k)]
    return [Group(p, episodes[own], verdicts[own]) for p, own in zip(problems, parts, strict=True)]


def evaluate(
    agent: Agent, sets: dict[str, list[Problem]], cfg: Config, title: str
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The scores over all sets, with each set's own under "sets"; and a record of each episode."""
    options: dict[str, Any] = {"seed": cfg.seed, "progress": title}
    options |= {"temperature": cfg.eval_temperature, "top_p": cfg.eval_top_p}
    by_set: dict[str, list[tuple[Group, float]]] = {}
    for name, problems in sets.items():
        groups = sample_groups(agent, problems[: cfg.eval_limit], cfg.eval_k, cfg, **options)
        by_set[name] = [(group, _vote(group)) for group in groups]
    voted = [pair for own in by_set.values() for pair in own]
    scores = _scores(voted) | {"sets": {name: _scores(own) for name, own in by_set.items()}}
    records = [
        {"set": name} | episode_record(agent.chat, group.problem, episode, verdict)
        for name, own in by_set.items()
        for group, _ in own
        for episode, verdict in group.judged
    ]
    return scores, records


def _vote(group: Group) -> float:
    """Right episodes vote together, whichever of the accepted answers they gave."""
    if group.problem.tests is not None:  # programs cannot be pooled, so this is one try's chance
        return fmean(group.correct)
    gold, verdicts = group.problem.answer, zip(group.episodes, group.correct, strict=True)
    return majority([gold if right else final_answer(e.reply) for e, right in verdicts], gold)


def _scores(voted: list[tuple[Group, float]]) -> dict[str, Any]:
    groups, votes = zip(*voted, strict=True)
    k = len(groups[0].episodes)
    right = [sum(group.correct) for group in groups]
    passed = [pass_at_k(k, count, k) for count in right]
    fewer = sorted({k, *(2**power for power in range(k.bit_length()))})
    return {
        "avg": fmean(right) / k,
        "pass": fmean(passed),
        "maj": fmean(votes),
        "k": k,
        "problems": len(groups),
        "interval": interval([count / k for count in right]),
        "pass_interval": interval(passed),
        "maj_interval": interval(votes),
        "pass_at": {str(j): fmean(pass_at_k(k, count, j) for count in right) for j in fewer},
        **episode_metrics(groups),
    }


def pass_at_k(samples: int, right: int, k: int) -> float:
    """1 - C(n - c, k) / C(n, k): the chance that k of the n samples include a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def majority(answers: Sequence[str | None], gold: str) -> float:
    """Is the commonest answer right? Missing answers do not vote, and ties share the credit."""
    votes: Counter[str] = Counter()
    for answer in filter(None, answers):
        equals = (seen for seen in (gold, *votes) if same_answer(answer, seen, finished=True))
        votes[next(equals, answer)] += 1
    winners = [answer for answer, count in votes.items() if count == max(votes.values())]
    return 1 / len(winners) if gold in winners else 0.0


def interval(scores: Sequence[float]) -> list[float]:
    """A 95% bootstrap interval for the mean. Pass one score a problem: its episodes are alike."""
    rng, values = np.random.default_rng(0), np.asarray(scores)
    means = [rng.choice(values, len(values)).mean() for _ in range(2000)]
    return np.percentile(means, [2.5, 97.5]).tolist()


def _main() -> None:
    parser = argparse.ArgumentParser(
        description="Score a model on held-out problems, with the tool.",
        epilog="The flags of train.py that shape an episode work too, such as --no-tool. "
        "For a model in a run folder, they default to that run's.",
        allow_abbrev=False,
    )
    parser.add_argument("--model", required=True, help="a Hub id or a folder")
    parser.add_argument("--problems", nargs="+", help="default: the demo's held-out problems")
    parser.add_argument("--k", type=int, help="episodes per problem (default: 1)")
    parser.add_argument("--limit", type=int, help="use only the first problems of each file")
    parser.add_argument("--out", help="folder for eval.json and the episodes (default: a new one)")
    parser.add_argument("--ask", metavar="QUESTION", help="only show one episode, as it goes")
    args, other_flags = parser.parse_known_args()
    with exit_on_bad_input():
        cfg = parse_config(other_flags, episode_settings(args.model))
        given = {"eval_problems": args.problems and tuple(args.problems), "out": args.out}
        given |= {"model": args.model, "eval_k": args.k, "eval_limit": args.limit}
        cfg = replace(cfg, **{name: value for name, value in given.items() if value is not None})
        if args.ask is not None and not args.ask.strip():
            raise ValueError('--ask needs a question, as in: --ask "What is 12 * 34?"')
        if args.ask and (args.problems or args.k or args.limit or args.out or cfg.dry_run):
            raise ValueError(
                "--ask shows one episode and saves nothing. Leave out --problems, --k, --limit, "
                "--out and --dry-run."
            )
    with joined(cfg.collective_timeout, cfg.deterministic):
        _ask(args.ask, cfg) if args.ask else _run(cfg)


def _ask(question: str, cfg: Config) -> None:
    with exit_on_bad_input():
        agent = load_agent(cfg, load_chat(cfg), [Problem(question, "")])
    with agent.sandbox:
        ask(agent, question, cfg.seed, cfg.eval_temperature, cfg.eval_top_p)
    agent.sampler.close()


def _run(cfg: Config) -> None:
    with exit_on_bad_input():
        log, sets = RunLog(cfg.out, "eval"), load_sets(cfg)
        if not sets or cfg.dry_run:
            raise ValueError("there is nothing to evaluate. Pass --problems FILE and no --dry-run.")
        log.check(cfg)
        agent = load_agent(cfg, load_chat(cfg), [p for own in sets.values() for p in own])
        log.start(cfg)
    with log, agent.sandbox:
        scores, records = evaluate(agent, sets, cfg, "evaluate")
        log.write_episodes("eval", records)
        log.write_eval(scores)
    print(results_table(scores["sets"] | ({"all": scores} if len(sets) > 1 else {})))
    print(f"Saved in {log.folder}")
    agent.sampler.close()


if __name__ == "__main__":
    _main()
