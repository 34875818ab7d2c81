"""Thread safety, fork safety and warning handling of the cvxpy backends."""

import multiprocessing
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import osqp
import pytest
from samples import make_two_blobs

from svmsolve import ConvergenceWarning, solve

TIMEOUT_SECONDS = 60


@pytest.fixture
def paused_solve(monkeypatch):
    """A context manager that keeps another thread blocked inside an OSQP solve."""
    started = threading.Event()
    resume = threading.Event()
    original_solve = osqp.OSQP.solve

    def pause_once(*arguments, **options):
        if not started.is_set():
            started.set()
            assert resume.wait(TIMEOUT_SECONDS), "the main thread blocked on the paused solve"
        return original_solve(*arguments, **options)

    monkeypatch.setattr(osqp.OSQP, "solve", pause_once)

    @contextmanager
    def pause_solve():
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(solve, *make_two_blobs(), solver="primal", backend="OSQP")
            assert started.wait(TIMEOUT_SECONDS)
            try:
                yield
            finally:
                resume.set()
            assert future.result().certified

    return pause_solve


def test_warning_from_another_thread_is_not_suppressed(paused_solve):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with paused_solve():
            warnings.warn("user warning", stacklevel=1)
    assert [str(warning.message) for warning in caught] == ["user warning"]


def test_time_limit_interrupts_wait_for_concurrent_solve(paused_solve):
    with paused_solve(), pytest.warns(ConvergenceWarning, match="time_limit"):
        fit = solve(*make_two_blobs(), solver="primal", time_limit=0.2)
    assert fit.status == "time_limit"


def test_clarabel_does_not_block_on_concurrent_solve(paused_solve):
    with paused_solve():
        assert solve(*make_two_blobs(), solver="primal", backend="CLARABEL").certified


def solve_and_exit():
    os._exit(0 if solve(*make_two_blobs(), solver="primal", backend="OSQP").certified else 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_child_forked_during_solve_can_solve(paused_solve):
    child = multiprocessing.get_context("fork").Process(target=solve_and_exit)
    with paused_solve():
        child.start()
    child.join(TIMEOUT_SECONDS)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("backend", ["OSQP", "CLARABEL", "SCS"])
@pytest.mark.parametrize("form", ["primal", "dual"])
def test_unconverged_solve_emits_only_convergence_warning(form, backend):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        solve(*make_two_blobs(600, 10), C=10, solver=form, backend=backend, max_iter=1)
    assert [warning.category for warning in caught] == [ConvergenceWarning]


@pytest.mark.parametrize("power", [0.3, 2.7, 3])
@pytest.mark.parametrize("form", ["primal", "dual"])
def test_power_cone_emits_no_warning(form, power):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert solve(*make_two_blobs(), solver=form, loss="smooth_hinge", power=power).certified
