"""Objects reachable through public attributes have a short repr."""

from dataclasses import replace

import pytest
from sklearn.datasets import load_digits

import svmsolve


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_model_and_its_components_have_short_repr(kernel):
    X, y = load_digits(return_X_y=True)
    estimator = svmsolve.SVC(kernel=kernel).fit(X[:100], y[:100])
    fit = estimator.solutions_[0]
    long_run = replace(fit.run, history=fit.run.history * 1000)
    assert repr(estimator.model_) == f"<Model for 10 classes on 64 features: {kernel} kernel>"
    for component in estimator.model_.scorer, fit.model, fit.scorer, long_run:
        assert len(repr(component)) < 200
