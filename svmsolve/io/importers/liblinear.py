"""Reads a model file that LIBLINEAR's train wrote."""

from dataclasses import replace

import numpy as np

from svmsolve.io.importers.layout import build_file_model, build_linear_model
from svmsolve.io.importers.text_model import TextModel
from svmsolve.io.libsvm.features import FeatureLayout, NumberedFeatures
from svmsolve.io.model_file.origin import ModelOrigin
from svmsolve.io.model_file.saved_model import SavedModel
from svmsolve.problem.kernels import Kernel
from svmsolve.problem.spec import ProblemOptions
from svmsolve.results.decisions import Sigmoids
from svmsolve.results.model import NO_CLASSES

KEYS = ("solver_type", "nr_class", "label", "nr_feature", "bias", "rho")
LOGISTIC_SOLVERS = ("L2R_LR", "L2R_LR_DUAL", "L1R_LR")
CRAMMER_SINGER = "MCSVM_CS"
SQUARED_TUBE = ProblemOptions(task="regression", loss="squared_epsilon_insensitive")
SOLVERS = {
    "L2R_L1LOSS_SVC_DUAL": ProblemOptions(),
    "L2R_L2LOSS_SVC": ProblemOptions(loss="squared_hinge"),
    "L2R_L2LOSS_SVC_DUAL": ProblemOptions(loss="squared_hinge"),
    "L1R_L2LOSS_SVC": ProblemOptions(loss="squared_hinge", penalty="l1"),
    "L2R_L1LOSS_SVR_DUAL": ProblemOptions(task="regression"),
    "L2R_L2LOSS_SVR": SQUARED_TUBE,
    "L2R_L2LOSS_SVR_DUAL": SQUARED_TUBE,
    "ONECLASS_SVM": ProblemOptions(task="one_class"),
    **dict.fromkeys((CRAMMER_SINGER, "L2R_LR", "L2R_LR_DUAL"), ProblemOptions()),
    "L1R_LR": ProblemOptions(penalty="l1"),
}
UNKNOWN_BY_TASK = {"classification": ("C",), "regression": ("C", "epsilon"), "one_class": ("nu",)}


def read_liblinear_model(name: str, content: bytes) -> SavedModel:
    text = TextModel(name, content, KEYS, "w")
    solver = text.read_choice("solver_type", SOLVERS)
    form = SOLVERS[solver].build_spec_with_kernel(Kernel())
    labels = text.read_labels() if form.task == "classification" else NO_CLASSES
    width = text.read_integer("nr_feature", 1)
    bias = float(text.read_floats("bias", 1)[0])  # the value of an extra feature, unless it is negative
    output_count = len(labels) if len(labels) > 2 or solver == CRAMMER_SINGER else 1
    lines = text.get_body(width + (bias >= 0), "lines of weights")
    w = np.array([text.parse_numbers(number, line.split(), output_count) for number, line in lines]).T
    b = bias * w[:, width] if bias >= 0 else np.zeros(output_count)
    if form.task == "one_class":
        b -= text.read_floats("rho", 1)
    else:
        form = replace(form, fit_intercept=bias > 0, intercept_scaling=bias if bias > 0 else None)
    model = build_linear_model(form.task, w[:, :width], b, labels)
    unknown = UNKNOWN_BY_TASK[form.task] + ("support",)
    if solver in (CRAMMER_SINGER, *LOGISTIC_SOLVERS):
        unknown += ("loss",)
    if solver in LOGISTIC_SOLVERS:
        model = replace(model, sigmoids=Sigmoids(np.ones(output_count), np.zeros(output_count)))
    features = NumberedFeatures(FeatureLayout(width, False))
    return build_file_model(model, features, ModelOrigin("LIBLINEAR", solver, form, unknown))
