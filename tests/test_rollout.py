"""rollout.py: episodes of turns, calls and outputs."""

import pytest
from helpers import END, call_text, ids, play, save_tiny_model

from nanotir.chat import Chat
from nanotir.reward import is_correct
from nanotir.rollout import Agent, Episode, rollout
from nanotir.sampler import TransformersSampler

ANSWER = "\\boxed{42}" + END
only_hermes = pytest.mark.parametrize("chat", ["hermes"], indirect=True)
only_fenced = pytest.mark.parametrize("chat", ["fenced"], indirect=True)


def test_an_episode_samples_the_same_tokens_alone_and_in_a_batch(taught, sandbox):
    model, chat, _ = taught
    agent = Agent(chat, TransformersSampler(model), sandbox, max_tokens=150, max_calls=2)
    seen = set()
    for seed in range(6):
        (plain,) = rollout(agent, ["Q?"], seed=seed, temperature=1.3)
        batched, *_ = rollout(agent, ["Q?", "R?", "Q?"], seed=seed, temperature=1.3)
        assert (plain.tokens, plain.mask) == (batched.tokens, batched.mask)
        assert (plain.calls, plain.reply, plain.stop) == (
            batched.calls,
            batched.reply,
            batched.stop,
        )
        assert plain.logprobs == pytest.approx(batched.logprobs, abs=1e-4)
        if plain.calls:
            seen.add(tuple(plain.tokens))
    assert len(seen) > 1


def test_only_sampled_tokens_are_masked_in(chat, sandbox):
    call = call_text(chat, "6 * 7")
    (episode,), _ = play(chat, sandbox, [call, ANSWER])
    parts = [chat.prompt("Q?"), ids(chat, call), chat.tool_reply("42"), ids(chat, ANSWER)]
    assert episode.tokens == sum(parts, [])
    assert episode.mask == [i % 2 for i, part in enumerate(parts) for _ in part]
    assert episode.logprobs == [-is_model_token for is_model_token in episode.mask]
    assert (episode.stop, episode.reply) == ("answer", "\\boxed{42}")


def test_an_error_goes_back_to_the_model(chat, sandbox):
    script = [call_text(chat, "1 / 0"), call_text(chat, "42"), ANSWER]
    (episode,), sampler = play(chat, sandbox, script)
    assert [call.ok for call in episode.calls] == [False, True]
    assert "ZeroDivisionError" in chat.decode(sampler.requests[1][1])


def test_a_box_in_code_or_output_is_not_an_answer(chat, sandbox):
    (episode,), _ = play(chat, sandbox, [call_text(chat, r"print(r'\boxed{42}')"), "Done." + END])
    assert episode.calls[0].output == r"\boxed{42}"
    assert episode.stop == "no_answer" and not is_correct(episode.reply, "42")


def test_void_turns_end_the_episode(chat, sandbox):
    episodes, _ = play(chat, sandbox, [END], ["Hmm." + END], ["<|endoftext|>"])
    assert [episode.stop for episode in episodes] == ["no_answer"] * 3


def test_the_call_budget(chat, sandbox):
    call = call_text(chat, "1")
    episodes, _ = play(chat, sandbox, [call] * 9, [call, call, ANSWER], max_calls=2)
    assert [(e.stop, len(e.calls)) for e in episodes] == [("calls", 2), ("answer", 2)]


def test_with_a_notice_the_model_finishes_and_nothing_more_runs(chat, sandbox):
    call = call_text(chat, "1")
    script = [call, call, call.removesuffix(END) + ANSWER]
    (episode,), sampler = play(chat, sandbox, script, max_calls=2, notice="No more.")
    assert (episode.stop, len(episode.calls), sampler.stops[-1]) == ("answer", 2, ())
    assert sampler.requests[2][1][-len(told := chat.tool_reply("1\nNo more.")) :] == told
    assert chat.decode(episode.tokens).count("No more.") == 1


@pytest.fixture
def base_chat(tmp_path):
    return Chat(save_tiny_model(tmp_path, template=None), "fenced", "Hi.", reply_start="<think>")


def test_stop_strings_switch_between_reasoning_and_code(base_chat, sandbox):
    script = ["So ```python", "\nprint('</answer>')\n```\n", "\\boxed{42}</answer>"]
    (episode,), sampler = play(base_chat, sandbox, script)
    reasoning = ("```python", "</answer>", "\nUser:")
    assert sampler.stops == [reasoning, ("```\n",), reasoning]
    assert base_chat.decode(sampler.requests[0][1]) == "Hi.\n\nUser: Q?\nAssistant:\n<think>"
    assert (episode.calls[0].output, episode.stop) == ("</answer>", "answer")


def test_a_base_model_ends_with_eos_or_with_the_users_line(base_chat, sandbox):
    episodes, _ = play(base_chat, sandbox, ["\\boxed{1}<|endoftext|>"], ["Hmm.\nUser:"])
    assert [episode.stop for episode in episodes] == ["answer", "no_answer"]


def test_a_stop_string_that_a_pause_has_cut_still_stops(base_chat):
    assert "thon" in base_chat.stop_strings("So ```py", may_call=True)
    assert "`\n" in base_chat.stop_strings("```python\n1\n``", may_call=True)


def test_a_call_cut_by_the_limit_does_not_run(chat, sandbox):
    call = call_text(chat, "1")
    (episode,), _ = play(chat, sandbox, [call], max_tokens=len(ids(chat, call)) - 1)
    assert (episode.stop, episode.calls) == ("length", [])


def test_tool_output_cannot_overflow_the_budget(chat, sandbox):
    call = call_text(chat, "print('x' * 50)")
    budget = len(ids(chat, call)) + 10
    (episode,), sampler = play(chat, sandbox, [call, ANSWER], max_tokens=budget)
    assert (episode.stop, episode.response_length, len(sampler.requests)) == ("length", budget, 1)


def test_an_id_beyond_the_tokenizer_ends_only_its_episode(chat, sandbox):
    spare = [len(chat.tokenizer) + 1, *ids(chat, call_text(chat, "1"))]
    episodes, _ = play(chat, sandbox, [spare], [ANSWER])
    assert [episode.stop for episode in episodes] == ["unknown_token", "answer"]


def test_a_slow_call_holds_up_no_other_episode(chat, sandbox):
    slow, quick = call_text(chat, "import time\ntime.sleep(1)"), call_text(chat, "1")
    _, sampler = play(chat, sandbox, [slow, ANSWER], [quick, quick, ANSWER])
    assert [index for index, _ in sampler.requests] == [0, 1, 1, 1, 0]


@only_fenced
def test_a_stop_string_that_ends_inside_a_token(chat, sandbox):
    call = ids(chat, call_text(chat, "1") + "\n")
    assert chat.decode(call[-1:]) == "\n\n"
    (episode,), _ = play(chat, sandbox, [call, ANSWER])
    assert episode.tokens == chat.prompt("Q?") + call + chat.tool_reply("1") + ids(chat, ANSWER)


@only_fenced
def test_other_fences_are_not_calls(chat, sandbox):
    script = ["```output\n7\n```\n```\n1\n```\n" + call_text(chat, "2"), ANSWER]
    (episode,), _ = play(chat, sandbox, script)
    assert [call.code for call in episode.calls] == ["2"]


@only_hermes
@pytest.mark.parametrize(
    "body",
    [
        "{oops}</tool_call>",
        "[]</tool_call>",
        '{"name": "shell", "arguments": {"code": "1"}}</tool_call>',
        '{"name": "code_interpreter", "arguments": "1"}</tool_call>',
        '{"name": "code_interpreter", "arguments": {"code": "1"}}',
    ],
)
def test_a_malformed_call_gets_an_error_reply(chat, sandbox, body):
    scripts = [f"<tool_call>{body}{END}", ANSWER], [call_text(chat, "1"), ANSWER]
    (bad, good), _ = play(chat, sandbox, *scripts)
    assert "Malformed call" in chat.decode(bad.tokens) and bad.stop == "answer"
    assert [call.ok for call in bad.calls + good.calls] == [False, True]


@only_hermes
def test_only_the_first_call_of_a_turn_runs(chat, sandbox):
    both = call_text(chat, "1").removesuffix(END) + call_text(chat, "2")
    (episode,), _ = play(chat, sandbox, [both, ANSWER])
    assert [call.output for call in episode.calls] == ["1"]


def test_an_episode_gives_the_span_of_each_turn():
    assert Episode(mask=[0, 0, 1, 1, 0, 1]).turns() == [range(2, 4), range(5, 6)]
