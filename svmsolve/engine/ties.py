"""Tie breaking on the margin, so that a degenerate optimum still ranks its rows.

With a rare class, the hinge's optimum often gives most rows of both classes the same score, ±1, and rounding
error determines their order. Smoothing the hinge over a small width δ shifts each tied row's margin by
−δ α_i/C_i, for the minimum-norm α, which gives the same order for every small δ. The solution moves in that
direction by too little to change its zones, and is certified again.
"""

import time
from dataclasses import replace

import numpy as np

from svmsolve.certificate.bounds import Certificate, KernelProducts, certify_iterate, compute_residuals
from svmsolve.certificate.polish.solution import is_polish_cheap, polish_solution
from svmsolve.certificate.rounding import (
    MARGIN_TOLERANCE,
    SCORE_ROUNDING,
    compute_margin_tolerance,
    estimate_kernel_score_scale,
)
from svmsolve.certificate.stopping import GAP_FLOOR, SPREAD_FACTOR, compute_score_spread
from svmsolve.certificate.zones import compute_zone_tolerance
from svmsolve.compute.arrays import Floats
from svmsolve.compute.jit import compiled
from svmsolve.engine.driver import SolveFunction
from svmsolve.engine.reporting import SolveInfo
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.solvers.protocol import Settings
from svmsolve.solvers.registry import SOLVERS

MAX_TIED_PAIR_FRACTION = 0.02  # of the positive-negative pairs; fewer ties change the AUC by under 0.01
SMOOTHING_WIDTH = (
    1e-6  # δ, which bounds the relative change in the objective, and is far above rounding error
)
SMOOTHED_TOL_FRACTION = 1e-6  # of δ: the smoothed problem's tol. The ranking is accurate to its square root
SAMPLE_SMOOTHING_WIDTH = 1e-3  # δ for a sample, whose sampling error is far larger
REFERENCE_TOL_FRACTION = (
    0.1  # of tol, for `rank_by_reference`; a reduced problem measures only part of its cost
)


def has_ties(problem: Problem, certificate: Certificate) -> bool:
    """Whether many positive and negative rows share a score that is one of their targets."""
    terms = problem.terms
    if terms.smoothing_width or problem.is_regression or problem.has_nu or problem.is_hard_margin:
        return False
    if problem.l1:  # zero weights are meant to give equal scores
        return False
    is_distance_kernel = problem.data.kernel.is_distance_based
    residuals = compute_residuals(terms, certificate.products, certificate.b)
    tolerance = 0.0 if is_distance_kernel else compute_zone_tolerance(problem, certificate)
    absolute_gap = certificate.primal - certificate.dual
    return detect_ties(terms, certificate.beta, residuals, tolerance, absolute_gap, is_distance_kernel)


@compiled
def detect_ties(
    terms: QPTerms,
    beta: Floats,
    residuals: Floats,
    tolerance: float,
    absolute_gap: float,
    is_distance_kernel: bool,
) -> bool:
    """A distance kernel ties either all rows or none. Any other kernel can tie a subset."""
    if terms.smoothing_width or terms.total or terms.epsilon:
        return False
    if is_distance_kernel:
        return has_constant_scores(terms, beta, residuals, absolute_gap)
    return compute_tied_fraction(terms, residuals, tolerance) > MAX_TIED_PAIR_FRACTION


@compiled
def has_constant_scores(terms: QPTerms, beta: Floats, residuals: Floats, absolute_gap: float) -> bool:
    """Whether the spread of the scores is within the solution's own error, so that w = 0 in effect.

    A distance kernel's matrix has full rank, but can be singular in float64, as when a few columns dominate.
    """
    deviation_sum, beta_sum = compute_score_spread(terms, beta, residuals)
    rounding = SCORE_ROUNDING * (1 + estimate_kernel_score_scale(beta, 1.0))
    return deviation_sum < SPREAD_FACTOR * min(absolute_gap, GAP_FLOOR * beta_sum) + rounding * beta_sum


@compiled
def compute_tied_fraction(terms: QPTerms, residuals: Floats, tolerance: float) -> float:
    """The cost-weighted fraction of positive-negative pairs in which both rows score +1, or both −1."""
    positive_total = negative_total = 0.0
    positive_at_plus = negative_at_plus = positive_at_minus = negative_at_minus = 0.0
    for i in range(len(residuals)):
        positive_cost = terms.cost[i] if terms.lower_bound[i] == 0 else 0.0
        negative_cost = terms.cost[i] if terms.upper_bound[i] == 0 else 0.0
        score = terms.target[i] - residuals[i]
        is_at_plus = abs(score - 1) <= tolerance
        is_at_minus = abs(score + 1) <= tolerance
        positive_total += positive_cost
        negative_total += negative_cost
        positive_at_plus += positive_cost * is_at_plus
        negative_at_plus += negative_cost * is_at_plus
        positive_at_minus += positive_cost * is_at_minus
        negative_at_minus += negative_cost * is_at_minus
    tied = positive_at_plus * negative_at_plus + positive_at_minus * negative_at_minus
    return tied / (positive_total * negative_total) if tied else 0.0


def break_ties(
    problem: Problem, certificate: Certificate, info: SolveInfo, settings: Settings, solve: SolveFunction
) -> tuple[Certificate, SolveInfo]:
    """Mark a solution that `has_ties` as degenerate, and rank its tied rows if possible."""
    # A distance kernel's ranking depends on δ, so δ is fixed, and a smaller tol cannot absorb its cost.
    is_distance_based = problem.data.kernel.is_distance_based
    if is_distance_based and settings.tol < SMOOTHING_WIDTH:
        return replace(certificate, degenerate=True), info
    # Only Newton's method converges with such a small δ. SMO would take hours.
    if SOLVERS["newton"].find_unsupported_option(
        problem, Settings(settings.tol, cache_bytes=settings.cache_bytes)
    ):
        return replace(certificate, degenerate=True), info
    start_time = time.perf_counter()
    may_polish = settings.should_polish and is_polish_cheap(problem)
    width = (
        SMOOTHING_WIDTH
        if certificate.exact or (may_polish and settings.tol >= SMOOTHING_WIDTH)
        else settings.tol / 2
    )
    width = SMOOTHING_WIDTH if is_distance_based else width
    smoothed = solve_smoothed(problem, width, settings, solve, certificate.point)
    if may_polish and not certificate.exact:  # ties can make the polish fail, and the minimum-norm α helps it
        certificate = (
            polish_solution(problem, smoothed.point, smoothed.cached_products, settings.max_block_rows)
            or certificate
        )
    if np.ptp(smoothed.products - certificate.products) < SMOOTHED_TOL_FRACTION * width:
        ranked = certificate  # the data is symmetric, so smoothing gives no ranking
    elif certificate.exact:
        ranked = _move_within_zones(problem, certificate, smoothed)
    else:  # its error exceeds any move that preserves its gap, so the smoothed solution replaces it
        ranked = _add_tie_width(
            problem, certificate, certify_iterate(problem, smoothed.point, smoothed.cached_products)
        )
    if ranked.gap > settings.tol:
        ranked = certificate
    seconds = info.seconds + time.perf_counter() - start_time
    history = (*info.history[:-1], info.history[-1]._replace(seconds=seconds, gap=ranked.gap))
    return replace(ranked, degenerate=True), replace(info, seconds=seconds, history=history)


def solve_smoothed(
    problem: Problem, width: float, settings: Settings, solve: SolveFunction, start: Iterate | None = None
) -> Certificate:
    """Solve `problem` with its hinge smoothed over `width`."""
    smoothed = Problem(problem.data, problem.terms._replace(smoothing_width=width))
    return _solve_with_newton(smoothed, SMOOTHED_TOL_FRACTION * width, settings, solve, start)


def rank_by_reference(
    problem: Problem, reference: Certificate, settings: Settings, solve: SolveFunction
) -> Certificate:
    """Solve a linear problem, and rank its tied rows as the `reference` model does.

    A reduced problem's rows were selected by score, so the model of an unbiased sample ranks them better.
    """
    optimum = _solve_with_newton(problem, SMOOTHED_TOL_FRACTION * settings.tol, settings, solve)
    reference_gap = certify_iterate(problem, optimum.point._replace(w=reference.w, b=reference.b)).gap
    # The objective is convex, so a fraction of the step adds at most that fraction of the gap.
    fraction = REFERENCE_TOL_FRACTION * settings.tol / max(reference_gap, SAMPLE_SMOOTHING_WIDTH)
    ranked = _interpolate_solutions(problem, optimum, reference, min(fraction, 1.0))
    return replace(_add_tie_width(problem, optimum, ranked), degenerate=True)


def _solve_with_newton(
    problem: Problem, tol: float, settings: Settings, solve: SolveFunction, start: Iterate | None = None
) -> Certificate:
    inner = Settings(
        tol=max(tol, SCORE_ROUNDING),
        solver="newton",
        deadline=settings.deadline,
        cache_bytes=settings.cache_bytes,
        start=start,
        should_polish=False,
        break_ties=False,
    )
    return solve(problem, inner)[0]


def _move_within_zones(problem: Problem, exact: Certificate, smoothed: Certificate) -> Certificate:
    """Move an exact solution toward the smoothed one, as far as keeps every row in its zone."""
    tolerance = compute_margin_tolerance(problem, exact.point)
    distances = abs(problem.terms.target - exact.scores)
    min_untied_distance = distances[distances > tolerance].min(initial=np.inf)
    width = max(tolerance, min(MARGIN_TOLERANCE, float(min_untied_distance) / 2))
    fraction = min(1.0, width / 4 / float(abs(smoothed.scores - exact.scores).max()))
    return replace(_interpolate_solutions(problem, exact, smoothed, fraction), exact=True, tie_width=width)


def _interpolate_solutions(
    problem: Problem, start: Certificate, end: Certificate, fraction: float
) -> Certificate:
    def interpolate_arrays(first: Floats, second: Floats) -> Floats:
        return first + fraction * (second - first)

    b = start.b + fraction * (end.b - start.b)
    if start.w is not None and end.w is not None:
        return certify_iterate(problem, Iterate(start.beta, interpolate_arrays(start.w, end.w), b))
    cached = KernelProducts(
        interpolate_arrays(start.beta, end.beta), interpolate_arrays(start.products, end.products)
    )
    return certify_iterate(problem, Iterate(cached.beta, None, b), cached)


def _add_tie_width(problem: Problem, before: Certificate, after: Certificate) -> Certificate:
    """Keep the rows that were on the margin in zone 2, with an allowance for rows that were aggregated."""
    was_tied = abs(problem.terms.target - before.scores) <= compute_zone_tolerance(problem, before)
    shift = abs(after.scores - before.scores)[was_tied].max(initial=0)
    return replace(after, tie_width=4 * float(shift))
