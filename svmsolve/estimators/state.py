"""Converts an estimator's state to and from built-in containers, so that skops need trust no internal class.

Only the classes that are listed here can be rebuilt. Any other object is left for the serializer.
"""

from collections import Counter
from enum import Enum
from typing import Any

from svmsolve.certificate.rounding import PrecisionLimit
from svmsolve.certificate.zones import OneClassZone, TubeZone, Zone
from svmsolve.compute.matrix.rows import Rows
from svmsolve.engine.reporting import IterationRecord, SolveInfo
from svmsolve.estimators.index_state import decode_index, encode_index
from svmsolve.problem.kernels import Kernel
from svmsolve.problem.losses import Loss
from svmsolve.problem.spec import ProblemSpec
from svmsolve.results.decisions import Sigmoids
from svmsolve.results.deferred import resolve_fields
from svmsolve.results.fit_result import ClassifierFit, SingleProblemFit, SupportLayout, Votes
from svmsolve.results.model import Model
from svmsolve.results.row_results import ClassRows, KKTShifts, OneClassRows, TubeRows
from svmsolve.results.scorers import FactoredScorer, KernelScorer, LinearScorer, OutputView
from svmsolve.results.solution import LinearSummary, Solution
from svmsolve.results.summary import RowCounts

TYPE_KEY = "__svmsolve_type__"
INDEX_TYPE = "Index"
STATE_TYPES: dict[str, type] = {}


def register_state_type[Registered: type](state_type: Registered) -> Registered:
    STATE_TYPES[state_type.__name__] = state_type
    return state_type


for _state_type in (
    *(dict, Counter, Zone, TubeZone, OneClassZone, Rows, IterationRecord, SolveInfo, Kernel, ProblemSpec),
    PrecisionLimit,
    *(Sigmoids, ClassifierFit, SingleProblemFit, SupportLayout, Votes, Model, Solution, LinearSummary),
    *(ClassRows, OneClassRows, TubeRows, KKTShifts, RowCounts, *Loss.__subclasses__()),
    *(FactoredScorer, KernelScorer, LinearScorer, OutputView),
):
    register_state_type(_state_type)

type Memo = dict[int, tuple[Any, Any]]  # by id: an object, which stays alive, and its conversion


def encode_state(value: Any, memo: Memo) -> Any:
    """An object that occurs twice becomes one container that occurs twice."""
    value_type = type(resolve_fields(value))
    if value_type in (list, tuple):
        return value_type([encode_state(item, memo) for item in value])
    if value_type.__module__.startswith("pandas") and (index_fields := encode_index(value)):
        encoded = {TYPE_KEY: INDEX_TYPE, "fields": encode_state(index_fields, memo)}
        return memo.setdefault(id(value), (value, encoded))[1]
    if STATE_TYPES.get(value_type.__name__) is not value_type:
        return value
    if value_type is dict and all(type(key) is str for key in value) and TYPE_KEY not in value:
        return {key: encode_state(item, memo) for key, item in value.items()}
    if id(value) not in memo:
        arguments = _get_arguments(value)
        fields = {"state": value.__getstate__()} if arguments is None else {"arguments": arguments}
        memo[id(value)] = value, {TYPE_KEY: value_type.__name__, **encode_state(fields, memo)}
    return memo[id(value)][1]


def _get_arguments(value: Any) -> tuple[Any, ...] | None:
    """The constructor's arguments, or None for an object that is rebuilt from its state."""
    if isinstance(value, dict):
        return (dict(value),) if isinstance(value, Counter) else (list(value.items()),)
    if isinstance(value, Enum):
        return (value.value,)
    if isinstance(value, Rows):
        return tuple(value.__reduce__()[1])
    return tuple(value) if isinstance(value, tuple) else None


def decode_state(value: Any, memo: Memo) -> Any:
    if type(value) in (list, tuple):
        return type(value)([decode_state(item, memo) for item in value])
    if type(value) is not dict:
        return value
    if id(value) not in memo:
        fields = {key: decode_state(item, memo) for key, item in value.items()}
        memo[id(value)] = value, _build_object(fields) if TYPE_KEY in fields else fields
    return memo[id(value)][1]


def _build_object(fields: dict[str, Any]) -> Any:
    if fields[TYPE_KEY] == INDEX_TYPE:
        return decode_index(fields["fields"])
    state_type = STATE_TYPES[fields[TYPE_KEY]]
    if "arguments" in fields:
        return state_type(*fields["arguments"])
    instance: Any = object.__new__(state_type)
    if hasattr(state_type, "__setstate__"):
        instance.__setstate__(fields["state"])
    else:
        vars(instance).update(fields["state"] or {})
    return instance
