"""The result of a solve: the model, its certificate and the per-row results."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, NoReturn, Self

from svmsolve.certificate.bounds import Certificate
from svmsolve.certificate.zones import AnyZone, count_zones
from svmsolve.compute.arrays import Array, Features, Floats, Indices, RowIndex
from svmsolve.results.decisions import get_single_scheme
from svmsolve.results.explanation import Explanation
from svmsolve.results.model import Model
from svmsolve.results.row_results import ClassRows, KKTShifts, RowResults, TubeRows
from svmsolve.results.scorers import LinearScorer, OutputView, Scorer
from svmsolve.results.summary import RowCounts, SolveSummary

if TYPE_CHECKING:
    import pandas as pd

    from svmsolve.results.kkt import KKTFrame


@dataclass(frozen=True, eq=False, repr=False)
class Solution(SolveSummary):
    """An SVM with its certificate. It prints a summary. Per-row arrays are in the order of X.

    Attributes:
        b: The intercept.
        columns: The training frame's column names, or None.
    """

    per_row: RowResults
    b: float
    columns: tuple[str, ...] | None
    scorer: Scorer | OutputView | None  # None until the multiclass model that contains it is built
    index: RowIndex | None = None  # of the training data
    row_indices: Indices | None = None  # into the training data, if this covers a subset
    row_hashes: Array | None = None  # identify the training rows, for a warm start
    # Inputs of `kkt`, since a solution does not store X:
    weights: Floats | float = 1.0  # the factor on C, per row or for all
    stationarity: float = math.nan  # the distance from w to Σβx
    shifts: KKTShifts = field(default_factory=KKTShifts)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the hashes, which would reveal whether a row was in the training data."""
        return vars(self) | {"row_hashes": None}

    @property
    def w(self) -> Floats:
        """The weights, for the linear kernel only."""
        if self.form.kernel.name != "linear":
            raise AttributeError(
                f"w exists for the linear kernel only, not kernel={self.form.kernel.name!r}; "
                "use alpha, support and decision_function"
            )
        scorer = self.model.scorer
        assert isinstance(scorer, LinearScorer)
        w: Floats = scorer.w[0]
        return w

    @property
    def beta(self) -> Floats:
        """Each row's signed coefficient: f(x) = Σ β_i K(x_i, x) + b."""
        return self.per_row.beta

    @property
    def alpha(self) -> Floats:
        """Each row's dual variable, |β|."""
        return self.per_row.alpha

    @property
    def support(self) -> Indices:
        """The indices of the support vectors, the rows with α > 0."""
        return self.per_row.support

    @property
    def scores(self) -> Floats:
        """The decision function on the training rows."""
        return self.per_row.scores

    @property
    def slack(self) -> Floats:
        """ξ: each row's violation of the margin, the tube or the boundary."""
        return self.per_row.slack

    @property
    def zones(self) -> Array:
        """Each row's zone, as a number that equals a member of `Zone`, `TubeZone` or `OneClassZone`."""
        return self.per_row.zones

    @property
    def margins(self) -> Floats:
        """y·f(x), for classification."""
        return self._require_rows(ClassRows, "margins").margins

    @property
    def positive(self) -> Array:
        """Whether each row has the second class, for classification."""
        return self._require_rows(ClassRows, "positive").positive

    @property
    def targets(self) -> Floats:
        """y, for regression."""
        return self._require_rows(TubeRows, "targets").targets

    @property
    def residuals(self) -> Floats:
        """y − f(x), for regression."""
        return self._require_rows(TubeRows, "residuals").residuals

    def _require_rows[RowsType: RowResults](self, rows_type: type[RowsType], name: str) -> RowsType:
        if not isinstance(self.per_row, rows_type):
            raise AttributeError(f"a solution for task={self.task!r} has no {name}; use scores or slack")
        return self.per_row

    @property
    def zone_counts(self) -> dict[AnyZone, int]:
        """The number of rows in each zone."""
        return count_zones(self.zones, self.task)

    @property
    def n_support(self) -> int:
        """The number of support vectors."""
        return len(self.support)

    @property
    def model(self) -> Model:
        """The predictor, without the per-row results."""
        assert self.scorer is not None
        # Not cached, since thousands of class pairs would each store a dense w.
        scorer = self.scorer
        if isinstance(scorer, OutputView):
            scorer = scorer.parent.select_output(scorer.output)
        return Model(self.classes, scorer, self.n_features, self.columns, get_single_scheme(self.task))

    def with_zone_tolerance(self, tolerance: float) -> Self:
        return replace(
            self, zone_tolerance=tolerance, per_row=replace(self.per_row, zone_tolerance=tolerance)
        )

    def decision_function(self, X: Features) -> Floats:
        """f(x): positive for `classes[1]`, or for an inlier. For regression it is the prediction."""
        return self.model.decision_function(X)

    def predict(self, X: Features) -> Array:
        """Labels, values, or 1 for an inlier and −1 for an outlier.

        A frame must have the training columns, in order.
        """
        return self.model.predict(X)

    def explain(self, x: Any) -> Explanation:
        """The features, or with a kernel the training rows, that contribute most to one row's prediction."""
        return self.model.explain(x, index=self.index)

    def to_frame(self) -> "pd.DataFrame":
        """A data frame of each row's label, score, margin, slack, α and zone, or the task's equivalents.

        It has the index of X, or else of y. `zone_name` is the zone's label, and slack within rounding error
        is 0.
        """
        if self.row_indices is None:
            return self.per_row.to_frame(self.index)
        return self.per_row.to_frame(self.row_indices if self.index is None else self.index[self.row_indices])

    def kkt(self) -> "KKTFrame":
        """A data frame of each row's α, μ, slack and margin, and its residual in each KKT condition.

        Its printout and its `largest` give the largest residual of every condition.
        """
        from svmsolve.results.kkt import build_kkt_frame  # imports pandas

        return build_kkt_frame(
            self, self.per_row, self.to_frame(), self.weights, self.shifts, self.stationarity
        )


def build_solution(
    certificate: Certificate, per_row: RowResults, doubt: str | None, **others: Any
) -> Solution:
    """`certificate` is in the user's units, and `others` are the remaining fields of `Solution`."""
    return Solution(
        n_rows=len(certificate.beta),
        primal=certificate.primal,
        dual=certificate.dual,
        norm_squared=certificate.norm_squared,
        exact=certificate.exact and doubt is None,
        degenerate=certificate.degenerate,
        doubt=doubt,
        zone_tolerance=per_row.zone_tolerance,
        per_row=per_row,
        b=certificate.b,
        **others,
    )


@dataclass(frozen=True, eq=False, repr=False)
class LinearSummary(SolveSummary):
    """What a pickled linear estimator keeps of a solution: the summary, w and b."""

    parent_model: Model  # of all the problems
    problem_index: int

    @classmethod
    def from_solution(cls, fit: SolveSummary, parent_model: Model, problem_index: int) -> Self:
        shared = {each.name: getattr(fit, each.name) for each in fields(SolveSummary)}
        shared["stored_counts"] = RowCounts(fit.zone_counts, fit.n_support)
        return cls(**shared, parent_model=parent_model, problem_index=problem_index)

    @property
    def model(self) -> Model:
        parent = self.parent_model
        scorer = parent.scorer.select_output(self.problem_index)
        return Model(self.classes, scorer, parent.n_features, parent.columns, get_single_scheme(self.task))

    @property
    def w(self) -> Floats:
        scorer = self.model.scorer
        assert isinstance(scorer, LinearScorer)
        w: Floats = scorer.w[0]
        return w

    @property
    def b(self) -> float:
        return float(self.parent_model.scorer.b[self.problem_index])

    if not TYPE_CHECKING:  # it would hide misspelled names from the type checker

        def __getattr__(self, name: str) -> NoReturn:
            message = f"this solution has no {name!r}"
            if hasattr(Solution, name):
                message += ": a pickled linear estimator keeps no per-row results; fit it again"
            raise AttributeError(message)
