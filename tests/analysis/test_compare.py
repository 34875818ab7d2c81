"""`svmsolve.compare`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import KERNEL_SOLVERS, make_1d_data, make_two_blobs

from svmsolve import InputError, compare, path, solve
from svmsolve.solvers.registry import SOLVERS

FOUR_ZONES = make_1d_data([-2, -2, -1, -1], [1, 1, 2, 2, -3])


def test_compare_tabulates_every_solver():
    comparison = compare(*FOUR_ZONES)
    frame = comparison.to_frame()
    assert list(comparison.solutions) == frame["solver"].tolist() == list(SOLVERS)
    assert comparison.agree
    assert_allclose(frame[["primal", "dual"]], 38 / 9)
    assert_allclose(frame[["gap", "distance"]], 0, atol=1e-9)
    assert (frame[["zone 1", "zone 2", "zone 3", "zone 4"]] == [2, 4, 2, 1]).all(axis=None)
    assert (frame["seconds"] > 0).all()
    assert all(word in str(comparison) for word in [*SOLVERS, "support", "agree"])


def test_compare_runs_supported_or_listed_solvers():
    X, y = make_two_blobs()
    comparison = compare(X, y, C=3, kernel="rbf")
    assert ["auto", *comparison.solutions] == KERNEL_SOLVERS
    assert comparison.agree
    assert comparison.solutions["smo"].primal == pytest.approx(solve(X, y, C=3, kernel="rbf").primal)
    assert list(compare(X, y, solvers=["newton", "auto"]).solutions) == ["newton", "auto"]
    with pytest.raises(InputError, match="'sgd'"):
        compare(X, y, solvers=["newton", "sgd"])


def test_compare_reports_failure_as_table_row():
    comparison = compare(*make_two_blobs(), kernel="rbf", solvers=["smooth", "smo", "dual"])
    assert list(comparison.solutions) == ["smo", "dual"]
    assert comparison.to_frame().set_index("solver").loc["smooth", "status"] == "failed"
    assert "does not support the rbf kernel" in str(comparison)
    assert comparison.agree


def test_compare_does_not_agree_without_convergence():
    stopped = compare(*make_two_blobs(600, 10), solvers=["smooth", "coordinate"], max_iter=1)
    assert not stopped.agree
    assert "max_iter" in str(stopped)
    failed = compare(*make_1d_data([1], [0, 2]), C=np.inf)
    assert not failed.agree
    assert "not separable" in str(failed)


def test_compare_detects_different_models():
    X, y = make_two_blobs()
    # Negated labels give the same objective, so only the distance distinguishes these solutions.
    comparison = replace(compare(X, y, solvers=["newton"]), solutions={"a": solve(X, y), "b": solve(X, -y)})
    assert not comparison.agree
    assert "DISAGREE" in str(comparison)


def test_compare_excludes_smooth_powers_from_agreement():
    X, y = make_two_blobs()
    comparison = compare(X, y, solvers=["primal", "dual"], smooth_powers=[1, 3])
    smooth = [solve(X, y, loss="smooth_hinge", power=power) for power in (1, 3)]
    smooth_rows = comparison.to_frame()[2:]
    assert comparison.agree
    assert_allclose(smooth_rows["primal"], [fit.primal for fit in smooth], rtol=1e-6)
    assert_allclose(
        smooth_rows["distance"], [np.linalg.norm(fit.w - solve(X, y).w) for fit in smooth], atol=1e-3
    )


def test_html_escapes_labels_and_messages():
    def failing_kernel(A, B):
        if len(A) != len(B) or calls.pop() == "fail":
            raise RuntimeError("<b>broken</b>")
        return A @ B.T

    X, y = make_two_blobs()
    frame, labels = pd.DataFrame(X, columns=["<b>", "$x$", "&"]), np.where(y > 0, "<b>yes</b>", "$x$ & y")
    calls = ["fail"] * 50 + ["pass"] * 2
    pages = [solve(frame, labels), compare(frame, labels, kernel=failing_kernel, solvers=["smo"])]
    for page in (result._repr_html_() for result in pages):
        assert "<table" in page
        assert "<b>" not in page
        assert "&lt;b&gt;" in page
    assert path(frame, labels, [1, 2])._repr_html_().count("<tr") == 3
