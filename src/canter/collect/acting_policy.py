"""Choosing actions: as a pure function for compiled code, and as one compiled call from NumPy."""

import functools
from collections.abc import Callable, Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.collect.held_noise import HeldNoise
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
    held_noise: HeldNoise | None = None
    """If this is set, a collector acts through `act_with_held_noise`."""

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

    def act_with_held_noise(
        self, policy_input: PolicyInput, episodes: jax.Array, ages: jax.Array
    ) -> tuple[Action, jax.Array]:
        """Like `__call__`, with keys from each lane's episode number and its age in decisions."""
        assert self.held_noise
        return self.act_per_lane(policy_input, self.held_noise.keys(episodes, ages))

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
        self._holds_noise = acting_policy.held_noise is not None

    def key_for(self, key: np.ndarray, episodes: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """Return what a collector passes as `key`, given a newly drawn one.

        Held noise needs no new key. It takes each lane's episode number and age, `uint32[lane, 2]`.
        """
        return np.array([episodes, ages], np.uint32).T if self._holds_noise else key

    def __call__(
        self,
        observation: Mapping[str, np.ndarray],
        mask: np.ndarray,
        memory: np.ndarray,
        key: np.ndarray | None,
    ) -> np.ndarray:
        """Return the actions and next memories, `float32[lane, continuous + branches + memory]`.

        `key` is raw: `uint32[2]` for all lanes, or `uint32[lane, 2]`. See also `key_for`.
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
        if key is None:
            action, after = policy(policy_input, key)
        elif policy.held_noise:
            action, after = policy.act_with_held_noise(policy_input, *key.T)
        else:
            act = policy.act_per_lane if key.ndim == 2 else policy
            action, after = act(policy_input, as_key(key))
        return jnp.concatenate([action.continuous, action.discrete.astype("f"), after], axis=1)

    return jax.jit(choose)
