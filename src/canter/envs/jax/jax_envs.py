"""Pure-JAX environments, which run inside the compiled program."""

import dataclasses
from typing import Any, NamedTuple, Protocol, runtime_checkable

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from canter.core.errors import EnvError, UsageError
from canter.core.goals import GoalBatch, GoalRewards, Goals
from canter.core.masks import MASK_KEY, as_mask, chosen_flags, closed_branch
from canter.core.records import Action, Observation
from canter.core.spaces import FINITE_LIMIT
from canter.core.tensors import stored
from canter.core.trees import PyTree, merge_leading, select, take
from canter.envs.aliases import Info
from canter.envs.describe import describe, has_mask_entry
from canter.envs.env_info import EnvInfo
from canter.envs.errors import blamed_on
from canter.envs.factory import EnvFactory
from canter.envs.final_info import numbers_in
from canter.envs.masks.readers import METHOD, info_keys, mask_in
from canter.envs.starts.episode_starts import StateStarts
from canter.envs.step_info import layout_of
from canter.envs.wrappers.limits import in_decisions


@runtime_checkable
class JaxEnv(Protocol):
    """One environment as two pure functions. Canter batches it, and resets it when it ends.

    It may also have `max_steps`, `reward_threshold`, `action_masks(state)`, and `render(state)`
    with `render_fps`.
    """

    observation_space: gymnasium.Space
    action_space: gymnasium.Space

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """Return the state, which is any pytree, and the observation."""

    def step(self, state: PyTree, action: PyTree, key: jax.Array) -> tuple[PyTree, ...]:
        """Return the next state, observation, reward, terminated, truncated and info."""


class JaxEnvState(eqx.Module):
    """One environment between two decisions: its own state, and what the agent sees."""

    state: PyTree = stored("state")
    observation: Observation = stored("observation")
    mask: jax.Array = stored("mask")
    age: jax.Array = stored("age")
    """Decisions so far in this episode."""


class JaxStepResult(NamedTuple):
    """The result of one decision. `Steps` explains each field."""

    observation: Observation
    mask: jax.Array
    reward: jax.Array
    faulty: jax.Array
    last: jax.Array
    terminal: jax.Array
    success: jax.Array
    info: dict[str, jax.Array]
    """The entries of `info` that hindsight stores."""
    numbers: dict[str, jax.Array]
    """The single numbers in `info`, which are metrics where the step is an episode's last."""


_Stepped = tuple[PyTree, JaxStepResult]
"""The environment's own state after a simulator step, and the result so far."""


class JaxEnvs:
    """A batch of one `JaxEnv`, with Canter's action scaling, episode limit, repeat and checks.

    It holds no state: the methods are pure, and take a `JaxEnvState` with a leading lane axis.
    """

    placement = "compiled with the learner"

    def __init__(self, env: JaxEnv, factory: EnvFactory, lanes: int) -> None:
        self.env: Any = env
        self.lanes, self._episode_starts, settings = lanes, factory.episode_starts, factory.settings
        spaces = env.observation_space, env.action_space
        self._mask_is_observed = has_mask_entry(spaces[0])
        self._heeds_masks = settings.masks != "reset"
        self._mask_keys = info_keys(looks_everywhere=self._heeds_masks)
        methods = (getattr(env, name, None) for name in (METHOD, MASK_KEY) if self._heeds_masks)
        self._mask_method = next(filter(callable, methods), None)
        masked = self._mask_is_observed or bool(self._mask_method)
        behaviour = describe(*spaces, settings, masked=masked)
        own_limit = in_decisions(getattr(env, "max_steps", None), settings.action_repeat)
        threshold = getattr(env, "reward_threshold", None)
        max_steps = settings.max_steps or own_limit
        self.env_info = EnvInfo(behaviour, factory.label, max_steps, threshold, own_limit=own_limit)
        if ragged := [name for name, leaf in behaviour.observation.leaves.items() if leaf.ragged]:
            raise UsageError(
                f"{factory.label}: {ragged[0]} is a Sequence, and JAX needs fixed shapes. Use a "
                "Box with rows of zeros as padding, and mark it `entities` under network.inputs."
            )
        info = self._trace_step()
        if any(key in info for key in self._mask_keys) or settings.masks == "always":
            behaviour = describe(*spaces, settings, masked=True)
            self.env_info = dataclasses.replace(self.env_info, behaviour=behaviour)
        if factory.info is not None:
            self.env_info = dataclasses.replace(self.env_info, info=layout_of(info, factory.info))

    def reset(self, keys: jax.Array, episode_starts: jax.Array | None = None) -> JaxEnvState:
        """Start episodes from `keys[lane]` and a curriculum's `episode_starts[lane, size]`."""
        with blamed_on(self.env_info.label):
            return jax.vmap(self._reset_one)(keys, episode_starts)

    def advance(
        self, lanes: JaxEnvState, actions: Action, keys: jax.Array
    ) -> tuple[JaxEnvState, JaxStepResult]:
        """Take one decision in every lane, with `keys[lane]`. No lane is reset."""
        decoded = self.env_info.behaviour.codec.decode(actions.continuous, actions.discrete, jnp)
        with blamed_on(self.env_info.label):
            return jax.vmap(self._step_one)(lanes, decoded, actions.discrete, keys)

    def step(
        self,
        lanes: JaxEnvState,
        actions: Action,
        key: jax.Array,
        episode_starts: jax.Array | None = None,
    ) -> tuple[JaxEnvState, JaxStepResult]:
        """Take one decision in every lane, and reset the lanes whose episode ends."""
        step_keys, reset_keys = jax.random.split(key, (2, len(lanes.age)))
        lanes, outcome = self.advance(lanes, actions, step_keys)
        over = outcome.last | outcome.faulty
        # Most ticks of most tasks end no episode, and a reset can cost more than a step.
        restart = lambda: select(over, self.reset(reset_keys, episode_starts), lanes)  # noqa: E731
        return jax.lax.cond(over.any(), restart, lambda: lanes), outcome

    def goal_reward_fn(self, goal_batch: GoalBatch) -> GoalRewards:
        """The results of the environment's `compute_reward` and `compute_terminated`."""
        space, shape = Goals.of(self.env_info.behaviour.observation).desired, goal_batch.asked.shape
        *goals, info = merge_leading(goal_batch[:3], len(shape))
        info = {name: info[name].astype(x.jax_type) for name, x in self.env_info.info.items()}

        def answers(name: str, dtype: type) -> jax.Array | None:
            if not hasattr(self.env, name):
                return None
            with blamed_on(f"{self.env_info.label}'s {name}"):
                batch = jax.vmap(getattr(self.env, name))(*map(space.join, goals), info)
                return jnp.where(goal_batch.asked, batch.reshape(shape), 0).astype(dtype)

        return GoalRewards(
            answers("compute_reward", jnp.float32), answers("compute_terminated", bool)
        )

    def open_branches(self, masks: jax.Array) -> jax.Array:
        """`bool[..., branch]`: whether a branch has an allowed choice in `masks[..., choices]`."""
        if not masks.size:
            return masks
        branches = jax.lax.split(masks, self.env_info.behaviour.codec.branches, masks.ndim - 1)
        return jnp.stack([branch.any(-1) for branch in branches], axis=-1)

    def check_stayed_open(self, is_open: np.ndarray) -> None:
        """Raise an `EnvError` if a mask has forbidden every choice of some branch.

        `is_open` is `bool[lane, branch]`, from `open_branches`. The check runs on the host, because
        compiled code cannot raise.
        """
        if not is_open.all():
            lane, branch = np.argwhere(~is_open)[0]
            raise EnvError(f"{self.env_info.label}, environment {lane}: {closed_branch(branch)}")

    def close(self) -> None:
        """There is nothing to release."""

    def _begin(self, key: jax.Array, start: jax.Array | None) -> tuple[PyTree, PyTree]:
        if self._episode_starts is None or start is None:
            return self.env.reset(key)
        if isinstance(self._episode_starts, StateStarts):
            return self.env.reset_to(start, key)
        return self.env.reset(key, options=self._episode_starts.options(start))

    def _reset_one(self, key: jax.Array, start: jax.Array | None) -> JaxEnvState:
        state, observation = self._begin(key, start)
        seen = self._read(state, observation, {}, "reset")
        return JaxEnvState(_strong(state), *seen, age=jnp.zeros((), jnp.int32))

    def _step_one(
        self, lane: JaxEnvState, action: PyTree, choices: jax.Array, key: jax.Array
    ) -> tuple[JaxEnvState, JaxStepResult]:
        behaviour = self.env_info.behaviour
        action = behaviour.action.join(action)

        def simulate(state: PyTree, key: jax.Array) -> _Stepped:
            state, raw, reward, terminated, truncated, info = self.env.step(state, action, key)
            reported = info.get("is_success", info.get("success"))
            terminal = jnp.asarray(terminated, bool).reshape(())
            return _strong(state), JaxStepResult(
                *self._read(state, raw, info, "step"),
                reward=jnp.asarray(reward, jnp.float32).reshape(()),
                faulty=jnp.zeros((), bool),
                last=terminal | jnp.asarray(truncated, bool).reshape(()),
                terminal=terminal,
                success=jnp.int8(-1) if reported is None else jnp.all(reported).astype(jnp.int8),
                info={
                    name: jnp.broadcast_to(jnp.float32(info.get(name, 0)), entry.shape)
                    for name, entry in self.env_info.info.items()
                },
                numbers={k: jnp.float32(x).reshape(()) for k, x in numbers_in(info).items()},
            )

        def hold(count: jax.Array, held: _Stepped) -> _Stepped:
            state, outcome = simulate(held[0], jax.random.fold_in(key, count))
            outcome = outcome._replace(reward=held[1].reward + outcome.reward)
            stops = held[1].last
            if behaviour.masked and self._heeds_masks:
                stops |= ~chosen_flags(held[1].mask, choices, behaviour.codec.branches, jnp).all()
            return select(stops, held, (state, outcome))

        state, outcome = simulate(lane.state, key)
        if behaviour.action_repeat > 1:
            state, outcome = jax.lax.fori_loop(1, behaviour.action_repeat, hold, (state, outcome))
        age = lane.age + 1
        # The starting point counts too: a reset that was not finite has no other check.
        checked = jax.tree.leaves((lane.observation, outcome.observation, outcome.reward))
        faulty = ~jnp.stack([_is_sane(leaf).all() for leaf in checked]).all()
        out_of_time = age >= self.env_info.max_steps if self.env_info.max_steps else False
        outcome = outcome._replace(
            observation=finite(outcome.observation),
            reward=jnp.where(faulty, 0, outcome.reward),
            faulty=faulty,
            last=(outcome.last | out_of_time) & ~faulty,
        )
        return JaxEnvState(state, outcome.observation, outcome.mask, age), outcome

    def _read(
        self, state: PyTree, raw: PyTree, info: Info, call: str
    ) -> tuple[Observation, jax.Array]:
        """Return the observation by leaf and the action mask, from a reset's or a step's results.

        `call` is "reset" or "step", for error messages.
        """
        behaviour = self.env_info.behaviour
        observation = {}
        for name, value in behaviour.observation.split(raw).items():
            leaf = behaviour.observation.leaves[name]
            value = jnp.asarray(value).astype(leaf.stored_dtype)
            if value.shape != leaf.given_shape and not value.size == leaf.size == 1:
                raise EnvError(
                    f"{self.env_info.label}, {call}: {name} has shape {value.shape}, "
                    f"but its space has {leaf.given_shape}"
                )
            observation[name] = leaf.shrunk(value.reshape(leaf.given_shape))
        if not behaviour.masked:
            return observation, jnp.zeros(0, bool)
        if self._mask_is_observed:
            mask = raw[MASK_KEY]
        elif self._mask_method:
            mask = self._mask_method(state)
        elif (mask := mask_in(info, self._mask_keys)) is None:
            mask = jnp.ones(behaviour.mask_size)
        try:
            # A weakly typed mask would differ from a restored one, and a resume would recompile.
            return observation, as_mask(mask, behaviour.codec, jnp).astype(bool)
        except ValueError as error:
            raise EnvError(f"{self.env_info.label}, {call}: {error}") from None

    def _trace_step(self) -> Info:
        """Check that a step keeps the state's shapes and types, and return the shapes in `info`.

        JAX's own error for this is a page long, and would come only once the run has begun.
        """

        def reset_and_step() -> tuple[PyTree, PyTree, Info]:
            codec, key = self.env_info.behaviour.codec, jax.random.key(0)
            halves = jnp.zeros((1, codec.continuous)), jnp.zeros((1, len(codec.branches)), int)
            action = codec.space.join(take(codec.decode(*halves, jnp), 0))
            start = jnp.zeros(self._episode_starts.size) if self._episode_starts else None
            state = _strong(self._begin(key, start)[0])
            later, *_, info = self.env.step(state, action, key)
            info = {k: x for k, x in info.items() if eqx.is_array_like(x) or k in self._mask_keys}
            return state, _strong(later), info

        with blamed_on(self.env_info.label):
            *states, info = jax.eval_shape(reset_and_step)
        first, later = (
            {
                f"state{keystr(path)}": f"{x.dtype}{list(x.shape)}"
                for path, x in jax.tree.leaves_with_path(state)
            }
            for state in states
        )
        for name in first | later:
            if first.get(name) != later.get(name):
                raise UsageError(
                    f"{self.env_info.label}: {name} is {first.get(name, 'absent')} after reset, "
                    f"and {later.get(name, 'absent')} after step. "
                    "Give it one shape and type in both."
                )
        return info


def finite(observation: Observation) -> Observation:
    """Replace NaN and infinity by zero, as they must not reach a network even with weight zero."""
    return jax.tree.map(lambda leaf: jnp.where(_is_sane(leaf), leaf, 0), observation)


def _is_sane(values: jax.Array) -> jax.Array:
    return jnp.abs(values.astype(jnp.float32)) < FINITE_LIMIT


def _strong(state: PyTree) -> PyTree:
    """Remove JAX's weak types, so that a state restored from a checkpoint needs no recompiling."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(jnp.asarray(leaf).dtype), state)
