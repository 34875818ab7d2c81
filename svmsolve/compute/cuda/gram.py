"""The kernel matrix of a training set on a GPU."""

import math
from copy import copy

import numpy as np

from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.cuda import runtime as cuda
from svmsolve.compute.cuda.clustering import SimilarityRanks
from svmsolve.compute.cuda.matrix import (
    DeviceMatrix,
    compute_centre,
    convert_to_float32,
    require_device_memory,
    upload_features,
)
from svmsolve.compute.kernel.gram import Gram
from svmsolve.compute.kernel.tile_loops import KernelFormula
from svmsolve.compute.kernel.tiles import VALUE_OVERHEAD, estimate_value_cost
from svmsolve.compute.matrix.rows import Rows
from svmsolve.compute.threads import split_range

BYTES_PER_CELL = 12  # a float64 copy of the rows for the certificate, and a float32 copy for the search
DEVICE_SPEEDUP = 100  # over the CPU that `Gram.cost` is measured on; only the order of magnitude matters
MIN_DEVICE_WORK = 1e9  # multiply-adds. An estimate of the least that repays the transfers and launches


def is_worth_offloading(value_count: float, rows: Rows) -> bool:
    """Whether this many kernel values of these rows are computed sooner on the GPU."""
    return value_count * estimate_value_cost(rows) >= MIN_DEVICE_WORK


class DeviceGram(Gram):
    """Its `Gram` methods take and return host arrays. `matrix` is for solvers that stay on the device."""

    def __init__(self, formula: KernelFormula, rows: Rows) -> None:
        self.runtime = runtime = cuda.get_runtime()
        self.cost = (VALUE_OVERHEAD + rows.d) / DEVICE_SPEEDUP
        self.row_ids = np.arange(rows.n)  # in the device arrays, which subsets share
        require_device_memory(runtime, rows, BYTES_PER_CELL)
        with runtime.activate():
            features = upload_features(runtime, formula, rows, compute_centre(formula, rows))
            self.matrix = DeviceMatrix(runtime, features, features)
            single = convert_to_float32(runtime, features)
            self._float32_matrix = DeviceMatrix(runtime, single, single)
            runtime.synchronize()
        self.workspace_bytes = runtime.get_workspace_bytes()
        self.similarity_ranks = SimilarityRanks(runtime, features.values, self.workspace_bytes)

    def compute_block(self, sources: Indices, targets: Indices, out: Array | None = None) -> Array:
        block = np.empty((len(sources), len(targets)), self.dtype) if out is None else out
        if not len(sources) or not len(targets):
            return block
        matrix = self.matrix
        tile_count = math.ceil(len(sources) * len(targets) * self.dtype.itemsize / self.workspace_bytes)
        with self.runtime.activate():
            columns = matrix.upload_index(self.row_ids[targets][None])
            for start, stop in split_range(len(sources), tile_count):
                tile = matrix.compute_blocks(
                    matrix.upload_index(self.row_ids[sources[None, start:stop]]), columns
                )
                block[start:stop, : len(targets)] = self.runtime.to_host(tile[0])
        return block

    def compute_product(self, sources: Indices, coef: Floats, targets: Indices) -> Floats:
        if not len(sources) or not len(targets):
            return np.zeros(len(targets))
        with self.runtime.activate():
            return self.matrix.multiply_vector(
                self.row_ids[targets], self.row_ids[sources], coef, self.workspace_bytes
            )

    def to_float32(self) -> "DeviceGram":
        single_precision = copy(self)
        single_precision.matrix = self._float32_matrix
        single_precision.dtype = single_precision.matrix.dtype
        return single_precision

    def take_subset(self, index: Indices) -> "DeviceGram":
        subset = copy(self)
        subset.row_ids = self.row_ids[index]
        return subset

    def should_precompute(self, n: int, *, repeated: bool) -> bool:
        return False
