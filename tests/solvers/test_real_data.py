"""Public data sets, against reference objectives from other solvers, published results and scikit-learn."""

import csv
import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import verify_solution
from sklearn import svm
from sklearn.preprocessing import StandardScaler, scale

from svmsolve import compare, solve

LARGE_DATASETS = {
    "a9a",
    "w8a",
    "ijcnn1",
    "cod-rna_std",
    "magic04",
    "skin_nonskin",
    "usps",
}  # 5,000 rows or more
KERNEL_QP_DATASETS = {"heart_scale", "splice_scale", "a1a", "svmguide1"}
REFERENCE_RTOL = 1e-11  # the reference objectives have 12 significant digits
DATA_DIRECTORY = Path(os.environ["SVMSOLVE_DATA"]) if os.environ.get("SVMSOLVE_DATA") else None
NUS = [0.01, 0.1, 0.5]
REGRESSION_OPTIONS = [*({"C": C} for C in (0.01, 1, 100)), *({"nu": nu} for nu in NUS)]
SKLEARN_MODELS = {"regression/mpg": svm.SVR, "regression/tecator": svm.SVR, "anomaly/cardio": svm.OneClassSVM}


def read_reference_cases(predicate):
    """Return the reference.csv rows that satisfy `predicate`. Read at collection time, one test per row."""
    cases = (
        csv.DictReader((DATA_DIRECTORY / "reference.csv").read_text().splitlines()) if DATA_DIRECTORY else []
    )
    return [
        pytest.param(case, id="-".join(filter(None, map(case.get, ("data", "kernel", "C", "loss", "power")))))
        for case in cases
        if predicate(case)
    ]


def list_training_cases():
    names = (
        sorted(file.name.removesuffix(".svm.xz") for file in DATA_DIRECTORY.glob("*.svm.xz"))
        if DATA_DIRECTORY
        else []
    )
    names = [name for name in names if not name.endswith(".t")]
    return [(name, C) for name in names for C in ([1] if name == "covtype" else [0.01, 1, 100])]


def solve_reference_case(load_dataset, case, solver):
    """Solve with default settings, and check both objectives against the reference bounds."""
    options = {name: float(case[name]) for name in ("C", "gamma", "power") if case[name]}
    fit = solve(
        *load_dataset(case["data"]), kernel=case["kernel"], loss=case["loss"], solver=solver, **options
    )
    lower, upper = float(case["lower"]) * (1 - REFERENCE_RTOL), float(case["upper"]) * (1 + REFERENCE_RTOL)
    assert fit.certified
    assert fit.tol == (1e-6 if case["kernel"] == "linear" else 1e-4)
    assert lower <= fit.primal <= upper * (1 + fit.tol)
    assert lower * (1 - fit.tol) <= fit.dual <= upper
    return fit


@pytest.mark.parametrize("solver", ["primal", "dual", "smooth", "newton", "auto"])
@pytest.mark.parametrize(
    "case",
    read_reference_cases(lambda case: case["kernel"] == "linear" and case["data"] not in LARGE_DATASETS),
)
@pytest.mark.sampled(4)
def test_small_linear_problem_matches_reference(load_dataset, case, solver):
    fit = solve_reference_case(load_dataset, case, solver)
    assert verify_solution(fit, *load_dataset(case["data"])) <= fit.tol
    if case["loss"] == "hinge":
        assert fit.exact
        assert_array_equal(fit.zones, solve_reference_case(load_dataset, case, "newton").zones)


@pytest.mark.parametrize(
    "case", read_reference_cases(lambda case: case["kernel"] == "linear" and case["data"] in LARGE_DATASETS)
)
def test_large_linear_problem_matches_reference(load_dataset, case):
    assert solve_reference_case(load_dataset, case, "auto").n_rows >= 5000


@pytest.mark.parametrize("case", read_reference_cases(lambda case: case["kernel"] != "linear"))
@pytest.mark.sampled(1)
def test_kernel_problem_matches_reference(load_dataset, case):
    assert solve_reference_case(load_dataset, case, "auto").history[0].solver == "smo"


@pytest.mark.parametrize(
    "case",
    read_reference_cases(lambda case: case["kernel"] != "linear" and case["data"] in KERNEL_QP_DATASETS),
)
@pytest.mark.extended
def test_small_kernel_qp_matches_reference(load_dataset, case):
    assert (
        verify_solution(solve_reference_case(load_dataset, case, "dual"), *load_dataset(case["data"])) <= 1e-4
    )


@pytest.mark.parametrize(("name", "C"), list_training_cases())
@pytest.mark.sampled(4)
def test_auto_certifies_every_training_set_without_preprocessing(load_dataset, name, C):
    X, y = load_dataset(name)
    fit = solve(X, y, C=C)
    assert fit.certified
    coef, hinge = fit.alpha * y, np.maximum(0, 1 - y * (X @ fit.w + fit.b))
    assert fit.alpha.min() >= 0
    assert fit.alpha.max() <= C
    assert abs(coef.sum()) <= 1e-12 * fit.alpha.sum()
    primal, dual = fit.w @ fit.w / 2 + C * hinge.sum(), fit.alpha.sum() - np.sum((X.T @ coef) ** 2) / 2
    assert (primal - dual) / primal <= 1e-6


@pytest.mark.parametrize("solver", ["smo", "dual"])
def test_heart_scale_matches_libsvm_faq(load_dataset, solver):
    fit = solve(*load_dataset("heart_scale"), kernel="rbf", gamma=1 / 13, solver=solver)
    assert round(fit.primal, 4) == 100.8773
    assert fit.b == pytest.approx(-0.4245, abs=1e-4)
    assert (len(fit.support), np.count_nonzero(fit.alpha == 1)) == (132, 107)


def test_svmguide1_matches_libsvm_guide(load_dataset):
    (X, y), (X_test, y_test) = load_dataset("svmguide1"), load_dataset("svmguide1.t")
    fit = solve(X, y, kernel="rbf", gamma=0.25)
    assert fit.primal == pytest.approx(1061.529, rel=fit.tol)
    assert np.mean(fit.predict(X_test) == y_test) == 0.66925

    X, X_test = X.toarray(), X_test.toarray()
    midrange, half_range = (X.max(axis=0) + X.min(axis=0)) / 2, np.ptp(X, axis=0) / 2
    fit = solve((X - midrange) / half_range, y, C=2, kernel="rbf", gamma=2)
    assert np.mean(fit.predict((X_test - midrange) / half_range) == y_test) == 0.96875


@pytest.fixture
def load_dense_dataset(load_dataset, data_directory):
    def load_by_name(name, standardize):
        if not (data_directory / f"{name}.svm.xz").exists():
            pytest.skip(f"SVMSOLVE_DATA has no {name}")
        X, y = load_dataset(name, binary=False)
        return (StandardScaler().fit_transform(X.toarray()), scale(y)) if standardize else (X.toarray(), y)

    return load_by_name


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("name", ["mpg", "tecator", "concrete", "space_ga"])
@pytest.mark.sampled(4)
def test_regression_is_certified(load_dense_dataset, name, standardize, kernel):
    X, y = load_dense_dataset(f"regression/{name}", standardize)
    for options in REGRESSION_OPTIONS:
        fit = solve(X, y, task="regression", kernel=kernel, **options)
        assert fit.certified
        assert (len(y) > 2000 and kernel == "rbf") or verify_solution(fit, X, y) <= fit.tol


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("name", ["cardio", "mammography"])
@pytest.mark.sampled(2)
def test_one_class_is_certified(load_dense_dataset, name, standardize, kernel):
    X, _ = load_dense_dataset(f"anomaly/{name}", standardize)
    for nu in NUS:
        fit = solve(X, task="one_class", nu=nu, kernel=kernel)
        assert fit.certified
        assert np.mean(fit.predict(X) == -1) <= nu


@pytest.mark.parametrize("name", SKLEARN_MODELS)
def test_solvers_match_each_other_and_sklearn(load_dense_dataset, name):
    X, y = load_dense_dataset(name, True)
    X, y = X[:400], y[:400]
    task = "regression" if SKLEARN_MODELS[name] is svm.SVR else "one_class"
    reference = SKLEARN_MODELS[name](tol=1e-9).fit(X, y)
    comparison = compare(X, y, task=task, kernel="rbf")
    assert len(comparison.solutions) == 3
    for fit in comparison.solutions.values():
        assert_array_equal(fit.zones, comparison.solutions["smo"].zones)
        assert_allclose(fit.scores, getattr(reference, "decision_function", reference.predict)(X), atol=1e-4)
