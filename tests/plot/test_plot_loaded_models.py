"""Zone plots of regression and one-class models without per-row results."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from plot_helpers import create_axes, find_artist, get_legend_labels, get_notes
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svmsolve
from svmsolve import plot

X = np.random.default_rng(0).normal(3, 1, (80, 3))
y = np.sin(X[:, 0]) + X[:, 1] / 4


def get_marker_positions(ax):
    lines = [line for line in ax.lines if (line.get_gid() or "").startswith("zone-")]
    return {line.get_gid(): line.get_xydata() for line in lines}


@pytest.mark.parametrize("features", [1, 2, 3])
@pytest.mark.parametrize(
    "model",
    [svmsolve.SVR(), svmsolve.LinearSVR(), svmsolve.OneClassSVM(), svmsolve.OneClassSVM(kernel="linear")],
)
@pytest.mark.sampled(4)
def test_loaded_model_markers_match_fitted_model(model, features, tmp_path):
    rows = X[:, :features]
    svmsolve.save(model.fit(rows, y), tmp_path / "model")
    expected = get_marker_positions(plot.zones(model, rows, y, ax=create_axes()))
    ax = plot.zones(svmsolve.load(tmp_path / "model"), sp.csr_matrix(rows), y, ax=create_axes())
    assert expected and get_marker_positions(ax).keys() == expected.keys()
    for name, positions in get_marker_positions(ax).items():
        assert_allclose(positions[:, 0], expected[name][:, 0], atol=1e-8)
    assert not any("support" in entry for entry in get_legend_labels(ax))
    assert "dual" not in ax.get_ylabel()


def test_pipeline_plots_unseen_rows():
    pipeline = make_pipeline(StandardScaler(), svmsolve.SVR()).fit(X[:50, :1], y[:50])
    ax = plot.zones(pipeline, X[50:, :1], y[50:], ax=create_axes())
    x_data, curve = find_artist(ax, "prediction").get_data()
    assert_allclose(curve, pipeline[-1].predict(x_data[:, None]))
    assert sum(map(len, get_marker_positions(ax).values())) == 30
    assert "after" in get_notes(ax) and "preprocessing" in get_notes(ax)
