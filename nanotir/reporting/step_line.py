"""The line that a run prints for each RL step, and what the diagnosis newly finds."""

import math
from dataclasses import asdict
from statistics import fmean
from typing import Any

from tqdm import tqdm

from nanotir.recipes import Config
from nanotir.reporting.diagnose import diagnose

_STEP_LINE = (
    "step {step:3d}  reward {reward:+.2f}  accuracy {accuracy:4.0%}  entropy {entropy:.2f}  "
    "tokens {response_tokens:3.0f}  calls {tool_calls:.2f}  clipped {clip_fraction:.1%}  "
    "rollout {rollout_seconds:.0f}s  update {update_seconds:.0f}s"
)
_RECENT_STEPS = 5  # the time left follows these, since episodes grow or shrink as RL goes on


def show_step(steps: list[dict[str, Any]], cfg: Config, shown_findings: set[str]) -> None:
    """Print the last of these steps, and add to `shown_findings`."""
    metrics = steps[-1]
    # A step that trained on nothing has None for some metrics, which no number format takes.
    numbers = {name: math.nan if value is None else value for name, value in metrics.items()}
    line = _STEP_LINE.format(**numbers)
    if metrics["step"] < cfg.steps:
        recent = steps[-_RECENT_STEPS:]
        seconds = fmean(step["rollout_seconds"] + step["update_seconds"] for step in recent)
        line += f"  {tqdm.format_interval(seconds * (cfg.steps - metrics['step']))} of RL left"
    tqdm.write(line)  # unlike print, this goes above a progress bar
    for name, finding in diagnose(steps, asdict(cfg)).items():
        if name not in shown_findings:
            shown_findings.add(name)
            tqdm.write(f"diagnosis: {name}. {finding}")
