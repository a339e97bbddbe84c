"""The installed command: `nanotir train ...`, or `accelerate launch -m nanotir train ...`."""

import importlib
import runpy
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

_SCRIPTS = ("train", "sft", "evaluate", "curate", "report", "data")

# Add no name to these: it would hide a user's own file, such as tools.py, agent.py or run.py.
_PLAIN_NAMES = """
    advantages ask chat checkpoint curate data diagnose dry_run evaluate grpo_tcr judge metrics mix
    policy pool ppo prm ranks recipes report reward rollout runlog sampler sandbox sft stitch sweep
    train update vllm_sampler
""".split()


class _PlainNames(Loader):
    """Lets a --reward-function file say `from reward import ...` and get `nanotir.reward`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _PLAIN_NAMES else None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever stands in sys.modules afterwards.
        sys.modules[module.__name__] = importlib.import_module(f"nanotir.{module.__name__}")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in _SCRIPTS:
        print(f"usage: nanotir {{{','.join(_SCRIPTS)}}} [--help | flags]")
        sys.exit(0 if sys.argv[1:2] in (["-h"], ["--help"]) else 2)
    script = sys.argv.pop(1)

    # A bare checkout runs too, as `python FOLDER` or `python -m FOLDER`. It has no __init__.py.
    is_installed = __package__ and sys.modules[__package__].__file__
    if is_installed:
        sys.meta_path.insert(0, _PlainNames())
        runpy.run_module(f"nanotir.{script}", run_name="__main__", alter_sys=True)
    else:
        checkout = Path(__file__).resolve().parent
        sys.path.insert(0, str(checkout))
        runpy.run_path(str(checkout / f"{script}.py"), run_name="__main__")


if __name__ == "__main__":
    main()
