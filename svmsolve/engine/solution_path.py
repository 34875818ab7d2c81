"""Solves at a sequence of values of C on the same data, each warm-started from the last."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from svmsolve.certificate.bounds import Certificate
from svmsolve.engine.reporting import SolveInfo
from svmsolve.engine.solve import solve_problem
from svmsolve.engine.warm_start import (
    MAX_GROWTH,
    estimate_growth_factor,
    project_warm_start,
    scale_cached_products,
    supports_warm_start,
)
from svmsolve.problem.problem import Iterate, Problem
from svmsolve.solvers.protocol import Settings


class PathPoint(NamedTuple):
    C_index: int  # in `Cs`, as given
    problem: Problem
    certificate: Certificate
    info: SolveInfo


def solve_path(
    get_problem: Callable[[float], Problem],
    Cs: Sequence[float],
    settings: Settings,
    first_settings: Settings | None = None,
) -> Iterator[PathPoint]:
    """Solve in ascending order of C. `first_settings` replaces `settings` for the smallest."""
    last: PathPoint | None = None
    growth = 1.0
    for index in np.argsort(Cs, kind="stable").tolist():
        problem = get_problem(Cs[index])
        inner = first_settings if last is None and first_settings is not None else settings
        if last is not None and supports_warm_start(settings) and last.info.backend is None:
            previous = last.certificate
            factor = estimate_growth_factor(
                abs(previous.beta).sum(), previous.norm_squared, Cs[last.C_index], Cs[index]
            )
            beta = project_warm_start(problem.terms, factor * previous.beta)
            growth *= factor  # Kβ scales with β, and so does its rounding error
            cached = None
            if previous.cached_products is not None and growth <= MAX_GROWTH:
                cached = scale_cached_products(previous.cached_products, factor, beta)
            if cached is None:
                growth = 1.0
            inner = replace(settings, start=Iterate(beta, previous.w, previous.b), cached_products=cached)
        last = PathPoint(index, problem, *solve_problem(problem, inner))
        yield last
