"""The title, legend, notes and layout of a zone plot, alone or as one of several panels."""

import math
import textwrap
from weakref import WeakKeyDictionary

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.font_manager import FontProperties
from matplotlib.legend import Legend
from matplotlib.lines import Line2D

from svmsolve.plot.axes import (
    LITERAL,
    LegendEntry,
    View,
    add_legend,
    add_note,
    create_legend,
    format_loss_name,
    get_axes_width,
    get_figure_width,
    has_layout_engine,
    is_narrow,
    is_panel,
)
from svmsolve.results.summary import SolveSummary

NBSP = "\N{NO-BREAK SPACE}"
SHARED_LEGEND_GID = "svmsolve-legend"
CHAR_WIDTH = 0.54  # average, relative to the font size
HANDLE_CHARS = 8  # width of a legend handle and its padding
TEXT_WIDTH_FRACTION = 0.72  # of a single plot's figure; the legend takes the rest
TITLE_PAD = 8  # points; clears a tick label at the top of the axes
LAYOUT_PAD = 0.6  # font sizes; below the default, to leave more space to the panels
LAYOUT_TOP = 0.94  # fraction of the figure height; leaves space for a later `suptitle`

_entries_by_panel: WeakKeyDictionary[Axes, list[LegendEntry]] = WeakKeyDictionary()


def join_phrases(phrases: list[str]) -> str:
    """Join with commas, so that wrapping breaks lines only between phrases."""
    return ", ".join(phrase.replace(" ", NBSP) for phrase in phrases)


def describe_problem(fit: SolveSummary) -> list[str]:
    """Return the phrases of the title."""
    kernel = fit.form.kernel
    phrases = [f"{kernel.name} kernel"]
    if kernel.name == "poly":
        phrases.append(f"degree {kernel.degree}")
    if kernel.has_formula and kernel.name != "linear":
        phrases.append(f"γ = {kernel.gamma:.3g}")
    if fit.nu is None:
        phrases.append(f"{format_loss_name(fit.form.loss_name)} loss")
    else:
        phrases = [fit.form.model_name, *phrases, f"ν = {fit.nu:g}"]
    if fit.form.penalty != "l2":
        phrases.append(f"{fit.form.penalty} penalty")
    if fit.form.has_C:
        phrases.append("hard margin" if math.isinf(fit.C) else f"C = {fit.C:g}")
    if fit.task == "regression":
        phrases.append(f"ε = {fit.epsilon:.4g}")
    return [phrase for phrase in phrases if not phrase.endswith("= nan")]  # unknown in an imported model


def add_captions(ax: Axes, title_phrases: list[str], view: View) -> None:
    size = "small" if is_narrow(ax) else "medium"
    ax.set_title(_wrap_text(ax, join_phrases(title_phrases), size), size=size, pad=TITLE_PAD, **LITERAL)
    if view.notes:
        add_note(ax, "\n".join(_wrap_text(ax, note, "small") for note in view.notes))
    if is_panel(ax):
        for label in (*ax.get_xticklabels(), *ax.get_yticklabels()):
            label.set_fontsize(min(_to_points(size), float(label.get_fontsize())))
        ax.xaxis.label.set_fontsize(size)
        ax.yaxis.label.set_fontsize(size)
        _drop_duplicate_ylabel(ax)
        _update_shared_legend(ax, view.legend_entries)
    else:
        add_legend(ax, view.legend_entries, outside=has_layout_engine(ax) or _is_on_default_grid(ax))
    _apply_layout(ax)


def _to_points(font_size: str) -> float:
    return FontProperties(size=font_size).get_size_in_points()


def _wrap_text(ax: Axes, text: str, font_size: str) -> str:
    width = get_axes_width(ax) if is_panel(ax) else TEXT_WIDTH_FRACTION * get_figure_width(ax.figure)
    max_chars = max(1, int(width / (CHAR_WIDTH * _to_points(font_size))))
    # A phrase that is longer than a line must be breakable.
    text = " ".join(part if len(part) <= max_chars else part.replace(NBSP, " ") for part in text.split(" "))
    return textwrap.fill(text, max_chars, break_long_words=False, break_on_hyphens=False).replace(NBSP, " ")


def _drop_duplicate_ylabel(ax: Axes) -> None:
    """Hide the y label if a panel to the left has the same one."""
    box = ax.get_position(original=True)
    for other in ax.figure.axes:
        other_box = other.get_position(original=True)
        is_to_the_left = other_box.x0 < box.x0 and math.isclose(other_box.y0, box.y0)
        if is_to_the_left and other.get_ylabel() == ax.get_ylabel():
            ax.yaxis.label.set_visible(False)


def _update_shared_legend(ax: Axes, entries: list[LegendEntry]) -> None:
    """Rebuild the legend at the bottom of the figure, to include this panel's entries."""
    figure = ax.figure
    _entries_by_panel[ax] = entries
    all_entries = [entry for panel in figure.axes for entry in _entries_by_panel.get(panel, [])]
    entries = list({_get_entry_key(*entry): entry for entry in all_entries}.values())
    for stale in [legend for legend in figure.legends if legend.get_gid() == SHARED_LEGEND_GID]:
        stale.remove()
    column_chars = HANDLE_CHARS + max(len(label) for _, label in entries)
    column_count = max(1, int(get_figure_width(figure) / (column_chars * CHAR_WIDTH * _to_points("small"))))
    legend = create_legend(figure, entries, loc="lower center", ncols=column_count, frameon=False)
    legend.set_gid(SHARED_LEGEND_GID)
    _reserve_legend_space(figure, legend)


def _get_entry_key(handle: object, label: str) -> tuple[str, ...]:
    # Panels of different data may give one class different markers; both are then listed.
    if isinstance(handle, Line2D):
        return label, str(handle.get_marker()), str(handle.get_color())
    return (label,)


def _reserve_legend_space(figure: Figure | SubFigure, legend: Legend) -> None:
    """Pad `supxlabel` with blank lines: all layouts count it, but `tight_layout` ignores figure legends."""
    user_text = figure.get_supxlabel().rstrip()
    label = figure.supxlabel(user_text) if user_text else figure.supxlabel(" ", size="small")
    while label.get_window_extent().height < legend.get_window_extent().height:
        label.set_text(label.get_text() + "\n ")


def _is_on_default_grid(ax: Axes) -> bool:
    """Whether all of the figure's axes are on one GridSpec with default spacing."""
    figure = ax.figure
    grid = ax.get_gridspec()
    if not isinstance(figure, Figure) or grid is None or ax not in figure.axes:
        return False
    is_custom = hasattr(grid, "locally_modified_subplot_params") and grid.locally_modified_subplot_params()
    return not is_custom and all(other.get_gridspec() is grid for other in figure.axes)


def _apply_layout(ax: Axes) -> None:
    """Without a layout engine, call `tight_layout` once, so that the caller can still adjust the spacing."""
    figure = ax.figure.figure
    engine = figure.get_layout_engine()
    if engine is not None and has_layout_engine(ax):
        if ax.get_aspect() != "auto":
            engine.execute(figure)  # rendering runs the second pass
    elif _is_on_default_grid(ax):
        # Fixed-aspect axes may not fill their cells yet, so the space for their text would be underestimated.
        aspects = [panel.get_aspect() for panel in figure.axes]
        for panel in figure.axes:
            panel.set_aspect("auto")
        figure.tight_layout(pad=LAYOUT_PAD, rect=(0, 0, 1, 1.0 if figure.get_suptitle() else LAYOUT_TOP))
        for panel, aspect in zip(figure.axes, aspects, strict=True):
            panel.set_aspect(aspect)
