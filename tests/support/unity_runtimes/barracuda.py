"""Barracuda's tensors and its ONNX importer, as far as they differ from ONNX's own meanings.

An imported model has `inputs`, each a `(height, width, channel)` by name; the names of its
`outputs`; its `constants`; `memories`, each an input, an output and a size; and `warnings`. Its
method `run` takes and gives tensors `[batch, height, width, channel]`.
"""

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
