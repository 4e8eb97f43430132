"""Short random trials of spare instances, which take only the actions that masks allow."""

import contextlib
import dataclasses
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from canter.core.masks import as_mask, check_open, most_preferred
from canter.envs.checks.independence import (
    Frame,
    Play,
    behave_differently,
    disturb_each_other,
    global_generators_kept,
)
from canter.envs.describe import action_codec, has_choices
from canter.envs.errors import close_all
from canter.envs.factory import EnvFactory
from canter.envs.host.base import HostEnvs
from canter.envs.host.step_buffer import StepBuffer
from canter.envs.host.sync_envs import SyncEnvs, native_actions
from canter.envs.host.vector import VectorEnvs
from canter.envs.kinds import is_single
from canter.envs.masks.readers import MaskReader, mentions_masks

_TIMED_STEPS, _TIMED_SECONDS = 40, 0.05
_MASK_STEPS, _MASK_STEPS_IF_MENTIONED, _MASK_SECONDS = 32, 2000, 2.0


class Findings(NamedTuple):
    has_late_masks: bool = False
    """A mask appears after a step, and none at the first reset."""
    share_state: bool = False
    """Playing one instance changes what happens in another."""
    copy_differs: bool = False
    """A copy of the user's object behaves differently from the object."""
    are_alike: bool = False
    """Two instances were compared, and no difference showed."""


def examine(factory: EnvFactory, first: Any, *, compares: bool) -> Findings:
    """Look for late masks, and if it `compares`, try two instances side by side.

    `first` has been built already. It takes steps only if it is the user's object, which its copy
    has to match, or if there is to be no other instance.
    """
    with global_generators_kept():
        if not compares:
            return Findings(_has_late_masks(first, factory, steps=0))
        spares: list[Any] = []
        try:
            spares.extend(factory.build() for _ in range(1 if factory.is_object else 2))
            tried = first if factory.is_object else spares[1]
            has_late_masks = _has_late_masks(spares[0], factory, _MASK_STEPS)
            one, other = (random_play(on_trial(env, factory)) for env in (tried, spares[0]))
            share_state = disturb_each_other(one, other, (tried, spares[0]))
            are_alike = not behave_differently(one, other)
            if share_state and factory.is_object:
                spares.clear()  # To close the copy could free what the original still needs.
        finally:
            close_all(spares)
    # A factory may vary its instances on purpose, so a difference alone says nothing of one.
    return Findings(has_late_masks, share_state, factory.is_object and not are_alike, are_alike)


def trial_factory(factory: EnvFactory) -> EnvFactory:
    """With no curriculum, and for lanes that obey a mask whenever it appears."""
    masks = "reset" if factory.settings.masks == "reset" else "always"
    return dataclasses.replace(factory, info=None, episode_starts=None).with_settings(masks=masks)


def on_trial(env: Any, factory: EnvFactory) -> SyncEnvs | VectorEnvs:
    """`env` as lanes for a trial. Closing `env` is left to the caller."""
    plain = trial_factory(factory)
    if is_single(env):
        return SyncEnvs([env], plain)
    return VectorEnvs(env, plain.settings, plain.label, owned=False)


def random_play(envs: HostEnvs) -> Play:
    behaviour, records = envs.env_info.behaviour, envs.records
    buffer, codec, lanes = StepBuffer(records, envs.env_info), behaviour.codec, envs.lanes

    def frame(reward: np.ndarray, last: np.ndarray) -> Frame:
        seen = [records["current"][name].ravel() for name in records["current"].dtype.names or ()]
        return Frame(np.concatenate([*seen, reward, last], dtype=np.float32), bool(last.any()))

    def play(seed: int) -> Iterator[Frame]:
        rng = np.random.default_rng(seed)
        buffer.episode[:] = np.arange(lanes)
        envs.reset(seed)
        yield frame(np.zeros(lanes), np.zeros(lanes, bool))
        while True:
            if isinstance(envs, SyncEnvs):
                envs.refresh_masks()
            continuous = rng.uniform(-1, 1, (lanes, codec.continuous))
            buffer.choose(continuous, 1 - rng.random((lanes, sum(codec.branches))))
            envs.step()
            yield frame(buffer.reward, buffer.last)

    return play


def step_seconds(env: gymnasium.Env) -> float:
    """The median cost of a step. Zero if the environment fails: the run itself will say how.

    It uses no board, whose work between two steps would make a quick step seem twice as dear.
    """
    costs: list[float] = []
    try:
        with global_generators_kept():
            read_mask = MaskReader(env)
            observation, info = env.reset(seed=0)
            while len(costs) < _TIMED_STEPS and sum(costs) < _TIMED_SECONDS:
                action = _allowed_sample(env.action_space, read_mask(observation, info))
                began = time.perf_counter()
                observation, _, terminated, truncated, info = env.step(action)
                costs.append(time.perf_counter() - began)
                if terminated or truncated:
                    observation, info = env.reset()
    except (Exception, SystemExit):
        return 0.0
    return statistics.median(costs)


def _allowed_sample(space: gymnasium.Space, mask: Any) -> Any:
    """A random action. Raises a `ValueError` if `mask` allows none."""
    if mask is None or not has_choices(space):
        return space.sample()
    codec, rng = action_codec(space), space.np_random
    allowed = as_mask(mask, codec)[None]
    check_open(allowed, codec.branches)
    choices = most_preferred((1 - rng.random(allowed.shape)) * allowed, codec.branches)
    batches = codec.decode(rng.uniform(-1, 1, (1, codec.continuous)), choices)
    return native_actions(codec.space, batches)[0]


def _has_late_masks(env: Any, factory: EnvFactory, steps: int) -> bool:
    """Whether a mask appears within `steps`, or within many more if the code names one."""
    space = env.action_space if is_single(env) else env.single_action_space
    if factory.settings.masks != "auto" or not has_choices(space):
        return False
    steps = _MASK_STEPS_IF_MENTIONED if mentions_masks(env) else steps
    if not steps or (envs := on_trial(env, factory)).shows_masks_at_reset:
        return False
    deadline = time.perf_counter() + _MASK_SECONDS
    with contextlib.suppress(Exception, SystemExit):  # The run itself will say how it fails.
        for _ in itertools.islice(random_play(envs)(0), steps):
            if envs.has_seen_mask or time.perf_counter() > deadline:
                break
    return envs.has_seen_mask
