"""Chooses the stages that solve a set of problems. Each stage takes the problems that have not converged.

| stage           | runs on                                    | may leave a problem with the status        |
|-----------------|--------------------------------------------|--------------------------------------------|
| SMOOTH_NEWTON   | small linear problems with a smooth loss   | PRECISION_LOSS, or PENDING if it fails     |
| batch, SMO      | up to MAX_BATCH_ROWS rows a problem        | WORK_LIMIT, PRECISION_LOSS, NO_MARGIN, TIES|
| batch, Newton   | the same, if linear on narrow rows         | the same four                              |
| CERTIFY_WEIGHTS | a linear batch whose w will predict        | PRECISION_LOSS if w = Σβx loses digits, or |
|                 |                                            | INEXACT if Newton's result has no polish   |
| DRIVER          | anything                                   | none: its result is final                  |

A batch also ends a solve with ITERATION_LIMIT or CANCELLED. The driver then certifies that iterate.
A TIES or INEXACT result is certified already, and is kept if the driver does not converge. Once the deadline
has passed, job.py finalizes the problems that are left.
The driver has its own sequence of solvers for one problem, which engine/fallbacks.py lists.

Work is in multiply-adds at the speed of BLAS in float32.
"""

import math
from enum import Enum, auto

from svmsolve.engine.batch.executor import BatchStage
from svmsolve.engine.batch.kernel_storage import FETCH_COST, StorageKind, choose_storage
from svmsolve.engine.fallbacks import estimate_driver_work
from svmsolve.solvers.protocol import Settings
from svmsolve.solvers.smo.working_sets import MAX_SINGLE_SET_ROWS
from svmsolve.solvers.smooth_hinge import compiled
from svmsolve.solvers.smooth_hinge.linear import MIN_SHRINKING_ROWS
from svmsolve.tasks.problem_set import ProblemSet

MAX_BATCH_ROWS = 5000  # of one problem; the driver's sampling and threads serve a larger one better
MAX_SINGLE_PROBLEM_WORK = 3e8  # in kernel values; the driver divides more among its threads
MAX_ON_DEMAND_BYTES = 3e6  # of one problem's rows, all read for each kernel row; the driver reads tiles
MAX_LINEAR_REGRESSION_ROWS = 150  # for one cold SMO solve; with more, the driver's Newton method is faster
USED_ROW_FRACTION = 0.35  # an estimate of the kernel rows that a solve reads
USED_ROW_FRACTION_BEYOND_NU = 0.05  # a ν solve reads a fraction ν for its start, ν for its end, and this

# The budgets on a narrow linear problem, in Newton steps. A Newton solve takes about 30.
SMO_BUDGET = 9  # where SMO is the faster solver, it mostly needs less
NEWTON_BUDGET = 600
MAX_SMO_ROWS_PER_COLUMN = 4  # with more, a single problem gains nothing from SMO, and need not compile it


class Stage(Enum):
    SMOOTH_NEWTON = auto()
    CERTIFY_WEIGHTS = auto()
    DRIVER = auto()


class WeightOutput(Enum):
    """What the caller keeps of a linear problem's w."""

    NONE = auto()  # only scores
    DENSE = auto()
    FACTORED = auto()  # as Σβx over the support vectors


def plan_stages(
    problem_set: ProblemSet, max_C: float, weight_output: WeightOutput, settings: Settings
) -> list[Stage | BatchStage]:
    if _requires_driver(problem_set, max_C, settings):
        return [Stage.DRIVER]
    if weight_output is WeightOutput.DENSE and _supports_smooth_newton(problem_set):
        return [Stage.SMOOTH_NEWTON, Stage.DRIVER]
    batches = _plan_batches(problem_set, settings) if _supports_batch(problem_set) else []
    if batches and weight_output is not WeightOutput.NONE:
        return [*batches, Stage.CERTIFY_WEIGHTS, Stage.DRIVER]
    return [*batches, Stage.DRIVER]


def _requires_driver(problem_set: ProblemSet, max_C: float, settings: Settings) -> bool:
    form = problem_set.form
    is_named_solver = settings.solver != "auto" or settings.backend is not None
    is_special_problem = form.loss.power != 1 or form.l1_ratio > 0 or max_C == math.inf
    is_at_limit = settings.max_iter == 0 or settings.remaining_seconds <= 0
    return settings.records_history or is_named_solver or is_special_problem or is_at_limit


def _supports_smooth_newton(problem_set: ProblemSet) -> bool:
    rows = problem_set.solver_rows
    has_all_rows = problem_set.scheme in ("binary", "ovr")
    return (
        problem_set.form.loss.smoothing_width > 0 and has_all_rows and compiled.supports_shape(rows.n, rows.d)
    )


def _supports_batch(problem_set: ProblemSet) -> bool:
    """A batch runs on the CPU, and its pair steps need an intercept."""
    form = problem_set.form
    rows = problem_set.solver_rows
    if not form.fit_intercept or problem_set.max_size > MAX_BATCH_ROWS or problem_set.uses_device:
        return False
    if problem_set.scheme == "one_class":
        # A batch centers linear rows, and cannot detect w = 0. A distance kernel has neither case.
        return form.kernel.is_distance_based
    if problem_set.scheme == "regression" and problem_set.is_linear and problem_set.solve_count == 1:
        return rows.n <= MAX_LINEAR_REGRESSION_ROWS or compiled.supports_shape(rows.n, rows.d)
    return True


def _plan_batches(problem_set: ProblemSet, settings: Settings) -> list[BatchStage]:
    """There are none if the driver would be faster."""
    rows = problem_set.solver_rows
    size = problem_set.max_size
    is_single = problem_set.count * problem_set.solve_count == 1
    is_narrow = (
        problem_set.is_linear
        and compiled.supports_shape(size, rows.d)
        and 8 * rows.n * rows.d <= settings.cache_bytes
    )
    if not is_narrow or (
        is_single and size > MIN_SHRINKING_ROWS
    ):  # the driver's Newton method samples the latter
        return _plan_smo(problem_set, estimate_driver_work(rows, size, problem_set.form), settings)
    step_work = compiled.estimate_step_work(size, rows.d)
    newton = BatchStage(StorageKind.ON_DEMAND, NEWTON_BUDGET * step_work, FETCH_COST, is_newton=True)
    if is_single and size > MAX_SMO_ROWS_PER_COLUMN * rows.d:
        return [newton]
    return [*_plan_smo(problem_set, SMO_BUDGET * step_work, settings), newton]


def _plan_smo(problem_set: ProblemSet, max_work: float, settings: Settings) -> list[BatchStage]:
    """No stage where the kernel values alone would cost more than another solver does."""
    form = problem_set.form
    sizes = problem_set.sizes
    used_fraction = USED_ROW_FRACTION if form.nu is None else USED_ROW_FRACTION_BEYOND_NU + 2 * form.nu
    value_count = min(1.0, used_fraction * math.sqrt(problem_set.solve_count)) * float(sizes @ sizes)
    storage_kind, value_work = choose_storage(
        problem_set.solver_rows, form.kernel, value_count, problem_set.class_pairs, settings.cache_bytes
    )
    total_solve_count = problem_set.count * problem_set.solve_count
    max_value_work = total_solve_count * max_work if problem_set.is_linear else math.inf
    if total_solve_count == 1:
        max_value_work = min(max_value_work, MAX_SINGLE_PROBLEM_WORK)
    if not value_work < max_value_work:
        return []
    if storage_kind is StorageKind.ON_DEMAND:
        # The driver's sampling gives a large ν problem a far better start, which only shared values outweigh.
        needs_sampling = form.has_margin_parameter and problem_set.max_size > MAX_SINGLE_SET_ROWS
        exceeds_cpu_cache = 8 * problem_set.max_size * problem_set.solver_rows.d > MAX_ON_DEMAND_BYTES
        if needs_sampling or (exceeds_cpu_cache and problem_set.solve_count == 1):
            return []
    return [BatchStage(storage_kind, max_work, FETCH_COST + value_work / value_count, is_newton=False)]
