"""The outer loop in Python: it runs solver stages in order, enforces the limits and reports progress.

It never reads the data. A `ConvergenceMonitor` evaluates the candidates: monitor.py has the one for a problem
in memory, and distributed/passes.py the one for Dask.
"""

import math
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, Protocol

from svmsolve.certificate.bounds import Certificate
from svmsolve.certificate.objectives import UNKNOWN_BOUNDS, ObjectiveBounds
from svmsolve.compute.threads import check_cancelled
from svmsolve.engine.reporting import IterationRecord, ProgressBar, SolveInfo, SolveStatus
from svmsolve.problem.problem import Problem
from svmsolve.solvers.protocol import Settings, TimeLimitError

# The signature of `solve_problem`, which the stages that solve inner problems take as an argument.
type SolveFunction = Callable[[Problem, Settings], tuple[Certificate, SolveInfo]]


class SolverStage(NamedTuple):
    """One solver in a sequence of fallbacks."""

    candidates: Generator[Any, Any]  # yields a candidate after each outer iteration, and None within one
    max_stall_iterations: int  # outer iterations without progress before the next stage starts
    # Nonzero if the stage applies `max_iter` to a backend's iterations: the most that it could use.
    max_backend_iterations: float = 0


class Evaluation(NamedTuple):
    solver: str
    bounds: ObjectiveBounds  # certified if there is a certificate, and otherwise the solver's estimate
    certificate: Certificate | None = None  # sent back to the solver


class ConvergenceMonitor(Protocol):
    def evaluate_candidate(self, candidate: Any) -> Evaluation: ...

    def should_stop(self) -> bool:
        """Whether the solve has converged and should end. Called once after each evaluation."""

    def estimate_certificate_seconds(self) -> float:
        """The time to certify the best candidate, if the solve ended now."""


class StallDetector:
    """Detects `max_stall_iterations` consecutive outer iterations without progress.

    Progress means that the relative gap or the stopping gap has halved. At a large C both stay near 1 until
    the end, so a dual objective that has grown by half its magnitude counts too.
    """

    def __init__(self, max_stall_iterations: int) -> None:
        self._max_stall_iterations = max_stall_iterations
        self._gap_threshold = math.inf
        self._stopping_gap_threshold = math.inf
        self._dual_threshold = -math.inf
        self._stall_count = 0

    def detect_stall(self, bounds: ObjectiveBounds) -> bool:
        """Record one outer iteration, and return whether the solver has stalled."""
        if bounds == UNKNOWN_BOUNDS:
            return False
        self._stall_count += 1
        if bounds.gap < self._gap_threshold:
            self._gap_threshold = bounds.gap / 2
            self._stall_count = 0
        if bounds.stopping_gap < self._stopping_gap_threshold:
            self._stopping_gap_threshold = bounds.stopping_gap / 2
            self._stall_count = 0
        if bounds.dual > self._dual_threshold:
            self._dual_threshold = bounds.dual + abs(bounds.dual) / 2
            self._stall_count = 0
        return self._stall_count >= self._max_stall_iterations


class Driver:
    def __init__(self, monitor: ConvergenceMonitor, settings: Settings, progress: ProgressBar) -> None:
        self.monitor = monitor
        self.settings = settings
        self.progress = progress
        self.start_time = time.perf_counter()
        self.history: list[IterationRecord] = []
        self.timeout_reason: str | None = None

    def run_stages(self, stages: Iterable[SolverStage]) -> SolveStatus:
        """Run the stages in order until one converges or a limit is reached."""
        if self.settings.max_iter == 0:
            return "max_iter"
        status: SolveStatus = "stalled"
        for stage in stages:
            try:
                final_status = self._run_stage(stage)
            except TimeLimitError as error:
                self.timeout_reason = str(error)
                final_status = "time_limit"
            finally:
                stage.candidates.close()
            if final_status is not None:
                return final_status
            is_backend_limited = 0 < (self.settings.max_iter or 0) < stage.max_backend_iterations
            status = "max_iter" if is_backend_limited else "stalled"
        return status

    def _run_stage(self, stage: SolverStage) -> SolveStatus | None:
        """Return None if the stage stalled or ran out of candidates."""
        settings = self.settings
        detector = StallDetector(stage.max_stall_iterations)
        max_iter = settings.max_iter if settings.max_iter and not stage.max_backend_iterations else math.inf
        certificate = None
        while True:
            try:
                candidate = stage.candidates.send(certificate)
            except StopIteration:
                return "time_limit" if self._is_out_of_time() else None
            certificate = None
            has_stalled = False
            if candidate is not None:
                evaluation = self.monitor.evaluate_candidate(candidate)
                certificate = evaluation.certificate
                self.history.append(
                    IterationRecord(self._get_elapsed_seconds(), evaluation.bounds.gap, evaluation.solver)
                )
                if self.monitor.should_stop():
                    return "converged"
                if len(self.history) >= max_iter:
                    return "max_iter"
                has_stalled = detector.detect_stall(evaluation.bounds)
            check_cancelled()
            last = self.history[-1] if self.history else IterationRecord(0.0, 1.0, settings.solver)
            self.progress.show_gap(last.solver, last.gap, settings.tol)
            if self._is_out_of_time():
                return "time_limit"
            if has_stalled:
                return None

    def create_info(
        self, status: SolveStatus, bounds: ObjectiveBounds, solver: str, backend: str | None
    ) -> SolveInfo:
        """`bounds` are the certified bounds of the result, and `solver` and `backend` produced it."""
        gap = bounds.gap
        seconds = self._get_elapsed_seconds()
        history = tuple(self.history)
        if not history or (history[-1].gap, history[-1].solver) != (gap, solver):
            history += (IterationRecord(seconds, gap, solver),)
        if bounds.stopping_gap <= self.settings.tol:
            status = "converged"
        return SolveInfo(
            status,
            solver,
            backend,
            self.settings.tol,
            seconds,
            history,
            timeout_reason=self.timeout_reason,
        )

    def _get_elapsed_seconds(self) -> float:
        return time.perf_counter() - self.start_time

    def _is_out_of_time(self) -> bool:
        """Whether the remaining time is needed for the certificate."""
        if math.isinf(self.settings.deadline):
            return False
        return self.settings.remaining_seconds <= self.monitor.estimate_certificate_seconds()
