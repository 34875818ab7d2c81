import io
import json
import math
import os
import pickle
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svmsolve
from svmsolve import FileFormatError, InputError, UnsupportedError

FIXTURES = Path(__file__).parents[1] / "fixtures"


def make_blobs(classes=2):
    y = np.arange(60) % classes
    X = np.random.default_rng(0).normal(size=(60, 4)) + y[:, None]
    return np.where(abs(X) < 0.3, 0, X), y


@pytest.fixture
def file(tmp_path):
    return tmp_path / "saved.model"


def save_and_load(model, file):
    svmsolve.save(model, file)
    return svmsolve.load(file)


@pytest.mark.parametrize("storage", [np.array, np.float32, sp.csr_matrix])
@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly", "laplacian"])
@pytest.mark.parametrize(("classes", "multiclass"), [(2, "ovo"), (4, "ovo"), (3, "ovr")])
def test_scores_are_identical(file, storage, kernel, classes, multiclass):
    X, y = make_blobs(classes)
    X = storage(X)
    svc = svmsolve.SVC(kernel=kernel, multiclass=multiclass).fit(X, y)
    loaded = save_and_load(save_and_load(svc, file), file)
    np.testing.assert_array_equal(loaded.decision_function(X), svc.decision_function(X))
    np.testing.assert_array_equal(loaded.predict(X), svc.predict(X))
    assert loaded.gap == svc.gap_
    assert [repr(certificate) for certificate in loaded.certificates] == [
        repr(certificate) for certificate in svc.solutions_
    ]


def test_pair_scores_precomputed_kernels_and_searches_round_trip(file):
    X, y = make_blobs(4)
    for estimator, data in [
        (svmsolve.SVC(decision_function_shape="ovo"), X),
        (svmsolve.SVC(kernel="precomputed"), X @ X.T),
        (svmsolve.SVCCV(Cs=[1, 2], gammas=[0.5], cv=2), X),
    ]:
        scores = estimator.fit(data, y).decision_function(data)
        np.testing.assert_array_equal(save_and_load(estimator, file).decision_function(data), scores)


def test_certificate_round_trips(file):
    fit = svmsolve.solve([[0.0], [1], [3], [4]], [0, 0, 1, 1], C=np.inf)
    loaded = save_and_load(fit, file)
    for name in [
        "primal",
        "dual",
        "gap",
        "converged",
        "certified",
        "exact",
        "status",
        "zone_counts",
        "w",
        "b",
    ]:
        assert getattr(loaded, name) == getattr(fit, name)
    assert repr(loaded) == repr(fit)


@pytest.mark.parametrize("dtype", [None, object])
@pytest.mark.parametrize("labels", [["né", "yes"], [-1, 2**60 + 1], [False, True], [0.5, 1.0], ["1", "2"]])
def test_label_types_round_trip(file, labels, dtype):
    X, y = make_blobs()
    fit = svmsolve.solve(X, np.array(labels, dtype)[y])
    classes = save_and_load(fit, file).classes
    assert classes.dtype == fit.classes.dtype
    assert [(type(c), c) for c in classes.tolist()] == [(type(c), c) for c in labels]


def test_column_names_are_checked(file):
    X, y = make_blobs()
    frame = pd.DataFrame(X, columns=list("abcd"))
    with pytest.raises(InputError, match="different order"):
        save_and_load(svmsolve.SVC().fit(frame, y), file).predict(frame[list("bacd")])


def test_kernel_function_and_unfitted_estimator_are_rejected(file):
    with pytest.raises(UnsupportedError, match="kernel function"):
        svmsolve.save(svmsolve.solve(*make_blobs(), kernel=lambda a, b: a @ b.T), file)
    with pytest.raises(InputError, match="not fitted"):
        svmsolve.save(svmsolve.SVC(), file)
    assert not file.exists()


def test_failed_write_preserves_old_file(file, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    file.write_text("old")
    fit = svmsolve.solve(*make_blobs())
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"saved\.model"):
        svmsolve.save(fit, file)
    assert [path.read_text() for path in file.parent.iterdir()] == ["old"]


def test_truncated_foreign_and_missing_files_are_rejected(file):
    original = (FIXTURES / "version1_kernel.model").read_bytes()
    for length in range(100, len(original), 97):
        file.write_bytes(original[:length])
        with pytest.raises(FileFormatError, match="truncated"):
            svmsolve.load(file)
    other = io.BytesIO()
    np.savez(other, w=[1])
    for content in [b"", b"svm_type c_svc\n", other.getvalue()]:
        file.write_bytes(content)
        with pytest.raises(FileFormatError, match="not an svmsolve model"):
            svmsolve.load(file)
    with pytest.raises(FileFormatError, match="cannot read"):
        svmsolve.load(file.with_name("absent"))


def test_flipped_byte_is_rejected_or_has_no_effect(file):
    original = (FIXTURES / "version1_kernel.model").read_bytes()
    X = make_blobs()[0]
    scores = svmsolve.load(FIXTURES / "version1_kernel.model").decision_function(X)
    for offset in range(0, len(original), 23):
        file.write_bytes(original[:offset] + bytes([original[offset] ^ 0x81]) + original[offset + 1 :])
        try:
            loaded = svmsolve.load(file)
        except FileFormatError:
            continue
        np.testing.assert_array_equal(loaded.decision_function(X), scores)


def rewrite_model_file(
    file, changes, compression=zipfile.ZIP_STORED, source=FIXTURES / "version1_kernel.model"
):
    """Copy a model file. `changes` has new header values, and functions that transform arrays."""
    with (
        zipfile.ZipFile(source) as old,
        zipfile.ZipFile(file, "w", compression) as new,
    ):
        header = json.loads(old.read("model.json"))
        new.writestr("model.json", json.dumps({key: changes.get(key, header[key]) for key in header}))
        for name in old.namelist()[1:]:
            with new.open(name, "w") as member:
                np.save(member, changes.get(Path(name).stem, np.array)(np.load(old.open(name))))
    return file


@pytest.mark.parametrize(
    "changes",
    [
        {"indices": lambda a: a + 1},
        {"indices": lambda a: a - 1},
        {"indptr": lambda a: a * 2},
        {"indptr": lambda a: np.r_[0, 10**6, a[2:]]},
        {"starts": lambda a: a + 1},
        {"starts": lambda a: a[[0, 2, 1, 3]]},
        {"coef": lambda a: a[1:]},
        {"coef": lambda a: a * np.nan},
        {"b": lambda a: a[1:]},
        {"classes": lambda a: a.astype(object)},
        {"features": 2},
        {"features": 10**12},
        {"scheme": "ovr"},
        {"kernel": "callable"},
        {"gamma": "inf"},
        {"certificates": []},
        {"preprocessing": {}},
    ],
)
def test_inconsistent_content_is_rejected(file, changes):
    assert svmsolve.load(rewrite_model_file(file, {})).certified
    with pytest.raises(FileFormatError, match="corrupt"):
        svmsolve.load(rewrite_model_file(file, changes))


def test_newer_and_compressed_files_are_rejected(file):
    with pytest.raises(FileFormatError, match=r"version 4.*upgrade"):
        svmsolve.load(rewrite_model_file(file, {"version": 4}))
    with pytest.raises(FileFormatError, match="compressed"):
        svmsolve.load(rewrite_model_file(file, {}, zipfile.ZIP_DEFLATED))


def test_version_1_files_load():
    expected = json.loads((FIXTURES / "version1_scores.json").read_text())
    kernel = svmsolve.load(FIXTURES / "version1_kernel.model")
    np.testing.assert_allclose(kernel.decision_function(np.eye(4)), expected["kernel"], rtol=1e-10)
    table = svmsolve.load(FIXTURES / "version1_table.model")
    frame = pd.DataFrame({"colour": ["red", "blue"], "size": [None, 9.0]})
    np.testing.assert_allclose(table.decision_function(frame), expected["table"], rtol=1e-10)
    assert table.predict(frame).tolist() == ["no", "yes"]
    assert kernel.certified and table.certified


def test_preprocessing_must_match_model(file):
    table, kernel = (svmsolve.load(FIXTURES / f"version1_{name}.model") for name in ("table", "kernel"))
    with pytest.raises(FileFormatError, match="preprocessing does not match"):
        save_and_load(replace(kernel, preprocessing=table.preprocessing), file)


@pytest.mark.parametrize("kind", ["linear_ovo", "linear_sparse", "linear_ovr", "dense_ovr", "precomputed"])
def test_version_1_file_keeps_predictions_and_certificate(file, kind):
    expected = json.loads((FIXTURES / "version1_kinds.json").read_text())[kind]
    old = svmsolve.load(FIXTURES / f"version1_{kind}.model")
    for model in old, save_and_load(old, file):
        queries = np.eye(4, model.model.n_features)
        np.testing.assert_allclose(model.decision_function(queries), expected["scores"], rtol=1e-10)
        assert model.predict(queries).tolist() == expected["labels"]
        for objective in "primal", "dual":
            parts = [getattr(certificate, objective) for certificate in model.certificates]
            # The fixture's total is a naive sum, whereas `sum` uses compensated summation.
            assert np.cumsum(parts)[-1] == expected[objective]
            assert getattr(model, objective) == math.fsum(parts)
        assert list(model.zone_counts.values()) == expected["zones"]
        assert model.certified


TASKS = [
    {"task": "regression", "C": 3, "epsilon": 0.2},
    {"task": "regression", "epsilon": 0, "loss": "smooth_epsilon_insensitive", "power": 2},
    {"task": "regression", "loss": "squared_hinge", "fit_intercept": False},
    {"task": "regression", "epsilon": 9},  # no support vectors
    {"task": "regression", "nu": 0.4},
    {"task": "one_class", "nu": 0.3},
    {"nu": 0.7},
]


@pytest.mark.parametrize("storage", [np.array, sp.csr_matrix])
@pytest.mark.parametrize("kernel", ["linear", "rbf", "precomputed"])
@pytest.mark.parametrize("options", TASKS)
@pytest.mark.sampled(26)
def test_every_task_round_trips(file, storage, kernel, options):
    X, y = make_blobs()
    X = storage(X + 3)
    if kernel == "precomputed":
        X = X @ X.T
    fit = svmsolve.solve(X, y, kernel=kernel, **options)
    loaded = save_and_load(save_and_load(fit, file), file)
    np.testing.assert_array_equal(loaded.decision_function(X), fit.decision_function(X))
    np.testing.assert_array_equal(loaded.predict(X), fit.predict(X), strict=True)
    for name in ("form", "task", "nu", "epsilon", "rho", "b", "gap", "certified"):
        assert getattr(loaded, name) == getattr(fit, name)
    assert list(map(repr, loaded.zone_counts.items())) == list(map(repr, fit.zone_counts.items()))
    assert repr(loaded) == repr(fit)


@pytest.mark.parametrize("storage", [np.array, sp.csr_matrix])
@pytest.mark.parametrize(
    "estimator",
    [
        svmsolve.SVR(epsilon=0.3),
        svmsolve.SVR(kernel="linear"),
        svmsolve.LinearSVR(),
        svmsolve.LinearSVR(intercept_scaling=2, loss="squared_epsilon_insensitive"),
        svmsolve.SVRCV(Cs=[1, 3], gammas=[0.5], epsilons=[0.1, 0.3], cv=2),
        svmsolve.NuSVR(nu=0.3),
        svmsolve.NuSVC(nu=0.7),
        svmsolve.NuSVC(nu=0.7, kernel="linear", decision_function_shape="ovo"),
        svmsolve.NuSVC(nu=0.4, multiclass="ovr"),
        svmsolve.OneClassSVM(nu=0.2),
    ],
    ids=repr,
)
def test_every_estimator_round_trips(file, storage, estimator):
    X, y = make_blobs(3)
    X = storage(X)
    fitted = clone(estimator).fit(X, y)
    for model in fitted, pickle.loads(pickle.dumps(fitted)):
        loaded = save_and_load(model, file)
        np.testing.assert_array_equal(loaded.predict(X), fitted.predict(X))
        scores = getattr(fitted, "decision_function", fitted.predict)(X)
        np.testing.assert_array_equal(loaded.decision_function(X), scores)
        for certificate, solution in zip(loaded.certificates, fitted.solutions_, strict=True):
            assert (certificate.epsilon, certificate.rho, certificate.gap) == (
                solution.epsilon,
                solution.rho,
                solution.gap,
            )
            assert repr(certificate) == repr(solution)


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({"task": "regression"}, {"task": "ranking"}),
        ({"task": "regression"}, {"scheme": "one_class"}),
        ({"task": "regression"}, {"scheme": "binary"}),
        ({"task": "regression"}, {"epsilon": None}),
        ({"task": "regression"}, {"epsilon": -1}),
        ({"task": "regression"}, {"C": None}),
        ({"task": "regression"}, {"epsilon": None, "nu": 0.5}),  # and no fitted ε
        ({"task": "one_class"}, {"nu": None}),
        ({"task": "one_class"}, {"nu": 2}),
        ({"task": "one_class"}, {"task": "regression", "scheme": "regression", "C": 1}),  # the zones' names
    ],
)
def test_task_with_inconsistent_fields_is_rejected(file, options, changes):
    original = file.with_name("original.model")
    svmsolve.save(svmsolve.solve(*make_blobs(), kernel="rbf", **options), original)
    assert svmsolve.load(rewrite_model_file(file, {}, source=original)).certified
    with pytest.raises(FileFormatError, match="corrupt"):
        svmsolve.load(rewrite_model_file(file, changes, source=original))


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize(("classes", "multiclass"), [(2, "ovo"), (4, "ovo"), (3, "ovr")])
def test_probabilities_are_identical(file, kernel, classes, multiclass):
    X, y = make_blobs(classes)
    weights = y != 2  # which leaves a class absent, if there are more than two
    svc = svmsolve.SVC(kernel=kernel, multiclass=multiclass, probability=True).fit(X, y, weights)
    loaded = save_and_load(save_and_load(svc, file), file)
    assert loaded.probability
    np.testing.assert_array_equal(loaded.predict_proba(X), svc.predict_proba(X))
    np.testing.assert_array_equal(loaded.predict_log_proba(X), svc.predict_log_proba(X))


def test_predict_proba_error_names_probability_option():
    loaded = svmsolve.load(FIXTURES / "version1_kernel.model")
    assert not loaded.probability
    with pytest.raises(UnsupportedError, match="probability=True"):
        loaded.predict_proba(np.zeros((1, loaded.model.n_features)))


@pytest.mark.parametrize(
    "changes",
    [
        {"slopes": np.negative},
        {"slopes": lambda a: a[1:]},
        {"offsets": lambda a: a + np.inf},
        {"absent_classes": [0, 1, 2]},
        {"divisors": np.negative},
        {"shifts": lambda a: a[1:]},
        {"scaling": "clipped"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_corrupt_sigmoids_and_scalings_are_rejected(file, changes):
    svmsolve.save(make_pipeline(StandardScaler(), svmsolve.SVC(probability=True)).fit(*make_blobs(3)), file)
    with pytest.raises(FileFormatError, match="corrupt"):
        svmsolve.load(rewrite_model_file(file.with_name("changed.model"), changes, source=file))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"intercept_scaling": 2.0}, {"penalty": "l1"}, {"penalty": "elasticnet", "l1_ratio": 0.3}],
    ids=str,
)
def test_linear_svc_and_penalty_round_trip(file, classes, options):
    X, y = make_blobs(classes)
    svc = svmsolve.LinearSVC(probability=True, **options).fit(X, y)
    for estimator in svc, pickle.loads(pickle.dumps(svc)):
        loaded = save_and_load(estimator, file)
        assert loaded.form == svc.solutions_[0].form
        assert {name: getattr(loaded.form, name) for name in options} == options
        np.testing.assert_array_equal(np.atleast_2d(loaded.w), svc.coef_)
        np.testing.assert_array_equal(loaded.predict_proba(X), svc.predict_proba(X))
    svc.coef_ = 2 * svc.coef_
    with pytest.raises(InputError, match="changed after the fit"):
        svmsolve.save(svc, file)
