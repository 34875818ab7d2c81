"""Matches a model's support vectors to the training rows, so that its coefficients become a dual point.

No bound depends on the match being right: the primal uses the model's own vectors, and every feasible β gives
a lower bound. A wrong match can only increase the gap.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from svmsolve.compute.arrays import Floats, Indices
from svmsolve.compute.matrix.rows import Rows
from svmsolve.errors import InputError
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.problem.validation import ItemRows
from svmsolve.results.scorers import KernelScorer

PROJECTION_COUNT = 8  # enough to separate distinct rows, and few enough for a k-d tree
MATCH_TOLERANCE = 1e-5  # relative; LIBSVM writes 8 significant digits, and svm-scale writes 6
NO_GROUP = -1
TRAINING_DATA_ERROR = "X, y and sample_weight must be the training data of model"
ZERO_WEIGHT_HINT = (
    "; with a precomputed or callable kernel, scikit-learn predicts from the wrong rows if sample_weight has "
    "zeros, so refit without those rows"
)


@dataclass(frozen=True, eq=False)
class SupportMatch:
    """A support vector may be any training row of its group. Repeated rows share a group."""

    expansion: KernelScorer
    vector_groups: Indices
    row_groups: Indices
    is_exact: bool  # whether each vector equals the only row of its group

    @classmethod
    def from_rows(cls, expansion: KernelScorer, rows: Rows, has_indices: bool) -> Self:
        """Use the stored indices if those rows equal the vectors, and otherwise match by content."""
        support, vectors = expansion.support, expansion.vectors
        row_indices = np.arange(rows.n)
        if vectors is None and not has_indices:
            raise InputError(
                "a model with kernel='precomputed' needs its support vectors' indices; import the LIBSVM "
                "file that svm-train wrote"
            )
        if vectors is None or isinstance(vectors, ItemRows):  # there is no numeric content to compare
            return cls(expansion, support, row_indices, is_exact=vectors is None)
        is_in_range = has_indices and support.max() < rows.n
        if is_in_range and not abs(rows.take(support).to_matrix() - vectors.to_matrix()).sum():
            return cls(expansion, support, row_indices, is_exact=True)
        return cls(expansion, *_group_by_content(vectors, rows), is_exact=False)

    def build_beta(self, output: int, row_indices: Indices, terms: QPTerms) -> Floats:
        """One output's coefficients, on the `row_indices` of its problem.

        Among repeated rows, the KKT conditions give the largest β to the largest target, and then cost.
        """
        coef = self.expansion.get_output_coef(output)
        row_groups = self.row_groups[row_indices]
        beta = np.zeros(len(row_indices))
        for sign, bound in (1, terms.upper_bound), (-1, terms.lower_bound):
            vectors = np.flatnonzero(sign * coef > 0)
            vectors = vectors[np.lexsort((-abs(coef[vectors]), self.vector_groups[vectors]))]
            rows = np.flatnonzero(bound)
            rows = rows[np.lexsort((-terms.cost[rows], -sign * terms.target[rows], row_groups[rows]))]
            groups = self.vector_groups[vectors]
            ranks = np.arange(len(groups)) - np.searchsorted(groups, groups)
            positions = np.searchsorted(row_groups[rows], groups) + ranks
            unmatched = positions >= np.searchsorted(row_groups[rows], groups, side="right")
            if unmatched.any():
                hint = "" if self.expansion.kernel.has_formula else ZERO_WEIGHT_HINT
                raise InputError(
                    f"{TRAINING_DATA_ERROR}, but {unmatched.sum():,} of its support vectors match no row "
                    f"with their label and a positive weight{hint}"
                )
            beta[rows[positions]] += coef[vectors]
        return beta


def _group_by_content(vectors: Rows, rows: Rows) -> tuple[Indices, Indices]:
    """The groups of the vectors and of the rows. A row joins its nearest vector, if within rounding error.

    Distances are measured in a random projection, after scaling each column to a unit root mean square.
    """
    column_scales = np.sqrt(rows.sum_column_squares(np.full(rows.n, 1 / rows.n))[:-1])
    column_factors = 1 / np.where(column_scales > 0, column_scales, 1.0)
    directions = np.random.default_rng(0).normal(size=(PROJECTION_COUNT, rows.d)) * column_factors
    vector_points, row_points = (
        np.column_stack([source.dot(direction) for direction in directions]) for source in (vectors, rows)
    )
    # A k-d tree cannot split equal points.
    row_points, distinct_indices = np.unique(row_points, axis=0, return_inverse=True)
    tolerances = MATCH_TOLERANCE * (1 + np.linalg.norm(row_points, axis=1))
    distances, nearest_rows = KDTree(row_points).query(vector_points)
    if unmatched_count := np.count_nonzero(distances > tolerances[nearest_rows]):
        raise InputError(
            f"{TRAINING_DATA_ERROR}, but {unmatched_count:,} of its {vectors.n:,} support vectors match no "
            "row of X; apply any scaling that preceded training and is not part of model"
        )
    vector_tree = KDTree(np.unique(vector_points, axis=0))
    distances, nearest_vectors = vector_tree.query(row_points, distance_upper_bound=2 * tolerances.max())
    groups = np.where(distances <= tolerances, nearest_vectors, NO_GROUP)
    return groups[nearest_rows], groups[distinct_indices]
