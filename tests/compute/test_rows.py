"""`Rows` against NumPy, for every storage format."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from svmsolve.compute.matrix.row_loops import scan_indices
from svmsolve.compute.matrix.rows import Rows
from svmsolve.problem.data import compute_linear_gram

STORAGES = {
    "dense": np.asarray,
    "dense float32": lambda X: X.astype(np.float32),
    "fortran": np.asfortranarray,
    "csr": sp.csr_matrix,
    "csr float32": lambda X: sp.csr_matrix(X.astype(np.float32)),
}
parametrize_storage = pytest.mark.parametrize("storage", STORAGES)
seeds = st.integers(0, 2**32)
densities = st.sampled_from([0, 0.05, 0.5, 1])


def generate_matrix(rng, n, d, density):
    """The values are exactly representable in float32."""
    return rng.integers(-999, 999, (n, d)) / 64 * (rng.random((n, d)) < density)


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=1e-12 * (1 + abs(expected).max()))


def assert_operations_match(rows, X, rng, constant):
    n, d = X.shape
    augmented = np.c_[X, np.full(n, constant)]
    weights = rng.normal(size=n) * (rng.random(n) < 0.8)
    z = rng.normal(size=d + 1)
    outer_sum = augmented.T @ (weights[:, None] * augmented)

    assert (rows.n, rows.d) == (n, d)
    assert_close(rows.to_dense(), X)
    assert_close(rows.dot(z, 0.5), X @ z[:d] + 0.5)
    assert_close(rows.squared_norms, (X * X).sum(axis=1))
    assert_close(rows.combine_rows(weights, constant), weights @ augmented)
    assert_close(rows.combine_rows(weights, constant, z.copy()), z + weights @ augmented)
    assert_close(rows.sum_column_squares(weights, constant), np.diag(outer_sum))
    assert_close(rows.apply_outer_products(weights, constant, z), outer_sum @ z)
    total = np.ones((d + 1, d + 1))
    rows.add_outer_products(weights, constant, total)
    assert_close(total, 1 + np.triu(outer_sum))
    index = rng.integers(0, n, 30)
    assert_close(rows.take(index).to_dense(), X[index])
    assert_close(compute_linear_gram(rows.take(index)), X[index] @ X[index].T)


@parametrize_storage
@given(seeds, st.integers(1, 600), st.integers(1, 40), densities, st.sampled_from([0.0, 1.0]), st.booleans())
@pytest.mark.sampled(1)
def test_operations_match_numpy(storage, seed, n, d, density, constant, is_shifted):
    rng = np.random.default_rng(seed)
    X = generate_matrix(rng, n, d, density)
    center = generate_matrix(rng, 1, d, 0.3 if is_shifted else 0)[0]
    assert_operations_match(
        Rows.from_matrix(STORAGES[storage](X)).subtract_center(center), X - center, rng, constant
    )


@pytest.mark.parametrize(("storage", "density"), [("dense", 1), ("csr", 0.5), ("csr", 0.1)])
@pytest.mark.sampled(1)
def test_multithreaded_operations_match_numpy(storage, density):
    rng = np.random.default_rng(0)
    X = generate_matrix(rng, 50_001, 100, density)
    assert_operations_match(Rows.from_matrix(STORAGES[storage](X)), X, rng, 1.0)


def test_row_products_sum_over_column_blocks():
    X = generate_matrix(np.random.default_rng(0), 40, 20_001, 1)
    assert_close(Rows.from_matrix(X).subtract_center(X[0]).compute_row_products(), (X - X[0]) @ (X - X[0]).T)


@given(seeds, st.integers(0, 30), st.integers(1, 30), densities)
def test_to_sparse_matches_scipy(seed, n, d, density):
    X = generate_matrix(np.random.default_rng(seed), n, d, density)
    expected = sp.csr_matrix(X)
    indptr, indices, values = Rows.from_matrix(X).to_sparse().data
    assert_array_equal(indptr, expected.indptr)
    assert_array_equal(indices, expected.indices)
    assert_array_equal(values, expected.data)


@parametrize_storage
def test_centering_is_robust_to_outlier(storage):
    X = np.random.default_rng(0).integers(-8, 9, (400, 3)) + np.array([1e6, -1e6, 1e6])
    X[0, 2] = 2.0**40
    rows = Rows.from_matrix(STORAGES[storage](X)).to_centered()
    assert abs(rows.to_dense()[1:]).max() <= 16
    assert_allclose(rows.to_dense() + rows.center, X, rtol=1e-15)
    assert_array_equal(pickle.loads(pickle.dumps(rows)).to_dense(), rows.to_dense())


def test_centering_preserves_sparsity():
    X = generate_matrix(np.random.default_rng(0), 400, 20, 0.1)
    X[:, 5] = 1e6 + np.arange(400)
    rows = Rows.from_matrix(sp.csr_matrix(X))
    assert_array_equal(np.flatnonzero(rows.to_centered().center), [5])
    assert rows.to_centered().entry_count <= rows.entry_count


@given(st.lists(st.lists(st.integers(-1, 6), max_size=4), max_size=6).filter(any))
def test_scan_indices_checks_order_within_rows(rows):
    indices = np.array([column for row in rows for column in row], np.int32)
    indptr = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    is_sorted = all(row == sorted(set(row)) for row in rows)
    assert scan_indices(indptr, indices) == (indices.min(), indices.max(), is_sorted)


@pytest.mark.parametrize("count", [1, 100_000], ids=["one part", "several"])
def test_take_rejects_out_of_range_index(count):
    with pytest.raises(IndexError):
        Rows.from_matrix(np.ones((5, 20))).take(np.full(count, 5))
