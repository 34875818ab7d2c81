"""Converts fitted scikit-learn transformers to one encoding and one scaling, which a model file can store.

Each step maps a description of its input features to one of its output features. No data is needed.
"""

import math
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, NamedTuple, NoReturn

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    RobustScaler,
    StandardScaler,
)

from svmsolve.compute.arrays import Array
from svmsolve.errors import InputError, UnsupportedError
from svmsolve.io.column_encoding import NO_FEATURE, Category, NumericInput, OneHotInput, to_category_key
from svmsolve.io.scaling import ClipLimits, ColumnScaling


class RawFeature(NamedTuple):
    """An input column of any type, in which `fill` replaces each of `missing_values`."""

    source: int
    missing_values: tuple[Category, ...] = ()
    fill: Category = None
    imputer_name: str = ""


class IndicatorFeature(NamedTuple):
    column: OneHotInput
    code: int


type Feature = RawFeature | IndicatorFeature


class FeatureSet(NamedTuple):
    """The output of a step: `features`, after `scaling`."""

    features: list[Feature]
    scaling: ColumnScaling

    @classmethod
    def from_unscaled(cls, features: list[Feature]) -> "FeatureSet":
        return cls(features, _make_scaling(len(features), None, None))

    @classmethod
    def concatenate(cls, parts: list["FeatureSet"]) -> "FeatureSet":
        features = [feature for part in parts for feature in part.features]
        return cls(features, ColumnScaling.concatenate([part.scaling for part in parts]))

    def select_features(self, indices: list[int]) -> "FeatureSet":
        return FeatureSet([self.features[index] for index in indices], self.scaling.select_columns(indices))

    def append_scaling(self, scaling: ColumnScaling) -> "FeatureSet":
        return FeatureSet(self.features, self.scaling.combine_with(scaling))


def iter_steps(name: str, step: Any) -> Iterator[tuple[str, BaseEstimator]]:
    """Yield the named steps, flattening nested pipelines and skipping passthrough steps."""
    if isinstance(step, Pipeline):
        for inner_name, inner_step in step.steps:
            yield from iter_steps(inner_name, inner_step)
    elif step not in (None, "passthrough") and not (type(step) is FunctionTransformer and step.func is None):
        yield name, step


def check_step_type(name: str, step: BaseEstimator) -> None:
    if type(step) not in SCALER_CONVERTERS and type(step) not in STEP_CONVERTERS:  # a subclass may differ
        supported = ", ".join(step_type.__name__ for step_type in (*SCALER_CONVERTERS, *STEP_CONVERTERS))
        raise UnsupportedError(
            f"the pipeline's step {name!r}, a {type(step).__name__}, cannot be saved; a model file "
            f"contains no code, so only these steps may precede the estimator: {supported}"
        )


def get_input_count(name: str, step: BaseEstimator) -> int:
    if not hasattr(step, "n_features_in_"):
        raise InputError(f"the pipeline's step {name!r} is not fitted")
    return int(step.n_features_in_)


def check_input_count(name: str, step: BaseEstimator, inputs: FeatureSet) -> None:
    if get_input_count(name, step) != len(inputs.features):
        raise InputError(
            f"the pipeline's step {name!r} has n_features_in_={step.n_features_in_}, but receives "
            f"{len(inputs.features)} features; fit the pipeline again"
        )


def apply_step(name: str, step: BaseEstimator, inputs: FeatureSet) -> FeatureSet:
    check_step_type(name, step)
    check_input_count(name, step, inputs)
    if type(step) in SCALER_CONVERTERS:
        return inputs.append_scaling(SCALER_CONVERTERS[type(step)](step))
    return STEP_CONVERTERS[type(step)](name, step, inputs)


def build_columns(features: list[Feature]) -> tuple[NumericInput | OneHotInput, ...]:
    """Consecutive indicator features of one column, with ascending codes, become one `OneHotInput`."""
    groups: list[list[Any]] = []
    for feature in features:
        previous = groups[-1][-1] if groups else None
        is_continuation = (
            isinstance(feature, IndicatorFeature)
            and isinstance(previous, IndicatorFeature)
            and feature.column is previous.column
            and feature.code > previous.code
        )
        if is_continuation:
            groups[-1].append(feature)
        else:
            groups.append([feature])
    return tuple(
        _build_numeric_input(group[0]) if isinstance(group[0], RawFeature) else _build_one_hot_input(group)
        for group in groups
    )


def _build_numeric_input(feature: RawFeature) -> NumericInput:
    if not feature.missing_values:
        return NumericInput(feature.source)
    missing_value = feature.missing_values[0]
    if isinstance(missing_value, str) or feature.fill is None or isinstance(feature.fill, str):
        reason = f"it replaces {missing_value!r} with {feature.fill!r}, and no OneHotEncoder follows it"
        _reject_step(feature.imputer_name, reason)
    missing_number = math.nan if missing_value is None else float(missing_value)
    return NumericInput(feature.source, float(feature.fill), missing_number)


def _build_one_hot_input(features: list[IndicatorFeature]) -> OneHotInput:
    column = features[0].column
    new_codes = {feature.code: index for index, feature in enumerate(features)}
    return column._replace(
        codes=tuple(new_codes.get(code, NO_FEATURE) for code in column.codes),
        width=len(features),
        unknown_code=None if column.unknown_code is None else new_codes.get(column.unknown_code, NO_FEATURE),
    )


def _reject_step(name: str, reason: str) -> NoReturn:
    raise UnsupportedError(f"the pipeline's step {name!r} cannot be saved: {reason}")


def _is_pandas_na(value: object) -> bool:
    return type(value).__name__ == "NAType"


def _to_category(name: str, value: Any) -> Category:
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if _is_pandas_na(value):
        return math.nan
    if value is not None and (not isinstance(value, str | int | float) or value in (math.inf, -math.inf)):
        _reject_step(name, f"its value {value!r} is not text, a finite number, a boolean or a missing value")
    category: Category = to_category_key(value)
    return category


def _apply_column_transformer(name: str, step: ColumnTransformer, inputs: FeatureSet) -> FeatureSet:
    parts = [FeatureSet.from_unscaled([])]
    for branch_name, branch, _ in step.transformers_:
        indices = step._transformer_to_input_indices[branch_name]  # with names and selectors resolved
        if branch == "drop" or not len(indices):
            continue
        outputs = inputs.select_features(indices)
        for inner_name, inner_step in iter_steps(branch_name, branch):
            outputs = apply_step(inner_name, inner_step, outputs)
        weight = (step.transformer_weights or {}).get(branch_name)
        if weight is not None:
            if not (isinstance(weight, Real) and 0 < float(weight) < math.inf):
                _reject_step(
                    name, f"transformer_weights[{branch_name!r}]={weight!r} is not a positive number"
                )
            width = len(outputs.features)
            outputs = outputs.append_scaling(_make_scaling(width, None, np.full(width, 1 / float(weight))))
        parts.append(outputs)
    return FeatureSet.concatenate(parts)


def _apply_imputer(name: str, step: SimpleImputer, inputs: FeatureSet) -> FeatureSet:
    missing_values: tuple[Category, ...] = (_to_category(name, step.missing_values),)
    is_nan_missing = missing_values[0] is math.nan
    if _is_pandas_na(step.missing_values) or (is_nan_missing and step.statistics_.dtype.kind != "O"):
        missing_values += (None,)  # a conversion to float makes it NaN
    kept = [
        index
        for index, value in enumerate(step.statistics_)
        if step.keep_empty_features or to_category_key(value) is not math.nan
    ]
    scaling = inputs.scaling
    is_scaled = scaling.is_changed
    if is_scaled.any() and not is_nan_missing:
        _reject_step(name, f"it has missing_values={step.missing_values!r} after a scaler; impute first")
    features = list(inputs.features)
    for index, value in zip(kept, step.statistics_[kept].astype(step._fill_dtype), strict=True):
        feature = features[index]
        if isinstance(feature, IndicatorFeature) or feature.missing_values:
            has_no_nan = isinstance(feature, IndicatorFeature) or feature.missing_values == missing_values
            if not (is_nan_missing and has_no_nan):
                _reject_step(name, "it imputes a column that is already imputed or encoded")
            continue
        fill = _to_category(name, value)
        if is_scaled[index]:  # the encoding precedes the scaling, so it needs the unscaled value
            limits = scaling.limits
            if limits is not None and not limits.lows[index] <= value <= limits.highs[index]:
                _reject_step(name, f"its fill value {fill!r} is outside the clip range of an earlier scaler")
            fill = float(value * scaling.divisors[index] + scaling.shifts[index])
        features[index] = RawFeature(feature.source, missing_values, fill, name)
    indicators: list[Feature] = []
    for index in step.indicator_.features_ if step.add_indicator else ():
        feature = inputs.features[index]
        assert isinstance(feature, RawFeature)  # no other feature has missing values
        column = OneHotInput(feature.source, missing_values, (0,) * len(missing_values), 1, NO_FEATURE)
        indicators.append(IndicatorFeature(column, 0))
    imputed = FeatureSet(features, scaling).select_features(kept)
    return FeatureSet.concatenate([imputed, FeatureSet.from_unscaled(indicators)])


def _apply_encoder(name: str, step: OneHotEncoder, inputs: FeatureSet) -> FeatureSet:
    outputs: list[Feature] = []
    for index, (feature, is_scaled) in enumerate(
        zip(inputs.features, inputs.scaling.is_changed, strict=True)
    ):
        if is_scaled:
            _reject_step(name, "it encodes a column that is already scaled; encode first")
        column = _convert_encoder_column(name, step, index, feature)
        outputs += [IndicatorFeature(column, code) for code in range(column.width)]
    return FeatureSet.from_unscaled(outputs)


def _convert_encoder_column(name: str, step: OneHotEncoder, index: int, feature: Feature) -> OneHotInput:
    categories = [_to_category(name, value) for value in step.categories_[index]]
    if len(set(categories)) < len(categories):
        _reject_step(name, "it has both NaN and pandas.NA as categories; use one missing value")
    infrequent_values = (
        step.infrequent_categories_[index] if hasattr(step, "infrequent_categories_") else None
    )
    infrequent = {
        _to_category(name, value) for value in (() if infrequent_values is None else infrequent_values)
    }
    is_frequent = np.array([category not in infrequent for category in categories])
    codes = np.where(is_frequent, np.cumsum(is_frequent) - 1, is_frequent.sum())  # infrequent ones are last
    if step.drop_idx_ is not None and step.drop_idx_[index] is not None:
        dropped = codes[step.drop_idx_[index]]
        codes = np.where(codes == dropped, NO_FEATURE, codes - (codes > dropped))
    unknown_code = None if step.handle_unknown == "error" else NO_FEATURE
    if infrequent and step.handle_unknown in ("infrequent_if_exist", "warn"):
        unknown_code = int(codes[~is_frequent][0])
    lookup = dict(zip(categories, codes.tolist(), strict=True))
    width = int(codes.max()) + 1
    if isinstance(feature, IndicatorFeature):  # its value is 1 for one code, and otherwise 0
        inner = feature.column
        one_code, zero_code = lookup.get(1, unknown_code), lookup.get(0, unknown_code)
        if one_code is None or zero_code is None:
            _reject_step(name, "it encodes a constant indicator column, with handle_unknown='error'")
        outer_codes = tuple(one_code if code == feature.code else zero_code for code in inner.codes)
        if inner.unknown_code is not None:
            unknown_code = one_code if inner.unknown_code == feature.code else zero_code
        else:
            unknown_code = None
        return OneHotInput(inner.source, inner.categories, outer_codes, width, unknown_code)
    fill_code = lookup.get(feature.fill, unknown_code)
    lookup |= dict.fromkeys(feature.missing_values, fill_code)
    known = {category: code for category, code in lookup.items() if code is not None}
    return OneHotInput(feature.source, tuple(known), tuple(known.values()), width, unknown_code)


def _make_scaling(
    width: int, shifts: Array | None, divisors: Array | None, limits: tuple[float, float] | None = None
) -> ColumnScaling:
    """Each argument is None if the scaler omits that operation."""
    return ColumnScaling(
        shifts=np.zeros(width) if shifts is None else np.array(shifts, np.float64),
        divisors=np.ones(width) if divisors is None else np.array(divisors, np.float64),
        limits=None
        if limits is None
        else ClipLimits(*(np.full(width, limit, np.float64) for limit in limits)),
    )


def _convert_standard_scaler(scaler: StandardScaler) -> ColumnScaling:
    return _make_scaling(scaler.n_features_in_, scaler.mean_ if scaler.with_mean else None, scaler.scale_)


def _convert_robust_scaler(scaler: RobustScaler) -> ColumnScaling:
    return _make_scaling(scaler.n_features_in_, scaler.center_, scaler.scale_)


def _convert_min_max_scaler(scaler: MinMaxScaler) -> ColumnScaling:
    """MinMaxScaler multiplies by `scale_`, and then adds `min_`."""
    divisors = 1 / scaler.scale_.astype(np.float64)
    limits = scaler.feature_range if scaler.clip else None
    return _make_scaling(scaler.n_features_in_, -scaler.min_ * divisors, divisors, limits)


def _convert_max_abs_scaler(scaler: MaxAbsScaler) -> ColumnScaling:
    return _make_scaling(scaler.n_features_in_, None, scaler.scale_, (-1.0, 1.0) if scaler.clip else None)


SCALER_CONVERTERS: dict[type, Callable[[BaseEstimator], ColumnScaling]] = {
    StandardScaler: _convert_standard_scaler,
    MinMaxScaler: _convert_min_max_scaler,
    MaxAbsScaler: _convert_max_abs_scaler,
    RobustScaler: _convert_robust_scaler,
}
STEP_CONVERTERS: dict[type, Callable[[str, Any, FeatureSet], FeatureSet]] = {
    SimpleImputer: _apply_imputer,
    OneHotEncoder: _apply_encoder,
    ColumnTransformer: _apply_column_transformer,
}
