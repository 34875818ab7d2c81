"""Converts an earlier fit to the start of a new one, whose rows, weights and parameters may differ.

Rows are matched by a hash of their values and their label. A matched row keeps its β and, with a kernel, its
score. results/decisions.py defines *tables*.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from svmsolve.certificate.bounds import KernelProducts, compute_kernel_products
from svmsolve.certificate.feasibility import SUM_ROUNDING
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.matrix.hashing import INCREMENT, fill_row_hashes
from svmsolve.compute.matrix.rows import Rows
from svmsolve.engine.warm_start import MAX_GROWTH, estimate_growth_factor, project_warm_start
from svmsolve.errors import InputError
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.problem.spec import ProblemSpec
from svmsolve.problem.validation import ItemRows
from svmsolve.results.decisions import Scheme
from svmsolve.results.fit_result import FitResult, SingleProblemFit
from svmsolve.results.model import Model
from svmsolve.results.scorers import KernelScorer
from svmsolve.results.solution import Solution
from svmsolve.results.summary import SolveSummary
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.datasets import AnyDataset, ClassDataset
from svmsolve.tasks.problem_set import ProblemSet, Subproblem
from svmsolve.tasks.subset_fit import compute_product_table
from svmsolve.tasks.task import Task

MIN_MATCHED_FRACTION = 0.5  # of the support vectors; fewer no longer represent the earlier model
MAX_ROW_GROWTH = 4  # beyond this, a cold start's own samples give a better start
MAX_GAMMA_CHANGE = 0.01  # relative, for the earlier scores to serve as estimates; "scale" changes by less
MIN_PRODUCT_RATIO = 1e-3  # of the products to b; subtracting b from the scores cancels smaller ones


@dataclass(frozen=True, eq=False)
class WarmStart:
    """A start for a problem set, in user units."""

    model: Model  # supplies each b, and each w of a linear model
    support: Indices  # rows of the new data
    coef: Floats  # their rows of the table of β
    get_products: Callable[[], Floats] | None = None  # the table of Kβ, for all the new rows
    has_exact_products: bool = True  # whether a certificate may update them; otherwise they are estimates
    is_from_optimum: bool = False  # whether the earlier fit had converged

    @classmethod
    def from_fit(cls, fit: FitResult, form: ProblemSpec, support: Indices) -> "WarmStart":
        """`support` has the new row of each of the fit's support vectors, or −1."""
        problems = fit.model.get_problem_table(fit.labels[fit.layout.support])
        coef = fit.layout.coef * _compute_growth_factors(fit, form)[problems]
        return cls(
            fit.model, support[support >= 0], coef[support >= 0], is_from_optimum=fit.has_certified_scores
        )

    def expand_beta(self, problem_set: ProblemSet) -> Floats:
        """β by entry, on the solvers' scale. It may be infeasible."""
        table = np.zeros((problem_set.data.rows.n, self.coef.shape[1]))
        table[self.support] = self.coef / problem_set.scale.unit
        return problem_set.to_entries(table)

    def add_to_settings(
        self,
        settings: Settings,
        problem_set: ProblemSet,
        index: int,
        subproblem: Subproblem[Task],
        beta: Floats,
    ) -> Settings:
        """The driver's settings for one problem, given its part of `expand_beta`."""
        problem = subproblem.task.get_problem(problem_set.form.C)
        center, unit = problem_set.scale
        scorer = self.model.scorer
        b = (float(scorer.b[index]) - center) / unit if problem.terms.has_intercept else 0.0
        if self.get_products is not None:
            cached = KernelProducts(beta, problem_set.take_cells(self.get_products(), index) / unit)
            beta = _restore_sums(problem, beta, problem.terms.target - cached.products)
            cached = KernelProducts(beta, compute_kernel_products(problem.data.gram, beta, cached))
            settings = replace(settings, start=Iterate(beta, None, b), estimated_products=cached)
            return replace(settings, cached_products=cached) if self.has_exact_products else settings
        if not problem.is_linear or isinstance(scorer, KernelScorer) or problem.has_nu:
            beta = _restore_sums(problem, beta, np.random.default_rng(0).random(len(beta)))
            return replace(settings, start=problem.build_iterate(beta, 0.0)._replace(b=b))
        beta = project_warm_start(problem.terms, beta)
        w = scorer.select_output(index).w[0] / unit
        return replace(
            settings, start=Iterate(beta, w if subproblem.columns is None else w[subproblem.columns], b)
        )


def find_warm_start(
    previous: FitResult | Model | None, data: AnyDataset, form: ProblemSpec, scheme: Scheme
) -> WarmStart | None:
    """None if `previous` is too different to help. A `Model` supplies only a linear model's w and b."""
    if previous is None:
        return None
    model = previous if isinstance(previous, Model) else previous.model
    has_same_classes = not isinstance(data, ClassDataset) or np.array_equal(model.classes, data.classes)
    has_w = not isinstance(model.scorer, KernelScorer) and form.kernel.name == "linear"
    if model.scheme != scheme or not has_same_classes or (has_w and model.n_features != data.rows.d):
        return None
    if not isinstance(previous, Model):
        support = previous.layout.support
        new_rows = _match_rows(previous, data)
        if np.count_nonzero(new_rows[support] >= 0) > MIN_MATCHED_FRACTION * len(support):
            return _add_products(
                WarmStart.from_fit(previous, form, new_rows[support]), previous, data, form, new_rows
            )
        # The values have changed, as by scaling, or have no hash. The rows may still correspond by position.
        if previous.row_count == data.rows.n and (
            form.task == "regression" or (previous.labels == data.labels).all()
        ):
            return WarmStart.from_fit(previous, form, support)
    empty_indices = np.empty(0, np.intp)
    return (
        WarmStart(model, empty_indices, np.empty(model.get_problem_table(empty_indices).shape))
        if has_w
        else None
    )


def validate_warm_start(previous: object, data: AnyDataset, form: ProblemSpec) -> SingleProblemFit | Model:
    """Check the `warm_start` argument of `solve`."""
    if not isinstance(previous, SolveSummary) or not hasattr(previous, "model"):
        raise InputError(f"warm_start must be an earlier solution, not {type(previous).__name__}")
    if previous.task != form.task:
        raise InputError(f"warm_start is for task={previous.task!r}, and this is {form.task!r}")
    if previous.form.kernel.name == form.kernel.name == "linear" and previous.n_features != data.rows.d:
        raise InputError(f"warm_start has {previous.n_features} features, and X has {data.rows.d}")
    model: Model = previous.model
    if not isinstance(previous, Solution):  # a linear solution with no per-row results in memory
        return model
    if previous.row_indices is not None and isinstance(model.scorer, KernelScorer):  # of one-vs-one
        support = np.searchsorted(previous.row_indices, model.scorer.support)
        previous = replace(previous, scorer=replace(model.scorer, support=support))
    return SingleProblemFit(previous)


def hash_rows(rows: Rows, indices: Indices | None = None) -> Array:
    """A hash for each row in `indices`, by default all, and 0 for the others."""
    if isinstance(rows, ItemRows):
        return np.array([zlib.crc32(repr(item).encode()) for item in rows.items], np.uint64)
    hashes = np.zeros(rows.n, np.uint64)
    fill_row_hashes(rows.data, np.arange(rows.n) if indices is None else indices, hashes)
    return hashes


def hash_training_rows(fit: FitResult, rows: Rows) -> Array | None:
    """The hashes that a later warm start needs. A row of a precomputed kernel changes with the other rows."""
    if fit.form.kernel.name == "precomputed":
        return None
    return hash_rows(rows, fit.layout.support if fit.form.kernel.name == "linear" else None)


def _match_rows(previous: FitResult, data: AnyDataset) -> Indices:
    """The new row of each earlier one, or −1. Among equal rows, support vectors are matched first."""
    support = previous.layout.support
    scorer = previous.model.scorer
    new_rows = np.full(previous.row_count, -1)
    if previous.row_hashes is not None:
        is_nonsupport = previous.row_hashes != 0
        is_nonsupport[support] = False
        old_rows = np.concatenate([support, np.flatnonzero(is_nonsupport)])
        hashes = previous.row_hashes[old_rows]
    elif isinstance(scorer, KernelScorer) and scorer.vectors is not None:
        old_rows, hashes = scorer.support, hash_rows(scorer.vectors)
    else:
        return new_rows
    if data.rows.n <= MAX_ROW_GROWTH * previous.row_count:
        keys = _add_labels(hashes, previous.labels[old_rows])
        new_rows[old_rows] = _match_keys(keys, _add_labels(hash_rows(data.rows), data.labels))
    return new_rows


def _add_labels(hashes: Array, labels: Array) -> Array:
    bits = labels.astype(np.float64).view(np.uint64)
    return np.asarray(hashes + (bits ^ (bits >> np.uint64(32))) * INCREMENT)


def _match_keys(keys: Array, candidates: Array) -> Indices:
    """The index in `candidates` of each key, or −1. Equal keys get distinct indices."""
    key_order = np.argsort(keys, kind="stable")
    candidate_order = np.argsort(candidates)
    keys, candidates = keys[key_order], candidates[candidate_order]
    positions = np.searchsorted(candidates, keys) + np.arange(len(keys)) - np.searchsorted(keys, keys)
    is_found = positions < np.searchsorted(candidates, keys, side="right")
    indices = np.full(len(keys), -1)
    indices[key_order[is_found]] = candidate_order[positions[is_found]]
    return indices


def _compute_growth_factors(fit: FitResult, form: ProblemSpec) -> Floats:
    """Each problem's factor on β."""
    if fit.form.has_margin_parameter and not form.has_C:  # a ν-SVC's solvers have the bounds of C = 1
        return fit.get_values("margin_parameter")
    norms_squared = fit.get_values("norm_squared")
    if form.C == fit.form.C:
        return np.ones(len(norms_squared))
    problems = fit.model.get_problem_table(fit.labels[fit.layout.support])
    l1_norms = np.bincount(problems.ravel(), abs(fit.layout.coef).ravel(), len(norms_squared))
    if form.task == "regression":  # ‖w‖² is in squared units of y
        l1_norms = l1_norms * fit.labels.std()
    pairs = zip(l1_norms, norms_squared, strict=True)
    return np.array([estimate_growth_factor(*pair, fit.form.C, form.C) for pair in pairs])


def _add_products(
    start: WarmStart, previous: FitResult, data: AnyDataset, form: ProblemSpec, new_rows: Indices
) -> WarmStart:
    """Reuse the matched rows' scores. Only the new rows and the removed vectors then need kernel values."""
    scorer = previous.model.scorer
    kernel = form.kernel
    if (
        not isinstance(scorer, KernelScorer)
        or previous.row_hashes is None
        or not previous.has_certified_scores
    ):
        return start
    old_kernel = replace(scorer.kernel, device=kernel.device)
    is_similar = abs(kernel.gamma - old_kernel.gamma) <= MAX_GAMMA_CHANGE * kernel.gamma
    if (
        not is_similar
        or replace(old_kernel, gamma=kernel.gamma) != kernel
        or previous.model.n_features != data.rows.d
    ):
        return start
    factors = _compute_growth_factors(previous, form)

    @cache  # only the driver reads them
    def compute_products() -> Floats:
        labels = data.labels
        old_rows = np.flatnonzero(new_rows >= 0)
        added = np.delete(np.arange(data.rows.n), new_rows[old_rows])
        products = np.empty((data.rows.n, previous.layout.coef.shape[1]))
        products[new_rows[old_rows]] = previous.products[old_rows]
        products[added] = compute_product_table(previous.model, data.rows, added, labels[added])
        removed = replace(
            previous.model, scorer=scorer.take_vectors(np.flatnonzero(new_rows[scorer.support] < 0))
        )
        if len(start.support) < len(scorer.support):
            products -= compute_product_table(removed, data.rows, np.arange(data.rows.n), labels)
        return np.asarray(products * factors[previous.model.get_problem_table(labels)])

    is_precise = abs(previous.products).max() >= MIN_PRODUCT_RATIO * abs(scorer.b).max()
    is_scaled_safely = not form.has_C or factors.max() <= MAX_GROWTH
    is_exact = old_kernel == kernel and kernel.has_formula and bool(is_precise and is_scaled_safely)
    return replace(start, get_products=compute_products, has_exact_products=is_exact)


def _restore_sums(problem: Problem, beta: Floats, gradient: Floats) -> Floats:
    """A feasible β that differs from `beta` in few rows, chosen in order of `gradient`.

    The projection would instead move many rows a little, and so make all of them free.
    """
    terms = problem.terms
    beta = np.clip(beta, terms.lower_bound, terms.upper_bound)
    for side in problem.sides or ((terms,) if terms.has_intercept else ()):
        values = np.clip(beta, side.lower_bound, side.upper_bound)
        deficit = side.total - values.sum()
        if abs(deficit) <= SUM_ROUNDING * abs(values).sum():
            continue
        rows = np.flatnonzero(values == beta)
        rows = rows[np.argsort(-np.sign(deficit) * gradient[rows])]
        bounds = (side.upper_bound if deficit > 0 else side.lower_bound)[rows]
        capacities = np.minimum(abs(bounds - beta[rows]), abs(deficit))
        moves = np.clip(abs(deficit) - (np.cumsum(capacities) - capacities), 0, capacities)
        beta[rows] += np.sign(deficit) * moves
    return project_warm_start(terms, beta)
