"""Inputs on which a saved, exported or pickled model could silently differ from the fitted one."""

import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import skops.io
from click.testing import CliRunner
from sklearn import svm
from sklearn.datasets import load_breast_cancer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, scale

import svmsolve
from svmsolve.cli.main import main

X_SMALL = np.arange(8.0).reshape(4, 2)
Y_SMALL = [0, 1, 0, 1]


def fit_encoded(X, y):
    return make_pipeline(OneHotEncoder(handle_unknown="ignore"), svmsolve.SVC(C=100)).fit(X, y)


def predict_training_file(directory, first, second):
    data_file, model_file = directory / "data.csv", directory / "model"
    data_file.write_text("c,y\n" + f"{first},a\n{second},b\n{first},a\n" * 2)
    X = pd.read_csv(data_file)
    svmsolve.save(fit_encoded(X[["c"]], X["y"]), model_file)
    return CliRunner().invoke(main, ["predict", str(model_file), str(data_file)])


@pytest.mark.parametrize("cells", [("TRUE", "FALSE"), ("red", "None")])
def test_command_line_reads_categories_as_pandas_did(tmp_path, cells):
    assert predict_training_file(tmp_path, *cells).stdout.split() == list("abaaba")


def test_command_line_rejects_categories_that_differ_only_in_padding(tmp_path):
    result = predict_training_file(tmp_path, "red", " red")
    assert result.exit_code == 1
    assert "two categories" in result.stderr


def test_onnx_rejects_distinct_missing_categories(tmp_path):
    X = pd.DataFrame({"c": pd.Series([None, "u", np.nan], dtype=object)})
    with pytest.raises(svmsolve.UnsupportedError, match="one missing value"):
        svmsolve.export_model(fit_encoded(X, [0, 1, 1]), tmp_path / "model.onnx")


def test_save_rejects_an_overridden_predict(tmp_path):
    class Thresholded(svmsolve.SVC):
        def predict(self, X):
            return self.decision_function(X) > 1

    with pytest.raises(svmsolve.InputError, match="Thresholded overrides predict"):
        svmsolve.save(Thresholded().fit(X_SMALL, Y_SMALL), tmp_path / "model")


def test_imported_linear_svc_keeps_balanced_weights(tmp_path):
    X, y = load_breast_cancer(return_X_y=True)
    X = scale(X)
    model = svm.LinearSVC(class_weight="balanced", fit_intercept=False, tol=1e-8).fit(X, y)
    svmsolve.save(svmsolve.import_model(model), tmp_path / "model")
    assert svmsolve.audit(svmsolve.load(tmp_path / "model"), X, y).gap < 1e-6


def test_audit_rejects_class_weight_for_an_imported_nu_svc():
    imported = svmsolve.import_model(svm.NuSVC().fit(X_SMALL, Y_SMALL))
    with pytest.raises(svmsolve.InputError, match="ignores class weights"):
        svmsolve.audit(imported, X_SMALL, Y_SMALL, class_weight={0: 3})


@pytest.mark.parametrize(
    ("index", "supports_skops"),
    [
        (pd.Index([None, 2**60 + 1, 2**60 + 2, 3], dtype="Int64"), True),
        (pd.period_range("2020", periods=4, freq="M"), True),
        (pd.interval_range(0, 4), True),
        (pd.Index(map(Decimal, range(4)), dtype=pd.ArrowDtype(pa.decimal128(9, 2))), False),
    ],
)
def test_serialization_keeps_the_training_index(index, supports_skops):
    model = svmsolve.SVC().fit(pd.DataFrame(X_SMALL, index=index), Y_SMALL)
    copies = [pickle.loads(pickle.dumps(model))]
    if supports_skops:
        copies.append(skops.io.loads(skops.io.dumps(model), trusted=[svmsolve.SVC]))
    for copy in copies:
        pd.testing.assert_index_equal(copy.to_frame().index.sort_values(), index.sort_values())


def test_pickle_keeps_a_cyclic_user_attribute():
    model = svmsolve.SVC().fit(X_SMALL, Y_SMALL)
    model.notes = {}
    model.notes["self"] = model.notes
    notes = pickle.loads(pickle.dumps(model)).notes
    assert notes["self"] is notes
