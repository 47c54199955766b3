"""Sealed memory files, on any build of Python for Linux.

A Python built against an old C library, as conda-forge's is, lacks `os.memfd_create` and the
constants for seals, although the system that it runs on has both. So the C library is called
directly, with the constants of the kernel's interface, which are the same on every architecture.
"""

import ctypes
import errno
import fcntl
import os
import sys

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 0x1, 0x2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 0x1, 0x2, 0x4
_TRANSIENT_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)

_memfd_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)


def create(size: int) -> int:
    """Return the descriptor of a new file whose size nobody can change."""
    assert _memfd_create
    descriptor: int = _memfd_create(b"shardwell", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def cannot_shrink(descriptor: int) -> bool:
    try:
        return bool(fcntl.fcntl(descriptor, _F_GET_SEALS) & _F_SEAL_SHRINK)
    except OSError:
        return False


def why_unavailable() -> str | None:
    """Return why this process cannot make such files, or None if it can."""
    if sys.platform != "linux":
        return f"it needs Linux, and this is {sys.platform}"
    if _memfd_create is None:
        return "the C library lacks memfd_create, which came with glibc 2.27"
    try:
        os.close(create(0))
    except OSError as error:
        if error.errno not in _TRANSIENT_ERRORS:
            return f"the kernel or a sandbox refuses a sealed memfd ({error.strerror})"
    return None
