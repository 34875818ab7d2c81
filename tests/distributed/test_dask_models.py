"""Multiclass models, smooth losses and kernels on Dask input, against the same fit in memory."""

from collections import Counter

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from command_line import run_cli
from dask_helpers import to_dask
from numpy.testing import assert_allclose, assert_array_equal
from reference import verify_solution
from samples import make_regression_data, make_two_blobs
from sklearn.base import clone

import svmsolve
from svmsolve import SVC, SVR, ConvergenceWarning, InputError, LinearSVC, LinearSVR, TooLargeError
from svmsolve.distributed import kernel


@pytest.fixture(autouse=True)
def small_first_sample(monkeypatch):
    """Small data then needs several passes too."""
    monkeypatch.setattr(kernel, "FIRST_SAMPLE_ROWS", 100)


def make_four_classes(n, is_sorted=False):
    X, y = make_regression_data(n)
    labels = np.array(["d", "c", "b", "a"], object)[np.digitize(y, np.quantile(y, [0.02, 0.4, 0.7]))]
    order = np.argsort(labels, kind="stable") if is_sorted else np.arange(n)
    return X[order], labels[order]


def assert_same_solutions(lazy, expected):
    for fit, optimum in zip(lazy.solutions_, expected.solutions_, strict=True):
        assert fit.certified and fit.passes <= 15
        assert fit.primal == pytest.approx(optimum.primal, rel=fit.tol)
        assert fit.dual <= optimum.primal * (1 + 1e-12)
        assert sum(fit.zone_counts.values()) == fit.n_rows == optimum.n_rows
        assert_array_equal(fit.classes, optimum.classes)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(
    "estimator",
    [
        LinearSVC(),
        LinearSVC(class_weight={"d": 5}, fit_intercept=False),
        LinearSVC(loss="smooth_hinge", power=2, C=10),
        LinearSVC(loss="hinge", class_weight="balanced"),
        SVC(kernel="linear", class_weight="balanced"),
        SVC(kernel="linear", loss="squared_hinge"),
    ],
    ids=repr,
)
def test_linear_multiclass_matches_in_memory(estimator, is_sorted):
    X, y = make_four_classes(6000, is_sorted)
    lazy, expected = clone(estimator).fit(to_dask(X, 1500), to_dask(y, 1500)), clone(estimator).fit(X, y)
    assert_same_solutions(lazy, expected)
    assert_allclose(lazy.coef_, expected.coef_, atol=0.1)
    assert_allclose(lazy.class_weight_, expected.class_weight_)
    assert_array_equal(lazy.to_frame().compute()["predicted"], lazy.predict(X))
    fit, optimum = lazy.solutions_[-1], expected.solutions_[-1]
    assert_array_equal(fit.positive.compute(), optimum.positive)
    beta = fit.beta.compute()
    assert np.count_nonzero(beta) == fit.n_support
    assert not estimator.fit_intercept or abs(beta.sum()) < 1e-10 * abs(beta).sum()


def test_each_pass_serves_all_problems():
    X, y = make_four_classes(6000)
    reads = Counter()

    def count_read(block, block_id=None):
        reads[block_id] += 1
        return block

    fitted = LinearSVC().fit(to_dask(X, 2000).map_blocks(count_read, meta=X[:0]), to_dask(y, 2000))
    assert list(reads.values()) == [fitted.solutions_[0].passes] * 3


@pytest.mark.parametrize("loss", ["squared_epsilon_insensitive", "smooth_epsilon_insensitive"])
def test_smooth_regression_matches_in_memory_on_raw_sparse_columns(loss):
    X, y = make_regression_data(6000)
    X, y = sp.csr_matrix(X * [1, 1e3, 1e-2] * (X > 1)), 5e4 + 300 * y
    weights = np.random.default_rng(0).choice([0.0, 1.0, 3.0], len(y))
    estimator = LinearSVR(loss=loss, epsilon=30, C=100)
    lazy = clone(estimator).fit(to_dask(X, (10, 0, 2990, 3000)), y, sample_weight=weights)
    assert_same_solutions(lazy, estimator.fit(X, y, sample_weight=weights))


def test_newton_steps_are_shortened_on_separable_classes():
    X, y = make_two_blobs(6000, distance=8)
    lazy = LinearSVC(C=1e3).fit(to_dask(X), to_dask(y))
    assert lazy.solutions_[0].certified
    assert lazy.solutions_[0].primal == pytest.approx(
        LinearSVC(C=1e3).fit(X, y).solutions_[0].primal, rel=1e-6
    )


@pytest.mark.parametrize("to_matrix", [np.asarray, sp.csr_matrix])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "rbf"},
        {"kernel": "poly", "degree": 2, "loss": "squared_hinge", "fit_intercept": False},
        {"kernel": "laplacian", "task": "regression", "epsilon": 0.5, "C": 3},
    ],
    ids=str,
)
def test_kernel_solution_is_certified_on_all_rows(options, to_matrix):
    X, y = make_regression_data(1500) if "task" in options else make_two_blobs(1500, distance=3)
    weights = np.random.default_rng(0).choice([0.0, 1.0, 2.0], len(y))
    fit = svmsolve.solve(to_dask(to_matrix(X), (700, 0, 1, 799)), y, sample_weight=weights, **options)
    assert fit.certified and 3 <= fit.passes <= 15
    assert verify_solution(fit, X, y, weights) <= fit.tol
    expected = svmsolve.solve(X, y, sample_weight=weights, **options)
    assert fit.form.kernel.gamma == pytest.approx(expected.form.kernel.gamma, rel=1e-12)


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_multiclass_kernel_estimator_matches_in_memory(multiclass, tmp_path):
    X, y = make_four_classes(1600, is_sorted=True)
    estimator = SVC(C=5, multiclass=multiclass, class_weight="balanced")
    lazy = clone(estimator).fit(to_dask(X, 400), to_dask(y, 400))
    assert_same_solutions(lazy, estimator.fit(X, y))
    assert_array_equal(lazy.support_vectors_, X[lazy.support_])
    assert_array_equal(lazy.to_frame()["predicted"], lazy.predict(X))
    svmsolve.save(lazy, tmp_path / "model.svm")
    assert_array_equal(svmsolve.load(tmp_path / "model.svm").predict(X), lazy.predict(X))


def test_client_receives_few_rows_of_well_separated_classes():
    X, y = make_two_blobs(8000, d=30, distance=8)
    fit = SVC(gamma=0.002, C=100).fit(to_dask(X), to_dask(y)).solutions_[0]
    assert fit.certified and fit.bytes_received < X.nbytes / 3


def test_limit_leaves_a_true_gap_and_true_predictions():
    X, y = make_four_classes(1600)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        lazy = SVC(C=5, max_iter=1).fit(to_dask(X, 400), to_dask(y, 400))
    for fit, rows in zip(lazy.solutions_, lazy.solution_rows_, strict=True):
        verify_solution(fit, X[rows], y[rows])
    assert_array_equal(lazy.to_frame()["predicted"], lazy.predict(X))


def test_large_active_set_is_refused_before_it_is_received(monkeypatch):
    X, y = make_regression_data(20_000)
    monkeypatch.setattr(kernel, "MEMORY_LIMIT", 2.5e6)
    sizes, solve = [], kernel.solve_single_problem
    monkeypatch.setattr(
        kernel, "solve_single_problem", lambda data, *rest: sizes.append(data.rows.n) or solve(data, *rest)
    )
    with pytest.raises(TooLargeError, match=r"about [\d,]+ of 20,000 rows, which need 0.0 GB"):
        SVR().fit(to_dask(X), to_dask(y))
    assert max(sizes) < 2000


def test_class_without_weight_is_named():
    X, y = make_four_classes(600)
    with pytest.raises(InputError, match="class 'd' is zero"):
        LinearSVC().fit(to_dask(X), to_dask(y), sample_weight=y != "d")


@pytest.mark.parametrize(
    "flags", [["--loss", "squared_hinge", "--multiclass", "ovr"], ["--kernel", "rbf"]], ids=str
)
def test_train_command_gives_a_directory_the_model_of_a_file(flags, tmp_path):
    X, y = make_four_classes(1500)
    frame = pd.DataFrame(X, columns=list("uvw")).assign(label=y)
    frame.to_parquet(tmp_path / "rows.parquet")
    dd.from_pandas(frame, npartitions=3).to_parquet(tmp_path / "rows", write_index=False)
    for name in "rows", "rows.parquet":
        run_cli(["train", str(tmp_path / name), *flags, "-o", str(tmp_path / f"{name}.svm")])
    lazy, expected = svmsolve.load(tmp_path / "rows.svm"), svmsolve.load(tmp_path / "rows.parquet.svm")
    assert lazy.certified and lazy.primal == pytest.approx(expected.primal, rel=1e-4)
    assert (lazy.predict(frame) == expected.predict(frame)).mean() > 0.99
