"""Text for the terminal: summaries of data, tables of scores, and a model's own words."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from nanotir.errors import InputError
from nanotir.recipes import Config

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # these could drive the terminal
_SCORE_WIDTH = 29


def printable(text: str) -> str:
    """Put a "?" for each control character, so that a model's text cannot drive the terminal."""
    return _CONTROL.sub("?", text)


def results_table(rows: dict[str, dict[str, Any]]) -> str:
    """Return a table with a line for each named set of scores, as `evaluate` returns them."""
    first_row = next(iter(rows.values()))
    k = first_row["k"]
    scores = ("avg", "pass", "maj") if k > 1 else ("avg",)  # with k = 1, the three are the same
    name_width = max(len(name) for name in rows)

    header = " " * name_width
    for score in scores:
        header += f"{score}@{k}".rjust(9)
    header += "     95% interval"
    has_score = any("score" in row for row in rows.values())
    if has_score:
        header += "mean score (95% interval)".rjust(_SCORE_WIDTH)
    lines = [header + "  problems  calls  calls ok  tokens/turn"]
    for name, row in rows.items():
        line = name.ljust(name_width)
        for score in scores:
            line += f"{row[score]:9.1%}"
        low, high = row["interval"]
        line += f"{low:.1%} - {high:.1%}".rjust(17)
        if has_score:
            line += mean_score(row).rjust(_SCORE_WIDTH)
        line += f"{row['problems']:10d}"
        line += f"{row['tool_calls']:7.2f}"
        line += f"{row['tool_success']:10.0%}" if row["tool_calls"] else "-".rjust(10)
        line += f"{row['tokens_per_turn']:13.0f}"
        lines.append(line + cut_off_note(row))
    return "\n".join(lines)


def mean_score(scores: dict[str, Any]) -> str:
    """Write the mean score with its interval, or "" if each reward was only right or wrong."""
    if "score" not in scores:
        return ""
    low, high = scores["score_interval"]
    return f"{scores['score']:.3g} ({low:.3g} to {high:.3g})"


def cut_off_note(scores: dict[str, Any]) -> str:
    """Return what to say beside a score that --max-response-tokens may have lowered."""
    share = scores.get("truncated", 0)
    return f" ({share:.0%} of episodes ran out of tokens)" if share >= 0.01 else ""


def selection_summary(what: str, kept: int, dropped: dict[str, int]) -> str:
    """Return a line that counts the rows kept, and those dropped for each reason."""
    total = kept + sum(dropped.values())
    summary = f"{what}: kept {kept} of {total}"
    for reason, count in dropped.items():
        summary += f"; dropped {count} ({reason})"
    return summary


def report_selection(what: str, kept: int, dropped: dict[str, int]) -> None:
    """Say how many rows a stage uses, and why it leaves out the rest. None kept is an error."""
    summary = selection_summary(what, kept, dropped)
    if kept == 0:
        raise InputError(f"{summary}. Fix that, or give another file.")
    print(summary)


def report_examples(
    trajectories: Sequence[Any],  # every `Trajectory` that was loaded
    examples: Sequence[Mapping[str, Any]],  # the tokens and mask of those kept
    dropped: dict[str, int],
    cfg: Config,
) -> None:
    """Say how many trajectories SFT uses, and warn if they would prepare the model badly for RL."""
    report_selection(f"Trajectories in {cfg.trajectories}", len(examples), dropped)
    roles = {message["role"] for trajectory in trajectories for message in trajectory.messages}
    if cfg.tool and "tool" not in roles:
        print("warning: none of them has a call that we know, so SFT will not teach the tool.")

    reply_lengths = [len(example["mask"]) - example["mask"].index(1) for example in examples]
    too_long = sum(length > cfg.max_response_tokens for length in reply_lengths)
    if too_long > len(examples) / 10:
        print(
            f"warning: {too_long} of them are longer than an episode may be, so a model that "
            f"imitates them gets cut off. Raise --max-response-tokens ({cfg.max_response_tokens})."
        )


def tally(rows: Sequence[Mapping[str, Any]], key: str) -> str:
    """Count the rows by their value for `key`, commonest first, as in "7 math, 2 code"."""
    counts = Counter(row[key] for row in rows)
    return ", ".join(f"{count} {value}" for value, count in counts.most_common())
