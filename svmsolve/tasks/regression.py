"""Regression as a problem of the general form: ε-SVR (Vapnik, 1995) or ν-SVR.

Each row's target is its y, centered and scaled, and β = α − α*. No row is duplicated.
"""

from dataclasses import dataclass

import numpy as np

from svmsolve.compute.arrays import EPSILON, Array, Floats
from svmsolve.compute.matrix.sampling import sample_rows
from svmsolve.errors import InputError
from svmsolve.problem.problem import Problem
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.problem.spec import ProblemSpec
from svmsolve.results.model import NO_CLASSES
from svmsolve.results.row_results import TubeRows
from svmsolve.tasks.task import ScoreScale, Task

SCALE_SAMPLE_ROWS = 256  # rows; only the order of magnitude of the targets' spread matters
MAX_TARGET_DEVIATION = 1e100  # objectives are sums of squared targets, and float64 overflows at 1e308


def compute_target_scale(targets: Floats, has_intercept: bool) -> ScoreScale:
    """Uses medians, which are robust to outliers. The center is 0 unless an intercept can absorb it."""
    sample = np.sort(targets[sample_rows(np.arange(len(targets)), SCALE_SAMPLE_ROWS / len(targets))])
    center = float(sample[len(sample) // 2]) if has_intercept else 0.0
    max_deviation = max(float(targets.max()) - center, center - float(targets.min()))
    if max_deviation > MAX_TARGET_DEVIATION or 0 < max_deviation < 1 / MAX_TARGET_DEVIATION:
        raise InputError(
            f"the targets vary by {max_deviation:.0e}, which float64 cannot square and sum; rescale y"
        )
    deviations = np.sort(abs(sample - center))
    deviations = deviations[deviations > 0]
    return ScoreScale.from_magnitude(
        center, float(deviations[len(deviations) // 2]) if len(deviations) else max_deviation
    )


def build_tube_terms(
    form: ProblemSpec, scale: ScoreScale, targets: Floats, weights: Floats, C: float
) -> QPTerms:
    """For any subset of the rows."""
    scaled = (targets - scale.center) / scale.unit
    terms = form.loss.build_tube_terms(scaled, C, weights, form.epsilon or 0.0, scale.unit)
    return terms if form.fit_intercept else terms._replace(has_intercept=False)


@dataclass(frozen=True, eq=False)
class RegressionTask(Task):
    targets: Floats

    def build_problem(self, C: float) -> Problem:
        terms = build_tube_terms(self.form, self.scale, self.targets, self.weights, C)
        if self.form.nu is None:
            return Problem.from_l1_ratio(
                self.data, self._allow_target_rounding(terms), self.form.l1_ratio, self.scale.unit
            )
        with np.errstate(over="ignore"):
            total_cost = float(terms.cost.sum())
        if np.isinf(total_cost):
            raise InputError(f"C={C:g}, summed over the rows, is too large for float64; lower it")
        return Problem(self.data, terms, has_margin_parameter=True, nu_bound=self.form.nu * total_cost)

    def _allow_target_rounding(self, terms: QPTerms) -> QPTerms:
        """Widen ε so that, for example, 10.1 and 10.3 lie in a tube of ±0.1 despite float64 rounding."""
        half_range = float(np.ptp(terms.target[terms.cost > 0])) / 2
        rounding = 2 * EPSILON * (abs(self.scale.center) / self.scale.unit + 2 * half_range)
        if terms.epsilon and abs(half_range - terms.epsilon) <= rounding:
            return terms._replace(epsilon=half_range + rounding)
        return terms

    def _get_classes(self) -> Array:
        return NO_CLASSES

    def _build_row_results(
        self, tolerance: float, beta: Floats, scores: Floats, margin_parameter: float | None
    ) -> TubeRows:
        return TubeRows(tolerance, beta, scores, self.targets, self.form.epsilon or margin_parameter or 0.0)
