"""The contract of Unity ML-Agents' model version 2, which packages 1.x load."""

from collections.abc import Mapping

import numpy as np

from canter.export.contracts import BATCH
from canter.export.graph import Port, Value, concat
from canter.export.heads import GraphAction
from canter.export.preprocessing import one_hot
from canter.export.rules import FORBIDDEN
from canter.export.unity import UnityContract
from canter.export.unity_sensors import LeafSensor

_ROUNDING = 1e-5


class UnityVersion2Contract(UnityContract):
    """A `UnityContract` with the differences of packages 1.x.

    All vectors share one input. The game draws discrete actions itself, from log-probabilities.
    It carries memory only for an LSTM operator. It ignores the deterministic outputs, which serve
    the export's own check.
    """

    def _build(self) -> None:
        behaviour, memory = self.policy.behaviour, self.policy.memory
        is_hybrid = behaviour.codec.continuous and behaviour.codec.branches
        if is_hybrid and not self.format.has_hybrid_actions:
            self._refuse("both continuous and discrete actions", "Use one kind", "1.7")
        tables = [sensor.name for sensor in self._sensors if len(sensor.shape) == 2]
        if tables and not self.format.has_entities:
            self._refuse(f"the two axes of {tables[0]}", "Make it a vector", "1.8")
        if memory.previous_action:
            self._refuse("a memory of its action", "Train without network.previous_action", "2.0")
        if memory.stacked:
            fix = "Train without env.frame_stack, and let the game's sensors stack"
            self._refuse("stacked frames in its memory", fix, "2.0")
        # The position of each later sensor's values would depend on the dropped one's shape.
        if any(path.isdigit() for path in behaviour.dropped):
            self._refuse("a dropped sensor", "Remove it from the game, and not by env.drop", "2.0")
        self.graph.has_lstm_operator = True
        super()._build()

    def _input_name(self, sensor: LeafSensor) -> str:
        if len(sensor.shape) == 3:
            images = [each.name for each in self._sensors if len(each.shape) == 3]
            return f"visual_observation_{images.index(sensor.name)}"
        return "vector_observation" if len(sensor.shape) == 1 else super()._input_name(sensor)

    def _output_name(self, half: str) -> str:
        return f"{half}_actions" if self.format.has_hybrid_actions else "action"

    def _actions(self, prefix: str, action: GraphAction) -> None:
        if prefix:
            super()._actions(prefix, action)
            return
        codec = self.policy.behaviour.codec
        if codec.continuous:
            port = Port(np.float32, (BATCH, codec.continuous), "drawn values, ready to use")
            self.graph.output(self._output_name("continuous"), self._continuous(action), port)
        if action.discrete:
            port = Port(np.float32, (BATCH, sum(codec.branches)), "each choice's log-probability")
            log_probs = _log_probs(action.discrete, codec.branches)
            self.graph.output(self._output_name("discrete"), log_probs, port)

    def _action_sizes(self) -> None:
        codec = self.policy.behaviour.codec
        sizes = {"continuous": codec.continuous, "discrete": sum(codec.branches)}
        if not self.format.has_hybrid_actions:
            self._constant("is_continuous_control", [int(codec.continuous > 0)])
            self._constant("action_output_shape", [sum(sizes.values())])
            return
        for half in (half for half, size in sizes.items() if size):
            self._constant(f"{half}_action_output_shape", [sizes[half]])

    def _best_choices(self, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Each branch's likeliest choice, by the log-probabilities that the game reads.

        Where several are equal to within rounding, the deterministic output decides.
        """
        stated = super()._best_choices(outputs)
        ends = np.cumsum(self.policy.behaviour.codec.branches)
        branches = np.split(outputs[self._output_name("discrete")], ends[:-1], axis=1)
        best = []
        for log_probs, choice in zip(branches, stated.T, strict=True):
            is_best = log_probs[range(len(choice)), choice] >= log_probs.max(1) - _ROUNDING
            best.append(np.where(is_best, choice, log_probs.argmax(1)))
        return np.stack(best, axis=1)


def _log_probs(drawn: Value, branches: tuple[int, ...]) -> Value:
    """Log-probabilities `[batch, choices]` whose draws are spread as `drawn[batch, branch]`."""
    nodes = drawn.graph.nodes
    node = nodes[drawn.name]
    draws = [nodes[name] for name in node.inputs] if node.operator == "Concat" else [node]
    if all(draw.operator == "Multinomial" for draw in draws):
        return concat([Value(drawn.graph, draw.inputs[0], 2) for draw in draws])
    # A plugin's head draws in a way of its own, so the game gets that draw as a certainty.
    return (1 - one_hot(drawn.astype(np.float32), branches)) * FORBIDDEN
