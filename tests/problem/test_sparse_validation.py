"""Sparse matrices whose internal arrays were corrupted after construction. Several would crash SciPy."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from samples import make_two_blobs

from svmsolve import SVC, SVCCV, InputError, TooLargeError, solve

X, Y = make_two_blobs(12, 4)


def make_sparse(sparse_format, **changes):
    matrix = (
        sp.csr_array(X).tobsr((2, 2)) if sparse_format == "bsr" else sp.csr_array(X).asformat(sparse_format)
    )
    for name, change in changes.items():
        setattr(matrix, name, change(getattr(matrix, name)))
    return matrix


def swap_bytes(array):
    return array.astype(array.dtype.newbyteorder())


def make_lil_with(indices, values):
    matrix = make_sparse("lil")
    matrix.rows[3] += indices
    matrix.data[3] += values
    return matrix


def make_dok_with(key):
    matrix = make_sparse("dok")
    matrix._dict[key] = 1.0
    return matrix


COMPRESSED_CORRUPTIONS = [
    ({"indices": lambda a: a + 1}, r"index \d+ is outside.*must be zero-based"),
    ({"indices": lambda a: a - 1}, "index -1 is outside"),
    ({"indices": lambda a: a * 10**8}, r"index \d+ is outside"),
    ({"indices": swap_bytes}, "indices are not in native byte order"),
    ({"indices": lambda a: a * 1.0}, "indices must be a vector of int32 or int64, not float64"),
    ({"indices": lambda a: a[:-1]}, r"\d+ indices and \d+ values"),
    ({"data": swap_bytes}, "values are not in native byte order"),
    ({"data": lambda a: a[None]}, r"values have \d dimensions"),
    ({"indptr": swap_bytes}, "pointers are not in native byte order"),
    ({"indptr": lambda a: a + 1}, "indptr starts at 1"),
    ({"indptr": lambda a: a[:-1]}, r"indptr has \d+ entries"),
    ({"indptr": lambda a: a * 1000}, "indptr ends at"),
    ({"indptr": lambda a: np.r_[a[0], a[:0:-1]]}, "indptr is not sorted"),
]
MALFORMED_MATRICES = [
    *[
        (make_sparse(sparse_format, **changes), message)
        for sparse_format in ("csr", "csc", "bsr")
        for changes, message in COMPRESSED_CORRUPTIONS
    ],
    (make_sparse("bsr", data=lambda a: np.ones((len(a), 5, 2))), "do not tile"),
    (make_sparse("coo", row=lambda a: a + 1), "row index 12 is outside its 12 rows"),
    (make_sparse("coo", col=lambda a: a - 1), "column index -1"),
    (make_sparse("coo", data=lambda a: a[:-1]), "48 row indices and 47 values"),
    (make_sparse("coo", coords=lambda pair: tuple(map(swap_bytes, pair))), "byte order"),
    (make_sparse("dia", offsets=lambda a: a[:-1]), "14 offsets and 15 diagonals"),
    (make_sparse("dia", offsets=lambda a: a * 0), "offset is repeated"),
    (make_sparse("lil", rows=lambda a: a[:-1]), "each of its 12 rows"),
    (make_lil_with([4], [1.0]), "column index 4 is outside"),
    (make_lil_with([], [1.0]), "row 3 has 4 indices and 5 values"),
    (make_dok_with((12, 0)), "row index 12 is outside"),
]


@pytest.fixture(scope="module")
def entry_points():
    fit = solve(X, Y)
    svc = SVC().fit(X, Y)
    fits = [solve, SVC().fit, SVCCV().fit]
    return [fit.predict, svc.predict, *[lambda matrix, call=call: call(matrix, Y) for call in fits]]


@pytest.mark.parametrize(
    ("matrix", "message"), MALFORMED_MATRICES, ids=[f"{m.format} {text}" for m, text in MALFORMED_MATRICES]
)
def test_malformed_matrix_error_names_cause(entry_points, matrix, message):
    for call in entry_points:
        with pytest.raises(InputError, match=f"malformed {matrix.format.upper()} matrix: .*{message}"):
            call(matrix)


@pytest.mark.parametrize("sparse_format", ["csr", "coo"])
def test_too_many_columns_are_rejected(sparse_format):
    matrix = sp.coo_array(([1.0], ([0], [2**31 - 1])), shape=(12, 2**31)).asformat(sparse_format)
    for call in (solve, SVC().fit):
        with pytest.raises(TooLargeError, match="2,147,483,648 columns"):
            call(matrix, Y)


VALID_MATRICES = {
    **{
        sparse_format: make_sparse(sparse_format)
        for sparse_format in ("csr", "csc", "bsr", "coo", "dia", "lil", "dok")
    },
    "mixed csr": make_sparse("csr", indptr=lambda a: a.astype(np.int64)),
    "narrow csr": make_sparse("csr", indices=lambda a: a.astype(np.uint16)),
    "narrow csc": make_sparse("csc", indices=lambda a: a.astype(np.uint16)),
}


@pytest.mark.parametrize("name", VALID_MATRICES)
def test_valid_matrix_gives_dense_model(name):
    assert_allclose(solve(VALID_MATRICES[name], Y).w, solve(X, Y).w, atol=1e-9)
    assert_allclose(
        SVC().fit(VALID_MATRICES[name], Y).decision_function(X), SVC().fit(X, Y).decision_function(X), 1e-6
    )
