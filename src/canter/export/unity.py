"""The contract of Unity ML-Agents' model version 3."""

import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from canter.core.errors import UsageError
from canter.export.contracts import BATCH, Arrays, Contract, ModelOutput
from canter.export.decisions import decide, in_env_units
from canter.export.graph import Port, Value, concat
from canter.export.heads import GraphAction
from canter.export.preprocessing import is_real, shrunk, without_offset
from canter.networks.inputs import InputSpec
from canter.unity import model_rules
from canter.unity.model_rules import DETERMINISTIC

if TYPE_CHECKING:
    from onnx import ModelProto

log = logging.getLogger(__name__)


class UnityContract(Contract):
    """The inputs and outputs that Unity ML-Agents expects of a model.

    Leaf `i` of the observation is the input `obs_i`. The continuous action leaves are concatenated
    in order, and so are the discrete ones.
    """

    name = "unity"

    @property
    def takes_masks(self) -> bool:
        return bool(self.policy.behaviour.codec.branches)

    def feed(self, observation: Arrays, mask: np.ndarray | None, memory: np.ndarray) -> Arrays:
        inputs = {"recurrent_in": memory[:, None]} | (
            {} if mask is None else {"action_masks": mask}
        )
        for name, spec in self._sensors.items():
            values = spec.leaf.as_given(observation[spec.name])
            values = values[..., :-1] if spec.leaf.ragged else values
            if _has_channels_last(spec):
                values = np.moveaxis(values, -1, -3)
            inputs[name] = values.reshape(-1, *_shape(spec)) / _brightest(spec)
        return {name: values.astype(np.float32) for name, values in inputs.items()}

    def parse(self, outputs: Mapping[str, np.ndarray]) -> ModelOutput:
        action = {}
        for name, part in self.policy.behaviour.codec.parts.items():
            if part.leaf.size and part.leaf.kind == "box":
                action[name] = outputs[f"{DETERMINISTIC}continuous_actions"][:, part.columns]
            elif part.leaf.size:
                choices = outputs[f"{DETERMINISTIC}discrete_actions"]
                action[name] = choices[:, part.columns] + part.offset
        return ModelOutput(
            action, outputs["recurrent_out"][:, 0] if self.policy.memory.size else None
        )

    def problems(self, model: "ModelProto") -> list[str]:
        codec = self.policy.behaviour.codec
        shapes = {k: _shape(x) for k, x in self._sensors.items()}
        return model_rules.problems(
            model, model_rules.AgentSpec(shapes, codec.continuous, codec.branches)
        )

    @property
    def _sensors(self) -> dict[str, InputSpec]:
        paths = self.policy.behaviour.observation.paths
        # A plain Tuple is a list of sensors, in which a dropped one keeps its number.
        is_list = all(len(path) == 1 and isinstance(path[0], int) for path in paths.values())
        numbers = {name: paths[name][0] if is_list else n for n, name in enumerate(paths)}
        return {f"obs_{numbers[spec.name]}": spec for spec in self.policy.seen}

    def _build(self) -> None:
        policy, graph, size = self.policy, self.graph, self.policy.memory.size
        if wide := [spec.name for spec in policy.seen if policy.needs_float64(spec.name)]:
            raise UsageError(
                f"{wide[0]} varies too little against its size for float32, in which Unity's "
                "sensors give it. Subtract its usual value in the environment, and train again."
            )
        observation = {
            x.name: shrunk(x.leaf, without_offset(x.leaf, self._observation(name, x)))
            for name, x in self._sensors.items()
        }
        shape = BATCH, sum(policy.behaviour.codec.branches)
        mask = graph.input("action_masks", Port(np.float32, shape, "1 where allowed, else 0"))
        port = Port(np.float32, (BATCH, 1, size), "the memory, which an episode starts at zero")
        memory = graph.input("recurrent_in", port).reshape(-1, size) if size else None
        decision = decide(policy, observation, mask, memory)
        drawn = decision.sample
        if policy.memory.previous_action:
            drawn = decision.mode
            log.warning(
                "This policy remembers its action, and Unity does not tell a model which of its "
                "two outputs was taken. So both give the most likely action."
            )
        self._constant("version_number", [model_rules.VERSION])
        self._constant("memory_size", [size])
        self._actions({"": drawn, DETERMINISTIC: decision.mode})
        if size:
            graph.output("recurrent_out", decision.next_memory(drawn).reshape(-1, 1, size), port)

    def _observation(self, name: str, spec: InputSpec) -> Value:
        form = "channels first, from 0 to 1" if spec.form == "image" else spec.form
        port = Port(np.float32, (BATCH, *_shape(spec)), f"{spec.name}, {form}: {spec.leaf}")
        value, shape = self.graph.input(name, port), spec.leaf.given_shape
        if spec.leaf.ragged:
            return value.concat(is_real(value))
        value = value * _brightest(spec) if _brightest(spec) != 1 else value
        if not _has_channels_last(spec):
            return value.reshape(-1, *shape)
        if len(shape) == 4:
            return value.reshape(-1, shape[0], shape[3], *shape[1:3]).transpose(0, 1, 3, 4, 2)
        return value.transpose(0, 2, 3, 1)

    def _actions(self, choices: Mapping[str, GraphAction]) -> None:
        codec = self.policy.behaviour.codec
        boxes = [x for x in codec.parts.values() if x.leaf.kind == "box" and x.leaf.size]
        for prefix, choice in choices.items():
            kind = "the most likely" if prefix else "drawn"
            if codec.continuous:
                values = [in_env_units(part, choice) for part in boxes]
                values = [
                    x.astype(np.float32) if part.rounded else x
                    for x, part in zip(values, boxes, strict=True)
                ]
                port = Port(np.float32, (BATCH, codec.continuous), f"{kind} values, ready to use")
                self.graph.output(f"{prefix}continuous_actions", concat(values), port)
            if choice.discrete:
                port = Port(np.int64, (BATCH, len(codec.branches)), f"{kind} choices, from 0")
                self.graph.output(f"{prefix}discrete_actions", choice.discrete, port)
        if codec.continuous:
            self._constant("continuous_action_output_shape", [codec.continuous])
        if codec.branches:
            self._constant("discrete_action_output_shape", [codec.branches])

    def _constant(self, name: str, values: ArrayLike) -> None:
        port = Port(np.float32, np.shape(values), f"always {np.ravel(values).tolist()}")
        self.graph.output(name, self.graph.constant(values), port)


def _shape(spec: InputSpec) -> tuple[int, ...]:
    """Return the shape that Unity's sensor has for this leaf. Images are channels-first."""
    shape = spec.leaf.given_shape
    if spec.form == "image":
        return spec.shape[-1] // spec.frames, *(shape[axis] for axis in spec.side_axes)
    return (shape[0], shape[1] - spec.leaf.ragged) if len(shape) == 2 else (math.prod(shape),)


def _has_channels_last(spec: InputSpec) -> bool:
    return spec.form == "image" and len(spec.leaf.shape) > 2 and not spec.channels_first


def _brightest(spec: InputSpec) -> int:
    """The raw pixel value that a Unity camera reports as 1."""
    return 255 if spec.form == "image" and spec.leaf.high == (255,) else 1
