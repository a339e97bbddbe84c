"""evaluate.py: its scores, its command, --ask, --chat and `open_agent`."""

import io
import json
import os
import random
import signal
import subprocess
import sys
from itertools import combinations, permutations
from statistics import fmean

import psutil
import pytest
from helpers import (
    END,
    ROOT,
    Job,
    ScriptedSampler,
    call_text,
    ids,
    majority,
    read_jsonl,
    write_jsonl,
)

from nanotir.chat import Chat
from nanotir.data import Problem
from nanotir.evaluate import open_agent
from nanotir.recipes import Config
from nanotir.reporting.compare import percent_with_interval
from nanotir.rl.evaluation import evaluate, pass_at_k
from nanotir.rl.intervals import accuracy_interval, interval
from nanotir.rollout import Agent, Rollout, rollout
from nanotir.run.saved_model import save_model
from nanotir.sampler import TransformersSampler
from nanotir.sandbox import Sandbox


def test_pass_at_k():
    assert [pass_at_k(8, 3, k) for k in (2, 4, 8)] == pytest.approx([0.6429, 0.9286, 1], abs=1e-4)
    assert [pass_at_k(4, 1, k) for k in (1, 2, 4)] == [0.25, 0.5, 1]


@pytest.mark.parametrize(
    "answers, expected",
    [
        (["7", None, None], 1),
        ([None], 0),
        (["7", "5"], 0.5),
        (["7.0", "07", "5"], 1),
        (["7", "5", "5.0"], 0),
    ],
)
def test_majority(answers, expected):
    assert majority(answers, "7") == expected


def test_the_interval_is_close_to_the_binomial_one():
    assert interval([0, 1] * 200) == pytest.approx([0.451, 0.549], abs=0.006)


def test_scores(chat, sandbox):
    scripts = [[f"\\boxed{{{answer}}}{END}"] for answer in (7, 7, 7, 5, 5, 9)]
    scripts += [[call_text(chat, code, "Let me see."), END] for code in ("7", "1 / 0")]
    agent = Agent(chat, ScriptedSampler(chat, scripts), sandbox, 500, 2)
    scores, records = evaluate(agent, {"one": [Problem("Q?", "7")]}, Config(eval_k=8), "test")
    expected = {"avg": 0.375, "pass": 1, "maj": 1, "k": 8, "problems": 1, "tool_calls": 0.25}
    expected |= {"tool_success": 0.5, "stops": {"answer": 6, "no_answer": 2}}
    assert expected.items() <= scores.items() and expected.items() <= scores["sets"]["one"].items()
    assert scores["pass_at"] == pytest.approx({"1": 0.375, "2": 9 / 14, "4": 13 / 14, "8": 1})
    lengths = [[len(ids(chat, turn)) for turn in script] for script in scripts]
    assert scores["tokens_per_turn"] == fmean(sum(lengths, []))
    assert scores["tokens_before_call"] == len(ids(chat, "Let me see."))
    assert [record["correct"] for record in records] == [True] * 3 + [False] * 5


def scored(chat, sandbox, problems, answers, **settings):
    scripts = [[f"\\boxed{{{answer}}}{END}"] for answer in answers]
    agent = Agent(chat, ScriptedSampler(chat, scripts), sandbox, 500, 2)
    return evaluate(agent, {"one": problems}, Config(**settings), "test")[0]


def test_repeated_rows_are_more_samples_of_one_problem(chat, sandbox):
    problems = [Problem(question, "7") for question in ("A b?", "C?", "a  B?", "D?", "A b?")]
    answers = [7, 7] + [5, 5] + [5, 5] + [7, 5]  # "D?" is over the limit
    scores = scored(chat, sandbox, problems, answers, eval_k=2, eval_limit=2)
    assert (scores["problems"], scores["k"], scores["avg"]) == (2, 2, 0.25)  # 3 of 6, and 0 of 2
    assert scores["pass"] == pytest.approx((1 - 3 / 15) / 2)
    assert scores["maj"] == pytest.approx((1 + 0 + 0.5) / 3 / 2)
    assert scores["interval"] == accuracy_interval([0.5, 0]) and "score" not in scores


def test_evenly_repeated_rows_give_pass_at_more_samples(chat, sandbox):
    scores = scored(chat, sandbox, [Problem("Q?", "7")] * 4, [7, 5, 5, 5])
    assert scores["pass_at"] == {"1": 0.25, "2": 0.5, "4": 1}


@pytest.mark.parametrize(
    "answers, means",
    [
        ([0.5, 0.25, 0.75], [0.375, 0.75]),
        ([0.5, "x", 0.75], [-0.25, 0.75]),  # a failure gets --wrong-reward,
        ([-9, "x", -5], [-9, -5]),  # or the lowest score, if that is lower
    ],
)
def test_the_mean_score_is_by_problem_and_no_failure_raises_it(
    chat, sandbox, tmp_path, answers, means
):
    (tmp_path / "own.py").write_text("def f(problem, episode): return float(episode.reply[7:-1])")
    problems = [Problem(question, "7") for question in "AAB"]
    scores = scored(chat, sandbox, problems, answers, reward_function=f"{tmp_path}/own.py:f")
    assert scores["score"] == scores["sets"]["one"]["score"] == fmean(means)
    assert scores["score_interval"] == means


def test_the_vote_follows_a_reward_function_that_refuses_the_gold_answer(chat, sandbox, tmp_path):
    (tmp_path / "mine.py").write_text("def score(problem, episode): return 'so' in episode.reply")
    for replies, expected in ((["7"], 0), (["7", "7", "so 7"], 0), (["7", "so 7", "so 5"], 1)):
        cfg = Config(reward_function=f"{tmp_path}/mine.py:score", eval_k=len(replies))
        scripts = [[f"{reply[:-1]}\\boxed{{{reply[-1]}}}{END}"] for reply in replies]
        agent = Agent(chat, ScriptedSampler(chat, scripts), sandbox, 500, 2)
        scores, _ = evaluate(agent, {"one": [Problem("Q?", "7")]}, cfg, "test")
        assert scores["maj"] == expected


def test_each_domain_has_its_grader(chat, sandbox):
    sets = {
        "math": [Problem("Q?", "50.7")],
        "science": [Problem("Q?", "50.7", "science")],
        "code": [Problem("Q?", "", "code", {"test_code": "assert f(2) == 4"})],
        "broken": [Problem("Q?", "", "code", {"inputs": ["1"], "outputs": []})],
    }
    reply = "\\boxed{50.58}\n```python\ndef f(x): return 2 * x\n```" + END
    agent = Agent(chat, ScriptedSampler(chat, [[reply]] * 4), sandbox, 500, 2)
    scores, records = evaluate(agent, sets, Config(), "test")
    assert [own["avg"] for own in scores["sets"].values()] == [0, 1, 1, 0]
    assert scores["grader_failures"] == 1 and "ValueError" in records[3]["grader_failure"]
    assert [scores[f"accuracy_{name}"] for name in ("math", "science", "code")] == [0, 1, 0.5]


def test_pass_at_k_is_the_share_of_all_subsets():
    for n in range(1, 9):
        for right in range(n + 1):
            for k in range(1, n + 1):
                subsets = combinations([True] * right + [False] * (n - right), k)
                assert pass_at_k(n, right, k) == pytest.approx(fmean(map(any, subsets)))


def test_majority_is_the_mean_over_all_ways_to_break_a_tie():
    rng = random.Random(0)
    values = {"7": 7, "7.0": 7, "07": 7, "5": 5, "05": 5, "9": 9, None: None}
    for _ in range(100):
        answers = rng.choices(list(values), k=rng.randint(1, 8))
        cast = [values[answer] for answer in answers if answer]
        wins = [bool(cast) and max(order, key=cast.count) == 7 for order in permutations([7, 5, 9])]
        assert majority(answers, "7") == pytest.approx(fmean(wins))


def test_without_the_tool_nothing_runs(tiny_model, sandbox):
    chat = Chat(tiny_model, **Config(tool=False, call_format="hermes").prompting())
    reply = "```python\n1\n```\n<tool_call>{}</tool_call>\\boxed{7}" + END
    agent = Agent(chat, ScriptedSampler(chat, [[reply]]), sandbox, 500, 2)
    scores, _ = evaluate(agent, {"one": [Problem("Q?", "7")]}, Config(), "test")
    assert (scores["avg"], scores["tool_calls"], agent.sampler.stops[0]) == (1, 0, ())
    assert "tool" not in chat.decode(chat.prompt("Q?")) and "Python" not in chat.decode(
        chat.prompt("Q?")
    )


def test_two_ranks_count_each_problem_once(tiny_model, tmp_path):
    rows = [{"question": f"{n}?", "answer": a} for n, a in enumerate([1, 2, 0, 1, 2])]
    (tmp_path / "own.py").write_text("def score(problem, episode): return 1 / int(problem.answer)")
    flags = ["--model", tiny_model, "--problems", write_jsonl(tmp_path / "p.jsonl", rows)]
    flags += ["--reward-function", "own.py:score", "--out", "e"]
    Job("evaluate.py", *flags, cwd=tmp_path, ranks=2).finish()
    scores = json.loads((tmp_path / "e" / "eval.json").read_text())
    assert (scores["avg"], scores["problems"], scores["grader_failures"]) == (0.4, 5, 1)
    episodes = read_jsonl(tmp_path / "e" / "episodes" / "eval.jsonl")
    assert [episode["question"] for episode in episodes] == [row["question"] for row in rows]


def test_a_score_of_none_or_all_has_the_exact_binomial_bound():
    assert percent_with_interval({(str(n), ""): 0.0 for n in range(30)}) == "0.0"
    assert accuracy_interval([0] * 30) == pytest.approx([0, 0.1157], abs=1e-4)
    assert accuracy_interval([1] * 30) == pytest.approx([0.8843, 1], abs=1e-4)
    assert accuracy_interval([0, 1] * 200) == interval([0, 1] * 200)


def test_one_episode_is_shown_and_nothing_is_saved(run, taught, tmp_path, capsys):
    model, chat, _ = taught
    flags = ["--system-prompt", "", "--call-format", "hermes" if chat._hermes else "fenced"]
    flags += ["--eval-temperature", 0, "--sampler", "transformers", "--dtype", "float32"]
    run("evaluate.py", "--model", model, "--ask", "Q?", *flags)
    printed = capsys.readouterr().out
    start = chat.decode(chat.prompt("Q?"))
    assert printed.count(start) == printed.count("6*7") == printed.count("\\boxed{4") == 1
    assert chat.decode(chat.tool_reply("42")) in printed and "[stop: answer; calls: 1;" in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--ask", " "], "needs a question"),
        (["--ask", "Q?", "--out", "x"], "saves nothing"),
        (["--chat", "--k", "2"], "saves nothing"),
        (["--chat", "--ask", "Q?"], "^2$"),  # argparse's exit status
    ],
)
def test_bad_input(run, tiny_model, flags, message):
    with pytest.raises(SystemExit, match=message):
        run("evaluate.py", "--model", tiny_model, *flags)


def test_examples_are_recorded_and_may_not_solve_a_scored_problem(run, tiny_model, tmp_path):
    question = "How many legs do 17 spiders have?"
    write_jsonl(tmp_path / "examples.jsonl", [{"question": question, "response": "\\boxed{136}"}])
    write_jsonl(tmp_path / "new.jsonl", [{"question": "What is 3 + 4?", "answer": 7}])
    write_jsonl(tmp_path / "shown.jsonl", [{"question": question, "answer": 136}])
    command = ["evaluate.py", "--model", tiny_model, "--examples", "examples.jsonl"]
    command += ["--max-response-tokens", 4, "--overlong-buffer", 0, "--sampler", "transformers"]

    run(*command, "--problems", "new.jsonl", "--out", "new")
    assert json.loads((tmp_path / "new/eval.json").read_text())["examples"] == "examples.jsonl"
    with pytest.raises(SystemExit, match=r"example 1 of examples.jsonl solves a problem"):
        run(*command, "--problems", "new.jsonl", "shown.jsonl")


@pytest.fixture
def trained(taught, tmp_path):
    """The taught model as a run saves it. Its template turns "Q" into the "Q?" that it knows."""
    model, chat, policy = taught
    cfg = Config(
        model=model,
        call_format="hermes" if chat._hermes else "fenced",
        system_prompt="",
        question_templates=("math={question}?",),
        max_prompt_tokens=300,
        max_response_tokens=234,
        max_calls=5,
    )
    save_model(policy, tmp_path / "trained", chat, cfg, set())
    return tmp_path / "trained"


@pytest.fixture
def chat_with(run, monkeypatch):
    def chat_with(model, typed):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8"))
        run("evaluate.py", "--model", model, "--chat", "--eval-temperature", 0)

    return chat_with


def test_a_chat_answers_each_line_and_outlives_bad_ones(chat_with, trained, capsys):
    chat_with(trained, b"Q\n\n  \n" + b"\xff" * 200 + b"\nQ")
    start, *replies = capsys.readouterr().out.split("\n> ")
    first, too_long, last = [reply for reply in replies if reply.strip()]
    assert start.count("Sampler:") == 1 and "Sampler:" not in first + too_long + last
    for answer in (first, last):
        assert answer.startswith("Q\n") and "[stop: answer; calls: 1;" in answer
        assert answer.index("6*7") < answer.index("42") < answer.index("\\boxed{4")
    _, error = too_long.strip().splitlines()
    assert error.startswith("error: the prompt has") and "--max-prompt-tokens (300)" in error


def test_a_chat_shows_a_call_while_it_runs_and_no_control_character(
    chat_with, trained, monkeypatch, capsys
):
    shown = []
    submit, step = Sandbox.submit, Rollout.step
    slow_and_loud = "import time; time.sleep(0.5); print('\\x1b[2J')"

    def watched_step(driver):
        if driver.running[0].pending:
            shown.append(capsys.readouterr().out)
        step(driver)

    monkeypatch.setattr(Sandbox, "submit", lambda sandbox, code: submit(sandbox, slow_and_loud))
    monkeypatch.setattr(Rollout, "step", watched_step)
    chat_with(trained, b"Q\n")
    later = "".join(shown[1:]) + capsys.readouterr().out
    assert "6*7" in shown[0] and "[2J" not in shown[0]
    assert "?[2J" in later and "\x1b" not in later


def test_ctrl_c_in_an_episode_ends_the_chat(chat_with, trained, monkeypatch, capsys):
    before = psutil.Process().children(recursive=True)
    monkeypatch.setattr(Rollout, "step", lambda driver: signal.raise_signal(signal.SIGINT))
    chat_with(trained, b"Q\nagain\n")
    assert "again" not in capsys.readouterr().out
    assert set(psutil.Process().children(recursive=True)) <= set(before)


@pytest.mark.slow
def test_a_chat_answers_through_pipes_until_ctrl_c(trained):
    command = [sys.executable, "evaluate.py", "--model", trained, "--chat"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=ROOT, text=True, process_group=0, **pipes) as chat:
        for _ in range(2):
            print("Q", file=chat.stdin, flush=True)
            assert any(line.startswith("[stop:") for line in chat.stdout)
        os.killpg(chat.pid, signal.SIGINT)  # as a terminal does
        assert chat.wait(60) == 0 and "Traceback" not in chat.stderr.read()


def test_a_chat_refuses_several_ranks(tiny_model, tmp_path):
    job = Job("evaluate.py", "--model", tiny_model, "--chat", cwd=tmp_path, ranks=2)
    assert "--chat runs in one process" in job.finish(status=1)


def test_open_agent_needs_nothing_retyped_and_closes_all(trained, taught, monkeypatch):
    closed = []
    monkeypatch.setattr(TransformersSampler, "close", lambda sampler: closed.append(sampler))
    before = psutil.Process().children(recursive=True)
    with pytest.raises(KeyError), open_agent(trained) as agent:
        (episode,) = rollout(agent, ["Q"], seed=0, temperature=0)
        raise KeyError
    assert episode.tokens[: episode.prompt_length] == taught[1].prompt("Q?")
    assert [call.output for call in episode.calls] == ["42"] and episode.stop == "answer"
    assert (agent.max_tokens, agent.max_calls) == (234, 5)
    assert closed == [agent.sampler]
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def test_open_agent_has_the_models_tools(taught, tmp_path):
    model, chat, policy = taught
    (tmp_path / "own.py").write_text('def now() -> int:\n    """Tell the time."""\n    return 1')
    cfg = Config(model=model, call_format="hermes", tools=(f"{tmp_path}/own.py:now",))
    save_model(policy, tmp_path / "model", chat, cfg, set())
    with open_agent(tmp_path / "model") as agent:
        assert agent.toolbox.names == ["now"]


def test_open_agent_takes_settings_as_flags(trained, taught):
    with open_agent(trained, max_calls=1, question_templates=[]) as agent:
        assert agent.max_calls == 1 and agent.chat.prompt("Q") == taught[1].prompt("Q")
    with pytest.raises(ValueError, match="max_cals"):
        open_agent(trained, max_cals=1)


def test_a_chat_of_a_folder_alone_names_open_agent(tiny_model):
    with pytest.raises(ValueError, match="open_agent"):
        Chat(tiny_model)


@pytest.mark.slow
def test_evaluation_imports_nothing_of_training():
    code = "import sys, evaluate; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {
        "nanotir.variants.ppo",
        "nanotir.sft",
        "nanotir.run.progress",
        "nanotir.train",
    } & set(imported)
