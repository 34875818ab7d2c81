"""Each labeled row's minimum margin over its binary problems, and the resulting zone.

decisions.py defines *codes* and *tables*.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from svmsolve.certificate.rounding import MARGIN_TOLERANCE
from svmsolve.certificate.zones import AnyZone, Zone, count_zones
from svmsolve.compute.arrays import Array, Floats, Indices, Matrix, RowIndex
from svmsolve.errors import InputError, UnsupportedError
from svmsolve.results.decisions import compute_margin_table, find_rivals
from svmsolve.results.model import Model
from svmsolve.results.row_results import build_zone_names

if TYPE_CHECKING:
    import pandas as pd

MAX_CHUNK_ENTRIES = 250_000  # limits the size of temporary copies of rows and tables


class ScoredChunk(NamedTuple):
    scores: Floats  # these rows of the score table
    predicted_codes: Array


@dataclass(frozen=True, eq=False, repr=False)
class LeastMargins:
    """Each row's minimum margin, its zone, and the other class against which that margin is smallest.

    Zone 1 is outside every margin, and zone 4 is exactly the rows that `predict` misclassifies. So a row that
    loses one problem but is predicted correctly is in zone 3, with a negative margin.
    """

    classes: Array
    codes: Array  # of each row's label
    predicted_codes: Array
    rival_codes: Array
    margins: Floats
    zones: Array
    index: RowIndex | range | None = None  # of the input data

    @property
    def labels(self) -> Array:
        return np.asarray(self.classes[self.codes])

    @property
    def predicted(self) -> Array:
        return np.asarray(self.classes[self.predicted_codes])

    @property
    def rivals(self) -> Array:
        return np.asarray(self.classes[self.rival_codes])

    @property
    def zone_counts(self) -> dict[AnyZone, int]:
        return count_zones(self.zones)

    def to_columns(self) -> dict[str, Array]:
        return {
            "label": self.labels,
            "predicted": self.predicted,
            "margin": self.margins,
            "zone": self.zones,
            "rival": self.rivals,
        }

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        frame = pd.DataFrame(self.to_columns(), self.index)
        frame.insert(frame.columns.get_loc("zone") + 1, "zone_name", build_zone_names(self.zones))
        return frame

    def __repr__(self) -> str:
        zones = ", ".join(f"{count:,} {zone.label}" for zone, count in self.zone_counts.items())
        return f"Least margins of {len(self.codes):,} rows in {len(self.classes):,} classes: {zones}"


def compute_least_margins(
    model: Model,
    X: Matrix,
    labels: ArrayLike,
    tolerance: float | Floats = MARGIN_TOLERANCE,
    index: RowIndex | None = None,
) -> LeastMargins:
    """For any labeled rows. `tolerance` is the half-width of zone 2, as a scalar or per problem."""
    if model.task != "classification":
        raise UnsupportedError(f"least_margins applies to classification only, not task={model.task!r}")
    rows = model.validate_rows(X)
    codes = _encode_known_labels(model, np.asarray(labels), rows.n)
    problems = model.pairing.problems

    def score_chunk(indices: Indices) -> ScoredChunk:
        scores = model.scorer.compute_scores(rows.take(indices)).T
        return ScoredChunk(
            np.take_along_axis(scores, problems[codes[indices]], axis=1), model.predict_codes(scores)
        )

    entries_per_row = len(model.scorer.b) + rows.entry_count / max(1, rows.n)
    return collect_least_margins(model, codes, score_chunk, tolerance, index, entries_per_row)


def collect_least_margins(
    model: Model,
    codes: Array,
    score_chunk: Callable[[Indices], ScoredChunk],
    tolerance: float | Floats,
    index: RowIndex | None,
    entries_per_row: float,
) -> LeastMargins:
    """`score_chunk` takes row indices, and needs memory for `entries_per_row` numbers per row."""
    n = len(codes)
    predicted_codes = np.empty(n, codes.dtype)
    rivals = np.empty(n, codes.dtype)
    min_margins = np.empty(n)
    zones = np.empty(n, np.int8)
    problems = model.pairing.problems
    tolerances = np.broadcast_to(tolerance, len(model.scorer.b))
    for indices in split_into_chunks(np.arange(n), entries_per_row):
        true_codes = codes[indices]
        chunk = score_chunk(indices)
        margins = compute_margin_table(model, true_codes, chunk.scores)
        predicted_codes[indices] = chunk.predicted_codes
        rivals[indices] = find_rivals(model, true_codes, margins)
        min_margins[indices] = margins.min(axis=1)
        zones[indices] = _assign_zones(
            margins, tolerances[problems[true_codes]], chunk.predicted_codes != true_codes
        )
    return LeastMargins(model.classes, codes, predicted_codes, rivals, min_margins, zones, index)


def split_into_chunks(rows: Indices, entries_per_row: float) -> list[Indices]:
    """Split row indices into consecutive chunks. There is at least one, which may be empty."""
    size = max(1, int(MAX_CHUNK_ENTRIES / max(1, entries_per_row)))
    return np.split(rows, np.arange(size, len(rows), size))


def _assign_zones(margins: Floats, tolerances: Floats, is_misclassified: Array) -> Array:
    """Each row's worst zone, using each problem's own tolerance."""
    is_inside = (margins < 1 - tolerances).any(axis=1)
    is_on_margin = (margins <= 1 + tolerances).any(axis=1)
    zones = [Zone.MISCLASSIFIED, Zone.INSIDE, Zone.ON_MARGIN]
    return np.select([is_misclassified, is_inside, is_on_margin], zones, Zone.OUTSIDE)


def _encode_known_labels(model: Model, labels: Array, n: int) -> Indices:
    if labels.shape != (n,):
        raise InputError(f"y must hold one label for each of the {n} rows of X, not shape {labels.shape}")
    try:
        distinct, inverse = np.unique(labels, return_inverse=True)
    except TypeError:
        raise InputError("y has missing labels, or mixes text and numbers; use one type") from None
    codes = np.array([model.encode_label(label) for label in distinct.tolist()], np.intp)
    return codes[inverse]
