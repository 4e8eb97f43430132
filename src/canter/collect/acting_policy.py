"""Choosing actions: as a pure function for compiled code, and as one compiled call from NumPy."""

import functools
from collections.abc import Callable, Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.core.records import Action, Observation, PolicyInput
from canter.core.trees import as_key, select, take
from canter.maths.distributions import ActionDistribution, Branches
from canter.networks.policy import Policy


class ActingPolicy(eqx.Module):
    """A policy with its exploration: it samples, takes the mode, or mixes in random actions."""

    policy: Policy
    random_share: jax.Array | None = None
    """The chance of a uniformly random action in place of the policy's."""
    deterministic: bool = eqx.field(static=True, default=False)

    def __call__(self, policy_input: PolicyInput, key: jax.Array) -> tuple[Action, jax.Array]:
        """Return each lane's action and next memory. One `key` serves all lanes."""
        distribution, memory = self.policy(policy_input)
        action = self._pick(distribution, policy_input.mask, key)
        return action, self.policy.remember(memory, action)

    def act_per_lane(self, policy_input: PolicyInput, keys: jax.Array) -> tuple[Action, jax.Array]:
        """Like `__call__`, but with one key for each lane, so that lanes sample independently.

        A lane's action then does not depend on which other lanes are in the batch.
        """
        if self.deterministic:
            return self(policy_input, keys)
        return jax.vmap(lambda one, key: take(self(take(one, None), key), 0))(policy_input, keys)

    def _pick(self, distribution: ActionDistribution, mask: jax.Array, key: jax.Array) -> Action:
        if self.deterministic:
            return distribution.mode()
        if self.random_share is None:
            return distribution.sample(key)
        policy_key, coin_key, uniform_key = jax.random.split(key, 3)
        at_random = jax.random.bernoulli(coin_key, self.random_share, (len(mask),))
        return select(at_random, self._uniform(mask, uniform_key), distribution.sample(policy_key))

    def _uniform(self, mask: jax.Array, key: jax.Array) -> Action:
        codec = self.policy.behaviour.codec
        continuous_key, discrete_key = jax.random.split(key)
        even = jnp.zeros((len(mask), sum(codec.branches)))
        return Action(
            jax.random.uniform(continuous_key, (len(mask), codec.continuous), minval=-1),
            Branches.from_logits(even, codec.branches, mask).sample(discrete_key),
        )


class HostPolicy:
    """Calls an `ActingPolicy` with NumPy arrays.

    It is called at every tick, and the overhead of a call costs more than the arithmetic. So the
    weights are flattened once, an empty mask or memory and an unused key are not passed, and all
    results come back in a single array.
    """

    def __init__(self, acting_policy: ActingPolicy) -> None:
        weights, structure = jax.tree.flatten(acting_policy)
        self._weights = [w if isinstance(w, jax.Array) else jax.device_put(w) for w in weights]
        self._choose = _compiled(structure)
        self._draws = not acting_policy.deterministic

    def __call__(
        self,
        observation: Mapping[str, np.ndarray],
        mask: np.ndarray,
        memory: np.ndarray,
        key: np.ndarray | None,
    ) -> np.ndarray:
        """Return the actions and next memories, `float32[lane, continuous + branches + memory]`.

        `key` is raw: `uint32[2]` for all lanes, or `uint32[lane, 2]`.
        """
        chosen = self._choose(
            self._weights,
            observation,
            mask if mask.size else None,
            memory if memory.size else None,
            key if self._draws else None,
        )
        return np.asarray(chosen)


@functools.lru_cache(maxsize=32)
def _compiled(structure: jax.tree_util.PyTreeDef) -> Callable[..., jax.Array]:
    def choose(
        weights: list[jax.Array],
        observation: Observation,
        mask: jax.Array | None,
        memory: jax.Array | None,
        key: jax.Array | None,
    ) -> jax.Array:
        lanes = len(next(iter(observation.values())))
        policy_input = PolicyInput(
            observation,
            jnp.zeros((lanes, 0), bool) if mask is None else mask,
            jnp.zeros((lanes, 0)) if memory is None else memory,
        )
        policy = jax.tree.unflatten(structure, weights)
        act = policy.act_per_lane if key is not None and key.ndim == 2 else policy
        action, after = act(policy_input, key if key is None else as_key(key))
        return jnp.concatenate([action.continuous, action.discrete.astype("f"), after], axis=1)

    return jax.jit(choose)
