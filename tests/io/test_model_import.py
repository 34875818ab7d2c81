"""Imported models are compared with the programs and estimators that made them."""

import gzip
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from command_line import run_cli, run_cli_json
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.base import clone
from sklearn.datasets import dump_svmlight_file
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svmsolve
from svmsolve import FileFormatError, InputError, UnsupportedError

LABELS = np.array([7, -1, 12, 3, 0])  # LIBSVM keeps this order, which is not sorted
COUPLING_TOLERANCE = 0.005  # LIBSVM stops its iteration for the probabilities at about this error
KERNEL_MODEL = """svm_type c_svc
kernel_type rbf
gamma 0.5
nr_class 2
total_sv 2
rho 0
label 1 -1
nr_sv 1 1
SV
1 1:1 
-1 1:-1 
"""  # noqa: W291
LINEAR_MODEL = "solver_type L2R_LR\nnr_class 2\nlabel 1 -1\nnr_feature 2\nbias -1\nw\n1 \n-1 \n"


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_program(command):
    arguments = command.split()
    if shutil.which(arguments[0]) is None:
        pytest.skip(f"{arguments[0]} is not installed")
    subprocess.run(arguments, check=True, capture_output=True)


def make_data(class_count, seed=0, width=3):
    """The classes overlap, so that votes often tie."""
    rng = np.random.default_rng(seed)
    codes = np.arange(100) % class_count
    X = rng.normal(size=(100, width)) + 0.5 * np.cos(np.outer(codes, np.arange(1, width + 1)))
    X[abs(X) < 0.3] = 0
    return X.round(6), LABELS[codes]


def write_data(class_count):
    """The test data has a feature that training lacks, and a row of zeros."""
    dump_svmlight_file(*make_data(class_count), "train", zero_based=False)
    X, y = make_data(class_count, seed=1, width=4)
    X[0] = 0
    dump_svmlight_file(X, y, "test", zero_based=False)
    return X


def assert_predictions_match(X, tolerance=1e-12):
    """Compare the file `expected` with the import of `model`, its saved copy and the command line."""
    expected = np.loadtxt("expected")
    imported = svmsolve.import_model("model")
    svmsolve.save(imported, "saved")
    assert_allclose(imported.predict(X), expected, atol=tolerance)
    assert_allclose(svmsolve.load("saved").predict(sp.csr_matrix(X)), expected, atol=tolerance)
    assert_allclose(np.array(run_cli("predict model test").stdout.split(), float), expected, atol=tolerance)


def assert_probabilities_match(X, tolerance):
    labels = np.array(Path("expected").read_text().splitlines()[0].split()[1:], int)
    expected = np.loadtxt("expected", skiprows=1)[:, 1:][:, np.argsort(labels)]
    svmsolve.save(svmsolve.import_model("model"), "saved")
    assert_allclose(svmsolve.load("saved").predict_proba(X), expected, atol=tolerance)


@pytest.mark.sampled(12)
@pytest.mark.parametrize("kernel", range(4))
@pytest.mark.parametrize(("svm_type", "class_count"), [(0, 2), (0, 5), (1, 4), (2, 2), (3, 4), (4, 4)])
def test_libsvm_file_matches_svm_predict(svm_type, class_count, kernel):
    X = write_data(class_count)
    run_program(f"svm-train -s {svm_type} -t {kernel} -r 0.3 -d 2 train model")
    run_program("svm-predict test model expected")
    assert_predictions_match(X)


def test_tied_votes_follow_the_label_order():
    X = write_data(5)
    run_program("svm-train train model")
    imported = svmsolve.import_model("model")
    assert (imported.predict(X) != imported.classes[imported.decision_function(X).argmax(axis=1)]).any()
    run_program("svm-predict test model expected")
    accuracy = np.mean(np.loadtxt("expected") == make_data(5)[1])
    assert run_cli_json("evaluate model test")["accuracy"] == pytest.approx(accuracy)


@pytest.mark.parametrize("labels", ["1 -1", "-1 1"])
@pytest.mark.parametrize(
    ("program", "text"),
    [
        ("svm-predict", KERNEL_MODEL),
        ("svm-predict", KERNEL_MODEL.replace("c_svc", "one_class")),
        ("liblinear-predict", LINEAR_MODEL),
    ],
    ids=["c_svc", "one_class", "linear"],
)
def test_zero_score_matches_tool(program, text, labels):
    Path("model").write_text(text.replace("label 1 -1", f"label {labels}"))
    Path("test").write_text("1 1:0\n1 1:1\n1 1:-1\n")
    run_program(f"{program} test model expected")
    X = np.array([[0.0], [1.0], [-1.0]])
    assert svmsolve.import_model("model").decision_function(X)[0] == 0
    assert_predictions_match(X)


@pytest.mark.parametrize("class_count", [2, 4])
def test_libsvm_probabilities(class_count):
    X = write_data(class_count)
    run_program("svm-train -b 1 train model")
    run_program("svm-predict -b 1 test model expected")
    assert_probabilities_match(X, COUPLING_TOLERANCE)


def test_libsvm_precomputed_kernel():
    X, y = make_data(3)
    X_test, _ = make_data(3, seed=1)
    for name, rows in ("train", X), ("test", X_test):
        dump_svmlight_file(np.column_stack([np.arange(1, 101), rows @ X.T + 0.123]), y, name)
    run_program("svm-train -t 4 train model")
    run_program("svm-predict test model expected")
    assert_predictions_match(X_test @ X.T + 0.123)
    wider = np.pad(X_test @ X.T + 0.123, ((0, 0), (0, 2)))
    assert_array_equal(svmsolve.load("saved").predict(wider), np.loadtxt("expected"))


@pytest.mark.parametrize("options", ["-s 3 -p 100", "-s 3 -p 100 -t 0"])
def test_libsvm_file_without_support_vectors(options):
    X = write_data(2)
    run_program(f"svm-train {options} train model")
    run_program("svm-predict test model expected")
    assert_predictions_match(X)


def test_libsvm_feature_zero():
    dump_svmlight_file(*make_data(3), "test")
    run_program("svm-train test model")
    run_program("svm-predict test model expected")
    assert_predictions_match(svmsolve.read_libsvm("test", n_features=3)[0].toarray())


@pytest.mark.sampled(12)
@pytest.mark.parametrize(("class_count", "bias"), [(2, 2.5), (4, -1), (3, 1)])
@pytest.mark.parametrize("solver", [0, 1, 2, 3, 4, 5, 6, 7, 11, 12, 13])
def test_liblinear_file_matches_liblinear_predict(solver, class_count, bias):
    X = write_data(class_count)
    run_program(f"liblinear-train -s {solver} -B {bias} train model")
    run_program("liblinear-predict test model expected")
    assert_predictions_match(X)
    if solver in (0, 6, 7):
        run_program("liblinear-predict -b 1 test model expected")
        assert_probabilities_match(X, 1e-6)  # it prints six digits


def test_liblinear_one_class():
    header = "solver_type ONECLASS_SVM\nnr_class 2\nnr_feature 2\nbias -1\nrho 0.5\n"
    Path("model").write_text(header + "w\n1 \n-1 \n")
    assert svmsolve.import_model("model").predict([[1, 0], [1, 0.5], [0, 0]]).tolist() == [1, -1, -1]


def test_compressed_file_with_windows_newlines():
    Path("model.gz").write_bytes(gzip.compress(KERNEL_MODEL.replace("\n", "\r\n").encode()))
    assert svmsolve.import_model(Path("model.gz")).predict([[2.0], [-2.0]]).tolist() == [1, -1]


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (KERNEL_MODEL, "svm_type", "svm_typo", "line 1: 'svm_typo' is an unknown"),
        (KERNEL_MODEL, "rbf", "cubic", "line 2: kernel_type is 'cubic'"),
        (KERNEL_MODEL, "0.5", "nan", "line 3: 'nan' is not a finite number"),
        (KERNEL_MODEL, "gamma 0.5\n", "", "line 8: the header ends without the key 'gamma'"),
        (KERNEL_MODEL, "rho 0", "rho 0 1", "line 6: found 2 values, expected 1"),
        (KERNEL_MODEL, "label 1 -1", "label 1 1", "line 7: label has a repeated value"),
        (KERNEL_MODEL, "nr_sv 1 1", "nr_sv 1 2", "line 8: nr_sv must sum"),
        (KERNEL_MODEL, "-1 1:-1 \n", "", "line 10: the file has 1 support vectors, expected 2"),
        (KERNEL_MODEL, "1:-1 \n", "1:-1", "line 11: the line has no newline"),
        (KERNEL_MODEL, "1:-1", "1:x", "line 11: '1:x'"),
        (KERNEL_MODEL, "1:-1", "1:1e200", "line 11: a value is so large"),
        (KERNEL_MODEL, "\n1 1:1", "\n1:1", "line 10: '1:1' is not a finite number"),
        (KERNEL_MODEL, "rbf", "precomputed", "line 10: expected 0:N"),
        (LINEAR_MODEL, "bias -1", "bias 1", "line 8: the file has 2 lines of weights, expected 3"),
        (LINEAR_MODEL, "\n-1 ", "\n-1 2", "line 8: found 2 values, expected 1"),
        (LINEAR_MODEL, LINEAR_MODEL, "1 1:2\n", "line 1: expected svm_type or solver_type"),
    ],
    ids=lambda value: value[:12].strip(),
)
def test_damaged_file_error_names_the_line(text, old, new, message):
    Path("model").write_text(text.replace(old, new))
    with pytest.raises(FileFormatError, match=f"model, {message}"):
        svmsolve.import_model("model")


@pytest.mark.parametrize("text", [KERNEL_MODEL, LINEAR_MODEL], ids=["libsvm", "liblinear"])
def test_every_truncation_is_an_error(text):
    for length in range(len(text)):
        Path("model").write_text(text[:length])
        with pytest.raises(FileFormatError, match=r"model, line \d"):
            svmsolve.import_model("model")


@pytest.mark.parametrize("options", ["-s 0 -t 0", "-s 1", "-s 2", "-s 3 -t 0", "-s 4"])
@pytest.mark.sampled(1)
def test_commands_take_a_libsvm_file(options):
    write_data(3)
    run_program(f"svm-train {options} train model")
    assert "LIBSVM model" in run_cli("show model").stdout
    fields = run_cli_json("show model")
    assert (fields["imported_from"], fields["C"], fields["nu"]) == ("LIBSVM", None, None)
    assert run_cli_json("evaluate model test")["rows"] == 100
    command = "zones test --model model"
    if fields["task"] == "regression":
        assert "--epsilon" in run_cli(command, exit_code=1).stderr
        command += " --epsilon 0.1"
    assert sum(run_cli_json(command)["zones"].values()) == 100
    assert "LIBSVM model" in run_cli(f"{command} --plot zones.svg").stdout
    assert Path("zones.svg").exists()


@pytest.mark.filterwarnings("ignore::FutureWarning")  # scikit-learn deprecates `probability`
@pytest.mark.parametrize(
    ("class_count", "convert"), [(2, sp.csr_matrix), (5, np.asarray), (3, sp.csr_matrix)]
)
@pytest.mark.parametrize(
    "estimator",
    [
        svm.SVC(probability=True, random_state=0),
        svm.SVC(kernel="linear", decision_function_shape="ovo"),
        svm.SVC(kernel="poly", break_ties=True, class_weight="balanced"),
        svm.NuSVC(kernel="sigmoid"),
        svm.SVR(),
        svm.NuSVR(kernel="linear"),
        svm.OneClassSVM(),
        svm.LinearSVC(intercept_scaling=3),
        svm.LinearSVC(penalty="l1", fit_intercept=False),
        svm.LinearSVC(multi_class="crammer_singer", C=0.01),
        svm.LinearSVR(C=0.1),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_estimator_matches_scikit_learn(estimator, class_count, convert):
    X, y = make_data(class_count)
    estimator = clone(estimator).fit(convert(X), y)
    svmsolve.save(svmsolve.import_model(estimator), "saved")
    loaded = svmsolve.load("saved")
    X_test = np.vstack([make_data(class_count, seed=1)[0], np.zeros(3)])
    assert_allclose(loaded.predict(X_test), estimator.predict(X_test), atol=1e-10)
    if hasattr(estimator, "decision_function"):
        assert_allclose(loaded.decision_function(X_test), estimator.decision_function(X_test), atol=1e-10)
    if hasattr(estimator, "predict_proba"):
        assert_allclose(
            loaded.predict_proba(X_test), estimator.predict_proba(X_test), atol=COUPLING_TOLERANCE
        )


def test_search_of_a_pipeline_with_text_labels():
    X, y = make_data(4)
    frame = pd.DataFrame(X, columns=list("abc"))
    search = GridSearchCV(make_pipeline(StandardScaler(), svm.SVC()), {"svc__C": [1, 2]}, cv=2)
    imported = svmsolve.import_model(search.fit(frame, y.astype(str)))
    assert_array_equal(imported.predict(frame), search.predict(frame))
    assert not imported.certified
    with pytest.raises(AttributeError, match="no certificate"):
        _ = imported.gap


def test_unsupported_sources():
    with pytest.raises(InputError, match="not fitted"):
        svmsolve.import_model(svm.SVC())
    with pytest.raises(InputError, match="StandardScaler"):
        svmsolve.import_model(StandardScaler())
    with pytest.raises(UnsupportedError, match="kernel function"):
        svmsolve.import_model(svm.SVC(kernel=lambda a, b: a @ b.T).fit(*make_data(2)))
