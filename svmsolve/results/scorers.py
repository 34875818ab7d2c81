"""Score functions f(x): one for a binary model, or several that share their computation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import scipy

from svmsolve.compute.arrays import Array, Floats, Indices, Matrix, RowIndex, is_sparse_matrix
from svmsolve.compute.cuda import runtime as cuda
from svmsolve.compute.cuda.scoring import DeviceExpansion
from svmsolve.compute.kernel import scoring
from svmsolve.compute.kernel.gram import CallableGram
from svmsolve.compute.kernel.scoring import Float32Sums, RowwiseSources, multiply_rows, transpose_vectors
from svmsolve.compute.kernel.tiles import (
    TileSources,
    TileTargets,
    convert_storage,
    count_parts_for_cost,
    estimate_value_cost,
)
from svmsolve.compute.llvm.simd import FLOAT64_LANES, round_up_to_lanes
from svmsolve.compute.matrix.rows import Rows
from svmsolve.compute.threads import limit_threads, map_in_threads
from svmsolve.problem.kernels import Kernel

FEW_ROWS = 4  # up to this many are scored one at a time; more are faster with a SIMD panel or BLAS
MIN_CHUNK_ENTRIES = 500_000  # a chunk of this many numbers stays in the CPU cache
MAX_CHUNK_ENTRIES = 4_000_000  # each chunk reads the whole model, so large models get larger chunks
MIN_ROWS_PER_THREAD = 64  # with fewer, BLAS spends most of its time copying the model
FLOAT64_COST = 2  # costs are in float32 multiply-adds
ENTRY_COST = 16  # of writing a number and reading it back
MAX_FLOAT32_OUTPUTS = 6  # four classes; with more, sums and tied votes cancel float32's gain
MAX_FLOAT32_ERROR = 0.1  # scores are of order 1, so a larger error leaves too many signs undecided
MAX_SPARSE_W_RATIO = 4  # over the entries of its factors; a larger w is no faster to read

type DecidedPredicate = Callable[[Floats, Floats], Array]  # takes scores and error bounds; returns a row mask


class RowCost(NamedTuple):
    """The cost of scoring one row."""

    temporary_count: float  # numbers in memory, besides the row's entries and its scores
    operation_count: float  # multiply-adds, each of which reads one number of the model


class ChunkedScorer(ABC):
    """Scores rows in chunks, on all threads. Chunk boundaries depend only on sizes.

    Attributes that start with an underscore are caches.
    """

    b: Floats

    def __getstate__(self) -> dict[str, Any]:
        """Omit the caches."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self.b):,} score function{'s' * (len(self.b) > 1)}>"

    def compute_scores(self, rows: Rows) -> Floats:
        """Outputs by rows."""
        return self.map_scores(lambda scores: scores, rows).T

    def map_scores(
        self, transform: Callable[[Floats], Array], rows: Rows, is_decided: DecidedPredicate | None = None
    ) -> Array:
        """Concatenate the results of `transform`, which maps scores (rows by outputs) to one result per row.

        A row may get approximate scores if `is_decided` reports that their errors cannot change its result.
        """
        if not rows.n:  # a partition may be empty
            return transform(np.empty((0, len(self.b))))
        if rows.n <= FEW_ROWS:
            return transform(self._score_few(rows))
        size = self._choose_chunk_size(rows)
        score = (
            self._score_chunk
            if is_decided is None
            else partial(self._score_chunk_approximately, is_decided=is_decided)
        )
        return map_chunks(lambda chunk: transform(score(chunk)), rows, size)

    def _choose_chunk_size(self, rows: Rows) -> int:
        row_cost = self._estimate_row_cost(rows)
        entries_per_row = row_cost.temporary_count + rows.entry_count / rows.n + len(self.b)
        chunk_entries = min(max(row_cost.operation_count, MIN_CHUNK_ENTRIES), MAX_CHUNK_ENTRIES)
        count_for_memory = math.ceil(rows.n / max(FLOAT64_LANES, chunk_entries / entries_per_row))
        cost = FLOAT64_COST * rows.n * (row_cost.operation_count + ENTRY_COST * entries_per_row)
        count_for_threads = min(count_parts_for_cost(cost), math.ceil(rows.n / MIN_ROWS_PER_THREAD))
        return round_up_to_lanes(math.ceil(rows.n / max(count_for_memory, count_for_threads)))

    @abstractmethod
    def _estimate_row_cost(self, rows: Rows) -> RowCost: ...

    @abstractmethod
    def _score_few(self, rows: Rows) -> Floats:
        """Rows by outputs. BLAS is not limited to one thread here."""

    @abstractmethod
    def _score_chunk(self, rows: Rows) -> Floats:
        """Rows by outputs."""

    def _score_chunk_approximately(self, rows: Rows, is_decided: DecidedPredicate) -> Floats:
        """Rows by outputs. A scorer that has a faster approximation overrides this."""
        return self._score_chunk(rows)


def map_chunks(function: Callable[[Rows], Array], rows: Rows, chunk_size: int) -> Array:
    """Apply `function` to each chunk of rows, on all threads, and concatenate the results."""
    with limit_threads():
        if chunk_size >= rows.n:
            return function(rows)
        starts = range(0, rows.n, chunk_size)
        return np.concatenate(
            map_in_threads(lambda start: function(_slice_rows(rows, start, chunk_size)), starts)
        )


def _slice_rows(rows: Rows, start: int, size: int) -> Rows:
    """Up to `size` rows from `start`, without a copy if they are contiguous."""
    if type(rows) is Rows and not rows.is_sparse and rows.values.flags.c_contiguous:
        return Rows((rows.values[start : start + size], rows.center), rows.d, rows.center)
    return rows.take(np.arange(start, min(start + size, rows.n)))


def _to_dense(matrix: Matrix) -> Floats:
    return np.asarray(matrix.toarray() if is_sparse_matrix(matrix) else matrix)


def _mask_rows(matrix: Matrix, mask: Array) -> Matrix:
    """A CSR matrix of the same shape, with the rows outside `mask` emptied."""
    counts = np.diff(matrix.indptr)
    kept = np.repeat(mask, counts)
    indptr = np.concatenate([[0], np.cumsum(counts * mask)])
    return scipy.sparse.csr_matrix((matrix.data[kept], matrix.indices[kept], indptr), shape=matrix.shape)


def _combine_panels(coef: Rows, b: Floats, values: Floats, n: int) -> Floats:
    """The scores of n rows, from values that are vectors by rows, padded to whole panels."""
    scores = np.empty((n, len(b)))
    workspace = np.empty((scoring.OUTPUT_BLOCK_SIZE, FLOAT64_LANES))
    scoring.compute_panel_scores(coef.data, b, values, workspace, scores)
    return scores


@dataclass(frozen=True, eq=False, repr=False)
class LinearScorer(ChunkedScorer):
    """f(x) = w·x + b, for each row of `w`."""

    w: Floats  # outputs by features
    b: Floats

    @cached_property
    def _transposed_w(self) -> Rows:
        return transpose_vectors(self.w)

    def map_scores(
        self, transform: Callable[[Floats], Array], rows: Rows, is_decided: DecidedPredicate | None = None
    ) -> Array:
        if len(self.w) == 1:  # a single in-place pass needs no chunks
            return transform(rows.dot(self.w[0], self.b[0])[:, None])
        return super().map_scores(transform, rows)

    def _estimate_row_cost(self, rows: Rows) -> RowCost:
        return RowCost(0, len(self.w) * rows.entry_count / rows.n)

    def _score_few(self, rows: Rows) -> Floats:
        scores = multiply_rows(rows, self._transposed_w)
        scores += self.b
        return scores

    def _score_chunk(self, rows: Rows) -> Floats:
        if rows.is_sparse:
            return self._score_few(rows)
        scores: Floats = rows.to_dense() @ self._transposed_w.values
        scores += self.b
        return scores

    def select_output(self, output: int) -> "LinearScorer":
        return LinearScorer(self.w[[output]], self.b[[output]])

    def pad_features(self, d: int) -> "LinearScorer":
        return replace(self, w=np.pad(self.w, ((0, 0), (0, d - self.w.shape[1]))))


class _Factors(NamedTuple):
    """w = coef @ transposed_vectors.T, arranged for prediction."""

    coef: Rows  # outputs by vectors
    transposed_vectors: Rows  # features by vectors


@dataclass(frozen=True, eq=False, repr=False)
class FactoredScorer(ChunkedScorer):
    """f(x) = w·x + b, for each row of w = coef @ vectors, which is too large to store.

    `vectors` holds the support vectors, and the w of any output that they cannot represent accurately.
    """

    coef: Matrix  # CSR, outputs by vectors
    vectors: Matrix  # dense or CSR, vectors by features
    b: Floats

    @property
    def w(self) -> Matrix:
        """Outputs by features, sparse if the vectors are. It is computed each time."""
        w = self.coef @ self.vectors
        if is_sparse_matrix(w):
            w.sort_indices()
        return w

    @cached_property
    def _factors(self) -> _Factors:
        """With sparse vectors, precompute the part of w that is faster to read and fits in memory."""
        transposed = transpose_vectors(self.vectors)
        if not transposed.is_sparse:
            return _Factors(Rows.from_matrix(self.coef), transposed)
        features = transposed.to_matrix()
        outputs = len(self.b)
        identity = scipy.sparse.identity(outputs, format="csr")
        if self._bound_w_entries() <= MAX_SPARSE_W_RATIO * (self.vectors.nnz + self.coef.nnz):
            return _Factors(Rows.from_matrix(identity), Rows.from_matrix(features @ self.coef.T))
        # A feature that occurs in more vectors than there are outputs has fewer entries in w. That part
        # of w is appended as extra vectors, each with a coefficient of 1.
        is_common = np.diff(features.indptr) > outputs
        rare = _mask_rows(features, ~is_common)
        common_w = _mask_rows(features, is_common) @ self.coef.T
        coef = scipy.sparse.hstack([self.coef, identity], "csr")
        return _Factors(
            Rows.from_matrix(coef), Rows.from_matrix(scipy.sparse.hstack([rare, common_w], "csr"))
        )

    def _bound_w_entries(self) -> float:
        """An upper bound: each entry of a vector affects the outputs that use that vector."""
        outputs_by_vector = np.bincount(self.coef.indices, minlength=self.coef.shape[1])
        output_counts = np.repeat(outputs_by_vector, np.diff(self.vectors.indptr))
        return float(np.minimum(np.bincount(self.vectors.indices, output_counts), len(self.b)).sum())

    def _estimate_row_cost(self, rows: Rows) -> RowCost:
        coef, transposed = self._factors
        return RowCost(transposed.d, coef.entry_count + transposed.entry_count * rows.density)

    def _score_few(self, rows: Rows) -> Floats:
        coef, transposed = self._factors
        scores = np.array([coef.dot(values) for values in multiply_rows(rows, transposed)])
        scores += self.b
        return scores

    def _score_chunk(self, rows: Rows) -> Floats:
        coef, transposed = self._factors
        values = np.zeros((transposed.d, round_up_to_lanes(rows.n)))
        if rows.is_sparse or transposed.is_sparse:
            values[:, : rows.n] = multiply_rows(rows, transposed).T
        else:
            np.matmul(transposed.values.T, rows.to_dense().T, out=values[:, : rows.n])
        return _combine_panels(coef, self.b, values, rows.n)

    def select_output(self, output: int) -> LinearScorer:
        return LinearScorer(_to_dense(self.coef[[output]] @ self.vectors), self.b[[output]])

    def pad_features(self, d: int) -> "FactoredScorer":
        vectors = scipy.sparse.csr_matrix(self.vectors, copy=True)
        vectors.resize(vectors.shape[0], d)
        return replace(self, vectors=vectors)


@dataclass(frozen=True, eq=False, repr=False)
class KernelScorer(ChunkedScorer):
    """f(x) = Σ coef_j K(x_j, x) + b, over the support vectors x_j.

    Support vectors come in groups: those from `starts[g]` up to `starts[g + 1]` add to the outputs in
    `outputs[g]`, one for each column of `coef`. One-vs-one has a group per class; other schemes have one.
    """

    kernel: Kernel
    vectors: Rows | None  # None for a precomputed kernel
    support: Indices  # the vectors' rows in the training data
    coef: Floats
    b: Floats
    starts: Indices
    outputs: Indices
    # Used only by explanations:
    class_starts: Indices | None = None  # in one-vs-rest, where each class's vectors start
    names: Array | None = None  # the vectors' labels in the training data's index

    @classmethod
    def from_support(
        cls, kernel: Kernel, rows: Rows, support: Indices, coef: Floats, b: float | Floats
    ) -> "KernelScorer":
        """One group of the training rows' support vectors, with a column of `coef` for each output."""
        vectors = None if kernel.name == "precomputed" else rows.take(support)
        starts = np.array([0, len(support)])
        outputs = np.arange(coef.shape[1])[None]
        return cls(kernel, vectors, support, coef, np.atleast_1d(b), starts, outputs)

    @cached_property
    def _arranged_vectors(self) -> TileTargets:
        assert self.vectors is not None
        return self.kernel.build_tile_targets(self.vectors)

    @cached_property
    def _is_centered(self) -> bool:
        return bool(self._arranged_vectors.rows.center.any())

    @cached_property
    def _sources(self) -> TileSources:
        return TileSources(self._arranged_vectors, np.arange(len(self.support)), np.float64)

    @cached_property
    def _row_sources(self) -> RowwiseSources | None:
        if self.kernel.function is None and self._arranged_vectors.has_accurate_products:
            return RowwiseSources(self._arranged_vectors)
        return None

    @cached_property
    def _float32_sums(self) -> Float32Sums | None:
        """None unless float32 decides most rows, as estimated on a sample of the support vectors."""
        if self.vectors is None or self.kernel.function is not None or len(self.b) > MAX_FLOAT32_OUTPUTS:
            return None
        if not Float32Sums.supports_sources(self._arranged_vectors, self.coef):
            return None
        float32_sums = Float32Sums(self._arranged_vectors, self._coef_by_output.to_dense().T)
        sample = self._arranged_vectors.rows.take(
            np.arange(0, len(self.support), 1 + len(self.support) // FLOAT64_LANES)
        )
        errors = float32_sums.estimate_sums(TileTargets(self._arranged_vectors.formula, sample)).errors
        return float32_sums if np.median(errors) < MAX_FLOAT32_ERROR else None

    @cached_property
    def _coef_by_output(self) -> Rows:
        return Rows.from_matrix(self.build_coef_matrix())

    def build_coef_matrix(self) -> Matrix:
        """The nonzero coefficients as a CSR matrix, outputs by vectors."""
        groups = np.repeat(np.arange(len(self.outputs)), np.diff(self.starts))
        vectors, columns = np.nonzero(self.coef)
        coordinates = self.outputs[groups[vectors], columns], vectors
        shape = len(self.b), len(self.support)
        return scipy.sparse.csr_matrix((self.coef[vectors, columns], coordinates), shape=shape)

    def map_scores(
        self, transform: Callable[[Floats], Array], rows: Rows, is_decided: DecidedPredicate | None = None
    ) -> Array:
        if not len(self.support):
            return transform(self._repeat_intercepts(rows))
        if self.vectors is None and len(self.b) == 1:  # reading whole rows is faster than gathering columns
            w = np.zeros((1, rows.d))
            np.add.at(w[0], self.support, self.coef[:, 0])
            return LinearScorer(w, self.b).map_scores(transform, rows)
        self.kernel.check_range(rows)
        if self.kernel.uses_device(rows.n * len(self.support), rows) and self._expansion is not None:
            return self._map_on_device(transform, rows, self._expansion)
        if self.kernel.function is None:
            return super().map_scores(transform, rows, is_decided)
        with limit_threads(1):  # the user's function may not be thread-safe
            return super().map_scores(transform, rows)

    @cached_property
    def _expansion(self) -> DeviceExpansion | None:
        """None if an unpickled model finds no GPU. It then predicts on the CPU."""
        if self.vectors is None or not cuda.is_cuda_available():
            return None
        return DeviceExpansion(self.kernel.formula, self.vectors, self.coef, self.starts, self.outputs)

    def _map_on_device(
        self, transform: Callable[[Floats], Array], rows: Rows, expansion: DeviceExpansion
    ) -> Array:
        return map_chunks(
            lambda chunk: transform(expansion.compute_decision_values(chunk) + self.b),
            rows,
            expansion.chunk_row_count,
        )

    def _estimate_row_cost(self, rows: Rows) -> RowCost:
        count = len(self.support)
        if self.vectors is None:
            dense_count = rows.d if rows.is_sparse else 0
            return RowCost(count + dense_count, self.coef.size)
        if self.kernel.function is not None:
            return RowCost(count, self.coef.size + self.vectors.entry_count)
        vectors = self._arranged_vectors.rows
        temporary_count = 0 if vectors.is_sparse else rows.d  # the rows may need converting to dense
        if len(self.b) > 1:
            temporary_count += count
        return RowCost(temporary_count, self.coef.size + count * estimate_value_cost(vectors))

    def _score_few(self, rows: Rows) -> Floats:
        if self.vectors is None:
            values = rows.to_dense().take(self.support, axis=1)
        elif self._row_sources is not None:
            values = self._row_sources.compute_values(self._arrange_rows(rows))
        else:
            with limit_threads():
                return self._score_chunk(rows)
        scores = self._repeat_intercepts(rows)
        sums = np.empty(self.coef.shape[1])
        scoring.add_group_scores(values, self.coef, self.starts, self.outputs, sums, scores)
        return scores

    def _score_chunk(self, rows: Rows) -> Floats:
        if len(self.b) == 1 and self.kernel.has_formula:  # tiles can sum their values without storing them
            return (
                self._sources.compute_product(self.coef, self._arrange_rows(rows), np.arange(rows.n)).T
                + self.b
            )
        return _combine_panels(self._coef_by_output, self.b, self._compute_panels(rows), rows.n)

    def _compute_panels(self, rows: Rows) -> Floats:
        """The kernel values, vectors by rows, padded to whole panels."""
        width = round_up_to_lanes(rows.n)
        if self.vectors is None:
            values = np.zeros((len(self.support), width))
            scoring.copy_columns(convert_storage(rows, sparse=False).values, self.support, values)
        elif self.kernel.function is not None:
            values = np.zeros((len(self.support), width))
            values[:, : rows.n] = self._call_kernel(rows, self.vectors)
        else:
            index = np.minimum(np.arange(width), rows.n - 1)  # pad with the last row
            values = self._sources.compute_block(self._arrange_rows(rows), index)
        return values

    def compute_kernel_values(self, row: Rows) -> Floats:
        """K(x_j, x) for each support vector, and one row x."""
        if not len(self.support):
            return np.empty(0)
        with limit_threads():
            return self._compute_panels(row)[:, 0]

    def get_row_names(self, index: RowIndex | None) -> Array:
        """The vectors' labels in the training data's index, or else their row numbers."""
        if index is not None:
            return np.asarray(index[self.support])
        return self.support if self.names is None else self.names

    def _score_chunk_approximately(self, rows: Rows, is_decided: DecidedPredicate) -> Floats:
        if self._float32_sums is None:
            return self._score_chunk(rows)
        sums, errors = self._float32_sums.estimate_sums(self._arrange_rows(rows))
        scores = sums + self.b
        undecided = np.flatnonzero(~is_decided(scores, errors))
        if len(undecided) > FEW_ROWS:
            scores[undecided] = self._score_chunk(rows.take(undecided))
        elif len(undecided):
            scores[undecided] = self._score_few(rows.take(undecided))
        return scores

    def _call_kernel(self, rows: Rows, vectors: Rows) -> Floats:
        """Values of the user's kernel function, vectors by rows."""
        gram = CallableGram(lambda i, j: self.kernel.call_function(rows.take(j), vectors.take(i)).T, 0)
        return gram.compute_block(np.arange(vectors.n), np.arange(rows.n))

    def _repeat_intercepts(self, rows: Rows) -> Floats:
        return self.b[None].repeat(rows.n, axis=0)

    def _arrange_rows(self, rows: Rows) -> TileTargets:
        """The rows, with the storage format and center of the support vectors."""
        vectors = self._arranged_vectors.rows
        rows = rows if vectors.is_sparse else convert_storage(rows, sparse=False)
        if self._is_centered:
            rows = rows.subtract_center(vectors.center)
        return TileTargets(self._arranged_vectors.formula, convert_storage(rows, vectors.is_sparse))

    def get_output_coef(self, output: int) -> Floats:
        """Each support vector's coefficient in one output."""
        coef = np.zeros(len(self.support))
        for group, column in np.argwhere(self.outputs == output):
            members = slice(self.starts[group], self.starts[group + 1])
            coef[members] = self.coef[members, column]
        return coef

    def select_output(self, output: int) -> "KernelScorer":
        coef = self.get_output_coef(output)
        nonzero = np.flatnonzero(coef)
        return KernelScorer(
            kernel=self.kernel,
            vectors=None if self.vectors is None else self.vectors.take(nonzero),
            support=self.support[nonzero],
            coef=coef[nonzero, None],
            b=self.b[[output]],
            starts=np.array([0, len(nonzero)]),
            outputs=np.zeros((1, 1), np.intp),
        )

    def take_vectors(self, indices: Indices) -> "KernelScorer":
        """The part of each score that is due to the support vectors in the ascending `indices`."""
        return KernelScorer(
            self.kernel,
            None if self.vectors is None else self.vectors.take(indices),
            self.support[indices],
            self.coef[indices],
            self.b,
            np.searchsorted(indices, self.starts),
            self.outputs,
        )

    def pad_features(self, d: int) -> "KernelScorer":
        assert self.vectors is not None
        return replace(self, vectors=Rows(self.vectors.to_sparse().data, d, np.zeros(d)))


type Scorer = LinearScorer | FactoredScorer | KernelScorer


@dataclass(frozen=True, eq=False)
class OutputView:
    """One binary problem's score function within a multiclass scorer, whose arrays it shares."""

    parent: Scorer
    output: int
