"""Regression metrics: RMSE and MAE in the targets' units, and R²."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import scipy.linalg

from svmsolve.cli.metrics.common import build_default_hint, describe_low_gain, format_optional
from svmsolve.compute.arrays import Floats
from svmsolve.io.model_file.saved_model import SavedModel
from svmsolve.model_selection.grids import compute_C_scale, compute_target_spread, round_significant
from svmsolve.problem.spec import ProblemOptions
from svmsolve.results.formatting import format_text_table

SMALL_C_RATIO = 0.1  # of the default C; at or below it, C is the most likely cause of underfitting


class RegressionErrors(NamedTuple):
    rmse: float
    mae: float

    @classmethod
    def from_residuals(cls, residuals: Floats) -> "RegressionErrors":
        norm = float(scipy.linalg.norm(residuals))  # unlike NumPy's, this norm does not overflow
        return cls(norm / math.sqrt(len(residuals)), float(np.abs(residuals).mean()))


@dataclass(frozen=True, eq=False)
class RegressionMetrics:
    """Metrics of the rows that have a target. The baseline always predicts their mean."""

    TITLE: ClassVar[str] = "residuals"  # a line that starts with "Error" would read as a failure

    y_true: Floats
    y_pred: Floats

    @cached_property
    def _errors(self) -> RegressionErrors:
        return RegressionErrors.from_residuals(self.y_true - self.y_pred)

    @cached_property
    def _baseline_errors(self) -> RegressionErrors:
        return RegressionErrors.from_residuals(self.y_true - self.y_true.mean())

    @cached_property
    def _r2(self) -> float | None:
        """None for constant targets."""
        if self.y_true.min() == self.y_true.max():
            return None
        ratio = self._errors.rmse / self._baseline_errors.rmse
        return 1 - ratio * ratio

    def to_dict(self, is_brief: bool) -> dict[str, Any]:
        baseline = {"prediction": float(self.y_true.mean()), **self._baseline_errors._asdict()}
        return self._errors._asdict() | {"r2": self._r2, "labelled": len(self.y_true), "baseline": baseline}

    def __str__(self) -> str:
        r2 = "undefined" if self._r2 is None else f"{self._r2:.4f}"
        return (
            f"RMSE {self._errors.rmse:.6g}, MAE {self._errors.mae:.6g}, R2 {r2} (n = {len(self.y_true):,}); "
            f"always predicting the mean gives RMSE {self._baseline_errors.rmse:.6g}"
        )

    def format_tables(self) -> list[str]:
        lines = [
            ("", "model", "baseline"),
            ("RMSE", f"{self._errors.rmse:.6g}", f"{self._baseline_errors.rmse:.6g}"),
            ("MAE", f"{self._errors.mae:.6g}", f"{self._baseline_errors.mae:.6g}"),
            ("R2", format_optional(self._r2, ".4f"), "-" if self._r2 is None else "0"),
        ]
        return [format_text_table(lines)]

    def collect_warnings(self, saved: SavedModel) -> list[str]:
        comparison = None if self._r2 is None else describe_low_gain(self._r2)
        if comparison is None:
            return []
        median_mae = RegressionErrors.from_residuals(self.y_true - np.median(self.y_true)).mae
        if describe_low_gain(1 - self._errors.mae / median_mae) is None:
            return [
                f"by RMSE the model is {comparison} than always predicting the mean, though by MAE it is "
                "better: a few large residuals dominate the RMSE. `svmsolve zones` lists them."
            ]
        hint = _build_hint(saved, compute_target_spread(self.y_true))
        return [f"the model is {comparison} than always predicting the mean. {hint}"]


def _build_hint(saved: SavedModel, target_spread: float) -> str:
    if saved.origin is not None:  # its C and epsilon may be unknown
        return build_default_hint(saved)
    form = saved.form
    default_C = round_significant(ProblemOptions.C * compute_C_scale(target_spread, form))
    if form.C / default_C <= SMALL_C_RATIO:
        return (
            f"C={form.C:g} is small for targets with a spread of {round_significant(target_spread):g}: "
            f"train without -C, or with about -C {default_C:g}."
        )
    if form.epsilon is not None and form.epsilon >= target_spread:
        return f"The tube of epsilon={form.epsilon:g} contains most targets: try a smaller --epsilon."
    return build_default_hint(saved)
