"""The thread pool, the core count, and BLAS thread limits."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from samples import make_two_blobs
from threadpoolctl import OpenBLASController, ThreadpoolController, threadpool_limits

import svmsolve
from svmsolve.compute import blas_threads, cores
from svmsolve.compute.threads import (
    check_cancelled,
    get_max_threads,
    limit_threads,
    map_in_threads,
    split_range,
)

TIMEOUT_SECONDS = 60


def get_blas_counts():
    """Return the counts for the calling thread, excluding the single-threaded BLAS that SCS ships."""
    libraries = ThreadpoolController().select(user_api="blas").info()
    return {library["num_threads"] for library in libraries if library.get("threading_layer") != "disabled"}


@pytest.fixture
def two_blas_threads():
    with limit_threads():  # loads every BLAS
        pass
    with threadpool_limits(2, "blas"):
        OpenBLASController.clear_controlling_thread()  # as in a program that never set them
        if get_blas_counts() != {2}:
            pytest.skip("BLAS cannot run on two threads here")
        yield


@contextmanager
def run_on_other_thread(context):
    """Keep another thread inside `context` for the duration of the block."""
    with ThreadPoolExecutor(1) as thread:
        entered = thread.submit(context).result()
        thread.submit(entered.__enter__).result()
        try:
            yield
        finally:
            thread.submit(entered.__exit__, None, None, None).result()


def run_on_two_threads(function):
    barrier = threading.Barrier(2)

    def call_function(_):
        barrier.wait(TIMEOUT_SECONDS)
        return function()

    with limit_threads(2):
        return map_in_threads(call_function, [0, 1])


@given(st.integers(0, 1000), st.integers(0, 50))
def test_split_range_partitions_evenly(length, part_count):
    ranges = [range(*bounds) for bounds in split_range(length, part_count)]
    assert [i for indices in ranges for i in indices] == list(range(length))
    assert len(ranges) == max(1, min(part_count, length))
    assert max(map(len, ranges)) - min(map(len, ranges)) <= 1


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("count", [0, 1, 100])
def test_map_preserves_item_order(threads, count):
    with limit_threads(threads):
        assert map_in_threads(lambda x: x * x, range(count)) == [x * x for x in range(count)]


def test_workers_are_distinct_threads_and_do_not_nest():
    assert len(set(run_on_two_threads(threading.get_ident))) == 2
    assert run_on_two_threads(get_max_threads) == [1, 1]


@pytest.mark.parametrize("caller_fails", [True, False])
def test_exception_cancels_other_thread_and_propagates(caller_fails):
    caller = threading.current_thread()
    stopped = threading.Event()

    def raise_or_poll():
        if (threading.current_thread() is caller) == caller_fails:
            raise KeyError("the cause")
        try:
            for _ in range(TIMEOUT_SECONDS * 1000):
                check_cancelled()
                time.sleep(0.001)
        except Exception:
            stopped.set()
            raise

    with pytest.raises(KeyError, match="the cause"):
        run_on_two_threads(raise_or_poll)
    assert stopped.wait(TIMEOUT_SECONDS)


@pytest.mark.parametrize(("variable", "expected"), [("", 6), ("2", 2), ("64", 6), ("0", 6), ("many", 6)])
def test_cpu_quota_and_environment_limit_thread_count(monkeypatch, variable, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr("joblib.cpu_count", lambda: 6)
    monkeypatch.setattr(cores, "_count_cpus", cores._count_cpus.__wrapped__)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)  # left by any earlier test's Dask cluster
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert get_max_threads() == expected


def test_blas_has_one_thread_on_every_worker_and_is_restored(two_blas_threads):
    assert run_on_two_threads(get_blas_counts) == [{1}, {1}]
    assert get_blas_counts() == {2}


def test_overlapping_limits_restore_blas_in_any_exit_order(two_blas_threads):
    with run_on_other_thread(limit_threads), limit_threads():
        assert get_blas_counts() == {1}
    assert get_blas_counts() == {2}

    limit = limit_threads()
    limit.__enter__()
    with run_on_other_thread(limit_threads):
        limit.__exit__(None, None, None)
    assert get_blas_counts() == {2}


def test_thread_local_count_is_set_and_restored(monkeypatch):
    counts = {}

    def swap_count(count):  # like MKL's setter, where 0 means the default
        previous = counts.get(threading.get_ident(), 0)
        counts[threading.get_ident()] = count
        return previous

    monkeypatch.setattr(blas_threads, "_find_libraries", lambda: blas_threads._Libraries([swap_count], []))
    with run_on_other_thread(limit_threads):
        assert run_on_two_threads(lambda: counts[threading.get_ident()]) == [1, 1]
    assert set(counts.values()) == {0}


def test_blas_without_controller_is_unchanged(monkeypatch):
    """threadpoolctl has no controller for Apple's Accelerate."""
    monkeypatch.setattr(blas_threads, "_find_libraries", lambda: blas_threads._Libraries([], []))
    expected = get_blas_counts()
    with limit_threads():
        assert run_on_two_threads(get_blas_counts) == [expected, expected]


def limit_like_kmeans():
    return threadpool_limits(1, "blas")


def test_earlier_external_limit_is_not_saved_as_original_count(two_blas_threads):
    limit = limit_threads()
    with run_on_other_thread(limit_like_kmeans):
        limit.__enter__()
    try:
        assert run_on_two_threads(get_blas_counts) == [{1}, {1}]
    finally:
        limit.__exit__(None, None, None)
    assert get_blas_counts() == {2}


def test_blas_is_restored_when_external_limit_exits_last(two_blas_threads):
    limit = limit_threads()
    limit.__enter__()
    with run_on_other_thread(limit_like_kmeans):
        limit.__exit__(None, None, None)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while blas_threads.process_limit._original_counts and time.monotonic() < deadline:
        time.sleep(0.01)
    assert get_blas_counts() == {2}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_blas_is_restored_in_child_forked_during_limit(two_blas_threads):
    with run_on_other_thread(limit_threads):
        child = os.fork()
        if child == 0:
            os._exit(max(get_blas_counts()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


@pytest.mark.parametrize(
    ("rows", "columns", "kernel", "storage"),
    [
        (60_000, 20, "linear", np.asarray),
        (4000, 300, "linear", np.asarray),
        (30_000, 20, "linear", sp.csr_array),
        (3000, 20, "rbf", np.asarray),
        (1500, 450, "rbf", np.asarray),
    ],
)
@pytest.mark.sampled(2)
def test_results_are_bitwise_identical_for_any_thread_count(rows, columns, kernel, storage):
    X, y = make_two_blobs(rows, columns)
    X = storage(X)
    expected = svmsolve.solve(X, y, kernel=kernel, threads=1)
    for threads in (2, 5):
        fit = svmsolve.solve(X, y, kernel=kernel, threads=threads)
        assert_array_equal(fit.alpha, expected.alpha)
        assert_array_equal(fit.scores, expected.scores)
        assert (fit.b, fit.primal, fit.dual) == (expected.b, expected.primal, expected.dual)


def test_multiclass_results_are_bitwise_identical_for_any_thread_count():
    X = make_two_blobs(1600, 150)[0]
    y = np.digitize(X[:, 0] + X[:, 1], [-1, 0, 1])
    serial, parallel = (svmsolve.SVC(kernel="linear", threads=threads).fit(X, y) for threads in (1, 2))
    assert_array_equal(parallel.decision_function(X), serial.decision_function(X))


LOCAL_CLUSTER_SCRIPT = """
from distributed import Client, LocalCluster

def count_threads():
    import joblib
    from svmsolve.compute.threads import get_max_threads

    joblib.cpu_count = lambda: 64
    return get_max_threads()

options = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
with LocalCluster(n_workers=1, host="127.0.0.1", **options) as cluster, Client(cluster) as client:
    print(count_threads(), client.submit(count_threads).result())
print(count_threads())
"""


@pytest.mark.parametrize(("variable", "expected"), [(None, "64 1 64"), ("3", "3 3 3")])
@pytest.mark.extended
def test_local_cluster_limits_workers_but_not_client(variable, expected):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    if variable:
        environment["OMP_NUM_THREADS"] = variable
    command = [sys.executable, "-c", LOCAL_CLUSTER_SCRIPT]
    child = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=3 * TIMEOUT_SECONDS
    )
    assert child.stdout.split() == expected.split(), child.stderr
