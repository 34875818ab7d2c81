"""`SVCCV` compared with `GridSearchCV`, and `svmsolve tune` with `cross_val_score`."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from click.testing import CliRunner
from estimator_helpers import TIGHT_TOL, make_clusters
from numpy.testing import assert_allclose, assert_array_equal
from samples import make_two_blobs
from sklearn import config_context, metrics, svm
from sklearn.exceptions import NotFittedError, UnsetMetadataPassedError
from sklearn.model_selection import GridSearchCV, GroupKFold, StratifiedKFold, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from svmsolve import SVC, SVCCV, InputError
from svmsolve.cli import main

CS = [0.3, 3, 100]
GAMMA = 0.5


def make_overlapping_classes(class_count=2, n=150):
    rng = np.random.default_rng(0)
    y = rng.choice([0, 0, *range(class_count)], n)
    return rng.normal(size=(n, 3)) + 2 * np.eye(3)[y], y


def create_reference(**options):
    return svm.SVC(gamma=GAMMA, tol=1e-9, break_ties=True, **options)


def create_searches(**search_options):
    return SVCCV(Cs=CS, gammas=[GAMMA], **search_options), GridSearchCV(
        create_reference(), {"C": CS}, **search_options
    )


def assert_same_results(estimator, reference_model):
    names = [name for name in reference_model.cv_results_ if "_test_" in name]
    assert names == [name for name in estimator.cv_results_ if "_test_" in name]
    for name in names:
        assert_allclose(
            estimator.cv_results_[name], reference_model.cv_results_[name], atol=1e-12, err_msg=name
        )
    for name in "best_index_", "best_score_", "multimetric_", "n_splits_":
        assert getattr(estimator, name, None) == pytest.approx(getattr(reference_model, name, None)), name


def compute_two_metrics(model, X, y):
    return {"accuracy": model.score(X, y), "recall": metrics.recall_score(y, model.predict(X))}


@pytest.mark.parametrize(
    ("scoring", "refit"),
    [
        (None, True),
        ("roc_auc", True),
        ("recall", lambda results: 0),
        (["accuracy", "recall"], "recall"),
        ({"auc": "roc_auc", "f2": metrics.make_scorer(metrics.fbeta_score, beta=2)}, "auc"),
        (compute_two_metrics, "recall"),
    ],
)
def test_scoring_and_refit(scoring, refit):
    X, y = make_overlapping_classes()
    estimator, reference_model = (
        each.fit(X[:100], y[:100]) for each in create_searches(scoring=scoring, refit=refit, cv=3)
    )
    assert_same_results(estimator, reference_model)
    assert estimator.score(X[100:], y[100:]) == pytest.approx(reference_model.score(X[100:], y[100:]))


@pytest.mark.parametrize("scoring", ["f1", ["f1", "accuracy"]])
def test_refit_false_stores_no_model(scoring):
    X, y = make_overlapping_classes()
    estimator, reference_model = create_searches(scoring=scoring, refit=False, cv=3)
    estimator.set_params(scoring=None, refit=True).fit(X, y).set_params(scoring=scoring, refit=False)
    assert_same_results(estimator.fit(X, y), reference_model.fit(X, y))
    with pytest.raises(NotFittedError):
        estimator.predict(X)


@pytest.mark.parametrize(
    ("search_options", "message"),
    [
        ({"scoring": ["f1", "recall"]}, "refit must be one of"),
        ({"scoring": compute_two_metrics, "refit": "f1"}, "refit must be one of"),
        ({"refit": lambda results: 3}, "refit must return"),
        ({"cv": [(np.flatnonzero(make_overlapping_classes()[1]), np.arange(9))]}, "fewer than two classes"),
    ],
)
def test_invalid_refit_or_cv_is_rejected(search_options, message):
    with pytest.raises(InputError, match=message):
        SVCCV(Cs=CS, gammas=[GAMMA], **search_options).fit(*make_overlapping_classes())


def test_splitter_and_scorer_receive_input_frame():
    class ColumnSplitter(GroupKFold):
        def split(self, X, y, groups=None):
            assert set(y) == {"no", "yes"}
            return super().split(X, y, X["a"] > 1)

        def get_n_splits(self, *arguments, **keywords):
            return 2

    def score_with_column_weights(model, X, y):
        return model.score(X, y, sample_weight=X["b"].abs())

    X, y = make_overlapping_classes()
    X, y = pd.DataFrame(X, columns=list("abc")), np.array(["no", "yes"])[y]
    assert_same_results(
        *(each.fit(X, y) for each in create_searches(cv=ColumnSplitter(2), scoring=score_with_column_weights))
    )


@pytest.mark.parametrize("is_weighted", [True, False])
@pytest.mark.parametrize("metric", [None, metrics.f1_score])
@pytest.mark.sampled(1)
def test_groups_and_weights_are_routed(metric, is_weighted):
    X, y = make_overlapping_classes(n=3000)  # enough for the folds to run on other threads
    X = X[:, :2].round(1)
    metadata = {"groups": np.arange(len(y)) % 7, "sample_weight": 1.0 + np.arange(len(y)) % 3}
    with config_context(enable_metadata_routing=True):
        scoring = metric and metrics.make_scorer(metric).set_score_request(sample_weight=is_weighted)
        estimator = SVCCV(Cs=[1], gammas=[GAMMA], cv=GroupKFold(3), scoring=scoring, tol=1e-8)
        reference_model = GridSearchCV(create_reference(), {"C": [1]}, cv=GroupKFold(3), scoring=scoring)
        for model in estimator, reference_model.estimator:
            model.set_fit_request(sample_weight=True).set_score_request(sample_weight=is_weighted)
        make_pipeline(FunctionTransformer(), estimator).fit(X, y, **metadata)
        assert_same_results(estimator, reference_model.fit(X, y, **metadata))
        weights = {"sample_weight": metadata["sample_weight"]} if is_weighted else {}
        assert estimator.score(X, y, **weights) == pytest.approx(reference_model.score(X, y, **weights))


def test_nested_search_routes_groups():
    X, y = make_overlapping_classes()
    params = {"groups": np.arange(len(y)) % 7}
    with config_context(enable_metadata_routing=True):
        estimator, reference_model = (
            cross_validate(each, X, y, cv=GroupKFold(2), params=params, error_score="raise")["test_score"]
            for each in create_searches(cv=GroupKFold(3), scoring="f1")
        )
    assert_allclose(estimator, reference_model)


def test_unrequested_metadata_is_rejected():
    X, y = make_overlapping_classes()
    with pytest.raises(InputError, match="enable_metadata_routing"):
        SVCCV().fit(X, y, extra=y)
    with (
        config_context(enable_metadata_routing=True, enable_metadata_auto_requests=False),
        pytest.raises(UnsetMetadataPassedError),
    ):
        SVCCV(scoring="f1").fit(X, y, sample_weight=y + 1)


@pytest.mark.parametrize("scoring", [None, "f1"])
def test_weights_are_routed_without_request(scoring):
    X, y = make_overlapping_classes()
    grid = GridSearchCV(SVC(gamma=GAMMA), {"C": [1]}, scoring=scoring)
    search = make_pipeline(FunctionTransformer(), SVCCV(Cs=[1], gammas=[GAMMA], scoring=scoring))
    reference_model = GridSearchCV(create_reference(), {"C": [1]}, scoring=scoring)
    with config_context(enable_metadata_routing=True):
        for each in grid, search, reference_model:
            each.fit(X, y, sample_weight=1.0 + 3 * y)
    assert grid.best_score_ == pytest.approx(reference_model.best_score_)
    assert search[-1].best_score_ == pytest.approx(reference_model.best_score_)


def test_scorer_without_sample_weight_warns():
    X, y = make_overlapping_classes()
    search = SVCCV(Cs=[1], gammas=[GAMMA], scoring=lambda model, X, y: model.score(X, y))
    with pytest.warns(UserWarning, match="does not accept sample_weight"):
        search.fit(X, y, sample_weight=np.ones(len(y)))
    assert search.best_score_ == pytest.approx(cross_val_score(create_reference(), X, y).mean())


@pytest.mark.parametrize(
    ("class_count", "options", "scoring"),
    [
        (2, {}, None),
        (2, {}, "roc_auc"),
        (2, {"kernel": "linear", "class_weight": "balanced"}, "balanced_accuracy"),
        (3, {"class_weight": "balanced"}, None),
        (3, {"kernel": "poly", "degree": 2, "coef0": 1}, "f1_macro"),
        (4, {"multiclass": "ovr"}, None),
        (3, {"kernel": "linear", "multiclass": "ovr"}, None),
    ],
    ids=str,
)
@pytest.mark.parametrize("storage", [np.array, sp.csr_matrix])
@pytest.mark.sampled(6)
def test_results_match_grid_search(class_count, options, scoring, storage):
    X, y = make_clusters(class_count)
    X, Cs, gammas = storage(X), [10, 0.1, 1], [0.05, "scale"]
    grid = {"C": Cs} | ({} if options.get("kernel") == "linear" else {"gamma": gammas})
    model = SVC(**options) if "multiclass" in options else svm.SVC(tol=TIGHT_TOL, break_ties=True, **options)
    reference_model = GridSearchCV(model, grid, cv=3, scoring=scoring).fit(X, y)
    estimator = SVCCV(Cs=Cs, gammas=gammas, cv=3, scoring=scoring, **options).fit(X, y)
    assert estimator.cv_results_["params"] == reference_model.cv_results_["params"]
    for name in "split0_test_score", "split2_test_score", "mean_test_score", "std_test_score":
        assert_allclose(
            estimator.cv_results_[name], reference_model.cv_results_[name], atol=1e-12, err_msg=name
        )
    assert estimator.best_score_ == pytest.approx(reference_model.best_score_)
    assert estimator.best_params_ == estimator.cv_results_["params"][estimator.best_index_]
    assert reference_model.cv_results_["mean_test_score"][estimator.best_index_] == pytest.approx(
        reference_model.best_score_
    )
    refitted = SVC(**options, **estimator.best_params_).fit(X, y).decision_function(X)
    assert_allclose(estimator.decision_function(X), refitted, atol=1e-7)
    assert_allclose(estimator.best_estimator_.decision_function(X), refitted, atol=1e-7)
    assert len(pd.DataFrame(estimator.cv_results_)) == len(reference_model.cv_results_["params"])


def test_groups_and_callable_scoring():
    def compute_accuracy(model, X, y):
        return model.score(X, y)

    (X, y), search_options = make_clusters(3), {"cv": GroupKFold(3), "scoring": compute_accuracy}
    groups = np.arange(len(y)) % 7
    estimator = SVCCV(Cs=[1], gammas=[0.1], **search_options).fit(X, y, groups=groups)
    assert estimator.best_score_ == pytest.approx(
        cross_val_score(SVC(gamma=0.1), X, y, groups=groups, **search_options).mean()
    )


def test_progress_bar_is_shown_on_request(capfd):
    SVCCV(Cs=[1, 10], cv=2).fit(*make_clusters(2))
    assert capfd.readouterr() == ("", "")
    SVCCV(Cs=[1, 10], cv=2, progress=True).fit(*make_clusters(2))
    assert "|" in capfd.readouterr().err


def test_folds_accept_masks_and_negative_indices_but_not_out_of_range():
    X, y = make_two_blobs(200)
    is_test = np.arange(200) >= 150

    def compute_score(fold):
        return SVCCV(Cs=[1], gammas=[0.2], cv=[fold]).fit(X, y).best_score_

    expected = SVC(gamma=0.2).fit(X[:150], y[:150]).score(X[150:], y[150:])
    assert (
        compute_score((~is_test, is_test)) == compute_score((np.arange(150), np.arange(-50, 0))) == expected
    )
    with pytest.raises(InputError, match="200 rows"):
        compute_score((np.arange(150), np.arange(150, 9000)))


def run_tune(output_directory, X, labels, options):
    file = output_directory / "data.csv"
    pd.DataFrame(X, columns=list("abc")).assign(label=labels).to_csv(file, index=False)
    arguments = f"-C 1 --gamma {GAMMA} --scale none --json {options}".split()
    return CliRunner().invoke(main, ["tune", str(file), *arguments], catch_exceptions=False)


@pytest.mark.parametrize("scoring", ["f1", "average_precision"])
@pytest.mark.parametrize(
    ("names", "positive"), [(["no", "yes"], None), ([1, 2], None), ([1, 2], 1), (["x", "y", "z"], "y")]
)
def test_tune_scores_positive_class(tmp_path, scoring, names, positive):
    X, y = make_overlapping_classes(len(names))
    positive_index = 1 if positive is None else names.index(positive)

    def compute_expected_score(model, X, y):
        if scoring == "f1":
            return metrics.f1_score(y == positive_index, model.predict(X) == positive_index)
        scores = model.decision_function(X)
        scores = scores[:, positive_index] if scores.ndim == 2 else scores * (2 * positive_index - 1)
        return metrics.average_precision_score(y == positive_index, scores)

    options = f"--scoring {scoring}" + ("" if positive is None else f" --positive {positive}")
    report = json.loads(run_tune(tmp_path, X, np.array(names)[y], options).stdout)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    expected_score = cross_val_score(
        create_reference(), X, y, cv=folds, scoring=compute_expected_score
    ).mean()
    assert report["best"]["score"] == pytest.approx(expected_score)
    assert report["positive"] == str(names[positive_index])
    assert_array_equal(report["classes"], list(map(str, names)))


@pytest.mark.parametrize(
    ("options", "message"), [("--scoring f1", "--positive"), ("--positive 7", "no class")]
)
def test_tune_requires_valid_positive_class(tmp_path, options, message):
    result = run_tune(tmp_path, *make_overlapping_classes(3), options)
    assert result.exit_code == 1
    assert message in result.stderr
