"""Validation of scalar parameters."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from svmsolve.errors import InputError

MIN_FRACTION = 1e-12  # far below one row of any data set; objectives scale as its square, and could underflow


def validate_number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def validate_positive(name: str, value: Any, *, allow_inf: bool = False) -> float:
    if not isinstance(value, Real) or not float(value) > 0 or (math.isinf(value) and not allow_inf):
        raise InputError(f"{name} must be a positive{'' if allow_inf else ', finite'} number, not {value!r}")
    return float(value)


def validate_fraction(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise InputError(f"{name} must be a number above 0 and at most 1, not {value!r}")
    if float(value) < MIN_FRACTION:
        raise InputError(
            f"{name} is a fraction of the rows, and must be {MIN_FRACTION:g} or more, not {value!r}"
        )
    return float(value)


def validate_integer(name: str, value: Any, minimum: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def validate_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def validate_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value
