"""The installed command: `nanotir train ...`, or `accelerate launch -m nanotir train ...`."""

import runpy
import sys

_SCRIPTS = ("train", "sft", "evaluate", "curate", "report", "data")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in _SCRIPTS:
        print(f"usage: nanotir {{{','.join(_SCRIPTS)}}} [--help | flags]")
        sys.exit(0 if sys.argv[1:2] in (["-h"], ["--help"]) else 2)
    script = sys.argv[1]
    sys.argv[:2] = [f"nanotir {script}"]  # its name in --help, and in the command that resumes
    runpy.run_module(f"nanotir.{script}", run_name="__main__")


if __name__ == "__main__":
    main()
