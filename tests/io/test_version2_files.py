"""Model files of format version 2, with the results that svmsolve 0.2.0 recorded when it wrote them."""

import json
from pathlib import Path

import numpy as np
import pytest

import svmsolve
from svmsolve.io.data_file import read_prediction_data

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODELS = json.loads((FIXTURES / "version2_kinds.json").read_text())
TABLES = json.loads((FIXTURES / "version2_tables.json").read_text())


@pytest.mark.parametrize("kind", MODELS)
def test_model_keeps_its_predictions_and_certificate(tmp_path, kind):
    expected = MODELS[kind]
    original = svmsolve.load(FIXTURES / f"version2_{kind}.model")
    svmsolve.save(original, tmp_path / "copy.model")
    for model in original, svmsolve.load(tmp_path / "copy.model"):
        X = np.eye(4, model.model.n_features)
        if model.task == "regression":
            np.testing.assert_allclose(model.predict(X), expected["predictions"], rtol=1e-10)
        else:
            np.testing.assert_allclose(model.decision_function(X), expected["scores"], rtol=1e-10)
            assert model.predict(X).tolist() == expected["predictions"]
        if "probabilities" in expected:
            np.testing.assert_allclose(model.predict_proba(X), expected["probabilities"], rtol=1e-10)
        assert (model.primal, model.dual) == (expected["primal"], expected["dual"])
        assert list(model.zone_counts.values()) == expected["zones"]
        assert model.converged


@pytest.mark.parametrize("name", TABLES)
def test_table_model_reproduces_recorded_scores(tmp_path, name):
    """These files have dates, row numbers, mixed whitespace or a category NA, which 0.2.0 read
    differently."""
    file = tmp_path / name
    file.write_text(TABLES[name]["text"])
    model = svmsolve.load(FIXTURES / f"version2_table_{file.stem}.model")
    X = read_prediction_data(file, model.preprocessing).X
    np.testing.assert_allclose(model.model.decision_function(X), TABLES[name]["scores"], rtol=1e-10)
