"""Input that skips scikit-learn's validation gives the same results, and other input raises its errors."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from sklearn.datasets import load_iris
from sklearn.utils.multiclass import check_classification_targets

from svmsolve import SVC
from svmsolve.estimators import base

FEATURES, LABELS = load_iris(return_X_y=True)
INTEGERS = np.rint(10 * FEATURES).astype(int)
FRAME = pd.DataFrame(INTEGERS, columns=list("abcd")).astype({"b": float})


@pytest.mark.parametrize(
    ("X_train", "queries"),
    [
        (INTEGERS, INTEGERS),
        (INTEGERS, INTEGERS.tolist()),
        (INTEGERS, sp.csr_matrix(INTEGERS)),
        (FRAME, FRAME),
    ],
    ids=["integers", "lists", "sparse integers", "frame"],
)
def test_canonical_queries_skip_sklearn_validation(X_train, queries, monkeypatch):
    expected = SVC().fit(INTEGERS * 1.0, LABELS).predict(INTEGERS * 1.0)
    model = SVC().fit(X_train, LABELS)
    monkeypatch.delattr(base, "validate_data")
    assert_array_equal(model.predict(queries), expected)


@pytest.mark.parametrize("dtype", [int, float, object, "string", "category"])
def test_numeric_frame_fast_path_matches_sklearn_validation(dtype, monkeypatch):
    labels = pd.Series(LABELS if dtype in (int, float) else np.array(list("zxy"))[LABELS], dtype=dtype)
    with monkeypatch.context() as patch:
        patch.setattr(base, "is_canonical_matrix", lambda X: False)
        validated_model = SVC().fit(FRAME, labels)
    monkeypatch.delattr(base, "validate_data")
    fast_path_model = SVC().fit(FRAME, labels)
    for name in "classes_", "feature_names_in_", "dual_coef_":
        assert_array_equal(getattr(fast_path_model, name), getattr(validated_model, name), strict=True)
    assert not hasattr(fast_path_model.fit(INTEGERS, labels), "feature_names_in_")


@pytest.mark.parametrize(
    ("X_train", "queries", "message"),
    [
        (FRAME, FRAME[list("bacd")], "same order"),
        (FRAME, FRAME.assign(a="text"), "could not convert"),
        (FRAME, FRAME.assign(c=np.nan), "NaN at row 0"),
        (FRAME, FRAME[:0], "0 sample"),
        (INTEGERS, [1, 2, 3, 4], "Expected 2D array"),
        (INTEGERS, [[1, 2, 3]], "3 features"),
        (INTEGERS, [[1, 2, 3, 4], [1]], "inhomogeneous"),
    ],
)
def test_invalid_queries_are_rejected(X_train, queries, message):
    with pytest.raises(ValueError, match=message):
        SVC().fit(X_train, LABELS).predict(queries)


def test_numeric_string_labels_trigger_sklearn_warnings(recwarn):
    labels = pd.Series(np.linspace(0, 1, 30).astype(str), dtype=object)
    warnings.simplefilter("always")
    check_classification_targets(labels)
    expected = [str(warning.message) for warning in recwarn]
    assert expected
    recwarn.clear()
    SVC().fit(FRAME[:30], labels)
    assert [str(warning.message) for warning in recwarn] == expected
