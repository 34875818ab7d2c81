"""Kernel values of rows that are sparse about their medians, and of few wide rows."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import compute_reference_kernel, verify_solution

from svmsolve import solve
from svmsolve.compute.matrix.rows import Rows
from svmsolve.problem.kernels import Kernel


def make_scaled_one_hot(n, seed=0):
    """Five categorical columns, one-hot encoded and scaled, and a numeric one far from the origin."""
    rng = np.random.default_rng(seed)
    X = np.hstack([np.eye(12)[rng.integers(0, 12, n)] for _ in range(5)])
    return np.column_stack([(X - 1 / 12) * rng.uniform(1, 3, 60), 1e4 + rng.normal(size=n)])


@pytest.mark.parametrize("name", ["rbf", "laplacian"])
@pytest.mark.parametrize("convert", [np.asarray, np.float32, sp.csr_matrix])
def test_scaled_one_hot_rows_become_sparse_and_keep_their_kernel_values(name, convert):
    X = np.float64(np.float32(make_scaled_one_hot(200)))
    kernel = Kernel(name, gamma=0.05)
    assert kernel.build_tile_targets(Rows.from_matrix(convert(X))).rows.density < 0.15
    fit = solve(convert(X[:150]), X[:150, 0] + X[:150, 13] > 0, kernel=name, gamma=0.05)
    assert verify_solution(fit, X[:150], X[:150, 0] + X[:150, 13] > 0) <= fit.tol
    for queries in X[150:], X[150:151], X[150:] + 0.25:
        expected = compute_reference_kernel(kernel, queries, X[:150]) @ fit.beta + fit.b
        for convert_queries in np.asarray, sp.csr_matrix:
            assert_allclose(fit.decision_function(convert_queries(queries)), np.float64(expected), atol=1e-11)


def test_product_kernel_is_not_shifted():
    rows = Kernel("poly").build_tile_targets(Rows.from_matrix(make_scaled_one_hot(50))).rows
    assert not rows.is_sparse and not rows.center.any()


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.sampled_from(["rbf", "poly", "sigmoid", "laplacian"]),
    st.integers(1, 40),
    st.sampled_from([1.0, 1e4]),
    st.booleans(),
)
def test_square_block_of_wide_rows_matches_the_formula(name, n, scale, is_subset):
    rng = np.random.default_rng(n)
    X = rng.normal(size=(n, 90))
    X[::2] = X[0] * scale + X[::2] / 9  # near each other, and at a large scale far from the center
    kernel = Kernel(name, gamma=0.01, coef0=0.5)
    index = rng.permutation(n)[: 1 + n // 2 if is_subset else n]
    block = kernel.create_cpu_gram(Rows.from_matrix(X)).compute_square_block(index)
    expected = np.float64(compute_reference_kernel(kernel, X[index], X[index]))
    assert_allclose(block, expected, rtol=0, atol=1e-11 * abs(expected).max())
