"""Warm starts after the rows or the parameters have changed."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import verify_solution
from samples import make_regression_data, make_two_blobs
from sklearn.base import clone, is_regressor

import svmsolve
from svmsolve import SVC, SVCCV, SVR, InputError, LinearSVC, LinearSVR, NuSVC, NuSVR, OneClassSVM, solve
from svmsolve.compute.kernel.tiles import TileSources
from svmsolve.compute.matrix.rows import Rows
from svmsolve.tasks import fit as fit_module
from svmsolve.tasks.warm_start import hash_rows

MODELS = {
    "svc": {},
    "squared": {"loss": "squared_hinge"},
    "nu-svc": {"nu": 0.6},
    "svr": {"task": "regression"},
    "nu-svr": {"task": "regression", "nu": 0.4},
    "one-class": {"task": "one_class", "nu": 0.3},
}


def make_data(task, n, seed=0):
    return make_regression_data(n, seed=seed) if task == "regression" else make_two_blobs(n, seed=seed)


@pytest.fixture
def starts(monkeypatch):
    """The `WarmStart`, or None, of each fit."""
    recorded, find_warm_start = [], fit_module.find_warm_start

    def record_start(*arguments):
        recorded.append(find_warm_start(*arguments))
        return recorded[-1]

    monkeypatch.setattr(fit_module, "find_warm_start", record_start)
    return recorded


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=8, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 1000),
    kernel=st.sampled_from(
        [{"kernel": "rbf", "gamma": 0.3}, {"kernel": "rbf"}, {"kernel": "poly", "gamma": 0.2}]
    ),
    C=st.sampled_from([0.2, 1.0, 30.0]),
)
def test_refits_on_changed_rows_are_certified_on_the_new_data(model, seed, kernel, C):
    options = MODELS[model] | kernel
    X, y = make_data(options.get("task"), 160, seed)
    rng = np.random.default_rng(seed)
    fit = solve(X[:140], y[:140], **options)
    for _ in range(2):  # the second starts from scores that were themselves reused
        rows = rng.choice(160, 150)  # adds, removes, repeats and reorders rows
        weights = rng.choice([0.0, 1.0, 1.0, 1.0, 2.0], len(rows))
        has_C = "nu" not in options or model == "nu-svr"
        fit = solve(X[rows], y[rows], C if has_C else 1, sample_weight=weights, warm_start=fit, **options)
        assert verify_solution(fit, X[rows], y[rows], weights) <= fit.tol


def test_hashes_depend_on_the_values_only():
    X = np.array([[0.0, 1.5, 2.0], [1.5, 0.0, 2.0], [-0.0, 1.5, 2.0], [0.0, 0.0, 0.0], [0.0, 2.0, 1.5]])
    expected = hash_rows(Rows.from_matrix(X))
    assert expected[0] == expected[2] and len(set(expected)) == 4
    for matrix in X.astype(np.float32), np.asfortranarray(X), sp.csr_matrix(X):
        assert_array_equal(hash_rows(Rows.from_matrix(matrix)), expected)
    assert hash_rows(Rows.from_matrix(np.nextafter(X, 9) * (X != 0)))[0] != expected[0]


def test_reordered_rows_keep_their_coefficients(starts):
    X, y = make_two_blobs(200)
    order = np.random.default_rng(0).permutation(200)
    first = solve(X, y, kernel="rbf")
    solve(sp.csr_matrix(X[order]), y[order], kernel="rbf", warm_start=first)
    beta = np.zeros(200)
    beta[starts[-1].support] = starts[-1].coef[:, 0]
    assert_array_equal(beta, first.beta[order])


def test_relabeled_row_loses_its_coefficient(starts):
    X, y = make_two_blobs(200)
    first = solve(X, y, kernel="rbf", gamma=0.5)
    changed = y.copy()
    changed[first.support[0]] *= -1
    fit = solve(X, changed, kernel="rbf", gamma=0.5, warm_start=first)
    assert_array_equal(starts[-1].support, first.support[1:])
    assert verify_solution(fit, X, changed) <= fit.tol


@pytest.mark.parametrize(("gamma", "max_fraction"), [(0.3, 0.25), ("scale", 0.6)])
def test_refit_computes_a_fraction_of_the_kernel_values(monkeypatch, gamma, max_fraction):
    X, y = make_two_blobs(6060)
    estimator = SVC(gamma=gamma, warm_start=True).fit(X[:-60], y[:-60])
    counts, sweep_tiles = [], TileSources._sweep_tiles

    def count_values(self, targets, index, *arguments, **options):
        counts.append(self.count * len(index))
        return sweep_tiles(self, targets, index, *arguments, **options)

    monkeypatch.setattr(TileSources, "_sweep_tiles", count_values)
    cold = clone(estimator).fit(X[60:], y[60:])
    cold_count = sum(counts)
    estimator.fit(X[60:], y[60:])
    assert 0 < sum(counts) - cold_count < max_fraction * cold_count
    assert estimator.solutions_[0].primal == pytest.approx(cold.solutions_[0].primal, rel=1e-4)


@pytest.mark.parametrize("solver", ["auto", "smo"])  # the compiled executor, and the driver
@pytest.mark.parametrize(
    "estimator",
    [
        SVC(gamma=0.4),
        SVC(gamma=0.4, multiclass="ovr", probability=True),
        SVC(kernel="linear"),
        NuSVC(gamma=0.4),
        SVR(gamma=0.4),
        NuSVR(),
        OneClassSVM(gamma=0.4),
        LinearSVC(),
        LinearSVC(intercept_scaling=1.0),
        LinearSVR(epsilon=0.1),
        LinearSVR(intercept_scaling=2.0),
    ],
    ids=repr,
)
def test_estimators_refit_from_their_last_solution(estimator, solver, starts):
    X, y = make_regression_data(330)
    y = y if is_regressor(estimator) else np.digitize(y, np.quantile(y, [0.3, 0.65]))
    rows = np.random.default_rng(0).permutation(330)[:310]
    estimator = clone(estimator).set_params(solver=solver)
    warm = clone(estimator).set_params(warm_start=True).fit(X[:300], y[:300]).fit(X[rows], y[rows])
    assert starts[0] is None and len(starts[1].support) > 10
    cold = estimator.fit(X[rows], y[rows])
    for fit, expected in zip(warm.solutions_, cold.solutions_, strict=True):
        assert fit.certified
        assert fit.primal == pytest.approx(expected.primal, rel=fit.tol)
    if hasattr(warm, "solution_rows_"):
        for fit, members in zip(warm.solutions_, warm.solution_rows_, strict=True):
            labels = np.where(fit.positive, *fit.classes[::-1]) if fit.task == "classification" else y[rows]
            verify_solution(fit, X[rows][members], labels)


def test_compiled_executor_needs_fewer_iterations_from_the_solution():
    X, y = make_two_blobs(900)
    estimator = SVC(C=30, warm_start=True).fit(X, y)
    cold_count = estimator.n_iter_[0]
    assert estimator.fit(X[::-1], y[::-1]).n_iter_[0] < cold_count


def test_start_survives_a_pickle_and_a_late_warm_start(starts):
    X, y = make_two_blobs(200)
    pickle.loads(pickle.dumps(SVC().fit(X, y))).set_params(warm_start=True).fit(X[:190], y[:190])
    assert len(starts[-1].support) > 10
    linear = LinearSVC(warm_start=True).fit(X, y)
    pickle.loads(pickle.dumps(linear)).fit(X[:190], y[:190])
    assert_array_equal(starts[-1].model.scorer.w, linear.coef_)


def test_search_refits_from_its_last_model(starts):
    X, y = make_two_blobs(120)
    SVCCV(Cs=[1.0], gammas=[0.3], warm_start=True).fit(X, y).fit(X[5:], y[5:])
    assert starts[0] is None and len(starts[1].support) > 10


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda X, y: (X[:, :2], y), {}),
        (lambda X, y: (X, np.arange(len(y)) % 3), {}),
        (lambda X, y: (X[:100] + 1, y[:100]), {}),
        (lambda X, y: (X, y), {"kernel": "linear"}),
        (lambda X, y: (X, y), {"gamma": 2.0}),
        (lambda X, y: (X, y), {"solver": "dual"}),
        (lambda X, y: (X @ X.T, y), {"kernel": "precomputed"}),
    ],
)
def test_unrelated_refit_equals_a_cold_fit(change, options):
    X, y = make_two_blobs(120)
    estimator = SVC(warm_start=True).fit(X, y).set_params(**options)
    X, y = change(X, y)
    expected = clone(estimator).fit(X, y).decision_function(X)
    assert_allclose(estimator.fit(X, y).decision_function(X), expected, atol=1e-6)


def test_items_are_matched_by_content(starts):
    def count_shared_letters(left, right):
        return np.array([[len(set(a) & set(b)) for b in right] for a in left], float)

    words = ["".join(np.random.default_rng(seed).choice(list("abcdefghij"), 6)) for seed in range(60)]
    y = np.array(["a" in word for word in words])
    estimator = svmsolve.SVC(kernel=count_shared_letters, warm_start=True).fit(words, y)
    support_count = len(estimator.support_)
    assert estimator.fit(words[::-1], y[::-1]).gap_ <= 1e-4
    assert len(starts[-1].support) == support_count


def test_warm_start_must_be_a_boolean():
    with pytest.raises(InputError, match="warm_start"):
        SVC(warm_start="yes").fit(*make_two_blobs())


def test_refit_at_another_C_after_a_fit_with_no_support_vectors():
    X, y = make_regression_data()
    for kernel in "rbf", "linear":
        estimator = SVR(kernel=kernel, warm_start=True).fit(X, y / 1000)
        assert estimator.set_params(C=2).fit(X, y).gap_ <= 1e-4


def test_solve_starts_from_one_problem_of_an_estimator(starts):
    X, y = make_regression_data(300)
    y = np.digitize(y, np.quantile(y, [0.3, 0.65]))
    previous = SVC().fit(X, y).solutions_[2]
    X, y = X[y > 0][::-1], y[y > 0][::-1]
    fit = solve(X, y, kernel="rbf", gamma=previous.form.kernel.gamma, warm_start=previous)
    assert_array_equal(np.sort(starts[-1].support), len(y) - 1 - previous.support[::-1])
    assert verify_solution(fit, X, y) <= fit.tol
    summary = pickle.loads(pickle.dumps(LinearSVC().fit(X, y))).solutions_[0]
    assert solve(X, y, warm_start=summary).certified and starts[-1] is not None


def test_pickle_has_no_row_hashes():
    X, y = make_two_blobs()
    first_hash = hash_rows(Rows.from_matrix(X))[:1].tobytes()
    for fit in solve(X, y, kernel="rbf"), SVC(warm_start=True).fit(X, y), SVR(warm_start=True).fit(X, y):
        assert first_hash not in pickle.dumps(fit)
