"""Every estimator round-trips through skops, which MLflow uses by default."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from sklearn.base import clone, is_classifier

import svmsolve

skops_io = pytest.importorskip("skops.io")

TRUSTED_TYPES = [
    "svmsolve.estimators.linear.LinearSVC",
    "svmsolve.estimators.linear.LinearSVR",
    "svmsolve.estimators.one_class.OneClassSVM",
    "svmsolve.estimators.search.SVCCV",
    "svmsolve.estimators.search.SVRCV",
    "svmsolve.estimators.svc.NuSVC",
    "svmsolve.estimators.svc.SVC",
    "svmsolve.estimators.svr.NuSVR",
    "svmsolve.estimators.svr.SVR",
    "sklearn.metrics._scorer._PassthroughScorer",  # the `scorer_` of a search
]
ESTIMATORS = [
    svmsolve.SVC(probability=True),
    svmsolve.SVC(kernel="linear", class_weight="balanced"),
    svmsolve.SVC(multiclass="ovr", loss="smooth_hinge"),
    svmsolve.NuSVC(),
    svmsolve.LinearSVC(),
    svmsolve.LinearSVC(penalty="l1"),
    svmsolve.SVCCV(Cs=[1], gammas=[0.5], cv=2),
    svmsolve.SVR(),
    svmsolve.NuSVR(),
    svmsolve.LinearSVR(),
    svmsolve.SVRCV(Cs=[1], gammas=[0.5], cv=2),
    svmsolve.OneClassSVM(),
]


INDEXES = [
    pd.Index([3, 1, 4, 2], name="key"),
    pd.MultiIndex.from_product([["a", "b"], [1, 2]], names=["first", "second"]),
    pd.CategoricalIndex(list("abab")),
    pd.date_range("2020-01-01", periods=4),
    pd.date_range("2020-01-01", periods=4, tz="Europe/Oslo", name="time"),
]


@pytest.mark.parametrize("index", INDEXES, ids=lambda index: type(index).__name__)
def test_index_round_trips(index):
    estimator = svmsolve.SVC().fit(pd.DataFrame({"x": [0.0, 1, 2, 3]}, index), [0, 0, 1, 1])
    restored = skops_io.loads(skops_io.dumps(estimator), trusted=[*TRUSTED_TYPES, "zoneinfo.ZoneInfo"])
    pd.testing.assert_index_equal(restored.to_frame().index, index, check_freq=False)


def make_frame(X):
    return pd.DataFrame(X, columns=list("abc"), index=[f"row {index}" for index in range(len(X))])


@pytest.mark.sampled(16)
@pytest.mark.parametrize(("class_count", "convert"), [(2, pd.DataFrame), (3, make_frame), (3, sp.csr_matrix)])
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def test_round_trip(estimator, class_count, convert, tmp_path):
    y = np.arange(45) % class_count
    X = convert(np.random.default_rng(0).normal(size=(45, 3)) + y[:, None])
    estimator = clone(estimator).fit(X, np.array(list("xyz"), object)[y] if is_classifier(estimator) else y)
    expected = estimator.predict(X)
    expected_frame = estimator.to_frame()  # fills the caches
    restored = skops_io.loads(skops_io.dumps(estimator), trusted=TRUSTED_TYPES)
    assert_array_equal(restored.predict(X), expected)
    assert [repr(fit) for fit in restored.solutions_] == [repr(fit) for fit in estimator.solutions_]
    if not type(estimator).__name__.startswith("Linear"):
        pd.testing.assert_frame_equal(restored.to_frame(), expected_frame)
    svmsolve.save(restored, tmp_path / "model")
    assert_array_equal(svmsolve.load(tmp_path / "model").predict(X), expected)
