"""Showing a policy's episodes: in a video file, in a window, or both."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.core.errors import EnvError, SettingError, UsageError
from canter.envs.cameras import (
    OWN_WINDOW,
    PICTURES,
    Camera,
    NoPicturesError,
    as_rgb,
    needing_opengl,
    rendering,
)
from canter.envs.errors import blamed_on, close_all
from canter.envs.factory import EnvFactory
from canter.envs.host.vector import VectorEnvs
from canter.envs.jax.jax_envs import JaxEnvs
from canter.envs.multiagent.base import MultiAgentEnv
from canter.envs.multiagent.opening import open_scene
from canter.envs.multiagent.pettingzoo.env import PettingZooEnv
from canter.evaluation.multiagent import SceneEpisodeRunner
from canter.evaluation.play import EpisodeRunner, play_episodes
from canter.evaluation.runners import HostEpisodeRunner, JaxEpisodeRunner
from canter.evaluation.screens import (
    FrameSink,
    check_display,
    check_video,
    frame_stride,
    video,
    window,
)

_GAME_FPS = 10
"""The frame rate of a PettingZoo game that declares none."""


class RenderOptions(NamedTuple):
    """Where an evaluation's first episodes are shown, and how many of them."""

    file: Path | None
    on_screen: bool = False
    episodes: int = 1

    def check(self) -> None:
        """Raise a `UsageError` if the file cannot be written or no window can be opened."""
        if self.file:
            check_video(self.file)
        if self.on_screen:
            check_display()


class GameCamera:
    """Opens one PettingZoo game for rendering, and holds it as `scene`.

    `on_step` is called at each step with a function that renders the frame, as in `Camera`.
    """

    def __init__(
        self,
        factory: EnvFactory,
        seed: int,
        stack: ExitStack,
        beside: MultiAgentEnv | None = None,
        *,
        is_contest: bool = False,
    ) -> None:
        """`stack` closes the scene. The other arguments are those of `open_scene`."""
        check_renders(factory)
        close_all([factory.spare.pop()] if factory.spare and not factory.is_object else [])
        told = factory if factory.is_object else rendering(factory, PICTURES)
        try:
            scene = open_scene(told, seed, beside, is_contest=is_contest)
        except SettingError:  # The game takes no render_mode, but may read the attribute.
            scene = open_scene(factory, seed, beside, is_contest=is_contest)
        assert isinstance(scene, PettingZooEnv)
        self.scene, self._game = stack.enter_context(closing(scene)), scene.games[0]
        self.on_step: Callable[[Callable[[], np.ndarray]], None] = _skip_frame
        self.fps = getattr(self._game.env, "metadata", {}).get("render_fps", _GAME_FPS)
        self._game.on_step = lambda: self.on_step(self._picture)
        inner = self._game.env.unwrapped
        if (mode := getattr(inner, "render_mode", None)) != PICTURES:
            stack.callback(setattr, inner, "render_mode", mode)
            inner.render_mode = PICTURES
        scene.receive()
        self._picture()
        scene.reset(seed)

    def _picture(self) -> np.ndarray:
        label = self.scene.label
        with blamed_on(f"{label}'s render"), needing_opengl(label):
            try:
                picture = self._game.env.render()
            except NotImplementedError:
                picture = None
        if picture is None or isinstance(picture, str):
            raise NoPicturesError(f"{label} gives no picture when its render_mode is '{PICTURES}'.")
        return as_rgb(np.asarray(picture), label)


class VideoRecorder:
    """Replays an evaluation's episodes in a rendering instance, for a video file or a window.

    `runner` has to play the instance that `camera` renders.
    """

    def __init__(
        self,
        camera: Camera | GameCamera,
        runner: EpisodeRunner,
        max_steps: int | None,
        *,
        has_window: bool = False,
    ) -> None:
        self._camera, self._runner = camera, runner
        self._max_steps, self._has_window = max_steps, has_window

    @classmethod
    def open(
        cls,
        factory: EnvFactory,
        max_steps: int | None,
        stack: ExitStack,
        options: RenderOptions,
        *,
        fresh: bool = True,
    ) -> Self:
        """Return a recorder for a single-agent environment, and raise now if it cannot render.

        If there is no file to write, an environment that returns no frames may open its own window.
        With `fresh`, an environment object that the user passed in is copied first.
        """
        try:
            camera, has_window = Camera(factory, stack, PICTURES, fresh=fresh), options.on_screen
        except (NoPicturesError, EnvError):  # The constructor may refuse the mode.
            if options.file:
                raise
            camera, has_window = Camera(factory, stack, OWN_WINDOW, fresh=fresh), False
        runner: EpisodeRunner
        if isinstance(envs := camera.envs, JaxEnvs):
            runner = JaxEpisodeRunner(envs, after_step=camera.expose)
        else:
            # A vector environment resets inside its step, so it is rendered before each step.
            before_step = camera.expose if isinstance(envs, VectorEnvs) else None
            runner = HostEpisodeRunner(envs, batch_size=1, before_step=before_step)
        return cls(camera, runner, max_steps, has_window=has_window)

    def film(self, policy: ActingPolicy, episodes: int, seed: int, file: Path | None) -> None:
        """Play `episodes` episodes from `seed`, and send the frames to `file` and any window."""
        camera, runner, frames = self._camera, self._runner, itertools.count()
        stride, title = frame_stride(camera.fps), runner.env_info.label if runner.env_info else ""
        sinks: list[FrameSink] = []
        plays = [(episodes, seed)]
        if isinstance(runner, SceneEpisodeRunner) and not runner.match:
            # A game in which the policy has no agent is not scored, so it is not shown either.
            games = play_episodes(runner, policy, episodes, seed, self._max_steps).games
            plays = plays if games is None else [(1, seed + int(x)) for x in np.unique(games)]

        def show(render: Callable[[], np.ndarray]) -> None:
            if next(frames) % stride == 0:
                frame = render()
                for sink in sinks:
                    sink(frame)

        with ExitStack() as stack:
            if file:
                sinks.append(stack.enter_context(video(file, camera.fps / stride)))
            if self._has_window:
                sinks.append(stack.enter_context(window(title, camera.fps / stride)))
            camera.on_step = show
            stack.callback(setattr, camera, "on_step", _skip_frame)
            for count, first_seed in plays:
                play_episodes(runner, policy, count, first_seed, self._max_steps)


def check_renders(factory: EnvFactory) -> None:
    """Refuse Unity, the one kind of environment that can never be filmed."""
    if factory.is_unity:
        raise UsageError("Unity hands over no pictures. Watch or record the game's own window.")


def _skip_frame(render: Callable[[], np.ndarray]) -> None:
    """Render nothing."""
