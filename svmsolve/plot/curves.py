"""Line charts: solver convergence and loss functions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from svmsolve.compute.arrays import EPSILON
from svmsolve.errors import InputError
from svmsolve.plot import axes
from svmsolve.plot.axes import add_legend, cycle_line_styles, draw_line, ensure_axes, set_axis_labels
from svmsolve.problem import checks
from svmsolve.problem.kernels import Kernel
from svmsolve.problem.losses import make_loss
from svmsolve.problem.spec import ProblemOptions

if TYPE_CHECKING:
    from svmsolve.analysis.comparison import Comparison

MIN_SECONDS = 1e-5  # a log axis cannot show 0
MAX_SLACK = 2.0  # gives a smooth loss's curved and linear parts equal lengths
MARGIN_RANGE = (1 - MAX_SLACK, 2.0)  # and its zero part too
DEFAULT_EPSILON = 0.5  # likewise; the default of `solve` would be hard to see
LOSS_GRID_SIZE = 301  # puts a node at each breakpoint


def compare(comparison: "Comparison", *, ax: Axes | None = None) -> Axes:
    """Plot a result of `svmsolve.compare`: each solver's duality gap against time."""
    if not hasattr(comparison, "failures"):
        raise InputError(
            f"comparison must be the result of svmsolve.compare, got {type(comparison).__name__}"
        )
    fits = comparison.solutions | comparison.smoothed
    if not fits:
        raise InputError(f"comparison has no solutions to plot. {comparison.verdict}")
    ax = ensure_axes(ax)
    entries = []
    for (name, fit), style in zip(fits.items(), cycle_line_styles(), strict=False):
        history = [*((step.seconds, step.gap) for step in fit.history[:-1]), (fit.seconds, fit.gap)]
        seconds, gaps = np.maximum(history, (MIN_SECONDS, EPSILON)).T
        label = name if fit.converged else f"{name} ({fit.status})"
        entries.append(draw_line(ax, seconds, gaps, label, style | {"markevery": [-1], "markersize": 8}))
    tol = next(iter(fits.values())).tol
    entries.append((ax.axhline(tol, color=axes.GRAY, linewidth=0.8, zorder=1), f"tol = {tol:g}"))
    entries += [axes.make_entry({"linestyle": ""}, f"{name} (failed)") for name in comparison.failures]
    ax.set(xscale="log", yscale="log")
    set_axis_labels(ax, "seconds", "gap (primal − dual) / |primal|")
    add_legend(ax, entries, outside=axes.has_layout_engine(ax))
    axes.add_note(ax, f"a marker is the answer; earlier gaps may be estimates; 0 is drawn at {EPSILON:.0e}")
    return ax


def losses(
    powers: Sequence[float] = (3, 1),
    *,
    squared: bool = False,
    task: str = "classification",
    epsilon: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the hinge, the smooth hinge at each of `powers` and, if `squared`, the squared hinge.

    The defaults reproduce Figure 1 of Rennie's Smooth Hinge Classification. `task="regression"` plots their
    ε-insensitive forms against the residual; `epsilon`, the tube's half-width, then defaults to 0.5.
    """
    if np.ndim(powers) != 1:
        raise InputError(f"powers must be a sequence of numbers, such as (3, 1), got {powers!r}")
    if task == "one_class":
        raise InputError("task='one_class' has no loss option; pass task='classification' or 'regression'")
    is_regression = task == "regression"
    if is_regression and epsilon is None:
        epsilon = DEFAULT_EPSILON
    epsilon = (
        ProblemOptions(task=task, epsilon=epsilon).build_spec_with_kernel(Kernel()).epsilon
    )  # validates both
    loss_functions = [make_loss("hinge"), *(make_loss("smooth_hinge", power) for power in powers)]
    if checks.validate_bool("squared", squared):
        loss_functions.append(make_loss("squared_hinge"))

    ax = ensure_axes(ax)
    if epsilon is None:
        breakpoints = 0.0, 1.0
        x = margins = np.linspace(*MARGIN_RANGE, LOSS_GRID_SIZE)
        set_axis_labels(ax, "margin m = y f(x)", "loss ℓ(m)")
    else:
        breakpoints = -epsilon, epsilon
        right_half = epsilon + np.linspace(0, MAX_SLACK, LOSS_GRID_SIZE)
        x = np.concatenate([-right_half[::-1], right_half])
        margins = 1 - (abs(x) - epsilon)  # the classification margins that have the same slack
        set_axis_labels(ax, "residual y − f(x)", "loss")
    entries = []
    for loss, style in zip(loss_functions, cycle_line_styles(markers=False), strict=False):
        label = axes.format_loss_name(loss.tube_name if is_regression else loss.name)
        if loss.supports_power:
            label += f", power {loss.power:g}"
        entries.append(draw_line(ax, x, loss.compute_values(margins), label, style | {"linewidth": 2}))
    for position in breakpoints:
        ax.axvline(position, color=axes.BLACK, linewidth=0.4, zorder=1)
    ax.set(xlim=(x[0], x[-1]), ylim=(-0.05, MAX_SLACK))
    add_legend(ax, entries, loc="upper center" if is_regression else "upper right")
    return ax
