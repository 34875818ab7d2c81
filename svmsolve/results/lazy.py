"""Lazy prediction for Dask collections."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from svmsolve.compute.arrays import Array, Matrix
from svmsolve.compute.threads import limit_threads
from svmsolve.errors import InputError


def merge_column_chunks(X: Matrix) -> Matrix:
    """Validate a Dask array or data frame, and rechunk it so that no row spans partitions."""
    if getattr(X, "ndim", None) != 2 or not hasattr(X, "to_delayed"):
        raise InputError("X must be a Dask array or data frame with two dimensions, rows by features")
    if hasattr(X, "columns"):
        return X
    if math.isnan(X.shape[1]):
        raise InputError("X has an unknown number of columns; call X.compute_chunk_sizes()")
    return X if X.numblocks[1] == 1 else X.rechunk({1: -1})


def create_empty_like(X: Matrix) -> Matrix:
    """An in-memory matrix with no rows and the columns of a Dask collection."""
    X = merge_column_chunks(X)
    return X._meta if hasattr(X, "columns") else np.empty((0, X.shape[1]))


def map_rows(function: Callable[[Matrix], Array], X: Matrix) -> Any:
    """Apply `function` to each partition. A frame gives a series or frame with the same index."""
    X = merge_column_chunks(X)
    empty = function(create_empty_like(X))  # also validates the columns now, rather than at compute time
    if hasattr(X, "columns"):
        meta = _attach_index(empty, X._meta)
        return X.map_partitions(partial(_apply_to_frame, function), meta=meta, enforce_metadata=False)
    return X.map_blocks(
        partial(_apply_single_threaded, function),
        meta=empty,
        dtype=empty.dtype,
        chunks=(X.chunks[0], *empty.shape[1:]),
        drop_axis=1 if empty.ndim == 1 else None,
    )


def _apply_single_threaded(function: Callable[[Matrix], Array], X: Matrix) -> Array:
    with limit_threads(1):  # Dask already runs a task on each core
        return function(X)


def _apply_to_frame(function: Callable[[Matrix], Array], frame: Any) -> Any:
    return _attach_index(_apply_single_threaded(function, frame), frame)


def _attach_index(values: Array, frame: Any) -> Any:
    import pandas as pd

    if values.ndim == 1:
        return pd.Series(values, index=frame.index)
    return pd.DataFrame(values, index=frame.index)
