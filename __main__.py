"""The installed command: `nanotir train ...`, or `accelerate launch -m nanotir train ...`."""

import runpy
import sys
from pathlib import Path

_SCRIPTS = ("train", "sft", "evaluate", "curate", "report", "data")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in _SCRIPTS:
        print(f"usage: nanotir {{{','.join(_SCRIPTS)}}} [--help | flags]")
        sys.exit(0 if sys.argv[1:2] in (["-h"], ["--help"]) else 2)
    folder = Path(__file__).resolve().parent
    sys.path.insert(0, str(folder))  # the scripts import each other by their plain names
    runpy.run_path(str(folder / f"{sys.argv.pop(1)}.py"), run_name="__main__")


if __name__ == "__main__":
    main()
