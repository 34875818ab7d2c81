"""Limit BLAS to one thread, and restore the caller's thread count afterwards.

NumPy and SciPy each ship a BLAS with its own thread pool, and small calls that alternate between the two can
be 50 times slower than single-threaded ones. BLAS rounding also depends on the thread count.

MKL and OpenMP builds of OpenBLAS have a thread-local count, which each thread sets and restores. Other
libraries have a process-wide count, which is restored when the last thread releases the limit.
"""

import os
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

RETRY_SECONDS = 0.02  # between attempts to restore a count that another thread controls

type SwapCount = Callable[[int], int]  # sets the calling thread's count and returns the previous one


class _Libraries(NamedTuple):
    per_thread: list[SwapCount]
    per_process: list[LibController]


@cache
def _find_libraries() -> _Libraries:
    import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that the controller sees it)

    libraries = _Libraries([], [])
    # Whether threadpoolctl's own setter acts on the thread or the process depends on its version.
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        if library.internal_api == "mkl":
            libraries.per_thread.append(library.dynlib.MKL_Set_Num_Threads_Local)
        elif library.internal_api == "openblas" and _uses_openmp(library):
            libraries.per_thread.append(partial(_swap_openmp_count, library))
        else:
            libraries.per_process.append(library)
    return libraries


def _uses_openmp(library: LibController) -> bool:
    return library.threading_layer == "openmp" and hasattr(library.dynlib, "omp_set_num_threads")


def _swap_openmp_count(library: LibController, count: int) -> int:
    previous: int = library.dynlib.omp_get_max_threads()
    library.dynlib.omp_set_num_threads(count)
    return previous


def _set_process_counts(counts: dict[LibController, int]) -> None:
    """threadpoolctl ignores this call while another thread is inside `threadpool_limits`."""
    for library, count in counts.items():
        library.set_num_threads(count)
    OpenBLASController.clear_controlling_thread()  # otherwise no other thread could set the counts


class _ProcessLimit:
    """A reference-counted limit on the process-wide BLAS thread counts.

    Other code, such as scikit-learn's KMeans, also sets and restores these counts. A count is therefore
    restored only if this class lowered it and it is still 1.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder_count = 0
        self._original_counts: dict[LibController, int] = {}
        self._is_retrying = False

    def acquire(self) -> None:
        with self._lock:
            self._holder_count += 1
            new_counts = {}
            for library in _find_libraries().per_process:
                count = library.get_num_threads()
                if count != 1:
                    self._original_counts[library] = count
                    new_counts[library] = 1
            if new_counts:
                _set_process_counts(new_counts)

    def release(self) -> None:
        with self._lock:
            self._holder_count -= 1
            if self._holder_count == 0:
                self._restore_counts()

    def reset_after_fork(self, is_held: bool) -> None:
        """The child process has only the thread that called fork."""
        self._lock = threading.Lock()
        self._is_retrying = False
        self._holder_count = int(is_held)
        if not is_held:
            self._restore_counts()

    def _restore_counts(self) -> None:
        self._discard_changed_counts()
        if self._original_counts:
            _set_process_counts(self._original_counts)
            self._discard_changed_counts()
        if self._original_counts and not self._is_retrying:
            self._schedule_retry()

    def _discard_changed_counts(self) -> None:
        for library in list(self._original_counts):
            if library.get_num_threads() != 1:
                del self._original_counts[library]

    def _schedule_retry(self) -> None:
        self._is_retrying = True
        timer = threading.Timer(RETRY_SECONDS, self._retry_restore)
        timer.daemon = True
        timer.start()

    def _retry_restore(self) -> None:
        """The controlling thread saved our count of 1 as the original, and will restore that on exit."""
        with self._lock:
            self._is_retrying = False
            if self._holder_count:
                return  # the last release restarts the retries
            self._discard_changed_counts()
            if self._original_counts:
                _set_process_counts(self._original_counts)
                self._schedule_retry()  # to verify that the counts persist


class _ThreadState(threading.local):
    depth = 0  # of nested acquisitions
    original_counts: list[tuple[SwapCount, int]]


process_limit = _ProcessLimit()
_thread_state = _ThreadState()


def acquire_limit() -> None:
    """Make this thread's BLAS calls single-threaded until the matching `release_limit`."""
    if acquire_thread_limit():
        process_limit.acquire()


def release_limit() -> bool:
    """Return whether this released the thread's outermost limit."""
    is_outermost = release_thread_limit()
    if is_outermost:
        process_limit.release()
    return is_outermost


def acquire_thread_limit() -> bool:
    """`acquire_limit` for a worker whose caller holds `process_limit`. Return whether it is outermost."""
    if _thread_state.depth == 0:
        _thread_state.original_counts = [(swap, swap(1)) for swap in _find_libraries().per_thread]
    _thread_state.depth += 1
    return _thread_state.depth == 1


def release_thread_limit() -> bool:
    _thread_state.depth -= 1
    if _thread_state.depth == 0:
        for swap, count in reversed(_thread_state.original_counts):  # libraries may share an OpenMP runtime
            swap(count)
    return _thread_state.depth == 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: process_limit.reset_after_fork(_thread_state.depth > 0))
