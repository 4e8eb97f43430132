"""Motion clips, and the humanoid that imitates them in `canter/Mimic-v0`."""

from canter.motion.bvh_writing import write_bvh
from canter.motion.clip import Clip
from canter.motion.gait import generated_walk
from canter.motion.loading import load_clip

__all__ = ["Clip", "generated_walk", "load_clip", "write_bvh"]
