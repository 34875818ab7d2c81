"""The interfaces between a solver and its executor: the driver, or a batch's compiled loop.

For the driver, a solver is a generator function of (problem, settings). It yields a `Candidate` after each
outer iteration, and None within a long one, so that the driver can check the deadline. The driver sends back
the candidate's certificate if it computed one. A solver has no stopping criterion: it runs until the driver
closes it, or until it can make no further progress.

For a batch, a solver is a named tuple that implements `CompiledSolver`.
"""

import math
import time
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from svmsolve.certificate.bounds import Certificate, KernelProducts
from svmsolve.certificate.objectives import ObjectiveBounds
from svmsolve.compute.arrays import Floats
from svmsolve.compute.jit import jitable_method
from svmsolve.compute.kernel.group_rows import GroupRows
from svmsolve.problem.problem import Iterate
from svmsolve.problem.qp_terms import QPTerms

# Square kernel blocks of these sizes are allowed regardless of `cache_size`. The second, 400 MB with its
# factor, is for problems that would otherwise take minutes.
MIN_BLOCK_ROW_LIMIT = 2048
MIN_NEWTON_ROW_LIMIT = 5000

CLARABEL_MAX_ITERATIONS = 200  # its default; defined here so that the engine can read it without cvxpy


class TimeLimitError(Exception):
    """Stops a solver whose next step cannot be interrupted, and would clearly exceed the time limit."""


class Candidate(NamedTuple):
    point: Iterate
    estimate: ObjectiveBounds | None  # the solver's own; if None, the driver computes the bounds
    solver: str
    backend: str | None = None
    cached_products: KernelProducts | None = None  # β and Kβ, if certificates on the same data provided them


type CandidateGenerator = Generator[Candidate | None, Certificate | None]
type Interruptible = Generator[None, object]  # part of an outer iteration; it yields for deadline checks


@dataclass(frozen=True)
class Settings:
    """How to solve one problem."""

    tol: float
    solver: str = "auto"
    backend: str | None = None
    max_iter: int | None = None
    deadline: float = math.inf  # a time.perf_counter value
    cache_bytes: float = 2**30
    concurrent_solve_count: int = 1  # they divide the kernel cache. Limits on a block's size apply to each
    progress: bool | None = False  # None: only in a terminal or a notebook
    start: Iterate | None = None  # the warm start; its β is feasible
    cached_products: KernelProducts | None = None  # β and Kβ of `start`, from a certificate on the same data
    estimated_products: KernelProducts | None = None  # the same, if it is too inexact for a certificate
    should_polish: bool = True  # whether to compute the exact solution where that is cheap
    limit_polish_cost: bool = False  # whether to skip the polish if it would add over 25% to the work
    break_ties: bool = True  # whether to rank the rows that a degenerate optimum leaves tied
    allows_fallback: bool = True  # whether another method may replace one that converges slowly
    records_history: bool = False  # whether the caller reads each outer iteration; that needs the driver
    allows_limit_model: bool = False  # whether a ν-SVC with no margin gets the limit model
    keeps_row_hashes: bool = False  # whether the result identifies its rows, for a later warm start
    reports_sample: bool = False  # whether a time-limited fit has per-row results for its sample only

    @property
    def remaining_seconds(self) -> float:
        return self.deadline - time.perf_counter()

    def subtract_iterations(self, count: int) -> "Settings":
        """The settings for a solve that continues after `count` outer iterations."""
        return self if self.max_iter is None else replace(self, max_iter=max(0, self.max_iter - count))

    @property
    def max_block_rows(self) -> int:
        """The order of the largest float64 kernel block of which three copies fit in `cache_bytes`."""
        return max(MIN_BLOCK_ROW_LIMIT, math.isqrt(int(self.cache_bytes) // 24))

    @property
    def max_newton_rows(self) -> int:
        """The order of the largest kernel block that Newton's method may factorize."""
        return max(MIN_NEWTON_ROW_LIMIT, self.max_block_rows)


class IterationInput(NamedTuple):
    """The input of a `CompiledSolver`'s outer iteration. Violations are multiples of `score_scale`."""

    gradient: Floats
    b: float
    max_violation: float
    kkt_tolerance: float  # the violation to reach eventually
    score_scale: float
    iteration: int  # the number completed
    max_work: float  # multiply-adds


class CompiledSolver(Protocol):
    def run_iteration(self, group: GroupRows, terms: QPTerms, beta: Floats, state: IterationInput) -> float:
        """Improve β in place. Return the work, or 0 if no step was possible."""


@jitable_method
def run_iteration(
    self: CompiledSolver, group: GroupRows, terms: QPTerms, beta: Floats, state: IterationInput
) -> float:
    return self.run_iteration(group, terms, beta, state)
