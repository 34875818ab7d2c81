"""The regression, one-class and ν estimators, compared with scikit-learn's."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn.exceptions
from estimator_helpers import STORAGE_TYPES, TIGHT_TOL, compute_scores, to_dense
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.base import clone
from sklearn.metrics import r2_score
from sklearn.metrics.pairwise import rbf_kernel

import svmsolve
from svmsolve import SVR, InputError, LinearSVR, NuSVC, NuSVR, OneClassSVM, UnsupportedError
from svmsolve.estimators import base
from svmsolve.tasks import stages

LIBSVM_ESTIMATORS = [SVR, NuSVR, OneClassSVM, NuSVC]
ALL_ESTIMATORS = [*LIBSVM_ESTIMATORS, LinearSVR]


def make_data(estimator_class, n=120, class_count=3):
    """X is offset from the origin, as a linear one-class model requires."""
    rng = np.random.default_rng(0)
    codes = np.arange(n) % class_count
    X = rng.normal(size=(n, 4)) + 2 * np.eye(4)[codes] + 1
    if estimator_class is NuSVC:
        return X, np.array(["pear", "fig", "lime", "date"])[codes]
    return X, 7 + 3 * np.sin(X[:, 0]) + X[:, 1] + rng.normal(size=n) / 2


def create_reference(estimator_class, **options):
    return getattr(svm, estimator_class.__name__)(tol=TIGHT_TOL, **options)


def assert_same_model(estimator, reference_model, X):
    for name in "support_", "n_support_", "shape_fit_", "fit_status_", "n_features_in_":
        assert_array_equal(
            getattr(estimator, name), getattr(reference_model, name), err_msg=name, strict=True
        )
    for name in "dual_coef_", "intercept_", "support_vectors_", "coef_", "offset_":
        assert hasattr(estimator, name) == hasattr(reference_model, name), name
        if hasattr(reference_model, name):
            actual, expected = getattr(estimator, name), getattr(reference_model, name)
            assert sp.issparse(actual) == sp.issparse(expected), name
            assert_allclose(to_dense(actual), to_dense(expected), atol=1e-3, err_msg=name, strict=True)
    assert type(estimator.n_iter_) is type(reference_model.n_iter_)
    assert np.shape(estimator.n_iter_) == np.shape(reference_model.n_iter_)
    assert_allclose(
        compute_scores(estimator, X), compute_scores(reference_model, X), atol=1e-4, rtol=1e-5, strict=True
    )


@pytest.mark.parametrize("estimator_class", LIBSVM_ESTIMATORS)
@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly"])
@pytest.mark.parametrize("storage", STORAGE_TYPES)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_attributes_match_sklearn(estimator_class, kernel, storage, is_weighted):
    X, y = make_data(estimator_class)
    X = storage(X)
    weights = np.random.default_rng(1).uniform(0.5, 2, len(y)) if is_weighted else None
    options = {"kernel": kernel, "gamma": 0.2, "degree": 2} | ({} if estimator_class is SVR else {"nu": 0.43})
    estimator = estimator_class(**options).fit(X, y, sample_weight=weights)
    assert_same_model(
        estimator, create_reference(estimator_class, **options).fit(X, y, sample_weight=weights), X
    )
    assert estimator.gap_ == max(fit.gap for fit in estimator.solutions_) <= 1e-9


@pytest.mark.parametrize("class_count", [2, 4])
def test_nu_svc_supports_any_class_count(class_count):
    X, y = make_data(NuSVC, class_count=class_count)
    options = {"nu": 0.43, "decision_function_shape": "ovo"}
    estimator = NuSVC(**options).fit(X, y)
    assert_same_model(estimator, create_reference(NuSVC, **options).fit(X, y), X)
    fit, rows = estimator.solutions_[-1], estimator.solution_rows_[-1]
    equivalent_svc = svm.SVC(C=fit.C, gamma=1 / (4 * X.var()), tol=TIGHT_TOL).fit(X[rows], y[rows])
    assert_allclose(fit.scores, equivalent_svc.decision_function(X[rows]), atol=1e-4)


def test_nu_svc_ovr_matches_sklearn():
    X, y = make_data(NuSVC)
    expected = [create_reference(NuSVC).fit(X, y == name).decision_function(X) for name in np.unique(y)]
    assert_allclose(NuSVC(multiclass="ovr").fit(X, y).decision_function(X).T, expected, atol=1e-4)


def test_infeasible_nu_error_names_pair_and_class_weight_fixes_it():
    X, y = make_data(NuSVC)
    mask = (y != "lime") | (np.arange(len(y)) < 30)
    X, y = X[mask], y[mask]
    with pytest.raises(InputError, match=r"class 'lime' against 'fig': nu=0.5 is infeasible.* 0.4 or less"):
        NuSVC().fit(X, y)
    estimator = NuSVC(gamma=0.2, class_weight={"lime": 4}).fit(X, y)
    reference_model = create_reference(NuSVC, gamma=0.2).fit(X, y, sample_weight=np.where(y == "lime", 4, 1))
    assert_allclose(estimator.decision_function(X), reference_model.decision_function(X), atol=1e-4)


@pytest.mark.parametrize(
    ("multiclass", "message", "max_nu"),
    [("ovo", "class 3 against 1: .* class, 3;", 0.2), ("ovr", "class 3 against the rest: .* class, 3;", 0.1)],
)
def test_suggested_nu_is_feasible_for_every_pair(multiclass, message, max_nu):
    y = np.repeat([0, 1, 2, 3, 4], [20, 90, 80, 10, 5])
    X = np.random.default_rng(0).normal(size=(len(y), 5)) + 3 * np.eye(5)[y]
    with pytest.raises(InputError, match=f"{message} lower nu to {max_nu} or less"):
        NuSVC(multiclass=multiclass).fit(X, y, sample_weight=y < 4)
    assert NuSVC(nu=max_nu, multiclass=multiclass).fit(X, y, sample_weight=y < 4).fit_status_ == 0


@pytest.mark.parametrize("estimator_class", LIBSVM_ESTIMATORS)
def test_precomputed_and_callable_kernels(estimator_class):
    X, y = make_data(estimator_class)
    queries = X[:20] + 0.3
    expected = compute_scores(create_reference(estimator_class, gamma=0.25).fit(X, y), queries)
    assert_allclose(
        compute_scores(estimator_class(kernel=rbf_kernel).fit(X, y), queries), expected, atol=1e-4
    )
    model = estimator_class(kernel="precomputed").fit(rbf_kernel(X), y)
    assert_allclose(compute_scores(model, rbf_kernel(queries, X)), expected, atol=1e-4)
    assert model.support_vectors_.shape == (0, 0)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "linear"])
@pytest.mark.parametrize("solver", ["auto", "smo"])
@pytest.mark.parametrize("nu", [0.03, 0.2, 0.75])
def test_one_class_outlier_fraction_is_at_most_nu(kernel, solver, nu):
    X, _ = make_data(OneClassSVM, 150)
    model = OneClassSVM(kernel=kernel, solver=solver, nu=nu)
    labels = model.fit_predict(X)
    assert_array_equal(labels == -1, model.solutions_[0].zones == svmsolve.OneClassZone.OUTLIER)
    assert_array_equal([model.predict(row[None])[0] for row in X], labels)
    assert np.mean(labels == -1) <= nu <= len(model.support_) / len(X)


def test_score_samples_excludes_offset():
    X, _ = make_data(OneClassSVM)
    expected = create_reference(OneClassSVM).fit(X).score_samples(X)
    assert_allclose(OneClassSVM().fit(X).score_samples(X), expected, atol=1e-4, strict=True)


@pytest.mark.parametrize("options", [{"kernel": "linear"}, {"kernel": "poly", "degree": 1}], ids=str)
def test_null_one_class_model_has_consistent_attributes(options):
    X, _ = make_data(OneClassSVM)
    X -= X.mean(axis=0)
    model = OneClassSVM(**options).fit(X)
    assert set(model.predict(X)) == {1}
    assert_array_equal(model.support_vectors_, X[model.support_])
    assert model.dual_coef_.sum() == pytest.approx(len(X) / 2)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("storage", STORAGE_TYPES)
def test_tube_containing_all_rows_has_no_support_vectors(kernel, storage):
    X, y = make_data(SVR)
    model = SVR(kernel=kernel, epsilon=50).fit(storage(X), y)
    assert_allclose(model.predict(X), (y.min() + y.max()) / 2)
    assert (model.dual_coef_.shape, model.support_vectors_.shape) == ((1, 0), (0, 4))


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("loss", ["epsilon_insensitive", "squared_epsilon_insensitive", "smooth_hinge"])
@pytest.mark.parametrize("target_scale", [1e-3, 1, 1e5])
def test_small_regression_skips_driver_and_matches_solve(kernel, loss, target_scale, monkeypatch):
    X, y = make_data(SVR)
    y *= target_scale
    weights = np.arange(len(y)) % 3
    C = 1 if loss.startswith("squared") else target_scale
    options = {"kernel": kernel, "loss": loss, "C": C, "epsilon": target_scale / 4, "tol": 1e-10}
    expected = svmsolve.solve(X, y, task="regression", solver="dual", sample_weight=weights, **options)
    if kernel == "rbf":  # a linear problem may fall back to Newton's method
        monkeypatch.delattr(stages, "solve_path")
    fit = SVR(**options).fit(X, y, sample_weight=weights).solutions_[0]
    assert fit.primal == pytest.approx(expected.primal, rel=1e-9)
    assert_allclose(fit.scores, expected.scores, atol=1e-4 * target_scale)
    assert_allclose(fit.predict(X), fit.scores, atol=1e-10 * target_scale)
    assert_array_equal(fit.zones, expected.zones)


@pytest.mark.parametrize("storage", STORAGE_TYPES)
def test_linear_svr_intercept_is_unpenalized(storage):
    X, y = make_data(LinearSVR)
    estimator = LinearSVR().fit(storage(X), y + 1000)
    reference_model = create_reference(SVR, kernel="linear", epsilon=0).fit(X, y)
    assert_allclose(estimator.coef_, reference_model.coef_[0], atol=1e-4, strict=True)
    assert_allclose(estimator.intercept_, reference_model.intercept_ + 1000, atol=1e-4, strict=True)


@pytest.mark.parametrize("storage", STORAGE_TYPES)
@pytest.mark.parametrize("loss", ["epsilon_insensitive", "squared_epsilon_insensitive"])
@pytest.mark.parametrize(
    "options",
    [{"intercept_scaling": 1}, {"intercept_scaling": 0.3}, {"intercept_scaling": 5, "fit_intercept": False}],
    ids=str,
)
def test_intercept_scaling_matches_sklearn(storage, loss, options):
    X, y = make_data(LinearSVR)
    X = storage(X)
    options = options | {"loss": loss, "C": 0.2, "epsilon": 0.3, "dual": True}
    estimator = LinearSVR(**options).fit(X, y)
    reference_model = create_reference(LinearSVR, max_iter=10**6, random_state=0, **options).fit(X, y)
    assert_allclose(estimator.coef_, reference_model.coef_, atol=1e-5, strict=True)
    assert_allclose(estimator.intercept_, reference_model.intercept_, atol=1e-5)
    fit = estimator.solutions_[0]
    slack = np.maximum(abs(y - reference_model.predict(X)) - 0.3, 0)
    penalty = (
        reference_model.coef_ @ reference_model.coef_
        + np.sum(reference_model.intercept_ / options["intercept_scaling"]) ** 2
    )
    assert fit.primal == pytest.approx(penalty / 2 + 0.2 * np.sum(slack**2 if "squared" in loss else slack))
    assert_allclose(fit.scores, estimator.predict(X))
    assert ("intercept_scaling" in repr(fit)) == options.get("fit_intercept", True)


@pytest.mark.parametrize("options", [{"gamma": 0.5}, {"kernel": "linear", "epsilon": 4}], ids=str)
@pytest.mark.parametrize("target_scale", [1e-3, 1e4])
def test_infinite_C_keeps_all_rows_in_tube(options, target_scale):
    X, y = make_data(SVR, 40)
    expected = create_reference(SVR, C=np.inf, **options).fit(X, y).predict(X + 0.1)
    epsilon = target_scale * options.get("epsilon", 0.1)
    model = SVR(C=np.inf, **options | {"epsilon": epsilon}).fit(X, target_scale * y)
    assert abs(model.predict(X) - target_scale * y).max() == pytest.approx(epsilon)
    assert_allclose(model.predict(X + 0.1) / target_scale, expected, atol=1e-3)


def test_linear_svr_converges_within_sklearn_max_iter():
    X, y = make_data(LinearSVR, 6000)
    assert LinearSVR(max_iter=1000, C=100).fit(X * [1, 30, 1000, 0.01], y).gap_ <= 1e-6


@pytest.mark.parametrize(
    "model",
    [*(estimator_class() for estimator_class in ALL_ESTIMATORS), LinearSVR(intercept_scaling=1)],
    ids=repr,
)
def test_frame_index_and_columns_are_preserved(model):
    X, y = make_data(type(model), class_count=2)
    frame = pd.DataFrame(X, [f"row {number}" for number in range(len(y))], list("abcd"))
    fitted = clone(model).fit(frame, y)
    assert fitted.solutions_[0].to_frame().index.equals(frame.index)
    assert_array_equal(fitted.predict(frame), clone(model).fit(X, y).predict(X))
    with pytest.raises(ValueError, match="order"):
        fitted.predict(frame[list("dcba")])


@pytest.mark.parametrize("estimator_class", ALL_ESTIMATORS)
def test_canonical_input_skips_sklearn_validation(estimator_class, monkeypatch):
    X, y = make_data(estimator_class)
    expected = estimator_class().fit(X.tolist(), y.tolist()).predict(X)
    monkeypatch.setattr(base.Estimator, "_validate_with_sklearn", None)
    monkeypatch.setattr(OneClassSVM, "_validate_with_sklearn", None)
    monkeypatch.delattr(base, "validate_data")
    assert_array_equal(estimator_class().fit(X, y).predict(X), expected)


@pytest.mark.parametrize("estimator_class", ALL_ESTIMATORS)
def test_pickle_size_is_close_to_sklearn(estimator_class):
    X, y = make_data(estimator_class, 1500)
    X = np.hstack([X, np.random.default_rng(1).normal(size=(len(X), 8))])
    model = estimator_class().fit(X, y)
    counts = model.solutions_[0].zone_counts
    pickled = pickle.dumps(model)
    options = {"max_iter": 10**5} if estimator_class is LinearSVR else {}
    reference_size = len(pickle.dumps(getattr(svm, estimator_class.__name__)(**options).fit(X, y)))
    assert len(pickled) < 1.5 * reference_size + 2000
    copy = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    assert_array_equal(compute_scores(copy, X), compute_scores(model, X))
    assert (copy.solutions_[0].zone_counts, copy.gap_) == (counts, model.gap_)


@pytest.mark.parametrize("estimator_class", [SVR, OneClassSVM])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_pickle_keeps_per_row_results(estimator_class, kernel):
    model = estimator_class(kernel=kernel).fit(*make_data(estimator_class))
    copy = pickle.loads(pickle.dumps(model))
    pd.testing.assert_frame_equal(copy.solutions_[0].to_frame(), model.solutions_[0].to_frame())
    assert_array_equal(copy.dual_coef_, model.dual_coef_)


def test_pickling_linear_svr_omits_per_row_results_only_from_copy():
    X, y = make_data(LinearSVR)
    model = LinearSVR().fit(X, y)
    summary = pickle.loads(pickle.dumps(model)).solutions_[0]
    assert repr(summary) == repr(model.solutions_[0])
    assert len(model.solutions_[0].zones) == len(y)
    with pytest.raises(AttributeError, match="fit it again"):
        _ = summary.zones


@pytest.mark.parametrize("estimator_class", ALL_ESTIMATORS)
def test_fitted_arrays_are_read_only(estimator_class):
    options = {} if estimator_class is LinearSVR else {"kernel": "linear"}
    model = estimator_class(**options).fit(*make_data(estimator_class))
    for name in "coef_", "intercept_", "offset_", "dual_coef_", "support_", "support_vectors_":
        if hasattr(model, name):
            assert not getattr(model, name).flags.writeable, name


@pytest.mark.parametrize("estimator_class", ALL_ESTIMATORS)
def test_max_iter_warns_once_and_sets_fit_status(estimator_class):
    X, y = make_data(estimator_class, 6000, class_count=2)
    with pytest.warns(sklearn.exceptions.ConvergenceWarning, match="max_iter") as caught:
        model = estimator_class(max_iter=1, tol=1e-14).fit(X, y)
    assert (len(caught), model.fit_status_) == (1, 1)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (SVR(epsilon=-1), "epsilon must not be negative"),
        (SVR(epsilon=None), "epsilon must be"),
        (SVR(C=np.inf, kernel="linear"), "outside; use a finite C, or raise epsilon"),
        (NuSVR(C=np.inf), "finite C"),
        (NuSVR(nu=0), "nu must be"),
        (NuSVR(nu=None), "nu must be"),
        (NuSVC(nu=None), "nu must be"),
        (NuSVC(probability="yes"), "probability must be True or False"),
        (OneClassSVM(nu=1.5), "nu must be"),
        (LinearSVR(intercept_scaling=0), "intercept_scaling must be"),
        (LinearSVR(loss="huber"), "loss must be one of 'epsilon_insensitive'"),
    ],
    ids=repr,
)
def test_invalid_parameter_is_named_in_error(model, message):
    with pytest.raises(InputError, match=message):
        clone(model).fit(*make_data(type(model)))


@pytest.mark.parametrize("estimator_class", [SVR, NuSVR, LinearSVR])
def test_invalid_target_is_named_in_error(estimator_class):
    X, y = make_data(estimator_class)
    with pytest.raises(ValueError, match="needs numbers in y, and row 0 holds 'pear'"):
        estimator_class().fit(X, make_data(NuSVC)[1])
    y[5] = np.nan
    with pytest.raises(ValueError, match="target at row 5"):
        estimator_class().fit(X, y)


class TestDask:
    @pytest.fixture
    def to_dask(self):
        da = pytest.importorskip("dask.array")
        return lambda values: da.from_array(values, chunks=((700, 0, 500, 800), *values.shape[1:]))

    @pytest.mark.parametrize("model", [LinearSVR(), SVR(kernel="linear")], ids=repr)
    def test_linear_regression(self, model, to_dask):
        X, y = make_data(SVR, 2000)
        weights = np.where(np.arange(2000) < 700, 0.0, 1 + np.arange(2000) % 3)
        estimator = clone(model).fit(to_dask(X), to_dask(y), to_dask(weights))
        in_memory = clone(model).fit(X, y, weights)
        assert estimator.solutions_[0].primal == pytest.approx(in_memory.solutions_[0].primal, rel=1e-6)
        assert_allclose(estimator.coef_, in_memory.coef_, atol=1e-3, strict=True)
        assert (estimator.shape_fit_, estimator.fit_status_, type(estimator.n_iter_)) == ((2000, 4), 0, int)
        assert_allclose(estimator.predict(to_dask(X)).compute(), estimator.predict(X))
        assert_array_equal(pickle.loads(pickle.dumps(estimator)).predict(X), estimator.predict(X))

    @pytest.mark.parametrize("shift", [0, 1e9])
    def test_score(self, to_dask, shift):
        X, y = make_data(SVR, 2000)
        y += shift
        model = SVR().fit(X[:200], y[:200])
        for weights in None, np.where(np.arange(2000) < 700, 0.0, 1 + np.arange(2000) % 3):
            expected = r2_score(y, model.predict(X), sample_weight=weights)
            assert model.score(to_dask(X), to_dask(y), weights) == pytest.approx(expected)
        assert model.score(to_dask(X), to_dask(np.full(2000, 0.1))) == 0

    @pytest.mark.parametrize(
        ("model", "message"),
        [
            (SVR(kernel="precomputed"), "kernel='precomputed'"),
            (LinearSVR(intercept_scaling=1), "intercept_scaling=None"),
            *(
                (estimator_class(kernel="linear"), "does not support Dask")
                for estimator_class in (NuSVR, NuSVC, OneClassSVM)
            ),
        ],
        ids=repr,
    )
    def test_unsupported_option_is_named_in_error(self, model, message, to_dask):
        X, y = make_data(SVR, 2000)
        with pytest.raises(UnsupportedError, match=message):
            clone(model).fit(to_dask(X), to_dask(y))
