"""Theoretical results from Batra's soft-margin lecture and Rennie's "Smooth Hinge Classification"."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import compute_dual_terms as compute_reference_dual_terms
from reference import verify_solution
from samples import ALL_SOLVERS, ANY_POWER_SOLVERS, make_separable_blobs, make_two_blobs
from scipy.optimize import linprog, minimize

from svmsolve import Zone, solve
from svmsolve.certificate.objectives import compute_separable_dual
from svmsolve.problem.losses import make_loss

POWERS = [0.5, 1, 3, 20]
LOSSES = [("hinge", 1), ("squared_hinge", 1), *(("smooth_hinge", power) for power in POWERS)]
SOLVER_POWER_PAIRS = [
    (solver, power) for power in POWERS for solver in (ALL_SOLVERS if power == 1 else ANY_POWER_SOLVERS)
]
MARGINS = np.linspace(-3, 3, 600)  # excludes the knots at 0 and 1


def compute_rennie_loss(z, p):
    """Return the loss and its derivative, from Rennie's equations 6 and 7."""
    conditions, clipped = [z <= 0, z < 1], np.clip(z, 0, 1)
    value = np.select(conditions, [p / (p + 1) - z, clipped ** (p + 1) / (p + 1) - z + p / (p + 1)])
    return value, np.select(conditions, [-1, clipped**p - 1])


@pytest.mark.parametrize("power", POWERS)
def test_smooth_hinge_matches_rennie_formula(power):
    loss = make_loss("smooth_hinge", power)
    assert_allclose(
        [loss.compute_values(MARGINS), loss.compute_slopes(MARGINS)],
        compute_rennie_loss(MARGINS, power),
        atol=1e-14,
    )


@pytest.mark.parametrize(("name", "power"), LOSSES)
def test_loss_derivative_matches_finite_differences(name, power):
    loss, step = make_loss(name, power), 1e-6
    differences = (loss.compute_values(MARGINS + step) - loss.compute_values(MARGINS - step)) / (2 * step)
    assert_allclose(loss.compute_slopes(MARGINS), differences, atol=1e-7)


@pytest.mark.parametrize(("name", "power"), LOSSES)
def test_loss_is_convex_and_satisfies_fenchel_young_equality(name, power):
    loss = make_loss(name, power)
    value, u = loss.compute_values(MARGINS), -loss.compute_slopes(MARGINS)
    assert np.diff(value, 2).min() >= -1e-14
    terms = loss.build_margin_terms(np.ones(1), 1.0, np.ones(1))
    dual_terms = [compute_separable_dual(terms, np.array([alpha])) for alpha in u]
    assert_allclose(dual_terms, compute_reference_dual_terms(name, power, u), atol=1e-13)
    assert_allclose(dual_terms - u * MARGINS, value, atol=1e-13)


@pytest.mark.parametrize("power", POWERS)
@pytest.mark.parametrize("knot", [0, 1])
def test_smooth_hinge_and_derivative_are_continuous(power, knot):
    loss, neighborhood = make_loss("smooth_hinge", power), knot + np.array([-1e-14, 0, 1e-14])
    assert np.ptp(loss.compute_values(neighborhood)) < 1e-13
    assert np.ptp(loss.compute_slopes(neighborhood)) < 1e-6


@pytest.mark.parametrize("power", [*POWERS, 1e3, 1e6])
def test_smooth_hinge_converges_to_hinge(power):
    difference = np.maximum(0, 1 - MARGINS) - make_loss("smooth_hinge", power).compute_values(MARGINS)
    assert difference.min() >= -1e-15
    assert difference.max() == pytest.approx(1 / (power + 1))


def test_smooth_hinge_solution_converges_to_hinge_solution():
    X, y = make_two_blobs()
    hinge = solve(X, y)
    for power in 1, 10, 100, 1000:
        fit, max_difference = (
            solve(X, y, solver="smooth", loss="smooth_hinge", power=power),
            len(y) / (power + 1),
        )
        assert 0 <= hinge.primal - fit.primal <= max_difference
        assert np.sum((fit.w - hinge.w) ** 2) <= 2 * max_difference


@pytest.mark.parametrize(("solver", "power"), SOLVER_POWER_PAIRS)
def test_objective_without_intercept_matches_rennie(solver, power):
    (X, y), penalty = make_two_blobs(), 0.25

    def compute_objective(w):
        value, slope = compute_rennie_loss(y * (X @ w), power)
        return value.sum() + penalty / 2 * w @ w, X.T @ (y * slope) + penalty * w

    expected = minimize(compute_objective, np.zeros(3), jac=True, tol=1e-10)
    fit = solve(X, y, C=1 / penalty, solver=solver, loss="smooth_hinge", power=power, fit_intercept=False)
    assert fit.b == 0
    assert fit.primal * penalty == pytest.approx(compute_objective(fit.w)[0], rel=1e-12)
    assert fit.primal * penalty == pytest.approx(expected.fun, rel=1e-6)


@pytest.mark.parametrize("solver", ALL_SOLVERS)
@pytest.mark.parametrize("loss", ["hinge", "smooth_hinge", "squared_hinge"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_strong_duality_holds(solver, loss, fit_intercept):
    X, y = make_two_blobs()
    fit = solve(X + 1, y, C=2, solver=solver, loss=loss, fit_intercept=fit_intercept)
    assert -1e-12 <= verify_solution(fit, X + 1, y) <= 1e-6


@pytest.mark.parametrize("solver", ALL_SOLVERS)
def test_complementary_slackness_determines_zones(solver):
    (X, y), C = make_two_blobs(), 2.0
    fit = solve(X, y, C=C, solver=solver)
    margins = y * (X @ fit.w + fit.b)
    assert_allclose(fit.w, (fit.alpha * y) @ X, atol=1e-9)
    assert_allclose(fit.slack, np.maximum(0, 1 - margins), atol=1e-12)
    assert_allclose(fit.alpha * (margins - 1 + fit.slack), 0, atol=1e-9)
    assert_allclose((C - fit.alpha) * fit.slack, 0, atol=1e-9)
    assert fit.margin_width == pytest.approx(2 / np.linalg.norm(fit.w))
    assert set(fit.zones) == set(Zone)
    assert_array_equal(
        fit.zones, np.select([margins > 1 + 1e-9, margins > 1 - 1e-9, margins > 0], [1, 2, 3], 4)
    )
    assert_array_equal(fit.support, np.flatnonzero(fit.zones != Zone.OUTSIDE))
    assert_allclose(fit.alpha[fit.zones >= Zone.INSIDE], C, rtol=1e-12)


@pytest.mark.parametrize("solver", ALL_SOLVERS)
def test_row_on_decision_boundary_is_in_zone_four_only_if_misclassified(solver):
    X, y = make_two_blobs(40, 4)
    X = np.rint(X)
    fit = solve(X, y, solver=solver)
    assert np.count_nonzero(abs(fit.margins) < 1e-12) == 2
    assert_array_equal(fit.zones == Zone.MISCLASSIFIED, fit.predict(X) != y)


@pytest.mark.parametrize("C", [0.1, 10])
def test_solution_minimizes_regularized_loss(C):
    X, y = make_two_blobs()

    def compute_objective(parameters):
        w, b = parameters[:-1], parameters[-1]
        return np.maximum(0, 1 - y * (X @ w + b)).sum() + w @ w / (2 * C)

    fit = solve(X, y, C=C, solver="primal")
    optimum = np.append(fit.w, fit.b)
    assert compute_objective(optimum) == pytest.approx(fit.primal / C, rel=1e-12)
    perturbations = np.random.default_rng(0).normal(size=(500, 4)) * np.logspace(-6, 0, 500)[:, None]
    assert min(map(compute_objective, optimum + perturbations)) >= compute_objective(optimum) * (1 - 1e-12)


def test_small_c_gives_unbounded_margin_and_predicts_majority_class():
    X, y = make_two_blobs()
    fits = [solve(X, y, C=C) for C in (1e-4, 1e-6, 1e-8)]
    assert_allclose([fit.margin_width * fit.C for fit in fits], fits[0].margin_width * 1e-4, rtol=1e-3)
    assert (fits[-1].predict(X) == -1).all()


def test_large_c_gives_hard_margin_on_separable_data():
    X, y = make_separable_blobs()
    hard, soft = solve(X, y, C=np.inf), solve(X, y, C=1e6)
    assert_allclose([*soft.w, soft.b], [*hard.w, hard.b], rtol=1e-8)
    assert set(hard.zones) == {Zone.OUTSIDE, Zone.ON_MARGIN}


def test_large_c_minimizes_total_slack_on_overlapping_data():
    X, y = make_two_blobs()
    A = np.column_stack([y[:, None] * X, y, np.eye(80)])
    expected = linprog([0] * 4 + [1] * 80, -A, -np.ones(80), bounds=[(None, None)] * 4 + [(0, None)] * 80)
    assert solve(X, y, C=1e8).slack.sum() == pytest.approx(expected.fun, rel=1e-6)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("seed", range(3))
def test_margin_width_and_slack_are_non_increasing_in_c(kernel, seed):
    X, y = make_two_blobs(seed=seed)
    fits = [solve(X, y, C=C, kernel=kernel) for C in np.logspace(-3, 3, 19)]
    for values in [fit.margin_width for fit in fits], [fit.slack.sum() for fit in fits]:
        assert np.diff(values).max() <= 1e-8
        assert values[-1] < values[0]
