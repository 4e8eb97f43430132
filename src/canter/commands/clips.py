"""Motion clips: describing and previewing one, and writing an agent's motion as BVH or glTF."""

import functools
import logging
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.config.settings import Settings
from canter.core.errors import UsageError
from canter.core.settings import Values, validated
from canter.envs.aliases import EnvResult, SpaceValue
from canter.envs.cameras import choose_opengl, needing_opengl
from canter.envs.factory import EnvFactory
from canter.envs.host.sync_envs import SyncEnvs
from canter.envs.wrappers.action_repeat import ActionRepeat
from canter.evaluation.play import play_episodes
from canter.evaluation.runners import HostEpisodeRunner
from canter.evaluation.screens import VIDEO_SUFFIXES, video
from canter.motion import Clip, write_bvh, write_gltf
from canter.motion.clips.clip import FEWEST_FRAMES, RATE
from canter.motion.clips.loading import load
from canter.motion.clips.settings import ClipSettings
from canter.motion.renderer import REFERENCE, Renderer
from canter.motion.writing.files import (
    BVH_SUFFIXES,
    GLTF_SUFFIXES,
    as_skeleton,
    check_name,
    check_overwriting,
)
from canter.tasks import is_batched

log = logging.getLogger(__name__)

Writer = Callable[[Clip, Path], None]

_PREVIEW_SECONDS = 3
"""A looping clip that is shorter than this is repeated until its preview is this long."""


def inspect_clip(
    path: Path, settings: Mapping[str, object], preview: Path | None, skeleton: str | None = None
) -> Values:
    """Load a clip with these `ClipSettings`, and return the facts that `canter inspect` prints.

    The retargeted clip is also written to `preview`, as a video, or as BVH or glTF on `skeleton`.
    """
    if preview:
        check_name(preview, (*VIDEO_SUFFIXES, *BVH_SUFFIXES, *GLTF_SUFFIXES))
    suffix = preview and preview.suffix.lower()
    bvh, gltf = (preview if suffix in each else None for each in (BVH_SUFFIXES, GLTF_SUFFIXES))
    writers = motion_writers(bvh, gltf, skeleton)
    clip, facts = load(validated(ClipSettings, {**settings, "path": path}, "clip"))
    if preview:
        check_overwriting(preview, [clip])
        writers.get(preview, _film)(clip, preview)
    speed = round(float(np.hypot(*clip.travel)) / clip.seconds, 2)
    used = {"seconds": round(clip.seconds, 3), "loops": clip.loops, "metres_per_second": speed}
    return {"kind": "clip", **facts, "seconds": round(facts["seconds"], 4), "retargeted": used}


def _film(clip: Clip, file: Path) -> None:
    cycles = int(np.ceil(_PREVIEW_SECONDS / clip.seconds)) if clip.loops else 1
    choose_opengl()
    with (
        video(file, RATE) as show,
        needing_opengl("the clip"),
        closing(Renderer(REFERENCE)) as renderer,
    ):
        for cycle in range(cycles):
            poses = np.array(clip.poses[:-1] if clip.loops else clip.poses)
            poses[:, :2] += cycle * clip.travel
            for pose in poses:
                show(renderer.picture(pose))


def motion_writers(
    bvh: str | os.PathLike[str] | None, gltf: str | os.PathLike[str] | None, skeleton: str | None
) -> dict[Path, Writer]:
    """Check the names of the files that were asked for, and return the function for each."""
    writers: dict[Path, Writer] = {}
    chosen: Values = {} if skeleton is None else {"skeleton": as_skeleton(skeleton)}
    formats = (bvh, BVH_SUFFIXES, write_bvh), (gltf, GLTF_SUFFIXES, write_gltf)
    for name, suffixes, write in formats:
        if name is not None:
            check_name(Path(name), suffixes)
            writers[Path(name)] = functools.partial(write, **chosen)
    if chosen and not writers:
        raise UsageError("a skeleton is chosen, but no BVH or glTF file to write it to. Name one.")
    return writers


def write_motion(
    policy: ActingPolicy, factory: EnvFactory, settings: Settings, writers: Mapping[Path, Writer]
) -> None:
    """Play the evaluation's first episode once more, and write the character's poses."""
    if not is_batched(factory.spec):
        raise UsageError(f"only canter/Mimic-v0 has a character to write, not {factory.label}.")
    seed, limit = settings.seed, settings.evaluation.max_steps or sys.maxsize
    with closing(factory.build()) as built:
        for file in writers:
            check_overwriting(file, built.get_wrapper_attr("clips"))
        env = _PoseLog(built.env if isinstance(built, ActionRepeat) else built)
        envs = SyncEnvs([ActionRepeat(env, factory.settings.action_repeat)], factory)
        play_episodes(HostEpisodeRunner(envs), policy, 1, seed, limit)
    performed = env.performed()
    for file, write in writers.items():
        write(performed, file)
    files = " and ".join(map(str, writers))
    if env.has_fallen:
        log.warning(
            f"The character fell after {(len(env.poses) - 1) / RATE:.1f} s, so the motion in "
            f"{files} ends there. Train it for longer."
        )
    elif env.strays:
        log.warning(
            f"The character strayed beyond the tolerance in {len(env.strays)} frames, first after "
            f"{env.strays[0] / RATE:.1f} s. The score counts that as a failure. It did not fall, "
            f"so the motion in {files} goes on."
        )


class _PoseLog(gymnasium.Wrapper):
    """Keeps the character's pose at every simulator step, also within a repeated action.

    A clip that does not loop is played to its end, even if that is after the horizon. Only a fall
    ends the episode early: a character that strays from its clip often finds its way back.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.poses: list[np.ndarray] = []
        self.has_fallen = False
        self.strays: list[int] = []
        """The steps after which a link was further from the clip than the tolerance allows."""
        self._frames: list[int] = []

    def step(self, action: SpaceValue) -> EnvResult:
        if not self.poses:
            self._clip: Clip = self.get_wrapper_attr("clip")
            self._note()
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._note()
        steps, is_finite = len(self.poses) - 1, not self._clip.loops
        has_more = is_finite and self._frames[-1] < len(self._clip.poses) - 1
        self.has_fallen = terminated and info.get("fell", True)
        if terminated and not self.has_fallen:
            self.strays.append(steps)
            truncated |= not has_more if is_finite else steps >= self.get_wrapper_attr("horizon")
        elif has_more and info.get("is_success") and self._clip.goal is None:
            truncated = False
        return observation, reward, self.has_fallen, truncated, info

    def _note(self) -> None:
        self.poses.append(self.get_wrapper_attr("pose"))
        self._frames.append(self.get_wrapper_attr("frame"))

    def performed(self) -> Clip:
        """The logged motion. Its last pose is held, if it would be too short for a clip."""
        rows = np.arange(max(len(self.poses), FEWEST_FRAMES)).clip(max=len(self.poses) - 1)
        source = self._clip.source and self._clip.source.at(np.take(self._frames, rows))
        return Clip(np.array(self.poses)[rows], source=source)
