"""Builds a saved model's ONNX model: its inputs, its preprocessing, its predictor and its outputs."""

import json
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from svmsolve.errors import InputError, UnsupportedError
from svmsolve.io.column_encoding import NO_FEATURE, Category, ColumnEncoding, NumericInput, OneHotInput
from svmsolve.io.libsvm.features import KernelColumns
from svmsolve.io.messages import format_names
from svmsolve.io.model_file.saved_model import SavedModel, get_feature_scaling
from svmsolve.io.scaling import ColumnScaling
from svmsolve.io.tables.features import NamedFeatures, NumericColumn
from svmsolve.io.tables.text import MISSING_MARKERS
from svmsolve.onnx.decisions import add_decision, add_labels, add_probabilities, convert_labels
from svmsolve.onnx.graph import Graph, Tensor
from svmsolve.onnx.scores import add_scores

MATRIX_INPUT = "X"
ROW_DIMENSION = "rows"
STRING = np.dtype(object)


class OnnxExport:
    """`dtype` is that of the numeric inputs, the scores and the probabilities."""

    def __init__(self, saved: SavedModel, dtype: DTypeLike) -> None:
        if dtype not in ("float32", "float64", np.float32, np.float64):
            raise InputError(f"dtype must be 'float32' or 'float64', not {dtype!r}")
        self._saved = saved
        self._dtype = np.dtype(dtype)
        self._graph = Graph()
        self._inputs: dict[Tensor, int] = {}  # the number of columns of each
        self._outputs: dict[Tensor, list[int]] = {}  # the dimensions after the first
        self._column_names = saved.model.columns  # of MATRIX_INPUT
        X = self._add_features()
        if (scaling := get_feature_scaling(saved)) is not None:
            X = _add_scaling(self._graph, scaling, X)
        for name, (tensor, shape) in self._add_predictions(X).items():
            while any(name == each.name for each in self._inputs):  # a column may have an output's name
                name = f"output_{name}"
            self._outputs[self._graph.rename_tensor(tensor, name)] = shape

    def serialize_model(self) -> bytes:
        inputs = [tensor.describe_type([ROW_DIMENSION, width]) for tensor, width in self._inputs.items()]
        outputs = [tensor.describe_type([ROW_DIMENSION, *shape]) for tensor, shape in self._outputs.items()]
        model = self._graph.build_model(inputs, outputs)
        model.producer_name = "svmsolve"
        for key, values in (
            ("classes", convert_labels(self._saved.classes).tolist()),
            ("columns", self._column_names),
        ):
            if values:
                model.metadata_props.add(key=key, value=json.dumps(values))
        return bytes(model.SerializeToString())

    def describe_usage(self) -> list[str]:
        """Return the notes needed to deploy the exported model."""
        inputs = [
            f"{tensor.name!r} ({'string' if tensor.dtype == STRING else tensor.dtype}, rows x {width})"
            for tensor, width in self._inputs.items()
        ]
        outputs = [repr(tensor.name) for tensor in self._outputs]
        notes = [f"Inputs: {', '.join(inputs)}.", f"Outputs: {', '.join(outputs)}."]
        if self._column_names:
            notes.append(f"Columns of {MATRIX_INPUT!r}: {', '.join(map(repr, self._column_names))}.")
        if any(tensor.dtype == STRING for tensor in self._inputs):
            notes.append("A string must match its category exactly; pass '' for a missing one.")
        return notes

    def _add_input(self, name: str, width: int, dtype: np.dtype[Any]) -> Tensor:
        self._inputs[Tensor(name, dtype)] = width
        return Tensor(name, dtype)

    def _add_features(self) -> Tensor:
        features = None if self._saved.preprocessing is None else self._saved.preprocessing.features
        if isinstance(features, KernelColumns):
            X = self._add_input(MATRIX_INPUT, features.max_index, self._dtype)
            return self._graph.add_gather(X, np.array(features.serials) - 1)
        encoding = (
            _convert_features(features) if isinstance(features, NamedFeatures) else self._saved.encoding
        )
        if encoding is None:
            return self._add_input(MATRIX_INPUT, self._saved.model.n_features, self._dtype)
        return self._add_encoding(encoding)

    def _add_encoding(self, encoding: ColumnEncoding) -> Tensor:
        """The input is one matrix, or one tensor per column if a column is text or is named and unused."""
        graph = self._graph
        dtypes = _get_source_dtypes(encoding, self._dtype)
        is_complete = len(dtypes) == encoding.input_count or encoding.input_names is None
        matrix = None
        if is_complete and STRING not in dtypes.values():
            matrix = self._add_input(MATRIX_INPUT, encoding.input_count, self._dtype)
            self._column_names = encoding.input_names
        else:
            self._column_names = None
            inputs = {
                source: self._add_input(encoding.get_input_name(source) or f"x{source}", 1, dtypes[source])
                for source in sorted(dtypes)
            }

        def add_columns(sources: list[int]) -> Tensor:
            if matrix is not None:
                return graph.add_gather(matrix, sources)
            return graph.add_node("Concat", *(inputs[source] for source in sources), axis=1)

        blocks = []
        for column_type, group in groupby((column for column in encoding.columns if column.width), type):
            columns: list[Any] = list(group)
            if column_type is NumericInput:
                blocks.append(_add_imputation(graph, columns, add_columns([each.source for each in columns])))
                continue
            for column in columns:
                name = encoding.get_input_name(column.source)
                blocks.append(_add_one_hot(graph, column, name, add_columns([column.source])))
        return graph.add_node("Concat", *blocks, axis=1)

    def _add_predictions(self, X: Tensor) -> dict[str, tuple[Tensor, list[int]]]:
        """Return the outputs by name, each with its dimensions after the first."""
        graph, model = self._graph, self._saved.model
        scores = add_scores(graph, model, X, self._dtype == np.float32)
        decision = add_decision(graph, model, scores)
        if model.task == "regression":
            return {"prediction": (graph.add_cast(decision, self._dtype), [])}
        labels = add_labels(graph, model, scores, decision)
        shape = [len(model.classes)] if len(model.scorer.b) > 1 else []
        if self._saved.scores_pairs:
            decision, shape = graph.add_node("Neg", scores), [len(model.scorer.b)]
        outputs = {"label": (labels, []), "scores": (graph.add_cast(decision, self._dtype), shape)}
        if model.sigmoids is not None:
            probabilities = graph.add_cast(add_probabilities(graph, model, scores), self._dtype)
            outputs["probabilities"] = probabilities, [len(model.classes)]
        return outputs


def _convert_features(features: NamedFeatures) -> ColumnEncoding:
    """The imputation and one-hot encoding of `svmsolve train`, without its scaling."""
    if date_names := [name for name, _ in features.dates]:
        raise UnsupportedError(
            f"ONNX has no operator that parses the dates in {format_names(date_names)}; "
            "convert those columns to numbers before training, or --ignore them"
        )
    columns: list[NumericInput | OneHotInput] = []
    for source, column in enumerate(features.columns):
        if isinstance(column, NumericColumn):
            columns.append(NumericInput(source, column.fill))
            continue
        codes = {category: code for code, category in enumerate(column.categories)}
        if "" in codes:
            codes = dict.fromkeys(sorted(MISSING_MARKERS), codes[""]) | codes
        columns.append(
            OneHotInput(source, tuple(codes), tuple(codes.values()), len(column.categories), NO_FEATURE)
        )
    return ColumnEncoding(len(columns), tuple(column.name for column in features.columns), tuple(columns))


def _is_missing(category: Category) -> bool:
    return category is None or category != category


def _get_source_dtypes(encoding: ColumnEncoding, numeric_dtype: np.dtype[Any]) -> dict[int, np.dtype[Any]]:
    """The dtype of each input column that the encoding reads."""
    is_text: dict[int, set[bool]] = {}
    for column in encoding.columns:
        values = [0] if isinstance(column, NumericInput) else column.categories
        is_text.setdefault(column.source, set()).update(
            isinstance(value, str) for value in values if not _is_missing(value)
        )
    if mixed := [encoding.get_input_name(source) for source, flags in is_text.items() if len(flags) > 1]:
        raise UnsupportedError(
            f"an ONNX input has one type, but {format_names(mixed)} has both text and numbers; "
            "convert it to one type before fitting"
        )
    return {source: STRING if True in flags else numeric_dtype for source, flags in is_text.items()}


def _add_imputation(graph: Graph, columns: list[NumericInput], values: Tensor) -> Tensor:
    numbers = graph.add_cast(values, np.float64)
    if all(column.fill is None for column in columns):
        return numbers
    is_missing = _add_matches(
        graph, values, [np.nan if each.fill is None else each.missing_value for each in columns]
    )
    fills = [np.nan if column.fill is None else column.fill for column in columns]
    return graph.add_node("Where", is_missing, fills, numbers, dtype=np.float64)


def _add_matches(graph: Graph, values: Tensor, expected: list[Any]) -> Tensor:
    """values == expected, where NaN matches NaN."""
    matches = graph.add_node("Equal", values, expected)
    if any(is_nan := list(map(_is_missing, expected))):
        nan_matches = graph.add_node("And", graph.add_node("IsNaN", values), is_nan)
        return graph.add_node("Or", matches, nan_matches)
    return matches


def _add_one_hot(graph: Graph, column: OneHotInput, name: str, values: Tensor) -> Tensor:
    missing_value = "" if values.dtype == STRING else np.nan
    categories = [missing_value if _is_missing(category) else category for category in column.categories]
    pairs = zip(column.categories, column.codes, strict=True)
    if len({code for category, code in pairs if _is_missing(category) or category == ""}) > 1:
        raise UnsupportedError(
            f"the pipeline distinguishes None, NaN or '' in {name!r}, and ONNX has one missing value; "
            "replace them with one value before fitting"
        )
    if values.dtype != STRING:
        numbers = [category for category in column.categories if not _is_missing(category)]
        if len(set(np.array(numbers, values.dtype).tolist())) < len(set(numbers)):
            raise UnsupportedError(
                f"two categories of {name!r} are equal in {values.dtype}; export with dtype float64, "
                "or convert the column to text before fitting"
            )
    # ArgMax gives the first match, or else the index after the categories. If an unknown category is an
    # error, `codes` lacks that index, so the runtime rejects it.
    matches = graph.add_cast(_add_matches(graph, values, categories), np.float32)
    padded = graph.add_node("Pad", matches, graph.add_constant([0, 0, 0, 1]), 0.5)
    indices = graph.add_node("ArgMax", padded, dtype=np.int64, axis=1)
    unknown_codes = [] if column.unknown_code is None else [column.unknown_code]
    codes = graph.add_node("Gather", [*column.codes, *unknown_codes], indices)
    graph.nodes[-1].name += f": reject an unknown category in {name!r}"  # appears in the runtime's error
    return graph.add_cast(graph.add_node("Equal", codes, np.arange(column.width)), np.float64)


def _add_scaling(graph: Graph, scaling: ColumnScaling, X: Tensor) -> Tensor:
    """In float64, since float32 would round the shift of a column that is far from the origin."""
    X = graph.add_node("Sub", graph.add_cast(X, np.float64), scaling.shifts)
    X = graph.add_node("Div", X, scaling.divisors)
    if scaling.limits is None:
        return X
    return graph.add_node("Min", graph.add_node("Max", X, scaling.limits.lows), scaling.limits.highs)
