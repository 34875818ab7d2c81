"""Reads the files named on the command line: training data, saved models, and data for a model."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from svmsolve.cli.console import print_stderr, set_stage
from svmsolve.cli.encoded_features import EncodedFeatures
from svmsolve.cli.options import Options
from svmsolve.errors import InputError, TooLargeError
from svmsolve.io.class_labels import MAX_EXACT_INTEGER
from svmsolve.io.data_file import read_prediction_data, read_training_data
from svmsolve.io.input_file import PathOrFile
from svmsolve.io.libsvm.features import FeatureLayout, KernelColumns, NumberedFeatures
from svmsolve.io.messages import describe_size, format_names
from svmsolve.io.model_file.format import load
from svmsolve.io.model_file.saved_model import SavedModel
from svmsolve.io.model_import import import_model, is_importable
from svmsolve.io.output import STANDARD_INPUT
from svmsolve.io.preprocessing import Features, PreparedFile, Preprocessing
from svmsolve.io.tables.features import NamedFeatures, NumericColumn
from svmsolve.results.scorers import KernelScorer


@contextmanager
def _resolve_source(path: str) -> Iterator[PathOrFile]:
    """Yield the path or stream for a DATA argument, and name it if reading runs out of memory."""
    name = "standard input" if path == STANDARD_INPUT else path
    try:
        yield sys.stdin.buffer if path == STANDARD_INPUT else path
    except MemoryError:
        raise TooLargeError(f"out of memory while reading {name}") from None


def load_training_data(path: str, options: Options, keep_raw: bool = False) -> PreparedFile:
    """Read a training file. Integer-valued classes are cast to int64, so that they print as integers."""
    with _resolve_source(path) as source:
        data = read_training_data(
            source,
            task=options.task,
            precomputed=options.kernel == "precomputed",
            keep_origin=options.preserves_origin,
            keep_raw=keep_raw,
            **options.read_kwargs,
        )
    hint = "" if options.kernel in ("linear", "precomputed") else "; a smaller --cache-size may help"
    set_stage(f"solving for {describe_size(data.X)}{hint}")
    print_stderr(*data.notes)
    if options.task != "classification":
        return data
    assert data.y is not None
    labels, counts = np.unique(data.y, return_counts=True)
    if singletons := list(labels[counts == 1]):  # often a misspelled label or a totals row
        names = format_names(data.preprocessing.format_labels(singletons))
        line = data.line_numbers[np.argmax(data.y == singletons[0])]
        print_stderr(f"Warning: only one row has the class {names}; see line {line}.")
    classes = data.preprocessing.classes
    if all(isinstance(c, float) and c.is_integer() and abs(c) <= MAX_EXACT_INTEGER for c in classes):
        return replace(data, y=data.y.astype(np.int64))
    return data


def load_test_data(preprocessing: Preprocessing, options: Options) -> PreparedFile | None:
    """Read any --test file. Call it before the fit, so that an invalid file fails fast."""
    path = options.test_path
    if path is None:
        return None
    with _resolve_source(path) as source:
        dialect: dict[str, Any] = {name: options.read_kwargs.get(name) for name in ("decimal", "date_order")}
        data = read_prediction_data(source, preprocessing, **dialect)
    if data.y is None and options.task != "one_class":
        raise InputError(f"--test requires labels, and {path} has none; use `svmsolve predict` instead")
    print_stderr(*(f"{path}: {note}" for note in data.notes))
    return data


def load_saved_model(path: str, device: str = "cpu") -> SavedModel:
    set_stage(f"loading {path}")
    if not is_importable(path):
        return load(path, device)
    saved = import_model(path)
    return replace(saved, model=saved.model.to_device(device))


def load_prediction_data(saved: SavedModel, path: str, **read_kwargs: Any) -> PreparedFile:
    """Read a file, and apply the preprocessing and scaling of `saved` to it."""
    preprocessing = get_preprocessing(saved)
    with _resolve_source(path) as source:
        data = read_prediction_data(source, preprocessing, **read_kwargs)
    set_stage(f"predicting for {describe_size(data.X)}")
    if saved.preprocessing is None and isinstance(preprocessing.features, NumberedFeatures):
        width = preprocessing.features.layout.width
        if data.X.shape[1] > width:
            # A model saved from Python does not record its index base, and this file may be zero-based.
            raise InputError(f"{path} has feature indices outside the model's, 1 to {width}")
        if saved.encoding is not None:
            data = replace(data, X=saved.encoding.transform(data.X))
    print_stderr(*data.notes)
    return replace(data, X=saved.apply_scaling(data.X))


def load_labeled_data(saved: SavedModel, path: str, **read_kwargs: Any) -> PreparedFile:
    """Like `load_prediction_data`, but require labels unless the model is one-class."""
    data = load_prediction_data(saved, path, **read_kwargs)
    preprocessing = data.preprocessing
    if data.y is not None or preprocessing.task == "one_class":
        return data
    noun = "targets" if preprocessing.task == "regression" else "labels"
    hint = "use `svmsolve predict` instead"
    if isinstance(preprocessing.features, NamedFeatures):
        hint = f"pass --label COLUMN, or {hint}"
    if preprocessing.label is not None:
        hint = f"training read them from {preprocessing.label!r}; {hint}"
    raise InputError(f"this command requires {noun}, and {path} has none; {hint}")


def get_preprocessing(saved: SavedModel) -> Preprocessing:
    """Return the stored preprocessing, or an identity preprocessing for a model saved from Python."""
    if saved.preprocessing is not None:
        return saved.preprocessing
    model = saved.model
    labels = model.classes.tolist() if model.task == "classification" else []
    names = tuple(
        str(label).removesuffix(".0") if isinstance(label, float) else str(label) for label in labels
    )
    is_numeric = all(isinstance(label, int | float) for label in labels)
    features = _infer_features(saved)
    if isinstance(features, NamedFeatures) and any(isinstance(label, bool) for label in labels):
        is_numeric = False  # a table has them as the text True and False
    classes = tuple(map(float, labels)) if is_numeric else names
    return Preprocessing(features, classes, names, task=model.task)


def _infer_features(saved: SavedModel) -> Features:
    """Expect a table if the model was fitted on a data frame, and LIBSVM text otherwise."""
    model = saved.model
    if saved.encoding is not None:
        if saved.encoding.input_names is None:
            return NumberedFeatures(FeatureLayout(saved.encoding.input_count, False))
        return EncodedFeatures.from_encoding(saved.encoding)
    if isinstance(model.scorer, KernelScorer) and model.scorer.vectors is None:
        return KernelColumns(model.n_features, tuple(range(1, model.n_features + 1)))
    if model.columns is None:
        return NumberedFeatures(FeatureLayout(model.n_features, False))
    # There is no median to impute, so a missing value stays NaN and is rejected.
    columns = tuple(NumericColumn(name, math.nan, 0, 0.0, 1.0) for name in model.columns)
    return NamedFeatures(columns, "none")


def parse_class_label(text: str, preprocessing: Preprocessing) -> float | str:
    label: float | str = text
    if not isinstance(preprocessing.classes[0], str):
        with suppress(ValueError):
            label = float(text)
    if label not in preprocessing.classes:
        raise InputError(
            f"no class is named {text!r}; the classes are {format_names(preprocessing.class_names)}"
        )
    return label
