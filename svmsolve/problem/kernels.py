"""Kernel functions. Their names and parameters follow scikit-learn."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from svmsolve.compute.arrays import EPSILON, Array, Floats, Matrix, is_sparse_matrix
from svmsolve.compute.cuda import runtime as cuda
from svmsolve.compute.cuda.gram import DeviceGram, is_worth_offloading
from svmsolve.compute.kernel import tile_loops
from svmsolve.compute.kernel.gram import (
    CALLABLE_BLOCK_SIZE,
    CallableGram,
    Gram,
    LinearGram,
    PrecomputedGram,
    TiledGram,
)
from svmsolve.compute.kernel.tiles import (
    TileTargets,
    arrange_rows,
    convert_storage,
    estimate_value_cost,
)
from svmsolve.compute.matrix.rows import Rows
from svmsolve.errors import InputError
from svmsolve.problem import checks
from svmsolve.problem.validation import ItemRows

type KernelFunction = Callable[[Matrix, Matrix], Matrix]

FORMULAS = {
    "linear": tile_loops.LINEAR,
    "poly": tile_loops.POLYNOMIAL,
    "sigmoid": tile_loops.SIGMOID,
    "rbf": tile_loops.RBF,
    "laplacian": tile_loops.LAPLACIAN,
}
KERNELS = (*FORMULAS, "precomputed")
DEVICES = ("cpu", "cuda")
MAX_VALUE_EXPONENT = 150  # base 10; kernel values are squared and summed, and float64 overflows at 1e308
SYMMETRY_SAMPLE_ROWS = 32  # a matrix that is not a kernel matrix is asymmetric almost everywhere
SYMMETRY_TOLERANCE = 1e-5  # relative to the largest entry; above the rounding error of float32
CALLABLE_COST_FACTOR = 10  # the time of a callable kernel on matrices, relative to the built-in tiles
ITEM_COST = 1e5  # multiply-adds per kernel value of two items: a few microseconds of Python


@dataclass(frozen=True)
class Kernel:
    name: str = "linear"
    gamma: float = 1.0
    degree: int = 3
    coef0: float = 0.0
    function: KernelFunction | None = None
    is_unchecked: bool = False  # whether the expensive checks of a user-supplied kernel are skipped
    device: str = "cpu"  # where kernel values are computed; not stored in model files

    @property
    def formula(self) -> tile_loops.KernelFormula:
        return tile_loops.KernelFormula(FORMULAS[self.name], self.gamma, self.coef0, self.degree)

    @property
    def has_formula(self) -> bool:
        """Whether compiled code can compute its values."""
        return self.name in FORMULAS

    @property
    def is_distance_based(self) -> bool:
        return self.name in ("rbf", "laplacian")

    @property
    def is_indefinite(self) -> bool:
        """Whether its formula allows a matrix that is not positive semidefinite."""
        return self.has_formula and self.doubt is not None

    @property
    def doubt(self) -> str | None:
        """Why the kernel may not be positive semidefinite, as far as that is known without its values."""
        if self.is_unchecked:
            return f"the estimators do not check that a {self.name} kernel is positive semidefinite"
        if self.name == "sigmoid":
            return "the sigmoid kernel is not positive semidefinite"
        if self.name == "poly" and self.coef0 < 0:
            return "a polynomial kernel with coef0 < 0 need not be positive semidefinite"
        return None

    def build_tile_targets(self, rows: Rows) -> TileTargets:
        """Only the linear kernel's rows may be centered already."""
        return TileTargets(
            self.formula, rows if rows.center.any() else arrange_rows(rows, self.is_distance_based)
        )

    def uses_device(self, value_count: float, rows: Rows) -> bool:
        """Whether `value_count` kernel values are computed on the GPU. A linear model needs none."""
        is_supported = self.device == "cuda" and self.has_formula and self.name != "linear"
        return is_supported and is_worth_offloading(value_count, rows)

    def create_gram(self, rows: Rows, problem_size: float) -> Gram:
        """The kernel matrix of `rows`, on the best device for problems of `problem_size` rows."""
        return (
            DeviceGram(self.formula, rows)
            if self.uses_device(problem_size**2, rows)
            else self.create_cpu_gram(rows)
        )

    def create_cpu_gram(self, rows: Rows) -> Gram:
        if self.name == "precomputed":
            return PrecomputedGram(rows.to_dense() if rows.is_sparse else rows.values)
        if self.function is not None:
            cost = (
                ITEM_COST if isinstance(rows, ItemRows) else CALLABLE_COST_FACTOR * estimate_value_cost(rows)
            )
            return CallableGram(lambda i, j: self.call_function(rows.take(i), rows.take(j)), cost)
        gram_class = LinearGram if self.name == "linear" else TiledGram
        return gram_class(self.build_tile_targets(rows))

    def call_function(self, left: Rows, right: Rows) -> Array:
        """Call the user's kernel function, and validate its result."""
        assert self.function is not None
        result = self.function(_to_function_argument(left), _to_function_argument(right))
        values = np.asarray(result.toarray() if is_sparse_matrix(result) else result, np.float64)
        if values.shape != (left.n, right.n):
            raise InputError(f"the kernel function must return shape {left.n, right.n}, not {values.shape}")
        if not np.isfinite(values).all():
            raise InputError("the kernel function returned NaN or inf")
        return values

    def check_range(self, rows: Rows) -> None:
        if self.name == "poly" and rows.n:
            base = self.gamma * rows.squared_norms.max() + abs(self.coef0)
            if base > 1 and self.degree * math.log10(base) > MAX_VALUE_EXPONENT:
                raise InputError(
                    f"the polynomial kernel would overflow: its values reach {base:.3g}^{self.degree}; "
                    "scale the features, or lower degree or gamma"
                )

    def __str__(self) -> str:
        if self.name == "linear" or not self.has_formula:
            return self.name
        degree = f"degree={self.degree}, " if self.name == "poly" else ""
        coef0 = f", coef0={self.coef0:g}" if self.name in ("poly", "sigmoid") else ""
        return f"{self.name} ({degree}gamma={self.gamma:.4g}{coef0})"


def validate_device(device: str) -> str:
    if checks.validate_choice("device", device, DEVICES) == "cuda":
        cuda.get_runtime()
    return device


def _to_function_argument(rows: Rows) -> Matrix:
    return rows.items if isinstance(rows, ItemRows) else rows.to_matrix().astype(np.float64)


def make_kernel(
    kernel: str | KernelFunction,
    gamma: float | str | None,
    degree: int,
    coef0: float,
    rows: Rows,
    weights: Floats | None,
    check_all_entries: bool = True,
) -> Kernel:
    """If `check_all_entries` is False, only a sample of a precomputed matrix is checked."""
    degree = checks.validate_integer("degree", degree, 0)
    coef0 = checks.validate_number("coef0", coef0)
    if isinstance(gamma, str):
        checks.validate_choice("gamma, unless it is a number,", gamma, ["scale", "auto"])
    elif gamma is not None and checks.validate_number("gamma", gamma) < 0:
        raise InputError(f"gamma must not be negative, but is {gamma!r}")
    if callable(kernel):
        result = Kernel("callable", function=kernel)
        sample = rows.take(np.arange(0, rows.n, 1 + rows.n // SYMMETRY_SAMPLE_ROWS))
        _check_symmetric(result.call_function(sample, sample))
        return result
    name = checks.validate_choice("kernel", "poly" if kernel == "polynomial" else kernel, KERNELS)
    if name == "precomputed":
        if rows.n != rows.d:
            raise InputError(f"a precomputed kernel must be square, not {rows.n} by {rows.d}")
        matrix = rows.to_matrix()
        stride = 1 if check_all_entries else 1 + rows.n // SYMMETRY_SAMPLE_ROWS
        _check_symmetric(matrix if stride == 1 else matrix[::stride, ::stride])
        return Kernel(name, is_unchecked=not check_all_entries)
    if name == "linear":
        return Kernel(name)
    if gamma is None or gamma == "scale":
        gamma = convert_variance_to_gamma(compute_moments(rows, weights)[1], rows.d)
    result = Kernel(name, 1 / rows.d if gamma == "auto" else float(gamma), degree, coef0)
    result.check_range(rows)
    return result


def convert_variance_to_gamma(variance: float, d: int) -> float:
    """The value of gamma="scale"."""
    return 1 / (d * variance) if variance > 0 else 1.0


def compute_moments(rows: Rows, weights: Floats | None) -> tuple[float, float]:
    """The mean and the variance of all entries of X, with each row counted by its weight."""
    fractions = np.full(rows.n, 1 / rows.n) if weights is None else weights / weights.sum()
    mean = float(rows.combine_rows(fractions)[:-1].mean())
    if rows.is_sparse and rows.density < 0.5:  # mostly zeros, so the subtraction does not cancel
        return mean, float(fractions @ rows.squared_norms / rows.d - mean * mean)
    variance = float(
        fractions @ convert_storage(rows, False).subtract_center(np.full(rows.d, mean)).squared_norms / rows.d
    )
    # For constant X the variance is only the mean's rounding error, which would give a huge γ.
    is_constant = math.sqrt(variance) <= rows.n * EPSILON * abs(mean) and np.ptp(rows.values) == 0
    return mean, 0.0 if is_constant else variance


def _check_symmetric(values: Matrix) -> None:
    tolerance = SYMMETRY_TOLERANCE * max(float(values.max()), -float(values.min()))
    for start in range(0, values.shape[0], CALLABLE_BLOCK_SIZE):
        band = slice(start, start + CALLABLE_BLOCK_SIZE)
        if abs(values[band, start:] * 1.0 - values[start:, band].T).max() > tolerance:
            raise InputError("the kernel matrix is not symmetric: K(x, z) must equal K(z, x)")
