"""Feature vectors in GPU memory, and the kernel matrix between two sets of them."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from svmsolve.compute.arrays import Floats, Indices
from svmsolve.compute.cuda.runtime import DeviceArray, Runtime
from svmsolve.compute.kernel import tile_loops
from svmsolve.compute.kernel.tile_loops import LAPLACIAN, RBF, KernelFormula
from svmsolve.compute.matrix.rows import Rows
from svmsolve.compute.threads import map_in_threads, split_range
from svmsolve.errors import TooLargeError

SOURCE = Path(__file__).with_name("kernel_values.cu")
# The next three are fixed by that file.
TILE_SIZE = 128
THREAD_COUNT = 256
COLUMN_MULTIPLE = 16  # the features of one tensor core instruction

MIN_TENSOR_CAPABILITY = {4: 80, 8: 90}  # by the size of a value; older GPUs lack the mma instruction
CHUNK_CELLS = 2**22  # uploaded or converted at a time, which bounds the temporary arrays
GROUP_SIZE = 4096  # columns that are summed in the working precision, before the sum moves to float64
MAX_SCALED_FEATURE = 2.0**14  # float16 ends at 65,504, and the low part of a much smaller value underflows
MIN_FEATURE_SIZE = 1e-150  # keeps the scale finite
MAX_FLOAT32_GAMMA = 1e30  # any larger value gives the same kernel values, and could overflow


class DeviceFeatures(NamedTuple):
    """Dense rows, padded with zeros to a multiple of COLUMN_MULTIPLE columns."""

    values: DeviceArray
    norms: DeviceArray  # γ‖x‖² for RBF, and otherwise 0
    formula: KernelFormula  # for these values. The exponent of a distance kernel is to base 2


def get_padded_width(rows: Rows) -> int:
    return math.ceil(rows.d / COLUMN_MULTIPLE) * COLUMN_MULTIPLE


def require_device_memory(runtime: Runtime, rows: Rows, bytes_per_cell: int) -> None:
    needed_bytes = rows.n * get_padded_width(rows) * bytes_per_cell
    free_bytes = runtime.get_free_bytes()
    if needed_bytes > free_bytes:
        storage = ", since sparse rows are stored dense there" if rows.is_sparse else ""
        raise TooLargeError(
            f"device='cuda' needs {needed_bytes / 1e6:,.0f} MB of GPU memory for {rows.n:,} rows of "
            f"{rows.d:,} features{storage}, and {free_bytes / 1e6:,.0f} MB is free; pass device='cpu'"
        )


def compute_centre(formula: KernelFormula, rows: Rows) -> Floats:
    """The point to subtract from every row. Only a distance kernel is invariant to that."""
    return rows.take_sample().to_centered().center if formula.kind in (RBF, LAPLACIAN) else np.zeros(rows.d)


def upload_features(runtime: Runtime, formula: KernelFormula, rows: Rows, center: Floats) -> DeviceFeatures:
    """Uncentred `rows`, minus `centre`, in float64."""
    xp = runtime.xp
    if formula.kind in (RBF, LAPLACIAN):
        formula = formula._replace(gamma=formula.gamma * tile_loops.LOG2_E)
    values = xp.zeros((rows.n, get_padded_width(rows)))
    norms = xp.zeros(rows.n)
    device_centre = runtime.to_device(center)
    runtime.synchronize()

    def upload_chunk(span: tuple[int, int]) -> None:
        start, stop = span
        with runtime.activate():
            chunk = values[start:stop, : rows.d]
            if rows.is_sparse:
                entries = rows.take(np.arange(start, stop)).to_matrix().tocoo()
                cells = runtime.to_device(entries.row), runtime.to_device(entries.col)
                chunk[cells] = runtime.to_device(entries.data)
            else:
                chunk[...] = runtime.to_device(rows.values[start:stop])
            chunk -= device_centre
            if formula.kind == RBF:
                norms[start:stop] = formula.gamma * (chunk * chunk).sum(axis=1)
            runtime.synchronize()

    map_in_threads(upload_chunk, _split_rows(values))
    return DeviceFeatures(values, norms, formula)


def convert_to_float32(runtime: Runtime, features: DeviceFeatures) -> DeviceFeatures:
    """A copy that is scaled by a power of two. For tensor cores, each value is split into two float16."""
    xp = runtime.xp
    formula = features.formula
    max_feature = max(float(features.values.max()), -float(features.values.min()), MIN_FEATURE_SIZE)
    scale = math.ldexp(MAX_SCALED_FEATURE, -math.frexp(max_feature)[1])
    values = xp.empty(features.values.shape, np.float32)
    for start, stop in _split_rows(values):
        chunk = scale * features.values[start:stop]
        if uses_tensor_cores(runtime, formula, values.dtype):
            chunk = chunk.reshape(-1, 4)
            high = chunk.astype(np.float16)
            parts = xp.concatenate([high, (chunk - high).astype(np.float16)], axis=1)
            chunk = parts.view(np.float32).reshape(stop - start, -1)
        values[start:stop] = chunk
    gamma = formula.gamma / scale if formula.kind == LAPLACIAN else formula.gamma / scale / scale
    norms = xp.minimum(features.norms, np.finfo(np.float32).max).astype(np.float32)
    return DeviceFeatures(values, norms, formula._replace(gamma=min(gamma, MAX_FLOAT32_GAMMA)))


def uses_tensor_cores(runtime: Runtime, formula: KernelFormula, dtype: np.dtype[Any]) -> bool:
    return formula.kind != LAPLACIAN and runtime.compute_capability >= MIN_TENSOR_CAPABILITY[dtype.itemsize]


def _split_rows(values: DeviceArray) -> list[tuple[int, int]]:
    return split_range(len(values), math.ceil(values.size / CHUNK_CELLS))


class DeviceMatrix:
    """K(row, column), computed on demand. Call its methods inside `runtime.activate()`."""

    def __init__(self, runtime: Runtime, rows: DeviceFeatures, columns: DeviceFeatures) -> None:
        self.runtime = runtime
        self.dtype: np.dtype[Any] = rows.values.dtype
        formula = rows.formula
        is_single = self.dtype == np.float32
        macros: dict[str, str | int] = {
            "REAL": "float" if is_single else "double",
            "KERNEL_KIND": formula.kind,
            "USE_TENSOR_CORES": int(uses_tensor_cores(runtime, formula, self.dtype)),
        }
        self._compute_blocks = runtime.load_function(SOURCE, "compute_blocks", **macros)
        self._compute_products = runtime.load_function(SOURCE, "compute_products", **macros)
        # If one norm is under a quarter of the trusted exponent, then either the other is under the whole of
        # it, or the two rows are so far apart that their kernel value is negligible.
        max_norm = (tile_loops.TRUSTED_EXPONENT_32 if is_single else tile_loops.TRUSTED_EXPONENT_64) / 4
        vector_count = rows.values.shape[1] * self.dtype.itemsize // 16
        self._operands = (
            *(rows.values, rows.norms, columns.values, columns.norms),
            *(float(formula.gamma), float(formula.coef0), int(formula.degree), max_norm, vector_count),
        )

    def upload_index(self, index: Indices) -> DeviceArray:
        return self.runtime.to_device(index.astype(np.int32))

    def compute_blocks(self, row_index: DeviceArray, column_index: DeviceArray) -> DeviceArray:
        """K[row_index[z]][:, column_index[z]] for each z."""
        block_count, row_count = row_index.shape
        column_count = column_index.shape[1]
        blocks = self.runtime.xp.empty((block_count, row_count, column_count), self.dtype)
        tile_count = math.ceil(row_count / TILE_SIZE) * math.ceil(column_count / TILE_SIZE)
        arguments = (*self._operands, row_index, row_count, column_index, column_count, blocks)
        self._compute_blocks((tile_count, block_count), (THREAD_COUNT,), arguments)
        return blocks

    def compute_products(
        self, row_index: DeviceArray, column_index: DeviceArray, coef: DeviceArray, counts: DeviceArray
    ) -> DeviceArray:
        """K[row_index][:, column_index[g]] @ coef[g] for each group g, over its first counts[g] columns."""
        row_count = len(row_index)
        group_count, group_size = coef.shape
        products = self.runtime.xp.empty((group_count, row_count), self.dtype)
        arguments = (row_index, row_count, column_index, coef, counts, group_count, group_size, products)
        grid = (math.ceil(row_count / TILE_SIZE) * group_count,)
        self._compute_products(grid, (THREAD_COUNT,), (*self._operands, *arguments))
        return products

    def multiply_vector(
        self, row_index: Indices, column_index: Indices, coef: Floats, max_bytes: int
    ) -> Floats:
        """K[row_index][:, column_index] @ coef, from and to host arrays, in tiles of up to `max_bytes`."""
        runtime = self.runtime
        starts = np.arange(0, len(coef), GROUP_SIZE)
        counts = self.upload_index(np.minimum(len(coef) - starts, GROUP_SIZE))
        shape = len(starts), GROUP_SIZE
        columns = self.upload_index(np.resize(column_index, shape))
        factors = runtime.to_device(np.resize(coef.astype(self.dtype), shape))
        product = np.empty(len(row_index))
        tile_count = math.ceil(len(row_index) * len(starts) * self.dtype.itemsize / max_bytes)
        for start, stop in split_range(len(row_index), tile_count):
            groups = self.compute_products(self.upload_index(row_index[start:stop]), columns, factors, counts)
            product[start:stop] = runtime.to_host(groups.sum(axis=0, dtype=np.float64))
        return product
