"""Assembles the solutions of several binary problems into one scorer.

A large linear model stores w as Σβx. A solver's w differs from that sum by its tolerance, and on badly scaled
columns the sum loses digits to cancellation. So it replaces w only if it is the same model and can be
certified separately.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from svmsolve.certificate.bounds import Certificate, certify_iterate
from svmsolve.certificate.postprocessing import postprocess_solution
from svmsolve.certificate.stopping import compute_bounds
from svmsolve.certificate.zones import compute_zone_tolerance
from svmsolve.compute.arrays import EPSILON, Array, Floats, Matrix
from svmsolve.problem.problem import Problem
from svmsolve.results.fit_result import SupportLayout
from svmsolve.results.scorers import FactoredScorer, KernelScorer, LinearScorer
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.job import FitJob, ResultIndex
from svmsolve.tasks.multiclass import ClassProblemSet
from svmsolve.tasks.planner import WeightOutput
from svmsolve.tasks.problem_set import ProblemSet, Subproblem
from svmsolve.tasks.task import Task

# A dense w per problem predicts fastest, so it is used while it is small, or not far larger than X.
SMALL_W_ENTRIES = 250_000
MAX_W_TO_X_RATIO = 8
MAX_W_CHANGE = 1e-4  # relative to ‖w‖; a gap of 1e-6 allows ten times as much
# Prediction sums the terms in a different order than the certificate, which must not matter.
MAX_SCORE_ROUNDING = 1e-11  # far below the zone tolerance
MAX_GAP_ROUNDING = 1e-3  # relative to tol


def build_support_layout(problem_set: ClassProblemSet, beta: Floats) -> SupportLayout:
    """`beta` is by entry."""
    table = problem_set.to_table(beta)
    is_used = np.asarray(table.any(axis=1))
    support = problem_set.grouped_rows[is_used[problem_set.grouped_rows]]
    starts = np.searchsorted(problem_set.data.codes[support], np.arange(len(problem_set.data.classes) + 1))
    return SupportLayout(support, table[support], starts)


def build_kernel_scorer(problem_set: ClassProblemSet, layout: SupportLayout, b: Floats) -> KernelScorer:
    scorer = KernelScorer.from_support(
        problem_set.form.kernel, problem_set.data.rows, layout.support, layout.coef, b
    )
    if problem_set.scheme == "ovo":
        return replace(scorer, starts=layout.starts, outputs=problem_set.pairs.problems)
    return replace(scorer, class_starts=layout.starts) if problem_set.scheme == "ovr" else scorer


class LinearFitJob(FitJob):
    """Stores only as much of each problem's w as the joint scorer needs."""

    problem_set: ClassProblemSet

    def __init__(
        self,
        problem_set: ClassProblemSet,
        settings: Settings,
        report: Callable[[int], None],
        keeps_dense_w: bool,
    ) -> None:
        rows = problem_set.data.rows
        max_entries = max(SMALL_W_ENTRIES, MAX_W_TO_X_RATIO * rows.entry_count)
        is_dense = (
            keeps_dense_w or problem_set.scheme == "binary" or problem_set.count * rows.d <= max_entries
        )
        output = WeightOutput.DENSE if is_dense else WeightOutput.FACTORED
        super().__init__(
            problem_set, problem_set.data.weights[None], [problem_set.form.C], settings, report, output
        )
        # Without a dense W, w = scale_factor × Σβx, or else the problem's w is stored explicitly.
        self._scale_factors = np.ones(problem_set.count)
        self._explicit_w: dict[int, Matrix] = {}

    def accept_solution(
        self, index: ResultIndex, subproblem: Subproblem[Task], certificate: Certificate
    ) -> Certificate:
        """Returns the certificate of the w that will predict."""
        if self.W is not None:
            return super().accept_solution(index, subproblem, certificate)
        expansion = _expand_in_support_vectors(subproblem.task.problem, certificate, self.settings.tol)
        if expansion is not None:
            self._scale_factors[index.problem] = expansion.scale_factor
            return expansion.certificate
        assert certificate.w is not None
        rows = self.problem_set.data.rows
        self._scale_factors[index.problem] = 0
        w = subproblem.expand_weights(certificate.w, rows.d)[None]
        self._explicit_w[index.problem] = sp.csr_matrix(w) if rows.is_sparse else w
        return certificate

    def build_scorer(self, beta: Floats, layout: SupportLayout, b: Floats) -> LinearScorer | FactoredScorer:
        """The support vectors come first. An explicit w is an extra vector with a coefficient of 1."""
        if self.W is not None:
            return LinearScorer(self.W, b)
        problem_set = self.problem_set
        rows = problem_set.data.rows
        explicit_problems = sorted(self._explicit_w)
        support_count = len(layout.support)
        support_indices = np.zeros(rows.n, np.intp)
        support_indices[layout.support] = np.arange(support_count)
        factors = beta * self._scale_factors.repeat(problem_set.sizes)
        nonzero = np.flatnonzero(factors)
        problems = np.append(
            np.searchsorted(problem_set.starts, nonzero, side="right") - 1, explicit_problems
        ).astype(np.intp)
        columns = np.append(
            support_indices[problem_set.rows[nonzero]], support_count + np.arange(len(explicit_problems))
        )
        values = np.append(factors[nonzero], np.ones(len(explicit_problems)))
        coef = sp.csr_matrix(
            (values, (problems, columns)), shape=(problem_set.count, support_count + len(explicit_problems))
        )
        vector_blocks = [
            rows.take(layout.support).to_matrix(),
            *(self._explicit_w[problem] for problem in explicit_problems),
        ]
        stacked = (
            sp.vstack(vector_blocks, "csr", np.float64)
            if rows.is_sparse
            else np.vstack(vector_blocks, dtype=np.float64)
        )
        return FactoredScorer(coef, stacked, b)


class _SupportExpansion(NamedTuple):
    certificate: Certificate
    scale_factor: float  # w = scale_factor × Σβx; slightly above 1 where that removes all slack


def _expand_in_support_vectors(
    problem: Problem, original: Certificate, tol: float
) -> _SupportExpansion | None:
    """The solution whose w is a multiple of Σβx, or None if it would be worse than `original`."""
    # A hard margin allows no slack, even from rounding. Tie-breaking changes w but not β.
    # A ν-SVC's certificate is on a different scale than its problem.
    if (
        problem.is_hard_margin
        or original.degenerate
        or original.margin_parameter is not None
        or problem.l1 > 0
    ):
        return None
    assert original.w is not None
    rows = problem.linear.rows
    dual_weights = rows.combine_rows(original.beta)[:-1]
    if not np.linalg.norm(dual_weights - original.w) < MAX_W_CHANGE * np.linalg.norm(original.w):
        return None
    row_norms = np.sqrt(rows.squared_norms)
    score_rounding = EPSILON * (abs(original.beta) @ row_norms) * row_norms.max()
    if not _is_rounding_negligible(score_rounding, problem.terms.cost.sum(), original.primal, tol):
        return None

    certificate = postprocess_solution(
        problem, certify_iterate(problem, original.point._replace(w=dual_weights))
    )
    if compute_bounds(problem, certificate).stopping_gap > max(
        tol, compute_bounds(problem, original).stopping_gap
    ):
        return None
    if original.exact and abs(certificate.scores - original.scores).max() > compute_zone_tolerance(
        problem, original
    ):
        return None
    scale_factor = np.sqrt(certificate.norm_squared) / np.linalg.norm(dual_weights)
    return _SupportExpansion(replace(certificate, exact=original.exact), float(scale_factor))


def find_precise_sums(
    problem_set: ProblemSet, weights: Floats, beta: Floats, records: Array, tol: float
) -> Array:
    """Which of a batch's linear models can be stored as Σβx. `beta` is by entry."""
    starts = problem_set.starts[:-1]
    row_norms = np.sqrt(problem_set.data.rows.squared_norms)[problem_set.rows]
    score_rounding = (
        EPSILON * np.add.reduceat(abs(beta) * row_norms, starts) * np.maximum.reduceat(row_norms, starts)
    )
    total_cost = problem_set.form.C * np.add.reduceat(weights[problem_set.rows], starts)
    if (
        problem_set.form.has_margin_parameter
    ):  # its objective is negative, and precedes the division of the model by ρ
        total_cost *= records["margin_parameter"]
    return _is_rounding_negligible(score_rounding, total_cost, np.asarray(abs(records["primal"])), tol)


def _is_rounding_negligible(
    score_rounding: Floats, total_cost: Floats | float, primal: Floats | float, tol: float
) -> Array:
    """Whether a certificate remains valid under this much score rounding. Arrays are by problem."""
    is_small: Array = score_rounding <= MAX_SCORE_ROUNDING
    return is_small & (score_rounding * total_cost <= MAX_GAP_ROUNDING * tol * primal)
