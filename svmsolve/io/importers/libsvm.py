"""Reads a model file that svm-train wrote."""

import io

import numpy as np
import scipy

from svmsolve.compute.arrays import Array, Floats, Indices, Matrix
from svmsolve.io.importers.layout import KernelExpansion, build_file_model, build_kernel_model
from svmsolve.io.importers.text_model import TextModel
from svmsolve.io.input_file import InputFile
from svmsolve.io.libsvm.features import FeatureLayout, NumberedFeatures
from svmsolve.io.libsvm.parser import MAX_FEATURE_INDEX
from svmsolve.io.model_file.origin import ModelOrigin
from svmsolve.io.model_file.saved_model import SavedModel
from svmsolve.io.preprocessing import Features, LeadingKernelColumns
from svmsolve.problem.kernels import Kernel
from svmsolve.problem.spec import DEFAULT_NU, ProblemOptions
from svmsolve.problem.validation import MAX_SQUARED_NORM
from svmsolve.results.decisions import Sigmoids
from svmsolve.results.model import NO_CLASSES

KEYS = (
    *("svm_type", "kernel_type", "degree", "gamma", "coef0", "nr_class", "total_sv", "rho", "label"),
    *("probA", "probB", "prob_density_marks", "nr_sv"),
)
# The task of each type, and its parameters, none of which the file has.
SVM_TYPES = {
    "c_svc": ("classification", ("C",)),
    "nu_svc": ("classification", ("nu",)),
    "one_class": ("one_class", ("nu",)),
    "epsilon_svr": ("regression", ("C", "epsilon")),
    "nu_svr": ("regression", ("C", "nu", "epsilon")),
}
KERNEL_TYPES = ("linear", "polynomial", "rbf", "sigmoid", "precomputed")


def read_libsvm_model(name: str, content: bytes) -> SavedModel:
    text = TextModel(name, content, KEYS, "SV")
    svm_type = text.read_choice("svm_type", SVM_TYPES)
    task, unknown = SVM_TYPES[svm_type]
    options = ProblemOptions(task=task, nu=DEFAULT_NU if "nu" in unknown else None)
    form = options.build_spec_with_kernel(_read_kernel(text))
    class_count = text.read_integer("nr_class", 2)
    vector_count = text.read_integer("total_sv", 0)
    problem_count = class_count * (class_count - 1) // 2
    labels = NO_CLASSES
    class_sizes = np.array([vector_count])
    sigmoids = None
    if task == "classification":
        labels = text.read_labels()
        class_sizes = text.read_integers("nr_sv", class_count, 0)
        text.check_field("nr_sv", class_sizes.sum() == vector_count, f"must sum to total_sv={vector_count}")
        if text.has_field("probA") or text.has_field("probB"):
            sigmoids = Sigmoids(*(-text.read_floats(key, problem_count) for key in ("probA", "probB")))
    else:
        text.check_field("nr_class", class_count == 2, f"must be 2 for svm_type {svm_type}")
    b = -text.read_floats("rho", problem_count)
    coef, matrix = _read_support_vectors(text, vector_count, class_count - 1)

    features: Features
    if form.kernel.name == "precomputed":
        vectors = None
        support = _read_serials(text, matrix) - 1
        width = int(support.max(initial=0)) + 1
        features = LeadingKernelColumns(width, tuple(range(1, width + 1)))
    else:
        layout = FeatureLayout.from_matrix(matrix)
        layout = layout if layout.width else FeatureLayout(1, False)
        vectors = layout.reorder_columns(matrix)
        support = np.arange(vector_count)
        width = layout.width
        features = NumberedFeatures(layout)
        unknown += ("support",)
    model = build_kernel_model(
        form, KernelExpansion(vectors, support, coef, b, labels, class_sizes, sigmoids), width
    )
    return build_file_model(model, features, ModelOrigin("LIBSVM", svm_type, form, unknown))


def _read_kernel(text: TextModel) -> Kernel:
    name = text.read_choice("kernel_type", KERNEL_TYPES)
    if name in ("linear", "precomputed"):
        return Kernel(name)
    gamma = float(text.read_floats("gamma", 1)[0])
    text.check_field("gamma", gamma >= 0, "must not be negative")
    if name == "rbf":
        return Kernel(name, gamma)
    coef0 = float(text.read_floats("coef0", 1)[0])
    if name == "sigmoid":
        return Kernel(name, gamma, coef0=coef0)
    return Kernel("poly", gamma, text.read_integer("degree", 0), coef0)


def _read_support_vectors(text: TextModel, vector_count: int, coef_count: int) -> tuple[Floats, Matrix]:
    """Return the coefficients, and a CSR matrix in which column k is feature k."""
    from svmsolve.io.libsvm.reader import read_rows  # imports scipy.sparse

    coef = []
    data_lines = [b""] * text.marker_line  # so that the data reader reports this file's line numbers
    for line_number, line in text.get_body(vector_count, "support vectors"):
        tokens = line.split(maxsplit=coef_count)
        coef.append(text.parse_numbers(line_number, tokens[:coef_count], coef_count))
        data_lines.append(b" ".join([b"0", *tokens[coef_count:]]))
    if not coef:
        return np.empty((0, coef_count)), scipy.sparse.csr_matrix((0, 1))
    matrix = read_rows(InputFile(text.name, io.BytesIO(b"\n".join(data_lines)), b"", 0, False)).matrix
    with np.errstate(over="ignore"):
        is_valid = np.ravel(matrix.power(2).sum(axis=1)) < MAX_SQUARED_NORM
    _check_vectors(text, is_valid, "a value is so large that the kernel would overflow")
    return np.array(coef), matrix


def _read_serials(text: TextModel, matrix: Matrix) -> Indices:
    serials = matrix[:, 0].toarray().ravel()
    is_valid = (serials == np.round(serials)) & (serials >= 1) & (serials <= MAX_FEATURE_INDEX)
    _check_vectors(text, is_valid, "expected 0:N, where N is a training row's serial number")
    return np.asarray(serials, np.intp)


def _check_vectors(text: TextModel, is_valid: Array, reason: str) -> None:
    if not is_valid.all():
        text.raise_error(text.marker_line + 1 + int(is_valid.argmin()), reason)
