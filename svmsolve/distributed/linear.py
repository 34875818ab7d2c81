"""Linear models on Dask: row aggregation for the hinge, and Newton's method for a smooth loss.

Every pass serves all the problems that have not converged.
"""

from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from svmsolve.certificate.bounds import Certificate
from svmsolve.certificate.zones import ZONES, Zone
from svmsolve.compute.arrays import Array
from svmsolve.distributed.newton import NewtonReport, PassNewton
from svmsolve.distributed.partitions import Partition
from svmsolve.distributed.passes import PassRunner
from svmsolve.distributed.problem_setup import (
    ClassOptions,
    MergedSample,
    ProblemSetup,
    merge_samples,
    sample_partition,
)
from svmsolve.distributed.solution import LazyFit, LazySolution
from svmsolve.engine.aggregation.reduction import Aggregation, PassResult, RowPlan, create_problem
from svmsolve.engine.driver import Evaluation
from svmsolve.engine.reporting import SolveInfo
from svmsolve.engine.solve import solve_problem
from svmsolve.problem.problem import Problem
from svmsolve.problem.spec import ProblemSpec
from svmsolve.results.decisions import get_single_scheme
from svmsolve.results.model import Model
from svmsolve.results.row_results import RowResults
from svmsolve.results.scorers import LinearScorer
from svmsolve.results.summary import RowCounts
from svmsolve.solvers.protocol import Settings
from svmsolve.tasks.diagnostics import SAMPLE_ROWS, warn_if_underfitted


class _ProblemReport(NamedTuple):
    """What one or more consecutive partitions return for one problem."""

    reports: list[Any]  # for its solver
    counts: Array  # partitions by columns: the support vectors, and then the rows of each zone


class LinearPassSolver:
    def __init__(
        self, runner: PassRunner, form: ProblemSpec, options: ClassOptions, settings: Settings
    ) -> None:
        self._runner = runner
        self._form = form
        self._settings = settings
        samples = runner.run_first_pass(partial(sample_partition, form.task, len(runner.data)))
        self._setup, sample = merge_samples(list(samples.values()), form, options)
        self._best: dict[int, tuple[PassResult, Array]] = {}  # by problem, with its report's counts
        self._solvers = {
            problem: self._create_solver(problem, sample) for problem in range(self._setup.problem_count)
        }
        indices = np.arange(0, sample.rows.n, 1 + sample.rows.n // SAMPLE_ROWS)
        self._diagnostic_sample = sample.rows.take(indices), sample.labels[indices]

    def _create_solver(self, problem: int, sample: MergedSample) -> Aggregation | PassNewton:
        pilot = create_problem(self._setup.build_block(problem, sample.rows, sample.labels, sample.weights))
        block_count = len(self._runner.data)
        if self._form.loss.smoothing_width:
            return PassNewton(pilot, block_count, self._solve_on_client, self._settings)
        multiplicities = sample.multiplicities[self._setup.select_members(problem, sample.labels)]
        return Aggregation(pilot, multiplicities, block_count, self._solve_on_client, self._settings)

    def _solve_on_client(self, problem: Problem, settings: Settings) -> tuple[Certificate, SolveInfo]:
        # The first outer iteration always runs, so it ignores the deadline in order to certify a good model.
        deadline = settings.deadline if self._best else np.inf
        return solve_problem(problem, replace(settings, max_iter=None, deadline=deadline))

    def generate_evaluations(self) -> Generator[Evaluation, Any]:
        """Yield the bounds of the worst problem after each pass that certifies models."""
        while self._solvers:
            plans = {problem: solver.create_plans() for problem, solver in self._solvers.items()}
            functions = [
                partial(
                    _evaluate_partition, self._setup, {problem: plans[problem][index] for problem in plans}
                )
                for index in range(len(self._runner.data))
            ]
            # Aggregation's reports hold rows, which go straight to the client.
            combine = _merge_reports if self._form.loss.smoothing_width else None
            reports = _merge_reports(self._runner.run_pass(functions, combine))
            results = {problem: self._record_pass(problem, *reports[problem]) for problem in plans}
            if all(results.values()):
                worst = max(filter(None, results.values()), key=lambda result: result.bounds.stopping_gap)
                yield Evaluation(worst.info.solver, worst.bounds)

    def _record_pass(self, problem: int, reports: list[Any], counts: Array) -> PassResult | None:
        solver = self._solvers[problem]
        result = solver.evaluate_reports(reports)
        if result is not None:
            has_converged = result.bounds.stopping_gap <= self._settings.tol
            if (
                problem not in self._best
                or has_converged
                or result.bounds.primal < self._best[problem][0].bounds.primal
            ):
                self._best[problem] = result, counts
            if has_converged or solver.is_finished:
                del self._solvers[problem]
        return result

    def build_fit(self) -> LazyFit:
        setup, data = self._setup, self._runner.data
        solutions = [self._build_solution(problem) for problem in range(setup.problem_count)]
        scorer = LinearScorer(np.array([fit.w for fit in solutions]), np.array([fit.b for fit in solutions]))
        if self._form.task == "regression":
            rows, targets = self._diagnostic_sample
            warn_if_underfitted(solutions[0], targets, scorer.compute_scores(rows)[0])
        model = Model(setup.classes, scorer, data.feature_count, data.columns, setup.scheme)
        return LazyFit(model, solutions, self._runner.data, self._runner.partition_sizes)

    @property
    def class_weights(self) -> Array:
        return np.asarray(getattr(self._setup, "class_weights", ()))

    def _build_solution(self, problem: int) -> LazySolution:
        setup, data = self._setup, self._runner.data
        best, counts = self._best[problem]
        # The client's model, with its objectives on all rows.
        certificate = setup.scale.unscale_certificate(
            replace(best.certificate, primal=best.bounds.primal, dual=best.bounds.dual)
        )
        assert certificate.w is not None
        scorer = LinearScorer(certificate.w[None], np.array([certificate.b]))
        classes = setup.get_problem_classes(problem)
        run = self._runner.create_run(best.bounds, best.info)
        support_count, *zone_sizes = counts.sum(axis=0).tolist()
        return LazySolution(
            form=setup.form,
            classes=classes,
            n_rows=sum(zone_sizes),
            n_features=data.feature_count,
            primal=certificate.primal,
            dual=certificate.dual,
            norm_squared=certificate.norm_squared,
            exact=certificate.exact,
            degenerate=certificate.degenerate,
            doubt=None,
            zone_tolerance=setup.scale.unscale_tolerance(best.plans[0].zone_tolerance),
            run=run,
            stored_counts=RowCounts(
                dict(zip(ZONES[setup.form.task], zone_sizes, strict=True)), support_count
            ),
            model=Model(
                classes, scorer, data.feature_count, data.columns, get_single_scheme(setup.form.task)
            ),
            partition_results=data.build_tasks(
                [partial(_compute_results, setup, problem, plan) for plan in best.plans]
            ),
            partition_sizes=counts[:, 1:].sum(axis=1).tolist(),
            empty_results=setup.build_empty_results(problem),
        )


def _evaluate_partition(
    setup: ProblemSetup, plans: dict[int, RowPlan], partition: Partition
) -> dict[int, _ProblemReport]:
    labels = setup.get_labels(partition)
    reports = {}
    for problem, plan in plans.items():
        report, beta, scores = plan.evaluate_block(
            setup.build_block(problem, partition.rows, labels, partition.weights)
        )
        counts = np.zeros(len(Zone) + 1, np.int64)
        if plan.w is not None:
            zones = setup.build_results(problem, labels, plan.zone_tolerance, beta, scores).zones
            counts = np.bincount(zones, minlength=len(counts))
            counts[0] = np.count_nonzero(beta)
        reports[problem] = _ProblemReport([report], counts[None])
    return reports


def _merge_reports(parts: Sequence[dict[int, _ProblemReport]]) -> dict[int, _ProblemReport]:
    """Newton's reports are summed on the workers, so that the client receives one Hessian per problem."""
    merged = {}
    for problem in parts[0]:
        reports = [report for part in parts for report in part[problem].reports]
        if isinstance(reports[0], NewtonReport):
            reports = [NewtonReport.from_reports(reports)]
        merged[problem] = _ProblemReport(reports, np.concatenate([part[problem].counts for part in parts]))
    return merged


def _compute_results(setup: ProblemSetup, problem: int, plan: RowPlan, partition: Partition) -> RowResults:
    labels = setup.get_labels(partition)
    block = setup.build_block(problem, partition.rows, labels, partition.weights)
    assert plan.w is not None
    return setup.build_results(
        problem, labels, plan.zone_tolerance, plan.expand_beta(block), block.rows.dot(plan.w, plan.b)
    )
