"""Unit tests of the certificate, on points that do not come from a solver."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from samples import make_1d_data, make_binary_problem, make_two_blobs

from svmsolve import solve
from svmsolve.certificate.bounds import certify_iterate, compute_certificate
from svmsolve.certificate.feasibility import to_feasible
from svmsolve.certificate.kkt import compute_max_violation, compute_violations
from svmsolve.certificate.objectives import (
    compute_dual_objective,
    compute_primal_objective,
    compute_relative_gap,
    compute_separable_dual,
    compute_total_loss,
)
from svmsolve.certificate.polish.solution import is_optimal, polish_solution
from svmsolve.certificate.postprocessing import fit_constant_model, optimize_intercept, optimize_scale
from svmsolve.problem.losses import Loss
from svmsolve.problem.problem import Iterate
from svmsolve.problem.qp_terms import QPTerms

FOUR_ZONES = make_1d_data([-2, -2, -1, -1], [1, 1, 2, 2, -3])
seeds = st.integers(0, 2**32)


def make_random_terms(rng, n=12):
    """Random boxes of every type, with a feasible s."""
    cost = rng.choice([0, 0.5, 1, 30], n)
    lower_bound, upper_bound = -cost * rng.integers(2, size=n), cost * rng.integers(2, size=n)
    total = rng.choice([0, 1]) * rng.uniform(lower_bound.sum(), upper_bound.sum())
    smoothing_width, epsilon = rng.choice([0, 0.5], 2)
    return QPTerms(rng.normal(size=n), lower_bound, upper_bound, cost, smoothing_width, None, epsilon, total)


def test_objectives_match_known_values():
    # Only the last row has slack, 4, and Σβx = 2.
    beta = np.array([0, 0, -0.5, -0.5, 1, 0, 0, 0, 0])
    certificate = compute_certificate(make_binary_problem(*FOUR_ZONES), Iterate(beta, np.array([1.0]), 0.0))
    assert_allclose([certificate.primal, certificate.dual, certificate.gap], [4.5, 0, 1], atol=1e-14)


@pytest.mark.parametrize(
    ("primal", "dual", "gap"),
    [(4, 3, 0.25), (-4, -5, 0.25), (0, 0, 0), (0, -1, 1), (3, 3.1, 0), (np.inf, 1, 1), (1, np.nan, 1)],
)
def test_relative_gap(primal, dual, gap):
    assert compute_relative_gap(primal, dual) == gap


@given(seeds)
def test_to_feasible_is_feasible_and_idempotent(seed):
    rng = np.random.default_rng(seed)
    terms = make_random_terms(rng)
    arbitrary_beta = rng.normal(size=12) * 10.0 ** rng.integers(-3, 4, 12) * rng.integers(2, size=12)
    arbitrary_beta[0] = rng.choice([np.nan, np.inf, 0])
    beta = to_feasible(terms, arbitrary_beta)
    assert ((beta >= terms.lower_bound) & (beta <= terms.upper_bound)).all()
    assert abs(beta.sum() - terms.total) <= 1e-13 * (abs(beta).sum() + abs(terms.total))
    assert_allclose(to_feasible(terms, beta), beta, rtol=0, atol=1e-13 * abs(beta).sum())


@given(seeds)
def test_weak_duality(seed):
    rng = np.random.default_rng(seed)
    terms, X = make_random_terms(rng), rng.normal(size=(12, 2))
    beta = to_feasible(terms, rng.normal(size=12))
    w = X.T @ beta
    b = optimize_intercept(terms, terms.target - X @ w)

    def compute_primal_at(b):
        return compute_primal_objective(terms, compute_total_loss(terms, terms.target - X @ w - b), w @ w, b)

    assert compute_dual_objective(compute_separable_dual(terms, beta), w @ w) <= compute_primal_at(b) + 1e-9
    assert compute_primal_at(b) <= min(map(compute_primal_at, b + np.linspace(-1, 1, 21))) + 1e-9


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_certificate_is_pure_and_independent_of_cached_products(kernel):
    X, y = make_two_blobs()
    problem, rng = make_binary_problem(X, y, kernel=kernel), np.random.default_rng(0)
    first = certify_iterate(problem, problem.build_iterate(y * rng.random(80), 0.3))
    beta = first.beta.copy()
    beta[:3] /= 2
    point = problem.build_iterate(beta.copy(), 0.1)
    recomputed, updated = (
        compute_certificate(problem, point),
        compute_certificate(problem, point, first.cached_products),
    )
    assert_array_equal(point.beta, beta)
    assert recomputed.b == point.b
    assert_allclose([updated.primal, updated.dual], [recomputed.primal, recomputed.dual], rtol=1e-13)


def test_violations_match_known_values():
    cost = np.ones(5)
    terms = QPTerms(np.zeros(5), -cost, cost, cost, epsilon=0.1)
    beta, gradient = np.array([0, 0, 0.5, 1, -1.0]), np.array([0.05, -0.4, 0.3, 0.5, 0.2])
    assert_allclose(compute_violations(terms, beta, gradient), [-0.05, 0.3, 0.2, -0.4, 0.3])
    assert compute_max_violation(terms, beta, gradient) == pytest.approx((0.6, 0.2))


def test_overscaled_model_is_scaled_down():
    X, y = make_two_blobs()
    problem, best = make_binary_problem(X, y), solve(X, y)
    overscaled = compute_certificate(problem, Iterate(np.zeros(80), 1024 * best.w, 0.0))
    assert fit_constant_model(problem).primal == pytest.approx(2 * 32)
    assert overscaled.primal > 1000
    assert optimize_scale(problem, overscaled).primal == pytest.approx(best.primal)


def test_polish_corrects_near_point_and_rejects_far_point():
    problem = make_binary_problem(*FOUR_ZONES)
    near = Iterate(np.array([-0.05, -0.06, -1, -1, 0.55, 0.56, 0, 0, 1]), np.array([0.66]), 0.33)
    exact = polish_solution(problem, near, None, max_free_rows=9)
    assert_allclose([*exact.w, exact.b, exact.primal], [2 / 3, 1 / 3, 38 / 9], rtol=1e-12)
    assert exact.exact
    assert not is_optimal(problem, certify_iterate(problem, near))
    far = Iterate(np.array([-1, -1, -1, -1, 1, 1, 1, 1, 0.0]), np.array([-5.0]), 3.0)
    assert polish_solution(problem, far, None, max_free_rows=9) is None


def test_loss_subclass_works_with_every_solver(monkeypatch):
    class Huber(Loss):
        name = "huber"
        smoothing_width = 0.25

    from svmsolve.problem.losses import LOSSES
    from svmsolve.solvers.registry import SOLVERS

    monkeypatch.setitem(LOSSES, "huber", Huber)
    X, y = make_two_blobs()
    for solver in SOLVERS:
        fit = solve(X, y, loss="huber", solver=solver)
        slack = fit.slack
        assert fit.certified
        assert fit.primal == pytest.approx(
            fit.w @ fit.w / 2 + np.where(slack < 0.25, 2 * slack**2, slack - 0.125).sum()
        )
