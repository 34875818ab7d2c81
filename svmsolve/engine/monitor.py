"""Evaluates the candidates for a problem in memory: when to certify or polish one, and which to return."""

import math
import time
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.bounds import Certificate
from svmsolve.certificate.formulations import get_formulation
from svmsolve.certificate.kkt import compute_free_mask
from svmsolve.certificate.objectives import UNKNOWN_BOUNDS, ObjectiveBounds
from svmsolve.certificate.polish.solution import is_polish_affordable, is_polish_cheap
from svmsolve.certificate.stopping import compute_bounds
from svmsolve.engine.driver import Evaluation
from svmsolve.problem.problem import Problem
from svmsolve.solvers.protocol import Candidate, Settings

GRACE_SECONDS = 0.25  # by which time_limit may be exceeded to certify a better iterate
CERTIFICATES_PER_FIT = 3  # a kernel fit costs about as much as this many certificates
PROBE_ROWS = 32  # minimum side of the kernel block that is timed to estimate a certificate's cost
PROBE_WORK = 1e8  # multiply-adds in that block, so that a GPU's latency does not dominate
MIN_ESTIMATED_WORK = 20 * PROBE_WORK  # a cheaper certificate takes a few hundredths of a second


class RefinementLimit(NamedTuple):
    """A small problem continues after it reaches `tol`, until either of these limits."""

    gap: float
    iteration_count: int


POLISH_REFINEMENT = RefinementLimit(1e-14, 12)  # a polish that fails from this gap fails from any smaller one
LIMITED_POLISH_REFINEMENT = RefinementLimit(1e-14, 1)  # each iteration can cost as much as the whole fit
SMOOTH_LOSS_REFINEMENT = RefinementLimit(
    1e-10, 3
)  # there is no polish, but the last iterations converge fast


class CertifiedCandidate(NamedTuple):
    certificate: Certificate
    bounds: ObjectiveBounds
    solver: str
    backend: str | None


class CertifyingMonitor:
    def __init__(self, problem: Problem, settings: Settings, solver: str) -> None:
        self.problem = problem
        self.settings = settings
        self._formulation = get_formulation(problem)
        self._cached_products = (
            settings.cached_products
        )  # the last float64 Kβ, from which the next is updated
        self.last_candidate: Candidate | None = None
        self._solver = solver

        # The best certified candidates. If the solve does not converge, they may be three different ones.
        self._best_gap: CertifiedCandidate | None = None
        self._best_primal: CertifiedCandidate | None = None
        self._best_dual: CertifiedCandidate | None = None
        # The uncertified candidate with the smallest estimated primal objective.
        self._uncertified = (
            None if settings.start is None else Candidate(settings.start, UNKNOWN_BOUNDS, solver)
        )

        is_small = settings.should_polish and is_polish_cheap(problem)
        self._is_polishing = is_small and not problem.terms.smoothing_width
        self._refinement = RefinementLimit(settings.tol, 0)
        if is_small:
            self._refinement = POLISH_REFINEMENT if self._is_polishing else SMOOTH_LOSS_REFINEMENT
        if self._is_polishing and settings.limit_polish_cost and not problem.is_linear:
            self._refinement = LIMITED_POLISH_REFINEMENT
        self._iterations_within_tol = 0

    def evaluate_candidate(self, candidate: Candidate) -> Evaluation:
        self.last_candidate = candidate
        estimate = candidate.estimate
        if estimate is not None and not (
            estimate.stopping_gap <= self.settings.tol or self._formulation.may_have_no_margin(estimate)
        ):
            self._update_uncertified(candidate, estimate)
            return Evaluation(candidate.solver, estimate)
        if self._is_polishing and self.settings.limit_polish_cost and not self._can_afford_polish(candidate):
            self._is_polishing = False
            self._refinement = RefinementLimit(self.settings.tol, 0)
        certificate = self._certify_candidate(
            candidate, self._is_polishing and (estimate is None or estimate.gap < 1)
        )
        certified = self._record_certificate(certificate, candidate.solver, candidate.backend)
        return Evaluation(candidate.solver, certified.bounds, certificate)

    def should_stop(self) -> bool:
        if self._best_gap is None or not self._has_converged():
            return False
        best = self._best_gap.certificate
        self._iterations_within_tol += 1
        return (
            best.exact
            or best.gap <= self._refinement.gap
            or self._iterations_within_tol > self._refinement.iteration_count
        )

    def estimate_certificate_seconds(self) -> float:
        return 0.0 if self._uncertified is None else self._estimate_seconds(self._uncertified)

    def create_result(self, is_at_limit: bool) -> CertifiedCandidate:
        """The converged candidate, or otherwise the best model among the candidates and w = 0."""
        best = self._select_best()
        has_limit = is_at_limit or self.settings.remaining_seconds <= 0
        return best._replace(certificate=self._formulation.convert_solution(best.certificate, has_limit))

    def _select_best(self) -> CertifiedCandidate:
        if not self._has_converged():
            self._certify_remaining()
        assert self._best_gap and self._best_primal and self._best_dual
        if self._best_gap.bounds.gap <= self.settings.tol:
            return self._best_gap
        model = self._best_primal.certificate
        if model.w is not None:  # a linear model is independent of β, so the best of each can be combined
            bound = self._best_dual.certificate
            model = replace(model, beta=bound.beta, dual=bound.dual, exact=False)
        return self._best_primal._replace(certificate=model, bounds=compute_bounds(self.problem, model))

    def _has_converged(self) -> bool:
        return self._best_gap is not None and self._best_gap.bounds.stopping_gap <= self.settings.tol

    def _can_afford_polish(self, candidate: Candidate) -> bool:
        problem = self.problem
        if problem.is_linear:
            return True
        beta = candidate.point.beta
        value_count = CERTIFICATES_PER_FIT * problem.n * int(np.count_nonzero(beta))
        free_count = int(np.count_nonzero(compute_free_mask(problem.terms, beta) & (beta != 0)))
        return is_polish_affordable(free_count, value_count * problem.data.gram.cost)

    def _update_uncertified(self, candidate: Candidate, estimate: ObjectiveBounds) -> None:
        best = self._uncertified
        if best is not None and best.estimate is not None and not estimate.primal <= best.estimate.primal:
            return
        if self._estimate_seconds(candidate) <= self.settings.remaining_seconds + GRACE_SECONDS:
            self._uncertified = candidate

    def _certify_candidate(self, candidate: Candidate, may_polish: bool = False) -> Certificate:
        cached = candidate.cached_products or self._cached_products
        if may_polish:
            return self._formulation.polish_solution(
                candidate.point, cached, self.settings.tol, self.settings.max_block_rows
            )
        return self._formulation.certify(candidate.point, cached)

    def _record_certificate(
        self, certificate: Certificate, solver: str, backend: str | None
    ) -> CertifiedCandidate:
        new = CertifiedCandidate(certificate, compute_bounds(self.problem, certificate), solver, backend)
        self._cached_products = certificate.cached_products
        if (
            self._best_gap is None
            or certificate.exact
            or self._get_rank(new) < self._get_rank(self._best_gap)
        ):
            self._best_gap = new
        if self._best_primal is None or certificate.primal < self._best_primal.certificate.primal:
            self._best_primal = new
        if self._best_dual is None or certificate.dual > self._best_dual.certificate.dual:
            self._best_dual = new
        return new

    def _get_rank(self, candidate: CertifiedCandidate) -> tuple[float, float]:
        """A sort key. The stopping gap orders the candidates whose relative gap is within `tol`."""
        return max(candidate.bounds.gap, self.settings.tol), candidate.bounds.stopping_gap

    def _certify_remaining(self) -> None:
        """Certify the best uncertified candidate, the last one if there is time, and the baseline models."""
        candidates = [] if self._uncertified is None else [self._uncertified]
        last = self.last_candidate
        if last is not None and last is not self._uncertified:
            seconds = self._estimate_seconds(last) + self.estimate_certificate_seconds()
            if seconds < self.settings.remaining_seconds:
                candidates.append(last)
        certified = [] if self._best_primal is None else [self._best_primal]
        for candidate in candidates:
            certificate = self._certify_candidate(candidate)
            certified.append(self._record_certificate(certificate, candidate.solver, candidate.backend))
        solver, backend = (self._solver, None) if last is None else (last.solver, last.backend)
        for baseline in self._formulation.list_baseline_models([each.certificate for each in certified]):
            self._record_certificate(baseline, solver, backend)

    def _estimate_seconds(self, candidate: Candidate) -> float:
        """The time to certify `candidate`. It matters only with a nonlinear kernel and a time limit."""
        if self.problem.is_linear or math.isinf(self.settings.deadline):
            return 0.0
        value_count = self.problem.n * int(np.count_nonzero(candidate.point.beta))
        is_negligible = value_count * self.problem.data.gram.cost < MIN_ESTIMATED_WORK
        return 0.0 if is_negligible else value_count * self._seconds_per_value

    @cached_property
    def _seconds_per_value(self) -> float:
        side = max(PROBE_ROWS, math.isqrt(int(PROBE_WORK / 16 / self.problem.data.gram.cost)))
        sources = np.arange(min(self.problem.n, side))
        targets = np.arange(min(self.problem.n, 16 * side))
        for _ in range(2):  # the first may include compilation
            start_time = time.perf_counter()
            self.problem.data.gram.compute_product(sources, np.ones(len(sources)), targets)
        return (time.perf_counter() - start_time) / (len(sources) * len(targets))
