"""`OneClassSVM`: a drop-in replacement for scikit-learn's."""

from typing import Self, cast

from numpy.typing import ArrayLike
from sklearn.base import OutlierMixin
from sklearn.utils.validation import validate_data

from svmsolve.compute.arrays import Features, Floats, Matrix
from svmsolve.estimators.base import SingleProblemEstimator, SupportVectorEstimator, make_read_only
from svmsolve.estimators.validation import VALIDATION_OPTIONS
from svmsolve.problem.kernels import KernelFunction
from svmsolve.tasks.datasets import NumericDataset


class OneClassSVM(OutlierMixin, SupportVectorEstimator[NumericDataset], SingleProblemEstimator):  # type: ignore[misc]
    """Outlier detection with scikit-learn's parameters and attributes, and a certificate.

    `predict` returns 1 for an inlier and −1 for an outlier. `tol` is the relative duality gap. `solver`,
    `time_limit`, `threads` and `device` are as in `svmsolve.solve`.
    With `warm_start`, a fit starts from the last solution, also if the rows have changed.

    After fitting, `gap_` is the gap, and `solutions_[0]` is the solution with its zones.
    """

    _task = "one_class"

    def __init__(
        self,
        *,
        kernel: str | KernelFunction = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float | None = None,
        nu: float = 0.5,
        shrinking: bool = True,
        cache_size: float = 200,
        verbose: bool = False,
        max_iter: int = -1,
        solver: str = "auto",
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
        self.nu = nu
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter
        self.solver = solver
        self.time_limit = time_limit
        self.threads = threads
        self.device = device
        self.warm_start = warm_start

    def fit(self, X: Features, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model and return the estimator. y is ignored."""
        return self._fit(X, None, sample_weight)

    def _is_canonical_y(self, y: ArrayLike | None) -> bool:
        return True

    def _validate_with_sklearn(self, X: Features, y: ArrayLike | None) -> tuple[Matrix, None]:
        return validate_data(self, X, **VALIDATION_OPTIONS), None

    @property
    def offset_(self) -> Floats:
        """ρ, the value of `score_samples` at the boundary."""
        return cast(Floats, make_read_only(-self.intercept_))

    def decision_function(self, X: Matrix) -> Floats:
        """Return scores, which are negative for outliers."""
        X = self._validate_queries(X)
        with self._limit_threads():
            return self.model_.decision_function(X)

    def score_samples(self, X: Matrix) -> Floats:
        """Return Σ α_i K(x_i, x), which is `decision_function` plus `offset_`."""
        return self.decision_function(X) + float(self.offset_[0])
