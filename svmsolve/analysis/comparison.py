"""`compare`: run several solvers on one problem and tabulate the results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
from numba.core.event import install_timer
from numpy.typing import ArrayLike

from svmsolve.certificate.zones import Zone
from svmsolve.compute.arrays import Features
from svmsolve.compute.threads import limit_threads
from svmsolve.engine.options import OptionValue, SolverOptions, split_options
from svmsolve.errors import InputError
from svmsolve.problem import checks
from svmsolve.problem.losses import make_loss
from svmsolve.problem.spec import ProblemOptions, ProblemSpec, validate_spec
from svmsolve.results.formatting import format_cells, format_html_table, format_text_table
from svmsolve.results.solution import Solution
from svmsolve.solvers.registry import SOLVERS, list_applicable_solvers
from svmsolve.tasks.datasets import AnyDataset, create_dataset
from svmsolve.tasks.fit import solve_single_problem
from svmsolve.tasks.labels import ClassWeight

if TYPE_CHECKING:
    import pandas as pd

RERUN_BELOW_SECONDS = 0.5  # a shorter solve is rerun, to exclude import and warm-up time
OBJECTIVE_RTOL = 1e-10  # rounding error allowed between the objectives of two exact solutions
COLUMNS = {
    "solver": "{}",
    "status": "{}",
    "seconds": "{:.3g}",
    "primal": "{:.9g}",
    "dual": "{:.9g}",
    "gap": "{:.1e}",
    "distance": "{:.1e}",
    "support": "{:,}",
    **{f"zone {zone.value}": "{:,}" for zone in Zone},
}


def compute_distance(first: Solution, second: Solution) -> float:
    """Return ‖w − w′‖ in the kernel's feature space."""
    first_scale = _get_scale(first)
    second_scale = _get_scale(second)
    if first.form.kernel.name == "linear":
        return float(np.linalg.norm(first_scale * first.w - second_scale * second.w))
    beta_change = first_scale * first.beta - second_scale * second.beta
    score_change = first_scale * (first.scores - first.b) - second_scale * (second.scores - second.b)
    return math.sqrt(abs(beta_change @ score_change))


def _get_scale(fit: Solution) -> float:
    """A ν-SVC's objectives refer to its coefficients before the division by ρ."""
    return (fit.rho or 1.0) if fit.task == "classification" else 1.0


def _are_consistent(first: Solution, second: Solution) -> bool:
    """Both [dual, primal] intervals contain the optimum, and ‖w − w*‖ ≤ √(2 (primal − dual) / μ) for each.

    μ is the weight of ½‖w‖² in the penalty. If μ = 0, the optimal w* may not be unique.
    """
    tolerance = OBJECTIVE_RTOL * abs(first.primal)
    max_distance = sum(math.sqrt(2 * (max(fit.primal - fit.dual, 0) + tolerance)) for fit in (first, second))
    has_overlap = max(first.dual, second.dual) <= min(first.primal, second.primal) + tolerance
    return (
        has_overlap and math.sqrt(1 - first.form.l1_ratio) * compute_distance(first, second) <= max_distance
    )


@dataclass(frozen=True, repr=False)
class Comparison:
    """Several solvers' solutions to one problem. It prints as a table, followed by `verdict`.

    Attributes:
        solutions: The solutions, by solver name.
        failures: The error messages of the solvers that failed, by solver name.
        smoothed: The smooth hinge solutions for `smooth_powers`.
    """

    solutions: dict[str, Solution]
    failures: dict[str, str]
    smoothed: dict[str, Solution]

    @property
    def _converged(self) -> dict[str, Solution]:
        return {name: fit for name, fit in self.solutions.items() if fit.converged}

    @property
    def agree(self) -> bool:
        """Whether the solvers that converged found the same optimum, within their duality gaps.

        At least two must have converged, unless only one was run and it converged.
        """
        fits = list(self._converged.values())
        has_min_count = len(fits) >= min(2, len(self.solutions) + len(self.failures))
        return has_min_count and all(_are_consistent(*pair) for pair in combinations(fits, 2))

    @property
    def verdict(self) -> str:
        """`agree` as text, with a line for each solver that failed or did not converge."""
        count = len(self._converged)
        if count < 2:
            text = "One solver converged, so there is none to compare." if count else "No solver converged."
        else:
            text = f"The {count} solvers that converged {'agree' if self.agree else 'DISAGREE'}."
        notes = [f"{name}: {fit.status}" for name, fit in self.solutions.items() if not fit.converged]
        notes += [f"{name} failed: {reason}" for name, reason in self.failures.items()]
        return "\n".join([text, *notes])

    def records(self) -> list[dict[str, Any]]:
        """Return a dict for each table row. Distances are to the solution with the smallest gap."""
        best = min(self.solutions.values(), key=lambda fit: fit.gap, default=None)
        records: list[dict[str, Any]] = []
        for name, fit in (self.solutions | self.smoothed).items():
            status: str = "exact" if fit.exact else fit.status
            if fit.backend:
                status += f" ({fit.backend})"
            elif fit.solver != name and name in self.solutions:  # `auto`, or a fallback
                status += f" (by {fit.solver})"
            counts = [fit.zone_counts[zone] for zone in Zone]
            distance = compute_distance(fit, best or fit)
            values = (
                name,
                status,
                fit.seconds,
                fit.primal,
                fit.dual,
                fit.gap,
                distance,
                fit.n_support,
                *counts,
            )
            records.append(dict(zip(COLUMNS, values, strict=True)))
        return records + [
            dict.fromkeys(COLUMNS) | {"solver": name, "status": "failed"} for name in self.failures
        ]

    def to_frame(self) -> "pd.DataFrame":
        """Return the table as a data frame."""
        import pandas as pd

        return pd.DataFrame(self.records())

    def __repr__(self) -> str:
        return f"{format_text_table(format_cells(COLUMNS, self.records()), 2)}\n{self.verdict}"

    def _repr_html_(self) -> str:
        return format_html_table(format_cells(COLUMNS, self.records()), self.verdict, left_columns=2)


def _time_solve(data: AnyDataset, form: ProblemSpec, solver_options: SolverOptions) -> Solution:
    def run_solver() -> Solution:  # rebuilds the task, so that no solver reuses another's cached work
        return solve_single_problem(
            data, form, replace(solver_options.create_settings(form), records_history=True)
        )

    if solver_options.solver in SOLVERS:
        SOLVERS[solver_options.solver].load_function()
    compile_times: list[float] = []
    with install_timer("numba:compiler_lock", compile_times.append):
        fit = run_solver()
    compile_seconds = min(sum(compile_times), fit.seconds)
    if fit.seconds - compile_seconds < RERUN_BELOW_SECONDS:
        return run_solver()
    history = tuple(step._replace(seconds=max(0.0, step.seconds - compile_seconds)) for step in fit.history)
    return replace(fit, run=replace(fit.run, seconds=fit.seconds - compile_seconds, history=history))


def compare(
    X: Features,
    y: ArrayLike | None = None,
    C: float = ProblemOptions.C,
    *,
    solvers: Sequence[str] | None = None,
    smooth_powers: Sequence[float] = (),
    sample_weight: ArrayLike | None = None,
    class_weight: ClassWeight = None,
    **options: OptionValue,
) -> Comparison:
    """Run every solver that supports the problem, or those listed in `solvers`.

    `smooth_powers` adds a table row for Rennie's smooth hinge at each power. Those solve different problems,
    so they do not affect `agree`. `options` are those of `solve`, except `warm_start`. Limits apply to each
    solver separately.
    """
    if "solver" in options:
        raise InputError("compare has no solver parameter; pass solvers=[...]")
    problem_options, solver_options = split_options(options | {"C": C})
    comparison = Comparison({}, {}, {})

    def record_solve(results: dict[str, Solution], name: str, solver: str, form: ProblemSpec) -> None:
        try:
            results[name] = _time_solve(data, form, replace(solver_options, solver=solver))
        except Exception as error:  # any failure becomes a table row
            comparison.failures[name] = str(error) or type(error).__name__

    with limit_threads(solver_options.validated_threads):
        data = create_dataset(X, y, sample_weight, class_weight, problem_options)
        form = data.create_form(problem_options)
        # Solver support does not depend on C. Using C = 1 defers a hard-margin error to the table.
        supported = list_applicable_solvers(
            data.create_task(form).build_problem(1.0), solver_options.create_settings(form)
        )
        if solvers is None:
            solvers = supported
        names = [solvers] if isinstance(solvers, str) else list(solvers)
        if not names:
            raise InputError("solvers is empty; pass at least one solver name, or None")
        for name in names:
            checks.validate_choice("each solver", name, ["auto", *SOLVERS])
        smooth_losses = [make_loss("smooth_hinge", power) for power in smooth_powers]
        for loss in smooth_losses:
            validate_spec(replace(form, loss=loss))
        for name in names:
            record_solve(comparison.solutions, name, name, form)
        for loss in smooth_losses:
            solver = "smooth" if "smooth" in supported else "auto"
            record_solve(
                comparison.smoothed, f"smooth_hinge p={loss.power:g}", solver, replace(form, loss=loss)
            )
    return comparison
