"""curate.py: collect, filter, rank, stitch and mix."""

import json
import shutil
import signal
import subprocess
from dataclasses import asdict, replace

import pytest
import torch
from helpers import (
    END,
    LAUNCH,
    ROOT,
    Job,
    ScriptedSampler,
    call_text,
    play,
    read_jsonl,
    save_tiny_model,
    trajectory,
    write_jsonl,
)
from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer

from nanotir.chat import Chat, named_call_message
from nanotir.curation.collect import _messages, _outcome, _why_not_imitated
from nanotir.curation.mix import mix
from nanotir.curation.rank import _as_text
from nanotir.curation.stitch import stitch
from nanotir.curation.sweep import ProgressFile, sweep
from nanotir.data import Problem, load_problems, load_trajectories
from nanotir.recipes import Config
from nanotir.rl.agent import load_agent, load_chat
from nanotir.rl.grading import Verdict
from nanotir.rollout import Agent, Episode, rollout
from nanotir.tools import Toolbox

fenced = pytest.mark.parametrize("taught", ["fenced"], indirect=True)
EPISODES = ["--system-prompt", "", "--sampler", "transformers", "--dtype", "float32"]


@pytest.mark.parametrize("chat", ["hermes"], indirect=True)
def test_only_episodes_that_ran_code_and_answered_are_kept(chat, sandbox):
    works, fails = call_text(chat, "6 * 7"), call_text(chat, "1 / 0")
    right = "\\boxed{42}" + END
    kept = [[works, right], [fails, works, right]]
    dropped = [
        [works, works, works, works],
        [right],
        [fails, right],
        ["<tool_call>?" + END, works, right],
    ]
    episodes, _ = play(chat, sandbox, *kept, *dropped)
    assert [_why_not_imitated(episode) for episode in episodes] == [
        None,
        None,
        "too many calls, see --max-calls",
        "no call that ran",
        "no call that ran",
        "a malformed call",
    ]


def price(item: str) -> int:
    """Look up what an item costs.

    Args:
        item: Its name.
    """
    return 42


def test_a_named_call_is_written_as_the_model_made_it(tiny_model, sandbox):
    toolbox = Toolbox({"price": price})
    chat = Chat(tiny_model, "hermes", "", tools=toolbox.schemas)

    def episode_with(arguments):
        call = json.dumps({"name": "price", "arguments": arguments})
        script = [f"So\n<tool_call>\n{call}\n</tool_call>{END}", "\\boxed{42}" + END]
        agent = Agent(chat, ScriptedSampler(chat, [script]), sandbox, 999, 3, toolbox=toolbox)
        return rollout(agent, ["Q?"], seed=0)[0]

    episode = episode_with({"item": "pen"})
    assert _why_not_imitated(episode) is None
    messages = _messages(Problem("Q?", "42"), episode, Config())
    assert chat.encode(messages) == (episode.tokens, episode.mask)
    assert _why_not_imitated(episode_with(["pen"])) == "a malformed call"


def coin_flips(folder, count):
    """The taught model answers 42 or 43. So it solves these sometimes, and the last never."""
    rows = [{"question": "Q" + "?" * n, "answer": 42} for n in range(1, count)]
    return write_jsonl(folder / "p.jsonl", [*rows, {"question": "Never?", "answer": 7}])


@fenced
def test_filter_keeps_and_labels_what_is_solved_sometimes(run, taught, tmp_path, capsys):
    flags = ["--model", taught[0], "--problems", coin_flips(tmp_path, 5), *EPISODES]
    run("curate.py", "filter", *flags, "--out", "f.jsonl")
    rows = read_jsonl(tmp_path / "f.jsonl")
    assert "(never solved)" in capsys.readouterr().out
    assert len(load_problems("f.jsonl")) == len(rows)
    labels = ["hard"] * 2 + ["medium"] * 3 + ["easy"] * 2
    assert [row["difficulty"] for row in rows] == [labels[int(8 * r["accuracy"]) - 1] for r in rows]
    assert all(row["answer"] == "42" and 0 < row["accuracy"] < 1 for row in rows)

    (tmp_path / "rewards.py").write_text("def right(problem, episode): return True")
    with pytest.raises(SystemExit, match=r"kept 0 of 5; dropped 5 \(always solved\)"):
        run("curate.py", "filter", *flags, "--out", "g", "--reward-function", "rewards.py:right")

    flags += ["--trajectories", "None", "--eval-problems", "None", "--steps", 1, "--out", "run"]
    run("train.py", *flags, "--filter-k", 8)
    kept = {problem.question for problem in load_problems("run/filtered.jsonl")}
    assert {e["question"] for e in read_jsonl("run/episodes/step-0001.jsonl")} == kept
    assert "Never?" not in kept and "accuracy_math" in read_jsonl("run/metrics.jsonl")[0]


SCORES = """
import itertools
calls = itertools.count()
def score(problem, episode):
    return float(problem.answer) + (next(calls) % 2 / 10 if "vary" in problem.question else 0)
"""


@fenced
def test_scores_are_filtered_by_whether_they_differ(run, taught, tmp_path, capsys):
    (tmp_path / "scores.py").write_text(SCORES)
    golds = {"Low, and vary?": 0.2, "High, and vary?": 5, "Flat?": 0.83}
    rows = [{"question": question, "answer": gold} for question, gold in golds.items()]
    flags = ["--model", taught[0], "--problems", write_jsonl(tmp_path / "p.jsonl", rows), *EPISODES]
    flags += ["--reward-function", "scores.py:score", "--k", 4, "--max-response-tokens", 200]
    run("curate.py", "filter", *flags, "--out", "f.jsonl", "--overlong-buffer", 0)
    assert "dropped 1 (always the same score)" in capsys.readouterr().out
    assert [problem.question for problem in load_problems("f.jsonl")] == list(golds)[:2]


def test_collect_says_that_a_score_is_below_1():
    outcome = _outcome(Problem("Q?", ""), Episode(), Verdict(0.83, is_score=True), Config())
    assert outcome == {"dropped": "the score is below 1"}


@fenced
@pytest.mark.slow
def test_a_killed_collect_of_two_ranks_resumes_on_one(run, taught, tmp_path):
    flags = ["collect", "--model", taught[0], "--problems", coin_flips(tmp_path, 10), *EPISODES]
    flags += ["--k", 2, "--sampler-batch", 1, "--deterministic"]
    run("curate.py", *flags, "--out", "unbroken.jsonl")

    job = Job("curate.py", *flags, "--out", "c", cwd=tmp_path, ranks=2)
    progress = tmp_path / "c.partial"
    job.wait_until(lambda: progress.exists() and progress.read_text().count("\n") > 1)
    job.ranks[0].kill()
    job.ranks[1].kill()
    job.ranks[0].join()
    assert job.ranks[0].exitcode == -signal.SIGKILL
    with pytest.raises(SystemExit, match="--temperature was 1.0, not 0.5"):
        run("curate.py", *flags, "--out", "c", "--temperature", 0.5)
    assert "Resuming after" in Job("curate.py", *flags, "--out", "c", cwd=tmp_path).finish()
    assert load_trajectories("c") == load_trajectories("unbroken.jsonl")
    assert not progress.exists()


@pytest.mark.parametrize("bytes_lost, sampled_again", [(0, "C"), (1, "C"), (9, "BC")])
def test_a_sweep_resumes_wherever_a_kill_cut_its_last_line(
    tiny_model, tmp_path, bytes_lost, sampled_again
):
    cfg = Config(
        model=tiny_model,
        system_prompt="",
        sampler="transformers",
        sampler_batch=1,  # With k = 4, each problem is then a chunk.
        max_response_tokens=4,
        overlong_buffer=0,
    )
    problems = [Problem(question, "1") for question in "ABC"]
    out, progress = tmp_path / "out", tmp_path / "out.partial"
    sampled = []

    def to_rows(group):
        sampled.append(group.problem.question)
        return [{"question": group.problem.question}]

    agent = load_agent(cfg, load_chat(cfg))
    with agent.sandbox:
        unbroken = sweep("filter", agent, problems, "x", 4, cfg, out, to_rows)
        whole = progress.read_bytes()
        end_of_b = whole.index(b'{"done": 3')
        progress.write_bytes(whole[: end_of_b - bytes_lost])
        sampled.clear()
        assert sweep("filter", agent, problems, "x", 4, cfg, out, to_rows) == unbroken
    assert sampled == list(sampled_again)
    assert progress.read_bytes() == whole


def test_only_what_shapes_a_sweep_binds_its_resume(tmp_path):
    out, own = tmp_path / "out", tmp_path / "own.py"
    own.write_text("def score(problem, episode): return True")
    cfg = Config(reward_function=f"{own}:score")
    elsewhere = replace(cfg, trajectories="/other/t.jsonl", eval_problems=("/other/e",), lr=1.0)
    chunk = {"done": 1, "rows": []}
    write_jsonl(tmp_path / "out.partial", [asdict(elsewhere) | {"inputs": "x"}, chunk])

    assert ProgressFile(out, cfg, "x", former_inputs="x").entries == [chunk]
    with pytest.raises(ValueError, match="--max-calls was 3, not 4"):
        ProgressFile(out, replace(cfg, max_calls=4), "x", "")
    own.write_text("def score(problem, episode): return False")
    with pytest.raises(ValueError, match="own.py:score has changed"):
        ProgressFile(out, cfg, "x", "")


def test_commands_leave_out_a_bad_row_and_an_unfinished_answer(run, tmp_path, capsys):
    rows = [vars(trajectory(box=box, gold="408")) for box in ("408", "12 \\times 34")]
    file = write_jsonl(tmp_path / "t.jsonl", [*rows, {"messages": []}])
    run("curate.py", "rank", "--trajectories", file, "--top", 9, "--out", "r")
    assert [row["messages"][-1]["content"] for row in read_jsonl("r")] == ["\\boxed{408}"]

    rows = [{"question": question, "answer": "1"} for question in "ABC"]
    file = write_jsonl(tmp_path / "p.jsonl", [*rows, {"question": "D", "answer": ""}])
    run("curate.py", "mix", file, "--eval-problems", "None", "--out", "m")
    assert len(read_jsonl("m")) == 3
    assert "line 4" in "".join(capsys.readouterr())


def test_rank_and_stitch_take_rows_with_named_calls(run, tmp_path, capsys):
    named = vars(trajectory())
    named["messages"][1] = named_call_message("Look it up.", "price", {"code": 7, "item": "pen"})
    unanswered = {"messages": named["messages"][:2]}
    plain = {"question": "Q", "response": "6 * 7 = 42"}
    file = write_jsonl(tmp_path / "t.jsonl", [named, unanswered, plain])

    run("curate.py", "rank", "--trajectories", file, "--top", 1, "--out", "r")
    assert read_jsonl("r")[0]["messages"] == named["messages"]
    assert "```python\nprice(code=7, item='pen')\n```" in _as_text(named["messages"][1])
    run("curate.py", "stitch", "--trajectories", file, "--out", "s")
    counts = "kept 1 of 3; dropped 1 (no question or no final reply); dropped 1 (it has calls"
    assert counts in capsys.readouterr().out


def test_rank_by_the_heuristic_drops_wrong_answers_first(run, tmp_path, capsys):
    rows = [vars(trajectory(box=box)) for box in ("41", "42", "42", "42")]
    for row, prose in zip(rows, ["word " * 99, "", "word " * 9, "word " * 50], strict=True):
        row["messages"][1]["content"] = prose
    rows[3]["messages"][2]["content"] = "NameError: x"
    file = write_jsonl(tmp_path / "t.jsonl", rows)
    run("curate.py", "rank", "--trajectories", file, "--top", 2, "--out", "r.jsonl")
    assert [row["score"] for row in read_jsonl("r.jsonl")] == [0.1, 0.01]
    assert "a heuristic, not a reward model" in capsys.readouterr().out


def test_rank_by_a_prm_runs_none_of_its_code(run, tmp_path):
    """The folder is laid out as Qwen2.5-Math-PRM's is."""
    folder = save_tiny_model(tmp_path / "prm", "qwen2", vocab_size=300)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<extra_0>"]})
    tokenizer.save_pretrained(folder)
    body = AutoModel.from_pretrained(folder).eval()
    head = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    config = json.loads((tmp_path / "prm" / "config.json").read_text())
    config["architectures"] = ["Qwen2ForProcessRewardModel"]
    config["auto_map"] = {"AutoModel": "own.Model", "AutoConfig": "own.Config"}
    (tmp_path / "prm" / "config.json").write_text(json.dumps(config))
    (tmp_path / "prm" / "own.py").write_text("open('the code ran', 'w')")

    def save_weights():
        weights = torch.nn.ModuleDict({"model": body, "score": head}).state_dict()
        weights["lm_head.weight"] = torch.zeros(300, 32)
        save_file(weights, tmp_path / "prm" / "model.safetensors")

    def expected(question):
        steps = ["```python\n6*7\n```", "```output\n42\n```", "\\boxed{42}"]
        text = f"<|im_start|>user\n{question}{END}\n<|im_start|>assistant\n"
        chances = []
        for step in steps:  # the model is causal, so each step can be judged on its own prefix
            text += step + "<extra_0>"
            logits = head(body(torch.tensor([tokenizer.encode(text)])).last_hidden_state)[0, -1]
            chances.append(logits.softmax(-1)[1].item())
        return sum(chances) / 3

    questions = ["A?", "Bb?", "Ccc?", "D" * 3000]
    file = write_jsonl(tmp_path / "t.jsonl", [vars(trajectory(q)) for q in questions])
    flags = ["rank", "--trajectories", file, "--top", 2, "--prm", folder, "--dtype", "float32"]
    with pytest.raises(SystemExit, match="has no weight score.0"):
        run("curate.py", *flags, "--out", "r.jsonl")
    save_weights()
    run("curate.py", *flags, "--out", "r.jsonl")
    best = sorted(map(expected, questions[:3]), reverse=True)[:2]
    assert [row["score"] for row in read_jsonl("r.jsonl")] == pytest.approx(best, abs=1e-5)
    assert not (tmp_path / "the code ran").exists()

    head[2].bias.data[0] = torch.nan
    save_weights()
    with pytest.raises(SystemExit, match="not numbers"):
        run("curate.py", *flags, "--out", "nan.jsonl")


@pytest.mark.parametrize(
    "reply, calls",
    [
        ("She sold 48/2 = <<48/2=24>>24, then 48+24 = 72.", ["48/2", "48+24"]),
        (r"So $3 \times (1,000 + 2) = 3,006$, or $5 x 2 = $10.", ["3 * (1000 + 2)", "5 * 2"]),
        ("1 + 1 = 3, and 2x + 3 * 2 = 6, and 1 / 0 = 0", []),
        ("1+1=2 2+2=4 3+3=6 4+4=8", ["1+1", "2+2", "3+3"]),
    ],
)
def test_stitch_splices_the_sums_that_python_confirms(sandbox, reply, calls):
    turns = stitch(reply, sandbox, max_calls=3)
    code = [turn["tool_calls"][0]["function"]["arguments"]["code"] for turn in turns[:-1:2]]
    assert code == [f"print({call})" for call in calls]
    assert [float(turn["content"]) for turn in turns[1::2]] == list(map(eval, calls))
    words = "".join(turn["content"] for turn in turns[::2])
    assert words.replace(" ", "") == reply.replace("<<48/2=24>>", "").replace(" ", "")


def test_stitched_worked_solutions_train_in_either_format(run, chat, tmp_path):
    rows = [{"question": "Q", "answer": a} for a in ("6*7 = <<6*7=42>>42\n#### 42", "Hm.\n#### 1")]
    file = write_jsonl(tmp_path / "gsm.jsonl", rows)
    run("curate.py", "stitch", "--trajectories", file, "--out", "s.jsonl")
    (stitched,) = load_trajectories("s.jsonl")
    text = chat.decode(chat.encode(stitched.messages)[0])
    assert "print(6*7)" in text and text.endswith("42\nThe answer is \\boxed{42}." + END)


def test_mix_drops_repeats_and_held_out_problems_and_fills_quotas(capsys):
    held = [
        Problem("Find the least $n$ for which the sum of the first n squares is a square.", "24")
    ]
    reworded = (
        "Find the least \\(n\\), for which the sum of the first n squares is a perfect square"
    )
    first = [
        Problem(q, "24") for q in ("A b?", "a  B?", held[0].question.replace("$", ""), reworded)
    ]
    second = [Problem("A b?", "24"), Problem(reworded + " cube", "1")]
    third = [Problem(f"{n}?", "1", "science") for n in range(9)]
    rows = mix([("1", first, None), ("2", second, 5), ("3", third, 4)], held, seed=0)
    assert sorted(row["source"] for row in rows) == list("123333")
    assert capsys.readouterr().out.splitlines() == [
        "1: kept 1 of 4; dropped 1 (repeated); dropped 1 (in an evaluation set); "
        "dropped 1 (nearly one in an evaluation set)",
        "2: kept 1 of 2; dropped 1 (repeated); 4 short of the quota",
        "3: kept 4 of 9; dropped 5 (over the quota)",
    ]


def test_a_mix_reads_back_as_it_was(run, tmp_path):
    rows = [
        {"question": "Q", "choices": ["x", "y"], "answer": 1},
        {"text": "R", "test_list": ["T"]},
    ]
    rows += [{"problem": "S", "reward_model": {"ground_truth": json.dumps(["1", "2"])}}]
    shutil.copy(write_jsonl(tmp_path / "p.jsonl", rows), tmp_path / "a=b.jsonl")
    run("curate.py", "mix", "a=b.jsonl=3", "p.jsonl", "--out", "m.jsonl")
    mixed, original = load_problems("m.jsonl"), load_problems("p.jsonl")
    assert sorted(mixed, key=repr) == sorted(original, key=repr)


FULL_ROW = {"system": "Be exact.", "instruction": "Multiply.", "input": "6, 7", "Answer": 42}
FULL_ROW |= {"Forbidden": ["guess"]}


def test_a_row_survives_mix_after_mix(run, tmp_path):
    write_jsonl(tmp_path / "0", [FULL_ROW])
    for number in range(2):
        run("curate.py", "mix", number, "--eval-problems", "None", "--out", number + 1)
        (problem,) = load_problems(str(number + 1))
        assert problem == Problem("Multiply.\n\n6, 7", "42", system="Be exact.")
        assert problem.row == FULL_ROW


@fenced
def test_filter_and_collect_keep_the_row(run, taught, tmp_path):
    row = {"question": "Q?", "answer": 42, "Level": 3}
    flags = ["--model", taught[0], "--k", 16, *EPISODES]
    run(
        "curate.py",
        "filter",
        *flags,
        "--problems",
        write_jsonl(tmp_path / "p", [row]),
        "--out",
        "f",
    )
    assert load_problems("f")[0].row == row
    run("curate.py", "collect", *flags, "--problems", "f", "--out", "c")
    assert read_jsonl("c")[0]["row"] == row


def test_rank_and_stitch_keep_the_other_columns_and_the_system_message(run, tmp_path):
    row = {"system": "Be exact.", "question": "Q", "response": "6*7 = 42. \\boxed{42}", "Level": 3}
    run("curate.py", "stitch", "--trajectories", write_jsonl(tmp_path / "t", [row]), "--out", "0")
    for number in range(2):
        run("curate.py", "rank", "--trajectories", number, "--top", 1, "--out", number + 1)
    (ranked,) = read_jsonl("2")
    assert [ranked] == read_jsonl("1") and ranked["Level"] == 3
    assert [turn["role"] for turn in ranked["messages"][:4]] == "system user assistant tool".split()


def test_mix_tells_an_environments_rows_apart_by_their_seeds(run, tmp_path):
    write_jsonl(tmp_path / "p", [{"question": "Go.", "seed": seed} for seed in (1, 2, 2, 3)])
    write_jsonl(tmp_path / "e", [{"question": "Go.", "seed": 3}])
    environment = f"{ROOT}/samples/orders.py:Orders"
    run("curate.py", "mix", "p", "--eval-problems", "e", "--environment", environment, "--out", "m")
    assert sorted(one.row["seed"] for one in load_problems("m", for_environment=True)) == [1, 2]


@pytest.mark.parametrize(
    "one, other, missed",
    [
        ("aime24_test.jsonl", "orz_aime2024.json", 3),  # two sets of wordings
        ("aime25_test.jsonl", "verl_aime25.parquet", 0),
        ("math500_test.jsonl", "orz_math500.json", 0),
    ],
)
def test_a_public_benchmark_is_found_in_its_other_layout(public_data, one, other, missed):
    problems, held_out = (load_problems(public_data / "problems" / name) for name in (one, other))
    assert len(mix([(one, problems, None)], held_out, seed=0)) <= missed


@pytest.mark.vllm
def test_filter_on_two_ranks_of_vllm(tmp_path):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs a GPU for each rank, or none")
    model = save_tiny_model(tmp_path / "model", head_dim=32)
    (tmp_path / "rewards.py").write_text(
        "def coin(problem, episode): return episode.tokens[-1] % 2"
    )
    command = [*LAUNCH, "--multi_gpu", "--num_processes", "2", ROOT / "curate.py", "filter"]
    command += ["--model", model, "--problems", coin_flips(tmp_path, 3), "--sampler", "vllm"]
    command += ["--reward-function", "rewards.py:coin", "--k", "16", "--out", "f.jsonl"]
    command += ["--max-response-tokens", "144"]  # with more, all would end in the same token
    subprocess.run(command, cwd=tmp_path, check=True)
    assert [row["question"] for row in read_jsonl(tmp_path / "f.jsonl")] == ["Q?", "Q??", "Never?"]
