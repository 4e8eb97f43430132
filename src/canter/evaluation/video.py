"""Showing a policy's episodes: in a video file, in a window, or both."""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.collect.host import play_on_host
from canter.collect.jax import RolloutState
from canter.core.errors import EnvError
from canter.core.seeds import SEED_RANGE, Purpose, draw_keys, generator
from canter.core.trees import as_key
from canter.envs.cameras import OWN_WINDOW, PICTURES, Camera, NoPicturesError
from canter.envs.factory import EnvFactory
from canter.envs.host.vector import VectorEnvs
from canter.envs.jax.jax_envs import JaxEnvs
from canter.evaluation.scores import episode_limit
from canter.evaluation.screens import (
    Screen,
    check_display,
    check_video,
    frame_stride,
    video,
    window,
)


class VideoRecorder:
    """It has an instance of its own, in which episode `i` is seeded as an evaluation's is."""

    def __init__(self, camera: Camera, max_steps: int | None, *, has_window: bool = False) -> None:
        self._camera, self._has_window = camera, has_window
        self._limit = episode_limit(camera.envs, max_steps)
        if isinstance(camera.envs, JaxEnvs):
            self._tick = jax.jit(functools.partial(_tick, camera.envs))

    @classmethod
    def open(
        cls,
        factory: EnvFactory,
        max_steps: int | None,
        stack: ExitStack,
        file: Path | None,
        *,
        on_screen: bool = False,
        fresh: bool = True,
    ) -> Self:
        """For videos like `file`. It raises now if anything is missing."""
        if file:
            check_video(file)
        if on_screen:
            check_display()
        try:
            return cls(
                Camera(factory, stack, PICTURES, fresh=fresh), max_steps, has_window=on_screen
            )
        except (NoPicturesError, EnvError):  # Its constructor may refuse the mode.
            if file:
                raise
            return cls(Camera(factory, stack, OWN_WINDOW, fresh=fresh), max_steps)

    def film(
        self, acting_policy: ActingPolicy, episodes: int, seed: int, file: Path | None
    ) -> None:
        camera, rng = self._camera, generator(seed, Purpose.EVALUATION)
        stride, counter = frame_stride(camera.fps), itertools.count()
        with ExitStack() as stack:
            screens: list[Screen] = []
            if file:
                screens.append(stack.enter_context(video(file, camera.fps / stride)))
            if self._has_window:
                screens.append(
                    stack.enter_context(window(camera.envs.env_info.label, camera.fps / stride))
                )
            camera.on_step = lambda render: (
                None if next(counter) % stride else _show(render, screens)
            )
            for number in range(episodes):
                self._play(acting_policy, number, seed, rng)

    def _play(
        self, acting_policy: ActingPolicy, number: int, seed: int, rng: np.random.Generator
    ) -> None:
        camera, envs = self._camera, self._camera.envs
        if not isinstance(envs, JaxEnvs):
            # A vector environment cannot be seen into, so it is shown between its steps.
            watch = camera.expose if isinstance(envs, VectorEnvs) else None
            play_on_host(
                envs, acting_policy, range(number, number + 1), seed, self._limit, rng, watch
            )
            return
        seeds = jnp.array([(seed + number) % SEED_RANGE], np.int32)
        lanes = RolloutState.start(envs, acting_policy.policy.memory.size, seeds)
        for _ in range(self._limit):
            lanes, is_over = self._tick(lanes, acting_policy, draw_keys(rng))
            camera.expose(lanes.envs)
            if is_over:
                return


def _tick(
    envs: JaxEnvs, lanes: RolloutState, acting_policy: ActingPolicy, key: Any
) -> tuple[RolloutState, jax.Array]:
    lanes, steps = lanes.tick(envs, acting_policy, as_key(key), restarts=False)
    return lanes, (steps.last | steps.faulty)[0]


def _show(render: Callable[[], np.ndarray], screens: Sequence[Screen]) -> None:
    frame = render()
    for screen in screens:
        screen(frame)
