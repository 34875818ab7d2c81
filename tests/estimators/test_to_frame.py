"""`to_frame` on the estimators, and summaries that count each row once."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from sklearn import clone
from sklearn.datasets import load_digits, load_iris
from sklearn.exceptions import NotFittedError

import svmsolve
from svmsolve import SVC, SVCCV, SVR, SVRCV, LinearSVC, LinearSVR, NuSVC, NuSVR, OneClassSVM, Zone
from svmsolve.io.model_file.saved_model import SavedModel

IRIS = load_iris(as_frame=True)
X = IRIS.data.set_axis([f"plant {i}" for i in range(150)])
y = IRIS.target_names[IRIS.target]
CLASSIFIERS = [SVC(), NuSVC(), LinearSVC(), SVC(kernel="linear", probability=True), SVCCV(Cs=2, gammas=[0.1])]
NON_CLASSIFIERS = [SVR(), NuSVR(), LinearSVR(), SVRCV(Cs=2, cv=2), OneClassSVM()]


@pytest.mark.parametrize("estimator", CLASSIFIERS, ids=repr)
def test_classifier_frame(estimator):
    estimator = clone(estimator).fit(X, y)
    frame = estimator.to_frame()
    assert frame.columns.tolist() == ["label", "predicted", "margin", "zone", "zone_name", "rival"]
    assert frame.index.equals(X.index)
    assert frame.label.tolist() == y.tolist()
    assert frame.predicted.tolist() == estimator.predict(X).tolist()
    assert (frame.zone_name == "misclassified").equals(frame.label != frame.predicted)
    assert (frame.rival != frame.label).all()
    pd.testing.assert_frame_equal(estimator.to_frame(X, y), frame)


@pytest.mark.parametrize("estimator", NON_CLASSIFIERS, ids=repr)
@pytest.mark.filterwarnings("ignore::svmsolve.GridEdgeWarning")
def test_non_classifier_frame_is_solution_frame(estimator):
    estimator = clone(estimator).fit(X, IRIS.target)
    frame = estimator.to_frame()
    pd.testing.assert_frame_equal(frame, estimator.solutions_[0].to_frame())
    assert frame.index.equals(X.index)
    expected = frame.drop(columns=["alpha", "beta"], errors="ignore")
    pd.testing.assert_frame_equal(estimator.to_frame(X, IRIS.target), expected, atol=1e-7)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("estimator", [SVC(), SVC(kernel="linear")], ids=repr)
def test_flipped_labels_have_smallest_margins(estimator, seed):
    digits, labels = load_digits(return_X_y=True)
    rng = np.random.default_rng(seed)
    flipped = rng.choice(len(labels), 30, replace=False)
    labels[flipped] = (labels[flipped] + rng.integers(1, 10, 30)) % 10
    smallest_margins = estimator.fit(digits / 16, labels).to_frame().sort_values("margin").head(40)
    assert smallest_margins.index.isin(flipped).sum() >= 27


def test_to_frame_builds_no_solutions():
    estimator = SVC().fit(X, y)
    estimator.to_frame()
    assert "solutions" not in vars(estimator._fitted)


def test_pickled_linear_estimator_requires_rows():
    estimator = LinearSVC().fit(X, y)
    copy = pickle.loads(pickle.dumps(estimator))
    with pytest.raises(svmsolve.UnsupportedError, match=r"to_frame\(X, y\)"):
        copy.to_frame()
    pd.testing.assert_frame_equal(copy.to_frame(X, y), estimator.to_frame())
    assert SavedModel.from_fitted(copy).zone_counts == SavedModel.from_fitted(estimator).zone_counts
    copy.coef_ = -copy.coef_
    assert copy.to_frame(X, y).predicted.tolist() == copy.predict(X).tolist()


def test_dask_fit_returns_lazy_frame():
    rows, labels = X.to_numpy()[50:], IRIS.target.to_numpy()[50:]
    estimator = SVC(kernel="linear").fit(da.from_array(rows, (40, 4)), da.from_array(labels, 40))
    pd.testing.assert_frame_equal(estimator.to_frame().compute(), estimator.to_frame(rows, labels))


def test_saved_zone_counts_count_each_row_once(tmp_path):
    estimator = SVC().fit(X, y)
    svmsolve.save(estimator, tmp_path / "model")
    saved = svmsolve.load(tmp_path / "model")
    assert saved.zone_counts == {zone: (estimator.to_frame().zone == zone).sum() for zone in Zone}
    assert saved.n_support == len(estimator.support_)
    assert f"{saved.zone_counts[Zone.OUTSIDE]} outside" in repr(saved)


def test_loaded_model_margins_match_to_frame(tmp_path):
    estimator = SVC().fit(X, y)
    svmsolve.save(estimator, tmp_path / "model")
    actual = svmsolve.load(tmp_path / "model").least_margins(X, y)
    pd.testing.assert_frame_equal(actual.to_frame(), estimator.to_frame())


def test_invalid_arguments_are_named_in_error():
    with pytest.raises(NotFittedError):
        SVC().to_frame()
    with pytest.raises(svmsolve.InputError, match="y is missing"):
        SVC().fit(X, y).to_frame(X)
    with pytest.raises(svmsolve.InputError, match="y without X"):
        SVC().fit(X, y).to_frame(y=y)
