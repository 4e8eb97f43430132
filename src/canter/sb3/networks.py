"""Finding the layers among a saved model's weights, and the settings that describe them."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from canter.core.errors import UsageError
from canter.core.settings import Values
from canter.core.tensors import Tensors, under
from canter.sb3.model import BY_CLONING, SavedModel

ACTIVATIONS = {
    "Tanh": "tanh",
    "ReLU": "relu",
    "ELU": "elu",
    "SiLU": "swish",
    "GELU": "gelu",
    "LeakyReLU": "leaky_relu",
}
"""Canter's activations, by the names of PyTorch's classes."""

_USUAL_WEIGHT = re.compile(
    r"""(?x) log_std | log_ent_coef | ent_coef_tensor | actor\.log_std | (
        (\w+\.)?(pi_|vf_)?features_extractor\.(extractors\.[^.]+\.)?(cnn\.[024]|linear\.0)
        | (mlp_extractor\.(shared|policy|value)_net | actor(_target)?\.(latent_pi|mu)
           | critic(_target)?\.qf\d+ | q_net(_target)?\.q_net)\.\d*[02468]
        | action_net | value_net | actor\.(mu|log_std)
    )\.(weight|bias)"""
)


class Layer(NamedTuple):
    """A linear layer, `weight[outputs, inputs]`, or a convolution, as PyTorch keeps it."""

    weight: np.ndarray
    bias: np.ndarray


class Network(NamedTuple):
    """An actor or a critic."""

    extractor: Tensors
    """The weights of its features extractor, by their names within it. Empty without images."""
    hidden: list[Layer]
    output: Layer

    @property
    def widths(self) -> list[int]:
        return [len(layer.bias) for layer in self.hidden]


@dataclass(frozen=True)
class Networks:
    """All that a model has learned, apart from its normaliser."""

    actor: Network
    critics: Sequence[Network]
    targets: Sequence[Network]
    """The critics' target networks, if it has any."""
    log_std: Layer | np.ndarray | None
    """SAC's layer, PPO's vector, or gSDE's matrix `[features, actions]`."""

    @classmethod
    def of(cls, model: SavedModel) -> Self:
        """Sort a model's weights. Raises a `UsageError` if SB3's own policies have no such ones."""
        weights = model.weights
        if odd := [name for name in weights if not _USUAL_WEIGHT.fullmatch(name)]:
            raise UsageError(
                f"{model.path} has the weight {odd[0]!r:.80}, which is from a custom network or "
                f"features extractor that Canter cannot run. {BY_CLONING}"
            )
        if model.is_on_policy:
            actor, critic = (
                _half(weights, "pi", "policy", "action"),
                _half(weights, "vf", "value", "value"),
            )
            return cls(actor, [critic], [], weights.get("log_std"))
        if model.algorithm == "DQN":
            return cls(_network(weights, "q_net", "q_net"), [], [], None)
        critics, targets = (_critics(weights, owner) for owner in ("critic", "critic_target"))
        if model.algorithm != "SAC":
            return cls(_network(weights, "actor", "mu"), critics, targets, None)
        has_sde = "actor.log_std" in weights
        mean = layer_at(weights, "actor.mu.0" if "actor.mu.0.bias" in weights else "actor.mu")
        extractor = under("actor.features_extractor.", weights)
        actor = Network(extractor, _layers(weights, "actor.latent_pi"), mean)
        log_std = weights["actor.log_std"] if has_sde else layer_at(weights, "actor.log_std")
        return cls(actor, critics, targets, log_std)

    @property
    def shares_extractor(self) -> bool:
        """Whether the critics read the actor's image features."""
        own = self.actor.extractor
        return all(np.array_equal(x, c.extractor[k]) for c in self.critics for k, x in own.items())

    def settings(self, model: SavedModel) -> Values:
        """The `network` settings for the layers' sizes and activation."""
        features = [len(x) for k, x in self.actor.extractor.items() if k.endswith("linear.0.bias")]
        is_sized_apart = self.critics and self.critics[0].widths != self.actor.widths
        return {
            "hidden": self.actor.widths,
            "critic": {"hidden": self.critics[0].widths} if is_sized_apart else None,
            "activation": _activation(model),
            "image_features": max(features, default=0),
            "shared_encoder": self.shares_extractor,
        }


def layer_at(weights: Tensors, name: str) -> Layer:
    """The layer whose weights are `name.weight` and `name.bias`."""
    layer = Layer(weights[f"{name}.weight"], weights[f"{name}.bias"])
    if layer.weight.ndim < 2 or layer.bias.shape != layer.weight.shape[:1]:
        raise ValueError(f"its layer {name} has impossible shapes")
    return layer


def _layers(weights: Tensors, name: str) -> list[Layer]:
    """The layers of an `nn.Sequential`, in which each is followed by an activation."""
    names = (f"{name}.{index}" for index in itertools.count(0, 2))
    layers = [
        layer_at(weights, x) for x in itertools.takewhile(lambda x: f"{x}.weight" in weights, names)
    ]
    if len(under(f"{name}.", weights)) != 2 * len(layers):
        raise ValueError(f"a layer of its {name} is missing")
    return layers


def _network(weights: Tensors, owner: str, name: str) -> Network:
    *hidden, output = _layers(weights, f"{owner}.{name}")
    return Network(under(f"{owner}.features_extractor.", weights), hidden, output)


def _critics(weights: Tensors, owner: str) -> list[Network]:
    count = sum(f"{owner}.qf{index}.0.weight" in weights for index in range(64))
    return [_network(weights, owner, f"qf{index}") for index in range(max(count, 1))]


def _half(weights: Tensors, extractor: str, body: str, head: str) -> Network:
    """PPO's actor or critic. Each gets a copy of any layers that SB3 1.x let them share."""
    own = under(f"{extractor}_features_extractor.", weights)
    hidden = [x for name in ("shared", body) for x in _layers(weights, f"mlp_extractor.{name}_net")]
    output = layer_at(weights, f"{head}_net")
    return Network(own or under("features_extractor.", weights), hidden, output)


def _activation(model: SavedModel) -> str:
    if (text := model.policy_kwargs.get("activation_fn")) is None:
        return "tanh" if model.is_on_policy else "relu"
    for name, activation in ACTIVATIONS.items():
        if text == f"<class 'torch.nn.modules.activation.{name}'>":
            return activation
    raise UsageError(
        f"{model.path} has the activation {text!s:.100}, and Canter has only "
        f"{', '.join(ACTIVATIONS)}. {BY_CLONING}"
    )
