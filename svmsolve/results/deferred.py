"""Fields of a frozen dataclass that are computed when one of them is first read."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast

FUNCTION_KEY = "_compute_complete"


def defer_fields[Result](
    partial_result: Result, names: tuple[str, ...], compute: Callable[[], Result]
) -> Result:
    """A copy of `partial_result` that becomes `compute()` when it is pickled, or one of `names` is read."""
    deferred: Any = object.__new__(_create_subclass(cast(type, type(partial_result)), names))
    vars(deferred).update(vars(partial_result), **{FUNCTION_KEY: compute})
    return cast(Result, deferred)


def resolve_fields[Result](value: Result) -> Result:
    """Compute any deferred fields of `value` in place, which also restores its class."""
    if compute := getattr(value, "__dict__", {}).get(FUNCTION_KEY):
        complete = compute()
        vars(value).update(vars(complete))
        object.__setattr__(value, "__class__", type(complete))
        vars(value).pop(FUNCTION_KEY, None)
    return value


@cache
def _create_subclass(base: type, names: tuple[str, ...]) -> type:
    def read_attribute(name: str, deferred: object) -> Any:
        return getattr(resolve_fields(deferred), name)

    members = {name: property(partial(read_attribute, name)) for name in (*names, "__reduce_ex__")}
    return type(base.__name__, (base,), members)
