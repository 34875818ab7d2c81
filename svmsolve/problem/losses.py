"""The losses, each defined by its derivative and its convex conjugate.

With β = L′(u) from `compute_loss_derivatives` and L*(β) from `compute_conjugate`, L(u) = uβ − L*(β).
The certificate and the smooth-hinge solvers call these two functions. SMO, coordinate ascent and the cvxpy
problems instead rely on the form of L* that qp_terms.py gives.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from svmsolve.compute.arrays import Floats
from svmsolve.compute.jit import compiled, inlined, overloaded
from svmsolve.errors import InputError
from svmsolve.problem import checks
from svmsolve.problem.qp_terms import QPTerms


@dataclass(frozen=True)
class Loss:
    """A loss of the slack ξ. It is curved up to ξ = smoothing_width, and linear beyond that if `bounded`."""

    name: ClassVar[str]
    tube_name: ClassVar[str]  # the name in regression, where ξ is the distance outside the tube
    smoothing_width: ClassVar[float]
    bounded: ClassVar[bool] = True  # whether the slope is at most 1, so that α ≤ C_i
    supports_power: ClassVar[bool] = False
    power: float = 1.0

    def build_margin_terms(self, signs: Floats, C: float, weights: Floats) -> QPTerms:
        """The QP terms of classification, with labels `signs` = ±1."""
        is_hard_margin = math.isinf(C)  # the same problem for every loss, since all are 0 for m ≥ 1
        cost = (weights > 0).astype(np.float64) if is_hard_margin else _scale_weights(weights, C, C)
        max_alpha = cost if self.bounded and not is_hard_margin else np.where(cost > 0, np.inf, 0.0)
        bound = signs * max_alpha
        lower_bound = np.minimum(bound, 0.0)
        upper_bound = np.maximum(bound, 0.0, out=bound)
        if is_hard_margin:
            return QPTerms(signs, lower_bound, upper_bound, cost)
        return QPTerms(
            signs,
            lower_bound,
            upper_bound,
            cost,
            self.smoothing_width,
            None if self.power == 1 else self.power,
        )

    def build_tube_terms(
        self, target: Floats, C: float, weights: Floats, epsilon: float, unit: float
    ) -> QPTerms:
        """The QP terms of regression.

        `target`, and so the model and β, are in multiples of `unit`. `C` and `epsilon` are unscaled.
        """
        if self.bounded:
            cost = _scale_weights(weights, C / unit, C)
            max_alpha = cost
            smoothing_width = self.smoothing_width / unit
        else:  # a quadratic loss scales with the penalty, so C does not depend on the unit
            cost = _scale_weights(weights, C, C)
            max_alpha = np.where(cost > 0, np.inf, 0.0)
            smoothing_width = self.smoothing_width
        power = None if self.power == 1 else self.power
        return QPTerms(target, 0.0 - max_alpha, max_alpha, cost, smoothing_width, power, epsilon / unit)

    def compute_values(self, margins: Floats) -> Floats:
        """ℓ(m)."""
        return self._compute_losses(margins)[0]

    def compute_slopes(self, margins: Floats) -> Floats:
        """ℓ′(m)."""
        return -self._compute_losses(margins)[1]

    def _compute_losses(self, margins: Floats) -> tuple[Floats, Floats]:
        ones = np.ones(len(margins))
        return _compute_losses_and_slopes(self.build_margin_terms(ones, 1.0, ones), ones - margins)

    def format_name(self, name: str) -> str:
        return name if self.power == 1 else f"{name} (power {self.power:g})"

    def __str__(self) -> str:
        return self.format_name(self.name)


def _scale_weights(weights: Floats, factor: float, C: float) -> Floats:
    """Each row's cost. It must be finite, since an infinite bound denotes the hard margin."""
    if math.isinf(factor * float(weights.max(initial=0.0))):
        raise InputError(
            f"C={C:g} overflows float64 when scaled by the sample weights and the targets; lower C"
        )
    return factor * weights


class Hinge(Loss):
    """ξ."""

    name = "hinge"
    tube_name = "epsilon_insensitive"
    smoothing_width = 0.0


class SmoothHinge(Loss):
    """Rennie's Generalized Smooth Hinge (Smooth Hinge Classification, 2005, equations 6 and 7)."""

    name = "smooth_hinge"
    tube_name = "smooth_epsilon_insensitive"
    smoothing_width = 1.0
    supports_power = True


class SquaredHinge(Loss):
    """ξ²."""

    name = "squared_hinge"
    tube_name = "squared_epsilon_insensitive"
    smoothing_width = 0.5
    bounded = False


LOSSES: dict[str, type[Loss]] = {loss.name: loss for loss in (Hinge, SmoothHinge, SquaredHinge)}


def make_loss(name: str, power: float = 1.0, *, is_regression: bool = False) -> Loss:
    """Regression accepts both `Loss.name` and `Loss.tube_name`."""
    loss_classes = {loss.tube_name: loss for loss in LOSSES.values()} | LOSSES if is_regression else LOSSES
    loss_class = loss_classes[checks.validate_choice("loss", name, loss_classes)]
    if checks.validate_positive("power", power) != 1 and not loss_class.supports_power:
        smooth_name = SmoothHinge.tube_name if is_regression else SmoothHinge.name
        raise InputError(f"power applies to loss={smooth_name!r} only, not to {name!r}")
    return loss_class(float(power))


@inlined
def clip(value: float, lower_bound: float, upper_bound: float) -> float:
    clipped_below = value if value > lower_bound else lower_bound
    return clipped_below if clipped_below < upper_bound else upper_bound


@inlined
def apply_soft_threshold(residual: float, epsilon: float) -> float:
    """The part of `residual` outside [−ε, ε]."""
    return residual - clip(residual, -epsilon, epsilon)


def _has_power(terms: Any) -> bool:
    """Decided from the numba type of `terms`, so that loops for other losses contain no power code."""
    return bool(terms[terms.fields.index("power")].name != "none")


@overloaded
def compute_loss_derivatives(terms: Any, i: Any, residual: Any) -> Any:
    """L′(u) and L″(u) for row i of a smooth loss. L′(u) is the optimal β at that residual."""

    def compute_quadratic(terms: QPTerms, i: int, residual: float) -> tuple[float, float]:
        curvature = terms.cost[i] / terms.smoothing_width
        unclipped = curvature * apply_soft_threshold(residual, terms.epsilon)
        is_curved = (
            (unclipped > terms.lower_bound[i])
            & (unclipped < terms.upper_bound[i])
            & (abs(residual) >= terms.epsilon)
        )
        return clip(unclipped, terms.lower_bound[i], terms.upper_bound[i]), curvature if is_curved else 0.0

    def compute_power(terms: Any, i: int, residual: float) -> tuple[float, float]:
        bound = terms.upper_bound[i] if residual > 0 else terms.lower_bound[i]
        margin = 1 - abs(apply_soft_threshold(residual, terms.epsilon)) / terms.smoothing_width
        if margin >= 1:
            return 0.0, 0.0
        if margin <= 0:
            return bound, 0.0
        margin_power = margin**terms.power
        curvature = abs(bound) * terms.power * margin_power / margin / terms.smoothing_width
        return bound * (1 - margin_power), curvature

    return compute_power if _has_power(terms) else compute_quadratic


@overloaded
def compute_conjugate(terms: Any, i: Any, beta: Any) -> Any:
    """L*(β) for row i: ε|β| + ½ r β², or its generalization to `terms.power`."""

    def compute_quadratic(terms: QPTerms, i: int, beta: float) -> float:
        quadratic = terms.smoothing_width / 2 * beta * beta / terms.cost[i] if beta != 0 else 0.0
        return terms.epsilon * abs(beta) + quadratic

    def compute_power(terms: Any, i: int, beta: float) -> float:
        if beta == 0:
            return 0.0
        fraction = min(abs(beta) / terms.cost[i], 1.0)
        exponent = (terms.power + 1) / terms.power
        # (1 − (1 − fraction)^exponent) / exponent, without cancellation
        dual_term = -np.expm1(exponent * np.log1p(-fraction)) / exponent
        curved_part: float = terms.smoothing_width * terms.cost[i] * (fraction - dual_term)
        conjugate: float = terms.epsilon * abs(beta) + curved_part
        return conjugate

    return compute_power if _has_power(terms) else compute_quadratic


@inlined
def compute_hinge_slope(terms: QPTerms, i: int, residual: float) -> float:
    """L′(u) for the hinge: a bound of the box, or 0 inside the tube."""
    bound: float = terms.upper_bound[i] if residual > 0 else terms.lower_bound[i]
    return bound if abs(residual) > terms.epsilon else 0.0


@inlined
def compute_loss_slope(terms: QPTerms, i: int, residual: float) -> float:
    """L′(u), for any loss."""
    if terms.smoothing_width == 0:
        return compute_hinge_slope(terms, i, residual)
    beta: float = compute_loss_derivatives(terms, i, residual)[0]
    return beta


@inlined
def compute_row_loss(terms: QPTerms, i: int, residual: float) -> float:
    """L(u). It is infinite for a row that violates a hard margin."""
    beta = compute_loss_slope(terms, i, residual)
    if terms.smoothing_width == 0:
        return beta * apply_soft_threshold(residual, terms.epsilon)
    loss: float = residual * beta - compute_conjugate(terms, i, beta)
    return loss


def compute_row_losses(terms: QPTerms, residuals: Floats) -> Floats:
    """Each row's L(u)."""
    return _compute_losses_and_slopes(terms, residuals)[0]


def compute_loss_slopes(terms: QPTerms, residuals: Floats) -> Floats:
    """Each row's L′(u)."""
    return _compute_losses_and_slopes(terms, residuals)[1]


def _compute_losses_and_slopes(terms: QPTerms, residuals: Floats) -> tuple[Floats, Floats]:
    values, betas = np.empty((2, len(residuals)))
    _fill_losses(terms, residuals, values, betas)
    return values, betas


@compiled
def _fill_losses(terms: QPTerms, residuals: Floats, values: Floats, betas: Floats) -> None:
    for i in range(len(residuals)):
        values[i] = compute_row_loss(terms, i, residuals[i])
        betas[i] = compute_loss_slope(terms, i, residuals[i])
