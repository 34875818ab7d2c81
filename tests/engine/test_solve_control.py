"""Limits, Ctrl-C, warm starts, progress, threads and processes."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import verify_solution
from samples import ALL_SOLVERS, CVXPY_SOLVERS, NATIVE_SOLVERS, SOLVER_KERNEL_PAIRS, make_two_blobs
from threadpoolctl import threadpool_info

from svmsolve import ConvergenceWarning, InputError, solve

TIMEOUT_SECONDS = 180
INTERRUPT_TIMEOUT_SECONDS = 30
NATIVE_SOLVER_KERNEL_PAIRS = [pair for pair in SOLVER_KERNEL_PAIRS if pair[0] in NATIVE_SOLVERS]
parametrize_solver_and_kernel = pytest.mark.parametrize(("solver", "kernel"), SOLVER_KERNEL_PAIRS)


def start_python(script, *arguments):
    command, pipe = [sys.executable, "-c", script, *arguments], subprocess.PIPE
    return subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=pipe, stderr=pipe, text=True)


@parametrize_solver_and_kernel
@pytest.mark.parametrize(("limit", "value"), [("max_iter", 1), ("time_limit", 1e-9)])
@pytest.mark.sampled(2)
def test_limit_warns_and_reports_the_true_gap(solver, kernel, limit, value):
    X, y = make_two_blobs(600 if solver in CVXPY_SOLVERS else 2500, 10)
    with pytest.warns(ConvergenceWarning, match=f"gap of .*raise {limit}") as caught:
        fit = solve(X, y, C=10, solver=solver, kernel=kernel, **{limit: value})
    assert [warning.filename for warning in caught] == [__file__]
    assert (fit.status, fit.converged, fit.certified, fit.exact) == (limit, False, False, False)
    assert limit in str(fit)
    assert fit.gap == pytest.approx(verify_solution(fit, X, y), rel=1e-6)
    assert fit.history[-1].gap == fit.gap
    assert fit.dual <= solve(X, y, C=10, kernel=kernel).primal <= fit.primal


@pytest.mark.filterwarnings("ignore::svmsolve.errors.ConvergenceWarning")
@pytest.mark.parametrize(("solver", "kernel"), NATIVE_SOLVER_KERNEL_PAIRS)
@pytest.mark.sampled(1)
def test_gap_and_primal_do_not_increase_with_max_iter(solver, kernel):
    X, y = make_two_blobs(1500, 10)
    fits = [solve(X, y, solver=solver, kernel=kernel, max_iter=max_iter) for max_iter in (1, 2, 3, 5, 8)]
    for values in [fit.gap for fit in fits], [fit.primal for fit in fits]:
        assert values == sorted(values, reverse=True)
        assert values[-1] < values[0]


@parametrize_solver_and_kernel
def test_unreached_limits_do_not_change_the_solution(solver, kernel):
    X, y = make_two_blobs()
    fit = solve(X, y, solver=solver, kernel=kernel, max_iter=10**6, time_limit=3600)
    assert fit.status == "converged"
    assert_allclose(fit.scores, solve(X, y, solver=solver, kernel=kernel).scores, atol=1e-9)


INTERRUPT_SCRIPT = """
import signal, sys, warnings
import svmsolve
from samples import make_two_blobs

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
warnings.simplefilter("ignore")
solver, kernel, backend, row_count, column_count = sys.argv[1:]
options = dict(solver=solver, kernel=kernel, backend=backend or None)
svmsolve.solve(*make_two_blobs(), **options)
X, y = make_two_blobs(int(row_count), int(column_count))
try:
    print("solving", flush=True)
    while True:  # an interrupt that is swallowed leaves this running
        svmsolve.solve(X, y, C=100, tol=1e-12, **options)
except KeyboardInterrupt:
    print("interrupted", svmsolve.solve(*make_two_blobs(), **options).certified)
"""

# SCS ignores a Ctrl-C during its setup, so this script prints after the setup, and then never converges.
SCS_INTERRUPT_SCRIPT = """
import signal
from unittest.mock import patch
import scs, svmsolve
from samples import make_two_blobs

class NonconvergentSCS(scs.SCS):
    def __init__(self, data, cone, **settings):
        super().__init__(data, cone, **settings | {"eps_abs": 0.0, "eps_rel": 0.0, "max_iters": 10**9})
        print("solving", flush=True)

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with patch("scs.SCS", NonconvergentSCS):
        svmsolve.solve(*make_two_blobs(1000, 20), solver="dual", backend="SCS")
except KeyboardInterrupt:
    print("interrupted", svmsolve.solve(*make_two_blobs(), solver="dual", backend="SCS").certified)
"""
requires_signals = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def assert_recovers_from_interrupt(script, *arguments):
    with start_python(script, *arguments) as child:
        try:
            assert child.stdout.readline() == "solving\n", child.stderr.read()
            time.sleep(0.7)
            child.send_signal(signal.SIGINT)
            output, errors = child.communicate(timeout=INTERRUPT_TIMEOUT_SECONDS)
        finally:
            child.kill()
    assert output.endswith("interrupted True\n"), errors
    assert child.returncode == 0


@requires_signals
@pytest.mark.parametrize(
    "case",
    [
        ("primal", "linear", "", 3000, 100),
        ("primal", "linear", "OSQP", 3000, 30),
        ("primal", "linear", "CLARABEL", 4000, 150),
        ("dual", "rbf", "", 1200, 10),
        ("smooth", "linear", "", 50_000, 100),
        ("newton", "linear", "", 50_000, 100),
        ("coordinate", "linear", "", 50_000, 100),
        ("smo", "rbf", "", 30_000, 20),
    ],
    ids=lambda case: "-".join(filter(None, case[:3])),
)
@pytest.mark.sampled(2)
def test_ctrl_c_interrupts_a_solve_and_the_next_succeeds(case):
    assert_recovers_from_interrupt(INTERRUPT_SCRIPT, *map(str, case))


@requires_signals
@pytest.mark.extended
def test_ctrl_c_interrupts_scs():
    assert_recovers_from_interrupt(SCS_INTERRUPT_SCRIPT)


FORK_SCRIPT = """
import multiprocessing
import numpy as np
import svmsolve
from samples import SOLVER_KERNEL_PAIRS, make_two_blobs

def compute_scores():
    X, y = make_two_blobs()
    fits = [svmsolve.solve(X, y, solver=solver, kernel=kernel) for solver, kernel in SOLVER_KERNEL_PAIRS]
    fits.append(svmsolve.solve(*make_two_blobs(100_000, 20), threads=2))
    fits.append(svmsolve.solve(*make_two_blobs(4000, 20), kernel="rbf", threads=2))
    return np.concatenate([fit.scores for fit in fits])

expected = compute_scores()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(np.array_equal(pool.apply_async(compute_scores).get(60), expected))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.extended
def test_forked_child_matches_its_parent():
    with start_python(FORK_SCRIPT) as child:
        try:
            output, errors = child.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            child.kill()
    assert output == "True\n", errors


@parametrize_solver_and_kernel
@pytest.mark.sampled(1)
def test_concurrent_solves_match_serial_and_restore_blas_threads(solver, kernel):
    def compute_scores(seed):
        X, y = make_two_blobs(150 if solver in CVXPY_SOLVERS else 1500, 8, seed=seed)
        return solve(X, y, solver=solver, kernel=kernel).decision_function(X)

    expected, pools = [compute_scores(seed) for seed in range(4)], threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(compute_scores, range(4), timeout=TIMEOUT_SECONDS)), expected)
    assert threadpool_info() == pools


@pytest.mark.parametrize("cache_size", [1e-3, 1, 1e6])
def test_cache_size_does_not_change_the_solution(cache_size):
    X, y = make_two_blobs(1500, 6)
    fit, expected = solve(X, y, kernel="rbf", cache_size=cache_size), solve(X, y, kernel="rbf")
    assert verify_solution(fit, X, y) <= 1e-4
    assert fit.primal == pytest.approx(expected.primal, rel=1e-4)


@pytest.mark.parametrize(("solver", "kernel"), NATIVE_SOLVER_KERNEL_PAIRS)
@pytest.mark.parametrize(
    "start_options",
    [{"C": 0.01}, {"C": 30}, {"loss": "squared_hinge"}, {"fit_intercept": False}, {"kernel": "poly"}],
    ids=str,
)
def test_warm_start_does_not_change_the_solution(solver, kernel, start_options):
    X, y = make_two_blobs(150)
    start = solve(X, y, **{"kernel": kernel} | start_options)
    alpha = start.alpha.copy()
    fit = solve(X, y, solver=solver, kernel=kernel, warm_start=start)
    assert_allclose(fit.scores, solve(X, y, kernel=kernel).scores, atol=1e-7)
    assert_array_equal(start.alpha, alpha)


@pytest.mark.parametrize(("solver", "kernel"), NATIVE_SOLVER_KERNEL_PAIRS)
@pytest.mark.sampled(1)
def test_warm_start_from_the_solution_takes_fewer_iterations(solver, kernel):
    X, y = make_two_blobs(3000, 10)
    cold = solve(X, y, solver=solver, kernel=kernel)
    warm = solve(X, y, solver=solver, kernel=kernel, warm_start=cold)
    assert warm.certified
    assert len(warm.history) < len(cold.history)


def test_warm_start_from_other_data_requires_a_compatible_shape():
    X, y = make_two_blobs(150)
    assert_allclose(solve(X, y, warm_start=solve(X[:50], y[:50])).w, solve(X, y).w, atol=1e-7)
    assert_allclose(solve(X, -y, warm_start=solve(X, y)).w, -solve(X, y).w, atol=1e-7)
    with pytest.raises(InputError, match="2 features"):
        solve(X, y, warm_start=solve(X[:, :2], y))


@pytest.mark.parametrize("solver", NATIVE_SOLVERS)
def test_progress_shows_the_gap_on_standard_error(solver, capfd):
    solve(*make_two_blobs(1500, 10), solver=solver, progress=True)
    output, errors = capfd.readouterr()
    assert output == ""
    assert "gap" in errors
    assert "tol 1e-06" in errors


@pytest.mark.parametrize("solver", ALL_SOLVERS)
@pytest.mark.parametrize("progress", [None, False])
def test_solve_is_silent_without_a_terminal(solver, progress, capfd):
    solve(*make_two_blobs(), solver=solver, progress=progress)
    assert capfd.readouterr() == ("", "")


@parametrize_solver_and_kernel
def test_history_is_chronological_and_ends_at_the_final_gap(solver, kernel):
    fit = solve(*make_two_blobs(), solver=solver, kernel=kernel)
    assert (np.diff([0, *(record.seconds for record in fit.history), fit.seconds]) >= 0).all()
    assert (fit.history[-1].gap, fit.history[-1].solver) == (fit.gap, fit.solver)
