"""Each example runs in an empty directory, and its output supports its claims."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """A function that runs an example, asserts that it wrote exactly `images`, and returns its stdout."""
    plt.switch_backend("agg")
    monkeypatch.chdir(tmp_path)

    def run_example(name, *arguments, images=()):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*")} == set(images)
        assert all(plt.imread(image)[..., :3].std() > 0.05 for image in images)
        return capsys.readouterr().out

    yield run_example
    plt.close("all")


def extract_numbers(pattern, output):
    """The numbers in `output` that match each # in `pattern`."""
    matches = re.findall(pattern.replace("#", r"(-?\d+\.?\d*(?:e[-+]\d+)?)"), output)
    assert matches, f"{pattern!r} is not in:\n{output}"
    return np.array(matches, float).ravel()


def test_every_example_has_a_test():
    assert [path.stem for path in EXAMPLES.glob("*.py") if f"test_{path.stem}" not in globals()] == []


def test_demo(run_example):
    output = run_example("demo")
    assert output.count("certified, exact") == 2
    assert extract_numbers("vectors are # apart", output) < 1e-8
    assert "solvers that converged agree" in output
    assert extract_numbers("# rows, margins", output).sum() == 569


def test_primal_and_dual(run_example):
    output = run_example("primal_and_dual")
    primal, dual = extract_numbers("objective, .*: +#", output)
    assert primal == pytest.approx(dual)
    np.testing.assert_allclose(
        extract_numbers(": +#", output.split("is 0 at the optimum")[1]), np.zeros(4), atol=1e-9
    )


@pytest.mark.extended
def test_compare_solvers(run_example):
    output = run_example("compare_solvers", images=["compare.png"])
    assert "solvers that converged agree" in output
    hinge, smooth, high_power = extract_numbers("# support vectors", output)
    assert hinge < high_power < smooth


@pytest.mark.extended
def test_zones(run_example):
    output = run_example("zones", "new", images=["new/zones-kernel.png", "new/zones-margins.png"])
    counts = extract_numbers("# outside, # on margin, # inside, # misclassified", output).reshape(2, 4)
    assert counts.all()
    assert counts.sum(axis=1).tolist() == [80, 569]


def test_regression(run_example):
    output = run_example("regression", images=["tube.png", "residuals.png"])
    curve, diabetes = extract_numbers("# in tube, # on edge, # above, # below", output).reshape(2, 4)
    assert curve.all()
    assert diabetes[2:].sum() <= 442 / 2 <= diabetes[1:].sum()
    assert extract_numbers("to within #", output) < 1e-6


def test_one_class(run_example):
    output = run_example("one_class", images=["one-class.png"])
    outliers, nu, support = extract_numbers("#% outliers ≤ ν = #% ≤ #%", output)
    assert 0 < outliers <= nu <= support
    assert "[-2, 0] is an inlier" in output
    assert "[0, 4] is an outlier" in output


def test_add_a_constraint(run_example):
    output = run_example("add_a_constraint")
    unconstrained, negative_before, constrained, negative_after = extract_numbers(
        "objective #, # negative", output
    )
    assert unconstrained < constrained
    assert negative_before > negative_after == 0
    assert "certified to tol" in output


@pytest.mark.extended
def test_fairness(run_example, data_directory):
    output = run_example("fairness", str(data_directory / "csv" / "adult.data"))
    accuracy, men, women = extract_numbers("#% right; >50K for #% of men and #%", output).reshape(4, 3).T
    assert men[-1] - women[-1] < (men[0] - women[0]) / 2
    assert accuracy.min() > 77
    assert "certified to tol" in output


@pytest.mark.extended
def test_lecture(run_example):
    output = run_example("lecture", images=["zones.png", "low-and-high-C.png", "path.png", "hard-margin.png"])
    assert "NotSeparableError" in output
    low_C, high_C = extract_numbers("margin width #, total slack #", output).reshape(2, 2)
    assert (low_C > high_C).all()
    assert 1e-3 < extract_numbers("least at C = #", output) < 1e3
    distances = extract_numbers("w is # from", output)
    assert distances[0] > distances[1] > 1e-8 > distances[2]
    assert np.ptp(extract_numbers("penalty = #, objective / C = #", output)) < 1e-5


def test_smooth_hinge(run_example):
    output = run_example("smooth_hinge", images=["losses.png"])
    assert np.ptp(extract_numbers("objective: #; ours over C: #", output)) < 1e-5
    at_optimum, at_zero = extract_numbers("gradient: # here, # at", output)
    assert at_optimum < 1e-6 * at_zero
    _, objectives, distances, _ = extract_numbers(r"\n +# +# +# +#", output).reshape(4, 4).T
    assert (np.diff(objectives) > 0).all()
    assert (np.diff(distances) < 0).all()


@pytest.mark.extended
def test_suspect_labels(run_example):
    output = run_example("suspect_labels", images=["suspects.png"])
    suspect_count, detected_count, flipped_count = extract_numbers("holds # rows, with # of the #", output)
    assert detected_count >= 0.9 * flipped_count
    assert suspect_count <= 2 * flipped_count


def test_sparse_weights(run_example):
    output = run_example("sparse_weights", images=["weights.png"])
    assert extract_numbers("# of 30 in use", output) == len(output.split("right with")[1].split(","))
    assert extract_numbers("#% right", output) > 95
