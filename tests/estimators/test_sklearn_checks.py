"""scikit-learn's estimator checks, and its parameters and defaults."""

import warnings

import pytest
from sklearn import svm
from sklearn.utils.estimator_checks import parametrize_with_checks

from svmsolve import SVC, SVCCV, SVR, SVRCV, LinearSVC, LinearSVR, NuSVC, NuSVR, OneClassSVM


def get_expected_failures(estimator):
    if isinstance(estimator, NuSVC):
        return {"check_class_weight_classifiers": "weights of 1000 and 0.0001 make any useful nu infeasible"}
    return {}


@parametrize_with_checks(
    [
        SVC(),
        SVC(kernel="linear", multiclass="ovr"),
        SVC(probability=True),
        SVCCV(Cs=[0.5, 5], gammas=[0.2], cv=3),
        SVR(),
        SVR(kernel="linear"),
        NuSVR(),
        LinearSVC(),
        LinearSVC(intercept_scaling=1),
        LinearSVR(),
        LinearSVR(intercept_scaling=1),
        NuSVC(nu=0.35),  # the classes of one check are too imbalanced for 0.5
        OneClassSVM(),
        SVRCV(Cs=[0.5, 5], gammas=[0.05], epsilons=[0.1], cv=3),
    ],
    expected_failed_checks=get_expected_failures,
)
@pytest.mark.sampled(202)
def test_sklearn_checks(estimator, check):
    if isinstance(estimator, NuSVC) and check.func.__name__ == "check_estimator_sparse_tag":
        # Its random labels leave so small a margin that rounding can keep the gap above tol, with a warning.
        warnings.filterwarnings("ignore", ".*float64 cannot resolve that gap")
    check(estimator)


@pytest.mark.parametrize(
    ("estimator_class", "differences"),
    [
        (SVC, {"probability": False}),
        (SVR, {}),
        (NuSVR, {}),
        (OneClassSVM, {}),
        (NuSVC, {"probability": False}),
        (LinearSVC, {"max_iter": -1, "intercept_scaling": None}),
        (LinearSVR, {"max_iter": -1, "intercept_scaling": None}),
    ],
)
def test_defaults_match_sklearn(estimator_class, differences):
    actual = estimator_class().get_params()
    expected = getattr(svm, estimator_class.__name__)().get_params() | {"tol": None} | differences
    assert {name: actual[name] for name in expected} == expected
