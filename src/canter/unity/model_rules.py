"""Checks an ONNX model against the rules by which Unity ML-Agents loads one, without Unity."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from canter.core.system.onnx_runtime import OnnxRunner
from canter.unity.model_formats import NEWEST, ModelFormat

if TYPE_CHECKING:
    import onnx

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
BARRACUDA_TRIGONOMETRY = frozenset({"Acos", "Asin", "Atan", "Cos", "Cosh", "Sin", "Sinh", "Tan"})
"""The operators that Canter writes only for Barracuda 1.3 and later."""
BARRACUDA_ELEMENTWISE = BARRACUDA_TRIGONOMETRY.union(
    """
    Abs Add Ceil Clip Div Elu Exp Floor LeakyRelu Log Max Min Mul Neg Pow Reciprocal Relu Selu
    Sigmoid Sqrt Sub Tanh
    """.split()  # noqa: SIM905
)
BARRACUDA_REDUCTIONS = frozenset(f"Reduce{kind}" for kind in ("Max", "Mean", "Min", "Prod", "Sum"))
BARRACUDA_OPERATORS = BARRACUDA_ELEMENTWISE.union(
    BARRACUDA_REDUCTIONS,
    """
    AveragePool Cast Concat Conv Flatten Gather Gemm Identity Less LSTM MaxPool Multinomial
    RandomNormalLike RandomUniformLike Reshape Slice Softmax Transpose
    """.split(),  # noqa: SIM905
)
"""The operators that Canter writes for Barracuda."""

_SENSORS = {2: r"vector_observation|visual_observation_\d+|obs_\d+", 3: r"obs_\d+"}
"""By model version, the names of the inputs that sensors fill."""
_OTHER_INPUTS = "action_masks|recurrent_in|epsilon|prev_action|sequence_length"
_FLOAT = 1

Shapes = Mapping[str, tuple[int, ...]]
Outputs = Mapping[str, np.ndarray]


class AgentSpec(NamedTuple):
    """The sensors and actions of an agent in the game, which Unity compares a model with."""

    sensors: Shapes
    """Each sensor's shape, by the name of the model's input."""
    continuous: int
    branches: tuple[int, ...]


def problems(
    model: "onnx.ModelProto", agent: AgentSpec | None = None, format: ModelFormat = NEWEST
) -> list[str]:
    """List what the packages of `format` would refuse, warn of or fail on in a model.

    With `agent`, the model's inputs and outputs must also fit that agent.
    """
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in weights]
    if found := [*_graph_problems(model, format), *_input_problems(inputs, format.version)]:
        return found
    shapes = {x.name: tuple(side.dim_value for side in _dimensions(x)[1:]) for x in inputs}
    try:
        outputs = OnnxRunner(model)(
            {name: np.zeros((1, *x), np.float32) for name, x in shapes.items()}
        )
    except ValueError as error:
        return [f"Unity reads its constants with inputs of zeros, and {error}"]
    outputs = outputs if format.has_hybrid_actions else _with_later_names(outputs)
    if found := list(_constant_problems(outputs, format.version)):
        return found
    found = [*_memory_problems(shapes, outputs), *_action_problems(shapes, outputs, format.version)]
    return found or list(_mismatches(agent, shapes, outputs, format.version) if agent else ())


def _with_later_names(outputs: Outputs) -> dict[str, np.ndarray]:
    """The outputs of a model for packages up to 1.6, under the names that they have from 1.7."""
    if "is_continuous_control" not in outputs:
        return {name: x for name, x in outputs.items() if "action" not in name}
    half = "continuous" if outputs["is_continuous_control"].any() else "discrete"
    later = {"action": f"{half}_actions", "action_output_shape": f"{half}_action_output_shape"}
    return {later.get(name, name): x for name, x in outputs.items()}


def _graph_problems(model: "onnx.ModelProto", format: ModelFormat) -> Iterator[str]:
    for opset in model.opset_import:
        if opset.domain in ("", "ai.onnx") and opset.version not in OPSETS:
            yield f"its opset is {opset.version}, and Unity imports {OPSETS[0]} to {OPSETS[-1]}"
    if any(tensor.external_data for tensor in model.graph.initializer):
        yield "its weights lie outside the file"
    imported = BARRACUDA_OPERATORS if format.uses_barracuda else OPERATORS
    for operator in sorted({node.op_type for node in model.graph.node} - imported):
        yield f"Unity does not import the operator {operator}"
    for node in model.graph.node:
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        if attributes.get("ceil_mode"):
            yield f"Unity's {node.op_type} has no ceil_mode"
        if node.op_type == "Softmax" and "axis" not in attributes:
            yield "a Softmax does not state its axis, for which Unity has a default of its own"


def _input_problems(inputs: list["onnx.ValueInfoProto"], version: int) -> Iterator[str]:
    for each in inputs:
        if not re.fullmatch(f"{_SENSORS[version]}|{_OTHER_INPUTS}", each.name):
            yield f"Unity feeds no input called {each.name} to a model of version {version}"
        elif each.type.tensor_type.elem_type != _FLOAT:
            yield f"the input {each.name} is not float32"
        elif not all(side.dim_value for side in _dimensions(each)[1:]):
            yield f"the input {each.name} is dynamic in more than its batch"


def _constant_problems(outputs: Outputs, version: int) -> Iterator[str]:
    halves = [
        half
        for half in ("continuous", "discrete")
        if any(f"{half}_action" in name for name in outputs)
    ]
    if not halves:
        yield "it has no continuous_actions and no discrete_actions"
    for name in ("version_number", "memory_size", *(f"{x}_action_output_shape" for x in halves)):
        if name not in outputs or not outputs[name].size:
            yield f"the constant {name} is not among its outputs"
        elif outputs[name].dtype != np.float32:
            yield f"the constant {name} is not float32"
        elif name == "version_number" and (stated := outputs[name].flat[0]) != version:
            yield f"its version_number is {stated:g}, not {version}"


def _memory_problems(shapes: Shapes, outputs: Outputs) -> Iterator[str]:
    size = int(outputs["memory_size"].flat[0])
    wanted = (1, size) if size else None
    if shapes.get("recurrent_in") != wanted:
        yield f"recurrent_in does not match its memory_size of {size}"
    if (outputs["recurrent_out"].shape[1:] if "recurrent_out" in outputs else None) != wanted:
        yield f"recurrent_out does not match its memory_size of {size}"


def _action_problems(shapes: Shapes, outputs: Outputs, version: int) -> Iterator[str]:
    continuous, branches = _declared(outputs)
    # Version 2 gives each choice's log-probability, and version 3 each branch's choice.
    choices = ("float32", sum(branches)) if version == 2 else ("int64", len(branches))
    for half, dtype, width in (("continuous", "float32", continuous), ("discrete", *choices)):
        name = f"{half}_actions"
        if width and name not in outputs:
            yield f"it has no output {name}, which Unity reads unless it is told otherwise"
        read = (name,) if version == 2 else (name, DETERMINISTIC + name)
        for each in (each for each in read if each in outputs):
            if (outputs[each].dtype, outputs[each].shape) != (dtype, (1, width)):
                yield f"{each} should be {dtype}[batch, {width}]"
    if shapes.get("action_masks") != ((sum(branches),) if branches else None):
        yield f"action_masks does not match the branches {list(branches)}"


def _mismatches(agent: AgentSpec, shapes: Shapes, outputs: Outputs, version: int) -> Iterator[str]:
    for name in sorted(
        {*agent.sensors, *(x for x in shapes if re.fullmatch(_SENSORS[version], x))}
    ):
        if shapes.get(name) != agent.sensors.get(name):
            yield f"{name} is {shapes.get(name)}, and its sensor is {agent.sensors.get(name)}"
    branches = (sum(agent.branches),) if agent.branches and version == 2 else agent.branches
    if (declared := _declared(outputs)) != (agent.continuous, branches):
        yield f"its continuous actions and branches are {declared}, and the agent's {agent[1:]}"


def _declared(outputs: Outputs) -> tuple[int, tuple[int, ...]]:
    continuous, branches = (
        np.ravel(outputs.get(f"{half}_action_output_shape", ())).astype(int).tolist()
        for half in ("continuous", "discrete")
    )
    return sum(continuous), tuple(branches)


def _dimensions(value: "onnx.ValueInfoProto") -> list["onnx.TensorShapeProto.Dimension"]:
    return list(value.type.tensor_type.shape.dim)
