"""The KKT conditions, and a solution's data frame."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from samples import make_1d_data, make_regression_data, make_separable_blobs, make_two_blobs

import svmsolve


def test_hinge_matches_analytic_solution():
    """At C = 0.1, the rows at ±1 have α = C, and those at ±3 have w = 2(0.1 + 3α) = 1/3."""
    table = svmsolve.solve(*make_1d_data([-5, -3, -1], [1, 3, 5]), C=0.1).kkt()
    alpha = np.array([0, 1 / 45, 0.1, 0.1, 1 / 45, 0])
    assert_allclose(table.alpha, alpha, atol=1e-12)
    assert_allclose(table.mu, 0.1 - alpha, atol=1e-12)
    assert_allclose(table.margin, np.array([5, 3, 1, 1, 3, 5]) / 3)
    assert_allclose(table.slack, [0, 0, 2 / 3, 2 / 3, 0, 0], atol=0)
    assert table.zone_name.tolist()[:3] == ["outside", "on margin", "inside"]
    assert table.largest.max() < 1e-12


def test_squared_hinge_matches_analytic_solution():
    """½w² + 2(1 − w)² is minimized at w = 0.8, where α = 2Cξ leaves μ = 0."""
    table = svmsolve.solve(*make_1d_data([-1], [1]), loss="squared_hinge").kkt()
    assert_allclose(table[["alpha", "mu", "slack"]], [[0.4, 0, 0.2]] * 2, atol=1e-9)


def test_hard_margin_matches_analytic_solution():
    table = svmsolve.solve(*make_1d_data([-1], [1, 2]), C=np.inf).kkt()
    assert_allclose(table[["alpha", "mu", "slack"]], [[0.5, np.inf, 0], [0.5, np.inf, 0], [0, np.inf, 0]])


def test_regression_matches_analytic_solution_in_target_units():
    """w = 2C leaves a slack of 1000 − 100 − 600."""
    X = [[-1.0], [1.0]]
    table = svmsolve.solve(X, [4000, 6000], task="regression", C=300, epsilon=100).kkt()
    assert_allclose(table[["alpha", "mu", "slack", "residual"]], [[300, 0, 300, -400], [300, 0, 300, 400]])


def test_one_class_matches_analytic_solution():
    """Σα = 1.5 goes to the rows nearest the origin, so w = 2 and ρ = 4."""
    table = svmsolve.solve([[1.0], [2.0], [3.0]], task="one_class", nu=0.5).kkt()
    assert_allclose(table[["alpha", "mu", "slack"]], [[1, 0, 2], [0.5, 0.5, 0], [0, 1, 0]], atol=1e-9)
    assert table.zone_name.tolist() == ["outlier", "on boundary", "inlier"]


MODELS = [
    {},
    {"kernel": "rbf"},
    {"fit_intercept": False},
    {"loss": "squared_hinge"},
    {"loss": "smooth_hinge", "power": 3},
    {"penalty": "l1"},
    {"penalty": "elasticnet", "loss": "squared_hinge"},
    {"nu": 0.6},
    {"C": np.inf},
    {"class_weight": "balanced"},
    {"task": "regression", "C": 30, "epsilon": 5},
    {"task": "regression", "C": 30, "loss": "smooth_hinge"},
    {"task": "regression", "loss": "squared_hinge"},
    {"task": "regression", "penalty": "l1"},
    {"task": "regression", "C": 30, "nu": 0.4, "kernel": "rbf"},
    {"task": "regression", "C": 30, "nu": 1.0},
    {"task": "one_class", "nu": 0.3},
    {"task": "one_class", "nu": 0.3, "kernel": "rbf"},
]


def solve_weighted(options):
    if "task" in options:
        X, y = make_regression_data(80)
        y = 40 * y + 1000
    else:
        X, y = make_separable_blobs(80) if options.get("C") == np.inf else make_two_blobs(80)
    weights = np.random.default_rng(0).integers(0, 4, 80)
    return svmsolve.solve(X, y, sample_weight=weights, tol=1e-11, **options)


@pytest.mark.parametrize("options", MODELS, ids=str)
def test_optimum_meets_conditions_and_corrupted_solution_does_not(options):
    fit = solve_weighted(options)
    max_residual = np.sqrt(2 * fit.tol * abs(fit.primal))  # the gap bounds ‖w − Σβx‖ by this
    assert (fit.kkt().largest < max_residual).all()
    rows = fit.per_row
    for corrupted in replace(rows, beta=rows.beta[::-1]), replace(rows, scores=-rows.scores):
        assert replace(fit, per_row=corrupted).kkt().largest.max() > 1e-2


def test_residuals_of_suboptimal_solution_match_analytic_values():
    X, y = make_1d_data([-1], [1, 4])
    fit = svmsolve.audit(([0.5], 0.0), X, y, C=1.0)  # with the optimum's α of ½, ½ and 0
    assert_allclose(fit.kkt().mu_slackness, [0.25, 0.25, 0], atol=1e-9)
    assert fit.kkt().largest["stationarity"] == pytest.approx(0.5)
    table = replace(fit, per_row=replace(fit.per_row, beta=np.array([0.25, 1.5, 0.5]))).kkt()
    assert_allclose(table.dual_feasibility, [0.25, 0.5, 0])
    assert_allclose(table.alpha_slackness, [0, 0, 0.5])
    assert table.largest["balance"] == 2.25
    hard = svmsolve.audit(([0.5], 0.0), X, y, C=np.inf)
    assert_allclose(hard.kkt().primal_feasibility, [0.5, 0.5, 0])


def test_printout_is_short_and_lists_every_condition():
    X, y = make_two_blobs(500)
    index = [f"<b>{row}" for row in range(500)]
    table = svmsolve.solve(sp.csr_matrix(X), pd.Series(y, index)).kkt()
    assert table.index.tolist() == index
    assert all(formula in table._repr_html_() for formula in ("Σα y = 0", "w = Σα y x", "μ ξ = 0"))
    for text in repr(table), repr(pickle.loads(pickle.dumps(table))):
        assert all(formula in text for formula in ("sum alpha y = 0", "w = sum alpha y x", "mu xi = 0"))
    assert len(repr(table).splitlines()) < 25
    assert "<b>" not in table._repr_html_()
    assert "largest" not in repr(table.head())


def test_frame_has_zone_names_and_zero_slack_on_margin():
    fit = svmsolve.solve(*make_two_blobs(300, 20))
    frame = fit.to_frame()
    assert frame.zone_name.tolist() == [svmsolve.Zone(zone).label for zone in frame.zone]
    assert (frame.slack[frame.zone == svmsolve.Zone.ON_MARGIN] == 0).all()
    assert_allclose(frame.slack, fit.slack, atol=1e-9)


@pytest.mark.parametrize("estimator_type", [svmsolve.SVC, svmsolve.NuSVC, svmsolve.LinearSVC])
@pytest.mark.parametrize("class_count", [2, 3])
def test_estimator_solutions_meet_conditions(estimator_type, class_count):
    X, _ = make_two_blobs(90)
    y = np.arange(90) % class_count
    model = estimator_type(tol=1e-12, class_weight={0: 1.5}).fit(
        X + y[:, None], y, sample_weight=np.arange(90) % 5
    )
    assert all(fit.kkt().largest.max() < 1e-4 for fit in model.solutions_)
