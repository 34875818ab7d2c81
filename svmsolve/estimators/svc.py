"""`SVC` and `NuSVC`: drop-in replacements for scikit-learn's."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from svmsolve.compute.arrays import Features
from svmsolve.errors import UnsupportedError
from svmsolve.estimators.base import SupportVectorEstimator
from svmsolve.estimators.classifier import Classifier
from svmsolve.problem import checks
from svmsolve.problem.kernels import KernelFunction
from svmsolve.tasks.datasets import ClassDataset
from svmsolve.tasks.labels import ClassWeight


class _BaseSVC(SupportVectorEstimator[ClassDataset], Classifier):
    def fit(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model and return the estimator. `sample_weight` multiplies each row's C."""
        shape = checks.validate_choice(
            "decision_function_shape", self.decision_function_shape, ["ovr", "ovo"]
        )
        if shape == "ovo" and self.multiclass == "ovr":
            raise UnsupportedError("decision_function_shape='ovo' requires multiclass='ovo', not 'ovr'")
        return self._fit(X, y, sample_weight)


class SVC(_BaseSVC):
    """A support vector classifier with scikit-learn's parameters and attributes, and a certificate.

    `tol` is the relative duality gap. `multiclass` is "ovo" or "ovr". `solver`, `loss`, `power`, `penalty`,
    `l1_ratio`, `fit_intercept`, `time_limit`, `threads` and `device` are as in `svmsolve.solve`.
    With `warm_start`, a fit starts from the last solution, also if the rows have changed.

    After fitting, `gap_` is the largest gap, `solutions_` holds each binary problem's solution with its
    zones, and `solution_rows_` holds the indices of each problem's training rows.
    """

    _supports_dask = True

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: str | KernelFunction = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool | str = False,
        tol: float | None = None,
        cache_size: float = 200,
        class_weight: ClassWeight = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: int | np.random.RandomState | None = None,
        solver: str = "auto",
        loss: str = "hinge",
        power: float = 1.0,
        penalty: str = "l2",
        l1_ratio: float | None = None,
        multiclass: str = "ovo",
        fit_intercept: bool = True,
        time_limit: float | None = None,
        threads: int | None = None,
        device: str = "cpu",
        warm_start: bool = False,
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.probability = probability
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state
        self.solver = solver
        self.loss = loss
        self.power = power
        self.penalty = penalty
        self.l1_ratio = l1_ratio
        self.multiclass = multiclass
        self.fit_intercept = fit_intercept
        self.time_limit = time_limit
        self.threads = threads
        self.device = device
        self.warm_start = warm_start


class NuSVC(_BaseSVC):
    """`SVC` with `nu` instead of C.

    In each binary problem, `nu` is an upper bound on the fraction of margin errors and a lower bound on the
    fraction of support vectors. `solutions_[k].C` is the C at which `SVC` has the same solution.
    """

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: str | KernelFunction = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool | str = False,
        tol: float | None = None,
        cache_size: float = 200,
        class_weight: ClassWeight = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: int | np.random.RandomState | None = None,
        solver: str = "auto",
        multiclass: str = "ovo",
        time_limit: float | None = None,
        threads: int | None = None,
        device: str = "cpu",
        warm_start: bool = False,
    ) -> None:
        self.nu = nu
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.probability = probability
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state
        self.solver = solver
        self.multiclass = multiclass
        self.time_limit = time_limit
        self.threads = threads
        self.device = device
        self.warm_start = warm_start
