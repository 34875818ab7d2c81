"""The result of a fit: the model, and the data from which each problem's solution is built.

decisions.py defines *codes* and *tables*.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from svmsolve.certificate.bounds import Certificate
from svmsolve.certificate.objectives import compute_relative_gap
from svmsolve.certificate.zones import AnyZone
from svmsolve.compute.arrays import Array, Floats, Indices, RowIndex
from svmsolve.compute.matrix.rows import Rows
from svmsolve.engine.reporting import SolveInfo, get_solver_name
from svmsolve.problem.spec import ProblemSpec
from svmsolve.results.decisions import compute_margin_table
from svmsolve.results.deferred import defer_fields
from svmsolve.results.least_margins import LeastMargins, ScoredChunk, collect_least_margins, split_into_chunks
from svmsolve.results.model import Model
from svmsolve.results.row_results import ClassRows
from svmsolve.results.scorers import FactoredScorer, KernelScorer, OutputView
from svmsolve.results.solution import Solution, build_solution
from svmsolve.results.summary import RowCounts


class SupportLayout(NamedTuple):
    support: Indices  # the training rows that any problem uses, sorted by class
    coef: Floats  # their rows of the table of β
    starts: Indices  # where each class starts in `support`


class Votes(NamedTuple):
    """The predictions for a subset of the training rows, or a copy of those rows to predict on demand."""

    rows: Indices
    source: Array | Rows


class Extension(NamedTuple):
    """What changes when a fit on a subset of the rows is extended to all of them."""

    model: Model
    indices: Indices  # of the subset's rows
    labels: Array
    weights: Floats
    row_index: RowIndex | None
    products: Floats
    primal: Floats  # by problem
    dual: Floats
    runs: dict[int, SolveInfo]

    def get_run(self, problem: int) -> SolveInfo:
        """With the gap on all rows."""
        run = self.runs[problem]
        gap = compute_relative_gap(float(self.primal[problem]), float(self.dual[problem]))
        return replace(run, history=(*run.history[:-1], run.history[-1]._replace(gap=gap)))


class FitResult(ABC):
    """A fit of one or more problems. Its arrays are in user units."""

    if TYPE_CHECKING:  # each is a field or a property of a subclass

        @property
        def model(self) -> Model: ...
        @property
        def form(self) -> ProblemSpec: ...
        @property
        def layout(self) -> SupportLayout: ...
        @property
        def index(self) -> RowIndex | None: ...
        @property
        def products(self) -> Floats: ...
        @property
        def row_hashes(self) -> Array | None: ...

    @property
    @abstractmethod
    def labels(self) -> Array:
        """Each training row's code or target, or 0 for one-class."""

    @property
    def row_count(self) -> int:
        return len(self.labels)

    @property
    @abstractmethod
    def solutions(self) -> list[Solution]: ...

    @property
    @abstractmethod
    def rows(self) -> list[Indices]:
        """The indices of each solution's training rows."""

    @property
    @abstractmethod
    def has_certified_scores(self) -> bool:
        """Whether `products` is the Kβ of a converged solve."""

    @abstractmethod
    def get_values(self, name: str) -> Floats:
        """Each problem's `b`, `primal`, `dual`, `norm_squared` or `margin_parameter`, which may be 0."""

    @abstractmethod
    def list_runs(self) -> list[SolveInfo]:
        """The runs that have their own record, which include every unconverged one."""

    @abstractmethod
    def extend_rows(self, extension: Extension) -> Self:
        """The rows outside the subset get β = 0."""

    @abstractmethod
    def defer_certificate(self, compute: Callable[[], Self]) -> Self:
        """A copy that calls `compute` when its scores or its objectives are first read."""

    def with_votes(self, rows: Rows, is_deferred: bool) -> Self:
        """Record the predictions that cannot be computed once the training rows are released."""
        return self


@dataclass(frozen=True, eq=False)
class SingleProblemFit(FitResult):
    """The fit of a regression, of a one-class model or of `solve`."""

    solution: Solution

    def __getstate__(self) -> tuple[Solution, Indices, Floats]:
        """Omit the zeros of β, and the derived per-row arrays."""
        fit = self.solution
        without_beta = replace(fit, per_row=replace(fit.per_row, beta=np.empty(0)))
        scorer = fit.scorer
        if isinstance(scorer, KernelScorer) and len(scorer.support):  # a pickle stores an array only once
            return without_beta, scorer.support, scorer.coef
        return without_beta, fit.support, fit.beta[fit.support]

    def __setstate__(self, state: tuple[Solution, Indices, Floats]) -> None:
        fit, support, coef = state
        beta = np.zeros(fit.n_rows)
        beta[support] = coef.ravel()
        vars(self)["solution"] = replace(fit, per_row=replace(fit.per_row, beta=beta))

    @property
    def model(self) -> Model:
        return self.solution.model

    @property
    def index(self) -> RowIndex | None:
        return self.solution.index

    @property
    def form(self) -> ProblemSpec:
        return self.solution.form

    @property
    def products(self) -> Floats:
        return (self.solution.scores - self.solution.b)[:, None]

    @property
    def row_hashes(self) -> Array | None:
        return self.solution.row_hashes

    @property
    def labels(self) -> Array:
        return self.solution.per_row.labels

    @property
    def solutions(self) -> list[Solution]:
        return [self.solution]

    @property
    def rows(self) -> list[Indices]:
        return [np.arange(self.solution.n_rows)]

    @cached_property
    def layout(self) -> SupportLayout:
        support = self.solution.support
        return SupportLayout(support, self.solution.beta[support, None], np.array([0, len(support)]))

    @property
    def has_certified_scores(self) -> bool:
        fit = self.solution
        return fit.status == "converged" and not fit.degenerate and fit.extension is None

    def get_values(self, name: str) -> Floats:
        return np.array([getattr(self.solution, name) or 0.0])

    def list_runs(self) -> list[SolveInfo]:
        return [self.solution.run]

    def extend_rows(self, extension: Extension) -> Self:
        fit = self.solution
        beta = np.zeros(len(extension.labels))
        beta[extension.indices] = fit.beta
        run = extension.get_run(0)
        extended = replace(
            fit,
            n_rows=len(beta),
            n_features=extension.model.n_features,
            primal=float(extension.primal[0]),
            dual=float(extension.dual[0]),
            exact=fit.exact and run.status == "converged" and extension.primal[0] == fit.primal,
            run=run,
            per_row=fit.per_row.replace_rows(beta, extension.products[:, 0] + fit.b, extension.labels),
            scorer=extension.model.scorer,
            index=extension.row_index,
            weights=1.0 if (extension.weights == 1).all() else extension.weights.copy(),
        )
        return type(self)(extended)

    def defer_certificate(self, compute: Callable[[], Self]) -> Self:
        per_row = defer_fields(self.solution.per_row, ("scores",), lambda: compute().solution.per_row)
        solution = replace(self.solution, per_row=per_row)
        return type(self)(defer_fields(solution, ("primal", "dual"), lambda: compute().solution))


@dataclass(frozen=True, eq=False)
class ClassifierFit(FitResult):
    """A classifier with any number of classes.

    `solutions` is built on demand, since thousands of them take longer to build than to solve.
    """

    model: Model
    form: ProblemSpec
    layout: SupportLayout
    codes: Array  # of the training rows
    products: Floats  # the table of scores, without b
    results: Array  # each problem's record, of the batch's dtype RESULT
    tol: float
    seconds: float  # the batch's time per problem
    runs: dict[int, SolveInfo]  # of the problems that the driver solved
    doubts: list[str | None] = field(default_factory=lambda: [None])  # one for all problems, or one for each
    index: RowIndex | None = None
    votes: Votes | None = None  # see `with_votes`
    weights: Floats | None = None  # of the training rows, unless all are 1
    own_class_weights: Floats | None = None  # class weights that apply only in the class's own problem
    row_hashes: Array | None = None  # identify the training rows, for a warm start
    calibration_failures: tuple[SolveInfo, ...] = ()  # the unconverged solves of the probabilities' folds

    def __getstate__(self) -> dict[str, Any]:
        """Omit the caches, and any copy or hash of training rows."""
        return {name: vars(self)[name] for name in self.__dataclass_fields__} | {
            "votes": self._final_votes,
            "row_hashes": None,
        }

    @property
    def labels(self) -> Array:
        return self.codes

    @property
    def has_certified_scores(self) -> bool:
        return self.converged

    def get_values(self, name: str) -> Floats:
        return np.asarray(self.results[name])

    def list_runs(self) -> list[SolveInfo]:
        return [*self.runs.values(), *self.calibration_failures]

    def extend_rows(self, extension: Extension) -> Self:
        runs = {problem: extension.get_run(problem) for problem in extension.runs}
        results = self.results.copy()
        results["is_exact"] &= (results["primal"] == extension.primal) & np.array(
            [run.status == "converged" for run in runs.values()]
        )
        results["primal"], results["dual"] = extension.primal, extension.dual
        results["gap"] = [run.history[-1].gap for run in runs.values()]
        has_same_rows = len(extension.labels) == len(self.codes)
        return replace(
            self,
            model=extension.model,
            layout=self.layout._replace(support=extension.indices[self.layout.support]),
            codes=extension.labels.astype(self.codes.dtype),
            products=extension.products,
            results=results,
            runs=runs,
            index=extension.row_index,
            votes=self.votes if has_same_rows else None,
            weights=None if (extension.weights == 1).all() else extension.weights.copy(),
        )

    def defer_certificate(self, compute: Callable[[], Self]) -> Self:
        return defer_fields(self, ("products", "votes"), compute)

    @property
    def gap(self) -> float:
        return float(self.results["gap"].max())

    @property
    def converged(self) -> bool:
        return all(run.status == "converged" for run in self.runs.values())

    @property
    def n_support(self) -> int:
        """The number of rows that are a support vector of any problem."""
        return len(self.layout.support)

    @property
    def zone_counts(self) -> dict[AnyZone, int]:
        """Each row counts once, in the zone of its minimum margin."""
        return self.least_margins.zone_counts

    @property
    def row_counts(self) -> RowCounts:
        return RowCounts(self.zone_counts, self.n_support)

    @cached_property
    def least_margins(self) -> LeastMargins:
        """Of the training rows, with each problem's own zone tolerance."""
        is_ovo = self.model.scheme == "ovo"
        predicted_codes = self._compute_voted_codes() if is_ovo else self.codes

        def score_chunk(rows: Indices) -> ScoredChunk:
            scores = self._compute_scores(rows)
            return ScoredChunk(scores, predicted_codes[rows] if is_ovo else self.model.predict_codes(scores))

        tolerances = self.results["zone_tolerance"]
        return collect_least_margins(
            self.model, self.codes, score_chunk, tolerances, self.index, self.products.shape[1]
        )

    def with_votes(self, rows: Rows, is_deferred: bool) -> Self:
        """In one-vs-one, a row that wins all its own problems is predicted correctly.

        Any other row's prediction also depends on the problems between other classes. It is deferred if the
        model stores that row as a support vector. With `is_deferred` the other rows are copied, and not
        predicted yet: after a time limit they may be most of the rows.
        """
        if self.model.scheme != "ovo":
            return self
        is_released = np.ones(rows.n, bool)
        if self._stored_rows is not None:
            is_released[self.layout.support] = False
        released = np.flatnonzero(is_released)
        losing = released[self._has_lost_problem(released)]
        if not len(losing):
            return self
        source = rows.take(losing) if is_deferred else self._predict_codes(rows, losing)
        return replace(self, votes=Votes(losing, source))

    @cached_property
    def _final_votes(self) -> Votes | None:
        if self.votes is None or not isinstance(self.votes.source, Rows):
            return self.votes
        return Votes(self.votes.rows, self._predict_codes(self.votes.source, np.arange(len(self.votes.rows))))

    def _compute_voted_codes(self) -> Array:
        predicted_codes = self.codes.copy()
        if self._final_votes is not None:
            predicted_codes[self._final_votes.rows] = self._final_votes.source
        if self._stored_rows is not None:
            losing = np.flatnonzero(self._has_lost_problem(self.layout.support))
            predicted_codes[self.layout.support[losing]] = self._predict_codes(self._stored_rows, losing)
        return predicted_codes

    @cached_property
    def _stored_rows(self) -> Rows | None:
        """Rows that start with the support vectors, if the model stores them."""
        scorer = self.model.scorer
        if isinstance(scorer, FactoredScorer):
            return Rows.from_matrix(scorer.vectors)
        return scorer.vectors if isinstance(scorer, KernelScorer) else None

    def _predict_codes(self, rows: Rows, indices: Indices) -> Array:
        model = self.model
        chunks = split_into_chunks(indices, rows.entry_count / max(1, rows.n))
        predicted_codes = [model.scorer.map_scores(model.predict_codes, rows.take(chunk)) for chunk in chunks]
        return np.concatenate(predicted_codes).astype(self.codes.dtype)

    def _has_lost_problem(self, rows: Indices) -> Array:
        chunks = split_into_chunks(rows, self.products.shape[1])
        tables = (
            compute_margin_table(self.model, self.codes[chunk], self._compute_scores(chunk))
            for chunk in chunks
        )
        return np.concatenate([margins.min(axis=1) <= 0 for margins in tables])

    def _compute_scores(self, rows: Indices) -> Floats:
        """These rows of the table of scores."""
        intercepts = self.results["b"][self.model.pairing.problems[self.codes[rows]]]
        return np.asarray(self.products[rows] + intercepts)

    @cached_property
    def rows(self) -> list[Indices]:
        if self.model.scheme != "ovo":
            return [np.arange(len(self.codes))] * len(self.results)
        members = [np.flatnonzero(self.codes == code) for code in range(len(self.model.classes))]
        pairs = self.model.pairing
        sides = zip(pairs.negative, pairs.positive, strict=True)
        return [np.sort(np.concatenate([members[first], members[second]])) for first, second in sides]

    @cached_property
    def solutions(self) -> list[Solution]:
        beta = np.zeros(self.products.shape)
        beta[self.layout.support] = self.layout.coef
        return [self._build_solution(problem, beta) for problem in range(len(self.results))]

    def _build_solution(self, problem: int, beta: Floats) -> Solution:
        model = self.model
        pairs = model.pairing
        rows = self.rows[problem]
        record = self.results[problem]
        positive = self.codes[rows] == pairs.positive[problem]
        if model.scheme == "ovr":
            table_index: tuple[Indices, Indices | int] = rows, problem
        else:
            table_index = rows, np.where(positive, pairs.negative[problem], pairs.positive[problem] - 1)
        certificate = read_certificate(record, beta[table_index], None, self.products[table_index])
        classes = pairs.select_labels(problem, model.classes)
        tolerance = float(record["zone_tolerance"])
        return build_solution(
            certificate,
            ClassRows(tolerance, certificate.beta, certificate.scores, classes, positive),
            self.doubts[problem % len(self.doubts)],
            form=self.form,
            classes=classes,
            n_features=model.n_features,
            run=self.runs.get(problem)
            or create_batch_run(record, float(record["gap"]), self.tol, self.seconds),
            margin_parameter=certificate.margin_parameter,
            columns=model.columns,
            scorer=model.scorer if model.scheme == "binary" else OutputView(model.scorer, problem),
            index=self.index,
            row_indices=rows if model.scheme == "ovo" else None,
            weights=self._compute_row_weights(rows, positive),
        )

    def _compute_row_weights(self, rows: Indices, positive: Array) -> Floats | float:
        weights = 1.0 if self.weights is None else self.weights[rows]
        if self.own_class_weights is None:
            return weights
        return weights * np.where(positive, self.own_class_weights[self.codes[rows]], 1.0)


def read_certificate(record: Array, beta: Floats, w: Floats | None, products: Floats) -> Certificate:
    """The certificate that a record of the batch's dtype RESULT describes."""
    return Certificate(
        beta=beta,
        w=w,
        b=float(record["b"]),
        products=products,
        norm_squared=float(record["norm_squared"]),
        primal=float(record["primal"]),
        dual=float(record["dual"]),
        exact=bool(record["is_exact"]),
        degenerate=bool(record["is_degenerate"]),
        margin_parameter=float(record["margin_parameter"]) or None,
    )


def create_batch_run(record: Array, gap: float, tol: float, seconds: float) -> SolveInfo:
    """For a solve that converged in a compiled stage."""
    return SolveInfo.from_gap("converged", get_solver_name(record), tol, gap, seconds)
