"""Styles and Axes helpers that all plots share."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.layout_engine import PlaceHolderLayoutEngine
from matplotlib.legend import Legend
from matplotlib.lines import Line2D

from svmsolve.compute.arrays import Floats
from svmsolve.errors import InputError

FIGURE_SIZE = (8.0, 4.8)  # inches; a slide's aspect ratio, with space for a legend at the side
TICK_LABEL_WIDTH = 20  # points
NARROW_WIDTH = 220  # points; narrower axes get smaller and shorter text
# The colorblind-safe Okabe-Ito palette. Markers and line styles encode the same information.
BLUE = "#0072B2"
VERMILION = "#D55E00"
GREEN = "#009E73"
COLORS = (BLUE, VERMILION, GREEN, "#CC79A7", "#E69F00", "#56B4E9")
LINESTYLES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
BLACK = "0.1"
GRAY = "0.4"
SHADE = "0.93"
BOUNDARY: dict[str, Any] = {"color": BLACK, "linewidth": 1.8, "linestyle": "-"}  # also a regression curve
MARGIN: dict[str, Any] = {"color": BLACK, "linewidth": 1.0, "linestyle": "--"}  # also a tube edge
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}  # a column named "$x$" is not mathtext

type LegendEntry = tuple[Any, str]  # a handle, or a tuple of handles to overlay, and its label


class View(NamedTuple):
    """A drawn model, to which row markers and captions are then added."""

    positions: Floats  # data coordinates of the shown rows
    legend_entries: list[LegendEntry]
    notes: list[str]


def cycle_line_styles(*, markers: bool = True) -> Iterator[dict[str, Any]]:
    for color, linestyle, marker in zip(cycle(COLORS), cycle(LINESTYLES), cycle(MARKERS)):
        yield {"color": color, "linestyle": linestyle, "marker": marker if markers else "", "markersize": 5}


def resolve_feature_names(
    names: Sequence[str] | None, default: tuple[str, ...] | None, count: int
) -> tuple[str, ...] | None:
    if names is None:
        return default
    if np.ndim(names) != 1 or len(names) != count:
        raise InputError(f"feature_names must have one name for each of the {count} features, got {names!r}")
    return tuple(map(str, names))


def make_entry(style: dict[str, Any], label: str) -> LegendEntry:
    return Line2D([], [], **style), label


def draw_line(ax: Axes, x: Any, y: Any, label: str, style: dict[str, Any]) -> LegendEntry:
    return ax.plot(x, y, label=label, **style)[0], label


def format_loss_name(name: str) -> str:
    return name.replace("epsilon_", "ε-").replace("_", " ")


def create_figure(size: tuple[float, float] = FIGURE_SIZE) -> Figure:
    import matplotlib.pyplot as plt  # deferred: pyplot starts a backend and retains every figure

    return plt.figure(figsize=size, layout="constrained")


def ensure_axes(ax: Axes | None) -> Axes:
    if ax is None:
        return create_figure().add_subplot()
    if not isinstance(ax, Axes):
        raise InputError(f"ax must be a single matplotlib Axes, got {type(ax).__name__}")
    return ax


def set_axis_labels(ax: Axes, xlabel: str, ylabel: str) -> None:
    ax.set_xlabel(xlabel, **LITERAL)
    ax.set_ylabel(ylabel, **LITERAL)


def is_panel(ax: Axes) -> bool:
    """Whether `ax` is in a grid of several subplots."""
    grid = ax.get_gridspec()
    return grid is not None and grid.nrows * grid.ncols > 1


def get_figure_width(figure: Figure | SubFigure) -> float:
    """Return the width in points."""
    return 72 * figure.bbox.width / figure.dpi


def get_axes_width(ax: Axes) -> float:
    """Return the width in points of the grid cell, minus the tick labels. It is independent of the layout."""
    cell = ax.get_subplotspec()
    if cell is None:
        return 72 * ax.bbox.width / ax.figure.dpi
    fraction = len(cell.colspan) / cell.get_gridspec().ncols
    return max(fraction * get_figure_width(ax.figure) - TICK_LABEL_WIDTH, TICK_LABEL_WIDTH)


def is_narrow(ax: Axes) -> bool:
    return get_axes_width(ax) < NARROW_WIDTH


def has_layout_engine(ax: Axes) -> bool:
    # `tight_layout` leaves a placeholder engine, which does nothing.
    return not isinstance(ax.figure.figure.get_layout_engine(), PlaceHolderLayoutEngine | None)


def add_legend(ax: Axes, entries: Sequence[LegendEntry], *, loc: str = "best", outside: bool = False) -> None:
    """`outside` puts the legend to the right of the axes, which needs a layout pass to make space."""
    style: dict[str, Any] = {"loc": loc, "edgecolor": "none"}
    if outside:
        style = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "frameon": False, "labelspacing": 0.8}
    create_legend(ax, entries, handlelength=2.8, **style)


def create_legend(parent: Axes | Figure | SubFigure, entries: Sequence[LegendEntry], **style: Any) -> Legend:
    handles, labels = zip(*entries, strict=True)
    # The labels are set afterward, because `legend` may drop those that start with "_".
    legend = parent.legend(handles, [""] * len(labels), fontsize="small", **style)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **LITERAL)
    return legend


def add_note(ax: Axes, note: str) -> None:
    """Write `note` below the x-axis label."""
    offset: dict[str, Any] = {"xycoords": ax.xaxis.label, "xytext": (0, -4), "textcoords": "offset points"}
    ax.annotate(note, (0.5, 0), ha="center", va="top", size="small", color=GRAY, **offset, **LITERAL)
