"""The converter that skl2onnx calls. Its outputs are those of skl2onnx for scikit-learn's SVMs."""

from itertools import count
from typing import Any

import numpy as np
from onnx import helper, numpy_helper
from skl2onnx.common import data_types

from svmsolve.errors import UnsupportedError
from svmsolve.onnx.decisions import add_decision, add_labels, add_probabilities, convert_labels
from svmsolve.onnx.graph import Graph, Tensor
from svmsolve.onnx.scores import add_scores
from svmsolve.results.model import Model

MIN_OPSET = 12
DEFAULT_OPTIONS = {"zipmap": True, "raw_scores": False}
TENSOR_TYPES = {
    "float32": data_types.FloatTensorType,
    "float64": data_types.DoubleTensorType,
    "int64": data_types.Int64TensorType,
    "object": data_types.StringTensorType,
}


class Converter:
    """Replaces the estimator in skl2onnx's topology, which rejects options for an unregistered class."""

    def __init__(self, estimator: Any) -> None:
        self._estimator = estimator
        self._model: Model = estimator.model_
        self._has_probabilities = self._model.sigmoids is not None and hasattr(estimator, "predict_proba")
        self._has_zipmap = False

    def onnx_converter(self) -> Any:
        return self.convert_operator

    def onnx_shape_calculator(self) -> Any:
        return self.set_output_types

    def declare_outputs(self, scope: Any, inputs: list[Any]) -> list[Any]:
        options = dict(DEFAULT_OPTIONS)
        for key in type(self._estimator), id(self._estimator):
            options |= (scope.options or {}).get(key, {})
        for name, value in options.items():
            if value and (name not in DEFAULT_OPTIONS or value is not True):
                raise UnsupportedError(
                    f"the option {name}={value!r} is not supported; "
                    "pass only zipmap and raw_scores, as booleans"
                )
        self._has_probabilities &= not options["raw_scores"]
        self._has_zipmap = self._has_probabilities and bool(options["zipmap"])
        scope.replace_raw_operator(self._estimator, self, None)
        names = {
            "regression": ["variable"],
            "one_class": ["label", "scores"],
            "classification": ["label", "probabilities"],
        }[self._model.task]
        if self._has_zipmap:
            names = ["output_label", "output_probability"]
        return list(map(scope.declare_local_variable, names, self._create_output_types(inputs[0])))

    def set_output_types(self, operator: Any) -> None:
        for output, output_type in zip(
            operator.outputs, self._create_output_types(operator.inputs[0]), strict=True
        ):
            output.set_type(output_type)

    @property
    def _scores_pairs(self) -> bool:
        shape = getattr(self._estimator, "decision_function_shape", None)
        return self._model.scheme == "ovo" and shape == "ovo" and not self._has_probabilities

    @property
    def _score_width(self) -> int:
        """A binary LinearSVC has the column f, and a binary SVC the columns f and −f."""
        is_linear_estimator = not hasattr(type(self._estimator), "support_")
        has_problem_columns = self._scores_pairs or (is_linear_estimator and not self._has_probabilities)
        if self._model.task != "classification" or has_problem_columns:
            return len(self._model.scorer.b)
        return len(self._model.classes)

    def _create_output_types(self, variable: Any) -> list[Any]:
        score_type = TENSOR_TYPES[_get_score_dtype(variable).name]([None, self._score_width])
        if self._model.task == "regression":
            return [score_type]
        label_shape = [None, 1] if self._model.task == "one_class" else [None]
        label_type = TENSOR_TYPES[convert_labels(self._model.classes).dtype.name]
        if self._has_zipmap:
            map_type = data_types.DictionaryType(label_type([]), data_types.FloatTensorType([]))
            score_type = data_types.SequenceType(map_type)
        return [label_type(label_shape), score_type]

    def convert_operator(self, scope: Any, operator: Any, container: Any) -> None:
        model = self._model
        names = (scope.get_unique_variable_name(f"svmsolve_{index}") for index in count())
        graph = Graph(container.target_opset_onnx, names)
        graph.require_opset(MIN_OPSET)
        dtype = _get_score_dtype(operator.inputs[0])
        blocks = [graph.add_cast(Tensor(each.full_name, _get_dtype(each)), dtype) for each in operator.inputs]
        X = blocks[0] if len(blocks) == 1 else graph.add_node("Concat", *blocks, axis=1)
        widths = [variable.type.shape[-1] for variable in operator.inputs if variable.type.shape]
        if widths and all(isinstance(width, int) for width in widths) and sum(widths) != model.n_features:
            raise UnsupportedError(f"the input has {sum(widths)} columns, expected {model.n_features}")
        scores = add_scores(graph, model, X, dtype == np.float32)
        decision = add_decision(graph, model, scores)
        if model.task != "regression":
            labels = add_labels(graph, model, scores, decision)
            if model.task == "one_class":
                labels = graph.add_reshape(labels, -1, 1)
            graph.rename_tensor(labels, operator.outputs[0].full_name)
        if self._has_probabilities:
            values = add_probabilities(graph, model, scores)
        elif self._scores_pairs:
            values = graph.add_node("Neg", scores)
        elif self._score_width > len(model.scorer.b):
            values = graph.add_node("Mul", scores, [1, -1])
        else:
            values = decision if len(model.scorer.b) > 1 else scores
        values = graph.add_cast(values, np.float32 if self._has_zipmap else dtype)
        if not self._has_zipmap:
            graph.rename_tensor(values, operator.outputs[-1].full_name)
        _copy_graph(graph, container)
        if self._has_zipmap:
            self._add_zipmap(container, values.name, operator.outputs[-1].full_name)

    def _add_zipmap(self, container: Any, input_name: str, output_name: str) -> None:
        labels = convert_labels(self._model.classes)
        attributes = {
            "classlabels_strings" if labels.dtype == object else "classlabels_int64s": labels.tolist()
        }
        container.add_node("ZipMap", input_name, output_name, op_domain="ai.onnx.ml", **attributes)


def _get_dtype(variable: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(data_types.guess_numpy_type(variable.type))
    return dtype


def _get_score_dtype(variable: Any) -> np.dtype[Any]:
    return np.dtype(np.float64 if isinstance(variable.type, data_types.DoubleTensorType) else np.float32)


def _copy_graph(graph: Graph, container: Any) -> None:
    for constant in graph.constants:
        is_text = bool(constant.string_data)  # skl2onnx copies only the raw_data of a TensorProto
        content = numpy_helper.to_array(constant).tolist() if is_text else constant
        container.add_initializer(constant.name, constant.data_type, list(constant.dims), content)
    for node in graph.nodes:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        container.add_node(
            node.op_type, list(node.input), list(node.output), op_version=graph.opset, **attributes
        )
