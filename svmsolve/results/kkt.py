"""The Karush–Kuhn–Tucker conditions of a solution, in the lecture's notation and the user's units.

Each row has a multiplier α for its margin constraint, and μ for ξ ≥ 0. Stationarity in ξ gives
μ = C_i ℓ′(ξ) − α, which for the hinge is C_i − α. That defines μ, and the other conditions are measured.
User-added constraints g ≤ 0 with multipliers λ shift the conditions by the gradient of λ·g.
"""

import math
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd

from svmsolve.compute.arrays import Floats
from svmsolve.problem.spec import TaskName
from svmsolve.results.formatting import convert_to_ascii, format_html_table, format_text_table
from svmsolve.results.row_results import KKTShifts, RowResults
from svmsolve.results.summary import SolveSummary

MAX_PRINTED_ROWS = 10  # keeps the summary on the screen
CAPTION = "The largest residual of each KKT condition"


class Notation(NamedTuple):
    """A task's notation for the conditions."""

    column: str  # the frame's column that the constraint restricts
    constraint: str
    surplus: str  # of the constraint
    beta: str


NOTATIONS: dict[TaskName, Notation] = {
    "classification": Notation("margin", "margin ≥ 1 − ξ", "margin − 1 + ξ", "α y"),
    "regression": Notation("residual", "|residual| ≤ ε + ξ", "ε + ξ − sign(β) residual", "β"),
    "one_class": Notation("score", "score ≥ −ξ", "score + ξ", "α"),
}


class Condition(NamedTuple):
    formula: str
    residual: float


class KKTFrame(pd.DataFrame):  # type: ignore[misc]
    """A data frame that prints each condition's largest residual. A slice of it is a plain data frame."""

    _metadata: ClassVar[list[str]] = ["_conditions"]
    _conditions: dict[str, Condition]

    @property
    def largest(self) -> pd.Series:
        """The largest residual of each condition, including those that are not per row."""
        return pd.Series({name: condition.residual for name, condition in self._conditions.items()})

    def _list_summary_rows(self) -> list[tuple[str, str, str]]:
        return [
            (name, formula, "not measured" if math.isnan(residual) else f"{residual:.1e}")
            for name, (formula, residual) in self._conditions.items()
        ]

    def __repr__(self) -> str:
        rows = self.to_string(
            max_rows=MAX_PRINTED_ROWS, float_format="{:.4g}".format, show_dimensions="truncate"
        )
        lines = [
            (f"  {name}", convert_to_ascii(formula), value)
            for name, formula, value in self._list_summary_rows()
        ]
        summary = format_text_table(lines, left_columns=2)
        return f"{rows}\n\n{CAPTION}\n{summary}"

    def _repr_html_(self) -> str:
        rows = self.to_html(max_rows=MAX_PRINTED_ROWS, float_format="{:.4g}".format, notebook=True)
        return str(rows) + format_html_table(self._list_summary_rows(), CAPTION, header=False, left_columns=2)


def build_kkt_frame(
    fit: SolveSummary,
    rows: RowResults,
    row_frame: pd.DataFrame,
    weights: Floats | float,
    shifts: KKTShifts,
    stationarity: float,
) -> KKTFrame:
    notation = NOTATIONS[fit.task]
    costs = np.where(weights > 0, fit.C, 0.0) * np.broadcast_to(weights, fit.n_rows)  # C_i
    alpha = rows.compute_multipliers() + shifts.alpha
    allows_slack = np.isfinite(costs)
    margin_surplus = rows.compute_surplus() + shifts.margin
    slack = np.maximum(0.0, -margin_surplus) if np.any(shifts.margin) else rows.compute_clean_slack()
    slack = np.where(allows_slack, slack, 0.0)
    mu = _compute_loss_derivatives(fit, costs, slack) + shifts.mu - alpha
    surplus = margin_surplus + slack
    per_row = {
        "primal_feasibility": (notation.constraint, np.maximum(0.0, -surplus)),
        "dual_feasibility": ("α ≥ 0 and μ ≥ 0", np.maximum(0.0, -np.minimum(alpha, mu))),
        "alpha_slackness": (f"α ({notation.surplus}) = 0", abs(alpha * surplus)),
        "mu_slackness": ("μ ξ = 0", abs(np.where(allows_slack, mu, 0.0) * slack)),
    }
    columns = {"alpha": alpha, "mu": mu, "slack": slack}
    columns |= {name: row_frame[name].array for name in (notation.column, "zone", "zone_name")}
    if np.any(shifts.margin) or np.any(shifts.mu):
        columns["added"] = np.asarray(shifts.margin + shifts.mu)
    columns |= {name: residuals + 0.0 for name, (_, residuals) in per_row.items()}  # turns −0 into 0
    frame = KKTFrame(columns, row_frame.index)
    frame._conditions = {
        **{name: Condition(formula, float(columns[name].max())) for name, (formula, _) in per_row.items()},
        **_evaluate_sum_conditions(fit, costs, alpha, rows.beta, shifts),
        "stationarity": _evaluate_stationarity(fit, stationarity),
    }
    if fit.extension is not None:
        frame._conditions["added"] = Condition("the added constraints hold", max(fit.extension.violations))
    return frame


def _compute_loss_derivatives(fit: SolveSummary, costs: Floats, slack: Floats) -> Floats:
    """C_i ℓ′(ξ)."""
    if not fit.form.loss.smoothing_width or math.isinf(fit.C):
        return costs
    return -costs * fit.form.loss.compute_slopes(1 - slack)


def _evaluate_sum_conditions(
    fit: SolveSummary, costs: Floats, alpha: Floats, beta: Floats, shifts: KKTShifts
) -> dict[str, Condition]:
    """Stationarity in b, and in a ν model's ρ or ε."""
    conditions = {}
    has_free_intercept = fit.form.fit_intercept and fit.form.intercept_scaling is None
    if has_free_intercept and fit.task != "one_class":
        total = "the gradient of the constraints" if shifts.beta_sum else "0"
        imbalance = abs(float(beta.sum() - shifts.beta_sum))
        conditions["balance"] = Condition(f"Σ{NOTATIONS[fit.task].beta} = {total}", imbalance)
    if fit.nu is not None:
        excess = float(alpha.sum() - fit.nu * costs.sum() - shifts.alpha_sum)
        required_sum = "ν ΣC + the gradient of the constraints" if shifts.alpha_sum else "ν ΣC"
        if fit.epsilon == 0:  # the constraint can be inactive at ε = 0
            conditions["nu"] = Condition(f"Σα ≤ {required_sum}", max(0.0, excess))
        else:
            conditions["nu"] = Condition(f"Σα = {required_sum}", abs(excess))
    return conditions


def _evaluate_stationarity(fit: SolveSummary, residual: float) -> Condition:
    beta = NOTATIONS[fit.task].beta
    if fit.form.kernel.name != "linear":
        return Condition(f"w = Σ{beta} φ(x), by definition", 0.0)
    has_primal_constraints = fit.extension is not None and fit.extension.side == "primal"
    dual_weights = f"Σ{beta} x − the gradient of the constraints" if has_primal_constraints else f"Σ{beta} x"
    formula = (
        f"{dual_weights} is a subgradient of the penalty" if fit.form.l1_ratio else f"w = {dual_weights}"
    )
    return Condition(formula, residual)
