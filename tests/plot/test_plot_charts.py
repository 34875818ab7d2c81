"""`plot.path`, `plot.compare` and `plot.losses`."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from plot_helpers import find_artist, get_legend_labels
from sklearn.datasets import make_moons

import svmsolve
from svmsolve import InputError, Zone, plot

X, y = make_moons(60, noise=0.3, random_state=1)
PLANE, LABELS = make_moons(60, noise=0.2, random_state=1)
TARGETS = PLANE[:, 1]


def test_path_is_sorted_by_C_including_hard_margin(ax):
    path = svmsolve.path(X, y, [np.inf, 0.1, 10], kernel="rbf", gamma=5.0, validation=(X + 0.1, y))
    assert plot.path(path, ax=ax) is ax
    ax.figure.draw_without_rendering()
    order = [1, 2, 0]
    training, validation = ax.lines
    assert list(training.get_ydata()) == [path.train_errors[index] for index in order]
    assert list(validation.get_ydata()) == [path.validation_errors[index] for index in order]
    assert list(ax.figure.axes[1].lines[0].get_ydata()) == [path[index].margin_width for index in order]
    assert {label.get_text() for label in ax.get_xticklabels()} == {"0.1", "10", "∞"}


def test_path_plots_zone_counts_below_errors_or_alone(ax):
    plt.switch_backend("agg")
    path = svmsolve.path(X, y, [10, 0.1, 1])
    bottom_ax = plot.path(path).figure.axes[1]
    plt.close(bottom_ax.figure)
    margins = np.array([(2 * y - 1) * (X @ path[index].w + path[index].b) for index in (1, 2, 0)]).round(8)
    expected = [margins > 1, margins == 1, (margins > 0) & (margins < 1), margins < 0]
    for counts_ax in (bottom_ax, plot.path(path, zones=True, ax=ax)):
        for zone, is_member in zip(Zone, expected, strict=True):
            line = find_artist(counts_ax, f"zone-{zone.value}")
            np.testing.assert_array_equal(line.get_data(), [[0.1, 1, 10], is_member.sum(axis=1)])
    with pytest.raises(InputError, match="zones=True and weights=True are mutually exclusive"):
        plot.path(path, zones=True, weights=True)


def test_path_accepts_single_model_with_infinite_margin_width(ax):
    plot.path(svmsolve.path(np.zeros((4, 2)), [0, 0, 0, 1], [1.0]), ax=ax).figure.draw_without_rendering()
    assert get_legend_labels(ax) == ["training error", "margin width (right axis)"]


@pytest.mark.parametrize(
    ("y", "options", "right", "scale"),
    [
        (TARGETS, {"task": "regression", "Cs": [10, 0.1, 1]}, None, "log"),
        (TARGETS, {"task": "regression", "Cs": [10, 0.1, 1], "nu": 0.5}, "epsilon", "log"),
        (TARGETS, {"task": "regression", "nus": [1, 0.2, 0.6]}, "epsilon", "linear"),
        (None, {"task": "one_class", "nus": [0.9, 0.01, 0.1]}, "rho", "log"),
        (LABELS, {"nus": [0.7, 0.3, 0.5]}, "margin_width", "linear"),
    ],
)
@pytest.mark.sampled(1)
def test_path_is_sorted_for_every_task(ax, y, options, right, scale):
    path = svmsolve.path(PLANE, y, kernel="rbf", validation=(PLANE + 0.1, y), **options)
    plot.path(path, ax=ax).figure.draw_without_rendering()
    order = [1, 2, 0]
    values = sorted(options.get("Cs") or options["nus"])
    for line, errors in zip(ax.lines, [path.train_errors, path.validation_errors], strict=True):
        assert_allclose(line.get_data(), [values, np.array(errors)[order]])
    twin_values = [list(other.lines[0].get_ydata()) for other in ax.figure.axes[1:]]
    assert twin_values == ([[getattr(path[index], right) for index in order]] if right else [])
    assert (ax.get_xlabel(), ax.get_xscale()) == ("C" if "Cs" in options else "ν", scale)
    assert ("%" in ax.get_yticklabels()[1].get_text()) == (options.get("task") != "regression")


def test_path_weights_label_first_nonzero_features(ax):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(400, 10)), columns=[f"${letter}$" for letter in "abcdefghij"])
    X["zero"] = 0.0
    y = X["$d$"] * 9 - X["$b$"] * 3 + rng.normal(size=400)
    Cs = [10, 1e-6, 3e-4, 1e-3]
    path = svmsolve.path(X, y, Cs, task="regression", penalty="l1", loss="squared_hinge")
    plot.path(path, weights=True, ax=ax).figure.draw_without_rendering()
    assert (get_legend_labels(ax)[:2], get_legend_labels(ax)[-1]) == (["$d$", "$b$"], "4 more")
    line = next(line for line in ax.lines if line.get_label() == "$d$")
    assert_allclose(line.get_xydata(), [(Cs[index], path[index].w[3]) for index in (1, 2, 3, 0)])
    assert [label.get_text() for label in ax.child_axes[0].get_xticklabels()] == ["10", "2", "1", "0"]


def test_path_weights_reject_nonlinear_kernel(ax):
    with pytest.raises(InputError, match="weights=True requires kernel='linear'"):
        plot.path(svmsolve.path(PLANE, LABELS, [1], kernel="rbf"), weights=True, ax=ax)


def test_compare_ends_lines_at_final_gap_and_lists_failures(ax):
    comparison = svmsolve.compare(X, y, kernel="rbf", solvers=["smo", "primal"], smooth_powers=[1])
    assert plot.compare(comparison, ax=ax) is ax
    ax.figure.draw_without_rendering()
    for line, fit in zip(ax.lines, (comparison.solutions | comparison.smoothed).values(), strict=False):
        np.testing.assert_allclose(line.get_xydata()[-1], [fit.seconds, fit.gap], atol=1e-15)
    assert get_legend_labels(ax) == ["smo", "smooth_hinge p=1", "tol = 0.0001", "primal (failed)"]


@pytest.mark.parametrize(
    ("y", "options"),
    [(TARGETS, {"task": "regression"}), (None, {"task": "one_class"}), (LABELS, {"nu": 0.5})],
)
def test_compare_supports_every_task(ax, y, options):
    comparison = svmsolve.compare(PLANE, y, kernel="rbf", solvers=["smo", "dual"], tol=1e-4, **options)
    assert get_legend_labels(plot.compare(comparison, ax=ax)) == ["smo", "dual", "tol = 0.0001"]


def test_losses_match_rennie_figure(ax):
    lines = plot.losses(squared=True, ax=ax).lines[:4]
    at_zero = [np.interp(0, *line.get_data()) for line in lines]
    np.testing.assert_allclose(at_zero, [1, 3 / 4, 1 / 2, 1])
    assert len({line.get_linestyle() for line in lines}) == 4


@pytest.mark.parametrize("epsilon", [None, 0, 2])
def test_regression_losses_match_formulas(ax, epsilon):
    hinge, smooth, squared = plot.losses([1], squared=True, task="regression", epsilon=epsilon, ax=ax).lines[
        :3
    ]
    slack = np.maximum(abs(hinge.get_xdata()) - (0.5 if epsilon is None else epsilon), 0)
    assert_allclose(hinge.get_ydata(), slack, atol=1e-12)
    assert_allclose(smooth.get_ydata(), np.where(slack < 1, slack**2 / 2, slack - 0.5), atol=1e-12)
    assert_allclose(squared.get_ydata(), slack**2, atol=1e-12)
    assert get_legend_labels(ax) == [
        "ε-insensitive",
        "smooth ε-insensitive, power 1",
        "squared ε-insensitive",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "one_class"}, "has no loss option"),
        ({"task": "regress"}, "task must be"),
        ({"epsilon": 0.1}, "needs task='regression'"),
        ({"task": "regression", "epsilon": -1}, "must not be negative"),
    ],
)
def test_losses_rejects_invalid_options(ax, options, message):
    with pytest.raises(InputError, match=message):
        plot.losses(ax=ax, **options)


@pytest.mark.parametrize(
    ("plot_function", "argument"),
    [(plot.path, [1]), (plot.compare, {}), (plot.losses, 3), (plot.losses, [-1])],
)
def test_charts_reject_invalid_input(ax, plot_function, argument):
    with pytest.raises(InputError):
        plot_function(argument, ax=ax)
