"""`SVR` and `NuSVR`: drop-in replacements for scikit-learn's."""

import math

from svmsolve.engine.options import OptionValue, SolverOptions
from svmsolve.estimators.base import ConvergenceWarning, SupportVectorEstimator
from svmsolve.estimators.regressor import Regressor
from svmsolve.problem.kernels import KernelFunction
from svmsolve.problem.spec import ProblemSpec
from svmsolve.results.solution import Solution
from svmsolve.tasks.datasets import NumericDataset
from svmsolve.tasks.fit import fit_hard_tube


class SVR(SupportVectorEstimator[NumericDataset], Regressor):
    """Support vector regression with scikit-learn's parameters and attributes, and a certificate.

    `tol` is the relative duality gap. `solver`, `loss`, `power`, `penalty`, `l1_ratio`, `fit_intercept`,
    `time_limit`, `threads` and `device` are as in `svmsolve.solve`.
    With `warm_start`, a fit starts from the last solution, also if the rows have changed.

    After fitting, `gap_` is the gap, and `solutions_[0]` is the solution with its zones.
    """

    _supports_dask = True

    def __init__(
        self,
        *,
        kernel: str | KernelFunction = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float | None = None,
        C: float = 1.0,
        epsilon: float = 0.1,
        shrinking: bool = True,
        cache_size: float = 200,
        verbose: bool = False,
        max_iter: int = -1,
        solver: str = "auto",
        loss: str = "epsilon_insensitive",
        power: float = 1.0,
        penalty: str = "l2",
        l1_ratio: float | None = None,
        fit_intercept: bool = True,
        time_limit: float | None = None,
        threads: int | None = None,
        device: str = "cpu",
        warm_start: bool = False,
    ) -> None:
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.tol = tol
        self.C = C
        self.epsilon = epsilon
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.solver = solver
        self.loss = loss
        self.power = power
        self.penalty = penalty
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.time_limit = time_limit
        self.threads = threads
        self.device = device
        self.warm_start = warm_start

    def _create_spec(self, data: NumericDataset, /, **overrides: OptionValue) -> ProblemSpec:
        if math.inf == self.C:  # `fit_hard_tube` chooses a finite C
            overrides["C"] = 1.0
        return super()._create_spec(data, **overrides)

    def _solve_problem(
        self, data: NumericDataset, spec: ProblemSpec, solver_options: SolverOptions
    ) -> Solution:
        if math.inf == self.C:
            return fit_hard_tube(data, spec, self._create_settings(spec, solver_options), ConvergenceWarning)
        return super()._solve_problem(data, spec, solver_options)


class NuSVR(SupportVectorEstimator[NumericDataset], Regressor):
    """`SVR` with `nu` instead of `epsilon`.

    `nu` is an upper bound on the fraction of rows outside the tube and a lower bound on the fraction of
    support vectors. `solutions_[0].epsilon` is the fitted half-width of the tube.
    """

    def __init__(
        self,
        *,
        nu: float = 0.5,
        C: float = 1.0,
        kernel: str | KernelFunction = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float | None = None,
        cache_size: float = 200,
        verbose: bool = False,
        max_iter: int = -1,
        solver: str = "auto",
        time_limit: float | None = None,
        threads: int | None = None,
        device: str = "cpu",
        warm_start: bool = False,
    ) -> None:
        self.nu = nu
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.tol = tol
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.solver = solver
        self.time_limit = time_limit
        self.threads = threads
        self.device = device
        self.warm_start = warm_start
