"""Fits growing samples under a time limit, and returns the model of the last one that finishes.

An unfinished solve on all rows predicts far worse than a finished one on a sample. Each sample's time
predicts the next size, and the fit moves on to all rows once they are predicted to fit. All problems of a
multiclass fit get the same sample, so they share the time in proportion to their cost.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from svmsolve.compute.arrays import Indices
from svmsolve.compute.kernel.tiles import estimate_value_cost
from svmsolve.engine.aggregation.reduction import sample_strata
from svmsolve.engine.reporting import SolveInfo
from svmsolve.engine.warm_start import supports_warm_start
from svmsolve.errors import InputError
from svmsolve.problem.kernels import ITEM_COST
from svmsolve.problem.spec import ProblemSpec
from svmsolve.problem.validation import ItemRows
from svmsolve.results.decisions import Scheme
from svmsolve.results.fit_result import FitResult
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.datasets import AnyDataset, ClassDataset
from svmsolve.tasks.subset_fit import SubsetFit
from svmsolve.tasks.warm_start import MAX_ROW_GROWTH, WarmStart

# A pessimistic estimate of a fit's time, before any has been measured.
KERNEL_OVERHEAD = 500  # multiply-adds for each pair of rows, besides its kernel value
LINEAR_ENTRY_WORK = 3000  # multiply-adds for each entry of X
WORK_PER_SECOND = 1e10
# The time grows with at most about these powers of the row count.
KERNEL_EXPONENT = 2.0
LINEAR_EXPONENT = 1.1
LINEAR_SCORING_FRACTION = 0.01  # of the estimate, reserved to score all rows; a kernel model defers that

FIRST_SAMPLE_SECONDS = 0.05  # by that estimate
GRACE_SECONDS = 0.25  # past the deadline, so that a sample that takes longer than predicted is not lost
GRACE_FRACTION = 0.05  # of the limit, if that is more
TIME_GROWTH = 8  # from one sample to the next, so the earlier ones add a seventh to the time of the last
WARM_START_SAVING = 0.5  # of the last sample's time, in that of the next
MIN_SIZE_GROWTH = 1.1  # a smaller step would not improve the model measurably
MIN_CLASS_ROWS = 8  # in a sample
SAMPLE_TOL = 1e-2  # a smaller gap does not change the held-out error of a sample's model
MAX_USABLE_GAP = 0.2  # of an interrupted fit; with a larger one, the previous sample's model is better

type FitFunction[Fit] = Callable[[AnyDataset, Settings, WarmStart | None], Fit]


def fit_within_limit[Fit: FitResult](
    fit_data: FitFunction[Fit],
    data: AnyDataset,
    form: ProblemSpec,
    scheme: Scheme,
    settings: Settings,
    start: WarmStart | None,
) -> Fit:
    """Call `fit_data` on all rows, or on as many as the deadline allows. `start` is for all rows."""
    has_limit = -GRACE_SECONDS < settings.remaining_seconds < math.inf
    # A start from an optimum is a better model than any sample's.
    if not has_limit or not supports_warm_start(settings) or (start is not None and start.is_from_optimum):
        return fit_data(data, settings, start)
    start_time = time.perf_counter()
    is_linear = form.kernel.name == "linear"
    exponent = LINEAR_EXPONENT if is_linear else KERNEL_EXPONENT
    max_seconds = _estimate_seconds(data, form, scheme)
    if max_seconds < max(settings.remaining_seconds, TIME_GROWTH * FIRST_SAMPLE_SECONDS):
        return fit_data(data, settings, start)
    fraction = (FIRST_SAMPLE_SECONDS / max_seconds) ** (1 / exponent)
    grace_seconds = max(GRACE_SECONDS, GRACE_FRACTION * settings.remaining_seconds)
    deadline = settings.deadline - (LINEAR_SCORING_FRACTION * max_seconds if is_linear else 0.0)
    sample_settings = replace(
        settings,
        tol=max(settings.tol, SAMPLE_TOL),
        should_polish=False,
        keeps_row_hashes=False,
        progress=False,
    )
    last_fit: SubsetFit[Fit] | None = None
    while fraction < 1:
        sample_time = time.perf_counter()
        indices = _draw_sample(data, fraction)
        fraction = max(fraction, len(indices) / np.count_nonzero(data.weights))  # small classes add rows
        sample = _take_sample(data, form, indices)
        timed_settings = replace(sample_settings, deadline=max(deadline, sample_time) + grace_seconds)
        try:
            fit = fit_data(sample, timed_settings, _create_sample_start(last_fit, indices))
        except InputError:  # such as a ν that only this sample cannot reach; otherwise all rows raise it too
            break
        if any(run.limit_nu for run in fit.list_runs()):  # its objectives are those of another problem
            break
        if last_fit is not None and not _is_usable(fit):
            return _build_result(last_fit, settings, start_time)
        is_first = last_fit is None  # whose time may be mostly that of loading code
        last_fit = SubsetFit(fit, sample, indices, data)
        now = time.perf_counter()
        if (now - sample_time) / fraction**exponent <= deadline - now:
            break
        growth = _choose_time_growth(max(0.0, deadline - now) / (now - sample_time))
        if growth ** (1 / exponent) < MIN_SIZE_GROWTH:
            if not is_first or settings.remaining_seconds <= 0:
                return _build_result(last_fit, settings, start_time)
            growth = TIME_GROWTH
        fraction *= growth ** (1 / exponent)
    fit = fit_data(data, settings, start or _create_sample_start(last_fit, np.arange(data.rows.n)))
    return fit if last_fit is None or _is_usable(fit) else _build_result(last_fit, settings, start_time)


def _choose_time_growth(max_growth: float) -> float:
    """The time to plan for the next sample, over that of the last. `max_growth` would use all the time."""
    growth = max_growth + WARM_START_SAVING
    return growth if growth <= 2 * TIME_GROWTH else min(TIME_GROWTH, growth / TIME_GROWTH)


def _estimate_seconds(data: AnyDataset, form: ProblemSpec, scheme: Scheme) -> float:
    rows = data.rows
    class_count = len(data.classes) if isinstance(data, ClassDataset) else 2
    problems_per_row = class_count if scheme == "ovr" else class_count - 1
    if form.kernel.name == "linear":
        return problems_per_row * (rows.entry_count + rows.n) * LINEAR_ENTRY_WORK / WORK_PER_SECOND
    value_cost = ITEM_COST if isinstance(rows, ItemRows) else estimate_value_cost(rows)
    pair_count = rows.n**2 * (min(2, problems_per_row) if scheme == "ovo" else problems_per_row)
    is_precomputed = form.kernel.name == "precomputed"
    return pair_count * (KERNEL_OVERHEAD + (0 if is_precomputed else value_cost)) / WORK_PER_SECOND


def _draw_sample(data: AnyDataset, fraction: float) -> Indices:
    """A larger `fraction` gives a superset. Each class is represented."""
    strata = data.codes if isinstance(data, ClassDataset) else np.zeros(data.rows.n, np.int8)
    return np.sort(
        np.concatenate([rows for _, rows in sample_strata(strata, data.weights, fraction, MIN_CLASS_ROWS)])
    )


def _take_sample(data: AnyDataset, form: ProblemSpec, indices: Indices) -> AnyDataset:
    rows = data.rows.take(indices)
    sample = data.take_subset(
        indices, rows.take_columns(indices) if form.kernel.name == "precomputed" else rows
    )
    if form.has_C:
        return sample
    # The scale of a ν-SVC or one-class model grows with the total weight, so the sample gets all of it.
    weights = np.ones(len(indices)) if sample.sample_weight is None else sample.sample_weight
    return replace(sample, sample_weight=weights * (data.weights.sum() / sample.weights.sum()))


def _create_sample_start[Fit: FitResult](
    previous: SubsetFit[Fit] | None, indices: Indices
) -> WarmStart | None:
    """The start for the rows in `indices`. A ν problem's β changes with the row count, so it has none."""
    if previous is None or previous.fit.form.nu is not None:
        return None
    if len(indices) > MAX_ROW_GROWTH * len(previous.indices):
        return None
    fit = previous.fit
    return WarmStart.from_fit(fit, fit.form, np.searchsorted(indices, previous.indices[fit.layout.support]))


def _is_usable(fit: FitResult) -> bool:
    return all(run.status != "time_limit" or run.history[-1].gap <= MAX_USABLE_GAP for run in fit.list_runs())


def _build_result[Fit: FitResult](last_fit: SubsetFit[Fit], settings: Settings, start_time: float) -> Fit:
    sample_size = len(last_fit.indices)
    solver = next((run.solver for run in last_fit.fit.list_runs()), "smo")
    run = replace(
        SolveInfo.from_gap("time_limit", solver, settings.tol, 1.0, time.perf_counter() - start_time),
        sample_size=sample_size,
        timeout_reason=f"time_limit was reached, so the model is fitted to a sample of {sample_size:,} "
        f"of the {last_fit.data.rows.n:,} rows; raise time_limit to use more",
    )
    return last_fit.report_subset(run) if settings.reports_sample else last_fit.defer_extension(run)
