"""Cross-validation over a parameter grid, with warm starts along C and kernel values shared between folds.

A fold is the whole data set with zero weight on its test rows. A *variant* is one combination of all the
searched parameters except C.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.bounds import Certificate
from svmsolve.compute.arrays import Floats, Indices
from svmsolve.compute.kernel.gram import VALUES_PER_PART
from svmsolve.compute.matrix.rows import Rows
from svmsolve.compute.parallel import Part, parallel_loop
from svmsolve.compute.threads import choose_part_count, split_range
from svmsolve.engine.monitor import GRACE_SECONDS
from svmsolve.engine.reporting import ProgressCounter, SolveInfo, warn_worst_failure
from svmsolve.errors import ConvergenceWarning, InputError
from svmsolve.problem.spec import ProblemSpec
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.datasets import ClassDataset, NumericDataset
from svmsolve.tasks.job import FitJob, ResultIndex, create_timeout_run
from svmsolve.tasks.problem_set import ProblemSet, Subproblem
from svmsolve.tasks.stages import run_jobs
from svmsolve.tasks.task import Task

MAX_POLISH_ROWS = 200  # on so few rows, one near the boundary changes the ranking, and polishing is cheap
MAX_CHUNK_VALUES = 4_000_000  # scores or kernel values in memory at a time: 32 MB

type ProblemSetFactory = Callable[[ProblemSpec, int], ProblemSet]  # (spec, solves per problem), on all rows
type Scorer = Callable[[Floats, Indices], Mapping[str, float]]  # (decision values, test rows) to metrics


class Fold(NamedTuple):
    train_indices: Indices
    test_indices: Indices


@dataclass(frozen=True)
class GridResults:
    """Arrays of shape (Cs, variants, folds)."""

    scores: dict[str, Floats]  # by metric
    fit_times: Floats  # problems are solved together, so each gets an equal share of the elapsed time
    score_times: Floats
    gaps: Floats

    @classmethod
    def allocate(cls, C_count: int, variant_count: int, fold_count: int) -> "GridResults":
        return cls({}, *np.zeros((3, C_count, variant_count, fold_count)))

    def record_scores(
        self, index: tuple[int | slice, int, int | slice], scores: Mapping[str, float | Floats]
    ) -> None:
        for metric, value in scores.items():
            if metric not in self.scores:
                self.scores[metric] = np.full(self.gaps.shape, np.nan)
            self.scores[metric][index] = value


class _FoldGroup(NamedTuple):
    """Folds of one variant that have the same kernel. One job solves them at every C."""

    variant: int
    spec: ProblemSpec
    folds: list[int]


def cross_validate[Data: (ClassDataset, NumericDataset)](
    data: Data,
    create_problem_set: ProblemSetFactory,
    spec_factories: Sequence[Callable[[Data], ProblemSpec]],
    Cs: Sequence[float],
    folds: Sequence[Fold],
    create_scorer: Callable[[Data, ProblemSpec], Scorer],
    settings: Settings,
    category: type[ConvergenceWarning] = ConvergenceWarning,
) -> GridResults:
    """Solve and score every combination of C, variant and fold.

    `spec_factories` has one function per variant. It takes a fold's training data, as gamma="scale" needs.
    `create_scorer` takes a model's training data and spec.
    """
    first_set = create_problem_set(spec_factories[0](data), 1)  # every variant has the same problem sizes
    grid = GridResults.allocate(len(Cs), len(spec_factories), len(folds))
    C_order = np.argsort(Cs, kind="stable")
    train_data = [_select_training_rows(data, fold.train_indices) for fold in folds]
    job_settings = replace(settings, progress=False, should_polish=data.rows.n <= MAX_POLISH_ROWS)
    unconverged: list[SolveInfo] = []
    progress = ProgressCounter(settings.progress, grid.gaps.size * first_set.count, "solves")

    def create_job(group: _FoldGroup) -> ValidationJob:
        problem_set = create_problem_set(group.spec, len(Cs) * len(group.folds))
        weights = np.array([train_data[fold].weights for fold in group.folds])
        test_indices = [folds[fold].test_indices for fold in group.folds]
        sorted_Cs = [Cs[c] for c in C_order]
        return ValidationJob(
            problem_set, weights, sorted_Cs, test_indices, job_settings, progress.add_completed
        )

    def compute_decisions(job: ValidationJob, weighting: int, fold: int) -> Floats:
        """Return shape (Cs, test rows), or (Cs, test rows, classes) for multiclass."""
        chunks = [job.compute_decisions(scores, train_data[fold]) for _, scores in job.iter_scores(weighting)]
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks, axis=1)

    def evaluate_groups(groups: list[_FoldGroup]) -> None:
        start_time = time.perf_counter()
        jobs = [create_job(group) for group in groups]
        run_jobs(jobs)
        fit_time = (time.perf_counter() - start_time) / sum(len(Cs) * len(group.folds) for group in groups)
        for group, job in zip(groups, jobs, strict=True):
            failures = job.list_unconverged()
            gaps = job.results.records["gap"].max(axis=2)
            for weighting, fold in enumerate(group.folds):
                grid.fit_times[:, group.variant, fold] = fit_time
                # One-vs-one must still compute its test scores, which can take as long as its solves.
                if first_set.scheme == "ovo" and settings.remaining_seconds < -GRACE_SECONDS:
                    skip_fold(group, fold)
                    continue
                unconverged.extend(info for index, info in failures if index.weighting == weighting)
                grid.gaps[C_order, group.variant, fold] = gaps[weighting]
                start_time = time.perf_counter()
                decisions = compute_decisions(job, weighting, fold)
                for c, decision in zip(C_order, decisions, strict=True):
                    scorer = create_scorer(train_data[fold], replace(group.spec, C=Cs[c]))
                    grid.record_scores((c, group.variant, fold), scorer(decision, folds[fold].test_indices))
                grid.score_times[:, group.variant, fold] = (time.perf_counter() - start_time) / len(Cs)

    constant_scores: dict[int, Mapping[str, float]] = {}  # by fold

    def skip_fold(group: _FoldGroup, fold: int) -> None:
        """Score the model whose decision values are all 0, since the deadline has passed."""
        test_indices = folds[fold].test_indices
        if fold not in constant_scores:
            zeros = np.zeros((first_set.count, len(test_indices)))
            decision = first_set.compute_decision(zeros, train_data[fold])
            constant_scores[fold] = create_scorer(train_data[fold], group.spec)(decision, test_indices)
        grid.record_scores((slice(None), group.variant, fold), constant_scores[fold])
        grid.gaps[:, group.variant, fold] = 1.0
        unconverged.extend([create_timeout_run(settings.tol)] * len(Cs) * first_set.count)

    entries_per_fold = len(Cs) * len(first_set.rows)
    # If one job's problems can occupy the threads, each job is scored before the next starts. Little scoring
    # is then left at a deadline.
    batch_bytes = 0 if first_set.count >= len(spec_factories) > 1 else settings.cache_bytes
    with progress:
        for groups in _batch_fold_groups(train_data, spec_factories, entries_per_fold, batch_bytes):
            if settings.remaining_seconds <= 0:
                for group in groups:
                    for fold in group.folds:
                        skip_fold(group, fold)
            else:  # longest job first, to balance the threads. A larger gamma takes longer
                evaluate_groups(sorted(groups, key=lambda group: -group.spec.kernel.gamma))
    warn_worst_failure(unconverged, "cross-validation solves", category, data.columns)
    return grid


def _select_training_rows[Data: (ClassDataset, NumericDataset)](data: Data, train_indices: Indices) -> Data:
    """Return `data` with each row's weight multiplied by its count in `train_indices`."""
    if not len(train_indices):
        raise InputError("a fold of cv has no training rows; check the splits")
    if isinstance(data, ClassDataset) and np.ptp(data.codes[train_indices]) == 0:
        raise InputError("a fold of cv trains on fewer than two classes; use stratified folds or fewer folds")
    weights = np.bincount(train_indices, minlength=data.rows.n).astype(np.float64)
    if data.sample_weight is not None:
        weights *= data.sample_weight
    if not weights.any():
        raise InputError("sample_weight is zero on all training rows of a fold; change cv or sample_weight")
    return replace(data, sample_weight=weights)


def _batch_fold_groups[Data: (ClassDataset, NumericDataset)](
    train_data: Sequence[Data],
    spec_factories: Sequence[Callable[[Data], ProblemSpec]],
    entries_per_fold: int,
    cache_bytes: float,
) -> Iterator[list[_FoldGroup]]:
    """Yield as many groups at a time as fit in `cache_bytes`, so that the threads share a long queue."""
    matrix_bytes = 8 * train_data[0].rows.n ** 2
    batch: list[_FoldGroup] = []
    batch_bytes = 0
    for variant, create_spec in enumerate(spec_factories):
        folds_by_spec: dict[ProblemSpec, list[int]] = {}
        for fold, data in enumerate(train_data):
            folds_by_spec.setdefault(create_spec(data), []).append(fold)
        for spec, folds in folds_by_spec.items():
            for start, stop in split_range(len(folds), 1 + len(folds) * entries_per_fold // MAX_CHUNK_VALUES):
                group_bytes = 16 * (stop - start) * entries_per_fold
                if matrix_bytes <= cache_bytes:
                    group_bytes += matrix_bytes
                if batch and batch_bytes + group_bytes > cache_bytes:
                    yield batch
                    batch = []
                    batch_bytes = 0
                batch.append(_FoldGroup(variant, spec, folds[start:stop]))
                batch_bytes += group_bytes
    yield batch


class ValidationJob(FitJob):
    """A job that also scores the test rows of each weighting."""

    def __init__(
        self,
        problem_set: ProblemSet,
        weights: Floats,
        Cs: Sequence[float],
        test_indices: Sequence[Indices],
        settings: Settings,
        report: Callable[[int], None] = lambda solve_count: None,
    ) -> None:
        super().__init__(problem_set, weights, Cs, settings, report)
        self._test_indices = test_indices
        self._linear_scores: dict[ResultIndex, Floats] = {}

    @cached_property
    def _test_rows(self) -> list[Rows]:
        return [self.problem_set.data.rows.take(indices) for indices in self._test_indices]

    def accept_solution(
        self, index: ResultIndex, subproblem: Subproblem[Task], certificate: Certificate
    ) -> Certificate:
        """Score the test rows of all classes with a linear one-vs-one problem while its w is in memory."""
        if self.problem_set.scheme == "ovo" and certificate.w is not None:
            rows = self._test_rows[index.weighting]
            self._linear_scores[index] = rows.dot(
                subproblem.expand_weights(certificate.w, rows.d), certificate.b
            )
        return certificate

    def iter_scores(self, weighting: int) -> Iterator[tuple[slice, Floats]]:
        """Yield slices of the weighting's test rows, each with scores of shape (problems, Cs, rows)."""
        problem_set = self.problem_set
        test_indices = self._test_indices[weighting]
        b = self.results.records["b"][weighting]
        if problem_set.scheme != "ovo":  # every problem has all rows, so their products are already computed
            products = self.results.products[weighting].reshape(len(b), problem_set.count, -1)
            yield slice(None), (products[:, :, test_indices] + b[:, :, None]).swapaxes(0, 1)
            return
        beta = self.results.beta[weighting]
        linear_scores = {
            index: values for index, values in self._linear_scores.items() if index.weighting == weighting
        }
        kernel_rows = np.zeros(problem_set.data.rows.n, np.intp)  # each support vector's row in K
        if len(linear_scores) < b.size:
            kernel_rows[problem_set.rows[beta.any(axis=0)]] = 1
        support = np.flatnonzero(kernel_rows)
        kernel_rows[support] = np.arange(len(support))
        chunk_count = 1 + len(test_indices) * max(b.size, len(support)) // MAX_CHUNK_VALUES
        for start, stop in split_range(len(test_indices), chunk_count):
            scores = np.empty((problem_set.count, len(b), stop - start))
            scores[:] = b.T[:, :, None]
            if len(support):
                gram = self.get_stored_gram() or problem_set.prepared.gram
                K = gram.compute_block(support, test_indices[start:stop])
                part_count = choose_part_count(beta.size * K.shape[1], VALUES_PER_PART)
                arguments = problem_set.starts, kernel_rows[problem_set.rows], beta, K, scores
                _add_products(problem_set.count, min(part_count, problem_set.count), *arguments)
            for index, values in linear_scores.items():
                scores[index.problem, index.c] = values[start:stop]
            yield slice(start, stop), scores

    def compute_decisions(self, scores: Floats, train_data: ClassDataset | NumericDataset) -> Floats:
        """Convert a chunk of `iter_scores` to decision values: (Cs, rows), or (Cs, rows, classes)."""
        decision = self.problem_set.compute_decision(scores.reshape(len(scores), -1), train_data)
        return decision.reshape(*scores.shape[1:], *decision.shape[1:])


@parallel_loop
def _add_products(
    problems: Part, starts: Indices, kernel_rows: Indices, beta: Floats, K: Floats, scores: Floats
) -> None:
    for problem in range(problems.start, problems.stop):
        for entry in range(starts[problem], starts[problem + 1]):
            for c in range(len(beta)):
                factor = beta[c, entry]
                if factor != 0:
                    values = K[kernel_rows[entry]]
                    total = scores[problem, c]
                    for i in range(len(total)):
                        total[i] += factor * values[i]
