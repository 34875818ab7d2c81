"""Converts a scorer to and from the arrays of a model file."""

from dataclasses import replace

import numpy as np
import scipy

from svmsolve.compute.arrays import Array, Floats, Indices, Matrix, is_sparse_matrix
from svmsolve.compute.matrix.rows import Rows
from svmsolve.io.model_file.archive import Archive, check_content
from svmsolve.problem.kernels import Kernel
from svmsolve.problem.validation import validate_rows
from svmsolve.results.decisions import Scheme, get_problems_by_class
from svmsolve.results.scorers import FactoredScorer, KernelScorer, LinearScorer, Scorer

NAME_DTYPE_KINDS = "biuUMm"  # index labels of these dtypes are stored unchanged, and others as text


def encode_scorer(scorer: Scorer) -> dict[str, Array]:
    if isinstance(scorer, LinearScorer):
        return {"b": scorer.b, "w": scorer.w}
    if isinstance(scorer, FactoredScorer):
        return {"b": scorer.b, **_encode_csr(scorer.coef, "coef_"), **_encode_vectors(scorer.vectors)}
    arrays: dict[str, Array] = {
        "b": scorer.b,
        "coef": scorer.coef,
        "support": scorer.support,
        "starts": scorer.starts,
    }
    if scorer.vectors is not None:
        arrays |= _encode_vectors(scorer.vectors.to_matrix())
    if scorer.class_starts is not None:
        arrays["class_starts"] = scorer.class_starts
    if scorer.names is not None and not np.array_equal(scorer.names, scorer.support):
        is_native = scorer.names.dtype.kind in NAME_DTYPE_KINDS
        arrays["row_names"] = scorer.names if is_native else np.array(list(map(str, scorer.names)), str)
    return arrays


def read_scorer(archive: Archive, kernel: Kernel, scheme: Scheme, class_count: int, width: int) -> Scorer:
    problem_count = {"ovr": class_count, "ovo": class_count * (class_count - 1) // 2}.get(scheme, 1)
    b = archive.read_floats("b", problem_count)
    if kernel.name != "linear":
        outputs = get_problems_by_class(class_count) if scheme == "ovo" else np.arange(problem_count)[None]
        scorer = _read_kernel_scorer(archive, kernel, b, outputs, width)
        vector_count = len(scorer.support)
        if archive.has_array("class_starts"):
            scorer = replace(
                scorer, class_starts=_read_offsets(archive, "class_starts", class_count, vector_count)
            )
        if archive.has_array("row_names"):
            scorer = replace(scorer, names=archive.read_array("row_names", NAME_DTYPE_KINDS, vector_count))
        return scorer
    if problem_count == 1 or archive.has_array("w"):
        return LinearScorer(archive.read_floats("w", problem_count, width), b)
    vectors = _read_vectors(archive, width)
    coef = _read_csr(archive, "coef_", vectors.n)
    check_content(coef.n == problem_count, "expected one row of coefficients per problem")
    return FactoredScorer(coef.to_matrix(), vectors.to_matrix(), b)


def _encode_vectors(vectors: Matrix) -> dict[str, Array]:
    return _encode_csr(vectors, "") if is_sparse_matrix(vectors) else {"vectors": vectors}


def _encode_csr(matrix: Matrix, prefix: str) -> dict[str, Array]:
    return {
        f"{prefix}indptr": matrix.indptr,
        f"{prefix}indices": matrix.indices,
        f"{prefix}values": matrix.data,
    }


def _read_kernel_scorer(
    archive: Archive, kernel: Kernel, b: Floats, outputs: Array, width: int
) -> KernelScorer:
    support = archive.read_array("support", "i", None).astype(np.intp)
    starts = _read_offsets(archive, "starts", len(outputs), len(support))
    coef = archive.read_floats("coef", len(support), outputs.shape[1])
    if kernel.name == "precomputed":
        check_content(((support >= 0) & (support < width)).all(), "an index in support is out of range")
        return KernelScorer(kernel, None, support, coef, b, starts, outputs)
    vectors = _read_vectors(archive, width)
    check_content(vectors.n == len(support), "expected one row of coef per support vector")
    return KernelScorer(kernel, vectors, support, coef, b, starts, outputs)


def _read_offsets(archive: Archive, name: str, group_count: int, vector_count: int) -> Indices:
    starts = archive.read_array(name, "i", group_count + 1).astype(np.intp)
    is_valid = starts[0] == 0 and starts[-1] == vector_count and (starts[:-1] <= starts[1:]).all()
    check_content(is_valid, f"{name} does not partition the support vectors")
    return starts


def _read_vectors(archive: Archive, width: int) -> Rows:
    if archive.has_array("vectors"):
        return validate_rows(archive.read_array("vectors", "biuf", None, width))
    return _read_csr(archive, "", width)


def _read_csr(archive: Archive, prefix: str, width: int) -> Rows:
    indptr = archive.read_array(f"{prefix}indptr", "i", None)
    indices = archive.read_array(f"{prefix}indices", "i", None)
    values = archive.read_array(f"{prefix}values", "f", len(indices))
    return validate_rows(scipy.sparse.csr_matrix((values, indices, indptr), shape=(len(indptr) - 1, width)))
