"""Scores for any row count and storage format, checked against NumPy."""

import pickle
import threading
import tracemalloc
from itertools import combinations

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import svm
from sklearn.datasets import make_blobs

from svmsolve import SVC
from svmsolve.compute import blas_threads
from svmsolve.compute.kernel.scoring import Float32Sums
from svmsolve.compute.kernel.tiles import TileTargets
from svmsolve.compute.matrix.rows import Rows
from svmsolve.compute.threads import limit_threads
from svmsolve.problem.kernels import Kernel
from svmsolve.results import scorers
from svmsolve.results.decisions import combine_scores, get_problems_by_class, select_codes
from svmsolve.results.model import Model
from svmsolve.results.scorers import FactoredScorer, KernelScorer, LinearScorer

ROW_COUNTS = 0, 1, scorers.FEW_ROWS, scorers.FEW_ROWS + 1, 32, 150
GAMMA = 0.05
FORMULAS = {
    "rbf": lambda X, Z: np.exp(-GAMMA * cdist(X, Z, "sqeuclidean")),
    "laplacian": lambda X, Z: np.exp(-GAMMA * cdist(X, Z, "cityblock")),
    "poly": lambda X, Z: (GAMMA * X @ Z.T + 0.5) ** 3,
    "sigmoid": lambda X, Z: np.tanh(GAMMA * X @ Z.T + 0.5),
}
CONVERTERS = {"dense": np.array, "sparse": sp.csr_matrix}
parametrize_storage = pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(scorers, "MAX_CHUNK_ENTRIES", 1)


def make_random_rows(n, d, density=1.0, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, d)) * (rng.random((n, d)) < density)


def make_ovo_scorer(kernel, vectors, sizes):
    """A scorer with `sizes` vectors in its classes, and its coefficients as a matrix of pairs by vectors."""
    class_count = len(sizes)
    codes = np.repeat(np.arange(class_count), sizes)
    coef = make_random_rows(len(codes), class_count - 1, density=0.7, seed=2)
    by_pair = np.zeros((class_count * (class_count - 1) // 2, len(codes)))
    for index, (first, second) in enumerate(combinations(range(class_count), 2)):
        by_pair[index, codes == first] = coef[codes == first, second - 1]
        by_pair[index, codes == second] = coef[codes == second, first]
    b = np.linspace(-1, 1, len(by_pair))
    support = 2 * np.arange(len(codes))[::-1]
    starts = np.cumsum([0, *sizes])
    return KernelScorer(
        kernel, vectors, support, coef, b, starts, get_problems_by_class(class_count)
    ), by_pair


def assert_scores(scorer, X, convert, expected):
    for n in ROW_COUNTS:
        assert_allclose(
            scorer.compute_scores(Rows.from_matrix(convert(X[:n]))).T, expected[:n], rtol=1e-11, atol=1e-11
        )


@parametrize_storage
@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize(("d", "density"), [(5, 1.0), (60, 1.0), (200, 0.05)])
@pytest.mark.parametrize("sizes", [[20, 25], [3, 0, 7, 1, 4, 2, 5, 3, 6, 2, 1, 8, 3]], ids=len)
def test_kernel_scores(name, d, density, sizes, convert, small_chunks):
    Z = make_random_rows(sum(sizes), d, density)
    X = make_random_rows(150, d, density, seed=1)
    scorer, by_pair = make_ovo_scorer(Kernel(name, GAMMA, 3, 0.5), Rows.from_matrix(Z), sizes)
    assert_scores(scorer, X, convert, FORMULAS[name](X, Z) @ by_pair.T + scorer.b)


@pytest.mark.parametrize("separation", [0, 1e7])
@pytest.mark.parametrize(("d", "density"), [(5, 1.0), (200, 0.05)])
def test_scores_are_accurate_far_from_origin(d, density, separation):
    Z = make_random_rows(30, d, density)
    X = make_random_rows(150, d, density, seed=1)
    for rows in X, Z:
        rows[:, 0] += 1e7
        rows[::2, 1] += separation  # then no center is near all of the rows
    scorer, by_pair = make_ovo_scorer(Kernel("rbf", GAMMA), Rows.from_matrix(Z), [10, 10, 10])
    assert_scores(scorer, X, np.array, FORMULAS["rbf"](X, Z) @ by_pair.T + scorer.b)


@parametrize_storage
@pytest.mark.parametrize("sizes", [[20, 25], [5, 0, 30, 10]], ids=len)
def test_precomputed_scores(sizes, convert, small_chunks):
    scorer, by_pair = make_ovo_scorer(Kernel("precomputed"), None, sizes)
    K = make_random_rows(150, 100)
    assert_scores(scorer, K, convert, K[:, scorer.support] @ by_pair.T + scorer.b)


def test_kernel_function_runs_on_calling_thread(small_chunks):
    thread_ids = set()

    def record_thread(X, Z):
        thread_ids.add(threading.get_ident())
        return FORMULAS["rbf"](X, Z)

    Z = make_random_rows(30, 5)
    X = make_random_rows(150, 5, seed=1)
    scorer, by_pair = make_ovo_scorer(
        Kernel("callable", function=record_thread), Rows.from_matrix(Z), [10, 10, 10]
    )
    assert_scores(scorer, X, np.array, FORMULAS["rbf"](X, Z) @ by_pair.T + scorer.b)
    assert thread_ids == {threading.get_ident()}


@parametrize_storage
@pytest.mark.parametrize("outputs", [1, 70])
def test_linear_scores(outputs, convert, small_chunks):
    scorer = LinearScorer(make_random_rows(outputs, 20), np.arange(outputs) / 10)
    X = make_random_rows(150, 20, 0.5, seed=1)
    assert_scores(scorer, X, convert, X @ scorer.w.T + scorer.b)


@parametrize_storage
@pytest.mark.parametrize("convert_vectors", CONVERTERS.values(), ids=CONVERTERS)
@pytest.mark.parametrize("outputs", [3, 70])  # only 3 outputs give a w small enough to precompute
def test_factored_scores(outputs, convert_vectors, convert, small_chunks):
    vectors = make_random_rows(90, 4000, 0.01)
    vectors[:, :3] = make_random_rows(90, 3)
    coef = make_random_rows(outputs, 90, 0.3, seed=2)
    scorer = FactoredScorer(sp.csr_matrix(coef), convert_vectors(vectors), np.arange(outputs) / 10)
    X = make_random_rows(150, 4000, 0.3, seed=1)
    assert_scores(scorer, X, convert, X @ (coef @ vectors).T + scorer.b)


@pytest.mark.parametrize("class_count", [3, 4, 40])
def test_votes_match_scikit_learn(class_count):
    X, y = make_blobs(5 * class_count, 3, centers=class_count, cluster_std=8, random_state=0)
    reference = svm.SVC(break_ties=True).fit(X, y)
    expected = reference.decision_function(X)
    labels = reference.predict(X)
    pair_scores = reference.set_params(decision_function_shape="ovo").decision_function(X)
    decision = combine_scores("ovo", class_count, -pair_scores.T)
    assert_allclose(decision, expected, atol=1e-12)
    assert_array_equal(select_codes(decision), labels)


@pytest.mark.parametrize("size", [1e-5, 1.0, 1e4])
@pytest.mark.parametrize("spread", [0.1, 1.0, 30.0])
def test_float32_sums_are_within_error_bounds(spread, size):
    kernel = Kernel("rbf", spread / (300 * size**2))
    Z = size * (5 + make_random_rows(400, 300))
    X = np.vstack([Z[:50], size * (5 + make_random_rows(50, 300, seed=1)), np.full((1, 300), 1e60)])
    coef = 1 + make_random_rows(400, 3, seed=2)
    sources = kernel.build_tile_targets(Rows.from_matrix(Z))
    assert Float32Sums.supports_sources(sources, coef)
    targets = TileTargets(kernel.formula, Rows.from_matrix(X).subtract_center(sources.rows.center))
    sums, errors = Float32Sums(sources, coef).estimate_sums(targets)
    expected = np.exp(-kernel.gamma * cdist(X, Z, "sqeuclidean")) @ coef
    assert (abs(sums - expected) <= errors[:, None]).all()
    assert errors[:-1].max() < 0.1


@pytest.mark.parametrize("class_count", [2, 3, 4])
@pytest.mark.parametrize("close_rows", [2, 40])
def test_predict_falls_back_to_float64_near_boundary(class_count, close_rows, monkeypatch):
    X, y = make_blobs(200, 60, centers=class_count, cluster_std=20, random_state=0)
    model = SVC().fit(X, y)
    labels = select_codes(model.decision_function(X))
    # Bisect between rows of two classes, until the endpoints differ by far less than float32 resolution.
    inside = X[labels == 0][:close_rows]
    outside = X[labels == 1][:close_rows]
    for _ in range(33):
        middle = (inside + outside) / 2
        is_inside = select_codes(model.decision_function(middle))[:, None] == 0
        inside = np.where(is_inside, middle, inside)
        outside = np.where(is_inside, outside, middle)
    queries = np.vstack([inside, outside, X[:20]])
    expected = select_codes(model.decision_function(queries))
    assert_array_equal(model.predict(queries), expected)
    monkeypatch.setattr("svmsolve.results.model.is_vote_decided", lambda _, scores, errors: errors >= 0)
    assert (model.predict(queries) != expected).any()  # so float32 was used, and alone would be wrong


def test_absent_class_is_never_predicted_and_input_is_unchanged():
    scores = np.array([[-1.0, -1.0], [-7.0, -3.0], [-5.0, -4.0]])
    assert_array_equal(select_codes(combine_scores("ovr", 3, scores, absent_indices=(0,))), [2, 1])
    assert_array_equal(scores[0], [-1, -1])


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_scores_depend_on_neither_threads_nor_caches(kernel):
    X, y = make_blobs(300, 50, centers=15, cluster_std=10, random_state=0)
    queries = make_random_rows(6000, 50)
    model = SVC(kernel=kernel).fit(X, y).model_
    before = pickle.dumps(model)
    for rows in queries, queries[:1]:
        with limit_threads(1):
            single_threaded = pickle.loads(before).decision_function(rows)
        with limit_threads(3):
            assert_array_equal(model.decision_function(rows), single_threaded)
    assert len(pickle.dumps(model)) == len(before)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_single_row_does_not_limit_blas_threads(kernel, monkeypatch):
    X, y = make_blobs(100, 50, centers=5, random_state=0)
    model = SVC(kernel=kernel).fit(X, y)
    monkeypatch.delattr(blas_threads, "acquire_limit")
    assert_array_equal(model.predict(X[:1]), y[:1])


def test_memory_does_not_grow_with_rows_times_pairs():
    class_count = 100
    pairs = class_count * (class_count - 1) // 2
    model = Model(
        np.arange(class_count), LinearScorer(make_random_rows(pairs, 4), np.zeros(pairs)), 4, scheme="ovo"
    )
    X = make_random_rows(5000, 4)
    model.predict(X[:50])  # compiles
    tracemalloc.start()
    with limit_threads(2):
        model.predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(X) * pairs / 10
