"""Probability calibration of a fitted classifier: one sigmoid per problem, fitted to out-of-fold scores.

A fold is the whole data set with zero weight on its test rows, so the folds share kernel values.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.bounds import KernelProducts, compute_kernel_products
from svmsolve.certificate.feasibility import to_feasible
from svmsolve.compute.arrays import Floats, Indices
from svmsolve.engine.batch.state import PackedProblems
from svmsolve.engine.reporting import ProgressCounter
from svmsolve.engine.warm_start import supports_warm_start
from svmsolve.model_selection.platt import CalibrationData, Moments, fit_sigmoids
from svmsolve.problem.problem import Iterate
from svmsolve.results.fit_result import ClassifierFit
from svmsolve.results.scorers import LinearScorer
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.binary import BinaryTask
from svmsolve.tasks.datasets import ClassDataset
from svmsolve.tasks.job import FitJob, ResultIndex
from svmsolve.tasks.multiclass import ClassProblemSet
from svmsolve.tasks.problem_set import Subproblem
from svmsolve.tasks.stages import run_jobs
from svmsolve.tasks.task import Task

FOLD_COUNT = 5  # as in LIBSVM and CalibratedClassifierCV
NO_FOLD = -1  # marks a row that is never a test row
# Duplicate rows share a fold, to avoid leakage. From this mean multiplicity on, the features are discrete
# and new rows will be duplicates too, so duplicates are assigned independently.
MIN_DISCRETE_MULTIPLICITY = 5


def calibrate_classifier(fitted: ClassifierFit, data: ClassDataset, settings: Settings) -> ClassifierFit:
    """Return `fitted`, a fit of `data`, with sigmoids added to its model."""
    problem_set = _FittedProblemSet(fitted, data, settings.cache_bytes)
    folds, frequencies = assign_folds(data, FOLD_COUNT)
    train_weights = data.weights * (folds != np.arange(FOLD_COUNT)[:, None])
    with ProgressCounter(settings.progress, FOLD_COUNT * problem_set.count, "calibration solves") as progress:
        job_settings = replace(settings, progress=False, should_polish=False)
        job = _CalibrationJob(
            problem_set, train_weights, [problem_set.form.C], job_settings, progress.add_completed
        )
        run_jobs([job])
    calibration_data = CalibrationData(
        scores=job.compute_out_of_fold_scores(folds),
        is_positive=data.codes[problem_set.rows] == problem_set.pairs.positive.repeat(problem_set.sizes),
        frequencies=frequencies[problem_set.rows],
    )
    problems_per_class = (
        max(1, len(data.classes) - len(data.absent_indices) - 1) if problem_set.scheme == "ovo" else 1
    )
    sigmoids = fit_sigmoids(problem_set.starts, calibration_data, problems_per_class)
    failures = tuple(run for _, run in job.list_unconverged())
    return replace(fitted, model=replace(fitted.model, sigmoids=sigmoids), calibration_failures=failures)


class FoldAssignment(NamedTuple):
    folds: Indices  # each row's test fold, or NO_FOLD
    frequencies: Floats  # each row's weight, scaled so that the median row with its duplicates counts as 1


def assign_folds(data: ClassDataset, fold_count: int) -> FoldAssignment:
    """Assign each class's rows to folds round-robin, in an order that depends only on their values.

    Every fold keeps some training rows of each class.
    """
    weighted_indices = np.flatnonzero(data.weights)
    hashes = data.rows.dot(np.random.default_rng(0).normal(size=data.rows.d))  # equal for equal rows
    order = weighted_indices[np.lexsort((data.codes[weighted_indices], hashes[weighted_indices]))]
    codes = data.codes[order]
    is_group_start = np.append(True, np.diff(hashes[order]) != 0)
    if len(order) >= MIN_DISCRETE_MULTIPLICITY * np.count_nonzero(is_group_start):
        is_group_start[:] = True
    group_indices = np.cumsum(is_group_start) - 1
    group_ranks = np.argsort(np.argsort(codes[is_group_start], kind="stable"))

    folds = np.full(data.rows.n, NO_FOLD)
    folds[order] = group_ranks[group_indices] % fold_count
    is_class_in_fold = np.zeros((len(data.classes), fold_count), bool)
    is_class_in_fold[codes, folds[order]] = True
    is_in_one_fold = is_class_in_fold.sum(axis=1) == 1
    folds[is_in_one_fold[data.codes]] = NO_FOLD

    # Class weights are excluded: they move the boundary, but do not change the class priors.
    weights = np.zeros(data.rows.n)
    weights[weighted_indices] = 1.0 if data.sample_weight is None else data.sample_weight[weighted_indices]
    median_weight = np.median(np.bincount(group_indices, weights[order]))
    return FoldAssignment(folds, weights / median_weight)


class _FittedProblemSet(ClassProblemSet):
    """The problems of a fit, with its β and kernel products by entry.

    A ν problem becomes the C-SVC with the same solution, since that ν may have no solution on a fold.
    """

    def __init__(self, fitted: ClassifierFit, data: ClassDataset, cache_bytes: float) -> None:
        super().__init__(data, replace(fitted.form, nu=None), fitted.model.scheme, FOLD_COUNT, cache_bytes)
        self.fitted = fitted
        rhos = fitted.results["margin_parameter"]
        self._implied_Cs = 1 / np.where(rhos > 0, rhos, 1.0)  # 1 for a C-SVC, whose spec holds C
        table = np.zeros(fitted.products.shape)
        table[fitted.layout.support] = fitted.layout.coef
        self.beta = self.to_entries(table)
        self.products = self.to_entries(fitted.products)

    def pack_problems(self) -> PackedProblems:
        packed = super().pack_problems()
        costs = packed.terms.cost * self._implied_Cs.repeat(self.sizes)
        return packed._replace(terms=self.form.loss.build_margin_terms(packed.terms.target, 1.0, costs))

    def create_subproblem(self, problem: int, weights: Floats) -> Subproblem[BinaryTask]:
        return super().create_subproblem(problem, self._implied_Cs[problem] * weights)


class _CalibrationJob(FitJob):
    """Warm-starts the folds that reach the driver unstarted from the solution on all rows."""

    problem_set: _FittedProblemSet

    def add_warm_start(
        self, index: ResultIndex, subproblem: Subproblem[Task], settings: Settings
    ) -> Settings:
        if not supports_warm_start(settings):
            return settings
        problem_set = self.problem_set
        entries = problem_set.get_entries(index.problem)
        solution = KernelProducts(problem_set.beta[entries], problem_set.products[entries])
        b = float(problem_set.fitted.results["b"][index.problem])
        beta = to_feasible(subproblem.task.problem.terms, solution.beta)
        if not problem_set.is_linear:
            cached_products = KernelProducts(
                beta, compute_kernel_products(subproblem.task.data.gram, beta, solution)
            )
            return replace(settings, start=Iterate(beta, None, b), cached_products=cached_products)
        scorer = problem_set.fitted.model.scorer.select_output(index.problem)
        assert isinstance(scorer, LinearScorer)
        w = scorer.w[0] if subproblem.columns is None else scorer.w[0, subproblem.columns]
        return replace(settings, start=Iterate(beta, w, b))

    def compute_out_of_fold_scores(self, folds: Indices) -> Floats:
        """Score each entry with the model of its test fold, or with the full model if it has none.

        Between folds, b can vary by more than the scores do, and a rare class can make w almost 0. So each
        fold's scores are rescaled to the full model's mean and standard deviation on its training rows.
        """
        problem_set = self.problem_set
        full_scores = problem_set.products + problem_set.fitted.results["b"].repeat(problem_set.sizes)
        scores: Floats = full_scores.copy()
        entry_folds = folds[problem_set.rows]
        entry_problems = np.arange(problem_set.count).repeat(problem_set.sizes)
        for fold, products in enumerate(self.results.products[:, 0]):
            weights = self.weights[fold, problem_set.rows]
            test_entries = np.flatnonzero(entry_folds == fold)
            problems = entry_problems[test_entries]
            full_moments = Moments.from_scores(problem_set.starts, full_scores, weights)
            fold_moments = Moments.from_scores(problem_set.starts, products, weights)
            z_scores = fold_moments.standardize_scores(products[test_entries], problems)
            scores[test_entries] = full_moments.means[problems] + full_moments.stds[problems] * z_scores
        return scores
