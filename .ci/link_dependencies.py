"""Give an empty environment the declared dependencies, and theirs, from the one that runs this.

    python .ci/link_dependencies.py pyproject.toml SITE_PACKAGES

That takes seconds, where pip would unpack and compile PyTorch again. A package that nothing
declares stays behind, so importing it fails as it would for a user.
"""

import os
import shutil
import sys
import tomllib
from importlib.metadata import Distribution, PackageNotFoundError, distribution
from pathlib import Path

from packaging.requirements import Requirement


def needed(declared: list[str]) -> list[Distribution]:
    """Return the installed packages that these requirements lead to."""
    found: dict[str, Distribution] = {}
    seen = set()
    todo = [(line, "") for line in declared]  # each with the extra that was asked of its parent
    while todo:
        line, parent_extra = todo.pop()
        requirement = Requirement(line)
        if requirement.marker and not requirement.marker.evaluate({"extra": parent_extra}):
            continue
        try:
            package = distribution(requirement.name)
        except PackageNotFoundError:
            continue  # pip fetches it
        found[package.name] = package
        for extra in ("", *requirement.extras):
            if (package.name, extra) not in seen:
                seen.add((package.name, extra))
                todo += [(line, extra) for line in package.requires or ()]
    return list(found.values())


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
    project = tomllib.loads(Path(sys.argv[1]).read_text())["project"]
    for package in needed(project["dependencies"]):
        link(package, Path(sys.argv[2]))
