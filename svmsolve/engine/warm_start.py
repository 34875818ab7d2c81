"""Converts the solution of one problem to the warm start of another."""

import math

import numpy as np

from svmsolve.certificate.bounds import KernelProducts
from svmsolve.certificate.feasibility import to_feasible
from svmsolve.certificate.rounding import SCORE_ROUNDING
from svmsolve.compute.arrays import EPSILON, Floats
from svmsolve.compute.jit import jitable
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.solvers.protocol import Settings
from svmsolve.solvers.registry import SOLVERS

MAX_GROWTH = 100.0  # of a cached Kβ, and so of its rounding error, before it is recomputed


def supports_warm_start(settings: Settings) -> bool:
    """The cvxpy solvers do not."""
    solver = SOLVERS.get(settings.solver)
    return settings.backend is None and not (solver and solver.uses_cvxpy)


@jitable
def estimate_growth_factor(beta_l1_norm: float, norm_squared: float, previous_C: float, C: float) -> float:
    """The factor on the previous β that gives the best warm start at `C`.

    β grows with C if the classes overlap, and not if they are separable. Σ|β| / ‖w‖² distinguishes the two.
    """
    ratio = C / previous_C if math.isfinite(previous_C * C) else 1.0
    return ratio if ratio < 1 or beta_l1_norm > math.sqrt(ratio) * norm_squared else 1.0


def project_warm_start(terms: QPTerms, beta: Floats) -> Floats:
    """Make β feasible, and snap to its bound each entry that differs from it only by rounding."""
    threshold = 1 - 4 * EPSILON
    beta = np.where(beta > threshold * terms.upper_bound, terms.upper_bound, beta)
    beta = np.where(beta < threshold * terms.lower_bound, terms.lower_bound, beta)
    return to_feasible(terms, beta)


def scale_cached_products(cached: KernelProducts, factor: float, beta: Floats) -> KernelProducts | None:
    """`beta` with its Kβ, or None if projection has moved it from `factor` times the cached β."""
    if abs(beta - factor * cached.beta).max() > SCORE_ROUNDING * abs(beta).max():
        return None
    return KernelProducts(beta, factor * cached.products)
