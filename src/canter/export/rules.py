"""Export rules: for each class of network layer, a function that builds its ONNX nodes."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from canter.core.errors import UsageError
from canter.export.graph import Operand, Value, concat
from canter.networks.attention import ATTENTION_HEADS, Attention
from canter.networks.body import MLP, Hypernetwork
from canter.networks.convolution import Convolution
from canter.networks.encoders import ConvEncoder, ResNet, WithDense
from canter.networks.heads import Head
from canter.networks.layers import EPSILON, NEGATIVE_SLOPE, Dense, LayerNorm
from canter.networks.lstm import LSTM
from canter.networks.residual import BatchNorm, ResidualMLP

Rule = TypeVar("Rule", bound=Callable[..., object])

FORBIDDEN = -1e9
"""The score of a masked choice or a padding row, so low that no softmax or argmax picks it."""

_RULES: dict[type, Callable[..., object]] = {}


def export_rule(layer: type) -> Callable[[Rule], Rule]:
    """A decorator that registers a function as the export rule of a class of layer or head.

    The function takes an instance and then the arguments of its `__call__`, as `Value`s.
    """

    def add(rule: Rule) -> Rule:
        _RULES[layer] = rule
        return rule

    return add


def emit(layer: object, *inputs: object) -> Any:
    """Add the nodes of `layer(*inputs)` to the graph, and return what the layer's rule returns.

    A subclass uses its parent's rule unless it overrides `__call__`. Raises a `UsageError` if there
    is no rule.
    """
    for kind in type(layer).__mro__:
        if kind in _RULES:
            return _RULES[kind](layer, *inputs)
        if "__call__" in vars(kind):
            break
    name = type(layer).__name__
    parameters = "head, features, mask" if isinstance(layer, Head) else "layer, values"
    raise UsageError(
        f"the layer {name} has no export rule. Beside it, write a function `({parameters})` that "
        f"does in ONNX what its __call__ does, decorated with @canter.extend.export_rule({name}). "
        "docs/extending.md has an example."
    )


def swish(values: Value) -> Value:
    return values * values.op("Sigmoid")


def standardised(values: Value) -> Value:
    """`values` with mean 0 and variance 1 along the last axis, as in layer normalisation."""
    centred = values - values.mean()
    return centred / ((centred * centred).mean() + EPSILON).op("Sqrt")


def where(flags: Value, values: Value, otherwise: Operand) -> Value:
    """`values` where `flags` is 1 and `otherwise` where it is 0. Both must be finite."""
    return flags * values + (1 - flags) * otherwise


_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "tanh": lambda values: values.op("Tanh"),
    "relu": lambda values: values.op("Relu"),
    "elu": lambda values: values.op("Elu"),
    "swish": swish,
    "gelu": lambda values: values * ((values * math.sqrt(0.5)).op("Erf") + 1) * 0.5,
    "leaky_relu": lambda values: values.op("LeakyRelu", alpha=NEGATIVE_SLOPE),
}


@export_rule(Dense)
def _dense(layer: Dense, inputs: Value) -> Value:
    if inputs.rank == 2:
        return inputs.op("Gemm", layer.weight.T, layer.bias, transB=1)
    return inputs @ layer.weight + layer.bias


@export_rule(LayerNorm)
def _layer_norm(layer: LayerNorm, inputs: Value) -> Value:
    return standardised(inputs) * layer.scale + layer.offset


@export_rule(MLP)
def _mlp(body: MLP, features: Value) -> Value:
    goal = features.slice(0, body.goal_size)
    for layer, norm in zip(body.layers, body.norms, strict=True):
        outputs = emit(layer, features)
        if body.hypernetwork and layer is body.layers[-1]:
            outputs += emit(body.hypernetwork, goal, features)
        features = _ACTIVATIONS[body.activation](emit(norm, outputs) if norm else outputs)
    return features


@export_rule(BatchNorm)
def _batch_norm(norm: BatchNorm, inputs: Value) -> Value:
    return (inputs - norm.mean) * (norm.scale / np.sqrt(norm.variance + EPSILON)) + norm.offset


@export_rule(ResidualMLP)
def _residual_mlp(body: ResidualMLP, features: Value) -> Value:
    features = emit(body.norms[0], features) @ body.weights[0]
    for first in range(1, len(body.weights), 2):
        inner = features
        for index in (first, first + 1):
            inner = emit(body.norms[index], inner @ body.weights[index]).op("Relu")
        features += inner
    return features / ((features * features).mean() + EPSILON).op("Sqrt") * body.scale


@export_rule(Hypernetwork)
def _hypernetwork(network: Hypernetwork, goal: Value, inputs: Value) -> Value:
    for layer in network.layers:
        goal = swish(emit(layer, goal))
    width, size = len(network.layers[-1].bias), len(network.output.weight)
    pairs = standardised(goal).reshape(-1, width, 1) * inputs.reshape(-1, 1, size // width)
    return emit(network.output, pairs.reshape(-1, size))


@export_rule(LSTM)
def _lstm(lstm: LSTM, inputs: Value, state: Value) -> tuple[Value, Value]:
    """One LSTM step. It uses basic operators, so that no runtime can confuse the gates' order."""
    if inputs.graph.has_lstm_operator:
        state = inputs.op("LSTM", state, *_onnx_weights(lstm), rank=2)
        return state.slice(0, lstm.units), state
    output, cell = state.split([lstm.units] * 2)
    gates = emit(lstm.input_layer, inputs) + output @ lstm.recurrent
    input_gate, forget_gate, candidate, output_gate = gates.split([lstm.units] * 4)
    cell = forget_gate.op("Sigmoid") * cell + input_gate.op("Sigmoid") * candidate.op("Tanh")
    output = output_gate.op("Sigmoid") * cell.op("Tanh")
    return output, output.concat(cell)


def _onnx_weights(lstm: LSTM) -> list[np.ndarray]:
    """The inputs W, R and B of ONNX's LSTM, whose gates are input, output, forget and cell."""
    order = np.arange(4 * lstm.units).reshape(4, -1)[[0, 3, 1, 2]].ravel()
    layer = lstm.input_layer
    weight, recurrent, bias = (
        np.transpose(x)[order] for x in (layer.weight, lstm.recurrent, layer.bias)
    )
    return [weight[None], recurrent[None], np.append(bias, 0 * bias)[None]]


@export_rule(Attention)
def _attention(
    attention: Attention, entities: Mapping[str, Value], context: Value | None, count: int
) -> Value:
    """Add the nodes of `Attention`. `count` is the number of entities in all sets, with padding."""
    width = len(attention.output.bias)
    sets = [(layer, entities[name]) for name, layer in sorted(attention.embeddings.items())]
    parts = [(layer, rows.split([len(layer.weight), 1])) for layer, rows in sets]
    real = concat([flags for _, (_, flags) in parts], axis=1)
    embedded = concat([emit(layer, rows) for layer, (rows, _) in parts], axis=1)
    own = emit(attention.context, context).reshape(-1, 1, width) if context else None
    rows = standardised(swish(embedded + (own or attention.context.bias)))

    queries, keys, values = (
        part.reshape(-1, count, ATTENTION_HEADS, width // ATTENTION_HEADS).transpose(0, 2, 1, 3)
        for part in emit(attention.projection, rows).split([width] * 3)
    )
    scores = queries @ keys.transpose(0, 1, 3, 2) / math.sqrt(width // ATTENTION_HEADS)
    weights = where(real.reshape(-1, 1, 1, count), scores, FORBIDDEN).softmax()
    attended = (weights @ values).transpose(0, 2, 1, 3).reshape(-1, count, width)
    rows = standardised(rows + emit(attention.output, attended))
    return ((rows * real).sum(1) / real.sum(1).clip(1, count)).reshape(-1, width)


# ONNX convolves with channels first. The transpositions between two layers cancel out.


def _convolved(layer: Convolution, planes: Value) -> Value:
    weight = np.transpose(layer.weight, (3, 2, 0, 1))
    kernel, strides, pads = weight.shape[2:], [layer.stride] * 2, [layer.padding] * 4
    return planes.op("Conv", weight, layer.bias, kernel_shape=kernel, strides=strides, pads=pads)


def _flattened(planes: Value) -> Value:
    return planes.transpose(0, 2, 3, 1).reshape(0, -1)


@export_rule(Convolution)
def _convolution(layer: Convolution, images: Value) -> Value:
    return _convolved(layer, images.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)


@export_rule(ConvEncoder)
def _conv_encoder(encoder: ConvEncoder, images: Value) -> Value:
    planes = images.transpose(0, 3, 1, 2)
    for layer in encoder.layers:
        planes = _convolved(layer, planes).op("LeakyRelu", alpha=encoder.negative_slope)
    return _flattened(planes)


@export_rule(WithDense)
def _with_dense(encoder: WithDense, images: Value) -> Value:
    return emit(encoder.dense, emit(encoder.encoder, images)).op("Relu")


@export_rule(ResNet)
def _resnet(encoder: ResNet, images: Value) -> Value:
    planes = images.transpose(0, 3, 1, 2)
    for stage in encoder.stages:
        planes = _convolved(stage.entry, planes).op("MaxPool", kernel_shape=[3, 3], strides=[2, 2])
        for first, second in stage.blocks:
            planes += _convolved(second, swish(_convolved(first, swish(planes))))
    return _flattened(swish(planes))
