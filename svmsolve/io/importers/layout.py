"""Converts LIBSVM's and LIBLINEAR's layouts, whose classes are in any order, to a model with sorted classes.

Both tools give a positive score to the first class of a pair, and svmsolve to the second.
"""

from typing import NamedTuple

import numpy as np

from svmsolve.compute.arrays import Array, Floats, Indices, Matrix, is_sparse_matrix
from svmsolve.io.model_file.origin import ModelOrigin
from svmsolve.io.model_file.saved_model import SavedModel
from svmsolve.io.preprocessing import Features, Preprocessing
from svmsolve.problem.spec import ProblemSpec, TaskName
from svmsolve.problem.validation import validate_rows
from svmsolve.results.decisions import Scheme, Sigmoids, get_problems_by_class
from svmsolve.results.model import NO_CLASSES, ONE_CLASS_LABELS, Model
from svmsolve.results.scorers import FactoredScorer, KernelScorer, LinearScorer, Scorer

MAX_W_RATIO = 4  # of the entries of a dense w to those of its factors; a larger w stays factored
INLIER_FIRST = (1, 0)  # the tie order in which a score of exactly 0 is an outlier


class KernelExpansion(NamedTuple):
    """LIBSVM's layout. Without classes, `labels` and `class_sizes` are ignored."""

    vectors: Matrix | None  # None for a precomputed kernel
    support: Indices
    coef: Floats  # vectors by other classes
    b: Floats  # −rho
    labels: Array
    class_sizes: Indices
    sigmoids: Sigmoids | None  # −probA and −probB


def build_kernel_model(form: ProblemSpec, expansion: KernelExpansion, width: int) -> Model:
    scheme: Scheme
    if form.task == "classification":
        classes, tie_order = _sort_labels(expansion.labels)
        expansion = _sort_expansion(expansion, np.array(tie_order))
        scheme = "binary" if len(classes) == 2 else "ovo"
    else:
        scheme = form.task
    if scheme == "ovo":
        starts = np.concatenate([[0], np.cumsum(expansion.class_sizes)])
        outputs = get_problems_by_class(len(classes))
    else:
        starts = np.array([0, len(expansion.coef)])
        outputs = np.zeros((1, 1), np.intp)
    vectors = None if expansion.vectors is None else validate_rows(expansion.vectors)
    coef = np.ascontiguousarray(expansion.coef, np.float64)
    support = expansion.support.astype(np.intp)
    kernel_scorer = KernelScorer(form.kernel, vectors, support, coef, expansion.b, starts, outputs)
    scorer = _to_linear_scorer(kernel_scorer) if form.kernel.name == "linear" else kernel_scorer
    if form.task != "classification":
        return _build_classless_model(form.task, scorer, width)
    return Model(classes, scorer, width, scheme=scheme, sigmoids=expansion.sigmoids, tie_order=tie_order)


def build_linear_model(task: TaskName, w: Floats, b: Floats, labels: Array) -> Model:
    """From LIBLINEAR's layout: a row of `w` for each of `labels`, or for only the first of two."""
    width = w.shape[1]
    if task != "classification":
        return _build_classless_model(task, LinearScorer(np.ascontiguousarray(w), b), width)
    classes, tie_order = _sort_labels(labels)
    if len(classes) == 2:
        sign = 1.0 if tie_order[0] == 1 else -1.0
        return Model(classes, LinearScorer(sign * w[:1], sign * b[:1]), width, tie_order=tie_order)
    order = np.argsort(tie_order)
    scorer = LinearScorer(np.ascontiguousarray(w[order]), b[order])
    return Model(classes, scorer, width, scheme="ovr", tie_order=tie_order)


def build_file_model(model: Model, features: Features, origin: ModelOrigin) -> SavedModel:
    """The preprocessing lets the model read data with features that its file does not mention."""
    labels = model.classes.tolist() if model.task == "classification" else []
    preprocessing = Preprocessing(
        features, tuple(map(float, labels)), tuple(map(str, labels)), task=model.task
    )
    return SavedModel(model, (), preprocessing, origin=origin)


def _build_classless_model(task: TaskName, scorer: Scorer, width: int) -> Model:
    if task == "regression":
        return Model(NO_CLASSES, scorer, width, scheme="regression")
    return Model(ONE_CLASS_LABELS, scorer, width, scheme="one_class", tie_order=INLIER_FIRST)


def _sort_labels(labels: Array) -> tuple[Array, tuple[int, ...]]:
    """Return the sorted classes, and each label's code."""
    classes, codes = np.unique(labels, return_inverse=True)
    return classes, tuple(codes.tolist())


def _sort_expansion(expansion: KernelExpansion, codes: Indices) -> KernelExpansion:
    """Reorder the vectors, coefficients and problems by code, with each pair's second class positive."""
    class_count = len(codes)
    first, second = (codes[indices] for indices in np.triu_indices(class_count, 1))
    problems = np.lexsort((np.maximum(first, second), np.minimum(first, second)))
    signs = np.where(first > second, 1.0, -1.0)
    source_problems = get_problems_by_class(class_count)
    starts = np.concatenate([[0], np.cumsum(expansion.class_sizes)])
    order = np.argsort(codes)
    blocks = []
    for index in order:
        block = expansion.coef[starts[index] : starts[index + 1]] * signs[source_problems[index]]
        blocks.append(block[:, np.argsort(np.delete(codes, index))])
    rows = np.argsort(np.repeat(codes, expansion.class_sizes), kind="stable")
    sigmoids = expansion.sigmoids
    return KernelExpansion(
        vectors=None if expansion.vectors is None else expansion.vectors[rows],
        support=expansion.support[rows],
        coef=np.vstack(blocks),
        b=(signs * expansion.b)[problems],
        labels=expansion.labels[order],
        class_sizes=expansion.class_sizes[order],
        sigmoids=sigmoids and Sigmoids(sigmoids.slopes[problems], (signs * sigmoids.offsets)[problems]),
    )


def _to_linear_scorer(scorer: KernelScorer) -> LinearScorer | FactoredScorer:
    assert scorer.vectors is not None
    coef = scorer.build_coef_matrix()
    factored = FactoredScorer(coef, scorer.vectors.to_matrix(), scorer.b)
    w_size = len(scorer.b) * scorer.vectors.d
    if len(scorer.b) > 1 and coef.nnz and w_size > MAX_W_RATIO * (scorer.vectors.entry_count + coef.nnz):
        return factored
    return LinearScorer(np.ascontiguousarray(copy_to_dense(factored.w)), scorer.b)


def copy_to_dense(matrix: Matrix) -> Floats:
    return np.array(matrix.toarray() if is_sparse_matrix(matrix) else matrix, np.float64)
