"""Rendering: one instance of an environment that can be rendered after each of its steps."""

import ctypes.util
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import gymnasium
import jax
import numpy as np

from canter.core.errors import EnvError, SettingError, UsageError, install_hint
from canter.core.trees import take
from canter.envs.aliases import EnvResult, SpaceValue
from canter.envs.errors import blamed_on, close_all
from canter.envs.factory import EnvFactory
from canter.envs.host.sync_envs import SyncEnvs
from canter.envs.host.vector import VectorEnvs
from canter.envs.jax.jax_envs import JaxEnvs, JaxEnvState
from canter.envs.kinds import attribute_of, is_kind, is_single
from canter.envs.opening import COMPILED_BACKENDS, Envs, as_jax_env, open_envs
from canter.envs.wrappers.action_repeat import ActionRepeat

PICTURES, OWN_WINDOW = "rgb_array", "human"
"""Gymnasium's render modes: `render` returns a picture, or the environment opens a window."""
_USUAL_FPS = 30
_OPENGL_CODE = {"OpenGL", "glfw", "egl", "osmesa", "gl_context", "_get_opengl_backend"}
"""The modules and the function in which MuJoCo and Gymnasium set up OpenGL."""

log = logging.getLogger(__name__)


class NoPicturesError(UsageError):
    """The environment does not render in the mode that was asked for."""


class Camera:
    """One instance of an environment that is set up to render. `envs` steps it as a single lane.

    After each simulator step, the callback `on_step` receives a function that returns the current
    picture as `uint8[height, width, 3]`. So a frame that is skipped is never rendered.
    """

    envs: Envs

    def __init__(self, factory: EnvFactory, stack: ExitStack, mode: str, *, fresh: bool) -> None:
        """Build the instance, and render once so that a missing renderer is reported at once.

        `stack` closes the instance. `mode` is the render mode. If `fresh` is true, a user's
        environment object is copied.
        """
        self.on_step: Callable[[Callable[[], np.ndarray]], None] = lambda render: None
        self._label, self._mode = factory.label, mode
        if factory.backend == "gymnasium":
            env = self._open(factory, stack, fresh)
        else:
            factory = factory if factory.backend in COMPILED_BACKENDS else rendering(factory, mode)
            self.envs = stack.enter_context(closing(open_envs(factory, 1)))
            env = self.envs.env  # type: ignore[union-attr]
        self._env = env
        declared = getattr(env, "metadata", {}).get("render_fps")
        fps = declared or getattr(env, "render_fps", _USUAL_FPS)
        self.fps = fps if is_single(env) else fps / factory.settings.action_repeat
        self._render_once()

    def expose(self, lanes: JaxEnvState | None = None) -> None:
        """Call `on_step` with a function that renders the current frame.

        For a single Gymnasium environment this happens automatically. For a vector or a JAX
        environment, the caller must call it after each step. For JAX, `lanes` is the batched state,
        whose first lane is rendered.
        """
        self.on_step(lambda: self._picture(lanes))

    def _open(self, factory: EnvFactory, stack: ExitStack, fresh: bool) -> Any:
        told = factory if factory.is_object else rendering(factory, self._mode)
        try:
            env = told.build(fresh=fresh)
        except SettingError as error:  # It takes no render_mode, but may read the attribute.
            log.debug(f"Building {factory.label} again without render_mode: {error}")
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
            inner = _Exposing(env.env, self)
            repeated = ActionRepeat(inner, env.times, heeds_masks=env.heeds_masks)
            self.envs = SyncEnvs([repeated], factory)
        else:
            self.envs = SyncEnvs([_Exposing(env, self)], factory)
        return env

    def _render_once(self) -> None:
        is_compiled = isinstance(self.envs, JaxEnvs)
        has_own = not is_compiled and OWN_WINDOW in self._env.metadata.get("render_modes", ())
        if self._mode == OWN_WINDOW and not has_own:
            raise self._no_pictures()
        if isinstance(self.envs, JaxEnvs):
            self._picture(jax.jit(self.envs.reset)(jax.random.key(0)[None]))
        else:
            self.envs.reset(0)
            self._picture(None)

    def _picture(self, lanes: JaxEnvState | None) -> np.ndarray:
        env = self.envs.env if isinstance(self.envs, VectorEnvs) else self._env
        with blamed_on(f"{self._label}'s render"), needing_opengl(self._label):
            try:
                render = attribute_of(env, "render")
                state = [jax.device_get(take(lanes.state, 0))] if lanes else []
                picture = render and render(*state)
            except NotImplementedError:
                picture = None
        if self._mode == OWN_WINDOW:
            return np.zeros((0, 0, 3), np.uint8)
        if picture is not None and isinstance(self.envs, VectorEnvs):
            picture = picture[0]
        if picture is None or isinstance(picture, str):
            raise self._no_pictures()
        return as_rgb(np.asarray(picture), self._label)

    def _no_pictures(self) -> NoPicturesError:
        return NoPicturesError(
            f"{self._label} does not render. Its render() should return uint8[height, width, 3] "
            f"when its render_mode is '{PICTURES}'; a JAX environment's is given the state."
        )


class _Exposing(gymnasium.Wrapper):
    """Calls `Camera.expose` after each step: inside any action repeat, and before a reset."""

    def __init__(self, env: gymnasium.Env, camera: Camera) -> None:
        super().__init__(env)
        self._camera = camera

    def step(self, action: SpaceValue) -> EnvResult:
        result = self.env.step(action)
        self._camera.expose()
        return result


def rendering(factory: EnvFactory, mode: str) -> EnvFactory:
    """A factory that passes `render_mode=mode` to the environment's constructor."""
    return factory.with_settings(kwargs=factory.settings.kwargs | {"render_mode": mode})


def as_rgb(picture: np.ndarray, label: str) -> np.ndarray:
    """A grey, RGB or RGBA picture of any numeric type, as `uint8[height, width, 3]`."""
    picture = picture[..., None] if picture.ndim == 2 else picture
    if picture.ndim != 3 or picture.shape[2] not in (1, 3, 4) or not picture.size:
        raise EnvError(f"{label} rendered the shape {picture.shape}, not [height, width, 3].")
    if picture.dtype != np.uint8:
        is_fractional = picture.dtype.kind in "fb" and picture.max() < 2  # Shading may overshoot.
        picture = np.clip(picture * (255 if is_fractional else 1), 0, 255)
    rgb = np.broadcast_to(picture[..., :3], (*picture.shape[:2], 3))
    return np.ascontiguousarray(rgb, np.uint8)


@contextmanager
def needing_opengl(label: str) -> Iterator[None]:
    """Re-raise a failure to load OpenGL or a rendering package as a `UsageError` with the fix."""
    try:
        yield
    except Exception as error:
        if _is_from_opengl(error):
            problem = f"{error}. {_OPENGL_FIX}"
        elif not isinstance(error, gymnasium.error.DependencyNotInstalled | ImportError):
            raise
        elif getattr(error.__cause__ or error, "name", None) == "pygame":
            problem = f"pygame is not installed. {install_hint('video')}"
        else:
            problem = str(error)
        raise UsageError(f"{label} cannot render: {problem}") from None


def _is_from_opengl(error: Exception) -> bool:
    """Whether setting up OpenGL failed. Its libraries have no common type of error."""
    names = {getattr(error, "name", None)}  # The module or the attribute that was not found.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        names |= {*frame.f_globals.get("__name__", "").split("."), frame.f_code.co_name}
    # MuJoCo's compiled code raises a `FatalError` when it finds no OpenGL context.
    return bool(names & {*_OPENGL_CODE, "GLContext"}) or is_kind(error, "FatalError")


_OPENGL_FIX = (
    "Without a display, MuJoCo needs OSMesa or EGL, and MUJOCO_GL=osmesa or egl before it is "
    "imported. On Debian: apt install libosmesa6"
)


def choose_opengl() -> None:
    """Without a display, set `MUJOCO_GL` to a backend that needs none. Call before MuJoCo loads.

    OSMesa is preferred to EGL, since OSMesa is only ever installed on purpose.
    """
    if not has_display():
        backend = "osmesa" if ctypes.util.find_library("OSMesa") else "egl"
        os.environ.setdefault("MUJOCO_GL", backend)


def has_display() -> bool:
    """Whether a window can be opened."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
