"""Builds an ONNX graph with NumPy-like operations. Only `Graph.model` imports `onnx`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from canter.core.errors import import_extra

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto, ValueInfoProto

Operand: TypeAlias = "Value | ArrayLike"
"""An input of an operator: a graph value, or numbers that become a float32 constant."""

OPSET = 9
"""The ONNX opset that every Unity release imports. Other runtimes accept it too."""
_IR_VERSION = 4


class Node(NamedTuple):
    """One operator call in a graph. Its inputs are given by their names."""

    operator: str
    inputs: tuple[str, ...]
    attributes: dict[str, Any]
    further_outputs: tuple[str, ...] = ()
    """The names of its outputs after the first."""


class Port(NamedTuple):
    """An input or an output of a model. A string in `shape` names a dynamic axis."""

    dtype: type
    shape: tuple[int | str, ...]
    meaning: str


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in an ONNX graph under construction. Each operation on it adds a node.

    Numbers and arrays that are combined with a `Value` become float32 constants.
    """

    graph: "Graph"
    name: str
    rank: int

    __array_priority__ = 1000  # So that `array * value` comes here.

    def op(
        self, operator: str, *others: Operand, rank: int | None = None, **attributes: object
    ) -> "Value":
        """Apply any single-output operator of the opset, with this value as its first input.

        `rank` is the result's number of axes. By default it is the highest rank among the inputs.
        """
        return self.graph.op(operator, self, *others, rank=rank, **attributes)

    def reshape(self, *shape: int) -> "Value":
        """Reshape the tensor. In `shape`, -1 is inferred, and 0 keeps the size of that axis."""
        return self.op("Reshape", self.graph.constant(shape, np.int64), rank=len(shape))

    def transpose(self, *axes: int) -> "Value":
        """Permute the axes. Two transpositions in a row become one node, or none."""
        source, order = self, list(axes)
        if (node := self.graph.nodes.get(self.name)) and node.operator == "Transpose":
            source = Value(self.graph, node.inputs[0], self.rank)
            order = np.asarray(node.attributes["perm"])[order].tolist()
        return source if order == sorted(order) else source.op("Transpose", perm=order)

    def slice(self, start: int, stop: int, axis: int = -1) -> "Value":
        return self.op("Slice", starts=[start], ends=[stop], axes=[axis % self.rank])

    def split(self, sizes: Sequence[int], axis: int = -1) -> "list[Value]":
        """Consecutive slices of these `sizes` along `axis`."""
        ends = np.cumsum(sizes).tolist()
        return [self.slice(end - size, end, axis) for size, end in zip(sizes, ends, strict=True)]

    def concat(self, *others: "Value", axis: int = -1) -> "Value":
        return self.op("Concat", *others, axis=axis % self.rank) if others else self

    def sum(self, axis: int = -1) -> "Value":
        """The sum along `axis`. Like `mean` and `argmax`, it keeps the axis, with size 1."""
        return self.op("ReduceSum", axes=[axis % self.rank], keepdims=1)

    def mean(self, axis: int = -1) -> "Value":
        return self.op("ReduceMean", axes=[axis % self.rank], keepdims=1)

    def argmax(self, axis: int = -1) -> "Value":
        return self.op("ArgMax", axis=axis % self.rank, keepdims=1)

    def softmax(self) -> "Value":
        """Softmax over the last axis. The node states the axis, as runtimes' defaults differ."""
        return self.op("Softmax", axis=self.rank - 1)

    def clip(self, low: float, high: float) -> "Value":
        return self.op("Clip", min=float(low), max=float(high))

    def astype(self, dtype: type) -> "Value":
        return self.op("Cast", to=np.dtype(dtype))

    def __add__(self, other: Operand) -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: Operand) -> "Value":
        return self.op("Sub", other)

    def __rsub__(self, other: Operand) -> "Value":
        return self.graph.op("Sub", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self.op("Div", other)

    def __matmul__(self, other: Operand) -> "Value":
        return self.op("MatMul", other)

    __radd__, __rmul__ = __add__, __mul__


def concat(values: Sequence[Value], axis: int = -1) -> Value:
    return values[0].concat(*values[1:], axis=axis)


class Graph:
    """An ONNX graph under construction: its nodes, constants, inputs and outputs."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        """The nodes by the name of their output, in topological order."""
        self.constants: dict[str, np.ndarray] = {}
        self.inputs: dict[str, Port] = {}
        self.outputs: dict[str, Port] = {}
        self.has_lstm_operator = False
        """Whether an LSTM is one node, for `barracuda` to complete, and not basic operators."""

    def input(self, name: str, port: Port) -> Value:
        """Declare an input. The model leaves the input out if no output depends on it."""
        self.inputs[name] = port
        return Value(self, name, len(port.shape))

    def output(self, name: str, value: Value, port: Port) -> None:
        """Declare `value` as an output of the model, under `name`."""
        self.nodes[name], self.outputs[name] = Node("Identity", (value.name,), {}), port

    def constant(self, values: ArrayLike, dtype: type = np.float32) -> Value:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = np.array(values, dtype)
        return Value(self, name, np.ndim(values))

    def op(
        self, operator: str, *inputs: Operand, rank: int | None = None, **attributes: object
    ) -> Value:
        """Add a node, and return its output. See `Value.op`."""
        values = [each if isinstance(each, Value) else self.constant(each) for each in inputs]
        name = f"{operator}_{len(self.nodes)}"
        self.nodes[name] = Node(operator, tuple(value.name for value in values), attributes)
        return Value(self, name, max(value.rank for value in values) if rank is None else rank)

    def further_output(self, first: Value, rank: int) -> Value:
        """Add one more output to the node whose first output is `first`."""
        node = self.nodes[first.name]
        name = f"{first.name}_{len(node.further_outputs) + 1}"
        self.nodes[first.name] = node._replace(further_outputs=(*node.further_outputs, name))
        return Value(self, name, rank)

    def description(self) -> dict[str, object]:
        """The type, shape and meaning of each input and output, as data for JSON."""

        def plain(ports: Mapping[str, Port]) -> dict[str, object]:
            return {
                name: {"dtype": np.dtype(dtype).name, "shape": list(shape), "meaning": meaning}
                for name, (dtype, shape, meaning) in ports.items()
                if name in needed
            }

        needed = self.needed()
        return {"inputs": plain(self.inputs), "outputs": plain(self.outputs)}

    def model(self, metadata: dict[str, str]) -> "ModelProto":
        """The finished ONNX model, without the nodes and inputs that no output needs."""
        onnx, needed = import_extra("onnx", "export"), self.needed()
        helper, code_of = onnx.helper, onnx.helper.np_dtype_to_tensor_dtype

        def ports(named: Mapping[str, Port]) -> "list[ValueInfoProto]":
            return [
                helper.make_tensor_value_info(name, code_of(np.dtype(dtype)), shape, meaning)
                for name, (dtype, shape, meaning) in named.items()
                if name in needed
            ]

        def node(name: str, call: Node) -> "NodeProto":
            operator, inputs, attributes, others = call
            coded = {k: code_of(x) if isinstance(x, np.dtype) else x for k, x in attributes.items()}
            return helper.make_node(operator, inputs, [name, *others], f"node_{name}", **coded)

        graph = helper.make_graph(
            [node(name, each) for name, each in self.nodes.items() if name in needed],
            "policy",
            ports(self.inputs),
            ports(self.outputs),
            [onnx.numpy_helper.from_array(x, k) for k, x in self.constants.items() if k in needed],
        )
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(
            graph, ir_version=_IR_VERSION, opset_imports=opsets, producer_name="canter"
        )
        helper.set_model_props(model, metadata)
        return model

    def needed(self) -> set[str]:
        """The names of the values that some output depends on."""
        needed = set(self.outputs)
        for name, node in reversed(self.nodes.items()):
            if not needed.isdisjoint((name, *node.further_outputs)):
                needed.update((name, *node.inputs))
        return needed
