"""Splits any number of classes into binary problems."""

from functools import cached_property

import numpy as np

from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.matrix.rows import Rows
from svmsolve.engine.batch.kernel_storage import ClassPairs
from svmsolve.engine.batch.state import PackedProblems
from svmsolve.errors import TooLargeError
from svmsolve.problem import checks
from svmsolve.problem.data import LinearData
from svmsolve.problem.spec import ProblemSpec
from svmsolve.results.decisions import REST, Scheme, combine_scores, get_pairing
from svmsolve.tasks.binary import BinaryTask, validate_nu
from svmsolve.tasks.datasets import AnyDataset, ClassDataset
from svmsolve.tasks.labels import require_multiple_classes, require_positive_weight
from svmsolve.tasks.problem_set import ProblemSet, Subproblem

MAX_PROBLEMS = 50_000  # one-vs-one on 316 classes; more nearly always means that y is not categorical
MIN_COLUMNS_TO_COMPACT = 0.1  # per stored entry; with fewer, renumbering costs more than it saves


def choose_scheme(data: ClassDataset, multiclass: str) -> Scheme:
    require_multiple_classes(data.classes)
    if data.sample_weight is not None or data.class_weight is not None:
        require_positive_weight(data.class_totals * data.class_factors)
    is_ovo = checks.validate_choice("multiclass", multiclass, ["ovo", "ovr"]) == "ovo"
    class_count = len(data.classes)
    if class_count == 2:
        return "binary"
    problem_count = class_count * (class_count - 1) // 2 if is_ovo else class_count
    if problem_count > MAX_PROBLEMS:
        remedy = "check that y holds classes"
        if class_count <= MAX_PROBLEMS:
            remedy += ", or use multiclass='ovr'"
        raise TooLargeError(
            f"{class_count:,} classes need more than the limit of {MAX_PROBLEMS:,} binary problems; {remedy}"
        )
    return "ovo" if is_ovo else "ovr"


class ClassProblemSet(ProblemSet):
    """The binary problems of a data set. results/decisions.py defines *tables*."""

    data: ClassDataset

    def __init__(
        self, data: ClassDataset, form: ProblemSpec, scheme: Scheme, solve_count: int, cache_bytes: float
    ) -> None:
        super().__init__(data, form, scheme, solve_count, cache_bytes)
        self.pairs = get_pairing(scheme, len(data.classes))
        self.count = len(self.pairs.positive)
        n = data.rows.n
        if scheme == "ovo":
            problem_of_cell = self.pairs.problems[data.codes].ravel().astype(np.uint16)  # sorts fastest
            self._table_indices = np.argsort(problem_of_cell, kind="stable")
            self.sizes = np.bincount(problem_of_cell, minlength=self.count)
            self.rows = self._table_indices // self.pairs.problems.shape[1]
        else:
            self.sizes = np.full(self.count, n)
            self.rows = np.arange(n) if scheme == "binary" else np.tile(np.arange(n), self.count)
        self.starts = np.zeros(self.count + 1, np.intp)
        np.cumsum(self.sizes, out=self.starts[1:])

    def to_table(self, by_entry: Floats) -> Floats:
        if self.scheme != "ovo":
            return by_entry.reshape(self.count, -1).T
        table = np.empty(len(by_entry))
        table[self._table_indices] = by_entry
        return table.reshape(self.data.rows.n, -1)

    def to_entries(self, table: Floats) -> Floats:
        return table.ravel()[self._table_indices] if self.scheme == "ovo" else super().to_entries(table)

    def take_cells(self, table: Floats, problem: int) -> Floats:
        if self.scheme != "ovo":
            return super().take_cells(table, problem)
        return table.ravel()[self._table_indices[self.get_entries(problem)]]

    @cached_property
    def grouped_rows(self) -> Indices:
        """The data's rows, sorted by class."""
        return np.argsort(self.data.codes, kind="stable")

    @cached_property
    def class_pairs(self) -> ClassPairs | None:
        if self.scheme != "ovo":
            return None
        return ClassPairs(np.bincount(self.data.codes), self.pairs.negative, self.pairs.positive)

    def pack_problems(self) -> PackedProblems:
        codes = self.data.codes[self.rows]
        y = np.where(codes == self.pairs.positive.repeat(self.sizes), 1.0, -1.0)
        weights = self._apply_own_class_weights(np.ones(len(y)), codes, y)
        terms = self.form.loss.build_margin_terms(y, 1.0, weights)
        return PackedProblems(self.starts, self.rows, terms._replace(has_intercept=self.form.fit_intercept))

    def _apply_own_class_weights(self, weights: Floats, codes: Array, y: Floats) -> Floats:
        """The weights, times any class weight that applies only in the class's own problem."""
        if self.data.has_global_class_weights:
            return weights
        return np.where(y > 0, weights * self.data.class_factors[codes], weights)

    def create_subproblem(self, problem: int, weights: Floats) -> Subproblem[BinaryTask]:
        data = self.data
        row_indices = self.rows[self.get_entries(problem)]
        classes = np.array(
            _get_labels(self.scheme, data.classes, problem), object
        )  # used only in error messages
        if self.scheme != "ovo":
            y = np.where(data.codes == self.pairs.positive[problem], 1.0, -1.0)
            weights = self._apply_own_class_weights(weights, data.codes, y)
            return Subproblem(
                BinaryTask(self.prepared, weights, self.form, y, classes, rows=data.rows), row_indices, None
            )
        y = np.where(data.codes[row_indices] == self.pairs.positive[problem], 1.0, -1.0)
        if not self.is_linear:
            return Subproblem(
                BinaryTask(self.prepared.take(row_indices), weights[row_indices], self.form, y, classes),
                row_indices,
                None,
            )
        rows, columns = _drop_empty_columns(self.solver_rows.take(row_indices))
        prepared = LinearData.from_rows(rows, center=self.form.fit_intercept)
        return Subproblem(
            BinaryTask(prepared, weights[row_indices], self.form, y, classes, rows=rows), row_indices, columns
        )

    def compute_decision(self, scores: Floats, training: AnyDataset) -> Floats:
        assert isinstance(training, ClassDataset)
        return combine_scores(self.scheme, len(training.classes), scores, training.absent_indices)

    def require_feasible_nu(self) -> None:
        """Check the most imbalanced problem, whose limit on ν is lowest, before computing kernel values."""
        assert self.form.nu is not None
        totals = self.data.class_totals * self.data.class_factors
        positive = totals[self.pairs.positive]
        negative = totals.sum() - positive if self.scheme == "ovr" else totals[self.pairs.negative]
        smaller = np.minimum(positive, negative)
        nonconstant = np.flatnonzero(smaller > 0)  # the others have constant models
        if len(nonconstant):
            problem = int(nonconstant[np.argmin(smaller[nonconstant] / (positive + negative)[nonconstant])])
            with self.annotate_errors(problem):
                validate_nu(
                    self.form.nu,
                    np.array([negative[problem], positive[problem]]),
                    _get_labels(self.scheme, self.data.classes, problem),
                )

    def describe_problem(self, problem: int) -> str:
        return describe_class_problem(self.scheme, self.data.classes, problem)


def describe_class_problem(scheme: Scheme, classes: Array, problem: int) -> str:
    if scheme == "binary":
        return "the solve"
    negative, positive = _get_labels(scheme, classes, problem)
    return f"class {positive!r} against {negative if scheme == 'ovr' else repr(negative)}"


def _get_labels(scheme: Scheme, classes: Array, problem: int) -> list[object]:
    """The negative and the positive class."""
    names = classes.tolist()
    pairs = get_pairing(scheme, len(classes))
    negative = pairs.negative[problem]
    return ["the rest" if negative == REST else names[negative], names[pairs.positive[problem]]]


def _drop_empty_columns(rows: Rows) -> tuple[Rows, Array | None]:
    """Restrict wide sparse rows to their nonempty columns, and return those too. Other rows are unchanged."""
    if not rows.is_sparse or not rows.entry_count or rows.d < MIN_COLUMNS_TO_COMPACT * rows.entry_count:
        return rows, None
    indptr, indices, values = rows.data
    used, renumbered = np.unique(indices, return_inverse=True)
    return Rows((indptr, renumbered.astype(indices.dtype), values), len(used), np.zeros(len(used))), used
