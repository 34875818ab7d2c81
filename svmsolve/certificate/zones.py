"""The four zones, which classify rows by their position relative to the margin."""

import math
from collections import Counter
from enum import IntEnum

import numpy as np

from svmsolve.certificate.bounds import Certificate, compute_residuals
from svmsolve.certificate.rounding import compute_margin_tolerance
from svmsolve.compute.arrays import Array, Floats
from svmsolve.compute.jit import compiled
from svmsolve.problem.problem import Problem
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.problem.spec import TaskName

MAX_ZONE_TOLERANCE = 0.01  # keeps distant rows out of zone 2 if a solve stopped early
INTERIOR_FRACTION = 1e-6  # of the box; a β this far from both bounds marks its row as on the margin


class AnyZone(IntEnum):
    """In every task, zone 1 has β = 0, zone 2 is on the margin, and zones 3 and 4 have β at its bound."""

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


class Zone(AnyZone):
    """Where a row's margin m lies: above 1, at 1, between 0 and 1, or on the wrong side."""

    OUTSIDE = 1
    ON_MARGIN = 2
    INSIDE = 3
    MISCLASSIFIED = 4


class TubeZone(AnyZone):
    """Where a row's target lies relative to the tube around its prediction."""

    IN_TUBE = 1
    ON_EDGE = 2
    ABOVE = 3
    BELOW = 4


class OneClassZone(AnyZone):
    """Which side of the boundary a row is on. The margin is the boundary itself, which leaves no zone 3."""

    INLIER = 1
    ON_BOUNDARY = 2
    OUTLIER = 4


ZONES: dict[TaskName, type[AnyZone]] = {
    "classification": Zone,
    "regression": TubeZone,
    "one_class": OneClassZone,
}


def compute_zone_tolerance(problem: Problem, certificate: Certificate) -> float:
    """The distance from the margin within which a row is in zone 2. It covers the rows whose β is free."""
    problem = problem.to_equivalent_problem(certificate.margin_parameter)
    terms = problem.terms
    tolerance = max(compute_margin_tolerance(problem, certificate.point), certificate.tie_width)
    if certificate.exact or terms.smoothing_width:
        return min(tolerance, MAX_ZONE_TOLERANCE)
    residuals = compute_residuals(terms, certificate.products, certificate.b)
    return adjust_zone_tolerance(terms, certificate.beta, residuals, tolerance, False)


@compiled
def adjust_zone_tolerance(
    terms: QPTerms, beta: Floats, residuals: Floats, tolerance: float, is_exact: bool
) -> float:
    """`tolerance`, plus the free rows' maximum distance from the margin in an inexact hinge solution."""
    max_distance = 0.0
    if not is_exact and not terms.smoothing_width:
        max_beta = 0.0
        for i in range(len(beta)):
            max_beta = abs(beta[i]) if abs(beta[i]) > max_beta else max_beta
        for i in range(len(beta)):
            # Branch-free, since a branch would be mispredicted for half of the rows.
            is_above_lower = beta[i] >= (1 - INTERIOR_FRACTION) * terms.lower_bound[i]
            is_below_upper = beta[i] <= (1 - INTERIOR_FRACTION) * terms.upper_bound[i]
            is_free = is_above_lower & is_below_upper & (abs(beta[i]) > INTERIOR_FRACTION * max_beta)
            distance = abs(residuals[i] - math.copysign(terms.epsilon, beta[i])) * is_free
            max_distance = distance if distance > max_distance else max_distance
    return min(tolerance + max_distance, MAX_ZONE_TOLERANCE)


def assign_margin_zones(margins: Floats, is_positive: Array, tolerance: float) -> Array:
    """A score of exactly 0 predicts the first class, so zone 4 is exactly what `predict` gets wrong."""
    zones = np.ones(len(margins), np.int8)
    zones += margins <= 1 + tolerance
    zones += margins < 1 - tolerance
    zones += (margins < 0) | ((margins == 0) & is_positive)
    return zones


def assign_tube_zones(residuals: Floats, epsilon: float, tolerance: float) -> Array:
    slack = abs(residuals) - epsilon
    zones = np.ones(len(residuals), np.int8)
    zones += slack >= -tolerance
    zones += slack > tolerance
    zones += (slack > tolerance) & (residuals < 0)
    return zones


def assign_one_class_zones(scores: Floats, tolerance: float) -> Array:
    zones = np.where(scores > tolerance, OneClassZone.INLIER, OneClassZone.ON_BOUNDARY)
    return np.where(scores < -tolerance, OneClassZone.OUTLIER, zones).astype(np.int8)


def count_zones(zones: Array, task: TaskName = "classification") -> Counter[AnyZone]:
    return Counter({zone: int(np.count_nonzero(zones == zone.value)) for zone in ZONES[task]})
