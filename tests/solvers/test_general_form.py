"""Every solver on the general-form terms that classifiers do not use: ε, two-sided bounds and the sum s.

Expected values come from scikit-learn's SVR and OneClassSVM, and from both objectives computed in NumPy.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from samples import SOLVER_KERNEL_PAIRS, make_regression_data
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVR, OneClassSVM

from svmsolve.compute.matrix.rows import Rows
from svmsolve.engine.solve import solve_problem
from svmsolve.problem.data import prepare_data
from svmsolve.problem.kernels import Kernel
from svmsolve.problem.problem import Problem
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.solvers.protocol import Settings
from svmsolve.solvers.registry import SOLVERS

GAMMA = 0.3
EXPLICIT_PAIRS = [(solver, kernel) for solver, kernel in SOLVER_KERNEL_PAIRS if solver != "auto"]
parametrize_solver_and_kernel = pytest.mark.parametrize(("solver", "kernel"), EXPLICIT_PAIRS)


def make_regression_terms(targets, C=2.0, **fields):
    cost = np.full(len(targets), C)
    return QPTerms(targets, -cost, cost, cost, **fields)


def solve_and_verify(X, terms, solver, kernel, tol=1e-7, use_polish=True):
    """Solve, verify feasibility and both objectives, and return the certificate."""
    data = prepare_data(
        Rows.from_matrix(X), Kernel(kernel, GAMMA), center=terms.has_intercept and not terms.total
    )
    use_fallback = SOLVERS[solver].uses_cvxpy  # between backends
    certificate, info = solve_problem(
        Problem(data, terms), Settings(tol, solver, should_polish=use_polish, allows_fallback=use_fallback)
    )
    beta = certificate.beta
    assert info.status == "converged"
    assert ((beta >= terms.lower_bound) & (beta <= terms.upper_bound)).all()
    assert beta.sum() == pytest.approx(terms.total, abs=1e-11) if terms.has_intercept else certificate.b == 0

    products = X @ (X.T @ beta) if kernel == "linear" else rbf_kernel(X, gamma=GAMMA) @ beta
    scores, squared_norm = (
        (X @ certificate.w, certificate.w @ certificate.w)
        if kernel == "linear"
        else (products, beta @ products)
    )
    residuals = terms.target - scores - certificate.b
    slack = np.maximum(abs(residuals) - terms.epsilon, 0)
    quadratic_part = np.minimum(slack, terms.smoothing_width)
    losses = (
        slack
        - quadratic_part
        + (quadratic_part**2 / (2 * terms.smoothing_width) if terms.smoothing_width else 0)
    )
    primal = (
        squared_norm / 2
        + np.where(residuals > 0, terms.upper_bound, -terms.lower_bound) @ losses
        + terms.total * certificate.b
    )
    conjugate = terms.epsilon * abs(beta).sum() + terms.smoothing_width / 2 * (beta**2 / terms.cost).sum()
    dual = terms.target @ beta - conjugate - beta @ products / 2
    assert_allclose([certificate.primal, certificate.dual], [primal, dual], rtol=1e-9, atol=1e-12)
    assert primal - dual <= tol * abs(primal) + 1e-12
    return certificate


@parametrize_solver_and_kernel
@pytest.mark.parametrize("epsilon", [0.0, 0.25])
def test_regression_matches_sklearn(solver, kernel, epsilon):
    X, targets = make_regression_data()
    certificate = solve_and_verify(X, make_regression_terms(targets, epsilon=epsilon), solver, kernel)
    expected = SVR(kernel=kernel, gamma=GAMMA, C=2, epsilon=epsilon, tol=1e-9).fit(X, targets)
    assert certificate.exact
    assert_allclose(certificate.scores, expected.predict(X), atol=1e-4)


@parametrize_solver_and_kernel
@pytest.mark.parametrize("fields", [{}, {"smoothing_width": 0.5}, {"has_intercept": False}], ids=str)
@pytest.mark.sampled(6)
def test_regression_converges_without_polishing(solver, kernel, fields):
    X, targets = make_regression_data(120 if SOLVERS[solver].uses_cvxpy else 2600)
    solve_and_verify(
        X, make_regression_terms(targets, epsilon=0.25, **fields), solver, kernel, tol=1e-5, use_polish=False
    )


@parametrize_solver_and_kernel
def test_optimum_is_zero_if_tube_contains_all_rows(solver, kernel):
    X, targets = make_regression_data()
    certificate = solve_and_verify(X, make_regression_terms(targets, epsilon=10.0), solver, kernel)
    assert (certificate.primal, certificate.dual, certificate.gap) == (0, 0, 0)


@parametrize_solver_and_kernel
@pytest.mark.parametrize("use_polish", [True, False])
def test_one_class_matches_sklearn(solver, kernel, use_polish):
    X, _ = make_regression_data()
    zeros, ones = np.zeros(len(X)), np.ones(len(X))
    certificate = solve_and_verify(
        X, QPTerms(zeros, zeros, ones, ones, total=0.25 * len(X)), solver, kernel, use_polish=use_polish
    )
    expected = OneClassSVM(kernel=kernel, gamma=GAMMA, nu=0.25, tol=1e-9).fit(X)
    assert certificate.primal < 0
    assert certificate.exact == use_polish
    assert_allclose(certificate.products, expected.score_samples(X), rtol=1e-5 if use_polish else 1e-2)
