"""The augmented Lagrangian method of smoothing.py for a kernel, with Newton steps.

The model is f = Σ c_j K(x_j, ·) + b. Let β̂ and h be the smoothed loss's slope and curvature, and m = c − β̂
the mismatch, which is zero at the subproblem's minimum. J is the curved rows, where h > 0, and N the others.
The Newton step is dc_N = −m_N, and

    (K_JJ + diag(1/h)) dc_J + db = −m_J/h − K_JN dc_N,        Σ(c + dc) = s.

Unlike SMO, this does not slow down where K_JJ is ill-conditioned. An outer iteration that would lower the
dual objective is discarded and repeated with a smaller penalty parameter, so the dual is monotonic.

A kernel matrix of low rank, K = ΦΦᵀ, is solved as the linear problem on the rows of Φ, which has the same
dual (Fine and Scheinberg, 2001). A step then factorizes a matrix whose order is the rank, however many rows
are curved. SMO converges slowly on exactly these problems.
"""

import math

import numpy as np

from svmsolve.certificate.bounds import KernelProducts, compute_kernel_products, compute_residuals
from svmsolve.certificate.feasibility import to_feasible
from svmsolve.certificate.kkt import compute_dual_gradient, compute_max_violation
from svmsolve.certificate.objectives import compute_dual_objective, compute_separable_dual
from svmsolve.certificate.stopping import estimate_bounds
from svmsolve.compute.arrays import Floats
from svmsolve.compute.kernel.gram import Gram
from svmsolve.compute.linalg import Cholesky
from svmsolve.compute.matrix.rows import Rows
from svmsolve.problem.data import KernelData, LinearData
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.solvers.protocol import Candidate, CandidateGenerator, Settings
from svmsolve.solvers.smooth_hinge.lagrangian import PenaltySchedule, solve_subproblem
from svmsolve.solvers.smooth_hinge.linear import LinearSolver, RuleFactory
from svmsolve.solvers.smooth_hinge.smoothing import Direction, SmoothedLoss

INTERCEPT_PENALTY = 1e-9  # on a change of b within an outer iteration, as a fraction of a typical |β|
DUAL_TOLERANCE = 1e-9  # the relative decrease in the dual objective that is attributed to rounding
MAX_RANK = 1000  # a larger Φ costs as much as steps on the kernel matrix
MIN_ROWS_PER_RANK = 4  # with this many, a failed low-rank factorization costs less than one of those steps


class KernelSubproblem:
    """A `Subproblem` in one coefficient per row."""

    has_exact_steps = True
    max_steps = 50

    def __init__(
        self, gram: Gram, terms: QPTerms, coef: Floats, b: float, b_penalty: float, max_rows: int
    ) -> None:
        self.coef = coef.copy()
        self.b = b
        self._gram = gram
        self._terms = terms
        self._initial_b = b
        self._b_penalty = b_penalty
        self._max_rows = max_rows

    def update_gradient(self, loss: SmoothedLoss) -> float:
        return math.inf  # its norm costs as much as a step, and exact steps terminate without it

    def compute_direction(self, loss: SmoothedLoss) -> Direction:
        mismatch = self.coef - loss.beta
        curved = np.flatnonzero(loss.curvature)
        if len(curved) > self._max_rows:
            raise np.linalg.LinAlgError("the Newton matrix would not fit in memory")
        d_coef = -mismatch
        d_coef[curved] = 0
        change = compute_kernel_products(self._gram, d_coef)  # K dc, so far from the rows of N only
        target_sum = self._terms.total + self._b_penalty * (self.b - self._initial_b)
        b_gradient = target_sum - loss.beta.sum() if self._terms.has_intercept else 0.0
        if len(curved):
            ridge = 1 / loss.curvature[curved]
            factor = Cholesky(self._gram.compute_square_block(curved), ridge)
            rhs = -mismatch[curved] * ridge - change[curved]
            if self._terms.has_intercept:
                sum_residual = target_sum - (self.coef + d_coef).sum()
                d_curved, db = factor.solve_bordered(rhs, sum_residual, self._b_penalty)
            else:
                d_curved = factor.solve(rhs)
                db = 0.0
            d_coef[curved] = d_curved
            change += self._gram.compute_product(curved, d_curved, np.arange(len(change)))
        else:  # b has no curvature, so it is damped as if one row were curved
            db = -b_gradient / loss.mean_curvature
        self._d_coef = d_coef
        self._db = db
        slope = mismatch @ change + b_gradient * db
        curvature = d_coef @ change + self._b_penalty * db * db
        return Direction(change + db, float(slope), max(float(curvature), 0.0))

    def take_step(self, step: float) -> None:
        self.coef += step * self._d_coef
        self.b += step * self._db

    def extract_beta(self, loss: SmoothedLoss) -> Floats:
        """Return the outer iteration's β. This may take one more step.

        A curved row's β is its coefficient, since its β̂ amplifies rounding error by σ.
        """
        is_flat = loss.curvature == 0
        # If K is singular, coefficients other than β̂ give the same scores. One more step moves them to β̂.
        if not np.allclose(self.coef[is_flat], loss.beta[is_flat], rtol=DUAL_TOLERANCE, atol=0):
            self.compute_direction(loss)
            self.take_step(1.0)
        return to_feasible(self._terms, np.where(is_flat, loss.beta, self.coef))


def generate_candidates(problem: Problem, settings: Settings) -> CandidateGenerator:
    terms = problem.terms
    gram = problem.data.gram
    if problem.n <= settings.max_block_rows and gram.should_precompute(problem.n, repeated=True):
        gram = gram.precompute_values(problem.n)
    beta = to_feasible(terms, np.zeros(problem.n)) if settings.start is None else settings.start.beta
    best = KernelProducts(beta, compute_kernel_products(gram, beta, settings.cached_products))
    violation, b = compute_max_violation(
        terms, beta, compute_dual_gradient(terms, beta, terms.target - best.products)
    )
    schedule = PenaltySchedule(problem, settings.start)
    if settings.start is not None and violation > 0:
        schedule.level = min(schedule.level, 1 / violation)  # so that no β jumps across its whole box

    while True:
        # On separable data |β| stays near 1/‖x‖², and a penalty on C's scale would freeze b.
        typical_beta = min(
            problem.mean_cost * min(schedule.penalty_parameter, 1), 1 / problem.data.kernel_scale
        )
        b_penalty = INTERCEPT_PENALTY * typical_beta
        subproblem = KernelSubproblem(gram, terms, best.beta, b, b_penalty, settings.max_newton_rows)
        loss = SmoothedLoss(terms, best.beta, schedule.penalty_parameter)
        try:
            yield from solve_subproblem(
                subproblem, loss, compute_residuals(terms, best.products, b), tolerance=0.0
            )
            beta = subproblem.extract_beta(loss)
        except np.linalg.LinAlgError:  # too many curved rows, or a kernel matrix that is not semidefinite
            return
        trial = KernelProducts(beta, compute_kernel_products(gram, beta))
        best_dual = _evaluate_dual(terms, best)
        if _evaluate_dual(terms, trial) >= best_dual - DUAL_TOLERANCE * abs(best_dual):
            best = trial
            b = subproblem.b
            schedule.raise_level()
        else:
            schedule.reduce_level()
        norm_squared = float(best.beta @ best.products)
        residuals = compute_residuals(terms, best.products, b)
        estimate = estimate_bounds(terms, best.beta, residuals, b, norm_squared, norm_squared)
        yield Candidate(problem.build_iterate(best.beta, b), estimate, "newton")


def _evaluate_dual(terms: QPTerms, cached: KernelProducts) -> float:
    return compute_dual_objective(
        compute_separable_dual(terms, cached.beta), float(cached.beta @ cached.products)
    )


def find_low_rank_features(problem: Problem, settings: Settings) -> Floats | None:
    """Return Φ, or None if the rank is not low. The result is cached."""
    assert isinstance(problem.data, KernelData)
    max_cached_rank = int(settings.cache_bytes / (16 * problem.n))  # two copies, during the transposition
    return problem.data.get_low_rank_features(min(MAX_RANK, problem.n // MIN_ROWS_PER_RANK, max_cached_rank))


def generate_low_rank_candidates(
    problem: Problem, settings: Settings, create_rule: RuleFactory
) -> CandidateGenerator:
    """Solve the linear problem on Φ. Yield nothing if the rank is not low."""
    features = find_low_rank_features(problem, settings)
    if features is None:
        return
    terms = problem.terms
    data = LinearData.from_rows(Rows.from_matrix(features), center=terms.has_intercept and not terms.total)
    start = settings.start
    if start is not None:
        start = start._replace(w=data.compute_dual_weights(start.beta))
    solver = LinearSolver(Problem(data, terms), create_rule, start, tolerance=0.0)
    for candidate in solver.generate_candidates("newton"):
        yield None if candidate is None else _to_kernel_candidate(problem, data, candidate.point)


def _to_kernel_candidate(problem: Problem, data: LinearData, iterate: Iterate) -> Candidate:
    """A kernel model's scores come from its β, and not from the linear solver's w."""
    w = data.compute_dual_weights(iterate.beta)
    norm_squared = float(w @ w)
    residuals = problem.terms.target - data.rows.dot(w, iterate.b)
    estimate = estimate_bounds(problem.terms, iterate.beta, residuals, iterate.b, norm_squared, norm_squared)
    return Candidate(Iterate(iterate.beta, None, iterate.b), estimate, "newton")
