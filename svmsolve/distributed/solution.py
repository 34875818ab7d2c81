"""The linear solutions of problems given as Dask collections."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn

import dask
import dask.array as da
import numpy as np

from svmsolve.compute.arrays import Floats, Matrix
from svmsolve.distributed.partitions import Partition, PartitionedData
from svmsolve.errors import UnsupportedError
from svmsolve.results.least_margins import compute_least_margins
from svmsolve.results.model import Model
from svmsolve.results.row_results import RowResults
from svmsolve.results.scorers import LinearScorer
from svmsolve.results.summary import SolveSummary

if TYPE_CHECKING:
    from svmsolve.results.explanation import Explanation


def _make_row_property(name: str) -> cached_property[Any]:
    """Return a property that concatenates the attribute `name` of each partition's results, lazily."""

    def build_array(fit: "LazySolution") -> Any:
        if not hasattr(fit.empty_results, name):
            raise AttributeError(f"a solution for task={fit.task!r} has no {name}; use scores or slack")
        dtype = getattr(fit.empty_results, name).dtype
        pairs = zip(fit.partition_results, fit.partition_sizes, strict=True)
        return da.concatenate([da.from_delayed(getattr(results, name), (n,), dtype) for results, n in pairs])

    return cached_property(build_array)


@dataclass(frozen=True, eq=False, repr=False)
class LazySolution(SolveSummary):
    """A linear SVM, certified on all rows. Per-row results are Dask arrays, which take a pass to compute."""

    model: Model
    partition_results: list[Any]  # one delayed `RowResults` per partition
    partition_sizes: list[int]
    empty_results: RowResults  # has the attributes and dtypes of `partition_results`

    beta = _make_row_property("beta")
    alpha = _make_row_property("alpha")
    scores = _make_row_property("scores")
    slack = _make_row_property("slack")
    zones = _make_row_property("zones")
    margins = _make_row_property("margins")
    positive = _make_row_property("positive")
    targets = _make_row_property("targets")
    residuals = _make_row_property("residuals")

    @property
    def w(self) -> Floats:
        assert isinstance(self.model.scorer, LinearScorer)
        w: Floats = self.model.scorer.w[0]
        return w

    @property
    def b(self) -> float:
        return float(self.model.scorer.b[0])

    @property
    def columns(self) -> tuple[str, ...] | None:
        return self.model.columns

    @cached_property
    def support(self) -> Any:
        return da.flatnonzero(self.alpha)

    def decision_function(self, X: Matrix) -> Any:
        """Return f(x), which is positive for `classes[1]`, or the regression prediction. Lazy if X is."""
        return self.model.decision_function(X)

    def predict(self, X: Matrix) -> Any:
        return self.model.predict(X)

    def explain(self, x: Any) -> "Explanation":
        """Return the features that contribute most to the prediction for one in-memory row."""
        return self.model.explain(x)

    def kkt(self) -> NoReturn:
        raise UnsupportedError(
            "kkt() requires X in memory; for Dask input, use to_frame() to get alpha, slack and margin"
        )

    def to_frame(self) -> Any:
        """Return a Dask data frame of the per-row results, indexed by row number."""
        offsets = np.cumsum([0, *self.partition_sizes[:-1]]).tolist()
        frames = list(map(dask.delayed(_build_frame), self.partition_results, offsets))
        return _concatenate_frames(frames, self.empty_results.to_frame(None))


@dataclass(frozen=True, eq=False)
class LazyFit:
    """A linear model of one or more problems."""

    model: Model
    solutions: list[LazySolution]
    data: PartitionedData
    partition_sizes: list[int]

    @property
    def row_count(self) -> int:
        return sum(self.partition_sizes)

    def to_frame(self) -> Any:
        """Return an estimator's training frame as a Dask data frame, indexed by row number."""
        model = self.model
        if model.task != "classification":
            return self.solutions[0].to_frame()
        tolerances = np.array([fit.zone_tolerance for fit in self.solutions])
        offsets = np.cumsum([0, *self.partition_sizes[:-1]]).tolist()
        functions = [partial(_build_margin_frame, model, tolerances, offset) for offset in offsets]
        empty = compute_least_margins(model, np.empty((0, model.n_features)), model.classes[:0])
        return _concatenate_frames(self.data.build_tasks(functions), empty.to_frame())


def _concatenate_frames(frames: list[Any], empty_frame: Any) -> Any:
    import dask.dataframe as dd

    return dd.from_delayed(frames, empty_frame, verify_meta=False)


def _build_frame(results: RowResults, offset: int) -> Any:
    return results.to_frame(range(offset, offset + len(results.scores)))


def _build_margin_frame(model: Model, tolerances: Floats, offset: int, partition: Partition) -> Any:
    margins = compute_least_margins(model, partition.rows.to_matrix(), partition.y, tolerances)
    return replace(margins, index=range(offset, offset + partition.rows.n)).to_frame()
