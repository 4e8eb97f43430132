"""Stepping single-agent environments for `play_episodes`: on the host, or compiled."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.collect.acting_policy import ActingPolicy, HostPolicy
from canter.collect.host import steps_of
from canter.collect.jax import RolloutState
from canter.core.errors import UsageError
from canter.core.records import Rows, Steps
from canter.core.seeds import SEED_RANGE
from canter.core.system.capacity import available_bytes, gigabytes
from canter.core.trees import as_key, select, unstacked, updated
from canter.envs.host.base import HostEnvs
from canter.envs.host.rollout import HostRollout
from canter.envs.jax.jax_envs import JaxEnvs, JaxEnvState
from canter.envs.opening import Envs
from canter.evaluation.play import PlayedSteps
from canter.experience.tape import row_bytes

_BLOCK_TICKS = 64
"""The ticks in a block that holds observations."""
_OUTCOME_TICKS, _OUTCOME_STEPS = 1024, 2**16
"""For a compiled block without observations: its most ticks, and its target number of steps."""

_Row = tuple[Steps, JaxEnvState | None]
"""What a compiled block keeps of a tick: the steps, and the environments' state for a video."""


def episode_runner(envs: Envs) -> "HostEpisodeRunner | JaxEpisodeRunner":
    """The `EpisodeRunner` that fits these single-agent environments."""
    return JaxEpisodeRunner(envs) if isinstance(envs, JaxEnvs) else HostEpisodeRunner(envs)


class HostEpisodeRunner:
    """Plays one episode in each lane of host environments. A lane that has finished stays idle."""

    has_games = False

    def __init__(
        self,
        envs: HostEnvs,
        *,
        batch_size: int | None = None,
        before_step: Callable[[], None] | None = None,
    ) -> None:
        """Episodes are played in the first `batch_size` lanes, by default in all.

        `before_step` is called before each tick.
        """
        self.env_info, self._envs, self._before_step = envs.env_info, envs, before_step
        self._batch_size = batch_size or envs.lanes

    def batches(
        self, policy: ActingPolicy, count: int, seed: int, max_steps: int, *, observed: bool
    ) -> Iterator[Iterator[PlayedSteps]]:
        for first in range(0, count, self._batch_size):
            numbers = first + np.arange(self._envs.lanes)
            is_counted = numbers < min(first + self._batch_size, count)
            yield self._play(policy, seed, numbers, is_counted, max_steps)

    def _play(
        self,
        policy: ActingPolicy,
        seed: int,
        numbers: np.ndarray,
        is_counted: np.ndarray,
        max_steps: int,
    ) -> Iterator[PlayedSteps]:
        records, seeds = self._envs.records, _episode_seeds(seed, numbers)
        records["episode"] = numbers
        self._envs.reset(seed)
        sizes = policy.policy.memory
        memory = np.zeros((len(records), sizes.size), np.float32)
        rollout = HostRollout(
            self._envs, HostPolicy(policy), memory, sizes.recurrent, obeys_late_masks=True
        )
        idle, last, faulty, age = (records[name] for name in ("idle", "last", "faulty", "age"))
        playing, unfinished = is_counted.copy(), is_counted.copy()
        idle[:] = ~playing
        for start in range(0, max_steps, _BLOCK_TICKS):
            ticks = np.arange(start, min(start + _BLOCK_TICKS, max_steps))
            counted = np.empty((len(ticks), len(records)), bool)
            rollout.begin_block(len(ticks))
            for row, keys in enumerate(_step_keys(seeds, ticks[:, None])):
                if self._before_step:
                    self._before_step()
                counted[row] = playing
                rollout.tick(keys)
                # In a vector environment, another lane's fault may have reset this lane too.
                if (stopped := playing & (last | faulty | (age == 0))).any():
                    unfinished &= ~(stopped & (last | faulty))
                    playing &= ~stopped
                    idle[:] = ~playing
                    if not playing.any():
                        break
            steps = _only_where(counted[: row + 1], steps_of(rollout))
            if not playing.any() or ticks[-1] + 1 == max_steps:
                yield PlayedSteps(steps, np.flatnonzero(unfinished))
                return
            yield PlayedSteps(steps)


class _BatchState(NamedTuple):
    """A batch of JAX episodes between two ticks."""

    rollout: RolloutState
    playing: jax.Array
    """`bool[lane]`: whether the lane's episode counts and has not ended."""
    tick: jax.Array
    has_choices: jax.Array
    """`bool[lane, branch]`: whether the action mask has always allowed some choice."""


class JaxEpisodeRunner:
    """Plays episodes of a JAX environment in a compiled loop, which stops when all have ended.

    Without an observer, all episodes are one batch, and no observation leaves the device.
    """

    has_games = False

    def __init__(
        self, envs: JaxEnvs, after_step: Callable[[JaxEnvState], None] | None = None
    ) -> None:
        """`after_step` is given the state of all lanes after each tick, as NumPy arrays."""
        self.env_info, self._envs, self._after_step = envs.env_info, envs, after_step
        self._start = jax.jit(functools.partial(RolloutState.start, envs), static_argnums=0)
        self._block = jax.jit(self._play_block, static_argnames="observed")

    def batches(
        self, policy: ActingPolicy, count: int, seed: int, max_steps: int, *, observed: bool
    ) -> Iterator[Iterator[PlayedSteps]]:
        observed = observed or self._after_step is not None
        lanes = self._envs.lanes if observed else count
        self._check_fits(lanes)
        for first in range(0, count, lanes):
            numbers = first + np.arange(lanes)
            seeds, limit = _episode_seeds(seed, numbers), min(max_steps, 2**31 - 1)
            yield self._play(policy, seeds, numbers < count, limit, observed)

    def _play(
        self,
        policy: ActingPolicy,
        seeds: np.ndarray,
        is_counted: np.ndarray,
        limit: int,
        observed: bool,
    ) -> Iterator[PlayedSteps]:
        rollout = self._start(policy.policy.memory.size, seeds)
        playing, tick = is_counted, np.int32(0)
        while playing.any() and tick < limit:
            rollout, results = self._block(
                policy, rollout, playing, tick, seeds, np.int32(limit), observed=observed
            )
            start, (playing, tick, has_choices, steps, states) = tick, jax.device_get(results)
            self._envs.check_stayed_open(has_choices)
            if self._after_step:
                for row in range(tick - start):
                    self._after_step(unstacked(states, row))
            yield PlayedSteps(steps, np.flatnonzero(playing & (tick == limit)))

    def _play_block(
        self,
        policy: ActingPolicy,
        rollout: RolloutState,
        playing: jax.Array,
        start: jax.Array,
        seeds: jax.Array,
        limit: jax.Array,
        *,
        observed: bool,
    ) -> tuple[RolloutState, tuple[jax.Array, jax.Array, jax.Array, Steps, JaxEnvState | None]]:
        """Play from the tick `start` until a block is full, all episodes end or `limit` is reached.

        Returns the state to continue from, and the results for the host: which lanes still play,
        the next tick, `has_choices`, the steps, and for `after_step` the states. Rows that were
        not played are zero.
        """
        envs, length = self._envs, _BLOCK_TICKS
        if not observed:
            length = min(max(_OUTCOME_STEPS // len(seeds), 8), _OUTCOME_TICKS)

        @jax.jit  # So that finding its shapes below does not trace the environment twice.
        def advance(batch: _BatchState) -> tuple[_BatchState, _Row]:
            rollout, playing, tick, has_choices = batch
            has_choices &= envs.open_branches(rollout.envs.mask) | ~playing[:, None]
            keys = as_key(_step_keys(seeds, tick))
            moved, steps = rollout.tick_without_reset(envs, policy, keys)
            steps = _only_where(playing, steps)
            if not observed:
                steps = updated(steps, before=None, after=None, extras={})
            playing &= ~(steps.last | steps.faulty)
            # A finished lane repeats its last step, so the environment never sees a final state.
            batch = _BatchState(select(playing, moved, rollout), playing, tick + 1, has_choices)
            return batch, (steps, moved.envs if self._after_step else None)

        def write_row(carry: tuple[_BatchState, _Row]) -> tuple[_BatchState, _Row]:
            batch, rows = carry
            advanced, row = advance(batch)
            return advanced, jax.tree.map(lambda x, y: x.at[batch.tick - start].set(y), rows, row)

        def goes_on(carry: tuple[_BatchState, _Row]) -> jax.Array:
            tick = carry[0].tick
            return (tick < limit) & (tick - start < length) & carry[0].playing.any()

        has_choices = jnp.ones_like(envs.open_branches(rollout.envs.mask))
        batch = _BatchState(rollout, playing, start, has_choices)
        shapes = advance.eval_shape(batch)[1]
        rows = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), shapes)
        batch, (steps, states) = jax.lax.while_loop(goes_on, write_row, (batch, rows))
        return batch.rollout, (batch.playing, batch.tick, batch.has_choices, steps, states)

    def _check_fits(self, lanes: int) -> None:
        needed = lanes * row_bytes(Rows.layout(self.env_info.behaviour, 0, 0))
        if needed > (available := available_bytes(jax.local_devices()[0])):
            raise UsageError(
                f"{lanes:,} episodes at once need at least {gigabytes(needed)} of memory, and "
                f"{gigabytes(available)} is available. Play fewer."
            )


def _episode_seeds(seed: int, numbers: np.ndarray) -> np.ndarray:
    return ((seed % SEED_RANGE + numbers) % SEED_RANGE).astype(np.int32)


def _step_keys(seeds: np.ndarray | jax.Array, ticks: np.ndarray | jax.Array) -> np.ndarray:
    """Raw keys, `uint32[..., lane, 2]`, for the steps at `ticks` of the episodes with `seeds`.

    Any two different Threefry keys give independent numbers, so the pair needs no hashing. The
    pair `(0, seed)` is the key with which a JAX environment is reset.
    """
    xp = seeds.__array_namespace__()
    return xp.stack(xp.broadcast_arrays(ticks + 1, seeds), axis=-1).astype(np.uint32)


def _only_where(is_counted: np.ndarray | jax.Array, steps: Steps) -> Steps:
    """Return `steps` with `decided` and `first` cleared wherever `is_counted` is false."""
    return updated(steps, decided=steps.decided & is_counted, first=steps.first & is_counted)
