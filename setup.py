"""setup.py: the build step that copies the scripts into the package `nanotir`.

The settings are in pyproject.toml, and package/nanotir/_imports.py says what changes on the way.
"""

import runpy
import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

_CHECKOUT = Path(__file__).resolve().parent
_DATA_FILES = ("samples/*.jsonl", "samples/*.py", "templates/*.jinja")


class _BuildPackage(build_py):
    def run(self) -> None:
        if self.editable_mode:
            return
        package = Path(self.build_lib, "nanotir")
        shutil.rmtree(package, ignore_errors=True)  # an earlier build may hold files that are gone
        super().run()

        imports = runpy.run_path(str(_CHECKOUT / "package" / "nanotir" / "_imports.py"))
        for script in imports["find_scripts"](_CHECKOUT):
            (package / script.name).write_bytes(imports["qualified_source"](script))

        unchanged = [file for pattern in _DATA_FILES for file in _CHECKOUT.glob(pattern)]
        for folder in imports["find_folders"](_CHECKOUT):
            unchanged += folder.rglob("*.py")
        for file in unchanged:
            copy = package / file.relative_to(_CHECKOUT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


if __name__ == "__main__":
    setup(cmdclass={"build_py": _BuildPackage})
