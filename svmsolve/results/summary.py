"""The certificate of a solve and its printed summary."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.objectives import compute_relative_gap
from svmsolve.certificate.zones import AnyZone
from svmsolve.compute.arrays import Array
from svmsolve.engine.reporting import IterationRecord, SolveInfo, SolveStatus
from svmsolve.problem.spec import ProblemSpec, TaskName
from svmsolve.results.formatting import format_html_table, format_text_table, format_title

PRINTED_ITERATIONS = 5  # at each end of a history, which may have thousands
MAX_PRINTED_VIOLATIONS = 6  # keeps the summary within one line
TIED_SCORES_NOTE = (
    "degenerate: many rows of both classes have equal scores, which at best slight smoothing ranks; "
    'try class_weight="balanced"'
)
LIMIT_MODEL_NOTE = (
    "degenerate: nu leaves no margin, so this is the limit model at the smallest nu that has one"
)
ZERO_WEIGHTS_NOTE = (
    "degenerate: the rows surround the origin, so w = 0 and no row is an outlier; "
    'use kernel="rbf", or do not center the features'
)


class History(tuple[IterationRecord, ...]):
    """A tuple of iteration records that prints as a short table."""

    __slots__ = ()

    def __repr__(self) -> str:
        lines = [
            (record.solver, f"{number:,}", f"{record.seconds:.3g}", f"{record.gap:.1e}")
            for number, record in enumerate(self, 1)
        ]
        if len(lines) > 2 * PRINTED_ITERATIONS + 1:
            lines[PRINTED_ITERATIONS:-PRINTED_ITERATIONS] = [("...", "", "", "")]
        return format_text_table([("solver", "iteration", "seconds", "gap"), *lines])


class ConstraintReport(NamedTuple):
    """Describes user-added constraints. The field names are keys of model files."""

    side: str  # "primal" or "dual"
    violations: tuple[float, ...]  # the largest of each constraint

    def __str__(self) -> str:
        count = len(self.violations)
        if count > MAX_PRINTED_VIOLATIONS:
            amounts = f"at most {max(self.violations):.1e}"
        else:
            amounts = ", ".join(f"{violation:.1e}" if violation else "0" for violation in self.violations)
        return f"{count:,} constraint{'s' * (count > 1)} on the {self.side}, violated by {amounts}"


class RowCounts(NamedTuple):
    """Counts of training rows. A row that is in several problems counts once."""

    zones: dict[AnyZone, int]
    support_count: int  # of the rows that are a support vector of any problem


@dataclass(frozen=True, eq=False, repr=False)
class SolveSummary:
    """The part of a solution whose size is independent of the row count.

    Attributes:
        classes: The sorted labels: none for regression, and −1 and 1 for one-class.
        n_rows, n_features: The shape of X.
        primal, dual: The two objectives. The optimum lies between them.
        exact: Whether every row meets the KKT conditions up to rounding, so that the zones are exact.
        doubt: The reason that the gap may not be a valid bound, or None.
        degenerate: Whether the optimum leaves many rows of both classes tied, has w = 0 for one-class, or is
            the limit model of a `NuSVC` whose nu leaves no margin.
        zone_tolerance: The largest distance from the margin at which a row counts as on it.
        extension: The `side` and `violations` of added constraints, or None.
    """

    form: ProblemSpec
    classes: Array
    n_rows: int
    n_features: int
    primal: float
    dual: float
    norm_squared: float
    exact: bool
    degenerate: bool
    doubt: str | None
    zone_tolerance: float
    run: SolveInfo
    margin_parameter: float | None = field(default=None, kw_only=True)  # the fitted ε or ρ
    extension: ConstraintReport | None = field(default=None, kw_only=True)
    stored_counts: RowCounts | None = field(default=None, kw_only=True)  # if there are no per-row results

    @property
    def gap(self) -> float:
        """(primal − dual) / |primal|. The objective is within this fraction of the optimum."""
        return compute_relative_gap(self.primal, self.dual)

    @property
    def converged(self) -> bool:
        """Whether the stopping criterion was met. With added constraints, the backend's status suffices."""
        if self.extension is not None:
            return self.status == "converged"
        return self.status in ("converged", "audited") and self.gap <= self.run.tol

    @property
    def certified(self) -> bool:
        """Whether the gap reached `tol` and is a valid bound."""
        return self.converged and self.gap <= self.tol and self.doubt is None

    @property
    def margin_width(self) -> float:
        """2/‖w‖."""
        return 2 / math.sqrt(self.norm_squared) if self.norm_squared > 0 else math.inf

    @property
    def C(self) -> float:
        """As given. For ν-SVC, the C at which the C-SVC has this solution."""
        return 1 / self.rho if self.task == "classification" and self.rho else self.form.C

    @property
    def task(self) -> TaskName:
        """One of "classification", "regression" or "one_class"."""
        return self.form.task

    @property
    def nu(self) -> float | None:
        """As given, or None if the model has none. `epsilon` and `rho` are None likewise."""
        return self.form.nu

    @property
    def epsilon(self) -> float | None:
        """The half-width of the regression tube, which ν-SVR fits."""
        return (
            self.margin_parameter if self.task == "regression" and self.nu is not None else self.form.epsilon
        )

    @property
    def rho(self) -> float | None:
        """For one-class, w·φ(x) at the boundary. For ν-SVC, the margin by which the model was divided."""
        return None if self.task == "regression" else self.margin_parameter

    @property
    def tol(self) -> float:
        """The requested relative duality gap."""
        return self.run.tol

    @property
    def status(self) -> SolveStatus:
        """Why the solve ended: "converged", "max_iter", "time_limit", "stalled" or "audited"."""
        return self.run.status

    @property
    def solver(self) -> str:
        """The solver that produced the solution, after any fallback."""
        return self.run.solver

    @property
    def backend(self) -> str | None:
        """The cvxpy solver that produced the solution, or None."""
        return self.run.backend

    @property
    def seconds(self) -> float:
        """The solve time, including any compilation."""
        return self.run.seconds

    @property
    def history(self) -> History:
        """Each outer iteration's `seconds`, `gap` and `solver`. Gaps before the last may be estimates."""
        return History(self.run.history)

    @property
    def passes(self) -> int:
        """The number of passes over Dask input. It is 0 for data in memory, and so is `bytes_received`."""
        return self.run.pass_count

    @property
    def bytes_received(self) -> int:
        """The size of what those passes sent to the client."""
        return self.run.bytes_received

    @property
    def zone_counts(self) -> dict[AnyZone, int]:
        """The number of rows in each zone."""
        assert self.stored_counts is not None
        return dict(self.stored_counts.zones)

    @property
    def n_support(self) -> int:
        """The number of support vectors."""
        assert self.stored_counts is not None
        return self.stored_counts.support_count

    def _format_title(self) -> str:
        return format_title(self.form, self.n_rows, self.n_features)

    def _list_task_rows(self) -> list[tuple[str, str]]:
        support = f"{self.n_support:,} support vectors"
        if self.task == "regression":
            return [("tube", f"+/-{self.epsilon:.4g}, {support}")]
        if self.task == "one_class":
            return [("boundary", f"at rho={self.rho:.4g}, {support}")]
        negative, positive = self.classes.tolist()
        implied_C = "" if self.nu is None else f", as at C={self.C:.4g}"
        return [
            ("classes", f"{negative!r} negative, {positive!r} positive"),
            ("margin", f"{self.margin_width:.4g} wide, {support}{implied_C}"),
        ]

    def _list_summary_rows(self) -> list[tuple[str, str]]:
        if not self.converged:
            status_text = describe_failure(self)
        elif self.doubt:
            status_text = f"converged, but not certified: {self.doubt}"
        else:
            status_text = "certified, exact" if self.exact else f"certified to tol={self.tol:g}"
        solver_text = ", then ".join(dict.fromkeys(record.solver for record in self.history))
        if self.backend:
            solver_text += f" on {self.backend}"
        summary_rows = [
            ("solver", f"{solver_text}, {self.seconds:.3g} s"),
            ("objective", self._format_objectives()),
            ("gap", f"{self.gap:.1e} ({status_text})"),
            *self._list_task_rows(),
            ("zones", ", ".join(f"{count:,} {zone.label}" for zone, count in self.zone_counts.items())),
        ]
        if self.form.l1_ratio and (w := getattr(self, "w", None)) is not None:
            summary_rows.insert(-1, ("weights", f"{np.count_nonzero(w):,} of {self.n_features:,} in use"))
        if self.extension is not None:
            summary_rows += [("added", str(self.extension)), *self._list_verification_rows()]
        if self.degenerate:
            note = (
                ZERO_WEIGHTS_NOTE
                if self.task == "one_class"
                else TIED_SCORES_NOTE
                if self.nu is None
                else LIMIT_MODEL_NOTE
            )
            summary_rows.append(("note", note))
        if self.passes:
            passes = f"{self.passes} over {self.run.partition_count:,} partitions"
            summary_rows.append(
                ("passes", f"{passes}, {self.bytes_received / 1e6:,.1f} MB sent to the client")
            )
        return summary_rows

    def _format_objectives(self) -> str:
        if self.extension is None:
            return f"{self.primal:.10g} (dual {self.dual:.10g})"
        if self.extension.side == "primal":
            return f"{self.primal:.10g} (lower bound {self.dual:.10g})"
        return f"{self.dual:.10g} (upper bound {self.primal:.10g})"

    def _list_verification_rows(self) -> list[tuple[str, str]]:
        """For added constraints: what was verified from the data, and what relies on the backend."""
        if self.certified:
            return [("proved", "the objective, the violations and the bound, all from the data")]
        trusted = [("trusted", f"{self.backend}'s report of optimality")] if self.converged else []
        return [("proved", "the objective and the violations, from the data"), *trusted]

    def __repr__(self) -> str:
        indented = [(f"  {name}", text) for name, text in self._list_summary_rows()]
        return f"{self._format_title()}\n{format_text_table(indented, 2)}"

    def _repr_html_(self) -> str:
        return format_html_table(
            self._list_summary_rows(), self._format_title(), header=False, left_columns=2
        )


def describe_failure(summary: SolveSummary) -> str:
    subject = "" if summary.gap > summary.tol else "stopping gap "
    sample_size = summary.run.sample_size
    suffix = "" if sample_size is None else f", fitted to a sample of {sample_size:,} rows"
    return f"{subject}above tol={summary.tol:g}: {summary.status}{suffix}"
