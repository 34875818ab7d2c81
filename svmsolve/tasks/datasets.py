"""Validated training data, from which tasks are created."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from svmsolve.compute.arrays import Array, Features, Floats, Indices, RowIndex
from svmsolve.compute.matrix.rows import Rows
from svmsolve.errors import InputError
from svmsolve.problem.data import PreparedData, prepare_data
from svmsolve.problem.spec import ProblemOptions, ProblemSpec
from svmsolve.problem.validation import get_column_names, validate_rows, wrap_items
from svmsolve.tasks.binary import BinaryTask, validate_nu
from svmsolve.tasks.diagnostics import warn_unused_kernel_parameters
from svmsolve.tasks.labels import (
    ClassWeight,
    compute_class_factors,
    encode_labels,
    get_row_index,
    require_two_classes,
    validate_labels,
    validate_sample_weight,
    validate_targets,
)
from svmsolve.tasks.one_class import OneClassTask, compute_score_scale
from svmsolve.tasks.regression import RegressionTask, compute_target_scale
from svmsolve.tasks.task import Task


@dataclass(frozen=True, eq=False)
class ClassDataset:
    """Validated rows with any number of classes."""

    rows: Rows
    classes: Array
    codes: Array  # each row's index in `classes`
    sample_weight: Floats | None
    class_weight: ClassWeight
    columns: tuple[str, ...] | None
    index: RowIndex | None = None  # of X or y
    # False gives LIBLINEAR's one-vs-rest, where a class's weight applies only in its own problem.
    has_global_class_weights: bool = True

    @classmethod
    def from_inputs(
        cls,
        X: Features,
        y: ArrayLike | None,
        sample_weight: ArrayLike | None = None,
        class_weight: ClassWeight = None,
    ) -> "ClassDataset":
        rows = validate_rows(X)
        classes, codes = encode_labels(validate_labels(y, rows.n))
        weights = validate_sample_weight(sample_weight, rows.n)
        if weights is not None and not weights.any():
            raise InputError("every sample_weight is zero; give some rows a positive weight")
        return cls(rows, classes, codes, weights, class_weight, get_column_names(X), get_row_index(X, y))

    @cached_property
    def class_totals(self) -> Floats:
        """The total sample weight of each class."""
        if self.sample_weight is None and len(self.classes) == 2:
            positive_count = np.count_nonzero(self.codes)
            return np.array([self.rows.n - positive_count, positive_count], np.float64)
        return np.bincount(self.codes, self.sample_weight, len(self.classes)).astype(np.float64)

    @cached_property
    def class_factors(self) -> Floats:
        """The weight of each class."""
        return compute_class_factors(self.class_weight, self.classes, self.class_totals)

    @cached_property
    def absent_indices(self) -> tuple[int, ...]:
        """The indices of the classes with zero weight."""
        if self.sample_weight is None and self.class_weight is None:
            return ()
        return tuple(np.flatnonzero(self.class_totals * self.class_factors == 0).tolist())

    @cached_property
    def weights(self) -> Floats:
        """Sample weight times class weight, where that is the same in every problem."""
        is_weighted = self.class_weight is not None and self.has_global_class_weights
        weights = self.class_factors[self.codes] if is_weighted else np.ones(self.rows.n)
        return weights if self.sample_weight is None else weights * self.sample_weight

    @property
    def labels(self) -> Array:
        return self.codes

    def take_subset(self, indices: Indices, rows: Rows) -> "ClassDataset":
        """`rows` holds the rows in `indices`. All classes remain, with their weights."""
        factors = dict(zip(self.classes.tolist(), self.class_factors.tolist(), strict=True))
        return replace(
            self,
            rows=rows,
            codes=self.codes[indices],
            sample_weight=None if self.sample_weight is None else self.sample_weight[indices],
            class_weight=None if self.class_weight is None else factors,
            index=None,
        )

    def create_form(self, options: ProblemOptions, thorough: bool = True) -> ProblemSpec:
        return options.build_spec(self.rows, self.sample_weight, thorough)

    def create_task(self, form: ProblemSpec, prepared: PreparedData | None = None) -> BinaryTask:
        """Requires exactly two classes."""
        require_two_classes(self.classes, self.class_totals * self.class_factors)
        if form.nu is not None:  # before `prepare`, which may compute the kernel matrix
            validate_nu(form.nu, self.class_totals * self.class_factors, self.classes.tolist())
        data = prepared or prepare_data(self.rows, form.kernel, center=form.fit_intercept)
        y = self.codes * 2.0 - 1.0
        return BinaryTask(
            data, self.weights, form, y, self.classes, rows=self.rows, columns=self.columns, index=self.index
        )


@dataclass(frozen=True, eq=False)
class NumericDataset:
    """Validated rows without classes: with targets for regression, and without for one-class."""

    rows: Rows
    targets: Floats | None
    sample_weight: Floats | None
    columns: tuple[str, ...] | None
    index: RowIndex | None = None  # of X or y

    @classmethod
    def from_inputs(
        cls, X: Features, y: ArrayLike | None, sample_weight: ArrayLike | None, *, has_targets: bool
    ) -> "NumericDataset":
        rows = validate_rows(X)
        targets = validate_targets(y, rows.n) if has_targets else None
        if not rows.n:
            raise InputError("X has no rows")
        weights = validate_sample_weight(sample_weight, rows.n)
        if weights is not None and not weights.any():
            raise InputError("every sample_weight is zero; give some rows a positive weight")
        return cls(rows, targets, weights, get_column_names(X), get_row_index(X, y))

    @property
    def weights(self) -> Floats:
        return np.ones(self.rows.n) if self.sample_weight is None else self.sample_weight

    @property
    def labels(self) -> Array:
        """The targets, or 0 for one-class."""
        return np.zeros(self.rows.n) if self.targets is None else self.targets

    def take_subset(self, indices: Indices, rows: Rows) -> "NumericDataset":
        """`rows` holds the rows in `indices`."""
        targets = None if self.targets is None else self.targets[indices]
        weights = None if self.sample_weight is None else self.sample_weight[indices]
        return NumericDataset(rows, targets, weights, self.columns)

    def create_form(self, options: ProblemOptions, thorough: bool = True) -> ProblemSpec:
        return options.build_spec(self.rows, self.sample_weight, thorough)

    def create_task(self, form: ProblemSpec, prepared: PreparedData | None = None) -> Task:
        rows = self.rows
        weights = self.weights
        if self.targets is None:
            assert form.nu is not None
            # The origin represents the other class, so the rows cannot be centered.
            data = prepared or prepare_data(rows, form.kernel, center=False)
            scale = compute_score_scale(data, weights, form.nu)
            return OneClassTask(
                data, weights, form, scale=scale, rows=rows, columns=self.columns, index=self.index
            )
        data = prepared or prepare_data(rows, form.kernel, center=form.fit_intercept)
        weighted_targets = self.targets if self.sample_weight is None else self.targets[weights > 0]
        scale = compute_target_scale(weighted_targets, form.fit_intercept)
        return RegressionTask(
            data, weights, form, self.targets, scale=scale, rows=rows, columns=self.columns, index=self.index
        )


type AnyDataset = ClassDataset | NumericDataset


def create_dataset(
    X: Features,
    y: ArrayLike | None,
    sample_weight: ArrayLike | None,
    class_weight: ClassWeight,
    options: ProblemOptions,
) -> AnyDataset:
    task = options.validated_task
    warn_unused_kernel_parameters(options)
    X = wrap_items(X, options.kernel)
    if task == "classification":
        return ClassDataset.from_inputs(X, y, sample_weight, class_weight)
    require_no_class_weight(task, class_weight)
    return NumericDataset.from_inputs(X, y, sample_weight, has_targets=task == "regression")


def require_no_class_weight(task: str, class_weight: ClassWeight) -> None:
    if class_weight is not None:
        raise InputError(f"class_weight is for classification; for task={task!r}, pass sample_weight")
