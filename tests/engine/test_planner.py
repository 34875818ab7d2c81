"""The stages that the planner chooses, and max_iter, time_limit and Ctrl-C in the compiled ones."""

import _thread
import math
import pickle
import signal
import threading
import warnings
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import verify_solution
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, make_blobs

import svmsolve
from svmsolve import SVC, SVCCV, SVR, SVRCV, ConvergenceWarning, LinearSVC, NuSVC, NuSVR, OneClassSVM
from svmsolve.compute.threads import get_cancel_flag, limit_threads
from svmsolve.engine.batch import loops
from svmsolve.engine.batch.state import Status
from svmsolve.engine.options import split_options
from svmsolve.model_selection import cross_validation
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks import planner, stages
from svmsolve.tasks.datasets import ClassDataset
from svmsolve.tasks.multiclass import ClassProblemSet
from svmsolve.tasks.planner import Stage, WeightOutput, plan_stages
from svmsolve.tasks.stages import divide_settings

TIMEOUT_SECONDS = 120
ESTIMATORS = [
    SVC(),
    SVC(kernel="linear"),
    NuSVC(),
    LinearSVC(),
    SVR(),
    NuSVR(),
    OneClassSVM(),
    SVCCV(Cs=[0.1, 10], gammas=[0.2]),
    SVRCV(Cs=[0.1, 1], gammas=[0.2]),
]
pytestmark = pytest.mark.filterwarnings("ignore::svmsolve.errors.GridEdgeWarning")


def make_classes(class_count=3, n=600, d=5):
    return make_blobs(n, d, centers=class_count, center_box=(-2, 2), random_state=0)


def assert_true_gaps(model, X, y):
    for fit, rows in zip(model.solutions_, model.solution_rows_, strict=True):
        assert verify_solution(fit, X[rows], y[rows]) == pytest.approx(fit.gap, abs=1e-9)


@pytest.mark.parametrize(
    ("shape", "scheme", "options", "settings", "expected"),
    [
        ((3, 600, 5), "ovo", {"kernel": "rbf"}, {}, ["smo"]),
        ((3, 600, 5), "ovo", {"kernel": "rbf"}, {"max_iter": 5, "deadline": 1e18}, ["smo"]),
        ((3, 600, 5), "ovo", {}, {}, ["smo", "newton", Stage.CERTIFY_WEIGHTS]),
        ((2, 600, 5), "binary", {}, {}, ["newton", Stage.CERTIFY_WEIGHTS]),
        ((3, 600, 5), "ovr", {"loss": "squared_hinge"}, {}, [Stage.SMOOTH_NEWTON]),
        ((40, 5200, 130), "ovr", {}, {"should_polish": False}, []),
        ((3, 6000, 120), "ovo", {"kernel": "rbf"}, {"cache_bytes": 2e7}, []),
        ((2, 5200, 5), "binary", {"kernel": "rbf"}, {}, []),
        ((3, 600, 5), "ovo", {"penalty": "l1"}, {}, []),
        ((3, 600, 5), "ovo", {"C": math.inf}, {}, []),
        ((3, 600, 5), "ovo", {}, {"solver": "newton"}, []),
        ((3, 600, 5), "ovo", {}, {"deadline": 0.0}, []),
    ],
)
def test_planner_lists_the_expected_stages(shape, scheme, options, settings, expected):
    data = ClassDataset.from_inputs(*make_classes(*shape))
    form = data.create_form(split_options(options)[0])
    output = WeightOutput.NONE if "kernel" in options else WeightOutput.DENSE
    problem_set = ClassProblemSet(data, form, scheme, 1, 2**30)
    planned = plan_stages(problem_set, form.C, output, replace(Settings(1e-4), **settings))
    names = [each if isinstance(each, Stage) else "newton" if each.is_newton else "smo" for each in planned]
    assert names == [*expected, Stage.DRIVER]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
@pytest.mark.parametrize("max_uninterrupted_seconds", [0, math.inf], ids=["cancellable", "inline"])
def test_unreached_limits_keep_the_compiled_stages(
    estimator, max_uninterrupted_seconds, monkeypatch, driver_problems
):
    X, y = make_classes()
    expected = clone(estimator).fit(X, y)
    expected_driver_count = len(driver_problems)
    monkeypatch.setattr(stages, "MAX_UNINTERRUPTED_SECONDS", max_uninterrupted_seconds)
    limited = clone(estimator).set_params(max_iter=10**12, time_limit=3600).fit(X, y)
    assert len(driver_problems) == expected_driver_count == 0
    assert_array_equal(limited.predict(X), expected.predict(X))
    assert limited.gap_ == expected.gap_


@pytest.mark.parametrize("estimator", [SVC(C=100), SVC(kernel="linear", C=100), NuSVC(nu=0.4)], ids=repr)
def test_max_iter_ends_a_compiled_solve_with_its_true_gap(estimator):
    X, y = make_classes(n=1500)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model = clone(estimator).set_params(max_iter=1).fit(X, y)
    assert model.n_iter_.max() == 1
    assert_true_gaps(model, X, y)


@pytest.fixture
def cancelled_statuses(monkeypatch):
    """Makes the first compiled loop wait for its cancel flag. The list gets the statuses that it leaves."""
    statuses = []
    solve_paths = loops.solve_paths

    def solve_after_cancellation(*arguments):
        for _ in range(100 * TIMEOUT_SECONDS):
            if get_cancel_flag()[0]:
                break
            threading.Event().wait(0.01)
        solve_paths(*arguments)
        statuses.extend(arguments[-1].records["status"].ravel().tolist())

    monkeypatch.setattr(loops, "solve_paths", solve_after_cancellation)
    monkeypatch.setattr(stages, "MAX_UNINTERRUPTED_SECONDS", 0)
    return statuses


@pytest.mark.parametrize("estimator", [SVC(), SVR(), SVCCV(), SVRCV()], ids=repr)
@pytest.mark.sampled(1)
def test_time_limit_cancels_the_compiled_stage(estimator, cancelled_statuses):
    with pytest.warns(ConvergenceWarning, match="time_limit"):
        model = clone(estimator).set_params(time_limit=0.5).fit(*make_classes())
    assert set(cancelled_statuses) == {Status.PENDING}
    assert model.fit_status_ == 1


def test_ctrl_c_sets_the_cancel_flag(monkeypatch):
    flags = []
    has_ended = threading.Event()

    def interrupt_and_wait(*arguments):
        flags.append(get_cancel_flag())
        _thread.interrupt_main()
        assert has_ended.wait(TIMEOUT_SECONDS)

    monkeypatch.setattr(loops, "solve_paths", interrupt_and_wait)
    monkeypatch.setattr(stages, "MAX_UNINTERRUPTED_SECONDS", 0)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            SVR(threads=1).fit(*make_classes())
        assert flags[0][0] == 1
    finally:
        has_ended.set()
        signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize(
    "estimator", [SVC(), SVC(kernel="linear", loss="squared_hinge"), NuSVC(nu=0.3)], ids=repr
)
def test_unstarted_problems_get_constant_models(estimator, monkeypatch, driver_problems, tmp_path):
    monkeypatch.setattr(stages, "OVERRUN_SECONDS", 0)
    X, y = make_classes(4)
    y[:100] = 2
    with pytest.warns(ConvergenceWarning, match="time_limit"):
        model = clone(estimator).set_params(time_limit=1e-9).fit(X, y)
    assert driver_problems == []
    assert set(model.predict(X)) == {2}
    assert model.gap_ == 1
    if isinstance(model, SVC):
        assert_true_gaps(model, X, y)
    svmsolve.save(model, tmp_path / "model")
    assert_array_equal(svmsolve.load(tmp_path / "model").predict(X), model.predict(X))


def test_leave_one_out_starts_no_refit_after_the_deadline(driver_problems):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = svmsolve.leave_one_out(*make_classes(2), kernel="rbf", time_limit=1e-9)
    assert [each.category for each in caught] == [svmsolve.errors.ConvergenceWarning]
    assert len(driver_problems) == 1
    assert result.gap == 1
    assert np.isfinite(result.scores).all()


def test_votes_deferred_by_a_time_limit_match_predictions_and_leave_no_rows_in_a_pickle():
    X, y = make_classes(4, 200, 5)
    with pytest.warns(svmsolve.ConvergenceWarning):
        model = svmsolve.SVC(time_limit=1e-9).fit(X, y)
    pickled = pickle.dumps(model)
    assert not any(row.tobytes() in pickled for row in np.delete(X, model.support_, axis=0))
    for each in model, pickle.loads(pickled):
        np.testing.assert_array_equal(each.to_frame()["predicted"], model.predict(X))


def test_newton_row_limit_does_not_depend_on_the_thread_count():
    settings = Settings(1e-4, cache_bytes=2**32)
    with limit_threads(4):
        assert divide_settings(settings, 4).max_newton_rows == settings.max_newton_rows == 13_377


@pytest.mark.parametrize("max_iter", range(1, 13))
@pytest.mark.filterwarnings("ignore::svmsolve.errors.ConvergenceWarning")
def test_max_iter_does_not_discard_a_certified_linear_model(max_iter):
    X, y = load_breast_cancer(return_X_y=True)  # unscaled, so that the compiled polish fails
    history = SVC(kernel="linear").fit(X, y).solutions_[0].history
    assert len(history) > 1
    fit = SVC(kernel="linear", max_iter=max_iter).fit(X, y).solutions_[0]
    assert verify_solution(fit, X, y) == pytest.approx(fit.gap, abs=1e-9)
    assert fit.converged == (fit.gap <= fit.tol)
    assert fit.gap <= (fit.tol if max_iter >= 8 else 1)
    assert np.count_nonzero(fit.w)


def test_the_deadline_keeps_the_iterates_of_a_compiled_stage(monkeypatch, driver_problems):
    monkeypatch.setattr(planner, "estimate_driver_work", lambda *arguments: 2e6)
    monkeypatch.setattr(stages, "_is_past_deadline", lambda job: True)
    X, y = make_classes()
    with pytest.warns(ConvergenceWarning, match="time_limit"):
        model = SVC(C=10).fit(X, y)
    assert driver_problems == []
    assert 1e-4 < model.gap_ < 1
    assert all(fit.n_support for fit in model.solutions_)
    assert_true_gaps(model, X, y)


@pytest.mark.parametrize("search", [SVCCV, SVRCV])
def test_a_search_starts_no_job_after_the_deadline(search, monkeypatch):
    monkeypatch.delattr(cross_validation, "run_jobs")
    with pytest.warns(ConvergenceWarning, match="time_limit"):
        model = search(time_limit=1e-9, refit=False).fit(*make_classes())
    scores = model.cv_results_["mean_test_score"]
    assert scores == pytest.approx(1 / 3 if search is SVCCV else 0, abs=0.05)


@pytest.mark.parametrize("class_count", [2, 4])
def test_dense_one_hot_rows_reach_the_linear_solvers_as_sparse(driver_problems, class_count):
    rng = np.random.default_rng(0)
    X = np.hstack(
        [np.eye(20)[rng.integers(0, 20, 300)] for _ in range(3)] + [1e6 + rng.normal(size=(300, 1))]
    )
    y = (X[:, :20].argmax(axis=1) + (rng.random(300) < 0.2)) % class_count
    fitted = SVC(kernel="linear", solver="newton").fit(X, y)
    assert driver_problems and all(problem.linear.rows.is_sparse for problem in driver_problems)
    assert isinstance(fitted.coef_, np.ndarray) and isinstance(fitted.support_vectors_, np.ndarray)
    for fit, rows in zip(fitted.solutions_, fitted.solution_rows_, strict=True):
        assert verify_solution(fit, X[rows], y[rows]) <= 1e-6
