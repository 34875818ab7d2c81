"""Exported graphs agree, in onnxruntime, with the models that they come from."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from command_line import run_cli
from sklearn import svm
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import dump_svmlight_file, load_breast_cancer, load_diabetes, load_wine, make_blobs
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler

import svmsolve
from svmsolve import SVC, SVCCV, SVR, SVRCV, LinearSVC, LinearSVR, NuSVC, NuSVR, OneClassSVM

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

TOLERANCES = {"float32": 1e-4, "float64": 1e-9}


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_graph(model, X):
    """Return the outputs by name. `model` is an ONNX model, and X a matrix or a frame of inputs."""
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    dtypes = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(string)": object}
    inputs = {
        each.name: np.asarray(X if each.name == "X" else X[[each.name]], dtypes[each.type])
        for each in session.get_inputs()
    }
    return dict(
        zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def assert_outputs_agree(model, X, outputs, dtype):
    if "prediction" in outputs:
        expected = {"prediction": model.predict(X)}
    else:
        np.testing.assert_array_equal(outputs.pop("label"), model.predict(X))
        expected = {"scores": model.decision_function(X)}
        if getattr(model, "probability", hasattr(model, "predict_proba")) is True:
            expected["probabilities"] = model.predict_proba(X)
    assert outputs.keys() == expected.keys()
    for name, values in expected.items():
        assert outputs[name].dtype == dtype and outputs[name].shape == values.shape
        np.testing.assert_allclose(outputs[name], values, rtol=0, atol=TOLERANCES[dtype])


def assert_export_agrees(model, X):
    for dtype in TOLERANCES:
        svmsolve.export_model(model, "model.onnx", dtype=dtype)
        graph = onnx.load("model.onnx")
        assert [opset.domain for opset in graph.opset_import] == [""]
        rows = X.astype(dtype).astype(np.float64)
        assert_outputs_agree(model, rows, run_graph(graph, rows), dtype)


def load_split(name):
    """Real data with unscaled columns: the training rows, their labels, and the test rows."""
    X, y = {"binary": load_breast_cancer, "multiclass": load_wine, "regression": load_diabetes}[name](
        return_X_y=True
    )
    return X[::2], y[::2] if name == "regression" else np.array(["é", "b", "a"])[y[::2]], X[1::2]


KERNELS = ["linear", "rbf", "laplacian", "poly", "sigmoid"]
TASKS = {
    "binary": ("binary", SVC(probability=True)),
    "nu": ("binary", NuSVC()),
    "ovo": ("multiclass", SVC(probability=True)),
    "pairs": ("multiclass", SVC(decision_function_shape="ovo")),
    "ovr": ("multiclass", SVC(multiclass="ovr", probability=True)),
    "regression": ("regression", SVR(C=10)),
    "nu_regression": ("regression", NuSVR()),
    "one_class": ("binary", OneClassSVM(nu=0.2)),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.sampled(10)
def test_every_task_and_kernel_agrees(task, kernel):
    dataset, estimator = TASKS[task]
    X, y, X_test = load_split(dataset)
    estimator = clone(estimator).set_params(kernel=kernel)
    is_unscaled = kernel in ("rbf", "laplacian")
    model = estimator if is_unscaled else make_pipeline(MinMaxScaler((-0.5, 1), clip=True), estimator)
    assert_export_agrees(model.fit(X, y), X_test)


@pytest.mark.parametrize("estimator", [SVC(), SVC(kernel="laplacian"), SVC(C=1e4), LinearSVC()], ids=str)
def test_columns_far_from_origin_agree(estimator):
    X, y, X_test = load_split("binary")
    X, X_test = ((rows - X.mean(axis=0)) / X.std(axis=0) + 1e4 for rows in (X, X_test))
    assert_export_agrees(estimator.fit(X, y), X_test)
    assert_export_agrees(make_pipeline(StandardScaler(), estimator).fit(X, y), X_test)


def test_narrow_rbf_kernel_on_distant_clusters_agrees():
    X = np.random.default_rng(0).normal(size=(200, 2)) + 1e5 * (np.arange(200) % 4 // 2)[:, None]
    assert_export_agrees(SVC(gamma=1).fit(X[::2], X[::2, 0] > X[::2, 1]), X[1::2])


@pytest.mark.parametrize(
    "name", ["svmguide1", "german.numer", "spambase", "pendigits", "letter.scale", "a9a"]
)
@pytest.mark.parametrize("C", [1, 100])
@pytest.mark.sampled(1)
def test_real_data_agrees(load_dataset, name, C):
    X, y = load_dataset(name, binary=False)
    rows = np.random.default_rng(0).permutation(len(y))[:3000]
    X, y = X[rows].toarray(), y[rows]
    assert_export_agrees(SVC(C=C, decision_function_shape="ovo").fit(X[300:], y[300:]), X[:300])


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_many_classes_agree_in_a_small_file(kernel):
    X, y = make_blobs(70 * 7, 4, centers=70, random_state=0)
    model = SVC(kernel=kernel, probability=True, class_weight={3: 0}).fit(X[20:], y[20:])
    assert_export_agrees(model, X[:20])
    assert Path("model.onnx").stat().st_size < 1e6


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_class_with_zero_weight_agrees(multiclass):
    X, y, X_test = load_split("multiclass")
    assert_export_agrees(
        SVC(multiclass=multiclass, probability=True, class_weight={"b": 0}).fit(X, y), X_test
    )


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.sampled(3)
def test_wide_sparse_model_stays_sparse(kernel):
    X = sp.random(130, 100_000, density=3e-4, format="lil", random_state=np.random.default_rng(0))
    y = np.arange(130) % 12
    X[np.arange(130), y] = 2
    model = SVC(kernel=kernel, gamma=0.05, decision_function_shape="ovo").fit(X.tocsr()[10:], y[10:])
    assert_export_agrees(model, X[:10].toarray())
    assert Path("model.onnx").stat().st_size < 2e6


def test_precomputed_kernel_and_constant_model_agree():
    X, y, X_test = load_split("regression")
    assert_export_agrees(SVR(kernel="precomputed").fit(X @ X.T, y), X_test @ X.T)
    assert_export_agrees(SVR(epsilon=1e4).fit(X, y), X_test)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_empty_batch_gives_empty_outputs(kernel):
    X, y, _ = load_split("multiclass")
    svmsolve.export_model(SVC(kernel=kernel, probability=True).fit(X, y), "model.onnx")
    outputs = run_graph(onnx.load("model.onnx"), X[:0])
    assert [values.shape for values in outputs.values()] == [(0,), (0, 3), (0, 3)]


@pytest.mark.parametrize(
    "estimator", [svm.SVC(gamma=2), svm.SVC(kernel="linear"), svm.OneClassSVM()], ids=str
)
def test_imported_model_keeps_its_tie_breaking(estimator):
    rng = np.random.default_rng(0)
    X, X_test = rng.normal(size=(2, 200, 3))
    estimator.fit(X, rng.integers(5, size=200))
    svmsolve.export_model(svmsolve.import_model(estimator), "model.onnx", dtype="float64")
    labels = run_graph(onnx.load("model.onnx"), X_test)["label"]
    np.testing.assert_array_equal(labels, estimator.predict(X_test))


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize(
    "training",
    [
        *(f"svm-train -s {svm_type}" for svm_type in range(5)),
        "svm-train -b 1 -t 0",
        "liblinear-train -s 0 -B 1",
    ],
)
@pytest.mark.sampled(4)
def test_imported_file_agrees(training, class_count):
    if not shutil.which(training.split()[0]):
        pytest.skip("needs the programs of LIBSVM and LIBLINEAR")
    rng = np.random.default_rng(0)
    X, X_test = rng.normal(size=(2, 200, 3))
    dump_svmlight_file(X, rng.integers(class_count, size=200), "data", zero_based=False)
    subprocess.run([*training.split(), "data", "original"], check=True, capture_output=True)
    assert_export_agrees(svmsolve.import_model("original"), X_test)


def create_table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "size": rng.normal(1e4, 3, 120).round(),
            "label": rng.choice(["red", "green", "blue", None], 120),  # the name of an output
            "floor": rng.choice([1, 2, 3, np.nan], 120),
        }
    )
    table.loc[::7, "size"] = np.nan
    return table, np.where((table["label"] == "red") | (table["size"] > 1e4), "yes", "no")


def run_table_graph(table):
    outputs = run_graph(onnx.load("model.onnx"), table.fillna({"label": ""}))
    return {name.removeprefix("output_"): values for name, values in outputs.items()}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    "options", [{}, {"drop": "first"}, {"handle_unknown": "ignore", "max_categories": 3}]
)
def test_column_transformer_agrees(dtype, options):
    table, y = create_table()
    transformer = make_column_transformer(
        (make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()), ["size"]),
        (OneHotEncoder(**options), ["label", "floor"]),
    )
    model = make_pipeline(transformer, SVC(probability=True)).fit(table, y)
    svmsolve.export_model(model, "model.onnx", dtype=dtype)
    assert_outputs_agree(model, table, run_table_graph(table), dtype)
    table.loc[0, "label"] = "violet"
    if "handle_unknown" in options:
        assert_outputs_agree(model, table, run_table_graph(table), dtype)
    else:
        with pytest.raises(Exception, match="unknown category in 'label'"):
            run_table_graph(table)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_command_exports_table_preprocessing(dtype):
    table, y = create_table()
    table.assign(target=y).to_csv("t.csv", index=False)
    run_cli("train t.csv --label target --kernel rbf --probability -o model")
    assert "'label' (string" in run_cli(f"export model --format onnx --dtype {dtype} -o model.onnx").stderr
    table.loc[:1, "label"] = ["violet", "NA"]
    assert_outputs_agree(svmsolve.load("model"), table, run_table_graph(table), dtype)


def test_command_exports_libsvm_scaling():
    X, y = load_wine(return_X_y=True)
    dump_svmlight_file(X, y, "data", zero_based=False)
    run_cli("train data --kernel rbf --scale standard -o model")
    assert_export_agrees(svmsolve.load("model"), X)
    assert "pass -o FILE" in run_cli("export model --format onnx", 1).stderr


def test_unsupported_export_names_the_cause_and_writes_nothing():
    X, y, _ = load_split("multiclass")
    model = SVC().fit(X, y)
    for arguments, message in [
        ({"format": "pmml"}, "format"),
        ({"dtype": "float16"}, "float16"),
        ({"number_labels": True}, "does not apply"),
        ({"format": "libsvm", "dtype": "float32"}, "only to the format 'onnx'"),
    ]:
        with pytest.raises(svmsolve.InputError, match=message):
            svmsolve.export_model(model, "model.onnx", **arguments)
    with pytest.raises(svmsolve.UnsupportedError, match="kernel function"):
        svmsolve.export_model(SVC(kernel=lambda a, b: a @ b.T / 1e6).fit(X, y), "model.onnx")
    Path("t.csv").write_text("day,y\n2020-01-01,0\n2020-02-01,1\n2020-01-02,0\n2020-02-03,1\n")
    run_cli("train t.csv -o model")
    assert "dates in 'day'" in run_cli("export model --format onnx -o model.onnx", 1).stderr
    assert not Path("model.onnx").exists()


SKL2ONNX_CASES = [
    ("binary", SVC(), svm.SVC()),
    ("multiclass", NuSVC(kernel="laplacian"), svm.NuSVC()),
    ("binary", LinearSVC(), svm.LinearSVC()),
    ("multiclass", LinearSVC(), svm.LinearSVC()),
    ("multiclass", SVCCV(Cs=[1], gammas=[0.1]), svm.SVC()),
    ("multiclass", SVC(decision_function_shape="ovo"), svm.SVC(decision_function_shape="ovo")),
    ("regression", SVR(), svm.SVR()),
    ("regression", NuSVR(), svm.NuSVR()),
    ("regression", LinearSVR(), svm.LinearSVR()),
    ("regression", SVRCV(Cs=[1], gammas=[0.1]), svm.SVR()),
    ("binary", OneClassSVM(), svm.OneClassSVM()),
]


@pytest.mark.parametrize(("dataset", "estimator", "peer"), SKL2ONNX_CASES, ids=str)
@pytest.mark.parametrize(("dtype", "opset"), [("float32", None), ("float32", 12), ("float64", 17)])
@pytest.mark.sampled(6)
def test_skl2onnx_converts_pipeline_with_its_conventions(dataset, estimator, peer, dtype, opset):
    to_onnx = pytest.importorskip("skl2onnx").to_onnx
    X, y, X_test = load_split(dataset)
    X_test = X_test.astype(dtype)
    model = make_pipeline(StandardScaler(), clone(estimator)).fit(X, y)
    outputs = run_graph(to_onnx(model, X_test[:1], target_opset=opset), X_test)
    peer_model = clone(peer).fit(StandardScaler().fit_transform(X), y)
    peer_outputs = run_graph(to_onnx(peer_model, X_test[:1].astype(np.float32)), X_test)
    assert [(name, values.shape) for name, values in outputs.items()] == [
        (name, values.shape) for name, values in peer_outputs.items()
    ]
    X_test = X_test.astype(np.float64)
    if dataset != "regression":
        np.testing.assert_array_equal(outputs.pop("label").ravel(), model.predict(X_test))
    expected = getattr(model, "decision_function", model.predict)(X_test).reshape(len(X_test), -1)
    (actual,) = outputs.values()
    if actual.shape[1] == 2:
        expected = expected * [1, -1]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCES[dtype])


@pytest.mark.parametrize("dataset", ["binary", "multiclass"])
def test_skl2onnx_options_select_the_second_output(dataset):
    to_onnx = pytest.importorskip("skl2onnx").to_onnx
    X, y, X_test = load_split(dataset)
    X_test = X_test.astype(np.float32)
    model = make_pipeline(StandardScaler(), SVC(probability=True)).fit(X, y)
    expected = model.predict_proba(X_test)
    maps = run_graph(to_onnx(model, X_test[:1]), X_test)["output_probability"]
    np.testing.assert_allclose(pd.DataFrame(maps)[model.classes_], expected, atol=1e-4)
    for options in {"zipmap": False}, {SVC: {"zipmap": False}}, {id(model[-1]): {"zipmap": False}}:
        outputs = run_graph(to_onnx(model, X_test[:1], options=options, target_opset=12), X_test)
        np.testing.assert_allclose(outputs["probabilities"], expected, atol=1e-4)
    scores = run_graph(to_onnx(model, X_test[:1], options={"svc__raw_scores": True}), X_test)["probabilities"]
    np.testing.assert_allclose(
        scores[:, 0], model.decision_function(X_test).reshape(len(X_test), -1)[:, 0], atol=1e-4
    )
    with pytest.raises(svmsolve.UnsupportedError, match="zipmap='columns'"):
        to_onnx(model, X_test[:1], options={"zipmap": "columns"})


def test_skl2onnx_converts_column_transformer_pipeline():
    to_onnx = pytest.importorskip("skl2onnx").to_onnx
    table, y = create_table()
    table = (
        table.fillna({"size": 1e4, "label": "none"}).drop(columns="floor").rename(columns={"label": "color"})
    )
    transformer = make_column_transformer((StandardScaler(), ["size"]), (OneHotEncoder(), ["color"]))
    model = make_pipeline(transformer, SVC()).fit(table, y)
    outputs = run_graph(to_onnx(model, table[:1].astype({"color": object})), table)
    np.testing.assert_array_equal(outputs["label"], model.predict(table))
    np.testing.assert_allclose(outputs["probabilities"][:, 0], model.decision_function(table), atol=1e-4)
