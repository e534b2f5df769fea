"""Settings of a whole process, for one that computes a result and then ends."""

import atexit
import ctypes
import gc
import os
import platform

# glibc's mallopt: M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_ARENA_MAX.
MALLOC = {-1: 1 << 29, -3: 1 << 25, -8: 1}


def tune_for_computing() -> None:
    """Before torch is imported. Memory that is new to a process is slow, most of all in a virtual machine."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch's large arrays in huge pages, as numpy's are
    if platform.libc_ver()[0] == "glibc":
        for option, value in MALLOC.items():
            ctypes.CDLL(None).mallopt(option, value)
    # Python would search torch's millions of objects for cycles again and again, and once more at the end.
    gc.set_threshold(50_000, 20, 100)
    atexit.register(gc.freeze)
