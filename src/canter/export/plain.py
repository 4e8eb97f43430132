"""The ONNX inputs and outputs for any runtime: raw observations in, and actions out."""

from collections.abc import Mapping

import numpy as np

from canter.core.masks import MASK_KEY
from canter.core.spaces import Leaf
from canter.export.contracts import BATCH, Arrays, Contract, ModelOutput
from canter.export.decisions import decide, in_env_units, output_type
from canter.export.graph import Port, Value
from canter.export.preprocessing import shrunk, without_offset


class PlainContract(Contract):
    """A contract whose inputs and outputs are named after leaves. It outputs the likeliest action.

    Observations and actions are in the environment's own units. docs/export.md lists the tensors.
    """

    name = "any"

    @property
    def takes_masks(self) -> bool:
        return self.policy.behaviour.masked or self._needs_masks

    def feed(self, observation: Arrays, mask: np.ndarray | None, memory: np.ndarray) -> Arrays:
        inputs = {"memory": memory} | ({} if mask is None else {MASK_KEY: mask.astype(np.float32)})
        for spec in self.policy.seen:
            values = spec.leaf.as_given(observation[spec.name])
            if spec.leaf.ragged:
                values = np.where(values[..., -1:] > 0, values[..., :-1], np.nan)
            inputs[spec.name] = values.astype(self._input_type(spec.name, spec.leaf))
        return inputs

    def parse(self, outputs: Mapping[str, np.ndarray]) -> ModelOutput:
        names = [name for name, leaf in self.policy.behaviour.action.leaves.items() if leaf.size]
        action = {name: outputs[name].reshape(len(outputs[name]), -1) for name in names}
        return ModelOutput(action, outputs.get("next_memory"))

    def _build(self) -> None:
        policy, graph, codec = self.policy, self.graph, self.policy.behaviour.codec
        observation = {spec.name: self._observation(spec.name, spec.leaf) for spec in policy.seen}
        mask = memory = None
        if self.takes_masks:
            meaning = f"1 for each allowed choice of the branches {list(codec.branches)}, else 0"
            mask = graph.input(MASK_KEY, Port(np.float32, (BATCH, sum(codec.branches)), meaning))
        if size := policy.memory.size:
            meaning = "zeros at the start of an episode, and then the last next_memory"
            memory = graph.input("memory", Port(np.float32, (BATCH, size), meaning))
        decision = decide(policy, observation, mask, memory)
        for name, part in ((name, part) for name, part in codec.parts.items() if part.leaf.size):
            value = in_env_units(part, decision.mode).reshape(-1, *part.leaf.shape)
            meaning = f"the most likely action, in the environment's units: {part.leaf}"
            graph.output(name, value, Port(output_type(part), (BATCH, *part.leaf.shape), meaning))
        if size:
            port = Port(np.float32, (BATCH, size), "the memory for the next decision")
            graph.output("next_memory", decision.next_memory(decision.mode), port)

    def _observation(self, name: str, leaf: Leaf) -> Value:
        meaning = f"the newest observation, as the environment gives it: {leaf}"
        if not leaf.ragged:
            dtype = self._input_type(name, leaf)
            value = self.graph.input(name, Port(dtype, (BATCH, *leaf.given_shape), meaning))
            value = without_offset(leaf, value, dtype)
            return shrunk(leaf, value if dtype is np.float32 else value.astype(np.float32))
        most, width = leaf.shape[0], leaf.shape[1] - 1
        port = Port(np.float32, (BATCH, f"{name}.count", width), f"{meaning}; rows of NaN pad them")
        rows = self.graph.input(name, port).op("Pad", pads=[0, 0, 0, 0, most, 0], value=np.nan)
        rows = rows.slice(0, most, axis=1)
        is_absent = rows.slice(0, 1).op("IsNaN")
        return is_absent.op("Where", 0, rows).concat(1 - is_absent.astype(np.float32))

    def _input_type(self, name: str, leaf: Leaf) -> type:
        if self.policy.needs_float64(name):
            return np.float64
        return np.int64 if leaf.kind == "discrete" else leaf.stored_dtype.type
