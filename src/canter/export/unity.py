"""The contract of Unity ML-Agents' model version 3, which packages 2.x and later load."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from canter.core.errors import UsageError
from canter.export.barracuda import as_fed, for_barracuda
from canter.export.contracts import BATCH, Arrays, Contract, ModelOutput
from canter.export.decisions import decide, in_env_units
from canter.export.flat_tensors import UnsupportedError
from canter.export.graph import Port, Value, concat
from canter.export.heads import GraphAction
from canter.export.unity_sensors import LeafSensor, leaf_sensors
from canter.networks.policy import Policy
from canter.unity import model_rules
from canter.unity.model_formats import ModelFormat
from canter.unity.model_rules import DETERMINISTIC

if TYPE_CHECKING:
    from onnx import ModelProto


class UnityContract(Contract):
    """The inputs and outputs that Unity ML-Agents expects of a model.

    Leaf `i` of the observation is the input `obs_i`. The continuous action leaves are concatenated
    in order, and so are the discrete ones. Raises a `UsageError` if the packages of `format` cannot
    run the policy.
    """

    name = "unity"

    def __init__(self, policy: Policy, format: ModelFormat, *, is_from_unity: bool) -> None:
        """`is_from_unity` says that the policy was trained on the sensors of a Unity game."""
        self.format, self._sensors = format, leaf_sensors(policy, is_from_unity=is_from_unity)
        self._seen = {spec.name for spec in policy.seen}
        super().__init__(policy)

    @property
    def takes_masks(self) -> bool:
        return bool(self.policy.behaviour.codec.branches)

    def feed(self, observation: Arrays, mask: np.ndarray | None, memory: np.ndarray) -> Arrays:
        inputs = {"recurrent_in": memory[:, None]}
        inputs |= {} if mask is None else {"action_masks": mask}
        for name, sensors in self._inputs().items():
            values = np.hstack([sensor.written(observation[sensor.name]) for sensor in sensors])
            is_reordered = values.ndim == 3 and self.format.uses_barracuda
            inputs[name] = as_fed(values) if is_reordered else values
        return {name: values.astype(np.float32) for name, values in inputs.items()}

    def parse(self, outputs: Mapping[str, np.ndarray]) -> ModelOutput:
        action = {}
        for name, part in self.policy.behaviour.codec.parts.items():
            if part.leaf.size and part.leaf.kind == "box":
                action[name] = outputs[f"{DETERMINISTIC}continuous_actions"][:, part.columns]
            elif part.leaf.size:
                action[name] = part.chosen(self._best_choices(outputs)[:, part.columns])
        return ModelOutput(
            action, outputs["recurrent_out"][:, 0] if self.policy.memory.size else None
        )

    def problems(self, model: "ModelProto") -> list[str]:
        codec = self.policy.behaviour.codec
        shapes = {name: _joined_shape(sensors) for name, sensors in self._inputs().items()}
        agent = model_rules.AgentSpec(shapes, codec.continuous, codec.branches)
        return model_rules.problems(model, agent, self.format)

    def _input_name(self, sensor: LeafSensor) -> str:
        return f"obs_{sensor.number}"

    def _inputs(self) -> dict[str, list[LeafSensor]]:
        """The sensors that fill each input, in order, for the inputs that the actor reads."""
        inputs: dict[str, list[LeafSensor]] = {}
        for sensor in self._sensors:
            inputs.setdefault(self._input_name(sensor), []).append(sensor)
        return {name: own for name, own in inputs.items() if self._seen & {x.name for x in own}}

    def _build(self) -> None:
        policy, graph, size = self.policy, self.graph, self.policy.memory.size
        if wide := [spec.name for spec in policy.seen if policy.needs_float64(spec.name)]:
            raise UsageError(
                f"{wide[0]} varies too little against its size for float32, in which Unity's "
                "sensors give it. Subtract its usual value in the environment, and train again."
            )
        observation = self._observation()
        shape = BATCH, sum(policy.behaviour.codec.branches)
        mask = graph.input("action_masks", Port(np.float32, shape, "1 where allowed, else 0"))
        port = Port(np.float32, (BATCH, 1, size), "the memory, which an episode starts at zero")
        memory = graph.input("recurrent_in", port).reshape(-1, size) if size else None
        decision = decide(policy, observation, self._opened(mask), memory)
        drawn = decision.mode if policy.memory.previous_action else decision.sample
        self._constant("version_number", [self.format.version])
        self._constant("memory_size", [size])
        self._actions("", drawn)
        self._actions(DETERMINISTIC, decision.mode)
        self._action_sizes()
        if size:
            graph.output("recurrent_out", decision.next_memory(drawn).reshape(-1, 1, size), port)
        if self.format.uses_barracuda:
            try:
                self.graph = for_barracuda(graph, legacy=self.format.has_legacy_importer)
            except UnsupportedError as error:
                self._refuse(str(error), "Build that layer from other operators", "3")

    def _opened(self, mask: Value) -> Value:
        """Allow every choice of a branch in which the game allows none, as in training."""
        if not (branches := self.policy.behaviour.codec.branches):
            return mask
        return concat([part + (1 - part.sum().clip(0, 1)) for part in mask.split(branches)])

    def _refuse(self, what: str, fix: str, package: str) -> NoReturn:
        """Raise the error for a policy that has `what`, which `package` and later ones can run."""
        raise UsageError(
            f"a model for {self.format} cannot have {what}. {fix}, or upgrade the game to package "
            f"{package} or later."
        )

    def _observation(self) -> dict[str, Value]:
        """Declare the sensors' inputs, and return the leaves that the actor reads."""
        leaves: dict[str, Value] = {}
        for name, sensors in self._inputs().items():
            meaning = "; then ".join(sensor.meaning for sensor in sensors)
            value = self.graph.input(
                name, Port(np.float32, (BATCH, *_joined_shape(sensors)), meaning)
            )
            parts = value.split([x.shape[0] for x in sensors]) if len(sensors) > 1 else [value]
            leaves |= {x.name: x.read(part) for x, part in zip(sensors, parts, strict=True)}
        return {name: value for name, value in leaves.items() if name in self._seen}

    def _actions(self, prefix: str, action: GraphAction) -> None:
        """Declare the outputs of the drawn action, or with a `prefix` of the most likely one."""
        codec, kind = self.policy.behaviour.codec, "the most likely" if prefix else "drawn"
        if codec.continuous:
            port = Port(np.float32, (BATCH, codec.continuous), f"{kind} values, ready to use")
            self.graph.output(f"{prefix}continuous_actions", self._continuous(action), port)
        if action.discrete:
            port = Port(np.int64, (BATCH, len(codec.branches)), f"{kind} choices, from 0")
            self.graph.output(f"{prefix}discrete_actions", action.discrete, port)

    def _continuous(self, action: GraphAction) -> Value:
        parts = self.policy.behaviour.codec.parts.values()
        boxes = [
            (x, in_env_units(x, action)) for x in parts if x.leaf.kind == "box" and x.leaf.size
        ]
        return concat([value.astype(np.float32) if x.rounded else value for x, value in boxes])

    def _action_sizes(self) -> None:
        codec = self.policy.behaviour.codec
        if codec.continuous:
            self._constant("continuous_action_output_shape", [codec.continuous])
        if codec.branches:
            self._constant("discrete_action_output_shape", [codec.branches])

    def _best_choices(self, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
        return outputs[f"{DETERMINISTIC}discrete_actions"]

    def _constant(self, name: str, values: ArrayLike) -> None:
        port = Port(np.float32, np.shape(values), f"always {np.ravel(values).tolist()}")
        self.graph.output(name, self.graph.constant(values), port)


def _joined_shape(sensors: list[LeafSensor]) -> tuple[int, ...]:
    return sum(sensor.shape[0] for sensor in sensors), *sensors[0].shape[1:]
