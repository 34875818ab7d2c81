"""Both inverses of the polishing matrix, compared with NumPy's pseudo-inverse."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from svmsolve.certificate.polish.column_system import (
    MarginMatrix,
    PivotedInverse,
    SVDInverse,
    invert_margin_matrix,
)
from svmsolve.compute.matrix.rows import Rows


def make_one_hot(row_count, seed):
    """Eight groups of five columns. Each group sums to a column of ones, and rows may repeat."""
    levels = np.random.default_rng(seed).integers(5, size=(row_count, 8))
    return np.eye(5)[levels].reshape(row_count, 40)


def make_margin_matrix(X, multiplier_count, storage=np.asarray):
    indicators = (
        np.arange(len(X))[:, None] % max(multiplier_count, 1) == np.arange(multiplier_count)
    ).astype(float)
    return MarginMatrix(Rows.from_matrix(storage(X)), indicators), np.hstack([X, indicators])


@pytest.mark.parametrize("inverse_class", [PivotedInverse, SVDInverse])
@pytest.mark.parametrize("storage", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize("multiplier_count", [0, 1, 2])
@pytest.mark.parametrize("row_count", [25, 41, 300])
@pytest.mark.sampled(22)
def test_inverse_solves_both_systems_and_spans_null_space(
    inverse_class, storage, multiplier_count, row_count
):
    rng = np.random.default_rng(row_count)
    scale = np.append(10 ** rng.uniform(-2, 2, 40), np.ones(multiplier_count))
    A, dense = make_margin_matrix(
        make_one_hot(row_count, seed=multiplier_count) * scale[:40], multiplier_count, storage
    )
    inverse = inverse_class(A, scale)
    pseudo_inverse = np.linalg.pinv(dense / scale, rcond=1e-10)

    scores = rng.normal(size=row_count)
    assert_allclose(dense @ inverse.solve(scores), (dense / scale) @ pseudo_inverse @ scores, atol=1e-12)
    right_side = scores @ dense
    assert_allclose(inverse.solve_transposed(right_side), (right_side / scale) @ pseudo_inverse, atol=1e-12)
    nullity = len(scale) - np.linalg.matrix_rank(dense / scale)
    assert len(inverse.null_space) == np.linalg.matrix_rank(inverse.null_space * scale) == nullity
    assert_allclose(dense @ inverse.null_space.T, 0, atol=1e-12)


def test_dependent_columns_do_not_need_svd():
    A, _ = make_margin_matrix(make_one_hot(300, seed=0), multiplier_count=1)
    assert isinstance(invert_margin_matrix(A, np.ones(41)), PivotedInverse)


@pytest.mark.parametrize("difference", [1e-2, 1e-4, 1e-5, 1e-6, 1e-8])
def test_nearly_duplicate_column_keeps_full_rank(difference):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 30))
    X[:, 1] = X[:, 0] + difference * rng.normal(size=60)
    A, dense = make_margin_matrix(X, multiplier_count=1)
    z = rng.normal(size=31)
    inverse = invert_margin_matrix(A, np.ones(31))
    assert len(inverse.null_space) == 0
    assert_allclose(inverse.solve(dense @ z), z, atol=1e-13 / difference)


def test_zero_matrix_has_full_null_space():
    A, _ = make_margin_matrix(np.zeros((30, 30)), multiplier_count=0)
    assert len(invert_margin_matrix(A, np.ones(30)).null_space) == 30
