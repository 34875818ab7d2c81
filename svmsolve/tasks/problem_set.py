"""The problems of one data set, in the form that all stages and cross-validation share.

multiclass.py has the subclass for classification.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.kernel.gram import Gram
from svmsolve.compute.kernel.tiles import SPARSE_COLUMN_THRESHOLD
from svmsolve.compute.matrix.rows import SPARSE_OUTER_DENSITY, Rows
from svmsolve.compute.threads import run_cancellable
from svmsolve.engine.batch.kernel_storage import ClassPairs
from svmsolve.engine.batch.state import PackedProblems
from svmsolve.errors import InputError
from svmsolve.problem.data import KernelData, PreparedData, precompute_if_small, prepare_data
from svmsolve.problem.spec import ProblemSpec
from svmsolve.results.decisions import Scheme, get_single_scheme
from svmsolve.tasks.datasets import AnyDataset
from svmsolve.tasks.task import IDENTITY_SCALE, ScoreScale, Task

MIN_REPEATED_USES = 3  # each solve reads about a third of the kernel matrix
DENSITY_SAMPLE_ROWS = 64
MAX_CONVERTED_ENTRIES = 20_000_000  # 240 MB; a larger X may be a memmap that must be read in place


@dataclass(frozen=True, eq=False)
class Subproblem[TaskType: Task]:
    """One problem, and the indices of its rows and columns in the data set."""

    task: TaskType
    rows: Indices
    columns: Array | None  # None if it has them all

    def expand_weights(self, w: Floats, d: int) -> Floats:
        """The problem's w, over all d columns of the data set."""
        if self.columns is None:
            return w
        expanded = np.zeros(d)
        expanded[self.columns] = w
        return expanded


class ProblemSet(ABC):
    """The problems' rows are concatenated, and each element of that list is an *entry*.

    Problem p has the entries from `starts[p]` up to `starts[p + 1]`, in the order of the data's rows.
    """

    count: int  # of the problems
    sizes: Indices  # each problem's row count
    starts: Indices
    rows: Indices  # each entry's row in the data

    def __init__(
        self, data: AnyDataset, form: ProblemSpec, scheme: Scheme, solve_count: int, cache_bytes: float
    ) -> None:
        """Each problem will be solved `solve_count` times, which decides whether to store kernel values."""
        self.data = data
        self.form = form
        self.scheme = scheme
        self.solve_count = solve_count
        self.is_linear = form.kernel.name == "linear"
        self._cache_bytes = cache_bytes
        self._prepared: PreparedData | None = None

    @property
    @abstractmethod
    def grouped_rows(self) -> Indices:
        """The data's rows, in an order that keeps those of a problem together."""

    @property
    def class_pairs(self) -> ClassPairs | None:
        """For one-vs-one."""
        return None

    @property
    def scale(self) -> ScoreScale:
        """Converts the solvers' scores to user units."""
        return IDENTITY_SCALE

    def to_entries(self, table: Floats) -> Floats:
        """The cells of a table, which has a row for each of the data's rows, by entry."""
        return table.T.ravel()

    def take_cells(self, table: Floats, problem: int) -> Floats:
        """One problem's part of `to_entries`."""
        return table[:, problem]

    @abstractmethod
    def pack_problems(self) -> PackedProblems:
        """The problems, as a batch takes them."""

    @abstractmethod
    def create_subproblem(self, problem: int, weights: Floats) -> Subproblem[Task]:
        """One problem for the driver, with these weights on the data's rows."""

    @abstractmethod
    def compute_decision(self, scores: Floats, training: AnyDataset) -> Floats:
        """The decision function of a model fitted on `training`, from its scores by problem and row."""

    def describe_problem(self, problem: int) -> str:
        return "the solve"

    @contextmanager
    def annotate_errors(self, problem: int) -> Iterator[None]:
        """Prefix an `InputError` with the problem's description, if there are several problems."""
        try:
            yield
        except InputError as error:
            if self.count == 1:
                raise
            raise type(error)(f"{self.describe_problem(problem)}: {error}") from None

    def get_entries(self, problem: int) -> slice:
        return slice(self.starts[problem], self.starts[problem + 1])

    @cached_property
    def solver_rows(self) -> Rows:
        """The data's rows. For the linear kernel, dense rows that are mostly zeros become sparse."""
        rows = self.data.rows
        if not self.is_linear or rows.is_sparse or rows.d <= SPARSE_COLUMN_THRESHOLD:
            return rows
        sample = rows.values[:: 1 + rows.n // DENSITY_SAMPLE_ROWS]
        density = np.count_nonzero(sample != 0) / sample.size
        is_faster = density < SPARSE_OUTER_DENSITY and density * rows.entry_count <= MAX_CONVERTED_ENTRIES
        return rows.to_sparse() if is_faster else rows

    @cached_property
    def gram(self) -> Gram:
        """The kernel matrix, with no values stored. It may hold a copy of the rows, so it is made once."""
        return self.form.kernel.create_gram(self.data.rows, self.mean_size)

    @property
    def mean_size(self) -> float:
        """The mean number of rows in a problem."""
        return len(self.rows) / self.count

    @property
    def uses_device(self) -> bool:
        return self.form.kernel.uses_device(self.mean_size**2, self.data.rows)

    @cached_property
    def max_size(self) -> int:
        return int(self.sizes.max())

    @cached_property
    def packed(self) -> PackedProblems:
        return self.pack_problems()

    @property
    def prepared(self) -> PreparedData:
        """All rows, for the driver's solves."""
        if self._prepared is None:
            rows = self.solver_rows
            if self.is_linear:
                # For one-class the origin represents the other class, so the rows cannot be centered.
                is_centered = self.form.fit_intercept and self.scheme != "one_class"
                self._prepared = prepare_data(rows, self.form.kernel, center=is_centered)
            else:
                self._prepared = KernelData(self.form.kernel, self.gram, rows.n)
        return self._prepared

    def prepare_data(self, deadline: float) -> None:
        """Compute `prepared`. Its kernel matrix is stored if that is faster, fits, and meets `deadline`."""
        if self.is_linear:
            if self.scheme != "ovo":  # whose problems each prepare their own rows
                _ = self.prepared
            return
        n = self.data.rows.n
        use_count = self.solve_count * (self.count if self.scheme == "ovr" else 1)

        def store_matrix() -> None:
            self._prepared = KernelData(self.form.kernel, self.gram.precompute_values(n), n)

        if self.count * self.solve_count == 1:
            self._prepared = KernelData(self.form.kernel, precompute_if_small(self.prepared.gram, n), n)
        elif (
            self.gram.should_precompute(n, repeated=use_count >= MIN_REPEATED_USES)
            and 8 * n * n <= self._cache_bytes
        ):
            run_cancellable(store_matrix, deadline)


class SingleProblemSet(ProblemSet):
    """The single problem of a regression, of a one-class model or of `solve`.

    Its results are on the solvers' scale, which is the same for every weighting of the rows.
    """

    def __init__(self, data: AnyDataset, form: ProblemSpec, solve_count: int, cache_bytes: float) -> None:
        super().__init__(data, form, get_single_scheme(form.task), solve_count, cache_bytes)
        self.count = 1
        self.sizes = np.array([data.rows.n])
        self.starts = np.array([0, data.rows.n])
        self.rows = np.arange(data.rows.n)

    def with_form(self, form: ProblemSpec) -> "SingleProblemSet":
        """The problem with other parameters, which shares the prepared data."""
        problem_set = SingleProblemSet(self.data, form, self.solve_count, self._cache_bytes)
        problem_set._prepared = self.prepared
        return problem_set

    @cached_property
    def task(self) -> Task:
        return self.data.create_task(self.form, self.prepared)

    @property
    def scale(self) -> ScoreScale:
        return self.task.scale

    @property
    def grouped_rows(self) -> Indices:
        return self.rows

    def pack_problems(self) -> PackedProblems:
        task = self.task
        if self.data.sample_weight is None:
            return PackedProblems(self.starts, self.rows, task.build_problem(1.0).terms)
        terms = replace(task, weights=np.ones(len(self.rows))).build_problem(1.0).terms
        # A batch applies the weights to the bounds, but not to the one-class Σβ.
        return PackedProblems(self.starts, self.rows, terms._replace(total=task.problem.terms.total))

    def create_subproblem(self, problem: int, weights: Floats) -> Subproblem[Task]:
        return Subproblem(replace(self.task, data=self.prepared, weights=weights), self.rows, None)

    def compute_decision(self, scores: Floats, training: AnyDataset) -> Floats:
        center, unit = self.task.scale
        decision: Floats = center + unit * scores[0]
        return decision
