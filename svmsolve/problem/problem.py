"""A problem: prepared data, which many problems may share, and the coefficients of qp_terms.py.

It may also have the ν constraint of nu.py or, if it is linear, an L1 or elastic-net penalty:

    primal   minimize  λ‖w‖₁ + ½μ‖w‖² + Σ L_i(u_i)
    dual     maximize  Σ (t_i β_i − L_i*(β_i)) − ‖soft(Xᵀβ, λ)‖² / 2μ

soft(v, λ) is the soft threshold. For μ = 0 the last term becomes the constraint ‖Xᵀβ‖∞ ≤ λ.
See Bradley and Mangasarian (1998), and Zou and Hastie (2005).
"""

import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from svmsolve.compute.arrays import Floats, Indices
from svmsolve.compute.matrix.sampling import sample_rows
from svmsolve.problem.data import LinearData, PreparedData
from svmsolve.problem.nu import NuConstraint, compute_nu_scale_factor
from svmsolve.problem.qp_terms import QPTerms


class Iterate(NamedTuple):
    """A primal-dual point, for the uncentered rows. Its arrays are never mutated.

    A kernel model is defined by β, and its `w` is None. A linear model stores w separately, since Σβx loses
    precision on badly scaled columns.
    """

    beta: Floats
    w: Floats | None
    b: float

    def interpolate_to(self, other: "Iterate", fraction: float) -> "Iterate":
        """self + fraction·(other − self)."""
        w = None if self.w is None or other.w is None else self.w + fraction * (other.w - self.w)
        return Iterate(
            self.beta + fraction * (other.beta - self.beta), w, self.b + fraction * (other.b - self.b)
        )


@dataclass(frozen=True, eq=False)
class Problem:
    data: PreparedData
    terms: QPTerms
    _: KW_ONLY
    l1: float = 0.0  # λ
    l2: float = 1.0  # μ
    has_margin_parameter: bool = False  # True for ν-SVC and ν-SVR, which use the next two fields
    nu_bound: float = 0.0  # M, the bound on Σ|β|
    signs: Floats | None = None  # y, for ν-SVC

    @classmethod
    def from_l1_ratio(
        cls, data: PreparedData, terms: QPTerms, l1_ratio: float, unit: float = 1.0
    ) -> "Problem":
        """Use the penalty l1_ratio·‖w‖₁ + ½(1 − l1_ratio)‖w‖², with w in multiples of `unit`."""
        return cls(data, terms, l1=l1_ratio / unit, l2=1 - l1_ratio)

    @property
    def n(self) -> int:
        return self.data.n

    @property
    def is_linear(self) -> bool:
        return isinstance(self.data, LinearData)

    @property
    def linear(self) -> LinearData:
        """`data`, for a problem that is known to be linear."""
        assert isinstance(self.data, LinearData)
        return self.data

    @cached_property
    def weighted_indices(self) -> Indices:
        """The indices of the rows with a nonzero cost."""
        return np.flatnonzero(self.terms.cost > 0)

    @cached_property
    def is_hard_margin(self) -> bool:
        terms = self.terms
        row = self.weighted_indices[0]
        return terms.smoothing_width == 0 and math.isinf(terms.upper_bound[row] - terms.lower_bound[row])

    @cached_property
    def is_regression(self) -> bool:
        """Whether each β may have either sign."""
        row = self.weighted_indices[0]
        return bool(self.terms.lower_bound[row] < 0 < self.terms.upper_bound[row])

    @property
    def is_one_class(self) -> bool:
        return self.terms.total != 0

    @property
    def has_nu(self) -> bool:
        """Whether this is a one-class SVM, ν-SVC or ν-SVR."""
        return bool(self.sides)

    @cached_property
    def sides(self) -> tuple[QPTerms, ...]:
        """The terms of each set of β that is constrained to a nonzero sum."""
        if not self.has_margin_parameter:
            return (self.terms,) if self.is_one_class else ()
        # The positive β and the negative β. Σβ is 0 unless there are user constraints.
        zeros = np.zeros(self.n)
        upper = self.terms._replace(
            lower_bound=zeros, epsilon=0.0, total=(self.terms.total + self.nu_bound) / 2
        )
        lower = self.terms._replace(
            upper_bound=zeros, epsilon=0.0, total=(self.terms.total - self.nu_bound) / 2
        )
        return upper, lower

    @cached_property
    def nu_constraint(self) -> NuConstraint:
        return NuConstraint(self.nu_bound, self.is_regression)

    def get_terms_at(self, margin_parameter: float | None) -> QPTerms:
        """The terms with a ν problem's ε or ρ fixed at `margin_parameter`."""
        if margin_parameter is None or not self.has_margin_parameter:
            return self.terms
        if self.signs is None:
            return self.terms._replace(epsilon=margin_parameter)
        return self.terms._replace(target=margin_parameter * self.signs)

    def to_equivalent_problem(self, margin_parameter: float | None) -> "Problem":
        """The ε-SVR or C-SVC whose solution is this ν problem's, multiplied by its scale factor."""
        if margin_parameter is None or not self.has_margin_parameter:
            return self
        if self.is_regression:
            return Problem(self.data, self.get_terms_at(margin_parameter))
        return Problem(
            self.data, self.get_terms_at(1.0).scale_costs(self.compute_scale_factor(margin_parameter))
        )

    def compute_scale_factor(self, margin_parameter: float) -> float:
        return compute_nu_scale_factor(self.nu_constraint, margin_parameter)

    def compute_penalty(self, w: Floats) -> float:
        return float(self.l1 * abs(w).sum() + self.l2 / 2 * (w @ w))

    def compute_dual_scaling(self, dual_weights: Floats) -> float:
        """The factor that makes β dual feasible under the penalty, given `dual_weights` = Xᵀβ."""
        max_weight = float(abs(dual_weights).max())
        return self.l1 / max_weight if self.l2 == 0 and max_weight > self.l1 else 1.0

    def compute_penalty_conjugate(self, dual_weights: Floats) -> float:
        """The penalty's convex conjugate at Xᵀβ, for a dual feasible β."""
        if self.l2 == 0:
            return 0.0
        excess = np.maximum(abs(dual_weights) - self.l1, 0)
        return float(excess @ excess) / (2 * self.l2)

    @cached_property
    def mean_cost(self) -> float:
        return float(self.terms.cost.sum()) / len(self.weighted_indices)

    def take_sample(self, fraction: float) -> "Problem":
        """The problem on `fraction` of the rows, with their costs scaled up to represent all rows."""
        indices = sample_rows(self.weighted_indices, fraction)
        terms = self.terms.take(indices)
        return Problem(self.data.take(indices), terms.scale_costs(len(self.weighted_indices) / len(indices)))

    def build_iterate(self, beta: Floats, b: float) -> Iterate:
        """The iterate with w = Σ β_i φ(x_i). `b` is for the rows of `data.gram`, which may be centered."""
        if not self.is_linear:
            return Iterate(beta, None, b)
        w = self.linear.compute_dual_weights(beta)
        return Iterate(beta, w, self.linear.to_original_intercept(w, b))
