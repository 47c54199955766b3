"""Maps a file into memory.

Python's `mmap` keeps a descriptor open for each mapping, and a large table has far more files than
a process may have descriptors.
"""

import ctypes
import mmap
import os
import weakref

import numpy as np

from ps.arrays import Bytes

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_FAILED = ctypes.c_void_p(-1).value


def map_file(path: str) -> Bytes:
    """Returns a file's bytes, read-only, which are read a page at a time as they are used.

    They stay mapped for as long as any view of them lives, even if the file is removed.
    """
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == _FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_char * size).from_address(address)
    # Other threads may still be reading while the interpreter exits.
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    _libc.madvise(address, size, mmap.MADV_RANDOM)
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)
