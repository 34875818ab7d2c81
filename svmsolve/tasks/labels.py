"""Validates labels, targets and weights, and encodes the classes."""

from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from svmsolve.compute.arrays import Array, Floats, Matrix
from svmsolve.errors import InputError
from svmsolve.problem import checks
from svmsolve.problem.validation import ItemRows, copy_to_host

if TYPE_CHECKING:
    import pandas as pd

type ClassWeight = Mapping[Any, float] | str | None


def validate_labels(y: ArrayLike | None, n: int, noun: str = "label") -> Array:
    if y is None:
        raise InputError("y is missing; only task='one_class' needs none")
    labels = np.asarray(copy_to_host(y))
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise InputError(f"y must hold one {noun} per row, got shape {labels.shape}")
    if len(labels) != n:
        raise InputError(f"the lengths differ: X has {n} rows and y has {len(labels)} {noun}s")
    if labels.dtype.kind == "f":
        is_missing = ~np.isfinite(labels)
    elif labels.dtype.kind == "O" or (labels.dtype.kind == "U" and isinstance(y, list | tuple)):
        import pandas as pd

        is_missing = pd.isna(np.asarray(y, object).ravel())
    else:
        return labels
    if is_missing.any():
        raise InputError(f"y holds a missing, NaN or inf {noun} at row {np.argmax(is_missing)}")
    return labels


def validate_targets(y: ArrayLike | None, n: int) -> Floats:
    values = validate_labels(y, n, "target")
    if values.dtype.kind not in "biuf":
        objects = np.asarray(y, object).ravel()  # one string would make NumPy convert the list to text
        invalid_row = next((row for row, value in enumerate(objects) if not is_number(value)), None)
        # Datetimes convert to integers as objects, so they pass the check above.
        if invalid_row is None and n and values.dtype.kind != "O":
            invalid_row = 0
        if invalid_row is not None:
            raise InputError(
                f"regression needs numbers in y, and row {invalid_row} holds {objects[invalid_row]!r}"
            )
    return np.asarray(validate_labels(values.astype(np.float64), n, "target"))


def is_number(value: object) -> bool:
    return isinstance(value, Real | Decimal | np.bool_)


def encode_labels(labels: Array) -> tuple[Array, Array]:
    """The sorted classes, and each row's index among them."""
    if not len(labels):
        raise InputError("X has no rows")
    try:
        # Two classes are found in a few passes, which is much faster than sorting.
        differs = labels != labels[0]
        other = int(np.argmax(differs))
        if other and np.count_nonzero(labels == labels[other]) == np.count_nonzero(differs):
            if labels[0] < labels[other]:
                return labels[[0, other]], differs.view(np.int8)
            return labels[[other, 0]], (~differs).view(np.int8)
        return np.unique(labels, return_inverse=True)
    except TypeError:
        raise InputError("y mixes labels that cannot be sorted together, such as text and numbers") from None


def validate_sample_weight(sample_weight: ArrayLike | None, n: int) -> Floats | None:
    if sample_weight is None:
        return None
    try:
        weights = np.array(copy_to_host(sample_weight), np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"sample_weight must hold numbers: {error}") from None
    if weights.ndim == 0:
        weights = np.full(n, weights)
    if weights.shape != (n,):
        raise InputError(f"the lengths differ: X has {n} rows and sample_weight has shape {weights.shape}")
    is_valid = (weights >= 0) & (weights < np.inf)
    if not is_valid.all():
        row = int(np.argmin(is_valid))
        raise InputError(f"sample_weight must be finite and not negative, but is {weights[row]} at row {row}")
    return weights


def compute_class_factors(class_weight: ClassWeight, classes: Array, totals: Floats) -> Floats:
    """Each class's weight, given the total sample weight of each."""
    factors = np.ones(len(classes))
    if isinstance(class_weight, Mapping):
        names = classes.tolist()
        unknown = [name for name in class_weight if name not in names]
        # A fold may lack a class, so an unknown key is an error only if some class has no entry.
        if unknown and any(name not in class_weight for name in names):
            raise InputError(f"class_weight names {unknown[0]!r}, which is not among the classes {names}")
        for index, name in enumerate(names):
            factors[index] = checks.validate_number(f"class_weight[{name!r}]", class_weight.get(name, 1.0))
            if factors[index] < 0:
                raise InputError(f"class_weight[{name!r}] must not be negative")
    elif class_weight is not None:
        checks.validate_choice("class_weight, unless it is a dict,", class_weight, ["balanced"])
        present = totals > 0
        factors[present] = totals.sum() / (present.sum() * totals[present])
    return factors


def require_multiple_classes(classes: Array) -> None:
    if len(classes) == 1:
        raise InputError(f"y holds only one class, {classes.tolist()[0]!r}; an SVM needs two classes")


def require_positive_weight(totals: Floats) -> None:
    if not totals.any():
        raise InputError(
            "sample_weight times class_weight is zero for every row; give some rows a positive weight"
        )


def require_two_classes(classes: Array, totals: Floats) -> None:
    """Check that there are exactly two classes, each with some weight."""
    require_multiple_classes(classes)
    if len(classes) > 2:
        remedy = "use svmsolve.SVC for multiclass data"
        if classes.dtype.kind in "iuf":
            remedy += ", or task='regression' for a continuous y"
        raise InputError(f"y holds {len(classes)} classes, but this function requires two; {remedy}")
    for name, total in zip(classes.tolist(), totals, strict=True):
        if total == 0:
            raise InputError(f"every weight of class {name!r} is zero; give it weight or remove its rows")


def get_row_index(X: Matrix, y: ArrayLike | None) -> "pd.Index | None":
    """The index of X if it is a data frame, or else that of y if it is a series."""
    candidate: Any
    for candidate in X.items if isinstance(X, ItemRows) else X, y:
        if hasattr(candidate, "iloc"):
            return candidate.index
    return None
