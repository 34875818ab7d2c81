"""Low-rank factorization of a kernel matrix."""

from math import comb

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import compute_reference_kernel

from svmsolve.compute.kernel.gram import PrecomputedGram
from svmsolve.compute.kernel.low_rank import compute_low_rank_features
from svmsolve.problem.kernels import Kernel


def compute_checked_features(K, max_rank=300):
    features = compute_low_rank_features(PrecomputedGram(K), K.diagonal().copy(), max_rank)
    if features is not None:
        scales = np.sqrt(np.outer(K.diagonal(), K.diagonal()))
        assert (abs(features @ features.T - K) <= 2e-12 * scales).all()
    return features


@pytest.mark.parametrize(("d", "degree"), [(1, 1), (2, 5), (3, 3), (8, 3), (20, 2)])
def test_polynomial_rank_equals_monomial_count(d, degree):
    X = np.random.default_rng(0).normal(size=(1200, d))
    assert compute_checked_features((X @ X.T + 1) ** degree).shape == (1200, comb(d + degree, degree))


@pytest.mark.parametrize("seed", range(5))
def test_relative_accuracy_holds_for_mixed_row_norms(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(600, 4)) * 10 ** rng.uniform(-3, 3, size=(600, 1))
    X[::50] = 0
    assert compute_checked_features((X @ X.T) ** 3).shape == (600, 20)


def test_rank_equals_distinct_row_count():
    X = np.random.default_rng(0).integers(3, size=(1000, 4)).astype(float)
    assert compute_checked_features(compute_reference_kernel(Kernel("rbf", gamma=2.0), X, X)).shape == (
        1000,
        81,
    )


def test_smooth_2d_kernel_has_low_rank():
    X = np.random.default_rng(0).uniform(size=(1500, 2))
    assert compute_checked_features(compute_reference_kernel(Kernel("rbf", gamma=2.0), X, X)).shape[1] < 150


def test_direction_present_in_one_row_is_recovered():
    X = np.random.default_rng(0).normal(size=(2000, 6))
    X[:, 5] = 0
    X[1234, 5] = 0.01
    features = compute_checked_features(X @ X.T)
    assert_allclose(np.linalg.svd(features, compute_uv=False), np.linalg.svd(X, compute_uv=False))


@pytest.mark.parametrize("max_rank", [0, 1, 29])
def test_rank_above_max_rank_returns_none(max_rank):
    X = np.random.default_rng(0).normal(size=(400, 30))
    assert compute_checked_features(X @ X.T, max_rank) is None


@pytest.mark.parametrize("signs", [[1, 1, -0.01], [-1, -1, -1], [0, 0, 0]])
def test_indefinite_or_zero_matrix_returns_none(signs):
    X = np.random.default_rng(0).normal(size=(400, 3)) + np.array([5, 0, 0])
    assert compute_checked_features(X * signs @ X.T) is None


def test_tiny_diagonal_is_treated_as_zero():
    X = np.random.default_rng(0).normal(size=(300, 3))
    X[7] = 1e-52
    K = (X @ X.T) ** 3
    features = compute_low_rank_features(PrecomputedGram(K), K.diagonal().copy(), 50)
    assert_allclose(features @ features.T, K, atol=1e-9)
