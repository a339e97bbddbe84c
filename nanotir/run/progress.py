"""What a run prints as it goes: a first episode, a line for each step, and the time left."""

import math
from statistics import fmean
from typing import Any

from tqdm import tqdm

from nanotir.chat import Chat
from nanotir.console import printable
from nanotir.data import Problem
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
    """Prints a run's progress. It knows how fast this process has worked, and so the time left."""

    def __init__(self, is_resumed: bool = False) -> None:
        self.seconds_per_episode: float | None = None  # in the latest evaluation
        self._steps: list[dict[str, float]] = []
        self._has_shown_episode = is_resumed
        self._printed_findings: set[str] = set()

    def add_step(self, rollout_seconds: float, update_seconds: float, episodes: int) -> None:
        """Note the times of an RL step that has sampled this many episodes."""
        whole = rollout_seconds + update_seconds
        self._steps.append({"whole": whole, "per_episode": rollout_seconds / episodes})

    def seconds_left(self, steps: int, held_out_episodes: int) -> float | None:
        """Return the time for these RL steps and evaluations, or None before a step is timed."""
        recent = self._steps[-_RECENT_STEPS:]
        if not recent:
            return None
        per_episode = self.seconds_per_episode
        if per_episode is None:  # a resumed run has not evaluated yet
            per_episode = fmean(step["per_episode"] for step in recent)
        return steps * fmean(step["whole"] for step in recent) + held_out_episodes * per_episode

    def show_step(self, metrics: dict[str, Any], seconds_left: float | None) -> None:
        """Print the line of an RL step."""
        # A step that trained on nothing has None for some metrics, which no number format takes.
        numbers = {name: math.nan if value is None else value for name, value in metrics.items()}
        line = _STEP_LINE.format(**numbers)
        if seconds_left:
            line += f"  about {duration(seconds_left)} left"
        tqdm.write(line)  # unlike print, this goes above a progress bar

    def show_new_findings(self, steps: list[dict[str, Any]], settings: dict[str, Any]) -> None:
        """Print what the diagnosis of these steps finds for the first time."""
        for name, finding in diagnose(steps, settings).items():
            if name not in self._printed_findings:
                self._printed_findings.add(name)
                tqdm.write(f"diagnosis: {name}. {finding}")

    def show_first_episode(self, chat: Chat, question: str, episode: Episode) -> None:
        """Print an episode if it has ended, unless we have done so before or are resuming."""
        if episode.stop is None or self._has_shown_episode:
            return
        self._has_shown_episode = True
        response = chat.decode(episode.tokens[episode.prompt_length :])
        ending = f"[stop: {episode.stop}; calls: {len(episode.calls)}]"
        parts = ["A first episode:", _shortened(question), _shortened(response), ending]
        tqdm.write(printable("\n" + "\n\n".join(parts) + "\n"))


def is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def evaluation_size(sets: dict[str, list[Problem]], cfg: Config) -> int:
    """Count the episodes of one evaluation."""
    return cfg.eval_k * sum(len(problems[: cfg.eval_limit]) for problems in sets.values())


def evaluations_from(first_step: int, cfg: Config) -> int:
    """Count the evaluations that follow this RL step and the later ones, and the final one."""
    return 1 + sum(is_due(step, cfg.eval_every) for step in range(first_step, cfg.steps + 1))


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
