from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from svmsolve.compute.llvm.concurrency import atomic_add, atomic_load, yield_processor
from svmsolve.compute.parallel import parallel_loop
from svmsolve.compute.threads import TEAM_SIZE, get_team, limit_threads, split_range


@parallel_loop
def record_visits(part, visit_counts, part_numbers, threads):
    for i in range(part.start, part.stop):
        atomic_add(visit_counts, i, 1)
        part_numbers[i] = part.number
        threads[i] = part.thread


@parallel_loop
def wait_for_other_part(part, arrival_count, threads):
    atomic_add(arrival_count, 0, 1)
    for _ in range(20_000_000):
        if atomic_load(arrival_count, 0) == 2:
            threads[part.number] = part.thread
            return
        yield_processor()


def check_loop(length, part_count, thread_count):
    visit_counts, part_numbers, threads = np.zeros((3, length), np.int64)
    record_visits(length, part_count, visit_counts, part_numbers, threads)
    assert (visit_counts == 1).all()
    assert threads.max(initial=0) < min(thread_count, part_count)
    if part_count <= length:
        sizes = [stop - start for start, stop in split_range(length, part_count)]
        assert np.array_equal(part_numbers, np.arange(part_count).repeat(sizes))


def run_random_loops(seed):
    rng = np.random.default_rng(seed)
    with limit_threads():
        for length, part_count, thread_count in rng.integers([0, 1, 1], [3000, 40, 6], (500, 3)).tolist():
            with limit_threads(thread_count):
                check_loop(length, part_count, thread_count)


def test_each_iteration_runs_once_within_the_thread_limit():
    run_random_loops(seed=0)


def test_concurrent_callers_have_separate_teams():
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(run_random_loops, range(3)))


def test_parts_run_concurrently():
    threads = np.full(2, -1)
    wait_for_other_part(1, 1, np.ones(1, np.int64), threads.copy())  # compiles before the worker starts
    with limit_threads(2):
        wait_for_other_part(2, 2, np.zeros(1, np.int64), threads)
    assert sorted(threads) == [0, 1]


@pytest.mark.parametrize("is_block_open", [False, True])
def test_idle_workers_stop_spinning(is_block_open):
    with limit_threads(2):
        check_loop(100, 2, 2)
        team = get_team()
        [worker] = team._workers.values()
        if is_block_open:
            assert wait([worker], timeout=120).done
    assert team.state[TEAM_SIZE] == 0
    assert wait([worker], timeout=120).done
