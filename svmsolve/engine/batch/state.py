"""The inputs, the iteration state and the results of the compiled executor."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from svmsolve.certificate.objectives import compute_relative_gap
from svmsolve.certificate.polish.kernel_system import KernelSystem
from svmsolve.certificate.stopping import compute_stopping_gap
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.jit import inlined
from svmsolve.problem.qp_terms import QPTerms


class Status(IntEnum):
    """Why the last compiled stage ended a solve. Any status but CONVERGED leaves it for a later stage.

    The driver's outcome is not one of these, but a `SolveInfo` in `FitJob.runs`.
    """

    PENDING = 0  # no compiled stage has a result
    CONVERGED = 1
    TIES = 2  # certified, but many rows share a score, and only the driver ranks them
    INEXACT = 3  # certified, but only the driver's polish can make it exact
    WORK_LIMIT = 4  # the stage has cost about what the next one would
    PRECISION_LOSS = 5  # rounding keeps the gap above tol
    NO_MARGIN = 6  # a ν problem has ρ ≤ 0 or ε = 0
    ITERATION_LIMIT = 7  # max_iter
    CANCELLED = 8  # by time_limit or Ctrl-C


# One record for each solve. The objectives are those of its β and b, unless its gap is 1.
RESULT = np.dtype(
    [
        ("b", np.float64),
        ("primal", np.float64),
        ("dual", np.float64),
        ("gap", np.float64),
        ("norm_squared", np.float64),
        ("zone_tolerance", np.float64),
        ("margin_parameter", np.float64),  # ρ or ε of a ν problem
        ("iteration_count", np.int32),  # outer iterations, over all stages
        ("status", np.int8),
        ("is_newton", np.bool_),  # whether the last compiled stage was Newton's method, and not SMO
        ("is_exact", np.bool_),
        ("is_degenerate", np.bool_),
    ],
    align=True,
)


class BatchResults(NamedTuple):
    """Arrays by weighting, by C, and then by entry or by problem."""

    beta: Floats
    products: Floats  # each entry's score, without b
    records: Array  # of RESULT

    @classmethod
    def allocate(
        cls, weighting_count: int, C_count: int, entry_count: int, problem_count: int
    ) -> "BatchResults":
        beta, products = np.zeros((2, weighting_count, C_count, entry_count))
        return cls(beta, products, np.zeros((weighting_count, C_count, problem_count), RESULT))


class PackedProblems(NamedTuple):
    """Problems on subsets of one data set, in CSR-like arrays. An *entry* is one row of one problem."""

    starts: Indices  # problem p has the entries from starts[p] up to starts[p + 1]
    rows: Indices  # each entry's row in the data set
    terms: QPTerms  # of each entry, at C = 1 and a sample weight of 1


class StoppingCriteria(NamedTuple):
    tol: float
    max_iterations: int
    max_work: float  # multiply-adds for one problem
    value_cost: float  # multiply-adds for one kernel value, to judge whether the polish is affordable
    is_distance_kernel: bool  # which decides the test for ties
    cancel_flag: Array  # from `get_cancel_flag`


class IterationState(NamedTuple):
    """The current problem and its iterate, as views of a `Workspace`."""

    terms: QPTerms
    system: KernelSystem  # holds Kβ and b
    beta: Floats
    residuals: Floats
    gradient: Floats
    saved_beta: Floats
    saved_products: Floats
    sides: Array


@inlined
def get_terms_view(problems: PackedProblems, problem: int, vectors: Floats) -> QPTerms:
    """One problem's terms. `fill_terms` writes their bounds and costs, in the first three `vectors`."""
    unit_terms = problems.terms
    start = problems.starts[problem]
    n = problems.starts[problem + 1] - start
    return QPTerms(
        unit_terms.target[start : start + n],
        vectors[0, :n],
        vectors[1, :n],
        vectors[2, :n],
        unit_terms.smoothing_width,
        unit_terms.power,
        unit_terms.epsilon,
        unit_terms.total,
        unit_terms.has_intercept,
    )


@inlined
def fill_terms(problems: PackedProblems, problem: int, weights: Floats, C: float, terms: QPTerms) -> None:
    unit_terms = problems.terms
    start = problems.starts[problem]
    for i in range(len(terms.cost)):
        cost = C * weights[problems.rows[start + i]]
        terms.cost[i] = cost * unit_terms.cost[start + i]
        terms.lower_bound[i] = cost * unit_terms.lower_bound[start + i] if cost > 0 else 0.0
        terms.upper_bound[i] = cost * unit_terms.upper_bound[start + i] if cost > 0 else 0.0


@inlined
def record_gap(
    terms: QPTerms, beta: Floats, residuals: Floats, stationarity_gap: float, result: Any
) -> float:
    """Write the relative gap between the objectives in `result`, and return the stopping gap."""
    result.gap = compute_relative_gap(result.primal, result.dual)
    return compute_stopping_gap(terms, beta, residuals, result.primal, result.dual, stationarity_gap)
