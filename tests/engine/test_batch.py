"""Small problems in compiled batches, verified against the independent reference."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from reference import verify_solution
from sklearn import svm
from sklearn.datasets import load_digits, make_blobs
from sklearn.metrics.pairwise import rbf_kernel

from svmsolve import SVC, SVCCV, solve
from svmsolve.results import fit_result
from svmsolve.solvers.smo import state
from svmsolve.tasks import planner


def make_classes(class_count=4, n=160, d=5, seed=0):
    return make_blobs(n, d, centers=class_count, center_box=(-2, 2), random_state=seed)


def verify_all_solutions(model, X, y, weights=None):
    gaps = []
    for problem, (fit, rows) in enumerate(zip(model.solutions_, model.solution_rows_, strict=True)):
        labels = y[rows] == model.classes_[problem] if model.model_.scheme == "ovr" else y[rows]
        gaps.append(
            verify_solution(fit, X[rows], labels, None if weights is None else weights[rows]) / fit.tol
        )
    assert max(gaps) <= 1


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge", "smooth_hinge"])
@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly", "laplacian"])
@pytest.mark.parametrize("d", [5, 200], ids=["on demand", "stored"])
def test_batch_converges_without_the_driver(loss, kernel, d, driver_problems):
    X, y = make_classes(d=d)
    verify_all_solutions(SVC(kernel=kernel, loss=loss).fit(X, y), X, y)
    assert driver_problems == []


@pytest.mark.parametrize("seed", range(150))
@pytest.mark.sampled(30)
def test_gaps_match_reference_on_random_problems(seed):
    rng = np.random.default_rng(seed)
    class_count = rng.choice([2, 3, 7])
    X, y = make_classes(class_count, rng.choice([21, 90, 400]), rng.choice([1, 3, 20, 150]), seed)
    X = X * rng.choice([0.01, 1, 1, 10]) + rng.choice([0, 0, 100])
    if rng.random() < 0.3:
        X = X[rng.integers(len(X) // 2, size=len(X))]  # duplicate rows, with arbitrary labels
    X = rng.choice([np.array, sp.csr_matrix, np.float32])(X)
    weights = rng.choice([0, 1, 1, 5], len(y)) + 1e-3 if rng.random() < 0.3 else None
    model = SVC(
        C=10.0 ** rng.integers(-4, 4),
        kernel=str(rng.choice(["linear", "rbf"])),
        loss=str(rng.choice(["hinge", "hinge", "squared_hinge"])),
        multiclass=str(rng.choice(["ovo", "ovr"])),
    )
    verify_all_solutions(model.fit(X, y, weights), X, y, weights)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_batch_zones_match_the_qp(kernel, driver_problems):
    X, y = make_classes(2)
    actual = SVC(kernel=kernel).fit(X, y).solutions_[0]
    assert driver_problems == []
    expected = solve(X, y, kernel=kernel, solver="dual")
    assert actual.exact
    assert_array_equal(actual.zones, expected.zones)
    assert_allclose(actual.alpha, expected.alpha, atol=1e-8)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_batch_falls_back_to_the_driver_at_its_work_limit(kernel, monkeypatch, driver_problems):
    monkeypatch.setattr(planner, "estimate_driver_work", lambda *arguments: 1e5)
    monkeypatch.setattr(planner, "SMO_BUDGET", 0.1)
    monkeypatch.setattr(planner, "NEWTON_BUDGET", 1)
    X, y = make_classes(d=2)
    verify_all_solutions(SVC(C=100, kernel=kernel).fit(X, y), X, y)
    assert len(driver_problems) == 6


def test_result_is_independent_of_thread_count():
    X, y = load_digits(return_X_y=True)
    serial, parallel = (SVC(threads=threads).fit(X, y) for threads in (1, 4))
    assert_array_equal(serial.dual_coef_, parallel.dual_coef_)
    assert_array_equal(serial.intercept_, parallel.intercept_)


def test_grid_search_does_not_use_the_driver(driver_problems):
    SVCCV(Cs=[0.1, 1, 10]).fit(*make_classes())
    assert driver_problems == []


def test_solutions_are_built_lazily(monkeypatch):
    built = []
    monkeypatch.setattr(fit_result, "build_solution", lambda *_, **fields: built.append(fields))
    X, y = make_classes()
    model = SVC().fit(X, y)
    model.predict(X)
    assert built == []
    assert len(model.solutions_) == len(built) == 6


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_pickle_size_is_close_to_scikit_learn(kernel):
    X, y = load_digits(return_X_y=True)
    actual = SVC(kernel=kernel).fit(X, y)
    margins = actual.solutions_[-1].margins
    pickled = pickle.dumps(actual)
    assert len(pickled) < 1.7 * len(pickle.dumps(svm.SVC(kernel=kernel).fit(X, y)))
    assert_array_equal(pickle.loads(pickled).solutions_[-1].margins, margins)


@pytest.mark.parametrize("order", ["C", "F"])
def test_precomputed_matrix_is_not_copied_or_certified(order):
    X, y = make_classes(10, n=2000)
    K = np.asarray(rbf_kernel(X, gamma=0.05), order=order)
    SVC(kernel="precomputed").fit(K[:90, :90].copy(), y[:90])  # compiles
    tracemalloc.start()
    model = SVC(kernel="precomputed", threads=1).fit(K, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < K.nbytes / 4
    assert model.gap_ <= 1e-4
    assert not any(fit.certified for fit in model.solutions_)
    assert_array_equal(model.predict(K), SVC(gamma=0.05).fit(X, y).predict(X))


@pytest.mark.parametrize("n", [300, 5100], ids=["ranked", "above the newton row limit"])
@pytest.mark.extended
def test_smo_step_count_is_bounded_on_degenerate_poly_kernel(n, monkeypatch):
    step_counts = []
    solve_block = state.solve_working_set

    def count_steps(*arguments, **keywords):
        beta, step_count = solve_block(*arguments, **keywords)
        step_counts.append(step_count)
        assert sum(step_counts) < 1e6
        return beta, step_count

    monkeypatch.setattr(state, "solve_working_set", count_steps)
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(n, 2)), rng.random(n) < 0.15
    fit = SVC(kernel="poly", cache_size=100).fit(X, y).solutions_[0]
    assert sum(step_counts) > 0
    assert fit.degenerate
    assert verify_solution(fit, X, y) <= fit.tol
