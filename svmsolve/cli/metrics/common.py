"""What the metrics of all tasks share: the AUC, the comparison with a baseline, and the default hint."""

import numpy as np

from svmsolve.compute.arrays import Array, Floats
from svmsolve.io.libsvm.features import KernelColumns
from svmsolve.io.model_file.saved_model import SavedModel

MIN_ERROR_REDUCTION = 0.1  # of the baseline's error; a model that removes less gets a warning


def compute_auc(scores: Floats, is_positive: Array) -> float | None:
    """Return the area under the ROC curve, where ties count half, or None if only one class is present.

    scikit-learn's version would add a second of import time.
    """
    positives = scores[is_positive]
    negatives = np.sort(scores[~is_positive])
    if len(positives) == 0 or len(negatives) == 0:
        return None
    lower_count = np.searchsorted(negatives, positives, "left").sum()
    lower_or_equal_count = np.searchsorted(negatives, positives, "right").sum()
    return float((lower_count + lower_or_equal_count) / 2 / len(positives) / len(negatives))


def format_optional(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def describe_low_gain(error_reduction: float) -> str | None:
    """Describe a model that removes this fraction of the baseline's error. None if that is sufficient."""
    if error_reduction <= 0:
        return "no better"
    return "barely better" if error_reduction < MIN_ERROR_REDUCTION else None


def build_default_hint(saved: SavedModel) -> str:
    """Suggest options that may improve a model that does not beat the baseline."""
    suggestions = []
    features = None if saved.preprocessing is None else saved.preprocessing.features
    if features is not None and not isinstance(features, KernelColumns) and features.scale == "none":
        suggestions.append("--scale standard")
    if saved.form.kernel.name == "linear" and saved.form.penalty == "l2":
        suggestions.append("--kernel rbf")
    suggestions.append("other hyperparameters, which `svmsolve tune` can select")
    return f"Try {', or '.join(suggestions)}."
