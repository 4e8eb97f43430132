"""The dense layers between a trunk and a head."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.errors import SettingError
from canter.core.tensors import static, stored
from canter.networks.layers import NEGATIVE_SLOPE, Dense, Initialiser, LayerNorm, standardised
from canter.networks.residual import ResidualMLP
from canter.networks.settings import Activation, NetworkSettings

Dropout = Callable[[int, jax.Array], jax.Array]
"""A function that takes a layer's index and its outputs, and returns the outputs with dropout."""

ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "elu": jax.nn.elu,
    "swish": jax.nn.swish,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "leaky_relu": functools.partial(jax.nn.leaky_relu, negative_slope=NEGATIVE_SLOPE),
}


class Hypernetwork(eqx.Module):
    """Generates a dense layer's weights from a goal (Ha et al. 2016)."""

    layers: Sequence[Dense] = stored("dense")
    output: Dense = stored("maker")

    def __init__(self, goal: int, inputs: int, outputs: int, width: int, rng: Initialiser) -> None:
        self.layers = [Dense(size, width, rng, math.sqrt(2)) for size in (goal, width)]
        self.output = Dense(width * inputs, outputs, rng)

    def __call__(self, goal: jax.Array, inputs: jax.Array) -> jax.Array:
        """Apply the weights generated for `goal[batch, size]` to `inputs[batch, inputs]`.

        The MLP adds the result, `[batch, outputs]`, to the output of its own last layer.
        """
        for layer in self.layers:
            goal = jax.nn.swish(layer(goal))
        # The same as making each sample's matrix and applying it, but as one large product.
        pairs = standardised(goal)[:, :, None] * inputs[:, None, :]
        return self.output(pairs.reshape(len(pairs), -1))


class MLP(eqx.Module):
    """The hidden layers that `NetworkSettings` describes, each followed by its activation."""

    layers: Sequence[Dense] = stored("dense")
    norms: Sequence[LayerNorm | None] = stored("norm")
    hypernetwork: Hypernetwork | None = stored("hypernetwork")
    activation: Activation = static()
    goal_size: int = static()
    size: int = static()
    """The width of the output: the last layer's, or the input's if there are no layers."""

    def __init__(
        self, inputs: int, settings: NetworkSettings, rng: Initialiser, goal_size: int = 0
    ) -> None:
        """The first `goal_size` inputs are a goal, which generates weights for the last layer."""
        widths = (inputs, *settings.hidden)
        self.layers = [Dense(a, b, rng, math.sqrt(2)) for a, b in itertools.pairwise(widths)]
        self.norms = [LayerNorm(width) if settings.layer_norm else None for width in widths[1:]]
        self.hypernetwork = (
            Hypernetwork(goal_size, widths[-2], widths[-1], settings.hypernetwork, rng)
            if goal_size
            else None
        )
        self.activation = settings.activation
        self.goal_size = goal_size
        self.size = widths[-1]

    def __call__(self, features: jax.Array, dropout: Dropout | None = None) -> jax.Array:
        """The last hidden layer's output `[batch, size]` for `features[batch, inputs]`."""
        goal = features[:, : self.goal_size]
        for index, (layer, norm) in enumerate(zip(self.layers, self.norms, strict=True)):
            outputs = layer(features)
            if self.hypernetwork and layer is self.layers[-1]:
                outputs += self.hypernetwork(goal, features)
            features = ACTIVATIONS[self.activation](norm(outputs) if norm else outputs)
            features = dropout(index, features) if dropout else features
        return features

    def in_training(self, features: jax.Array) -> tuple[jax.Array, Self]:
        """The output, and these layers unchanged. `ResidualMLP` moves its statistics here."""
        return self(features), self

    def constrained(self) -> Self:
        """These layers unchanged. `ResidualMLP` rescales its weights here, after each step."""
        return self


Body = MLP | ResidualMLP


def new_body(inputs: int, settings: NetworkSettings, rng: Initialiser, goal_size: int = 0) -> Body:
    """Build the hidden layers of an actor or a critic. `MLP` explains `goal_size`."""
    if not settings.residual:
        return MLP(inputs, settings, rng, goal_size)
    if goal_size:
        problem = "residual blocks have no hypernetwork. Turn this off, or the inputs' `goal`."
        raise SettingError("network.residual", problem)
    if len(set(settings.hidden)) != 1:
        problem = f"its blocks need one width, as in [128, 128], not {list(settings.hidden)}."
        raise SettingError("network.residual", f"{problem} Change `hidden`, or turn this off.")
    return ResidualMLP(inputs, settings.hidden[0], len(settings.hidden), rng)
