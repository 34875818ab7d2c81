"""Compiled stages that give linear problems an explicit w, and certify it on the rows as given."""

from typing import Any, NamedTuple

import numpy as np

from svmsolve.certificate.feasibility import make_feasible
from svmsolve.certificate.kkt import compute_row_violation
from svmsolve.certificate.objectives import bound_norm_rounding, compute_stationarity_gap, fill_residuals
from svmsolve.certificate.rounding import compute_score_tolerance
from svmsolve.certificate.zones import adjust_zone_tolerance
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.jit import compiled, inlined
from svmsolve.compute.linalg import compute_dot, copy_vector, fill_vector
from svmsolve.compute.llvm.concurrency import atomic_load
from svmsolve.compute.matrix.row_loops import (
    RowData,
    add_row,
    add_rows,
    compute_row_dot,
    get_entry,
    get_row_range,
)
from svmsolve.compute.matrix.rows import Rows
from svmsolve.engine.batch.formulations import (
    CompiledFormulation,
    CompiledStandardFormulation,
    EvaluatedModel,
    convert_terms,
    record_objectives,
)
from svmsolve.engine.batch.state import (
    BatchResults,
    PackedProblems,
    Status,
    fill_terms,
    get_terms_view,
    record_gap,
)
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.solvers.smooth_hinge.compiled import FAILED, NewtonWorkspace, run_newton


class LinearProblems(NamedTuple):
    """Problems with one weighting and one C, and the first such slice of their results."""

    packed: PackedProblems
    weights: Floats
    C: float
    tol: float
    rows: RowData
    centered_rows: RowData
    center: Floats  # empty if it is 0
    max_squared_norm: float  # of a centered row
    beta: Floats
    products: Floats
    records: Array

    @classmethod
    def from_results(
        cls,
        packed: PackedProblems,
        weights: Floats,
        C: float,
        tol: float,
        rows: Rows,
        centered: Rows,
        results: BatchResults,
    ) -> "LinearProblems":
        center = centered.center if centered.center.any() else centered.center[:0]
        data = rows.data, centered.data, center, float(centered.squared_norms.max())
        return cls(packed, weights, C, tol, *data, *(array[0, 0] for array in results))


@compiled
def certify_weights(
    problems: LinearProblems,
    selected: Indices,
    formulation: CompiledFormulation,
    vectors: Floats,
    errors: Floats,
    W: Floats,
) -> None:
    """Put w = Σβx in the row of `W` of each selected problem that is certified, and certify that model.

    If `W` has fewer rows than there are problems, its first row is scratch space, and is left as zeros.
    """
    packed = problems.packed
    is_scratch = len(W) < len(problems.records)
    for problem in selected:
        result = problems.records[problem]
        if result.status != Status.CONVERGED and result.status != Status.TIES:
            continue
        members = packed.rows[packed.starts[problem] : packed.starts[problem + 1]]
        beta = problems.beta[packed.starts[problem] : packed.starts[problem + 1]]
        w = W[0 if is_scratch else problem]
        for i in range(len(members)):
            if beta[i] != 0:
                add_row(problems.centered_rows, members[i], beta[i], w)

        terms = get_terms_view(packed, problem, vectors)
        fill_terms(packed, problem, problems.weights, problems.C, terms)
        terms = convert_terms(formulation, terms, result)
        residuals = vectors[3, : len(members)]
        offset = _score_rows(problems, problem, terms, w, residuals)
        rounding = bound_norm_rounding(
            problems.centered_rows, members, beta, w, problems.max_squared_norm, errors
        )
        norm_squared = (
            _compute_norm_and_clear(problems.centered_rows, members, beta, w)
            if is_scratch
            else compute_dot(w, w)
        )
        model = EvaluatedModel(beta, residuals, norm_squared, norm_squared + rounding)
        record_objectives(formulation, terms, model, result)
        if not record_gap(terms, beta, residuals, 0.0, result) <= problems.tol:
            result.status = Status.PRECISION_LOSS.value

        tolerance = compute_score_tolerance(1.0, offset)
        if result.is_exact:  # its tolerance is finer at a tiny C, and only the offset is new
            tolerance = max(result.zone_tolerance, compute_score_tolerance(0.0, offset))
        for i in range(len(members)):
            result.is_exact &= (
                compute_row_violation(
                    beta[i], terms.lower_bound[i], terms.upper_bound[i], terms.epsilon, residuals[i]
                )
                <= tolerance
            )
        result.zone_tolerance = adjust_zone_tolerance(terms, beta, residuals, tolerance, result.is_exact)


def solve_smooth(problems: LinearProblems, cancel_flag: Array, W: Floats) -> None:
    """Solve problems with a smooth loss, each on all the rows, by one outer iteration of Newton's method.

    This needs no kernel values and no polish. Each problem's w goes to its row of `W`.
    """
    n, d = len(problems.weights), W.shape[1]
    _solve_smooth(problems, cancel_flag, np.empty((3, n)), np.empty(d), NewtonWorkspace.from_size(n, d), W)


@compiled
def _solve_smooth(
    problems: LinearProblems,
    cancel_flag: Array,
    vectors: Floats,
    errors: Floats,
    space: NewtonWorkspace,
    W: Floats,
) -> None:
    packed = problems.packed
    centered = problems.centered_rows
    for problem in range(len(W)):
        if atomic_load(cancel_flag, 0):
            return
        terms = get_terms_view(packed, problem, vectors)
        fill_terms(packed, problem, problems.weights, problems.C, terms)
        members = packed.rows[packed.starts[problem] : packed.starts[problem + 1]]
        beta = problems.beta[packed.starts[problem] : packed.starts[problem + 1]]
        fill_vector(space.z, 0.0)
        if not _has_both_classes(terms) or run_newton(centered, terms, beta, space) == FAILED:
            continue

        result: Any = problems.records[problem]
        w = W[problem]
        copy_vector(space.z[: len(w)], w)
        result.b = space.z[-1]
        result.zone_tolerance = compute_score_tolerance(
            1.0, _score_rows(problems, problem, terms, w, space.residuals)
        )
        make_feasible(terms, beta)
        fill_vector(space.dual_weights, 0.0)
        add_rows(centered, 0, len(beta), beta, 0.0, space.dual_weights)
        dual_weights = space.dual_weights[: len(w)]
        rounding = bound_norm_rounding(
            centered, members, beta, dual_weights, problems.max_squared_norm, errors
        )
        model = EvaluatedModel(
            beta, space.residuals, compute_dot(w, w), compute_dot(dual_weights, dual_weights) + rounding
        )
        record_objectives(CompiledStandardFormulation(), terms, model, result)
        gap = record_gap(terms, beta, space.residuals, compute_stationarity_gap(w, dual_weights), result)
        result.status = (Status.CONVERGED if gap <= problems.tol else Status.PRECISION_LOSS).value
        result.iteration_count = 1
        result.is_newton = True


@inlined
def _score_rows(
    problems: LinearProblems, problem: int, terms: QPTerms, w: Floats, residuals: Floats
) -> float:
    """Convert the record's b from the centered rows to those given, and compute products and residuals.

    Returns the size of the terms that all scores share, which sets their rounding error.
    """
    result = problems.records[problem]
    offset = 0.0
    for column in range(len(problems.center)):
        result.b -= problems.center[column] * w[column]
        offset += abs(problems.center[column] * w[column])
    start = problems.packed.starts[problem]
    products = problems.products[start : start + len(residuals)]
    for i in range(len(residuals)):
        products[i] = compute_row_dot(problems.rows, problems.packed.rows[start + i], w)
    fill_residuals(terms.target, products, result.b, residuals)
    return offset + float(abs(result.b))


@inlined
def _compute_norm_and_clear(rows: RowData, members: Indices, beta: Floats, w: Floats) -> float:
    """‖w‖² for w = Σβx. It visits only the columns in use, and resets each to 0."""
    norm_squared = 0.0
    for i in range(len(members)):
        start, stop = get_row_range(rows, members[i])
        for k in range(start, stop if beta[i] != 0 else start):
            column, _ = get_entry(rows, members[i], k)
            norm_squared += w[column] * w[column]
            w[column] = 0.0
    return norm_squared


@inlined
def _has_both_classes(terms: QPTerms) -> bool:
    has_negative = False
    has_positive = False
    for i in range(len(terms.cost)):
        has_negative |= terms.lower_bound[i] < 0
        has_positive |= terms.upper_bound[i] > 0
    return has_negative and has_positive
