"""Parallel loops in compiled code, like OpenMP's `parallel for` with a dynamic schedule.

A solver runs thousands of loops of about a millisecond. Waking a thread and passing it the GIL would take as
long, so between loops the workers spin in compiled code. They sleep after a few idle milliseconds, and as
soon as the outermost `limit_threads` block ends.

The calling thread publishes a loop in its *team*, an int64 array. Every thread, the caller too, then claims
parts of the loop until none is left. So a loop finishes even if no worker joins it.
"""

from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple

from svmsolve.compute.arrays import Array
from svmsolve.compute.jit import compiled, inlined
from svmsolve.compute.llvm.concurrency import (
    atomic_add,
    atomic_load,
    atomic_store,
    call_closure,
    compare_and_swap,
    create_closure,
    pause_processor,
    yield_processor,
)
from svmsolve.compute.threads import TEAM_SIZE, count_threads, get_team, limit_threads

MAX_IDLE_SPINS = 250_000  # 5 to 15 ms, which spans the serial work between two loops of a solver
SPINS_PER_YIELD = 256  # the system call slows a sibling hyperthread, which may be doing that work

# Fields of a team, after TEAM_SIZE. Those that every thread writes are on cache lines of their own.
CODE, DATA, PART_COUNT = 1, 2, 3
UNCLAIMED = 8  # parts in the low bits. The loop's thread count is above them, so that one claim checks both
UNFINISHED = 16
COUNT_BITS = 32


class Part(NamedTuple):
    """A contiguous range of a loop's iterations."""

    number: int  # which depends on the part count alone
    start: int
    stop: int
    thread: int  # below `count_threads(part_count)`; an index into per-thread scratch arrays


def parallel_loop[**Arguments](
    body: Callable[Concatenate[Part, Arguments], None],
) -> Callable[Concatenate[int, int, Arguments], None]:
    """Compile `body(part, *arguments)` into `loop(length, part_count, *arguments)`, for Python to call."""
    compiled_body: Any = inlined(body)

    def run_part(captured: Any, number: int, thread: int) -> None:
        length, part_count, arguments = captured
        start = length * number // part_count
        compiled_body(Part(number, start, length * (number + 1) // part_count, thread), *arguments)

    def run_loop(team: Array, thread_count: int, length: int, part_count: int, arguments: Any) -> None:
        code, data = create_closure(compiled_part, (length, part_count, arguments))
        _lead_team(team, code, data, part_count, thread_count)

    for closure in run_part, run_loop:  # numba's symbols and the disk cache go by these
        closure.__qualname__ = f"{body.__qualname__}.{closure.__name__}"
        closure.__module__ = body.__module__
        closure.__code__ = closure.__code__.replace(co_filename=body.__code__.co_filename)
    compiled_part = inlined(run_part)
    compiled_loop = compiled(run_loop)

    def loop(length: int, part_count: int, /, *arguments: Arguments.args, **_: Arguments.kwargs) -> None:
        thread_count = count_threads(part_count)
        team = get_team()
        if thread_count == 1:
            compiled_loop(team.state, 1, length, part_count, arguments)
            return
        with limit_threads():
            team.start_workers(_serve_team, thread_count)
            compiled_loop(team.state, thread_count, length, part_count, arguments)

    return loop


@inlined
def _lead_team(team: Array, code: int, data: int, part_count: int, thread_count: int) -> None:
    team[CODE], team[DATA], team[PART_COUNT], team[UNFINISHED] = code, data, part_count, part_count
    atomic_store(team, UNCLAIMED, thread_count << COUNT_BITS | part_count)
    idle_spins = 0
    while atomic_load(team, UNFINISHED):
        idle_spins = _run_or_spin(team, 0, idle_spins)


@compiled
def _serve_team(team: Array, thread: int) -> None:
    idle_spins = 0
    while idle_spins < MAX_IDLE_SPINS and thread < atomic_load(team, TEAM_SIZE):
        idle_spins = _run_or_spin(team, thread, idle_spins)


@inlined
def _run_or_spin(team: Array, thread: int, idle_spins: int) -> int:
    """Returns the new count of consecutive idle spins."""
    if _run_next_part(team, thread):
        return 0
    pause_processor()
    if (idle_spins + 1) % SPINS_PER_YIELD == 0:
        yield_processor()
    return idle_spins + 1


@inlined
def _run_next_part(team: Array, thread: int) -> bool:
    """False if there is none for this thread. The loop's fields cannot change while a part is claimed."""
    while True:
        word = atomic_load(team, UNCLAIMED)
        unclaimed_count = word & ((1 << COUNT_BITS) - 1)
        if not unclaimed_count or thread >= word >> COUNT_BITS:
            return False
        if compare_and_swap(team, UNCLAIMED, word, word - 1):
            call_closure(team[CODE], team[DATA], team[PART_COUNT] - unclaimed_count, thread)
            atomic_add(team, UNFINISHED, -1)
            return True
