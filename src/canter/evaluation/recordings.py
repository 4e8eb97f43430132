"""Playing whole episodes and keeping every step, as demonstrations."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.collect.base import Request
from canter.collect.host import HostCollector
from canter.collect.jax import RolloutState
from canter.core.recording import Recording
from canter.core.records import INFO, Steps
from canter.core.seeds import SEED_RANGE, Purpose, draw_keys, generator
from canter.core.trees import as_key, take, updated
from canter.envs.env_info import EnvInfo
from canter.envs.host.base import HostEnvs
from canter.envs.jax.jax_envs import JaxEnvs
from canter.envs.opening import Envs

_TICKS = 32

Blocks = Callable[[np.ndarray], Iterator[Steps]]
"""From each lane's episode number to endless `[time, lane]` steps that open with those."""


def record_episodes(
    envs: Envs, acting_policy: ActingPolicy, episodes: int, seed: int, limit: int
) -> Iterator[Recording]:
    """The episodes that an evaluation would play. One that faults at its first step is left out."""
    rng = generator(seed, Purpose.EVALUATION)
    play: Any = _compiled if isinstance(envs, JaxEnvs) else _on_host
    blocks: Blocks = play(envs, acting_policy, seed, rng)
    for start in range(0, episodes, envs.lanes):
        lanes = min(envs.lanes, episodes - start)
        for steps in _first_episodes(blocks(start + np.arange(envs.lanes)), lanes, limit):
            if len(steps.reward):
                yield _as_recording(steps, envs.env_info)


def _on_host(
    envs: HostEnvs, acting_policy: ActingPolicy, seed: int, rng: np.random.Generator
) -> Blocks:

    def blocks(numbers: np.ndarray) -> Iterator[Steps]:
        collector = HostCollector(
            envs, seed, acting_policy.policy.memory.size, replay_actions=False
        )
        collector.reset(seed, numbers)
        while True:
            # A lone environment may be a robot, which must take no step past its episode.
            collector.begin(Request(acting_policy, _TICKS if envs.lanes > 1 else 1, rng=rng))
            steps = collector.collect().steps
            assert steps
            yield steps
            collector.commit(lambda: acting_policy.policy)

    return blocks


def _compiled(
    envs: JaxEnvs, acting_policy: ActingPolicy, seed: int, rng: np.random.Generator
) -> Blocks:
    start = jax.jit(functools.partial(RolloutState.start, envs, acting_policy.policy.memory.size))
    collect = jax.jit(
        lambda lanes, acting_policy, key: lanes.collect(envs, acting_policy, _TICKS, as_key(key))
    )

    def blocks(numbers: np.ndarray) -> Iterator[Steps]:
        lanes = start(((seed % SEED_RANGE + numbers) % SEED_RANGE).astype(np.int32))
        while True:
            lanes, steps = collect(lanes, acting_policy, draw_keys(rng))
            yield jax.device_get(steps)

    return blocks


def _first_episodes(blocks: Iterator[Steps], lanes: int, limit: int) -> Iterator[Steps]:
    """For each of the first `lanes`, its kept `[time]` steps up to its first end, or `limit`."""
    pieces: list[list[Steps]] = [[] for _ in range(lanes)]
    lengths, playing = np.zeros(lanes, int), set(range(lanes))
    while playing:
        steps = next(blocks)
        for lane in sorted(playing):
            ages = lengths[lane] + np.cumsum(steps.decided[:, lane])
            ends = steps.last[:, lane] | steps.faulty[:, lane] | (ages >= limit)
            # In a vector environment, another lane's fault may have cut this episode short.
            is_later = np.cumsum(steps.first[:, lane] & steps.decided[:, lane] & (ages > 1)) > 0
            is_later |= np.cumsum(ends) - ends > 0
            pieces[lane].append(
                take(steps, (np.flatnonzero(steps.kept[:, lane] & ~is_later), lane))
            )
            lengths[lane] = ages[-1]
            if (ends | is_later).any():
                playing.remove(lane)
    return (jax.tree.map(lambda *parts: np.concatenate(parts), *own) for own in pieces)


def _as_recording(steps: Any, env_info: EnvInfo) -> Recording:
    behaviour, count = env_info.behaviour, len(steps.reward) + 1
    seen = jax.tree.map(lambda x, y: np.concatenate([x[:1], y]), steps.before, steps.after)
    led = jax.tree.map(
        lambda x: np.insert(x, 0, 0, axis=0), updated(steps, before=None, after=None)
    )
    info = {name.removeprefix(INFO): column for name, column in led.extras.items()}
    if steps.last[-1] and steps.success[-1] >= 0:
        info.setdefault("is_success", led.last & (led.success > 0))
    leaves = behaviour.observation.leaves
    return Recording(
        env_info.label,
        behaviour.observation,
        behaviour.action,
        {name: leaves[name].with_offset(x) for name, x in seen.observation.items()},
        behaviour.codec.decode(led.action.continuous, led.action.discrete),
        led.reward,
        first=np.arange(count) == 0,
        terminal=led.terminal,
        mask=seen.mask if behaviour.masked else None,
        info=info,
        action_repeat=behaviour.action_repeat,
        dropped=behaviour.dropped,
        own_reward=led.own_reward,
        ended_by=int(steps.ended_by[-1]) if steps.ended_by is not None and steps.last[-1] else 0,
    )
