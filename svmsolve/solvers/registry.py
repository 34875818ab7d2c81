"""What each solver supports. `solver="auto"`, `compare`, the error messages and the tests read `SOLVERS`."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from svmsolve.errors import UnsupportedError
from svmsolve.problem import checks
from svmsolve.problem.problem import Problem
from svmsolve.solvers.protocol import CandidateGenerator, Settings


@dataclass(frozen=True)
class SolverSpec:
    name: str
    module: str  # defines `generate_candidates`. Imported on first use: cvxpy alone takes a second to load
    max_stall_iterations: int  # outer iterations without progress; their cost differs between solvers
    supports_kernels: bool = False
    factorizes_kernel: bool = False  # if so, the kernel matrix must be semidefinite and fit in memory
    supports_power: bool = True
    supports_l1: bool = True
    uses_cvxpy: bool = False

    def load_function(self) -> Callable[..., CandidateGenerator]:
        module = import_module(f"svmsolve.solvers.{self.module}")
        function: Callable[..., CandidateGenerator] = module.generate_candidates
        return function

    def find_unsupported_option(self, problem: Problem, settings: Settings) -> str | None:
        """Describe the first option that this solver does not support, if there is one."""
        kernel = problem.data.kernel
        if not problem.is_linear:
            if not self.supports_kernels:
                return f"the {kernel.name} kernel"
            if self.factorizes_kernel and kernel.is_indefinite:
                return "a kernel that may not be positive semidefinite"
            if self.factorizes_kernel and len(problem.weighted_indices) > settings.max_newton_rows:
                return f"a kernel on more than {settings.max_newton_rows:,} rows at this cache_size"
        if problem.terms.power is not None and not self.supports_power:
            return "a power other than 1"
        if problem.l1 and not self.supports_l1:
            return "a penalty other than 'l2'"
        if settings.backend is not None and not self.uses_cvxpy:
            return "a cvxpy backend"
        if settings.start is not None and self.uses_cvxpy:
            return "a warm start"
        return None


SOLVERS = {
    solver.name: solver
    for solver in (
        SolverSpec("primal", "qp.primal", 3, uses_cvxpy=True),
        SolverSpec("dual", "qp.dual", 3, supports_kernels=True, uses_cvxpy=True),
        SolverSpec("smooth", "smooth_hinge.lbfgs", 16),
        SolverSpec("newton", "smooth_hinge.newton", 32, supports_kernels=True, factorizes_kernel=True),
        SolverSpec("coordinate", "coordinate.ascent", 300, supports_power=False, supports_l1=False),
        SolverSpec(
            "smo", "smo.decomposition", 32, supports_kernels=True, supports_power=False, supports_l1=False
        ),
    )
}


def list_applicable_solvers(problem: Problem, settings: Settings) -> list[str]:
    """Return the names of the solvers that support every option. Raise UnsupportedError if there are none."""
    unsupported = {name: spec.find_unsupported_option(problem, settings) for name, spec in SOLVERS.items()}
    names = [name for name, option in unsupported.items() if option is None]
    if not names:
        reasons = "; ".join(f"{name!r} does not support {option}" for name, option in unsupported.items())
        raise UnsupportedError(f"no solver supports this combination of options: {reasons}")
    return names


def get_requested_solver(problem: Problem, settings: Settings) -> SolverSpec:
    """Look up `settings.solver`. Raise UnsupportedError unless it supports every option."""
    solver = SOLVERS[checks.validate_choice("solver, unless it is 'auto',", settings.solver, SOLVERS)]
    option = solver.find_unsupported_option(problem, settings)
    if option:
        alternatives = " or ".join(map(repr, list_applicable_solvers(problem, settings)))
        raise UnsupportedError(f"solver={solver.name!r} does not support {option}; use solver={alternatives}")
    return solver
