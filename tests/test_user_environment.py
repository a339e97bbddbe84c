"""--environment: each episode has its own instance, whose final state is graded."""

import json
import os
import random
import runpy
import shutil
import signal
from dataclasses import replace

import pytest
import torch
from helpers import END, ROOT, Job, ScriptedSampler, read_jsonl, save_tiny_model, write_jsonl
from safetensors.torch import load_file

from nanotir.chat import named_call_message
from nanotir.data import Problem, Trajectory, choose_problems, load_problems
from nanotir.policy import Policy
from nanotir.recipes import get_recipe
from nanotir.rl.agent import load_chat, load_toolbox
from nanotir.rl.evaluation import evaluate
from nanotir.rl.grading import RewardOutage
from nanotir.rl.groups import sample_groups
from nanotir.rollout import Agent, Sampling
from nanotir.run.held_out import question_keys
from nanotir.sft import make_examples, sft
from nanotir.train import train
from nanotir.user.loading import load_function

ACCOUNT = '''
import asyncio, os, random, resource, sqlite3, tempfile, time
from pathlib import Path
import numpy as np

class Account:
    def reset(self, Start=100, fault="", **others):
        if fault == "reset" or Path("outage").exists():
            raise OSError("no server")
        while fault == "slow":
            time.sleep(0.01)
        self.fault = fault
        self.db = sqlite3.connect(":memory:")  # only the thread that made it may use it
        self.db.execute(f"CREATE TABLE t AS SELECT {Start} AS n")
        self.done = fault == "done"
        if fault == "surrogate":
            return "\\udc80"
        if fault == "long":
            return "x" * 5000
        return f" {random.randrange(10**9)} {np.random.randint(10**9)}" if fault == "draw" else None

    def add(self, n: int) -> int:
        """Add.

        Args:
            n: How much.
        """
        self.db.execute("UPDATE t SET n = n + ?", (100 // (100 // n),))
        return self._balance()

    async def leave(self) -> str:
        """End it."""
        await asyncio.sleep(0)
        self.done = True
        return "bye"

    def roll(self) -> int:
        """Draw."""
        return random.randrange(10**9)

    def _balance(self):
        return self.db.execute("SELECT n FROM t").fetchone()[0]

    def get_reward(self):
        assert self.fault != "reward", "no verdict"
        return (self._balance() % 2 == 0) + random.random() / 100

class Ledger(Account):
    def query(self, sql: str) -> str:
        """Ask.

        Args:
            sql: What.
        """
        return str(self.db.execute(sql).fetchall())

class Seat(Account):
    """Counts the instances, which are freed by __del__."""
    taken = most = 0

    def __init__(self):
        Seat.taken += 1
        Seat.most = max(Seat.most, Seat.taken)

    def __del__(self):
        Seat.taken -= 1

class Knot(Seat):
    def reset(self, **row):
        self.me = self
        super().reset(**row)

class Booth(Account):
    log = []

    def __enter__(self):
        self.log.append("enter")

    def __exit__(self, *error):
        self.log.append("exit")
        self.db.close()

    def get_reward(self):
        self.log.append("reward")
        return super().get_reward()

class Room:
    everyone = asyncio.Barrier(6)

    async def reset(self, **row):
        os.chdir(tempfile.mkdtemp(dir="."))
        self.home = os.getcwd()
        await self.everyone.wait()
        return str(random.random())

    def look(self) -> bool:
        """Look."""
        return os.getcwd() == self.home

    async def get_reward(self):
        await self.everyone.wait()
        return self.look()

class Diary(Account):
    def reset(self, seed, question):
        resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96))
        self.file = tempfile.TemporaryFile()
        super().reset()

class Hiccup(Account):
    def reset(self, seed, **row):
        self.seed = seed

    def get_reward(self):
        if self.seed == 1 and not Path("has_blocked").exists():
            Path("has_blocked").touch()
            Stuck().reset(1, "Go.")
        return 0.5

class Stuck(Account):
    def reset(self, seed, question):
        from nanotir.user import time_limits
        time_limits._INTERRUPTIONS = 1
        if seed == 1:
            time.sleep(3600)
        super().reset()

class Unscored:
    def reset(self, **row): pass

async def balance(problem, episode):
    return episode.environment._balance() - problem.row["Start"]
'''


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>{END}"


@pytest.fixture
def cfg(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "account.py").write_text(ACCOUNT)
    return get_recipe(model=tiny_model, environment="account.py:Account")


def agent_for(cfg, scripts):
    chat = load_chat(cfg)
    return Agent(chat, ScriptedSampler(chat, scripts), None, 999, 9, toolbox=load_toolbox(cfg))


def play(cfg, rows, scripts):
    problems = [Problem("Go.", "", "environment", row=row) for row in rows]
    k = len(scripts) // len(rows)
    return sample_groups(agent_for(cfg, scripts), problems, k, Sampling(seed=0), cfg)


def outputs(episode):
    return [one.output for one in episode.calls]


def test_concurrent_episodes_never_see_each_others_state(cfg):
    amounts = [1, 2, 4, 5, 10, 20, 25, 50]
    scripts = [[call("add", n=n), call("add", n=n), f"Done.{END}"] for n in amounts]
    (group,) = play(cfg, [{}], scripts)
    assert list(map(outputs, group.episodes)) == [[f"{100 + n}", f"{100 + 2 * n}"] for n in amounts]
    assert {episode.stop for episode in group.episodes} == {"answer"} and all(group.correct)


def test_a_group_starts_from_one_random_state_and_each_episode_keeps_its_own(cfg):
    before = random.getstate()
    groups = play(cfg, [{"fault": "draw"}] * 2, [[call("roll"), call("roll"), END]] * 4)
    first, second = ([(one.observation, *outputs(one)) for one in g.episodes] for g in groups)
    assert first[0] == first[1] and second[0] == second[1]
    assert len({*first[0], *second[0]}) == 6 and random.getstate() == before
    episode = groups[0].episodes[0]
    assert episode.tokens[: episode.prompt_length] == load_chat(cfg).prompt(f"Go.{first[0][0]}")


def test_no_python_or_box_is_assumed_errors_go_to_the_model_and_done_ends_it(cfg):
    script = [
        call("code_interpreter", code="1"),
        call("add", n=0),
        call("get_reward"),
        call("leave"),
    ]
    (group,) = play(cfg, [{}], [script])
    unknown, failed, private, last = outputs(group.episodes[0])
    assert unknown == private == 'Malformed call: the only tools are "add", "leave", "roll"'
    assert failed.startswith("ZeroDivisionError") and (last, group.episodes[0].stop) == (
        "bye",
        "done",
    )
    chat = load_chat(cfg)
    assert not any(word in chat.decode(chat.prompt("")) for word in ("boxed", "Python", "interp"))


def test_a_reward_function_sees_the_instance(cfg):
    cfg = replace(cfg, reward_function="account.py:balance")
    (group,) = play(cfg, [{"Start": 7}], [[call("add", n=5), END], [END]])
    assert [verdict.outcome for verdict in group.verdicts] == [5, 0]
    assert not hasattr(group.episodes[0], "environment")


def test_failures_are_counted_and_an_outage_stops(cfg):
    rows = [{"fault": fault} for fault in ("reset", "reward", "long", "")]
    sets = {str(row): [Problem("Go.", "", "environment", row=row)] for row in rows}
    scores, records = evaluate(agent_for(cfg, [[END]] * 4), sets, cfg, "")
    failures = [str(record["grader_failure"]) for record in records]
    assert failures[:2] == ["OSError: no server", "AssertionError: no verdict"]
    assert "--max-prompt-tokens" in failures[2] and (scores["grader_failures"], scores["avg"]) == (
        3,
        0.25,
    )

    slow = {"slow": [Problem("Go.", "", "environment", row={"fault": "slow"})] * 500}
    with pytest.raises(RewardOutage, match="500 of 500 episodes: it took over.*Fix --environment"):
        evaluate(agent_for(cfg, []), slow, replace(cfg, reward_timeout=0.2, sampler_batch=4), "")


@pytest.mark.parametrize("fault, cause", [("done", "`done` is true"), ("surrogate", "surrogate")])
def test_a_reset_that_leaves_nothing_to_play_is_a_failure(cfg, fault, cause):
    bad, good = play(cfg, [{"fault": fault}, {}], [[END]] * 2)
    assert cause in bad.verdicts[0].failure and bad.verdicts[0].is_void and good.correct == [True]
    problems = {"all": [Problem("Go.", "", "environment", row={"fault": fault})]}
    with pytest.raises(RewardOutage, match=cause):
        evaluate(agent_for(cfg, []), problems, cfg, "")


def test_a_system_message_is_in_the_prompt(cfg):
    problem = Problem("Go.", "", "environment", system="Never go below zero.")
    agent = agent_for(cfg, [[END]])
    (group,) = sample_groups(agent, [problem], 1, Sampling(seed=0), cfg)
    assert "Never go below zero." in agent.chat.decode(group.episodes[0].tokens)


def with_class(cfg, name, **settings):
    cfg = replace(cfg, environment=f"account.py:{name}", **settings)
    return cfg, load_function("", cfg.environment)


@pytest.mark.parametrize("name", ["Seat", "Knot"])
def test_few_instances_are_alive_at_once_and_none_afterwards(cfg, name):
    cfg, kind = with_class(cfg, name, problems_per_step=2, group_size=3)
    rows = [{"fault": fault} for fault in ("", "reset", "reward") * 5]
    play(cfg, rows, [[call("add", n=0), END]] * 30)
    assert kind.taken == 0 and 6 <= kind.most <= 8  # the trial instances of a Knot linger


def test_an_instance_is_released_as_soon_as_it_is_graded(cfg, capsys):
    cfg, kind = with_class(cfg, "Booth")
    play(cfg, [{}], [[END], [call("add", n=1), call("add", n=1), END]])
    assert kind.log[-6:] == ["enter", "enter", "reward", "exit", "reward", "exit"]

    groups = play(cfg, [{"fault": "reset"}, {}], [[END]] * 2)
    assert groups[1].correct == [True] and "__exit__ failed in 1" in capsys.readouterr().out
    with pytest.raises(IndexError):  # the sampler fails
        play(cfg, [{}], [[], []])
    assert kind.log.count("enter") == kind.log.count("exit")


def test_an_endless_query_fails_its_own_episode_and_is_not_void(cfg):
    cfg, _ = with_class(cfg, "Ledger", tool_timeout=0.5)
    endless = "WITH r(n) AS (VALUES(0) UNION ALL SELECT n FROM r) SELECT sum(n) FROM r"
    fine = [call("add", n=1), call("add", n=1), END]
    (group,) = play(cfg, [{}], [fine, [call("query", sql=endless)], fine])
    assert group.correct == [True, False, True] and not group.verdicts[1].is_void
    assert group.verdicts[1].failure == "query took over --tool-timeout"


def test_async_methods_overlap_and_each_episode_has_its_own_folder(cfg, tmp_path):
    cfg, _ = with_class(cfg, "Room", reward_timeout=10)
    groups = play(cfg, [{}, {}], [[call("look"), END]] * 6)
    assert all(group.correct == [True] * 3 for group in groups) and os.getcwd() == str(tmp_path)
    assert all(outputs(episode) == ["True"] for episode in groups[0].episodes)
    assert [len({one.observation for one in group.episodes}) for group in groups] == [1, 1]


def train_in(cfg, tmp_path, name, seeds, *more):
    rows = [{"question": "Go.", "seed": seed} for seed in seeds]
    flags = "--size smoke --max-response-tokens 2 --overlong-buffer 0 --max-prompt-tokens 999 "
    flags += f"--sampler transformers --environment account.py:{name} --problems p.jsonl --out run"
    write_jsonl(tmp_path / "p.jsonl", rows)
    return Job("train.py", *flags.split(), "--model", cfg.model, *more, cwd=tmp_path)


def test_an_environment_that_holds_a_file_needs_few_descriptors(cfg, tmp_path):
    rows = [{"question": f"Stay {seed}.", "seed": seed} for seed in range(100, 160)]
    more = ["--eval-problems", write_jsonl(tmp_path / "e.jsonl", rows), "--eval-limit", 60]
    more += ["--eval-k", 2, "--steps", 4, "--group-size", 16]
    assert "failed" not in train_in(cfg, tmp_path, "Diary", range(8), *more).finish()


def test_a_blocked_call_stops_the_run_and_its_resume_goes_past_it(cfg, tmp_path):
    more = "--eval-problems None --steps 2 --reward-timeout 1".split()
    output = train_in(cfg, tmp_path, "Stuck", range(4), *more).finish(status=1)
    assert "the call reset() for the row (question='Go.', seed=1)" in output and "Saving" in output
    # This row blocks every time. After its second episode, the whole group is skipped.
    train_in(cfg, tmp_path, "Stuck", range(4), *more).finish(status=1)
    train_in(cfg, tmp_path, "Stuck", range(4), *more).finish()
    steps = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert sorted(step["grader_failures"] for step in steps) == [0, 4]


def test_a_call_that_blocked_once_fails_its_own_episode_alone(cfg, tmp_path):
    more = "--eval-problems None --steps 2 --reward-timeout 1".split()
    output = train_in(cfg, tmp_path, "Hiccup", range(4), *more).finish(status=1)
    assert "the call get_reward() for the row (question='Go.', seed=1)" in output
    train_in(cfg, tmp_path, "Hiccup", range(4), *more).finish()
    steps = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert sorted(step["grader_failures"] for step in steps) == [0, 1]


def test_a_dry_run_says_that_reset_adds_to_the_prompt(cfg, run, tmp_path, capsys):
    flags = ["--problems", write_jsonl(tmp_path / "p.jsonl", [{"seed": 1}, {"seed": 2}])]
    run("train.py", "--model", cfg.model, "--environment", cfg.environment, *flags, "--dry-run")
    assert "any text that `reset` returns is added to the question" in capsys.readouterr().out


def test_rows_are_kept_whole_and_told_apart_by_all_their_columns(tmp_path):
    prompt = [{"role": "user", "content": "Play."}]
    rows = [{"prompt": prompt, "Seed": seed % 4, "context": "secret"} for seed in range(5)]
    problems = load_problems(write_jsonl(tmp_path / "p.jsonl", rows), for_environment=True)
    assert [(one.question, one.row) for one in problems] == [("Play.", row) for row in rows]
    kept, dropped = choose_problems(problems, question_keys(problems[2:4]))
    assert kept == problems[:2] and dropped == {"in an evaluation set": 2, "repeated": 1}

    (tmp_path / "seeds.csv").write_text("question,Seed\n,3\n")
    assert load_problems(tmp_path / "seeds.csv", for_environment=True)[0].row["seed"] == "3"


@pytest.mark.parametrize(
    "flags, message",
    [
        ("train.py --max-age 1", "does not work with .*--max-age"),
        ("train.py --call-format fenced", "does not work with"),
        ("train.py --environment account.py:Unscored", "has no method get_reward"),
        ("train.py --environment account.py:balance", "cannot be made"),
        ("train.py --environment account.py:Nope", "no function or class Nope"),
        ("evaluate.py --ask Hello", "--ask has no row"),
        ("curate.py collect --base-url http://127.0.0.1:1 --problems p --out o", "--base-url"),
    ],
)
def test_bad_input(cfg, run, tmp_path, flags, message):
    script, *words = flags.split()
    if "--environment" not in words:
        words += ["--environment", cfg.environment]
    if script == "train.py":
        words += ["--problems", write_jsonl(tmp_path / "rows.jsonl", [{"seed": 1}])]
    with pytest.raises(SystemExit, match=message):
        run(script, *words, "--model", cfg.model)
    assert not (tmp_path / "runs").exists()


def conversation(n, *ending):
    turns = [named_call_message("", "add", {"n": n}), {"role": "tool", "content": str(100 + n)}]
    return [{"role": "user", "content": "Go."}, *turns, *ending]


@pytest.fixture(scope="module")
def player(tiny_model, tmp_path_factory):
    """A folder with the class, its problems, and a model that adds 1 or 2."""
    folder = tmp_path_factory.mktemp("player")
    (folder / "account.py").write_text(ACCOUNT)
    cfg = get_recipe(model=tiny_model, environment=f"{folder}/account.py:Account")
    cfg = replace(cfg, sft_epochs=250, sft_max_steps=None, sft_lr=1e-2, save_every=None)
    chat, policy = load_chat(cfg), Policy(tiny_model, torch.float32)
    rows = [
        Trajectory(conversation(n, {"role": "assistant", "content": "Done."}), "x") for n in (1, 2)
    ]
    examples = make_examples([*rows, Trajectory(conversation(1))], chat, set(), cfg)
    assert len(examples) == 3  # they need no box, and may end in a tool's output
    sft(policy, examples, cfg, folder)
    policy.save(folder / "model", chat.tokenizer, chat.stop_ids)
    write_jsonl(folder / "p.jsonl", [{"prompt": "Go.", "seed": seed} for seed in range(50)])
    return folder


FLAGS = (
    "--model model --environment account.py:Account --problems p.jsonl --size smoke --steps 4 "
    "--max-response-tokens 160 --max-prompt-tokens 999 --deterministic --sampler transformers "
    "--dtype float32 --lr 1e-4 --save-every 1"
).split()


def weights(run):
    return load_file(run / "model" / "model.safetensors")


def test_a_killed_run_and_an_outage_resume_to_the_same_weights(player, run, tmp_path, capsys):
    shutil.copytree(player, tmp_path, dirs_exist_ok=True)
    Job("train.py", *FLAGS, "--out", "whole", cwd=tmp_path).finish()
    steps = read_jsonl(tmp_path / "whole" / "metrics.jsonl")
    assert 0 < sum(step["accuracy"] for step in steps) < 4 and any(s["grad_norm"] for s in steps)
    assert len(read_jsonl(tmp_path / "whole" / "held_out.jsonl")) == 5
    assert "seed" in (tmp_path / "whole" / "report.html").read_text().partition("Row: ")[2]

    job = Job("train.py", *FLAGS, "--out", "cut", cwd=tmp_path)
    job.wait_until((tmp_path / "cut" / "episodes" / "step-0002.jsonl").exists)
    job.ranks[0].kill()
    job.finish(status=-signal.SIGKILL)
    (tmp_path / "outage").touch()
    output = Job("train.py", *FLAGS, "--out", "cut", cwd=tmp_path).finish(status=1)
    assert "no server. Fix --environment" in output and "Saving" in output
    (tmp_path / "outage").unlink()
    Job("train.py", *FLAGS, "--out", "cut", cwd=tmp_path).finish()
    torch.testing.assert_close(
        weights(tmp_path / "cut"), weights(tmp_path / "whole"), atol=0, rtol=0
    )

    # The saved model knows its environment, and which rows it has trained on.
    model = ["--model", "whole/model", "--problems", "p.jsonl", "--limit", 4]
    run("evaluate.py", *model)
    assert "was trained on 45 of the 50 problems" in capsys.readouterr().out
    run("curate.py", "collect", *model, "--k", 4, "--out", "taught.jsonl")
    taught = read_jsonl("taught.jsonl")
    assert taught and all(row["messages"][2]["content"] == "102" for row in taught)
    run("curate.py", "filter", *model, "--out", "some.jsonl")
    assert set(load_problems("some.jsonl", for_environment=True)[0].row) == {"prompt", "seed"}


@pytest.mark.slow
def test_two_ranks_play_the_episodes_of_one(player, tmp_path):
    shutil.copytree(player, tmp_path, dirs_exist_ok=True)
    for ranks in (1, 2):
        Job("train.py", *FLAGS, "--steps", 1, "--out", ranks, cwd=tmp_path, ranks=ranks).finish()
    one, two = (read_jsonl(tmp_path / f"{ranks}/episodes/step-0001.jsonl") for ranks in (1, 2))
    assert [(e["tokens"], e["reward"]) for e in one] == [(e["tokens"], e["reward"]) for e in two]


def test_a_program_passes_the_class(tiny_model, tmp_path):
    class Idle:
        def reset(self, level):
            self.level = level
            return f"Level {level}."

        def wait(self) -> str:
            """Do nothing."""
            return ""

        def get_reward(self):
            return self.level == 1

    rows = {name: [{"level": n} for n in levels] for name, levels in (("a", (3, 4)), ("b", (1, 2)))}
    problems, held_out = (write_jsonl(tmp_path / name, rows[name]) for name in rows)
    settings = {"problems": problems, "eval_problems": held_out, "out": tmp_path / "run"}
    scores = train(get_recipe("smoke", model=tiny_model, environment=Idle, steps=1, **settings))
    assert [stage["avg"] for stage in scores.values()] == [0.5, 0.5]


def test_the_orders_example_is_graded_on_its_final_state(tmp_path):
    script = runpy.run_path(str(ROOT / "samples" / "make_orders.py"))
    script["write_files"](tmp_path)
    for file in tmp_path.iterdir():
        assert file.read_text() == (ROOT / "samples" / file.name).read_text()

    orders = script["Orders"]()
    for item, status, reward in [("cup", "ship", 1), ("cup", "hold", 0), ("other", "ship", 0)]:
        orders.reset(customer="Al", item="cup", status="ship", count=4)
        ids = dict(line.split(": ") for line in orders.find("Al").splitlines())
        right_id = ids.pop("cup")
        orders.update(int(right_id if item == "cup" else min(ids.values())), status)
        assert (orders.get_reward(), orders.done) == (reward, True)


@pytest.mark.slow
def test_the_same_class_trains_under_trl(tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer
    from trl.chat_template_utils import qwen2_5_chat_template

    from nanotir.samples.orders import Orders

    trainer = GRPOTrainer(
        model=save_tiny_model(tmp_path / "model", template=qwen2_5_chat_template),
        environment_factory=Orders,
        train_dataset=Dataset.from_list(read_jsonl(ROOT / "samples" / "orders_train.jsonl")[:2]),
        args=GRPOConfig(tmp_path / "out", max_steps=1, max_completion_length=8, bf16=False),
    )
    trainer.train()
    assert trainer.state.global_step == 1 and trainer.state.log_history[0]["reward"] == 0
    assert sorted(tool.__name__ for tool in trainer.tools) == ["find", "update"]


def test_a_sheets_total_and_its_unnamed_column_are_no_part_of_a_problem(tmp_path):
    (tmp_path / "p.csv").write_text("question,seed,\nPlay.,1,\nPlay.,2,\nTotal,3,\n")
    problems = load_problems(tmp_path / "p.csv", skip_bad_rows=True, for_environment=True)
    assert [problem.row for problem in problems] == [
        {"question": "Play.", "seed": seed} for seed in "12"
    ]
