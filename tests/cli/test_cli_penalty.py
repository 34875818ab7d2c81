"""`--penalty` and `--l1-ratio`."""

import numpy as np
import pandas as pd
import pytest
from command_line import run_cli, run_cli_json
from numpy.testing import assert_allclose

import svmsolve

FEATURE_NAMES = ["noise1", "weak", "noise2", "strong", "noise3"]


def write_table(compute_labels):
    """Write data.csv, whose label depends on only two columns."""
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 5)), columns=FEATURE_NAMES)
    y = compute_labels(2 * frame["strong"] - frame["weak"])
    frame.assign(label=y).to_csv("data.csv", index=False)
    return frame, y


@pytest.mark.parametrize("command", ["train", "tune", "zones", "compare --solvers newton,primal"])
@pytest.mark.parametrize("penalty", ["l1", "elasticnet --l1-ratio 0.9"])
@pytest.mark.sampled(2)
def test_kept_features_are_listed(command, penalty):
    write_table(np.sign)
    command_line = f"{command} data.csv --penalty {penalty} -C 0.03"
    assert run_cli_json(command_line)["kept_features"] == ["strong", "weak"]
    assert "Kept 2 of 5 features, largest weight first: 'strong', 'weak'." in run_cli(command_line).stdout


def test_elasticnet_model_matches_solve():
    X, y = write_table(np.sign)
    report = run_cli_json("train data.csv --scale none --penalty elasticnet --l1-ratio 0.7 -o model")
    assert (report["penalty"], report["l1_ratio"]) == ("elasticnet", 0.7)
    assert_allclose(svmsolve.load("model").w, svmsolve.solve(X, y, penalty="elasticnet", l1_ratio=0.7).w)
    assert "kept_features" not in run_cli_json("train data.csv")
    assert "Kept no feature" in run_cli("train data.csv --penalty l1 -C 1e-4").stdout


def test_multiclass_keeps_features_used_by_any_problem():
    write_table(lambda signal: np.digitize(signal, [-1, 1]))
    assert run_cli_json("train data.csv --penalty l1 -C 0.05")["kept_features"] == ["strong", "weak"]


@pytest.mark.parametrize("command", ["train", "tune"])
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.sampled(1)
def test_default_regression_C_is_scale_invariant_with_l1(command, loss):
    weights = []
    for target_scale in 1e-3, 1e4:
        write_table(
            lambda signal, target_scale=target_scale: target_scale * (signal + np.sin(np.arange(300)))
        )
        run_cli(f"{command} data.csv --task regression --penalty l1 --loss {loss} -o model")
        weights.append(svmsolve.load("model").w / target_scale)
    assert_allclose(*weights, atol=1e-3)
    assert_allclose(weights[0], [0, -1, 0, 2, 0], atol=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--l1-ratio 0.5", "requires --penalty elasticnet"),
        ("--penalty elasticnet --l1-ratio 2", "--l1-ratio"),
        ("--penalty l1 --kernel rbf", "requires --kernel linear"),
        ("--penalty l1 --nu 0.3", "--nu supports only the l2 penalty"),
        ("--penalty l1 --task one_class", "one_class supports only the l2 penalty"),
        ("--penalty l1 -C inf", "finite C"),
    ],
)
def test_unsupported_penalty_options_are_rejected(options, message):
    assert message in run_cli(f"train data.csv {options}", 2).stderr
