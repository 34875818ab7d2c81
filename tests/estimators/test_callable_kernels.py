"""Callable kernels on items that are not numeric rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from estimator_helpers import compute_scores
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.model_selection import GridSearchCV, cross_val_score

import svmsolve
from svmsolve import SVC, SVCCV, SVR, SVRCV, InputError, NuSVC, NuSVR, OneClassSVM, UnsupportedError
from svmsolve.results.scorers import ChunkedScorer

LETTERS = "0123"  # digits, which must not be parsed as numbers


class Graph:
    """An object that NumPy would convert to a numeric row."""

    def __init__(self, word):
        self.word = word

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return (0, 1)[index]

    def __str__(self):
        return self.word


CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "array": np.array,
    "series": lambda words: pd.Series(words, index=np.arange(len(words))[::-1]),
    "frame": lambda words: pd.DataFrame({"word": words, "flag": True}),
    "ragged": lambda words: [[int(letter) for letter in word] for word in words],
    "graphs": lambda words: [Graph(word) for word in words],
}


def count_letters(items):
    words = items["word"] if isinstance(items, pd.DataFrame) else items
    return np.array([[str(word).count(letter) for letter in LETTERS] for word in words], float)


def compute_kernel(left, right):
    return count_letters(left) @ count_letters(right).T / 10


def make_words(n=60, class_count=3, seed=0):
    rng = np.random.default_rng(seed)
    y = np.arange(n) % class_count
    return ["".join(rng.choice([*LETTERS, LETTERS[code]], rng.integers(20, 40))) for code in y], y


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("estimator_class", [SVC, NuSVC, SVR, NuSVR, OneClassSVM])
@pytest.mark.sampled(8)
def test_estimator_matches_precomputed_kernel(estimator_class, container):
    words, y = make_words()
    queries, _ = make_words(9, seed=1)
    reference_model = getattr(svm, estimator_class.__name__)(kernel="precomputed", tol=1e-9).fit(
        compute_kernel(words, words), y
    )
    expected = compute_scores(reference_model, compute_kernel(queries, words))
    estimator = pickle.loads(
        pickle.dumps(estimator_class(kernel=compute_kernel, tol=1e-9).fit(CONTAINERS[container](words), y))
    )
    assert_allclose(compute_scores(estimator, CONTAINERS[container](queries)), expected, atol=2e-3, rtol=1e-4)
    assert_allclose(
        compute_scores(estimator, CONTAINERS[container](queries[:1])), expected[:1], atol=2e-3, rtol=1e-4
    )
    assert_array_equal(count_letters(estimator.support_vectors_), count_letters(words)[estimator.support_])
    assert estimator.shape_fit_ == (60,)
    assert not hasattr(estimator, "n_features_in_")


def test_chunked_prediction_preserves_order(monkeypatch):
    monkeypatch.setattr(ChunkedScorer, "_choose_chunk_size", lambda scorer, rows: 64)
    words, y = make_words()
    queries, _ = make_words(300, seed=1)
    expected = (
        SVC(kernel="precomputed").fit(compute_kernel(words, words), y).predict(compute_kernel(queries, words))
    )
    assert_array_equal(SVC(kernel=compute_kernel).fit(words, y).predict(queries), expected)


def test_functional_api_accepts_items(tmp_path):
    words, y = make_words(class_count=2)
    X = CONTAINERS["series"](words)
    features = count_letters(words) / np.sqrt(10)
    fit = svmsolve.solve(X, y, kernel=compute_kernel)
    assert_allclose(fit.decision_function(words), svmsolve.solve(features, y).scores, atol=1e-6)
    assert fit.certified
    assert fit.to_frame().index.equals(X.index)
    path = svmsolve.path(words, y, [0.1, 1], kernel=compute_kernel, validation=(words[:20], y[:20]))
    assert path[1].primal == pytest.approx(fit.primal)
    result = svmsolve.leave_one_out(words, y, kernel=compute_kernel)
    assert_array_equal(result.predictions, svmsolve.leave_one_out(features, y).predictions)
    with pytest.raises(UnsupportedError, match="contains no code"):
        svmsolve.save(fit, tmp_path / "model")
    with pytest.raises(InputError, match="a sequence with an item for each row, not str"):
        fit.predict(words[0])


@pytest.mark.parametrize(
    ("search_class", "estimator_class", "extra_options"),
    [(SVCCV, SVC, {}), (SVRCV, SVR, {"epsilons": [0.1]})],
)
@pytest.mark.parametrize("scoring", [None, "neg_mean_absolute_error"])
def test_cross_validation_accepts_items(search_class, estimator_class, extra_options, scoring):
    words, y = make_words()
    options = {"cv": 3, "scoring": scoring}
    grid = GridSearchCV(estimator_class(kernel="precomputed"), {"C": [0.1, 1]}, **options).fit(
        compute_kernel(words, words), y
    )
    expected = grid.cv_results_["mean_test_score"]
    estimator = search_class(kernel=compute_kernel, Cs=[0.1, 1], **extra_options, **options).fit(words, y)
    assert_allclose(estimator.cv_results_["mean_test_score"], expected, atol=1e-3)
    assert_allclose(estimator.predict(words), grid.predict(compute_kernel(words, words)), atol=1e-3)
    assert cross_val_score(
        estimator_class(kernel=compute_kernel), words, y, **options
    ).mean() == pytest.approx(expected[1])


@pytest.mark.parametrize("class_count", [2, 3])
def test_fit_evaluates_each_kernel_value_about_once(class_count):
    words, y = make_words(300, class_count)
    block_sizes = []

    def record_block_size(left, right):
        block_sizes.append(len(left) * len(right))
        return compute_kernel(left, right)

    SVC(kernel=record_block_size).fit(words, y)
    assert sum(block_sizes) < 1.1 * len(words) ** 2
