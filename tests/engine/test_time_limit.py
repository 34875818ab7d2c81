"""A time limit that allows only a sample. A simulated clock charges each solve for its rows."""

import json
import pickle
import time

import numpy as np
import pandas as pd
import pytest
from command_line import run_cli
from numpy.testing import assert_allclose, assert_array_equal
from reference import verify_solution
from samples import make_regression_data, make_two_blobs
from sklearn.base import clone
from sklearn.metrics import log_loss

import svmsolve
from svmsolve import SVC, SVR, ConvergenceWarning, LinearSVC, NuSVC, solve
from svmsolve.tasks import fit as fit_module
from svmsolve.tasks import subset_fit, time_limit

N = 1200
FULL_SECONDS = 100.0


@pytest.fixture(autouse=True)
def sample_sizes(monkeypatch):
    """The row count of each solve, which takes FULL_SECONDS on N rows."""
    sizes, clock = [], [0.0]
    run_jobs = fit_module.run_jobs

    def run_timed(jobs):
        problem_set = jobs[0].problem_set
        sizes.append(problem_set.data.rows.n)
        run_jobs(jobs)
        clock[0] += FULL_SECONDS * (sizes[-1] / N) ** (1 if problem_set.is_linear else 2)

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(fit_module, "run_jobs", run_timed)
    monkeypatch.setattr(time_limit, "_estimate_seconds", lambda *_: 3 * FULL_SECONDS)
    monkeypatch.setattr(time_limit, "FIRST_SAMPLE_SECONDS", 0.5)
    return sizes


@pytest.fixture
def scoring_passes(monkeypatch):
    calls, compute_table = [], subset_fit.compute_product_table
    monkeypatch.setattr(
        subset_fit, "compute_product_table", lambda *arguments: calls.append(1) or compute_table(*arguments)
    )
    return calls


def make_three_classes():
    X, y = make_regression_data(N)
    return X, np.array(["a", "b", "c"])[np.digitize(y, np.quantile(y, [0.3, 0.65]))]


def fit_limited(estimator, X, y, limit=20, **fit_options):
    with pytest.warns(ConvergenceWarning, match=r"gap of at most .* sample of \d+ of the 1,200 rows"):
        return estimator.set_params(time_limit=limit).fit(X, y, **fit_options)


def test_sample_grows_with_the_limit_and_exceeds_what_half_of_it_allows(sample_sizes):
    X, y = make_two_blobs(N)
    last_size = 0
    for limit in 2, 5, 10, 25, 50:
        start_time = time.perf_counter()
        fit_limited(SVC(), X, y, limit)
        assert time.perf_counter() - start_time <= limit + max(0.5, 0.1 * limit)
        assert sample_sizes[-1] > max(last_size, N * (limit / 2 / FULL_SECONDS) ** 0.5)
        last_size = sample_sizes[-1]


@pytest.mark.parametrize("limit", [1.2 * FULL_SECONDS, 10 * FULL_SECONDS])
def test_sufficient_limit_gives_the_optimum_at_little_extra_cost(limit):
    X, y = make_two_blobs(N)
    assert solve(X, y, kernel="rbf", time_limit=limit).certified
    assert FULL_SECONDS <= time.perf_counter() < 1.02 * FULL_SECONDS


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "squared_hinge", "C": 3},
        {"task": "regression", "C": 2},
        {"task": "regression", "nu": 0.4},
    ],
    ids=str,
)
def test_certificate_is_for_all_rows(kernel, options):
    X, y = make_regression_data(N) if "task" in options else make_two_blobs(N)
    weights = np.random.default_rng(0).choice([0.0, 1.0, 2.5], N)
    with pytest.warns(ConvergenceWarning, match="sample of"):
        fit = solve(X, y, kernel=kernel, sample_weight=weights, time_limit=20, **options)
    assert (fit.status, fit.converged, fit.certified, fit.exact) == ("time_limit", False, False, False)
    assert 0.1 < verify_solution(fit, X, y, weights) == pytest.approx(fit.gap)
    assert_allclose(fit.scores, fit.decision_function(X), atol=1e-10)
    assert "fitted to a sample" in repr(fit) and len(fit.to_frame()) == N


@pytest.mark.parametrize("options", [{"nu": 0.6}, {"task": "one_class", "nu": 0.3}], ids=str)
def test_nu_objectives_bracket_the_optimum(options):
    X, y = make_two_blobs(N)
    with pytest.warns(ConvergenceWarning, match="sample of"):
        fit = solve(X, y, kernel="rbf", time_limit=20, **options)
    slack_sum = fit.slack.sum() - fit.nu * N
    expected = fit.norm_squared / 2 + fit.slack.sum() - fit.nu * N * fit.rho
    if fit.task == "classification":
        expected = fit.rho**2 * fit.norm_squared / 2 + fit.rho * slack_sum
    assert fit.primal == pytest.approx(expected)
    assert -np.inf < fit.dual <= solve(X, y, kernel="rbf", **options).primal < fit.primal


@pytest.mark.parametrize(
    "estimator",
    [
        SVC(),
        SVC(multiclass="ovr", class_weight="balanced"),
        SVC(kernel="linear"),
        LinearSVC(class_weight={"a": 3}),
        SVC(probability=True),
    ],
    ids=repr,
)
def test_every_class_problem_gets_a_model(estimator):
    X, y = make_three_classes()
    full = clone(estimator).fit(X, y)
    limited = fit_limited(clone(estimator), X, y)
    assert (limited.gap_ > 0.1, limited.fit_status_) == (True, 1)
    assert limited.score(X, y) > full.score(X, y) - 0.04
    for fit, optimum in zip(limited.solutions_, full.solutions_, strict=True):
        assert 0 < fit.dual < optimum.primal < fit.primal
        loss = fit.slack**2 if isinstance(estimator, LinearSVC) else fit.slack
        assert fit.primal == pytest.approx(fit.norm_squared / 2 + (fit.weights * loss).sum())
    assert_array_equal(limited.to_frame()["predicted"], limited.predict(X))
    if estimator.probability:
        assert log_loss(y, limited.predict_proba(X)) < 1.5 * log_loss(y, full.predict_proba(X))


@pytest.mark.parametrize("estimator", [SVC(), NuSVC(), SVR()], ids=repr)
def test_other_rows_are_scored_once_and_only_when_read(estimator, scoring_passes):
    X, y = make_regression_data(N) if isinstance(estimator, SVR) else make_three_classes()
    original = X.copy()
    fitted = fit_limited(clone(estimator), X, y)
    assert_array_equal(fitted.support_vectors_, X[fitted.support_])
    expected = fitted.predict(X)
    assert fitted.gap_ == 1 and not scoring_passes
    X[:] = 0  # the results are for the rows as they were
    frame = fitted.to_frame()
    assert fitted.solutions_[0].gap > 0 and scoring_passes == [1]
    if isinstance(estimator, SVR):
        assert_allclose(frame["score"], fitted.predict(original))
    else:
        assert_array_equal(frame["predicted"], expected)


def test_pickle_and_model_file_have_the_certificate_and_no_other_rows(tmp_path):
    X, y = make_two_blobs(N, d=40)
    with pytest.warns(ConvergenceWarning):
        solution = solve(X, y, kernel="rbf", time_limit=5)
    for fitted in solution, fit_limited(SVC(), X, y, 5), fit_limited(SVR(), X, y, 5):
        content = pickle.dumps(fitted)
        assert len(content) < X.nbytes / 2
        svmsolve.save(fitted, tmp_path / "model.svm")
        restored = pickle.loads(content)
        primal = restored.primal if fitted is solution else restored.solutions_[0].primal
        assert svmsolve.load(tmp_path / "model.svm").primal == primal < np.inf


def test_precomputed_kernel_predicts_from_all_columns():
    X, y = make_two_blobs(N)
    K = np.exp(-0.3 * ((X[:, None] - X) ** 2).sum(axis=2))
    fitted = fit_limited(SVC(kernel="precomputed"), K, y)
    assert_allclose(
        fitted.decision_function(K), fit_limited(SVC(gamma=0.3), X, y).decision_function(X), atol=0.1
    )
    assert_allclose(fitted.solutions_[0].scores, fitted.decision_function(K), atol=1e-10)


def test_refit_continues_from_a_limited_fit():
    X, y = make_two_blobs(N)
    fitted = fit_limited(SVC(warm_start=True), X, y).set_params(time_limit=None).fit(X, y)
    assert verify_solution(fitted.solutions_[0], X, y) <= 1e-4


@pytest.mark.parametrize("task", ["classification", "regression", "one_class"])
def test_train_command_reports_the_sample_without_scoring_other_rows(
    task, tmp_path, scoring_passes, sample_sizes
):
    X, y = make_regression_data(N) if task == "regression" else make_three_classes()
    frame = pd.DataFrame(X, columns=list("uvw"))
    (frame if task == "one_class" else frame.assign(label=y)).to_csv(tmp_path / "rows.csv", index=False)
    flags = f"--task {task} --kernel rbf --time-limit 20 --json -o {tmp_path}/model.svm"
    result = run_cli(f"train {tmp_path}/rows.csv {flags}", exit_code=3)
    assert f"sample of {sample_sizes[-1]} of the 1,200 rows" in result.stderr
    assert json.loads(result.stdout)["gap"] == 1 and not scoring_passes
    loaded = svmsolve.load(tmp_path / "model.svm")
    assert (loaded.status, loaded.certified, loaded.primal) == ("time_limit", False, np.inf)


def test_warm_start_from_an_optimum_skips_the_samples(sample_sizes):
    X, y = make_two_blobs(N)
    fitted = SVC(warm_start=True).fit(X[:-10], y[:-10]).set_params(time_limit=20).fit(X, y)
    assert sample_sizes == [N - 10, N] and fitted.fit_status_ == 0


def test_tiny_limit_still_gives_the_first_sample():
    X, y = make_two_blobs(N)
    assert fit_limited(SVC(), X, y, limit=1e-9).score(X, y) > 0.65
