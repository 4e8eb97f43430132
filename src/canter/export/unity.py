"""The contract of Unity ML-Agents' model version 3."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.core.errors import UsageError
from canter.export.contracts import BATCH, Arrays, Contract, ModelOutput
from canter.export.decisions import GraphAction, decide, in_world_units
from canter.export.graph import Port, Value, concat
from canter.export.preprocessing import is_real, without_offset
from canter.networks.inputs import InputSpec
from canter.unity import model_rules
from canter.unity.model_rules import DETERMINISTIC

log = logging.getLogger(__name__)


class UnityContract(Contract):
    """Leaf `i` of the observation is `obs_i`. Actions of one kind are joined in order."""

    name = "unity"

    @property
    def takes_masks(self) -> bool:
        return bool(self.policy.behaviour.codec.branches)

    def feed(self, observation: Arrays, mask: np.ndarray | None, memory: np.ndarray) -> Arrays:
        inputs = {"recurrent_in": memory[:, None]} | (
            {} if mask is None else {"action_masks": mask}
        )
        for name, each in self._sensors.items():
            values = each.leaf.with_offset(observation[each.name])
            values = values[..., :-1] if each.leaf.ragged else values
            if _has_channels_last(each):
                values = np.moveaxis(values, -1, -3)
            inputs[name] = values.reshape(-1, *_shape(each)) / _brightest(each)
        return {name: values.astype(np.float32) for name, values in inputs.items()}

    def answer(self, outputs: Mapping[str, np.ndarray]) -> ModelOutput:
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

    def problems(self, model: object) -> list[str]:
        codec = self.policy.behaviour.codec
        shapes = {k: _shape(x) for k, x in self._sensors.items()}
        return model_rules.problems(
            model, model_rules.Agent(shapes, codec.continuous, codec.branches)
        )

    @property
    def _sensors(self) -> dict[str, InputSpec]:
        paths = self.policy.behaviour.observation.paths
        # A plain Tuple is a list of sensors, in which a dropped one keeps its number.
        is_list = all(len(path) == 1 and isinstance(path[0], int) for path in paths.values())
        numbers = {name: paths[name][0] if is_list else n for n, name in enumerate(paths)}
        return {f"obs_{numbers[each.name]}": each for each in self.policy.seen}

    def _build(self) -> None:
        policy, graph, size = self.policy, self.graph, self.policy.memory.size
        if wide := [each.name for each in policy.seen if policy.needs_float64(each.name)]:
            raise UsageError(
                f"{wide[0]} varies too little against its size for float32, in which Unity's "
                "sensors give it. Subtract its usual value in the environment, and train again."
            )
        observation = {
            x.name: without_offset(x.leaf, self._observation(name, x))
            for name, x in self._sensors.items()
        }
        shape = BATCH, sum(policy.behaviour.codec.branches)
        mask = graph.input("action_masks", Port(np.float32, shape, "1 where allowed, else 0"))
        port = Port(np.float32, (BATCH, 1, size), "the memory, which an episode starts at zero")
        memory = graph.input("recurrent_in", port).reshape(-1, size) if size else None
        decision = decide(policy, observation, mask, memory)
        drawn = decision.drawn
        if policy.memory.previous_action:
            drawn = decision.likeliest
            log.warning(
                "This policy remembers its action, and Unity does not tell a model which of its "
                "two outputs was taken. So both give the most likely action."
            )
        self._constant("version_number", [model_rules.VERSION])
        self._constant("memory_size", [size])
        self._actions({"": drawn, DETERMINISTIC: decision.likeliest})
        if size:
            graph.output("recurrent_out", decision.next_memory(drawn).reshape(-1, 1, size), port)

    def _observation(self, name: str, each: InputSpec) -> Value:
        form = "channels first, from 0 to 1" if each.form == "image" else each.form
        port = Port(np.float32, (BATCH, *_shape(each)), f"{each.name}, {form}: {each.leaf}")
        value, shape = self.graph.input(name, port), each.leaf.shape
        if each.leaf.ragged:
            return value.concat(is_real(value))
        value = value * _brightest(each) if _brightest(each) != 1 else value
        if not _has_channels_last(each):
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
                values = [in_world_units(part, choice) for part in boxes]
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

    def _constant(self, name: str, values: Any) -> None:
        port = Port(np.float32, np.shape(values), f"always {np.ravel(values).tolist()}")
        self.graph.output(name, self.graph.constant(values), port)


def _shape(each: InputSpec) -> tuple[int, ...]:
    """Of Unity's sensor."""
    shape = each.leaf.shape
    if each.form == "image":
        height, width, channels = each.shape
        return channels // each.frames, height, width
    return (shape[0], shape[1] - each.leaf.ragged) if len(shape) == 2 else (math.prod(shape),)


def _has_channels_last(each: InputSpec) -> bool:
    return each.form == "image" and len(each.leaf.shape) > 2 and not each.channels_first


def _brightest(each: InputSpec) -> int:
    """The raw value for which a camera in Unity gives 1."""
    return 255 if each.form == "image" and each.leaf.high == (255,) else 1
