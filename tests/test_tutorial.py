"""The tutorial's cells run in order, and their results match its text."""

import ast
import json
import re
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import svmsolve

NOTEBOOK = Path(__file__).parents[1] / "examples" / "tutorial.ipynb"
CELLS = json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]
MARKDOWN = "\n".join("".join(cell["source"]) for cell in CELLS if cell["cell_type"] == "markdown")
REPR_METHODS = ("__repr__", "_repr_html_", "_repr_markdown_", "_repr_latex_")

pytestmark = pytest.mark.extended  # every test needs the whole notebook to run


def run_cell(source, namespace):
    """Execute `source` as Jupyter does: if it ends in an expression, render its value."""
    *statements, last_statement = ast.parse(source).body
    exec(compile(ast.Module(statements, []), NOTEBOOK.name, "exec"), namespace)
    if not isinstance(last_statement, ast.Expr):
        exec(compile(ast.Module([last_statement], []), NOTEBOOK.name, "exec"), namespace)
        return
    value = eval(compile(ast.Expression(last_statement.value), NOTEBOOK.name, "eval"), namespace)
    for method in REPR_METHODS:
        getattr(value, method, str)()


@pytest.fixture(scope="module")
def tutorial():
    """The notebook's variables, and the headings of the sections that have a plot."""
    plt.switch_backend("agg")
    plt.close("all")
    namespace = {"plotted_sections": set()}
    headings = []
    for cell in CELLS:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            headings += re.findall(r"^## .*", source, re.MULTILINE)
            continue
        run_cell(source, namespace)
        for number in plt.get_fignums():
            plt.figure(number).draw_without_rendering()
            namespace["plotted_sections"].add(headings[-1])
        plt.close("all")
    return SimpleNamespace(**namespace)


def test_notebook_has_no_outputs_and_its_links_resolve():
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in CELLS)
    assert all((NOTEBOOK.parent / target).exists() for target in re.findall(r"\]\(([^)]+)\)", MARKDOWN))


def test_every_section_has_a_plot(tutorial):
    assert tutorial.plotted_sections == set(re.findall(r"## .*", MARKDOWN))


def test_support_vectors_determine_hard_margin(tutorial):
    support = tutorial.hard.support
    assert_allclose(
        svmsolve.solve(tutorial.X_separable[support], tutorial.y[support], C=np.inf).w, tutorial.hard.w
    )
    with pytest.raises(svmsolve.NotSeparableError):
        svmsolve.solve(tutorial.X, tutorial.y, C=np.inf)


def test_primal_and_dual_agree_and_satisfy_kkt(tutorial):
    fit = tutorial.fit
    assert f"meet, at {fit.primal:.4f}" in MARKDOWN
    assert tutorial.dual.dual == pytest.approx(fit.primal, rel=1e-12)
    assert_allclose((tutorial.dual.alpha * tutorial.y) @ tutorial.X, fit.w)
    assert f"Only the {fit.n_support} support vectors" in MARKDOWN
    assert list(fit.zone_counts.values()) == [28, 2, 7, 3]
    assert np.ptp(fit.alpha[fit.zones == 2]) < 1e-9
    assert fit.kkt().largest.max() < 1e-9


def test_validation_error_rises_above_best_C(tutorial):
    path = tutorial.path
    best_index = np.argmin(path.validation_errors)
    assert f"$C = {path[best_index].C:g}$ does best" in MARKDOWN
    assert (np.diff(path.train_errors[best_index:]) < 0).all()
    assert (np.diff(path.validation_errors[best_index:]) > 0).all()


def test_smooth_hinge_alpha_is_continuous_in_margin(tutorial):
    for fit, power in [(tutorial.smooth, 1), (tutorial.high_power, 10)]:
        assert_allclose(fit.alpha, fit.C * (1 - np.clip(fit.margins, 0, 1) ** power), atol=1e-3)
        assert fit.zone_counts[svmsolve.Zone.ON_MARGIN] == 0


def test_flipped_labels_are_detected_and_explained(tutorial):
    detected_count = tutorial.suspects.index.isin(tutorial.flipped).sum()
    assert f"finds {detected_count} of the 30. The other {40 - detected_count} images" in MARKDOWN
    suspect_index = tutorial.suspect_index
    explanation = tutorial.classifier.explain(
        tutorial.digits.data[suspect_index], rival=tutorial.labels[suspect_index]
    )
    assert explanation.prediction == tutorial.digits.target[suspect_index]
    assert explanation.names[0] == suspect_index
    assert abs(explanation.weights[0]) == pytest.approx(tutorial.classifier.C)
