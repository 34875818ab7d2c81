"""The general quadratic program that every solver and the certificate work on.

With scores f_i = w·φ(x_i) + b, residuals u_i = t_i − f_i, and a signed dual coefficient β_i for each row:

    dual     maximize  Σ (t_i β_i − ε|β_i| − ½ r_i β_i²) − ½ βᵀKβ    subject to  lower ≤ β ≤ upper,  Σβ = s
    primal   minimize  ½‖w‖² + Σ L_i(u_i) + s·b

L_i(u) is the maximum of uβ − ε|β| − ½ r_i β² over the row's box, and r_i = smoothing_width / C_i.
losses.py implements L_i and its conjugate.

Classification has t = y and β = αy, so its box is y·[0, C_i], and ε = s = 0. Regression has t = y and the
box [−C_i, C_i]. The one-class SVM has t = 0, the box [0, C_i] and s = ν Σ C_i.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from svmsolve.compute.arrays import Floats, Indices
from svmsolve.compute.jit import jitable


class QPTerms(NamedTuple):
    """The QP's coefficients, except the kernel matrix. A row with zero cost has the box [0, 0]."""

    target: Floats  # t
    lower_bound: Floats
    upper_bound: Floats
    cost: Floats  # C_i; 1 for the hard margin, whose box is unbounded
    smoothing_width: float = 0.0  # of the range of residuals in which the loss is curved
    power: float | None = None  # of the curved part, or None if that is quadratic
    epsilon: float = 0.0  # ε
    total: float = 0.0  # s
    has_intercept: bool = True  # if False, b = 0 and Σβ is unconstrained

    def take(self, rows: Indices) -> "QPTerms":
        return self._replace(
            target=self.target[rows],
            lower_bound=self.lower_bound[rows],
            upper_bound=self.upper_bound[rows],
            cost=self.cost[rows],
        )

    def scale_costs(self, factor: float | Floats) -> "QPTerms":
        """A copy with each row's cost and bounds multiplied by a positive `factor`."""
        return self._replace(
            lower_bound=factor * self.lower_bound,
            upper_bound=factor * self.upper_bound,
            cost=factor * self.cost,
        )

    def compute_ridge(self) -> Floats:
        """Each row's r_i."""
        ridge = np.zeros(len(self.cost))
        if self.smoothing_width:
            np.divide(self.smoothing_width, self.cost, out=ridge, where=self.cost > 0)
        return ridge


@jitable
def with_epsilon(terms: QPTerms, epsilon: float) -> QPTerms:
    """`terms._replace(epsilon=epsilon)`, which numba does not support."""
    target, lower_bound, upper_bound, cost, smoothing_width, power, _, total, has_intercept = terms
    return QPTerms(
        target, lower_bound, upper_bound, cost, smoothing_width, power, epsilon, total, has_intercept
    )


def concatenate_terms(parts: Sequence[QPTerms]) -> QPTerms:
    """Concatenate the per-row arrays. The scalars are those of `parts[0]`."""
    return parts[0]._replace(
        target=np.concatenate([part.target for part in parts]),
        lower_bound=np.concatenate([part.lower_bound for part in parts]),
        upper_bound=np.concatenate([part.upper_bound for part in parts]),
        cost=np.concatenate([part.cost for part in parts]),
    )
