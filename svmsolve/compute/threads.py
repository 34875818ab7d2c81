"""Our own worker threads, with BLAS held to one thread while they run.

Callers split a sum by its size alone, never by the number of threads, so results do not depend on how many
there are.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache

import numpy as np

from svmsolve.compute import blas_threads
from svmsolve.compute.arrays import Array
from svmsolve.compute.cores import count_usable_cores

PARTS_GROWTH = 2.0  # a millisecond of work then has 6 parts, and a second 200
TEAM_SIZE = 0  # the field of a team's state that keeps its workers running; parallel.py has the others
TEAM_STATE_LENGTH = 24
POLL_SECONDS = 0.05  # on Windows, Ctrl-C does not interrupt a wait
MAX_CANCELLABLE_CALLS = 1024  # at one time; a thread starts only if none is idle

_thread_limit: ContextVar[int | None] = ContextVar("svmsolve_threads", default=None)
_cancel_flag: ContextVar[Array | None] = ContextVar("svmsolve_cancel_flag", default=None)


class CancelledError(Exception):
    """Ends a worker early, because its caller has failed, was interrupted or has reached its deadline."""


class Team:
    """The pool threads that run one thread's parallel loops. parallel.py has their protocol."""

    def __init__(self) -> None:
        self.state = np.zeros(TEAM_STATE_LENGTH, np.int64)
        self._workers: dict[int, Future[None]] = {}
        self._loop_count = 0

    def start_workers(self, serve: Callable[[Array, int], None], thread_count: int) -> None:
        """Run `serve(state, thread)` for each thread number from 1 that is not running already."""
        self.state[TEAM_SIZE] = get_max_threads()
        self._loop_count += 1
        for thread in range(1, thread_count):
            if thread in self._workers and self._workers[thread].done():
                self._workers.pop(thread).result()  # raises the worker's error, if any
            if thread not in self._workers:
                self._workers[thread] = _get_pool().submit(self._run_worker, serve, thread)

    def _run_worker(self, serve: Callable[[Array, int], None], thread: int) -> None:
        blas_threads.acquire_thread_limit()
        try:
            served_count = 0
            while served_count != self._loop_count:  # a loop may start while this thread waits for the GIL
                served_count = self._loop_count
                serve(self.state, thread)
        finally:
            blas_threads.release_thread_limit()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.team = Team()


_thread_state = _ThreadState()


def get_team() -> Team:
    return _thread_state.team


def _stop_team() -> None:
    """Later loops get a new team, so that they do not count on workers that are about to exit."""
    if _thread_state.team.state[TEAM_SIZE]:
        _thread_state.team.state[TEAM_SIZE] = 0
        _thread_state.team = Team()


def get_max_threads(default: int | None = None) -> int:
    """The threads that the current call may use. `default` takes the place of the number of cores."""
    limit = _thread_limit.get()
    if limit and default:
        return min(limit, default)
    return limit or default or count_usable_cores()


def count_threads(part_count: int) -> int:
    """The most threads that work of this many parts uses."""
    return min(part_count, get_max_threads()) if part_count > 1 else 1


@contextmanager
def limit_threads(threads: int | None = None) -> Iterator[None]:
    """Inside, BLAS has one thread and `map_in_threads` has at most `threads`."""
    blas_threads.acquire_limit()
    token = _thread_limit.set(threads or _thread_limit.get())
    try:
        yield
    finally:
        _thread_limit.reset(token)
        if blas_threads.release_limit():
            _stop_team()


def get_cancel_flag() -> Array:
    """One int64, which becomes 1 when the current work should end. Compiled loops poll it."""
    flag = _cancel_flag.get()
    return np.zeros(1, np.int64) if flag is None else flag


def check_cancelled() -> None:
    """Ctrl-C reaches only the main thread, so long work on any other thread calls this periodically."""
    flag = _cancel_flag.get()
    if flag is not None and flag[0]:
        raise CancelledError


def run_cancellable(function: Callable[[], object], deadline: float) -> None:
    """Call `function` on another thread, and set its cancel flag at the deadline or on Ctrl-C.

    A thread in compiled code can do neither, so this one only waits. `deadline` is a `time.perf_counter()`.
    """
    flag = np.zeros(1, np.int64)

    def run() -> None:
        _cancel_flag.set(flag)
        with limit_threads(), suppress(CancelledError):
            function()

    _stop_team()
    try:
        future = _get_cancellable_pool().submit(copy_context().run, run)
        while not wait([future], min(POLL_SECONDS, deadline - time.perf_counter())).done:
            check_cancelled()
            if time.perf_counter() >= deadline:
                break
    finally:
        flag[0] = 1
    future.result()


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `function` to each item, on this thread and the pool's. Nested calls use one thread each."""
    thread_count = count_threads(len(items))
    if thread_count > 1:
        return _map_in_parallel(function, items, thread_count)
    results = []
    for item in items:
        check_cancelled()
        results.append(function(item))
    return results


def _map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    results: dict[int, Result] = {}
    waiting = iter(range(len(items)))  # shared: each thread takes the next position when it is free
    cancel_flag = get_cancel_flag()

    def work() -> None:
        token = _cancel_flag.set(cancel_flag)
        limit_token = _thread_limit.set(1)
        blas_threads.acquire_thread_limit()
        try:
            for position in waiting:
                check_cancelled()
                results[position] = function(items[position])
        except CancelledError:
            pass  # the thread that failed reports the cause
        except BaseException:
            cancel_flag[0] = 1
            raise
        finally:
            blas_threads.release_thread_limit()
            _thread_limit.reset(limit_token)
            _cancel_flag.reset(token)

    _stop_team()  # which frees the pool's threads
    blas_threads.process_limit.acquire()  # once for all workers, which would queue for its lock
    try:
        futures = [_get_pool().submit(work) for _ in range(threads - 1)]
        work()
        for future in futures:
            if not future.cancel():  # one that never started has nothing left to do
                future.result()
    except BaseException:
        cancel_flag[0] = 1
        raise
    finally:
        blas_threads.process_limit.release()
    check_cancelled()
    return [results[position] for position in range(len(items))]


@cache
def _get_pool() -> ThreadPoolExecutor:
    """Threads start only when they are needed, so this size is just a ceiling. The caller works too."""
    return ThreadPoolExecutor(max(1, (os.cpu_count() or 1) - 1), "svmsolve")


@cache
def _get_cancellable_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_CANCELLABLE_CALLS, "svmsolve-cancellable")


def _reset_after_fork() -> None:
    """A forked child has none of its parent's threads."""
    _get_pool.cache_clear()
    _get_cancellable_pool.cache_clear()
    _thread_state.team = Team()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def choose_part_count(work: float, min_part_work: float) -> int:
    """Into how many parts to split some work, given the least that repays waking a thread.

    Each part has a fixed cost, and many cores need many parts. So larger work gets both more and larger ones.
    The count is even, since an odd part would leave one of two threads idle.
    """
    max_part_count = work / min_part_work
    if max_part_count < 2:
        return 1
    return int(min(max_part_count, PARTS_GROWTH * math.sqrt(max_part_count))) // 2 * 2


def split_range(length: int, parts: int) -> list[tuple[int, int]]:
    """Split range(length) into at most `parts` nearly equal (start, stop) pairs."""
    parts = max(1, min(parts, length))
    return [(length * part // parts, length * (part + 1) // parts) for part in range(parts)]
