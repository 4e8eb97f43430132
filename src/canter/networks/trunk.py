"""The front of an actor or a critic: encoders, attention and memory, up to the dense layers."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.tensors import static, stored
from canter.core.trees import merge_leading
from canter.networks.attention import Attention
from canter.networks.encoders import Encoders
from canter.networks.inputs import Input
from canter.networks.layers import Initialiser
from canter.networks.lstm import LSTM
from canter.networks.preprocessing import PREVIOUS_ACTION, Inputs
from canter.networks.settings import NetworkSettings


class Trunk(eqx.Module):
    """For vectors alone it has no weights, and only joins them.

    The features are the goals, the other vectors and encodings, the summary of the entities, and
    the LSTM's output. The LSTM reads all that comes before it, which also goes past it, so the
    present need not be remembered to be used. A Q-function's action joins after the trunk, so one
    pass over a window serves every action that is scored.
    """

    encoders: Encoders = stored("encoder")
    attention: Attention | None = stored("attention")
    lstm: LSTM | None = stored("lstm")
    vectors: tuple[str, ...] = static()
    goal_size: int = static()
    size: int = static()

    def __init__(
        self,
        plan: Sequence[Input],
        shared: Encoders,
        previous_action: int,
        settings: NetworkSettings,
        rng: Initialiser,
    ) -> None:
        """It reads the leaves in `plan`, which the `shared` encoders have been over already."""
        self.encoders = Encoders((each for each in plan if each.name not in shared.by_leaf), rng)
        encoded = dict(shared.sizes + self.encoders.sizes)
        sizes = {
            each.name: encoded.get(each.name, each.shape[0])
            for each in sorted(plan, key=lambda each: not each.settings.goal)
            if each.form != "entities"
        }
        sizes |= {PREVIOUS_ACTION: previous_action}
        self.vectors = tuple(sizes)
        self.goal_size = sum(sizes[each.name] for each in plan if each.settings.goal)
        size = sum(sizes.values())
        entities = {each.name: each.shape[1] - 1 for each in plan if each.form == "entities"}
        self.attention = Attention(entities, size, settings.attention, rng) if entities else None
        size += settings.attention if entities else 0
        self.lstm = LSTM(size, settings.memory, rng) if settings.memory else None
        self.size = size + settings.memory

    @property
    def memory_size(self) -> int:
        return 2 * self.lstm.units if self.lstm else 0

    def __call__(self, inputs: Inputs, memory: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Features `[time * batch, size]`, and the `memory[batch, memory_size]` after them."""
        leaves = merge_leading(self.encoders(inputs).leaves)
        features = jnp.concatenate([leaves[name] for name in self.vectors], axis=-1)
        if self.attention:
            features = jnp.concatenate([features, self.attention(leaves, features)], axis=-1)
        if self.lstm:
            in_time = features.reshape(*inputs.first.shape, -1)
            outputs, memory = self.lstm(in_time, memory, inputs.first)
            features = jnp.concatenate([features, merge_leading(outputs)], axis=-1)
        return features, memory
