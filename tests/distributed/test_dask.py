"""Dask input on the local scheduler."""

import pickle
import threading
from collections import Counter

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from dask_helpers import assert_same_optimum, to_dask
from numpy.testing import assert_allclose, assert_array_equal

import svmsolve
from svmsolve import ConvergenceWarning, InputError, TooLargeError, UnsupportedError

NAMES = list("abcde")


def make_classification_data(n=30_000):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 5)) + np.arange(5)
    scores = (X - np.arange(5)) @ [1, -2, 0.5, 0, 1]
    return X, (scores + rng.normal(size=n) > 0.5).astype(int)


def to_dask_frame(X, y):
    return dd.from_pandas(pd.DataFrame(X, columns=NAMES).assign(label=y), npartitions=6)


def make_unreadable_array(shape):
    def raise_on_read():
        raise AssertionError("the data was read")

    return da.from_delayed(dask.delayed(raise_on_read)(), shape, float)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"C": 1e-3},
        {"C": 1e3},
        {"tol": 1e-9},
        {"fit_intercept": False},
        {"class_weight": "balanced"},
        {"class_weight": {0: 0.1, 1: 3}},
        {"sample_weight": 2.5},
        {"sample_weight": np.arange(30_000) % 4, "class_weight": "balanced"},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_match_in_memory_optimum(options):
    X, y = make_classification_data()
    assert_same_optimum(svmsolve.solve(to_dask(X), to_dask(y), **options), X, y, **options)


def test_certificate_matches_per_row_results():
    X, y = make_classification_data()
    weights, signs = np.arange(len(y)) % 3, 2.0 * y - 1
    fit = svmsolve.solve(to_dask(X), to_dask(y), C=2, sample_weight=to_dask(weights, 7000))
    lazy = fit.alpha, fit.margins, fit.slack, fit.zones, fit.support, fit.to_frame()
    assert all(map(dask.is_dask_collection, lazy))
    alpha, margins, slack, zones, support = dask.compute(*lazy[:-1])
    assert ((alpha >= 0) & (alpha <= 2 * weights)).all() and abs(alpha @ signs) < 1e-12 * alpha.sum()
    v = (alpha * signs) @ X
    assert_allclose(margins, signs * (X @ fit.w + fit.b), atol=1e-12)
    assert fit.primal == pytest.approx(fit.w @ fit.w / 2 + 2 * weights @ slack, rel=1e-12)
    assert fit.dual == pytest.approx(alpha.sum() - v @ v / 2, rel=1e-10)
    assert fit.zone_counts == {zone: np.sum(zones == zone) for zone in svmsolve.Zone}
    assert_array_equal(support, np.flatnonzero(alpha))
    assert fit.n_support == len(support)
    frame = lazy[-1].compute()
    assert_array_equal(frame.index, np.arange(len(y)))
    assert_array_equal(frame[["label", "alpha", "zone"]].T, [y, alpha, zones])


@pytest.mark.parametrize("order", ["given", "class", "score"])
@pytest.mark.parametrize("chunk_sizes", [(0, 1, 20_000, 0, 3, 9_996, 0), 1500], ids=["uneven", "even"])
@pytest.mark.sampled(2)
def test_empty_uneven_and_sorted_partitions(order, chunk_sizes):
    X, y = make_classification_data()
    index = np.argsort({"given": 0 * y, "class": y, "score": X @ [1, -2, 0.5, 0, 1]}[order], kind="stable")
    X, y = X[index], y[index]
    fit = svmsolve.solve(to_dask(X, chunk_sizes), to_dask(y, chunk_sizes))
    assert_same_optimum(fit, X, y)
    assert_array_equal(fit.to_frame()["label"].compute(), y)
    assert_array_equal(fit.zones.compute() == 4, fit.predict(to_dask(X, chunk_sizes)).compute() != y)


def test_unknown_partition_sizes_and_string_labels():
    X, y = make_classification_data()
    labels, frame = np.array(["no", "yes"])[y], to_dask_frame(X, np.array(["no", "yes"])[y])
    is_selected = (X[:, 0] > 0) & (np.arange(len(y)) >= 5000)
    frame = frame[(frame["a"] > 0) & (frame.index >= 5000)]
    fit = svmsolve.solve(frame[NAMES], frame["label"])
    assert_same_optimum(fit, X[is_selected], labels[is_selected])
    assert fit.classes.tolist() == ["no", "yes"]
    predicted = fit.predict(frame[NAMES]).compute()
    assert_array_equal(predicted, fit.predict(X[is_selected]))
    assert_array_equal(predicted.index, np.flatnonzero(is_selected))
    mask = to_dask(is_selected)
    assert_same_optimum(svmsolve.solve(to_dask(X)[mask], to_dask(y)[mask]), X[is_selected], y[is_selected])


@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("shift", [0, 2])
def test_extreme_class_imbalance(class_weight, shift):
    X, y = make_classification_data(100_000)[0], np.arange(100_000) % 10_000 == 17
    X[y] += shift
    fit = svmsolve.solve(to_dask(X, 7000), to_dask(y, 7000), class_weight=class_weight)
    assert_same_optimum(fit, X, y, class_weight=class_weight)
    assert fit.bytes_received < X.nbytes / 3


def test_column_chunks_and_sparse_blocks():
    X, y = make_classification_data()
    assert_same_optimum(svmsolve.solve(da.from_array(X, chunks=(7000, 2)), y), X, y)
    assert_same_optimum(svmsolve.solve(to_dask(X).map_blocks(sp.csr_matrix), to_dask(y[:, None], 999)), X, y)


@pytest.mark.extended
def test_misaligned_labels_take_one_extra_pass(tmp_path):
    X, y = make_classification_data()
    to_dask_frame(X, y).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    aligned = svmsolve.solve(frame[NAMES], frame["label"])
    for labels in (y, to_dask(y), frame["label"].repartition(npartitions=2)):
        fit = svmsolve.solve(frame[NAMES], labels)
        assert (fit.primal, fit.passes) == (aligned.primal, aligned.passes + 1)
    # Dask fuses partitions when it reads few columns, so X and y differ in npartitions.
    assert_same_optimum(svmsolve.solve(frame[NAMES].values, frame["label"].values), X, y)


def test_small_problem_is_exact():
    X, y = make_classification_data(90)
    fit = svmsolve.solve(to_dask(X, 20), to_dask(y, 20))
    assert fit.exact
    assert_array_equal(fit.zones.compute(), svmsolve.solve(X, y).zones)


def test_solver_option_applies_to_reduced_problems():
    X, y = make_classification_data(3000)
    fit = svmsolve.solve(to_dask(X, 1000), to_dask(y, 1000), solver="dual", backend="CLARABEL")
    assert (fit.solver, fit.backend) == ("dual", "CLARABEL")
    assert_same_optimum(fit, X, y)


def test_each_partition_is_read_once_per_pass_and_not_for_summary(capsys):
    (X, y), reads = make_classification_data(), Counter()

    def read_partition(k):
        reads[k] += 1
        return pd.DataFrame(X[k::3], columns=NAMES).assign(label=y[k::3], weight=2.0)

    frame = dd.from_map(read_partition, range(3), meta=read_partition(0).iloc[:0])
    reads.clear()
    fit = svmsolve.solve(frame[NAMES], frame["label"], sample_weight=frame["weight"], progress=True)
    assert f"{fit.passes} over 3 partitions" in repr(fit) and "misclassified" in fit._repr_html_()
    assert dask.is_dask_collection(fit.predict(frame[NAMES])) and dask.is_dask_collection(fit.to_frame())
    assert reads == dict.fromkeys(range(3), fit.passes)
    assert "pass 1" in capsys.readouterr().err


@pytest.mark.parametrize("limit", [{"max_iter": 1}, {"time_limit": 1e-9}], ids=["max_iter", "time_limit"])
def test_limit_returns_valid_bounds(limit):
    X, y = make_classification_data()
    with pytest.warns(ConvergenceWarning, match=next(iter(limit))):
        fit = svmsolve.solve(to_dask(X), to_dask(y), tol=1e-12, **limit)
    assert fit.status in limit and fit.passes == 3 and not fit.certified
    assert fit.dual <= svmsolve.solve(X, y).primal <= fit.primal


def test_invalid_value_error_names_partition():
    X, y = make_classification_data()
    nan_factor = np.where(np.arange(len(y)) == 12_007, np.nan, 1.0)
    with pytest.raises(InputError, match="partition 3: X holds NaN at row 7, column 0"):
        svmsolve.solve(to_dask(X * nan_factor[:, None]), to_dask(y))
    with pytest.raises(InputError, match=r"partition 3: y holds a missing.* row 7"):
        svmsolve.solve(to_dask(X), to_dask(y * nan_factor))
    with pytest.raises(InputError, match="partition 3: sample_weight must be finite"):
        svmsolve.solve(to_dask(X), to_dask(y), sample_weight=to_dask(nan_factor))


def test_rows_changing_between_passes_are_rejected():
    (X, y), rng = make_classification_data(), np.random.default_rng(0)
    with pytest.raises(InputError, match="changed between passes"):
        svmsolve.solve(to_dask(X).map_blocks(lambda block: rng.permutation(block), dtype=float), to_dask(y))


@pytest.mark.parametrize("unstable_input", ["y", "sample_weight"])
def test_labels_or_weights_changing_between_passes_are_rejected(unstable_input):
    X, y = make_classification_data()
    rng = np.random.default_rng(0)
    inputs = {"y": to_dask(y), "sample_weight": to_dask(1.0 + y)}
    inputs[unstable_input] = inputs[unstable_input].map_blocks(
        lambda block: rng.permutation(block), dtype=float
    )
    with pytest.raises(InputError, match=r"changed between passes.*persist the whole frame"):
        svmsolve.solve(to_dask(X), **inputs)


def test_mismatched_indexes_are_rejected():
    X, y = make_classification_data(3000)
    frame = to_dask_frame(X, y).assign(weight=2.0)
    # Two runs of one shuffle differ like this: the same rows in each partition, in another order.
    reordered = frame.map_partitions(lambda partition: partition.iloc[::-1]).persist()
    labels = reordered["label"]
    for other in (labels, labels.repartition(npartitions=2), labels.compute()):
        with pytest.raises(InputError, match=r"X and y have different indexes.*persist the whole frame"):
            svmsolve.solve(frame[NAMES], other)
    with pytest.raises(InputError, match="X and sample_weight have different indexes"):
        svmsolve.solve(frame[NAMES], y, sample_weight=reordered["weight"])
    with pytest.raises(InputError, match="different indexes"):
        svmsolve.SVC(kernel="linear").fit(X, y).score(frame[NAMES].rename(columns=NAMES.index), labels)


def test_suggested_fixes_for_mismatched_indexes_work():
    X, y = make_classification_data(3000)
    frame = to_dask_frame(X, y).shuffle("a").persist()
    assert_same_optimum(svmsolve.solve(frame[NAMES], frame["label"]), X, y)
    frame = to_dask_frame(X, y)
    assert_same_optimum(svmsolve.solve(frame[NAMES], frame["label"].reset_index(drop=True).values), X, y)


@pytest.mark.parametrize("chunk_sizes", [(0, 700, 0, 0, 2300, 0), (3000,), (1, 999, 1000, 1000)])
def test_labels_are_repartitioned_to_match_X(chunk_sizes):
    X, y = make_classification_data(3000)
    fit = svmsolve.solve(to_dask(X, (0, 1000, 0, 1999, 1, 0, 0)), to_dask(y, chunk_sizes))
    assert_array_equal(fit.to_frame()["label"].compute(), y)


@pytest.mark.parametrize("sparse_type", [sp.csr_matrix, sp.csc_array])
def test_sparse_blocks_of_unknown_size(sparse_type):
    X, y = make_classification_data(3000)
    is_selected = X[:, 0] > 0
    blocks = to_dask(X, 1000)[to_dask(is_selected, 1000)].map_blocks(sparse_type, dtype=float)
    for labels in (y[is_selected], to_dask(y[is_selected], 300)):
        fit = svmsolve.solve(blocks, labels)
        assert_same_optimum(fit, X[is_selected], y[is_selected])
    assert_array_equal(fit.predict(blocks).compute(), fit.predict(X[is_selected]))


@pytest.mark.parametrize(
    ("num_workers", "threads", "expected"), [(2, None, 2), (5, None, 5), (2, 64, 2), (5, 3, 3)]
)
def test_num_workers_and_threads_limit_concurrent_partitions(num_workers, threads, expected):
    X, y = make_classification_data(3000)
    readers = set()
    barrier = threading.Barrier(expected)

    def read_partition(block):
        if threading.get_ident() not in readers:
            readers.add(threading.get_ident())
            barrier.wait(timeout=60)  # fails with fewer threads, and with more
        return block

    with dask.config.set(num_workers=num_workers):
        svmsolve.solve(to_dask(X, 100).map_blocks(read_partition, meta=X[:0]), y, threads=threads)
    assert len(readers) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "precomputed"}, "kernel='precomputed'"),
        ({"penalty": "l1"}, "penalty='l2'"),
        ({"C": np.inf}, "hard margin"),
        ({"nu": 0.3}, "nu is not supported for Dask input; pass C"),
        ({"task": "one_class"}, "task='one_class' is not supported for Dask input"),
        ({"task": "regression", "nu": 0.3}, "nu is not supported for Dask input; pass epsilon"),
        ({"warm_start": object()}, "warm_start"),
    ],
)
def test_unsupported_options_are_rejected_before_reading(options, message):
    with pytest.raises(UnsupportedError, match=message):
        svmsolve.solve(make_unreadable_array((10, 2)), make_unreadable_array((10,)), **options)


def test_unsupported_input_is_never_computed():
    X, y = make_unreadable_array((10, 2)), make_unreadable_array((10,))
    for estimator in (svmsolve.SVC(probability=True), svmsolve.SVCCV(kernel="linear")):
        with pytest.raises(UnsupportedError, match="Dask"):
            estimator.fit(X, y)
    with pytest.raises(TooLargeError, match="5,000 features"):
        svmsolve.solve(make_unreadable_array((10, 5000)), y)
    with pytest.raises(InputError, match="X is not"):
        svmsolve.solve(np.ones((10, 2)), y)
    with pytest.raises(InputError, match="Dask"):
        svmsolve.compare(X, y)


def test_invalid_shapes_and_classes_are_rejected():
    X, y = make_classification_data()
    for arguments, message in [
        ((to_dask(X), to_dask(y[1:])), "lengths differ"),
        ((to_dask(X[:, 0]), to_dask(y)), "two dimensions"),
        ((to_dask_frame(X, y)[NAMES], y[1:]), "lengths differ"),
        ((to_dask(X), dask.delayed(y)), "y must be a Dask array or series"),
        ((to_dask(X), to_dask(0 * y)), "only one class"),
        ((to_dask(X), to_dask(np.arange(len(y)) // 12_000)), "3 classes"),
        ((to_dask(X[:0]), to_dask(y[:0])), "no rows"),
    ]:
        with pytest.raises(InputError, match=message):
            svmsolve.solve(*arguments)


def test_svc_fits_and_scores_lazily():
    X, y = make_classification_data()
    frame, svc = to_dask_frame(X, y), svmsolve.SVC(kernel="linear", class_weight="balanced").fit(X, y)
    w, primal = svc.coef_, svc.solutions_[0].primal
    svc.fit(frame[NAMES], frame["label"])
    assert np.linalg.norm(svc.coef_ - w) <= 2 * np.sqrt(2e-6 * primal) and svc.gap_ <= 1e-6
    assert svc.feature_names_in_.tolist() == NAMES and not hasattr(svc, "support_")
    local = pd.DataFrame(X, columns=NAMES)
    assert svc.score(frame[NAMES], frame["label"]) == svc.score(local, y)
    assert_array_equal(pickle.loads(pickle.dumps(svc)).predict(frame[NAMES]).compute(), svc.predict(local))
    with pytest.raises(ValueError, match="feature names"):
        svc.predict(frame[NAMES[::-1]])


@pytest.mark.parametrize("shape", ["ovr", "ovo"])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_any_model_predicts_lazily(kernel, shape):
    X = make_classification_data(300)[0]
    svc = svmsolve.SVC(kernel=kernel, decision_function_shape=shape).fit(X, np.digitize(X[:, 0], [-1, 0, 1]))
    lazy = da.from_array(X, chunks=((100, 0, 200), 3))
    assert svc.decision_function(lazy).shape == svc.decision_function(X).shape
    assert_allclose(svc.decision_function(lazy).compute(), svc.decision_function(X), atol=1e-10)
    assert_array_equal(svc.predict(lazy).compute(), svc.predict(X))
    scores = svc.model_.decision_function(to_dask_frame(X, 0)[NAMES]).compute()
    assert_allclose(scores, svc.model_.decision_function(X), atol=1e-10)
