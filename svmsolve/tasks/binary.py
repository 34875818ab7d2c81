"""Binary classification as a problem of the general form.

The second class has y = +1. Each row's target is its y, and β = αy. With ν it is the ν-SVC.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_FLOOR, Context
from functools import cached_property

import numpy as np

from svmsolve.certificate.bounds import make_not_separable_error
from svmsolve.certificate.feasibility import SUM_TOLERANCE
from svmsolve.compute.arrays import Array, Floats
from svmsolve.engine.solution_path import PathPoint, solve_path
from svmsolve.errors import InputError
from svmsolve.problem.problem import Problem
from svmsolve.results.row_results import ClassRows
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.task import Task

LIMIT_C_FACTORS = 4.0 ** np.arange(-2, 14)  # times the C at which Σα moves a score by about 1
MIN_NU_DECREASE = 1e-4  # from one C to the next; the remaining decrease is then a third of this


def validate_nu(nu: float, totals: Floats, classes: Sequence[object]) -> None:
    """Each of the two classes must supply half of Σα. `totals` has their total weights."""
    smaller = int(np.argmin(totals))
    max_nu = 2 * totals[smaller] / totals.sum()
    if nu > max_nu * (1 + SUM_TOLERANCE):
        rounded_max_nu = float(Context(prec=4, rounding=ROUND_FLOOR).create_decimal(str(max_nu)))
        raise InputError(
            f"nu={nu:g} is infeasible: it can be at most twice the share of the smaller class, "
            f"{classes[smaller]!r}; lower nu to {rounded_max_nu:g} or less"
        )


@dataclass(frozen=True, eq=False)
class BinaryTask(Task):
    y: Floats
    classes: Array

    @cached_property
    def constant_label(self) -> float | None:
        """±1 if only one class has weight, 0 if neither has, and otherwise None."""
        has_positive, has_negative = (bool(((self.y == sign) & (self.weights > 0)).any()) for sign in (1, -1))
        return None if has_positive and has_negative else float(has_positive - has_negative)

    def build_problem(self, C: float) -> Problem:
        if math.isinf(C):
            self._reject_conflicting_rows()
        terms = self.form.loss.build_margin_terms(self.y, C, self.weights)
        if self.form.nu is not None:
            validate_nu(
                self.form.nu, np.bincount(self.y > 0, self.weights, minlength=2), self.classes.tolist()
            )
            alpha_sum = self.form.nu * float(self.weights.sum())
            return Problem(
                self.data,
                terms._replace(target=np.zeros(len(self.y))),
                has_margin_parameter=True,
                nu_bound=alpha_sum,
                signs=self.y,
            )
        terms = terms if self.form.fit_intercept else terms._replace(has_intercept=False)
        return Problem.from_l1_ratio(self.data, terms, self.form.l1_ratio)

    def _get_classes(self) -> Array:
        return self.classes

    def _build_row_results(
        self, tolerance: float, beta: Floats, scores: Floats, margin_parameter: float | None
    ) -> ClassRows:
        return ClassRows(tolerance, beta, scores, self.classes, self.y > 0)

    def _reject_conflicting_rows(self) -> None:
        """Equal rows with different labels are a common cause of inseparability, and cheap to detect."""
        rows = self.rows
        if rows is None:
            return
        weighted_indices = np.flatnonzero(self.weights > 0)
        direction = np.random.default_rng(0).normal(size=rows.d)
        hashes = rows.dot(direction)[weighted_indices]  # equal for equal rows
        hash_order = np.argsort(hashes, kind="stable")
        order = weighted_indices[hash_order]
        conflicts = np.flatnonzero((np.diff(hashes[hash_order]) == 0) & (np.diff(self.y[order]) != 0))
        if len(conflicts):
            pair = order[conflicts[0] : conflicts[0] + 2]
            if np.array_equal(*rows.take(pair).to_dense()):
                raise make_not_separable_error(
                    f" (rows {pair[0]} and {pair[1]} are equal, with different labels)"
                )


def solve_limit_model(task: BinaryTask, settings: Settings) -> PathPoint:
    """The model of a ν-SVC whose ν is too small to leave a margin.

    The C-SVC solution at any C solves the ν-SVC at ν(C) = Σα / (C Σ weight), and ν(C) decreases to a limit as
    C grows (Chang and Lin, 2001). Below that limit w = 0. This follows the C path until ν(C) stops
    decreasing, and returns the last solution, with ρ = 1 / C and ν(C) as `limit_nu`.

    The path also ends where a solve does not converge, or where an indefinite kernel gives ‖w‖² ≤ 0. If that
    happens at the first C, `limit_nu` is infinite.
    """
    weight_sum = float(task.weights.sum())
    Cs = (LIMIT_C_FACTORS / (task.data.typical_squared_norm * weight_sum**0.5)).tolist()
    C_task = replace(task, form=replace(task.form, nu=None))
    best: PathPoint | None = None
    last_nu = np.inf
    for path_point in solve_path(
        C_task.build_problem, Cs, replace(settings, start=None, cached_products=None)
    ):
        C = Cs[path_point.C_index]
        certificate = replace(path_point.certificate, margin_parameter=1 / C, degenerate=True)
        nu = float(abs(certificate.beta).sum()) / C / weight_sum
        has_margin = path_point.info.status == "converged" and certificate.norm_squared > 0
        if has_margin or best is None:
            best = PathPoint(
                0,
                path_point.problem,
                certificate,
                replace(path_point.info, limit_nu=nu if has_margin else np.inf),
            )
        # ν(C) is also constant at a small C, where every α of the smaller class is at its bound.
        is_at_limit = last_nu - nu < MIN_NU_DECREASE and C * task.data.typical_squared_norm > 1
        if not has_margin or is_at_limit:
            break
        last_nu = nu
    assert best is not None
    return best
