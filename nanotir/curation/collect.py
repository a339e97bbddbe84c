"""`curate.py collect`: real trajectories, in which a teacher runs its own code as it works."""

import argparse
import re
from collections import Counter

from nanotir.chat import PYTHON, named_call_message
from nanotir.chat.messages import system_messages
from nanotir.console import selection_summary, tally
from nanotir.curation import teacher
from nanotir.curation.inputs import distinct_problems
from nanotir.curation.server import Server
from nanotir.curation.sweep import Record, sweep, write_rows
from nanotir.data import Problem
from nanotir.ranks import share, stoppable
from nanotir.readers.messages import trajectory_from_row
from nanotir.recipes import Config, resolve_again
from nanotir.rl.agent import load_agent, load_chat, load_examples, load_toolbox, start_sandbox
from nanotir.rl.grading import Group, Verdict, judge_all, report_failures
from nanotir.rollout import Episode, Stop
from nanotir.sandbox import Sandbox

STOPPED = "Stopped. The same command resumes."
# "no_answer" counts as finished, since a program may be all the answer that there is.
_UNFINISHED = {
    "length": teacher.CUT_OFF,
    "calls": teacher.TOO_MANY_CALLS,
    "unknown_token": "a token outside the vocabulary",
}
_GRADER_FAILED = "the grader failed"


def collect(args: argparse.Namespace, cfg: Config) -> None:
    """Sample episodes from a teacher, and write the correct ones as trajectories for SFT."""
    problems, digest = distinct_problems(args.problems, args.limit, cfg)
    cfg = resolve_again(cfg, problems, args.resumed)
    examples = load_examples(args.examples)
    # Each episode gives one outcome: its row, or {"dropped": the cause}.
    if args.base_url is None:
        outcomes = _local_outcomes(problems, digest, examples, args, cfg)
    else:
        outcomes = _served_outcomes(problems, examples, args, cfg)

    rows = [outcome for outcome in outcomes if "dropped" not in outcome]
    dropped = Counter(outcome["dropped"] for outcome in outcomes if "dropped" in outcome)
    summary = selection_summary("Episodes", len(rows), dict(dropped.most_common()))
    if not rows:
        raise ValueError(f"{summary}. Fix that, and delete {args.out}.partial to sample afresh.")
    print(summary)
    print(f"Kept by domain: {tally(rows, 'domain')}")
    passing_faults = {_GRADER_FAILED, *teacher.FAULTS_OF_THE_SERVER}
    may_try_again = args.base_url is not None and not passing_faults.isdisjoint(dropped)
    write_rows(args.out, rows, keep_progress=may_try_again)
    if may_try_again:
        print(f"To try the failed episodes again, and no others, delete {args.out} and run this.")


def _local_outcomes(
    problems: list[Problem],
    digest: str,
    examples: list[Record],
    args: argparse.Namespace,
    cfg: Config,
) -> list[Record]:
    """Sample from a model on this machine, and return the outcome of each episode."""

    def trajectories(group: Group) -> list[Record]:
        outcomes = []
        for episode, verdict in group.judged:
            if cause := _why_not_imitated(episode, needs_call=cfg.tool):
                outcomes.append({"dropped": cause})
            else:
                outcomes.append(_outcome(group.problem, episode, verdict, cfg))
        return outcomes

    agent = load_agent(cfg, load_chat(cfg, examples), problems)
    with agent.sandbox, stoppable(STOPPED):
        outcomes = sweep("collect", agent, problems, digest, args.k, cfg, args.out, trajectories)
    agent.sampler.close()
    return outcomes


def _served_outcomes(
    problems: list[Problem], examples: list[Record], args: argparse.Namespace, cfg: Config
) -> list[Record]:
    """Sample from the server at --base-url, and return the outcome of each episode."""
    settings = {"model": cfg.model, "temperature": cfg.temperature, "extra_body": args.extra_body}
    server = Server(args.base_url, settings, args.retries, args.request_timeout)
    toolbox = load_toolbox(cfg)
    print(
        f"Teacher: {cfg.model} at {server.address}, with --max-response-tokens "
        f"{cfg.max_response_tokens} --max-calls {cfg.max_calls} --sampler-batch {cfg.sampler_batch}"
    )
    with start_sandbox(cfg, toolbox) as sandbox, stoppable(STOPPED):
        served = teacher.Teacher(server, sandbox, toolbox, examples, cfg)
        return _graded(served.attempts(problems, args.k, args.out), sandbox, cfg)


def _graded(
    attempts: list[tuple[Problem, teacher.Attempt]], sandbox: Sandbox, cfg: Config
) -> list[Record]:
    """Grade a served teacher's attempts, and return the outcome of each."""
    outcomes = []
    asked = []
    reasonings = []
    for problem, attempt in attempts:
        # The reasoning is not graded: an answer counts only if it is in the reply.
        stop: Stop = "answer" if re.search(r"\\boxed|```python", attempt.reply) else "no_answer"
        episode = Episode(calls=attempt.calls, reply=attempt.reply, stop=stop)
        cause = attempt.fault or _why_not_imitated(episode, needs_call=cfg.tool)
        if cause:
            outcomes.append({"dropped": cause})
        else:
            asked.append((problem, episode))
            reasonings.append(attempt.reasoning)

    verdicts = share(len(asked), lambda part: judge_all(asked[part], sandbox, cfg))
    report_failures(verdicts, cfg)
    for (problem, episode), reasoning, verdict in zip(asked, reasonings, verdicts, strict=True):
        episode.reply = teacher.with_reasoning(reasoning, episode.reply)
        outcomes.append(_outcome(problem, episode, verdict, cfg))
    return outcomes


def _why_not_imitated(episode: Episode, needs_call: bool = True) -> str | None:
    """Say why a student should not imitate this episode, even if its answer is right."""
    if episode.stop in _UNFINISHED:
        return _UNFINISHED[episode.stop]
    if any(call.malformed for call in episode.calls):
        return teacher.MALFORMED_CALL
    if needs_call and not any(call.ok for call in episode.calls):
        return "no call that ran"
    return None


def _outcome(problem: Problem, episode: Episode, verdict: Verdict, cfg: Config) -> Record:
    """Return the row of a finished episode, or {"dropped": the cause}."""
    if verdict.failure:
        return {"dropped": _GRADER_FAILED}
    if not verdict.correct:
        cause = "the score is below 1" if verdict.is_score else "the answer is wrong or missing"
        return {"dropped": cause}
    row = _trajectory_row(problem, episode, cfg)
    if not _reads_back(row):
        return {"dropped": "its text would not read back, as with a made-up call and output"}
    return row


def _reads_back(row: Record) -> bool:
    """Say whether SFT will find these same turns in the row, and no call that never ran."""
    try:
        loaded = trajectory_from_row(row)["messages"]
    except ValueError:
        return False
    return len(loaded) == len(row["messages"]) and "tool_calls" not in loaded[-1]


def _trajectory_row(problem: Problem, episode: Episode, cfg: Config) -> Record:
    """Return the row of the output file that holds this episode."""
    row: Record = {"messages": _messages(problem, episode, cfg)}
    # SFT grades a row again if it has an answer, and knows only the strict rule for maths. So an
    # episode that was graded by another rule goes without its answer.
    graded_strictly = problem.domain != "science" and not (cfg.reward_function or cfg.environment)
    if graded_strictly and problem.answer:
        row["answer"] = problem.answer
    row["domain"] = problem.domain
    if problem.row and (cfg.environment or problem.row.keys() - {"question", "answer"}):
        row["row"] = problem.row
    return row


def _messages(problem: Problem, episode: Episode, cfg: Config) -> list[Record]:
    """Return the episode as OpenAI-style messages, which belong to no call format."""
    messages: list[Record] = []
    question = problem.question
    if problem.system:  # SFT adds no prompt to a trajectory with a system message, so store it all
        messages += system_messages(cfg.prompting()["system_prompt"], problem.system)
        question = cfg.phrase(question, problem.domain)
    messages.append({"role": "user", "content": question + episode.observation})
    for call in episode.calls:
        arguments = {"code": call.code} if call.name == PYTHON else call.arguments
        messages.append(named_call_message(call.prose, call.name, arguments))
        messages.append({"role": "tool", "content": call.output})
    if episode.stop != "done":
        messages.append({"role": "assistant", "content": episode.reply})
    return messages
