"""The result of `formulate`: a cvxpy problem that prints its formulas and accepts extra constraints."""

import math
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import cvxpy as cp
import numpy as np

from svmsolve.compute.threads import limit_threads
from svmsolve.constraints.solve import solve_constrained
from svmsolve.constraints.user_constraints import UserConstraints
from svmsolve.engine.options import SolverOptions
from svmsolve.engine.reporting import warn_unless_converged
from svmsolve.errors import ConvergenceWarning, InputError, UnsupportedError
from svmsolve.problem import checks
from svmsolve.problem.spec import ProblemSpec
from svmsolve.results.formatting import convert_to_ascii, format_text_table, format_title, replace_symbols
from svmsolve.results.solution import Solution
from svmsolve.solvers.qp import dual, primal
from svmsolve.solvers.qp.formulation import Expression, Formulation, VariableScales, check_memory_limit
from svmsolve.tasks.task import IDENTITY_SCALE, Task

LATEX = {
    "‖w‖₁": r"\|w\|_1",
    "‖w‖": r"\|w\|",
    "max": r"\max",
    "weight": r"\text{weight}",
    "Σᵢ": r"\sum_i ",
    "Σⱼ": r"\sum_j ",
    "Σₖ": r"\sum_k ",
    "ᵢₖ": "_{ik}",
    "ᵢ": "_i",
    "ⱼ": "_j",
    "*": "^*",
    "²": "^2",
    "½": r"\frac{1}{2}",
    "·": r" \cdot ",
    "−": "-",
    "≤": r"\leq ",
    "≥": r"\geq ",
    "α": r"\alpha ",
    "β": r"\beta ",
    "ε": r"\varepsilon ",
    "ν": r"\nu ",
    "ξ": r"\xi ",
    "ρ": r"\rho ",
    "ℓ": r"\ell ",
}


class Formulas(NamedTuple):
    """A problem's formulas, written in Unicode and converted to ASCII or LaTeX."""

    sense: str
    objective: str
    constraints: list[str]
    definitions: list[str]

    def _list_lines(self) -> list[tuple[str, str]]:
        groups = {self.sense: [self.objective], "subject to": self.constraints, "where": self.definitions}
        return [
            ("" if index else name, formula)
            for name, formulas in groups.items()
            for index, formula in enumerate(formulas)
        ]

    def to_text(self, variables: Iterable[str]) -> str:
        lines = [*self._list_lines(), ("variables", ", ".join(variables))]
        return format_text_table(
            [(f"  {name}", convert_to_ascii(formula)) for name, formula in lines], left_columns=2
        )

    def to_latex(self) -> str:
        lines = [rf"&\text{{{name}}} && {_convert_to_latex(formula)}" for name, formula in self._list_lines()]
        return "$$\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}$$"


def _convert_to_latex(formula: str) -> str:
    return re.sub(r"\^([\d.]+(?:e[-+]\d+)?)", r"^{\1}", replace_symbols(formula, LATEX))


def build_formulas(form: ProblemSpec, side: str, *, is_weighted: bool) -> Formulas:
    formulas = _format_primal(form) if side == "primal" else _format_dual(form)
    if math.isinf(form.C):
        return formulas
    factors = ["C"] * form.has_C + ["weightᵢ"] * is_weighted
    return formulas._replace(definitions=[*formulas.definitions, f"Cᵢ = {'·'.join(factors) or 1}"])


def _format_penalty(l1_ratio: float) -> str:
    if l1_ratio in (0, 1):
        return "‖w‖₁" if l1_ratio else "½‖w‖²"
    return f"{l1_ratio:g} ‖w‖₁ + {(1 - l1_ratio) / 2:g} ‖w‖²"


def _format_primal(form: ProblemSpec) -> Formulas:
    penalty = _format_penalty(form.l1_ratio)
    score = "(w·xᵢ + b)" if form.fit_intercept else "w·xᵢ"
    if math.isinf(form.C):
        return Formulas("minimize", penalty, [f"yᵢ {score} ≥ 1"], [])
    loss = "ℓ({})" if form.loss.smoothing_width else "{}"
    if form.task == "regression":
        losses = f"({loss.format('ξᵢ')} + {loss.format('ξᵢ*')})"
        margin_cost = " + ν ε Σᵢ Cᵢ" if form.nu else ""
        constraints = [f"−ε − ξᵢ* ≤ yᵢ − {score} ≤ ε + ξᵢ", "ξᵢ, ξᵢ*, ε ≥ 0" if form.nu else "ξᵢ, ξᵢ* ≥ 0"]
    else:
        losses = loss.format("ξᵢ")
        margin_cost = " − ν ρ Σᵢ Cᵢ" if form.nu else ""
        margin = "w·xᵢ" if form.task == "one_class" else f"yᵢ {score}"
        constraints = [f"{margin} ≥ {'ρ' if form.nu else 1} − ξᵢ", "ξᵢ ≥ 0"]
    definitions = []
    if form.loss.smoothing_width:
        exponent = f"{form.loss.power + 1:g}"
        smooth = f"ξ + (max(0, 1 − ξ)^{exponent} − 1) / {exponent}"
        definitions.append(f"ℓ(ξ) = {smooth if form.loss.bounded else 'ξ²'}")
    return Formulas("minimize", f"{penalty} + Σᵢ Cᵢ {losses}{margin_cost}", constraints, definitions)


def _format_dual(form: ProblemSpec) -> Formulas:
    is_regression = form.task == "regression"
    is_hard = math.isinf(form.C)
    beta = {"classification": "αᵢ yᵢ", "regression": "βᵢ", "one_class": "αᵢ"}[form.task]
    alphas = "αᵢ, αᵢ*" if is_regression else "αᵢ"
    alpha_sum = "Σᵢ (αᵢ + αᵢ*)" if is_regression else "Σᵢ αᵢ"
    constraints = [f"0 ≤ {alphas} ≤ Cᵢ" if form.loss.bounded and not is_hard else f"{alphas} ≥ 0"]
    definitions = ["βᵢ = αᵢ − αᵢ*"] if is_regression else []
    terms = ["Σᵢ yᵢ βᵢ"] if is_regression else []
    if form.fit_intercept and form.task != "one_class":
        constraints.append(f"Σᵢ {beta} = 0")
    if form.nu:
        relation = {"classification": "≥", "regression": "≤", "one_class": "="}[form.task]
        constraints.append(f"{alpha_sum} {relation} ν Σᵢ Cᵢ")
    else:
        terms.append(f"− ε {alpha_sum}" if is_regression else alpha_sum)
    if form.loss.smoothing_width and not is_hard:
        terms.append("− Σᵢ Cᵢ (h(αᵢ / Cᵢ) + h(αᵢ* / Cᵢ))" if is_regression else "− Σᵢ Cᵢ h(αᵢ / Cᵢ)")
        definitions.append(f"h(a) = {_format_conjugate(form)}")
    dual_weight = f"|Σᵢ {beta} xᵢₖ|"
    if form.l1_ratio == 1:
        constraints.append(f"{dual_weight} ≤ 1")
    elif form.l1_ratio:
        terms.append(f"− Σₖ max(0, {dual_weight} − {form.l1_ratio:g})² / {2 * (1 - form.l1_ratio):g}")
    else:
        product = "xᵢ·xⱼ" if form.kernel.name == "linear" else "K(xᵢ, xⱼ)"
        terms.append(f"− ½ Σᵢ Σⱼ {beta} {beta.replace('ᵢ', 'ⱼ')} {product}")
    return Formulas("maximize", " ".join(terms), constraints, definitions)


def _format_conjugate(form: ProblemSpec) -> str:
    power = form.loss.power
    if power == 1:
        return f"a² / {2 / form.loss.smoothing_width:g}"
    return f"a − (1 − (1 − a)^q) / q,  q = 1 + 1 / {power:g}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SolvableFormulation(Formulation):
    side: str  # "primal" or "dual"
    C: Expression  # a number, or the user's cp.Parameter
    _task: Task  # at C = 1 if C is a parameter

    @classmethod
    def from_task(cls, task: Task, side: str, parameter: Expression = None) -> Self:
        problem = replace(task, scale=IDENTITY_SCALE).problem
        check_memory_limit(problem)
        checks.validate_choice("form", side, ["primal", "dual"])
        if side == "primal" and not problem.is_linear:
            raise UnsupportedError("the primal is for the linear kernel; use form='dual'")
        factor = None if parameter is None else _validate_parameter(parameter, task)
        X = problem.linear.rows.to_matrix() if problem.is_linear else dual.build_convex_kernel(problem).K
        parts = (primal if side == "primal" else dual).formulate(problem, X, VariableScales(), factor)
        return cls(**vars(parts), side=side, C=task.form.C if parameter is None else parameter, _task=task)

    def solve(
        self,
        *constraints: Expression,
        backend: str | None = None,
        tol: float | None = None,
        max_iter: int | None = None,
        time_limit: float | None = None,
    ) -> Solution:
        """Solve with extra convex constraints. The variables then hold the solution's values.

        The summary states what was verified and what relies on the backend, by default Clarabel. With no
        constraints the solution is that of `svmsolve.solve`, which documents the keywords.
        """
        added = UserConstraints.from_inputs(constraints, self)
        task = self._get_current_task()
        solver_options = SolverOptions(
            self.side, tol=tol, max_iter=max_iter, time_limit=time_limit, backend=backend
        )
        settings = solver_options.create_settings(task.form)
        if not added.constraints:
            with limit_threads():
                fit = task.solve(settings)
            warn_unless_converged(fit.run, columns=fit.columns)
            self._assign_values(fit)
            return fit
        with limit_threads():
            fit = solve_constrained(task, self.side, added, settings)
        if not fit.converged:
            message = f"{fit.backend} did not converge with the added constraints: {fit.status}"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return fit

    def _get_current_task(self) -> Task:
        if not isinstance(self.C, cp.Expression):
            return self._task
        if self.C.value is None:
            raise InputError("C is a parameter with no value; set its .value")
        return self._task.with_parameters(C=checks.validate_positive("C", float(self.C.value)))

    def _assign_values(self, fit: Solution) -> None:
        factor = 1.0 if fit.form.has_C or fit.task == "one_class" else 1 / fit.C  # a ν-SVC was divided by ρ
        is_below = fit.residuals < 0 if fit.task == "regression" else np.zeros(fit.n_rows, bool)
        self.set_values(
            w=None if self.w is None else factor * fit.w,
            b=factor * fit.b,
            xi=factor * fit.slack * ~is_below,
            xi_star=fit.slack * is_below,
            alpha=np.maximum(0, fit.beta) if fit.task == "regression" else factor * fit.alpha,
            alpha_star=np.maximum(0, -fit.beta),
            rho=fit.rho,
            epsilon=fit.epsilon,
        )

    def _build_formulas(self) -> Formulas:
        return build_formulas(self._task.form, self.side, is_weighted=bool((self._task.weights != 1).any()))

    def _format_title(self) -> str:
        task = self._task
        assert task.rows is not None
        C = "C a parameter" if isinstance(self.C, cp.Expression) else None
        return f"{format_title(task.form, task.rows.n, task.rows.d, C)}; the {self.side}"

    def __repr__(self) -> str:
        return f"{self._format_title()}\n{self._build_formulas().to_text(self.variables)}"

    def _repr_markdown_(self) -> str:
        return f"`{self._format_title()}`\n\n{self._build_formulas().to_latex()}"


def _validate_parameter(C: Expression, task: Task) -> Expression:
    if not task.form.has_C:
        raise InputError(f"{task.form.model_name} has no C: nu replaces it, so omit C")
    if C.shape or C.variables():
        raise InputError("C must be a number or a scalar cp.Parameter; for a C per row, use sample_weight")
    return C if C.is_nonneg() else cp.abs(C)  # cvxpy needs the sign to verify convexity
