"""Small data sets and solver lists that several test files use."""

import warnings

import numpy as np

import svmsolve
from svmsolve.problem.spec import ProblemOptions
from svmsolve.solvers.registry import SOLVERS
from svmsolve.tasks.datasets import ClassDataset

ALL_SOLVERS = ["auto", *SOLVERS]
KERNEL_SOLVERS = ["auto", *(name for name, solver in SOLVERS.items() if solver.supports_kernels)]
ANY_POWER_SOLVERS = ["auto", *(name for name, solver in SOLVERS.items() if solver.supports_power)]
CVXPY_SOLVERS = [name for name, solver in SOLVERS.items() if solver.uses_cvxpy]
NATIVE_SOLVERS = [name for name in ALL_SOLVERS if name not in CVXPY_SOLVERS]
SOLVER_KERNEL_PAIRS = [(name, "linear") for name in ALL_SOLVERS] + [(name, "rbf") for name in KERNEL_SOLVERS]


def make_two_blobs(n=80, d=3, distance=1.5, seed=0):
    """Two Gaussian classes of unequal size, labeled ±1, whose means are `distance` apart."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.where(np.arange(n) < 0.4 * n, 1, -1))
    return rng.normal(size=(n, d)) + y[:, None] * distance / (2 * np.sqrt(d)), y


def make_regression_data(n=90, d=3, seed=0):
    """Uncentered features, and a noisy, slightly nonlinear target."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) + 2
    return X, X[:, 0] - X[:, 1] / 2 + np.sin(X[:, -1]) + 0.3 * rng.normal(size=n)


def make_separable_blobs(n=60, d=3, seed=0):
    X, y = make_two_blobs(n, d, seed=seed)
    X[:, 0] = y * (0.5 + abs(X[:, 0]))
    return X, y


def make_1d_data(negative, positive):
    """One feature: the negative class's values, then the positive class's."""
    X = np.array([*negative, *positive], float)[:, None]
    return X, np.repeat([-1, 1], [len(negative), len(positive)])


def make_binary_task(X, y, sample_weight=None, **options):
    """The task that `solve` builds."""
    data = ClassDataset.from_inputs(X, y, sample_weight)
    return data.create_task(data.create_form(ProblemOptions(**options)))


def make_binary_problem(X, y, **options):
    return make_binary_task(X, y, **options).problem


def solve_allowing_stall(X, y, **options):
    """Solve, and assert that a stall, if any, is reported by the status and by exactly one warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", svmsolve.ConvergenceWarning)
        fit = svmsolve.solve(X, y, **options)
    messages = [str(warning.message) for warning in caught if warning.category is svmsolve.ConvergenceWarning]
    assert fit.status == ("converged" if fit.converged else "stalled")
    assert ["stalled" in message for message in messages] == ([] if fit.converged else [True])
    return fit
