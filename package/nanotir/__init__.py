"""nanotir: teach a language model to reason with a Python tool.

Each script of the checkout is a module here, as in `from nanotir.sandbox import run_python`.
"""

import sys
from pathlib import Path

_FOLDER = Path(__file__).resolve().parent

if not (_FOLDER / "__main__.py").exists():
    # This is an editable install, so the scripts are still in the checkout.
    from ._imports import CheckoutFinder

    _CHECKOUT = _FOLDER.parent.parent
    __path__.append(str(_CHECKOUT))
    sys.meta_path.insert(0, CheckoutFinder(_CHECKOUT))
elif sys.path[:1] == [str(_FOLDER)]:
    # An installed script was started by its path, as the command that resumes a run does. It must
    # see the same top-level names as under the `nanotir` command.
    from .__main__ import _PlainNames

    del sys.path[0]
    sys.meta_path.insert(0, _PlainNames())
