"""A stand-in for the Hugging Face Hub on this machine, which answers what `hf download` asks."""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

_CLUSTER_PAGE = Path(__file__).resolve().parent.parent / "docs" / "cluster.md"
_COMMIT = "1" * 40


def fetch_as_documented(hub: Path, cache: Path) -> dict[str, str]:
    """Run the docs' `hf download` commands on the folders `hub`/OWNER/NAME. Then stop serving.

    Return the environment of a node that has this `cache`, and no network.
    """
    variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Hub, directory=str(hub))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        variables |= {"HF_HOME": str(cache), "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
        for line in re.findall(r"^    hf (download .*)", _CLUSTER_PAGE.read_text(), re.MULTILINE):
            command = [sys.executable, "-m", "huggingface_hub.cli.hf", *shlex.split(line)]
            subprocess.run([*command, "--quiet"], env=variables, check=True, stdout=sys.stderr)
        server.shutdown()
    return variables | {"HF_HUB_OFFLINE": "1"}


class _Hub(SimpleHTTPRequestHandler):
    """Serves a repository's commit, its list of files, and the files themselves."""

    def do_GET(self) -> None:
        asked = re.match(r"/api/\w+/([^/]+/[^/]+)/(revision|tree)/", self.path)
        if asked is None:
            return super().do_GET()
        name, what = asked.groups()
        answer = self._files(name) if what == "tree" else {"id": name, "sha": _COMMIT}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def _files(self, name: str) -> list[dict[str, object]]:
        folder = Path(self.directory, name)
        entries = []
        for file in filter(Path.is_file, folder.rglob("*")):
            entry = {"type": "file", "path": str(file.relative_to(folder))}
            entries.append(entry | {"size": file.stat().st_size, "oid": _hash(str(file))})
        return entries

    def translate_path(self, path: str) -> str:
        """Turn [/datasets]/OWNER/NAME/resolve/COMMIT/FILE into that file's place."""
        path = urlsplit(path).path.removeprefix("/datasets")
        return super().translate_path(re.sub(r"/resolve/\w+", "", path))

    def end_headers(self) -> None:
        self.send_header("X-Repo-Commit", _COMMIT)
        self.send_header("ETag", _hash(self.translate_path(self.path)))  # it names the cached copy
        super().end_headers()

    def log_message(self, *_: object) -> None:
        pass


def _hash(text: str) -> str:
    return hashlib.sha1(text.encode()).hexdigest()
