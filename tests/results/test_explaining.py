"""`explain`, checked against analytic solutions, NumPy and scikit-learn."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn.svm
from command_line import run_cli
from sklearn.datasets import load_iris
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svmsolve
from svmsolve import SVC, SVR, LinearSVC, LinearSVR, NuSVC, NuSVR, OneClassSVM
from svmsolve.results.scorers import FactoredScorer

IRIS = load_iris(as_frame=True)
X = IRIS.data.set_axis([f"plant {i}" for i in range(150)])
y = pd.Series(IRIS.target_names[IRIS.target], X.index, name="species")


def save_and_load(model, directory):
    svmsolve.save(model, directory / "model")
    return svmsolve.load(directory / "model")


def test_printout_matches_analytic_solution():
    """The points (0, 0) and (2, 1) give w = (0.8, 0.4) and b = −1."""
    model = SVC(kernel="linear", C=100).fit(pd.DataFrame({"a": [0, 2], "b": [0, 1]}), ["no", "yes"])
    assert repr(model.explain([1, -5])) == (
        "Predicted 'no' rather than 'yes'; a positive contribution favors 'yes'\n"
        "  feature    value  weight  part\n"
        "  b             -5     0.4    -2\n"
        "  a              1     0.8  +0.8\n"
        "  intercept                   -1\n"
        "  score                     -2.2"
    )


SINGLE_OUTPUT_ESTIMATORS = [
    SVC(),
    SVC(kernel="poly"),
    SVC(kernel=rbf_kernel),
    NuSVC(),
    LinearSVC(penalty="l1"),
]
SINGLE_OUTPUT_ESTIMATORS += [SVR(), NuSVR(kernel="laplacian"), LinearSVR(intercept_scaling=1), OneClassSVM()]


@pytest.mark.parametrize(
    "estimator", SINGLE_OUTPUT_ESTIMATORS, ids=lambda estimator: type(estimator).__name__
)
def test_contributions_sum_to_score(estimator):
    rows = X.to_numpy()[50:]
    estimator = sklearn.clone(estimator).fit(rows, IRIS.target[50:])
    score = getattr(estimator, "decision_function", estimator.predict)
    for row in rows[0] + np.random.default_rng(0).normal(size=(5, 4)):
        explanation = estimator.explain(row)
        assert explanation.score == explanation.intercept + explanation.parts.sum()
        assert explanation.score == pytest.approx(score([row])[0], abs=1e-9)
        assert explanation.prediction == pytest.approx(estimator.predict([row])[0])
        assert (np.diff(abs(explanation.parts)) <= 0).all()


def test_support_vectors_have_names_labels_and_kernel_values():
    explanation = SVC(gamma=0.3, tol=1e-10).fit(X, y).explain(X.iloc[70], rival="setosa")
    frame = explanation.to_frame()
    assert frame.label.tolist() == y[frame.index].tolist()
    assert set(frame.label) == {explanation.prediction, "setosa"}
    assert ((frame.part > 0) == (frame.label == explanation.prediction)).all()
    np.testing.assert_allclose(frame.kernel, rbf_kernel(X.loc[frame.index], X.iloc[[70]], gamma=0.3)[:, 0])


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_ovo_explains_closest_pair(kernel):
    estimator = SVC(kernel=kernel, tol=1e-10).fit(X, y)
    reference = sklearn.svm.SVC(kernel=kernel, tol=1e-9, decision_function_shape="ovo").fit(X, y)
    for i in 0, 60, 70, 140:
        pair_scores = np.zeros((3, 3))
        pair_scores[np.triu_indices(3, 1)] = reference.decision_function(X.iloc[[i]])[0]
        predicted_scores = pd.DataFrame(
            pair_scores - pair_scores.T, reference.classes_, reference.classes_
        ).loc[reference.predict(X)[i]]
        predicted_scores = predicted_scores.drop(predicted_scores.name)
        explanation = estimator.explain(X.iloc[i])
        assert (explanation.prediction, explanation.rival) == (
            predicted_scores.name,
            predicted_scores.idxmin(),
        )
        for rival, score in predicted_scores.items():
            assert estimator.explain(X.iloc[i], rival).score == pytest.approx(score, abs=1e-3)


@pytest.mark.parametrize(
    "estimator", [LinearSVC(), SVC(multiclass="ovr")], ids=lambda estimator: type(estimator).__name__
)
def test_ovr_explains_difference_of_top_two_scores(estimator):
    estimator.fit(X, y)
    for i in 0, 60, 140:
        scores = pd.Series(estimator.decision_function(X)[i], estimator.classes_).nlargest(2)
        explanation = estimator.explain(X.iloc[i])
        assert [explanation.prediction, explanation.rival] == scores.index.tolist()
        assert explanation.score == pytest.approx(scores.iloc[0] - scores.iloc[1])


@pytest.mark.parametrize("estimator", [LinearSVC(), SVC()], ids=lambda estimator: type(estimator).__name__)
def test_all_input_types_give_same_explanation(estimator):
    estimator.fit(X, y)
    row = X.iloc[70]
    values = row.to_numpy()
    expected = estimator.explain(row).to_frame()
    inputs = [values, values[None], list(values), dict(row), X.iloc[[70]], sp.csr_matrix(values)]
    for x in inputs:
        pd.testing.assert_frame_equal(estimator.explain(x).to_frame(), expected)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(estimator)).explain(row).to_frame(), expected)


@pytest.mark.parametrize(
    "estimator", [SVC(), SVC(multiclass="ovr"), LinearSVC()], ids=lambda estimator: type(estimator).__name__
)
def test_loaded_model_gives_same_explanation(estimator, tmp_path):
    expected = estimator.fit(X, y).explain(X.iloc[70]).to_frame()
    if "label" in expected:
        assert expected.label.tolist() == y[expected.index].tolist()
    explanation = save_and_load(estimator, tmp_path).explain(X.iloc[70]).to_frame()
    pd.testing.assert_frame_equal(explanation, expected)


def test_loaded_pipeline_scales_row(tmp_path):
    pipeline = make_pipeline(StandardScaler(), LinearSVR()).fit(X, IRIS.target)
    explanation = save_and_load(pipeline, tmp_path).explain(X.iloc[3])
    assert explanation.score == pytest.approx(pipeline.predict(X)[3])
    scaled = (X.iloc[3] - X.mean()) / X.std(ddof=0)
    np.testing.assert_allclose(explanation.values, scaled[explanation.names])


def test_table_row_is_preprocessed(tmp_path):
    table = X.assign(size=np.where(X.iloc[:, 2] > 4.8, "large", "small"), species=y)[50:]
    table.to_csv(tmp_path / "iris.csv", index=False)
    run_cli(["train", str(tmp_path / "iris.csv"), "-o", str(tmp_path / "model")])
    model = svmsolve.load(tmp_path / "model")
    for row in table.iloc[-1], dict(table.iloc[-1]), table.iloc[[-1]]:
        explanation = model.explain(row)
        assert set(explanation.names) == {*X.columns, "size=large"}
        assert explanation.score == pytest.approx(model.decision_function(table)[-1])


def test_precomputed_kernel_matches_named_kernel():
    gram = rbf_kernel(X, gamma=0.3)
    explanation = SVC(kernel="precomputed", tol=1e-10).fit(gram, y).explain(gram[70]).to_frame()
    expected = SVC(gamma=0.3, tol=1e-10).fit(X, y).explain(X.iloc[70]).to_frame()
    pd.testing.assert_frame_equal(explanation.head(5), expected.head(5), atol=1e-5)


@pytest.mark.parametrize("container", [list, np.array, pd.Series])
def test_string_kernel_is_explained(container):
    def count_shared_letters(left, right):
        assert type(left) is type(right)
        return [[len(set(word) & set(other)) for other in right] for word in left]

    words = container(["banana", "cabana", "bandana", "kiwi", "wiki", "milk"])
    estimator = SVC(kernel=count_shared_letters).fit(words, [0, 0, 0, 1, 1, 1])
    explanation = estimator.explain("silk")
    assert explanation.score == pytest.approx(estimator.decision_function(container(["silk"]))[0])
    assert explanation.values.tolist() == [len(set("silk") & set(words[row])) for row in explanation.names]


def test_wide_sparse_model_matches_dense_model():
    rows = sp.csr_matrix((X.to_numpy().ravel(), np.tile([5, 70, 900, 999_999], 150), range(0, 601, 4)))
    estimator = SVC(kernel="linear", tol=1e-10).fit(rows, y)
    assert isinstance(estimator.model_.scorer, FactoredScorer)
    explanation = estimator.explain(rows[70])
    narrow = SVC(kernel="linear", tol=1e-10).fit(X.to_numpy(), y).explain(X.to_numpy()[70])
    np.testing.assert_array_equal(explanation.names, np.array([5, 70, 900, 999_999])[narrow.names])
    np.testing.assert_allclose(explanation.parts, narrow.parts, atol=1e-4)


def test_printout_sums_remainder_and_escapes_html():
    explanation = SVC().fit(X.rename(index="<b>{}".format), y.to_numpy()).explain(X.iloc[70])
    remainder = repr(explanation).splitlines()[-3].split()
    assert remainder[:3] == [str(len(explanation.parts) - 8), "other", "rows"]
    assert float(remainder[3]) == pytest.approx(explanation.parts[8:].sum(), rel=1e-3)
    assert "<b>" not in explanation._repr_html_()


def test_score_equals_intercept_without_support_vectors():
    explanation = SVR(epsilon=10).fit(X, IRIS.target).explain(X.iloc[0])
    assert len(explanation.parts) == 0
    assert explanation.score == explanation.prediction == explanation.intercept
    assert "intercept" in repr(explanation)


def test_invalid_arguments_raise_specific_errors():
    estimator = SVC().fit(X, y)
    with pytest.raises(svmsolve.InputError, match="one row"):
        estimator.explain(X)
    with pytest.raises(svmsolve.InputError, match="X has 3 features"):
        estimator.explain([1, 2, 3])
    with pytest.raises(svmsolve.InputError, match="different order"):
        estimator.explain(X.iloc[0, ::-1])
    with pytest.raises(svmsolve.InputError, match="'rose' is not among"):
        estimator.explain(X.iloc[0], "rose")
    with pytest.raises(svmsolve.InputError, match="'setosa' is the predicted class"):
        estimator.explain(X.iloc[0], "setosa")
    with pytest.raises(svmsolve.UnsupportedError, match="rival applies to classification only"):
        OneClassSVM().fit(X).explain(X.iloc[0], 1)
