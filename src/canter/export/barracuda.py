"""Rewrites a graph for Barracuda, the engine of ML-Agents packages 1.x and 2.x.

Barracuda stores every tensor as four channels-last axes of floats, and its importers guess how
ONNX's axes map to those. They guess wrongly, often in silence, for transposes, reshapes, broadcasts
and softmaxes of three or more axes. The rewritten graph computes the same numbers from rows and
planes alone (see `flat_tensors`), with the nodes of `barracuda_nodes`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from canter.export.barracuda_nodes import BarracudaGraph, argmax
from canter.export.flat_tensors import Addresses, FlatTensors, UnsupportedError
from canter.export.graph import Graph, Node, Port, Value
from canter.unity.model_rules import (
    BARRACUDA_ELEMENTWISE,
    BARRACUDA_REDUCTIONS,
    BARRACUDA_TRIGONOMETRY,
)


class _Constant(NamedTuple):
    values: np.ndarray


_Tensor: TypeAlias = Addresses | _Constant


def for_barracuda(graph: Graph, *, legacy: bool) -> Graph:
    """Return a graph that Barracuda runs as ONNX defines `graph`, or raise `UnsupportedError`.

    `legacy` asks for a graph that the importer of Barracuda 1.2 and earlier reads too. An input
    with three axes changes its layout, which `as_fed` describes.
    """
    return _Rewriter(legacy).rewrite(graph)


def as_fed(rows: np.ndarray) -> np.ndarray:
    """The input that the graph sees when a sensor writes `rows[batch, count, width]`.

    ML-Agents fills the tensor in the order of its storage, where `count` is the innermost axis.
    """
    batch, count, width = rows.shape
    return rows.reshape(batch, width, count).swapaxes(1, 2)


class _Rewriter:
    def __init__(self, legacy: bool) -> None:
        self._legacy, self._graph = legacy, BarracudaGraph(legacy=legacy)
        self._flat = FlatTensors(legacy=legacy)

    def rewrite(self, graph: Graph) -> Graph:
        tensors: dict[str, _Tensor] = {k: _Constant(x) for k, x in graph.constants.items()}
        tensors |= {name: self._input(name, port) for name, port in graph.inputs.items()}
        needed = graph.needed()
        for name, node in graph.nodes.items():
            if name in needed:
                tensors[name] = self._apply(node, [tensors[each] for each in node.inputs])
        for name, port in graph.outputs.items():
            self._graph.output(name, self._output(tensors[name], port), port)
        return self._graph

    def _input(self, name: str, port: Port) -> Addresses:
        value, shape = self._graph.input(name, port), (1, *map(int, port.shape[1:]))
        if len(shape) != 3:
            return self._flat.add(value, shape)
        stored = value.transpose(0, 2, 1).reshape(-1, math.prod(shape))
        return self._flat.add(stored, (1, math.prod(shape))).reshape(shape)

    def _output(self, tensor: _Tensor, port: Port) -> Value:
        if isinstance(tensor, _Constant):
            return self._graph.constant(tensor.values)
        value = self._flat.value(tensor.reshape(1, -1))
        value = value if tensor.ndim == 2 else value.reshape(-1, *tensor.shape[1:])
        return value if port.dtype is np.float32 else value.astype(port.dtype)

    def _apply(self, node: Node, inputs: list[_Tensor]) -> _Tensor:
        operator, attributes, first = node.operator, node.attributes, inputs[0]
        # All values are floats until they are output. The rules cast only whole numbers.
        if operator in ("Identity", "Cast"):
            return first
        if operator in BARRACUDA_TRIGONOMETRY and self._legacy:
            raise UnsupportedError(f"the operator {operator}")
        if operator in BARRACUDA_ELEMENTWISE | {"Erf", "Sign"}:
            return self._elementwise(inputs, lambda x, *rest: x.op(operator, *rest, **attributes))
        if isinstance(first, _Constant):
            raise UnsupportedError(f"the operator {operator} on a constant")
        if operator == "Concat":
            return np.concatenate(_variables(operator, inputs), attributes["axis"])
        if operator == "MatMul" and not isinstance(inputs[1], _Constant):
            return self._product(first, inputs[1])
        if operator == "LSTM" and not attributes:  # The rule of `LSTM` has left it to be completed.
            return self._lstm(first, *_constants(operator, inputs[2:]))
        return self._with_constants(operator, first, _constants(operator, inputs[1:]), attributes)

    def _with_constants(
        self, operator: str, x: Addresses, constants: list[np.ndarray], given: dict[str, Any]
    ) -> Addresses:
        """Apply an operator whose inputs, after the first, are `constants`."""
        match operator:
            case "Reshape":
                return x.reshape([side or x.shape[n] for n, side in enumerate(constants[0])])
            case "Transpose":
                return x.transpose(given.get("perm"))
            case "Slice" if "axes" in given:
                for axis, *ends in zip(given["axes"], given["starts"], given["ends"], strict=True):
                    x = x.take(range(x.shape[axis])[slice(*ends)], axis)
                return x
            case "Gather":
                return x.take(constants[0], given.get("axis", 0))
            case "MatMul" if constants[0].ndim == 2:
                return self._dense(x, constants[0], np.zeros(constants[0].shape[1]))
            case "Gemm" if given == {"transB": 1}:
                return self._dense(x, constants[0].T, constants[1])
            case "Conv" | "MaxPool" | "AveragePool" if x.ndim == 4:
                return self._window(operator, x, constants, given)
            case "Softmax":
                rows = x.reshape(*x.shape[: given.get("axis", 1)], -1)
                return self._along(rows, -1, Value.softmax, rows.shape[-1]).reshape(x.shape)
            case "ArgMax" if given.get("keepdims", 1):
                size = x.shape[axis := given.get("axis", 0)]
                return self._along(x, axis, functools.partial(argmax, size=size))
            case "RandomNormalLike" | "RandomUniformLike" | "Multinomial":
                size = given.get("sample_size", 1) if operator == "Multinomial" else x.shape[-1]
                return self._along(
                    x, -1, lambda rows: rows.op(operator, **given).astype(np.float32), size
                )
            case _ if (
                operator in BARRACUDA_REDUCTIONS and given.get("keepdims", 1) and "axes" in given
            ):
                for axis in given["axes"]:
                    x = self._along(x, axis, lambda rows: rows.op(operator, axes=[1], keepdims=1))
                return x
        raise UnsupportedError(f"the operator {operator}")

    def _along(
        self, x: Addresses, axis: int, apply: Callable[[Value], Value], size: int = 1
    ) -> Addresses:
        """Apply a function of rows along `axis`, whose length becomes `size`."""
        moved = np.moveaxis(x, axis, -1)
        rows = moved.reshape(-1, moved.shape[-1])
        result = self._flat.add(apply(self._flat.value(rows)), (len(rows), size))
        return np.moveaxis(result.reshape(*moved.shape[:-1], size), -1, axis)

    def _elementwise(self, inputs: list[_Tensor], apply: Callable[..., Value]) -> Addresses:
        """Apply `apply` in planes if all variable inputs are planes alike, and else in rows."""
        is_constant = [isinstance(x, _Constant) for x in inputs]
        if all(is_constant):
            raise UnsupportedError("arithmetic on constants alone")
        arrays = np.broadcast_arrays(*(x.values if isinstance(x, _Constant) else x for x in inputs))
        main, *others = (x for x, y in zip(arrays, is_constant, strict=True) if not y)
        order, shape = (
            np.argsort(main, axis=None),
            self._flat.planes_shape(np.sort(main, axis=None)),
        )
        if not shape or any(self._flat.planes_shape(x.ravel()[order]) != shape for x in others):
            order, shape = np.arange(main.size), (main.size // main.shape[-1], main.shape[-1])
        arranged = [x.ravel()[order].reshape(shape) for x in arrays]
        if any(len(_shrunk(x, [0])) > 1 for x, y in zip(arranged, is_constant, strict=True) if y):
            # An agent has several rows, and a constant cannot differ between them.
            arranged = [x.reshape(1, -1) for x in arranged]
        shape, operands = arranged[0].shape, []
        for n, x in enumerate(arranged):
            if is_constant[n]:
                arranged[n] = x = _shrunk(x, range(x.ndim))
                operands.append(self._graph.constant(x[0] if x.ndim == 2 else x))
            else:
                # Barracuda 0.7 broadcasts a column wrongly over a batch.
                arranged[n] = x = _shrunk(x, [1] if x.ndim == 2 and not self._legacy else [])
                operands.append(self._flat.value(x))
        made = self._flat.add(apply(*operands), np.broadcast_shapes(*(x.shape for x in arranged)))
        return np.broadcast_to(made, shape).ravel()[np.argsort(order)].reshape(main.shape)

    def _dense(self, x: Addresses, weight: np.ndarray, bias: np.ndarray) -> Addresses:
        # Permuting the weight's rows costs the game nothing, and permuting the inputs would.
        order = np.argsort(x.reshape(-1, len(weight))[0], kind="stable")
        weight, (inputs, outputs) = weight[order].T, weight.shape

        def apply(rows: Value) -> Value:
            if not self._legacy:
                return rows.op("Gemm", weight, bias, transB=1)
            # The legacy importer may shuffle a Gemm's weights if its input was sliced or joined.
            pixel, kernel, one = rows.reshape(-1, inputs, 1, 1), weight[..., None, None], [1, 1]
            pixel = pixel.op("Conv", kernel, bias, kernel_shape=one, strides=one, pads=[0] * 4)
            return pixel.reshape(-1, outputs)

        return self._along(x[..., order], -1, apply, outputs)

    def _product(self, left: Addresses, right: Addresses) -> Addresses:
        """The matrix product of two variables, as in attention."""
        if self._legacy or left.shape[:-2] != right.shape[:-2] or left.ndim < 3:
            raise UnsupportedError("a MatMul of two variables")
        # Barracuda's own MatMul of such tensors corrupts the memory pool of its C# backend.
        (rows, inner), columns = left.shape[-2:], right.shape[-1]
        first = self._flat.value(left.swapaxes(-1, -2).reshape(-1, inner, rows, 1))
        second = self._flat.value(right.reshape(-1, inner, 1, columns))
        shape = math.prod(left.shape[:-2]), 1, rows, columns
        return self._flat.add((first * second).sum(1), shape).reshape(*left.shape[:-1], columns)

    def _window(
        self, operator: str, x: Addresses, constants: list[np.ndarray], given: dict[str, Any]
    ) -> Addresses:
        """A convolution or a pooling."""
        kernel = constants[0].shape[2:] if constants else given["kernel_shape"]
        given = {"kernel_shape": kernel, "strides": [1, 1], "pads": [0] * 4} | given
        if others := given.keys() - {"kernel_shape", "strides", "pads"}:
            raise UnsupportedError(f"a {operator} with {min(others)}")
        padded = np.add(x.shape[2:], given["pads"][:2]) + given["pads"][2:]
        sides = ((padded - kernel) // given["strides"] + 1).tolist()
        shape = len(x), len(constants[0]) if constants else x.shape[1], *sides
        return self._flat.add(self._flat.value(x).op(operator, *constants, **given), shape)

    def _lstm(self, x: Addresses, *weights: np.ndarray) -> Addresses:
        """One step of ONNX's LSTM, whose state is all of `recurrent_in`. Returns the next state."""
        units = weights[1].shape[-1]
        halves = Value(self._graph, "recurrent_in", 3).split([units] * 2)
        step = self._flat.value(x).reshape(-1, 1, x.size).transpose(1, 0, 2)
        state, no_lengths = (half.transpose(1, 0, 2) for half in halves), Value(self._graph, "", 0)
        output = step.op("LSTM", *weights, no_lengths, *state, hidden_size=units)
        halves = [self._graph.further_output(output, 3).reshape(-1, units) for _ in range(2)]
        return np.hstack([self._flat.add(half, (1, units)) for half in halves])


def _variables(operator: str, inputs: Sequence[_Tensor]) -> list[Addresses]:
    if len(found := [x for x in inputs if not isinstance(x, _Constant)]) < len(inputs):
        raise UnsupportedError(f"the operator {operator} on a constant")
    return found


def _constants(operator: str, inputs: Sequence[_Tensor]) -> list[np.ndarray]:
    if len(found := [x.values for x in inputs if isinstance(x, _Constant)]) < len(inputs):
        raise UnsupportedError(f"the operator {operator} on several variables")
    return found


def _shrunk(array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """`array` with length 1 on each of `axes` along which it does not vary."""
    for axis in axes:
        first = array.take([0], axis)
        array = first if (array == first).all() else array
    return array
