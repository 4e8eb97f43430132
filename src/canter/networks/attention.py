"""A summary of any number of entities, by self-attention (Vaswani et al. 2017)."""

import math
from collections.abc import Mapping

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.tensors import stored
from canter.networks.layers import Dense, Initialiser, standardised

ATTENTION_HEADS = 4


class Attention(eqx.Module):
    """One layer of multi-head self-attention over sets of entities, followed by their mean.

    The result depends neither on the order of the entities nor on how many are padding.
    """

    context: Dense = stored("context")
    embeddings: dict[str, Dense] = stored("embedding")
    projection: Dense = stored("query_key_value")
    output: Dense = stored("output")

    def __init__(
        self, features: Mapping[str, int], context: int, width: int, rng: Initialiser
    ) -> None:
        """`features` maps each set's name to the width of its entities, without the padding flag.

        `context` is the width of the context vector, and `width` is the width of the output.
        """
        self.context = Dense(context, width, rng)
        self.embeddings = {name: Dense(size, width, rng) for name, size in features.items()}
        self.projection = Dense(width, 3 * width, rng)
        self.output = Dense(width, width, rng)

    def __call__(self, entities: Mapping[str, jax.Array], context: jax.Array) -> jax.Array:
        """Pool the sets `[batch, entity, feature]` into one vector `[batch, width]`.

        An entity's last column is 1 if it is real, and 0 if it is padding. The result is zero if
        all sets are empty. Each entity's embedding also reads `context[batch, size]`, so that it
        can depend on the agent's own state.
        """
        sets = [(layer, entities[name]) for name, layer in sorted(self.embeddings.items())]
        real = jnp.concatenate([rows[..., -1] for _, rows in sets], axis=1)
        embedded = jnp.concatenate([layer(rows[..., :-1]) for layer, rows in sets], axis=1)
        rows = standardised(jax.nn.swish(embedded + self.context(context)[:, None]))

        by_head = self.projection(rows).reshape(*real.shape, 3, ATTENTION_HEADS, -1)
        queries, keys, values = by_head.transpose(2, 0, 3, 1, 4)
        scores = queries @ keys.mT / math.sqrt(keys.shape[-1])
        weights = jax.nn.softmax(jnp.where(real[:, None, None] > 0, scores, -1e9))
        attended = (weights @ values).swapaxes(1, 2).reshape(rows.shape)
        rows = standardised(rows + self.output(attended))
        return (rows * real[..., None]).sum(1) / jnp.maximum(real.sum(1, keepdims=True), 1)
