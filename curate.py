"""curate.py: make training data. Each command reads files and writes one new JSON Lines file.

    for SFT    collect   real trajectories: a teacher writes its own code, reads the true output,
                         errors included, and goes on. The right ones are kept
               rank      the best N of them (prm.py)
               stitch    the baseline: calls spliced into text solutions (stitch.py)
    for RL     mix       several sources, with no repeats and no held-out problems (mix.py)
               filter    the problems that a model solves only sometimes (sweep.py)

    python curate.py COMMAND --help

Imports: those files; chat, data, evaluate, policy, ranks, recipes, reward, runlog and sandbox.
"""

import argparse
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

from tqdm import tqdm

from chat import call_message
from data import Problem, Trajectory, load_problems, load_trajectories, question_key
from evaluate import load_agent, load_chat, load_sets
from judge import Group
from mix import mix
from policy import compute_dtype
from prm import HEURISTIC, ProcessRewardModel, heuristic_score
from ranks import joined, share, stoppable
from recipes import Config, exit_on_bad_input, parse_config
from reward import is_correct
from rollout import Episode
from runlog import episode_settings, report_selection
from sandbox import Sandbox
from stitch import stitch
from sweep import Row, filter_problems, sweep, tally, write_rows

_STOPPED = "Stopped. The same command resumes."


def _collect(args: argparse.Namespace, cfg: Config) -> None:
    def trajectories(group: Group) -> list[Row]:
        # SFT grades a row with an answer again, and only knows the strict rule for maths.
        problem = group.problem
        strict = problem.domain != "science" and not cfg.reward_function
        gold = {"answer": problem.answer} if strict and problem.answer else {}
        return [
            {"messages": _messages(problem, episode), **gold, "domain": problem.domain}
            for episode, right in zip(group.episodes, group.correct, strict=True)
            if right and _worth_keeping(episode, cfg.tool)
        ]

    problems = _distinct_problems(args, cfg)
    solved = load_trajectories(args.examples) if args.examples else []
    examples = [m for example in solved for m in example.messages if m["role"] != "system"]
    agent = load_agent(cfg, load_chat(cfg, examples), problems)
    with agent.sandbox, stoppable(_STOPPED):
        rows = sweep(agent, problems, args.k, cfg, args.out, trajectories)
    dropped = {"wrong, cut off, or no call that ran": len(problems) * args.k - len(rows)}
    report_selection("Episodes", len(rows), dropped)
    print(f"Kept by domain: {tally(rows, 'domain')}")
    write_rows(args.out, rows)
    agent.sampler.close()


def _worth_keeping(episode: Episode, needs_call: bool = True) -> bool:
    return (
        episode.stop in ("answer", "no_answer")  # a program may be all the answer that there is
        and (any(call.ok for call in episode.calls) or not needs_call)
        and all(call.code for call in episode.calls)  # a malformed call has no message form
    )


def _messages(problem: Problem, episode: Episode) -> list[Row]:
    """The episode as OpenAI-style messages, which a student can learn in either call format."""
    messages: list[Row] = [{"role": "user", "content": problem.question}]
    for call in episode.calls:
        messages += [call_message(call.prose, call.code), {"role": "tool", "content": call.output}]
    return [*messages, {"role": "assistant", "content": episode.reply}]


def _filter(args: argparse.Namespace, cfg: Config) -> None:
    if args.k < 2:
        raise ValueError("one try is always or never right. Pass --k 2 or more.")
    problems = _distinct_problems(args, cfg)
    agent = load_agent(cfg, load_chat(cfg), problems)
    with agent.sandbox, stoppable(_STOPPED):
        filter_problems(agent, problems, args.k, cfg, args.out)
    agent.sampler.close()


def _distinct_problems(args: argparse.Namespace, cfg: Config) -> list[Problem]:
    problems, first = load_problems(args.problems, cfg.columns)[: args.limit], dict[str, Problem]()
    for problem in problems:
        first.setdefault(question_key(problem.question), problem)
    repeats = +Counter(repeated=len(problems) - len(first))
    report_selection(f"Problems in {args.problems}", len(first), repeats)
    return list(first.values())


def _rank(args: argparse.Namespace, cfg: Config) -> None:
    trajectories, dropped = _right_trajectories(args, cfg)
    print(f"Ranking by {args.prm or f'a heuristic, not a reward model: {HEURISTIC}'}")
    prm = args.prm and ProcessRewardModel(
        args.prm, compute_dtype(cfg.dtype), args.trust_remote_code
    )
    score = prm.score if prm else heuristic_score

    def own_scores(own: slice) -> list[float | None]:
        return [score(one.messages) for one in tqdm(trajectories[own], leave=False, delay=2)]

    scored = zip(trajectories, share(len(trajectories), own_scores), strict=True)
    rows = [asdict(one) | {"score": value} for one, value in scored if value is not None]
    best = sorted(rows, key=lambda row: -row["score"])[: args.top]
    dropped += Counter({"too long for the PRM": len(trajectories) - len(rows)})
    dropped += Counter({"below the top": len(rows) - len(best)})
    report_selection(f"Trajectories in {args.trajectories}", len(best), dropped)
    write_rows(args.out, best)


def _stitch(args: argparse.Namespace, cfg: Config) -> None:
    (trajectories, dropped), rows = _right_trajectories(args, cfg), []
    with Sandbox(1, cfg.tool_timeout) as sandbox:
        for one in tqdm(trajectories, leave=False, delay=2):
            *before, reply = one.messages
            if any(message["role"] == "tool" for message in before):
                dropped["it has calls already"] += 1
            elif len(turns := stitch(reply["content"], sandbox, cfg.max_calls)) == 1:
                dropped["no arithmetic that Python confirms"] += 1
            else:
                rows.append({"messages": [*before, *turns], "answer": one.answer})
    report_selection(f"Solutions in {args.trajectories}", len(rows), dropped)
    write_rows(args.out, rows)


def _right_trajectories(
    args: argparse.Namespace, cfg: Config
) -> tuple[list[Trajectory], Counter[str]]:
    kept, dropped = [], Counter[str]()
    for one in load_trajectories(args.trajectories, cfg.columns)[: args.limit]:
        roles, last = [message["role"] for message in one.messages], one.messages[-1]["content"]
        if "user" not in roles or roles[-1] != "assistant":
            dropped["no question or no final reply"] += 1
        elif one.answer is not None and not is_correct(last, one.answer):
            dropped["the boxed answer is wrong or missing"] += 1
        else:
            kept.append(one)
    return kept, dropped


def _mix(args: argparse.Namespace, cfg: Config) -> None:
    sources = []
    for word in args.sources:
        name, _, quota = word.rpartition("=")
        if not (name and quota.isdigit()):
            name, quota = word, ""
        elif int(quota) == 0:
            raise ValueError(f"{word} takes nothing. Give a quota of 1 or more, or none.")
        sources.append((name, load_problems(name, cfg.columns), int(quota) if quota else None))
    print(f"Held out: {', '.join(cfg.eval_problems or ['nothing'])} (--eval-problems)")
    rows = mix(sources, [p for own in load_sets(cfg).values() for p in own], cfg.seed)
    if not rows:
        raise ValueError("every problem is held out. Give other sources.")
    print(f"The mix: {tally(rows, 'domain')}")
    write_rows(args.out, rows)


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError("it is a count. Pass 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Make training data.", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, dest="command")
    epilog = "The flags of train.py work too, such as --columns, --seed, --sampler and --no-tool."
    for run, summary in (
        (_collect, "sample trajectories from a teacher, and keep the right ones"),
        (_rank, "keep the best trajectories"),
        (_stitch, "splice calls into solutions that were written without a tool"),
        (_mix, "join problem sets, leaving out repeats and all that is in --eval-problems"),
        (_filter, "drop the problems that a model always or never solves"),
    ):
        own = commands.add_parser(run.__name__[1:], help=summary, epilog=epilog, allow_abbrev=False)
        own.set_defaults(run=run, model=None)
        add = own.add_argument
        add("--out", required=True, type=Path, help="a new JSON Lines file")
        if run is _mix:
            add("sources", nargs="+", metavar="SOURCE[=QUOTA]")
        else:
            add("--limit", type=_count, help="use only the first rows")
        if run in (_collect, _filter):
            add("--model", required=True, help="a Hub id or a folder")
            add("--problems", required=True)
            add("--k", type=_count, default=1 if run is _collect else 8, help="tries per problem")
        if run is _collect:
            add("--examples", help="trajectories to show in the teacher's prompt")
        if run in (_rank, _stitch):
            add("--trajectories", required=True)
        if run is _rank:
            add("--top", type=_count, required=True, help="how many to keep")
            add("--prm", help="a process reward model (default: a heuristic)")
            add("--trust-remote-code", action="store_true", help="let the PRM's own code run")
    return parser


def _main() -> None:
    args, other_flags = _parser().parse_known_args()
    with exit_on_bad_input():
        cfg = parse_config(other_flags, episode_settings(args.model) if args.model else {})
        cfg = replace(cfg, model=args.model or cfg.model)
        if cfg.dry_run:
            raise ValueError("--dry-run belongs to train.py. To try things out, pass --limit 1.")
        if args.out.exists():
            raise FileExistsError(f"{args.out} exists, and is never overwritten. Pass a new --out.")
    with joined(cfg.collective_timeout, cfg.deterministic), exit_on_bad_input():
        args.run(args, cfg)


if __name__ == "__main__":
    _main()
