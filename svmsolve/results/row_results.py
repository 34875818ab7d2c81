"""The scores, slack, dual variables and zones of the training rows, for each task."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np

from svmsolve.certificate.rounding import MARGIN_TOLERANCE
from svmsolve.certificate.zones import (
    AnyZone,
    OneClassZone,
    TubeZone,
    Zone,
    assign_margin_zones,
    assign_one_class_zones,
    assign_tube_zones,
)
from svmsolve.compute.arrays import Array, Floats, Indices, RowIndex

if TYPE_CHECKING:
    import pandas as pd


def build_zone_names(zones: Array, zone_type: type[AnyZone] = Zone) -> "pd.Categorical":
    """A frame's `zone_name` column, ordered by zone number."""
    import pandas as pd

    codes = np.searchsorted(list(zone_type), zones)
    return pd.Categorical.from_codes(codes, [zone.label for zone in zone_type], ordered=True)


@dataclass(frozen=True, eq=False, repr=False)
class RowResults(ABC):
    COLUMNS: ClassVar[tuple[str, ...]]  # of the data frame, before `zone_name`
    ZONES: ClassVar[type[AnyZone]]

    zone_tolerance: float
    beta: Floats
    scores: Floats

    @cached_property
    def alpha(self) -> Floats:
        return abs(self.beta)

    @cached_property
    def support(self) -> Indices:
        return np.flatnonzero(self.beta)

    @cached_property
    def slack(self) -> Floats:
        """ξ: each row's violation of the margin, the tube or the boundary."""
        return np.maximum(0, self._compute_violations())

    @cached_property
    def zones(self) -> Array:
        return self._compute_zones()

    @property
    def labels(self) -> Array:
        """Each row's code or target, or 0 for one-class."""
        return np.zeros(len(self.beta))

    def replace_rows(self, beta: Floats, scores: Floats, labels: Array) -> Self:
        return replace(self, beta=beta, scores=scores)

    def __repr__(self) -> str:
        return f"<{', '.join(self.COLUMNS)} of {len(self.beta):,} rows>"

    def compute_clean_slack(self) -> Floats:
        """ξ, with values within rounding error set to 0."""
        rounding = np.minimum(self.zone_tolerance, MARGIN_TOLERANCE * np.maximum(1, abs(self.scores)))
        return np.where(self.slack > rounding, self.slack, 0.0)

    def compute_multipliers(self) -> Floats:
        """α, which is negative where β has an infeasible sign."""
        return self.beta

    def compute_surplus(self) -> Floats:
        """The surplus, at ξ = 0, of the margin constraint that each row's α belongs to."""
        return -self._compute_violations()

    def to_frame(self, index: RowIndex | Indices | range | None) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(
            {**self.to_columns(), "zone_name": build_zone_names(self.zones, self.ZONES)}, index
        )

    def to_columns(self) -> dict[str, Array]:
        return dict(zip(self.COLUMNS, self._list_columns(), strict=True))

    @abstractmethod
    def _compute_violations(self) -> Floats: ...

    @abstractmethod
    def _compute_zones(self) -> Array: ...

    @abstractmethod
    def _list_columns(self) -> tuple[Array, ...]: ...


@dataclass(frozen=True, eq=False, repr=False)
class ClassRows(RowResults):
    COLUMNS = ("label", "score", "margin", "slack", "alpha", "zone")
    ZONES = Zone

    classes: Array
    positive: Array  # whether each row has the second class

    @property
    def labels(self) -> Array:
        return self.positive.view(np.int8)

    def replace_rows(self, beta: Floats, scores: Floats, labels: Array) -> Self:
        return replace(self, beta=beta, scores=scores, positive=labels > 0)

    @cached_property
    def margins(self) -> Floats:
        return np.where(self.positive, self.scores, -self.scores)

    def compute_multipliers(self) -> Floats:
        return np.where(self.positive, self.beta, -self.beta) + 0.0  # turns −0 into 0

    def _compute_violations(self) -> Floats:
        return 1 - self.margins

    def _compute_zones(self) -> Array:
        return assign_margin_zones(self.margins, self.positive, self.zone_tolerance)

    def _list_columns(self) -> tuple[Array, ...]:
        labels = self.classes[self.positive.astype(np.intp)]
        return labels, self.scores, self.margins, self.compute_clean_slack(), self.alpha, self.zones


@dataclass(frozen=True, eq=False, repr=False)
class TubeRows(RowResults):
    COLUMNS = ("target", "score", "residual", "slack", "beta", "zone")
    ZONES = TubeZone

    targets: Floats
    epsilon: float

    @property
    def labels(self) -> Array:
        return self.targets

    def replace_rows(self, beta: Floats, scores: Floats, labels: Array) -> Self:
        return replace(self, beta=beta, scores=scores, targets=labels)

    @cached_property
    def residuals(self) -> Floats:
        return self.targets - self.scores

    def compute_multipliers(self) -> Floats:
        """α for the upper constraint, or α* for the lower. At most one of them is positive."""
        return self.alpha

    def compute_surplus(self) -> Floats:
        sides = np.sign(np.where(self.beta == 0, self.residuals, self.beta))
        return np.asarray(self.epsilon - sides * self.residuals)

    def _compute_violations(self) -> Floats:
        return abs(self.residuals) - self.epsilon

    def _compute_zones(self) -> Array:
        return assign_tube_zones(self.residuals, self.epsilon, self.zone_tolerance)

    def _list_columns(self) -> tuple[Array, ...]:
        return self.targets, self.scores, self.residuals, self.compute_clean_slack(), self.beta, self.zones


@dataclass(frozen=True, eq=False, repr=False)
class OneClassRows(RowResults):
    COLUMNS = ("score", "slack", "alpha", "zone")
    ZONES = OneClassZone

    def _compute_violations(self) -> Floats:
        return -self.scores

    def _compute_zones(self) -> Array:
        return assign_one_class_zones(self.scores, self.zone_tolerance)

    def _list_columns(self) -> tuple[Array, ...]:
        return self.scores, self.compute_clean_slack(), self.alpha, self.zones


def build_unfitted_rows(
    tolerance: float, scores: Floats, targets: Floats | None, epsilon: float | None
) -> RowResults:
    """For arbitrary rows, so β = 0. The task is one-class if `epsilon` is None, and otherwise regression."""
    zero_beta = np.zeros(len(scores))
    if epsilon is None:
        return OneClassRows(tolerance, zero_beta, scores)
    assert targets is not None
    return TubeRows(tolerance, zero_beta, scores, targets, epsilon)


class KKTShifts(NamedTuple):
    """The terms that the multipliers of user-added constraints add to the KKT conditions."""

    mu: Floats | float = 0.0
    margin: Floats | float = 0.0  # added to the surplus of each row's margin constraint
    beta_sum: float = 0.0  # added to the required Σβ
    alpha_sum: float = 0.0  # added to the required Σα of a ν model
    alpha: Floats | float = 0.0  # added to |β|, where a regression row has both α > 0 and α* > 0
