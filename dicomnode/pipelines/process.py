"""Settings of a whole process. Memory that is new to one is slow, most of all in a virtual machine."""

import atexit
import ctypes
import gc
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # of glibc's mallopt
MIB = 1 << 20


def leave_the_cores_to_torch() -> None:
    """Before numpy is imported. Its own threads gain little here, and go on spinning after each product."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def tune_for_serving() -> None:
    """The few buffers that each slice passes through are kept for the next."""
    _set_malloc({M_TRIM_THRESHOLD: 16 * MIB, M_MMAP_THRESHOLD: 4 * MIB})


def tune_for_computing() -> None:
    """For a process that makes one result and then ends, before it imports torch."""
    leave_the_cores_to_torch()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch's large arrays in huge pages, as numpy's are
    _set_malloc({M_TRIM_THRESHOLD: 512 * MIB, M_MMAP_THRESHOLD: 32 * MIB, M_ARENA_MAX: 1})
    # Python would search torch's millions of objects for cycles again and again, and once more at the end.
    gc.set_threshold(50_000, 20, 100)
    atexit.register(gc.freeze)


def _set_malloc(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
