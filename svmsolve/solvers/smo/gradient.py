"""The two errors in SMO's gradient, and their correction: stale inactive rows, and float32 kernel values."""

import math
from collections.abc import Generator

import numpy as np

from svmsolve.compute.arrays import Floats, Indices
from svmsolve.compute.cuda.gram import DeviceGram
from svmsolve.compute.kernel.caches import MIN_GRAM_CACHE_COST, CachedGram
from svmsolve.compute.kernel.gram import Gram
from svmsolve.compute.matrix.sampling import sample_rows
from svmsolve.compute.threads import split_range
from svmsolve.problem.problem import Problem
from svmsolve.solvers.protocol import Interruptible
from svmsolve.solvers.smo.state import DualState

SLICE_WORK = 2e10  # multiply-adds, about 0.2 s

FLOAT32_RANGE = 1e6  # kernel values whose magnitude differs from 1 by a larger factor need float64
FLOAT32_EPSILON = 2.0**-23
MAX_FLOAT32_ERROR = 0.3  # in the gradient, as a fraction of the violation
FLOAT32_NOISE = 2e-6  # the estimated error in the gradient, per unit of ‖β‖
NOISE_SAMPLE_SIZE = 64  # free rows on which that error is measured


def multiply_in_slices(gram: Gram, coef: Floats, rows: Indices) -> Generator[None, object, Floats]:
    """Return (K coef)[rows]. Yield between slices, so that the driver can check the deadline."""
    support = np.flatnonzero(coef)
    product = np.empty(len(rows))
    for start, stop in split_range(len(rows), 1 + int(len(support) * len(rows) * gram.cost / SLICE_WORK)):
        if start:
            yield None
        product[start:stop] = gram.compute_product(support, coef[support], rows[start:stop])
    return product


class LazyGradient:
    """Defers the gradient update of each inactive row until it could become active.

    Row i's gradient is for the β in `snapshots[version[i]]`, and may be off by `drift[i]`. The drift assumes
    that an inactive row's gradient changes no more than any active row's. That is a heuristic, not a bound.
    If it fails, the certificate detects it, and SMO continues from the certificate's scores.
    """

    def __init__(self, state: DualState) -> None:
        """Every row's gradient in `state` must be up to date."""
        self._state = state
        self._snapshots = [state.beta.copy()]
        self._version = np.zeros(len(state.rows), np.intp)
        self.drift = np.zeros(len(state.rows))

    def record_iteration(self, updated_rows: Indices, max_change: float) -> None:
        """Record that β has changed, and that only the gradient of `updated_rows` reflects that."""
        self._snapshots.append(self._state.beta.copy())
        self._version[updated_rows] = len(self._snapshots) - 1
        self.drift += max_change
        self.drift[updated_rows] = 0

    def reconstruct_gradient(self, gram: Gram, b: float, shrinking_threshold: float) -> Interruptible:
        """Update each row whose violation may now exceed −`shrinking_threshold`."""
        state = self._state
        latest_version = len(self._snapshots) - 1
        if latest_version == 0:
            return
        may_be_active = state.compute_row_violations(b) + self.drift > -shrinking_threshold
        stale_rows = np.flatnonzero((self._version < latest_version) & may_be_active)
        stale_versions = np.flatnonzero(np.bincount(self._version[stale_rows]))
        for version in stale_versions:
            rows = stale_rows[self._version[stale_rows] == version]
            beta_change = state.beta - self._snapshots[version]
            state.gradient[rows] -= yield from multiply_in_slices(gram, beta_change, rows)
        self._version[stale_rows] = latest_version
        self.drift[stale_rows] = 0


class MixedPrecision:
    """`gram` is the kernel matrix in use: float32, until its error proves too large."""

    def __init__(self, problem: Problem, cache_bytes: float) -> None:
        self._problem = problem
        self._cache_bytes = cache_bytes
        self.exact_gram = problem.data.gram
        self._set_gram(self.exact_gram.to_float32() if _supports_float32(problem) else self.exact_gram)
        self._corrected_beta = np.zeros(problem.n)  # β and the violation at the last float64 gradient
        self._corrected_violation = math.inf

    def _set_gram(self, gram: Gram) -> None:
        self._is_float32 = gram is not self.exact_gram
        should_cache = gram.cost >= MIN_GRAM_CACHE_COST and not isinstance(gram, DeviceGram)
        self.gram = CachedGram(gram, self._problem.n, self._cache_bytes) if should_cache else gram

    def disable_float32(self) -> None:
        if self._is_float32:
            self._set_gram(self.exact_gram)

    def needs_correction(self, beta: Floats, active: DualState, target: float) -> bool:
        """Whether the float32 error in the gradient of `active` is too large to reach `target`."""
        if not self._is_float32:
            return False
        change = beta - self._corrected_beta
        if not FLOAT32_NOISE * self._problem.data.kernel_scale * math.sqrt(change @ change) > target:
            return False
        # The error is often a tenth of that estimate, and is expensive to correct, so test a sample first.
        free = np.flatnonzero(active.free_mask)
        if len(free) <= NOISE_SAMPLE_SIZE:
            return True
        sample = active.take_subset(sample_rows(free, NOISE_SAMPLE_SIZE / len(free)))
        support = np.flatnonzero(beta)
        products = self.exact_gram.compute_product(support, beta[support], sample.rows)
        gradient = sample.terms.target - products - sample.terms.compute_ridge() * sample.beta
        return bool(abs(gradient - sample.gradient).max() > MAX_FLOAT32_ERROR * target)

    def replace_gradient(self, beta: Floats, state: DualState, gradient: Floats) -> None:
        """Give `state` this float64 gradient. Disable float32 permanently if its error was too large."""
        error = abs(state.gradient - gradient)[state.free_mask].max(initial=0)
        if error > MAX_FLOAT32_ERROR * min(self._corrected_violation, 1):
            self.disable_float32()
        state.gradient = gradient
        self._corrected_beta = beta.copy()
        self._corrected_violation, _ = state.find_max_violation()


def _supports_float32(problem: Problem) -> bool:
    """A ridge that float32 would round away may be all that keeps β finite."""
    kernel_scale = problem.data.kernel_scale
    terms = problem.terms
    loses_ridge = 0 < terms.smoothing_width / terms.cost.max() < FLOAT32_EPSILON * kernel_scale
    return 1 / FLOAT32_RANGE < kernel_scale < FLOAT32_RANGE and not loses_ridge
