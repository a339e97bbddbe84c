"""curate.py: make training data. Each command reads files and writes one new JSON Lines file.

    for SFT    collect   real trajectories: a teacher writes its own code, reads the true output,
                         errors included, and goes on. The right ones are kept. With --base-url, the
                         teacher is on a server
               rank      the best N of them
               stitch    the baseline: calls spliced into text solutions
    for RL     mix       several sources, with no repeats and no held-out problems
               filter    the problems that a model solves only sometimes

For the flags of a command, run `python curate.py COMMAND --help`.
"""

import argparse
import json
import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from nanotir.curation import teacher
from nanotir.curation.collect import STOPPED, collect
from nanotir.curation.inputs import distinct_problems
from nanotir.curation.mix import mix_files
from nanotir.curation.rank import rank
from nanotir.curation.stitch import stitch_file
from nanotir.curation.sweep import filter_problems, saved_settings
from nanotir.errors import checking_input, exit_on_error
from nanotir.files import locked_folder
from nanotir.process_group import joined
from nanotir.ranks import RANKS, on_rank_zero, stoppable
from nanotir.recipes import Config, resolve_again
from nanotir.rl.agent import load_agent, load_chat
from nanotir.run.saved_model import check_budget, config_for_model
from nanotir.settings.flags import parse_config, parse_flags
from nanotir.settings.resolve import resolve


def _filter(args: argparse.Namespace, cfg: Config) -> None:
    """Write the problems that a model solves in some of its samples, but not in all."""
    if args.k < 2:
        raise ValueError("one sample is always or never right. Pass --k 2 or more.")
    problems, digest = distinct_problems(args.problems, args.limit, cfg)
    cfg = resolve_again(cfg, problems, args.resumed)
    agent = load_agent(cfg, load_chat(cfg), problems)
    with agent.sandbox, stoppable(STOPPED):
        filter_problems(agent, problems, digest, args.k, cfg, args.out)
    agent.sampler.close()


def _at_least(least: float, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    """Return the parser of a flag whose value is a finite number from `least` up."""

    def number(text: str) -> float:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"pass {least} or more")
        return kind(text)

    return number


def _parser() -> argparse.ArgumentParser:
    """Build the parser of the five commands. Flags that it does not know go to `Config`."""
    parser = argparse.ArgumentParser(description="Make training data.", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, dest="command")
    epilog = "The flags of train.py work too, such as --columns, --seed, --sampler and --no-tool."

    def add_command(name: str, run: Callable[..., None], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, epilog=epilog, allow_abbrev=False)
        command.set_defaults(run=run, model=None, base_url=None)
        command.add_argument("--out", required=True, type=Path, help="a new JSON Lines file")
        if name != "mix":
            command.add_argument("--limit", type=_at_least(1), help="use only the first rows")
        return command

    summary = "sample trajectories from a teacher, and keep the right ones"
    command = add_command("collect", collect, summary)
    _add_sampling_flags(command, default_k=1)
    command.add_argument("--examples", help="trajectories to show in the teacher's prompt")
    _add_server_flags(command)

    summary = "keep the best trajectories"
    command = add_command("rank", rank, summary)
    command.add_argument("--trajectories", required=True)
    command.add_argument("--top", type=_at_least(1), required=True, help="how many to keep")
    command.add_argument("--prm", help="a process reward model (default: a heuristic)")

    summary = "splice calls into solutions that were written without a tool"
    command = add_command("stitch", stitch_file, summary)
    command.add_argument("--trajectories", required=True)

    summary = "join problem sets, leaving out repeats and all that is in --eval-problems"
    command = add_command("mix", mix_files, summary)
    command.add_argument("sources", nargs="+", metavar="SOURCE[=QUOTA]")

    summary = "drop the problems that a model always or never solves"
    command = add_command("filter", _filter, summary)
    _add_sampling_flags(command, default_k=8)
    return parser


def _add_sampling_flags(command: argparse.ArgumentParser, default_k: int) -> None:
    command.add_argument("--model", required=True, help="a Hub id or a folder")
    command.add_argument("--problems", required=True)
    command.add_argument("--k", type=_at_least(1), default=default_k, help="samples per problem")


def _add_server_flags(command: argparse.ArgumentParser) -> None:
    """Add the flags of `collect` for a teacher that runs on a server."""
    flags = command.add_argument_group(
        "a teacher on a server",
        "OPENAI_API_KEY is sent only to OpenAI, or to the server that OPENAI_BASE_URL names.",
    )
    flags.add_argument(
        "--base-url",
        metavar="URL",
        help="an OpenAI-compatible server, as in http://127.0.0.1:8000/v1; --model is then a name "
        "that it serves",
    )
    flags.add_argument(
        "--extra-body",
        type=json.loads,
        metavar="JSON",
        help="""more fields for each request, as in '{"reasoning_effort": "low"}'""",
    )
    flags.add_argument(
        "--retries",
        type=_at_least(0),
        default=12,
        help="after a 429, a 5xx or a lost connection (default: 12, which takes about a minute)",
    )
    flags.add_argument(
        "--request-timeout",
        type=_at_least(0.001, float),
        default=1800.0,
        metavar="SECONDS",
        help="how long one turn may take (default: 1800)",
    )


def _served_config(model: str, flags: list[str]) -> Config:
    """Parse the flags of train.py for a teacher on a server. A named recipe keeps its budgets."""
    if RANKS > 1:
        raise ValueError("--base-url needs only one process. Start curate.py with plain python.")
    recipe, given = parse_flags(flags)
    if "environment" in given:
        raise ValueError("--environment does not work with --base-url. Use a local teacher.")
    names_recipe = "recipe" in given or "size" in given
    # The calls are the server's own, and the overlong penalty is RL's. Neither may be in the way.
    given |= {"model": model, "call_format": "hermes", "overlong_buffer": 0}
    return resolve(recipe, given, of_model={} if names_recipe else teacher.DEFAULTS)


def _main() -> None:
    args, other_flags = _parser().parse_known_args()
    with checking_input():
        if args.base_url is not None:
            if not isinstance(args.extra_body or {}, dict):
                raise ValueError('--extra-body is a JSON object, as in {"top_p": 0.9}.')
            cfg = _served_config(args.model, other_flags)
        elif args.model:
            cfg = config_for_model(args.model, other_flags)
        else:
            cfg = parse_config(other_flags)
        if cfg.dry_run:
            raise ValueError("--dry-run belongs to train.py. To try things out, pass --limit 1.")
    with joined(cfg.collective_timeout, cfg.deterministic), checking_input(), ExitStack() as stack:
        lock = args.out.with_name(f".{args.out.name}.lock")
        on_rank_zero(lambda: stack.enter_context(locked_folder(lock, owner=args.out)))
        if args.out.exists():
            raise FileExistsError(f"{args.out} exists, and is never overwritten. Pass a new --out.")
        args.resumed = saved_settings(args.out)  # read once: a progress file can be large
        if args.model and args.base_url is None and not args.resumed:
            check_budget(load_chat(cfg), cfg)
        args.run(args, cfg)


if __name__ == "__main__":
    with exit_on_error():
        _main()
