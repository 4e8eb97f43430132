"""The records that flow one way through an iteration: `Steps`, then `Rows`, then a `Batch`."""

from collections.abc import Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.behaviour import Behaviour
from canter.core.tensors import stored

Observation = dict[str, jax.Array]
"""Raw values by leaf name, each `[..., *leaf.shape]` in the leaf's stored type.

In a window of stacked frames, a frame axis comes before the leaf's own.
"""

INFO = "info."
UNKNOWABLE = -2
"""The success of an agent that left its game early and without a verdict. No rate counts it."""

Metrics = dict[str, jax.Array]
"""Scalars by name. NaN means that this update did not measure it."""


def stream_values(values: jax.Array) -> Metrics:
    """A critic's mean `values[stream]`. A pipeline puts names in place of the numbers."""
    each = {f"{index}/value": value for index, value in enumerate(values)}
    return {"critic/value": values.sum()} | (each if len(each) > 1 else {})


class Action(eqx.Module):
    continuous: jax.Array = stored("continuous")
    """`float32[..., dimensions]`, as the policy drew it: a Gaussian's tails are not clipped."""
    discrete: jax.Array = stored("discrete")
    """`int32[..., branches]`, counted from zero."""


class PolicyInput(eqx.Module):
    """All that a policy is given for one decision. Unused columns have width zero."""

    observation: Observation = stored("observation")
    mask: jax.Array = stored("mask")
    """`bool[..., choices]`: which discrete actions are allowed."""
    memory: jax.Array = stored("memory")
    """`float32[..., size]`: the policy's memory before it sees this observation.

    In `Steps` and `Rows` it is the LSTM's state alone.
    """


class Steps(eqx.Module):
    """What a collector saw, with every leaf `[time, lane, ...]`.

    A lane is one agent's own timeline. It need not decide at every tick.
    """

    before: PolicyInput
    action: Action
    reward: jax.Array
    after: PolicyInput
    """At an episode's end this is the final observation, never the next episode's first."""
    first: jax.Array
    """`before` opens an episode."""
    decided: jax.Array
    """The action was applied. Where this is false, only `before` and `first` mean anything."""
    faulty: jax.Array
    """The result held a NaN or an infinity. It is dropped, and the episode is over."""
    last: jax.Array
    """`after` closes the episode, for whatever reason."""
    terminal: jax.Array
    """It closed because the task ended, not because time ran out."""
    success: jax.Array
    """Where `last`: 1 or 0 as the environment reported it, or else -1 or `UNKNOWABLE`."""
    extras: dict[str, jax.Array] = eqx.field(default_factory=dict)
    """Columns that a part has asked for, about `after`. Entries of `info` start with `INFO`."""
    opening_extras: dict[str, jax.Array] = eqx.field(default_factory=dict)
    """Any of them about `before`, for a row that opens an episode. The others are zero there."""
    own_reward: jax.Array | None = None
    """The task's reward before any wrapper changed it, for returns. None if it is `reward`."""
    ended_by: jax.Array | None = None
    """Where `last`: the value of an `EndedBy`. None where only the length can tell."""

    @property
    def kept(self) -> jax.Array:
        """Where there is a transition to learn from."""
        return self.decided & ~self.faulty


class Rows(eqx.Module):
    """The tape's unit: one observation, with the action and reward that led to it."""

    policy_input: PolicyInput = stored("situation")
    action: Action = stored("action")
    reward: jax.Array = stored("reward")
    first: jax.Array = stored("first")
    last: jax.Array = stored("last")
    terminal: jax.Array = stored("terminal")
    critic_memory: jax.Array = stored("critic_memory")
    """The memory of each critic, end to end, before it sees this observation."""
    extras: dict[str, jax.Array] = stored("extras", default_factory=dict)
    """Those of the step that led here."""

    @classmethod
    def layout(
        cls,
        behaviour: Behaviour,
        memory_size: int,
        critic_memory_size: int,
        extras: Mapping[str, Any] | None = None,
    ) -> Self:
        """One row, with a shape and a type in place of each array."""

        def column(dtype: Any, *shape: int) -> Any:
            return jax.ShapeDtypeStruct(shape, dtype)

        leaves, codec = behaviour.observation.leaves, behaviour.codec
        return cls(
            policy_input=PolicyInput(
                {name: column(leaf.stored_dtype, *leaf.shape) for name, leaf in leaves.items()},
                mask=column(bool, behaviour.mask_size),
                memory=column(jnp.float32, memory_size),
            ),
            action=Action(
                column(jnp.float32, codec.continuous), column(jnp.int32, len(codec.branches))
            ),
            reward=column(jnp.float32),
            first=column(bool),
            last=column(bool),
            terminal=column(bool),
            critic_memory=column(jnp.float32, critic_memory_size),
            extras=dict(extras or {}),
        )


class Window(eqx.Module):
    """Consecutive rows of some lanes. It may run across the ends of episodes."""

    rows: Rows
    """`[length + 1, batch, ...]`."""
    valid: jax.Array
    """`bool[length, batch]`: rows t and t + 1 form a transition."""
    weights: jax.Array
    """`float32[trained, batch]`: how much each transition counts, and zero if it is not `valid`.

    A replayed window is `n_step - 1` steps longer than `trained`, to hold their future.
    """
    imitation: jax.Array | None = None
    """Like `weights`: how strongly the policy is also drawn to the action that was taken."""


class Batch(eqx.Module):
    """A window with its rewards: what every learner reads."""

    rows: Rows
    valid: jax.Array
    rewards: jax.Array
    """`float32[length, batch, stream]`, weighted."""
    discounts: jax.Array
    """`float32[length, batch, stream]`: each stream's gamma, or zero where it stops."""
    weights: jax.Array
    imitation: jax.Array | None = None
