"""Random orders of the rows in which neighbours are close in feature space."""

import math
import threading
from typing import Any

import numpy as np

from svmsolve.compute.cuda.runtime import DeviceArray, Runtime
from svmsolve.compute.threads import split_range

ORDER_COUNT = 8
MAX_FEATURES = 64  # wider rows are first projected at random
LEAF_SIZE = 256  # a quarter of a working set
DIRECTION_SAMPLE_SIZE = 64  # rows of a node, from which its principal direction is estimated


class SimilarityRanks:
    """Each row's rank in each order. They are computed on first use, once for all problems on these rows."""

    def __init__(self, runtime: Runtime, features: DeviceArray, max_bytes: int) -> None:
        self._runtime = runtime
        self._features = features
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._ranks: DeviceArray | None = None

    def get_ranks(self) -> DeviceArray:
        """Orders by rows. Call it inside `runtime.activate()`."""
        with self._lock:
            if self._ranks is None:
                self._ranks = self._compute_ranks()
                self._runtime.synchronize()
            return self._ranks

    def _compute_ranks(self) -> DeviceArray:
        xp = self._runtime.xp
        random = np.random.default_rng(0)
        points = self._features
        if points.shape[1] > MAX_FEATURES:
            points = points @ self._runtime.to_device(random.normal(size=(points.shape[1], MAX_FEATURES)))
        ranks = xp.empty((ORDER_COUNT, len(points)), np.int32)
        for start, stop in split_range(
            ORDER_COUNT, math.ceil(2 * ORDER_COUNT * points.nbytes / self._max_bytes)
        ):
            ranks[start:stop] = _build_trees(xp, points, stop - start, random).argsort(axis=1)[
                :, : len(points)
            ]
        return ranks


def _build_trees(xp: Any, points: DeviceArray, tree_count: int, random: np.random.Generator) -> DeviceArray:
    """The leaves of trees that split each node at the median of an approximate principal direction.

    The nodes of a level have equal sizes, so indices from `len(points)` on repeat the first rows.
    """
    depth = max(0, math.ceil(math.log2(len(points) / LEAF_SIZE)))
    nodes = xp.tile(xp.arange(math.ceil(len(points) / 2**depth) * 2**depth), (tree_count, 1))
    for _ in range(depth):
        node_points = points[nodes % len(points)]
        sample = node_points[:, :: nodes.shape[1] // DIRECTION_SAMPLE_SIZE]
        sample = sample - sample.mean(axis=1, keepdims=True)
        # One power iteration from a random row leaves the direction random enough to vary the trees.
        start_rows = sample[
            xp.arange(len(nodes)), xp.asarray(random.integers(DIRECTION_SAMPLE_SIZE, size=len(nodes)))
        ]
        scores = sample @ start_rows[:, :, None]
        directions = sample.transpose(0, 2, 1) @ scores
        order = (node_points @ directions)[:, :, 0].argsort(axis=1)
        nodes = xp.take_along_axis(nodes, order, axis=1).reshape(2 * len(nodes), -1)
    return nodes.reshape(tree_count, -1)
