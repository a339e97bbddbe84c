"""Confine a process on Linux, with no need for root.

A worker enters namespaces, in which it has no network, no processes but its own, and no files but
Python's. Containers often forbid those, and then Landlock and seccomp deny the child as much of the
same as they can. Neither way stops a program that exploits the kernel.

Python wraps few of these Linux calls, so their numbers are written out, under Linux's names.
"""

import contextlib
import ctypes
import os
import re
import sys
from pathlib import Path
from typing import Any

ON_LINUX = sys.platform == "linux"
MAX_PROCESSES = 128  # threads count too
MAX_DISK_BYTES = 256 << 20
_MAX_FILES = 10_000

_CLONE_NEWNS = 1 << 17  # a namespace for mounts
_CLONE_NEWIPC = 1 << 27  # for shared memory
_CLONE_NEWUSER = 1 << 28  # for users: in it, we have the right to make the others
_CLONE_NEWPID = 1 << 29  # for processes
_CLONE_NEWNET = 1 << 30  # for the network

_MS_RDONLY = 1 << 0
_MS_NOSUID_NODEV_NOEXEC = 0b1110
_MS_REMOUNT = 1 << 5
_MS_BIND = 1 << 12
_MS_REC = 1 << 14
_MS_PRIVATE = 1 << 18

_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_LINUX_CAPABILITY_VERSION_3 = 0x20080522
_RESERVED_PIDS = 300  # process ids below this are not used a second time

_SYS_LANDLOCK_CREATE_RULESET = 444
_SYS_LANDLOCK_ADD_RULE = 445
_SYS_LANDLOCK_RESTRICT_SELF = 446
_LANDLOCK_CREATE_RULESET_VERSION = 1
_LANDLOCK_RULE_PATH_BENEATH = 1
_LANDLOCK_ACCESS_FS_EXECUTE = 1 << 0
_LANDLOCK_ACCESS_FS_WRITE_FILE = 1 << 1
_LANDLOCK_ACCESS_FS_READ_FILE = 1 << 2
_LANDLOCK_ACCESS_FS_READ_DIR = 1 << 3
_LANDLOCK_SCOPE_SIGNAL = 1 << 1

# What each version of Landlock can deny.
_FILE_RIGHTS_BY_VERSION = {1: 13, 2: 14, 3: 15, 4: 15}  # how many there are
_FILE_RIGHTS_OF_LATER_VERSIONS = 16
FIRST_LANDLOCK_WITH_SIGNALS = 6


def _programs_and_libraries() -> list[str]:
    """List the programs and libraries of the system and of Python, and nothing that lies beside."""
    paths = []
    for base in sorted({"/", "/usr", "/usr/local", sys.prefix, sys.base_prefix}):
        for name in ("bin", "lib", "lib64", "pyvenv.cfg", "etc/ld.so.cache", "share/zoneinfo"):
            paths.append(os.path.join(base, name))
    # A cluster's modules name their libraries here. Any other folder might be the user's project.
    for path in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep):
        if os.path.isabs(path) and Path(path).name in ("lib", "lib64"):
            paths.append(os.path.normpath(path))
    return [path for path in paths if os.path.exists(path)]


READABLE = _programs_and_libraries()
DEVICES = ["/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"]
# Within the namespaces, a program can write only to a /tmp of its own. It starts in `SCRATCH`.
_TMP = "/tmp"
SCRATCH = "/tmp/sandbox-home"
_UNDER_TMP = "/under-tmp"  # shows the libraries that the new /tmp covers, if Python lies there
_CAPABILITY_HEADER = (ctypes.c_uint32 * 2)(_LINUX_CAPABILITY_VERSION_3, 0)  # 0 is this process
_NO_CAPABILITIES = (ctypes.c_uint32 * 6)()  # all zeros
_LIBC = ctypes.CDLL(None, use_errno=True)


def become_supervisor() -> None:
    """Adopt the orphans of our children, and keep any child from regaining a privilege."""
    libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def enter_namespaces() -> None:
    """Leave the machine's users, network, processes and files behind.

    This returns in a new process: number 1 of its namespace, whose end ends all others there.
    """
    user = os.getuid()
    group = os.getgid()
    is_root = user == 0
    libc("unshare", _CLONE_NEWUSER | _CLONE_NEWNS | _CLONE_NEWPID | _CLONE_NEWNET)
    setgroups = Path("/proc/self/setgroups")
    if setgroups.exists():  # Linux wants this before gid_map, but older gVisor has no such file
        setgroups.write_text("deny")
    Path("/proc/self/uid_map").write_text(f"1 {user} 1")  # id inside, id outside, how many ids
    Path("/proc/self/gid_map").write_text(f"1 {group} 1")
    if os.fork():  # only our children are in the new namespace for processes
        _, wait_status = os.wait()
        os._exit(1 if wait_status else 0)
    if is_root and _pid_max_is_per_namespace():  # root is exempt from RLIMIT_NPROC, so limit pids
        Path("/proc/sys/kernel/pid_max").write_text(str(_RESERVED_PIDS + MAX_PROCESSES))
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(_RESERVED_PIDS))
    _enter_new_root()


def _pid_max_is_per_namespace() -> bool:
    """Say whether a namespace can set its highest process id without touching the machine's."""
    # Before Linux 6.14 there is one pid_max, the whole machine's, and we must not touch it.
    numbers = re.findall(r"\d+", os.uname().release)
    version = tuple(int(number) for number in numbers[:2])
    return version >= (6, 14) and os.access("/proc/sys/kernel/ns_last_pid", os.W_OK)


def _enter_new_root() -> None:
    """Build a read-only tree of programs, libraries and a few devices, and make it our `/`."""
    root = "/sys"  # any folder serves to build the new tree on: the mount is seen only here
    libc("mount", None, b"/", None, _MS_PRIVATE | _MS_REC, None)
    old_mounts = _mounts()
    _mount_empty_folder(root)
    for path in READABLE + DEVICES:
        _mount_again(path, Path(root + path))
    package = root + os.path.dirname(os.path.dirname(__file__))
    if os.path.exists(package):  # pip put it among the libraries, with the samples' answers
        _mount_empty_folder(package)
    if os.path.exists(root + _TMP):
        _mount_again(root + _TMP, Path(root + _UNDER_TMP))
    for folder in (_TMP, _UNDER_TMP):
        os.makedirs(root + folder, exist_ok=True)
    Path(root + "/dev/stdin").touch(mode=0)  # numpy looks for it before it calls `_open_file`
    os.symlink(SCRATCH, root + "/dev/shm")  # multiprocessing keeps its locks there
    for mount in _mounts() - old_mounts:
        with contextlib.suppress(FileNotFoundError):  # a later mount has covered it
            _make_read_only(mount)
    os.chroot(root)
    os.chdir("/")


def _mount_empty_folder(folder: str, options: bytes | None = None) -> None:
    """Cover a folder with an empty one that lies in memory."""
    libc("mount", b"tmpfs", os.fsencode(folder), b"tmpfs", 0, options)


def _mount_again(path: str, place: Path) -> None:
    """Make a file or folder appear at `place` too, unless an earlier mount has brought it along."""
    place.parent.mkdir(parents=True, exist_ok=True)
    if place.exists():
        return
    if os.path.isdir(path):
        place.mkdir()
    else:
        place.touch()
    libc("mount", os.fsencode(path), bytes(place), None, _MS_BIND | _MS_REC, None)


def _mounts() -> set[bytes]:
    """Return one line of mountinfo for each mount that this process sees."""
    return set(Path("/proc/self/mountinfo").read_bytes().splitlines())


def _make_read_only(mount: bytes) -> None:
    """Forbid writing to the mount that this line of mountinfo describes."""
    escaped = mount.split()[4]  # the mount point, with a space written as \040
    place = escaped.decode("unicode_escape").encode("latin-1")
    kept_flags = os.statvfs(place).f_flag & _MS_NOSUID_NODEV_NOEXEC  # we may not clear these
    libc("mount", None, place, None, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | kept_flags, None)


def mount_scratch() -> None:
    """Mount a private /tmp and shared memory. Both vanish when the last process in them ends."""
    libc("unshare", _CLONE_NEWNS | _CLONE_NEWIPC)
    options = f"size={MAX_DISK_BYTES},nr_inodes={_MAX_FILES}"
    _mount_empty_folder(_TMP, options.encode())
    os.mkdir(SCRATCH)
    for name in os.listdir(_UNDER_TMP):
        os.symlink(f"{_UNDER_TMP}/{name}", f"{_TMP}/{name}")


def drop_capabilities() -> None:
    """Give up root's powers, with which a program could undo its isolation."""
    libc("capset", _CAPABILITY_HEADER, _NO_CAPABILITIES)


def landlock_version() -> int:
    """Ask the kernel for its version of Landlock. It is 0 if there is none."""
    try:
        flags = _LANDLOCK_CREATE_RULESET_VERSION
        return libc("syscall", _SYS_LANDLOCK_CREATE_RULESET, None, 0, flags)
    except OSError:
        return 0


def enter_landlock(scratch: str, version: int) -> None:
    """Deny this process all that Landlock can, except the libraries, devices and scratch folder."""
    # A right is a bit. We name all that this version knows; what no rule then grants is denied.
    right_count = _FILE_RIGHTS_BY_VERSION.get(version, _FILE_RIGHTS_OF_LATER_VERSIONS)
    all_file_rights = (1 << right_count) - 1
    scopes = _LANDLOCK_SCOPE_SIGNAL if version >= FIRST_LANDLOCK_WITH_SIGNALS else 0
    network_rights = 0  # seccomp denies every socket
    denied = _struct(all_file_rights, network_rights, scopes)
    ruleset = libc("syscall", _SYS_LANDLOCK_CREATE_RULESET, denied, ctypes.sizeof(denied), 0)

    grants = {}
    for path in READABLE:
        grants[path] = _LANDLOCK_ACCESS_FS_EXECUTE | _LANDLOCK_ACCESS_FS_READ_FILE
        if os.path.isdir(path):
            grants[path] |= _LANDLOCK_ACCESS_FS_READ_DIR
    for path in DEVICES:
        grants[path] = _LANDLOCK_ACCESS_FS_READ_FILE | _LANDLOCK_ACCESS_FS_WRITE_FILE
    grants[scratch] = all_file_rights

    for path, rights in grants.items():
        place = os.open(path, os.O_PATH)
        rule = _struct(rights, place)
        libc("syscall", _SYS_LANDLOCK_ADD_RULE, ruleset, _LANDLOCK_RULE_PATH_BENEATH, rule, 0)
        os.close(place)
    libc("syscall", _SYS_LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def libc(name: str, *arguments: Any) -> int:
    """Call a function of the C library and return its result, or raise OSError if it fails."""
    c_arguments = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result = getattr(_LIBC, name)(*c_arguments)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def _struct(*fields: int) -> Any:
    """Build a C struct whose fields have 64 bits each."""
    return (ctypes.c_uint64 * len(fields))(*fields)
