"""Polishing for ν problems. The linear system has a multiplier for each side, instead of a single b:

    (Kβ)_i + multiplier of i's side = t_i    for each free row,        each side's β sum to its total

The kernel form runs in both Python and compiled code. Arrays that are indexed by side use UPPER and LOWER.
"""

import math
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from svmsolve.certificate.bounds import Certificate, KernelProducts, compute_residuals
from svmsolve.certificate.nu import (
    SCRATCH_VECTOR_COUNT,
    certify_nu,
    compute_side_violation,
    rescale_nu_certificate,
)
from svmsolve.certificate.objectives import fill_residuals
from svmsolve.certificate.polish.active_set import BOUND_TOLERANCE, solve_active_set
from svmsolve.certificate.polish.column_system import SumConstraints, solve_column_system
from svmsolve.certificate.polish.kernel_system import (
    REFINEMENT_STEPS,
    KernelSystem,
    factorize_free_block,
    list_free_rows,
    update_products,
)
from svmsolve.certificate.polish.solution import (
    build_kernel_system,
    is_optimal,
    polish_solution,
    should_use_column_system,
)
from svmsolve.certificate.rounding import (
    compute_margin_tolerance,
    compute_score_tolerance,
    estimate_kernel_score_scale,
)
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.jit import compiled, inlined, jitable_method
from svmsolve.compute.linalg import add_scaled, compute_dot, copy_vector, fill_vector, solve_in_place
from svmsolve.problem.nu import (
    MIN_TUBE_WIDTH,
    NuConstraint,
    compute_margin_parameter,
    compute_nu_scale_factor,
)
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.problem.qp_terms import QPTerms

UPPER, LOWER = range(2)
SIDE_SIGNS = np.array([1, -1])  # by side


class NuWorkspace(NamedTuple):
    """Preallocated buffers. All except `scratch` are indexed by side."""

    free_counts: Floats
    deficits: Floats  # the required sum minus the current sum
    multipliers: Floats
    scratch: Floats

    @classmethod
    def allocate(cls, n: int) -> "NuWorkspace":
        free_counts, deficits, multipliers = np.empty((3, 2))
        return cls(free_counts, deficits, multipliers, np.empty((SCRATCH_VECTOR_COUNT, n)))


class NuLinearSystem(Protocol):
    @property
    def products(self) -> Floats:
        """Each row's w·φ(x), after the last solve."""

    def solve_sides(self, terms: QPTerms, free_signs: Array, beta: Floats, workspace: NuWorkspace) -> bool:
        """Solve for the free rows' β, and the multiplier of each side with free rows. False on failure."""

    def compute_nu_tolerance(self, beta: Floats, b: float, scale_factor: float) -> float:
        """The residual tolerance, after the model is multiplied by `scale_factor`."""


@jitable_method
def solve_sides(
    self: NuLinearSystem, terms: QPTerms, free_signs: Array, beta: Floats, workspace: NuWorkspace
) -> bool:
    return self.solve_sides(terms, free_signs, beta, workspace)


@jitable_method
def compute_nu_tolerance(self: NuLinearSystem, beta: Floats, b: float, scale_factor: float) -> float:
    return self.compute_nu_tolerance(beta, b, scale_factor)


class NuMarginSystem(NamedTuple):
    """A `MarginSystem` with a variable margin parameter. Residuals are scaled so that it appears fixed."""

    system: NuLinearSystem
    nu: NuConstraint
    workspace: NuWorkspace

    def solve_free_rows(self, terms: QPTerms, free_signs: Array, beta: Floats, residuals: Floats) -> float:
        """`terms` are the ν problem's own, with ε set to its initial value for ν-SVR."""
        workspace = self.workspace
        if not _count_sides(self.nu.bound, free_signs, beta, workspace):
            return math.nan
        if not solve_sides(self.system, terms, free_signs, beta, workspace):
            return math.nan
        products = self.system.products
        fill_residuals(terms.target, products, 0.0, residuals)
        for side, sign in ((UPPER, 1.0), (LOWER, -1.0)):
            if not workspace.free_counts[side]:  # its multiplier may be any value in an interval
                workspace.multipliers[side] = compute_side_violation(
                    terms, beta, residuals, sign, workspace.scratch
                )[1]
        b = (workspace.multipliers[UPPER] + workspace.multipliers[LOWER]) / 2
        margin_parameter = compute_margin_parameter(
            self.nu, workspace.multipliers[UPPER], workspace.multipliers[LOWER]
        )
        if not margin_parameter > 0:
            return math.nan
        scale_factor = compute_nu_scale_factor(self.nu, margin_parameter)
        scale = terms.epsilon / margin_parameter if self.nu.is_regression else scale_factor
        fill_nu_residuals(self.nu, terms, products, b, margin_parameter, scale, residuals)
        return compute_nu_tolerance(self.system, beta, b, scale_factor)


@compiled
def fill_nu_residuals(
    nu: NuConstraint,
    terms: QPTerms,
    products: Floats,
    b: float,
    margin_parameter: float,
    scale: float,
    out: Floats,
) -> None:
    """The residuals at `margin_parameter`, times `scale`. A ν-SVC's target is ρ with the sign of the box."""
    for i in range(len(out)):
        target = (
            terms.target[i]
            if nu.is_regression
            else math.copysign(margin_parameter, terms.lower_bound[i] + terms.upper_bound[i])
        )
        out[i] = scale * (target - (products[i] + b))


@compiled
def _count_sides(nu_bound: float, free_signs: Array, beta: Floats, workspace: NuWorkspace) -> bool:
    """Set `free_counts` and `deficits`. Returns False if a side has a deficit and no free row."""
    is_feasible = True
    for side, sign in ((UPPER, 1.0), (LOWER, -1.0)):
        free_count = 0
        deficit = sign * nu_bound / 2
        for i in range(len(beta)):
            free_count += free_signs[i] == sign
            is_on_side = free_signs[i] == sign if free_signs[i] else sign * beta[i] > 0
            deficit -= beta[i] if is_on_side else 0.0
        workspace.free_counts[side] = free_count
        workspace.deficits[side] = deficit
        is_feasible &= free_count > 0 or abs(deficit) <= BOUND_TOLERANCE * nu_bound
    return is_feasible


class NuKernelSystem(NamedTuple):
    """A `NuLinearSystem` in terms of the kernel matrix."""

    kernel: KernelSystem
    products: Floats  # the same array as `kernel.products`

    def solve_sides(self, terms: QPTerms, free_signs: Array, beta: Floats, workspace: NuWorkspace) -> bool:
        kernel = self.kernel
        gradient = workspace.scratch[0, : len(beta)]
        kernel.b[0] = 0.0
        update_products(kernel, terms, beta, gradient)
        count = list_free_rows(0.0, free_signs, gradient, kernel.workspace.rows, kernel.workspace.vectors[0])
        if count > kernel.max_free_rows:
            return False
        if count:
            free_rows = kernel.workspace.rows[:count]
            K, factor, is_factored = factorize_free_block(kernel, free_rows)
            if not is_factored:
                return False
            _solve_step(
                K, factor, free_rows, free_signs, kernel.workspace.vectors[0, :count], beta, workspace
            )
            update_products(kernel, terms, beta, gradient)
        return True

    def compute_nu_tolerance(self, beta: Floats, b: float, scale_factor: float) -> float:
        return compute_score_tolerance(
            scale_factor * estimate_kernel_score_scale(beta, self.kernel.kernel_scale), scale_factor * abs(b)
        )


@compiled
def _solve_step(
    K: Floats,
    factor: Floats,
    free_rows: Indices,
    free_signs: Array,
    score_changes: Floats,
    beta: Floats,
    workspace: NuWorkspace,
) -> None:
    """Solve K·step + A p = score_changes and Aᵀ step = deficits for the step in β and the multipliers p.

    A has a column for each side, with a 1 for each of that side's free rows.
    """
    count = len(free_rows)
    upper_column = workspace.scratch[0, :count]  # the columns of K⁻¹A
    lower_column = workspace.scratch[1, :count]
    step = workspace.scratch[2, :count]
    for k in range(count):
        upper_column[k] = free_signs[free_rows[k]] > 0
        lower_column[k] = free_signs[free_rows[k]] < 0
    solve_in_place(factor, upper_column)
    solve_in_place(factor, lower_column)
    # Eliminate one multiplier at a time, since a nearly singular K makes the two columns nearly parallel.
    # The lower column is adjusted to preserve the upper sum. A side without free rows gets a pivot of 1.
    upper_pivot = _sum_side(1, upper_column, free_rows, free_signs) + (not workspace.free_counts[UPPER])
    coupling = _sum_side(1, lower_column, free_rows, free_signs) / upper_pivot
    add_scaled(lower_column, -coupling, upper_column)
    lower_pivot = _sum_side(-1, lower_column, free_rows, free_signs) + (not workspace.free_counts[LOWER])

    fill_vector(workspace.multipliers, 0.0)
    for _ in range(REFINEMENT_STEPS):
        copy_vector(score_changes, step)
        solve_in_place(factor, step)
        upper_shift = (_sum_side(1, step, free_rows, free_signs) - workspace.deficits[UPPER]) / upper_pivot
        add_scaled(step, -upper_shift, upper_column)
        lower_shift = (_sum_side(-1, step, free_rows, free_signs) - workspace.deficits[LOWER]) / lower_pivot
        add_scaled(step, -lower_shift, lower_column)
        upper_shift -= coupling * lower_shift
        workspace.multipliers[UPPER] += upper_shift
        workspace.multipliers[LOWER] += lower_shift
        for k in range(count):
            is_upper = free_signs[free_rows[k]] > 0
            beta[free_rows[k]] += step[k]
            workspace.deficits[UPPER if is_upper else LOWER] -= step[k]
            score_changes[k] -= compute_dot(step, K[k]) + (upper_shift if is_upper else lower_shift)


@inlined
def _sum_side(side: int, values: Floats, free_rows: Indices, free_signs: Array) -> float:
    total = 0.0
    for k in range(len(free_rows)):
        total += values[k] if free_signs[free_rows[k]] == side else 0.0
    return total


def polish_nu_solution(problem: Problem, start: Certificate, max_free_rows: int) -> Certificate | None:
    """The exact solution near `start`, or None."""
    assert start.margin_parameter is not None
    if problem.is_regression and start.margin_parameter < MIN_TUBE_WIDTH:
        solved = polish_solution(
            problem.to_equivalent_problem(0.0), start.point, start.cached_products, max_free_rows
        )
        certificate = None if solved is None else certify_nu(problem, solved.point, solved.cached_products)
    elif start.w is not None and should_use_column_system(problem):
        columns = NuColumnSystem(problem, start.w, start.products)
        beta = _solve_exact_beta(problem, start, columns)
        certificate = None if beta is None else certify_nu(problem, Iterate(beta, columns.w, 0.0))
    else:
        kernel = build_kernel_system(problem, start.beta, 0.0, start.cached_products, max_free_rows)
        beta = _solve_exact_beta(problem, start, NuKernelSystem(kernel, kernel.products))
        cached_products = KernelProducts(kernel.cached_beta, kernel.products)
        certificate = (
            None if beta is None else certify_nu(problem, problem.build_iterate(beta, 0.0), cached_products)
        )
    if certificate is None:
        return None
    assert certificate.margin_parameter is not None
    is_exact = is_optimal(
        problem.to_equivalent_problem(certificate.margin_parameter),
        rescale_nu_certificate(problem, certificate),
    )
    return replace(certificate, exact=True) if is_exact else None


def _solve_exact_beta(problem: Problem, start: Certificate, system: NuLinearSystem) -> Floats | None:
    assert start.margin_parameter is not None
    beta = start.beta.copy()
    fixed_terms = problem.get_terms_at(start.margin_parameter)
    scale_factor = problem.compute_scale_factor(start.margin_parameter)
    residuals = scale_factor * compute_residuals(fixed_terms, start.products, start.b)
    margin_system = NuMarginSystem(system, problem.nu_constraint, NuWorkspace.allocate(problem.n))
    terms = problem.terms._replace(epsilon=fixed_terms.epsilon)
    tolerance = system.compute_nu_tolerance(beta, start.b, scale_factor)
    is_found = solve_active_set(
        margin_system, terms, np.empty(problem.n, np.int8), beta, residuals, tolerance
    )
    return beta if is_found else None


class NuColumnSystem:
    """A `NuLinearSystem` that solves for w and the multipliers first, as in column_system.py."""

    def __init__(self, problem: Problem, w: Floats, products: Floats) -> None:
        self.problem = problem
        self.w = w
        self.products = products

    def solve_sides(self, terms: QPTerms, free_signs: Array, beta: Floats, workspace: NuWorkspace) -> bool:
        data = self.problem.linear
        free_rows = np.flatnonzero(free_signs)
        if len(free_rows):
            has_free = workspace.free_counts > 0
            constraints = SumConstraints(
                (free_signs[free_rows, None] == SIDE_SIGNS[has_free]).astype(np.float64),
                workspace.deficits[has_free],
            )
            initial_multipliers = np.zeros(len(constraints.deficits))
            try:
                self.w, workspace.multipliers[has_free] = solve_column_system(
                    data, free_rows, terms.target[free_rows], beta, self.w, constraints, initial_multipliers
                )
            except np.linalg.LinAlgError:
                return False
        else:
            self.w = data.compute_dual_weights(beta)
        self.products = data.centered.dot(self.w)
        return True

    def compute_nu_tolerance(self, beta: Floats, b: float, scale_factor: float) -> float:
        return compute_margin_tolerance(
            self.problem, Iterate(scale_factor * beta, scale_factor * self.w, scale_factor * b)
        )
