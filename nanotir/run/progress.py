"""What a run prints as it goes: a first episode, a line for each step, and the time left."""

import math
from dataclasses import asdict
from statistics import fmean
from typing import Any

from tqdm import tqdm

from nanotir.chat import Chat
from nanotir.console import printable
from nanotir.recipes import Config
from nanotir.reporting.diagnose import diagnose
from nanotir.rollout import Episode

_STEP_LINE = (
    "step {step:3d}  reward {reward:+.2f}  accuracy {accuracy:4.0%}  entropy {entropy:.2f}  "
    "tokens {response_tokens:3.0f}  calls {tool_calls:.2f}  clipped {clip_fraction:.1%}  "
    "rollout {rollout_seconds:.0f}s  update {update_seconds:.0f}s"
)
_RECENT_STEPS = 5  # the time left follows these, since episodes grow or shrink as RL goes on
_SHOWN_CHARACTERS = 1200  # of the first episode's question, and of its response


class Progress:
    """Prints a run's progress. It remembers what it has shown already."""

    def __init__(self, is_resumed: bool = False) -> None:
        self._has_shown_episode = is_resumed
        self._printed_findings: set[str] = set()

    def show_step(self, steps: list[dict[str, Any]], cfg: Config) -> None:
        metrics = steps[-1]
        # A step that trained on nothing has None for some metrics, which no number format takes.
        numbers = {name: math.nan if value is None else value for name, value in metrics.items()}
        line = _STEP_LINE.format(**numbers)
        if metrics["step"] < cfg.steps:
            recent = steps[-_RECENT_STEPS:]
            seconds = fmean(step["rollout_seconds"] + step["update_seconds"] for step in recent)
            line += f"  about {duration(seconds * (cfg.steps - metrics['step']))} of RL left"
        tqdm.write(line)  # unlike print, this goes above a progress bar
        for name, finding in diagnose(steps, asdict(cfg)).items():
            if name not in self._printed_findings:
                self._printed_findings.add(name)
                tqdm.write(f"diagnosis: {name}. {finding}")

    def show_first_episode(self, chat: Chat, question: str, episode: Episode) -> None:
        """Print a finished episode, unless we have done so before or are resuming."""
        if self._has_shown_episode:
            return
        self._has_shown_episode = True
        response = chat.decode(episode.tokens[episode.prompt_length :])
        ending = f"[stop: {episode.stop}; calls: {len(episode.calls)}]"
        parts = ["A first episode:", _shortened(question), _shortened(response), ending]
        tqdm.write(printable("\n" + "\n\n".join(parts) + "\n"))


def duration(seconds: float) -> str:
    """Write a time no more exactly than an estimate deserves, as in "12 min" or "3.5 h"."""
    minutes = seconds / 60
    if minutes < 90:
        return f"{max(1, round(minutes))} min"
    if minutes < 48 * 60:
        return f"{minutes / 60:.1f} h"
    return f"{minutes / (24 * 60):.1f} days"


def _shortened(text: str) -> str:
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    half = _SHOWN_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
