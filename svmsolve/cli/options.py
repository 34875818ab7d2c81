"""Declarations and validation of the options that commands share.

An option that is not given parses as None, so the library's default applies.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

if TYPE_CHECKING:
    from svmsolve.problem.spec import TaskName

# The library's choices, repeated so that --help imports no numerical code.
KERNELS_WITH_GAMMA = ("rbf", "poly", "sigmoid", "laplacian")
KERNELS = ("linear", *KERNELS_WITH_GAMMA, "precomputed")
SOLVERS = ("auto", "primal", "dual", "smooth", "newton", "coordinate", "smo")
LOSSES = ("hinge", "smooth_hinge", "squared_hinge")
REGRESSION_LOSSES = ("epsilon_insensitive", "smooth_epsilon_insensitive", "squared_epsilon_insensitive")
PENALTIES = ("l2", "l1", "elasticnet")
TASKS = ("classification", "regression", "one_class")
SCALES = ("standard", "range", "maxabs", "none")

DEFAULT_LOSSES = ("hinge", "epsilon_insensitive")
DOT_PRODUCT_KERNELS = ("linear", "poly", "sigmoid")  # not translation invariant
READ_OPTIONS = ("label", "no_label", "scale", "header", "decimal", "date_order", "categorical", "ignore")
SAVED_MODEL_OPTIONS = ("label", "header", "decimal", "date_order", "threads", "device", "output", "as_json")
KERNELS_BY_OPTION = {
    "gamma": KERNELS_WITH_GAMMA,
    "gammas": KERNELS_WITH_GAMMA,
    "degree": ("poly",),
    "coef0": ("poly", "sigmoid"),
}
TASK_BY_OPTION = {
    **dict.fromkeys(("class_weight", "multiclass", "probability", "positive"), "classification"),
    **dict.fromkeys(("epsilon", "epsilons"), "regression"),
    "no_label": "one_class",
}

LOSS_HELP = f"{', '.join(LOSSES)}; for regression also {', '.join(REGRESSION_LOSSES)}.  [default: hinge]"
PENALTY_HELP = "l1 and elasticnet give sparse weights, and imply the linear kernel.  [default: l2]"
L1_RATIO_HELP = "The weight of l1 in elasticnet.  [default: 0.5]"


def parse_gamma(text: str) -> float | str:
    return text if text in ("scale", "auto") else float(text)


def make_list_parser(parse_item: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    """Return a parser of comma-separated values, which drops duplicates."""
    return lambda text: list(dict.fromkeys(parse_item(item.strip()) for item in text.split(",")))


def _group_options[Command: Callable[..., Any]](*options: Callable[..., Any]) -> Callable[[Command], Command]:
    def add_options(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


class _TaskChoice(click.Choice):  # type: ignore[type-arg]
    """Also accepts one-class, since option names are hyphenated."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(str(value).replace("-", "_"), param, ctx)


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
task_option = click.option("--task", type=_TaskChoice(TASKS), default=TASKS[0], show_default=True)
solver_option = click.option("--solver", type=click.Choice(SOLVERS), help="[default: auto]")
backend_option = click.option("--backend", metavar="NAME", help="The cvxpy solver for primal and dual.")
positive_option = click.option("--positive", metavar="LABEL", help="Fit this class against the rest.")
seed_option = click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), metavar="N", help="Shuffles the folds.  [default: 0]"
)
multiclass_option = click.option(
    "--multiclass", type=click.Choice(["ovo", "ovr"]), help="One-vs-one or one-vs-rest.  [default: ovo]"
)
hardware_options = _group_options(
    click.option("--threads", type=click.IntRange(1), metavar="N", help="[default: all cores]"),
    click.option(
        "--device", type=click.Choice(["cpu", "cuda"]), default="cpu", help="For kernels.  [default: cpu]"
    ),
)
dialect_options = _group_options(
    click.option("--header/--no-header", default=None, help="Whether a table's first row has column names."),
    click.option("--decimal", type=click.Choice([".", ","]), help="A table's decimal separator."),
    click.option("--date-order", type=click.Choice(["dmy", "mdy", "ymd"]), help="Of dates such as 01/02/03."),
)
data_options = _group_options(
    click.option(
        "--label", metavar="COLUMN", help="The target column's name or 1-based index.  [default: the last]"
    ),
    click.option("--no-label", is_flag=True, default=None, help="For one-class: every column is a feature."),
    click.option(
        "--scale",
        type=click.Choice(SCALES),
        help="[default: standard for a table, and for raw LIBSVM text except in classification; else none]",
    ),
    click.option("--ignore", metavar="COLUMN", multiple=True, help="Exclude a column. Repeatable."),
    click.option("--categorical", metavar="COLUMN", multiple=True, help="Read as categories. Repeatable."),
    dialect_options,
)
training_options = _group_options(
    click.option("-o", "--output", metavar="MODEL", help="Save the model."),
    click.option("--test", metavar="FILE", help="Report the metrics of evaluate on this file."),
    multiclass_option,
    click.option(
        "--probability", is_flag=True, default=None, help="Fit probabilities, for predict --probability."
    ),
)
hyperparameter_options = _group_options(
    click.option(
        "-C",
        "--C",
        "C",
        type=float,
        help="The slack penalty; inf for a hard margin.  [default: 1; for regression, the targets' spread]",
    ),
    click.option(
        "--epsilon",
        type=float,
        help="The half-width of the regression tube, in the targets' units.  [default: 0.1 of their spread]",
    ),
    click.option(
        "--nu",
        type=float,
        help="An upper bound on the fraction of margin errors. Replaces -C, or --epsilon in regression.  "
        "[default: 0.5 for one-class]",
    ),
    click.option("--gamma", type=parse_gamma, metavar="GAMMA", help="A number, auto or scale (the default)."),
)


def add_solve_options[Command: Callable[..., Any]](
    default_kernel: str = "linear; rbf for one-class",
) -> Callable[[Command], Command]:
    return _group_options(
        click.option("--kernel", type=click.Choice(KERNELS), help=f"[default: {default_kernel}]"),
        click.option("--degree", type=int, help="Of the poly kernel.  [default: 3]"),
        click.option("--coef0", type=float, help="Of the poly and sigmoid kernels.  [default: 0]"),
        click.option("--loss", type=click.Choice(LOSSES + REGRESSION_LOSSES), metavar="LOSS", help=LOSS_HELP),
        click.option("--power", type=float, help="Of the smooth loss.  [default: 1]"),
        click.option("--penalty", type=click.Choice(PENALTIES), help=PENALTY_HELP),
        click.option("--l1-ratio", type=click.FloatRange(0, 1), metavar="FRACTION", help=L1_RATIO_HELP),
        click.option("--intercept/--no-intercept", "fit_intercept", default=None, help="Fit b, or fix b=0."),
        click.option(
            "--class-weight", metavar="LABEL=WEIGHT", multiple=True, help="Repeatable; or balanced."
        ),
        click.option("--tol", type=float, help="The gap tolerance.  [default: 1e-6 if linear, else 1e-4]"),
        click.option("--max-iter", type=int, metavar="N", help="Stop after N outer iterations."),
        click.option(
            "--time-limit", type=float, metavar="SECONDS", help="Fit as many rows as SECONDS allows."
        ),
        click.option("--cache-size", type=float, metavar="MB", help="Of the kernel cache.  [default: 1000]"),
        click.option("--progress/--no-progress", default=None, help="[default: for long solves on a TTY]"),
        hardware_options,
    )


@dataclass(frozen=True)
class Options:
    """The validated options of a command that fits a model."""

    task: "TaskName"
    positive: str | None
    output_path: str | None
    test_path: str | None
    as_json: bool
    read_kwargs: dict[str, Any]  # for the file's reader
    solve_kwargs: dict[str, Any]  # for `solve` or a grid search

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any], default_kernel: str = "linear") -> "Options":
        kwargs = {name: value for name, value in arguments.items() if value is not None and value != ()}
        task = kwargs.pop("task")
        _validate_penalty(kwargs, task)
        if kwargs.get("penalty", "l2") != "l2":
            default_kernel = "linear"
        # A linear boundary defines a half-space, which cannot enclose a class.
        kwargs.setdefault("kernel", "rbf" if task == "one_class" else default_kernel)
        _validate_kernel(kwargs)
        _validate_task(kwargs, task)
        if task == "one_class" or "nu" in kwargs or "nus" in kwargs:
            _validate_nu(kwargs, task)
        return cls(
            task=task,
            positive=kwargs.pop("positive", None),
            output_path=kwargs.pop("output", None),
            test_path=kwargs.pop("test", None),
            as_json=kwargs.pop("as_json"),
            read_kwargs={name: kwargs.pop(name) for name in READ_OPTIONS if name in kwargs},
            solve_kwargs=kwargs,
        )

    @property
    def kernel(self) -> str:
        return str(self.solve_kwargs["kernel"])

    @property
    def threads(self) -> int | None:
        return self.solve_kwargs.get("threads")

    @property
    def preserves_origin(self) -> bool:
        """A one-class SVM separates the rows from the origin, so these kernels need uncentered rows."""
        return self.task == "one_class" and self.kernel in DOT_PRODUCT_KERNELS


def reject_fit_options(arguments: dict[str, Any]) -> None:
    """Raise a usage error for any explicit option that does not apply to a saved model.

    An imported regression model may need --epsilon, which sets `arguments["task"]` to regression.
    """
    if arguments.get("epsilon") is not None:
        arguments["task"] = "regression"
    get_source = click.get_current_context().get_parameter_source
    for name in arguments:
        if name not in (*SAVED_MODEL_OPTIONS, "epsilon") and get_source(name) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"{_get_flag(name)} applies to a new fit; remove it or --model")


def _get_flag(name: str) -> str:
    """Return the first spelling of the running command's option `name`."""
    parameters = click.get_current_context().command.params
    return next(parameter.opts[0] for parameter in parameters if parameter.name == name)


def _has_infinite_C(kwargs: dict[str, Any]) -> bool:
    return math.inf in kwargs.get("Cs", [kwargs.get("C")])


def _validate_kernel(kwargs: dict[str, Any]) -> None:
    for name, kernels in KERNELS_BY_OPTION.items():
        if name in kwargs and kwargs["kernel"] not in kernels:
            raise click.UsageError(
                f"{_get_flag(name)} has no effect on the {kwargs['kernel']} kernel; "
                f"pass --kernel {kernels[0]}"
            )
    if kwargs.get("power", 1) != 1 and not kwargs.get("loss", "").startswith("smooth"):
        raise click.UsageError(f"--power {kwargs['power']:g} requires --loss smooth_hinge")


def _validate_penalty(kwargs: dict[str, Any], task: str) -> None:
    penalty = kwargs.get("penalty", "l2")
    if "l1_ratio" in kwargs and penalty != "elasticnet":
        raise click.UsageError(f"--l1-ratio requires --penalty elasticnet, not {penalty}")
    if penalty == "l2":
        return
    if task == "one_class":
        raise click.UsageError(f"--task one_class supports only the l2 penalty; remove --penalty {penalty}")
    if "nu" in kwargs or "nus" in kwargs:
        raise click.UsageError(f"--nu supports only the l2 penalty; remove --penalty {penalty}")
    if kwargs.get("kernel", "linear") != "linear":
        raise click.UsageError(f"--penalty {penalty} requires --kernel linear, not {kwargs['kernel']}")
    if _has_infinite_C(kwargs):
        raise click.UsageError(f"--penalty {penalty} requires a finite C, not -C inf")


def _validate_task(kwargs: dict[str, Any], task: str) -> None:
    for name, required_task in TASK_BY_OPTION.items():
        if name in kwargs and task != required_task:
            raise click.UsageError(f"{_get_flag(name)} requires --task {required_task}, not {task}")
    if kwargs.get("loss") in REGRESSION_LOSSES and task != "regression":
        raise click.UsageError(f"--loss {kwargs['loss']} requires --task regression, not {task}")
    if task == "regression" and _has_infinite_C(kwargs):
        raise click.UsageError("-C inf is the hard margin of classification; regression requires a finite C")
    if "label" in kwargs and "no_label" in kwargs:
        raise click.UsageError("pass --label or --no-label, not both")
    if task == "one_class" and kwargs["kernel"] == "linear" and kwargs.get("scale") == "standard":
        raise click.UsageError(
            "--scale standard centers the rows on the origin, from which a linear one-class model must "
            "separate them; pass --scale maxabs or --kernel rbf"
        )


def _validate_nu(kwargs: dict[str, Any], task: str) -> None:
    option = "--task one_class" if task == "one_class" else "--nu"
    for nu in kwargs.get("nus", [kwargs.get("nu")]):
        if nu is not None and not 0 < nu <= 1:
            raise click.UsageError(f"--nu must be greater than 0 and at most 1, not {nu:g}")
    if task == "regression":
        if "epsilon" in kwargs or "epsilons" in kwargs:
            raise click.UsageError("pass --epsilon or --nu, not both: with --nu, the solver computes epsilon")
    elif "C" in kwargs or "Cs" in kwargs:
        raise click.UsageError(f"{option} does not use -C, which nu replaces; remove -C")
    if kwargs.get("loss", "hinge") not in DEFAULT_LOSSES:
        raise click.UsageError(f"{option} supports only the default loss; remove --loss {kwargs['loss']}")
    if "smooth_powers" in kwargs:
        raise click.UsageError(f"{option} supports only the default loss; remove --smooth-powers")
    if kwargs.get("fit_intercept") is False:
        raise click.UsageError(f"{option} requires the intercept; remove --no-intercept")
