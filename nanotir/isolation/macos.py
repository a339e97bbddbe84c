"""Confine a whole server on macOS, with the system's sandbox-exec."""

import json
import os
import re
import sys
from pathlib import Path

from .linux import DEVICES, READABLE

_LIBRARIES = ["/System/Library", "/System/Volumes/Preboot", "/private/var/db/dyld"]
_LIBRARIES += ["/opt/homebrew/Cellar", "/usr/local/Cellar"]  # Homebrew's Python links to these


def sandbox_exec(script: str, temp_folder: str) -> list[str]:
    """Return the command prefix that confines a server. Its profile denies all that it omits."""
    isolation = Path(__file__).resolve().parent
    package = isolation.parent
    trees = [*READABLE, *_LIBRARIES, sys.base_prefix + "/Resources", str(isolation)]
    # A folder among these can be listed, as an import needs, but its files cannot be read.
    single_paths = ["/", script, package, package.parent, package / "__init__.py"]
    single_paths.append(sys.base_prefix + "/Python")  # a framework build's library
    readable = [f"(subpath {_quoted(path)})" for path in trees]
    readable += [f"(literal {_quoted(path)})" for path in single_paths]
    writable = [f"(literal {_quoted(path)})" for path in DEVICES]
    writable.append(f'(regex #"^{re.escape(os.path.realpath(temp_folder))}/sandbox-")')
    profile = f"""
        (version 1)
        (deny default)
        (allow process-fork process-exec sysctl-read file-read-metadata ipc-posix-sem)
        (allow signal process-info* (target same-sandbox))
        (allow file-read* {" ".join(readable)})
        (allow file-read* file-write* {" ".join(writable)})
    """
    return ["/usr/bin/sandbox-exec", "-p", profile]


def _quoted(path: object) -> str:
    """Return a path with its links resolved, as a string literal for the profile."""
    return json.dumps(os.path.realpath(str(path)), ensure_ascii=False)
