"""The solver options, and the conversion of keyword arguments to typed options."""

import math
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from svmsolve.errors import InputError
from svmsolve.problem import checks
from svmsolve.problem.kernels import KernelFunction
from svmsolve.problem.spec import ProblemOptions, ProblemSpec
from svmsolve.solvers.protocol import Settings

LINEAR_TOL = 1e-6  # the linear solvers converge fast in their last outer iterations
KERNEL_TOL = 1e-4  # about the gap that LIBSVM's default reaches, except for one class, where it is smaller

type OptionValue = float | str | KernelFunction | None  # a field of `ProblemOptions` or `SolverOptions`


@dataclass(frozen=True)
class SolverOptions:
    """The keyword arguments of `solve` that control the solver, with their defaults."""

    solver: str = "auto"
    tol: float | None = None
    max_iter: int | None = None
    time_limit: float | None = None
    backend: str | None = None
    progress: bool | None = None
    threads: int | None = None
    cache_size: float = 1000.0  # megabytes

    @property
    def validated_threads(self) -> int | None:
        return None if self.threads is None else checks.validate_integer("threads", self.threads)

    def create_settings(self, spec: ProblemSpec) -> Settings:
        """Validate the options. The time limit counts from this call."""
        has_kernel_tol = spec.kernel.name != "linear" and spec.task != "one_class"
        default_tol = KERNEL_TOL if has_kernel_tol else LINEAR_TOL
        seconds = math.inf
        if self.time_limit is not None:
            seconds = checks.validate_positive("time_limit", self.time_limit, allow_inf=True)
        return Settings(
            tol=default_tol if self.tol is None else checks.validate_positive("tol", self.tol),
            solver=self.solver,
            backend=self.backend,
            max_iter=None if self.max_iter is None else checks.validate_integer("max_iter", self.max_iter, 0),
            deadline=time.perf_counter() + seconds,
            cache_bytes=min(checks.validate_positive("cache_size", self.cache_size) * 2**20, sys.maxsize),
            progress=None if self.progress is None else checks.validate_bool("progress", self.progress),
        )


OPTION_NAMES = {cls: [field.name for field in fields(cls)] for cls in (ProblemOptions, SolverOptions)}


def select_options[Options: (ProblemOptions, SolverOptions)](
    cls: type[Options], values: Mapping[str, Any]
) -> Options:
    """Build `cls` from the entries of `values` that are its fields, and ignore the others."""
    return cls(**{name: values[name] for name in OPTION_NAMES[cls] if name in values})


def reject_unknown_options(
    keywords: Mapping[str, Any], *classes: type[ProblemOptions | SolverOptions]
) -> None:
    for name in keywords:
        if not any(name in OPTION_NAMES[cls] for cls in classes):
            raise InputError(f"{name}= is not a parameter of this function; remove it")


def split_options(keywords: Mapping[str, Any]) -> tuple[ProblemOptions, SolverOptions]:
    reject_unknown_options(keywords, ProblemOptions, SolverOptions)
    return select_options(ProblemOptions, keywords), select_options(SolverOptions, keywords)


def validate_Cs(Cs: ArrayLike) -> list[float]:
    values = [checks.validate_positive("each of Cs", C, allow_inf=True) for C in np.ravel(Cs).tolist()]
    if not values:
        raise InputError("Cs is empty; pass at least one value of C")
    return values
