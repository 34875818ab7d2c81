"""`svmsolve.audit` of every kind of model, against NumPy objectives and cvxpy optima."""

import pickle
import shutil
import subprocess
from itertools import combinations

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from reference import compute_losses, verify_solution
from samples import make_regression_data, make_separable_blobs, make_two_blobs
from sklearn import svm
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import dump_svmlight_file
from sklearn.decomposition import PCA
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler

import svmsolve
from svmsolve import InputError, UnsupportedError, audit, solve

GAMMA = 0.4
NU = 0.4
C = 2.0
EPSILON = 0.2
PARAMETERS = {
    "SVC": {"C": C},
    "NuSVC": {"nu": NU},
    "SVR": {"C": C, "epsilon": EPSILON},
    "NuSVR": {"C": C, "nu": NU},
    "OneClassSVM": {"nu": NU},
}


def make_data(name):
    if name.endswith("SVC"):
        return make_two_blobs(50, distance=2.5)
    X, y = make_regression_data(50)
    return (X, 10 * y + 100) if name.endswith("SVR") else (X, None)


def make_multiclass_data():
    rng = np.random.default_rng(0)
    codes = rng.permutation(np.arange(80) % 4)
    return rng.normal(size=(80, 3)) + 2 * np.eye(4)[codes, :3], np.array(["d", "a", "c", "b"])[codes]


def compute_scores(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def build_objective(name, y, scores, norm_squared, weights, is_fixed):
    """The textbook primal, with ρ or ε as a variable. `is_fixed` is whether the model is a constant."""
    margin, total = cp.Variable(nonneg=True), NU * weights.sum()
    if name == "NuSVC" and is_fixed:  # the model is stored divided by ρ
        slack = np.maximum(1 - y * scores, 0)
        objective = margin**2 * norm_squared / 2 + margin * (weights @ slack - total)
    elif name == "NuSVC":
        objective = norm_squared / 2 + weights @ cp.pos(margin - cp.multiply(y, scores)) - total * margin
    elif name == "SVC":
        objective = norm_squared / 2 + C * weights @ cp.pos(1 - cp.multiply(y, scores))
    elif name == "OneClassSVM":
        objective = norm_squared / 2 + weights @ cp.pos(-scores)
    else:
        width, width_cost = (margin, C * total * margin) if name == "NuSVR" else (EPSILON, 0)
        objective = norm_squared / 2 + C * weights @ cp.pos(cp.abs(y - scores) - width) + width_cost
    return objective


def compute_objective(name, y, scores, norm_squared, b, weights, is_fixed):
    objective = build_objective(name, y, scores, norm_squared, weights, is_fixed)
    offset = NU * weights.sum() * b if name == "OneClassSVM" else 0
    return cp.Problem(cp.Minimize(objective + offset)).solve("CLARABEL")


def compute_optimum(name, K, y, weights):
    eigenvalues, eigenvectors = np.linalg.eigh(K)
    is_positive = eigenvalues > 1e-11
    features = eigenvectors[:, is_positive] * np.sqrt(eigenvalues[is_positive])
    w, b = cp.Variable(features.shape[1]), cp.Variable()
    return compute_objective(name, y, features @ w + b, cp.sum_squares(w), b, weights, False)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", PARAMETERS)
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_bounds_enclose_cvxpy_optimum(name, kernel):
    X, y = make_data(name)
    weights = 1 + np.arange(50) % 3 / 2
    K = rbf_kernel(X, gamma=GAMMA) if kernel == "rbf" else X @ X.T
    optimum = compute_optimum(name, K, y, weights)
    slack = 1e-6 * abs(optimum)
    options = PARAMETERS[name] | {"kernel": kernel, "gamma": GAMMA}
    converged = getattr(svm, name)(tol=1e-8, **options).fit(X, y, weights)
    stopped = getattr(svm, name)(max_iter=4, **options).fit(X, y, weights)
    ours = getattr(svmsolve, name)(**options).fit(X, y, weights)
    for model in converged, stopped, ours:
        fit = audit(model, X, y, sample_weight=weights)
        scores, coef, b = compute_scores(model, X), model.dual_coef_[0], model.intercept_[0]
        norm_squared = coef @ K[np.ix_(model.support_, model.support_)] @ coef
        expected = compute_objective(name, y, scores, norm_squared, b, weights, True)
        assert fit.primal == pytest.approx(expected, rel=1e-6, abs=1e-7)
        assert fit.dual - slack <= optimum <= fit.primal + slack
        assert_allclose(fit.scores, scores, atol=1e-9)
        assert_allclose(fit.decision_function(X), scores, atol=1e-9)
        assert fit.gap > 1e-3 if model is stopped else fit.gap < 1e-4
    assert fit.certified
    assert_array_equal(fit.zones, ours.solutions_[0].zones)


@pytest.mark.parametrize("name", PARAMETERS)
def test_wrong_parameters_and_data_are_never_certified(name):
    X, y = make_data(name)
    model = getattr(svmsolve, name)(gamma=GAMMA, **PARAMETERS[name]).fit(X, y)
    for parameter, value in PARAMETERS[name].items():
        for factor in 0.5, 1.5:
            assert audit(model, X, y, **{parameter: factor * value}).gap > 1e-4
    order = np.random.default_rng(0).permutation(50)
    assert audit(model, X[order], None if y is None else y[order]).certified
    with pytest.raises(InputError, match="must be the training data of model"):
        audit(model, X + 0.01, y)
    with pytest.raises(InputError, match="model has kernel rbf"):
        audit(model, X, y, gamma=1.0)
    if name.endswith("SVC"):
        with pytest.raises(InputError, match="match no row with their label"):
            audit(model, X, y[order])
    elif y is not None:
        assert audit(model, X, y[order]).gap > 0.1


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge", "smooth_hinge"])
@pytest.mark.parametrize(("penalty", "l1_ratio"), [("l2", 0), ("l1", 1), ("elasticnet", 0.3)])
def test_linear_penalties_and_losses(loss, penalty, l1_ratio):
    X, y = make_two_blobs()
    options = {"C": 0.3, "loss": loss, "penalty": penalty, "l1_ratio": l1_ratio}
    model = svmsolve.LinearSVC(**options).fit(X, y)
    optimum = model.solutions_[0]
    verify_solution(optimum, X, y)
    assert audit(pickle.loads(pickle.dumps(model)), X, y).certified
    model.coef_ = w = model.coef_ + 0.2
    fit = audit(model, X, y)
    losses = compute_losses(loss, 1, y * model.decision_function(X))
    expected = l1_ratio * abs(w).sum() + (1 - l1_ratio) * (w**2).sum() / 2 + 0.3 * losses.sum()
    assert fit.primal == pytest.approx(expected, rel=1e-12)
    assert fit.dual == pytest.approx(optimum.primal, rel=1e-6)
    assert not fit.certified
    targets = 30 * X[:, 0] + 5 * y + 100
    regression = solve(X, targets, task="regression", **options)
    assert verify_solution(audit(regression, X, targets), X, targets) < 1e-6


@pytest.mark.parametrize(
    "options", [{"nu": NU}, {"task": "regression"}, {"task": "regression", "nu": NU}, {"task": "one_class"}]
)
def test_pair_of_any_task(options):
    X, y = make_two_blobs(distance=3)
    X = X + 3
    best = solve(X, y, **options)
    assert audit((best.w, best.b), X, y, **options).certified
    fit = audit((best.w * [1.5, 1, 1], best.b), X, y, **options)
    assert fit.dual == pytest.approx(best.primal, rel=1e-6)
    assert fit.gap > 0.01


@pytest.mark.parametrize("container", [np.array, sp.csr_matrix])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_one_vs_one_matches_binary_problems(kernel, container):
    X, y = make_multiclass_data()
    options = {"C": C, "kernel": kernel, "gamma": GAMMA} if kernel == "rbf" else {"C": C}
    model = svm.SVC(**{"kernel": kernel} | options, tol=1e-7, class_weight={"a": 3}).fit(container(X), y)
    result = audit(model, container(X), y)
    for fit, pair in zip(result.certificates, combinations("abcd", 2), strict=True):
        rows = np.isin(y, pair)
        weights = np.where(y[rows] == "a", 3, 1)
        best = solve(X[rows], y[rows], sample_weight=weights, tol=1e-9, **options)
        assert fit.dual - 1e-8 <= best.primal <= fit.primal + 1e-8
        assert fit.classes.tolist() == list(pair)
        assert_array_equal(fit.to_frame().index, np.flatnonzero(rows))
        assert_allclose(fit.decision_function(X[rows]), fit.scores, atol=1e-9)
    assert result.gap == max(fit.gap for fit in result.certificates) < 1e-4
    assert_array_equal(result.predict(X), model.predict(container(X)))
    assert "6, one-vs-one" in repr(result)


@pytest.mark.parametrize(
    "model",
    [
        svmsolve.SVC(multiclass="ovr", class_weight={"a": 3}),
        svmsolve.SVC(kernel="linear", multiclass="ovr", class_weight={"a": 3}),
        svmsolve.SVC(kernel="linear", penalty="l1"),
        svmsolve.SVC(loss="squared_hinge", class_weight={"a": 0, "b": 0}),
        svmsolve.SVC(kernel="linear", fit_intercept=False, class_weight={"a": 0}),
        svmsolve.NuSVC(),
        svmsolve.LinearSVC(class_weight={"a": 3}),
        svmsolve.SVCCV(Cs=[1, 2], gammas=[GAMMA], cv=2),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore::svmsolve.GridEdgeWarning")
def test_multiclass_estimators_reproduce_their_certificates(model):
    X, y = make_multiclass_data()
    model = clone(model).fit(X, y)
    result = audit(model, X, y)
    assert result.certified
    assert_allclose([fit.primal for fit in result.certificates], [fit.primal for fit in model.solutions_])


@pytest.mark.parametrize("class_weight", [{"a": 3}, "balanced"])
@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_sklearn_one_vs_rest_uses_liblinear_class_weights(class_weight, penalty):
    X, y = make_multiclass_data()
    X, y = X[:70], y[:70]
    options = {"fit_intercept": False, "tol": 1e-9, "max_iter": 100_000, "random_state": 0}
    assert audit(svm.LinearSVC(penalty, class_weight=class_weight, **options).fit(X, y), X, y).certified


def test_sklearn_variants():
    X, y = make_two_blobs()

    class Subclass(svm.SVC):
        pass

    expected = audit(svm.SVC(gamma=1 / 3).fit(X, y), X, y)
    for model, rows in [
        (Subclass(gamma=1 / 3), X),
        (svm.SVC(kernel=rbf_kernel), X),
        (svm.SVC(kernel="precomputed"), rbf_kernel(X)),
    ]:
        fit = audit(model.fit(rows, y), rows, y)
        assert (fit.primal, fit.dual) == pytest.approx((expected.primal, expected.dual))
    assert audit(svm.NuSVC(class_weight={1: 3}, tol=1e-7).fit(X, y), X, y).certified
    regressor = svm.LinearSVR(fit_intercept=False, loss="squared_epsilon_insensitive", tol=1e-9, dual=False)
    assert audit(regressor.fit(X, y), X, y).certified
    with pytest.raises(UnsupportedError, match="Crammer-Singer"):
        audit(svm.LinearSVC(multi_class="crammer_singer", C=0.01).fit(X, y), X, y)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_hard_margin_and_weighted_solutions(kernel):
    X, y = make_separable_blobs()
    assert audit(solve(X, y, C=np.inf, kernel=kernel), X, y).certified
    assert audit(solve(X, y, C=0.1, kernel=kernel, class_weight={1: 4}), X, y).certified


@pytest.mark.filterwarnings("ignore:.*surround the origin")
@pytest.mark.parametrize("kernel", ["linear", "poly"])
def test_one_class_optimum_of_zero(kernel):
    X, _ = make_two_blobs()
    model = svmsolve.OneClassSVM(kernel=kernel, degree=1).fit(X)
    fit = audit(model, X)
    assert (fit.primal, fit.certified, fit.degenerate) == (0, True, True)
    assert not audit(model.solutions_[0], X + 5).certified


def test_sklearn_precomputed_kernel_with_shifted_support_indices_is_rejected():
    (X, y), weights = make_two_blobs(), np.arange(80) % 3
    model = svm.SVC(kernel="precomputed").fit(rbf_kernel(X), y, weights)
    with pytest.raises(InputError, match="refit without those rows"):
        audit(model, rbf_kernel(X), y, sample_weight=weights)


def test_kernel_function_of_strings():
    def count_shared_letters(left, right):
        return np.array([[len(set(a) & set(b)) for b in right] for a in left], float)

    words, y = ["abc", "abd", "bcx", "xyz", "xyw", "ayz"], [0, 0, 0, 1, 1, 1]
    for library in svm, svmsolve:
        assert audit(library.SVC(kernel=count_shared_letters, tol=1e-7).fit(words, y), words, y).certified


@pytest.mark.filterwarnings("ignore:nu=0.05 leaves no margin")
def test_nu_svc_without_margin_is_audited_as_its_limit_model():
    X, y = make_two_blobs(distance=0.5)
    model = svmsolve.NuSVC(nu=0.05, kernel="linear").fit(X, y)
    fit = audit(model, X, y)
    assert (fit.nu, fit.C) == (None, model.solutions_[0].C)
    assert verify_solution(fit, X, y) < 1e-6


def test_search_over_pipeline_with_any_transformers():
    X, y = make_two_blobs()
    frame = pd.DataFrame(X, columns=list("abc"), index=np.arange(80) + 100)
    pipeline = make_pipeline(PolynomialFeatures(), "passthrough", PCA(4), svm.SVC(tol=1e-7))
    search = GridSearchCV(pipeline, {"svc__C": [0.5, 3]}, cv=2).fit(frame, y)
    fit = audit(search, frame, y)
    assert (fit.certified, fit.C) == (True, search.best_params_["svc__C"])
    assert_allclose(fit.scores, search.decision_function(frame), atol=1e-9)
    assert_array_equal(fit.to_frame().index, frame.index)


@pytest.mark.parametrize("name", [*PARAMETERS, "LinearSVC", "LinearSVR"])
def test_loaded_pipeline(name, tmp_path):
    X, y = make_data(name)
    pipeline = make_pipeline(StandardScaler(), getattr(svmsolve, name)()).fit(X, y)
    svmsolve.save(pipeline, tmp_path / "model")
    fit = audit(svmsolve.load(tmp_path / "model"), X, y)
    assert fit.certified
    assert fit.primal == pytest.approx(pipeline[-1].solutions_[0].primal)


def test_loaded_tabular_pipeline(tmp_path):
    X, y = make_multiclass_data()
    frame = pd.DataFrame({"size": X[:, 0], "mass": X[:, 1], "kind": np.where(X[:, 2] > 0, "u", "v")})
    columns = make_column_transformer((StandardScaler(), ["size", "mass"]), (OneHotEncoder(), ["kind"]))
    pipeline = make_pipeline(columns, svmsolve.SVC(class_weight="balanced")).fit(frame[:70], y[:70])
    svmsolve.save(pipeline, tmp_path / "model")
    result = audit(svmsolve.load(tmp_path / "model"), frame[:70], y[:70], class_weight="balanced")
    assert result.certified
    assert result.primal == pytest.approx(sum(fit.primal for fit in pipeline[-1].solutions_))


def train_external_model(program, arguments, X, y, directory, zero_based=False):
    if shutil.which(program) is None:
        pytest.skip(f"{program} is not installed")
    data_path, model_path = str(directory / "data"), str(directory / "model")
    dump_svmlight_file(X, np.ones(len(X)) if y is None else y, data_path, zero_based=zero_based)
    subprocess.run([program, "-q", *arguments.split(), data_path, model_path], check=True)
    return svmsolve.import_model(model_path)


@pytest.mark.parametrize(
    ("svm_type", "name"), list(enumerate(["SVC", "NuSVC", "OneClassSVM", "SVR", "NuSVR"]))
)
def test_libsvm_file_with_repeated_rows(svm_type, name, tmp_path):
    X, y = make_data(name)
    X[30:] = X[np.arange(20) % 7]
    if y is not None:  # the last rows keep other labels or targets
        y[30:45] = y[np.arange(15) % 7]
    arguments = f"-s {svm_type} -g {GAMMA} -c {C} -n {NU} -p {EPSILON} -e 1e-7"
    model = train_external_model("svm-train", arguments, X, y, tmp_path)
    with pytest.raises(InputError, match=".*".join(f"{parameter}=" for parameter in PARAMETERS[name])):
        audit(model, X, y)
    fit = audit(model, X, y, **PARAMETERS[name])
    optimum = compute_optimum(name, rbf_kernel(X, gamma=GAMMA), y, np.ones(50))
    assert fit.dual - 1e-6 * abs(optimum) <= optimum <= fit.primal + 1e-6 * abs(optimum)
    assert fit.gap < 1e-4
    assert_allclose(fit.scores, model.decision_function(X), atol=1e-10)
    assert audit(model, X, y, **{key: value / 2 for key, value in PARAMETERS[name].items()}).gap > 0.01
    with pytest.raises(InputError, match="match no row of X"):
        audit(model, X * 1.01, y, **PARAMETERS[name])


@pytest.mark.parametrize(
    ("program", "arguments"),
    [
        ("svm-train", "-t 2"),
        ("svm-train", "-t 0"),
        *(("liblinear-train", f"-s {solver}") for solver in (2, 5)),
    ],
)
def test_multiclass_file_with_class_weights_and_empty_last_column(program, arguments, tmp_path):
    X, labels = make_multiclass_data()
    X, y = np.column_stack([X, np.zeros(80)]), np.unique(labels, return_inverse=True)[1]
    model = train_external_model(program, f"{arguments} -c {C} -w1 3 -e 1e-8", X, y, tmp_path)
    assert audit(model, sp.csr_matrix(X), y, C, class_weight={1: 3}).gap < 1e-5
    assert audit(model, X, y, C).gap > 0.01


@pytest.mark.parametrize(
    ("solver", "options"),
    [(3, {"C": C}), (11, {"C": C, "epsilon": EPSILON}), (13, {"C": C, "epsilon": EPSILON})],
)
def test_liblinear_file_of_each_task(solver, options, tmp_path):
    X, y = make_regression_data(50)
    y = np.sign(y - np.median(y)) if solver == 3 else y
    arguments = f"-s {solver} -c {C} -p {EPSILON} -e 1e-8"
    model = train_external_model("liblinear-train", arguments, X, y, tmp_path)
    fit = audit(model, X, y, **options)
    assert verify_solution(fit, X, y) < 1e-2  # LIBLINEAR's dual solvers stop at an iteration limit
    assert audit(model, np.column_stack([X, y]), y, **options).gap > fit.gap + 1e-4


def test_libsvm_file_with_precomputed_kernel(tmp_path):
    X, y = make_separable_blobs()
    X[-1, 0] *= 5  # so that the last row is no support vector
    K = X @ X.T
    model = train_external_model("svm-train", "-t 4 -e 1e-8", np.c_[1:61, K], y, tmp_path, zero_based=True)
    assert model.model.n_features < 60
    fit = audit(model, K, y, C=1)
    assert fit.certified
    assert fit.primal == pytest.approx(solve(X, y).primal, rel=1e-5)
