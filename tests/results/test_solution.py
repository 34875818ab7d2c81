"""A solution's printed history, and the arguments that it passes to its model."""

import pickle
from dataclasses import replace

import dask.array as da
import pandas as pd
import pytest
from samples import make_two_blobs

import svmsolve


def test_long_history_has_short_repr_and_equals_tuple():
    fit = svmsolve.solve(*make_two_blobs())
    records = fit.history[-1:] * 2000
    history = replace(fit, run=replace(fit.run, history=records)).history
    assert history == records == pickle.loads(pickle.dumps(history))
    assert len(repr(history).splitlines()) == 12
    assert "2,000" in repr(history)


def test_explain_labels_rows_with_training_index():
    X, y = make_two_blobs()
    frame = pd.DataFrame(X, [f"row {number}" for number in range(len(X))])
    fit = svmsolve.solve(frame, y, kernel="rbf")
    assert set(fit.explain(frame.iloc[0]).to_frame().index) == set(frame.index[fit.support])


def test_dask_solution_supports_explain_but_not_kkt():
    X, y = make_two_blobs()
    fit = svmsolve.solve(da.from_array(X, (40, 3)), da.from_array(y, 40))
    expected = svmsolve.solve(X, y).explain(X[0]).to_frame()
    pd.testing.assert_frame_equal(fit.explain(X[0]).to_frame(), expected, atol=1e-6)
    with pytest.raises(svmsolve.UnsupportedError, match="in memory"):
        fit.kkt()
