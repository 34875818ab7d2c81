"""Warnings for a solution that is optimal, but that the options have made uninformative."""

import numpy as np

from svmsolve.certificate.zones import TubeZone
from svmsolve.compute.arrays import Floats
from svmsolve.engine.reporting import warn_caller
from svmsolve.problem.spec import ProblemOptions
from svmsolve.results.row_results import TubeRows
from svmsolve.results.solution import Solution
from svmsolve.results.summary import SolveSummary

KERNEL_PARAMETERS = {
    "gamma": ("rbf", "laplacian", "poly", "polynomial", "sigmoid"),
    "degree": ("poly", "polynomial"),
    "coef0": ("poly", "polynomial", "sigmoid"),
}
SAMPLE_ROWS = 256  # enough to estimate an interquartile range
MAX_SMALL_C = 0.1  # times the interquartile range of y
MAX_SMALL_SCORE_RANGE = 0.25  # the interquartile range of the predictions, over that of y
MIN_BOUND_FRACTION = 0.9  # of the rows, with β at a bound


def warn_unused_kernel_parameters(options: ProblemOptions) -> None:
    for name, kernels in KERNEL_PARAMETERS.items():
        value = getattr(options, name)
        if value not in (None, getattr(ProblemOptions, name)) and options.kernel not in kernels:
            kernel = "a kernel function" if callable(options.kernel) else f"kernel={options.kernel!r}"
            warn_caller(f"{name}={value} has no effect with {kernel}; pass kernel={kernels[0]!r} to use it")


def warn_if_uninformative(fit: Solution) -> None:
    if fit.task == "one_class" and fit.degenerate:
        warn_caller(
            "the one-class optimum is w = 0, so no row is an outlier: the rows surround the origin, "
            f'from which the {fit.form.kernel.name} kernel must separate them; use kernel="rbf", '
            "or do not center the features"
        )
    if isinstance(fit.per_row, TubeRows) and fit.converged:
        step = 1 + fit.n_rows // SAMPLE_ROWS
        warn_if_underfitted(fit, fit.per_row.targets[::step], fit.scores[::step])


def warn_if_underfitted(fit: SolveSummary, targets: Floats, scores: Floats) -> None:
    """Warn if C is too small for the scale of y. `targets` and `scores` are those of a sample of the rows."""
    target_range = _compute_interquartile_range(targets)
    if not (fit.form.loss.bounded and fit.converged and MAX_SMALL_C * target_range > fit.C):
        return
    bound_count = fit.zone_counts[TubeZone.ABOVE] + fit.zone_counts[TubeZone.BELOW]
    is_constant = _compute_interquartile_range(scores) < MAX_SMALL_SCORE_RANGE * target_range
    if is_constant and bound_count >= MIN_BOUND_FRACTION * fit.n_rows:
        warn_caller(
            f"C={fit.C:g} is small for the scale of y, whose interquartile range is {target_range:.3g}: "
            "nearly every dual coefficient is at its bound, and the predictions are nearly constant; "
            f"raise C to about {target_range:.1g}, or standardize y"
        )


def _compute_interquartile_range(values: Floats) -> float:
    ordered = np.sort(values)  # `np.quantile` takes as long as a small fit
    return float(ordered[3 * len(ordered) // 4] - ordered[len(ordered) // 4])
