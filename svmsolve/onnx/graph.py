"""A builder of ONNX graphs that tracks each tensor's dtype."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from svmsolve.errors import TooLargeError, UnsupportedError

try:
    from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
except ModuleNotFoundError as error:
    raise UnsupportedError("ONNX export needs the onnx package; run pip install 'svmsolve[onnx]'") from error

OPSET = 19  # the first in which Equal compares strings
MAX_CONSTANT_BYTES = 2**31 - 2**24  # protobuf's limit on a message, less a margin for the nodes
BOOLEAN_OPERATORS = {"Equal", "Greater", "GreaterOrEqual", "IsNaN"}
# The opset from which each operator takes its list of integers as an input, and not as an attribute.
LIST_INPUT_OPSETS = {"ReduceSum": 13, "Split": 13, "ReduceL1": 18, "ReduceMin": 18, "ReduceSumSquare": 18}

type Shape = Sequence[int | str | None]


class Tensor(NamedTuple):
    name: str
    dtype: np.dtype[Any]  # object for strings

    def describe_type(self, shape: Shape | None = None) -> ValueInfoProto:
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)


class Graph:
    def __init__(self, opset: int = OPSET, names: Iterator[str] | None = None) -> None:
        self.opset = opset
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._names = names or (f"svmsolve_{index}" for index in count())
        self._constant_bytes = 0

    def require_opset(self, opset: int) -> None:
        if self.opset < opset:
            raise UnsupportedError(f"this model needs target_opset={opset} or later, not {self.opset}")

    def create_tensor(self, dtype: DTypeLike) -> Tensor:
        return Tensor(next(self._names), np.dtype(dtype))

    def add_constant(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        tensor = self.create_tensor(dtype)
        self._constant_bytes += np.size(values) * tensor.dtype.itemsize
        if self._constant_bytes > MAX_CONSTANT_BYTES:
            raise TooLargeError("the model exceeds ONNX's limit of 2 GB; use svmsolve.save")
        self.constants.append(numpy_helper.from_array(np.asarray(values, tensor.dtype), tensor.name))
        return tensor

    def add_node(
        self, operator: str, *operands: Tensor | ArrayLike, dtype: DTypeLike | None = None, **attributes: Any
    ) -> Tensor:
        """`dtype` is the result's, by default the first tensor's. Other operands become constants of it."""
        if dtype is None:
            dtype = next(operand.dtype for operand in operands if isinstance(operand, Tensor))
        inputs = [each if isinstance(each, Tensor) else self.add_constant(each, dtype) for each in operands]
        output = self.create_tensor(bool if operator in BOOLEAN_OPERATORS else dtype)
        self._append_node(operator, inputs, [output], attributes)
        return output

    def _append_node(
        self, operator: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], attributes: dict[str, Any]
    ) -> None:
        input_names, output_names = ([tensor.name for tensor in tensors] for tensors in (inputs, outputs))
        self.nodes.append(
            helper.make_node(operator, input_names, output_names, output_names[0], **attributes)
        )

    def add_cast(self, tensor: Tensor, dtype: DTypeLike) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        return self.add_node("Cast", tensor, dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def add_gather(self, tensor: Tensor, indices: ArrayLike, axis: int = 1) -> Tensor:
        return self.add_node("Gather", tensor, self.add_constant(indices), axis=axis)

    def add_reshape(self, tensor: Tensor, *shape: int) -> Tensor:
        return self.add_node("Reshape", tensor, self.add_constant(shape))

    def add_reduction(self, operator: str, tensor: Tensor, axis: int, keepdims: bool = False) -> Tensor:
        if self.opset < LIST_INPUT_OPSETS[operator]:
            return self.add_node(operator, tensor, axes=[axis], keepdims=int(keepdims))
        return self.add_node(operator, tensor, self.add_constant([axis]), keepdims=int(keepdims))

    def add_split(self, tensor: Tensor, widths: list[int]) -> list[Tensor]:
        """Split a matrix into blocks of columns."""
        blocks = [self.create_tensor(tensor.dtype) for _ in widths]
        if self.opset < LIST_INPUT_OPSETS["Split"]:
            self._append_node("Split", [tensor], blocks, {"axis": 1, "split": widths})
        else:
            self._append_node("Split", [tensor, self.add_constant(widths)], blocks, {"axis": 1})
        return blocks

    def add_scan(self, add_body: Callable[..., Tensor], *inputs: Tensor, shape: Shape) -> Tensor:
        """Loop over the last input's first axis, with `add_body(subgraph, *state, item)`.

        With one input, the result stacks the body's results. With two, the first is the initial state, the
        body returns the next state, and the result is the final state. `shape` is that of the body's result.
        """
        body = Graph(self.opset, self._names)
        body._constant_bytes = self._constant_bytes
        parameters = [body.create_tensor(tensor.dtype) for tensor in inputs]
        result = add_body(body, *parameters)
        self._constant_bytes = body._constant_bytes
        proto = body.build_proto(
            [tensor.describe_type() for tensor in parameters], [result.describe_type(shape)]
        )
        return self.add_node("Scan", *inputs, body=proto, num_scan_inputs=1)

    def add_row_loop(self, add_body: Callable[["Graph", Tensor], Tensor], X: Tensor, width: int) -> Tensor:
        """Map each row of X to `width` numbers. An empty X is padded, since Scan rejects it."""
        row_count = self.add_gather(self.add_node("Shape", X, dtype=np.int64), [0], axis=0)
        is_empty = self.add_cast(self.add_node("Equal", row_count, 0), np.int64)
        padded = self.add_node("Pad", X, self.add_node("Mul", is_empty, [0, 0, 1, 0]))
        results = self.add_scan(add_body, padded, shape=[width])
        start = self.add_constant([0])
        return self.add_node("Slice", results, start, row_count, start)

    def rename_tensor(self, tensor: Tensor, name: str) -> Tensor:
        """Name an output, without the cost of an Identity node. The old name becomes invalid."""
        for node in self.nodes:
            for names in node.input, node.output:
                names[:] = [name if each == tensor.name else each for each in names]
        return Tensor(name, tensor.dtype)

    def build_proto(self, inputs: list[ValueInfoProto], outputs: list[ValueInfoProto]) -> GraphProto:
        return helper.make_graph(self.nodes, next(self._names), inputs, outputs, self.constants)

    def build_model(self, inputs: list[ValueInfoProto], outputs: list[ValueInfoProto]) -> ModelProto:
        """Use the oldest IR version for the opset, so that older runtimes accept the model."""
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model_gen_version(self.build_proto(inputs, outputs), opset_imports=opsets)
