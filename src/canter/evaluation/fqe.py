"""Fitted Q evaluation (Le et al. 2019): a policy's return, estimated from logged steps alone.

A new Q-network is fitted to the policy's Bellman equation, and read where episodes start. It also
reads how many steps are left, so its estimate covers as many steps as the log's own return does.
"""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.core.tensors import stored
from canter.core.trees import PyTree, as_key, blended
from canter.maths.optimiser import Adam
from canter.maths.schedules import anneal
from canter.maths.value_scale import ValueScale
from canter.networks.body import MLP
from canter.networks.layers import Dense
from canter.networks.settings import NetworkSettings

_NETWORK = NetworkSettings(hidden=(64, 64), activation="relu", layer_norm=True)
_BATCH, _RATE = 256, 3e-3
_UPDATES_PER_STEP, _UPDATES = 20, (1000, 4000)
"""A fit takes this many updates for each step of the longest return, within these limits."""
_BACKUPS_PER_STEP = 0.5
"""How many times the target network is renewed over a fit, for each step of the longest return."""
_NEGLIGIBLE = 1e-3
"""Rewards are ignored from the step at which the discount has shrunk them to this share."""


class LoggedSteps(NamedTuple):
    """Consecutive rows of a log, as one policy sees them. Every array is `[row, ...]`."""

    features: jax.Array
    """The policy's features of the row's observation."""
    chosen: jax.Array
    """The action that the policy would take there, as a vector with the choices one-hot."""
    taken: jax.Array
    """In the same form, the logged action that led to the row."""
    reward: jax.Array
    """The reward of that action."""
    terminal: jax.Array


class _QNetwork(eqx.Module):
    body: MLP = stored("body")
    head: Dense = stored("head")


def longest_horizon(gamma: float) -> float:
    """The number of steps after which rewards no longer matter, at the discount `gamma`."""
    return math.inf if gamma == 1 else math.ceil(math.log(_NEGLIGIBLE, max(gamma, _NEGLIGIBLE)))


def estimated_returns(
    steps: LoggedSteps, sources: np.ndarray, starts: np.ndarray, horizons: np.ndarray, gamma: float
) -> np.ndarray:
    """Return the policy's discounted return `[start]` from each row in `starts`.

    Each return is over `horizons[start]` steps. `sources` are the rows from which a logged step
    leads to the next row. The same arguments always give the same result.
    """
    rng, inputs = np.random.default_rng(0), steps.features.shape[1] + steps.taken.shape[1] + 1
    body = MLP(inputs, _NETWORK, rng)
    network = _QNetwork(body, Dense(body.size, 1, rng, gain=0.0))
    return np.asarray(_fit(network, steps, sources, starts, horizons, jnp.float32(gamma)))


@jax.jit
def _fit(
    network: _QNetwork,
    steps: LoggedSteps,
    sources: jax.Array,
    starts: jax.Array,
    horizons: jax.Array,
    gamma: jax.Array,
) -> jax.Array:
    """Fit `network`, and return its values at the `starts`. `left` counts the steps to go."""
    features = steps.features - steps.features.mean(0)
    features /= jnp.maximum(features.std(0), 1e-2)
    rewards, discounts = steps.reward[sources + 1], gamma * ~steps.terminal[sources + 1]
    everywhere, longest = jnp.ones(len(sources), bool), horizons.max()
    scale = ValueScale(1).including(rewards[:, None], discounts[:, None], everywhere)
    ends, lowest, highest = steps.terminal.any(), rewards.min(), rewards.max()

    def share_of(left: jax.Array) -> jax.Array:
        """The part of an endless return that its first `left` steps make up, on average."""
        return jnp.where(left > 0, 1 - (1 - 1 / scale.horizon) ** left, 0)

    def q(network: _QNetwork, rows: jax.Array, actions: jax.Array, left: jax.Array) -> jax.Array:
        """The network gives only the difference from the mean return of `left` steps."""
        share = share_of(left)
        clock = 2 * share / share_of(longest) - 1
        hidden = network.body(jnp.concatenate([features[rows], actions, clock[:, None]], -1))
        return share * scale.mean + jnp.sqrt(share) * scale.unit * network.head(hidden)[:, 0]

    def value(network: _QNetwork, rows: jax.Array, left: jax.Array) -> jax.Array:
        """The policy's value, within what the logged rewards could add up to in `left` steps."""
        counted = jnp.where(gamma < 1, (1 - gamma**left) / (1 - gamma), left)
        fewest = jnp.where(ends, counted > 0, counted)  # A termination may come after one step.
        low = jnp.minimum(lowest * counted, lowest * fewest)
        high = jnp.maximum(highest * counted, highest * fewest)
        return jnp.clip(q(network, rows, steps.chosen[rows], left), low, high)

    updates = jnp.clip(_UPDATES_PER_STEP * longest, *_UPDATES)
    tau = jnp.clip(_BACKUPS_PER_STEP * longest / updates, 0.04, 1)

    def update(index: jax.Array, state: PyTree) -> PyTree:
        network, target, optimiser = state
        keys = jax.random.split(jax.random.fold_in(as_key(jnp.zeros(2, jnp.uint32)), index))
        drawn = jax.random.randint(keys[0], (_BATCH,), 0, len(sources))
        left, rows = jax.random.randint(keys[1], (_BATCH,), 1, longest + 1), sources[drawn]
        wanted = rewards[drawn] + discounts[drawn] * value(target, rows + 1, left - 1)

        def loss(network: _QNetwork) -> jax.Array:
            errors = q(network, rows, steps.taken[rows + 1], left) - wanted
            return jnp.square(errors / scale.unit).mean()

        rate = anneal(_RATE, 0.0, "linear", index / updates)
        network, optimiser = optimiser.step(network, jax.grad(loss)(network), rate)
        return network, blended(target, network, tau), optimiser

    _, target, _ = jax.lax.fori_loop(0, updates, update, (network, network, Adam(network)))
    return value(target, starts, horizons)
