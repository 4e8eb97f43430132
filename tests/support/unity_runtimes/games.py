"""ML-Agents' side of inference: its loader's checks, and how it fills and reads tensors.

An observation is given as the trainer gets it: `[batch, size]`, `[batch, count, width]`, or
`[batch, height, width, channel]` from 0 to 1.
"""

import numpy as np
import onnx
import onnxruntime

from unity_runtimes.barracuda import SINCE, RefusedError, StandardModel
from unity_runtimes.legacy_barracuda import LegacyModel

BARRACUDA = {
    "1.0.8": (1, 0),
    "1.1.0": (0, 7),
    "1.6.0": (1, 1),
    "1.7.2": (1, 2),
    "1.9.1": (1, 3),
    "2.0.1": (2, 0),
    "2.2.1": (2, 3),
    "2.3.0": (3, 0),
}
"""The version of Barracuda that each package depends on."""


def game(package, model, sensors, continuous, branches, engine=None):
    """A game whose agent has `sensors`, each a shape as the trainer sees it, and runs `model`."""
    if package not in BARRACUDA:
        return SentisGame(model, sensors, continuous, branches)
    engine = engine or import_model(model, BARRACUDA[package])
    kind = Package1Game if package < "2" else Package2Game
    return kind(package, engine, sensors, continuous, branches)


def import_model(model, version):
    for node in model.graph.node:
        if SINCE.get(node.op_type, (9,)) > version:
            raise RefusedError(f"Barracuda {version} does not import {node.op_type}")
    return LegacyModel(model, version) if version < (1, 3) else StandardModel(model, version)


def without_noise(model):
    """A copy of `model` whose draws are the most likely values."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for node in model.graph.node:
        if node.op_type == "RandomNormalLike":
            node.attribute.append(onnx.helper.make_attribute("scale", 1e-20))
        elif node.op_type == "Multinomial":
            node.CopyFrom(onnx.helper.make_node("ArgMax", node.input, node.output, axis=1))
    return model


def require(condition, problem):
    if not condition:
        raise RefusedError(problem)


class BarracudaGame:
    """What packages 1.x and 2.x share. Their tensors are `[batch, height, width, channel]`."""

    def __init__(self, package, engine, sensors, continuous, branches):
        self.package, self.engine, self.sensors = package, engine, sensors
        self.continuous, self.branches, self.memories = continuous, list(branches), {}
        self.version = self.constant("version_number")[0]
        self.memory_size = int(self.constant("memory_size")[0])
        self.check_version()
        for name, own in self.sensors_by_input().items():
            first = sensors[own[0]]
            width, channels = (first[1], first[0]) if len(first) == 2 else (1, 0)
            wanted = (1, width, channels or sum(sensors[n][0] for n in own))
            wanted = first if len(first) == 3 else wanted
            require(engine.inputs.get(name, wanted) == wanted, f"{name} does not fit its sensor")
        require("action_masks" in engine.inputs or not branches, "it has no action mask")
        self.check_outputs()

    def constant(self, name):
        require(name in self.engine.constants, f"the constant {name} was not found")
        return list(self.engine.constants[name])

    def sensors_by_input(self):
        """The numbers of the sensors that write to each input."""
        inputs, cameras = {}, 0
        for number, shape in enumerate(self.sensors):
            name = f"obs_{number}"
            if self.version == 2 and len(shape) == 1:
                name = "vector_observation"
            elif self.version == 2 and (len(shape) == 3 or self.package < "1.8"):
                name, cameras = f"visual_observation_{cameras}", cameras + 1
            inputs.setdefault(name, []).append(number)
        return inputs

    def run(self, observations, allowed, memories, outputs):
        """Sensors write in the order of the tensor's storage, whatever its axes are called."""
        batch, flat = len(observations[0]), {"action_masks": allowed}
        for name, own in self.sensors_by_input().items():
            flat[name] = np.hstack([np.reshape(observations[n], (batch, -1)) for n in own])
        tensors = dict(memories)
        for name, shape in self.engine.inputs.items():
            if name not in memories:
                require(name in flat, f"nothing feeds the input {name}")
                tensors[name] = np.reshape(flat[name], (batch, *shape))
        return self.engine.run({k: np.float32(x) for k, x in tensors.items()}, outputs)


class Package1Game(BarracudaGame):
    """Memory is carried only for the pairs of tensors that the importer made of an LSTM."""

    def check_version(self):
        require(self.version == 2, f"its version is {self.version:g}")

    def check_outputs(self):
        outputs, sizes = self.engine.outputs, (self.continuous, sum(self.branches))
        if self.package >= "1.7" and {"continuous_actions", "discrete_actions"} & {*outputs}:
            self.names = "continuous_actions", "discrete_actions"
            for name, size in zip(self.names, sizes, strict=True):
                stated = self.constant(f"{name[:-1]}_output_shape")[0] if name in outputs else 0
                require(stated == size, f"{name} has the wrong size")
        else:
            self.names = "action", "action"
            require("action" in outputs and not all(sizes), "it has no action output")
            require(self.constant("is_continuous_control") == [sizes[0] > 0], "wrong action type")
            require(self.constant("action_output_shape") == [sum(sizes)], "wrong action size")
        endings = {name[-2:] for name, _, _ in self.engine.memories}
        require(not self.memory_size or endings == {"_h", "_c"}, "it has no recurrent input")

    def decide(self, observations, allowed=None):
        """Return the continuous actions, and the likeliest choices of those that the game draws."""
        batch, pairs = len(observations[0]), self.engine.memories
        fed = {x: self.memories.get(x, np.zeros((batch, 1, 1, size))) for x, _, size in pairs}
        used = [x for x, y in zip(self.names, (self.continuous, self.branches), strict=True) if y]
        outputs = self.run(observations, allowed, fed, [*used, *(name for _, name, _ in pairs)])
        for name, source, size in pairs if self.memory_size else ():
            require(outputs[source].shape == (batch, 1, 1, size), "the memory has another shape")
            self.memories[name] = outputs[source]
        continuous, log_probs = (rows(outputs, name, batch) for name in self.names)
        ends = np.cumsum(self.branches).tolist()
        self.log_probs = [log_probs[:, x - n : x] for n, x in zip(self.branches, ends, strict=True)]
        choices = np.reshape([x.argmax(1) for x in self.log_probs], (-1, batch)).T
        return continuous[:, : self.continuous], choices


class Package2Game(BarracudaGame):
    """The memory lies along the width of `recurrent_in` and of `recurrent_out`."""

    def check_version(self):
        require(self.version == 3 or not self.memory_size, "it is a recurrent model of 1.x")
        require(self.version in (2, 3), f"its version is {self.version:g}")

    def check_outputs(self):
        for half, sizes in (("continuous", [self.continuous]), ("discrete", self.branches)):
            if sum(sizes):
                require(f"{half}_actions" in self.engine.outputs, f"it has no {half} actions")
                require(self.constant(f"{half}_action_output_shape") == sizes, "wrong action size")

    def decide(self, observations, allowed=None, deterministic=False):
        batch, fed = len(observations[0]), {}
        prefix = "deterministic_" * (deterministic and self.package >= "2.2")
        names = [f"{prefix}continuous_actions", f"{prefix}discrete_actions"]
        used = [name for name in (*names, "recurrent_out") if name in self.engine.outputs]
        if self.memory_size:
            fed["recurrent_in"] = np.zeros((batch, *self.engine.inputs["recurrent_in"]))
            if (memory := self.memories.get("recurrent_in")) is not None:
                fed["recurrent_in"][:, 0, : memory.shape[1], 0] = memory
        outputs = self.run(observations, allowed, fed, used)
        if self.memory_size:
            self.memories["recurrent_in"] = outputs["recurrent_out"][:, 0, :, 0]
        return rows(outputs, names[0], batch), rows(outputs, names[1], batch).astype(int)


def rows(outputs, name, batch):
    """An applier reads as many values for each agent as the tensor has channels."""
    if name not in outputs:
        return np.zeros((batch, 0))
    return outputs[name].reshape(batch, -1)[:, : outputs[name].shape[-1]]


class SentisGame:
    """Packages 3 and later, whose engine keeps ONNX's shapes and meanings."""

    def __init__(self, model, sensors, continuous, branches):
        self.session = onnxruntime.InferenceSession(model.SerializeToString())
        self.shapes = {port.name: port.shape[1:] for port in self.session.get_inputs()}
        for number, shape in enumerate(sensors):
            wanted = [shape[2], *shape[:2]] if len(shape) == 3 else list(shape)
            require(
                self.shapes.get(f"obs_{number}", wanted) == wanted, f"obs_{number} does not fit"
            )
        zeros = self.run({name: np.zeros((1, *shape)) for name, shape in self.shapes.items()})
        require(zeros["version_number"] == 3, "its version is not 3")
        for half, sizes in (("continuous", [continuous]), ("discrete", list(branches))):
            stated = np.ravel(zeros.get(f"{half}_action_output_shape", [])).tolist()
            require(stated == sizes or not sum(stated + sizes), "wrong action size")
        self.memory_size, self.memory = int(zeros["memory_size"][0]), 0

    def run(self, tensors):
        values = self.session.run(None, {name: np.float32(tensors[name]) for name in self.shapes})
        return dict(zip((port.name for port in self.session.get_outputs()), values, strict=True))

    def decide(self, observations, allowed=None, deterministic=False):
        batch, prefix = len(observations[0]), "deterministic_" * deterministic
        tensors = {
            f"obs_{number}": np.moveaxis(x, -1, 1) if np.ndim(x) == 4 else x
            for number, x in enumerate(observations)
        }
        memory = np.broadcast_to(self.memory, (batch, 1, self.memory_size))
        outputs = self.run(tensors | {"action_masks": allowed, "recurrent_in": memory})
        self.memory = outputs.get("recurrent_out", 0)
        names = f"{prefix}continuous_actions", f"{prefix}discrete_actions"
        return tuple(rows(outputs, name, batch) for name in names)
