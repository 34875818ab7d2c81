"""Converts the options to the keyword arguments of `solve`, and fits the model for any task."""

from dataclasses import replace
from typing import Any

import numpy as np

from svmsolve.cli.inputs import parse_class_label
from svmsolve.cli.options import Options
from svmsolve.compute.arrays import Array, Floats, Matrix
from svmsolve.engine.options import select_options, split_options
from svmsolve.errors import InputError
from svmsolve.io.model_file.saved_model import SavedModel
from svmsolve.io.preprocessing import PreparedFile, Preprocessing
from svmsolve.model_selection.calibration import calibrate_classifier
from svmsolve.model_selection.grids import compute_C_scale, compute_target_spread, round_significant
from svmsolve.problem.kernels import Kernel
from svmsolve.problem.spec import DEFAULT_EPSILON, ProblemOptions
from svmsolve.results.fit_result import ClassifierFit
from svmsolve.results.solution import Solution
from svmsolve.tasks.datasets import ClassDataset, create_dataset
from svmsolve.tasks.diagnostics import warn_if_uninformative
from svmsolve.tasks.fit import fit_classifier, fit_single_problem

REST_LABEL = "(the rest)"


def resolve_class_weights(options: Options, preprocessing: Preprocessing) -> dict[str, Any]:
    """Return `options.solve_kwargs`, with the --class-weight entries parsed into `class_weight`."""
    kwargs = dict(options.solve_kwargs)
    entries = kwargs.pop("class_weight", ())
    if entries == ("balanced",):
        return kwargs | {"class_weight": "balanced"}
    for entry in entries:
        label, separator, weight_text = entry.rpartition("=")  # a label such as <=50K may contain "="
        try:
            weight = float(weight_text if separator else "")
        except ValueError:
            raise InputError(
                f"--class-weight must be LABEL=WEIGHT or balanced alone, not {entry!r}"
            ) from None
        kwargs.setdefault("class_weight", {})[parse_class_label(label, preprocessing)] = weight
    return kwargs


def compute_default_C(targets: Floats, kwargs: dict[str, Any]) -> float:
    """Return the equivalent of the library's default C for regression targets scaled to unit spread."""
    form = select_options(ProblemOptions, kwargs | {"task": "regression"}).build_spec_with_kernel(Kernel())
    return round_significant(ProblemOptions.C * compute_C_scale(compute_target_spread(targets), form))


def build_solve_kwargs(options: Options, preprocessing: Preprocessing, y: Array | None) -> dict[str, Any]:
    """For regression, the default C and epsilon scale with `y`, which may be a sample of the targets."""
    kwargs = resolve_class_weights(options, preprocessing) | {"task": options.task}
    if options.task == "regression":
        assert y is not None
        kwargs.setdefault("C", compute_default_C(y, kwargs))
        if "nu" not in kwargs:
            kwargs.setdefault("epsilon", round_significant(DEFAULT_EPSILON * compute_target_spread(y)))
    return kwargs


def build_single_problem(data: PreparedFile, options: Options) -> tuple[Array | None, dict[str, Any]]:
    """Return `y` and the keyword arguments for one call of `solve`. --positive binarizes the labels."""
    kwargs = build_solve_kwargs(options, data.preprocessing, data.y)
    kwargs.pop("multiclass", None)  # ovo and ovr are identical for two classes
    if options.task == "one_class":
        return None, kwargs
    positive = options.positive
    if positive is None:
        return data.y, kwargs
    positive_class = parse_class_label(positive, data.preprocessing)
    if isinstance(weights := kwargs.get("class_weight"), dict):
        if set(weights) != {positive_class}:
            raise InputError(f"with --positive, --class-weight can name only the class {positive!r}")
        kwargs["class_weight"] = {positive: weights[positive_class]}
    # The positive class must sort second; few labels sort before a parenthesis.
    rest = REST_LABEL if positive > REST_LABEL else f" {REST_LABEL}"
    return np.where(data.y == positive_class, positive, rest), kwargs


def fit_model(
    X: Matrix,
    y: Array | None,
    kwargs: dict[str, Any],
    sample_weight: Floats | None = None,
    reports_sample: bool = False,
) -> ClassifierFit | Solution:
    """With `reports_sample`, a fit that the time limit restricts to a sample never scores the other rows."""
    kwargs = dict(kwargs)
    multiclass = kwargs.pop("multiclass", "ovo")
    probability = kwargs.pop("probability", False)
    class_weight = kwargs.pop("class_weight", None)
    problem_options, solver_options = split_options(kwargs)
    data = create_dataset(X, y, sample_weight, class_weight, problem_options)
    form = data.create_form(problem_options)
    settings = replace(solver_options.create_settings(form), reports_sample=reports_sample)
    if not isinstance(data, ClassDataset):
        solution = fit_single_problem(data, form, settings)
        warn_if_uninformative(solution)
        return solution
    return fit_classifier(
        data, form, multiclass, settings, calibrate=calibrate_classifier if probability else None
    )


def to_saved_model(fit: ClassifierFit | Solution, preprocessing: Preprocessing) -> SavedModel:
    return replace(SavedModel.from_fitted(fit), preprocessing=preprocessing)
