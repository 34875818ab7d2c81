"""Each solver in isolation: fallback and polishing are disabled, because they would mask its errors."""

import numpy as np
import pytest
import scipy.sparse as sp
from reference import verify_solution
from samples import SOLVER_KERNEL_PAIRS, make_binary_task, make_separable_blobs, make_two_blobs

from svmsolve.solvers.protocol import Settings
from svmsolve.solvers.registry import SOLVERS

EXPLICIT_PAIRS = [(solver, kernel) for solver, kernel in SOLVER_KERNEL_PAIRS if solver != "auto"]
NATIVE_PAIRS = [(solver, kernel) for solver, kernel in EXPLICIT_PAIRS if not SOLVERS[solver].uses_cvxpy]


def assert_converges_in_isolation(solver, X, y, backend=None, **options):
    tol = 1e-6 if options["kernel"] == "linear" else 1e-4
    settings = Settings(tol, solver, backend, should_polish=False, allows_fallback=False)
    fit = make_binary_task(X, y, **options).solve(settings)
    assert {record.solver for record in fit.history} == {solver}
    assert verify_solution(fit, X, y, options.get("sample_weight")) <= tol


@pytest.mark.parametrize(("solver", "kernel"), EXPLICIT_PAIRS)
@pytest.mark.parametrize("loss", ["hinge", "smooth_hinge", "squared_hinge"])
@pytest.mark.parametrize("C", [0.01, 1, 30])
@pytest.mark.parametrize(
    "options",
    [{}, {"fit_intercept": False}, {"sample_weight": np.arange(120) % 4}],
    ids=["defaults", "no intercept", "weights"],
)
@pytest.mark.sampled(148)
def test_small_problem_converges(solver, kernel, loss, C, options):
    X, y = make_two_blobs(120, 4)
    # Without polishing, OSQP (a first-order method) does not reach tol=1e-6 on the hinge dual at large C.
    backends = ["OSQP", "CLARABEL"] if C <= 1 else ["CLARABEL"]
    for backend in backends if SOLVERS[solver].uses_cvxpy else [None]:
        assert_converges_in_isolation(solver, X + 1, y, backend, kernel=kernel, loss=loss, C=C, **options)


@pytest.mark.parametrize(("solver", "kernel"), EXPLICIT_PAIRS)
def test_hard_margin_converges(solver, kernel):
    backend = "CLARABEL" if SOLVERS[solver].uses_cvxpy else None
    assert_converges_in_isolation(solver, *make_separable_blobs(), backend, kernel=kernel, C=np.inf)


@pytest.mark.parametrize(("solver", "kernel"), NATIVE_PAIRS)
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("shape", ["tall", "wide", "sparse"])
@pytest.mark.sampled(6)
def test_shape_specific_code_paths_converge(solver, kernel, loss, shape):
    if shape == "tall":
        X, y = make_two_blobs(7000 if kernel == "linear" else 2600, 6)
    elif shape == "wide":
        X, y = make_two_blobs(90, 400)
    elif kernel != "linear":
        X, y = make_two_blobs(300, 60)
        X = sp.csr_matrix(X * (X > 1))
    else:
        X = sp.random(2100, 4500, 0.004, "csr", random_state=0)
        y = X @ np.random.default_rng(0).normal(size=4500) > 0.1
    assert_converges_in_isolation(solver, X, y, kernel=kernel, loss=loss)
