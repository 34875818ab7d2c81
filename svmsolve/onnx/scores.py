"""The part of a graph that computes each problem's score."""

import numpy as np
import scipy.sparse as sp

from svmsolve.compute.arrays import Floats, Matrix
from svmsolve.compute.kernel.scoring import UNIT_ROUNDOFF
from svmsolve.compute.matrix.rows import Rows
from svmsolve.errors import UnsupportedError
from svmsolve.onnx.graph import Graph, Tensor
from svmsolve.problem.kernels import Kernel
from svmsolve.results.model import Model
from svmsolve.results.scorers import FactoredScorer, KernelScorer

MAX_DENSE_ENTRIES = 2**22  # a larger matrix is stored as sparse, if its density is at most MAX_DENSITY
MAX_DENSITY = 0.05
SCATTER_OPSET = 16  # the first in which ScatterElements can add
MAX_DENSE_COEF_ENTRIES = 2**17  # up to this, one product is faster than one for each class
MAX_EXPANDED_EXPONENT = 1e4  # of γ‖z‖². Above it, ‖x‖² − 2x·z + ‖z‖² cancels too many digits of float64
MAX_FLOAT32_ERROR = 2e-5  # of the estimated standard error, so that scores agree to 1e-4
SUM_ROUNDINGS = 4  # the standard error of a blocked sum, in units of roundoff times the norm of its terms
PROBE_COUNT = 32  # the support vectors on which the error is estimated


def add_scores(graph: Graph, model: Model, X: Tensor, allows_float32: bool) -> Tensor:
    """Rows by problems. The arithmetic is in float64, unless float32 is allowed and accurate."""
    scorer = model.scorer
    if isinstance(scorer, KernelScorer):
        max_slope = 1.0 if model.sigmoids is None else max(1.0, abs(model.sigmoids.slopes).max())
        return _add_kernel_scores(graph, scorer, X, MAX_FLOAT32_ERROR / max_slope if allows_float32 else 0.0)
    X = graph.add_cast(X, np.float64)
    if isinstance(scorer, FactoredScorer):
        return _add_product(graph, _add_product(graph, X, scorer.vectors), scorer.coef, scorer.b)
    return _add_product(graph, X, scorer.w, scorer.b)


def _choose_storage(matrix: Matrix) -> Matrix:
    if not sp.issparse(matrix):
        return matrix
    size = matrix.shape[0] * matrix.shape[1]
    return matrix if size > MAX_DENSE_ENTRIES and matrix.nnz <= MAX_DENSITY * size else matrix.toarray()


def _add_product(graph: Graph, X: Tensor, matrix: Matrix, offsets: Floats | None = None) -> Tensor:
    """X @ matrix.T + offsets."""
    matrix = _choose_storage(matrix)
    if not sp.issparse(matrix):
        if offsets is None:
            return graph.add_node("MatMul", X, matrix.T)
        return graph.add_node("Gemm", X, matrix, offsets, transB=1)
    entries = matrix.tocoo()

    def add_row_product(body: Graph, row: Tensor) -> Tensor:
        terms = body.add_node("Mul", body.add_gather(row, entries.col, axis=0), entries.data)
        return _add_entry_sums(body, terms, entries, offsets)

    return graph.add_row_loop(add_row_product, X, matrix.shape[0])


def _add_entry_sums(graph: Graph, terms: Tensor, entries: Matrix, offsets: Floats | None = None) -> Tensor:
    """Sum `terms`, one for each entry of a COO matrix, within each of its rows."""
    graph.require_opset(SCATTER_OPSET)
    initial = np.zeros(entries.shape[0]) if offsets is None else offsets
    indices = graph.add_constant(entries.row, np.int32)
    return graph.add_node("ScatterElements", initial, indices, terms, dtype=terms.dtype, reduction="add")


def _add_kernel_scores(graph: Graph, scorer: KernelScorer, X: Tensor, max_error: float) -> Tensor:
    kernel = scorer.kernel
    if kernel.function is not None:
        raise UnsupportedError(
            "ONNX cannot represent a kernel function; use a named kernel, or kernel='precomputed'"
        )
    if not len(scorer.support):
        first_column = graph.add_cast(graph.add_gather(X, [0]), np.float64)
        return _add_product(graph, first_column, np.zeros((len(scorer.b), 1)), scorer.b)
    # In random order the terms' signs alternate, so partial sums and their rounding errors stay small.
    groups = np.repeat(np.arange(len(scorer.outputs)), np.diff(scorer.starts))
    order = np.lexsort((np.random.default_rng(0).random(len(groups)), groups))
    if scorer.vectors is None:
        values = graph.add_cast(graph.add_gather(X, scorer.support[order]), np.float64)
    elif kernel.is_distance_based:
        centered = kernel.build_tile_targets(scorer.vectors).rows
        is_float32 = max_error > 0 and _is_float32_accurate(scorer, centered, max_error)
        vectors = _choose_storage(centered.to_matrix().astype(np.float64)[order])
        dtype = np.float32 if is_float32 and not sp.issparse(vectors) else np.float64
        # The center is subtracted at full precision, so that the rounding error is relative to the spread.
        center = centered.center
        if dtype == np.float32 and X.dtype == np.float32:
            center = center.astype(np.float32)
            vectors = vectors + (centered.center - center)
        else:
            X = graph.add_cast(X, np.float64)
        X = graph.add_cast(graph.add_node("Sub", X, center), dtype)
        values = graph.add_node("Exp", _add_exponents(graph, kernel, X, vectors))
    else:
        vectors = scorer.vectors.to_matrix().astype(np.float64)[order]
        values = _add_product_kernel(graph, kernel, graph.add_cast(X, np.float64), vectors)
    return _add_weighted_sums(graph, scorer, values, scorer.coef[order], scorer.outputs[groups])


def _is_float32_accurate(scorer: KernelScorer, centered: Rows, max_error: float) -> bool:
    """Estimate the standard error on some support vectors. `max_error` is relative for scores below 1."""
    assert scorer.vectors is not None
    vectors = abs(centered.to_matrix())
    sizes = centered.squared_norms if scorer.kernel.name == "rbf" else np.ravel(vectors.sum(axis=1))
    exponents = scorer.kernel.gamma * sizes
    # An exponent's absolute error is its kernel value's relative error.
    roundings = SUM_ROUNDINGS + (2 + centered.d**0.25) * exponents
    term_errors = UNIT_ROUNDOFF * roundings * abs(scorer.coef).max(axis=1)
    probes = np.linspace(0, centered.n - 1, min(centered.n, PROBE_COUNT)).astype(np.intp)
    errors = [
        np.linalg.norm(term_errors * scorer.compute_kernel_values(scorer.vectors.take(np.array([index]))))
        for index in probes
    ]
    error = max(*errors, term_errors.max()) + UNIT_ROUNDOFF * SUM_ROUNDINGS * abs(scorer.b).max()
    score_scale = abs(scorer.compute_scores(scorer.vectors.take(probes))).max()
    return bool(error <= max_error * min(1.0, score_scale))


def _add_exponents(graph: Graph, kernel: Kernel, X: Tensor, vectors: Matrix) -> Tensor:
    """The logarithms of the RBF or Laplacian kernel's values, rows by vectors."""
    gamma = kernel.gamma
    if kernel.name == "laplacian":
        return graph.add_node("Mul", _add_distances(graph, "ReduceL1", X, vectors), -gamma)
    is_sparse = sp.issparse(vectors)
    offsets = -gamma * np.ravel((vectors.power(2) if is_sparse else vectors**2).sum(axis=1))
    if not is_sparse and -offsets.min() > MAX_EXPANDED_EXPONENT:
        return graph.add_node("Mul", _add_distances(graph, "ReduceSumSquare", X, vectors), -gamma)
    # With ‖x‖² as an extra column, one product gives the whole exponent.
    norms = graph.add_reduction("ReduceSumSquare", X, 1, keepdims=True)
    stack_columns = sp.hstack if is_sparse else np.hstack
    weights = stack_columns([2 * gamma * vectors, np.full((len(offsets), 1), -gamma)])
    return _add_product(graph, graph.add_node("Concat", X, norms, axis=1), weights, offsets)


def _add_distances(graph: Graph, reduction: str, X: Tensor, vectors: Matrix) -> Tensor:
    """Loop over the rows, since broadcasting would need memory for rows by vectors by features."""

    def add_dense_distances(body: Graph, row: Tensor) -> Tensor:
        return body.add_reduction(reduction, body.add_node("Sub", vectors, row), 1)

    def add_sparse_l1_distances(body: Graph, row: Tensor) -> Tensor:
        entries = vectors.tocoo()
        values = body.add_gather(row, entries.col, axis=0)
        differences = body.add_node("Abs", body.add_node("Sub", values, entries.data))
        corrections = body.add_node("Sub", differences, body.add_node("Abs", values))
        norm = body.add_reduction("ReduceL1", row, 0)
        return body.add_node("Add", _add_entry_sums(body, corrections, entries), norm)

    add_body = add_sparse_l1_distances if sp.issparse(vectors) else add_dense_distances
    return graph.add_row_loop(add_body, X, vectors.shape[0])


def _add_product_kernel(graph: Graph, kernel: Kernel, X: Tensor, vectors: Matrix) -> Tensor:
    """The values of a kernel that is a function of x·z, rows by vectors."""
    if kernel.name == "linear":
        return _add_product(graph, X, vectors)
    values = _add_product(graph, X, kernel.gamma * vectors, np.full(vectors.shape[0], kernel.coef0))
    if kernel.name == "poly":
        return graph.add_node("Pow", values, kernel.degree)
    return graph.add_node("Tanh", values)


def _add_weighted_sums(
    graph: Graph, scorer: KernelScorer, values: Tensor, coef: Floats, outputs: Matrix
) -> Tensor:
    """`outputs` has the problem of each entry of `coef`."""
    problem_count = len(scorer.b)
    if len(scorer.outputs) == 1 or len(coef) * problem_count <= MAX_DENSE_COEF_ENTRIES:
        weights = np.zeros((len(coef), problem_count))
        np.put_along_axis(weights, outputs, coef, axis=1)
        return _add_product(graph, values, weights.T, scorer.b)
    # One-vs-one: each class's vectors have a product of their own, and a problem adds two of its columns.
    blocks = graph.add_split(values, np.diff(scorer.starts).tolist())
    products = [
        graph.add_node("MatMul", block, block_coef)
        for block, block_coef in zip(blocks, np.split(coef, scorer.starts[1:-1]), strict=True)
    ]
    sums = graph.add_node("Concat", *products, axis=1)
    first, second = np.argsort(scorer.outputs.ravel(), kind="stable").reshape(problem_count, 2).T
    total = graph.add_node("Add", graph.add_gather(sums, first), graph.add_gather(sums, second))
    return graph.add_node("Add", total, scorer.b)
