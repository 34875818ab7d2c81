"""Reporting on a solve: its status and history, progress bars, and convergence warnings."""

import inspect
import math
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from svmsolve.certificate.rounding import PrecisionLimit
from svmsolve.errors import ConvergenceWarning

PROGRESS_DELAY_SECONDS = 1.0  # work that ends sooner shows no bar, and does not import tqdm

type SolveStatus = Literal["converged", "max_iter", "time_limit", "stalled", "audited"]


class IterationRecord(NamedTuple):
    """One outer iteration. The last gap is certified, and earlier ones may be the solver's estimates."""

    seconds: float
    gap: float
    solver: str


@dataclass(frozen=True)
class SolveInfo:
    """The status, timing and history of one solve."""

    status: SolveStatus
    solver: str  # the one that produced the result
    backend: str | None
    tol: float
    seconds: float
    history: tuple[IterationRecord, ...] = field(repr=False)  # may have thousands of records
    precision_limit: PrecisionLimit | None = None  # set if rounding error explains a stall
    indefinite_reason: str | None = None  # set after a stall, if the kernel may not be positive semidefinite
    timeout_reason: str | None = None  # set if it ended early because its next step would exceed time_limit
    limit_nu: float | None = None  # if ν leaves no margin, the larger ν that this solution has instead
    sample_size: int | None = field(default=None, repr=False)  # if time_limit did not allow all rows
    # For Dask input:
    pass_count: int = field(default=0, repr=False)
    partition_count: int = field(default=0, repr=False)
    bytes_received: int = field(default=0, repr=False)

    @classmethod
    def from_gap(
        cls, status: SolveStatus, solver: str, tol: float, gap: float, seconds: float = 0.0
    ) -> "SolveInfo":
        """For a result that has no history of outer iterations."""
        return cls(status, solver, None, tol, seconds, (IterationRecord(seconds, gap, solver),))


def get_solver_name(result: Any) -> str:
    """The solver of a compiled stage's record."""
    return "newton" if result["is_newton"] else "smo"


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class ProgressBar:
    """A bar on standard error. If `enabled` is None, it appears after a delay, in a terminal or notebook."""

    def __init__(self, enabled: bool | None) -> None:
        self._is_enabled = _is_interactive() if enabled is None else enabled
        self._display_time = time.perf_counter() + (PROGRESS_DELAY_SECONDS if enabled is None else 0)
        self._bar: Any = None
        self._lock = threading.Lock()

    def show_fraction(self, fraction: float, text: str) -> None:
        if not self._is_enabled or time.perf_counter() < self._display_time:
            return
        from tqdm import tqdm

        with self._lock:
            if self._bar is None:
                layout = "{desc} |{bar}| {elapsed}"
                self._bar = tqdm(total=1.0, desc=text, leave=False, miniters=0, bar_format=layout)
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(min(max(fraction, 0.0), 1.0) - self._bar.n)

    def show_gap(self, solver: str, gap: float, tol: float) -> None:
        """Show the gap on a logarithmic scale from 1 to `tol`."""
        if self._is_enabled:
            fraction = math.log(max(gap, tol)) / math.log(tol) if tol < 1 else 1.0
            self.show_fraction(fraction, f"{solver}: gap {gap:.1e}, tol {tol:.0e}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()


class ProgressCounter(ProgressBar):
    """A thread-safe bar that counts up to `total`. `unit` is the plural noun for what it counts."""

    def __init__(self, enabled: bool | None, total: int, unit: str) -> None:
        super().__init__(enabled if total > 1 else False)  # a single solve shows its own gap
        self._total = total
        self._unit = unit
        self._completed = 0

    def add_completed(self, count: int) -> None:
        with self._lock:
            self._completed += count
        if self._is_enabled:
            text = f"{self._completed} of {self._total} {self._unit}"
            self.show_fraction(self._completed / self._total, text)


def warn_unless_converged(
    info: SolveInfo,
    subject: str = "the solve",
    category: type[ConvergenceWarning] = ConvergenceWarning,
    columns: Sequence[str] | None = None,
) -> None:
    """`columns` has the names of X's columns, if it has any."""
    if info.status == "converged":
        return
    gap = info.history[-1].gap
    message = f"{subject} reached a gap of {gap:.1e}, above tol={info.tol:g}: "
    if info.sample_size is not None:
        message = f"{subject} has a gap of at most {gap:.2g}, above tol={info.tol:g}: "
    elif gap <= info.tol:
        message = (
            f"{subject} reached a gap of {gap:.1e}, but most of the objective is a constant, and the gap "
            f"relative to the remainder is above tol={info.tol:g}: "
        )
    warn_caller(message + _describe_cause(info, columns), category)


def warn_worst_failure(
    failures: Sequence[SolveInfo],
    unit: str,
    category: type[ConvergenceWarning],
    columns: Sequence[str] | None,
) -> None:
    """Issue one warning for all unconverged solves, about the one with the largest gap."""
    if failures:
        worst = max(failures, key=lambda info: info.history[-1].gap)
        warn_unless_converged(worst, f"the worst of {len(failures)} unconverged {unit}", category, columns)


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points to the first frame outside this package."""
    warnings.warn(message, category, stacklevel=_find_caller_stacklevel())


def _describe_cause(info: SolveInfo, columns: Sequence[str] | None) -> str:
    if info.timeout_reason:
        return info.timeout_reason
    if info.status != "stalled":
        return f"{info.status} was reached; raise {info.status} or tol"
    limit = info.precision_limit
    if info.backend:
        return f"{info.backend} stalled; use solver='auto' with no backend, scale the features, or lower C"
    if limit is None and info.indefinite_reason and info.solver == "newton":
        return f"newton stalled, and needs a positive semidefinite kernel: {info.indefinite_reason}"
    if limit is None:
        return f"{info.solver} stalled in its last outer iterations; raise tol, or try another solver"
    if limit.column is not None:
        name = f"{limit.column} (0-based)" if columns is None else repr(columns[limit.column])
        return (
            f"it stalled because float64 rounding in column {name} of X (scale {limit.scale:.0e}) keeps the "
            "duality gap above tol at this C; rescale that column"
        )
    return (
        f"it stalled because float64 cannot resolve that gap at this C, with kernel values near "
        f"{limit.scale:.0e}; scale the features, lower C (for nu-SVC, raise nu), or raise tol"
    )


def _find_caller_stacklevel() -> int:
    package = str(Path(__file__).parents[1])
    frame = inspect.currentframe()
    level = 0
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
        level += 1
    return level
