"""What this process computes on: its device, its precision and its share of the cores."""

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.utils.deterministic

RANKS_HERE = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # read now: vLLM overwrites it

# On a CPU, each large tensor takes fresh pages, which is slow in a virtual machine. Huge pages are
# ten times faster. torch reads this when it makes its first tensor.
if Path("/sys/kernel/mm/transparent_hugepage").exists():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # glibc would keep tensors of up to 32 MiB in its heap, which batches of ever new shapes fill
    # with gigabytes of holes. Above this threshold, a freed tensor goes back to the system.
    ctypes.CDLL(None).mallopt(-3, 2**21)  # M_MMAP_THRESHOLD, at the size of a huge page
    ctypes.CDLL(None).mallopt(-1, 2**27)  # M_TRIM_THRESHOLD, so that smaller tensors reuse pages

_DEVICES = Path("/dev")
_CGROUP = Path("/sys/fs/cgroup")  # in a container, this shows the container's own limits
# The files that hold a quota of CPU time and then its period, in cgroup versions 2 and 1.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def best_device() -> str:
    """Return "cuda" if there is a GPU, and else "cpu"."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def check_gpu() -> None:
    """Refuse an NVIDIA GPU that torch cannot use, unless the user has hidden that GPU."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if best_device() == "cuda":
        major, minor = torch.cuda.get_device_capability()
        # "sm_75" stands for kernels that need compute capability 7.5.
        built_for = re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))
        oldest = min(map(int, built_for), default=0)
        if 10 * major + minor >= oldest:
            return
        cause = (
            f"its kernels need compute capability {oldest / 10}, and the GPU has {major}.{minor}. "
            "Use a newer GPU, or install torch's build for CUDA 12.6"
        )
    elif is_hidden or not any(_DEVICES.glob("nvidia[0-9]*")):
        return
    elif torch.version.cuda is None:
        cause = "it is a build for CPUs. Install one for CUDA"
    else:
        cause = (
            f"it needs a driver for CUDA {torch.version.cuda} (580 or newer for CUDA 13). Compare "
            "that with nvidia-smi, and upgrade the driver or install another build of torch"
        )
    raise ValueError(
        f"this machine has an NVIDIA GPU that torch {torch.__version__} cannot use: {cause}. "
        'To run on the CPU, set CUDA_VISIBLE_DEVICES="".'
    )


def compute_dtype(name: str) -> torch.dtype:
    """Return the dtype called `name`. "auto" is bfloat16, unless that would be emulated."""
    if name != "auto":
        return getattr(torch, name)
    if best_device() == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if is_native else torch.float16  # as on a T4
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def cores_per_rank() -> int:
    """Return this rank's share of the machine's cores."""
    cores = os.cpu_count() or 1
    if sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))  # those that this process may use
    return max(1, min(cores, _cores_in_quota()) // RANKS_HERE)


def _cores_in_quota() -> int:
    """Return how many whole cores a container's quota of CPU time allows.

    A container sees all of its host's cores. If it ran a call on each, they would share the quota,
    and right code could time out.
    """
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError):
            quota, period = " ".join((_CGROUP / name).read_text() for name in names).split()
            if quota.isdigit():  # with no quota, it is "max" or -1
                return int(quota) // int(period)
    return sys.maxsize


@contextlib.contextmanager
def deterministic_algorithms(deterministic: bool) -> Iterator[None]:
    """Set torch's switch for this block only, since a calling program may have set it too."""
    memory: Any = torch.utils.deterministic
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    was_filling = memory.fill_uninitialized_memory
    if deterministic:
        # Or torch would write NaN all over the large, unused tensor behind each attention rule.
        memory.fill_uninitialized_memory = False
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        memory.fill_uninitialized_memory = was_filling


def tune_torch() -> None:
    """Choose the attention kernels on a GPU, and the number of threads on a CPU."""
    if best_device() != "cpu":
        # cuDNN's attention makes a plan for each new shape, and here nearly every shape is new.
        # attention.py allows it again for the longest episodes, where the plan pays off.
        torch.backends.cuda.enable_cudnn_sdp(False)
    elif _launcher_chose_one_thread():
        physical = (psutil.cpu_count(logical=False) or 1) // RANKS_HERE
        torch.set_num_threads(max(1, min(cores_per_rank(), physical)))


def _launcher_chose_one_thread() -> bool:
    """Say whether OMP_NUM_THREADS=1 is only accelerate's default, which is meant for GPUs."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return False
    launcher = psutil.Process(os.getppid())
    given = "OMP_NUM_THREADS" in launcher.environ() or "cpu_threads" in str(launcher.cmdline())
    return not given
