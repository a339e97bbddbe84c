"""report.py: run folders to one HTML page, with scores, curves and episodes.

python report.py RUN [RUN ...] [--steps N ...] [--out FILE.html]
"""

import argparse
from pathlib import Path

import jinja2

from nanotir.errors import checking_input, exit_on_error
from nanotir.reporting.page import write_report


def _main() -> None:
    parser = argparse.ArgumentParser(description="Make a page of one or more runs of train.py.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument(
        "--steps", nargs="+", type=int, default=(), help="whose episodes (default: first and last)"
    )
    parser.add_argument(
        "--out", type=Path, help="default: report.html in the first run; compared.html for several"
    )
    args = parser.parse_args()
    if args.out and args.out.suffix != ".html":
        raise ValueError(f"--out {args.out} would be overwritten. Pass a name ending in .html.")
    try:
        print(f"Saved in {write_report(args.runs, args.out, args.steps)}")
    except (KeyError, TypeError, AttributeError, jinja2.UndefinedError) as error:
        raise ValueError(
            f"a run's files are not as train.py writes them ({error!r}). Undo any edit."
        ) from None


if __name__ == "__main__":
    with exit_on_error(), checking_input():
        _main()
