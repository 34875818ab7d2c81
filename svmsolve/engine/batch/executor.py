"""Runs one compiled stage on all cores.

A small problem costs the driver half a millisecond of Python, and this executor a few microseconds beside its
arithmetic. This file partitions the problems among the threads, and allocates their workspaces.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.polish.kernel_system import KernelWorkspace
from svmsolve.certificate.polish.nu_system import NuWorkspace
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.kernel.group_rows import GroupRows, KernelSource
from svmsolve.compute.matrix.rows import Rows
from svmsolve.compute.threads import (
    choose_part_count,
    count_threads,
    get_cancel_flag,
    get_max_threads,
    map_in_threads,
    split_range,
)
from svmsolve.engine.batch import linear, loops
from svmsolve.engine.batch.formulations import (
    CompiledFormulation,
    CompiledNuFormulation,
    CompiledStandardFormulation,
)
from svmsolve.engine.batch.kernel_storage import FETCH_COST, KernelStorage, StorageKind, partition_evenly
from svmsolve.engine.batch.state import BatchResults, PackedProblems, Status, StoppingCriteria
from svmsolve.problem.spec import ProblemSpec
from svmsolve.solvers.protocol import CompiledSolver, Settings
from svmsolve.solvers.smo.compiled import CompiledNuSmo, CompiledSmo
from svmsolve.solvers.smooth_hinge.compiled import CompiledNewton, CompiledNuNewton

MAX_FREE_ROWS = 1000  # in the polish, whose two matrices then take 16 MB
NO_ITERATION_LIMIT = np.iinfo(np.int32).max

# Costs, in multiply-adds at the speed of BLAS in float32.
ROW_WORK = 5e4  # of a solve, for each of its rows: an order of magnitude
REFIT_ROW_WORK = ROW_WORK / 8  # of a leave-one-out solve, which starts from the solution on all rows
MIN_PART_WORK = 4e7  # less does not repay waking a thread


class BatchStage(NamedTuple):
    """One compiled solver, with its source of kernel values and its budget for each problem."""

    storage_kind: StorageKind
    max_work: float  # multiply-adds
    value_cost: float  # multiply-adds for one kernel value
    is_newton: bool  # or else SMO


@dataclass(frozen=True, eq=False)
class BatchExecutor:
    stage: BatchStage
    storage: KernelStorage
    problems: PackedProblems
    form: ProblemSpec
    rows: Rows  # centered, for the linear kernel
    max_size: int  # rows in a problem
    settings: Settings

    def solve_paths(
        self, weights: Floats, Cs: Floats, results: BatchResults, report: Callable[[int], None]
    ) -> None:
        """Solve the problems that have not converged, with each row of `weights` and the ascending `Cs`."""
        problem_count = results.records.shape[2]
        pending = np.flatnonzero((results.records["status"] != Status.CONVERGED.value).any(axis=(0, 1)))
        entry_count = len(self.problems.rows) * len(pending) // problem_count
        parts = choose_part_count(len(weights) * len(Cs) * entry_count * ROW_WORK, MIN_PART_WORK)
        weighting_parts = 1
        if parts > len(pending) and len(weights) > 1 and get_max_threads() > len(pending):
            weighting_parts = parts // len(pending)  # each of which computes its own kernel rows
        tasks = [
            (pending[indices], slice(*span))
            for indices in self.storage.partition_problems(len(pending), parts)
            for span in split_range(len(weights), weighting_parts)
        ]
        thread_count = count_threads(len(tasks))

        def run_task(task: tuple[Indices, slice]) -> None:
            selected, weightings = task
            out = BatchResults(*(array[weightings] for array in results))
            source, source_index = self.storage.get_source(selected[0])
            workspace = self._allocate_workspace(source, thread_count)
            criteria = self._create_criteria()
            loops.solve_paths(
                self.problems, source_index, selected, weights[weightings], Cs, criteria, workspace, out
            )
            report(len(selected) * len(out.beta) * len(Cs))

        map_in_threads(run_task, tasks)

    def solve_leave_one_out(
        self,
        problem: int,
        weights: Floats,
        C: float,
        solution: tuple[Floats, Floats],
        held_out_rows: Indices,
        scores: Floats,
        records: Array,
    ) -> None:
        """As the loop of that name does."""
        work = len(held_out_rows) * len(solution[0]) * REFIT_ROW_WORK
        parts = [
            slice(*span) for span in split_range(len(held_out_rows), choose_part_count(work, MIN_PART_WORK))
        ]
        source, source_index = self.storage.get_source(problem)
        thread_count = count_threads(len(parts))

        def run_task(part: slice) -> None:
            inputs = self.problems, source_index, problem, weights, C, solution, held_out_rows[part]
            workspace = self._allocate_workspace(source, thread_count)
            loops.solve_leave_one_out(
                *inputs, self._create_criteria(), workspace, (scores[part], records[part])
            )

        map_in_threads(run_task, parts)

    def certify_weights(self, problems: linear.LinearProblems, W: Floats | None) -> None:
        """Replace the certificates of a linear kernel by those of w = Σβx, and put each w in any `W`."""
        d = self.rows.d

        def run_task(selected: Indices) -> None:
            scratch = np.empty((4, self.max_size)), np.empty(d)
            out = np.zeros((1, d)) if W is None else W
            linear.certify_weights(problems, selected, self._create_formulation()[0], *scratch, out)

        work = len(self.problems.rows) * FETCH_COST * self.rows.entry_count / self.rows.n
        map_in_threads(
            run_task, partition_evenly(len(problems.records), choose_part_count(work, MIN_PART_WORK))
        )

    def _create_criteria(self) -> StoppingCriteria:
        return StoppingCriteria(
            tol=self.settings.tol,
            max_iterations=min(self.settings.max_iter or NO_ITERATION_LIMIT, NO_ITERATION_LIMIT),
            max_work=float(self.stage.max_work),
            value_cost=float(self.stage.value_cost),
            is_distance_kernel=self.form.kernel.is_distance_based,
            cancel_flag=get_cancel_flag(),
        )

    def _create_formulation(self) -> tuple[CompiledFormulation, CompiledSolver]:
        """The formulation, and this stage's solver for it."""
        size, d, nu = self.max_size, self.rows.d, self.form.nu
        is_newton = self.stage.is_newton
        if nu is None or not self.form.has_margin_parameter:
            solver = CompiledNewton.from_size(size, d) if is_newton else CompiledSmo.from_size(size)
            return CompiledStandardFormulation(), solver
        is_regression = self.form.task == "regression"
        return (
            CompiledNuFormulation(nu, is_regression, np.zeros(size), NuWorkspace.allocate(size)),
            CompiledNuNewton.from_size(size, d) if is_newton else CompiledNuSmo(CompiledSmo.from_size(size)),
        )

    def _allocate_workspace(self, source: KernelSource, thread_count: int) -> loops.Workspace:
        max_free_rows = min(self.max_size, MAX_FREE_ROWS)
        cache_bytes = self.settings.cache_bytes / thread_count
        formulation, solver = self._create_formulation()
        return loops.Workspace(
            kernel_rows=GroupRows.allocate(source, self.max_size, max_free_rows, cache_bytes),
            vectors=np.empty((loops.VECTOR_COUNT, self.max_size)),
            system=KernelWorkspace.allocate(self.max_size),
            sides=np.empty(self.max_size, np.int8),
            max_free_rows=max_free_rows,
            source_indices=np.empty(self.max_size, np.intp),
            formulation=formulation,
            solver=solver,
            is_newton=self.stage.is_newton,
        )
