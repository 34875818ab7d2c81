"""Row aggregation of a problem in memory, which keeps the QPs of `primal` and `dual` small."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.bounds import Certificate
from svmsolve.compute.arrays import Floats
from svmsolve.compute.matrix.rows import Rows
from svmsolve.compute.matrix.sampling import sample_rows
from svmsolve.engine.aggregation import reduction
from svmsolve.engine.aggregation.blocks import RowBlock
from svmsolve.engine.driver import SolveFunction
from svmsolve.engine.ties import SAMPLE_SMOOTHING_WIDTH, SMOOTHING_WIDTH, solve_smoothed
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.problem.qp_terms import concatenate_terms
from svmsolve.solvers.protocol import Candidate, CandidateGenerator, Settings

MIN_AGGREGATION_ROWS = 5000  # cvxpy solves a smaller QP in about a second
MAX_SAMPLE_FRACTION = 0.1  # of the rows; the reduced problems together are as large as five samples


class Pilot(NamedTuple):
    """A sample, and its solution under a slightly smoothed loss."""

    problem: Problem
    multiplicities: Floats  # the number of rows that each sampled row represents
    certificate: Certificate

    @property
    def has_many_ties(self) -> bool:
        return reduction.is_heavily_tied(self.problem, self.certificate, self.multiplicities)


def should_aggregate(problem: Problem) -> bool:
    if (
        not problem.is_linear
        or problem.terms.smoothing_width
        or problem.is_hard_margin
        or problem.has_nu
        or problem.l1
    ):
        return False
    n = len(problem.weighted_indices)
    return (
        n > MIN_AGGREGATION_ROWS
        and reduction.compute_sample_size(n, problem.linear.rows.d) < MAX_SAMPLE_FRACTION * n
    )


def generate_candidates(problem: Problem, solve: SolveFunction, settings: Settings) -> CandidateGenerator:
    pilot = solve_pilot(problem, solve, settings)
    if pilot.has_many_ties:
        yield _solve_tied_problem(problem, solve, settings)
    for result in aggregate_rows(problem, pilot, solve, settings):
        beta = result.plans[0].expand_beta(RowBlock(problem.linear.rows, problem.terms))
        iterate = Iterate(beta, result.certificate.w, result.certificate.b)
        yield Candidate(iterate, result.bounds, result.info.solver, result.info.backend)


def solve_pilot(problem: Problem, solve: SolveFunction, settings: Settings) -> Pilot:
    """The sample is stratified, so it has both classes, however rare one is."""
    rows = problem.linear.rows
    terms = problem.terms
    n = len(problem.weighted_indices)
    indices, factors, multiplicities = reduction.sample_block(
        terms.upper_bound > 0, terms.cost, reduction.compute_sample_size(n, rows.d) / n
    )
    sample = reduction.create_problem(RowBlock(rows.take(indices), terms.take(indices).scale_costs(factors)))
    return Pilot(sample, multiplicities, solve_smoothed(sample, SAMPLE_SMOOTHING_WIDTH, settings, solve))


def aggregate_rows(
    problem: Problem, pilot: Pilot, solve: SolveFunction, settings: Settings
) -> Iterator[reduction.PassResult]:
    """Aggregate with all rows as one block. The caller has all the rows, so it breaks any ties."""
    inner = replace(settings, break_ties=False)
    aggregation = reduction.Aggregation(
        pilot.problem, pilot.multiplicities, 1, solve, inner, pilot.certificate
    )
    while not aggregation.is_finished:
        (plan,) = aggregation.create_plans()
        report, _, _ = plan.evaluate_block(RowBlock(problem.linear.rows, problem.terms))
        if result := aggregation.evaluate_reports([report]):
            yield result


def _solve_tied_problem(problem: Problem, solve: SolveFunction, settings: Settings) -> Candidate:
    """Aggregate a problem in which many rows tie on the margin, as when a class is rare and w = 0.

    A tied row's score does not determine its β, so `aggregate_rows` would have to keep most of them. Instead,
    the smoothed problem on all rows gives each a β. A sample of the tied rows is kept with its full boxes,
    which fixes the margin. All other rows are aggregated by the sign of that β, weighted by its magnitude.
    """
    rows = problem.linear.rows
    terms = problem.terms
    width = min(SMOOTHING_WIDTH, reduction.TOL_FRACTION * settings.tol)
    smoothed = solve_smoothed(problem, width, settings, solve)
    beta = smoothed.beta
    distance = reduction.compute_distances(problem, smoothed)
    tied = np.flatnonzero((distance < SAMPLE_SMOOTHING_WIDTH) & (terms.cost > 0))
    sample_size = reduction.compute_sample_size(len(problem.weighted_indices), rows.d)
    kept = sample_rows(tied, sample_size / max(1, len(tied)))

    # Each centroid is a weighted mean of rows, with weights that sum to 1.
    weights = np.array([np.maximum(beta, 0), np.maximum(-beta, 0)])
    weights[:, kept] = 0
    totals = weights.sum(axis=1)
    is_used = totals > 0
    weights = weights[is_used] / totals[is_used, None]
    bounds = (totals * [1, -1])[is_used]
    centroids = np.array([rows.combine_rows(each)[:-1] for each in weights]).reshape(len(bounds), rows.d)
    centroid_terms = terms._replace(
        target=weights @ terms.target,
        lower_bound=np.minimum(bounds, 0),
        upper_bound=np.maximum(bounds, 0),
        cost=abs(bounds),
    )
    block = RowBlock(
        reduction.stack_rows([rows.take(kept), Rows.from_matrix(centroids)]),
        concatenate_terms([terms.take(kept), centroid_terms]),
    )

    certificate, info = solve(reduction.create_problem(block), reduction.derive_inner_settings(settings))
    beta = certificate.beta[len(kept) :] @ weights
    beta[kept] = certificate.beta[: len(kept)]
    return Candidate(Iterate(beta, certificate.w, certificate.b), None, info.solver, info.backend)
