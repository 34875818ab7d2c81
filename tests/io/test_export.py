import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from command_line import run_cli, run_cli_json
from libsvm import svmutil
from sklearn.compose import make_column_transformer
from sklearn.datasets import dump_svmlight_file
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import svmsolve


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_data(classes, zero_based=False):
    rng = np.random.default_rng(classes)
    codes = np.arange(120) % classes
    X = rng.normal(size=(120, 3)) + 1.5 * rng.normal(size=(classes, 3))[codes]
    X[abs(X) < 0.4], X[0] = 0, 0
    X, y = X * [1, 2, 0.5], np.array([7, -1, 3, 12])[codes]
    dump_svmlight_file(X, y, "data", zero_based=zero_based)
    return X, y


def assert_libsvm_agrees(data="data"):
    """Compare every pair's score, and every label whose votes are not tied."""
    saved, (y, rows) = svmsolve.load("model"), svmutil.svm_read_problem(data)
    labels, _, values = svmutil.svm_predict(y, rows, svmutil.svm_load_model("exported"), "-q")
    X = saved.preprocessing.transform(svmsolve.read_libsvm("data")[0])
    scores, class_count = saved.model.scorer.compute_scores(saved.model.validate_rows(X)), len(saved.classes)
    first, second = np.triu_indices(class_count, 1)
    actual = np.zeros((class_count, class_count, len(y)))
    actual[first, second] = scores
    tolerance = 1e-10 if data == "data" else 1e-3  # svm-scale prints six digits
    np.testing.assert_allclose(
        np.transpose(values), actual[class_count - 1 - second, class_count - 1 - first], atol=tolerance
    )
    votes = np.round(saved.model.decision_function(X))
    is_unambiguous = (
        np.ones(len(y), bool) if class_count == 2 else (votes == votes.max(axis=1)[:, None]).sum(axis=1) == 1
    )
    assert is_unambiguous.mean() > 0.9
    np.testing.assert_array_equal(np.array(labels)[is_unambiguous], saved.model.predict(X)[is_unambiguous])


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(
    "options",
    [
        "",
        "--no-intercept",
        "--scale standard",
        "--kernel rbf",
        "--kernel poly --degree 2 --coef0 1",
        "--kernel sigmoid --gamma 0.01",
    ],
)
@pytest.mark.sampled(3)
def test_libsvm_gives_the_same_scores(classes, options):
    write_data(classes)
    run_cli(f"train data -o model {options}")
    run_cli("export model -o exported")
    assert_libsvm_agrees()
    assert run_cli("export model").stdout == Path("exported").read_text()


@pytest.mark.filterwarnings("ignore:.*feature 0")
@pytest.mark.parametrize("options", ["--scale range", "--kernel rbf"])
def test_feature_zero_keeps_its_index(options):
    write_data(2, zero_based=True)
    run_cli(f"train data -o model {options}")
    run_cli("export model -o exported")
    assert_libsvm_agrees()


@pytest.mark.skipif(not shutil.which("svm-scale"), reason="needs LIBSVM's programs")
@pytest.mark.parametrize("scale", ["standard", "range"])
def test_scaled_kernel_model_writes_range_file(scale):
    write_data(2)
    run_cli(f"train data -o model --kernel rbf --scale {scale}")
    assert "-o FILE" in run_cli("export model", 1).stderr
    assert "svm-scale -r exported.range" in run_cli("export model -o exported").stderr
    Path("scaled").write_bytes(subprocess.check_output(["svm-scale", "-r", "exported.range", "data"]))
    assert_libsvm_agrees("scaled")
    subprocess.run(["svm-predict", "-q", "scaled", "exported", "labels"], check=True)
    assert Path("labels").read_text() == run_cli("predict model data").stdout


def test_number_labels_exports_text_classes():
    X, y = write_data(2)
    pd.DataFrame(X, columns=list("abc")).assign(kind=np.where(y > 0, "yes", "no")).to_csv(
        "t.csv", index=False
    )
    run_cli("train t.csv -o model")
    assert "--number-labels" in run_cli("export model", 1).stderr
    notes = run_cli("export model -o exported --number-labels").stderr
    assert "0='no', 1='yes'" in notes and "1='a', 2='b', 3='c'" in notes
    labels = svmutil.svm_predict([], X, svmutil.svm_load_model("exported"), "-q")[0]
    assert [["no", "yes"][int(label)] for label in labels] == run_cli("predict model t.csv").stdout.split()


@pytest.mark.parametrize(
    ("training", "message"),
    [
        ("data --kernel laplacian", "laplacian"),
        ("data --multiclass ovr", "one-vs-rest"),
        ("data --kernel rbf --scale range", "feature 0"),
        ("t.csv", "one-hot encoding of 'color'"),
    ],
)
def test_unsupported_model_is_rejected(training, message):
    write_data(3, zero_based=True)
    Path("t.csv").write_text("color,y\nred,0\nblue,1\nred,0\nblue,1\n")
    run_cli(f"train {training} -o model")
    assert message in run_cli("export model -o exported", 1).stderr
    assert not Path("exported").exists()


SINGLE_SCORE_CASES = [
    ("--task regression", "epsilon_svr"),
    ("--task regression --scale standard --loss squared_hinge", "epsilon_svr"),
    ("--task regression --kernel poly --degree 2 --loss smooth_hinge", "epsilon_svr"),
    ("--task regression --kernel rbf --epsilon 100", "epsilon_svr"),  # no support vectors
    ("--task regression --nu 0.3 --scale range", "nu_svr"),
    ("--task regression --nu 0.3 --kernel rbf", "nu_svr"),
    ("--task one_class --nu 0.2", "one_class"),
    ("--task one_class --nu 0.9 --kernel linear --scale maxabs", "one_class"),
]


@pytest.mark.parametrize(("options", "svm_type"), SINGLE_SCORE_CASES)
def test_libsvm_gives_the_same_values(options, svm_type):
    X = write_data(4)[0]
    run_cli(f"train data -o model --scale none {options}")
    run_cli("export model -o exported")
    assert Path("exported").read_text().startswith(f"svm_type {svm_type}\n")
    values = svmutil.svm_predict([], X, svmutil.svm_load_model("exported"), "-q")[2]
    np.testing.assert_allclose(
        np.ravel(values), run_cli_json("predict model data --scores")["scores"], atol=1e-9
    )
    assert "applies only to classifiers" in run_cli("export model --number-labels", 1).stderr


@pytest.mark.skipif(not shutil.which("svm-predict"), reason="needs LIBSVM's programs")
@pytest.mark.parametrize(
    "options",
    [
        *(options for options, _ in SINGLE_SCORE_CASES),
        "--task regression --kernel rbf --scale standard",
        "--task one_class --scale maxabs",
    ],
)
def test_svm_predict_gives_the_same_predictions(options):
    write_data(2)
    run_cli(f"train data -o model --scale none {options}")
    data = "data"
    if range_file := run_cli_json("export model -o exported")["range"]:
        data = "scaled"
        Path(data).write_bytes(subprocess.check_output(["svm-scale", "-r", range_file, "data"]))
    subprocess.run(["svm-predict", "-q", data, "exported", "expected"], check=True)
    run_cli("predict model data -o actual")
    tolerance = 1e-3 if range_file else 1e-9  # svm-scale prints six digits
    is_unambiguous = np.abs(run_cli_json("predict model data --scores")["scores"]) > tolerance
    assert is_unambiguous.mean() > 0.8
    np.testing.assert_allclose(
        np.loadtxt("expected")[is_unambiguous], np.loadtxt("actual")[is_unambiguous], atol=tolerance
    )


# Uses svm-predict: for nu_svc, libsvm's Python package allocates only one pair's score, and crashes.
@pytest.mark.skipif(not shutil.which("svm-predict"), reason="needs LIBSVM's programs")
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("options", ["--nu 0.7 --scale standard", "--nu 0.5 --kernel rbf"])
def test_svm_predict_gives_the_same_labels_with_nu(classes, options):
    write_data(classes)
    run_cli(f"train data -o model {options}")
    run_cli("export model -o exported")
    assert Path("exported").read_text().startswith("svm_type nu_svc\n")
    subprocess.run(["svm-predict", "-q", "data", "exported", "expected"], check=True)
    actual = run_cli_json("predict model data --scores")
    votes = np.round(actual["scores"]).reshape(120, -1)
    is_unambiguous = (votes == votes.max(axis=1)[:, None]).sum(axis=1) == 1
    assert is_unambiguous.mean() > 0.9
    np.testing.assert_array_equal(
        np.loadtxt("expected")[is_unambiguous], np.array(actual["labels"], float)[is_unambiguous]
    )


def test_zero_score_is_inlier_in_libsvm():
    X = np.array([[1.0, 0], [-1, 0], [0, 1], [0, -1]])
    svmsolve.save(svmsolve.solve(X, task="one_class"), "model")
    run_cli("export model -o exported")
    labels = svmutil.svm_predict([], X, svmutil.svm_load_model("exported"), "-q")[0]
    assert labels == svmsolve.load("model").predict(X).tolist() == [1] * 4


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("options", ["--scale standard", "--kernel rbf", "--kernel rbf --class-weight 7=0"])
def test_libsvm_gives_the_same_probabilities(classes, options):
    X, _ = write_data(classes)
    run_cli(f"train data -o model --probability {options}")
    assert "-b 1" in run_cli("export model -o exported").stderr
    exported = svmutil.svm_load_model("exported")
    expected = np.array(svmutil.svm_predict(*svmutil.svm_read_problem("data"), exported, "-q -b 1")[2])
    # LIBSVM floors a pair's probability, and stops its coupling early.
    tolerance = 1e-6 if classes == 2 else 5e-3
    actual = svmsolve.load("model").predict_proba(X)
    np.testing.assert_allclose(expected[:, np.argsort(exported.get_labels())], actual, atol=tolerance)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_pipeline_scaling_is_exported(kernel):
    X, y = write_data(2)
    pipeline = make_pipeline(StandardScaler(), MinMaxScaler(), svmsolve.SVC(kernel=kernel)).fit(X, y)
    svmsolve.save(pipeline, "model")
    run_cli("export model -o exported")
    rows = X
    if kernel == "rbf":
        _, lows, highs = np.loadtxt("exported.range", skiprows=2).T
        rows = 2 * (X - lows) / (highs - lows) - 1
    values = svmutil.svm_predict(y, rows.tolist(), svmutil.svm_load_model("exported"), "-q")[2]
    np.testing.assert_allclose(np.ravel(values), pipeline.decision_function(X), atol=1e-10)
    svmsolve.save(pipeline.set_params(minmaxscaler__clip=True), "model")
    assert "clip=False" in run_cli("export model -o exported", 1).stderr


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("options", ["l1 -C 0.1", "l1 -C 0.05 --scale standard", "elasticnet --l1-ratio 0.9"])
def test_sparse_weights_are_exported(classes, options):
    write_data(classes)
    run_cli(f"train data -o model --penalty {options}")
    run_cli("export model -o exported")
    assert_libsvm_agrees()


def test_sparse_multiclass_weights_on_wide_data_are_exported():
    y = np.arange(120) % 4
    X = sp.random(120, 60_000, density=2e-4, format="lil", random_state=0)
    X[np.arange(120), y] = 3
    dump_svmlight_file(X.tocsr(), y, "data", zero_based=False)
    run_cli("train data -o model --penalty l1")
    assert sp.issparse(svmsolve.load("model").w)
    run_cli("export model -o exported")
    assert_libsvm_agrees()


def run_predictor(program, *options, model="exported"):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    subprocess.run([program, "-q", *options, "data", model, "predictions"], check=True)
    return np.loadtxt("predictions", skiprows=1 if options else 0)


@pytest.mark.parametrize(
    ("class_count", "estimator"),
    [
        (2, svmsolve.LinearSVC()),
        (2, svmsolve.NuSVC(kernel="linear")),
        (4, svmsolve.LinearSVC(penalty="l1")),
        (4, svmsolve.SVC(kernel="linear", multiclass="ovr", class_weight={7: 0})),
        (3, svmsolve.LinearSVC(class_weight={3: 0})),
        (4, svmsolve.LinearSVR()),
        (4, svmsolve.NuSVR(kernel="linear")),
    ],
    ids=str,
)
def test_liblinear_predict_gives_the_same_predictions(class_count, estimator):
    X, y = write_data(class_count)
    model = make_pipeline(StandardScaler(), estimator).fit(X, y)
    svmsolve.export_model(model, "exported", format="liblinear")
    np.testing.assert_allclose(run_predictor("liblinear-predict"), model.predict(X), atol=1e-9)
    svmsolve.save(model, "model")
    assert run_cli("export model --format liblinear").stdout == Path("exported").read_text()


def test_liblinear_gives_the_same_one_class_scores():
    liblinear = pytest.importorskip("liblinear.liblinearutil")  # Debian's programs predate one-class models
    X = write_data(2)[0]
    model = make_pipeline(MinMaxScaler(), svmsolve.OneClassSVM(kernel="linear")).fit(X, None)
    svmsolve.export_model(model, "exported", format="liblinear")
    scores = liblinear.predict([], X, liblinear.load_model("exported"), "-q")[2]
    np.testing.assert_allclose(np.ravel(scores), model.decision_function(X), atol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [("--kernel rbf", "rbf kernel"), ("", "one-vs-one"), ("--multiclass ovr", "feature 0")],
)
def test_liblinear_rejects_unsupported_model(options, message):
    write_data(3, zero_based=True)
    run_cli(f"train data -o model {options}")
    assert message in run_cli("export model --format liblinear -o exported", 1).stderr


@pytest.mark.parametrize(
    ("format", "program"), [("libsvm", "svm-predict"), ("liblinear", "liblinear-predict")]
)
def test_selected_columns_keep_their_feature_indices(format, program):
    X, y = write_data(2)
    transformer = make_column_transformer((StandardScaler(), [2, 0]))
    model = make_pipeline(transformer, svmsolve.LinearSVR()).fit(X, y)
    svmsolve.export_model(model, "exported", format=format)
    np.testing.assert_allclose(run_predictor(program), model.predict(X), atol=1e-9)


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize(
    "training",
    [
        *(f"svm-train -s {svm_type} -t {kernel} -n 0.3" for svm_type in range(5) for kernel in (0, 2)),
        "svm-train -b 1 -t 1",
        *(f"liblinear-train -s {solver} -B {bias}" for solver in (0, 1, 4, 11) for bias in (-1, 2)),
    ],
)
@pytest.mark.sampled(12)
def test_imported_model_is_exported_with_the_same_predictions(training, class_count):
    program, *options = training.split()
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    X, y = write_data(class_count)
    dump_svmlight_file(X, np.random.default_rng(0).permutation(y), "training", zero_based=False)  # tied votes
    subprocess.run([program, "-q", *options, "training", "original"], check=True, capture_output=True)
    dump_svmlight_file(X + 0.1, y, "data", zero_based=False)
    run_cli(f"export original -o exported --format {'libsvm' if program == 'svm-train' else 'liblinear'}")
    predictor = program.replace("train", "predict")
    expected = run_predictor(predictor, model="original")
    np.testing.assert_allclose(run_predictor(predictor), expected, atol=1e-9)
    if training.startswith(("svm-train -b 1", "liblinear-train -s 0")):
        expected = run_predictor(predictor, "-b", "1", model="original")
        np.testing.assert_allclose(run_predictor(predictor, "-b", "1"), expected, atol=1e-9)
