"""Converts a fitted estimator of `sklearn.svm`."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy
from sklearn import svm

from svmsolve.compute.arrays import is_sparse_matrix
from svmsolve.errors import InputError, UnsupportedError
from svmsolve.io.importers.layout import (
    KernelExpansion,
    build_kernel_model,
    build_linear_model,
    copy_to_dense,
)
from svmsolve.io.model_file.origin import ModelOrigin
from svmsolve.io.model_file.saved_model import SavedModel
from svmsolve.problem.kernels import Kernel
from svmsolve.problem.spec import ProblemOptions, ProblemSpec
from svmsolve.results.decisions import Sigmoids
from svmsolve.results.model import NO_CLASSES, Model

# The task of each estimator, and its parameters that define the problem.
ESTIMATORS = {
    svm.SVC: ("classification", ("C",)),
    svm.NuSVC: ("classification", ("nu",)),
    svm.SVR: ("regression", ("C", "epsilon")),
    svm.NuSVR: ("regression", ("C", "nu")),
    svm.OneClassSVM: ("one_class", ("nu",)),
    svm.LinearSVC: ("classification", ("C", "loss", "penalty", "fit_intercept")),
    svm.LinearSVR: ("regression", ("C", "epsilon", "loss", "fit_intercept")),
}


def convert_estimator(estimator: Any) -> SavedModel:
    name = type(estimator).__name__
    if type(estimator) not in ESTIMATORS:  # a subclass may override `predict`
        raise InputError(
            "source must be the path of a LIBSVM or LIBLINEAR model file, or a fitted estimator of "
            f"sklearn.svm, not a {type(estimator).__module__}.{name}"
        )
    if not hasattr(estimator, "intercept_"):
        raise InputError(f"this {name} is not fitted; call fit first")
    task, parameters = ESTIMATORS[type(estimator)]
    options = ProblemOptions(task=task, **{key: getattr(estimator, key) for key in parameters})
    is_crammer_singer = getattr(estimator, "multi_class", None) == "crammer_singer"
    if hasattr(estimator, "kernel"):
        form = options.build_spec_with_kernel(_convert_kernel(estimator))
        model = _convert_kernel_model(estimator, form)
    else:
        scaling = float(estimator.intercept_scaling) if estimator.fit_intercept else None
        form = replace(options.build_spec_with_kernel(Kernel()), intercept_scaling=scaling)
        model = _convert_linear_model(estimator, form)
    if hasattr(estimator, "feature_names_in_"):
        model = replace(model, columns=tuple(estimator.feature_names_in_))
    unknown: tuple[str, ...] = ("loss",) if is_crammer_singer else ()
    class_weights = _get_class_weights(estimator)
    if class_weights is None and getattr(estimator, "class_weight", None) is not None:
        unknown += ("balanced_weights",)
    origin = ModelOrigin("scikit-learn", name, form, unknown, class_weights)
    scores_pairs = model.scheme == "ovo" and estimator.decision_function_shape == "ovo"
    return SavedModel(model, (), scores_pairs=scores_pairs, origin=origin)


def _get_class_weights(estimator: Any) -> tuple[float, ...] | None:
    weights = getattr(estimator, "class_weight", None)
    if weights is None:
        return None
    if hasattr(estimator, "class_weight_"):
        return tuple(estimator.class_weight_.tolist())
    if isinstance(weights, dict):
        return tuple(float(weights.get(label, 1.0)) for label in estimator.classes_.tolist())
    return None  # LinearSVC does not keep its "balanced" weights


def _convert_kernel(estimator: Any) -> Kernel:
    if callable(estimator.kernel):
        raise UnsupportedError(
            "a model with a kernel function cannot be imported; fit it with kernel='precomputed'"
        )
    if estimator.kernel in ("linear", "precomputed"):
        return Kernel(estimator.kernel)
    return Kernel(estimator.kernel, float(estimator._gamma), int(estimator.degree), float(estimator.coef0))


def _convert_kernel_model(estimator: Any, form: ProblemSpec) -> Model:
    """The private attributes have LIBSVM's signs, which the public ones reverse for two classes."""
    labels = getattr(estimator, "classes_", NO_CLASSES)
    if len(labels) and len(estimator._n_support) != len(labels):
        raise UnsupportedError("a class of this estimator had zero weight; fit it without that class's rows")
    has_probabilities = len(labels) and len(getattr(estimator, "_probA", ()))
    vectors = estimator.support_vectors_
    vectors = scipy.sparse.csr_matrix(vectors, copy=True) if is_sparse_matrix(vectors) else vectors.copy()
    expansion = KernelExpansion(
        vectors=None if form.kernel.name == "precomputed" else vectors,
        support=estimator.support_,
        coef=copy_to_dense(estimator._dual_coef_).T,
        b=copy_to_dense(estimator._intercept_),
        labels=labels,
        class_sizes=estimator._n_support,
        sigmoids=Sigmoids(-estimator._probA, -estimator._probB) if has_probabilities else None,
    )
    model = build_kernel_model(form, expansion, estimator.n_features_in_)
    if model.scheme == "ovo" and estimator.break_ties:  # svmsolve's own rule
        return replace(model, tie_order=None)
    return model


def _convert_linear_model(estimator: Any, form: ProblemSpec) -> Model:
    w = np.atleast_2d(copy_to_dense(estimator.coef_))
    b = np.zeros(len(w)) + estimator.intercept_
    labels = getattr(estimator, "classes_", NO_CLASSES)
    model = build_linear_model(form.task, w, b, labels[::-1] if len(labels) == 2 else labels)
    return replace(model, tie_order=None)  # scikit-learn's rule is svmsolve's
