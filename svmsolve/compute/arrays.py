"""The types of the arrays that cross module boundaries."""

import sys
from typing import Any, Protocol

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[Any]
type Floats = NDArray[np.float64]
type Indices = NDArray[np.intp]
type Matrix = Any  # a NumPy array or a SciPy sparse matrix; they have no common base class


class HasShape(Protocol):
    """A SciPy sparse matrix, data frame or Dask collection. A protocol avoids importing those libraries."""

    @property
    def shape(self) -> tuple[Any, ...]: ...


class RowIndex(Protocol):
    """The index of a pandas object."""

    def __getitem__(self, rows: Indices, /) -> "RowIndex": ...


type Features = ArrayLike | HasShape  # the accepted types of X

EPSILON = float(np.finfo(np.float64).eps)


def is_sparse_matrix(value: object) -> bool:
    """Does not import scipy.sparse, which is slow. Modules that prediction needs let SciPy load it lazily."""
    return "scipy.sparse" in sys.modules and bool(scipy.sparse.issparse(value))
