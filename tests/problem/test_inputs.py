"""Supported input formats, and the errors for invalid data and options."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from samples import ALL_SOLVERS, KERNEL_SOLVERS, SOLVER_KERNEL_PAIRS, make_separable_blobs, make_two_blobs

from svmsolve import InputError, UnsupportedError, solve
from svmsolve.solvers.registry import SOLVERS


def make_integer_data():
    """Values that are exact in every dtype, about a third of them zero."""
    X, y = make_two_blobs(40, 4)
    return np.rint(10 * X) * (abs(X) > 0.4), y


def to_int64_indices(X):
    matrix = sp.csr_array(X)
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return matrix


def to_unsorted_indices(X):
    reversed_columns = sp.csr_matrix(X[:, ::-1])
    return sp.csr_matrix(
        (reversed_columns.data, X.shape[1] - 1 - reversed_columns.indices, reversed_columns.indptr), X.shape
    )


def to_duplicate_indices(X):
    half = sp.csr_matrix(X / 2)
    return sp.csr_matrix((half.data.repeat(2), half.indices.repeat(2), 2 * half.indptr), X.shape)


def to_read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def to_read_only_csr(X):
    matrix = sp.csr_array(X)
    matrix.data, matrix.indices, matrix.indptr = map(
        to_read_only, (matrix.data, matrix.indices, matrix.indptr)
    )
    return matrix


CONVERTERS = {
    "csr": sp.csr_matrix,
    "64-bit indices": to_int64_indices,
    "unsorted indices": to_unsorted_indices,
    "repeated indices": to_duplicate_indices,
    "read-only csr": to_read_only_csr,
    "integer csr": lambda X: sp.csr_array(X.astype(int)),
    "csc": sp.csc_array,
    "coo": sp.coo_matrix,
    "read-only": to_read_only,
    "fortran": np.asfortranarray,
    "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
    "integer": lambda X: X.astype(np.int8),
    "float32": lambda X: X.astype(np.float32),
    "lists": np.ndarray.tolist,
    "frame": pd.DataFrame,
}


def copy_contents(X):
    if not sp.issparse(X):
        return np.array(X).tolist()
    parts = (X.data, X.row, X.col) if X.format == "coo" else (X.data, X.indices, X.indptr)
    return [(part.dtype, part.tolist()) for part in parts]


@pytest.mark.parametrize(("solver", "kernel"), SOLVER_KERNEL_PAIRS)
@pytest.mark.parametrize("input_format", CONVERTERS)
@pytest.mark.sampled(57)
def test_every_input_format_gives_same_model_and_is_not_mutated(solver, kernel, input_format):
    X, y = make_integer_data()
    expected, converted = solve(X, y, kernel=kernel), CONVERTERS[input_format](X)
    before = copy_contents(converted)
    fit = solve(
        converted, to_read_only(y), sample_weight=to_read_only(np.ones(len(y))), solver=solver, kernel=kernel
    )
    assert_array_equal(fit.zones, expected.zones)
    for scores in (
        fit.decision_function(converted),
        fit.decision_function(X),
        expected.decision_function(converted),
    ):
        assert_allclose(scores, expected.scores, atol=1e-7)
    assert copy_contents(converted) == before


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_solution_does_not_alias_input(kernel):
    X, y = make_two_blobs()
    fit, queries = solve(X, y, kernel=kernel), X.copy()
    X[:] = 0
    assert_allclose(fit.decision_function(queries), fit.scores, atol=1e-9)
    assert_allclose(pickle.loads(pickle.dumps(fit)).decision_function(queries), fit.scores, atol=1e-9)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_predict_validates_input(kernel):
    X, y = make_two_blobs()
    frame = pd.DataFrame(X, columns=["age", "height", "pulse"])
    fit = solve(frame, y, kernel=kernel)
    with pytest.raises(InputError, match="pulse"):
        fit.predict(frame[["pulse", "height", "age"]])
    with pytest.raises(InputError, match=r"2.*3|3.*2"):
        fit.predict(X[:, :2])
    with pytest.raises(InputError, match="NaN at row 1, column 2"):
        fit.predict([[0, 0, 0], [0, 0, np.nan]])
    assert fit.predict(X[:0]).shape == (0,)


def replace_entry(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


X, Y = make_two_blobs(12)
ONES = np.ones(12)
INVALID_ARGUMENTS = [
    ({"y": ONES}, "one class"),
    ({"y": np.arange(12) % 3}, "3 classes.*SVC"),
    ({"y": Y[:-1]}, "12 rows.*11 labels"),
    ({"y": replace_entry(Y, 4, np.nan)}, "y holds.*row 4"),
    ({"y": ["a", "b"] * 5 + ["a", None]}, "y holds.*row 11"),
    ({"X": replace_entry(X, (5, 2), np.nan)}, "NaN at row 5, column 2"),
    ({"X": replace_entry(X, (7, 1), -np.inf)}, "inf.*row 7, column 1"),
    ({"X": sp.csr_array(replace_entry(X, (3, 1), np.nan))}, "NaN at row 3, column 1"),
    ({"X": pd.DataFrame(replace_entry(X, (2, 1), np.nan), columns=list("abc"))}, "row 2, column 'b'"),
    ({"X": pd.DataFrame({"size": ONES, "color": "red"})}, "'color'.*not numeric"),
    ({"X": X[:, 0]}, "reshape"),
    ({"X": X[:, :0]}, "no columns"),
    ({"X": X[:0], "y": Y[:0]}, "no rows"),
    ({"X": X + 1j}, "real numbers"),
    ({"sample_weight": Y < 0}, "class 1 is zero"),
    ({"sample_weight": ONES[:5]}, "12 rows.*sample_weight"),
    ({"sample_weight": replace_entry(ONES, 6, -1)}, "sample_weight.*row 6"),
    ({"sample_weight": replace_entry(ONES, 8, np.nan)}, "sample_weight.*row 8"),
    ({"class_weight": {-1: 0}}, "class -1 is zero"),
    ({"class_weight": {"cat": 2}}, "'cat'"),
    ({"C": 0}, "C must be.*0"),
    ({"C": -1.0}, "C must be.*-1"),
    ({"C": np.nan}, "C must be.*nan"),
    ({"tol": 0}, "tol must be"),
    ({"max_iter": -2}, "max_iter must be"),
    ({"time_limit": -1}, "time_limit must be"),
    ({"threads": 0}, "threads must be"),
    ({"cache_size": 0}, "cache_size must be"),
    ({"solver": "sgd"}, "'newton'.*'sgd'"),
    ({"kernel": "cubic"}, "'rbf'.*'cubic'"),
    ({"loss": "log"}, "'hinge'.*'log'"),
    ({"power": 3}, "smooth_hinge"),
    ({"loss": "smooth_hinge", "power": 0}, "power must be"),
    ({"kernel": "rbf", "gamma": -1}, "gamma"),
    ({"kernel": "precomputed"}, "square"),
    ({"kernel": "precomputed", "X": np.tri(12)}, "symmetric"),
    ({"kernel": lambda A, B: A}, "shape"),
    ({"warm_start": (np.zeros(3), 0.0)}, "warm_start"),
    ({"device": "abacus"}, "'cpu'"),
]


@pytest.mark.parametrize(
    ("arguments", "message"), INVALID_ARGUMENTS, ids=[message for _, message in INVALID_ARGUMENTS]
)
def test_error_names_cause_and_location(arguments, message):
    for solver in ALL_SOLVERS:
        with pytest.raises(ValueError, match=message) as raised:
            solve(**{"X": X, "y": Y, "solver": solver} | arguments)
        assert isinstance(raised.value, InputError)


def iter_unsupported_options():
    for name, solver in SOLVERS.items():
        is_unsupported = {
            "kernel": not solver.supports_kernels,
            "power": not solver.supports_power,
            "backend": not solver.uses_cvxpy,
            "warm start": solver.uses_cvxpy,
        }
        yield from ((name, option) for option in is_unsupported if is_unsupported[option])


@pytest.mark.parametrize(("solver", "option"), list(iter_unsupported_options()))
def test_unsupported_option_error_names_supporting_solvers(solver, option):
    X, y = make_separable_blobs(30)
    options = {
        "kernel": {"kernel": "rbf"},
        "power": {"loss": "smooth_hinge", "power": 3},
        "backend": {"backend": "CLARABEL"},
        "warm start": {"warm_start": solve(X, y)},
    }[option]
    with pytest.raises(UnsupportedError, match=option) as raised:
        solve(X, y, solver=solver, **options)
    suggested = [name for name in SOLVERS if name != solver and repr(name) in str(raised.value)]
    assert suggested
    assert all(solve(X, y, solver=name, **options).certified for name in ["auto", *suggested])


@pytest.mark.parametrize("solver", KERNEL_SOLVERS)
def test_kernel_model_w_raises_attribute_error(solver):
    fit = solve(X, Y, kernel="rbf", solver=solver)
    with pytest.raises(AttributeError, match="linear kernel only"):
        _ = fit.w


@pytest.mark.parametrize("row_count", [7, 49, 284])
def test_gamma_is_one_for_constant_input(row_count):
    fit = solve(np.full((row_count, 1), 0.3), np.arange(row_count) % 2, kernel="poly")
    assert fit.form.kernel.gamma == 1
