"""The ONNX importer of Barracuda 1.2 and earlier, which packages 1.0 to 1.7 depend on."""

import functools

import numpy as np
import onnx
from onnx import helper

from unity_runtimes.barracuda import (
    STORAGE,
    ImportedModel,
    RefusedError,
    attributes,
    in_onnx,
    session,
    stored,
    stored_shape,
)


def run_node(node, *inputs):
    """What ONNX defines one node to give, as floats."""
    names = [f"input_{n}" * (x is not None) for n, x in enumerate(inputs)]
    given = {name: np.asarray(x, np.float32) for name, x in zip(names, inputs, strict=True) if name}
    outputs = [f"output_{n}" for n in range(len(node.output))]
    alone = onnx.NodeProto(op_type=node.op_type, input=names, output=outputs)
    alone.attribute.extend(node.attribute)
    return [np.float32(x) for x in node_session(alone.SerializeToString()).run(None, given)]


@functools.cache
def node_session(data):
    node = onnx.NodeProto.FromString(data)
    inputs = [
        helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None) for x in node.input if x
    ]
    outputs = list(map(helper.make_empty_tensor_value_info, node.output))
    graph = helper.make_graph([node], "node", inputs, outputs)
    return session(
        helper.make_model(graph, ir_version=4, opset_imports=[helper.make_opsetid("", 9)])
    )


class LegacyModel(ImportedModel):
    """Up to Barracuda 1.2, each node is applied to the channels-last tensors as they lie.

    The importer follows each tensor's rank, and its `features`, which it takes for the number of
    channels. Both pass from a node's first input to its output, unless the node's rule sets them.
    """

    def __init__(self, model, version):
        super().__init__(model)
        self.version, self.cut = version, self.split_lstm_state()
        for node in (x for x in self.nodes if x.op_type == "Transpose"):
            if attributes(node)["perm"] != [1, 0, 2]:
                raise RefusedError("a Transpose is dropped, or is not imported")

    def run(self, tensors, outputs):
        self.fed, values = tensors, dict(tensors)
        self.facts = facts = {name: (len(shape), shape[1]) for name, shape in self.shapes.items()}
        for node in self.nodes:
            if node.output[0] in self.cut or node.output[0] in self.known:
                continue
            if all(name in self.known for name in node.input):  # It is computed at import.
                self.known[node.output[0]] = run_node(node, *map(self.known.get, node.input))[0]
                continue
            self.rank, self.features = facts.get(node.input[0], (1, -1))
            first = values.get(node.input[0])
            if rule := getattr(self, f"import_{node.op_type.lower()}", None):
                made = rule(
                    node, first, *(values.get(x, self.known.get(x)) for x in node.input[1:])
                )
            else:
                shapes = {values[name].shape for name in node.input if name in values}
                if len(shapes) > 1 and self.version < (0, 8):
                    raise RefusedError("a variable is broadcast wrongly over a batch")
                # The optimiser of 1.1 puts a constant operand last, even in a difference.
                is_moved = self.version == (1, 1) and node.input[0] in self.known
                names = node.input[::-1] if is_moved else node.input
                operands = (values[x] if x in values else self.broadcast(x) for x in names)
                made = run_node(node, *operands)[0]
            made = made if isinstance(made, list) else [made]
            values |= dict(zip(node.output, made, strict=True))
            facts |= dict.fromkeys(node.output, (self.rank, self.features))
        return {name: values[name] for name in outputs}

    def broadcast(self, name):
        """A constant's first axis is taken for channels, unless it has four."""
        values = self.known[name]
        return stored(values) if values.ndim == 4 else values.T

    def axis(self, axis):
        if self.rank not in STORAGE:
            raise RefusedError(f"an axis of a tensor of rank {self.rank} cannot be mapped")
        order, axis = STORAGE[self.rank], axis + self.rank * (axis < 0)
        return order.index(axis) if axis in order else -1

    def import_identity(self, node, x):
        return x

    import_cast = import_transpose = import_squeeze = import_unsqueeze = import_identity

    def import_reshape(self, node, x, shape):
        self.rank = 8 if self.version == (1, 1) else len(shape)
        return x.reshape([side or x.shape[n] for n, side in enumerate(stored_shape(shape))])

    def import_flatten(self, node, x):
        self.rank = 2
        return x.reshape(len(x), 1, 1, -1)

    def import_concat(self, node, *parts):
        """Before 1.1, the features of joined channels are added up only for images."""
        axis = self.axis(attributes(node)["axis"])
        if axis == 3 and (self.version >= (1, 1) or self.rank == 4):
            self.features = sum(self.facts[name][1] for name in node.input)
        return np.concatenate(parts, axis)

    def import_slice(self, node, x):
        (axis,), (start,), (end,) = (attributes(node)[key] for key in ("axes", "starts", "ends"))
        return x.take(range(x.shape[self.axis(axis)])[start:end], self.axis(axis))

    def import_gather(self, node, x, indices):
        return x.take(indices, self.axis(attributes(node)["axis"]))

    def import_reducesum(self, node, x):
        reduce = {"ReduceSum": np.sum, "ReduceMean": np.mean, "ReduceMax": np.max}[node.op_type]
        return reduce(x, tuple(map(self.axis, attributes(node)["axes"])), keepdims=True)

    import_reducemean = import_reducemax = import_reducesum

    def import_softmax(self, node, x):
        """These take all of an agent's values as one row, whatever the axis."""
        return stored(run_node(node, x.reshape(len(x), -1))[0])

    import_multinomial = import_argmax = import_softmax

    def import_conv(self, node, x, *weights):
        self.features = len(weights[0]) if weights else self.features
        return stored(run_node(node, in_onnx(x, 4), *weights)[0])

    import_maxpool = import_averagepool = import_conv

    def import_gemm(self, node, x, weight, bias=0):
        """The weights are reordered as if the input were planes of `features` channels."""
        if node.input[1] not in self.known:
            raise RefusedError("a MatMul has two variables")
        weight = weight.T if attributes(node).get("transB") else weight
        if len(weight) % self.features:
            raise RefusedError("a Gemm's weights do not fit its input's features")
        by_channel = weight.reshape(self.features, -1, weight.shape[1])
        self.rank, self.features = 2, weight.shape[1]
        return stored(
            x.reshape(len(x), -1) @ by_channel.swapaxes(0, 1).reshape(weight.shape) + bias
        )

    import_matmul = import_gemm

    def import_lstm(self, node, x, weight, recurrent, bias, *_):
        state = (self.fed[name][None, :, 0, 0] for name, _, _ in self.memories)
        made = run_node(node, x.reshape(1, len(x), -1), weight, recurrent, bias, None, *state)
        self.rank, self.features = 2, recurrent.shape[-1]
        return [each.reshape(len(x), 1, 1, -1) for each in made]
