"""Give an empty environment the torch of the one that runs this, with any CUDA libraries.

    python .ci/link_torch.py SITE_PACKAGES

That takes seconds, where pip would download and unpack gigabytes.
"""

import os
import shutil
import sys
from importlib.metadata import Distribution, distributions
from pathlib import Path


def link(package: Distribution, site_packages: Path) -> None:
    for file in package.files or ():
        source, target = Path(str(file.locate())), site_packages / file
        if ".." in file.parts or target.exists() or not source.exists():
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, target)  # the sandbox could not follow a symbolic link
        except OSError:
            shutil.copy2(source, target)


if __name__ == "__main__":
    for package in distributions():
        if package.name == "torch" or package.name.startswith(("nvidia-", "cuda-")):
            link(package, Path(sys.argv[1]))
