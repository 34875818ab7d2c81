"""`plot.path`: errors, zone counts or weights against C or ν."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, PercentFormatter

from svmsolve.compute.arrays import Floats, Indices
from svmsolve.errors import InputError
from svmsolve.model_selection.paths import Path
from svmsolve.plot import axes
from svmsolve.plot.axes import LegendEntry, add_legend, cycle_line_styles, draw_line, has_layout_engine
from svmsolve.plot.markers import format_zone
from svmsolve.problem import checks
from svmsolve.results.solution import Solution

MAX_TICKS = 9  # more labels would overlap
MAX_TICK_CHARS = 6  # longer labels would overlap
HARD_MARGIN_FACTOR = 10.0  # C = ∞ is drawn at this multiple of the largest finite C
HEADROOM = 1.3  # leaves the top of the axes to the legend
STACKED_SIZE = (axes.FIGURE_SIZE[0] + 1, 6.0)  # inches, for the errors above the zone counts
MAX_LINEAR_ROWS = 100  # with more rows, zone 1 would flatten the other counts on a linear axis
COUNT_LINTHRESH = 10  # the count axis is linear up to here, so that it includes 0
MAX_WEIGHT_LINES = 300  # more would form a solid band, and render slowly
UNLABELED_STYLE: dict[str, Any] = {"color": "0.75", "linewidth": 0.7, "zorder": 1}
TWIN_STYLE = {"color": axes.GRAY, "linestyle": ":", "marker": "D", "markersize": 5, "fillstyle": "none"}


def path(
    path: Path,
    *,
    zones: bool = False,
    weights: bool = False,
    feature_names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a result of `svmsolve.path` against C or ν: errors, support vectors, and the margin width, ε or ρ.

    Without `ax`, a second subplot shows the row count of each zone. `zones=True` plots only those counts, and
    `weights=True` each feature's weight. `feature_names` defaults to the data frame's column names.
    """
    if not isinstance(path, Path):
        raise InputError(f"path must be the result of svmsolve.path, got {type(path).__name__}")
    values = np.array([getattr(fit, path.parameter) for fit in path])
    order = np.argsort(values, kind="stable")
    values = values[order]
    fits = [path[index] for index in order.tolist()]
    finite = values[np.isfinite(values)]
    x = np.minimum(values, HARD_MARGIN_FACTOR * finite.max() if len(finite) else 1.0)
    names = axes.resolve_feature_names(feature_names, fits[0].columns, fits[0].n_features)
    if checks.validate_bool("weights", weights) and (kernel := fits[0].form.kernel.name) != "linear":
        raise InputError(f"weights=True requires kernel='linear', but the path has kernel={kernel!r}")
    if checks.validate_bool("zones", zones) and weights:
        raise InputError("zones=True and weights=True are mutually exclusive; plot each on its own ax")

    if ax is None and not zones and not weights:
        ax, bottom_ax = axes.create_figure(STACKED_SIZE).subplots(2, sharex=True, height_ratios=(3, 2))
        _draw_zone_counts(bottom_ax, x, fits)
    else:
        ax = bottom_ax = axes.ensure_axes(ax)
    bottom_ax.set_xlabel("C" if path.parameter == "C" else "ν", **axes.LITERAL)
    if path.parameter == "C" or _compute_min_spacing(np.log(x)) > _compute_min_spacing(x):
        ax.set_xscale("log")
    if weights:
        weight_matrix = np.column_stack([fit.w for fit in fits])
        _draw_weights(ax, x, weight_matrix, names)
        _set_ticks(ax, x, values, np.count_nonzero(weight_matrix, axis=0), "weights in use")
        return ax
    if zones:
        _draw_zone_counts(ax, x, fits)
    else:
        entries = _draw_errors(ax, x, path, order) + _draw_twin_axis(ax, x, fits)
        add_legend(ax, entries, loc="upper right" if path.parameter == "C" else "upper left")
    _set_ticks(ax, x, values, np.array([fit.n_support for fit in fits]), "support vectors")
    return ax


def _draw_errors(ax: Axes, x: Floats, path: Path, order: Indices) -> list[LegendEntry]:
    metric = "outliers" if path[0].task == "one_class" else "error"
    curves = {f"training {metric}": np.array(path.train_errors)[order]}
    if path.validation_errors is not None:
        curves[f"validation {metric}"] = np.array(path.validation_errors)[order]
    entries = [
        draw_line(ax, x, errors, label, style)
        for (label, errors), style in zip(curves.items(), cycle_line_styles(), strict=False)
    ]
    ax.set_ylim(0, HEADROOM * max(errors.max() for errors in curves.values()) or None)
    if path[0].task == "regression":
        ax.set_ylabel("root mean square residual")
    else:
        ax.set_ylabel(metric)
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    return entries


def _draw_twin_axis(ax: Axes, x: Floats, fits: Sequence[Solution]) -> list[LegendEntry]:
    """Plot a classifier's margin width, or the ε or ρ of another ν model, on a second y-axis."""
    if fits[0].task != "classification" and fits[0].nu is None:
        return []
    twin: Any = ax.twinx()
    if fits[0].task == "classification":
        widths = np.array([fit.margin_width for fit in fits])
        entry = draw_line(twin, x, widths, "margin width (right axis)", TWIN_STYLE)
        twin.set_ylabel("margin width 2/‖w‖")
        if np.isfinite(widths).any():
            twin.set_yscale("log")
            twin.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            twin.yaxis.set_major_formatter("{x:g}")
            twin.yaxis.set_minor_locator(NullLocator())
    else:  # ε and ρ can be 0, so their axis is linear
        symbol = "ε" if fits[0].task == "regression" else "ρ"
        values = np.array([fit.margin_parameter for fit in fits])
        entry = draw_line(twin, x, values, f"{symbol} (right axis)", TWIN_STYLE)
        twin.set_ylabel(symbol)
        twin.set_ylim(min(0.0, values.min()), HEADROOM * max(0.0, values.max()) or None)
    return [entry]


def _draw_zone_counts(ax: Axes, x: Floats, fits: Sequence[Solution]) -> None:
    counts_by_fit = [fit.zone_counts for fit in fits]
    entries = []
    for zone, style in zip(counts_by_fit[0], cycle_line_styles(), strict=False):
        y = np.array([counts[zone] for counts in counts_by_fit])
        entries.append(
            (ax.plot(x, y, gid=f"zone-{zone.value}", clip_on=False, **style)[0], format_zone(zone))
        )
    if fits[0].n_rows > MAX_LINEAR_ROWS:
        ax.set_yscale("symlog", linthresh=COUNT_LINTHRESH)
        ax.yaxis.set_major_formatter("{x:,.0f}")
        ax.yaxis.set_minor_locator(NullLocator())
    else:
        ax.yaxis.set_major_locator(MaxNLocator(nbins="auto", integer=True, steps=[1, 2, 5, 10]))
    ax.set(ylim=(0, fits[0].n_rows), ylabel="rows")
    add_legend(ax, entries, outside=has_layout_engine(ax))


def _draw_weights(ax: Axes, x: Floats, weights: Floats, names: Sequence[str] | None) -> None:
    """Plot `weights` (features × fits). Label the first to become nonzero, with ties broken by magnitude."""
    active = np.flatnonzero(weights.any(axis=1))
    first_nonzero = (weights[active] != 0).argmax(axis=1)
    ranked = active[np.lexsort((-abs(weights[active]).max(axis=1), first_nonzero))]
    labeled, unlabeled = np.split(ranked, [len(axes.COLORS)])
    ax.axhline(0, color=axes.BLACK, linewidth=0.8)
    ax.set_ylabel("weight")
    entries = [
        draw_line(ax, x, weights[column], f"column {column}" if names is None else names[column], style)
        for column, style in zip(labeled, cycle_line_styles(markers=False), strict=False)
    ]
    if len(unlabeled):
        lines = ax.plot(x, weights[unlabeled[:MAX_WEIGHT_LINES]].T, **UNLABELED_STYLE)
        prefix = "" if len(lines) == len(unlabeled) else f"{len(lines)} of "
        entries.append((lines[0], f"{prefix}{len(unlabeled):,} more"))
    if entries:
        add_legend(ax, entries, outside=has_layout_engine(ax))


def _compute_min_spacing(x: Floats) -> float:
    """Return the smallest distance between distinct values, as a fraction of their range."""
    distinct = np.unique(x)
    return float(np.diff(distinct).min() / np.ptp(distinct)) if len(distinct) > 1 else 1.0


def _set_ticks(ax: Axes, x: Floats, values: Floats, counts: Indices, count_label: str) -> None:
    """Label the bottom axis with the parameter's `values`, and the top axis with `counts`."""
    # Step from the right, so that C = ∞ always has a tick.
    indices = np.arange(len(values))[:: -(1 + (len(values) - 1) // MAX_TICKS)]
    ax.set_xticks(x[indices], _format_ticks(values[indices]))
    top = ax.secondary_xaxis("top")
    top.set_ticks(x[indices], [f"{count:,}" for count in counts[indices]])
    top.set_xlabel(count_label)
    for axis in (ax.xaxis, top.xaxis):
        axis.set_minor_locator(NullLocator())


def _format_ticks(values: Floats) -> list[str]:
    """Use 4 significant digits, or 2 if the labels are long and stay distinct."""
    labels = [f"{float(f'{value:.4g}'):g}" for value in values]  # 10000, not 1e+04
    rounded = [f"{float(f'{value:.2g}'):g}" for value in values]
    if max(map(len, labels)) > MAX_TICK_CHARS and len(set(rounded)) == len(set(labels)):
        labels = rounded
    return [label.replace("inf", "∞") for label in labels]
