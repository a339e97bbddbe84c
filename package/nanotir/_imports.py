"""_imports.py: make the scripts import each other through the package.

In a checkout a script says `from chat import Chat`. Installed, that must not find a user's own
chat.py, so it becomes `from nanotir.chat import Chat`. setup.py does this for a wheel. An editable
install has no copy to change, so there `CheckoutFinder` does it as each script is imported.
"""

import ast
import re
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType


def find_scripts(checkout: Path) -> list[Path]:
    """Return the Python files of the root folder that become modules of the package."""
    return sorted(file for file in checkout.glob("*.py") if file.name != "setup.py")


def find_folders(checkout: Path) -> list[Path]:
    """Return the folders that become subpackages. Their imports are relative, and need no help."""
    return sorted(file.parent for file in checkout.glob("*/__init__.py"))


def qualified_source(script: Path) -> bytes:
    """Return a script's source, with `nanotir` in each import of a sibling. No line moves."""
    siblings = {path.stem for path in find_scripts(script.parent) + find_folders(script.parent)}
    source = script.read_bytes()
    lines = source.splitlines(keepends=True)
    tree = ast.parse(source, script)
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]

    # Go from right to left, since a change shifts the rest of its line.
    for node in sorted(imports, key=lambda node: -node.col_offset):
        line = lines[node.lineno - 1]
        before, statement = line[: node.col_offset], line[node.col_offset :]
        if isinstance(node, ast.ImportFrom):
            if node.level == 0 and str(node.module).partition(".")[0] in siblings:
                statement = re.sub(rb"^from\s+", b"from nanotir.", statement)
        elif all(alias.name in siblings for alias in node.names):
            statement = b"from nanotir " + statement
        elif any(alias.name.partition(".")[0] in siblings for alias in node.names):
            raise ValueError(
                f"{script.name}, line {node.lineno}: `{ast.unparse(node)}` cannot be installed. "
                "Write it as `from MODULE import NAME`."
            )
        lines[node.lineno - 1] = before + statement
    return b"".join(lines)


class CheckoutFinder:
    """Imports `nanotir.X` from the script X.py of a checkout. It goes in `sys.meta_path`."""

    def __init__(self, checkout: Path) -> None:
        self._checkout = checkout

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        script = self._checkout / f"{module}.py"
        if package != "nanotir" or script not in find_scripts(self._checkout):
            return None
        return spec_from_file_location(name, script, loader=_ScriptLoader(name, str(script)))


class _ScriptLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # This passes __pycache__ by, because `python train.py` keeps the unchanged code there.
        return compile(qualified_source(Path(self.path)), self.path, "exec", dont_inherit=True)
