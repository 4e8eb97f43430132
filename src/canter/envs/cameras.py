"""One instance of an environment that hands over a picture at each of its steps."""

import ctypes.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import gymnasium
import jax
import numpy as np

from canter.core.errors import EnvError, SettingError, UsageError, install_hint
from canter.core.trees import take
from canter.envs.errors import blamed_on, close_all
from canter.envs.factory import EnvFactory
from canter.envs.host.sync_envs import SyncEnvs
from canter.envs.host.vector import VectorEnvs
from canter.envs.jax.jax_envs import JaxEnvs, JaxEnvState
from canter.envs.kinds import attribute_of, is_single
from canter.envs.opening import Envs, as_jax_env, open_envs
from canter.envs.wrappers.action_repeat import ActionRepeat

PICTURES, OWN_WINDOW = "rgb_array", "human"
_USUAL_FPS = 30


class NoPicturesError(UsageError):
    """The environment does not render in the mode that was asked for."""


class Camera:
    """While `envs` step, `on_step` is given a function that renders how they stand."""

    envs: Envs

    def __init__(self, factory: EnvFactory, stack: ExitStack, mode: str, *, fresh: bool) -> None:
        """It renders once, so that whatever is missing is known now. `stack` closes it."""
        self.on_step: Callable[[Callable[[], np.ndarray]], None] = lambda render: None
        self._label, self._mode = factory.label, mode
        if factory.settings.backend == "gymnasium" or factory.given is not None:
            env = self._open(factory, stack, fresh)
        else:
            factory = rendering(factory, mode) if factory.settings.backend == "envpool" else factory
            self.envs = stack.enter_context(closing(open_envs(factory, 1)))
            env = self.envs.env  # type: ignore[union-attr]
        self._env = env
        fps = getattr(env, "metadata", {}).get("render_fps") or getattr(
            env, "render_fps", _USUAL_FPS
        )
        self.fps = fps if is_single(env) else fps / factory.settings.action_repeat
        self._try()

    def expose(self, lanes: JaxEnvState | None = None) -> None:
        """For those that step it: a JAX environment is shown at the first of its `lanes`."""
        self.on_step(lambda: self._picture(lanes))

    def _open(self, factory: EnvFactory, stack: ExitStack, fresh: bool) -> Any:
        try:
            env = (factory if factory.is_object else rendering(factory, self._mode)).build(
                fresh=fresh
            )
        except SettingError:  # It takes no render_mode, and may yet heed the attribute.
            env = factory.build(fresh=fresh)
        if (compiled := as_jax_env(env, factory)) is not None:
            self.envs = JaxEnvs(compiled, factory, 1)
            return compiled
        stack.callback(close_all, [env] if fresh or not factory.is_object else [])
        if getattr(env.unwrapped, "render_mode", None) != self._mode:
            for each in getattr(env.unwrapped, "envs", [env]):
                stack.callback(setattr, each.unwrapped, "render_mode", each.render_mode)
                each.unwrapped.render_mode = self._mode
        if not is_single(env):
            self.envs = VectorEnvs(env, factory.settings, factory.label, owned=False)
        elif isinstance(env, ActionRepeat):
            repeated = ActionRepeat(
                _Exposing(env.env, self), env.times, heeds_masks=env.heeds_masks
            )
            self.envs = SyncEnvs([repeated], factory)
        else:
            self.envs = SyncEnvs([_Exposing(env, self)], factory)
        return env

    def _try(self) -> None:
        is_compiled = isinstance(self.envs, JaxEnvs)
        if self._mode == OWN_WINDOW and (
            is_compiled or OWN_WINDOW not in self._env.metadata["render_modes"]
        ):
            raise self._no_pictures()
        if isinstance(self.envs, JaxEnvs):
            self._picture(jax.jit(self.envs.reset)(jax.random.key(0)[None]))
        else:
            self.envs.reset(0)
            self._picture(None)

    def _picture(self, lanes: JaxEnvState | None) -> np.ndarray:
        env: Any = self.envs.env if isinstance(self.envs, VectorEnvs) else self._env
        with blamed_on(f"{self._label}'s render"), needing_opengl(self._label):
            try:
                render = attribute_of(env, "render")
                picture = render and render(
                    *([jax.device_get(take(lanes.state, 0))] if lanes else [])
                )
            except NotImplementedError:
                picture = None
        if self._mode == OWN_WINDOW:
            return np.zeros((0, 0, 3), np.uint8)
        picture = (
            picture[0] if picture is not None and isinstance(self.envs, VectorEnvs) else picture
        )
        if picture is None or isinstance(picture, str):
            raise self._no_pictures()
        return as_rgb(np.asarray(picture), self._label)

    def _no_pictures(self) -> NoPicturesError:
        return NoPicturesError(
            f"{self._label} does not render. Its render() should return uint8[height, width, 3] "
            f"when its render_mode is '{PICTURES}'; a JAX environment's is given the state."
        )


class _Exposing(gymnasium.Wrapper):
    """It lies inside any action repeat, and sees an episode's end before the next reset does."""

    def __init__(self, env: gymnasium.Env, camera: Camera) -> None:
        super().__init__(env)
        self._camera = camera

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._camera.expose()
        return result


def rendering(factory: EnvFactory, mode: str) -> EnvFactory:
    return factory.with_settings(kwargs=factory.settings.kwargs | {"render_mode": mode})


def as_rgb(picture: np.ndarray, label: str) -> np.ndarray:
    picture = picture[..., None] if picture.ndim == 2 else picture
    if picture.ndim != 3 or picture.shape[2] not in (1, 3, 4) or not picture.size:
        raise EnvError(f"{label} rendered the shape {picture.shape}, not [height, width, 3].")
    if picture.dtype != np.uint8:
        is_fractional = picture.dtype.kind in "fb" and picture.max() < 2  # Shading may overshoot.
        picture = np.clip(picture * (255 if is_fractional else 1), 0, 255)
    return np.ascontiguousarray(
        np.broadcast_to(picture[..., :3], (*picture.shape[:2], 3)), np.uint8
    )


@contextmanager
def needing_opengl(label: str) -> Iterator[None]:
    """Turn a renderer's lack of a library into an error that says what to install."""
    try:
        yield
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise UsageError(f"{label} cannot render: {_with_fix(error)}") from None
    except Exception as error:
        if "mujoco" in sys.modules and "GL" in f"{type(error).__module__} {error!r}":
            raise UsageError(f"{label} cannot render: {error}. {_OPENGL_FIX}") from None
        raise


def _with_fix(error: Exception) -> str:
    if "pygame" in str(error):
        return f"pygame is not installed. {install_hint('video')}"
    return f"{error}. {_OPENGL_FIX}" if "GL" in str(error) else str(error)


_OPENGL_FIX = (
    "Without a display, MuJoCo needs OSMesa or EGL, and MUJOCO_GL=osmesa or egl before it is "
    "imported. On Debian: apt install libosmesa6"
)


def choose_opengl() -> None:
    """Before anything imports MuJoCo, whose own first choice needs a display.

    OSMesa is installed on purpose, so it leads.
    """
    if not has_display():
        os.environ.setdefault(
            "MUJOCO_GL", "osmesa" if ctypes.util.find_library("OSMesa") else "egl"
        )


def has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
