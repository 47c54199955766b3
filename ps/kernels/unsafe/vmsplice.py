"""Linux's `vmsplice`, which puts references to an array's pages into a pipe. Python lacks it."""

import ctypes
import sys

from ps.arrays import Bytes

_vmsplice = getattr(ctypes.CDLL(None), "vmsplice", None) if sys.platform == "linux" else None

AVAILABLE = _vmsplice is not None


def vmsplice(pipe: int, data: Bytes) -> int:
    """Put the start of `data` into a pipe, given by its writing end, and return how many bytes.

    The result is 0 if the system lacks or refuses the call, or if a signal interrupts it. The bytes
    are not copied: whoever reads the pipe sees any change that is made to them before then.
    """
    if not data.flags.c_contiguous:
        raise ValueError("only a contiguous array can be put into a pipe")
    if _vmsplice is None:
        return 0
    iovec = (ctypes.c_size_t * 2)(data.ctypes.data, data.nbytes)
    piped: int = _vmsplice(pipe, iovec, ctypes.c_size_t(1), 0)
    return max(piped, 0)
