"""The report of a real run, whose model has learnt to write HTML."""

import html
import json
import random
import re
import runpy
import shutil
import subprocess
import sys
from itertools import takewhile

import pytest
import torch
from helpers import ROOT, read_jsonl, write_jsonl
from playwright.sync_api import sync_playwright

from nanotir.chat import Chat, call_message
from nanotir.policy import Policy
from nanotir.recipes import Config
from nanotir.reporting import compare
from nanotir.reporting.page import write_report
from nanotir.sft import sft

HOSTILE = "</pre><script>x=1</script>"
QUESTION = '<img src="a" onerror="x=1">' + "long" * 30
CODE = "'<i>'*2"


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    chat, policy = Chat(tiny_model, "fenced", ""), Policy(tiny_model, torch.float32)
    start = [{"role": "user", "content": QUESTION}, call_message("", CODE)]
    start += [{"role": "tool", "content": "'<i><i>'"}]
    replies = [{"role": "assistant", "content": f"{HOSTILE}\\boxed{{{n}}}"} for n in (1, 2)]
    cfg = Config(sft_epochs=250, sft_max_steps=None, sft_lr=1e-2, save_every=999)
    encoded = [chat.encode([*start, reply]) for reply in replies]
    sft(policy, [{"tokens": tokens, "mask": mask} for tokens, mask in encoded], cfg, root)
    policy.save(root / "model", chat.tokenizer, chat.stop_ids)
    flags = ["--model", root / "model", "--trajectories", "None", "--sampler", "transformers"]
    flags += ["--problems", write_jsonl(root / "p.jsonl", [{"question": QUESTION, "answer": 1}])]
    flags += ["--system-prompt", "", "--steps", 3, "--problems-per-step", 2, "--eval-limit", 2]
    flags += ["--dtype", "float32", "--deterministic", "--eval-problems", *Config.eval_problems]
    flags += ["--eval-every", 2, "--out", root / "<b>run"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train.py", *map(str, flags)])
        runpy.run_path(str(ROOT / "train.py"), run_name="__main__")
    return root / "<b>run"


def copy_of(folder, place):
    return shutil.copytree(folder, place, ignore=shutil.ignore_patterns("model", "checkpoint"))


def test_text_from_a_run_stays_text(folder):
    page = (folder / "report.html").read_text()
    for text in (HOSTILE, QUESTION, "<i>", folder.name):
        assert text in html.unescape(page) and text not in page


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>|●", " ", page)).split())


def test_the_top_says_what_was_run_and_how_it_scored(folder):
    top = text_of((folder / "report.html").read_text().partition("<h2>")[0])
    assert "/model , with the recipe demo and seed 0" in top and "GRPO" in top
    assert "Supervised" not in top and "After SFT" not in top
    assert "RL's gain in accuracy over the base model" in top and "Paired on 2 problems" in top
    assert str(folder.parent) not in top


def test_every_metric_is_shown_under_a_title(folder):
    page = (folder / "report.html").read_text()
    shown = set(re.findall(r"<code[^>]*>([^<]*)</code>", page))
    repeats = {"accuracy_math", "tool_calls/code_interpreter", "tool_success/code_interpreter"}
    for step in read_jsonl(folder / "metrics.jsonl"):
        logged = {name for name, value in step.items() if value is not None}
        assert logged - shown <= repeats | {"step", "stops"}
    assert "Your own metrics" not in page


def test_in_chromium(folder, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs chromium on the PATH")
    records = [e for n in (1, 3) for e in read_jsonl(folder / "episodes" / f"step-000{n}.jsonl")]
    assert any(HOSTILE in e["reply"] and e["calls"] for e in records)
    compared = write_report([folder, copy_of(folder, tmp_path / "b")], tmp_path / "both.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        # Without the page's own ban on scripts, so that it is the escaping that is tested.
        page = browser.new_page(bypass_csp=True)
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((folder / "report.html").as_uri())
        assert page.locator(".group[open]").count() == 1
        tokens = [page.locator(f".group[open] pre {kind}").first for kind in (".up", ".down")]
        tokens += [page.locator(f".group[open] .episode {k}").first for k in (".least", ".masked")]
        assert all(token.is_visible() for token in tokens)
        colour = "e => getComputedStyle(e).backgroundColor"
        assert len({token.evaluate(colour) for token in tokens}) == 4
        texts = page.locator(".episode pre").all_text_contents()
        assert sorted(texts) == sorted(record["response"] for record in records)

        for file in (folder / "report.html", compared):
            requests.clear()
            page.goto(file.as_uri())
            page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
            assert page.evaluate("typeof x") == "undefined"
            assert page.locator("script, i, b b, img").count() == 0
            assert requests == [page.url]
            for width in (360, 400, 1280):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width


def make_paper_sized(folder, problems, groups):
    """Give a run 450 steps, and episodes of 20,480 tokens in which every token is shaded."""
    rng, length = random.Random(0), 20_480
    settings = json.loads((folder / "config.json").read_text())
    settings |= {"steps": 450, "problems_per_step": 64, "group_size": 16, "eval_k": 32}
    (folder / "config.json").write_text(json.dumps(settings))
    first = read_jsonl(folder / "metrics.jsonl")[0]
    numbers = [name for name in first if name not in ("step", "stops")]
    steps = [first | {n: rng.random() for n in numbers} | {"step": s + 1} for s in range(450)]
    write_jsonl(folder / "metrics.jsonl", steps)
    losses = [{"step": step + 1, "loss": rng.random()} for step in range(450)]
    write_jsonl(folder / "sft_metrics.jsonl", losses)
    scores = json.loads((folder / "eval.json").read_text())["rl"] | {"k": 32}
    (folder / "eval.json").write_text(json.dumps(dict.fromkeys(["base", "sft", "rl"], scores)))
    evals = [scores | {"step": step, "avg": rng.random()} for step in range(5, 451, 5)]
    write_jsonl(folder / "evals.jsonl", evals)

    texts = rng.choices([" therefore", " <", "&", " \\frac", "12"], k=length)
    text = "".join(texts)
    long = read_jsonl(folder / "episodes" / "step-0001.jsonl")[0]
    long |= {"prompt_length": 0, "tokens": [12345] * length, "mask": [1] * length}
    long |= {"logprobs": [-2.3456] * length, "token_texts": texts, "advantage": -1.0}
    long |= {"response": text, "reply": text, "pieces": [[0, ""], [1, text]]}
    head = {key: long.pop(key) for key in takewhile(lambda key: key != "grader_failure", [*long])}
    in_step = json.dumps(long)[1:]
    in_eval = json.dumps({key: long[key] for key in long if key != "token_texts"})[1:]
    files = [(f"step-{step:04d}", groups, 16, in_step) for step in (1, 450)]
    files += [(f"eval-{stage}", problems, 32, in_eval) for stage in ("base", "sft", "rl")]
    for name, count, size, rest in files:
        with open(folder / "episodes" / f"{name}.jsonl", "w") as stream:
            for number in range(count * size):
                own = head | {"question": f"{number // size}?", "correct": rng.random() < 0.5}
                stream.write(f"{json.dumps(own)[:-1]}, {rest}\n")


def test_the_page_of_a_run_of_the_papers_size_is_small(folder, tmp_path):
    run = copy_of(folder, tmp_path / "run")
    make_paper_sized(run, problems=3, groups=2)  # more of either adds only to the files
    page = write_report([run]).read_text()
    shutil.rmtree(run)
    assert len(page.encode()) < 3_000_000
    assert page.count("19,480 tokens are not shown") == 2 * 16


def test_runs_are_overlaid_and_their_differences_named(run, folder, tmp_path):
    first, second = copy_of(folder, tmp_path / "a" / "x"), copy_of(folder, tmp_path / "b" / "x")
    settings = json.loads((second / "config.json").read_text())
    (second / "config.json").write_text(json.dumps(settings | {"lr": 0.5}))
    run("report.py", first, second, "--steps", 2)
    page = (first / "compared.html").read_text()
    assert "<code>--lr 0.5</code>" in page
    assert page.count(", step 2</h3>") == page.count("<h3>") == 2
    charts = re.findall(r"<svg.*?</svg>", page, re.DOTALL)
    assert charts and all("#0072b2" in svg and "#d55e00" in svg for svg in charts)


def test_a_run_that_is_going_on(folder, tmp_path):
    live = copy_of(folder, tmp_path / "live")
    lines = (live / "metrics.jsonl").read_text()
    (live / "metrics.jsonl").write_text(lines[:-20])
    assert "2 of 3" in write_report([live]).read_text()
    edited = lines.replace("\n", "\n\n").replace('"step": 1,', '"step": 1.0,').strip()
    (live / "metrics.jsonl").write_text(edited)
    page = write_report([live]).read_text()
    assert "3 of 3" in page and "step 1</h3>" in page
    for name in ("metrics.jsonl", "eval.json", "evals.jsonl"):
        (live / name).unlink()
    assert "0 of 3" in write_report([live]).read_text()


def test_a_void_episode_is_not_shown_as_trained(folder, tmp_path):
    copy = copy_of(folder, tmp_path / "run")
    file = copy / "episodes" / "step-0002.jsonl"
    write_jsonl(file, [record | {"trained": False} for record in read_jsonl(file)])
    groups = write_report([copy], steps=[2]).read_text().partition('class="group"')[2]
    assert "Left out of training" in groups and not re.search('class="(up|down|flat)', groups)


def test_bad_input(run, folder, tmp_path):
    copy = copy_of(folder, tmp_path / "run")
    with pytest.raises(SystemExit, match="not a run of train.py"):
        run("report.py", "nope")
    with pytest.raises(SystemExit, match="ending in .html"):
        run("report.py", copy, "--out", copy / "metrics.jsonl")
    edited = copy_of(folder, tmp_path / "edited")
    file = edited / "episodes" / "step-0001.jsonl"
    write_jsonl(file, [{"group": 0, "question": "Q?", "answer": "1", "correct": True}])
    with pytest.raises(SystemExit, match="not as train.py"):
        run("report.py", edited)
    for text, message in [("{oops\n", "metrics.jsonl is damaged"), ("{}\n", "not as train.py")]:
        (copy / "metrics.jsonl").write_text(text)
        with pytest.raises(SystemExit, match=message):
            run("report.py", copy)


def test_it_needs_no_torch():
    check = "import report, sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT).returncode == 0


def test_each_tools_use_is_shown_beside_a_run_that_has_none(folder, tmp_path):
    old = shutil.copytree(ROOT / "tests/released/stopped/between_updates", tmp_path / "old")
    new = copy_of(folder, tmp_path / "new")
    assert "tool_calls/" not in write_report([old, new]).read_text()
    variants = (old / "compared.html").read_text().partition("</table>")[0]
    assert "--tools" not in variants  # it is newer than the old run

    settings = json.loads((new / "config.json").read_text())
    settings["tools"] = ["a.py:price", f"a.py:{HOSTILE}$^$"]
    (new / "config.json").write_text(json.dumps(settings))
    steps = read_jsonl(new / "metrics.jsonl")
    used = {"tool_calls/price": 1.5, "tool_success/price": 0.25, f"tool_calls/{HOSTILE}$^$": 0.0}
    write_jsonl(new / "metrics.jsonl", [step | used for step in steps])
    page = write_report([old, new]).read_text()
    assert set(used) < set(map(html.unescape, re.findall(r"<code[^>]*>([^<]*)</code>", page)))
    assert HOSTILE not in page


def test_a_step_without_a_tools_call_has_0_calls_and_no_success():
    assert compare.curves([[{}]], "tool_calls/price").tolist() == [[0]]
    assert compare.curves([[{}]], "tool_success/price").tolist() == [[None]]


def test_seeds_are_grouped_and_variants_compared_by_problem(folder, tmp_path):
    def run_with(name, right, **changes):
        copy = copy_of(folder, tmp_path / name)
        settings = json.loads((copy / "config.json").read_text())
        (copy / "config.json").write_text(json.dumps(settings | changes | {"out": name}))
        scores = json.loads((copy / "eval.json").read_text())
        scores["rl"]["avg"] = sum(right) / 4
        (copy / "eval.json").write_text(json.dumps(scores))
        saved = read_jsonl(copy / "episodes" / "eval-rl.jsonl")[0]
        rows = [
            saved | {"question": q, "correct": one} for q, one in zip("ABCD", right, strict=True)
        ]
        write_jsonl(copy / "episodes" / "eval-rl.jsonl", rows[::-1] if name == "b1" else rows)
        return copy

    runs = [run_with("a0", [1, 0, 0, 0], seed=0), run_with("b0", [1, 1, 1, 0], seed=0, lr=0.5)]
    runs += [run_with("a1", [1, 1, 0, 0], seed=1), run_with("b1", [1, 1, 0, 1], seed=1, lr=0.5)]
    page = write_report(runs).read_text()
    table = re.sub(r"<[^>]*>|●", " ", page.partition("Variants")[2].partition("</table>")[0])
    table = " ".join(table.split())
    assert re.search(r"a0 a1 .*37.5 \(25 to 50\) b0 b1 .*75 \(75 to 75\)", table)
    # By problem, the gains are 0, 0.5, 0.5 and 0.5.
    assert table.endswith("37.5 (12.5 to 50.0) on 4 problems --lr 0.5")


def test_a_curve_is_the_mean_of_the_runs_that_have_the_step():
    values = compare.curves([[{"x": 1}, {"x": None}, {"x": 5}], [{"x": 3}, {"x": 4}]], "x")
    assert (values.mean(0).tolist(), values.max(0).tolist()) == ([2, 4, 5], [3, 4, 5])


def test_a_new_number_is_plotted_and_code_that_differs_is_shown(folder, tmp_path):
    first, second = copy_of(folder, tmp_path / "a"), copy_of(folder, tmp_path / "b")
    (start,) = read_jsonl(first / "starts.jsonl")
    edited = start | {"diff": f"+{HOSTILE}", "files": start["files"] | {"grpo_tcr.py": "other"}}
    write_jsonl(second / "starts.jsonl", [edited, start | {"step": 2}])
    write_jsonl(
        second / "metrics.jsonl", [s | {"mine": 1} for s in read_jsonl(first / "metrics.jsonl")]
    )
    page = write_report([first, second]).read_text()
    assert HOSTILE not in page and "<code>mine</code>): always 1." in page
    page = html.unescape(page)
    assert "differs from the first variant's, in grpo_tcr.py<" in page and f"+{HOSTILE}" in page
    assert "changed after step 2, in grpo_tcr.py<" in page


def test_a_mean_score_and_what_sft_did_are_shown(folder, tmp_path):
    run = copy_of(folder, tmp_path / "run")
    scores = json.loads((run / "eval.json").read_text())
    scores["rl"] |= {"score": 0.625, "score_interval": [0.5, 0.75]}
    (run / "eval.json").write_text(json.dumps(scores))
    held_out = {"trajectories": 4, "before": 0.5, "after": 1.25}
    (run / "sft_held_out.json").write_text(json.dumps(held_out))
    page = write_report([run]).read_text()
    assert "mean score 0.625 (0.5 to 0.75)" in page
    assert "SFT did harm" in page and "rose from 0.50 to 1.25" in page and "--sft-lr" in page
    assert "mean score 0.625<" in write_report([folder, run], tmp_path / "both.html").read_text()


def test_variants_with_scores_are_compared_by_score(folder, tmp_path):
    runs = []
    for name, score in (("low", -6.25), ("high", 0.5)):
        run = copy_of(folder, tmp_path / name)
        settings = json.loads((run / "config.json").read_text()) | {"clip_high": score}
        (run / "config.json").write_text(json.dumps(settings))
        scores = json.loads((run / "eval.json").read_text())
        scores["rl"] |= {"score": score, "score_interval": [score, score]}
        (run / "eval.json").write_text(json.dumps(scores))
        file = run / "episodes/eval-rl.jsonl"
        write_jsonl(file, [episode | {"outcome": score} for episode in read_jsonl(file)])
        runs.append(run)
    assert "6.75 in mean score on 2 problems" in write_report(runs).read_text()


def test_an_episode_with_no_verdict_shows_no_reward(folder, tmp_path):
    run = copy_of(folder, tmp_path / "run")
    file = run / "episodes/step-0001.jsonl"
    void = {"grader_failure": "OSError: down", "trained": False, "reward": -7.77}
    write_jsonl(file, [episode | void for episode in read_jsonl(file)])
    page = write_report([run]).read_text()
    assert "has no reward" in page and "OSError: down" in page and "-7.77" not in page


def test_a_run_with_only_sft_shows_its_loss_and_its_gain(folder, tmp_path):
    run = copy_of(folder, tmp_path / "run")
    for name in ("metrics.jsonl", "evals.jsonl"):
        (run / name).unlink()
    settings = json.loads((run / "config.json").read_text())
    settings |= {"problems": None, "trajectories": "solved.jsonl"}
    (run / "config.json").write_text(json.dumps(settings))
    (run / "eval.json").write_text((run / "eval.json").read_text().replace('"rl"', '"sft"'))
    (run / "episodes" / "eval-rl.jsonl").rename(run / "episodes" / "eval-sft.jsonl")
    write_jsonl(run / "sft_metrics.jsonl", [{"step": 1, "loss": 2}, {"step": 2, "loss": 1}])
    page = write_report([run]).read_text()
    assert page.count("<svg") == 1 and "pushed up" not in page
    for words in ("solved.jsonl, for 2 updates", "SFT's training loss", "SFT's gain in accuracy"):
        assert words in text_of(page)
