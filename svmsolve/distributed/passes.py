"""Runs a solver's passes under the driver, which enforces the limits, and counts what the passes return."""

import pickle
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from svmsolve.certificate.objectives import ObjectiveBounds
from svmsolve.distributed.partitions import Partition, PartitionedData
from svmsolve.engine.aggregation.reduction import MAX_STALL_ITERATIONS
from svmsolve.engine.driver import Driver, Evaluation, SolverStage
from svmsolve.engine.reporting import ProgressBar, SolveInfo, SolveStatus
from svmsolve.errors import InputError
from svmsolve.solvers.protocol import Settings


class PassRunner:
    """Also the driver's `ConvergenceMonitor`, whose candidate is the `Evaluation` that a pass computed."""

    def __init__(self, data: PartitionedData, settings: Settings, progress: ProgressBar) -> None:
        self.data = data
        self.partition_sizes: list[int] = []
        self._driver = Driver(self, settings, progress)
        self._status: SolveStatus = "stalled"
        self._pass_count = data.alignment_passes
        self._bytes_received = 0

    def run_first_pass[Result](self, function: Callable[[Partition], Result]) -> dict[int, Result]:
        """Return the result of each nonempty partition. Later passes check that no partition has changed."""
        results = self.run_pass([partial(_describe_partition, function)] * len(self.data))
        self.partition_sizes = [size for size, _, _ in results]
        self.data = replace(self.data, checksums=[checksum for _, checksum, _ in results])
        if not any(self.partition_sizes):
            raise InputError("X has no rows")
        return {index: result for index, (_, _, result) in enumerate(results) if result is not None}

    def run_pass[Result](
        self,
        functions: Sequence[Callable[[Partition], Result]],
        combine: Callable[[Sequence[Result]], Result] | None = None,
    ) -> list[Result]:
        self._pass_count += 1
        driver = self._driver
        gap = driver.history[-1].gap if driver.history else 1.0
        driver.progress.show_gap(f"pass {self._pass_count}", gap, driver.settings.tol)
        results = self.data.run_pass(functions, combine)
        self._bytes_received += sum(map(_compute_pickled_size, results))
        return results

    def run_driver(self, evaluations: Generator[Evaluation, Any]) -> None:
        """`evaluations` ends when every problem has converged, or can make no further progress."""
        self._status = self._driver.run_stages([SolverStage(evaluations, MAX_STALL_ITERATIONS)])

    def evaluate_candidate(self, candidate: Evaluation) -> Evaluation:
        return candidate

    def should_stop(self) -> bool:
        return False

    def estimate_certificate_seconds(self) -> float:
        return 0.0

    def create_run(self, bounds: ObjectiveBounds, client_run: SolveInfo) -> SolveInfo:
        """One problem's run. It has the worst problem's history, up to its own final gap."""
        run = self._driver.create_info(self._status, bounds, client_run.solver, client_run.backend)
        return replace(
            run,
            precision_limit=client_run.precision_limit if run.status == "stalled" else None,
            pass_count=self._pass_count,
            partition_count=len(self.data),
            bytes_received=self._bytes_received,
        )


def _describe_partition[Result](
    function: Callable[[Partition], Result], partition: Partition
) -> tuple[int, int, Result | None]:
    return partition.rows.n, partition.compute_checksum(), function(partition) if partition.rows.n else None


def _compute_pickled_size(result: object) -> int:
    buffers: list[pickle.PickleBuffer] = []  # out-of-band buffers avoid copying the arrays
    size = len(pickle.dumps(result, 5, buffer_callback=buffers.append))
    return size + sum(memoryview(buffer).nbytes for buffer in buffers)
