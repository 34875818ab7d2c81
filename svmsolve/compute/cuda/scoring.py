"""The decision values of a kernel model on a GPU, in float64."""

import math

import numpy as np

from svmsolve.compute.arrays import Floats, Indices
from svmsolve.compute.cuda import runtime as cuda
from svmsolve.compute.cuda.matrix import (
    DeviceMatrix,
    compute_centre,
    get_padded_width,
    require_device_memory,
    upload_features,
)
from svmsolve.compute.kernel.tile_loops import KernelFormula
from svmsolve.compute.matrix.rows import Rows
from svmsolve.compute.threads import split_range

MAX_CHUNK_ROWS = 16_384  # enough tiles for every multiprocessor
MAX_TILE_BYTES = 2**28  # of kernel values, on each thread


class DeviceExpansion:
    """Σ coef_j K(x_j, x) over the support vectors x_j. `KernelScorer` describes the groups and outputs."""

    def __init__(
        self, formula: KernelFormula, vectors: Rows, coef: Floats, starts: Indices, outputs: Indices
    ) -> None:
        self._runtime = runtime = cuda.get_runtime()
        self._formula = formula
        self._centre = compute_centre(formula, vectors)
        self._coef = coef
        self._starts = starts.tolist()
        self._output_count = int(outputs.max()) + 1
        require_device_memory(runtime, vectors, 8)
        with runtime.activate():
            self._vectors = upload_features(runtime, formula, vectors, self._centre)
            self._device_coef = runtime.to_device(coef)
            self._outputs = runtime.to_device(outputs)
            runtime.synchronize()
        self._tile_bytes = min(MAX_TILE_BYTES, runtime.get_workspace_bytes() // 2)
        row_bytes = 8 * (get_padded_width(vectors) + self._output_count)
        self.chunk_row_count = max(1, min(MAX_CHUNK_ROWS, self._tile_bytes // 4 // row_bytes))

    def compute_decision_values(self, rows: Rows) -> Floats:
        """Rows by outputs, without the intercepts, for up to `chunk_row_count` rows."""
        runtime = self._runtime
        xp = runtime.xp
        with runtime.activate():
            features = upload_features(runtime, self._formula, rows, self._centre)
            matrix = DeviceMatrix(runtime, features, self._vectors)
            if self._output_count == 1:
                every_vector = np.arange(len(self._coef))
                return matrix.multiply_vector(
                    np.arange(rows.n), every_vector, self._coef[:, 0], self._tile_bytes
                )[:, None]
            row_index = xp.arange(rows.n, dtype=np.int32)[None]
            vector_index = xp.arange(len(self._coef), dtype=np.int32)[None]
            sums = xp.zeros((self._output_count, rows.n))
            for group, first in enumerate(self._starts[:-1]):
                count = self._starts[group + 1] - first
                if not count:
                    continue
                for start, stop in split_range(count, math.ceil(8 * count * rows.n / self._tile_bytes)):
                    members = slice(first + start, first + stop)
                    values = matrix.compute_blocks(row_index, vector_index[:, members])[0]
                    sums[self._outputs[group]] += (values @ self._device_coef[members]).T
            return runtime.to_host(xp.ascontiguousarray(sums.T))
