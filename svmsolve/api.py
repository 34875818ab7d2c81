"""`solve` and `formulate`."""

from dataclasses import replace
from typing import TYPE_CHECKING, cast

from numpy.typing import ArrayLike

from svmsolve.compute.arrays import Features
from svmsolve.compute.threads import limit_threads
from svmsolve.engine.options import OptionValue, SolverOptions, reject_unknown_options, select_options
from svmsolve.errors import UnsupportedError
from svmsolve.problem.kernels import KernelFunction
from svmsolve.problem.spec import ProblemOptions
from svmsolve.problem.validation import is_lazy
from svmsolve.results.solution import Solution
from svmsolve.tasks.datasets import create_dataset
from svmsolve.tasks.diagnostics import warn_if_uninformative, warn_unused_kernel_parameters
from svmsolve.tasks.fit import fit_single_problem
from svmsolve.tasks.labels import ClassWeight
from svmsolve.tasks.warm_start import validate_warm_start

if TYPE_CHECKING:
    import cvxpy as cp

    from svmsolve.constraints.formulation import SolvableFormulation


def solve(
    X: Features,
    y: ArrayLike | None = None,
    C: float = ProblemOptions.C,
    *,
    task: str = ProblemOptions.task,
    epsilon: float | None = None,
    nu: float | None = None,
    solver: str = SolverOptions.solver,
    kernel: str | KernelFunction = ProblemOptions.kernel,
    gamma: float | str = ProblemOptions.gamma,
    degree: int = ProblemOptions.degree,
    coef0: float = ProblemOptions.coef0,
    loss: str = ProblemOptions.loss,
    power: float = ProblemOptions.power,
    penalty: str = ProblemOptions.penalty,
    l1_ratio: float | None = None,
    fit_intercept: bool = ProblemOptions.fit_intercept,
    sample_weight: ArrayLike | None = None,
    class_weight: ClassWeight = None,
    tol: float | None = None,
    max_iter: int | None = None,
    time_limit: float | None = None,
    warm_start: Solution | None = None,
    backend: str | None = None,
    progress: bool | None = None,
    threads: int | None = None,
    cache_size: float = SolverOptions.cache_size,
    device: str = ProblemOptions.device,
) -> Solution:
    """Minimize ½‖w‖² + Σ C_i ℓ(y_i (w·x_i + b)) for two classes, and certify the result by its duality gap.

    `task` and `nu` select another model: ε-SVR, one-class, ν-SVC or ν-SVR. Returns a `Solution`.

    Args:
        X: An array, a SciPy sparse matrix, a data frame, or a Dask array or data frame. It is never modified
            or rescaled, and float32 is read in place. With Dask, a linear model's per-row results are lazy.
        y: Two distinct labels of any type. They are sorted, and the second is the positive class.
            For regression, the numeric targets. One-class ignores it.
        C: The cost per unit of slack. `np.inf` gives the hard margin.
        task: "classification", "regression" or "one_class".
        epsilon: The half-width of the regression tube, in the units of y. Defaults to 0.1.
        nu: An upper bound on the fraction of margin errors, and a lower bound on the fraction of support
            vectors. It replaces C in classification and `epsilon` in regression. One-class defaults to 0.5.
        solver: "auto", "primal", "dual", "smooth", "newton", "coordinate" or "smo".
        kernel: "linear", "rbf", "poly", "sigmoid", "laplacian", "precomputed", or a function of two matrices
            or of any two sequences.
        gamma, degree, coef0: The kernel parameters, as in scikit-learn. "scale" weights the rows by
            `sample_weight`.
        loss, power: "hinge", "smooth_hinge" (with its `power`) or "squared_hinge". In regression they are
            also called "epsilon_insensitive", "smooth_epsilon_insensitive" and "squared_epsilon_insensitive".
        penalty, l1_ratio: "l2" for ½‖w‖². The linear kernel also supports "l1" for ‖w‖₁, and "elasticnet" for
            a mixture in which ‖w‖₁ has the factor `l1_ratio`, 0.5 by default. Both set unused weights to 0.
        fit_intercept: False fixes b at 0. The intercept is never penalized.
        sample_weight, class_weight: Multipliers of each row's C: a weight of k is equivalent to k copies.
            `class_weight` is a dict or "balanced".
        tol: The maximum relative duality gap. Defaults to 1e-6 for the linear kernel or one-class, otherwise
            1e-4. If a constant dominates the objective, the gap relative to the rest must also meet it.
        max_iter: The maximum number of outer iterations, summed over all solvers that run. For "primal" and
            "dual", it limits the backend's iterations.
        time_limit: The time limit in seconds. If all rows would take longer, the model is that of the largest
            sample that fits. At either limit there is a warning.
        warm_start: An earlier solution to start from, at any C. Rows may be added, removed or reordered.
        backend: The cvxpy solver for "primal" and "dual". Defaults to OSQP, with Clarabel as the fallback.
        progress: Whether to show a progress bar. By default it appears after one second, in a terminal or a
            notebook.
        threads: The maximum number of threads. Defaults to the cores that affinity, a CPU quota and
            `OMP_NUM_THREADS` allow. Results do not depend on it. It does not limit Apple's Accelerate.
        cache_size: The kernel cache size in megabytes. "newton" may use 400 regardless.
        device: "cpu", or "cuda" to train and predict on an NVIDIA GPU, with the `gpu` extra. Small problems,
            and linear, precomputed and callable kernels, stay on the CPU.
    """
    # The arguments are matched to the fields of the option classes by name.
    problem_options = select_options(ProblemOptions, locals())
    solver_options = select_options(SolverOptions, locals())
    with limit_threads(solver_options.validated_threads):
        if any(map(is_lazy, (X, y, sample_weight))):
            from svmsolve.distributed.fit import solve_partitioned
            from svmsolve.distributed.problem_setup import ClassOptions

            if warm_start is not None:
                raise UnsupportedError("warm_start is not supported for Dask input; pass warm_start=None")
            warn_unused_kernel_parameters(problem_options)
            options = ClassOptions(class_weight), problem_options, solver_options
            (lazy_fit,) = solve_partitioned(X, y, sample_weight, *options).result.solutions
            return cast(Solution, lazy_fit)  # a union type would force every caller to narrow it
        data = create_dataset(X, y, sample_weight, class_weight, problem_options)
        spec = data.create_form(problem_options)
        settings = replace(solver_options.create_settings(spec), records_history=True, keeps_row_hashes=True)
        previous = None if warm_start is None else validate_warm_start(warm_start, data, spec)
        fit = fit_single_problem(data, spec, settings, previous=previous)
        warn_if_uninformative(fit)
        return fit


def formulate(
    X: Features,
    y: ArrayLike | None = None,
    C: "float | cp.Parameter" = ProblemOptions.C,
    *,
    form: str = "primal",
    sample_weight: ArrayLike | None = None,
    class_weight: ClassWeight = None,
    **options: OptionValue,
) -> "SolvableFormulation":
    """Return the primal or the dual as an unsolved cvxpy problem, on the data as given.

    `form` is "primal" or "dual"; a nonlinear kernel requires "dual". C may be a `cp.Parameter`. `options` are
    those of `solve` that define the problem.

    The result has `problem`, `constraints` by name, and the variables: `w`, `b` and `xi` for the primal, or
    `alpha` and `beta` for the dual. Regression adds `xi_star` or `alpha_star`, and a primal with ν has `rho`
    or `epsilon`. With the linear kernel and the "l2" penalty, the dual also has `w`, as Σβx. The result
    prints its formulas, and its `solve(*constraints)` solves it with additional constraints.
    """
    import cvxpy as cp

    from svmsolve.constraints.formulation import SolvableFormulation

    reject_unknown_options(options, ProblemOptions)
    parameter = C if isinstance(C, cp.Expression) else None
    problem_options = select_options(ProblemOptions, options | {"C": C if parameter is None else 1.0})
    data = create_dataset(X, y, sample_weight, class_weight, problem_options)
    return SolvableFormulation.from_task(data.create_task(data.create_form(problem_options)), form, parameter)
