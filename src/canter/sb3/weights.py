"""Converting a saved model's weights and statistics to the tensors of a Canter learner."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from canter.agent.export_trials import trial_observations
from canter.core.records import PolicyInput
from canter.core.tensors import Tensors, from_tensors, to_tensors, under
from canter.core.trees import Tree, assembled
from canter.networks.policy import Policy
from canter.networks.trunk import Trunk
from canter.rewards.extrinsic import CLIP
from canter.sb3.inputs import Entry, channels_last
from canter.sb3.model import SavedModel
from canter.sb3.networks import Layer, Network, Networks, layer_at
from canter.sb3.normalizer import Moments, Normalizer
from canter.training.pipeline import Pipeline

_PLAIN_EPSILON = 1e-8
"""What Canter's plain normaliser adds to a variance."""
_TRIALS = 64


@dataclass(frozen=True)
class Converter:
    """Fills a pipeline, whose settings describe the model's networks, with the model's weights."""

    model: SavedModel
    networks: Networks
    entries: Sequence[Entry]
    normalizer: Normalizer

    def filled(self, blank: Pipeline) -> Pipeline:
        """Return `blank` with the model's weights. Raises a `ValueError` if a shape differs."""
        tensors = _prefixed("learner.policy.", self._policy(blank.policy)) | self._critics(blank)
        if returns := self.normalizer.returns:
            tensors |= _prefixed("rewards.streams.extrinsic.moments.", _moments(returns))
        if "log_ent_coef" in self.model.weights:
            logarithm = self.model.weights["log_ent_coef"].reshape(1)
            tensors["learner.log_temperature"] = logarithm + np.log(self._value_scale)
        return _with_tensors(blank, tensors)

    def _policy(self, blank: Policy) -> Tensors:
        actor = self.networks.actor
        *hidden, output = self._dense_layers(actor, blank.actor.trunk)
        tensors = _prefixed("actor.body.", _body(hidden))
        tensors |= _prefixed("actor.head.", self._head(output, blank))
        place = "shared." if blank.settings.shared_encoder else "actor.trunk.encoder."
        tensors |= _prefixed(place, self._encoders(actor))
        for entry in self.entries:
            if moments := entry.moments:
                leaf = blank.behaviour.observation.leaves[entry.name]
                kept = ... if entry.per_frame else -1
                mean, variance = leaf.without_offset(moments.mean[kept]), moments.variance[kept]
                own = _moments(Moments(moments.samples, mean, variance))
                tensors |= _prefixed(f"normaliser.moments.{entry.name}.", own)
        log_std = self.networks.log_std
        if isinstance(log_std, Layer):
            *_, layer = self._dense_layers(actor._replace(output=log_std), blank.actor.trunk)
            tensors |= _prefixed("actor.head.log_std.", _dense(layer))
        elif log_std is not None:
            if log_std.ndim == 2:
                log_std = self._typical_log_std(log_std, _with_tensors(blank, tensors))
            log_std = log_std - np.log(_action_units(blank)[1])
            name = "log_std.bias" if blank.settings.deviation == "state" else "log_std"
            tensors[f"actor.head.{name}"] = log_std
        return tensors

    def _head(self, output: Layer, policy: Policy) -> Tensors:
        weight, bias = output
        if policy.behaviour.codec.continuous:
            offset, scale = _action_units(policy)
            scale = scale * policy.settings.mean_scale
            if bias.shape != scale.shape:
                raise ValueError("its last layer does not fit its action space")
            return _prefixed(
                "mean.", _dense(Layer(weight / scale[:, None], (bias - offset) / scale))
            )
        space = self.model.action_space
        if isinstance(space, spaces.MultiBinary) and len(bias) == spaces.flatdim(space):
            # One logit for each bit is a pair of logits whose first is zero.
            weight, bias = (np.stack([0 * x, x], 1).reshape(-1, *x.shape[1:]) for x in output)
        return _prefixed("logits.", _dense(Layer(weight, bias)))

    def _typical_log_std(self, log_std: np.ndarray, policy: Policy) -> np.ndarray:
        """The size of gSDE's noise, `[actions]`, as a mean over plausible observations."""
        deviations = np.exp(log_std.astype(np.float64))
        if self.model.policy_kwargs.get("use_expln"):
            deviations = np.where(log_std > 0, 1 + np.log1p(abs(log_std)), deviations)
        observation = trial_observations(policy, _TRIALS, np.random.default_rng(0))
        memory = np.zeros((_TRIALS, policy.memory.size), np.float32)
        policy_input = assembled(PolicyInput, observation=observation, mask=None, memory=memory)
        hidden = np.asarray(policy.actor.body(policy.features(policy_input)[0]))
        variance = np.square(hidden).mean(0) @ np.square(deviations) + 1e-6
        return np.log(np.broadcast_to(variance, policy.behaviour.codec.continuous)) / 2

    def _critics(self, blank: Pipeline) -> Tensors:
        trunks, networks = blank.learner.critic_trunks, self.networks
        tensors: Tensors = {}
        if self.model.is_on_policy:
            return _prefixed("learner.critic.", self._critic(networks.critics[0], trunks[0]))
        for role, critics in (("online", networks.critics), ("target", networks.targets)):
            # Canter's SAC has two critics, whatever number the model has.
            for index, (trunk, critic) in enumerate(zip(trunks, itertools.cycle(critics))):
                tensors |= _prefixed(
                    f"learner.critics.{role}.{index}.", self._critic(critic, trunk)
                )
        return tensors

    def _critic(self, critic: Network, trunk: object) -> Tensors:
        assert isinstance(trunk, Trunk)
        actions = 0 if self.model.is_on_policy else spaces.flatdim(self.model.action_space)
        *hidden, (weight, bias) = self._dense_layers(critic, trunk, actions)
        head = _dense(Layer(weight * self._value_scale, bias * self._value_scale))
        tensors = _prefixed("body.", _body(hidden)) | _prefixed("head.", head)
        if self.networks.shares_extractor:
            return tensors
        return tensors | _prefixed("trunk.encoder.", self._encoders(critic))

    @property
    def _value_scale(self) -> float:
        """Canter's rewards over SB3's. Canter divides by more if returns hardly vary."""
        if not (returns := self.normalizer.returns):
            return 1.0
        deviation = max(float(np.sqrt(returns.variance)), 1e-6)
        return deviation / max(deviation, abs(float(returns.mean)) / CLIP)

    def _dense_layers(self, network: Network, trunk: Trunk, actions: int = 0) -> list[Layer]:
        """The network's layers, of which the first now reads `trunk`'s features, then `actions`."""
        (weight, bias), *later = *network.hidden, network.output
        blocks, start = {}, 0
        for entry in self.entries:
            extractor = _extractor_of(entry, network)
            size = len(extractor["linear.0.bias"]) if extractor else spaces.flatdim(entry.space)
            block, start = weight[:, start : start + size], start + size
            if block.shape[1] != size:
                raise ValueError("its first layer has too few inputs for its observation space")
            if not extractor:
                order = entry.order()
                block = np.where(order < 0, 0, block[:, order])
            blocks[entry.name] = block
        if weight.shape[1] != start + actions:
            raise ValueError("its first layer has too many inputs for its observation space")
        columns = [blocks[name] for name in trunk.vectors if name in blocks]
        return [Layer(np.concatenate([*columns, weight[:, start:]], axis=1), bias), *later]

    def _encoders(self, network: Network) -> Tensors:
        tensors: Tensors = {}
        for entry in self.entries:
            if extractor := _extractor_of(entry, network):
                tensors |= _prefixed(f"leaf.{entry.name}.", _nature_cnn(extractor, entry))
        return tensors


def _extractor_of(entry: Entry, network: Network) -> Tensors:
    return under("" if entry.key is None else f"extractors.{entry.key}.", network.extractor)


def _nature_cnn(extractor: Tensors, entry: Entry) -> Tensors:
    tensors: Tensors = {}
    sides = np.array(entry.space.shape)[1:]
    for index, stride in enumerate((4, 2, 1)):
        weight, bias = layer_at(extractor, f"cnn.{2 * index}")
        filters = {"weight": weight.transpose(2, 3, 1, 0), "bias": bias}
        tensors |= _prefixed(f"encoder.conv.{index}.", filters)
        sides = (sides - weight.shape[2:]) // stride + 1
    shape, (weight, bias) = (len(bias), *sides.tolist()), layer_at(extractor, "linear.0")
    if weight.shape[1] != np.prod(shape):
        raise ValueError("its convolutions do not fit its images")
    return tensors | _prefixed("dense.", _dense(Layer(weight[:, channels_last(shape)], bias)))


def _action_units(policy: Policy) -> tuple[np.ndarray, np.ndarray]:
    """The offset and the scale that turn Canter's continuous actions into the model's outputs."""
    (part,) = policy.behaviour.codec.parts.values()
    if policy.settings.squash:
        return np.zeros_like(part.offset), np.ones_like(part.scale)
    return part.offset, np.where(part.scale > 0, part.scale, 1)


def _moments(moments: Moments) -> Tensors:
    variance = np.maximum(moments.variance, 1e-12) - _PLAIN_EPSILON
    return {"count": np.array(moments.samples), "mean": moments.mean, "variance": variance}


def _dense(layer: Layer) -> Tensors:
    return {"weight": layer.weight.T, "bias": layer.bias}


def _body(layers: Sequence[Layer]) -> Tensors:
    named = (_prefixed(f"dense.{index}.", _dense(layer)) for index, layer in enumerate(layers))
    return {name: tensor for tensors in named for name, tensor in tensors.items()}


def _prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _with_tensors(template: Tree, tensors: Tensors) -> Tree:
    blank = to_tensors(template)
    if unplaced := tensors.keys() - blank.keys():
        raise ValueError(f"its weights do not fit its spaces, which need no {min(unplaced)}")
    floats = {name: np.array(tensor, np.float32, order="C") for name, tensor in tensors.items()}
    if not all(np.isfinite(tensor).all() for tensor in floats.values()):
        raise ValueError("its weights are too large for float32")
    return from_tensors(template, blank | floats)
