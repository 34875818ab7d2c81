"""The compiled loop that computes kernel values K(source, target) by tiles, in float32 or float64.

A few target rows are packed into a *panel*, one target per SIMD lane. The source rows are then streamed
against the panel, and each gives one vector of values. The products x·z are computed in one of two ways:

- For dense rows, dense_products.py or BLAS multiplies many sources by the panel. The result is the *tile*.
- For narrow or sparse rows, the panel has a *slot* for each column that its targets use, which holds that
  column's value for every target. x·z is then a weighted sum of slots, one per entry of x.
"""

import math
from typing import Any, NamedTuple

from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.jit import compiled, inlined, numba_inlined
from svmsolve.compute.kernel.dense_products import load_columns, multiply_panel
from svmsolve.compute.llvm.intrinsics import NO_TRANSPOSE, TRANSPOSE, gemm, prefetch
from svmsolve.compute.llvm.simd import (
    CACHE_LINE_BYTES,
    MAX_EXPONENT,
    VECTOR_BYTES,
    add,
    broadcast,
    count_lanes,
    divide,
    exp2,
    load,
    maximum,
    multiply,
    store,
    subtract,
    sum_lanes,
)
from svmsolve.compute.matrix.row_loops import RowData, get_entry, get_row_range, get_stored_entry, unsigned
from svmsolve.compute.parallel import Part, parallel_loop

LINEAR, POLYNOMIAL, SIGMOID, RBF, LAPLACIAN = range(5)

LOG2_E = math.log2(math.e)  # all exponents are base 2
PREFETCH_DISTANCE = 6  # in sources; the rows of an output block are far apart in memory
LINES_PER_VECTOR = VECTOR_BYTES // CACHE_LINE_BYTES

# ‖x‖² + ‖z‖² − 2x·z suffers cancellation for rows far from the center. Above these exponents a value would be
# wrong in the 5th (float32) or 12th (float64) digit, so non-negligible distances are recomputed directly.
TRUSTED_EXPONENT_32 = 256.0
TRUSTED_EXPONENT_64 = 2048.0
NEGLIGIBLE_EXPONENT = -64.0  # a value below 2⁻⁶⁴ is negligible relative to K(x, x) = 1
# Conservative bounds on the cancellation error of an exponent, relative to its largest term.
MAX_ROUNDING_32 = 1e-5
MAX_ROUNDING_64 = 1e-13


class KernelFormula(NamedTuple):
    kind: int  # LINEAR, POLYNOMIAL, SIGMOID, RBF or LAPLACIAN
    gamma: float
    coef0: float
    degree: int


class SourceRows(NamedTuple):
    data: RowData
    rows: Indices  # source i is row rows[i] of `data`; summing slots requires rows[i] == i
    norms: Floats  # of each source
    packed: Array  # a dense copy of the sources, or empty to sum slots
    uses_blas: bool  # whether BLAS multiplies that copy


class TargetRows(NamedTuple):
    data: RowData
    rows: Indices  # target j is row rows[j] of `data`
    norms: Floats  # of each row of `data`


class Scratch(NamedTuple):
    """One thread's workspace, in the working precision. Its width is the number of targets in a panel."""

    panel: Array  # targets by columns for BLAS, and otherwise columns or slots by targets
    column_slots: Array  # slot 0 holds zeros, for the columns that no target uses
    slot_columns: Array
    tile: Array  # x·z of dense rows, sources by targets
    target_terms: Array  # each target's term of the exponent
    lane_buffer: Array  # for access to individual lanes
    sums: Array  # outputs by targets: partial sums not yet accumulated in float64


class ScratchPool(NamedTuple):
    """The memory of a `Scratch` for each thread. A thread initializes its own, on first use."""

    panels: Array
    column_slots: Array  # initially zero
    slot_columns: Array
    vectors: Array  # `target_terms`, `lane_buffer`, `sums` and `tile`, as consecutive rows
    is_initialized: Array


class SweepOutput(NamedTuple):
    """Either `block` is empty, or all other fields are. The last two are optional in both cases."""

    block: Array  # sources by targets
    coef: Array  # sources by outputs
    product: Floats  # outputs by targets, to which coef.T @ K is added
    target_coef: Array  # the target count must be a multiple of the lane count
    source_product: Floats  # parts by sources, to which K @ target_coef is added


@parallel_loop
def sweep_panels(
    part: Part,
    formula: KernelFormula,
    sources: SourceRows,
    targets: TargetRows,
    first_panel: int,
    batch_size: int,
    pool: ScratchPool,
    output: SweepOutput,
) -> None:
    """Evaluate all sources, `batch_size` at a time, against the panels `first_panel` + the part's range."""
    scratch = _get_scratch(pool, part.thread, len(output.product))
    panel = scratch.panel
    tile = scratch.tile
    width = tile.shape[1]
    lane_count = count_lanes(tile)
    uses_blas = sources.uses_blas
    is_dense = len(sources.packed) > 0
    scale = formula.gamma * LOG2_E
    # The exponent is −scale·(‖x‖² + ‖z‖² − 2x·z), or −scale·(‖z‖₁ + (‖x − z‖₁ − ‖z‖₁)) for the Laplacian.
    slope = broadcast(tile, -scale if formula.kind == LAPLACIAN else 2 * scale)
    trusted_exponent = TRUSTED_EXPONENT_32 if tile.itemsize == 4 else TRUSTED_EXPONENT_64
    slot_count = 0
    stop = min((first_panel + part.stop) * width, len(targets.rows))

    for first_target in range((first_panel + part.start) * width, stop, width):
        panel_rows = targets.rows[first_target : min(first_target + width, stop)]
        if uses_blas:
            load_rows(targets.data, panel_rows, panel)
        elif is_dense:
            load_columns(targets.data, panel_rows, panel)
        else:
            slot_count = _load_slots(
                targets.data, panel_rows, scratch.column_slots, scratch.slot_columns, slot_count, panel
            )
        for j in range(len(panel_rows)):
            scratch.target_terms[j] = -scale * targets.norms[panel_rows[j]]

        for first_source in range(0, len(sources.norms), batch_size):
            count = min(batch_size, len(sources.norms) - first_source)
            if uses_blas:
                _multiply_with_blas(sources.packed[first_source], count, panel, len(panel_rows), tile)
            elif is_dense:
                multiply_panel(sources.packed[first_source : first_source + count], panel, tile)
            for left in range(0, len(panel_rows), lane_count):
                active_lanes = min(lane_count, len(panel_rows) - left)
                for i in range(first_source, first_source + count):
                    if is_dense:
                        products = load(tile, (i - first_source) * width + left)
                    else:
                        products = _sum_slots(sources.data, i, formula.kind, scratch.column_slots, panel)

                    if formula.kind < RBF:
                        values = apply_product_kernel(formula, products, tile)
                    else:
                        scaled_norm = scale * sources.norms[unsigned(i)]
                        source_term = 0.0 if formula.kind == LAPLACIAN else scaled_norm
                        norm_terms = subtract(load(scratch.target_terms, left), source_term)
                        exponents = add(multiply(slope, products), norm_terms)
                        if scaled_norm > trusted_exponent:
                            store(scratch.lane_buffer, 0, exponents)
                            _recompute_exponents(
                                formula,
                                sources.data,
                                sources.rows[i],
                                scaled_norm,
                                targets.data,
                                panel_rows[left : left + active_lanes],
                                scratch.lane_buffer,
                            )
                            exponents = load(scratch.lane_buffer, 0)
                        values = exp2(exponents)

                    if len(output.block):
                        _store_values(
                            values, active_lanes, output.block, i, first_target + left, scratch.lane_buffer
                        )
                    if len(output.source_product):
                        weighted = multiply(load(output.target_coef, first_target + left), values)
                        output.source_product[unsigned(part.number), unsigned(i)] += sum_lanes(weighted)
                    for k in range(len(scratch.sums)):
                        offset = k * width + left
                        term = multiply(output.coef[unsigned(i), k], values)
                        store(scratch.sums, offset, add(load(scratch.sums, offset), term))
            _flush_sums(scratch.sums, len(panel_rows), output.product, first_target)
    _free_slots(scratch.column_slots, scratch.slot_columns, slot_count)


@numba_inlined
def _get_scratch(pool: ScratchPool, thread: int, output_count: int) -> Scratch:
    vectors = pool.vectors[thread]
    if not pool.is_initialized[thread]:
        pool.is_initialized[thread] = True
        vectors[:] = 0
        pool.panels[thread, 0] = 0  # slot 0
    return Scratch(
        pool.panels[thread],
        pool.column_slots[thread],
        pool.slot_columns[thread],
        vectors[2 + output_count :],
        vectors[0],
        vectors[1],
        vectors[2 : 2 + output_count],
    )


@compiled
def compute_norms(data: RowData, kind: int, out: Floats) -> None:
    """‖x‖₁ of each row for the Laplacian kernel, and ‖x‖² for the rest."""
    for i in range(len(out)):
        l1_norm = 0.0
        squared_norm = 0.0
        first, last = get_row_range(data, i)
        for k in range(first, last):
            _, value = get_entry(data, i, k)
            l1_norm += abs(value)
            squared_norm += value * value
        out[i] = l1_norm if kind == LAPLACIAN else squared_norm


@compiled
def convert_products_to_kernel(
    formula: KernelFormula, source_norms: Floats, target_norms: Floats, products: Floats
) -> None:
    """Convert x·z to K(x, z) in place, for any kernel but the Laplacian, with no check for cancellation.

    `products` is targets by sources, and the source count must be a multiple of the lane count.
    """
    scale = formula.gamma * LOG2_E
    for j in range(len(products)):
        row = products[j]
        for left in range(0, len(row), count_lanes(row)):
            inner = load(row, left)
            if formula.kind < RBF:
                values = apply_product_kernel(formula, inner, row)
            else:
                norm_sums = add(load(source_norms, left), target_norms[j])
                values = exp2(multiply(scale, subtract(multiply(2, inner), norm_sums)))
            store(row, left, values)


@parallel_loop
def pack_rows(part: Part, data: RowData, rows: Indices, out: Array) -> None:
    load_rows(data, rows[part.start : part.stop], out[part.start : part.stop])


@compiled
def load_rows(data: RowData, rows: Indices, out: Array) -> None:
    """Copy centered dense rows to `out`, in its dtype."""
    for j in range(len(rows)):
        out_row = out[j]
        first, last = get_row_range(data, rows[j])
        for k in range(first, last):
            column, value = get_entry(data, rows[j], k)
            out_row[column] = value


@inlined
def _multiply_with_blas(first_source: Array, sources: int, panel: Array, targets: int, tile: Array) -> None:
    """tile = sources @ targets.T, which is targets.T @ sources to the column-major BLAS."""
    d = panel.shape[1]
    width = tile.shape[1]
    gemm((TRANSPOSE, NO_TRANSPOSE, targets, sources, d, 1.0, panel, d, first_source, d, 0.0, tile, width))


@inlined
def _free_slots(column_slots: Array, slot_columns: Array, slot_count: int) -> None:
    for slot in range(1, slot_count + 1):
        column_slots[slot_columns[slot]] = 0


@numba_inlined
def _load_slots(
    data: RowData, rows: Indices, column_slots: Array, slot_columns: Array, slot_count: int, panel: Array
) -> int:
    """Free the used slots, fill new ones from `rows`, and return the new number of used slots."""
    _free_slots(column_slots, slot_columns, slot_count)
    slot_count = 0
    for lane in range(len(rows)):
        first, last = get_row_range(data, rows[lane])
        for k in range(first, last):
            column, value = get_entry(data, rows[lane], k)
            if column_slots[column] == 0:
                slot_count += 1
                column_slots[column] = slot_count
                slot_columns[slot_count] = column
                store(panel, slot_count * panel.shape[1], 0)
            panel[unsigned(column_slots[column]), lane] = value
    return slot_count


@inlined
def _sum_slots(data: RowData, i: int, kind: int, column_slots: Array, panel: Array) -> Any:
    """Return x·z, or ‖x − z‖₁ − ‖z‖₁ for the Laplacian, for each target z. Zeros of x add to neither."""
    lane_count = count_lanes(panel)
    total = broadcast(panel, 0)
    first, last = get_row_range(data, i)
    if kind == LAPLACIAN:
        for k in range(first, last):
            column, x = get_entry(data, i, k)
            z = load(panel, column_slots[column] * lane_count)
            distance = maximum(subtract(x, z), subtract(z, x))
            magnitude = maximum(z, subtract(0, z))
            total = add(total, subtract(distance, magnitude))
    else:
        for k in range(first, last):
            column, x = get_entry(data, i, k)
            z = load(panel, column_slots[column] * lane_count)
            total = add(total, multiply(x, z))
    return total


@inlined
def apply_product_kernel(formula: KernelFormula, products: Any, prototype: Array) -> Any:
    """Apply the linear, polynomial or sigmoid kernel to x·z, in the dtype of `prototype`."""
    if formula.kind == LINEAR:
        return products
    inner = add(multiply(formula.gamma, products), formula.coef0)
    if formula.kind == SIGMOID:
        # tanh u = (g − 1) / (g + 1), where g = e^2u is clamped in the range where tanh rounds to 1.
        exponential = exp2(subtract(0, maximum(multiply(-2 * LOG2_E, inner), -MAX_EXPONENT)))
        return divide(subtract(exponential, 1), add(exponential, 1))
    power = broadcast(prototype, 1)
    for _ in range(formula.degree):
        power = multiply(power, inner)
    return power


@numba_inlined
def _recompute_exponents(
    formula: KernelFormula,
    sources: RowData,
    i: int,
    scaled_norm: float,
    targets: RowData,
    rows: Indices,
    exponents: Array,
) -> None:
    """Recompute from x − z each exponent that is not negligible within its rounding error."""
    rounding = MAX_ROUNDING_32 if exponents.itemsize == 4 else MAX_ROUNDING_64
    end_column = unsigned(2**62)  # greater than any column index
    for lane in range(len(rows)):
        if exponents[lane] <= NEGLIGIBLE_EXPONENT - rounding * scaled_norm:
            continue
        # Merge the entries of both rows in column order.
        k, source_end = get_row_range(sources, i)
        m, target_end = get_row_range(targets, rows[lane])
        distance = 0.0
        while k < source_end or m < target_end:
            x_column, x = get_stored_entry(sources, i, k) if k < source_end else (end_column, 0.0)
            z_column, z = get_stored_entry(targets, rows[lane], m) if m < target_end else (end_column, 0.0)
            difference = 0.0
            if x_column <= z_column:
                difference += x
                k += unsigned(1)
            if z_column <= x_column:
                difference -= z
                m += unsigned(1)
            distance += abs(difference) if formula.kind == LAPLACIAN else difference * difference
        exponents[lane] = -formula.gamma * LOG2_E * distance


@numba_inlined
def _store_values(values: Any, count: int, block: Array, row: int, column: int, lane_buffer: Array) -> None:
    """block[row, column : column + count] = the first `count` lanes."""
    lane_count = count_lanes(block)
    if count == lane_count:
        offset = row * block.shape[1] + column
        prefetch_offset = offset + PREFETCH_DISTANCE * block.shape[1]
        for line in range(LINES_PER_VECTOR):
            prefetch(block, prefetch_offset + line * lane_count // LINES_PER_VECTOR)
        store(block, offset, values)
    else:
        store(lane_buffer, 0, values)
        for lane in range(count):
            block[row, column + lane] = lane_buffer[lane]


@numba_inlined
def _flush_sums(sums: Array, count: int, product: Floats, first_target: int) -> None:
    """Add `sums` to the float64 `product` and clear them, to limit float32 rounding error."""
    for k in range(len(sums)):
        partial_sums = sums[k]
        total = product[k][first_target:]
        for j in range(count):
            total[j] += partial_sums[j]
            partial_sums[j] = 0
