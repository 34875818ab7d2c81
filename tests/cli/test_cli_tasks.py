"""Regression, one-class and ν models on the command line."""

import json
import lzma
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn.svm
from command_line import run_cli, run_cli_json
from numpy.testing import assert_allclose
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold
from sklearn.preprocessing import maxabs_scale, scale

import svmsolve

REGRESSION = "houses.csv --task regression"


@pytest.fixture(autouse=True)
def houses(working_directory):
    """Write houses.csv (regression), unlabeled.csv and kinds.csv (three classes), and return the first."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"area": rng.uniform(500, 3000, 90), "age": rng.uniform(1, 60, 90)})
    table.to_csv("unlabeled.csv", index=False)
    kinds = np.digitize(table.area + rng.normal(0, 300, 90), [1300, 2200])
    table.assign(kind=np.array(["flat", "house", "villa"])[kinds]).to_csv("kinds.csv", index=False)
    table["price"] = 1e5 + 150 * table.area - 2000 * table.age + rng.normal(0, 1e4, 90)
    table.to_csv("houses.csv", index=False)
    return table


def get_features(houses):
    return houses[["area", "age"]].to_numpy()


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ("-C 5e4 --epsilon 8000", sklearn.svm.SVR(kernel="linear", C=5e4, epsilon=8000)),
        ("--C 2e5 --epsilon 0 --kernel rbf", sklearn.svm.SVR(C=2e5, epsilon=0)),
        ("-C 2e5 --nu 0.4 --kernel rbf", sklearn.svm.NuSVR(C=2e5, nu=0.4)),
    ],
)
def test_options_and_metrics_are_in_target_units(houses, options, reference):
    X = scale(get_features(houses))
    expected = reference.fit(X, houses.price).predict(X)
    trained = run_cli_json(f"train {REGRESSION} {options} --tol 1e-10 -o model --test houses.csv")
    predicted = run_cli_json("predict model houses.csv")
    assert_allclose(predicted["predictions"], expected, rtol=1e-5)
    for report in (trained["training"], trained["test"], predicted):
        assert report["rmse"] == pytest.approx(root_mean_squared_error(houses.price, expected), rel=1e-4)
        assert report["mae"] == pytest.approx(mean_absolute_error(houses.price, expected), rel=1e-4)
        assert report["r2"] == pytest.approx(r2_score(houses.price, expected), rel=1e-5)
    free_support = reference.support_[abs(reference.dual_coef_[0]) < reference.C]
    assert_allclose(abs(houses.price - expected)[free_support], trained["tube_width"] / 2, atol=1)
    assert list(trained["zones"]) == ["in_tube", "on_edge", "above", "below"]


@pytest.mark.parametrize("target_scale", [1e-12, 1e-5, 1, 1e40])
@pytest.mark.parametrize(
    "options",
    ["", "--kernel rbf", "--nu 0.5", "--loss smooth_epsilon_insensitive", "--loss squared_hinge"],
)
def test_regression_defaults_are_scale_invariant(houses, target_scale, options):
    houses.assign(price=houses.price * target_scale).to_csv("houses.csv", index=False)
    assert run_cli_json(f"train {REGRESSION} {options}")["training"]["r2"] > 0.95


def test_regression_defaults_are_robust_to_a_target_outlier(houses):
    houses.assign(price=houses.price.mask(houses.index == 7, 1e12)).to_csv("typo.csv", index=False)
    assert run_cli_json("train typo.csv --task regression --test houses.csv")["test"]["r2"] > 0.95


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_constant_target_is_predicted(houses, kernel):
    houses.assign(price=0.1).to_csv("houses.csv", index=False)
    assert run_cli_json(f"train {REGRESSION} --kernel {kernel} -o model")["training"]["r2"] is None
    assert_allclose(run_cli_json("predict model unlabeled.csv")["predictions"], 0.1)


def test_predictions_are_printed_at_full_precision(houses):
    run_cli(f"train {REGRESSION} -o model")
    expected = svmsolve.load("model").predict(houses).tolist()
    result = run_cli("predict model unlabeled.csv")
    assert list(map(float, result.stdout.split())) == expected
    assert result.stderr == ""
    assert "RMSE" in run_cli("predict model houses.csv -o out.csv").stderr
    assert pd.read_csv("out.csv", dtype=str).prediction.tolist() == result.stdout.split()


@pytest.mark.parametrize("task", ["regression", "one_class"])
def test_predict_accepts_a_model_saved_from_python(houses, task):
    X = scale(get_features(houses))
    dump_svmlight_file(X, houses.price, "rows.txt", zero_based=False)
    fit = svmsolve.solve(X, houses.price, task=task, kernel="rbf")
    svmsolve.save(fit, "model")
    assert_allclose(
        run_cli_json("predict model rows.txt --scores")["scores"], fit.scores, rtol=1e-9, atol=1e-9
    )


@pytest.mark.parametrize(
    ("options", "kwargs"),
    [
        ("--task regression -C 1e4 --epsilon 9e3", {"task": "regression", "C": 1e4, "epsilon": 9e3}),
        ("--task one-class --nu 0.2 --ignore price", {"task": "one_class", "nu": 0.2, "kernel": "rbf"}),
    ],
)
def test_zones_and_compare_support_regression_and_one_class(houses, options, kwargs):
    expected = svmsolve.solve(scale(get_features(houses)), houses.price, **kwargs).to_frame()
    worst = run_cli_json(f"zones houses.csv {options} --worst 3 -o rows.csv")["worst"]
    assert [row["line"] for row in worst] == (expected.slack.nlargest(3).index + 2).tolist()
    written = pd.read_csv("rows.csv").drop(columns="line")
    pd.testing.assert_frame_equal(written, expected.drop(columns="zone_name"), check_dtype=False, atol=1e-6)
    assert "largest slack" in run_cli(f"zones houses.csv {options}").stdout
    assert run_cli_json(f"compare houses.csv {options} --solvers dual,smo")["agree"]


@pytest.mark.parametrize(
    ("command", "expected_words"),
    [
        (f"{REGRESSION} --ignore age", ["area", "price", "in tube"]),
        (f"{REGRESSION} --nu 0.3", ["residual", "in tube"]),
        ("unlabeled.csv --task one_class", ["area", "age", "outlier"]),
        ("kinds.csv --nu 0.4 --positive villa", ["area", "age", "on margin"]),
    ],
)
@pytest.mark.sampled(1)
def test_zone_plot_uses_the_column_names(command, expected_words):
    run_cli(f"zones {command} --plot zones.svg")
    texts = " ".join(re.findall("<!-- (.*) -->", Path("zones.svg").read_text("utf-8")))
    assert all(word in texts for word in expected_words)


@pytest.mark.parametrize(
    ("command", "reference", "grid", "scoring"),
    [
        (
            f"{REGRESSION} -C 1e4,1e6 --epsilon 1e3,3e4 --scoring neg_root_mean_squared_error",
            sklearn.svm.SVR(),
            {"C": [1e4, 1e6], "epsilon": [1e3, 3e4]},
            "neg_root_mean_squared_error",
        ),
        (f"{REGRESSION} -C 1e5 --nu 0.1,0.6", sklearn.svm.NuSVR(), {"C": [1e5], "nu": [0.1, 0.6]}, "r2"),
        ("kinds.csv --nu 0.45,0.7", sklearn.svm.NuSVC(tol=1e-9), {"nu": [0.45, 0.7]}, "accuracy"),
    ],
)
def test_tune_matches_grid_search_cv(houses, command, reference, grid, scoring):
    is_regression = "regression" in command
    y = houses.price if is_regression else pd.read_csv("kinds.csv").kind
    folds = (KFold if is_regression else StratifiedKFold)(3, shuffle=True, random_state=0)
    search = GridSearchCV(reference, grid | {"gamma": [0.1, 1]}, cv=folds, scoring=scoring)
    search.fit(scale(get_features(houses)), y)
    report = run_cli_json(f"tune {command} --gammas 0.1,1 --folds 3 --tol 1e-10 -o model")
    results = search.cv_results_
    assert len(report["grid"]) == len(results["params"])
    for point, score in zip(results["params"], results["mean_test_score"], strict=True):
        assert point | {"score": pytest.approx(score, rel=1e-4)} in report["grid"]
    assert report["best"]["score"] == pytest.approx(search.best_score_, rel=1e-4)
    assert all(report[name] == report["best"][name] for name in search.best_params_)
    assert run_cli(f"tune {command} --gammas 0.1,1 --folds 3").stdout.count("*") == 2


@pytest.mark.parametrize("options", ["", "--kernel linear", "--nu 0.5 --gammas 0.1"])
@pytest.mark.extended
def test_default_grid_scales_with_the_targets(options):
    report = run_cli_json(f"tune {REGRESSION} --folds 3 {options} -o model")
    assert report["best"]["score"] > 0.98
    assert run_cli_json("predict model houses.csv")["r2"] > 0.98


def test_tune_skips_an_infeasible_nu():
    result = run_cli("tune kinds.csv --nu 0.5,0.99 --gammas 1 --json")
    assert [point["score"] == "nan" for point in json.loads(result.stdout)["grid"]] == [False, True]
    assert "nu=0.99 is infeasible" in result.stderr


def test_multiclass_nu_matches_scikit_learn(houses):
    X = scale(get_features(houses))
    reference = sklearn.svm.NuSVC(nu=0.4, tol=1e-9, break_ties=True).fit(X, pd.read_csv("kinds.csv").kind)
    report = run_cli_json("train kinds.csv --nu 0.4 --kernel rbf --tol 1e-10 -o model")
    assert (report["nu"], report["C"]) == (0.4, None)
    assert_allclose(
        run_cli_json("predict model unlabeled.csv --scores")["scores"],
        reference.decision_function(X),
        atol=1e-5,
    )
    assert "nu=0.4" in repr(svmsolve.load("model"))
    assert run_cli_json("zones kinds.csv --nu 0.4 --positive villa")["problems"][0]["rho"] > 0


@pytest.mark.parametrize(
    ("options", "kernel", "scale_features"), [("", "rbf", scale), ("--kernel linear", "linear", maxabs_scale)]
)
def test_one_class_needs_no_label_and_is_not_degenerate(houses, options, kernel, scale_features):
    X = scale_features(get_features(houses))
    reference = sklearn.svm.OneClassSVM(kernel=kernel, nu=0.2, tol=1e-10).fit(X)
    report = run_cli_json(f"train unlabeled.csv --task one_class --nu 0.2 --tol 1e-10 {options} -o model")
    assert not report["degenerate"]
    assert report["rho"] == pytest.approx(reference.offset_[0], rel=1e-5)
    predicted = run_cli_json("predict model unlabeled.csv --scores")
    expected = reference.decision_function(X)
    assert_allclose(predicted["scores"], expected, atol=1e-5)
    is_off_boundary = abs(expected) > 1e-4
    assert (
        np.array(predicted["labels"])[is_off_boundary].tolist()
        == reference.predict(X)[is_off_boundary].tolist()
    )
    assert predicted["outliers"] == predicted["labels"].count(-1)


def test_one_class_counts_outliers_per_label():
    Path("new.csv").write_text("area,age,kind\n1700,30,normal\n1500,25,normal\n90000,30,anomaly\n1700,900,\n")
    options = "--task one_class --nu 0.1 --gamma 0.05"
    report = run_cli_json(f"train kinds.csv {options} --label kind --test new.csv")
    by_label = {"anomaly": {"outliers": 1, "rows": 1}, "normal": {"outliers": 0, "rows": 2}}
    assert report["test"].items() >= {"outliers": 2, "rows": 4, "by_label": by_label}.items()
    assert report["primal"] == run_cli_json(f"train unlabeled.csv {options} --test unlabeled.csv")["primal"]


@pytest.mark.parametrize(
    ("command", "exit_code", "message"),
    [
        ("train houses.csv", 1, "pass --task regression"),
        ("train houses.csv --label price", 1, "pass --task regression"),
        ("train kinds.csv --task regression", 1, "line 2, column 'kind'"),
        ("train kinds.csv --task one_class", 1, "'kind' could be a label; pass --label"),
        ("train kinds.csv --nu 0.99", 1, "lower nu to"),
        ("train kinds.csv --nu 2", 2, "at most 1"),
        ("train kinds.csv --epsilon 1", 2, "--epsilon requires --task regression"),
        ("train kinds.csv --nu 0.3 -C 1", 2, "--nu does not use -C"),
        ("train kinds.csv --nu 0.3 --loss squared_hinge", 2, "remove --loss"),
        ("train kinds.csv --loss epsilon_insensitive", 2, "requires --task regression"),
        ("train kinds.csv --no-label", 2, "--no-label requires --task one_class"),
        ("train kinds.csv --power 2", 2, "--loss smooth_hinge"),
        (f"train {REGRESSION} --epsilon -1", 1, "negative"),
        (f"train {REGRESSION} --epsilon 1 --nu 0.5", 2, "--epsilon or --nu"),
        (f"train {REGRESSION} -C inf", 2, "finite C"),
        (f"train {REGRESSION} --class-weight balanced", 2, "--class-weight requires --task classification"),
        (f"train {REGRESSION} --multiclass ovr", 2, "--multiclass requires --task classification"),
        (f"zones {REGRESSION} --positive 1", 2, "--positive requires --task classification"),
        (f"compare {REGRESSION} --nu 0.5 --smooth-powers 2", 2, "remove --smooth-powers"),
        ("train unlabeled.csv --task one_class -C 2", 2, "--task one_class does not use -C"),
        ("train unlabeled.csv --task one_class --no-intercept", 2, "remove --no-intercept"),
        ("train unlabeled.csv --task one_class --kernel linear --scale standard", 2, "--scale maxabs"),
        ("train unlabeled.csv --task one_class --label age --no-label", 2, "not both"),
        ("tune unlabeled.csv --task one_class", 2, "use train"),
        ("tune kinds.csv --nu 0.99", 1, "lower nu to"),
        ("tune kinds.csv --nu 0.5,2", 2, "at most 1"),
        ("tune kinds.csv --epsilon 1", 2, "requires --task regression"),
        (f"tune {REGRESSION} --nu 0.5 -C -1,1", 1, "must be a positive"),
        (f"tune {REGRESSION} --folds 60", 1, "--folds 60 exceeds"),
        (f"tune {REGRESSION} --scoring f1", 1, "--scoring"),
        ("train . --task one_class", 1, "--task one_class is not supported"),
        ("train . --task regression --penalty l1", 1, "--penalty l1 is not supported"),
        ("train . --nu 0.5", 1, "--nu is not supported"),
    ],
)
def test_options_invalid_for_the_task_are_rejected(command, exit_code, message):
    result = run_cli(command, exit_code)
    assert result.stdout == ""
    assert message in result.stderr.splitlines()[-1]


def test_regression_on_a_parquet_directory_matches_a_single_file(houses):
    pytest.importorskip("dask.dataframe")
    houses.loc[5, "price"] = np.nan
    Path("parts").mkdir()
    houses[:25].to_parquet("parts/0.parquet", index=False)
    houses[25:].to_parquet("parts/1.parquet", index=False)
    houses.to_parquet("whole.parquet", index=False)
    whole = run_cli_json("train whole.parquet --task regression")
    parts = run_cli_json("train parts --task regression -o model")
    for name in ("rows", "C", "epsilon", "primal"):
        assert parts[name] == pytest.approx(whole[name], rel=1e-5)
    assert run_cli_json("predict model whole.parquet")["r2"] == pytest.approx(
        whole["training"]["r2"], rel=1e-4
    )
    assert "--task regression" in run_cli("train parts", 1).stderr
    houses.assign(price=np.inf)[:3].to_parquet("parts/2.parquet", index=False)
    assert (
        "partition 2, row 0: column 'price' holds inf" in run_cli("train parts --task regression", 1).stderr
    )


@pytest.mark.parametrize(("kernel", "min_r2"), [("linear", 0.55), ("rbf", 0.68)])
def test_regression_defaults_fit_unscaled_cadata(data_directory, kernel, min_r2):
    lines = lzma.decompress((data_directory / "regression" / "cadata.svm.xz").read_bytes()).splitlines(True)
    Path("train").write_bytes(b"".join(lines[::5]))
    Path("test").write_bytes(b"".join(lines[2::5]))
    assert run_cli_json(f"train train --task regression --kernel {kernel} --test test")["test"]["r2"] > min_r2
