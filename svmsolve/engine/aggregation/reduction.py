"""Row aggregation: solves a large linear hinge problem through a sequence of reduced problems.

Solve a sample, which gives the *pilot* model. Keep the rows near its margin, and replace the others by one
weighted centroid per group: rows with the same kind of box, on the same side of the margin. The result is an
ordinary problem. Its β, distributed over each centroid's rows, is feasible for the full dual, and is optimal
if no aggregated row changes side. Add the rows that do, and repeat.

The rows may be in many blocks, on other machines. blocks.py has the code that runs on each block.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy.sparse as sp

from svmsolve.certificate.bounds import Certificate, compute_residuals
from svmsolve.certificate.objectives import (
    UNKNOWN_BOUNDS,
    ObjectiveBounds,
    compute_dual_objective,
    compute_primal_objective,
    compute_stationarity_gap,
)
from svmsolve.certificate.stopping import ScoreSpread, compute_score_spread, scale_gap
from svmsolve.certificate.zones import compute_zone_tolerance
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.matrix.rows import Rows
from svmsolve.compute.matrix.sampling import sample_rows
from svmsolve.engine.aggregation.blocks import (
    GROUP_COUNT,
    BlockPlan,
    BlockReport,
    RowBlock,
    compute_margin_distance,
)
from svmsolve.engine.driver import SolveFunction
from svmsolve.engine.reporting import SolveInfo
from svmsolve.engine.ties import SAMPLE_SMOOTHING_WIDTH, has_ties, rank_by_reference, solve_smoothed
from svmsolve.problem.data import LinearData
from svmsolve.problem.problem import Problem
from svmsolve.problem.qp_terms import QPTerms, concatenate_terms
from svmsolve.solvers.protocol import Settings

SAMPLE_FACTOR = 0.5  # a sample of k rows puts about n√(d/k) on the wrong side, which equals k at d^⅓ n^⅔
MIN_STRATUM_SAMPLE = 50  # rows from each block, so that a rare class is represented
BAND_FACTOR = 2  # band rows per sampled row; fewer underconstrain the first model, and waste an iteration
PILOT_TOL = 1e-3  # the sampling error is larger
TOL_FRACTION = 0.3  # of tol, for a reduced problem; the rest is for aggregated rows that just cross
MAX_TIED_FRACTION = 0.1  # of the rows; ordinary noise puts a hundred times fewer on the margin
MAX_STALL_ITERATIONS = 20  # each may double the kept rows, so this many can reach all rows


class RowPlan(Protocol):
    """What a block of rows needs for one pass of a linear problem."""

    @property
    def w(self) -> Floats | None: ...  # None while there is no model to evaluate
    @property
    def b(self) -> float: ...
    @property
    def zone_tolerance(self) -> float: ...

    def evaluate_block(self, block: RowBlock) -> tuple[Any, Floats, Floats]:
        """Return the report, and each row's β and score, which stay on the worker."""

    def expand_beta(self, block: RowBlock) -> Floats: ...


class PassResult(NamedTuple):
    """One outer iteration's solution, as the blocks evaluated it on all rows."""

    certificate: Certificate  # of the client's problem
    info: SolveInfo
    plans: Sequence[RowPlan]
    bounds: ObjectiveBounds


def compute_sample_size(n: float, d: int) -> int:
    return int(min(n, max(SAMPLE_FACTOR * math.sqrt(d) * n ** (2 / 3), 4 * d, 2 * MIN_STRATUM_SAMPLE)))


def derive_inner_settings(settings: Settings) -> Settings:
    """The settings of a reduced problem, from those of the full problem."""
    return replace(settings, tol=TOL_FRACTION * settings.tol, progress=False, break_ties=False)


def sample_strata(
    strata: Array, weights: Floats, fraction: float, min_count: int
) -> Iterator[tuple[Indices, Indices]]:
    """Yield each stratum's rows of positive weight, and its sample. `strata` holds small integers."""
    has_weight = weights > 0
    for stratum in np.flatnonzero(np.bincount(strata[has_weight])):
        members = np.flatnonzero((strata == stratum) & has_weight)
        yield members, sample_rows(members, max(fraction, min_count / len(members)))


def sample_block(strata: Array, weights: Floats, fraction: float) -> tuple[Indices, Floats, Floats]:
    """A stratified sample: its indices, the factors on its weights, and the rows that each one represents."""
    # The second term keeps small blocks from being sampled in full.
    min_count = min(MIN_STRATUM_SAMPLE, math.ceil(fraction * len(strata)))
    factors = np.zeros(len(strata))
    multiplicities = np.zeros(len(strata))
    for members, sampled in sample_strata(strata, weights, fraction, min_count):
        factors[sampled] = weights[members].sum() / weights[sampled].sum()
        multiplicities[sampled] = len(members) / len(sampled)
    indices = np.flatnonzero(multiplicities)
    return indices, factors[indices], multiplicities[indices]


def stack_rows(parts: Sequence[Rows]) -> Rows:
    matrices = [part.to_matrix() for part in parts]
    if any(part.is_sparse for part in parts):
        return Rows.from_matrix(sp.vstack([sp.csr_matrix(matrix) for matrix in matrices], "csr", np.float64))
    return Rows.from_matrix(np.concatenate(matrices, dtype=np.float64))


def create_problem(block: RowBlock) -> Problem:
    terms = block.terms
    return Problem(LinearData.from_rows(block.rows, center=terms.has_intercept and not terms.total), terms)


def _build_reduced_problem(
    reports: Sequence[Sequence[BlockReport]], center: Floats, template: QPTerms
) -> tuple[Problem, Indices]:
    """The problem on each block's kept rows followed by the centroids, and each centroid's group."""
    kept = [report.added_rows for history in reports for report in history]
    block_sums = [history[-1].group_sums for history in reports]
    row_sums = np.sum([sums.rows for sums in block_sums], axis=0)
    target, lower_bound, upper_bound, cost = np.sum([sums.terms for sums in block_sums], axis=0)
    groups = np.flatnonzero(cost > 0)
    cost = cost[groups]
    centroids = Rows.from_matrix(row_sums[groups] / cost[:, None] + center)
    centroid_terms = template._replace(
        target=target[groups] / cost,
        lower_bound=lower_bound[groups],
        upper_bound=upper_bound[groups],
        cost=cost,
    )
    rows = stack_rows([*(part.rows for part in kept), centroids])
    terms = concatenate_terms([*(part.to_terms(template) for part in kept), centroid_terms])
    return create_problem(RowBlock(rows, terms)), groups


def compute_distances(problem: Problem, certificate: Certificate) -> Floats:
    """Each row's distance from the margin of `certificate`."""
    residuals = compute_residuals(problem.terms, certificate.products, certificate.b)
    return compute_margin_distance(problem.terms, residuals)


def is_heavily_tied(sample: Problem, pilot: Certificate, multiplicities: Floats | None = None) -> bool:
    """Whether over MAX_TIED_FRACTION of the rows are on the margin, as when most targets are 0."""
    is_tied = compute_distances(sample, pilot) < SAMPLE_SMOOTHING_WIDTH
    return bool(np.average(is_tied, weights=multiplicities) > MAX_TIED_FRACTION)


def _solve_sample(
    sample: Problem, solve: SolveFunction, settings: Settings
) -> tuple[Certificate, Certificate]:
    """Return the pilot, which selects the first rows to keep, and the reference, which ranks tied rows."""
    pilot, _ = solve(sample, replace(derive_inner_settings(settings), tol=PILOT_TOL, should_polish=False))
    reference = pilot
    if settings.break_ties and has_ties(sample, pilot):
        reference = solve_smoothed(sample, SAMPLE_SMOOTHING_WIDTH, settings, solve)
    if sample.is_regression and is_heavily_tied(sample, pilot):
        # The pilot's own error would determine the tied rows' groups. Under a smoothed loss, a row's side of
        # the margin gives the sign of its β, so each centroid's β can have the sign that its rows need.
        pilot = solve_smoothed(sample, SAMPLE_SMOOTHING_WIDTH, settings, solve)
    return pilot, reference


class Aggregation:
    """The caller alternates `create_plans`, one pass over the blocks, and `evaluate_reports`."""

    def __init__(
        self,
        sample: Problem,
        multiplicities: Floats,
        block_count: int,
        solve: SolveFunction,
        settings: Settings,
        smoothed: Certificate | None = None,
    ) -> None:
        """`smoothed` is the sample's solution under a smoothed loss, if the caller has it."""
        self._solve = solve
        self._settings = settings
        pilot, self._reference = (smoothed, smoothed) if smoothed else _solve_sample(sample, solve, settings)
        assert pilot.w is not None
        n = float(multiplicities.sum())
        fraction = min(1.0, BAND_FACTOR * compute_sample_size(n, sample.linear.rows.d) / n)
        distances = compute_distances(sample, pilot)
        band_width = float(np.quantile(distances, fraction, weights=multiplicities, method="inverted_cdf"))
        self._first_plan = BlockPlan(pilot.w, pilot.b, band_width, fraction, sample.linear.centered.center)
        self._terms = sample.terms.take(np.empty(0, np.intp))
        self._reports: list[list[BlockReport]] = [[] for _ in range(block_count)]  # of every pass so far
        self._solved: tuple[PassResult, ScoreSpread] | None = None
        self.is_finished = False  # whether no aggregated row changed side

    def create_plans(self) -> Sequence[RowPlan]:
        """From the second pass on, this solves the reduced problem."""
        if not self._reports[0]:
            return [self._first_plan] * len(self._reports)
        settings = self._settings
        reduced, groups = _build_reduced_problem(self._reports, self._first_plan.center, self._terms)
        certificate, info = self._solve(reduced, derive_inner_settings(settings))
        if settings.break_ties and info.status == "converged" and has_ties(reduced, certificate):
            certificate = rank_by_reference(reduced, self._reference, settings, self._solve)
        kept = [np.concatenate([report.added_indices for report in history]) for history in self._reports]
        *kept_betas, centroid_beta = np.split(certificate.beta, np.cumsum([len(indices) for indices in kept]))
        group_beta = np.zeros(GROUP_COUNT)
        group_beta[groups] = centroid_beta / reduced.terms.cost[reduced.n - len(groups) :]
        tolerance = compute_zone_tolerance(reduced, certificate)
        plan = replace(
            self._first_plan,
            w=certificate.w,
            b=certificate.b,
            group_beta=group_beta,
            zone_tolerance=tolerance,
        )
        plans = [
            replace(plan, kept_indices=indices, kept_beta=beta)
            for indices, beta in zip(kept, kept_betas, strict=True)
        ]
        # Aggregation cannot increase the spread, so the reduced problem's gives a stricter stopping gap.
        residuals = compute_residuals(reduced.terms, certificate.products, certificate.b)
        spread = compute_score_spread(reduced.terms, certificate.beta, residuals)
        self._solved = PassResult(certificate, info, plans, UNKNOWN_BOUNDS), spread
        return plans

    def evaluate_reports(self, reports: Sequence[BlockReport]) -> PassResult | None:
        """None after the first pass, which has no model to evaluate."""
        for history, report in zip(self._reports, reports, strict=True):
            history.append(report)
        if self._solved is None:
            return None
        result, spread = self._solved
        self.is_finished = not any(len(report.added_indices) for report in reports)
        return result._replace(
            certificate=replace(result.certificate, exact=result.certificate.exact and self.is_finished),
            bounds=_sum_bounds(self._terms, result.certificate, spread, reports),
        )


def _sum_bounds(
    terms: QPTerms, certificate: Certificate, spread: ScoreSpread, reports: Sequence[BlockReport]
) -> ObjectiveBounds:
    """The bounds of a reduced problem's solution on all rows, from each block's report."""
    assert certificate.w is not None
    dual_weights = np.sum([report.dual_weights for report in reports], axis=0)
    loss = sum(report.loss_sum for report in reports)
    primal = compute_primal_objective(terms, loss, certificate.norm_squared, certificate.b)
    dual = compute_dual_objective(
        sum(report.gain_sum for report in reports), float(dual_weights @ dual_weights)
    )
    if certificate.degenerate:  # it was moved off the optimum, within tol, to rank its tied rows
        return ObjectiveBounds(primal, dual)
    summed_gap = sum(report.row_gap for report in reports) + compute_stationarity_gap(
        certificate.w, dual_weights
    )
    return ObjectiveBounds(primal, dual, scale_gap(primal, dual, summed_gap, spread))
