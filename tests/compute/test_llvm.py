"""SIMD arithmetic, exp2, casts and BLAS calls, against NumPy."""

import ctypes
import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from llvmlite import binding
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import ThreadpoolController

from svmsolve.compute.llvm import intrinsics
from svmsolve.compute.llvm.intrinsics import NO_TRANSPOSE, cast_like, to_float_bits
from svmsolve.compute.llvm.simd import (
    add,
    broadcast,
    compute_exp2_in_place,
    count_lanes,
    divide,
    load,
    maximum,
    multiply,
    store,
    subtract,
)

parametrize_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])
MIN_EXPONENT = {np.float32: -60, np.float64: -900}


def compute_exp2(x, dtype):
    values = np.resize(np.asarray(x, dtype), -(-len(x) // 64) * 64)
    compute_exp2_in_place(values)
    return values[: len(x)]


@parametrize_dtype
def test_exp2_error_is_within_three_epsilons(dtype):
    rng = np.random.default_rng(0)
    halves = np.arange(MIN_EXPONENT[dtype], 60, dtype=dtype) + dtype(0.5)  # rounding boundaries
    x = np.concatenate(
        [
            rng.uniform(MIN_EXPONENT[dtype], 60, 200_000),
            rng.uniform(-1, 1, 200_000),
            -np.logspace(-30, 0, 1000),
            halves,
            np.nextafter(halves, dtype(np.inf)),
            np.nextafter(halves, dtype(-np.inf)),
        ]
    ).astype(dtype)
    error = compute_exp2(x, dtype) / np.exp2(x.astype(np.longdouble)) - 1
    assert abs(error).max() <= 3 * np.finfo(dtype).eps


@parametrize_dtype
def test_exp2_is_exact_for_integers(dtype):
    exponents = np.arange(MIN_EXPONENT[dtype], 61)
    assert_array_equal(compute_exp2(exponents, dtype), np.ldexp(1.0, exponents))


@parametrize_dtype
def test_exp2_clamps_low_exponents_to_normal_number(dtype):
    assert_array_equal(compute_exp2([-1e3, -1e30, -np.inf], dtype), 2.0 ** MIN_EXPONENT[dtype])


FAULTY_EXP2_SCRIPT = """
import svmsolve
from svmsolve.compute.llvm import simd

original = simd._compute_exp2_coefficients
simd._compute_exp2_coefficients = lambda degree: [*original(degree)[:-1], 1.01 * original(degree)[-1]]
svmsolve.solve([[0.0], [1.0]], [0, 1], kernel="rbf")
"""


def test_faulty_exp2_fails_first_kernel_solve(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}  # keeps faulty code out of the real cache
    command = [sys.executable, "-c", FAULTY_EXP2_SCRIPT]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    assert "exponential differs from NumPy's" in child.stderr


@numba.njit
def run_simd_operations(a, b, out):
    x = load(a, 3)  # unaligned
    y = load(b, 3)
    width = count_lanes(a)
    store(out, 0, add(x, y))
    store(out, width, subtract(2, y))
    store(out, 2 * width, multiply(x, 0.5))
    store(out, 3 * width, divide(x, y))
    store(out, 4 * width, maximum(x, y))
    store(out, 5 * width, broadcast(a, 0.1))
    store(out, 6 * width, 7)


@parametrize_dtype
def test_simd_arithmetic_matches_numpy_exactly(dtype):
    width = 256 // np.dtype(dtype).itemsize
    a, b = np.random.default_rng(0).normal(size=(2, width + 3)).astype(dtype)
    out = np.zeros((8, width), dtype)
    run_simd_operations(a, b, out)
    x, y = a[3:], b[3:]
    expected = [x + y, 2 - y, x / 2, x / y, np.maximum(x, y), dtype(0.1), 7, 0]
    assert_array_equal(out, np.broadcast_arrays(*expected))


@numba.njit
def run_casts(values):
    return to_float_bits(values[0]), cast_like(values, 0.1)


@parametrize_dtype
def test_bit_cast_and_narrowing_cast(dtype):
    values = np.array([-1.7], dtype)
    assert run_casts(values) == (values.view(f"i{values.itemsize}")[0], dtype(0.1))


def test_blas_calls_support_64_bit_integers():
    """NumPy's wheels ship such a library."""
    name = "scipy_dgemm_64_"
    libraries = [
        library.dynlib for library in ThreadpoolController().lib_controllers if hasattr(library.dynlib, name)
    ]
    if not libraries:
        pytest.skip("no BLAS with 64-bit integers is loaded")
    binding.add_symbol(
        f"{intrinsics.BLAS_SYMBOL_PREFIX}dgemm64",
        ctypes.cast(getattr(libraries[0], name), ctypes.c_void_p).value,
    )
    gemm = intrinsics._create_blas_call("gemm64")

    @numba.njit
    def multiply_matrices(A, B, out):
        n, k = A.shape
        m = B.shape[1]
        gemm((NO_TRANSPOSE, NO_TRANSPOSE, m, n, k, 1.0, B, m, A, k, 0.0, out, m))

    rng = np.random.default_rng(0)
    A = rng.normal(size=(5, 7))
    B = rng.normal(size=(7, 3))
    out = np.zeros((5, 3))
    multiply_matrices(A, B, out)
    assert_allclose(out, A @ B, atol=1e-13)
