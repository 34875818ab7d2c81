"""Seeded random problems, verified independently. SVMSOLVE_STRESS sets the number of problems."""

import os
import warnings
from fractions import Fraction

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from reference import EPSILON, compute_best_constant_objective, compute_reference_kernel, verify_solution
from samples import solve_allowing_stall
from sklearn.metrics import r2_score, roc_auc_score

import svmsolve
from svmsolve.solvers.registry import SOLVERS

PROBLEM_COUNT = int(os.environ.get("SVMSOLVE_STRESS", "250"))
LOSSES = [("hinge", 1)] * 5 + [
    ("squared_hinge", 1),
    ("smooth_hinge", 1),
    ("smooth_hinge", 3),
    ("smooth_hinge", 0.5),
]
DIFFICULTIES = ["large C", "large weights", "huge column", "rare class"]
MODELS = ["SVR", "ν-SVR", "SVR", "one class", "ν-SVC"]
KERNELS = ["linear"] * 6 + ["rbf", "rbf", "poly", "laplacian"]


def make_random_classification(seed):
    """Return X, y, the `solve` options and `is_well_conditioned`: whether `auto` must certify the problem."""
    rng = np.random.default_rng(seed)

    def choose_one(choices):
        return choices[rng.integers(len(choices))]

    kernel, (loss, power) = choose_one(KERNELS), choose_one(LOSSES)
    n, d = choose_one([2, 5, 20, 60, 200, 200, 600, 2000]), choose_one([1, 2, 3, 8, 8, 30, 100])
    if kernel == "linear" and rng.random() < 0.15:
        n, d = choose_one([(8000, 5), (12000, 20), (40, 1500), (400, 3000)])
    X = rng.normal(size=(n, d))
    distribution = (
        choose_one(["gaussian", "gaussian", "rounded", "sparse", "binary", "correlated"])
        if d < 3000
        else "sparse"
    )
    if distribution == "rounded":
        X = X.round()
    elif distribution in ("sparse", "binary"):
        X = (X if distribution == "sparse" else 1.0) * (rng.random((n, d)) < min(0.3, 20 / d))
    elif distribution == "correlated":
        X = X[:, :1] + 0.05 * X
    scores = X @ rng.normal(size=d) / np.sqrt(d) + choose_one([0, 0.1, 0.5, 5]) * rng.normal(size=n)
    y = scores > np.quantile(scores, choose_one([0.5, 0.5, 0.8, 0.98]))
    if rng.random() < 0.25:
        X = X[rng.integers(n, size=n)] if rng.random() < 0.3 else np.repeat(X, 2, axis=0)[:n]
    y[:2] = False, True
    scaling = choose_one(["none"] * 4 + ["columns", "one", "offset", "small"])
    if scaling == "columns":
        X = X * 10 ** rng.uniform(-2, 3, d)
    elif scaling == "one":
        X[:, 0] *= choose_one([1e4, 1e6])
    elif scaling == "offset":
        X = X + choose_one([10, 1e4])
    elif scaling == "small":
        X = X * 1e-3
    C = choose_one([1.0, 1.0, 1.0, 0.01, 0.1, 10.0, 100.0, 1e3, 1e-6, 1e6, 1e8])
    options = {"C": C, "kernel": kernel, "loss": loss, "power": power, "fit_intercept": rng.random() < 0.8}
    if rng.random() < 0.3:
        weights = rng.integers(4, size=n) * 1.0 if rng.random() < 0.5 else rng.lognormal(0, 1.5, n)
        options["sample_weight"] = np.append([1, 1], weights[2:])
    if kernel == "poly":
        options |= {"degree": choose_one([2, 3]), "coef0": choose_one([0.0, 1.0])}
    X = X.astype(np.float32) if rng.random() < 0.15 else X
    X = sp.csr_matrix(X) if d >= 3000 or rng.random() < 0.25 else X
    is_uncentered = scaling == "offset" and (kernel == "poly" or not options["fit_intercept"])
    is_well_conditioned = not is_uncentered and (C <= 1e3 or (scaling == "none" and kernel == "linear"))
    is_well_conditioned &= not (scaling == "one" and C > 100)
    return X, y, options, is_well_conditioned


def make_random_model(seed):
    """Like `make_random_classification`, for a regression, one-class or ν model."""
    X, labels, options, is_well_conditioned = make_random_classification(seed)
    rng = np.random.default_rng([2, seed])
    model = MODELS[seed % len(MODELS)]
    n = X.shape[0]
    if model != "SVR":
        options |= {"nu": rng.choice([0.01, 0.1, 0.3, 0.5, 0.9, 1.0]), "fit_intercept": True}
        options |= {"loss": "hinge", "power": 1}
    if model == "one class":
        return X, None, options | {"task": "one_class", "C": 1.0}, is_well_conditioned
    if model == "ν-SVC":
        class_totals = np.bincount(labels, options.get("sample_weight"))
        return (
            X,
            labels,
            options | {"C": 1.0, "nu": options["nu"] * 2 * class_totals.min() / class_totals.sum()},
            is_well_conditioned,
        )
    y = labels + rng.choice([0, 0.1, 1]) * rng.standard_t(3, n)
    y = y.round() if rng.random() < 0.2 else y
    # If the model fits every row, C amplifies the rounding error of the residuals.
    is_well_conditioned &= options["C"] <= 1e3
    target_scale = rng.choice([1, 1, 1, 1e-3, 1e5])
    options |= {"task": "regression", "C": options["C"] * target_scale}
    if model == "SVR":
        options["epsilon"] = target_scale * rng.choice([0, 0.01, 0.1, 0.1, 0.5, 100])
        if options["loss"] == "squared_hinge":  # C is dimensionless for this loss
            options["C"] /= target_scale
    return (
        X,
        target_scale * (y + options["fit_intercept"] * rng.choice([0, 0, 1e3])),
        options,
        is_well_conditioned,
    )


def make_random_l1_problem(seed):
    """Return a random classification (even `seed`) or ε-SVR (odd `seed`) problem with a penalty on ‖w‖₁."""
    X, y, options, is_well_conditioned = (
        make_random_model(len(MODELS) * seed) if seed % 2 else make_random_classification(seed)
    )
    is_well_conditioned &= options["kernel"] == "linear" and (seed % 2 or options["C"] <= 1e3)
    penalty = (
        {"penalty": "elasticnet", "l1_ratio": [0.1, 0.5, 0.99][seed // 3 % 3]}
        if seed % 3 == 0
        else {"penalty": "l1"}
    )
    return X, y, options | penalty | {"kernel": "linear"}, is_well_conditioned


def make_difficult_problem(seed):
    """Return X, y and options for noisy data with one of `DIFFICULTIES`. `auto` must always certify it."""
    rng = np.random.default_rng([1, seed])
    difficulty = DIFFICULTIES[seed % len(DIFFICULTIES)]
    kernel = "linear" if difficulty == "huge column" else rng.choice(["linear", "rbf", "rbf"])
    n = rng.choice([300, 1000, 2500, 6000] if kernel == "linear" else [300, 1000, 2000, 3000])
    d = rng.choice([2, 5, 10, 25])
    X = rng.normal(size=(n, d))
    if rng.random() < 0.4:
        X[:, : d // 2] = X[:, : d // 2] > 0.8
    signal = X @ rng.normal(size=d) / np.sqrt(d) + rng.choice([0, 1]) * np.sin(2 * X[:, -1])
    signal += rng.choice([0.3, 1, 3]) * rng.normal(size=n)
    positive_fraction = rng.choice([0.002, 0.02, 0.1]) if difficulty == "rare class" else 0.4
    y = signal > np.quantile(signal, 1 - positive_fraction)
    options = {
        "kernel": str(kernel),
        "gamma": 2.0 ** rng.integers(-9, 2),
        "C": 10.0 ** rng.integers(-2, 2),
    }
    if difficulty == "large C":
        options["C"] = 2.0 ** rng.integers(9, 16)
    elif difficulty == "large weights":
        options |= {"C": 1.0, "sample_weight": rng.uniform(1e4, 6e4, n)}
    elif difficulty == "huge column":
        X[:, 0] = (rng.choice([0, 1, 50]) + rng.random(n)) * 10.0 ** rng.integers(6, 11)
    return (sp.csr_matrix(X) if rng.random() < 0.3 else X), y, options


def is_precision_limited(fit, X):
    """Whether one rounding error per term of βᵀKβ can change a one-class objective by more than `tol`."""
    if fit.task != "one_class" or fit.form.kernel.name == "linear":
        return False
    rows = np.asarray(X.toarray() if sp.issparse(X) else X, float)
    K = compute_reference_kernel(fit.form.kernel, rows, rows)
    return EPSILON * (fit.beta @ abs(K) @ fit.beta) > fit.tol * (fit.beta @ K @ fit.beta)


@pytest.mark.parametrize("seed", range(PROBLEM_COUNT // 5))
@pytest.mark.sampled(5)
def test_auto_certifies_difficult_problems(seed):
    X, y, options = make_difficult_problem(seed)
    fit = svmsolve.solve(X, y, **options)
    assert fit.certified
    assert verify_solution(fit, X, y, options.get("sample_weight")) <= fit.tol


@pytest.mark.parametrize("seed", range(PROBLEM_COUNT))
@pytest.mark.sampled(12)
def test_classification_gap_is_valid_and_auto_certifies_well_conditioned_data(seed):
    X, y, options, is_well_conditioned = make_random_classification(seed)
    explicit_solver = list(SOLVERS)[seed % len(SOLVERS)]
    fits = []
    for solver in ["auto", explicit_solver] if X.shape[0] <= 600 else ["auto"]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", svmsolve.ConvergenceWarning)
            try:
                fit = svmsolve.solve(X, y, solver=solver, **options)
            except svmsolve.UnsupportedError:
                assert solver != "auto"
                continue
        verify_solution(fit, X, y, options.get("sample_weight"))
        assert len(caught) == (not fit.converged)
        assert fit.converged or fit.primal <= compute_best_constant_objective(
            fit, y, options.get("sample_weight")
        ) * (1 + 1e-9)
        fits.append(fit)
    assert fits[0].certified or not is_well_conditioned
    if all(fit.certified for fit in fits):
        assert max(fit.dual for fit in fits) <= min(fit.primal for fit in fits) * (1 + 1e-8)


@pytest.mark.parametrize("seed", range(PROBLEM_COUNT // 2))
@pytest.mark.parametrize("make_problem", [make_random_model, make_random_l1_problem])
@pytest.mark.sampled(14)
def test_other_model_gaps_are_valid_and_auto_certifies_well_conditioned_data(make_problem, seed):
    X, y, options, is_well_conditioned = make_problem(seed)
    explicit_solver = list(SOLVERS)[seed % len(SOLVERS)]
    fits = []
    for solver in ["auto", explicit_solver] if X.shape[0] <= 200 else ["auto"]:
        try:
            fit = solve_allowing_stall(X, y, solver=solver, **options)
        except svmsolve.UnsupportedError:
            assert solver != "auto"
        except svmsolve.NotSeparableError:
            assert "task" not in options
            assert not any(fit.certified for fit in fits)
        else:
            verify_solution(fit, X, y, options.get("sample_weight"))
            if solver == "auto" and is_well_conditioned and fit.C <= 1e8:  # a ν-SVC may imply a larger C
                assert fit.certified or is_precision_limited(fit, X)
            fits.append(fit)
    if len(fits) == 2 and all(fit.certified for fit in fits):
        min_primal = min(fit.primal for fit in fits)
        assert max(fit.dual for fit in fits) <= min_primal + 1e-8 * abs(min_primal)


def test_l1_certificate_accounts_for_summation_error():
    X, y, options, _ = make_random_l1_problem(2086)
    assert verify_solution(svmsolve.solve(X, y, **options), X, y) < 1e-12


@pytest.mark.parametrize(
    ("make_problem", "seed"),
    [(make_random_classification, 2119), (make_random_model, 666), (make_random_model, 1022)],
)
@pytest.mark.sampled(1)
def test_primal_rounding_allowance_is_tight(make_problem, seed):
    X, y, options, _ = make_problem(seed)
    fit = solve_allowing_stall(X, y, **options)
    assert verify_solution(fit, X, y, options.get("sample_weight")) <= fit.gap


@pytest.mark.parametrize("seed", [2130, 3424])
@pytest.mark.extended
def test_power_below_one_is_certified_with_conflicting_labels(seed):
    X, y, options, _ = make_random_classification(seed)
    assert options["power"] < 1
    fit = svmsolve.solve(X, y, **options)
    assert verify_solution(fit, X, y) <= fit.tol


def compute_exact_scores(fit, X):
    """Compute the scores of a cubic-kernel model in rational arithmetic."""
    rows = [[Fraction(value) for value in row] for row in X]
    gamma = Fraction(fit.form.kernel.gamma)

    def compute_score(row):
        products = (sum(a * b for a, b in zip(row, rows[j], strict=True)) for j in fit.support)
        terms = zip(fit.beta[fit.support], products, strict=True)
        return float(Fraction(fit.b) + sum(Fraction(beta) * (gamma * dot) ** 3 for beta, dot in terms))

    return np.array([compute_score(row) for row in rows])


def test_scores_have_no_rounding_error_from_earlier_iterates():
    X, y, options, _ = make_random_model(1246)
    fit = svmsolve.solve(X, y, **options)
    np.testing.assert_allclose(fit.scores, compute_exact_scores(fit, X), rtol=0, atol=1e-14)


@pytest.mark.extended
def test_one_class_stalls_at_float64_precision_limit():
    """The optimal ‖w‖² is below 1e-12 of its summands, so even NumPy's scores are too inexact for `tol`."""
    X, y, options, _ = make_random_model(673)
    with pytest.warns(svmsolve.ConvergenceWarning, match="float64 cannot resolve"):
        fit = svmsolve.solve(X, y, **options)
    assert is_precision_limited(fit, X)
    numpy_scores = compute_reference_kernel(fit.form.kernel, X, X) @ fit.beta + fit.b
    numpy_error = abs(numpy_scores - compute_exact_scores(fit, X)).max()
    # The error in a single row's score changes its slack, and so the primal, by the same amount.
    assert numpy_error > 100 * fit.tol * abs(fit.dual)


REGRESSOR_FACTORIES = [
    lambda: svmsolve.LinearSVR(),
    lambda: svmsolve.SVR(gamma=0.2),
    lambda: svmsolve.SVR(kernel="linear"),
    lambda: svmsolve.NuSVR(gamma=0.2),
    lambda: svmsolve.NuSVR(kernel="linear"),
    lambda: svmsolve.LinearSVR(penalty="l1"),
    lambda: svmsolve.LinearSVR(loss="smooth_epsilon_insensitive"),
]
DASK_REGRESSOR_INDICES = (0, 2)


@pytest.mark.filterwarnings("ignore:.*float64 cannot resolve")
@pytest.mark.parametrize("seed", range(PROBLEM_COUNT // 6))
@pytest.mark.sampled(15)
def test_extreme_target_or_weight_gives_same_model_as_moderate_one(seed):
    """A row's influence saturates once its target is far outside the tube or its weight forces zero slack."""
    rng = np.random.default_rng([3, seed])
    regressor_index = seed % len(REGRESSOR_FACTORIES)
    is_linear = REGRESSOR_FACTORIES[regressor_index]().kernel == "linear"
    n = rng.choice([60, 400, 2000, 7000] if is_linear else [60, 400, 1200])
    X = rng.normal(size=(n, 5))
    y = 10 + X @ rng.normal(size=5) + np.sin(X[:, 0]) + rng.normal(size=n)
    X *= 10 ** rng.uniform(0, 3, 5) if is_linear else 1
    row_index = rng.choice([0, n // 3])
    is_target = seed % 2 == 0

    def fit_and_score(factor, use_dask=False, **options):
        targets, weights = y.copy(), np.ones(n)
        (targets if is_target else weights)[row_index] *= factor
        data = [da.from_array(array, n // 3 + 1) if use_dask else array for array in (X, targets, weights)]
        predictions = REGRESSOR_FACTORIES[regressor_index]().set_params(**options).fit(*data).predict(X)
        return r2_score(np.delete(y, row_index), np.delete(predictions, row_index))

    expected = fit_and_score(100 if is_target else 1e5, tol=1e-8)
    factor = 10.0 ** rng.choice([6, 9, 12])
    assert fit_and_score(factor) == pytest.approx(expected, abs=0.01)
    if regressor_index in DASK_REGRESSOR_INDICES:
        assert fit_and_score(factor, use_dask=True) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("seed", range(PROBLEM_COUNT // 25))
@pytest.mark.sampled(2)
def test_default_tol_matches_optimal_auc_on_imbalanced_unscaled_data(seed):
    rng = np.random.default_rng([4, seed])
    n = rng.choice([1000, 2500])
    latent = rng.normal(size=(n + 20_000, 10))
    signal = latent @ rng.normal(size=10) / 3 + rng.normal(size=len(latent))
    y = signal > np.quantile(signal, 1 - rng.choice([0.01, 0.02, 0.05]))
    X = np.exp(latent / 2) * 10 ** rng.uniform(2.5, 4, 10)
    default, optimum = (svmsolve.SVC(tol=tol).fit(X[:n], y[:n]) for tol in (None, 1e-9))
    assert verify_solution(optimum.solutions_[0], X[:n], y[:n]) <= 2e-9
    actual, expected = (roc_auc_score(y[n:], model.decision_function(X[n:])) for model in (default, optimum))
    assert actual == pytest.approx(expected, abs=0.01)
