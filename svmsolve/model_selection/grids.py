"""Parameter grids: the scale of a regression's default ε and C, and whether a grid covers the optimum."""

from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np

from svmsolve.compute.arrays import Floats
from svmsolve.problem.spec import ProblemSpec

NORMAL_IQR = 1.349  # the interquartile range of the standard normal distribution
DEFAULT_DIGITS = 2  # so that a value prints in full and can be passed back as an option
MIN_AXIS_SIZE = 3  # a smaller axis has no interior value


def compute_target_spread(targets: Floats, weights: Floats | None = None) -> float:
    """Return the scale of ε: the smaller of the standard deviation and its robust estimate from the IQR.

    A row of weight k counts k times. Constant targets have a spread of 1.
    """
    q1, q3 = np.quantile(targets, [0.25, 0.75], weights=weights, method="inverted_cdf")
    offsets = targets - q1  # exactly 0 for constant targets
    max_offset = float(abs(offsets).max()) or 1.0
    offsets /= max_offset  # so that no square overflows
    variance = np.average((offsets - np.average(offsets, weights=weights)) ** 2, weights=weights)
    estimates = [max_offset * float(np.sqrt(variance)), float(q3 - q1) / NORMAL_IQR]
    return min((estimate for estimate in estimates if estimate > 0), default=1.0)


def compute_C_scale(spread: float, spec: ProblemSpec) -> float:
    """Return the ratio of the penalty to the loss when weights and residuals are both of size `spread`.

    With the L2 penalty it is `spread` for a linear loss, and 1 for a quadratic loss.
    """
    relative_penalty = spec.l1_ratio / spread + (1 - spec.l1_ratio)  # the penalty divided by spread²
    if not spec.loss.bounded:
        return relative_penalty
    # The smooth loss is quadratic within its smoothing width, which covers all residuals of small targets.
    return relative_penalty * max(spread, spec.loss.smoothing_width)


def round_significant(value: float, digits: int = DEFAULT_DIGITS) -> float:
    return float(f"{value:.{digits}g}")


def find_grid_edges(params: Sequence[Mapping[str, object]], ranks: Floats, best_index: int) -> dict[str, str]:
    """Map each parameter whose best value is an end of its axis to "least" or "greatest".

    A parameter is omitted if an interior value ranks as well.
    """
    edges = {}
    for name, value in params[best_index].items():
        column = np.array([each[name] if isinstance(each[name], Real) else np.nan for each in params], float)
        axis = np.unique(column[~np.isnan(column)])
        if len(axis) < MIN_AXIS_SIZE or value not in (axis[0], axis[-1]):
            continue
        if value in (0, np.inf):  # the axis cannot be extended
            continue
        is_interior = (column > axis[0]) & (column < axis[-1])
        if ranks[is_interior].min() > ranks[best_index]:
            edges[name] = "least" if value == axis[0] else "greatest"
    return edges
