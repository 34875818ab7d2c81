"""A model on one or two feature axes: its boundary and margins or its tube, and the slack segments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.contour import QuadContourSet
from scipy.spatial import KDTree

from svmsolve.certificate.zones import TubeZone, Zone
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.plot.axes import (
    BOUNDARY,
    GRAY,
    LITERAL,
    MARGIN,
    SHADE,
    View,
    get_axes_width,
    is_panel,
    make_entry,
)
from svmsolve.plot.markers import get_line_zorder
from svmsolve.results.solution import Solution

LINE_PADDING = 0.04  # fraction of the feature's range, on each side
LINE_GRID_SIZE = 600  # about one node per pixel
PLANE_PADDING = 0.08  # fraction of each feature's range, on each side
MAX_RANGE_RATIO = 4.0  # if the two ranges differ by more, equal scales would make the axes too thin
MIN_ASPECT = 1.3  # width / height to which an equal-scale view is widened, to fill the figure
MAX_PANEL_ASPECT = 1.1  # a panel's view is nearly square, to fit both a row and a column of panels
TICK_SPACING = 30  # points; fits a four-digit label and a gap
MAX_TICK_BINS = 7  # more would crowd the y-axis
MAX_GRID_SIZE = 300  # nodes per side; about one per two pixels
MIN_GRID_SIZE = 80  # with fewer, contours look polygonal
GRID_KERNEL_BUDGET = 3e8  # kernel evaluations, a fraction of a second; many support vectors coarsen the grid
FLAT_TOLERANCE = 1e-9  # of the score scale; contours of scores with a smaller range would be rounding noise
CONTOUR_TOLERANCE = 0.05  # of the score scale; no segment ends at a contour point with a larger error
MAX_SEGMENTS = 300  # more would hide the markers
SLACK: dict[str, Any] = {"color": GRAY, "linewidth": 0.8}

# A strip plot has one horizontal line per class, at y = 0, 1, 2, ...
STRIP_BINS = 45  # along the x-axis; a bin is about as wide as a marker
STACK_STEP = 0.09  # about the height of a marker, with two strips
MAX_STACK_HEIGHT = 0.7  # leaves a gap below the next strip
STRIP_BOTTOM = -0.25
MAX_FULL_SIZE_LABELS = 12  # more strips get a small font
MAX_STRIP_LABELS = 30  # more would overlap


class Grid(NamedTuple):
    """A function's values on a mesh, in the argument order of `Axes.contour`."""

    x: Floats
    y: Floats
    values: Floats


def make_line_grid(ax: Axes, feature: Floats) -> Floats:
    """Set the x limits, and return the points at which to evaluate the model."""
    padding = LINE_PADDING * (np.ptp(feature) or abs(feature[0]) or 1.0)
    xlim = feature.min() - padding, feature.max() + padding
    ax.set_xlim(xlim)
    # A narrow kernel has extrema at the rows, which a uniform grid would miss.
    return np.union1d(np.linspace(*xlim, LINE_GRID_SIZE), feature)


def make_plane_grid(ax: Axes, points: Floats, cost_per_node: int) -> tuple[Floats, Floats]:
    """Set the limits, with equal scales if possible to preserve right angles. Return a mesh over them."""
    ranges = np.ptp(points, axis=0)
    ranges[ranges == 0] = ranges.max() or 1.0
    if ranges.max() <= MAX_RANGE_RATIO * ranges.min():
        if is_panel(ax):
            ranges[:] = np.maximum(ranges, ranges[::-1] / MAX_PANEL_ASPECT)
            ax.set_aspect("equal")
        else:
            ranges[0] = max(ranges[0], MIN_ASPECT * ranges[1])
            # With the east anchor, a layout engine measures the space for the legend correctly.
            ax.set_aspect("equal", anchor="E")
        # Automatic ticks depend on the size of the axes, so they would change after the layout pass.
        ax.locator_params(nbins=int(np.clip(get_axes_width(ax) // TICK_SPACING, 2, MAX_TICK_BINS)))
    center = (points.min(axis=0) + points.max(axis=0)) / 2
    half_ranges = (0.5 + PLANE_PADDING) * ranges
    lower, upper = center - half_ranges, center + half_ranges
    ax.set(xlim=(lower[0], upper[0]), ylim=(lower[1], upper[1]))
    size = int(np.clip(np.sqrt(GRID_KERNEL_BUDGET / max(1, cost_per_node)), MIN_GRID_SIZE, MAX_GRID_SIZE))
    x, y = np.meshgrid(*np.linspace(lower, upper, size).T)
    return x, y


def draw_strips(ax: Axes, labels: Sequence[str], *, headroom: float = 0.0) -> None:
    """Draw strip k at y = k. `headroom` is extra space at the top, as a fraction of the height."""
    strips = np.arange(len(labels))
    ax.hlines(strips, 0, 1, transform=ax.get_yaxis_transform(), color="0.7", linewidth=0.6, zorder=0.5)
    step = 1 + (len(labels) - 1) // MAX_STRIP_LABELS
    ax.set_yticks(strips[::step], labels[::step], **LITERAL)
    if len(labels) > MAX_FULL_SIZE_LABELS:
        ax.tick_params(axis="y", labelsize="x-small")
    ax.set_ylim(STRIP_BOTTOM, (1 + headroom) * len(labels))


def stack_points(ax: Axes, x: Floats, strips: Indices, has_slack: Array | None = None) -> Floats:
    """Return each row's position, with overlapping rows stacked above their strip.

    Rows with `has_slack` get distinct heights, so that their horizontal slack segments do not overlap.
    """
    scale = ax.xaxis.get_transform()
    left, right = scale.transform(np.array(ax.get_xlim()))
    bins = 1 + (STRIP_BINS * (scale.transform(x) - left) / (right - left)).astype(np.intp)
    if has_slack is not None:
        bins[has_slack] = 0
    stacks = strips * (STRIP_BINS + 2) + bins
    # Only bin 0 is sorted by x. In the other bins, sorted rows would form diagonal streaks.
    order = np.lexsort((x * (bins == 0), stacks))
    _, starts, sizes = np.unique(stacks[order], return_index=True, return_counts=True)
    ranks = np.arange(len(order)) - np.repeat(starts, sizes) + (bins[order] == 0)
    heights = np.empty(len(order))
    heights[order] = ranks * np.repeat(np.minimum(STACK_STEP, MAX_STACK_HEIGHT / sizes), sizes)
    return np.column_stack([x, strips + heights])


def draw_tube(ax: Axes, fit: Solution, shown: Indices, feature: Floats) -> View:
    epsilon = fit.epsilon
    assert epsilon is not None
    x = make_line_grid(ax, feature)
    prediction = fit.decision_function(x[:, None])
    zorder = get_line_zorder(len(shown))
    ax.fill_between(x, prediction - epsilon, prediction + epsilon, color=SHADE, linewidth=0, zorder=0)
    ax.plot(x, prediction, gid="prediction", zorder=zorder, **BOUNDARY)
    ax.plot(x, prediction + epsilon, gid="upper-edge", zorder=zorder, **MARGIN)
    ax.plot(x, prediction - epsilon, gid="lower-edge", zorder=zorder, **MARGIN)
    entries = [make_entry(BOUNDARY, "prediction f(x)"), make_entry(MARGIN, "edges of the tube, ±ε")]
    view = View(np.column_stack([feature, fit.targets[shown]]), entries, [])

    selected, slack_count = _select_segments(fit.zones[shown] > TubeZone.ON_EDGE)
    rows = shown[selected]
    ends = np.column_stack([feature[selected], fit.scores[rows] + epsilon * np.sign(fit.residuals[rows])])
    _draw_segments(ax, view, np.stack([view.positions[selected], ends], axis=1), slack_count, "slack ξ")
    return view


def draw_number_line(ax: Axes, fit: Solution, shown: Indices, feature: Floats) -> View:
    """Draw one feature as a plane in which the score does not depend on y."""
    x = make_line_grid(ax, feature)
    if fit.task == "one_class":
        draw_strips(ax, [""])
        strips = np.zeros(len(shown), np.intp)
    else:
        draw_strips(ax, [str(label) for label in fit.classes.tolist()])
        strips = fit.positive[shown].astype(np.intp)
    positions = stack_points(ax, feature, strips, fit.zones[shown] > Zone.ON_MARGIN)
    grid = Grid(*np.meshgrid(x, ax.get_ylim()), np.tile(fit.decision_function(x[:, None]), (2, 1)))
    return _draw_level_sets(ax, fit, shown, positions, grid)


def draw_plane(ax: Axes, fit: Solution, shown: Indices, points: Floats) -> View:
    x, y = make_plane_grid(ax, points, 1 if fit.form.kernel.name == "linear" else fit.n_support)
    scores = fit.decision_function(np.column_stack([x.ravel(), y.ravel()]))
    return _draw_level_sets(ax, fit, shown, points, Grid(x, y, scores.reshape(x.shape)))


def draw_contour(ax: Axes, grid: Grid, level: int, line_style: dict[str, Any], zorder: int) -> QuadContourSet:
    style: dict[str, Any] = {f"{name}s": [value] for name, value in line_style.items()}
    return ax.contour(*grid, [level], zorder=zorder, **style)


def _draw_level_sets(ax: Axes, fit: Solution, shown: Indices, positions: Floats, grid: Grid) -> View:
    """Draw the boundary, the margins and the slack segments."""
    if np.ptp(grid.values) <= FLAT_TOLERANCE * _get_score_scale(fit):
        return View(positions, [], [f"no boundary: every point has the score {grid.values.mean():.3g}"])
    view = View(positions, [make_entry(BOUNDARY, "boundary")], [])
    if fit.task == "one_class":
        levels, shaded_range = [0], [0.0, np.inf]
    else:
        levels, shaded_range = [-1, 0, 1], [-1.0, 1.0]
        view.legend_entries.append(make_entry(MARGIN, "margins"))
    ax.contourf(*grid, shaded_range, colors=[SHADE], zorder=0)
    contour_points = {}
    for level in levels:
        if grid.values.min() < level < grid.values.max():
            contour = draw_contour(
                ax, grid, level, MARGIN if level else BOUNDARY, get_line_zorder(len(shown))
            )
            contour.set_gid(f"score{level:+}")
            contour_points[level] = np.concatenate(contour.allsegs[0])
    if not len(contour_points.get(0, ())):
        view.notes.append("the boundary is out of view")
    _draw_slack(ax, view, fit, shown, contour_points)
    return view


def _get_score_scale(fit: Solution) -> float:
    """A classifier's margins are at ±1, but one-class scores grow with the row count, as ρ does."""
    return abs(fit.b) if fit.task == "one_class" else 1.0


def _draw_slack(ax: Axes, view: View, fit: Solution, shown: Indices, contours: dict[int, Floats]) -> None:
    selected, slack_count = _select_segments(fit.zones[shown] > Zone.ON_MARGIN)
    starts = view.positions[selected]
    rows = shown[selected]
    if fit.task == "one_class":
        target_name, target_scores = "the boundary", np.zeros(len(rows))
    else:
        target_name, target_scores = "its margin", np.where(fit.positive[rows], 1.0, -1.0)
    if fit.form.kernel.name == "linear":
        label = "slack, ξ/‖w‖ long"
        ends = starts.copy()
        ends[:, : fit.n_features] += np.outer(target_scores - fit.scores[rows], fit.w / (fit.w @ fit.w))
    else:
        label = f"slack, to {target_name}"
        ends = _project_onto_contours(fit, starts, target_scores, contours)
    segments = np.stack([starts, ends], axis=1)[np.isfinite(ends).all(axis=1)]
    if len(segments) and fit.n_features == 2 and ax.get_aspect() == "auto":
        view.notes.append(f"the axes differ in scale, so slack does not look perpendicular to {target_name}")
    _draw_segments(ax, view, segments, slack_count, label)


def _project_onto_contours(
    fit: Solution, starts: Floats, target_scores: Floats, contours: dict[int, Floats]
) -> Floats:
    """Return, for each row, the nearest visible point that has its target score, or NaN if there is none."""
    features = slice(fit.n_features)
    ends = np.full(starts.shape, np.nan)
    for level, contour in contours.items():
        mask = target_scores == level
        if len(contour) and mask.any():
            points = contour[:, features]
            nearest = starts[mask]
            nearest[:, features] = points[KDTree(points).query(nearest[:, features])[1]]
            errors = abs(fit.decision_function(nearest[:, features]) - level)
            nearest[errors > CONTOUR_TOLERANCE * _get_score_scale(fit)] = np.nan
            ends[mask] = nearest
    return ends


def _select_segments(has_slack: Array) -> tuple[Indices, int]:
    """Return up to MAX_SEGMENTS evenly spaced indices of rows with slack, and the count of all such rows."""
    indices = np.flatnonzero(has_slack)
    return indices[:: 1 + max(len(indices) - 1, 0) // MAX_SEGMENTS], len(indices)


def _draw_segments(ax: Axes, view: View, segments: Floats, slack_count: int, label: str) -> None:
    if len(segments):
        ax.add_collection(LineCollection(list(segments), gid="slack", zorder=1, **SLACK), autolim=False)
        view.legend_entries.append(make_entry(SLACK, label))
    if len(segments) < slack_count:
        view.notes.append(f"slack is drawn for {len(segments):,} rows")
