"""`svmsolve.path`, including parameter values that have no solution."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import verify_solution
from samples import ALL_SOLVERS, make_separable_blobs, make_two_blobs

from svmsolve import ConvergenceWarning, InputError, NotSeparableError, path, solve

X, y = make_two_blobs()  # the classes overlap, and the smaller has 40% of the rows


@pytest.mark.parametrize(("solver", "kernel"), [*((name, "linear") for name in ALL_SOLVERS), ("auto", "rbf")])
def test_path_matches_separate_solves_in_given_order(solver, kernel):
    (X, y), Cs = make_two_blobs(), [1, 0.01, 30, 0.1, 1]
    fits = path(X, y, Cs, solver=solver, kernel=kernel)
    assert [fit.C for fit in fits] == Cs
    for fit in fits:
        assert verify_solution(fit, X, y) <= fit.tol
        assert_allclose(fit.scores, solve(X, y, C=fit.C, kernel=kernel).scores, atol=1e-7)


def test_path_table_matches_solutions():
    (X, y), (X_validation, y_validation), weights = (
        make_two_blobs(),
        make_two_blobs(50, seed=1),
        1 + np.arange(80) % 3,
    )
    fits = path(X, y, np.logspace(-2, 2, 5), validation=(X_validation, y_validation), sample_weight=weights)
    for fit, row in zip(fits, fits.to_frame().itertuples(), strict=True):
        assert verify_solution(fit, X, y, weights) <= 1e-6
        assert row.margin_width == pytest.approx(2 / np.linalg.norm(fit.w))
        assert row.train_error == pytest.approx(np.average(fit.predict(X) != y, weights=weights))
        assert row.validation_error == np.mean(fit.predict(X_validation) != y_validation)
        assert row.support == np.count_nonzero(fit.alpha) == row.on_margin + row.inside + row.misclassified
        assert row.misclassified == np.count_nonzero(fit.predict(X) != y)
    assert len(str(fits).splitlines()) == 6
    assert "validation" not in str(path(X, y, [1]))


def test_path_supports_hard_margin():
    assert not path(*make_separable_blobs(), [0.1, 10, np.inf])[-1].slack.any()


def test_path_errors_name_invalid_value():
    X, y = make_two_blobs(600, 10)
    with pytest.raises(InputError, match="Cs is empty"):
        path(X, y, [])
    with pytest.raises(InputError, match=r"Cs.*-1"):
        path(X, y, [1, -1])
    with pytest.raises(InputError, match="label 7"):
        path(X, y, [1], validation=(X[:2], [1, 7]))
    with pytest.warns(ConvergenceWarning, match="C=5"):
        path(X, y, [5], solver="coordinate", max_iter=1)


def test_infeasible_nu_is_skipped():
    with pytest.warns(UserWarning, match="path skipped") as caught:
        fits = path(X, y, nus=[0.9, 0.6, 0.01, 0.7])
    assert [fit.nu for fit in fits] == [0.6, 0.7]
    assert "0.8 or less" in fits.failures[0.9]
    assert "no margin" in fits.failures[0.01]
    assert len(caught) == 2


def test_all_infeasible_nus_are_rejected_before_solving(driver_problems):
    with pytest.raises(InputError, match=r"nu=0.85 is infeasible.*0.8 or less"):
        path(X, y, nus=[0.9, 0.85])
    assert driver_problems == []


def test_nus_without_margin_are_skipped_and_reported(driver_problems):
    X_validation, y_validation = make_two_blobs(50, seed=1)
    with pytest.warns(UserWarning, match="path skipped nu=0.01, 0.05: .* no margin") as caught:
        fits = path(X, y, nus=[0.01, 0.6, 0.05, 0.75], validation=(X_validation, y_validation))
    assert [warning.filename for warning in caught] == [__file__]
    assert len(driver_problems) == 3  # 0.01 is not solved after 0.05 fails
    assert [fit.nu for fit in fits] == [0.6, 0.75]
    assert list(fits.failures) == [0.01, 0.05]
    assert fits.validation_errors == [np.mean(fit.predict(X_validation) != y_validation) for fit in fits]
    assert "path skipped nu=0.01, 0.05" in str(fits).splitlines()[-1]
    assert "path skipped nu=0.01, 0.05" in fits._repr_html_()
    for fit in fits:
        assert_allclose(fit.scores, solve(X, y, nu=fit.nu).scores, atol=1e-7)
    for nu in fits.failures:
        with pytest.raises(NotSeparableError):
            solve(X, y, nu=nu)


def test_infeasible_hard_margin_is_skipped():
    with pytest.warns(UserWarning, match="path skipped C=inf: the classes are not separable"):
        fits = path(X, y, [np.inf, 10, 0.1])
    assert [fit.C for fit in fits] == [10, 0.1]
    assert list(fits.failures) == [np.inf]


@pytest.mark.parametrize("values", [{"nus": [0.01, 0.05]}, {"Cs": [np.inf]}])
def test_path_without_any_solution_raises(values):
    with pytest.raises(NotSeparableError):
        path(X, y, **values)


def test_invalid_validation_data_is_detected_after_one_solve(driver_problems):
    with pytest.raises(InputError, match="label 7"):
        path(X, y, nus=[0.6, 0.7, 0.75], validation=(X[:2], [1, 7]))
    assert len(driver_problems) == 1
