"""Each row's margin, residual or score against its dual variable, for any number of features."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from svmsolve.certificate.zones import OneClassZone, TubeZone, Zone
from svmsolve.compute.arrays import Floats, Indices
from svmsolve.plot.axes import BOUNDARY, LITERAL, MARGIN, SHADE, View, is_narrow, make_entry, set_axis_labels
from svmsolve.results.solution import Solution

MARGIN_LINTHRESH = 2.0  # the margin axis is linear within ± this, where the zones meet
LINSCALE = 1.5  # length of the linear part of a symlog axis, in decades
SYMLOG_RATIO = 3.0  # of max |x| to linthresh; above it, a linear axis would compress the zones
LINEAR_QUANTILE = 0.9  # fraction of the residuals or scores that lie within linthresh
SUBDECADE_TICK_RATIO = 50  # of max |x| to linthresh; below it, there are ticks between the powers of ten
MAX_TAIL_TICKS = 4  # on each side; more would overlap
MAX_HORIZONTAL_TICK_CHARS = 4  # longer tick labels would overlap, and are rotated
PADDING = 0.05  # fraction of the axis, at each end
MIN_LABEL_WIDTH = 0.07  # fraction of the axis that a zone needs to fit its number
FULL_LABEL_WIDTH = 0.2  # and to fit the word "zone" too
DARK_SHADE = "0.84"


def draw_dual_view(ax: Axes, fit: Solution, shown: Indices, has_alpha: bool) -> View:
    """If `has_alpha` is False, the y-axis is the row index."""
    dual_variable, symbol = (fit.beta, "β") if fit.task == "regression" else (fit.alpha, "α")
    y, ylabel = (dual_variable[shown], f"dual variable {symbol}") if has_alpha else (shown, "row")
    if fit.task == "classification":
        set_axis_labels(ax, "margin m = y f(x)", ylabel)
        return draw_margin_zones(ax, np.column_stack([fit.margins[shown], y]))
    if fit.task == "regression":
        set_axis_labels(ax, "residual y − f(x)", ylabel)
        return _draw_tube_zones(ax, fit, np.column_stack([fit.residuals[shown], y]))
    set_axis_labels(ax, "score f(x)", ylabel)
    return _draw_one_class_zones(ax, fit, np.column_stack([fit.scores[shown], y]))


def draw_margin_zones(ax: Axes, positions: Floats) -> View:
    """Shade and label the zones. The first column of `positions` is the margin."""
    notes = _set_limits(ax, positions, (-1.0, MARGIN_LINTHRESH), MARGIN_LINTHRESH, "margin")
    left, right = ax.get_xlim()
    ax.axvspan(left, 0, color=DARK_SHADE, linewidth=0, zorder=0)
    ax.axvspan(0, 1, color=SHADE, linewidth=0, zorder=0)
    ax.axvline(0, **BOUNDARY)
    ax.axvline(1, **MARGIN)
    _add_zone_label(ax, f"zone {Zone.OUTSIDE}", 1, right)
    _add_zone_label(ax, f"{Zone.ON_MARGIN}", 1, 1)
    _add_zone_label(ax, f"{Zone.INSIDE}", 0, 1)
    _add_zone_label(ax, f"zone {Zone.MISCLASSIFIED}", left, 0)
    entries = [make_entry(BOUNDARY, "boundary, m = 0"), make_entry(MARGIN, "margin, m = 1")]
    return View(positions, entries, notes)


def _draw_tube_zones(ax: Axes, fit: Solution, positions: Floats) -> View:
    epsilon = fit.epsilon
    assert epsilon is not None
    linthresh = _choose_linthresh(positions[:, 0], max(epsilon, fit.zone_tolerance))
    half_span = max(1.5 * epsilon, linthresh / 4)  # shows part of every zone, even an empty one
    notes = _set_limits(ax, positions, (-half_span, half_span), linthresh, "residual")
    left, right = ax.get_xlim()
    ax.axvspan(-epsilon, epsilon, color=SHADE, linewidth=0, zorder=0)
    for edge in (-epsilon, epsilon):
        ax.axvline(edge, **MARGIN)
    tube_width = _to_axes_fraction(ax, epsilon) - _to_axes_fraction(ax, -epsilon)
    if tube_width >= MIN_LABEL_WIDTH:
        prefix = "zone " if tube_width >= FULL_LABEL_WIDTH else ""
        _add_zone_label(ax, f"{prefix}{TubeZone.IN_TUBE}", -epsilon, epsilon)
    _add_zone_label(ax, f"zone {TubeZone.ABOVE}", epsilon, right)
    _add_zone_label(ax, f"zone {TubeZone.BELOW}", left, -epsilon)
    return View(positions, [make_entry(MARGIN, "edges of the tube, ±ε")], notes)


def _draw_one_class_zones(ax: Axes, fit: Solution, positions: Floats) -> View:
    if fit.degenerate:
        _set_limits(ax, positions, (-1.0, 1.0), 1.0, "score")
        note = "no boundary: the rows surround the origin, so every point has the score 0"
        return View(positions, [], [note])
    linthresh = _choose_linthresh(positions[:, 0], fit.zone_tolerance)
    notes = _set_limits(ax, positions, (-linthresh / 4, linthresh / 4), linthresh, "score")
    left, right = ax.get_xlim()
    ax.axvspan(0, right, color=SHADE, linewidth=0, zorder=0)
    ax.axvline(0, **BOUNDARY)
    _add_zone_label(ax, f"zone {OneClassZone.INLIER}", 0, right)
    _add_zone_label(ax, f"{OneClassZone.ON_BOUNDARY}", 0, 0)
    _add_zone_label(ax, f"zone {OneClassZone.OUTLIER}", left, 0)
    return View(positions, [make_entry(BOUNDARY, "boundary, f(x) = 0")], notes)


def _choose_linthresh(values: Floats, minimum: float) -> float:
    """Round a quantile of |values| up to 1, 2 or 5 times a power of ten. The values have arbitrary units."""
    quantile = max(float(np.quantile(abs(values), LINEAR_QUANTILE)), minimum) or 1.0
    decade = 10.0 ** math.floor(math.log10(quantile))
    return next((step * decade for step in (1, 2, 5) if step * decade >= quantile), 10 * decade)


def _set_limits(
    ax: Axes, positions: Floats, min_xlim: tuple[float, float], linthresh: float, quantity: str
) -> list[str]:
    """Set limits that include `positions` and `min_xlim`. Return a note if the x-axis becomes symlog."""
    x, y = positions.T
    xlim = np.array([min(x.min(), min_xlim[0]), max(x.max(), min_xlim[1])])
    notes = []
    max_abs = float(abs(xlim).max())
    if max_abs > SYMLOG_RATIO * linthresh:
        _set_symlog_scale(ax, linthresh, max_abs)
        notes.append(f"the {quantity} axis is logarithmic beyond ±{linthresh:g}")
    scale = ax.xaxis.get_transform()
    scaled_xlim = scale.transform(xlim)
    left, right = scale.inverted().transform(scaled_xlim + PADDING * np.ptp(scaled_xlim) * np.array([-1, 1]))
    bottom = min(y.min(), 0.0)
    height = max(y.max(), 0.0) - bottom or 1.0
    top = bottom + (1 + 3 * PADDING) * height  # the zone labels go above the markers
    ax.set(xlim=(left, right), ylim=(bottom - PADDING * height, top))
    return notes


def _set_symlog_scale(ax: Axes, linthresh: float, max_abs: float) -> None:
    ax.set_xscale("symlog", linthresh=linthresh, linscale=LINSCALE)
    decades = 10.0 ** np.arange(math.floor(math.log10(linthresh)), math.ceil(math.log10(max_abs)) + 1)
    tail = decades[decades >= 2 * linthresh]
    if max_abs < SUBDECADE_TICK_RATIO * linthresh:
        tail = np.outer(decades, [1, 2, 5]).ravel()
        tail = tail[(tail >= 2 * linthresh) & (tail <= 2 * max_abs)]
    positive_ticks = np.array([linthresh / 2, linthresh, *tail[:: 1 + (len(tail) - 1) // MAX_TAIL_TICKS]])
    if is_narrow(ax):
        positive_ticks = positive_ticks[1::2]
    ticks = [*-positive_ticks[::-1], 0, *positive_ticks]
    ax.set_xticks(ticks, [f"{tick:g}".replace("-", "−") for tick in ticks])
    ax.xaxis.set_minor_locator(NullLocator())
    if max(len(f"{tick:g}") for tick in positive_ticks) > MAX_HORIZONTAL_TICK_CHARS or is_narrow(ax):
        ax.tick_params(axis="x", labelrotation=90)


def _to_axes_fraction(ax: Axes, x: float) -> float:
    left, scaled_x, right = ax.xaxis.get_transform().transform(np.insert(ax.get_xlim(), 1, x))
    return float((scaled_x - left) / (right - left))


def _add_zone_label(ax: Axes, label: str, start: float, stop: float) -> None:
    center = (_to_axes_fraction(ax, start) + _to_axes_fraction(ax, stop)) / 2
    box = {"boxstyle": "round", "facecolor": "white", "edgecolor": "none"}
    style: dict[str, Any] = {"ha": "center", "va": "center", "bbox": box, **LITERAL}
    if is_narrow(ax):
        label = label.removeprefix("zone ")
        style |= {"size": "x-small", "bbox": box | {"pad": 0.1}}
    ax.text(center, 0.95, label, transform=ax.transAxes, **style)
