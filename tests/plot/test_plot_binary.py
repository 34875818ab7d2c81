"""Zone plots of binary classifiers."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from matplotlib.figure import Figure
from plot_helpers import assert_in_view, find_artist, get_legend_labels, get_notes
from sklearn.datasets import make_moons
from sklearn.svm import SVC

import svmsolve
from svmsolve import InputError, Zone, plot

X, y = make_moons(60, noise=0.3, random_state=1)
WIDE = np.column_stack([X, X**2])


def assert_markers(ax, fit, positions):
    for zone in Zone:
        for class_index in (0, 1):
            expected = positions[(fit.zones == zone) & (fit.positive == class_index)]
            np.testing.assert_allclose(
                find_artist(ax, f"zone-{zone.value}-class-{class_index}").get_xydata(), expected
            )
    np.testing.assert_allclose(find_artist(ax, "support").get_xydata(), positions[fit.support])
    assert_in_view(ax, positions)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kernel": "rbf"},
        {"kernel": "rbf", "gamma": 5.0, "C": np.inf},
        {"kernel": lambda a, b: (a @ b.T + 1) ** 2},
        {"loss": "smooth_hinge", "power": 3},
        {"loss": "squared_hinge"},
        {"fit_intercept": False},
        {"sample_weight": np.arange(60) % 3},
        {"nu": 0.5},
        {"nu": 0.4, "kernel": "rbf"},
    ],
)
@pytest.mark.sampled(1)
def test_plane_shows_all_rows_and_exact_contours(ax, options):
    fit = svmsolve.solve(X, y, **options)
    assert plot.zones(fit, X, y, ax=ax) is ax
    assert_markers(ax, fit, X)
    for level in (-1, 0, 1):
        line = np.concatenate(find_artist(ax, f"score{level:+}").allsegs[0])
        np.testing.assert_allclose(fit.decision_function(line), level, atol=0.05)


@pytest.mark.parametrize("scales", [(1, 1), (100, 1)])
def test_linear_slack_segments_are_parallel_to_w(ax, scales):
    rows = X * scales
    fit = svmsolve.solve(rows, y)
    starts, ends = np.swapaxes(find_artist(plot.zones(fit, rows, y, ax=ax), "slack").get_segments(), 0, 1)
    has_slack = fit.zones >= Zone.INSIDE
    np.testing.assert_allclose(starts, rows[has_slack])
    np.testing.assert_allclose(fit.decision_function(ends), 2 * y[has_slack] - 1)
    np.testing.assert_allclose(
        np.linalg.norm(ends - starts, axis=1), fit.slack[has_slack] / np.linalg.norm(fit.w)
    )
    assert ax.get_aspect() == (1 if scales == (1, 1) else "auto")


def test_kernel_slack_segments_end_on_margin(ax):
    fit = svmsolve.solve(X, y, kernel="rbf")
    starts, ends = np.swapaxes(find_artist(plot.zones(fit, X, y, ax=ax), "slack").get_segments(), 0, 1)
    has_slack = fit.zones >= Zone.INSIDE
    np.testing.assert_allclose(starts, X[has_slack])
    np.testing.assert_allclose(fit.decision_function(ends), 2 * y[has_slack] - 1, atol=1e-3)


def test_slack_is_omitted_without_margin_contour(ax):
    fit = svmsolve.solve(X, y, C=0.001, kernel="rbf")
    assert find_artist(plot.zones(fit, X, y, ax=ax), "slack") is None
    assert "slack is drawn for 0 rows" in get_notes(ax)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (WIDE, {}),
        (sp.csr_matrix(WIDE), {"kernel": "rbf", "loss": "smooth_hinge"}),
        (WIDE, {"nu": 0.5}),
        (X @ X.T, {"kernel": "precomputed"}),
        (np.column_stack([WIDE, 1e4 * (np.arange(60) == 0) * (2 * y - 1) + y]), {"C": np.inf}),
    ],
)
@pytest.mark.sampled(2)
def test_dual_view_plots_margin_against_alpha(ax, rows, options):
    fit = svmsolve.solve(rows, y, **options)
    assert_markers(plot.zones(fit, rows, y, ax=ax), fit, np.column_stack([fit.margins, fit.alpha]))


@pytest.mark.parametrize("options", [{}, {"kernel": "rbf", "gamma": 2.0}, {"nu": 0.7}])
def test_one_feature_has_number_line_per_class(ax, options):
    rows = X[:, 1:]
    fit = svmsolve.solve(rows, y, **options)
    plot.zones(fit, rows, y, ax=ax)
    for zone in Zone:
        for class_index in (0, 1):
            x_data, y_data = find_artist(ax, f"zone-{zone.value}-class-{class_index}").get_data()
            np.testing.assert_array_equal(x_data, rows[(fit.zones == zone) & (y == class_index), 0])
            assert (np.floor(y_data) == class_index).all()
    for level in (-1, 0, 1):
        line = np.concatenate(find_artist(ax, f"score{level:+}").allsegs[0])
        np.testing.assert_allclose(fit.decision_function(line[:, :1]), level, atol=1e-3)
    starts, ends = np.swapaxes(find_artist(ax, "slack").get_segments(), 0, 1)
    np.testing.assert_allclose(fit.decision_function(ends[:, :1]), 2 * y[fit.zones >= 3] - 1, atol=1e-3)
    np.testing.assert_array_equal(starts[:, 1], ends[:, 1])
    assert len(set(starts[:, 1])) == len(starts)


def test_dual_flag_forces_dual_view(ax):
    fit = svmsolve.solve(X, y)
    assert_markers(plot.zones(fit, X, y, dual=True, ax=ax), fit, np.column_stack([fit.margins, fit.alpha]))


@pytest.mark.extended
def test_zones_accepts_sparse_input_estimators_and_audits():
    estimator = svmsolve.SVC().fit(pd.DataFrame(X, columns=["a", "b"]), y)
    sparse = svmsolve.solve(sp.csr_matrix(X), y)
    svc_audit, pair_audit = svmsolve.audit(SVC().fit(X, y), X, y), svmsolve.audit(([0.5, -1.0], 0.2), X, y)
    cases = [
        (estimator, estimator.solutions_[0], X),
        (sparse, sparse, sp.csc_matrix(X)),
        (svc_audit, svc_audit, X),
        (pair_audit, pair_audit, X),
    ]
    for model, fit, rows in cases:
        ax = plot.zones(model, rows, y, ax=Figure().subplots())
        assert_markers(ax, fit, X)
    assert "α is the optimum's" in get_notes(ax)


def test_constant_model_has_no_boundary(ax):
    corners, labels = np.array([[0.0, 0], [1, 1], [0, 1], [1, 0]]), [0, 0, 1, 1]
    fit = svmsolve.solve(corners, labels)
    assert_markers(plot.zones(fit, corners, labels, ax=ax), fit, corners)
    assert "no boundary" in get_notes(ax)
    assert "boundary" not in get_legend_labels(ax)


def test_subsampling_keeps_rare_zones(ax):
    labels = np.arange(500_000) % 2
    rows = np.random.default_rng(0).normal(size=(len(labels), 2)) + 6 * labels[:, None]
    fit = svmsolve.solve(rows, labels)
    plot.zones(fit, rows, labels, ax=ax)
    counts = {
        zone: sum(len(find_artist(ax, f"zone-{zone.value}-class-{s}").get_xdata()) for s in (0, 1))
        for zone in Zone
    }
    assert sum(counts.values()) < 2500
    assert counts[Zone.MISCLASSIFIED] == fit.zone_counts[Zone.MISCLASSIFIED] > 0
    assert f"{sum(counts.values()):,} of 500,000 rows" in get_notes(ax)
    assert f"zone 1: outside ({fit.zone_counts[Zone.OUTSIDE]:,})" in get_legend_labels(ax)


def test_names_and_labels_are_not_parsed_as_mathtext(ax):
    # If parsed as mathtext, the unknown command would raise during rendering.
    frame, labels = pd.DataFrame(X, columns=["<b>", r"$\nosuch$"]), np.array([r"$\nosuch x$", "_y"])[y]
    plot.zones(svmsolve.solve(frame, labels), frame, labels, ax=ax).figure.savefig(io.BytesIO(), format="svg")
    assert [ax.get_xlabel(), ax.get_ylabel()] == list(frame.columns)
    assert get_legend_labels(ax)[:2] == [r"class $\nosuch x$", "class _y"]


def test_feature_names_set_axis_labels(ax):
    plot.zones(svmsolve.solve(X, y), X, y, ax=ax, feature_names=["width", "height"])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("width", "height")


@pytest.mark.parametrize("scales", [(1, 1.15), (1, 1.4), (1, 2), (1, 4), (2, 1)])
@pytest.mark.sampled(1)
def test_legend_and_axis_labels_fit_in_figure(ax, scales):
    plot.zones(svmsolve.solve(X * scales, y), X * scales, y, ax=ax).figure.draw_without_rendering()
    for artist in (ax.get_legend(), ax.xaxis.label, ax.yaxis.label, ax.title):
        assert ax.figure.bbox.count_contains(artist.get_window_extent().corners()) == 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"X": X[:-1], "y": y[:-1]}, "59 rows"),
        ({"X": WIDE}, "4 features"),
        ({"X": X[::-1]}, "score of row"),
        ({"X": X * 1.01}, "score of row"),
        ({"y": 1 - y}, "label of row 0"),
        ({"y": y.astype(str)}, "label of row 0"),
        ({"feature_names": "ab"}, "each of the 2 features"),
        ({"feature_names": ["a"]}, "each of the 2 features"),
        ({"ax": "left"}, "single matplotlib Axes"),
        ({"fit": SVC().fit(X, y)}, "svmsolve.audit"),
        ({"fit": svmsolve.SVC()}, "fitted svmsolve estimator"),
    ],
)
def test_zones_rejects_invalid_input(ax, overrides, message):
    with pytest.raises(InputError, match=message):
        plot.zones(**{"fit": svmsolve.solve(X, y), "X": X, "y": y, "ax": ax} | overrides)
    assert not ax.has_data()


@pytest.mark.extended
def test_explicit_ax_avoids_pyplot_and_sklearn_imports():
    script = """if True:
        import sys, svmsolve
        from matplotlib.figure import Figure
        X, y = [[0, 0], [1, 1], [1, 0]], [0, 1, 1]
        svmsolve.plot.zones(svmsolve.solve(X, y), X, y, ax=Figure().subplots())
        print({"matplotlib.pyplot", "sklearn"} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
