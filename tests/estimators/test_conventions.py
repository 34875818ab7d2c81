"""Conventions that users of scikit-learn and pandas rely on."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn.exceptions
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.ensemble import BaggingClassifier
from sklearn.model_selection import train_test_split
from sklearn.multiclass import OneVsRestClassifier

import svmsolve
from svmsolve import SVC, SVCCV, InputError


def load_shuffled_iris(class_count):
    X, y = load_iris(return_X_y=True, as_frame=True)
    X.index = y.index = [f"flower {number}" for number in y.index]
    X, _, y, _ = train_test_split(X[y >= 3 - class_count], y[y >= 3 - class_count], random_state=0)
    return X, y


@pytest.mark.parametrize("pandas_input", ["both", "X", "y"])
def test_result_frame_uses_input_index(pandas_input):
    frame, labels = load_shuffled_iris(2)
    X = frame.to_numpy() if pandas_input == "y" else frame
    y = labels.tolist() if pandas_input == "X" else labels
    fit = svmsolve.solve(X, y)
    for result in [
        fit,
        svmsolve.path(X, y, [0.1, 1])[1],
        svmsolve.compare(X, y, solvers=["newton"]).solutions["newton"],
        svmsolve.audit((fit.w, fit.b), X, y),
        SVC().fit(X, y).solutions_[0],
        SVCCV(Cs=[1], cv=2).fit(X, y).solutions_[0],
    ]:
        pd.testing.assert_series_equal(result.to_frame()["label"], labels, check_names=False)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_each_problem_frame_is_indexed_by_its_rows(kernel):
    X, y = load_shuffled_iris(3)
    labeled_frame = SVC(kernel=kernel).fit(X, y).solutions_[1].to_frame()
    pd.testing.assert_series_equal(labeled_frame["label"], y[y != 1], check_names=False)
    numbered_frame = SVC(kernel=kernel).fit(X.to_numpy(), y.to_numpy()).solutions_[1].to_frame()
    assert_array_equal(numbered_frame.index, np.flatnonzero(y != 1))
    ovr_frame = SVC(kernel=kernel, multiclass="ovr").fit(X, y).solutions_[1].to_frame()
    pd.testing.assert_series_equal(ovr_frame["label"], y == 1, check_names=False)


@pytest.mark.parametrize("sizes", [(30, 28, 2), (58, 2)])
def test_bagging_handles_samples_without_a_class(sizes):
    y = np.repeat(np.arange(len(sizes)), sizes)
    X = np.random.default_rng(0).normal(size=(60, 3)) + 5 * np.eye(3)[y]
    ensemble = BaggingClassifier(SVC(), n_estimators=30, random_state=0).fit(X, y)
    assert any(0 in member.n_support_ for member in ensemble.estimators_)
    assert_array_equal(ensemble.predict(X[:58]), y[:58])
    assert np.isfinite(ensemble.decision_function(X)).all()


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
@pytest.mark.parametrize("absent_classes", [[0], [2], [4], [1, 3]], ids=str)
def test_zero_weight_class_is_equivalent_to_dropping_its_rows(kernel, multiclass, absent_classes, tmp_path):
    rng = np.random.default_rng(0)
    y = np.arange(150) % 5
    X = rng.normal(size=(150, 5)) + 3 * np.eye(5)[y]
    queries = np.vstack([X, 4 * rng.normal(size=(500, 5))])
    mask = ~np.isin(y, absent_classes)
    estimator = SVC(kernel=kernel, multiclass=multiclass).fit(X, y, sample_weight=mask)
    reference_model = svm.SVC(kernel=kernel, tol=1e-9, break_ties=True)
    reference_model = (reference_model if multiclass == "ovo" else OneVsRestClassifier(reference_model)).fit(
        X[mask], y[mask]
    )
    assert_array_equal(estimator.classes_, np.arange(5))
    assert_array_equal(estimator.predict(queries), reference_model.predict(queries))
    assert_array_equal(estimator.decision_function(queries).argmax(axis=1), reference_model.predict(queries))
    assert estimator.fit_status_ == 0
    svmsolve.save(estimator, tmp_path / "model")
    assert_array_equal(svmsolve.load(tmp_path / "model").predict(queries), reference_model.predict(queries))


@pytest.mark.parametrize("options", [{}, {"kernel": "linear", "fit_intercept": False}, {"multiclass": "ovr"}])
@pytest.mark.parametrize(("class_count", "weighted_class"), [(2, 1), (2, 2), (3, 0), (3, 1), (3, 2)])
def test_only_weighted_class_is_always_predicted(options, class_count, weighted_class, tmp_path):
    X, y = load_shuffled_iris(class_count)
    model = SVC(**options).fit(X, y, sample_weight=y == weighted_class)
    svmsolve.save(model, tmp_path / "model")
    assert set(model.predict(X)) == set(svmsolve.load(tmp_path / "model").predict(X)) == {weighted_class}
    assert model.gap_ == 0


def test_all_zero_weights_are_rejected():
    X, y = load_shuffled_iris(2)
    with pytest.raises(InputError, match="give some rows a positive weight"):
        SVC(class_weight={1: 0}).fit(X, y, sample_weight=y == 1)


@pytest.mark.parametrize("category", [sklearn.exceptions.ConvergenceWarning, svmsolve.ConvergenceWarning])
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("model", [SVC(C=100), SVCCV(Cs=[100], cv=2)], ids=repr)
def test_convergence_warning_matches_both_libraries_filters(model, class_count, category):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(600, 5)), rng.integers(class_count, size=600)
    model = clone(model).set_params(kernel="linear", solver="coordinate", max_iter=1)
    with warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", category)
        assert model.fit(X, y).fit_status_ == 1
    with warnings.catch_warnings(action="error", category=category), pytest.raises(category):
        model.fit(X, y)


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("storage", [np.array, sp.csr_matrix])
@pytest.mark.parametrize("model", [SVC(kernel="linear"), SVCCV(kernel="linear", Cs=[1], cv=2)], ids=repr)
def test_fitted_arrays_reject_writes(model, storage):
    X, y = load_iris(return_X_y=True)
    X[:, 0] = 0  # so that the sparse matrices have both stored and implicit zeros
    fitted = clone(model).fit(storage(X), y)
    names = "coef_", "intercept_", "dual_coef_", "support_vectors_", "support_", "n_support_", "class_weight_"
    for estimator in fitted, pickle.loads(pickle.dumps(fitted)):
        for name in names:
            values = getattr(estimator, name)
            for index in 0, 1:
                with pytest.raises(ValueError, match="read-only"):
                    values[(index,) * values.ndim] = 7
            with pytest.raises(AttributeError):
                setattr(estimator, name, values.copy())
        scores = estimator.coef_ @ X.T + estimator.intercept_[:, None]
        assert_allclose(-scores[0], estimator.solutions_[0].decision_function(X), atol=1e-12)
