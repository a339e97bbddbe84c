"""evaluate.py: how often is a model right on problems that it has not trained on?

With k episodes of a problem, c of them right:

    avg@k    c / k: the chance that one sample is right
    pass@k   is any of the k right? What the model can reach at all. For j < k, the chance that
             j of them hold a right one
    maj@k    is the commonest answer right? What the model believes

Each is averaged over the problems.

    python evaluate.py --model M --problems F [F ...] --k K [--limit N] --out DIR
    python evaluate.py --model M --ask "What is 12 * 34?"
"""

import argparse

from nanotir.console import printable, results_table
from nanotir.data import Problem
from nanotir.errors import checking_input, exit_on_error
from nanotir.process_group import joined
from nanotir.ranks import gather
from nanotir.recipes import Config, resolve_again
from nanotir.rl.agent import load_agent, load_chat
from nanotir.rl.evaluation import evaluate
from nanotir.rollout import rollout
from nanotir.run.folder import RunFolder, all_rows
from nanotir.run.held_out import unseen_sets
from nanotir.run.plan import check_room_to_think
from nanotir.run.saved_model import config_for_model, episode_settings, trained_questions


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
    parser.add_argument("--ask", metavar="QUESTION", help="only show one episode")
    args, other_flags = parser.parse_known_args()
    with checking_input():
        cfg = _make_config(args, other_flags)
    with joined(cfg.collective_timeout, cfg.deterministic):
        if args.ask:
            _ask(args.ask, cfg)
        else:
            _run(cfg)


def _make_config(args: argparse.Namespace, other_flags: list[str]) -> Config:
    """Turn this command's own flags, and those of train.py, into one `Config`."""
    aliases = {"eval_k": args.k, "eval_limit": args.limit, "out": args.out}
    given = {name: value for name, value in aliases.items() if value is not None}
    if args.problems:
        given["eval_problems"] = tuple(args.problems)
    cfg = config_for_model(args.model, other_flags, **given)
    if args.ask is not None and not args.ask.strip():
        raise ValueError('--ask needs a question, as in: --ask "What is 12 * 34?"')
    if args.ask and (given or cfg.dry_run):
        raise ValueError(
            "--ask shows one episode and saves nothing. Leave out --problems, --k, --limit, "
            "--out and --dry-run."
        )
    if args.ask and cfg.environment:
        raise ValueError("--ask has no row for --environment. Pass --problems FILE --limit 1.")
    return cfg


def _ask(question: str, cfg: Config) -> None:
    """Sample one episode for the question, and print it."""
    with checking_input():
        agent = load_agent(cfg, load_chat(cfg), [Problem(question, "")])
    with agent.sandbox:
        (episode,) = rollout(
            agent,
            [cfg.phrase(question)],
            seed=cfg.seed,
            temperature=cfg.eval_temperature,
            top_p=cfg.eval_top_p,
        )
    agent.sampler.close()
    print(printable(agent.chat.decode(episode.tokens)))
    tokens = f"{episode.response_length} of {agent.max_tokens}"
    print(f"\n[stop: {episode.stop}; calls: {len(episode.calls)}; tokens: {tokens}]")


def _run(cfg: Config) -> None:
    """Score the model on each set, save the scores and the episodes, and print a table."""
    with checking_input():
        folder = RunFolder(cfg.out, "eval")
    with folder:
        with checking_input():
            sets = folder.load("eval_problems", cfg)
            if not sets or cfg.dry_run:
                raise ValueError("there is nothing to evaluate. Pass --problems and no --dry-run.")
            # A model's accuracy on its own training problems may be asked for, but is named so.
            trained_on = {f"{name} (trained on)": problems for name, problems in sets.items()}
            unseen = unseen_sets(sets, cfg.model, trained_questions(cfg.model))
            sets = unseen or trained_on
            cfg = resolve_again(cfg, all_rows(sets))
            folder.check(cfg)
            chat = load_chat(cfg)
            if not episode_settings(cfg.model):  # or the budget is the one that it was trained with
                check_room_to_think(chat, cfg)
            agent = load_agent(cfg, chat, all_rows(sets))
            folder.start(cfg, agent.sandbox.protections())
        with agent.sandbox:
            scores, records = evaluate(agent, sets, cfg, "evaluate")
        folder.write_episodes("eval", records)
        folder.write_eval(scores)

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
