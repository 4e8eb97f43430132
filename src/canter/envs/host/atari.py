"""Atari games with the standard preprocessing, on ale-py's own vector environment."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.vector import ClipReward

from canter.core.atari import AtariSettings
from canter.core.errors import SettingError, import_extra, suggest
from canter.core.settings import Count, Number, Section, Values, setting, validated
from canter.core.system.machine import core_count
from canter.envs.aliases import EnvResult, SpaceValue
from canter.envs.building.registries import atari_spec
from canter.envs.errors import blamed_on
from canter.envs.host.vector import VectorEnvs
from canter.envs.settings import EnvSettings
from canter.envs.wrappers.adjusted import adjusted_vector
from canter.envs.wrappers.limits import in_decisions

_FRAMES_PER_SECOND = 60
_PRESSES = 2
"""How many decisions FIRE is pressed for. Sticky actions swallow one in 256 single decisions."""
_SCREEN = {"img_height": 210, "img_width": 160, "grayscale": False}
_LIMIT, _STICKY = "max_num_frames_per_episode", "repeat_action_probability"
_RULES = ("game", _STICKY, "full_action_space", _LIMIT)
"""The arguments of a registered game that the vector environment takes too."""


class _Kwargs(Section):
    """What `env.kwargs` may pass on to ale-py, which checks none of it."""

    repeat_action_probability: Number = setting(0, "The chance of a sticky action.", ge=0, le=1)
    full_action_space: bool = setting(False, "All 18 actions, and not only the game's own.")
    max_num_frames_per_episode: Count = setting(1, "A game is cut here.", ge=1, lt=2**31)
    num_threads: Count = setting(1, "The threads that step the games.", ge=1, le=1024)
    render_mode: str | None = setting(None, "With `rgb_array`, the games can be filmed.")


def open_atari(name: str, settings: EnvSettings, count: int) -> VectorEnvs:
    """Open `count` instances of the game with the id `name`."""
    if not (spec := atari_spec(name)):
        problem = f"ale runs Atari games, such as ALE/Pong-v5, and not {name}. Use gymnasium."
        raise SettingError("env.backend", problem)
    atari = settings.atari or AtariSettings()
    arguments = _arguments(spec, settings.kwargs, atari)
    is_filmed = arguments.pop("render_mode", None) == "rgb_array"
    own_limit = in_decisions(arguments[_LIMIT], atari.frame_skip)
    if settings.max_steps:
        arguments[_LIMIT] = settings.max_steps * atari.frame_skip
    build = functools.partial(import_extra("ale_py", "atari").AtariVectorEnv, num_envs=count)
    with blamed_on(spec.id):
        games = _Filmed(build, arguments) if is_filmed else build(**arguments)
        games = _SingleFrames(_Firing(games) if atari.fire else games)
        games = ClipReward(games, -1, 1) if atari.clip_rewards else games
        envs = VectorEnvs(adjusted_vector(games, settings), settings, spec.id)
    envs.env_info = dataclasses.replace(
        envs.env_info,
        behaviour=dataclasses.replace(envs.env_info.behaviour, atari=atari),
        max_steps=settings.max_steps or own_limit,
        own_limit=own_limit,
    )
    sticky = arguments[_STICKY]
    envs.placement = "in ale-py" + f", with {sticky:.0%} sticky actions" * bool(sticky)
    return envs


def _arguments(spec: EnvSpec, kwargs: Values, atari: AtariSettings) -> Values:
    """The arguments of `AtariVectorEnv`. Raises a `SettingError` for unusable `kwargs`."""
    for name in kwargs.keys() - _Kwargs.model_fields:
        raise SettingError(
            f"env.kwargs.{name}",
            f"the ale backend does not take this. {suggest(name, _Kwargs.model_fields)} The "
            "preprocessing is in env.atari. For the game without it, set env.backend to gymnasium.",
        )
    return {
        **{name: spec.kwargs[name] for name in _RULES},
        "num_threads": core_count(),
        "img_height": atari.size,
        "img_width": atari.size,
        "grayscale": atari.grey,
        "frameskip": atari.frame_skip,
        "maxpool": atari.frame_skip > 1,
        "noop_max": atari.noops,
        "use_fire_reset": atari.fire,
        "stack_num": 1,  # With `env.frame_stack`, a replay stores each frame only once.
        "reward_clipping": False,  # It would hide the game's score.
        **validated(_Kwargs, kwargs, "env.kwargs").model_dump(exclude_unset=True),
    }


class _SingleFrames(VectorWrapper):
    """Removes the axis of a stack of one frame from the observations."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        shape = (env.single_observation_space.shape or ())[1:]
        self.single_observation_space = Box(0, 255, shape, np.uint8)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)

    def reset(self, **arguments: Any) -> EnvResult:
        stacks, info = self.env.reset(**arguments)
        return stacks[:, 0], info

    def step(self, actions: SpaceValue) -> EnvResult:
        stacks, *outcome = self.env.step(actions)
        return stacks[:, 0], *outcome


class _Firing(VectorWrapper):
    """Replaces the first actions of each life by FIRE, if the game has that action.

    Breakout and others wait for FIRE. A greedy agent that never presses it would wait until the
    time limit, in every evaluation. ale-py presses it only at a game's start, and for one frame,
    which a sticky action can swallow.
    """

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        base: Any = env.unwrapped
        names = [action.name for action in base.ale.get_action_set()]
        self._fire = names.index("FIRE") if "FIRE" in names else None

    def reset(self, **arguments: Any) -> EnvResult:
        observations, info = self.env.reset(**arguments)
        self._lives, self._presses_left = info["lives"], np.full(self.num_envs, _PRESSES)
        return observations, info

    def step(self, actions: SpaceValue) -> EnvResult:
        if self._fire is not None:
            actions = np.where(self._presses_left > 0, self._fire, actions)
        *_, terminated, truncated, info = result = self.env.step(actions)
        self._presses_left -= 1
        self._presses_left[info["lives"] < self._lives] = _PRESSES
        self._presses_left[terminated | truncated] = 1 + _PRESSES  # The reset takes one step.
        self._lives = info["lives"]
        return result


class _Filmed(VectorWrapper):
    """Renders each game from a twin, which gets the same seeds and actions but keeps its colours.

    ale-py's vector environment cannot render, and gives only the preprocessed screens.
    """

    def __init__(self, build: Callable[..., VectorEnv], arguments: Values) -> None:
        super().__init__(build(**arguments))
        self._twin = build(**arguments | _SCREEN)
        self.metadata = self.metadata | {"render_fps": _FRAMES_PER_SECOND / arguments["frameskip"]}

    def reset(self, **arguments: Any) -> EnvResult:
        self._screens = self._twin.reset(**arguments)[0]
        return self.env.reset(**arguments)

    def step(self, actions: SpaceValue) -> EnvResult:
        self._screens = self._twin.step(actions)[0]
        return self.env.step(actions)

    def render(self) -> tuple[Any, ...]:
        return tuple(self._screens[:, 0])
