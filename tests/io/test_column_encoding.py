"""Saved pipelines with a ColumnTransformer, an imputer or an encoder are compared with the pipelines."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from command_line import run_cli, run_cli_json
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.inspection import permutation_importance
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, OrdinalEncoder, RobustScaler, StandardScaler

import svmsolve
from svmsolve import SVC, FileFormatError, InputError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:Found unknown categories", "ignore:Skipping features")

NUMBERS = ["age", "income"]
CATEGORIES = ["city", "rooms", "is_member"]


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_frame(seed=0):
    """With a nonzero seed, some categories are unknown."""
    rng = np.random.default_rng(seed)
    cities = np.array(["Oslo"] * 5 + ["nan", "Rome", "Rome", np.nan, np.nan, f"City {seed}"], object)
    frame = pd.DataFrame(
        {
            "age": rng.normal(40, 10, 90),
            "city": rng.choice(cities, 90),
            "income": rng.normal(1e5, 1e3, 90),
            "rooms": rng.choice([1, 1, 1, 2, 2, 3 + seed], 90),
            "is_member": rng.random(90) < 0.5,
            "empty": np.nan,
        }
    )
    y = np.where(frame["age"] + 10 * (frame["city"] == "Oslo") > 45, "yes", "no")
    frame.loc[rng.random(90) < 0.1, "age"] = np.nan
    return frame, y


def make_transformer(**encoder_options):
    return make_column_transformer(
        (make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()), NUMBERS),
        (OneHotEncoder(**{"handle_unknown": "ignore"} | encoder_options), CATEGORIES),
    )


def save_and_load(model):
    svmsolve.save(model, "model")
    return svmsolve.load("model")


def assert_round_trip(transformer, X, y, X_test):
    pipeline = make_pipeline(clone(transformer), SVC()).fit(X, y)
    loaded = save_and_load(pipeline)
    features = loaded.prepared(X_test), pipeline[:-1].transform(X_test)
    assert_allclose(
        *(each.toarray() if sp.issparse(each) else np.array(each, float) for each in features), atol=1e-9
    )
    assert_allclose(loaded.decision_function(X_test), pipeline.decision_function(X_test), atol=1e-9)


@pytest.mark.sampled(8)
@pytest.mark.parametrize("drop", [None, "first", "if_binary", ["Oslo", 1, True]], ids=str)
@pytest.mark.parametrize("handle_unknown", ["ignore", "infrequent_if_exist", "warn"])
@pytest.mark.parametrize("grouping", [{}, {"min_frequency": 12}], ids=str)
def test_encoder_options(drop, handle_unknown, grouping):
    transformer = make_transformer(drop=drop, handle_unknown=handle_unknown, **grouping)
    assert_round_trip(transformer, *make_frame(), make_frame(1)[0])


TRANSFORMERS = {
    "max_categories": make_transformer(max_categories=2, drop="first", handle_unknown="infrequent_if_exist"),
    "selectors": make_column_transformer(
        (SimpleImputer(strategy="median"), make_column_selector(dtype_include=float)),
        ("drop", ["city"]),
        (StandardScaler(), []),
        remainder="passthrough",
    ),
    "indices_and_remainder": make_column_transformer(
        (make_pipeline(MinMaxScaler(clip=True), SimpleImputer(add_indicator=True)), slice(0, 3, 2)),
        (SimpleImputer(keep_empty_features=True), [-1]),
        remainder=make_pipeline(OneHotEncoder(handle_unknown="ignore", sparse_output=False), RobustScaler()),
    ),
    "imputed_text": make_column_transformer(
        *(
            (make_pipeline(imputer, OneHotEncoder(handle_unknown="ignore")), ["city"])
            for imputer in (
                SimpleImputer(strategy="most_frequent"),
                SimpleImputer(strategy="constant"),
                SimpleImputer(strategy="constant", missing_values=pd.NA, fill_value="Oslo"),
            )
        )
    ),
    "encoded_indicator": make_column_transformer(
        (
            make_pipeline(
                SimpleImputer(strategy="most_frequent", add_indicator=True),
                OneHotEncoder(handle_unknown="ignore"),
            ),
            ["city"],
        )
    ),
    "weights": ColumnTransformer(
        [
            ("a", SimpleImputer(missing_values=1, add_indicator=True), ["rooms"]),
            ("b", "passthrough", ["rooms"]),
        ],
        transformer_weights={"b": 0.3},
    ),
    "chained": make_pipeline(
        make_transformer(),
        make_column_transformer((MinMaxScaler(), [5, 0, 3, 4, 9]), ("passthrough", [6, 8])),
        SimpleImputer(),
    ),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_column_transformer(name):
    assert_round_trip(TRANSFORMERS[name], *make_frame(), make_frame(1)[0])


@pytest.mark.parametrize("dtype", ["category", "str", object])
def test_text_dtypes(dtype):
    X, y = make_frame()
    X = X.astype({"city": dtype})
    assert_round_trip(make_transformer(), X, y, X)


def test_nullable_dtypes():
    X, y = make_frame()
    X = X.convert_dtypes()
    imputer = SimpleImputer(missing_values=pd.NA, strategy="most_frequent", add_indicator=True)
    transformer = make_column_transformer(
        (make_pipeline(imputer, OneHotEncoder()), ["city"]), (SimpleImputer(), NUMBERS)
    )
    assert_round_trip(transformer, X, y, X)


def test_steps_without_column_transformer():
    X, y = make_frame()
    X_test = make_frame(1)[0]
    imputer = make_pipeline(SimpleImputer(), StandardScaler(with_mean=False))
    for convert in np.asarray, sp.csr_matrix:
        assert_round_trip(imputer, convert(X[NUMBERS].to_numpy()), y, convert(X_test[NUMBERS].to_numpy()))
    rows = [["a", 1], [None, 2], [np.nan, 1]] * 30
    assert_round_trip(OneHotEncoder(), np.array(rows, object), y, np.array(rows, object))


def test_many_categories_stay_sparse():
    X = pd.DataFrame({"key": np.arange(3000).astype(str), "value": np.arange(3000.0)})
    transformer = make_column_transformer((OneHotEncoder(), ["key"]), (StandardScaler(), ["value"]))
    pipeline = make_pipeline(transformer, svmsolve.LinearSVC()).fit(X, X["value"] > 1000)
    loaded = save_and_load(pipeline)
    assert loaded.prepared(X).nnz == 6000
    assert_allclose(loaded.decision_function(X), pipeline.decision_function(X), atol=1e-9)


def test_inputs_and_command_line():
    X, y = make_frame()
    pipeline = make_pipeline(make_transformer(), svmsolve.LinearSVC()).fit(X, y)
    loaded = save_and_load(pipeline)
    X_test = make_frame(1)[0]
    expected = pipeline.decision_function(X_test)
    reordered = X_test[CATEGORIES + NUMBERS].assign(extra="text", label=y)
    assert_allclose(loaded.decision_function(reordered), expected)
    assert_allclose(loaded.decision_function(X_test.to_numpy().tolist()), expected)
    assert "city=Oslo" in str(loaded.explain(X_test.iloc[np.argmax(X_test["city"] == "Oslo")]))
    reordered.to_csv("test.csv", index=False)
    assert_allclose(run_cli_json("predict model test.csv --scores")["scores"], expected)
    assert sum(run_cli_json("zones test.csv --model model --label label")["zones"].values()) == 90
    assert "city=Oslo" in run_cli("show model").stdout


def test_invalid_input_error_names_the_column():
    X, y = make_frame()
    transformer = make_column_transformer((OneHotEncoder(), ["city"]), (StandardScaler(), ["income"]))
    loaded = save_and_load(make_pipeline(transformer, SVC()).fit(X, y))
    inputs_by_message = {
        "unknown category 'Bern' at row 0, column 'city'": X.assign(city="Bern"),
        "NaN at row 0, column 'income'": X.assign(income=np.nan),
        "column 'income' of X is not numeric": X.assign(income="high"),
        "lacks the columns 'city'": X[NUMBERS],
        "expected rows with 6 columns": np.zeros((2, 3)),
    }
    for message, invalid in inputs_by_message.items():
        with pytest.raises(InputError, match=message):
            loaded.predict(invalid)


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        ([OrdinalEncoder()], "ordinalencoder"),
        ([StandardScaler(), OneHotEncoder()], "onehotencoder"),
        ([StandardScaler(), SimpleImputer(missing_values=0)], "simpleimputer"),
        ([MinMaxScaler(clip=True), SimpleImputer(strategy="constant", fill_value=-1)], "simpleimputer"),
        ([SimpleImputer(missing_values=1), SimpleImputer(missing_values=2)], "simpleimputer-2"),
    ],
)
def test_unsupported_step_error_names_the_step(steps, name):
    transformer = make_column_transformer((make_pipeline(*steps), ["rooms"]))
    with pytest.raises(UnsupportedError, match=f"step '{name}'"):
        svmsolve.save(make_pipeline(transformer, SVC()).fit(*make_frame()), "model")


def test_searches():
    X, y = make_frame()
    outer = GridSearchCV(make_pipeline(make_transformer(), SVC()), {"svc__C": [0.01, 10]}, cv=2)
    inner = make_pipeline(make_transformer(), GridSearchCV(SVC(), {"C": [0.01, 10]}, cv=2))
    for search in outer, inner:
        assert_allclose(save_and_load(search.fit(X, y)).decision_function(X), search.decision_function(X))
    with pytest.raises(InputError, match="refit=True"):
        svmsolve.save(clone(outer).set_params(refit=False).fit(X, y), "model")


@pytest.mark.parametrize(
    ("estimator", "scoring"), [(SVC(), None), (SVC(), "roc_auc"), (svmsolve.SVR(), None)]
)
def test_permutation_importance(estimator, scoring):
    X, y = make_frame()
    pipeline = make_pipeline(make_transformer(), estimator).fit(X, y == "yes")
    loaded = save_and_load(pipeline)
    actual, expected = (
        permutation_importance(model, X, y == "yes", scoring=scoring, n_repeats=1, random_state=0).importances
        for model in (loaded, pipeline)
    )
    assert_allclose(actual, expected, atol=1e-9)
    assert_array_equal(getattr(loaded, "classes_", []), getattr(pipeline, "classes_", []))


def read_members():
    with zipfile.ZipFile("model") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_lowest_version_is_written():
    X, y = make_frame()
    for step, version in (StandardScaler(), 2), (SimpleImputer(), 3):
        svmsolve.save(make_pipeline(step, SVC()).fit(X[["rooms"]], y), "model")
        assert json.loads(read_members()["model.json"])["version"] == version


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"source": 0', '"source": 6'),
        ('"source": 0', '"source": -1'),
        ('"codes": [0, 1]', '"codes": [0, 2]'),
        ('"codes": [0, 1]', '"codes": [0]'),
        ('"width": 1', '"width": 2'),
        ('"unknown_code": -1', '"unknown_code": -2'),
        ('"Oslo"', '"Rome"'),
        ('"input_count": 6', '"input_count": 7'),
        ('"missing_value": "nan"', '"missing_value": "text"'),
        ('"tie_order": null', '"tie_order": [0, 2]'),
        ('"origin": null', '"origin": {"tool": "LIBSVM"}'),
    ],
)
def test_load_validates_version_3(old, new):
    svmsolve.save(make_pipeline(make_transformer(), SVC()).fit(*make_frame()), "model")
    members = read_members()
    members["model.json"] = members["model.json"].replace(old.encode(), new.encode())
    with zipfile.ZipFile("model", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    with pytest.raises(FileFormatError, match="corrupt"):
        svmsolve.load("model")
