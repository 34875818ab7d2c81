"""One block's part in row aggregation: which of its rows to keep, and the sums of the others.

This runs on the worker that holds the block, and returns little data.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.bounds import compute_residuals
from svmsolve.certificate.objectives import compute_separable_dual, compute_total_loss
from svmsolve.certificate.stopping import compute_row_gap
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.matrix.rows import Rows
from svmsolve.problem.qp_terms import QPTerms

BASE_ADDED_ROWS = 200  # a block may always add this many in one outer iteration
TIE_TOLERANCE = 1e-9  # distances this close differ only by rounding
NEAR_MARGIN_DISTANCE = (
    0.01  # discrete data can put most rows on the margin, and they need their own centroids
)

# A row's group is the sum of the flags that hold for it under the pilot model.
SLACK_FLAG = 1
POSITIVE_FLAG = 2  # its β is positive, or would be if it had slack
MARGIN_FLAG = 4
GROUP_COUNT = 8


class RowBlock(NamedTuple):
    rows: Rows  # not centered
    terms: QPTerms


def _has_positive_sign(terms: QPTerms, residuals: Floats) -> Array:
    """A box on one side of 0 fixes the sign of β. In any other box, β has the sign of the residual."""
    is_positive: Array = (terms.upper_bound > 0) & ((terms.lower_bound == 0) | (residuals > 0))
    return is_positive


def _compute_signed_slack(terms: QPTerms, residuals: Floats) -> Floats:
    """ξ, or if that is 0, minus the distance from the margin."""
    return np.where(_has_positive_sign(terms, residuals), residuals, -residuals) - terms.epsilon


def compute_margin_distance(terms: QPTerms, residuals: Floats) -> Floats:
    return abs(_compute_signed_slack(terms, residuals))


def _compute_sides(terms: QPTerms, residuals: Floats) -> Array:
    """The β that each residual implies: +1 for the upper bound, −1 for the lower bound, and 0 for β = 0."""
    has_slack = _compute_signed_slack(terms, residuals) > 0
    return np.where(residuals > 0, np.int8(1), np.int8(-1)) * has_slack


def _assign_groups(terms: QPTerms, residuals: Floats) -> Array:
    slack = _compute_signed_slack(terms, residuals)
    groups: Array = np.int8(SLACK_FLAG) * (slack > 0)
    groups += np.int8(POSITIVE_FLAG) * _has_positive_sign(terms, residuals)
    groups += np.int8(MARGIN_FLAG) * (abs(slack) < NEAR_MARGIN_DISTANCE)
    return groups


@dataclass(frozen=True)
class BlockPlan:
    """How to group one block's rows and, from the second pass on, the solution to evaluate on them."""

    pilot_w: Floats  # the sample's model, which assigns each aggregated row its group
    pilot_b: float
    band_width: float  # the first pass keeps the rows within this distance of the pilot's margin
    band_fraction: float  # the expected fraction of all rows in that band
    center: Floats
    w: Floats | None = None
    b: float = 0.0
    zone_tolerance: float = 0.0
    group_beta: Floats = field(default_factory=lambda: np.zeros(GROUP_COUNT))  # per unit of cost
    kept_indices: Indices = field(default_factory=lambda: np.empty(0, np.intp))
    kept_beta: Floats = field(default_factory=lambda: np.empty(0))

    def compute_pilot_residuals(self, block: RowBlock) -> Floats:
        return compute_residuals(block.terms, block.rows.dot(self.pilot_w), self.pilot_b)

    def evaluate_block(self, block: RowBlock) -> tuple["BlockReport", Floats, Floats]:
        return _aggregate_block(block, self)

    def expand_beta(self, block: RowBlock, groups: Array | None = None) -> Floats:
        """Distribute the reduced problem's β over the block's rows."""
        terms = block.terms
        if groups is None:
            groups = _assign_groups(terms, self.compute_pilot_residuals(block))
        beta: Floats = np.clip(self.group_beta[groups] * terms.cost, terms.lower_bound, terms.upper_bound)
        beta[self.kept_indices] = self.kept_beta
        return beta


class TransferredRows(NamedTuple):
    """Rows that are sent to the client. Each bound of a hinge's box is 0 or ±C_i, so a flag encodes it."""

    rows: Rows
    target: Floats
    cost: Floats
    may_be_negative: Array
    may_be_positive: Array

    @classmethod
    def from_block(cls, block: RowBlock, indices: Indices) -> "TransferredRows":
        terms = block.terms.take(indices)
        return cls(
            block.rows.take(indices), terms.target, terms.cost, terms.lower_bound < 0, terms.upper_bound > 0
        )

    def to_terms(self, template: QPTerms) -> QPTerms:
        lower_bound = np.where(self.may_be_negative, -self.cost, 0.0)
        upper_bound = np.where(self.may_be_positive, self.cost, 0.0)
        return template._replace(
            target=self.target, lower_bound=lower_bound, upper_bound=upper_bound, cost=self.cost
        )


class GroupSums(NamedTuple):
    """Sums over the aggregated rows of each group."""

    rows: Floats  # Σ C_i (x_i − center), groups by features
    terms: Floats  # the sums of C_i t_i, the lower bounds, the upper bounds and C_i, each by group


@dataclass(frozen=True)
class BlockReport:
    """A block's part of the certificate, the rows that it adds, and the sums of those still aggregated."""

    loss_sum: float
    gain_sum: float  # the dual objective's sum over rows
    row_gap: float  # see `compute_row_gap`
    dual_weights: Floats  # Σβ(x − center)
    added_indices: Indices
    added_rows: TransferredRows
    group_sums: GroupSums


def _aggregate_block(block: RowBlock, plan: BlockPlan) -> tuple[BlockReport, Floats, Floats]:
    """Return the report, and each row's β and score under the plan's solution, which stay on the worker."""
    rows, terms = block
    centered = rows.subtract_center(plan.center)
    pilot_residuals = plan.compute_pilot_residuals(block)
    groups = _assign_groups(terms, pilot_residuals)
    distance = compute_margin_distance(terms, pilot_residuals)
    is_aggregated = terms.cost > 0
    is_aggregated[plan.kept_indices] = False
    if plan.w is None:
        beta = scores = np.empty(0)
        loss = gain = row_gap = 0.0
        dual_weights = np.zeros(rows.d)
        added = _select_band_rows(plan, is_aggregated, distance)
    else:
        beta = plan.expand_beta(block, groups)
        scores = rows.dot(plan.w, plan.b)
        residuals = terms.target - scores
        loss = compute_total_loss(terms, residuals)
        gain = compute_separable_dual(terms, beta)
        row_gap = compute_row_gap(terms, beta, residuals)
        dual_weights = centered.combine_rows(beta)[:-1]
        has_crossed = _compute_sides(terms, residuals) != _compute_sides(terms, pilot_residuals)
        added = _select_crossed_rows(
            plan, is_aggregated, distance, has_crossed, compute_margin_distance(terms, residuals)
        )
    is_aggregated[added] = False
    cost = terms.cost * is_aggregated
    row_terms = (
        cost * terms.target,
        terms.lower_bound * is_aggregated,
        terms.upper_bound * is_aggregated,
        cost,
    )
    sums = GroupSums(
        rows=np.array([centered.combine_rows(cost * (groups == group))[:-1] for group in range(GROUP_COUNT)]),
        terms=np.array([np.bincount(groups, values, GROUP_COUNT) for values in row_terms]),
    )
    added_rows = TransferredRows.from_block(block, added)
    return BlockReport(loss, gain, row_gap, dual_weights, added, added_rows, sums), beta, scores


def _select_band_rows(plan: BlockPlan, is_aggregated: Array, distance: Floats) -> Indices:
    """Sorted data puts the whole band in a few blocks, so only rows tied at its boundary are subsampled."""
    is_within = is_aggregated & (distance < plan.band_width - TIE_TOLERANCE)
    tied = np.flatnonzero(is_aggregated & ~is_within & (distance <= plan.band_width + TIE_TOLERANCE))
    stride = 1 + len(tied) // (int(plan.band_fraction * len(is_aggregated)) + BASE_ADDED_ROWS)
    return np.union1d(np.flatnonzero(is_within), tied[::stride])


def _select_crossed_rows(
    plan: BlockPlan, is_aggregated: Array, distance: Floats, has_crossed: Array, new_distance: Floats
) -> Indices:
    """The aggregated rows that changed side, unless they would more than double the block's kept rows."""
    max_count = max(len(plan.kept_indices), int(plan.band_fraction * len(is_aggregated))) + BASE_ADDED_ROWS
    is_crossed = is_aggregated & has_crossed
    if np.count_nonzero(is_crossed) <= max_count:
        return np.flatnonzero(is_crossed)
    # Either rows tied on the margin share a centroid with a few outliers, which move it off the margin.
    outliers = _select_smallest(
        is_aggregated & ~has_crossed & (distance < NEAR_MARGIN_DISTANCE), -new_distance, max_count // 4
    )
    # Or the band was too narrow to constrain the model. Add the nearest crossed rows, and widen the band.
    nearest_crossed = _select_smallest(is_crossed, distance, max_count // 2)
    nearest = _select_smallest(is_aggregated, distance, max_count // 2 - len(outliers))
    return np.unique(np.concatenate([outliers, nearest_crossed, nearest]))


def _select_smallest(mask: Array, values: Floats, max_count: int) -> Indices:
    indices = np.flatnonzero(mask)
    return (
        indices
        if len(indices) <= max_count
        else indices[np.argpartition(values[indices], max_count)[:max_count]]
    )
