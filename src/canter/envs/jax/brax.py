"""Brax and MuJoCo Playground environments as `JaxEnv`s. The two libraries have one interface."""

import contextlib
import copy
import functools
import io
from collections.abc import Mapping
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from canter.core.errors import SettingError, import_extra, suggest
from canter.core.trees import PyTree, take
from canter.envs.aliases import EnvResult
from canter.envs.building.calls import call_with
from canter.envs.building.registries import unknown_id
from canter.envs.jax.physics import Physics, refuse_vision
from canter.envs.kinds import is_kind
from canter.envs.settings import EnvSettings

PRIVILEGED = "privileged_state"
"""The entry of Playground's observations that a real robot could not measure."""
_EPISODE_LENGTH = 1000
"""The limit with which both libraries train an environment that states none."""
_NO_LIMIT = 2**31 - 1
_REPLACED = ("AutoResetWrapper", "BraxAutoResetWrapper", "EvalWrapper")
"""Wrappers whose work Canter does. The first two overwrite an episode's final observation, and
start every episode from one stored state."""
_RANDOMISING = ("DomainRandomizationVmapWrapper", "BraxDomainRandomizationVmapWrapper")


class BraxEnv:
    """A Brax or Playground environment as a `JaxEnv`. The user's object is left as it was.

    Its state is the library's state, together with the number of the episode's randomised model.
    If a wrapper batches the environment, the library's state is a batch of one.
    """

    def __init__(self, env: Any) -> None:
        layers = _layers_of(env)
        self._base = base = layers[-1]
        self._physics = Physics(base, next((x for x in layers if is_kind(x, *_RANDOMISING)), None))
        self._is_batched = any(is_kind(x, "VmapWrapper", *_RANDOMISING) for x in layers)
        self._env, self.max_steps = _with_episodes(layers)
        # Tracing the physics takes seconds, and `jit` does that once for all programs.
        self._start, self._advance = jax.jit(self._start_episode), jax.jit(self._take_step)
        self.action_space: gymnasium.Space = gymnasium.spaces.Box(-1, 1, (env.action_size,))
        first, observation = jax.eval_shape(self._start, jax.random.key(0))
        self.observation_space = _space_of(observation)
        action = jax.ShapeDtypeStruct((env.action_size,), jnp.float32)
        self._stepped = jax.eval_shape(self._advance, first, action)[0]
        is_split = isinstance(observation, Mapping) and PRIVILEGED in observation
        self.critic_only = (PRIVILEGED,) if is_split else ()
        if seconds := getattr(base, "dt", None):
            self.render_fps = 1 / float(seconds)

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        state, observation = self._start(key)
        structure: PyTree = jax.tree.structure(state)
        if structure == jax.tree.structure(self._stepped):
            # The libraries' own loops accept a plain 0 for what a step turns into a float.
            state = jax.tree.map(lambda x, later: x.astype(later.dtype), state, self._stepped)
        return state, observation

    def step(self, state: PyTree, action: PyTree, key: jax.Array) -> EnvResult:
        """`key` is not used, since such an environment keeps its own in its state."""
        return self._advance(state, action)

    def render(self, state: PyTree) -> np.ndarray | None:
        """An RGB picture, which MuJoCo draws, or None for an environment without a model."""
        if not hasattr(self._base, "render"):
            return None
        own = self._single(state[0])
        with contextlib.redirect_stderr(io.StringIO()):  # Playground prints a progress bar.
            return self._base.render([getattr(own, "pipeline_state", own)])[0]

    def _start_episode(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        key, model_key = jax.random.split(key)
        variant = jax.random.randint(model_key, (), 0, self._physics.variants)
        with self._physics.applied(variant):
            own = self._env.reset(self._batched(jax.random.key_data(key)))
        return (own, variant), self._single(own.obs)

    def _take_step(self, state: PyTree, action: jax.Array) -> EnvResult:
        own, variant = state
        with self._physics.applied(variant):
            own = self._env.step(own, self._batched(action))
        # `info["time_out"]` is no sign of a time limit: Brax's pendulum sets it when it falls.
        observation, reward, done, is_cut, metrics = self._single(
            (own.obs, own.reward, own.done, own.info.get("truncation"), dict(own.metrics))
        )
        truncated = False if is_cut is None else (done != 0) & (is_cut != 0)
        terminated = (done != 0) & jnp.logical_not(truncated)
        return (own, variant), observation, reward, terminated, truncated, metrics

    def _batched(self, values: jax.Array) -> jax.Array:
        return values[None] if self._is_batched else values

    def _single(self, tree: PyTree) -> PyTree:
        return take(tree, 0) if self._is_batched else tree


def _layers_of(env: Any) -> list[Any]:
    """The wrappers of `env`, outermost first, and then the environment inside them."""
    return [env, *_layers_of(env.env)] if is_kind(env, "Wrapper") else [env]


def _with_episodes(layers: list[Any]) -> tuple[Any, int]:
    """Return a copy of the wrappers that plays single episodes, and the most steps in an episode.

    Without an `EpisodeWrapper`, the length and the action repeat are those of Playground's
    configuration, or else the libraries' defaults.
    """
    from brax.envs.wrappers.training import EpisodeWrapper, VmapWrapper

    env, limit = layers[-1], None
    for layer in reversed(layers[:-1]):
        if is_kind(layer, "VmapWrapper", *_RANDOMISING):
            env = VmapWrapper(env)
        elif not is_kind(layer, *_REPLACED):
            inner, env = env, copy.copy(layer)
            env.env = inner
        if isinstance(layer, EpisodeWrapper):
            limit = -(-min(limit or _NO_LIMIT, layer.episode_length) // layer.action_repeat)
    if limit:
        return env, limit
    config = getattr(layers[-1], "_config", None)
    repeat = getattr(config, "action_repeat", 1)
    limit = -(-getattr(config, "episode_length", _EPISODE_LENGTH) // repeat)
    # Canter applies this limit, so that `env.max_steps` can replace it.
    return (EpisodeWrapper(env, _NO_LIMIT, repeat) if repeat > 1 else env), limit


def _space_of(observation: PyTree) -> gymnasium.Space:
    """The space of an array, or of nested dicts of arrays. The libraries declare no bounds."""
    if isinstance(observation, Mapping):
        return gymnasium.spaces.Dict({key: _space_of(x) for key, x in observation.items()})
    if observation.dtype == np.uint8:
        return gymnasium.spaces.Box(0, 255, observation.shape, np.uint8)
    return gymnasium.spaces.Box(-np.inf, np.inf, observation.shape)


def make_brax(name: str, settings: EnvSettings) -> BraxEnv:
    """Build a registered Brax environment. `env.kwargs` goes to `brax.envs.create`."""
    envs, name = import_extra("brax.envs", "brax"), name.removeprefix("brax:")
    if name not in envs._envs:  # Brax has no public list.
        raise unknown_id(name, list(envs._envs), "Brax")
    lengths = settings.kwargs.keys() & {"episode_length", "action_repeat"}
    for key in (x for x in lengths if not isinstance(n := settings.kwargs[x], int) or n < 1):
        raise SettingError(f"env.kwargs.{key}", "should be a whole number from 1 up.")
    has_episodes = lengths or settings.kwargs.keys() & {"auto_reset", "batch_size"}
    create = functools.partial(envs.create if has_episodes else envs.get_environment, name)
    return BraxEnv(call_with(create, settings.kwargs, "env.kwargs"))


def make_playground(name: str, settings: EnvSettings) -> BraxEnv:
    """Build a registered Playground environment. `env.kwargs` changes its configuration."""
    registry = import_extra("mujoco_playground", "playground").registry
    name = name.removeprefix("playground:")
    try:
        config = registry.get_default_config(name)
    except ValueError:
        raise unknown_id(name, list(registry.ALL_ENVS), "MuJoCo Playground") from None
    if "impl" in config:
        config.impl = "jax"
    _change(config, settings.kwargs, "env.kwargs")
    refuse_vision(config, name)
    return BraxEnv(registry.load(name, config))


def _change(config: Any, changes: Mapping[str, object], path: str) -> None:
    """Write nested `changes` into Playground's `config`. `path` is their setting, for messages."""
    for key, value in changes.items():
        if key not in config:
            problem = f"the environment has no such setting. {suggest(key, config.keys())}"
            raise SettingError(f"{path}.{key}", problem)
        if isinstance(value, Mapping) and is_kind(config[key], "ConfigDict"):
            _change(config[key], value, f"{path}.{key}")
            continue
        try:
            config[key] = value
        except TypeError:
            raise SettingError(f"{path}.{key}", f"give a value like {config[key]!r}.") from None
