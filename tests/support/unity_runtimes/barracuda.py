"""Barracuda's two ONNX importers, as far as they differ from ONNX's own meanings.

An imported model has `inputs`, each a `(height, width, channel)` by name; the names of its
`outputs`; its `constants`; `memories`, each an input, an output and a size; and `warnings`. Its
method `run` takes and gives tensors `[batch, height, width, channel]`.
"""

import functools

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

ALWAYS = """Abs Add AveragePool Cast Ceil Clip Concat Constant Conv Div Elu Exp Flatten Floor Gather
    Gemm Greater Identity LSTM LeakyRelu Less Log MatMul Max MaxPool Min Mul Multinomial Neg Pow
    RandomNormalLike Reciprocal ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Shape Sigmoid
    Slice Softmax Sqrt Squeeze Sub Tanh Transpose Unsqueeze"""
SINCE = dict.fromkeys(ALWAYS.split(), (0, 7)) | {"ArgMax": (1, 2), "Sign": (1, 4), "Erf": (2, 2)}
SINCE |= {"Sin": (1, 2), "Cos": (1, 2)}
"""The first version of Barracuda that imports each operator."""
STORAGE = {1: (None, None, None, 0), 2: (0, None, None, 1), 3: (0, None, 2, 1), 4: (0, 2, 3, 1)}
"""By an ONNX tensor's rank, which of its axes are Barracuda's batch, height, width and channel."""


class RefusedError(Exception):
    """Unity would not import, load or run the model."""


def import_model(model, version):
    for node in model.graph.node:
        if SINCE.get(node.op_type, (9,)) > version:
            raise RefusedError(f"Barracuda {version} does not import {node.op_type}")
    return LegacyModel(model, version) if version < (1, 3) else StandardModel(model, version)


def stored_shape(shape):
    if len(shape) > 4:
        raise RefusedError(f"a tensor has {len(shape)} axes")
    return tuple(1 if axis is None else shape[axis] for axis in STORAGE[len(shape)])


def stored(values):
    """An ONNX tensor as Barracuda holds it."""
    values = np.atleast_1d(values)
    shape, order = stored_shape(values.shape), STORAGE[values.ndim]
    return values.transpose([axis for axis in order if axis is not None]).reshape(shape)


def in_onnx(tensor, rank):
    """The inverse of `stored`."""
    order = [axis for axis in STORAGE[rank] if axis is not None]
    shape = [side for side, axis in zip(tensor.shape, STORAGE[rank], strict=True) if axis in order]
    return tensor.reshape(shape).transpose(np.argsort(order))


def attributes(node):
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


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


def session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


class ImportedModel:
    def __init__(self, model):
        graph, self.warnings, self.memories = model.graph, [], []
        self.nodes, self.outputs = list(graph.node), [port.name for port in graph.output]
        self.known = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        for node in self.nodes:
            if node.op_type == "Constant":
                self.known[node.output[0]] = numpy_helper.to_array(attributes(node)["value"])
            elif node.op_type == "Identity" and node.input[0] in self.known:
                self.known[node.output[0]] = self.known[node.input[0]]
        self.constants = {x: self.known[x].ravel() for x in self.outputs if x in self.known}
        self.shapes = {
            port.name: [side.dim_value for side in port.type.tensor_type.shape.dim]
            for port in graph.input
            if port.name not in self.known
        }
        self.inputs = {name: stored_shape(shape)[1:] for name, shape in self.shapes.items()}

    @property
    def hazards(self):
        """The nodes after which the C# backend may give one array to two tensors.

        A Concat's result has a kind of buffer that the fast operators take over. If a Reshape
        shares the buffer at that time, both owners return it to the pool. A MatMul of two
        variables joins and reshapes inside.
        """
        found = []
        for node in self.nodes:
            readers = {each.op_type for each in self.nodes if node.output[0] in each.input}
            is_shared = node.op_type == "Concat" and not readers <= {"Max", "Sub", "Mul", "Gemm"}
            if is_shared or (node.op_type == "MatMul" and node.input[1] not in self.known):
                found.append(node.output[0])
        return found

    def split_lstm_state(self):
        """Up to 1.3, an LSTM's state is no input, but a pair of memories. Returns the cut nodes."""
        makers, cut = {node.output[0]: node for node in self.nodes}, set()
        for node in (node for node in self.nodes if node.op_type == "LSTM"):
            for name in node.input[5:7]:
                while name in makers:
                    cut.add(name)
                    name = makers[name].input[0]
                self.inputs.pop(name, None)
            units = attributes(node)["hidden_size"]
            self.memories += [
                (f"{name}_{half}", output, units)
                for half, output in zip("hc", node.output[1:], strict=True)
            ]
        return cut


class StandardModel(ImportedModel):
    """From Barracuda 1.3, the importer keeps ONNX's meanings unless it suspects TensorFlow."""

    def __init__(self, model, version):
        super().__init__(model)
        model = onnx.ModelProto.FromString(model.SerializeToString())
        if version < (1, 4):
            self.split_lstm_state()
            model.graph.output.extend(
                helper.make_empty_tensor_value_info(x[1]) for x in self.memories
            )
        self.session, self.channels_last = session(model), self.taken_for_tensorflow(model)
        if self.channels_last:
            self.warnings.append("the model is not natively channels-first")
        for name in self.channels_last & self.inputs.keys():
            self.inputs[name] = (1, 1, *self.shapes[name][1:])[-3:]

    def taken_for_tensorflow(self, model):
        """The tensors that are joined to a Conv only through what looks like a change of layout."""
        inferred = onnx.shape_inference.infer_shapes(model).graph
        ports = (*inferred.input, *inferred.value_info, *inferred.output)
        shapes = {x.name: [side.dim_value for side in x.type.tensor_type.shape.dim] for x in ports}
        links, turns = [], []
        for node in self.nodes:
            is_turn = attributes(node).get("perm") == [0, 2, 3, 1]
            if node.op_type == "Reshape" and len(new := self.known.get(node.input[1], ())) == 4:
                channels, height, width = [*shapes.get(node.input[0], [])[1:], 1, 1, 1][:3]
                is_turn = list(new[1:]) == [height, width, channels]
            if is_turn:
                turns.append(node)
            else:
                links.append({*node.input, *node.output} - {""})
        planes = joined({x.output[0] for x in self.nodes if x.op_type == "Conv"}, links)
        return joined({node.output[0] for node in turns if node.input[0] in planes}, links)

    def run(self, tensors, outputs):
        fed = {}
        for name, shape in self.shapes.items():
            if name not in self.inputs:
                fed[name] = np.concatenate([tensors[f"{name}_{x}"][:, 0] for x in "hc"], axis=2)
            elif name in self.channels_last:
                fed[name] = tensors[name].reshape(-1, *shape[1:])
            else:
                fed[name] = in_onnx(tensors[name], len(shape))
        found = {}
        for name, x in zip(outputs, self.session.run(outputs, fed), strict=True):
            if any(name == output for _, output, _ in self.memories):
                x = x[0]
            is_last = name in self.channels_last
            found[name] = x.reshape(len(x), *(1, 1, *x.shape[1:])[-3:]) if is_last else stored(x)
        return found


def joined(names, links):
    """`names`, and all that a chain of `links` joins to them."""
    while more := set().union(*(link for link in links if link & names)) - names:
        names = names | more
    return names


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
        facts = {name: (len(shape), shape[1]) for name, shape in self.shapes.items()}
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
        return np.concatenate(parts, self.axis(attributes(node)["axis"]))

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
