"""The one-class SVM as a problem of the general form.

It is that of Schölkopf, Platt, Shawe-Taylor, Smola and Williamson (2001). Every target is 0, and b = −ρ. As
in LIBSVM, each α is bounded by its row's weight, and Σα = ν Σ weight.
"""

from dataclasses import dataclass

import numpy as np

from svmsolve.certificate.bounds import Certificate
from svmsolve.compute.arrays import Array, Floats
from svmsolve.compute.matrix.sampling import sample_rows
from svmsolve.errors import InputError
from svmsolve.problem.data import SCALE_SAMPLE_ROWS, LinearData, PreparedData
from svmsolve.problem.problem import Problem
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.results.model import ONE_CLASS_LABELS
from svmsolve.results.row_results import OneClassRows
from svmsolve.tasks.task import ScoreScale, Task

MAX_SCORE = 1e150  # the objective scales with its square, and float64 overflows at 1e308


def compute_score_scale(data: PreparedData, weights: Floats, nu: float) -> ScoreScale:
    """A score is about Σα times a mean kernel value, which is estimated from a sample."""
    if isinstance(data, LinearData):
        # Σβx may cancel in all larger columns, and the solvers handle large scores better than small ones.
        column_norms = data.column_scales[data.column_scales > 0]
        mean_value = len(column_norms) * float(column_norms.min()) ** 2 if len(column_norms) else 0.0
    else:
        weighted_indices = np.flatnonzero(weights)
        sample = sample_rows(weighted_indices, SCALE_SAMPLE_ROWS / len(weighted_indices))
        mean_value = float(abs(data.gram.compute_block(sample, sample)).mean())
    score = nu * float(weights.sum()) * mean_value
    if score > MAX_SCORE:
        raise InputError(
            f"the scores would be near {score:.0e}, too large for float64; rescale X or sample_weight"
        )
    return ScoreScale.from_magnitude(0.0, score)


@dataclass(frozen=True, eq=False)
class OneClassTask(Task):
    def build_problem(self, C: float) -> Problem:
        assert self.form.nu is not None
        zeros = np.zeros(self.data.n)
        cost = self.weights / self.scale.unit
        return Problem(self.data, QPTerms(zeros, zeros, cost, cost, total=self.form.nu * float(cost.sum())))

    def _get_classes(self) -> Array:
        return ONE_CLASS_LABELS

    def _get_margin_parameter(self, certificate: Certificate) -> float:
        return 0.0 - certificate.b

    def _build_row_results(
        self, tolerance: float, beta: Floats, scores: Floats, margin_parameter: float | None
    ) -> OneClassRows:
        return OneClassRows(tolerance, beta, scores)
