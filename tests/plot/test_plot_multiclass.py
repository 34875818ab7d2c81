"""Zone plots of multiclass models, and of classifiers without per-row results."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from matplotlib.path import Path
from numpy.testing import assert_allclose, assert_array_equal
from plot_helpers import assert_readable, create_axes, find_artist, get_legend_labels, get_notes
from sklearn.datasets import make_blobs
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import svmsolve
from svmsolve import InputError, Zone, plot

X, y = make_blobs(90, centers=3, random_state=0)
WIDE = np.column_stack([X, X**2])


def get_marker_positions(ax, zone, class_index):
    return find_artist(ax, f"zone-{zone.value}-class-{class_index}").get_xydata()


def is_filled(ax, gid, points):
    """Use the even-odd rule, since a region may have holes."""
    polygons = find_artist(ax, gid).get_paths()[0].to_polygons()
    return sum(Path(polygon).contains_points(points) for polygon in polygons) % 2 == 1


@pytest.mark.parametrize(
    "model",
    [
        svmsolve.SVC(),
        svmsolve.SVC(kernel="linear", multiclass="ovr"),
        svmsolve.NuSVC(nu=0.9),
        svmsolve.LinearSVC(),
        make_pipeline(StandardScaler(), svmsolve.SVC()),
    ],
)
@pytest.mark.parametrize("features", [1, 2])
@pytest.mark.sampled(3)
def test_regions_and_zone_4_match_predict(ax, model, features):
    rows = X[:, :features]
    plot.zones(model.fit(rows, y), rows, y, ax=ax)
    is_misclassified = model.predict(rows) != y
    lower, upper = np.transpose([ax.get_xlim(), ax.get_ylim()])
    points = np.random.default_rng(0).uniform(lower, upper, (500, 2))
    for k in range(3):
        assert_array_equal(
            get_marker_positions(ax, Zone.MISCLASSIFIED, k)[:, :features],
            rows[is_misclassified & (y == k)],
        )
        if find_artist(ax, f"region-{k}"):
            is_predicted = model.predict(points[:, :features]) == k
            assert np.mean(is_filled(ax, f"region-{k}", points) == is_predicted) > 0.99
    assert_readable(ax.figure)


def test_zone_1_rows_are_inside_darker_fill(ax):
    plot.zones(svmsolve.SVC().fit(X, y), X, y, ax=ax)
    for k in range(3):
        assert is_filled(ax, f"outside-{k}", get_marker_positions(ax, Zone.OUTSIDE, k)).all()
        assert not is_filled(ax, f"outside-{k}", get_marker_positions(ax, Zone.INSIDE, k)).any()


@pytest.mark.parametrize(
    ("rows", "kernel"), [(WIDE, "rbf"), (sp.csr_matrix(WIDE), "rbf"), (X @ X.T, "precomputed"), (X, "rbf")]
)
def test_least_margins_match_sklearn(ax, rows, kernel):
    plot.zones(svmsolve.SVC(kernel=kernel, tol=1e-9).fit(rows, y), rows, y, dual=rows is X, ax=ax)
    pairs = SVC(kernel=kernel, tol=1e-9, decision_function_shape="ovo").fit(rows, y).decision_function(rows)
    by_class = [pairs[:, [0, 1]], pairs[:, [0, 2]] * [-1, 1], -pairs[:, [1, 2]]]
    for k, margins in enumerate(by_class):
        x_data, y_data = np.concatenate([get_marker_positions(ax, zone, k) for zone in Zone]).T
        assert_allclose(np.sort(x_data), np.sort(margins[y == k].min(axis=1)), atol=1e-3)
        assert (np.floor(y_data) == k).all()


@pytest.mark.parametrize("count", [10, 26])
@pytest.mark.parametrize("features", [2, 5])
@pytest.mark.sampled(1)
def test_every_class_name_is_drawn_literally(ax, count, features):
    centers = np.column_stack([*np.divmod(np.arange(count), 6), np.zeros((count, features - 2))])
    rows, codes = make_blobs(8 * count, centers=centers, cluster_std=0.15, random_state=0)
    names = np.array([r"$\x$", "_b", *(f"c{k}" for k in range(2, count))])
    plot.zones(svmsolve.SVC(C=100).fit(rows, names[codes]), rows, names[codes], ax=ax)
    assert_readable(ax.figure)
    texts = [*get_legend_labels(ax), *(text.get_text() for text in [*ax.texts, *ax.get_yticklabels()])]
    assert set(names) <= {text.removeprefix("class ") for text in texts}


@pytest.mark.parametrize("labels", [y, y == 0])
@pytest.mark.sampled(1)
def test_loaded_or_pickled_model_plots_unseen_rows(tmp_path, labels):
    frame = pd.DataFrame(X, columns=["_a", r"$\nosuch$"])
    model = svmsolve.LinearSVC().fit(frame[:60], labels[:60])
    svmsolve.save(model, tmp_path / "model")
    error_count = np.sum(model.predict(frame[60:]) != labels[60:])
    for copy in (svmsolve.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        ax = plot.zones(copy, frame[60:], labels[60:], ax=create_axes())
        assert f"zone 4: misclassified ({error_count})" in get_legend_labels(ax)
        assert [ax.get_xlabel(), ax.get_ylabel()] == list(frame.columns)
        assert_readable(ax.figure)


def test_large_multiclass_data_is_subsampled(ax):
    rows, labels = make_blobs(20_000, n_features=3, centers=40, cluster_std=2, random_state=0)
    plot.zones(svmsolve.SVC().fit(rows[:400], labels[:400]), rows, labels, ax=ax)
    count = sum(len(get_marker_positions(ax, zone, k)) for zone in Zone for k in range(40))
    assert count < 3000
    assert f"{count:,} of 20,000 rows" in get_notes(ax)


def test_invalid_multiclass_input_is_rejected(ax, tmp_path):
    model = svmsolve.SVC().fit(X, y)
    svmsolve.save(svmsolve.SVR().fit(X, y), tmp_path / "model")
    for arguments, message in [
        ((model, X), "y is missing"),
        ((model, X, y + 1), "label 3 is not among"),
        ((model, WIDE, y), "4 features"),
        ((svmsolve.load(tmp_path / "model"), X), "y is missing"),
    ]:
        with pytest.raises(InputError, match=message):
            plot.zones(*arguments, ax=ax)
    assert not ax.has_data()
