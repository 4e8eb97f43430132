"""Motion clips, and the humanoid that imitates them in `canter/Mimic-v0`."""

from canter.motion.clips.clip import Clip
from canter.motion.clips.gait import generated_walk
from canter.motion.clips.loading import load_clip
from canter.motion.writing.files import write_bvh, write_gltf

__all__ = ["Clip", "generated_walk", "load_clip", "write_bvh", "write_gltf"]
