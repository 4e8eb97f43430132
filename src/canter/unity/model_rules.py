"""Checks an ONNX model against the rules by which Unity ML-Agents loads one, without Unity."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from canter.core.system.onnx_runtime import OnnxRunner

if TYPE_CHECKING:
    import onnx

VERSION = 3
DETERMINISTIC = "deterministic_"
OPSETS = range(7, 16)
OPERATORS = frozenset(
    """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization
    Bernoulli BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow Cast CastLike Ceil Celu Clip
    Compress Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace DFT Div
    Dropout Einsum Elu Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gemm
    GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GridSample HammingWindow HannWindow
    Hardmax HardSigmoid HardSwish Identity InstanceNormalization IsInf IsNaN LayerNormalization
    LeakyRelu Less LessOrEqual Log LogSoftmax LRN LSTM MatMul Max MaxPool Mean MelWeightMatrix Min
    Mish Mod Mul Multinomial Neg NonMaxSuppression NonZero Not OneHot Or Pad Pow PRelu RandomNormal
    RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape
    Resize RoiAlign Round Scatter ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh
    Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze STFT Sub Sum Tan Tanh
    ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Upsample Where Xor
    """.split()  # noqa: SIM905
)
"""The ONNX operators that Unity's Sentis 2.4 imports."""

_INPUTS = re.compile(r"obs_\d+|action_masks|recurrent_in|epsilon|prev_action|sequence_length")
_FLOAT = 1

Shapes = Mapping[str, tuple[int, ...]]
Outputs = Mapping[str, np.ndarray]


class AgentSpec(NamedTuple):
    """The sensors and actions of an agent in the game, which Unity compares a model with."""

    sensors: Shapes
    """Each sensor's shape, by the name of the model's input."""
    continuous: int
    branches: tuple[int, ...]


def problems(model: "onnx.ModelProto", agent: AgentSpec | None = None) -> list[str]:
    """List what Unity would refuse, warn of or fail on in a model of ML-Agents' version 3.

    With `agent`, the model's inputs and outputs must also fit that agent.
    """
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in weights]
    if found := [*_graph_problems(model), *_input_problems(inputs)]:
        return found
    shapes = {x.name: tuple(side.dim_value for side in _dimensions(x)[1:]) for x in inputs}
    try:
        outputs = OnnxRunner(model)(
            {name: np.zeros((1, *x), np.float32) for name, x in shapes.items()}
        )
    except ValueError as error:
        return [f"Unity reads its constants with inputs of zeros, and {error}"]
    if found := list(_constant_problems(outputs)):
        return found
    found = [*_memory_problems(shapes, outputs), *_action_problems(shapes, outputs)]
    return found or list(_mismatches(agent, shapes, outputs) if agent else ())


def _graph_problems(model: "onnx.ModelProto") -> Iterator[str]:
    for opset in model.opset_import:
        if opset.domain in ("", "ai.onnx") and opset.version not in OPSETS:
            yield f"its opset is {opset.version}, and Unity imports {OPSETS[0]} to {OPSETS[-1]}"
    if any(tensor.external_data for tensor in model.graph.initializer):
        yield "its weights lie outside the file"
    for operator in sorted({node.op_type for node in model.graph.node} - OPERATORS):
        yield f"Unity does not import the operator {operator}"
    for node in model.graph.node:
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        if attributes.get("ceil_mode"):
            yield f"Unity's {node.op_type} has no ceil_mode"
        if node.op_type == "Softmax" and "axis" not in attributes:
            yield "a Softmax does not state its axis, for which Unity has a default of its own"


def _input_problems(inputs: list["onnx.ValueInfoProto"]) -> Iterator[str]:
    for each in inputs:
        if not _INPUTS.fullmatch(each.name):
            yield f"Unity feeds no input called {each.name} to a model of version {VERSION}"
        elif each.type.tensor_type.elem_type != _FLOAT:
            yield f"the input {each.name} is not float32"
        elif not all(side.dim_value for side in _dimensions(each)[1:]):
            yield f"the input {each.name} is dynamic in more than its batch"


def _constant_problems(outputs: Outputs) -> Iterator[str]:
    halves = [half for half in ("continuous", "discrete") if any(half in name for name in outputs)]
    if not halves:
        yield "it has no continuous_actions and no discrete_actions"
    for name in ("version_number", "memory_size", *(f"{x}_action_output_shape" for x in halves)):
        if name not in outputs or not outputs[name].size:
            yield f"the constant {name} is not among its outputs"
        elif outputs[name].dtype != np.float32:
            yield f"the constant {name} is not float32"
        elif name == "version_number" and (version := outputs[name].flat[0]) != VERSION:
            yield f"its version_number is {version:g}, not {VERSION}"


def _memory_problems(shapes: Shapes, outputs: Outputs) -> Iterator[str]:
    size = int(outputs["memory_size"].flat[0])
    wanted = (1, size) if size else None
    if shapes.get("recurrent_in") != wanted:
        yield f"recurrent_in does not match its memory_size of {size}"
    if (outputs["recurrent_out"].shape[1:] if "recurrent_out" in outputs else None) != wanted:
        yield f"recurrent_out does not match its memory_size of {size}"


def _action_problems(shapes: Shapes, outputs: Outputs) -> Iterator[str]:
    continuous, branches = _declared(outputs)
    for half, dtype, width in (
        ("continuous", "float32", continuous),
        ("discrete", "int64", len(branches)),
    ):
        name = f"{half}_actions"
        if width and name not in outputs:
            yield f"it has no output {name}, which Unity reads unless it is told otherwise"
        for each in (each for each in (name, DETERMINISTIC + name) if each in outputs):
            if (outputs[each].dtype, outputs[each].shape) != (dtype, (1, width)):
                yield f"{each} should be {dtype}[batch, {width}]"
    if shapes.get("action_masks") != ((sum(branches),) if branches else None):
        yield f"action_masks does not match the branches {list(branches)}"


def _mismatches(agent: AgentSpec, shapes: Shapes, outputs: Outputs) -> Iterator[str]:
    for name in sorted({*agent.sensors, *(name for name in shapes if name.startswith("obs_"))}):
        if shapes.get(name) != agent.sensors.get(name):
            yield f"{name} is {shapes.get(name)}, and its sensor is {agent.sensors.get(name)}"
    if (declared := _declared(outputs)) != (agent.continuous, agent.branches):
        yield f"its continuous actions and branches are {declared}, and the agent's {agent[1:]}"


def _declared(outputs: Outputs) -> tuple[int, tuple[int, ...]]:
    continuous, branches = (
        np.ravel(outputs.get(f"{half}_action_output_shape", ())).astype(int).tolist()
        for half in ("continuous", "discrete")
    )
    return sum(continuous), tuple(branches)


def _dimensions(value: "onnx.ValueInfoProto") -> list["onnx.TensorShapeProto.Dimension"]:
    return list(value.type.tensor_type.shape.dim)
