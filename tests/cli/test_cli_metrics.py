"""`evaluate`, `train --test` and `train --folds`, against scikit-learn."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn.svm
from command_line import run_cli, run_cli_json
from sklearn import metrics
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import svmsolve
from svmsolve.cli.folds import assign_shuffled_folds, assign_stratified_folds
from svmsolve.cli.metrics.common import compute_auc


def write_classification_table(file, class_sizes, separation=1.5, seed=0):
    rng = np.random.default_rng(seed)
    class_indices = rng.permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
    table = pd.DataFrame(
        {
            "a": separation * class_indices + rng.normal(size=len(class_indices)),
            "b": rng.normal(size=len(class_indices)),
        }
    )
    table["kind"] = [f"k{index:03}" for index in class_indices]
    table.to_csv(file, index=False)
    return table


def write_regression_table(file):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"area": rng.uniform(30, 200, 90)})
    table["price"] = 3000 * table.area + rng.normal(0, 20_000, 90)
    table.to_csv(file, index=False)
    return table


@pytest.mark.parametrize("seed", range(20))
def test_auc_with_ties_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    scores = rng.integers(0, 1 + seed, 40).astype(float)
    is_positive = rng.permutation(40) <= seed
    assert compute_auc(scores, is_positive) == pytest.approx(metrics.roc_auc_score(is_positive, scores))


@pytest.mark.parametrize(
    ("class_sizes", "options"),
    [([60, 25], ""), ([40, 25, 15], "--kernel rbf"), ([40, 25, 15], "--multiclass ovr")],
)
def test_classification_metrics_match_scikit_learn(class_sizes, options):
    write_classification_table("train.csv", class_sizes)
    test = write_classification_table("test.csv", class_sizes, seed=1)
    trained = run_cli_json(f"train train.csv {options} -o model --test test.csv")
    report = run_cli_json("evaluate model test.csv")
    assert report == trained["test"] | {"task": "classification"}
    assert trained["training"]["correct"] == run_cli_json("evaluate model train.csv")["correct"]
    assert sum(trained["zones"].values()) == sum(class_sizes)

    model = svmsolve.load("model")
    predicted = model.predict(test)
    assert report["confusion"] == metrics.confusion_matrix(test.kind, predicted).tolist()
    assert report["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(test.kind, predicted))
    assert report["baseline"]["accuracy"] == DummyClassifier().fit(test, test.kind).score(test, test.kind)
    by_class = pd.DataFrame(report["by_class"])[["precision", "recall", "f1", "rows"]].astype(float)
    expected = metrics.precision_recall_fscore_support(
        test.kind, predicted, average=None, zero_division=np.nan
    )
    np.testing.assert_allclose(by_class.T, expected)
    y_true = test.kind if len(class_sizes) == 2 else pd.get_dummies(test.kind)
    assert report["auc"] == pytest.approx(metrics.roc_auc_score(y_true, model.decision_function(test)))


def test_missing_labels_are_skipped_and_unseen_labels_count_as_errors():
    table = write_classification_table("train.csv", [30, 30])
    run_cli("train train.csv -o model")
    table.loc[:2, "kind"] = "new"
    table.loc[3:4, "kind"] = None
    table.to_csv("test.csv", index=False)
    labeled = table.dropna()
    predicted = svmsolve.load("model").predict(labeled)
    report = run_cli_json("evaluate model test.csv")
    assert (report["rows"], report["labelled"], report["unknown_labels"]) == (60, 58, {"new": 3})
    assert report["accuracy"] == metrics.accuracy_score(labeled.kind, predicted)
    assert report["balanced_accuracy"] == pytest.approx(
        metrics.recall_score(labeled.kind, predicted, average="macro")
    )
    precisions = metrics.precision_score(labeled.kind, predicted, labels=["k000", "k001"], average=None)
    assert [record["precision"] for record in report["by_class"]] == precisions.tolist()
    assert "(not in training)" in run_cli("evaluate model test.csv").stdout

    table.assign(kind="new").to_csv("test.csv", index=False)
    assert "no row has one of the model's classes" in run_cli("evaluate model test.csv").stderr
    table.rename(columns={"kind": "truth"}).to_csv("test.csv", index=False)
    assert "--label" in run_cli("evaluate model test.csv", 1).stderr
    assert run_cli_json("evaluate model test.csv --label truth") == report


def test_single_class_data_has_no_auc_and_no_warnings():
    table = write_classification_table("train.csv", [30, 30])
    run_cli("train train.csv -o model")
    table[table.kind == "k000"].to_csv("test.csv", index=False)
    report = run_cli_json("evaluate model test.csv")
    assert (report["auc"], report["by_class"][1]["recall"], report["warnings"]) == (None, None, [])


def test_evaluate_accepts_a_pipeline_with_boolean_classes():
    table = write_classification_table("test.csv", [30, 30])
    table["kind"] = table.kind == "k001"
    table.to_csv("test.csv", index=False)
    pipeline = make_pipeline(StandardScaler(), svmsolve.SVC()).fit(table[["a", "b"]], table.kind)
    svmsolve.save(pipeline, "model")
    assert run_cli_json("evaluate model test.csv --label kind")["accuracy"] == pipeline.score(
        table[["a", "b"]], table.kind
    )


@pytest.mark.parametrize(
    "command", ["train data.csv", "zones data.csv", "predict model data.csv", "evaluate model data.csv"]
)
def test_unpredicted_class_triggers_a_warning(command):
    write_classification_table("data.csv", [90, 10], separation=0.2)
    run_cli("train data.csv -o model")
    message = run_cli(command).stderr
    assert "no better than always predicting 'k000', and never predicts 'k001'" in message
    assert "--class-weight balanced" in message


def test_class_weight_hint_accounts_for_existing_weights():
    write_classification_table("data.csv", [180, 20])
    message = run_cli("train data.csv --class-weight balanced").stderr
    assert "but the model detects the other classes" in message and "--class-weight" not in message
    run_cli("train data.csv --class-weight k001=1.01 -C 0.001 -o model")
    assert "if training used weights, increase" in run_cli("evaluate model data.csv").stderr
    write_classification_table("data.csv", [50, 50], separation=4)
    assert "Warning" not in run_cli("train data.csv --folds 3").stderr


@pytest.mark.extended
def test_report_for_101_classes_is_truncated():
    write_classification_table("data.csv", [3] * 101)
    run_cli("train data.csv -o model")
    lines = run_cli("evaluate model data.csv").stdout.splitlines()
    assert len(lines) < 50 and max(map(len, lines)) <= 110
    assert np.shape(run_cli_json("evaluate model data.csv")["confusion"]) == (101, 101)


def test_regression_baseline_predicts_the_mean():
    table = write_regression_table("data.csv")
    assert "Warning" not in run_cli("train data.csv --task regression -o model").stderr
    baseline = run_cli_json("evaluate model data.csv")["baseline"]
    constant = np.full(90, table.price.mean())
    assert baseline["rmse"] == pytest.approx(metrics.root_mean_squared_error(table.price, constant))
    assert baseline["mae"] == pytest.approx(metrics.mean_absolute_error(table.price, constant))
    assert "C=1 is small" in run_cli("train data.csv --task regression --C 1 -o model").stderr
    assert "C=1 is small" in run_cli("predict model data.csv").stderr


def test_warning_distinguishes_a_target_outlier_from_underfitting():
    table = write_regression_table("data.csv")
    table.loc[0, "price"] = 2e7
    table.to_csv("data.csv", index=False)
    assert "by MAE it is better" in run_cli("train data.csv --task regression").stderr
    assert "C=1 is small" in run_cli("train data.csv --task regression -C 1").stderr


def test_one_class_reports_auc_per_label():
    table = write_classification_table("data.csv", [90, 10], separation=5)
    table[table.kind == "k000"].to_csv("inliers.csv", index=False)
    run_cli("train inliers.csv --task one_class --label kind --nu 0.1 -o model")
    expected = metrics.roc_auc_score(table.kind == "k001", -svmsolve.load("model").decision_function(table))
    assert run_cli_json("evaluate model data.csv")["auc_by_label"]["k001"] == pytest.approx(expected)
    table.assign(a=table.a + 20).drop(columns="kind").to_csv("shifted.csv", index=False)
    assert "differ from the training distribution" in run_cli("evaluate model shifted.csv").stderr


@pytest.mark.filterwarnings("ignore:The least populated class")
@pytest.mark.parametrize("seed", range(10))
def test_folds_match_scikit_learn(seed):
    labels = np.random.default_rng(seed).geometric(0.4, 50)
    fold_count = 2 + seed
    for splitter_class, row_folds in (
        (KFold, assign_shuffled_folds(50, fold_count, seed)),
        (StratifiedKFold, assign_stratified_folds(labels, fold_count, seed)),
    ):
        splits = splitter_class(fold_count, shuffle=True, random_state=seed).split(labels, labels)
        assert all((row_folds[test_rows] == fold).all() for fold, (_, test_rows) in enumerate(splits))


def test_train_and_tune_use_the_same_folds():
    write_classification_table("data.csv", [30, 20, 10], separation=0.7)
    options = "data.csv --kernel linear -C 1 --scale none --folds 4 --seed 5"
    by_fold = run_cli_json(f"train {options}")["cross_validation"]["by_fold"]
    assert np.mean(by_fold) == pytest.approx(run_cli_json(f"tune {options}")["best"]["score"])


@pytest.mark.parametrize("file", ["data.csv", "data.txt"])
def test_preprocessing_is_refitted_in_each_fold(file):
    table = write_regression_table("data.csv")
    table.loc[0, "area"] = 5000  # changes the scaling of every fold that trains on it
    steps = [(make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), ["area"])]
    if file == "data.csv":
        table.loc[5:9, "area"] = np.nan
        table.insert(0, "town", ["only here", *["north", "south"] * 44, "north"])
        table.to_csv(file, index=False)
        steps.append((OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["town"]))
    else:
        Path(file).write_text("".join(f"{price} 1:{area}\n" for area, price in table.to_numpy()))
    reference = make_pipeline(make_column_transformer(*steps), sklearn.svm.SVR(C=1e5, epsilon=5e3, tol=1e-6))
    splitter = KFold(3, shuffle=True, random_state=7)
    expected = cross_val_predict(reference, table, table.price, cv=splitter)
    options = "--task regression --kernel rbf -C 1e5 --epsilon 5e3 --tol 1e-10 --folds 3 --seed 7"
    report = run_cli_json(f"train {file} {options}")["cross_validation"]
    assert report["rmse"] == pytest.approx(metrics.root_mean_squared_error(table.price, expected), rel=1e-4)
    assert report["r2"] == pytest.approx(metrics.r2_score(table.price, expected), rel=1e-4)


def test_cross_validation_matches_scikit_learn_for_linear_and_precomputed_kernels():
    table = write_classification_table("data.csv", [30, 20, 10])
    X = table[["a", "b"]].to_numpy()
    class_indices = table.kind.str[1:].astype(int).to_numpy()
    splitter = StratifiedKFold(4, shuffle=True, random_state=0)
    expected = cross_val_predict(
        sklearn.svm.SVC(kernel="linear", break_ties=True), X, class_indices, cv=splitter
    )
    rows = [" ".join(f"{k}:{value}" for k, value in enumerate(row, 1)) for row in X @ X.T]
    Path("kernel.txt").write_text(
        "".join(f"{class_indices[i]} 0:{i + 1} {row}\n" for i, row in enumerate(rows))
    )
    for data in ("data.csv --scale none", "kernel.txt --kernel precomputed"):
        report = run_cli_json(f"train {data} --folds 4")["cross_validation"]
        assert report["confusion"] == metrics.confusion_matrix(class_indices, expected).tolist()


@pytest.mark.parametrize(
    "options", ["", "--multiclass ovr", "--class-weight balanced", "--class-weight k003=5"]
)
def test_cross_validation_accepts_rare_classes(options):
    write_classification_table("data.csv", [20, 20, 2, 1], separation=20)
    report = run_cli_json(f"train data.csv --folds 5 -C 100 {options}")["cross_validation"]
    assert [record["rows"] for record in report["by_class"]] == [20, 20, 2, 1]
    assert report["by_class"][3]["recall"] == 0


def test_invalid_fold_options_are_rejected():
    write_classification_table("data.csv", [20, 1])
    assert "two classes with two rows" in run_cli("train data.csv --folds 2", 1).stderr
    assert "--folds 22 exceeds" in run_cli("train data.csv --folds 22", 1).stderr
    assert "without --folds" in run_cli("train data.csv --seed 1", 2).stderr
    assert "Parquet directory" in run_cli("train . --folds 2", 1).stderr


def test_imbalanced_bank_data_triggers_warnings(data_directory):
    result = run_cli(["train", str(data_directory / "csv" / "bank.csv")])
    assert "always predicting 'no' gives 88.476%" in result.stdout
    assert "barely better" in result.stderr and re.search(r"recall of [\d.]+% for 'yes'", result.stderr)
