"""A numba type for a 256-byte SIMD vector of floats, with arithmetic and a vectorized exp2.

numba vectorizes one loop at a time, and passes results between loops through memory. With this type a kernel
value stays in registers from its dot product through the exponential to its sum. LLVM splits the vector into
the processor's native registers. Scalar operands are broadcast to all lanes.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model
from numpy.polynomial import Chebyshev, Polynomial

from svmsolve.compute.arrays import Array
from svmsolve.compute.jit import compiled

VECTOR_BYTES = 256  # 4 AVX-512 or 8 AVX2 registers: enough independent sums to hide the latency
FLOAT64_LANES = VECTOR_BYTES // 8
CACHE_LINE_BYTES = 64
# Allows fused multiply-add. An explicit flag also stops numba from adding its own, under which LLVM could
# simplify (x + c) − c to x. exp2 rounds x with that expression.
FMA_FLAGS = ("contract",)

MAX_EXPONENT = 60  # the largest valid argument of exp2
TAYLOR_TERMS = 20  # the next term is far below float64 epsilon
CHECK_POINT_COUNT = 256  # a multiple of the lane count in both precisions


class SimdVector(numba.types.Type):  # type: ignore[misc]
    """A vector of VECTOR_BYTES bytes of float32 or float64 lanes."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.count = 8 * VECTOR_BYTES // dtype.bitwidth
        super().__init__(f"SimdVector({dtype})")


class _SimdVectorModel(models.PrimitiveModel):  # type: ignore[misc]
    """Represents a SimdVector as an LLVM vector."""

    def __init__(self, manager: Any, simd_type: SimdVector) -> None:
        element = manager.lookup(simd_type.dtype).get_value_type()
        super().__init__(manager, simd_type, ir.VectorType(element, simd_type.count))


register_model(SimdVector)(_SimdVectorModel)


def round_up_to_lanes(count: int) -> int:
    return math.ceil(count / FLOAT64_LANES) * FLOAT64_LANES


def _to_vector(context: Any, builder: Any, value: Any, value_type: Any, simd_type: SimdVector) -> Any:
    """Return a vector unchanged, or broadcast a scalar."""
    if value_type == simd_type:
        return value
    scalar = context.cast(builder, value, value_type, simd_type.dtype)
    zeros = context.get_value_type(simd_type)(None)
    scalar_vector = builder.insert_element(zeros, scalar, cgutils.int32_t(0))
    zero_mask = ir.VectorType(cgutils.int32_t, simd_type.count)(None)
    return builder.shuffle_vector(scalar_vector, zeros, zero_mask)


def _get_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    start = context.make_array(array_type)(context, builder, array).data
    vector_type = context.get_value_type(SimdVector(array_type.dtype))
    return builder.bitcast(builder.gep(start, [offset]), vector_type.as_pointer())


def _load_vector(typing: Any, array_type: Any, offset_type: Any) -> Any:
    """load(array, offset): the vector at this flat element offset, without a bounds check."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, offset = arguments
        return builder.load(_get_vector_pointer(context, builder, array_type, array, offset), align=1)

    return SimdVector(array_type.dtype)(array_type, numba.intp), generate_ir


def _store_vector(typing: Any, array_type: Any, offset_type: Any, value_type: Any) -> Any:
    """store(array, offset, value): the inverse of `load`."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, offset, value = arguments
        vector = _to_vector(context, builder, value, value_type, SimdVector(array_type.dtype))
        builder.store(vector, _get_vector_pointer(context, builder, array_type, array, offset), align=1)

    return numba.void(array_type, numba.intp, value_type), generate_ir


def _broadcast_scalar(typing: Any, array_type: Any, value_type: Any) -> Any:
    """broadcast(array, value): `value` in every lane, in the array's dtype."""
    simd_type = SimdVector(array_type.dtype)

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _, value = arguments
        return _to_vector(context, builder, value, value_type, simd_type)

    return simd_type(array_type, value_type), generate_ir


def _count_lanes(typing: Any, array_type: Any) -> Any:
    """count_lanes(array): the lanes in a vector of the array's dtype. Unlike `itemsize`, a constant."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(numba.intp, SimdVector(array_type.dtype).count)

    return numba.intp(array_type), generate_ir


def _sum_lanes(typing: Any, simd_type: Any) -> Any:
    """sum_lanes(vector): the horizontal sum, by pairwise reduction."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = arguments[0]
        while vector.type.count > 1:
            half = vector.type.count // 2
            mask_type = ir.VectorType(cgutils.int32_t, half)
            first = builder.shuffle_vector(vector, vector, mask_type(list(range(half))))
            second = builder.shuffle_vector(vector, vector, mask_type(list(range(half, 2 * half))))
            vector = builder.fadd(first, second, flags=FMA_FLAGS)
        return builder.extract_element(vector, cgutils.int32_t(0))

    return simd_type.dtype(simd_type), generate_ir


def _create_binary_operation(build: Callable[[Any, Any, Any], Any]) -> Any:
    """Create an operation on two vectors, or on a vector and a scalar in either order."""

    def apply_operation(typing: Any, left_type: Any, right_type: Any) -> Any:
        simd_type = left_type if isinstance(left_type, SimdVector) else right_type

        def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            left = _to_vector(context, builder, arguments[0], left_type, simd_type)
            right = _to_vector(context, builder, arguments[1], right_type, simd_type)
            return build(builder, left, right)

        return simd_type(left_type, right_type), generate_ir

    return intrinsic(apply_operation)


def _build_maximum(builder: Any, a: Any, b: Any) -> Any:
    """The elementwise maximum of a and b; b where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


load = intrinsic(_load_vector)
store = intrinsic(_store_vector)
count_lanes = intrinsic(_count_lanes)
sum_lanes = intrinsic(_sum_lanes)
broadcast = intrinsic(_broadcast_scalar)
add = _create_binary_operation(lambda builder, a, b: builder.fadd(a, b, flags=FMA_FLAGS))
subtract = _create_binary_operation(lambda builder, a, b: builder.fsub(a, b, flags=FMA_FLAGS))
multiply = _create_binary_operation(lambda builder, a, b: builder.fmul(a, b, flags=FMA_FLAGS))
divide = _create_binary_operation(lambda builder, a, b: builder.fdiv(a, b))
maximum = _create_binary_operation(_build_maximum)


class Exp2Precision(NamedTuple):
    degree: int  # of the polynomial
    min_exponent: int  # arguments are clamped to this, so that products of values are never slow subnormals
    tolerance: float  # the relative error at this degree, with a small margin


EXP2_PRECISIONS = {
    32: Exp2Precision(degree=5, min_exponent=-60, tolerance=4e-7),
    64: Exp2Precision(degree=11, min_exponent=-900, tolerance=1e-15),
}


@cache
def _compute_exp2_coefficients(degree: int) -> list[float]:
    """Approximate 2^r on [−½, ½]. Coefficients are in ascending order; the first is 1, so 2⁰ is exact."""
    taylor = [math.log(2) ** k / math.factorial(k) for k in range(TAYLOR_TERMS)]
    # 2^r = 1 + r·q(r). Truncating the Chebyshev series of q gives a near-minimax error.
    q = Polynomial(taylor[1:]).convert(domain=[-0.5, 0.5], kind=Chebyshev).truncate(degree)
    return [1.0, *q.convert(kind=Polynomial).coef]


def _compute_exp2(typing: Any, simd_type: Any) -> Any:
    """exp2(x) = 2^n · 2^r, for an integer n and r in [−½, ½]. The C library's version is scalar."""
    precision = EXP2_PRECISIONS[simd_type.dtype.bitwidth]
    float_info = np.finfo(np.float32 if simd_type.dtype == numba.float32 else np.float64)
    exponent_bias = float_info.maxexp - 1

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        float_type = arguments[0].type
        integer_type = ir.VectorType(ir.IntType(float_info.bits), simd_type.count)

        def build_constant(number: float) -> Any:
            return float_type([float_type.element(float(number))] * simd_type.count)

        x = _build_maximum(builder, arguments[0], build_constant(precision.min_exponent))

        # Floats of this magnitude are integers, so adding it rounds x to n. The low bits of the sum are then
        # n + exponent_bias, and shifting them into the exponent field gives the float 2^n.
        rounding_constant = build_constant(1.5 * 2**float_info.nmant + exponent_bias)
        rounded = builder.fadd(x, rounding_constant, flags=FMA_FLAGS)
        shift = integer_type([integer_type.element(float_info.nmant)] * simd_type.count)
        two_to_n = builder.bitcast(builder.shl(builder.bitcast(rounded, integer_type), shift), float_type)

        n = builder.fsub(rounded, rounding_constant, flags=FMA_FLAGS)
        r = builder.fsub(x, n, flags=FMA_FLAGS)
        *coefficients, leading_coefficient = _compute_exp2_coefficients(precision.degree)
        two_to_r = build_constant(leading_coefficient)
        for coefficient in reversed(coefficients):  # Horner's rule
            product = builder.fmul(two_to_r, r, flags=FMA_FLAGS)
            two_to_r = builder.fadd(product, build_constant(coefficient), flags=FMA_FLAGS)
        return builder.fmul(two_to_r, two_to_n)

    return simd_type(simd_type), generate_ir


exp2 = intrinsic(_compute_exp2)


@compiled
def compute_exp2_in_place(values: Array) -> None:
    """`len(values)` must be a multiple of the lane count."""
    for start in range(0, len(values), count_lanes(values)):
        store(values, start, exp2(load(values, start)))


@cache
def check_exp2(dtype: np.dtype[Any]) -> None:
    """Compare `exp2` with NumPy's, once per process.

    The certificate uses the same kernel values as the solution, so it cannot detect incorrect ones.
    """
    precision = EXP2_PRECISIONS[8 * dtype.itemsize]
    values = np.linspace(precision.min_exponent, MAX_EXPONENT, CHECK_POINT_COUNT, dtype=dtype)
    expected = np.exp2(values, dtype=np.float64)
    compute_exp2_in_place(values)
    error = np.max(abs(values / expected - 1))
    if not error <= precision.tolerance:
        raise RuntimeError(
            f"the compiled {dtype} exponential differs from NumPy's by a relative error of {error:.1e}, "
            f"so kernel values would be incorrect; reinstall svmsolve, or replace numba {numba.__version__}"
        )
