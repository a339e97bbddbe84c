import pytest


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
    "flags, message", [([" "], "needs a question"), (["Q?", "--out", "x"], "saves nothing")]
)
def test_bad_input(run, tiny_model, flags, message):
    with pytest.raises(SystemExit, match=message):
        run("evaluate.py", "--model", tiny_model, "--ask", *flags)
