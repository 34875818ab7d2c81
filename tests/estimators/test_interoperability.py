"""Arrow tables, scikit-learn's settings, and output in encodings without Greek letters."""

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse as sp
from command_line import run_cli
from numpy.testing import assert_allclose, assert_array_equal
from samples import make_regression_data, make_two_blobs
from sklearn import config_context, svm
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV

import svmsolve
from svmsolve import SVC, SVCCV, InputError, UnsupportedError, solve
from svmsolve.io.libsvm.export import LibsvmExport
from svmsolve.io.model_file.saved_model import SavedModel

X, y = make_two_blobs(90)
WEIGHTS = np.arange(90) % 3 + 1.0


def test_arrow_table_gives_column_names(tmp_path):
    table = pa.table(dict(zip("abc", X.T, strict=True)))
    fit = solve(table, y)
    assert fit.columns == ("a", "b", "c")
    for model in fit, SVC(kernel="linear").fit(table, y):
        svmsolve.save(model, tmp_path / "arrow.model")
        for predictor in model, svmsolve.load(tmp_path / "arrow.model"):
            assert_array_equal(predictor.predict(table), fit.predict(X))
    with pytest.raises(InputError, match="different order"):
        fit.predict(table.select(["b", "a", "c"]))


def test_search_has_grid_search_scorer_and_result_columns():
    search = SVCCV(Cs=[1, 10], gammas=[0.1]).fit(X, y)
    grid_search = GridSearchCV(SVC(), {"C": [1, 10], "gamma": [0.1]}).fit(X, y)
    assert search.scorer_(search.best_estimator_, X, y) == grid_search.scorer_(
        grid_search.best_estimator_, X, y
    )
    assert set(grid_search.cv_results_) <= set(search.cv_results_)
    assert (search.cv_results_["mean_score_time"] > 0).all()


def test_metric_with_keyword_arguments_gets_no_sample_weight():
    received = []

    def compute_accuracy(expected, actual, **keywords):
        received.append(keywords)
        return np.mean(expected == actual)

    with pytest.warns(UserWarning, match="does not accept sample_weight"):
        SVCCV(Cs=[1], gammas=[0.1], scoring=make_scorer(compute_accuracy)).fit(X, y, WEIGHTS)
    assert received == [{}] * 5


def test_search_accepts_unrequested_sample_weight():
    with config_context(enable_metadata_routing=True):
        model = SVCCV(Cs=[1], gammas=[0.1]).set_fit_request(sample_weight=False).fit(X, y, WEIGHTS)
    assert_allclose(model.decision_function(X), SVC(gamma=0.1).fit(X, y, WEIGHTS).decision_function(X))


@pytest.mark.parametrize(("interface", "expected"), [("sparray", sp.csr_array), ("spmatrix", sp.csr_matrix)])
def test_sparse_attributes_follow_the_sparse_interface(interface, expected):
    with config_context(sparse_interface=interface):
        model = SVC(kernel="linear").fit(sp.csr_matrix(X), y)
        linear = svmsolve.LinearSVC().fit(X, y).sparsify()
    attributes = model.coef_, model.dual_coef_, model.support_vectors_, linear.coef_
    assert [type(each) for each in attributes] == [expected] * 4


def test_errors_name_the_cause_and_an_available_remedy(tmp_path):
    file = tmp_path / "unused.model"
    search = GridSearchCV(SVC(), {"C": [1]}, refit=False).fit(X, y)
    for model, message in [
        (search, "refit=True"),
        (svm.SVC().fit(X, y), "call svmsolve.import_model"),
        (SVC(), "is not fitted"),
        (SVCCV(refit=False).fit(X, y), "refit=False"),
    ]:
        with pytest.raises(InputError, match=message):
            svmsolve.save(model, file)
    with pytest.raises(UnsupportedError, match="instead of LinearSVC"):
        LibsvmExport(SavedModel.from_fitted(svmsolve.LinearSVC().fit(X, np.arange(90) % 3)))


def test_command_line_note_uses_command_line_syntax(tmp_path):
    file = tmp_path / "noise.csv"
    file.write_text("\n".join(["x,kind", *(f"{index % 10},{'ab'[index % 7 == 0]}" for index in range(70))]))
    output = run_cli(f"train {file}").stdout
    assert "degenerate" in output
    assert "--class-weight balanced" in output


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nu": 0.7},
        {"task": "one_class", "kernel": "rbf"},
        {"task": "regression"},
        {"task": "regression", "nu": 0.5},
        {"penalty": "l1"},
        {"loss": "smooth_hinge"},
    ],
    ids=str,
)
def test_printed_text_is_ascii(options):
    data = make_regression_data() if options.get("task") == "regression" else (X, y)
    fit = solve(*data, **options)
    texts = [
        fit,
        fit.kkt(),
        fit.history,
        fit.explain(data[0][0]),
        svmsolve.formulate(*data, form="dual", **options),
    ]
    if "kernel" not in options:
        texts.append(svmsolve.formulate(*data, **options))
    assert [text for text in map(str, texts) if not text.isascii()] == []
