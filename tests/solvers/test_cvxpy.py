"""Backends, size limits and `formulate`."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import verify_solution
from samples import CVXPY_SOLVERS, make_1d_data, make_separable_blobs, make_two_blobs, solve_allowing_stall

from svmsolve import InputError, TooLargeError, UnsupportedError, formulate, solve

parametrize_form = pytest.mark.parametrize("form", CVXPY_SOLVERS)


@parametrize_form
def test_default_backend_is_osqp(form):
    assert solve(*make_1d_data([-2, -1], [1, 3]), solver=form).backend == "OSQP"


@parametrize_form
@pytest.mark.parametrize("backend", ["OSQP", "CLARABEL", "SCS", "clarabel"])
def test_explicit_backend_is_used(form, backend):
    X, y = make_two_blobs()
    fit = solve(X, y, solver=form, backend=backend)
    assert fit.backend == backend.upper()
    assert fit.backend in str(fit)
    assert verify_solution(fit, X, y) <= 1e-6


@parametrize_form
@pytest.mark.extended
def test_osqp_falls_back_to_clarabel_unless_explicit(form):
    X, y = make_two_blobs(1500, 8)
    X *= np.logspace(-1, 3, 8)
    fit = solve(X, y, C=100, solver=form)
    assert (fit.backend, fit.certified) == ("CLARABEL", True)
    explicit = solve_allowing_stall(X, y, C=100, solver=form, backend="OSQP")
    assert explicit.backend == "OSQP"
    verify_solution(explicit, X, y)


@parametrize_form
def test_unusable_backend_is_rejected(form):
    with pytest.raises(UnsupportedError, match=r"'ABACUS' is not installed.*OSQP"):
        solve(*make_two_blobs(), solver=form, backend="ABACUS")
    with pytest.raises(UnsupportedError, match="CLARABEL"):
        solve(*make_two_blobs(), solver=form, backend="OSQP", loss="smooth_hinge", power=3)


def test_oversized_qp_error_suggests_smo():
    X, y = make_two_blobs(100_000, 2)
    with pytest.raises(TooLargeError, match="'smo'"):
        solve(X, y, solver="dual", kernel="rbf")
    with pytest.raises(TooLargeError, match="'smo'"):
        formulate(X, y, form="dual", kernel="rbf")


def test_error_suggests_only_solvers_that_support_power():
    with pytest.raises(TooLargeError, match=r"power=1, or solver='newton' with a cache_size"):
        solve(*make_two_blobs(7000, 2), kernel="rbf", loss="smooth_hinge", power=2)
    with pytest.raises(UnsupportedError, match="'smo' with power=1"):
        solve(*make_two_blobs(), kernel="sigmoid", gamma=1.0, loss="smooth_hinge", power=2)


@parametrize_form
def test_large_linear_qp_is_certified_on_all_rows(form):
    X, y = make_two_blobs(40_000, 5)
    weights = np.random.default_rng(0).integers(0, 3, len(y))
    fit = solve(X, y, solver=form, sample_weight=weights)
    assert fit.solver == form
    assert fit.backend in ("OSQP", "CLARABEL")
    assert verify_solution(fit, X, y, weights) <= 1e-6


def test_formulations_match_analytic_solution():
    X, y = make_1d_data([-2, -2, -1, -1], [1, 1, 2, 2, -3])
    primal, dual = formulate(X, y, form="primal"), formulate(X, y, form="dual")
    assert isinstance(primal.problem.objective, cp.Minimize)
    assert isinstance(dual.problem.objective, cp.Maximize)
    assert_allclose(
        [formulation.problem.solve("CLARABEL") for formulation in (primal, dual)], 38 / 9, rtol=1e-6
    )
    assert_allclose([*primal.w.value, primal.b.value], [2 / 3, 1 / 3], atol=1e-6)
    assert_allclose(primal.xi.value, [0, 0, 2 / 3, 2 / 3, 0, 0, 0, 0, 8 / 3], atol=1e-6)
    assert_allclose((dual.alpha.value * y) @ X, 2 / 3, atol=1e-6)
    assert_allclose(dual.constraints["balance"].dual_value, 1 / 3, atol=1e-6)


@parametrize_form
@pytest.mark.parametrize(
    "options",
    [
        {"C": 7},
        {"C": np.inf},
        {"fit_intercept": False},
        {"class_weight": "balanced", "sample_weight": np.arange(60) % 3},
        {"loss": "squared_hinge"},
        {"loss": "smooth_hinge"},
        {"loss": "smooth_hinge", "power": 3},
    ],
    ids=lambda options: "-".join(options),
)
def test_formulation_optimum_matches_solve(form, options):
    X, y = make_separable_blobs()
    value = formulate(X, y, form=form, **options).problem.solve("CLARABEL")
    assert value == pytest.approx(solve(X, y, **options).primal, rel=1e-6)


def test_only_dual_formulation_accepts_kernel():
    X, y = make_two_blobs()
    value = formulate(X, y, form="dual", kernel="rbf").problem.solve("CLARABEL")
    assert value == pytest.approx(solve(X, y, kernel="rbf").primal, rel=1e-6)
    with pytest.raises(UnsupportedError, match="form='dual'"):
        formulate(X, y, form="primal", kernel="rbf")
    with pytest.raises(InputError, match="'primal', 'dual'"):
        formulate(X, y, form="both")


def test_formulation_problem_accepts_extra_constraint():
    X, y = make_two_blobs()
    formulation = formulate(X, y, form="primal")
    value = cp.Problem(
        formulation.problem.objective, [*formulation.problem.constraints, formulation.w[0] == 0]
    ).solve("CLARABEL")
    assert value == pytest.approx(solve(X[:, 1:], y).primal, rel=1e-6)
