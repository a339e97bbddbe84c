"""What a step records of its episodes."""

from dataclasses import asdict, replace

import pytest
from helpers import random_episode
from tokenizers import Tokenizer, decoders, models

from nanotir.data import Problem
from nanotir.recipes import Config
from nanotir.rl.grading import Group, Verdict
from nanotir.rl.metrics import episode_record, rollout_metrics, step_records, token_texts

fenced = pytest.mark.parametrize("chat", ["fenced"], indirect=True)


@fenced
def test_a_record_holds_a_copy_of_every_field(chat):
    episode = random_episode(5000)
    record = episode_record(chat, Problem("Q?", "1"), episode, Verdict(1))
    expected = asdict(episode) | {"logprobs": [round(value, 4) for value in episode.logprobs]}
    episode.tokens.append(1)
    episode.mask.append(1)
    assert list(record.items())[-len(expected) :] == list(expected.items())


@fenced
def test_a_void_episode_has_no_reward_and_no_calls_have_no_means(chat):
    scored, void = Verdict(-6, is_score=True), Verdict(-1, "outage", is_void=True)
    terms = [{"reward": reward} for reward in (-6, -6, -1)]
    group = Group(
        Problem("Q?", ""), [replace(random_episode(9), calls=[])] * 3, [scored, scored, void], terms
    )
    metrics = rollout_metrics([group], chat, Config())
    assert (metrics["reward"], metrics["zero_variance_groups"]) == (-6, 1)
    assert metrics["tool_success"] is None and metrics["tokens_before_call"] is None


@fenced
def test_a_character_that_spans_tokens_goes_to_the_last_of_them(chat):
    tokens = chat.tokenizer.encode("a€ b", add_special_tokens=False)  # a token for each byte
    assert token_texts(chat.decode, tokens) == ["a", "", "", "€", " ", "b"]
    assert token_texts(chat.decode, tokens[:3]) == ["a", "", "\ufffd"]  # the episode was cut off


def test_a_token_keeps_the_space_that_it_would_lose_alone():
    tokenizer = Tokenizer(models.WordLevel({"<s>": 0, "▁two": 1}, unk_token="<s>"))
    tokenizer.decoder = decoders.Metaspace()
    assert tokenizer.decode([1]) == "two"
    assert token_texts(tokenizer.decode, [0, 1, 1]) == ["<s>", " two", " two"]


@fenced
def test_each_tokens_advantage_is_saved_only_if_they_differ(chat):
    group = Group(Problem("Q?", "1"), [random_episode(3)] * 2, [Verdict(1)] * 2, [{}, {}])
    rows = [{"mask": [0, 1, 1], "advantages": [0, 1, last]} for last in (1, -1)]
    same, differing = step_records(chat, [group], rows)
    assert "token_advantages" not in same and differing["token_advantages"] == [0, 1, -1]
