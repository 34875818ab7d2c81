"""`formulate(...).solve(*constraints)`, and a formulation's text and LaTeX representations.

Includes constraints that are badly scaled, marginally infeasible, or make the optimum degenerate.
"""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from matplotlib.mathtext import MathTextParser
from numpy.testing import assert_allclose, assert_array_equal
from samples import make_1d_data, make_regression_data, make_separable_blobs, make_two_blobs

import svmsolve
from svmsolve import ConvergenceWarning, InputError, NotSeparableError, formulate, solve
from svmsolve.constraints.user_constraints import UserConstraints
from svmsolve.solvers.qp import backends

parametrize_form = pytest.mark.parametrize("form", ["primal", "dual"])

LINEAR_MODELS = [
    {"C": 3},
    {"fit_intercept": False},
    {"loss": "squared_hinge"},
    {"loss": "smooth_hinge", "power": 3},
    {"penalty": "l1"},
    {"penalty": "elasticnet"},
    {"nu": 0.7},
    {"C": np.inf},
    {"task": "regression", "C": 30, "epsilon": 5},
    {"task": "regression", "C": 30, "loss": "smooth_hinge"},
    {"task": "regression", "penalty": "l1"},
    {"task": "regression", "C": 30, "nu": 0.4},
    {"task": "one_class", "nu": 0.3},
]
KERNEL_MODELS = [model | {"kernel": "rbf"} for model in LINEAR_MODELS if "penalty" not in model]
WEIGHTS = np.random.default_rng(0).integers(0, 4, 50)


def make_data(options):
    if "task" not in options:
        return make_separable_blobs(50) if options.get("C") == np.inf else make_two_blobs(50)
    X, y = make_regression_data(50)
    return X, 40 * y + 1000


def solve_with_cvxpy(formulation, *constraints):
    """Return the optimal value from a direct cvxpy solve."""
    problem = formulation.problem
    return cp.Problem(problem.objective, [*problem.constraints, *constraints]).solve("CLARABEL")


def assert_matches_cvxpy(formulation, *constraints):
    fit = formulation.solve(*constraints)
    assert_allclose([fit.primal, fit.dual], solve_with_cvxpy(formulation, *constraints), rtol=1e-6)
    assert fit.certified
    assert fit.kkt().largest.max() < 1e-5 * max(1, fit.alpha.max())


def test_upper_bound_on_w_matches_analytic_solution():
    """With w ≤ ½ and b = 0, the rows at ±1 have α = C and ξ = ½, and the bound's multiplier is 2 − ½."""
    formulation = formulate(*make_1d_data([-3, -1], [1, 3]))
    fit = formulation.solve(formulation.w <= 0.5, formulation.b == 0)
    assert_allclose([*fit.w, fit.b, fit.primal, fit.dual], [0.5, 0, 1.125, 1.125], atol=1e-9)
    assert_allclose(fit.alpha, [0, 1, 1, 0], atol=1e-9)
    assert fit.zones.tolist() == [1, 3, 3, 1]
    assert fit.certified and not fit.exact
    assert fit.kkt().largest.max() < 1e-9
    assert_allclose(formulation.xi.value, [0, 0.5, 0.5, 0], atol=1e-9)
    assert "2 constraints on the primal" in repr(fit) and "trusted" not in repr(fit)


def test_zero_slack_constraint_matches_analytic_solution():
    """Rows constrained to ξ = 0 have the hard-margin α = ½, which exceeds C."""
    formulation = formulate(*make_1d_data([-1], [1]), C=0.1)
    fit = formulation.solve([formulation.xi[0] == 0, formulation.xi[1] == 0])
    assert_allclose([*fit.w, fit.b, *fit.alpha, fit.primal], [1, 0, 0.5, 0.5, 0.5], atol=1e-8)
    assert fit.zones.tolist() == [2, 2]
    assert fit.certified
    assert (fit.kkt().added > 0.4 - 1e-8).all()


def test_upper_bound_on_kernel_alpha_matches_analytic_solution():
    """With K = I the dual is 2α − α², so the upper bound on α is active."""
    formulation = formulate(np.eye(2), [-1, 1], C=10, form="dual", kernel="precomputed")
    fit = formulation.solve(formulation.alpha <= 0.25)
    assert_allclose([*fit.alpha, fit.dual, fit.primal], [0.25, 0.25, 7 / 16, 7 / 16])
    assert fit.predict(np.eye(2)).tolist() == [-1, 1]
    assert fit.certified


def test_fixed_regression_intercept_matches_analytic_solution():
    """The single row requires 2w + 100 ≥ 300 − 10."""
    formulation = formulate([[2.0]], [300.0], C=1000, task="regression", epsilon=10)
    fit = formulation.solve(formulation.b == 100)
    assert_allclose([*fit.w, fit.b, *fit.beta, fit.primal], [95, 100, 47.5, 95**2 / 2])
    assert fit.zones.tolist() == [svmsolve.TubeZone.ON_EDGE]
    assert fit.certified


@pytest.mark.parametrize("options", LINEAR_MODELS, ids=str)
@pytest.mark.sampled(7)
def test_primal_with_affine_constraints_is_certified(options):
    formulation = formulate(*make_data(options), sample_weight=WEIGHTS, **options)
    formulation.solve()
    constraints = [formulation.w[1] == formulation.w[2], formulation.w[1:] <= 0.9 * formulation.w.value.max()]
    if options.get("fit_intercept", True):
        constraints.append(formulation.b >= formulation.b.value + 0.1)
    if "nu" in options:
        margin_parameter = formulation.rho if formulation.epsilon is None else formulation.epsilon
        constraints.append(margin_parameter <= margin_parameter.value / 2)
    if formulation.xi is not None and "loss" not in options:
        constraints.append(formulation.xi <= 0.9 * formulation.xi.value.max())
    assert_matches_cvxpy(formulation, *constraints)


@pytest.mark.parametrize("options", LINEAR_MODELS + KERNEL_MODELS, ids=str)
@pytest.mark.sampled(13)
def test_dual_with_affine_constraints_is_certified(options):
    formulation = formulate(*make_data(options), form="dual", sample_weight=WEIGHTS, **options)
    formulation.solve()
    alpha = formulation.alpha.value
    upper_bound = (1.0 if "nu" in options else 0.8) * alpha.max()  # ν constrains Σα from below
    assert_matches_cvxpy(
        formulation, formulation.alpha <= upper_bound, formulation.alpha[alpha.argmax()] <= 0.7 * upper_bound
    )


@pytest.mark.parametrize("seed", range(5))
def test_dual_bound_is_valid_after_early_termination(seed):
    rng = np.random.default_rng(seed)
    formulation = formulate(*make_two_blobs(40, seed=seed), C=10 ** rng.uniform(-1, 1))
    constraints = [
        rng.normal(size=(2, 3)) @ formulation.w + formulation.b <= -rng.random(2),
        cp.norm(formulation.w) <= 0.5,
    ]
    optimum = formulation.solve(*constraints)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        truncated = formulation.solve(*constraints, max_iter=3)
    assert -np.inf < truncated.dual <= optimum.primal
    assert not truncated.certified and "trusted" not in repr(truncated)


@pytest.mark.parametrize("target_scale", [1e-6, 1e7])
def test_solution_is_equivariant_to_target_scale(target_scale):
    X, y = make_regression_data()
    fits = []
    for scale in 1.0, target_scale:
        formulation = formulate(X, scale * (y + 100), scale, task="regression", epsilon=scale / 10)
        fits.append(formulation.solve(formulation.w >= 0))
    assert fits[1].certified
    assert_allclose(fits[1].w / target_scale, fits[0].w, atol=1e-7)
    assert_array_equal(fits[1].support, fits[0].support)


def test_zero_coefficient_constraint_equals_column_removal():
    X, y = make_two_blobs()
    formulation = formulate(sp.csr_matrix(X), y)
    fit, expected = formulation.solve(formulation.w[0] == 0), solve(X[:, 1:], y)
    assert fit.w[0] == 0
    assert_allclose(fit.alpha, expected.alpha, atol=1e-6)
    assert_array_equal(fit.zones, expected.zones)
    assert_array_equal(fit.support, expected.support)


@parametrize_form
@pytest.mark.parametrize("options", [{}, {"nu": 0.7}, {"task": "regression", "C": 30}], ids=str)
def test_no_constraints_matches_solve(form, options):
    formulation = formulate(*make_data(options), form=form, **options)
    fit, expected = formulation.solve(), solve(*make_data(options), **options)
    assert fit.exact and fit.solver == form
    assert_allclose([*fit.w, fit.b], [*expected.w, expected.b])
    assert formulation.problem.objective.value == pytest.approx(expected.primal)


def test_uncertified_optimum_is_attributed_to_backend_after_reload(tmp_path):
    X, y = make_two_blobs()
    formulation = formulate(X, y)
    abs_bound = cp.Variable(3)
    fit = formulation.solve(cp.abs(formulation.w) <= abs_bound, cp.sum(abs_bound) <= 0.5)
    assert abs(fit.w).sum() == pytest.approx(0.5)
    assert fit.converged and not fit.certified
    assert fit.dual <= fit.primal
    assert fit.kkt().largest.max() < 1e-7
    assert "CLARABEL's report of optimality" in repr(fit) and "above tol" not in repr(fit)
    svmsolve.save(fit, tmp_path / "model")
    loaded = svmsolve.load(tmp_path / "model")
    assert repr(loaded) == repr(fit)
    assert loaded.converged and not loaded.certified
    assert_array_equal(loaded.decision_function(X), fit.decision_function(X))


def test_upper_bound_on_kernel_alpha_equals_smaller_c_after_reload(tmp_path):
    X, y = make_two_blobs()
    formulation = formulate(X, y, form="dual", kernel="rbf")
    svmsolve.save(formulation.solve(formulation.alpha <= 0.5), tmp_path / "model")
    loaded, expected = svmsolve.load(tmp_path / "model"), solve(X, y, C=0.5, kernel="rbf")
    assert loaded.certified and loaded.zone_counts == expected.zone_counts
    assert_allclose(loaded.decision_function(X + 1), expected.decision_function(X + 1), atol=1e-6)


@pytest.mark.parametrize(
    ("make_constraints", "message"),
    [
        (lambda formulation: [formulation.w >= 1, formulation.w <= 0], "infeasible"),
        (lambda formulation: [formulation.xi == 0], "infeasible"),
        (lambda formulation: [formulation.b == 0, cp.norm(formulation.w) >= 1], "constraint 2 is not convex"),
        (lambda formulation: [formulation.w == cp.Variable(3, integer=True)], "integer"),
        (
            lambda formulation: [formulation.w >= 0, formulate(*make_two_blobs()).w >= 0],
            "constraint 2 does not involve",
        ),
        (lambda formulation: [formulation.w >= cp.Parameter()], "no value"),
        (lambda formulation: [formulation.w <= np.array([0, 1, np.inf])], "infinity"),
        (lambda formulation: [formulation.w], "must be a cvxpy constraint"),
    ],
)
def test_invalid_constraint_is_rejected(make_constraints, message):
    formulation = formulate(*make_two_blobs())
    with pytest.raises(InputError, match=message):
        formulation.solve(*make_constraints(formulation))


@pytest.mark.filterwarnings("ignore:You are solving a parameterized problem")
@parametrize_form
@pytest.mark.parametrize(
    "options",
    [{}, {"loss": "squared_hinge"}, {"loss": "smooth_hinge", "power": 3}, {"task": "regression", "nu": 0.4}],
    ids=str,
)
def test_c_accepts_cvxpy_parameter(form, options):
    X, y = make_data(options)
    C = cp.Parameter(nonneg=form == "dual")
    formulation = formulate(X, y, C, form=form, **options)
    with pytest.raises(InputError, match="no value"):
        formulation.solve()
    for C.value in 0.2, 5.0:
        inactive_constraint = formulation.w[0] <= 1e3
        with np.errstate(invalid="ignore"):  # cvxpy raises a slightly negative value to a power
            formulation.problem.solve("CLARABEL")
        values = [
            formulation.solve().primal,
            formulation.solve(inactive_constraint).primal,
            formulation.problem.solution.opt_val,
        ]
        assert_allclose(values, solve(X, y, C.value, **options).primal, rtol=1e-5)
        assert C.value == formulation.solve(inactive_constraint).C


def test_invalid_c_parameter_is_rejected():
    with pytest.raises(InputError, match="has no C"):
        formulate(*make_two_blobs(), cp.Parameter(), nu=0.5)
    with pytest.raises(InputError, match="scalar"):
        formulate(*make_two_blobs(), cp.Parameter(80))


@pytest.mark.parametrize(
    ("options", "expected", "unexpected"),
    [
        ({}, "1/2 ||w||^2 + sum_i C_i xi_i", "loss("),
        ({"C": np.inf}, "y_i (w . x_i + b) >= 1", "xi"),
        ({"penalty": "l1", "loss": "squared_hinge"}, "||w||_1 + sum_i C_i loss(xi_i)", "1/2"),
        ({"task": "regression", "nu": 0.5}, "+ nu epsilon sum_i C_i", "rho"),
        (
            {"form": "dual", "kernel": "rbf"},
            "sum_i alpha_i - 1/2 sum_i sum_j alpha_i y_i alpha_j y_j K(x_i, x_j)",
            "nu",
        ),
        ({"form": "dual", "loss": "squared_hinge", "fit_intercept": False}, "h(a) = a^2 / 4", "<="),
        ({"form": "dual", "task": "one_class"}, "sum_i alpha_i = nu sum_i C_i", "y_i"),
    ],
)
def test_repr_shows_formulas(options, expected, unexpected):
    text = repr(formulate(*make_data(options), **options))
    assert expected in text and unexpected not in text


@parametrize_form
@pytest.mark.parametrize("options", LINEAR_MODELS, ids=str)
def test_latex_is_valid_mathtext(form, options):
    markdown = formulate(*make_data(options), form=form, sample_weight=WEIGHTS, **options)._repr_markdown_()
    lines = [line.split("&&")[1].removesuffix(r"\\") for line in markdown.splitlines() if "&&" in line]
    formulas = " ".join(lines)
    assert len(lines) >= 2 and formulas.isascii()
    MathTextParser("path").parse(f"${formulas}$")


@pytest.mark.parametrize("factor", [1e-10, 1, 1e10])
def test_violation_tolerance_is_relative_to_each_entry(factor):
    formulation = formulate(*make_two_blobs(20))
    added = UserConstraints.from_inputs(
        [factor * formulation.w <= factor * np.array([0, 0, 1e12])], formulation
    )
    for violation, is_satisfied in (1e-12, True), (1e-6, False):
        formulation.w.value = np.array([violation, -1, -1])
        assert added.are_satisfied({"w": 1.0}) == is_satisfied


@pytest.mark.parametrize("seed", range(4))
def test_marginal_infeasibility_is_never_certified_with_large_scores(seed):
    X = np.random.default_rng(seed).normal(50, 10, (40, 3))
    formulation = formulate(X, task="one_class", nu=0.4)
    try:
        fit = formulation.solve(formulation.w[0] >= 0.1, formulation.w[0] <= 0.0999)
    except InputError as error:
        assert "infeasible" in str(error)
    else:  # the infeasibility is within the backend's tolerance
        assert not fit.certified and 5e-5 <= max(fit.extension.violations) < 1e-3


@pytest.mark.parametrize("seed", range(4))
def test_negative_alpha_is_infeasible(seed):
    formulation = formulate(*make_two_blobs(30, seed=seed), C=0.05, form="dual", kernel="rbf")
    with pytest.raises(InputError, match="infeasible"):
        formulation.solve(formulation.alpha[0] <= -5e-5)


@pytest.mark.parametrize("options", [{"epsilon": 0.2}, {"nu": 0.4}, {"loss": "squared_hinge"}], ids=str)
def test_alpha_and_alpha_star_can_both_be_positive(options):
    formulation = formulate(*make_regression_data(30), form="dual", task="regression", **options)
    index = formulation.solve().beta.argmin()
    constraint = formulation.alpha[index] == 0.3
    fit = formulation.solve(constraint)
    assert fit.certified and formulation.alpha_star.value[index] > 0.01
    assert fit.kkt().largest.max() < 1e-5
    assert_allclose([fit.primal, fit.dual], solve_with_cvxpy(formulation, constraint), rtol=1e-6)


@pytest.mark.parametrize("target_scale", [1, 1e3, 1e5])
def test_sum_of_squares_constraint_converges_at_any_target_scale(target_scale):
    X, y = make_regression_data(40)
    unscaled = formulate(X, y, form="dual", task="regression", epsilon=0.2)
    formulation = formulate(
        X, target_scale * y, target_scale, form="dual", task="regression", epsilon=0.2 * target_scale
    )
    fit = formulation.solve(cp.sum_squares(formulation.beta) <= 8 * target_scale**2)
    assert fit.converged
    assert_allclose(
        fit.dual / target_scale**2, solve_with_cvxpy(unscaled, cp.norm(unscaled.beta) <= 8**0.5), rtol=1e-6
    )


def test_norm_constraint_can_reduce_nu_svr_epsilon_to_zero():
    formulation = formulate(
        *make_regression_data(30), C=30, form="dual", task="regression", nu=0.4, kernel="rbf"
    )
    fit = formulation.solve(cp.norm(formulation.beta) <= 3)
    assert fit.epsilon == 0 and fit.kkt().largest["nu"] == 0


def test_lower_bound_on_total_slack_is_certified():
    formulation = formulate(*make_two_blobs(30))
    constraint = cp.sum(formulation.xi) >= 30
    fit = formulation.solve(constraint)
    assert fit.certified
    assert_allclose(fit.dual, solve_with_cvxpy(formulation, constraint), rtol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_sign_constraints_without_nu_margin_are_rejected(seed):
    X = np.random.default_rng(seed).normal(size=(40, 2))
    formulation = formulate(X, X.sum(axis=1) > np.median(X.sum(axis=1)), nu=0.4)
    with pytest.raises(NotSeparableError, match="no margin"):
        formulation.solve(formulation.w <= 0)


def test_backend_status_is_overridden_for_infeasible_point(monkeypatch):
    original_run = backends.run_backend

    def run_without_last_constraint(problem, *arguments):
        report = original_run(cp.Problem(problem.objective, problem.constraints[:-1]), *arguments)
        problem.constraints[-1].save_dual_value(0.0)
        return report

    monkeypatch.setattr(backends, "run_backend", run_without_last_constraint)
    formulation = formulate(*make_two_blobs(20))
    with pytest.warns(ConvergenceWarning, match="stalled"):
        assert not formulation.solve(formulation.b >= 100).converged
