"""The basic behavior of each command: inputs, outputs, errors and exit codes."""

import csv
import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn.svm
from command_line import run_cli, run_cli_json

import svmsolve
from svmsolve.certificate.zones import ZONES
from svmsolve.cli import fit as cli_fit
from svmsolve.cli import inputs
from svmsolve.cli import options as cli_options
from svmsolve.io.libsvm.features import NumberedFeatures
from svmsolve.io.scaling import SCALES
from svmsolve.problem.kernels import KERNELS
from svmsolve.problem.losses import LOSSES
from svmsolve.problem.spec import PENALTIES, TASKS
from svmsolve.solvers.registry import SOLVERS


@pytest.fixture(autouse=True)
def table(working_directory):
    """Write two.txt (LIBSVM text, two classes) and three.csv (three classes), and return the latter."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 2)) + np.arange(60)[:, None] % 2
    rows = [f"{'+1' if row % 2 else '-1'} 1:{a} 2:{b}\n" for row, (a, b) in enumerate(X)]
    Path("two.txt").write_text("# synthetic\n" + "".join(rows))
    class_indices = np.arange(60) % 3
    table = pd.DataFrame(
        {"size": 100 * class_indices + rng.normal(size=60), "color": rng.choice(["red", "blue"], 60)}
    )
    table["kind"] = np.array(["=small", "medium", "large"])[class_indices]
    table.to_csv("three.csv", index=False)
    return table


@pytest.mark.parametrize(
    ("options", "kwargs"),
    [
        ("", {}),
        ("-C 3 --kernel rbf --gamma 0.5 --threads 1", {"C": 3, "kernel": "rbf", "gamma": 0.5}),
        ("--kernel poly --degree 2 --coef0 1", {"kernel": "poly", "degree": 2, "coef0": 1}),
        ("--loss smooth_hinge --power 2 --solver smooth", {"loss": "smooth_hinge", "power": 2}),
        ("--no-intercept --class-weight +1=4", {"fit_intercept": False, "class_weight": {1: 4}}),
    ],
)
def test_train_matches_solve(options, kwargs):
    fit = svmsolve.solve(*svmsolve.read_libsvm("two.txt"), **kwargs)
    report = run_cli_json(f"train two.txt {options}")
    assert report["primal"] == pytest.approx(fit.primal, rel=1e-6)
    assert (report["rows"], report["features"], report["converged"]) == (60, 2, True)
    assert list(report["zones"].values()) == list(fit.zone_counts.values())


def test_predict_formats_labels_as_in_the_training_file():
    test_metrics = run_cli_json("train two.txt -o model --test two.txt")["test"]
    result = run_cli("predict model two.txt")
    assert set(result.stdout.splitlines()) == {"+1", "-1"}
    assert f"({test_metrics['correct']} of 60)" in result.stderr
    X = svmsolve.read_libsvm("two.txt")[0]
    rows = list(csv.DictReader(run_cli("predict model two.txt --scores").stdout.splitlines()))
    assert [float(row["score"]) for row in rows] == svmsolve.load("model").decision_function(X).tolist()
    assert rows[0]["line"] == "2"


def test_unseen_feature_is_treated_as_zero_in_training():
    run_cli("train two.txt -o model --kernel rbf --gamma 1")
    Path("wide.txt").write_text("1 1:1\n1 1:1 5:2\n")
    narrow_score, wide_score = (
        np.array(run_cli_json("predict model wide.txt --scores")["scores"]) - svmsolve.load("model").b
    )
    assert wide_score == pytest.approx(narrow_score * np.exp(-4))


def test_predict_matches_table_columns_by_name(table):
    assert "One-hot encoded 'color'" in run_cli("train three.csv -o model").stderr
    table[["color", "size"]].to_csv("new.csv", index=False)
    result = run_cli("predict model new.csv")
    assert result.stdout.split() == table.kind.tolist() and "Accuracy" not in result.stderr
    assert svmsolve.load("model").predict(table).tolist() == table.kind.tolist()
    run_cli("predict model new.csv -o out.csv")
    assert pd.read_csv("out.csv").label[0] == "'=small"


def test_predict_accepts_a_model_saved_from_python(table):
    X, y = svmsolve.read_libsvm("two.txt")
    fit = svmsolve.solve(X, y)
    svmsolve.save(fit, "model")
    assert list(map(int, run_cli("predict model two.txt").stdout.split())) == fit.predict(X).tolist()
    Path("zero.txt").write_text("1 0:1 1:1\n")
    assert "1 to 2" in run_cli("predict model zero.txt", 1).stderr
    svmsolve.save(svmsolve.SVC().fit(table[["size"]], table.kind), "model")
    assert run_cli("predict model three.csv").stdout.split() == table.kind.tolist()
    Path("gap.csv").write_text("size,color\n,red\n1,red\n")
    assert "NaN" in run_cli("predict model gap.csv", 1).stderr


def test_zones_identifies_rows_by_line_number():
    fit = svmsolve.solve(*svmsolve.read_libsvm("two.txt"))
    worst = run_cli_json("zones two.txt --worst 3 -o rows.csv --plot zones.png")["worst"]
    assert [row["line"] for row in worst] == (np.argsort(fit.margins)[:3] + 2).tolist()
    assert pd.read_csv("rows.csv").zone.tolist() == fit.zones.tolist()
    assert Path("zones.png").read_bytes().startswith(b"\x89PNG")
    assert "'large' positive" in run_cli("zones three.csv --positive large --class-weight large=2").stdout


def test_compare_reports_solver_agreement():
    report = run_cli_json("compare two.txt --solvers newton,smo --smooth-powers 2")
    assert report["agree"] and len(report["solvers"]) == 3


def test_tune_saves_the_best_model():
    report = run_cli_json("tune three.csv -C 0.01,10 --gammas scale,0.3 --folds 3 -o model")
    assert len(report["grid"]) == 4
    assert report["best"]["score"] == max(point["score"] for point in report["grid"])
    assert svmsolve.load("model").form.C == report["best"]["C"] == 10
    assert run_cli_json("predict model three.csv")["accuracy"] == 1
    assert run_cli("tune two.txt --kernel linear -C 1,2").stdout.count("*") == 2


def test_non_convergence_exits_with_code_3():
    result = run_cli("train two.txt --solver coordinate -C 1000 --max-iter 1 -o model --json", 3)
    assert not json.loads(result.stdout)["converged"]
    assert "Warning: the solve reached a gap" in result.stderr
    assert svmsolve.load("model").status == "max_iter"


@pytest.mark.parametrize(
    ("command", "exit_code", "message"),
    [
        ("train absent.txt", 1, "No such file"),
        ("train two.txt -C -1", 1, "C must be a positive"),
        ("train two.txt -C x", 2, "not a valid float"),
        ("train two.txt --gamma 1", 2, "--kernel rbf"),
        ("train two.txt -o ./two.txt", 1, "an input"),
        ("train two.txt -o link", 1, "an input"),
        ("train two.txt -o absent/model", 1, "directory is missing"),
        ("train two.txt --class-weight 5=2", 1, "no class is named '5'"),
        ("train two.txt --class-weight 2", 1, "LABEL=WEIGHT"),
        ("train two.txt --scheduler unused", 1, "not a directory"),
        ("train . --penalty l1", 1, "--penalty l1 is not supported for a Parquet directory"),
        ("train prices.txt", 1, "--task regression"),
        ("train - --test -", 1, "only once"),
        (
            "train two.txt --kernel precomputed",
            1,
            "line 2: a row of a precomputed kernel must start with 0:N",
        ),
        ("train three.csv --kernel precomputed", 1, "1 0:1 1:4 2:6"),
        ("train two.txt --kernel precomputed --scale range", 1, "--scale"),
        ("train two.txt --kernel precomputed --gamma 1", 2, "no effect"),
        ("tune two.txt --folds 40", 1, "--folds 40 exceeds"),
        ("tune two.txt --scoring nice", 1, "no scorer"),
        ("tune two.txt --scoring neg_log_loss", 1, "--scoring"),
        ("zones two.txt --plot a.txt", 1, ".png"),
        ("zones two.txt -o a.png --plot a.png", 1, "two outputs"),
        ("predict two.txt two.txt", 1, "not an svmsolve model"),
    ],
)
def test_invalid_input_prints_a_single_line_error(command, exit_code, message):
    Path("link").symlink_to("two.txt")
    Path("prices.txt").write_text("".join(f"{row % 20 / 4} 1:{row}\n" for row in range(100)))
    original_text = Path("two.txt").read_text()
    result = run_cli(command, exit_code)
    assert result.stdout == "" and result.stderr.count("\n") == 1 and message in result.stderr
    assert Path("two.txt").read_text() == original_text


def test_singleton_class_and_multiline_label_are_reported():
    Path("odd.csv").write_text('x,y\n1,a\n2,a\n5,b\n6,b\n9,"b\nc"\n')
    assert "only one row has the class 'b\\nc'; see line 6" in run_cli("train odd.csv -o model").stderr
    assert "line break" in run_cli("predict model odd.csv", 1).stderr


@pytest.mark.extended
def test_labels_are_utf8_in_any_locale(monkeypatch):
    Path("words.csv").write_text("x,y\n1,né\n2,né\n8,да\n9,да\n", "utf-8")
    run_cli("train words.csv -o model")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-m", "svmsolve", "predict", "model", "words.csv"]
    assert subprocess.check_output(command, encoding="utf-8").split() == ["né", "né", "да", "да"]


@pytest.mark.parametrize("file", ["two.txt", "three.csv"])
def test_dash_reads_standard_input(file):
    content = Path(file).read_bytes()
    run_cli("train - -o model", stdin=gzip.compress(content))
    assert svmsolve.load("model").primal == run_cli_json(f"train {file}")["primal"]
    assert run_cli("predict model -", stdin=content).stdout == run_cli(f"predict model {file}").stdout


def test_predict_accepts_unlabeled_rows():
    run_cli("train two.txt -o model")
    unlabeled = re.sub(r"(?m)^[-+]1 ", "", Path("two.txt").read_text())
    result = run_cli("predict model -", stdin=unlabeled)
    assert result.stdout == run_cli("predict model two.txt").stdout and result.stderr == ""
    assert "requires labels" in run_cli("train two.txt --test -", 1, stdin=unlabeled).stderr


@pytest.mark.parametrize(
    ("module", "name", "message"),
    [
        (cli_fit, "fit_classifier", "solving for 2 rows of 99,999,999 features; .*without gaps"),
        (NumberedFeatures, "fit", "scaling 2 rows of 99,999,999 features; .*without gaps"),
        (inputs, "read_training_data", "reading standard input"),
    ],
)
def test_out_of_memory_error_names_the_stage(module, name, message, monkeypatch):
    def raise_memory_error(*args, **kwargs):
        raise MemoryError

    monkeypatch.setattr(module, name, raise_memory_error)
    stderr = run_cli("train -", 1, stdin="1 1:1\n-1 99999999:1\n").stderr
    assert re.fullmatch(f"Error: out of memory while {message}", stderr.splitlines()[-1])


def write_kernel_file(file, K, y, row_numbers):
    lines = [
        f"{label:+g} 0:{row_number} " + " ".join(f"{k}:{value}" for k, value in enumerate(row, 1))
        for label, row_number, row in zip(y, row_numbers, K, strict=True)
    ]
    Path(file).write_text("\n".join(lines))


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("rows", [np.arange(60), np.arange(60)[:20:-1]], ids=["all", "some, reordered"])
def test_precomputed_kernel_matches_the_rbf_model(rows, class_count):
    X = svmsolve.read_libsvm("two.txt")[0].toarray()
    y = np.arange(60) % class_count
    K = np.exp(-((X[:, None] - X) ** 2).sum(axis=2))
    write_kernel_file("kernel.txt", K[rows], y[rows], rows + 1)
    write_kernel_file("test.txt", K[:30], y[:30], [1] * 30)
    reference = sklearn.svm.SVC(gamma=1, tol=1e-9, break_ties=True).fit(X[rows], y[rows])
    expected = reference.decision_function(X[:30])

    assert "--kernel precomputed" in run_cli("train kernel.txt", 1).stderr
    report = run_cli_json("train kernel.txt --kernel precomputed --tol 1e-10 -o model --test test.txt")
    assert report["test"]["accuracy"] == reference.score(X[:30], y[:30])
    np.testing.assert_allclose(run_cli_json("predict model test.txt --scores")["scores"], expected, atol=1e-4)
    X_with_row_numbers = svmsolve.read_libsvm("test.txt", n_features=61)[0]
    for values in (K[:30], X_with_row_numbers):
        np.testing.assert_allclose(svmsolve.load("model").decision_function(values), expected, atol=1e-4)
    assert "up to index 2" in run_cli("predict model two.txt", 1).stderr


def test_every_command_handles_a_precomputed_kernel():
    X, y = svmsolve.read_libsvm("two.txt")
    K = (X @ X.T).toarray()
    write_kernel_file("kernel.txt", K, y, range(1, 61))
    arguments = "kernel.txt --kernel precomputed --tol 1e-9"
    linear = run_cli_json("zones two.txt --tol 1e-9")
    assert run_cli_json(f"zones {arguments} --plot zones.png")["zones"] == linear["zones"]
    assert run_cli_json(f"compare {arguments} --solvers dual,smo")["agree"]
    tuned = run_cli_json(f"tune {arguments} -C 0.1,1 -o model")
    assert tuned["grid"] == run_cli_json("tune two.txt --kernel linear --tol 1e-9 -C 0.1,1 -o linear")["grid"]
    assert run_cli("predict model kernel.txt").stdout == run_cli("predict linear two.txt").stdout
    assert "precomputed" in run_cli("export model", 1).stderr
    fit = svmsolve.solve(K, y, kernel="precomputed")
    svmsolve.save(fit, "model")
    assert list(map(int, run_cli("predict model kernel.txt").stdout.split())) == fit.predict(K).tolist()


def test_keyboard_interrupt_exits_with_code_130(monkeypatch):
    def raise_interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(cli_fit, "fit_classifier", raise_interrupt)
    assert run_cli("train two.txt", 130).stderr.strip() == "Error: interrupted"


@pytest.mark.extended
def test_broken_pipe_prints_no_error():
    run_cli("train two.txt -o model")
    command = [sys.executable, "-m", "svmsolve", "predict", "model", "two.txt"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize(
    ("command", "excluded_modules"),
    [
        ("train --help", {"numpy"}),
        ("train two.txt -o model --folds 2 --test two.txt", {"sklearn", "pandas", "cvxpy", "matplotlib"}),
    ],
)
@pytest.mark.extended
def test_commands_do_not_import_unneeded_packages(command, excluded_modules):
    arguments = [sys.executable, "-X", "importtime", "-m", "svmsolve", *command.split()]
    log = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "click" in imported and not excluded_modules & imported


def test_option_choices_match_the_library():
    assert set(cli_options.KERNELS) == set(KERNELS)
    assert cli_options.PENALTIES == PENALTIES
    assert cli_options.TASKS == TASKS
    assert set(cli_options.SOLVERS) == {"auto", *SOLVERS}
    assert set(cli_options.LOSSES) == set(LOSSES)
    assert set(cli_options.REGRESSION_LOSSES) == {loss.tube_name for loss in LOSSES.values()}
    assert set(cli_options.SCALES) == set(SCALES)
    assert set(cli_options.TASKS) == set(ZONES)


def test_parquet_directory_on_a_cluster_matches_a_single_file(table):
    distributed = pytest.importorskip("distributed")
    table = table.assign(kind=table.kind == "large").drop(columns="color")
    Path("parts").mkdir()
    table[:25].to_parquet("parts/0.parquet", index=False)
    table[25:].to_parquet("parts/1.parquet", index=False)
    table.to_parquet("whole.parquet", index=False)
    cluster_kwargs = {
        "host": "127.0.0.1",
        "protocol": "tcp",
        "scheduler_port": 0,
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, **cluster_kwargs
    ) as cluster:
        report = run_cli_json(
            f"train parts --scheduler {cluster.scheduler_address} -o model --test whole.parquet"
        )
    assert report["primal"] == pytest.approx(run_cli_json("train whole.parquet")["primal"], rel=1e-5)
    assert report["rows"] == sum(svmsolve.load("model").zone_counts.values()) == 60
    assert report["test"]["accuracy"] == run_cli_json("predict model whole.parquet")["accuracy"] == 1


@pytest.mark.extended
def test_tune_reaches_the_accuracy_of_the_libsvm_guide(data_directory):
    run_cli(["tune", str(data_directory / "svmguide1.svm.xz"), "--scale", "range", "-o", "model"])
    result = run_cli(["predict", "model", str(data_directory / "svmguide1.t.svm.xz"), "--json"])
    assert json.loads(result.stdout)["accuracy"] >= 0.965
