"""The records that carry experience through an iteration.

A collector returns `Steps`, the tape stores them as `Rows`, a `Window` is cut from the tape, and
the window with its rewards is the `Batch` that a learner reads.
"""

from collections.abc import Mapping
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from canter.core.behaviour import Behaviour
from canter.core.tensors import stored
from canter.core.trees import PyTree

Observation = dict[str, jax.Array]
"""Raw values by leaf name, each `[..., *leaf.shape]` in the leaf's stored type.

With frame stacking, the arrays of a `Window` have a frame axis before `leaf.shape`.
"""

INFO = "info."

Metrics = dict[str, jax.Array]
"""Scalars by name. NaN means that this update did not measure it."""


def stream_values(values: jax.Array) -> Metrics:
    """Metrics for a critic's mean `values[stream]`: their sum and, if there are several, each one.

    The keys hold stream numbers, which the pipeline replaces with the streams' names.
    """
    each = {f"{index}/value": value for index, value in enumerate(values)}
    return {"critic/value": values.sum()} | (each if len(each) > 1 else {})


class Action(eqx.Module):
    """An action in a policy's form: a continuous vector, and a choice for each discrete branch."""

    continuous: jax.Array = stored("continuous")
    """`float32[..., dimensions]`, as the policy drew it: a Gaussian's tails are not clipped."""
    discrete: jax.Array = stored("discrete")
    """`int32[..., branches]`, counted from zero."""


class PolicyInput(eqx.Module):
    """Everything that a policy reads for one decision. An unused field has width zero."""

    observation: Observation = stored("observation")
    mask: jax.Array = stored("mask")
    """`bool[..., choices]`: which discrete actions are allowed."""
    memory: jax.Array = stored("memory")
    """`float32[..., size]`: the policy's memory before it sees this observation.

    In `Steps` and `Rows` this field holds only the LSTM's state.
    """


class Steps(eqx.Module):
    """A block of environment steps from a collector, with every array `[time, lane, ...]`.

    A lane is one agent's own timeline. The agent need not act at every time index: see `decided`.
    """

    before: PolicyInput
    """The policy's input when it chose `action`."""
    action: Action
    reward: jax.Array
    after: PolicyInput
    """The next input. At an episode's end it is the final one, never the next episode's first."""
    first: jax.Array
    """True where `before` is the first observation of an episode."""
    decided: jax.Array
    """True where `action` was applied. Elsewhere only `before` and `first` mean anything."""
    faulty: jax.Array
    """True where the step gave a NaN or an infinity. The step is dropped, and ends the episode."""
    last: jax.Array
    """True where `after` is the final observation of an episode, terminated or truncated."""
    terminal: jax.Array
    """True where the episode terminated, rather than being truncated by a time limit."""
    success: jax.Array
    """Where `last`: 1 or 0 as the environment reported, -1 for no report, or `UNKNOWABLE`.

    `UNKNOWABLE` is defined in `envs/multiagent/base.py`, and is left out of success rates.
    """
    extras: dict[str, jax.Array] = eqx.field(default_factory=dict)
    """Extra columns that describe `after`. A column taken from `info` has the prefix `INFO`."""
    opening_extras: dict[str, jax.Array] = eqx.field(default_factory=dict)
    """Values of `extras` for the first row of an episode. A column left out is zero there."""
    own_reward: jax.Array | None = None
    """The task's own reward, which returns are summed from. Wrappers may change `reward`.

    None if it equals `reward`.
    """
    ended_by: jax.Array | None = None
    """Where `last`: what ended the episode, as the value of an `EndedBy`. None if not reported."""
    final_info: dict[str, jax.Array] = eqx.field(default_factory=dict)
    """Where `last`: the numbers in `info` by key, or NaN if that episode did not report one."""

    @property
    def kept(self) -> jax.Array:
        """`bool[time, lane]`: true where there is a transition to learn from."""
        return self.decided & ~self.faulty


class Rows(eqx.Module):
    """Rows of a tape. Each holds one observation, with the action and reward that led to it."""

    policy_input: PolicyInput = stored("situation")
    action: Action = stored("action")
    reward: jax.Array = stored("reward")
    first: jax.Array = stored("first")
    last: jax.Array = stored("last")
    terminal: jax.Array = stored("terminal")
    critic_memory: jax.Array = stored("critic_memory")
    """The LSTM states of all critics, concatenated, before the critics read this observation."""
    extras: dict[str, jax.Array] = stored("extras", default_factory=dict)
    """The `Steps.extras` of the step that led to this observation."""

    @classmethod
    def layout(
        cls,
        behaviour: Behaviour,
        memory_size: int,
        critic_memory_size: int,
        extras: Mapping[str, PyTree] | None = None,
    ) -> Self:
        """A template of one row, with a `jax.ShapeDtypeStruct` in place of each array."""

        def column(dtype: DTypeLike, *shape: int) -> PyTree:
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
    """Consecutive rows cut from some lanes of a tape. A window may span the ends of episodes."""

    rows: Rows
    """Every array is `[length + 1, batch, ...]`."""
    valid: jax.Array
    """`bool[length, batch]`: true where rows t and t + 1 form a transition."""
    weights: jax.Array
    """`float32[trained, batch]`: each transition's weight in the loss, and zero where not `valid`.

    In a window from a replay, `length` is `trained + n_step - 1`: the extra steps serve only the
    n-step targets.
    """
    imitation: jax.Array | None = None
    """Shaped like `weights`: the weight of a behaviour-cloning loss on each transition, if any."""


class Anchor(eqx.Module):
    """The actions of an earlier policy, which a learner's own actions are to stay near."""

    action: Action
    """`[trained * batch]`: that policy's most likely action in each trained row of a batch."""
    weight: jax.Array
    """A scalar: the weight of the loss, as a multiple of the mean size of the Q-values."""


class Batch(eqx.Module):
    """The input of a learner's update: the fields of a `Window`, plus rewards and discounts."""

    rows: Rows
    valid: jax.Array
    rewards: jax.Array
    """`float32[length, batch, stream]`: each reward stream, already multiplied by its weight."""
    discounts: jax.Array
    """`float32[length, batch, stream]`: each stream's gamma, or zero where bootstrapping stops."""
    weights: jax.Array
    imitation: jax.Array | None = None
    anchor: Anchor | None = None
