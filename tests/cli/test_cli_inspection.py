"""`show`, `zones` for multiclass and saved models, and `predict --keep`."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn.svm
from command_line import run_cli, run_cli_json
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import svmsolve

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def table(working_directory):
    """Write data.csv, and return its contents."""
    rng = np.random.default_rng(0)
    class_indices = np.arange(90) % 3
    table = pd.DataFrame(
        {"mass": 500 + 100 * (class_indices + rng.normal(0, 0.5, 90)), "noise": rng.normal(size=90)}
    )
    table["color"] = rng.choice(["red", "blue"], 90)
    table["kind"] = np.array(["a", "b", "c"])[class_indices]
    table.to_csv("data.csv", index=False)
    return table


def evaluate_score(score, table):
    """Apply the original-unit weights of a score from `show` to the unscaled table."""
    columns = pd.get_dummies(table, prefix_sep="=")
    terms = [entry["original_weight"] * columns[entry["feature"]] for entry in score["weights"]]
    return score["original_intercept"] + sum(terms)


@pytest.mark.parametrize(
    "options",
    [
        "--label color",
        "--label color --scale none --ignore mass",
        "--multiclass ovr --penalty l1 -C 0.2",
        "--task regression --label mass --scale range",
        "--task one_class --kernel linear --label kind",
    ],
)
def test_original_weights_reproduce_the_scores(options, table):
    run_cli(f"train data.csv {options} -o model")
    scores = np.column_stack(
        [evaluate_score(score, table) + np.zeros(90) for score in run_cli_json("show model")["scores"]]
    )
    np.testing.assert_allclose(scores.squeeze(), svmsolve.load("model").decision_function(table), atol=1e-9)
    assert "(intercept)" in run_cli("show model").stdout


def test_show_lists_pairwise_and_mean_class_weights(table):
    run_cli("train data.csv -o model")
    report = run_cli_json("show model")
    assert report["rows"] == sum(report["zones"].values()) == 90
    pairs = [(score["negative"], score["positive"]) for score in report["scores"]]
    assert pairs == [("a", "b"), ("a", "c"), ("b", "c")]
    a_b, a_c, b_c = report["scores"]
    assert a_c["weights"][0]["feature"] == "mass"
    assert a_c["weights"][0]["weight"] == svmsolve.load("model").w[1, 0] > 0
    assert run_cli_json("show model --class c --class a")["scores"] == [a_c]
    (b,) = run_cli_json("show model --class b")["scores"]
    np.testing.assert_allclose(
        evaluate_score(b, table), (evaluate_score(a_b, table) - evaluate_score(b_c, table)) / 2, atol=1e-9
    )
    assert "Not listed" in run_cli("show model --top 1").stdout


def test_show_unscales_pipeline_weights(table):
    X = table[["mass", "noise"]]
    pipeline = make_pipeline(MinMaxScaler(), svmsolve.LinearSVC()).fit(X, table.kind == "c")
    svmsolve.save(pipeline, "model")
    np.testing.assert_allclose(
        evaluate_score(run_cli_json("show model")["scores"][0], X), pipeline.decision_function(X)
    )


def test_show_prints_one_line_per_class_for_a_wide_sparse_model():
    X = sp.random(120, 50_000, density=0.0004, format="csr", random_state=np.random.default_rng(0))
    svmsolve.save(svmsolve.SVC(kernel="linear").fit(X, np.arange(120) % 20), "model")
    assert len(run_cli("show model").stdout.splitlines()) < 40
    w = sp.csr_matrix(svmsolve.load("model").w)[0].toarray()[0]
    (pair,) = run_cli_json("show model --class 0 --class 1")["scores"]
    listed_weights = {entry["feature"]: entry["weight"] for entry in pair["weights"]}
    assert listed_weights == pytest.approx(
        {f"feature {column + 1}": w[column] for column in np.flatnonzero(w)}
    )


@pytest.mark.parametrize("file", sorted(FIXTURES.glob("version1_*.model")), ids=lambda file: file.stem)
def test_show_accepts_version_1_model_files(file):
    Path("model").write_bytes(file.read_bytes())
    model = svmsolve.load("model")
    assert repr(model) in run_cli("show model").stdout
    assert (run_cli_json("show model")["scores"] is None) == (model.form.kernel.name != "linear")


def test_multiclass_zones_use_the_minimum_margin(table):
    report = run_cli_json(
        "zones data.csv --ignore color --scale none -C 0.1 --tol 1e-10 -o rows.csv --plot zones.png"
    )
    X = table[["mass", "noise"]]
    reference = sklearn.svm.SVC(kernel="linear", C=0.1, tol=1e-8, decision_function_shape="ovo").fit(
        X, table.kind
    )
    a_b, a_c, b_c = reference.decision_function(X).T
    min_margins = np.choose(
        np.arange(90) % 3, [np.minimum(a_b, a_c), np.minimum(-a_b, b_c), np.minimum(-a_c, -b_c)]
    )
    np.testing.assert_allclose(pd.read_csv("rows.csv").margin, min_margins, atol=0.05)
    assert report["worst"][0]["line"] == min_margins.argmin() + 2
    assert sum(report["zones"].values()) == 90
    assert Path("zones.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "options", ["", "--label color", "--task regression --label mass", "--task one_class --label kind"]
)
def test_zones_of_a_saved_model_match_a_new_fit(options):
    run_cli(f"train data.csv {options} -o model")
    fitted = run_cli_json(f"zones data.csv {options}")
    loaded = run_cli_json("zones data.csv --model model")
    assert loaded["zones"] == fitted["zones"]
    assert [row["slack"] for row in loaded["worst"]] == pytest.approx(
        [row["slack"] for row in fitted["worst"]]
    )


def test_zones_skips_rows_with_missing_or_unseen_labels(table):
    run_cli("train data.csv -o model")
    table.loc[:1, "kind"] = ["new", None]
    table.to_csv("other.csv", index=False)
    result = run_cli("zones other.csv --model model -o rows.csv --plot zones.png")
    assert "'new'" in result.stderr and "no label: 1" in result.stderr
    assert pd.read_csv("rows.csv").line.tolist() == list(range(4, 92))
    assert "-C applies to a new fit" in run_cli("zones data.csv --model model -C 2", 2).stderr
    assert "an input" in run_cli("zones data.csv --model model -o model", 1).stderr


def test_zones_reports_ties_in_slack():
    # The rare class is surrounded, so w = 0 and each of its rows has a slack of 2.
    rows = [f"{x},no" for x in range(-20, 21)] + [f"{x},yes" for x in range(-3, 4)]
    Path("tied.csv").write_text("\n".join(["x,y", *rows]))
    assert run_cli_json("zones tied.csv --worst 3")["ties"] == {"worst": 7, "unlisted": 4}
    assert "the worst 7 rows tie" in run_cli("zones tied.csv --worst 3").stderr
    assert run_cli_json("zones data.csv")["ties"] == {"worst": 0, "unlisted": 0}


def test_keep_preserves_cell_text(table):
    run_cli("train data.csv -o model")
    ids = ["007", "12345678901234567890", "NA", "", "1.50", "1e3"]
    masses = ["0500", "600.00", "7e2", "", "+500", "501"]
    table[:6].assign(id=ids, mass=masses, label="=1+1").to_csv("new.csv", index=False)
    rows = list(
        csv.DictReader(run_cli("predict model new.csv --keep id --keep 1 --keep label").stdout.splitlines())
    )
    assert list(rows[0]) == ["id", "mass", "input label", "line", "label"]
    assert [(row["id"], row["mass"]) for row in rows] == list(zip(ids, masses, strict=True))
    assert rows[0]["input label"] == "'=1+1"
    kept = run_cli_json("predict model new.csv --scores --keep id --keep mass")
    assert kept.pop("kept") == {"id": ids, "mass": masses}
    assert kept == run_cli_json("predict model new.csv --scores")
    assert "no column 'name'" in run_cli("predict model new.csv --keep name", 1).stderr


def test_keep_in_parquet_arff_headerless_csv_and_libsvm_files(table):
    run_cli("train data.csv --ignore color -o model")
    ids = [2**62 + 1, 2**62 + 2, 7]
    table[:3].assign(id=ids).set_index("id").to_parquet("new.parquet")
    assert run_cli_json("predict model new.parquet --keep id")["kept"] == {"id": list(map(str, ids))}
    header = "@relation r\n" + "".join(f"@attribute {name} numeric\n" for name in ("id", "mass", "noise"))
    Path("new.arff").write_text(f"{header}@data\n1000000000000000,500,0\n")
    assert run_cli_json("predict model new.arff --keep id")["kept"] == {"id": ["1000000000000000"]}
    Path("new.arff").write_text(f"{header}@data\n{ids[0]},500,0\n")
    assert "too many digits" in run_cli("predict model new.arff --keep id", 1).stderr

    Path("headerless.csv").write_text("01,0.5,a\n02,0.1,a\n08,0.3,b\n09,0.2,b\n")
    run_cli("train headerless.csv -o model")
    assert run_cli_json("predict model headerless.csv --keep 1")["kept"] == {
        "column 1": ["01", "02", "08", "09"]
    }
    Path("two.txt").write_text("1 1:1\n-1 1:2\n")
    run_cli("train two.txt -o model")
    assert "--keep applies only to tables" in run_cli("predict model two.txt --keep 1", 1).stderr


@pytest.mark.parametrize("task", ["regression --label mass", "one_class --label kind"])
def test_zones_plots_a_saved_model_of_any_task(task):
    run_cli(f"train data.csv --task {task} -o model")
    run_cli("zones data.csv --model model --plot zones.svg")
    assert "zone-4" in Path("zones.svg").read_text()
