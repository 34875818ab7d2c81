"""Multiclass linear models on wide data, where a dense w per pair would be far larger than X."""

import json
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from click.testing import CliRunner
from libsvm import svmutil
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.datasets import dump_svmlight_file
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import normalize

import svmsolve
from svmsolve import SVC, SVCCV, FileFormatError
from svmsolve.cli import main
from svmsolve.engine import solution_path
from svmsolve.io.model_file.archive import write_archive

CLASS_COUNT = 12
PAIRS = list(zip(*np.triu_indices(CLASS_COUNT, 1), strict=True))


def make_documents(width=200_000, n=240, seed=0):
    """Unit-length rows with common, class-specific and rare words."""
    rng = np.random.default_rng(seed)
    y = np.arange(n) % CLASS_COUNT
    common = rng.integers(100, size=(n, 20))
    topical = 100 + 30 * y[:, None] + rng.integers(90, size=(n, 5))
    words = np.hstack([common, topical, rng.integers(width, size=(n, 10))])
    rows = np.repeat(np.arange(n), words.shape[1])
    X = sp.csr_matrix((rng.random(words.size), (rows, words.ravel())), shape=(n, width))
    return normalize(X), y


def assert_certificates_hold(model, X, y, C=1.0):
    """Recompute each pair's primal objective from the model's scores and `coef_`."""
    scores = -model.set_params(decision_function_shape="ovo").decision_function(X)
    coef = sp.csr_matrix(model.coef_)
    for index, (fit, rows) in enumerate(zip(model.solutions_, model.solution_rows_, strict=True)):
        signs = np.where(y[rows] == PAIRS[index][1], 1, -1)
        w = -coef[index].toarray()[0]
        primal = w @ w / 2 + C * np.maximum(0, 1 - signs * scores[rows, index]).sum()
        assert primal == pytest.approx(fit.primal, rel=1e-9)
        assert fit.certified
        assert_allclose(fit.w, w, rtol=1e-12, atol=1e-14)
        assert_allclose(fit.scores, scores[rows, index], atol=1e-10)


@pytest.mark.parametrize("solver", ["auto", "newton"])
@pytest.mark.parametrize("C", [1.0, 1000.0])
@pytest.mark.sampled(1)
def test_model_matches_sklearn_and_its_certificate(solver, C):
    X, y = make_documents()
    estimator = SVC(kernel="linear", solver=solver, C=C).fit(X, y)
    reference_model = svm.SVC(kernel="linear", C=C, tol=1e-9, decision_function_shape="ovo").fit(X, y)
    assert_certificates_hold(estimator, X, y, C)
    assert sp.issparse(estimator.coef_)
    assert abs(estimator.coef_ - reference_model.coef_).max() < 1e-4
    queries = make_documents(seed=1)[0]
    assert_allclose(
        estimator.decision_function(queries), reference_model.decision_function(queries), atol=1e-4
    )


def test_certificate_holds_without_polishing(monkeypatch):
    monkeypatch.setattr("svmsolve.tasks.fit.MAX_POLISH_ROWS", 0)
    X, y = make_documents()
    model = SVC(kernel="linear", solver="newton").fit(X, y)
    assert not any(fit.exact for fit in model.solutions_)
    assert_certificates_hold(model, X, y)


@pytest.mark.parametrize("storage", [sp.csr_matrix, np.array])
def test_large_column_offset_keeps_saved_model_accurate(storage, tmp_path):
    X, y = make_documents(width=5000, n=48)
    X = X.toarray()
    X[:, 0] = 1e6 + np.random.default_rng(0).random(len(y))  # Σαyx cancels in this column
    model = SVC(kernel="linear", decision_function_shape="ovo").fit(storage(X), y)
    svmsolve.save(model, tmp_path / "model")
    scores = -svmsolve.load(tmp_path / "model").decision_function(storage(X))
    for index, (fit, rows) in enumerate(zip(model.solutions_, model.solution_rows_, strict=True)):
        assert_allclose(scores[rows, index], fit.scores, atol=1e-8)


def test_dense_and_sparse_rows_give_same_model():
    X, y = make_documents(width=5000, n=48)
    dense_model = SVC(kernel="linear").fit(X.toarray(), y)
    sparse_model = SVC(kernel="linear").fit(X, y)
    assert isinstance(dense_model.coef_, np.ndarray)
    for model in dense_model, sparse_model:
        for queries in X, X.toarray(), X[:1]:
            expected = sparse_model.decision_function(X)[: queries.shape[0]]
            assert_allclose(model.decision_function(queries), expected, atol=1e-7)


@pytest.mark.parametrize("options", [{}, {"multiclass": "ovr"}, {"loss": "squared_hinge"}], ids=str)
@pytest.mark.sampled(1)
def test_memory_and_file_size_scale_with_nonzeros(options, tmp_path):
    X, y = make_documents()
    model = SVC(kernel="linear", threads=1, **options)
    model.fit(X, y).predict(X[:1])  # compiles
    tracemalloc.start()
    model.fit(X, y)
    svmsolve.save(model, tmp_path / "model")
    loaded = svmsolve.load(tmp_path / "model")
    assert_array_equal(loaded.decision_function(X), model.decision_function(X))
    for index, fit in enumerate(model.solutions_):
        assert_array_equal(loaded.w[index].toarray()[0], fit.w)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 8 * X.shape[1]  # the 66 pairs' dense weights alone would be over three times this
    reference_size = len(pickle.dumps(svm.SVC(kernel="linear").fit(X, y)))
    assert len(pickle.dumps(model)) < 3 * reference_size
    assert (tmp_path / "model").stat().st_size < 1.5 * reference_size


def test_scores_are_independent_of_batch_size():
    X, y = make_documents(width=8000)
    model = SVC(kernel="linear", decision_function_shape="ovo").fit(X, y)
    queries = make_documents(width=8000, n=3000, seed=1)[0]
    assert_allclose(model.decision_function(queries)[:3], model.decision_function(queries[:3]), atol=1e-13)


def test_pair_is_solved_on_its_nonzero_columns(monkeypatch):
    widths = []
    solve = solution_path.solve_problem

    def record_width(problem, *arguments):
        widths.append(problem.linear.rows.d)
        return solve(problem, *arguments)

    monkeypatch.setattr(solution_path, "solve_problem", record_width)
    X, y = make_documents()
    SVC(kernel="linear", solver="newton", threads=1).fit(X, y)
    assert widths == [len(np.unique(X[np.isin(y, pair)].indices)) for pair in PAIRS]


def test_search_matches_grid_search():
    X, y = make_documents()
    estimator = SVCCV(kernel="linear", Cs=[0.5, 5], cv=2).fit(X, y)
    reference_model = GridSearchCV(
        svm.SVC(kernel="linear", tol=1e-9, break_ties=True), {"C": [0.5, 5]}, cv=2
    ).fit(X, y)
    assert_allclose(estimator.cv_results_["mean_test_score"], reference_model.cv_results_["mean_test_score"])


def test_audit_accepts_sparse_coef_and_pair_weights():
    X, y = make_documents()
    model = SVC(kernel="linear").fit(X, y)
    fit, rows = model.solutions_[0], model.solution_rows_[0]
    assert svmsolve.audit((fit.w, fit.b), X[rows], y[rows]).certified
    assert svmsolve.audit(SVC(kernel="linear").fit(X[rows], y[rows]), X[rows], y[rows]).certified


@pytest.mark.parametrize("options", ["", "--scale range", "-C inf"])
def test_libsvm_export_gives_same_scores(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = make_documents(width=8000)
    dump_svmlight_file(X, y, "data", zero_based=False)
    for command in f"train data -o model {options}", "export model -o exported":
        assert CliRunner().invoke(main, command, catch_exceptions=False).exit_code == 0
    saved = svmsolve.load("model")
    assert sp.issparse(saved.w)
    _, _, values = svmutil.svm_predict(
        *svmutil.svm_read_problem("data"), svmutil.svm_load_model("exported"), "-q"
    )
    rows = saved.preprocessing.transform(svmsolve.read_libsvm("data")[0])
    scores = (rows @ saved.w.T).toarray() + saved.b
    reversed_pairs = [
        PAIRS.index((CLASS_COUNT - 1 - second, CLASS_COUNT - 1 - first)) for first, second in PAIRS
    ]
    assert_allclose(values, scores[:, reversed_pairs], atol=1e-10)


def test_predict_file_may_have_new_features(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = make_documents(width=8000)
    dump_svmlight_file(X, y, "data", zero_based=False)
    dump_svmlight_file(sp.hstack([X, np.ones((len(y), 1))]).tocsr(), y, "wider", zero_based=False)
    commands = "train data -o model", "predict model data --scores", "predict model wider --scores"
    _, narrow, wide = (
        CliRunner().invoke(main, command, catch_exceptions=False).stdout for command in commands
    )
    assert narrow.count("\n") == len(y) + 1
    assert wide == narrow


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("coef_indices", lambda a: a + 1),
        ("coef_indptr", lambda a: a[:-1]),
        ("coef_values", lambda a: a[1:]),
        ("indices", lambda a: a + 200_000),
        ("indptr", lambda a: a[:-1]),
    ],
)
def test_inconsistent_factors_are_rejected(name, corrupt, tmp_path):
    file = tmp_path / "model"
    svmsolve.save(SVC(kernel="linear").fit(*make_documents()), file)
    with np.load(file) as archive:
        arrays = dict(archive)
    header = json.loads(arrays.pop("model.json"))
    with file.open("wb") as stream:
        write_archive(stream, header, arrays | {name: corrupt(arrays[name])})
    with pytest.raises(FileFormatError, match="corrupt"):
        svmsolve.load(file)


@pytest.mark.extended
def test_hundred_class_text_model_file_is_small(load_dataset, tmp_path):
    X, y = load_dataset("sector.scale", binary=False)
    model = SVC(kernel="linear").fit(X, y)
    svmsolve.save(model, tmp_path / "model")
    assert model.gap_ <= 1e-6
    assert (tmp_path / "model").stat().st_size < 30e6
