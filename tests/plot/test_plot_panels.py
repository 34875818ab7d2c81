"""Several zone plots in one figure."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from plot_helpers import assert_readable, get_notes
from sklearn.datasets import make_moons

import svmsolve
from svmsolve import plot

X, y = make_moons(60, noise=0.3, random_state=1)
WIDE = np.column_stack([X, X**2])


def draw_panels(figure, rows=X, labels=y, shape=(1, 3), model=svmsolve.SVC, **options):
    panels = figure.subplots(*shape, squeeze=False).ravel()
    for ax, C in zip(panels, [0.01, 1, 100, 1e4], strict=False):
        plot.zones(model(C=C, **options).fit(rows, labels), rows, labels, ax=ax)
    return panels


def get_shared_legend_labels(figure):
    (legend,) = figure.legends
    return [text.get_text() for text in legend.get_texts()]


@pytest.mark.parametrize(
    "case",
    [
        {"kernel": "linear"},
        {"rows": X * [1000, 1]},
        {"rows": X[:, :1]},
        {"rows": WIDE, "kernel": "linear"},
        {"labels": y + (X[:, 0] > 1)},
        {"rows": WIDE, "labels": y + (X[:, 0] > 1)},
        {"rows": X[:, :1], "labels": X[:, 1], "model": svmsolve.SVR},
    ],
)
@pytest.mark.extended
def test_row_of_panels_has_one_legend_and_no_overlapping_text(case):
    figure = Figure()
    panels = draw_panels(figure, **case)
    assert_readable(figure)
    assert not any(ax.get_legend() for ax in panels)
    assert len(set(get_shared_legend_labels(figure))) == len(get_shared_legend_labels(figure))
    assert min(ax.bbox.width for ax in panels) > 0.19 * figure.bbox.width


@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (2, 2)])
@pytest.mark.parametrize("layout", [None, "constrained"])
@pytest.mark.sampled(1)
def test_other_grids_are_readable(shape, layout):
    figure = Figure(figsize=(8, 7), layout=layout)
    draw_panels(figure, shape=shape)
    assert_readable(figure)


@pytest.mark.filterwarnings("error")
@pytest.mark.extended
def test_caller_can_adjust_layout_afterward():
    figure = Figure(figsize=(12, 4))
    figure.supxlabel("user label")
    panels = draw_panels(figure, WIDE)
    figure.tight_layout()
    assert_readable(figure)
    assert figure.get_supxlabel().strip() == "user label"
    figure.subplots_adjust(left=0.3)
    figure.draw_without_rendering()
    assert panels[0].get_position().x0 == pytest.approx(0.3)


def test_legend_is_shared_and_counts_are_per_panel():
    figure = Figure()
    labels = np.array([r"$\nosuch$", "_y"])[y]
    first, second = figure.subplots(1, 2)
    for ax, kernel in [(first, "linear"), (second, "rbf")]:
        fit = svmsolve.solve(X, labels, kernel=kernel)
        plot.zones(fit, X, labels, ax=ax)
        assert f"{np.sum(fit.predict(X) != labels)} misclassified" in get_notes(ax)
    assert {"slack, ξ/‖w‖ long", "slack, to its margin", r"class $\nosuch$"} < set(
        get_shared_legend_labels(figure)
    )
    assert_readable(figure)
