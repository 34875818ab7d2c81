"""Fits a model to Dask collections: validates the options, and chooses the linear or the kernel method."""

import math
from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from svmsolve.compute.arrays import Features, Floats
from svmsolve.compute.matrix.rows import Rows
from svmsolve.distributed.kernel import KernelPassSolver
from svmsolve.distributed.linear import LinearPassSolver
from svmsolve.distributed.partitions import PartitionedData
from svmsolve.distributed.passes import PassRunner
from svmsolve.distributed.problem_setup import ClassOptions
from svmsolve.distributed.solution import LazyFit
from svmsolve.engine.options import SolverOptions
from svmsolve.engine.reporting import ProgressBar
from svmsolve.errors import ConvergenceWarning, TooLargeError, UnsupportedError
from svmsolve.problem.kernels import Kernel
from svmsolve.problem.spec import ProblemOptions, ProblemSpec
from svmsolve.results.fit_result import FitResult
from svmsolve.tasks.datasets import require_no_class_weight
from svmsolve.tasks.diagnostics import warn_if_uninformative
from svmsolve.tasks.fit import warn_about_problems
from svmsolve.tasks.labels import validate_labels, validate_targets

MAX_LINEAR_FEATURES = 2000  # the client holds about d^1.5 n^⅔ values: 4 GB per copy at a million rows


class PartitionedFit(NamedTuple):
    result: FitResult | LazyFit  # the latter for a linear model
    class_weights: Floats  # empty for regression


def solve_partitioned(
    X: Features,
    y: ArrayLike | None,
    sample_weight: ArrayLike | None,
    class_options: ClassOptions,
    problem_options: ProblemOptions,
    solver_options: SolverOptions,
    warning: type[ConvergenceWarning] = ConvergenceWarning,
) -> PartitionedFit:
    form = _validate_options(problem_options)
    settings = solver_options.create_settings(form)
    if settings.max_iter == 0:  # a certificate requires the passes of the first outer iteration
        settings = replace(settings, max_iter=1)
    if form.task == "regression":
        require_no_class_weight(form.task, class_options.class_weight)
    validate_y = validate_targets if form.task == "regression" else validate_labels
    data = PartitionedData.from_collections(X, y, sample_weight, validate_y)
    is_linear = form.kernel.name == "linear"
    if is_linear and data.feature_count > MAX_LINEAR_FEATURES:
        raise TooLargeError(
            f"X has {data.feature_count:,} features, above the limit of {MAX_LINEAR_FEATURES:,} for a linear "
            "model on Dask input: the client would hold most of the rows; pass a SciPy sparse matrix or a "
            "NumPy memmap"
        )
    with ProgressBar(settings.progress) as progress:
        runner = PassRunner(data, settings, progress)
        solver = (
            LinearPassSolver(runner, form, class_options, settings)
            if is_linear
            else KernelPassSolver(runner, problem_options, class_options, settings)
        )
        runner.run_driver(solver.generate_evaluations())
        result = solver.build_fit()
    warn_about_problems(result.model, dict(enumerate(fit.run for fit in result.solutions)), warning)
    if isinstance(result, FitResult):
        warn_if_uninformative(result.solutions[0])
    return PartitionedFit(result, solver.class_weights)


def _validate_options(options: ProblemOptions) -> ProblemSpec:
    """Reject the options that Dask input does not support, before any data is read."""

    def reject_option(option: str, replacement: str | None = None) -> NoReturn:
        hint = f"pass {replacement}, or " if replacement else ""
        raise UnsupportedError(
            f"{option} is not supported for Dask input; {hint}call .compute() on a sample that fits in memory"
        )

    if options.validated_task == "one_class":
        reject_option("task='one_class'")
    if options.nu is not None:
        reject_option("nu", "epsilon instead" if options.task == "regression" else "C instead")
    if options.penalty != "l2":
        reject_option(f"penalty={options.penalty!r}", "penalty='l2'")
    if options.kernel == "precomputed":
        reject_option("kernel='precomputed'", "the features and a kernel")
    if callable(options.kernel):
        form = options.build_spec_with_kernel(Kernel("callable", function=options.kernel))
    else:  # a kernel gets its gamma from the first pass
        form = options.build_spec(Rows.from_matrix(np.zeros((1, 1))), None)
    if math.isinf(form.C):
        reject_option("C=inf (hard margin)", "a finite C")
    return form
