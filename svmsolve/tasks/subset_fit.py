"""Extends a fit on a subset of the rows to all of them. The other rows have β = 0, and add only their loss.

results/decisions.py defines *tables*.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from svmsolve.certificate.bounds import certify_iterate
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.matrix.rows import Rows
from svmsolve.compute.threads import get_max_threads, limit_threads
from svmsolve.engine.reporting import SolveInfo
from svmsolve.problem.losses import compute_row_losses
from svmsolve.results.decisions import get_positive_table
from svmsolve.results.fit_result import Extension, FitResult
from svmsolve.results.least_margins import split_into_chunks
from svmsolve.results.model import Model
from svmsolve.results.scorers import KernelScorer
from svmsolve.solvers.smo.decomposition import allocate_greedily
from svmsolve.tasks.datasets import AnyDataset, ClassDataset
from svmsolve.tasks.multiclass import ClassProblemSet
from svmsolve.tasks.problem_set import ProblemSet, SingleProblemSet


@dataclass(frozen=True, eq=False)
class SubsetFit[Fit: FitResult]:
    fit: Fit
    subset: AnyDataset  # the data of `fit`
    indices: Indices  # its rows in `data`, ascending
    data: AnyDataset

    @cached_property
    def model(self) -> Model:
        """The fit's model, with its support vectors numbered as in `data`."""
        model = replace(self.fit.model, n_features=self.data.rows.d)
        if not isinstance(model.scorer, KernelScorer):
            return model
        return replace(model, scorer=replace(model.scorer, support=self.indices[model.scorer.support]))

    def extend_fit(self, products: Floats, runs: dict[int, SolveInfo]) -> Fit:
        """The fit on all rows, given their table of `products`. `runs` is by problem."""
        primal = self.fit.get_values("primal") + self.sum_added_losses(products)
        dual = self.fit.get_values("dual") if self.fit.form.has_C else self._bound_nu_duals(products)
        extended = self.fit.extend_rows(self._create_extension(products, primal, dual, runs))
        return extended.with_votes(self.data.rows, is_deferred=True)

    def defer_extension(self, run: SolveInfo) -> Fit:
        """The fit on all rows. With a kernel, the other rows are scored when a result first needs them."""
        runs = dict.fromkeys(range(len(self.model.scorer.b)), run)
        if not isinstance(self.model.scorer, KernelScorer) or self.model.scorer.vectors is None:
            return self.extend_fit(self._compute_products(), runs)
        rows = self.data.rows  # copied, since the caller may modify X in the meantime
        snapshot = replace(self, data=replace(self.data, rows=rows.take(np.arange(rows.n))))
        thread_count = get_max_threads()

        @cache
        def compute_extension() -> Fit:
            with limit_threads(thread_count):
                return snapshot.extend_fit(snapshot._compute_products(), runs)

        products = np.broadcast_to(0.0, (rows.n, self.fit.layout.coef.shape[1]))
        extension = self._create_extension(products, *self._get_prior_bounds(), runs)
        return self.fit.extend_rows(extension).defer_certificate(compute_extension)

    def report_subset(self, run: SolveInfo) -> Fit:
        """The fit with per-row results for the subset only, and the bounds that hold without a pass."""
        runs = dict.fromkeys(range(len(self.model.scorer.b)), run)
        subset = self.subset
        rows = np.arange(subset.rows.n)
        bounds = self._get_prior_bounds()
        return self.fit.extend_rows(
            Extension(self.model, rows, subset.labels, subset.weights, None, self.fit.products, *bounds, runs)
        )

    def _get_prior_bounds(self) -> tuple[Floats, Floats]:
        """The subset's β is feasible for all rows, unless ν gives its sum a lower bound."""
        dual = self.fit.get_values("dual")
        infinite = np.full(len(dual), math.inf)
        return infinite, dual if self.fit.form.has_C else -infinite

    def _create_extension(
        self, products: Floats, primal: Floats, dual: Floats, runs: dict[int, SolveInfo]
    ) -> Extension:
        data = self.data
        return Extension(
            self.model, self.indices, data.labels, data.weights, data.index, products, primal, dual, runs
        )

    def _compute_products(self) -> Floats:
        rows = self.data.rows
        products = np.empty((rows.n, self.fit.layout.coef.shape[1]))
        products[self.indices] = self.fit.products
        others = np.delete(np.arange(rows.n), self.indices)
        products[others] = compute_product_table(self.model, rows, others, self.data.labels[others])
        return products

    def sum_added_losses(self, products: Floats) -> Floats:
        """For each problem, the primal objective on all rows minus that on the subset."""
        weights = self.data.weights.copy()
        weights[self.indices] -= self.subset.weights
        labels = self.data.labels
        totals = np.zeros(len(self.model.scorer.b))
        for rows in split_into_chunks(np.flatnonzero(weights), products.shape[1]):
            problems = self.model.get_problem_table(labels[rows])
            losses = weights[rows, None] * self._compute_losses(labels[rows], problems, products[rows])
            totals += np.bincount(problems.ravel(), losses.ravel(), len(totals))
        return np.asarray(np.where(totals != 0, self.fit.form.C, 0.0) * totals)  # C may be infinite

    def _compute_losses(self, labels: Array, problems: Indices, products: Floats) -> Floats:
        """The table of each row's part of the primal at unit cost, with its share of the term in ν."""
        form = self.fit.form
        nu = form.nu or 0.0
        b = self.fit.get_values("b")[problems]
        scores = products + b
        margin_parameters = self.fit.get_values("margin_parameter")
        if isinstance(self.data, ClassDataset):
            is_positive = get_positive_table(self.model, labels)
            losses = form.loss.compute_values(np.where(is_positive, scores, -scores).ravel()).reshape(b.shape)
            if not self.data.has_global_class_weights:
                losses *= np.where(is_positive, self.data.class_factors[labels, None], 1.0)
            return (losses - nu) * margin_parameters[problems] if nu else losses  # a ν-SVC was divided by ρ
        if form.task == "one_class":
            return np.asarray(np.maximum(0, -scores) + nu * b)
        epsilon = float(margin_parameters[0]) if nu else form.epsilon or 0.0
        terms = form.loss.build_tube_terms(labels, 1.0, np.ones(len(labels)), epsilon, 1.0)
        return compute_row_losses(terms, labels - scores[:, 0])[:, None] + nu * epsilon

    def _bound_nu_duals(self, products: Floats) -> Floats:
        """The dual objectives of a ν-SVC or one-class SVM, if the rows with the least margins fill Σα."""
        data, form = self.data, self.fit.form
        problem_set: ProblemSet = (
            ClassProblemSet(data, form, self.model.scheme, 1, 0)
            if isinstance(data, ClassDataset)
            else SingleProblemSet(data, form, 1, 0)
        )
        gradient = -problem_set.to_entries(products)
        duals = np.zeros(problem_set.count)
        for index in np.flatnonzero(self.fit.get_values("dual")).tolist():  # a constant model's is 0
            task = problem_set.create_subproblem(index, data.weights).task
            beta = allocate_greedily(task.problem.sides, gradient[problem_set.get_entries(index)])
            certificate = certify_iterate(task.problem, task.problem.build_iterate(beta, 0.0))
            duals[index] = task.scale.unscale_certificate(certificate).dual
        return duals


def compute_product_table(model: Model, rows: Rows, indices: Indices, labels: Array) -> Floats:
    """The table of scores without b, for the rows in `indices`, which have these `labels`."""
    scorer = replace(model.scorer, b=np.zeros(len(model.scorer.b)))
    table = np.empty((len(indices), model.get_problem_table(labels[:0]).shape[1]))
    for chunk in split_into_chunks(
        np.arange(len(indices)), len(scorer.b) + rows.entry_count / max(1, rows.n)
    ):
        scores = scorer.compute_scores(rows.take(indices[chunk])).T
        if model.scheme == "ovo":
            scores = np.take_along_axis(scores, model.get_problem_table(labels[chunk]), axis=1)
        table[chunk] = scores
    return table
