"""nanotir: teach a language model to reason with a Python tool.

The ten scripts at the top of the project are modules here too, through symbolic links.
"""

import os

if os.path.isfile(os.path.join(os.path.dirname(__file__), "samples")):  # git left the link as text
    raise SystemExit(
        "error: this copy of nanotir has lost its symbolic links. Clone it again on Linux, macOS "
        "or WSL, with `git clone -c core.symlinks=true`."
    )
