"""Operations that numba lacks: bit casts, narrowing casts, prefetching and direct BLAS calls."""

from functools import cache
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

BLAS_SYMBOL_PREFIX = "svmsolve_blas_"
BLAS_ROUTINES = {"cython_blas": ("sgemm", "dgemm", "dsyrk", "dtrsv", "dtrsm"), "cython_lapack": ("dpotrf",)}

# BLAS's one-letter options.
TRANSPOSE = ord("T")
NO_TRANSPOSE = NON_UNIT = ord("N")
LOWER = ord("L")
RIGHT = ord("R")

# BLAS takes every argument by reference, and may use 32-bit or 64-bit integers. numba supports only
# little-endian processors, where a pointer to a small int64 is valid for both, and for a character.
BLAS_INTEGER = numba.int64


def _to_float_bits(typing: Any, value: Any) -> Any:
    """Reinterpret a float as an integer. This preserves the order of nonnegative floats."""
    target = numba.int32 if value == numba.float32 else numba.int64

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return target(value), generate_ir


def _cast_like(typing: Any, prototype: Any, value: Any) -> Any:
    """Cast `value` to the type or dtype of `prototype`. numba would otherwise promote to 64 bits."""
    target = getattr(prototype, "dtype", prototype)

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[1], value, target)

    return target(prototype, value), generate_ir


def _prefetch_element(typing: Any, array: Any, index: Any) -> Any:
    """Prefetch an array element. An index out of bounds is harmless."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(start, [arguments[1]]), cgutils.voidptr_t)
        integer = cgutils.int32_t
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, integer, integer, integer])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], function_type)
        read_access = integer(0)
        max_locality = integer(3)
        data_cache = integer(1)
        builder.call(function, [address, read_access, max_locality, data_cache])

    return numba.void(array, index), generate_ir


@cache
def link_blas() -> None:
    """Define the routines by name, since an embedded address would make their callers uncacheable.

    This imports scipy.linalg, so it waits until code that calls a routine is compiled or loaded.
    """
    for module, routines in BLAS_ROUTINES.items():
        for routine in routines:
            address = get_cython_function_address(f"scipy.linalg.{module}", routine)
            binding.add_symbol(BLAS_SYMBOL_PREFIX + routine, address)


def _build_blas_argument(context: Any, builder: Any, value: Any, value_type: Any, precision: Any) -> Any:
    """Return a pointer to an array's first element, or to a stack copy of a scalar."""
    if isinstance(value_type, numba.types.Array):
        address = context.make_array(value_type)(context, builder, value).data
    else:
        target_type = precision if isinstance(value_type, numba.types.Float) else BLAS_INTEGER
        address = cgutils.alloca_once_value(builder, context.cast(builder, value, value_type, target_type))
    return builder.bitcast(address, cgutils.voidptr_t)


def _create_blas_call(routine: str) -> Any:
    """Wrap a Fortran routine. It takes its arguments as one tuple, whose arrays select the precision."""

    def call_routine(typing: Any, types: Any) -> Any:
        precision = next(item.dtype for item in types if isinstance(item, numba.types.Array))
        prefix = "s" if precision == numba.float32 else "d"

        def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = cgutils.unpack_tuple(builder, arguments[0])
            addresses = [
                _build_blas_argument(context, builder, value, value_type, precision)
                for value, value_type in zip(values, types, strict=True)
            ]
            function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(addresses))
            link_blas()
            name = BLAS_SYMBOL_PREFIX + prefix + routine
            builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), addresses)

        return numba.void(types), generate_ir

    return intrinsic(call_routine)


to_float_bits = intrinsic(_to_float_bits)
cast_like = intrinsic(_cast_like)
prefetch = intrinsic(_prefetch_element)
gemm = _create_blas_call("gemm")
syrk = _create_blas_call("syrk")
trsv = _create_blas_call("trsv")
trsm = _create_blas_call("trsm")
potrf = _create_blas_call("potrf")
