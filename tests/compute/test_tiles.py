"""Kernel tiles against SciPy's distances and NumPy's products."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from svmsolve.compute.kernel import tiles
from svmsolve.compute.kernel.caches import CachedGram
from svmsolve.compute.kernel.gram import LinearGram, TiledGram
from svmsolve.compute.kernel.tile_loops import LAPLACIAN, LINEAR, POLYNOMIAL, RBF, SIGMOID, KernelFormula
from svmsolve.compute.kernel.tiles import TileSources, TileTargets
from svmsolve.compute.matrix.rows import Rows

KINDS = {"linear": LINEAR, "poly": POLYNOMIAL, "sigmoid": SIGMOID, "rbf": RBF, "laplacian": LAPLACIAN}
TOLERANCE = {np.float32: 1e-5, np.float64: 1e-13}  # for a value of magnitude 1
parametrize_dtype = pytest.mark.parametrize("dtype", TOLERANCE)
parametrize_storage = pytest.mark.parametrize("storage", [np.asarray, sp.csr_matrix], ids=["dense", "csr"])


def compute_reference_kernel(formula, A, B):
    if formula.kind == RBF:
        return np.exp(-formula.gamma * cdist(A, B, "sqeuclidean"))
    if formula.kind == LAPLACIAN:
        return np.exp(-formula.gamma * cdist(A, B, "cityblock"))
    if formula.kind == LINEAR:
        return A @ B.T
    inner = formula.gamma * A @ B.T + formula.coef0
    return np.tanh(inner) if formula.kind == SIGMOID else inner**formula.degree


def assert_tiles_match(formula, A, B, storage, dtype, rng):
    """The indices have duplicates and are unsorted."""
    source_index = rng.integers(0, len(A), len(A))
    target_index = rng.integers(0, len(B), len(B))
    sources = TileSources(TileTargets(formula, Rows.from_matrix(storage(A))), source_index, dtype)
    targets = TileTargets(formula, Rows.from_matrix(storage(B)))
    expected = compute_reference_kernel(formula, A[source_index], B[target_index])
    tolerance = TOLERANCE[dtype] * max(1, abs(expected).max())

    padded = np.full(expected.size + 200, 7, dtype)
    block = sources.compute_block(targets, target_index, padded[100:-100].reshape(expected.shape))
    assert_allclose(block, expected, rtol=0, atol=tolerance)
    assert (padded[:100] == 7).all() and (padded[-100:] == 7).all()

    coef = rng.normal(size=(len(A), 3))
    tolerance *= np.sqrt(len(A))
    assert_allclose(
        sources.compute_product(coef, targets, target_index), coef.T @ expected, rtol=0, atol=tolerance
    )
    vector_product = sources.compute_product(coef[:, 0], targets, target_index)
    assert_allclose(vector_product, coef[:, 0] @ expected, rtol=0, atol=tolerance)

    target_coef = rng.normal(size=len(B))
    target_product, source_product = sources.compute_both_products(
        coef[:, 0], targets, target_index, target_coef
    )
    assert_allclose(target_product, coef[:, 0] @ expected, rtol=0, atol=tolerance)
    assert_allclose(source_product, expected @ target_coef, rtol=0, atol=tolerance * np.sqrt(len(B) / len(A)))


@parametrize_dtype
@parametrize_storage
@given(
    seed=st.integers(0, 2**32),
    kind=st.sampled_from(list(KINDS.values())),
    sources=st.sampled_from([1, 2, 127, 129, 257]),
    targets=st.sampled_from([1, 31, 32, 64, 65, 300]),
    d=st.sampled_from([1, 7, 40, 41, 130]),
    density=st.sampled_from([0, 0.05, 1]),
    degree=st.integers(0, 4),
)
@pytest.mark.sampled(1)
def test_tiles_match_reference(dtype, storage, seed, kind, sources, targets, d, density, degree):
    rng = np.random.default_rng(seed)
    A, B = (rng.normal(size=(n, d)) * (rng.random((n, d)) < density) for n in (sources, targets))
    assert_tiles_match(KernelFormula(kind, 0.7 / d, 0.5, degree), A, B, storage, dtype, rng)


@parametrize_dtype
@parametrize_storage
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("d", [20, 60])
@pytest.mark.sampled(3)
def test_multithreaded_tiles_match_reference(dtype, storage, kind, d):
    rng = np.random.default_rng(0)
    A, B = (rng.normal(size=(n, d)) * (rng.random((n, d)) < 0.7) for n in (600, 1501))
    assert_tiles_match(KernelFormula(KINDS[kind], 1 / d, -0.5, 3), A, B, storage, dtype, rng)


@parametrize_dtype
@parametrize_storage
@pytest.mark.parametrize("kind", [RBF, LAPLACIAN])
@pytest.mark.parametrize("d", [5, 50])
def test_distances_are_accurate_far_from_center(dtype, storage, kind, d):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, d)) * (rng.random((150, d)) < 0.7)
    X[:, 0] += rng.choice([-1e6, 1e6], len(X))
    assert_tiles_match(KernelFormula(kind, 1 / d, 0.0, 0), X, X, storage, dtype, rng)


@parametrize_dtype
def test_sigmoid_saturates_without_overflow(dtype):
    X = np.array([[-1e6], [-30.0], [0.0], [30.0], [1e6]])
    rows = TileTargets(KernelFormula(SIGMOID, 1.0, 0.0, 0), Rows.from_matrix(X))
    index = np.arange(len(X))
    assert_allclose(
        TileSources(rows, index, dtype).compute_block(rows, index), np.sign(X @ X.T), atol=TOLERANCE[dtype]
    )


def test_long_float32_product_accumulates_in_float64():
    n = 200_000
    rows = TileTargets(KernelFormula(LINEAR, 1.0, 0.0, 0), Rows.from_matrix(np.ones((n, 1))))
    total = TileSources(rows, np.arange(n), np.float32).compute_product(np.full(n, 0.1), rows, np.arange(1))
    assert_allclose(total, 0.1 * n, rtol=1e-5)  # a float32 sum has a relative error of 2e-3


def test_empty_sources_or_targets():
    rows = TileTargets(KernelFormula(RBF, 1.0, 0.0, 0), Rows.from_matrix(np.ones((3, 2))))
    empty = np.arange(0)
    assert TileSources(rows, np.arange(3), np.float64).compute_block(rows, empty).shape == (3, 0)
    assert TileSources(rows, empty, np.float64).compute_product(np.empty(0), rows, np.arange(3)).tolist() == [
        0,
        0,
        0,
    ]


@parametrize_storage
@pytest.mark.parametrize("d", [5, 60])
@pytest.mark.sampled(1)
def test_symmetric_product_matches_reference(storage, d):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, d))
    formula = KernelFormula(RBF, 1 / d, 0.0, 3)
    index = rng.permutation(len(X))[:3900]
    coef = rng.normal(size=len(index)) * (rng.random(len(index)) < 0.9)
    product = TiledGram(TileTargets(formula, Rows.from_matrix(storage(X)))).multiply_symmetric(coef, index)
    assert_allclose(product, compute_reference_kernel(formula, X[index], X[index]) @ coef, rtol=0, atol=1e-11)


@parametrize_dtype
@pytest.mark.parametrize("uses_avx512", [True, False])
@pytest.mark.parametrize(
    ("sources", "targets", "d"), [(1, 1, 41), (7, 65, 50), (101, 31, 1025), (263, 300, 90)]
)
def test_avx512_and_blas_paths_match_reference(monkeypatch, dtype, uses_avx512, sources, targets, d):
    monkeypatch.setattr(tiles, "has_avx512", lambda: uses_avx512)
    rng = np.random.default_rng(d)
    A, B = rng.normal(size=(sources, d)), rng.normal(size=(targets, d))
    assert_tiles_match(KernelFormula(RBF, 1 / d, 0.0, 1), A, B, np.asarray, dtype, rng)


@pytest.mark.parametrize("max_rows", [900, 500, 100])
def test_cached_gram_handles_overlapping_row_sets(max_rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(900, 60))
    formula = KernelFormula(RBF, 0.01, 0.0, 1)
    K = compute_reference_kernel(formula, X, X)
    gram = CachedGram(TiledGram(TileTargets(formula, Rows.from_matrix(X))), len(X), 12 * max_rows**2)
    all_rows = np.arange(len(X))
    for size in (3, 90, 90, 301, 450, 20, 899):
        rows = rng.permutation(len(X))[:size]
        coef = rng.normal(size=size)
        cached = gram.cache_submatrix(rows)
        assert_allclose(cached.compute_square_block(rows), K[np.ix_(rows, rows)], atol=1e-13)
        assert_allclose(cached.compute_product(rows, coef, rows), (coef @ K[rows])[rows], atol=1e-11)
        assert_allclose(gram.compute_product(rows, coef, all_rows), coef @ K[rows], atol=1e-11)


@parametrize_storage
def test_linear_product_accepts_duplicate_sources(storage):
    X = np.random.default_rng(0).normal(size=(50, 8))
    gram = LinearGram(TileTargets(KernelFormula(LINEAR, 1.0, 0.0, 1), Rows.from_matrix(storage(X))))
    sources, coef, targets = np.array([3, 3, 40]), np.array([1.0, 2.0, -1.0]), np.array([7, 0, 7])
    assert_allclose(gram.compute_product(sources, coef, targets), coef @ X[sources] @ X[targets].T)
    assert not gram.compute_product(sources[:0], coef[:0], targets).any()


@parametrize_storage
@pytest.mark.parametrize("kind", [RBF, LAPLACIAN, LINEAR])
def test_similarity_has_same_order_as_kernel(storage, kind):
    X = np.random.default_rng(0).normal(size=(80, 5))
    formula = KernelFormula(kind, 0.3, 0.0, 1)
    similarity = TiledGram(TileTargets(formula, Rows.from_matrix(storage(X)))).compute_similarity(
        4, np.arange(80)
    )
    assert (np.argsort(similarity) == np.argsort(compute_reference_kernel(formula, X[[4]], X)[0])).all()
