"""evaluate.py: how often is a model right on problems that it has not trained on?

With k episodes of a problem, c of them right:

    avg@k    c / k: the chance that one sample is right
    pass@k   is any of the k right? What the model can reach at all. For j < k, the chance that
             j of them hold a right one
    maj@k    is the commonest answer right? What the model believes

Each is averaged over the problems.

    python evaluate.py --model M --problems F [F ...] --k K [--limit N] --out DIR
    python evaluate.py --model M --ask "What is the square root of 5212089?"
    python evaluate.py --model M --chat

From Python, `open_agent` loads a trained model for `rollout`.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from io import TextIOWrapper
from itertools import count
from pathlib import Path
from typing import Any

from nanotir.console import printable, results_table
from nanotir.data import Problem
from nanotir.errors import InputError, checking_input, exit_on_error
from nanotir.process_group import joined
from nanotir.ranks import RANKS, gather
from nanotir.recipes import Config, resolve_again
from nanotir.rl.agent import load_agent, load_chat, load_examples
from nanotir.rl.evaluation import evaluate
from nanotir.rollout import Agent, Episode, Rollout, Sampling, new_episode
from nanotir.run.folder import RunFolder, all_rows
from nanotir.run.held_out import unseen_sets
from nanotir.run.saved_model import check_budget, config_for_model, trained_questions
from nanotir.settings.checks import checked_value


def open_agent(model: str | Path, **settings: Any) -> AbstractContextManager[Agent]:
    """Load a model with the prompt, call format, budgets and tools that it was trained with.

        with open_agent("runs/mine/model") as agent:
            (episode,) = rollout(agent, ["What is the square root of 5212089?"], seed=0)

    The agent puts the model's question template around each question. `settings` are fields of
    `Config`, and override what the model records. The sampler and the sandbox end with the block.
    """
    given = {name: checked_value(name, value, Config) for name, value in settings.items()}
    return _open(config_for_model(str(model), [], **given))


def _main() -> None:
    parser = argparse.ArgumentParser(
        description="Score a model on held-out problems, with the tool.",
        epilog="The flags of train.py that shape an episode work too, such as --no-tool. "
        "For a model that nanotir trained, they default to those of its run.",
        allow_abbrev=False,
    )
    parser.add_argument("--model", required=True, help="a Hub id or a folder")
    parser.add_argument("--problems", nargs="+", help="default: the demo's held-out problems")
    parser.add_argument("--k", type=int, help="episodes per problem (default: 1)")
    parser.add_argument("--limit", type=int, help="use only the first problems of each file")
    parser.add_argument("--out", help="folder for eval.json and the episodes (default: a new one)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--examples", help="trajectories for the prompt: a few-shot baseline")
    mode.add_argument("--ask", metavar="QUESTION", help="only show one episode")
    mode.add_argument("--chat", action="store_true", help="answer question after question")
    args, other_flags = parser.parse_known_args()
    with checking_input():
        cfg = _make_config(args, other_flags)
    if args.ask:
        _ask(args.ask, cfg)
    elif args.chat:
        _chat(cfg)
    else:
        with joined(cfg.collective_timeout, cfg.deterministic):
            _run(cfg, args.examples)


def _make_config(args: argparse.Namespace, other_flags: list[str]) -> Config:
    """Turn this command's own flags, and those of train.py, into one `Config`."""
    aliases = {"eval_k": args.k, "eval_limit": args.limit, "out": args.out}
    given = {name: value for name, value in aliases.items() if value is not None}
    if args.problems:
        given["eval_problems"] = tuple(args.problems)
    cfg = config_for_model(args.model, other_flags, **given)
    if args.ask is not None and not args.ask.strip():
        raise ValueError('--ask needs a question, as in: --ask "What is 12 * 34?"')
    if (args.ask or args.chat) and (given or cfg.dry_run):
        raise ValueError(
            "asking a question saves nothing. With --ask or --chat, leave out --problems, --k, "
            "--limit, --out and --dry-run."
        )
    if args.chat and RANKS > 1:
        raise ValueError("--chat runs in one process. Start it with python, not with a launcher.")
    return cfg


@contextmanager
def _open(cfg: Config, problems: Sequence[Problem] = ()) -> Iterator[Agent]:
    """Load an agent that takes bare questions, and close it after the block.

    Pass any `problems` that may exceed --max-prompt-tokens.
    """
    if cfg.environment:
        raise InputError(
            "--ask has no row for --environment, and neither has --chat or open_agent. "
            "Run evaluate.py with --problems FILE --limit 1."
        )
    with joined(cfg.collective_timeout, cfg.deterministic):
        with checking_input():
            chat = load_chat(cfg)
            check_budget(chat, cfg)
            agent = load_agent(cfg, chat, problems)
        agent.chat.phrase = cfg.phrase
        with closing(agent.sampler), agent.sandbox:
            yield agent


def _ask(question: str, cfg: Config) -> None:
    """Show one whole episode for the question, from its prompt on."""
    with _open(cfg, [Problem(question, "")]) as agent:
        episode = new_episode(agent.chat, question)
        print(printable(agent.chat.decode(episode.tokens)), end="")
        _watch(agent, episode, cfg)


def _chat(cfg: Config) -> None:
    """Answer each line of the input in an episode of its own, until the input ends or Ctrl-C."""
    if isinstance(sys.stdin, TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")  # a byte that is not UTF-8 must not end the chat
    with suppress(EOFError, KeyboardInterrupt), _open(cfg) as agent:
        print("Type one question a line. The model does not see earlier ones. Ctrl-D quits.")
        for index in count():
            episode = new_episode(agent.chat, _read_question())
            if episode.prompt_length > cfg.max_prompt_tokens:
                print(
                    f"error: the prompt has {episode.prompt_length} tokens. Shorten the question, "
                    f"or raise --max-prompt-tokens ({cfg.max_prompt_tokens})."
                )
            else:
                _watch(agent, episode, cfg, index)
    print()  # so that the shell's prompt starts on a new line


def _read_question() -> str:
    """Return the next line of the input that is not blank."""
    question = ""
    while not question:
        question = input("\n> ").strip()
    if not sys.stdin.isatty():  # a terminal has shown it already
        print(printable(question))
    return question


def _watch(agent: Agent, episode: Episode, cfg: Config, index: int = 0) -> None:
    """Run the episode, and print each call, each output and the answer as soon as it is whole."""
    driver = Rollout(agent, Sampling(cfg.seed, cfg.eval_temperature, cfg.eval_top_p))
    shown = agent.chat.decode(episode.tokens)
    driver.add(index, episode)  # the index goes into the seed, so asking again samples anew
    while driver.running:
        length = len(episode.tokens)
        driver.step()
        if len(episode.tokens) > length:
            # Decoding only the new tokens would lose their leading space with some tokenizers.
            text = agent.chat.decode(episode.tokens)
            print(printable(text[len(shown) :]), end="", flush=True)
            shown = text
    tokens = f"{episode.response_length} of {agent.max_tokens}"
    print(f"\n\n[stop: {episode.stop}; calls: {len(episode.calls)}; tokens: {tokens}]")


def _run(asked: Config, examples: str | None) -> None:
    """Score the model on each set, save the scores and the episodes, and print a table."""
    with checking_input():
        folder = RunFolder(asked.out, "eval")
    with folder:
        with checking_input():
            sets = folder.load("eval_problems", asked)
            if not sets or asked.dry_run:
                raise ValueError("there is nothing to evaluate. Pass --problems and no --dry-run.")
            # A model's accuracy on its own training problems may be asked for, but is named so.
            trained_on = {f"{name} (trained on)": problems for name, problems in sets.items()}
            unseen = unseen_sets(sets, asked.model, trained_questions(asked.model))
            sets = unseen or trained_on
            cfg = resolve_again(asked, all_rows(sets))
            folder.check(cfg)
            chat = load_chat(cfg, load_examples(examples, all_rows(sets)))
            check_budget(chat, asked)
            agent = load_agent(cfg, chat, all_rows(sets))
            folder.start(cfg, agent.sandbox.protections())
        with agent.sandbox:
            scores, records = evaluate(agent, sets, cfg, "evaluate")
        folder.write_episodes("eval", records)
        folder.write_eval(scores | {"examples": examples})

    table = dict(scores["sets"])
    if len(sets) > 1:
        table["all"] = scores
    print(results_table(table))
    print(f"Saved in {folder.path}")
    gather(None)  # closing vLLM takes the process group down, so wait for rank 0's writing
    agent.sampler.close()


if __name__ == "__main__":
    with exit_on_error():
        _main()
