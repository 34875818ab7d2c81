"""Align the partitions of X, y and sample_weight, and run passes over them."""

import math
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, batched, pairwise
from numbers import Real
from typing import Any, Self

import dask
import dask.array as da
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from svmsolve.compute.arrays import Array, Floats, Matrix
from svmsolve.compute.matrix.rows import Rows
from svmsolve.compute.threads import get_max_threads, limit_threads
from svmsolve.errors import InputError
from svmsolve.problem.validation import get_column_names, is_lazy, validate_rows
from svmsolve.results.lazy import merge_column_chunks
from svmsolve.tasks.labels import encode_labels, validate_sample_weight

MAX_CLASSES = 1000  # in one partition
MAX_FRACTIONAL_CLASSES = 10  # if some are not whole numbers
COMBINED_RESULTS = 8  # by one task of a reduction

type YValidator = Callable[[ArrayLike | None, int], Array]  # validates labels or targets, given the row count


@dataclass(frozen=True)
class Partition:
    """One partition's validated data, on the worker that read it."""

    rows: Rows
    y: Array
    weights: Floats

    @cached_property
    def factorized_y(self) -> tuple[Array, Array]:
        """Each row's index among the distinct labels, and those labels in order of appearance."""
        indices, labels = pd.factorize(self.y)
        return indices, np.asarray(labels, self.y.dtype)

    def encode_labels(self, classes: Array) -> Array:
        """Each row's index in the sorted `classes`."""
        indices, labels = self.factorized_y
        return np.asarray(np.searchsorted(classes, labels)[indices])

    def compute_checksum(self) -> int:
        """Hash a few hundred rows, and all of y and the weights."""
        checksum = zlib.crc32(self.rows.take_sample().to_dense().tobytes(), self.rows.n)
        if self.y.dtype.kind == "O":
            indices, labels = self.factorized_y
            checksum = zlib.crc32(indices.tobytes(), zlib.crc32(repr(labels.tolist()).encode(), checksum))
        else:
            checksum = zlib.crc32(self.y.tobytes(), checksum)
        return zlib.crc32(self.weights.tobytes(), checksum)


def encode_partition_labels(partition: Partition) -> tuple[Array, Array]:
    """A nonempty partition's sorted classes, and each row's index among them."""
    labels = partition.factorized_y[1]
    is_continuous = (
        labels.dtype.kind == "f"
        and len(labels) > MAX_FRACTIONAL_CLASSES
        and (labels != np.rint(labels)).any()
    )
    if is_continuous or len(labels) > MAX_CLASSES:
        raise InputError(
            f"y has {len(labels):,} distinct values, so it does not seem to hold classes; "
            "pass task='regression', or use a regressor, if it is continuous"
        )
    classes = encode_labels(labels)[0]
    return classes, partition.encode_labels(classes)


@dataclass(frozen=True)
class PartitionedData:
    chunks: list[tuple[Any, Any, Any]]  # each partition's X, y and sample_weight, not yet computed
    feature_count: int
    columns: tuple[str, ...] | None
    alignment_passes: int  # 1 if aligning the inputs required counting the rows of X, else 0
    validate_y: YValidator
    checksums: Sequence[int | None] | None = None  # that each partition must have, from the second pass on

    @classmethod
    def from_collections(cls, X: Matrix, y: Any, sample_weight: Any, validate_y: YValidator) -> Self:
        if not is_lazy(X):
            raise InputError("y or sample_weight is a Dask collection, but X is not; call .compute() on it")
        if y is None:
            raise InputError("y is missing; Dask input requires a label or target for each row")
        X = merge_column_chunks(X)
        X_chunks = _to_delayed(X)
        sizes: tuple[int, ...] | None = None  # computed only if an input has to be repartitioned

        def align_with_X(values: Any, name: str) -> list[Any]:
            nonlocal sizes
            if is_lazy(values) and not hasattr(type(values), "ndim"):
                raise InputError(f"{name} must be a Dask array or series, got {type(values).__name__}")
            if _is_aligned(X, values):
                return _to_delayed(values)
            if sizes is None:
                sizes = _compute_sizes(X)
            return _split_rows(values, sizes, name)

        if sample_weight is None:
            sample_weight = 1.0
        if isinstance(sample_weight, Real):
            weight_chunks = [sample_weight] * len(X_chunks)
        else:
            weight_chunks = align_with_X(sample_weight, "sample_weight")
        chunks = list(zip(X_chunks, align_with_X(y, "y"), weight_chunks, strict=True))

        columns = get_column_names(X)
        feature_count = X.shape[1] if columns is None else len(columns)
        alignment_passes = int(sizes is not None and _get_known_sizes(X) is None)
        return cls(chunks, feature_count, columns, alignment_passes, validate_y)

    def __len__(self) -> int:
        return len(self.chunks)

    def build_tasks(self, functions: Sequence[Callable[[Partition], Any]]) -> list[Any]:
        """Return delayed tasks that apply `functions[i]` to partition i."""
        inputs = zip(functions, self.checksums or [None] * len(self), self.chunks, strict=True)
        return [
            dask.delayed(partial(_apply_to_partition, function, self.validate_y, checksum, index))(*chunk)
            for index, (function, checksum, chunk) in enumerate(inputs)
        ]

    def run_pass[Result](
        self,
        functions: Sequence[Callable[[Partition], Result]],
        combine: Callable[[Sequence[Result]], Result] | None = None,
    ) -> list[Result]:
        """Compute those tasks on the current Client, or on local threads if there is none.

        With `combine`, the workers reduce consecutive results until one remains.
        """
        tasks = self.build_tasks(functions)
        while combine is not None and len(tasks) > 1:
            tasks = [dask.delayed(combine)(list(batch)) for batch in batched(tasks, COMBINED_RESULTS)]
        return list(_compute_tasks(tasks))


def _compute_tasks(tasks: list[Any]) -> tuple[Any, ...]:
    # Each local thread holds one partition, so users bound memory with Dask's num_workers setting.
    worker_count = get_max_threads(default=dask.config.get("num_workers", None))
    # A kernel pass has its model in the graph, where it survives the loss of a worker.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
        return tuple(dask.compute(*tasks, num_workers=worker_count))


def _apply_to_partition[Result](
    function: Callable[[Partition], Result],
    validate_y: YValidator,
    checksum: int | None,
    index: int,
    X: Matrix,
    y: Any,
    weights: Any,
) -> Result:
    try:
        with limit_threads(1):  # Dask already runs one task per core
            rows = validate_rows(X)
            y_array = validate_y(y, rows.n)
            weight_array = validate_sample_weight(weights, rows.n)
            assert weight_array is not None
            _require_equal_indexes({"X": X, "y": y, "sample_weight": weights})
            partition = Partition(rows, y_array, weight_array)
            # Rows are identified by position, so the certificate is invalid if they change between passes.
            if checksum is not None and partition.compute_checksum() != checksum:
                raise InputError(
                    "X, y or sample_weight changed between passes, as it can after a shuffle; persist the "
                    "whole frame and select every column from it, or write it to Parquet first"
                )
            return function(partition)
    except InputError as error:
        raise type(error)(f"partition {index}: {error}") from None


def _require_equal_indexes(chunks: dict[str, Any]) -> None:
    """Rows are matched by position, and a shuffle can order them differently on each run."""
    indexed = [name for name, chunk in chunks.items() if _is_pandas(chunk) and len(chunk)]
    for first, second in pairwise(indexed):
        if not chunks[first].index.equals(chunks[second].index):
            raise InputError(
                f"{first} and {second} have different indexes, so their rows may not match. After a shuffle, "
                "persist the whole frame and select every column from it. To match rows by position, "
                f"pass {second}.values"
            )


def _is_pandas(values: Any) -> bool:
    return hasattr(values, "iloc")


def _to_delayed(collection: Any) -> list[Any]:
    # If optimized separately, X and y from one file would each read it, and might be partitioned differently.
    chunks = collection.to_delayed(optimize_graph=False)
    return list(chunks.ravel() if isinstance(chunks, np.ndarray) else chunks)


def _get_known_sizes(collection: Any) -> tuple[int, ...] | None:
    if not isinstance(collection, da.Array) or math.isnan(collection.shape[0]):
        return None
    return tuple(collection.chunks[0])


def _compute_sizes(collection: Any) -> tuple[int, ...]:
    """Return each partition's row count. This takes a pass if they are unknown."""
    sizes = _get_known_sizes(collection)
    if sizes is not None:
        return sizes
    return _compute_tasks([dask.delayed(_count_rows)(chunk) for chunk in _to_delayed(collection)])


def _count_rows(chunk: Matrix) -> int:
    return int(chunk.shape[0])  # a sparse matrix has no len()


def _is_aligned(X: Matrix, values: Any) -> bool:
    """Unknown sizes are assumed equal if npartitions is. Each partition verifies that when it is read."""
    if not is_lazy(values) or values.npartitions != X.npartitions:
        return False
    X_sizes, value_sizes = _get_known_sizes(X), _get_known_sizes(values)
    return X_sizes is None or value_sizes is None or X_sizes == value_sizes


def _split_rows(values: Any, sizes: tuple[int, ...], name: str) -> list[Any]:
    """Repartition per-row `values` into chunks of the given `sizes`. A series keeps its index."""
    bounds = list(pairwise(accumulate(sizes, initial=0)))
    if not is_lazy(values):
        if not _is_pandas(values):
            values = np.atleast_1d(values)
        _require_length(sum(sizes), len(values), name)
        return [_slice_rows(values, start, stop) for start, stop in bounds]

    if isinstance(values, da.Array) and values.ndim == 2:
        values = merge_column_chunks(values)
    chunks = _to_delayed(values)
    offsets = list(accumulate(_compute_sizes(values), initial=0))
    _require_length(sum(sizes), offsets.pop(), name)

    def gather_rows(start: int, stop: int) -> Any:
        first = bisect_right(offsets, start) - 1
        last = max(first, bisect_left(offsets, stop) - 1)
        slices = [
            dask.delayed(_slice_rows)(chunks[k], max(0, start - offsets[k]), stop - offsets[k])
            for k in range(first, last + 1)
        ]
        return dask.delayed(_concatenate_rows)(slices)

    return [gather_rows(start, stop) for start, stop in bounds]


def _slice_rows(values: Any, start: int, stop: int) -> Any:
    return values.iloc[start:stop] if _is_pandas(values) else values[start:stop]


def _concatenate_rows(slices: list[Any]) -> Any:
    if not _is_pandas(slices[0]):
        return np.concatenate(slices)
    return pd.concat(slices)


def _require_length(row_count: int, length: int, name: str) -> None:
    if length != row_count:
        raise InputError(f"the lengths differ: X has {row_count} rows and {name} has {length}")
