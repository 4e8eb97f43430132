"""Motion clips: describing and previewing one, and writing an agent's motion as a BVH file."""

import sys
from collections.abc import Mapping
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
from canter.evaluation.screens import video
from canter.motion import Clip, write_bvh
from canter.motion.clips.clip import FEWEST_FRAMES, RATE
from canter.motion.clips.loading import load
from canter.motion.clips.settings import ClipSettings
from canter.motion.renderer import REFERENCE, Renderer
from canter.tasks import is_batched

_PREVIEW_SECONDS = 3
"""A looping clip that is shorter than this is repeated until its preview is this long."""


def inspect_clip(path: Path, settings: Mapping[str, object], preview: Path | None) -> Values:
    """Load a clip with these `ClipSettings`, and return the facts that `canter inspect` prints.

    The retargeted clip is also written to `preview`, which is an .mp4, a .gif or a .bvh file.
    """
    clip, facts, _ = load(validated(ClipSettings, {**settings, "path": path}, "clip"))
    if preview and preview.resolve() == path.resolve():
        raise UsageError(f"the preview would overwrite the clip {path}. Choose another name.")
    if preview:
        (write_bvh if preview.suffix.lower() == ".bvh" else _film)(clip, preview)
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


def write_motion(policy: ActingPolicy, factory: EnvFactory, settings: Settings, file: Path) -> None:
    """Play the evaluation's first episode once more, and write the character's poses to `file`."""
    if not is_batched(factory.spec):
        raise UsageError(f"only canter/Mimic-v0 has a character to write, not {factory.label}.")
    if file.suffix.lower() != ".bvh" or file.is_dir():
        raise UsageError(f"{file} is not the name of a .bvh file.")
    seed, limit = settings.seed, settings.evaluation.max_steps or sys.maxsize
    with closing(factory.build()) as built:
        env = _PoseLog(built.env if isinstance(built, ActionRepeat) else built)
        envs = SyncEnvs([ActionRepeat(env, factory.settings.action_repeat)], factory)
        play_episodes(HostEpisodeRunner(envs), policy, 1, seed, limit)
    poses = env.poses + env.poses[-1:] * (FEWEST_FRAMES - len(env.poses))
    write_bvh(Clip(np.array(poses)), file)


class _PoseLog(gymnasium.Wrapper):
    """Keeps the character's pose at every simulator step, also within a repeated action."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.poses: list[np.ndarray] = []

    def step(self, action: SpaceValue) -> EnvResult:
        self.poses = self.poses or [self.get_wrapper_attr("pose")]
        result = self.env.step(action)
        self.poses.append(self.get_wrapper_attr("pose"))
        return result
