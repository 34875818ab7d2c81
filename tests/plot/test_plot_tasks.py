"""Zone plots of regression, one-class and ν models."""

import pickle
from itertools import pairwise

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from plot_helpers import assert_in_view, find_artist, get_legend_labels, get_notes
from sklearn.datasets import make_moons

import svmsolve
from svmsolve import InputError, UnsupportedError, plot

PLANE, LABELS = make_moons(60, noise=0.2, random_state=1)
LINE = PLANE[:, :1]
WIDE = np.column_stack([PLANE, PLANE**2])
TARGETS = PLANE[:, 1]


def solve_regression(X, y, **options):
    return svmsolve.solve(X, y, task="regression", **options)


def solve_one_class(X, **options):
    return svmsolve.solve(X, task="one_class", **{"nu": 0.3} | options)


def assert_markers(ax, fit, *coordinates):
    positions = np.column_stack(coordinates)
    for zone, count in fit.zone_counts.items():
        assert_allclose(find_artist(ax, f"zone-{zone.value}").get_xydata(), positions[fit.zones == zone])
        assert f"zone {zone.value}: {zone.label} ({count})" in get_legend_labels(ax)
    assert_allclose(find_artist(ax, "support").get_xydata(), positions[fit.support])
    assert_in_view(ax, positions)


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (TARGETS, {"epsilon": 0.3}),
        (TARGETS, {"epsilon": 0}),
        (TARGETS, {"kernel": "laplacian", "gamma": 50.0, "C": 0.3}),
        (TARGETS, {"kernel": "rbf", "nu": 0.5}),
        (TARGETS, {"kernel": "rbf", "loss": "squared_epsilon_insensitive"}),
        (1e6 + 1e4 * TARGETS, {"epsilon": 2000, "C": 1e4}),
    ],
)
@pytest.mark.sampled(2)
def test_tube_matches_predictions_and_slack(ax, y, options):
    fit = solve_regression(LINE, y, **options)
    assert plot.zones(fit, LINE, y, ax=ax) is ax
    assert_markers(ax, fit, LINE, y)
    predicted = fit.predict(LINE)
    for gid, offset in [("lower-edge", -fit.epsilon), ("prediction", 0), ("upper-edge", fit.epsilon)]:
        assert_allclose(
            np.interp(LINE[:, 0], *find_artist(ax, gid).get_data()), predicted + offset, atol=1e-8
        )
    starts, ends = np.swapaxes(find_artist(ax, "slack").get_segments(), 0, 1)
    is_outside = abs(y - predicted) > fit.epsilon + 1e-8
    nearest = np.clip(y, predicted - fit.epsilon, predicted + fit.epsilon)
    assert_allclose(starts, np.column_stack([LINE, y])[is_outside])
    assert_allclose(ends, np.column_stack([LINE, nearest])[is_outside], atol=1e-8)


@pytest.mark.parametrize(
    ("X", "y"), [(LINE, np.full(60, 7.0)), (0 * LINE, TARGETS), (0 * LINE + 1e20, TARGETS)]
)
def test_tube_handles_constant_target_or_feature(ax, X, y):
    fit = solve_regression(X, y)
    assert_markers(plot.zones(fit, X, y, ax=ax), fit, X, y)


@pytest.mark.parametrize(
    ("X", "y", "options"),
    [
        (PLANE, TARGETS + LABELS, {}),
        (sp.csr_matrix(WIDE), TARGETS, {"kernel": "rbf", "nu": 0.4}),
        (LINE @ LINE.T, TARGETS, {"kernel": "precomputed"}),
        (WIDE, TARGETS, {"epsilon": 0, "C": 100}),
        (WIDE, TARGETS, {"epsilon": 50}),
        (WIDE, np.full(60, 1e9), {"epsilon": 0}),
    ],
)
@pytest.mark.sampled(2)
def test_regression_dual_view_plots_residual_against_beta(ax, X, y, options):
    fit = solve_regression(X, y, **options)
    assert_markers(plot.zones(fit, X, y, ax=ax), fit, fit.residuals, fit.beta)
    assert [line.get_xdata()[0] for line in ax.lines[:2]] == [-fit.epsilon, fit.epsilon]


@pytest.mark.parametrize("unit", [1e-4, 1, 1e5])
@pytest.mark.parametrize("outlier", [30, 1e6])
@pytest.mark.sampled(2)
def test_outlier_target_keeps_tube_and_ticks_legible(ax, unit, outlier):
    y = unit * (TARGETS + LABELS + outlier * (np.arange(60) == 5))
    fit = solve_regression(PLANE, y, C=unit, epsilon=0.2 * unit)
    assert_markers(plot.zones(fit, PLANE, y, ax=ax), fit, fit.residuals, fit.beta)
    assert "logarithmic" in get_notes(ax)
    left, right = ax.transData.transform([[-fit.epsilon, 0], [fit.epsilon, 0]])[:, 0]
    assert right - left > 0.04 * ax.bbox.width
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert not any(first.overlaps(second) for first, second in pairwise(boxes))


@pytest.mark.parametrize(
    ("X", "options"),
    [
        (PLANE, {"kernel": "rbf"}),
        (PLANE, {"kernel": "rbf", "sample_weight": 1e4}),
        (PLANE + 3, {}),
        (1e-7 * (PLANE + 3), {}),
    ],
)
def test_one_class_boundary_is_zero_contour(ax, X, options):
    fit = solve_one_class(X, **options)
    assert_markers(plot.zones(fit, X, ax=ax), fit, X)
    boundary = np.concatenate(find_artist(ax, "score+0").allsegs[0])
    starts, ends = np.swapaxes(find_artist(ax, "slack").get_segments(), 0, 1)
    assert_allclose(fit.decision_function(np.vstack([boundary, ends])), 0, atol=1e-3 * fit.rho)
    assert_allclose(starts, X[fit.predict(X) == -1])
    assert "margins" not in get_legend_labels(ax)


@pytest.mark.parametrize(
    ("X", "kernel"), [(WIDE, "rbf"), (WIDE + 3, "linear"), (WIDE @ WIDE.T, "precomputed")]
)
def test_one_class_dual_view_plots_score_against_alpha(ax, X, kernel):
    fit = solve_one_class(X, kernel=kernel)
    assert_markers(plot.zones(fit, X, ax=ax), fit, fit.scores, fit.alpha)


def test_one_class_with_one_feature_has_number_line(ax):
    fit = solve_one_class(LINE, kernel="rbf")
    plot.zones(fit, LINE, ax=ax)
    assert_allclose(find_artist(ax, "zone-4").get_xdata(), LINE[fit.zones == 4, 0])
    boundary = np.concatenate(find_artist(ax, "score+0").allsegs[0])
    assert_allclose(fit.decision_function(boundary[:, :1]), 0, atol=1e-3 * fit.rho)


@pytest.mark.parametrize("X", [LINE, PLANE, WIDE])
def test_degenerate_one_class_model_has_no_boundary(ax, X):
    X = X - X.mean(axis=0)
    plot.zones(solve_one_class(X), X, ax=ax).figure.draw_without_rendering()
    assert "no boundary" in get_notes(ax)
    assert not any("f(x)" in entry or entry == "boundary" for entry in get_legend_labels(ax))


def test_regression_subsampling_keeps_rare_zones(ax):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200_000, 1))
    y = X[:, 0] + rng.normal(size=len(X))
    fit = solve_regression(X, y, epsilon=3.8)
    plot.zones(fit, X, y, ax=ax)
    counts = [len(find_artist(ax, f"zone-{zone}").get_xdata()) for zone in (1, 2, 3, 4)]
    assert counts[0] <= 2000
    assert counts[1:] == [np.sum(fit.zones == zone) for zone in (2, 3, 4)]
    assert all(counts)
    assert f"{sum(counts):,} of 200,000 rows" in get_notes(ax)


def test_frame_and_series_names_set_axis_labels(ax):
    X = pd.DataFrame(LINE, columns=["area"])
    y = pd.Series(TARGETS, name=r"$\nosuch$")
    plot.zones(solve_regression(X, y), X, y, ax=ax).figure.draw_without_rendering()
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("area", y.name)


def test_mismatched_training_data_is_rejected(ax):
    y = 1e9 + TARGETS
    fit = solve_regression(LINE, y)
    for arguments, message in [
        ((fit, LINE, y[::-1]), "target of row 0"),
        ((fit, LINE[::-1], y), "score of row"),
        ((fit, LINE), "y is missing"),
        ((solve_one_class(PLANE, kernel="rbf"), PLANE[::-1]), "score of row"),
    ]:
        with pytest.raises(InputError, match=message):
            plot.zones(*arguments, ax=ax)
    with pytest.raises(UnsupportedError, match="Dask"):
        plot.zones(solve_regression(da.from_array(LINE), y), LINE, y, ax=ax)
    assert not ax.has_data()


@pytest.mark.parametrize(
    ("name", "X", "y", "line"),
    [
        ("SVR", LINE, TARGETS, "prediction"),
        ("LinearSVR", LINE, TARGETS, "prediction"),
        ("NuSVR", LINE, TARGETS, "prediction"),
        ("NuSVC", PLANE, LABELS, "score+0"),
        ("OneClassSVM", PLANE, None, "score+0"),
    ],
)
def test_estimator_plot_matches_predictions(ax, name, X, y, line):
    estimator = getattr(svmsolve, name)().fit(X, y)
    artist = find_artist(plot.zones(estimator, X, y, ax=ax), line)
    if line == "prediction":
        assert_allclose(artist.get_ydata(), estimator.predict(artist.get_xdata()[:, None]))
    else:
        assert_allclose(estimator.decision_function(np.concatenate(artist.allsegs[0])), 0, atol=0.01)
    with pytest.raises(InputError, match="fitted svmsolve estimator"):
        plot.zones(getattr(svmsolve, name)(), X, y, ax=ax)


def test_penalized_intercept_is_plotted_before_and_after_pickling(ax):
    y = 5 + TARGETS
    estimator = svmsolve.LinearSVR(epsilon=0.2, intercept_scaling=0.1).fit(LINE, y)
    x_data, y_data = find_artist(plot.zones(estimator, LINE, y, ax=ax), "prediction").get_data()
    assert_allclose(y_data, estimator.coef_ * x_data + estimator.intercept_)
    ax.clear()
    plot.zones(pickle.loads(pickle.dumps(estimator)), LINE, y, ax=ax)
    assert_allclose(find_artist(ax, "prediction").get_ydata(), y_data)


def test_non_numeric_items_use_dual_view(ax):
    words = ["a" * count for count in range(1, 9)]
    fit = solve_regression(
        words, np.arange(8), kernel=lambda a, b: np.outer(list(map(len, a)), list(map(len, b)))
    )
    assert "residual" in plot.zones(fit, words, np.arange(8), ax=ax).get_xlabel()
