"""Reference primal and dual objectives in plain NumPy, which share no code with the package."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.spatial.distance import cdist

EPSILON = np.finfo(float).eps


def compute_reference_kernel(kernel, A, B):
    if kernel.name == "precomputed":
        return A
    if kernel.name == "callable":
        return kernel.function(A, B)
    if kernel.name in ("rbf", "laplacian"):
        return np.exp(-kernel.gamma * cdist(A, B, "sqeuclidean" if kernel.name == "rbf" else "cityblock"))
    inner = kernel.gamma * A @ B.T + kernel.coef0
    return np.tanh(inner) if kernel.name == "sigmoid" else inner**kernel.degree


def compute_kernel_diagonal(kernel, X):
    if kernel.name == "linear":
        return (X * X).sum(axis=1)
    return compute_reference_kernel(kernel, X, X).diagonal()


def compute_losses(loss_name, p, m):
    if loss_name == "smooth_hinge":
        z = np.clip(m, 0, 1)
        return (z ** (p + 1) + p) / (p + 1) - z - np.minimum(m, 0)
    return np.maximum(0, 1 - m) ** (2 if loss_name == "squared_hinge" else 1)


def compute_dual_terms(loss_name, p, u):
    if loss_name == "smooth_hinge":
        return p / (p + 1) * (1 - (1 - np.minimum(u, 1)) ** ((p + 1) / p))
    return u - u * u / 4 if loss_name == "squared_hinge" else u


def verify_solution(fit, X, y, weights=None):
    """Assert that α is feasible and that the reported margins and objectives are correct. Return the gap."""
    X = np.asarray(X.toarray() if sp.issparse(X) else X, float)
    weights = np.ones(len(X)) if weights is None else np.asarray(weights, float)
    if fit.task == "regression":
        return _verify_regression(fit, X, np.asarray(y, np.longdouble), weights)
    if fit.task == "one_class":
        return _verify_one_class(fit, X, weights)
    sign = np.where(np.asarray(y) == fit.classes[1], 1, -1).astype(np.longdouble)
    if fit.nu is not None and not fit.degenerate:  # a degenerate ν-SVC is certified as a C-SVC
        return _verify_nu_classification(fit, X, sign, weights)
    return _verify_classification(fit, X, sign, weights)


class Norms(NamedTuple):
    primal: float  # twice the penalty: ‖w‖²
    dual: float  # twice its conjugate: βᵀKβ
    score_error: float  # a bound on the rounding error of a score
    objective_error: float  # a bound on the rounding error that the two norms add to the objectives


def _verify_model(fit, X, has_weight):
    """Assert that β meets its equality constraint and that `fit.scores` match the model. Return its norms."""
    beta = fit.beta.astype(np.longdouble)
    assert not beta[~has_weight].any()
    if fit.task != "one_class":
        assert abs(beta.sum()) <= 1e-13 * abs(beta).sum() if fit.form.fit_intercept else fit.b == 0
    if fit.form.kernel.name == "linear":
        w = fit.w.astype(np.longdouble)
        centered_rows = X - X[has_weight].mean(axis=0) * (fit.form.fit_intercept and fit.task != "one_class")
        v = beta @ centered_rows
        scores, norm, dual_norm = X @ w, w @ w, v @ v
        score_error = 64 * EPSILON * ((abs(X) @ abs(w)).max() + abs(fit.b) + (fit.task == "classification"))
        v_error = 16 * EPSILON * abs(beta) @ abs(centered_rows)
        objective_error = v_error @ (abs(v) + v_error)
        if l1 := fit.form.l1_ratio:
            norm = 2 * l1 * abs(w).sum() + (1 - l1) * norm
            thresholded = np.maximum(abs(v) - l1, 0)
            assert l1 < 1 or (thresholded <= v_error + 4 * EPSILON).all()
            dual_norm = thresholded @ thresholded / (1 - l1) if l1 < 1 else 0
            objective_error = v_error @ (thresholded + v_error) / (1 - l1) if l1 < 1 else 0
    else:
        K = compute_reference_kernel(fit.form.kernel, X, X)
        scores = K @ beta
        norm = dual_norm = beta @ scores
        score_error = 1e-12 * ((abs(K) @ abs(beta)).max() + abs(fit.b) + (fit.task == "classification"))
        objective_error = score_error * abs(beta).sum()
        if fit.task == "one_class" and fit.degenerate:
            scores, norm = 0 * scores, 0
    np.testing.assert_allclose(fit.scores, (scores + fit.b).astype(float), rtol=0, atol=score_error)
    return Norms(norm, dual_norm, score_error, objective_error)


def _compute_rounding_loss(fit, X, cost, distance_to_kink):
    """An upper bound on what a kernel model's primal adds for score rounding, on rows at the loss's kink."""
    support = fit.beta != 0
    if fit.form.kernel.name == "linear" or not support.any() or np.isinf(fit.C):
        return 0.0
    diagonal = abs(compute_kernel_diagonal(fit.form.kernel, X)[support])
    max_score_error = 2 * EPSILON * np.sqrt(diagonal.max() * (fit.beta[support] ** 2 @ diagonal))
    loss = compute_losses(fit.form.loss.name, fit.form.loss.power, 1 - 2 * np.longdouble(max_score_error))
    return float(loss * cost[distance_to_kink < 2 * max_score_error].sum())


def _verify_objectives(fit, primal, dual, objective_error, rounding_loss=0.0):
    """Return the relative gap. `fit.primal` may exceed `primal` by `rounding_loss`, but not be below it."""
    expected = np.clip(fit.primal, float(primal), float(primal) + rounding_loss)
    np.testing.assert_allclose(fit.primal, expected, rtol=1e-11, atol=objective_error)
    np.testing.assert_allclose(fit.dual, float(dual), rtol=1e-11, atol=objective_error)
    if np.isinf(primal):
        assert fit.gap == 1
        return 1.0
    if fit.primal == 0:
        return 0.0 if abs(dual) <= objective_error else 1.0
    assert fit.gap * abs(fit.primal) >= (fit.primal - fit.dual) * (1 - 1e-12)
    return float((primal - dual) / abs(primal))


def _verify_regression(fit, X, y, weights):
    has_weight = weights > 0
    norms = _verify_model(fit, X, has_weight)
    loss_name, p = fit.form.loss.name, np.longdouble(fit.form.loss.power)
    cost = fit.C * weights[has_weight].astype(np.longdouble)
    beta, y, scores = fit.beta[has_weight].astype(np.longdouble), y[has_weight], fit.scores[has_weight]
    assert loss_name == "squared_hinge" or (abs(beta) <= cost * (1 + 4 * EPSILON)).all()
    slack = np.maximum(abs(y - scores) - fit.epsilon, 0)
    losses = slack if loss_name == "hinge" else compute_losses(loss_name, p, 1 - slack)
    primal = norms.primal / 2 + cost @ losses
    smoothing_term = abs(beta).sum() - cost @ compute_dual_terms(loss_name, p, abs(beta) / cost)
    dual = (y - y.mean() * fit.form.fit_intercept) @ beta - smoothing_term - norms.dual / 2
    if fit.nu is None:
        dual -= fit.epsilon * abs(beta).sum()
    else:
        assert fit.epsilon >= 0
        assert abs(beta).sum() <= fit.nu * cost.sum() * (1 + 1e-13)
        primal += fit.nu * cost.sum() * fit.epsilon
    # The package rounds the centered targets, which changes a row's loss by its slope times the error.
    rounding = 4 * EPSILON * (abs(y).max() + abs(scores).max() + abs(fit.b))
    is_active = abs(y - scores) - fit.epsilon > -rounding
    slopes = cost * (2 * slack + rounding) if loss_name == "squared_hinge" else cost
    total_slope = slopes @ is_active + abs(beta).sum()
    cancellation_error = 8 * np.finfo(np.longdouble).eps * cost.sum() * (loss_name != "hinge")
    rounding_loss = _compute_rounding_loss(fit, X, cost, abs(abs(y - scores) - fit.epsilon))
    objective_error = norms.objective_error + rounding * total_slope + cancellation_error
    return _verify_objectives(fit, primal, dual, objective_error, rounding_loss)


def _verify_one_class(fit, X, weights):
    norms = _verify_model(fit, X, weights > 0)
    nu_total = fit.nu * weights.sum()
    assert (fit.beta >= 0).all()
    assert (fit.beta <= weights).all()
    assert abs(fit.beta.sum() - nu_total) <= 1e-13 * nu_total
    primal = norms.primal / 2 + weights @ np.maximum(-fit.scores, 0) - nu_total * fit.rho
    objective_error = norms.objective_error + 16 * EPSILON * nu_total * (abs(fit.scores).max() + abs(fit.rho))
    if fit.degenerate:  # w is set to 0 if its norm is below 1e-7 times the magnitude of its terms
        objective_error += 1e-14 * nu_total**2 * abs(compute_kernel_diagonal(fit.form.kernel, X)).max()
    return _verify_objectives(fit, primal, -norms.dual / 2, objective_error)


def _verify_nu_classification(fit, X, sign, weights):
    """The model is scaled by 1/ρ, but the reported objectives are those of the unscaled model."""
    norms = _verify_model(fit, X, weights > 0)
    rho, nu_total = np.longdouble(fit.rho), fit.nu * weights.sum()
    alpha = rho * fit.beta * sign
    assert (alpha >= 0).all()
    assert (alpha <= weights * (1 + 4 * EPSILON)).all()
    assert alpha.sum() >= nu_total * (1 - 1e-13)
    slack = np.maximum(1 - sign * fit.scores, 0)
    primal = rho**2 * norms.primal / 2 + rho * (weights @ slack - nu_total)
    objective_error = rho**2 * norms.objective_error + rho * weights.sum() * norms.score_error
    return _verify_objectives(fit, primal, -(rho**2) * norms.dual / 2, objective_error)


def _verify_classification(fit, X, sign, weights):
    form, alpha, has_weight = fit.form, fit.alpha.astype(np.longdouble), weights > 0
    cost = fit.C * weights[has_weight].astype(np.longdouble)
    assert (alpha >= 0).all()
    assert form.loss.name == "squared_hinge" or (alpha[has_weight] <= cost * (1 + 4 * EPSILON)).all()
    np.testing.assert_array_equal(fit.beta, fit.alpha * sign)
    np.testing.assert_array_equal(fit.margins, fit.scores * sign)
    norm, dual_norm, _, objective_error = _verify_model(fit, X, has_weight)

    m = fit.margins[has_weight].astype(np.longdouble)
    if np.isinf(form.C):
        primal, dual = norm / 2 if m.min() >= 1 else np.inf, alpha.sum() - dual_norm / 2
    else:
        loss_name, p = form.loss.name, np.longdouble(form.loss.power)
        primal = norm / 2 + cost @ compute_losses(loss_name, p, m)
        dual = cost @ compute_dual_terms(loss_name, p, alpha[has_weight] / cost) - dual_norm / 2
        objective_error += 8 * np.finfo(np.longdouble).eps * cost.sum() * (loss_name == "smooth_hinge")
    rounding_loss = _compute_rounding_loss(fit, X, cost, abs(1 - m))
    return _verify_objectives(fit, primal, dual, objective_error, rounding_loss)


def compute_best_constant_objective(fit, y, weights=None):
    """The minimum objective of a model with w = 0, for the problem that `fit` solved."""
    sign = np.where(np.asarray(y) == fit.classes[1], 1, -1)
    cost = fit.C * (np.ones(len(sign)) if weights is None else weights)
    loss_name, p = fit.form.loss.name, fit.form.loss.power
    intercepts = np.linspace(-1, 1, 2001) if fit.form.fit_intercept else np.zeros(1)
    return (
        cost[sign > 0].sum() * compute_losses(loss_name, p, intercepts)
        + cost[sign < 0].sum() * compute_losses(loss_name, p, -intercepts)
    ).min()
