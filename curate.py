"""curate.py: make training data. Each command reads files and writes one new JSON Lines file.

    for SFT    collect   real trajectories: a teacher writes its own code, reads the true output,
                         errors included, and goes on. The right ones are kept
               rank      the best N of them (prm.py)
               stitch    the baseline: calls spliced into text solutions (stitch.py)
    for RL     mix       several sources, with no repeats and no held-out problems (mix.py)
               filter    the problems that a model solves only sometimes (sweep.py)

For the flags of a command, run `python curate.py COMMAND --help`.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from tqdm import tqdm

from agent import load_agent, load_chat
from chat import call_message
from data import (
    Problem,
    Trajectory,
    choose_problems,
    load_problems,
    load_trajectories,
)
from evaluate import load_sets
from judge import Group
from mix import mix
from prm import HEURISTIC, ProcessRewardModel, heuristic_score
from ranks import compute_dtype, joined, share, stoppable
from recipes import Config, exit_on_bad_input, parse_config
from reward import is_correct
from rollout import Episode
from runlog import episode_settings, report_selection
from sandbox import Sandbox
from stitch import stitch
from sweep import Row, filter_problems, sweep, tally, write_rows

_STOPPED = "Stopped. The same command resumes."


def _collect(args: argparse.Namespace, cfg: Config) -> None:
    """Sample episodes from a teacher, and write the right ones as trajectories."""

    def trajectories(group: Group) -> list[Row]:  # Keep this name: `sweep` hashes it.
        rows = []
        for episode, is_right in zip(group.episodes, group.correct, strict=True):
            if is_right and _worth_keeping(episode, needs_call=cfg.tool):
                rows.append(_trajectory_row(group.problem, episode, cfg))
        return rows

    problems = _distinct_problems(args, cfg)
    chat = load_chat(cfg, _example_messages(args.examples))
    agent = load_agent(cfg, chat, problems)
    with agent.sandbox, stoppable(_STOPPED):
        rows = sweep(agent, problems, args.k, cfg, args.out, to_rows=trajectories)

    episodes_sampled = len(problems) * args.k
    dropped = {"wrong, cut off, or no call that ran": episodes_sampled - len(rows)}
    report_selection("Episodes", len(rows), dropped)
    print(f"Kept by domain: {tally(rows, 'domain')}")
    write_rows(args.out, rows)
    agent.sampler.close()


def _example_messages(source: str | None) -> list[Row]:
    """Load the worked examples for the teacher's prompt, without their system messages."""
    if not source:
        return []
    messages = []
    for example in load_trajectories(source):
        messages += [message for message in example.messages if message["role"] != "system"]
    return messages


def _worth_keeping(episode: Episode, needs_call: bool = True) -> bool:
    """Say whether a right episode is also one that a student should imitate."""
    # "no_answer" counts as finished, since a program may be all the answer that there is.
    if episode.stop not in ("answer", "no_answer"):
        return False
    if needs_call and not any(call.ok for call in episode.calls):
        return False
    # A malformed call has no code, so it cannot be written as a message.
    return all(call.code for call in episode.calls)


def _trajectory_row(problem: Problem, episode: Episode, cfg: Config) -> Row:
    """Return the row of the output file that holds this episode."""
    row: Row = {"messages": _messages(problem, episode)}
    # SFT grades a row again if it has an answer, and knows only the strict rule for maths. So an
    # episode that was graded by another rule goes without its answer.
    graded_strictly = problem.domain != "science" and not cfg.reward_function
    if graded_strictly and problem.answer:
        row["answer"] = problem.answer
    row["domain"] = problem.domain
    return row


def _messages(problem: Problem, episode: Episode) -> list[Row]:
    """Return the episode as OpenAI-style messages, which can be learnt in either call format."""
    messages: list[Row] = [{"role": "user", "content": problem.question}]
    for call in episode.calls:
        messages.append(call_message(call.prose, call.code))
        messages.append({"role": "tool", "content": call.output})
    messages.append({"role": "assistant", "content": episode.reply})
    return messages


def _filter(args: argparse.Namespace, cfg: Config) -> None:
    """Write the problems that a model solves in some of its tries, but not in all."""
    if args.k < 2:
        raise ValueError("one try is always or never right. Pass --k 2 or more.")
    problems = _distinct_problems(args, cfg)
    agent = load_agent(cfg, load_chat(cfg), problems)
    with agent.sandbox, stoppable(_STOPPED):
        filter_problems(agent, problems, args.k, cfg, args.out)
    agent.sampler.close()


def _distinct_problems(args: argparse.Namespace, cfg: Config) -> list[Problem]:
    """Load --problems, and keep the first of each repeated question."""
    problems = load_problems(args.problems, cfg.columns)[: args.limit]
    distinct, dropped = choose_problems(problems)
    report_selection(f"Problems in {args.problems}", len(distinct), dropped)
    return distinct


def _rank(args: argparse.Namespace, cfg: Config) -> None:
    """Score the right trajectories, and write the --top best."""
    trajectories, dropped = _right_trajectories(args, cfg)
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
            rows.append(asdict(trajectory) | {"score": score})

    rows.sort(key=lambda row: -row["score"])
    best = rows[: args.top]
    if len(rows) > len(best):
        dropped["below the top"] = len(rows) - len(best)
    report_selection(f"Trajectories in {args.trajectories}", len(best), dropped)
    write_rows(args.out, best)


def _load_scorer(args: argparse.Namespace, cfg: Config) -> Callable[[list[Row]], float | None]:
    """Return the function that scores a trajectory's messages: a PRM, or else the heuristic."""
    if not args.prm:
        print(f"Ranking by a heuristic, not a reward model: {HEURISTIC}")
        return heuristic_score
    print(f"Ranking by {args.prm}")
    prm = ProcessRewardModel(args.prm, compute_dtype(cfg.dtype), args.trust_remote_code)
    return prm.score


def _stitch(args: argparse.Namespace, cfg: Config) -> None:
    """Splice calls into the right solutions that have none, and write those that gain a call."""
    trajectories, dropped = _right_trajectories(args, cfg)
    rows = []
    with Sandbox(1, cfg.tool_timeout) as sandbox:
        for trajectory in tqdm(trajectories, leave=False, delay=2):
            *earlier, reply = trajectory.messages
            if any(message["role"] == "tool" for message in earlier):
                dropped["it has calls already"] += 1
                continue
            stitched = stitch(reply["content"], sandbox, cfg.max_calls)
            if len(stitched) == 1:  # The reply is still in one piece.
                dropped["no arithmetic that Python confirms"] += 1
                continue
            rows.append({"messages": earlier + stitched, "answer": trajectory.answer})
    report_selection(f"Solutions in {args.trajectories}", len(rows), dropped)
    write_rows(args.out, rows)


def _right_trajectories(
    args: argparse.Namespace, cfg: Config
) -> tuple[list[Trajectory], Counter[str]]:
    """Load --trajectories without the unfinished and the wrong ones, and count those by reason."""
    kept = []
    dropped: Counter[str] = Counter()
    for trajectory in load_trajectories(args.trajectories, cfg.columns)[: args.limit]:
        roles = [message["role"] for message in trajectory.messages]
        last_text = trajectory.messages[-1]["content"]
        if "user" not in roles or roles[-1] != "assistant":
            dropped["no question or no final reply"] += 1
        elif trajectory.answer is not None and not is_correct(last_text, trajectory.answer):
            dropped["the boxed answer is wrong or missing"] += 1
        else:
            kept.append(trajectory)
    return kept, dropped


def _mix(args: argparse.Namespace, cfg: Config) -> None:
    """Join the sources into one set of problems, leaving out all that is in --eval-problems."""
    sources = []
    for argument in args.sources:
        name, quota = _name_and_quota(argument)
        sources.append((name, load_problems(name, cfg.columns), quota))

    held_out_names = cfg.eval_problems or ["nothing"]
    print(f"Held out: {', '.join(held_out_names)} (--eval-problems)")
    held_out = []
    for problems in load_sets(cfg).values():
        held_out += problems

    rows = mix(sources, held_out, cfg.seed)
    if not rows:
        raise ValueError("every problem is held out. Give other sources.")
    print(f"The mix: {tally(rows, 'domain')}")
    write_rows(args.out, rows)


def _name_and_quota(argument: str) -> tuple[str, int | None]:
    """Split SOURCE[=QUOTA]. An "=" that no number follows is part of the source's name."""
    name, _, quota = argument.rpartition("=")
    if not name or not quota.isdigit():
        return argument, None
    if int(quota) == 0:
        raise ValueError(f"{argument} takes nothing. Give a quota of 1 or more, or none.")
    return name, int(quota)


def _count(text: str) -> int:
    """Parse the value of a flag that must be a whole number from 1 up."""
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError("it is a count. Pass 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    """Build the parser of the five commands. Flags that it does not know go to `Config`."""
    parser = argparse.ArgumentParser(description="Make training data.", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, dest="command")
    epilog = "The flags of train.py work too, such as --columns, --seed, --sampler and --no-tool."

    def add_command(name: str, run: Callable[..., None], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, epilog=epilog, allow_abbrev=False)
        command.set_defaults(run=run, model=None)
        command.add_argument("--out", required=True, type=Path, help="a new JSON Lines file")
        return command

    summary = "sample trajectories from a teacher, and keep the right ones"
    command = add_command("collect", _collect, summary)
    _add_sampling_flags(command, default_k=1)
    command.add_argument("--examples", help="trajectories to show in the teacher's prompt")

    summary = "keep the best trajectories"
    command = add_command("rank", _rank, summary)
    _add_trajectory_flags(command)
    command.add_argument("--top", type=_count, required=True, help="how many to keep")
    command.add_argument("--prm", help="a process reward model (default: a heuristic)")
    command.add_argument(
        "--trust-remote-code", action="store_true", help="let the PRM's own code run"
    )

    summary = "splice calls into solutions that were written without a tool"
    command = add_command("stitch", _stitch, summary)
    _add_trajectory_flags(command)

    summary = "join problem sets, leaving out repeats and all that is in --eval-problems"
    command = add_command("mix", _mix, summary)
    command.add_argument("sources", nargs="+", metavar="SOURCE[=QUOTA]")

    summary = "drop the problems that a model always or never solves"
    command = add_command("filter", _filter, summary)
    _add_sampling_flags(command, default_k=8)
    return parser


def _add_sampling_flags(command: argparse.ArgumentParser, default_k: int) -> None:
    command.add_argument("--limit", type=_count, help="use only the first rows")
    command.add_argument("--model", required=True, help="a Hub id or a folder")
    command.add_argument("--problems", required=True)
    command.add_argument("--k", type=_count, default=default_k, help="tries per problem")


def _add_trajectory_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--limit", type=_count, help="use only the first rows")
    command.add_argument("--trajectories", required=True)


def _config(model: str | None, flags: list[str]) -> Config:
    """Parse the flags of train.py. For a model in a run folder, they default to that run's."""
    if not model:
        return parse_config(flags, {})
    cfg = parse_config(flags, episode_settings(model))
    return replace(cfg, model=model)


def _main() -> None:
    args, other_flags = _parser().parse_known_args()
    with exit_on_bad_input():
        cfg = _config(args.model, other_flags)
        if cfg.dry_run:
            raise ValueError("--dry-run belongs to train.py. To try things out, pass --limit 1.")
        if args.out.exists():
            raise FileExistsError(f"{args.out} exists, and is never overwritten. Pass a new --out.")
    with joined(cfg.collective_timeout, cfg.deterministic), exit_on_bad_input():
        args.run(args, cfg)


if __name__ == "__main__":
    _main()
