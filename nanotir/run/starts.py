"""Which code ran: a line in the run folder's starts.jsonl for each start or resume."""

import shutil
import subprocess
from pathlib import Path

from nanotir.files import Digest, read_json_lines, write_json_lines
from nanotir.reporting.compare import changed_files

_PACKAGE = Path(__file__).resolve().parent.parent


def record_start(folder: Path) -> None:
    """Add this start's code, and warn if the start before it had other code."""
    sources = {str(file.relative_to(_PACKAGE)): file for file in sorted(_PACKAGE.rglob("*.py"))}
    start = {
        "step": len(read_json_lines(folder / "metrics.jsonl")),  # the RL steps before it
        "commit": _git("rev-parse", "HEAD").strip(),
        "diff": _git("diff", "--no-color", "--no-ext-diff", "HEAD", "--", "*.py"),
        "files": {name: str(Digest([file.read_bytes()])) for name, file in sources.items()},
    }
    earlier = read_json_lines(folder / "starts.jsonl")
    if earlier and (changed := changed_files(earlier[-1], start)):
        print(
            f"warning: since this run last started, its code has changed: {', '.join(changed)}. "
            "What it has finished is not done again. To try out an edit, pass a new --out."
        )
    write_json_lines(folder / "starts.jsonl", [*earlier, start])


def _git(*arguments: str) -> str:
    """Return what git prints in nanotir's clone. An installed package has none."""
    if not (shutil.which("git") and (_PACKAGE.parent / ".git").exists()):
        return ""
    command = ["git", "-C", str(_PACKAGE.parent), *arguments]
    return subprocess.run(command, capture_output=True).stdout.decode(errors="replace")
