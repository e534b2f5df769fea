"""Hot loops, compiled for the CPU by numba on first use and cached on disk, and the threads that run them.

A kernel is given arrays, or the CPU's tensors, and writes its results into some of them. Nothing checks an index.
"""

import ctypes
import hashlib
import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numba
import numpy as np
import torch
from numba.core.caching import FunctionCache
from torch import Tensor

from dicomnode.geometry import lanes

R = TypeVar("R")
Share = tuple[int, int, int]

# Without the flags that let the compiler assume finite numbers: a fold's energy is infinite, and unknown is NaN.
_ARITHMETIC: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "reassoc", "arcp", "afn", "nsz"}}
_INNER: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_ARITHMETIC}
_due: list[Any] = []  # for each thread: its work, until that is done
_njit: Any = numba.njit  # whose annotations lack some of its options
_launching = threading.Lock()  # without OpenMP, numba ends the process if two threads start its workers at once

# Parts of kernels. An inlined one cannot allocate, and so counts no references.
inlined = _njit(forceinline=True, _nrt=False, **_INNER)
called = _njit(**_INNER)


class _Cache(FunctionCache):
    """numba's own fails on a damaged file or a full disk, and overlooks a change to a part in another file."""

    def load_overload(self, *given: Any) -> Any:
        try:
            return super().load_overload(*given)
        except Exception:  # whatever unpickling makes of the damage
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *given: Any) -> None:
        with suppress(OSError):
            super().save_overload(*given)

    def _index_key(self, *given: Any) -> Any:
        parts = (getattr(value, "py_func", None) for value in self._py_func.__globals__.values())
        modules = {__name__, lanes.__name__, *(part.__module__ for part in parts if part)}
        sources = "".join(inspect.getsource(sys.modules[name]) for name in sorted(modules))
        return super()._index_key(*given), hashlib.sha256(sources.encode()).hexdigest()


def _cached(function: Callable[..., R], **options: Any) -> Callable[..., R]:
    kernel = _njit(nogil=True, no_cfunc_wrapper=True, **options)(function)
    with suppress(RuntimeError):  # a service user may have no folder to write to, and then compiles each time
        kernel._cache = _Cache(function)
    return kernel


def serial(function: Callable[..., R]) -> Callable[..., R]:
    """A kernel that leaves Python to other threads meanwhile."""
    kernel = _cached(function, **_ARITHMETIC)
    return lambda *arguments: kernel(*map(_plain, arguments))


def parallel(function: Callable[..., None]) -> Callable[..., None]:
    """From `function(share, ...)`, which does the parts in `range(*share)`, a kernel `(count of parts, ...)`.

    No two parts may write to one place, so no result depends on the number of threads.
    """
    kernel = _cached(function, **_ARITHMETIC)

    def run(count: int, *arguments: Any) -> None:
        plain, threads = tuple(map(_plain, arguments)), min(torch.get_num_threads(), count)
        if threads > 1 and not _launching.locked():
            with _launching:
                _on_threads(threads, lambda thread: kernel((thread, count, threads), *plain))
        else:
            kernel((0, count, 1), *plain)

    return run


def _on_threads(count: int, work: Callable[[int], None]) -> None:
    """On torch's own, which would otherwise spin beside ours. A parallel loop in each kernel compiles far longer."""
    threads, usual, errors = torch.get_num_threads(), sys.unraisablehook, list[BaseException]()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != threads:  # the two share an OpenMP pool, which numba resizes when it starts
        torch.set_num_threads(threads)

    def keep(lost: Any) -> None:
        """ctypes would print a callback's error and go on. That may be a signal's, from before its first line."""
        if "ctypes callback" in (lost.err_msg or ""):
            errors.append(lost.exc_value)
        else:
            usual(lost)

    try:
        _due[:], sys.unraisablehook = [work] * count, keep
        _each(count, _call)
        if errors or any(_due):
            raise errors[0] if errors else RuntimeError("a kernel's thread did not run")
    finally:
        _due[:], sys.unraisablehook = [], usual


@ctypes.CFUNCTYPE(None, ctypes.c_ssize_t)
def _call(thread: int) -> None:
    _due[thread] = _due[thread](thread)


@partial(_cached, parallel=True)
def _each(count: int, callback: Callable[[Any], None]) -> None:
    for thread in numba.prange(count):
        callback(np.intp(thread))


def _plain(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.contiguous().numpy()
    return np.float32(argument) if type(argument) is float else argument


def compiles(*tensors: Tensor) -> bool:
    """Whether a kernel can take the place of its torch twin."""
    return all(t.is_cpu and t.dtype == torch.float32 and not t.requires_grad for t in tensors)


def parts_of(count: int, size: int) -> int:
    return -(-count // size)
