"""The parameters that define a problem: as passed (`ProblemOptions`) and as validated (`ProblemSpec`)."""

import math
from dataclasses import dataclass, replace
from typing import Literal, cast, get_args

from svmsolve.compute.arrays import Floats
from svmsolve.compute.matrix.rows import Rows
from svmsolve.errors import InputError, UnsupportedError
from svmsolve.problem import checks
from svmsolve.problem.kernels import Kernel, KernelFunction, make_kernel, validate_device
from svmsolve.problem.losses import Loss, make_loss

type TaskName = Literal["classification", "regression", "one_class"]
type PenaltyName = Literal["l2", "l1", "elasticnet"]

TASKS = get_args(TaskName.__value__)
PENALTIES = get_args(PenaltyName.__value__)
DEFAULT_EPSILON = 0.1  # as in LIBSVM and scikit-learn
DEFAULT_NU = 0.5  # the same, for the one-class SVM
DEFAULT_L1_RATIO = 0.5


@dataclass(frozen=True)
class ProblemSpec:
    """The validated definition of a problem, without its data."""

    C: float  # 1 for the one-class SVM and ν-SVC, which have no C
    loss: Loss
    kernel: Kernel
    fit_intercept: bool
    task: TaskName = "classification"
    epsilon: float | None = None  # ε-SVR only
    nu: float | None = None  # one-class SVM, ν-SVC and ν-SVR only
    intercept_scaling: float | None = None  # set if b was solved as the weight of a constant column
    penalty: PenaltyName = "l2"
    l1_ratio: float = 0.0  # the penalty is l1_ratio·‖w‖₁ + ½(1 − l1_ratio)‖w‖²

    @property
    def has_C(self) -> bool:
        return self.nu is None or self.task == "regression"

    @property
    def has_margin_parameter(self) -> bool:
        """Whether this is ν-SVC or ν-SVR, in which ρ or ε is a variable."""
        return self.nu is not None and self.task != "one_class"

    @property
    def model_name(self) -> str:
        if self.task == "one_class":
            return "One-class SVM"
        if self.task == "regression":
            return "SVR" if self.nu is None else "nu-SVR"
        return "SVM" if self.nu is None else "nu-SVC"

    @property
    def loss_name(self) -> str:
        """The loss's name in this task, with its power unless that is 1."""
        return self.loss.format_name(self.loss.tube_name if self.task == "regression" else self.loss.name)


@dataclass(frozen=True)
class ProblemOptions:
    """The keyword arguments of `solve` that define the problem, with their defaults."""

    C: float = 1.0
    kernel: str | KernelFunction = "linear"
    gamma: float | str = "scale"
    degree: int = 3
    coef0: float = 0.0
    loss: str = "hinge"
    power: float = 1.0
    fit_intercept: bool = True
    task: str = "classification"
    epsilon: float | None = None
    nu: float | None = None
    penalty: str = "l2"
    l1_ratio: float | None = None
    device: str = "cpu"  # stored in the kernel, which the fitted model keeps for prediction

    @property
    def validated_task(self) -> TaskName:
        return cast(TaskName, checks.validate_choice("task", self.task, TASKS))

    def build_spec(
        self, rows: Rows, sample_weight: Floats | None, check_all_entries: bool = True
    ) -> ProblemSpec:
        """Validate the options. gamma="scale" is computed from `rows`."""
        kernel = make_kernel(
            self.kernel, self.gamma, self.degree, self.coef0, rows, sample_weight, check_all_entries
        )
        return self.build_spec_with_kernel(replace(kernel, device=validate_device(self.device)))

    def build_spec_with_kernel(self, kernel: Kernel) -> ProblemSpec:
        """Validate the options, using an existing `kernel`."""
        task = self.validated_task
        spec = ProblemSpec(
            C=checks.validate_positive("C", self.C, allow_inf=True),
            loss=make_loss(self.loss, self.power, is_regression=task == "regression"),
            kernel=kernel,
            fit_intercept=checks.validate_bool("fit_intercept", self.fit_intercept),
            task=task,
            epsilon=self._validate_epsilon(),
            nu=self._validate_nu(),
            penalty=cast(PenaltyName, checks.validate_choice("penalty", self.penalty, PENALTIES)),
            l1_ratio=self._validate_l1_ratio(),
        )
        validate_spec(spec)
        return spec

    def _validate_epsilon(self) -> float | None:
        if self.epsilon is None:
            return DEFAULT_EPSILON if self.task == "regression" and self.nu is None else None
        if self.task != "regression":
            raise InputError(f"epsilon={self.epsilon!r} needs task='regression', not {self.task!r}")
        if self.nu is not None:
            raise InputError(
                f"pass epsilon={self.epsilon!r} or nu={self.nu!r}, not both; nu-SVR solves for epsilon"
            )
        if checks.validate_number("epsilon", self.epsilon) < 0:
            raise InputError(f"epsilon must not be negative, but is {self.epsilon!r}")
        return float(self.epsilon)

    def _validate_l1_ratio(self) -> float:
        implied_ratio = {"l2": 0.0, "l1": 1.0}.get(self.penalty)
        if self.l1_ratio is None:
            return DEFAULT_L1_RATIO if implied_ratio is None else implied_ratio
        if not 0 <= checks.validate_number("l1_ratio", self.l1_ratio) <= 1:
            raise InputError(f"l1_ratio must be from 0 to 1, not {self.l1_ratio!r}")
        if implied_ratio is not None and self.l1_ratio != implied_ratio:
            raise InputError(f"l1_ratio applies to penalty='elasticnet' only, not to {self.penalty!r}")
        return float(self.l1_ratio)

    def _validate_nu(self) -> float | None:
        if self.nu is None:
            return DEFAULT_NU if self.task == "one_class" else None
        return checks.validate_fraction("nu", self.nu)


def require_c_svc(options: ProblemOptions, function_name: str) -> None:
    if options.task != "classification" or options.nu is not None:
        raise UnsupportedError(
            f"{function_name} supports only classification at a given C, "
            f"not task={options.task!r} with nu={options.nu!r}"
        )
    if options.penalty != "l2":
        raise UnsupportedError(f"{function_name} supports penalty='l2' only, not {options.penalty!r}")


def validate_spec(spec: ProblemSpec) -> None:
    """Reject options that the model would otherwise ignore."""
    if not spec.has_C and spec.C != 1:
        raise InputError(f"{spec.model_name} has no C parameter, since nu replaces it; remove C={spec.C:g}")
    if spec.task == "regression" and math.isinf(spec.C):
        raise UnsupportedError("regression needs a finite C; C=inf is for hard-margin classification")
    if spec.nu is not None and spec.loss.smoothing_width:
        raise UnsupportedError(f"{spec.model_name} supports the default loss only, not {spec.loss_name}")
    if spec.nu is not None and not spec.fit_intercept:
        raise UnsupportedError(f"{spec.model_name} needs an intercept; pass fit_intercept=True")
    if spec.penalty != "l2":
        if spec.kernel.name != "linear":
            raise UnsupportedError(
                f"penalty={spec.penalty!r} needs kernel='linear', not {spec.kernel.name!r}"
            )
        if spec.nu is not None:
            raise UnsupportedError(f"{spec.model_name} supports penalty='l2' only, not {spec.penalty!r}")
        if math.isinf(spec.C):
            raise UnsupportedError(f"penalty={spec.penalty!r} needs a finite C, not C=inf")
