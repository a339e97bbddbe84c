"""Deny the system calls that Landlock leaves open, where there are no namespaces.

A seccomp filter is a small program, in classic BPF, that the kernel runs before each system call.
It sees the call's number and arguments, needs no privileges, and can never be taken off.
"""

import ctypes
import errno
import os
import socket
import struct

from .linux import FIRST_LANDLOCK_WITH_SIGNALS, libc

# Each table has the numbers of system calls on x86-64, then on aarch64, which lacks the oldest.
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # column, AUDIT_ARCH
_DENIED = {
    "socket": ([41], [198]),
    "truncate": ([76], [45]),
    "chmod": ([90, 91, 268, 452], [52, 53, 452]),
    "chown": ([92, 93, 94, 260], [54, 55]),
    "utime": ([132, 235, 261, 280], [88]),
    "setxattr, removexattr": ([188, 189, 190, 197, 198, 199], [5, 6, 7, 14, 15, 16]),
    "setxattrat, removexattrat, file_setattr": ([463, 466, 469], [463, 466, 469]),
    "io_uring_setup, openat2: these hide their arguments": ([425, 437], [425, 437]),
    "setpriority, ioprio_set": ([141, 251], [140, 30]),
    "System V IPC": ([29, 30, 31, 64, 65, 66, 68, 69, 70, 71, 220], [*range(186, 197)]),
    "mq_open, mq_unlink": ([240, 241], [180, 181]),
    "keyrings": ([248, 249, 250], [217, 218, 219]),
}
_ON_A_PROCESS = ([302, 142, 144, 203, 314], [261, 118, 119, 122, 274])  # prlimit, sched_set*
_SIGNALS = ([62, 200, 234, 129, 297, 424], [129, 130, 131, 138, 240, 424])  # kill and its kin
_OPEN = ([(2, 1), (257, 2)], [(56, 2)])  # open and openat, each with the place of its flags
_SOCKETPAIR = (53, 199)
_FCNTL = (72, 25)
_IOCTL = (16, 29)

_F_SETOWN = [8, 15]  # these, and the next, have a file send its SIGIO to some process
_FIOSETOWN = [0x8901, 0x8902]
_SOCKET_TYPE = 0xF
_ALL_BITS = 0xFFFFFFFF
_FIRST_X32_CALL = 0x40000000

_LOAD, _AND, _JUMP_IF_EQUAL, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16  # offsets in the kernel's seccomp_data
_PR_SET_SECCOMP = 22
_SECCOMP_MODE_FILTER = 2


def is_available() -> bool:
    """Say whether we know the numbers of the system calls on this machine's architecture."""
    return os.uname().machine in _ARCHITECTURES


def enter_seccomp(landlock: int) -> None:
    """Install the filter in this process, for good.

    `landlock` is the version of Landlock in use. If that is too old to restrict signals, the filter
    restricts them.
    """
    column, architecture = _ARCHITECTURES[os.uname().machine]
    # Another architecture's calls have other numbers, so all are denied.
    program = _op(_LOAD, _ARCHITECTURE_AT)
    program += _op(_JUMP_IF_EQUAL, architecture, skip_if=1) + _DENY
    program += _op(_LOAD, _NUMBER_AT)
    program += _op(_JUMP_IF_AT_LEAST, _FIRST_X32_CALL, skip_else=1) + _DENY

    for numbers in _DENIED.values():
        for number in numbers[column]:
            program += _op(_JUMP_IF_EQUAL, number, skip_else=1) + _DENY
    for number in _ON_A_PROCESS[column]:
        program += _rule(number, 0, only=[0, os.getpid()])  # 0 means this process
    # A pair of datagram sockets could still send to any Unix socket.
    program += _rule(_SOCKETPAIR[column], 1, only=[socket.SOCK_STREAM], bits=_SOCKET_TYPE)
    # Landlock does not see a file opened for no access, nor, before version 3, O_TRUNC.
    unseen = [os.O_ACCMODE, os.O_ACCMODE | os.O_TRUNC, os.O_RDONLY | os.O_TRUNC]
    for number, place in _OPEN[column]:
        program += _rule(number, place, never=unseen, bits=os.O_ACCMODE | os.O_TRUNC)
    if landlock < FIRST_LANDLOCK_WITH_SIGNALS:
        for number in _SIGNALS[column]:
            program += _rule(number, 0, only=[os.getpid()])
        program += _rule(_FCNTL[column], 1, never=_F_SETOWN)
        program += _rule(_IOCTL[column], 1, never=_FIOSETOWN)
    program += _ALLOW

    instructions = ctypes.create_string_buffer(program)
    length_and_address = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    libc("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, length_and_address, 0, 0)


def _rule(
    number: int,
    argument: int,
    only: list[int] | None = None,
    never: list[int] | None = None,
    bits: int = _ALL_BITS,
) -> bytes:
    """Return the instructions that allow or deny the system call `number` by one argument.

    The argument at the index `argument` is masked with `bits`. With `only`, the call is allowed
    just for those values. With `never`, it is allowed for all others.
    """
    if only:
        values, on_match, otherwise = only, _ALLOW, _DENY
    else:
        values, on_match, otherwise = never or [], _DENY, _ALLOW
    body = _op(_LOAD, _ARGUMENTS_AT + 8 * argument) + _op(_AND, bits)
    for value in values:
        body += _op(_JUMP_IF_EQUAL, value, skip_else=1) + on_match
    body += otherwise
    return _op(_JUMP_IF_EQUAL, number, skip_else=len(body) // 8) + body


def _op(code: int, value: int, skip_if: int = 0, skip_else: int = 0) -> bytes:
    """Encode one instruction in 8 bytes.

    A jump skips the next `skip_if` instructions if its test holds, and `skip_else` if not.
    """
    return struct.pack("HBBI", code, skip_if, skip_else, value)


_ALLOW = _op(_RETURN, 0x7FFF0000)
_DENY = _op(_RETURN, 0x00050000 | errno.EPERM)
