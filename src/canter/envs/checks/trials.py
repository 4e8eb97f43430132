"""Short random trials of spare instances, which take only the actions that masks allow."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import gymnasium
import numpy as np

from canter.core.actions import ActionCodec
from canter.core.masks import as_mask, check_open, most_preferred
from canter.core.spaces import Offsets
from canter.envs.aliases import GymEnv, SpaceValue
from canter.envs.checks.independence import (
    Frame,
    Play,
    behave_differently,
    disturb_each_other,
    global_generators_kept,
)
from canter.envs.describe import action_codec, has_choices
from canter.envs.errors import attempt, close_all
from canter.envs.factory import EnvFactory
from canter.envs.host.base import HostEnvs
from canter.envs.host.step_buffer import StepBuffer
from canter.envs.host.sync_envs import SyncEnvs, native_actions
from canter.envs.host.vector import VectorEnvs
from canter.envs.kinds import attribute_of, is_single, lane_spaces
from canter.envs.masks.readers import MaskReader, mentions_masks

_TIMED_STEPS, _TIMED_SECONDS = 40, 0.05
_MASK_STEPS, _MASK_STEPS_IF_MENTIONED, _MASK_SECONDS = 32, 2000, 2.0


class Findings(NamedTuple):
    """The results of testing spare instances of an environment before a run."""

    has_late_masks: bool = False
    """Whether the first reset has no action mask, but a later step has one."""
    share_state: bool = False
    """Playing one instance changes what happens in another."""
    copy_differs: bool = False
    """A copy of the user's object behaves differently from the object."""
    are_alike: bool = False
    """Two instances were compared, and no difference showed."""
    is_game: bool = False
    """A worker has built the instance, which turned out to be a PettingZoo game."""
    offsets: Offsets | None = None
    """The offsets, if the worker that ran the trial has measured them too."""


def examine(first: GymEnv, factory: EnvFactory, *, compares: bool) -> Findings:
    """Test for action masks that appear after the first reset, and optionally compare instances.

    If `compares` is true, two instances are tested for shared state and for equal behaviour.
    `first` is an instance that `factory` has already built. It is stepped only if it is the user's
    object, which its copy has to match, or if no other instance is built.
    """
    if is_single(first) and attribute_of(first, "max_instances"):
        return Findings()
    with global_generators_kept():
        if not compares:
            return Findings(_has_late_masks(first, factory, steps=0))
        spares: list[GymEnv] = []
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
    # A factory may vary its instances on purpose, so a difference alone is no fault.
    return Findings(has_late_masks, share_state, factory.is_object and not are_alike, are_alike)


def trial_factory(factory: EnvFactory) -> EnvFactory:
    """Return a copy of `factory` for trials: with no curriculum and no stored `info`.

    Its environments obey a mask whenever one appears, unless `env.masks` is `reset`.
    """
    masks = "reset" if factory.settings.masks == "reset" else "always"
    return dataclasses.replace(factory, info=None, episode_starts=None).with_settings(masks=masks)


def on_trial(env: GymEnv, factory: EnvFactory) -> SyncEnvs | VectorEnvs:
    """Return `env` in a `HostEnvs` adapter that is set up for a trial. The caller closes `env`."""
    plain = trial_factory(factory)
    if isinstance(env, gymnasium.vector.VectorEnv):
        return VectorEnvs(env, plain.settings, plain.label, owned=False)
    return SyncEnvs([env], plain)


def random_play(envs: HostEnvs) -> Play:
    """A `Play` that steps all lanes of `envs` with random allowed actions."""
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
    """The median duration of a step. Zero if the environment fails, as the run will then report.

    The environment is called directly. The step buffer's work between two steps would make a quick
    step seem twice as slow.
    """
    costs: list[float] = []
    with attempt("Timing the environment"), global_generators_kept():
        read_mask, codec = MaskReader(env), action_codec(env.action_space)
        rng, (observation, info) = np.random.default_rng(0), env.reset(seed=0)
        while len(costs) < _TIMED_STEPS and sum(costs) < _TIMED_SECONDS:
            action = allowed_action(codec, read_mask(observation, info), rng)
            began = time.perf_counter()
            observation, _, terminated, truncated, info = env.step(action)
            costs.append(time.perf_counter() - began)
            if terminated or truncated:
                observation, info = env.reset()
        return statistics.median(costs)
    return 0.0


def allowed_action(codec: ActionCodec, mask: SpaceValue, rng: np.random.Generator) -> SpaceValue:
    """One random action that `mask` allows. Both are in the environment's own form.

    A mask of None allows every action. Raises a `ValueError` if the mask allows none.
    """
    choices = np.zeros((1, 0), int)
    if branches := codec.branches:
        allowed = (np.ones(sum(branches), bool) if mask is None else as_mask(mask, codec))[None]
        check_open(allowed, branches)
        choices = most_preferred(rng.random(allowed.shape) + allowed, branches)
    continuous = rng.uniform(-1, 1, (1, codec.continuous))
    return native_actions(codec.space, codec.decode(continuous, choices))[0]


def _has_late_masks(env: GymEnv, factory: EnvFactory, steps: int) -> bool:
    """Whether `env` has no mask at reset, but returns one within `steps` random steps.

    Many more steps are tried if the user's code mentions a mask. Always False unless `env.masks` is
    `auto` and some action is discrete.
    """
    if factory.settings.masks != "auto" or not has_choices(lane_spaces(env)[1]):
        return False
    steps = _MASK_STEPS_IF_MENTIONED if mentions_masks(env) else steps
    if not steps or (envs := on_trial(env, factory)).shows_masks_at_reset:
        return False
    deadline = time.perf_counter() + _MASK_SECONDS
    with attempt("Looking for masks"):
        for _ in itertools.islice(random_play(envs)(0), steps):
            if envs.has_seen_mask or time.perf_counter() > deadline:
                break
    return envs.has_seen_mask
