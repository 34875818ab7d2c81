"""The first pass of a linear fit: sample each partition, and derive the problems that they share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.matrix.rows import Rows
from svmsolve.distributed.partitions import Partition, encode_partition_labels
from svmsolve.engine.aggregation import reduction
from svmsolve.engine.aggregation.blocks import RowBlock
from svmsolve.errors import InputError
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.problem.spec import ProblemSpec, TaskName
from svmsolve.results.decisions import Scheme, get_pairing
from svmsolve.results.model import NO_CLASSES
from svmsolve.results.row_results import ClassRows, RowResults, TubeRows
from svmsolve.tasks.datasets import ClassDataset
from svmsolve.tasks.labels import ClassWeight, encode_labels, require_two_classes
from svmsolve.tasks.multiclass import choose_scheme
from svmsolve.tasks.regression import build_tube_terms, compute_target_scale
from svmsolve.tasks.task import IDENTITY_SCALE, ScoreScale


@dataclass(frozen=True)
class ClassOptions:
    """How the classes become problems."""

    class_weight: ClassWeight = None
    multiclass: str | None = None  # None requires two classes
    has_global_class_weights: bool = True  # see `ClassDataset`

    def create_dataset(
        self,
        rows: Rows,
        classes: Array,
        codes: Array,
        weights: Floats,
        columns: tuple[str, ...] | None = None,
    ) -> tuple[ClassDataset, Scheme]:
        has_global_weights = self.has_global_class_weights or self.class_weight is None or len(classes) == 2
        data = ClassDataset(
            rows, classes, codes, weights, self.class_weight, columns, None, has_global_weights
        )
        if self.multiclass is None:
            require_two_classes(classes, data.class_totals * data.class_factors)
        return data, choose_scheme(data, self.multiclass or "ovo")


@dataclass(frozen=True)
class ProblemSetup(ABC):
    """Converts a partition to its block of each problem, and a solution to per-row results.

    A row's *label* is its code or its target.
    """

    form: ProblemSpec
    scale: ScoreScale
    scheme: Scheme
    classes: Array  # empty for regression

    @property
    def problem_count(self) -> int:
        return 1

    def get_labels(self, partition: Partition) -> Array:
        return partition.y

    def get_problem_classes(self, problem: int) -> Array:
        return self.classes

    def select_members(self, problem: int, labels: Array) -> Indices | slice:
        """The rows that belong to a problem."""
        return slice(None)

    def build_block(self, problem: int, rows: Rows, labels: Array, weights: Floats) -> RowBlock:
        members = self.select_members(problem, labels)
        terms = self._build_terms(problem, labels[members], weights[members])
        return RowBlock(rows if isinstance(members, slice) else rows.take(members), terms)

    @abstractmethod
    def _build_terms(self, problem: int, labels: Array, weights: Floats) -> QPTerms:
        """Return the terms in the solver's units."""

    @abstractmethod
    def build_results(
        self, problem: int, labels: Array, tolerance: float, beta: Floats, scores: Floats
    ) -> RowResults:
        """Convert from the solver's units to the caller's. `labels` includes the other problems' rows."""

    def build_empty_results(self, problem: int) -> RowResults:
        """Return results for zero rows, which have the attributes and dtypes of any partition's."""
        return self.build_results(problem, np.empty(0), 0.0, np.empty(0), np.empty(0))


@dataclass(frozen=True)
class ClassificationSetup(ProblemSetup):
    class_weights: Floats
    has_global_class_weights: bool

    @property
    def problem_count(self) -> int:
        return len(get_pairing(self.scheme, len(self.classes)).positive)

    def get_labels(self, partition: Partition) -> Array:
        return partition.encode_labels(self.classes)

    def get_problem_classes(self, problem: int) -> Array:
        return get_pairing(self.scheme, len(self.classes)).select_labels(problem, self.classes)

    def select_members(self, problem: int, labels: Array) -> Indices | slice:
        if self.scheme != "ovo":
            return slice(None)
        negative = get_pairing(self.scheme, len(self.classes)).negative[problem]
        return np.flatnonzero((labels == negative) | self._is_positive(problem, labels))

    def _is_positive(self, problem: int, labels: Array) -> Array:
        return np.asarray(labels == get_pairing(self.scheme, len(self.classes)).positive[problem])

    def _build_terms(self, problem: int, labels: Array, weights: Floats) -> QPTerms:
        is_positive = self._is_positive(problem, labels)
        factors = self.class_weights[labels]
        if not self.has_global_class_weights:
            factors[~is_positive] = 1.0
        terms = self.form.loss.build_margin_terms(is_positive * 2.0 - 1, self.form.C, weights * factors)
        return terms._replace(has_intercept=self.form.fit_intercept)

    def build_results(
        self, problem: int, labels: Array, tolerance: float, beta: Floats, scores: Floats
    ) -> ClassRows:
        is_positive = self._is_positive(problem, labels[self.select_members(problem, labels)])
        return ClassRows(tolerance, beta, scores, self.get_problem_classes(problem), is_positive)


class RegressionSetup(ProblemSetup):
    def _build_terms(self, problem: int, labels: Array, weights: Floats) -> QPTerms:
        return build_tube_terms(self.form, self.scale, labels, weights, self.form.C)

    def build_results(
        self, problem: int, labels: Array, tolerance: float, beta: Floats, scores: Floats
    ) -> TubeRows:
        assert self.form.epsilon is not None
        center, unit = self.scale
        tolerance = self.scale.unscale_tolerance(tolerance)
        return TubeRows(tolerance, unit * beta, center + unit * scores, labels, self.form.epsilon)


@dataclass(frozen=True)
class PartitionSample:
    """One partition's result of the first pass."""

    y_summary: Array  # the partition's classes, or its minimum and maximum target of positive weight
    rows: Rows  # includes every class of positive weight
    y: Array
    weights: Floats  # rescaled to the partition's total, per class for classification
    multiplicities: Floats  # the number of rows that each sampled row represents


@dataclass(frozen=True)
class MergedSample:
    rows: Rows
    labels: Array
    weights: Floats
    multiplicities: Floats


def sample_partition(task: TaskName, partition_count: int, partition: Partition) -> PartitionSample:
    rows, y = partition.rows, partition.y
    if task == "regression":
        y_summary = _get_min_max(y[partition.weights > 0])
        strata: Array = np.zeros(rows.n, np.int8)
    else:
        y_summary, strata = encode_partition_labels(partition)
    # Counting all rows would take another pass. The rescaled weights correct for uneven sampling rates.
    estimated_total = max(1, rows.n * partition_count)
    fraction = reduction.compute_sample_size(estimated_total, rows.d) / estimated_total
    indices, factors, multiplicities = reduction.sample_block(strata, partition.weights, fraction)
    return PartitionSample(
        y_summary, rows.take(indices), y[indices], factors * partition.weights[indices], multiplicities
    )


def merge_samples(
    samples: list[PartitionSample], form: ProblemSpec, options: ClassOptions
) -> tuple[ProblemSetup, MergedSample]:
    """`samples` are those of the nonempty partitions."""
    y_summary = np.concatenate([sample.y_summary for sample in samples])
    labels = np.concatenate([sample.y for sample in samples])
    weights = np.concatenate([sample.weights for sample in samples])
    if not len(labels):
        raise InputError("every sample_weight is zero; at least one must be positive")
    rows = reduction.stack_rows([sample.rows for sample in samples])
    setup: ProblemSetup
    if form.task == "regression":
        # The sample may miss a target whose square overflows, or the only ones that differ from the rest.
        scale = compute_target_scale(np.concatenate([labels, _get_min_max(y_summary)]), form.fit_intercept)
        setup = RegressionSetup(form, scale, "regression", NO_CLASSES)
    else:
        classes = encode_labels(y_summary)[0]
        labels = np.searchsorted(classes, labels)
        data, scheme = options.create_dataset(rows, classes, labels, weights)
        for code in data.absent_indices:
            raise InputError(
                f"every weight of class {classes.tolist()[code]!r} is zero; give it weight or remove its rows"
            )
        setup = ClassificationSetup(
            form, IDENTITY_SCALE, scheme, classes, data.class_factors, data.has_global_class_weights
        )
    return setup, MergedSample(
        rows, labels, weights, np.concatenate([sample.multiplicities for sample in samples])
    )


def _get_min_max(targets: Floats) -> Floats:
    return np.array([targets.min(), targets.max()]) if len(targets) else targets
