"""Fitted preprocessing: scaling, saving, and use from Python."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from svmsolve.errors import FileFormatError, InputError
from svmsolve.io.data_file import read_prediction_data, read_training_data
from svmsolve.io.libsvm.reader import read_libsvm
from svmsolve.io.preprocessing import Preprocessing

TABLE = b"size,flat,kind,tame,y\n0.1,0.1,a,TRUE,p\nNA,0.1,b,FALSE,q\n7e200,0.1,NA,TRUE,p\n-3,0.1,a,TRUE,q\n"
NARROW = b"+1 1:0.1 2:3\n-1 1:7\n+1 2:-1\n"
WIDE = b"+1 1:0.1 9000:3\n-1 1:7\n+1 9000:-6\n"


def read_bytes(text, **options):
    return read_training_data(io.BytesIO(text), **options)


@pytest.mark.parametrize("scale", ["standard", "range", "none"])
@pytest.mark.parametrize("text", [TABLE, NARROW, WIDE], ids=["table", "narrow", "wide"])
def test_json_round_trip_is_exact(text, scale):
    data = read_bytes(text, scale=scale)
    saved = json.loads(json.dumps(data.preprocessing.to_dict(), allow_nan=False))
    assert saved == data.preprocessing.to_dict()
    loaded = Preprocessing.from_dict(saved)
    assert loaded == data.preprocessing
    assert (read_prediction_data(io.BytesIO(text), loaded).X != data.X).sum() == 0
    assert len(loaded.feature_names) == data.X.shape[1]


@pytest.mark.parametrize("change", [{"divisors": [1.0]}, {"divisors": [0, 1]}, {"kind": "new"}, {"scale": 3}])
def test_corrupt_preprocessing_is_rejected(change):
    saved = read_bytes(NARROW, scale="range").preprocessing.to_dict()
    saved["features"] |= change
    with pytest.raises(FileFormatError, match="corrupt"):
        Preprocessing.from_dict(saved)


@pytest.mark.parametrize("text", [TABLE, NARROW], ids=["table", "narrow"])
def test_scaled_columns_have_expected_statistics(text):
    standard, range_scaled = (read_bytes(text, scale=scale).X[:, 0] for scale in ("standard", "range"))
    assert_allclose([standard.mean(), standard.std()], [0, 1], atol=1e-12)
    assert_allclose([range_scaled.min(), range_scaled.max()], [-1, 1])


def test_constant_column_is_scaled_to_zero():
    assert_array_equal(read_bytes(TABLE).X[:, 1], 0)


def test_wide_sparse_data_stays_sparse():
    standard, range_scaled = (read_bytes(WIDE, scale=scale).X for scale in ("standard", "range"))
    assert scipy.sparse.issparse(standard) and standard.nnz == range_scaled.nnz == 4
    assert_allclose(standard[:, [0, -1]].toarray().std(axis=0), 1)
    assert_allclose(range_scaled[:, -1].toarray().ravel(), [0.5, 0, -1])


@pytest.mark.parametrize("options", [{}, {"dtype": "string"}, {"dtype_backend": "numpy_nullable"}])
def test_data_frame_matches_file_features(options):
    data = read_bytes(TABLE)
    frame = pd.read_csv(io.BytesIO(TABLE), **options).iloc[:, ::-1]
    assert_allclose(data.preprocessing.transform(frame), data.X)


def test_frame_without_names_is_matched_by_position():
    text = b"1,a,p\n2,b,q\n3,a,p\n"
    data = read_bytes(text)
    assert_array_equal(data.preprocessing.transform(pd.read_csv(io.BytesIO(text), header=None)), data.X)


def test_read_libsvm_matrix_matches_file_features():
    data = read_bytes(NARROW, scale="standard")
    X, _ = read_libsvm(io.BytesIO(NARROW))
    assert_array_equal(data.preprocessing.transform(X), data.X)
    assert_array_equal(data.preprocessing.transform(X.toarray()), data.X)


def test_invalid_input_is_rejected():
    preprocessing = read_bytes(TABLE).preprocessing
    with pytest.raises(InputError, match="data frame"):
        preprocessing.transform(np.zeros((1, 4)))
    with pytest.raises(InputError, match="'size' was numeric"):
        preprocessing.transform({"size": ["big"], "flat": [1], "kind": ["a"], "tame": [True]})
    with pytest.raises(InputError, match="scale must be"):
        read_bytes(TABLE, scale="robust")
