"""Splits a scikit-learn pipeline or search into its estimator and the preprocessing before it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.model_selection._search import BaseSearchCV

from svmsolve.errors import InputError, UnsupportedError
from svmsolve.estimators.base import Estimator
from svmsolve.io.column_encoding import ColumnEncoding
from svmsolve.io.model_file import transformers
from svmsolve.io.model_file.transformers import FeatureSet, RawFeature
from svmsolve.io.scaling import ColumnScaling


class UnpackedPipeline(NamedTuple):
    estimator: BaseEstimator
    columns: tuple[str, ...] | None  # of the training frame, unless `encoding` has them
    encoding: ColumnEncoding | None = None
    scaling: ColumnScaling | None = None


def unpack_pipeline(pipeline: BaseEstimator, is_import: bool = False) -> UnpackedPipeline:
    """Unless `is_import` is True, the last step must be an svmsolve estimator."""
    steps = list(_iter_final_steps("estimator", pipeline))
    if not steps:
        raise InputError("the pipeline has no estimator")
    *transforms, (last_name, estimator) = steps
    for name, step in transforms:
        transformers.check_step_type(name, step)
    if not is_import and not isinstance(estimator, Estimator):
        step_type = type(estimator)
        raise UnsupportedError(
            f"the pipeline's last step, {last_name!r}, is a {step_type.__module__}.{step_type.__name__}, "
            "but must be an svmsolve estimator; for one of sklearn.svm, call svmsolve.import_model first"
        )
    input_count = transformers.get_input_count(*steps[0])
    names = getattr(steps[0][1], "feature_names_in_", None)
    columns = None if names is None else tuple(names)
    if not transforms:
        return UnpackedPipeline(estimator, columns)
    outputs = FeatureSet.from_unscaled([RawFeature(source) for source in range(input_count)])
    for name, step in transforms:
        outputs = transformers.apply_step(name, step, outputs)
    transformers.check_input_count(last_name, estimator, outputs)
    scaling = outputs.scaling
    if not (np.isfinite(scaling.shifts).all() and np.isfinite(scaling.divisors).all()):
        raise InputError("the pipeline's scaling is not finite; check for a column with only missing values")
    if all(type(step) in transformers.SCALER_CONVERTERS for _, step in transforms):
        return UnpackedPipeline(estimator, columns, None, scaling)
    encoding = ColumnEncoding(input_count, columns, transformers.build_columns(outputs.features))
    return UnpackedPipeline(estimator, None, encoding, scaling if scaling.is_changed.any() else None)


def _iter_final_steps(name: str, pipeline: BaseEstimator) -> Iterator[tuple[str, BaseEstimator]]:
    """Yield the flattened steps, with each scikit-learn search replaced by its best estimator."""
    for step_name, step in transformers.iter_steps(name, pipeline):
        if not isinstance(step, BaseSearchCV):
            yield step_name, step
        elif hasattr(step, "best_estimator_"):
            yield from _iter_final_steps(step_name, step.best_estimator_)
        else:
            raise InputError(f"this {type(step).__name__} has no best_estimator_; fit it with refit=True")
