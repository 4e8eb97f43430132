"""Choosing actions: as a pure function for compiled code, and as one compiled call from NumPy."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.collect.held_noise import HeldNoise
from canter.collect.native_policy import Packer, can_pack
from canter.core.records import Action, Observation, PolicyInput
from canter.core.system.trace_cache import cached_jit
from canter.core.trees import PyTree, as_key, concatenated, filled, select, take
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
    """Calls an `ActingPolicy` with NumPy arrays: as a native kernel if it can be, else with JAX.

    It is called at every tick, and the overhead of a JAX call costs more than the arithmetic. So
    the weights are flattened once, an empty mask or memory and an unused key are not passed, and
    all results come back in a single array.
    """

    def __init__(self, acting_policy: ActingPolicy) -> None:
        leaves, tree = jax.tree.flatten(acting_policy)
        self._structure, packer = _prepared(tree, tuple(map(np.shape, leaves)))
        self._device = device = _device_of(leaves)
        self.native = packer(leaves) if packer and device.platform == "cpu" else None
        self.holds_noise = acting_policy.held_noise is not None
        self._draws = not acting_policy.deterministic
        # JAX would compile once for weights that are committed to a device, and again for others.
        self._weights = [] if self.native else [_committed(leaf, device) for leaf in leaves]

    def __call__(
        self,
        observation: Mapping[str, np.ndarray],
        mask: np.ndarray,
        memory: np.ndarray,
        key: np.ndarray | None,
    ) -> np.ndarray:
        """Return the actions and next memories, `float32[lane, continuous + branches + memory]`.

        `key` is raw: `uint32[2]` for all lanes, or `uint32[lane, 2]`. If the policy `holds_noise`,
        it is the result of `noise_positions` instead.
        """
        key = key if self._draws else None
        if self.native:
            return self.native(observation, mask, memory, key)
        return np.asarray(self._compiled(observation, mask, memory, None, key)[0])

    def with_memory_on_device(
        self,
        observation: Mapping[str, np.ndarray],
        mask: np.ndarray,
        memory: PyTree,
        is_new: np.ndarray,
        key: np.ndarray | None,
    ) -> tuple[np.ndarray, jax.Array]:
        """Like a call, but the next memory stays on the device, to be passed to the next call.

        With stacked images, copying the memory back and forth would take most of a tick. So the
        first result has only the actions and the LSTM's state. Where `is_new[lane]`, an episode
        starts, and `memory` counts as zero.
        """
        memory, key = _committed(memory, self._device), key if self._draws else None
        chosen, memory = self._compiled(observation, mask, memory, is_new, key)
        return np.asarray(chosen), memory

    def _compiled(self, observation: PyTree, mask: PyTree, memory: PyTree, *rest: PyTree) -> PyTree:
        mask, memory = (x if x.size else None for x in (mask, memory))
        return cached_jit(_choose)(self._structure, self._weights, observation, mask, memory, *rest)


def _device_of(arrays: list[jax.Array]) -> jax.Device:
    """The device that holds `arrays`, or JAX's default one if they are all NumPy's."""
    on_device = (array for array in arrays if isinstance(array, jax.Array))
    return next((array.device for array in on_device), None) or jax.device_put(0).device


def _committed(array: jax.Array, device: jax.Device) -> jax.Array:
    return array if getattr(array, "committed", False) else jax.device_put(array, device)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Structure:
    """The pytree structure of an `ActingPolicy`, as an argument that is compiled in."""

    tree: jax.tree_util.PyTreeDef


@functools.lru_cache(maxsize=32)
def _prepared(
    tree: jax.tree_util.PyTreeDef, shapes: tuple[tuple[int, ...], ...]
) -> tuple[_Structure, Packer | None]:
    """What all policies of one structure share. JAX finds a program fastest by the same object."""
    blank = jax.tree.unflatten(tree, [filled(0, *shape) for shape in shapes])
    is_small = type(blank) is ActingPolicy and can_pack(blank.policy)
    return _Structure(tree), Packer(blank) if is_small else None


def _choose(
    structure: _Structure,
    weights: list[jax.Array],
    observation: Observation,
    mask: jax.Array | None,
    memory: jax.Array | None,
    is_new: jax.Array | None,
    key: jax.Array | None,
) -> tuple[jax.Array, ...]:
    lanes = len(next(iter(observation.values())))
    if is_new is not None and memory is not None:
        memory = jnp.where(is_new[:, None], 0, memory)
    policy_input = PolicyInput(
        observation,
        jnp.zeros((lanes, 0), bool) if mask is None else mask,
        jnp.zeros((lanes, 0)) if memory is None else memory,
    )
    policy = jax.tree.unflatten(structure.tree, weights)
    if key is None:
        action, after = policy(policy_input, key)
    elif policy.held_noise:
        action, after = policy.act_with_held_noise(policy_input, *key.T)
    else:
        act = policy.act_per_lane if key.ndim == 2 else policy
        action, after = act(policy_input, as_key(key))
    if is_new is None:
        return (concatenated([action.continuous, action.discrete, after], axis=1),)
    state = after[:, : policy.policy.memory.recurrent]
    return concatenated([action.continuous, action.discrete, state], axis=1), after
