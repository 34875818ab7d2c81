"""A saved pipeline reproduces the predictions of the scikit-learn pipeline."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from command_line import run_cli_json
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.base import clone
from sklearn.datasets import dump_svmlight_file
from sklearn.decomposition import PCA
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

import svmsolve
from svmsolve import SVC, InputError, UnsupportedError

NAMES = ["age", "income", "debt", "constant"]


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_data(seed=0, spread=1):
    y = np.arange(60) % 3
    X = spread * np.random.default_rng(seed).normal(size=(60, 4)) + y[:, None]
    X[abs(X) < 0.4] = 0
    X[:, 3] = 1
    return X * [1, 300, 0.01, 7], y


def save_and_load(pipeline):
    svmsolve.save(pipeline, "model")
    svmsolve.save(svmsolve.load("model"), "model")
    return svmsolve.load("model")


@pytest.mark.parametrize(
    "steps",
    [
        [],
        ["passthrough"],
        [StandardScaler()],
        [StandardScaler(with_mean=False)],
        [StandardScaler(with_std=False)],
        [StandardScaler(with_mean=False, with_std=False)],
        [MinMaxScaler((-2, 3))],
        [MinMaxScaler((1, 2), clip=True)],
        [MaxAbsScaler()],
        [MaxAbsScaler(clip=True)],
        [RobustScaler(quantile_range=(10, 80), unit_variance=True)],
        [RobustScaler(with_centering=False)],
        [RobustScaler(with_scaling=False)],
        [None, MinMaxScaler(clip=True), "passthrough", StandardScaler()],
        [make_pipeline(RobustScaler(), MinMaxScaler(clip=True)), MinMaxScaler((-1, 1), clip=True)],
    ],
    ids=str,
)
def test_scalers_round_trip(steps):
    pipeline = clone(make_pipeline(*steps, SVC(probability=True))).fit(*make_data())
    loaded = save_and_load(pipeline)
    X_test, _ = make_data(seed=1, spread=2)  # some lie beyond the training rows, and are clipped
    for X in X_test, sp.csr_matrix(X_test), X_test.tolist():
        assert_allclose(loaded.decision_function(X), pipeline.decision_function(X_test), atol=1e-10)
        assert_allclose(loaded.predict_proba(X), pipeline.predict_proba(X_test), atol=1e-10)
        assert_array_equal(loaded.predict(X), pipeline.predict(X_test))
    assert_array_equal(X_test, make_data(seed=1, spread=2)[0])


@pytest.mark.parametrize(
    "estimator",
    [
        svmsolve.LinearSVC(intercept_scaling=1),
        svmsolve.NuSVC(decision_function_shape="ovo"),
        svmsolve.SVCCV(Cs=[1, 10], gammas=[0.1]),
        svmsolve.SVR(),
        svmsolve.LinearSVR(),
        svmsolve.OneClassSVM(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_every_estimator_round_trips(estimator):
    pipeline = make_pipeline(StandardScaler(), clone(estimator)).fit(*make_data())
    X_test, _ = make_data(seed=1)
    assert_allclose(save_and_load(pipeline).predict(X_test), pipeline.predict(X_test))


def test_wide_sparse_rows_stay_sparse():
    X = sp.random(40, 100_000, density=1e-4, format="csr", random_state=0)
    pipeline = make_pipeline(MaxAbsScaler(), svmsolve.LinearSVC()).fit(X, np.arange(40) % 2)
    X_large = sp.vstack([X] * 500)  # which would take 16 GB as an array
    assert_allclose(save_and_load(pipeline).decision_function(X_large), pipeline.decision_function(X_large))


@pytest.mark.parametrize("first", [[], ["passthrough"]])
def test_column_names_are_kept(first):
    X, y = make_data()
    frame = pd.DataFrame(X, columns=NAMES)
    pipeline = make_pipeline(*first, StandardScaler(), SVC(probability=True)).fit(frame, y)
    loaded = save_and_load(pipeline)
    assert_allclose(loaded.predict_proba(frame), pipeline.predict_proba(frame))
    with pytest.raises(InputError, match="different order"):
        loaded.predict(frame[NAMES[::-1]])
    frame[NAMES[::-1]].to_csv("new.csv", index=False)
    output = run_cli_json("predict model new.csv --scores --probability")
    assert_allclose(output["scores"], pipeline.decision_function(frame))
    assert_allclose(output["probabilities"], pipeline.predict_proba(frame))


def test_cli_scales_libsvm_text():
    X, y = make_data()
    pipeline = make_pipeline(RobustScaler(), svmsolve.SVR()).fit(X, y)
    svmsolve.save(pipeline, "model")
    X[:, -1] = 0  # so the file does not mention the last feature
    dump_svmlight_file(X, y, "data", zero_based=False)
    assert_allclose(run_cli_json("predict model data")["predictions"], pipeline.predict(X))


def test_dask_input_is_scaled_lazily():
    da = pytest.importorskip("dask.array")
    X, y = make_data()
    pipeline = make_pipeline(StandardScaler(), SVC()).fit(X, y)
    assert_array_equal(
        save_and_load(pipeline).predict(da.from_array(X, (25, 2))).compute(), pipeline.predict(X)
    )


def test_unsupported_step_error_names_step():
    class Logarithmic(StandardScaler):
        pass

    steps_by_message = {
        "'reduce', a PCA": [("scale", StandardScaler()), ("reduce", PCA(2)), ("svc", SVC())],
        "'custom', a Logarithmic": [("custom", Logarithmic()), ("svc", SVC())],
        r"'external', is a sklearn\.svm": [("scale", StandardScaler()), ("external", svm.SVC())],
    }
    for message, steps in steps_by_message.items():
        with pytest.raises(UnsupportedError, match=message):
            svmsolve.save(Pipeline(steps).fit(*make_data()), "model")
    with pytest.raises(InputError, match="'standardscaler' is not fitted"):
        svmsolve.save(make_pipeline(StandardScaler(), SVC()), "model")
