"""`--probability`."""

import io

import numpy as np
import pandas as pd
import pytest
from command_line import run_cli, run_cli_json
from numpy.testing import assert_allclose

import svmsolve

CLASS_NAMES = np.array(["ash", "elm", "oak"])


def write_table(class_count):
    class_indices = np.arange(90) % class_count
    X = np.random.default_rng(0).normal(size=(90, 2)) + class_indices[:, None]
    pd.DataFrame({"height": X[:, 0], "girth": X[:, 1], "kind": CLASS_NAMES[class_indices]}).to_csv(
        "trees.csv", index=False
    )
    return X, CLASS_NAMES[class_indices]


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    ("command", "estimator"),
    [
        ("train", svmsolve.SVC(kernel="linear")),
        ("train --kernel rbf --multiclass ovr", svmsolve.SVC(multiclass="ovr")),
        ("tune -C 3 --gammas 0.5", svmsolve.SVC(C=3, gamma=0.5)),
        ("tune --nus 0.7 --gammas 0.5", svmsolve.NuSVC(nu=0.7, gamma=0.5)),
    ],
)
def test_predicted_probabilities_match_the_estimator(command, estimator, class_count):
    X, y = write_table(class_count)
    assert run_cli_json(f"{command} trees.csv --scale none --probability -o model")["probability"]
    expected = estimator.set_params(probability=True).fit(X, y).predict_proba(X)
    table = pd.read_csv(io.StringIO(run_cli("predict model trees.csv --probability").stdout))
    assert list(table) == ["line", "label", *(f"probability {kind}" for kind in CLASS_NAMES[:class_count])]
    assert_allclose(table.iloc[:, 2:], expected, atol=1e-3)
    assert_allclose(run_cli_json("predict model trees.csv --probability")["probabilities"], table.iloc[:, 2:])
    assert (
        run_cli("predict model trees.csv").stdout.split()
        == list(table["label"])
        == list(estimator.predict(X))
    )


def test_probability_is_rejected_where_unavailable(tmp_path):
    write_table(2)
    assert not run_cli_json("train trees.csv -o model")["probability"]
    assert "has no probabilities" in run_cli("predict model trees.csv --probability", 1).stderr
    assert (
        "requires --task classification"
        in run_cli("train trees.csv --task one_class --probability", 2).stderr
    )
    (tmp_path / "parts").mkdir()
    assert "--probability is not supported for a Parquet" in run_cli("train parts --probability", 1).stderr


@pytest.mark.parametrize("grid", ["-C 1,10", "--nus 0.7,0.8", "-C 1 --positive ash"])
def test_tune_scores_log_loss_only_with_probability(grid):
    write_table(3)
    command = f"tune trees.csv {grid} --gammas 0.5 --scoring neg_log_loss"
    baseline_log_loss = np.log(3) if "positive" not in grid else np.log(3) - 2 / 3 * np.log(2)
    assert 0.3 < -run_cli_json(f"{command} --probability")["best"]["score"] < 0.95 * baseline_log_loss
    assert "pass --probability" in run_cli(command, 1).stderr
