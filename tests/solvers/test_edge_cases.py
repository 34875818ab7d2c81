"""Binary classification: analytic solutions, degenerate data and invariances."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from reference import verify_solution
from samples import (
    ALL_SOLVERS,
    KERNEL_SOLVERS,
    SOLVER_KERNEL_PAIRS,
    make_1d_data,
    make_separable_blobs,
    make_two_blobs,
    solve_allowing_stall,
)
from sklearn.metrics.pairwise import rbf_kernel

from svmsolve import NotSeparableError, Zone, solve

parametrize_solver = pytest.mark.parametrize("solver", ALL_SOLVERS)
parametrize_solver_and_kernel = pytest.mark.parametrize(("solver", "kernel"), SOLVER_KERNEL_PAIRS)


@parametrize_solver
def test_analytic_solution_has_all_four_zones(solver):
    X, y = make_1d_data([-2, -2, -1, -1], [1, 1, 2, 2, -3])
    fit = solve(X, y, solver=solver)
    assert_allclose([*fit.w, fit.b, fit.primal, fit.dual], [2 / 3, 1 / 3, 38 / 9, 38 / 9], rtol=1e-9)
    assert fit.zones.tolist() == [2, 2, 3, 3, 2, 2, 1, 1, 4]
    assert_allclose(fit.slack, [0, 0, 2 / 3, 2 / 3, 0, 0, 0, 0, 8 / 3], atol=1e-9)
    assert fit.margin_width == pytest.approx(3)
    assert (fit.status, fit.certified, fit.exact) == ("converged", True, True)
    assert solver in ("auto", fit.solver)
    verify_solution(fit, X, y)


@parametrize_solver
@pytest.mark.parametrize("offset", [100, 100_000])
def test_intercept_is_not_regularized(solver, offset):
    X, y = make_1d_data([offset, offset + 1], [offset + 3, offset + 4])
    fit = solve(X, y, solver=solver)
    assert_allclose([*fit.w, fit.b], [1, -offset - 2], rtol=1e-9)
    assert_array_equal(fit.predict(X), y)
    assert fit.zones.tolist() == [1, 2, 2, 1]


@parametrize_solver
def test_non_unique_intercept_is_interval_midpoint(solver):
    fit = solve(*make_1d_data([0, 1], [3, 8]), C=0.01, solver=solver)
    assert_allclose([*fit.w, fit.b], [0.1, -0.4], rtol=1e-9)


@parametrize_solver
def test_zero_w_has_infinite_margin(solver):
    fit = solve(*make_1d_data([0], [-2, -1, 1, 2]), solver=solver)
    assert_allclose([*fit.w, fit.b, fit.primal], [0, 1, 2], atol=1e-9)
    assert fit.margin_width == np.inf
    assert "inf wide" in str(fit)


@parametrize_solver
def test_duplicate_rows_have_same_zone(solver):
    fit = solve(*make_1d_data([-1, -1], [1, 1]), solver=solver)
    assert_allclose([*fit.w, fit.b, fit.alpha[:2].sum(), fit.alpha[2:].sum()], [1, 0, 0.5, 0.5], atol=1e-9)
    assert fit.zones.tolist() == [Zone.ON_MARGIN] * 4


def make_degenerate_data(kind):
    X, y = make_two_blobs(30)
    return {
        "conflicting labels": (np.vstack([X, X[0]]), np.append(y, -y[0])),
        "only conflicting labels": make_1d_data([3], [3]),
        "constant column": (np.column_stack([X, np.full(30, 7.0)]), y),
        "empty sparse row": (sp.csr_array(np.vstack([X, np.zeros(3)])), np.append(y, 1)),
        "no stored values": (sp.csr_array((30, 3)), y),
        "two rows": make_1d_data([0], [2]),
    }[kind]


@parametrize_solver_and_kernel
@pytest.mark.parametrize(
    "kind",
    [
        "conflicting labels",
        "only conflicting labels",
        "constant column",
        "empty sparse row",
        "no stored values",
        "two rows",
    ],
)
def test_degenerate_data_is_certified(solver, kernel, kind):
    X, y = make_degenerate_data(kind)
    fit = solve(X, y, solver=solver, kernel=kernel)
    assert fit.certified
    assert verify_solution(fit, X, y) <= fit.tol
    assert_array_equal(fit.zones == Zone.MISCLASSIFIED, fit.predict(X) != y)


@parametrize_solver
@pytest.mark.parametrize(("scale", "C"), [(1e4, 1), (1e6, 1), (1, 1e-6), (1, 1e-3), (1, 1e4), (1, 1e8)])
@pytest.mark.parametrize("make_data", [make_two_blobs, make_separable_blobs])
@pytest.mark.sampled(1)
def test_extreme_scale_or_c_is_certified_with_defaults(solver, scale, C, make_data):
    X, y = make_data()
    X[:, 1] *= scale
    fit = solve(X, y, C=C, solver=solver)
    assert fit.certified
    assert verify_solution(fit, X, y) <= 1e-6


@pytest.mark.parametrize("solver", [name for name in ALL_SOLVERS if name != "coordinate"])
@pytest.mark.parametrize("C", [1e-6, 1e-3, 1e4, 1e8])
def test_small_problem_is_exact_at_any_c(solver, C):
    X, y = make_two_blobs()
    fit = solve(X, y, C=C, solver=solver)
    assert fit.exact
    assert_array_equal(fit.zones, solve(X, y, C=C).zones)


@parametrize_solver
@pytest.mark.sampled(2)
def test_status_is_accurate_with_extreme_scale_and_c(solver):
    X, y = make_two_blobs()
    X[:, 1] *= 1e6
    fit = solve_allowing_stall(X, y, C=1e8, solver=solver)
    assert fit.converged == (verify_solution(fit, X, y) <= fit.tol)


@parametrize_solver
def test_hard_margin_has_no_slack(solver):
    fit = solve(*make_1d_data([-5, 1], [1.5, 4]), C=np.inf, solver=solver)
    assert_allclose([*fit.w, fit.b, fit.primal], [4, -5, 8], rtol=1e-9)
    assert_allclose(fit.alpha, [0, 8, 8, 0], rtol=1e-9)
    X, y = make_separable_blobs()
    fit = solve(X, y, C=np.inf, solver=solver)
    assert not fit.slack.any()
    assert verify_solution(fit, X, y) <= 1e-6


@parametrize_solver
@pytest.mark.parametrize(
    "data",
    [make_1d_data([1], [0, 2]), make_1d_data([1], [1]), make_two_blobs(300)],
    ids=["line", "tie", "blobs"],
)
def test_hard_margin_rejects_non_separable_data(solver, data):
    with pytest.raises(NotSeparableError, match=r"not separable.*finite C"):
        solve(*data, C=np.inf, solver=solver)


@parametrize_solver_and_kernel
def test_zero_weight_equals_row_removal(solver, kernel):
    X, y = make_two_blobs()
    mask = np.arange(len(y)) % 4 > 0
    X[0] = 50
    fit = solve(X, y, sample_weight=mask, solver=solver, kernel=kernel)
    expected = solve(X[mask], y[mask], solver=solver, kernel=kernel)
    assert_allclose(fit.scores, expected.decision_function(X), atol=1e-7)
    assert_array_equal(fit.support, np.flatnonzero(mask)[expected.support])
    verify_solution(fit, X, y, mask)


@parametrize_solver_and_kernel
@pytest.mark.parametrize("class_weight", [None, "balanced", {1: 2.5}], ids=str)
def test_integer_weight_equals_row_repetition(solver, kernel, class_weight):
    X, y = make_two_blobs(50)
    counts = np.random.default_rng(1).integers(0, 4, 50)
    options = {"solver": solver, "kernel": kernel, "gamma": "scale", "class_weight": class_weight}
    weighted = solve(X, y, sample_weight=counts, **options)
    repeated = solve(X.repeat(counts, axis=0), y.repeat(counts), **options)
    assert weighted.primal == pytest.approx(repeated.primal, rel=1e-9)
    assert_allclose(weighted.scores, repeated.decision_function(X), atol=1e-7)


def test_balanced_class_weight_equalizes_class_totals():
    X, y = make_two_blobs(50)
    assert (
        verify_solution(solve(X, y, class_weight="balanced"), X, y, np.where(y > 0, 25 / 20, 25 / 30)) <= 1e-6
    )


@parametrize_solver_and_kernel
def test_solution_is_invariant_to_row_order(solver, kernel):
    X, y = make_two_blobs()
    fit = solve(X, y, solver=solver, kernel=kernel)
    for order in np.argsort(y), np.argsort(-y):
        permuted = solve(X[order], y[order], solver=solver, kernel=kernel)
        assert_allclose(permuted.scores, fit.scores[order], atol=1e-7)
        assert_array_equal(permuted.zones, fit.zones[order])


@parametrize_solver
@pytest.mark.parametrize("classes", [("ham", "spam"), (False, True), (0, 1), (-7.5, -2.0)], ids=str)
def test_second_sorted_label_is_positive(solver, classes):
    X, y = make_two_blobs()
    expected = solve(X, y).scores
    fit = solve(X, [classes[int(sign > 0)] for sign in y], solver=solver)
    assert fit.classes.tolist() == list(classes)
    assert_allclose(fit.decision_function(X), expected, atol=1e-7)
    assert fit.predict(X).tolist() == [classes[int(score > 0)] for score in expected]


@pytest.mark.parametrize("solver", KERNEL_SOLVERS)
def test_polynomial_kernel_overflow_is_rejected(solver):
    X, y = make_two_blobs()
    with pytest.raises(ValueError, match="overflow"):
        solve(X + 1e5, y, kernel="poly", degree=40, solver=solver)


@pytest.mark.parametrize("solver", KERNEL_SOLVERS)
@pytest.mark.parametrize("gamma", ["scale", 1.0])
def test_status_is_accurate_on_badly_scaled_polynomial_kernel(solver, gamma):
    X, y = make_two_blobs()
    X[:, 0] += 1e5
    fit = solve_allowing_stall(X, y, kernel="poly", degree=2, gamma=gamma, solver=solver)
    verify_solution(fit, X, y)
    assert fit.certified == (fit.gap <= fit.tol)


def make_indefinite_problem(kind):
    X, y = make_two_blobs()
    if kind == "precomputed":
        return rbf_kernel(X) - 0.3 * np.eye(len(y)), y, {"kernel": kind}
    return X, y, {"kernel": kind, "gamma": 1.0, "coef0": -1.0}


@pytest.mark.parametrize("kind", ["sigmoid", "poly", "precomputed"])
def test_indefinite_kernel_is_never_certified(kind):
    X, y, options = make_indefinite_problem(kind)
    fit = solve(X, y, **options)
    assert fit.converged
    assert not fit.certified
    assert "not certified" in str(fit)
    assert "semidefinite" in str(fit)
    verify_solution(fit, X, y)
    with pytest.raises(ValueError, match=r"not convex.*'smo'"):
        solve(X, y, solver="dual", **options)


def test_summary_and_frame_describe_solution():
    X, y = make_1d_data([-2, -2, -1, -1], [1, 1, 2, 2, -3])
    labels = np.where(y > 0, "yes", "no")
    fit = solve(X, labels)
    assert len(str(fit).splitlines()) <= 10
    assert all(substring in str(fit) for substring in ("4.2222", "certified", "3 wide", "'yes' positive"))
    frame, scores = fit.to_frame(), (2 * X[:, 0] + 1) / 3
    assert list(frame) == ["label", "score", "margin", "slack", "alpha", "zone", "zone_name"]
    assert frame["label"].tolist() == labels.tolist()
    expected = [scores, y * scores, np.maximum(0, 1 - y * scores), fit.alpha, [2, 2, 3, 3, 2, 2, 1, 1, 4]]
    assert_allclose(frame.drop(columns=["label", "zone_name"]).T, expected, atol=1e-9)
