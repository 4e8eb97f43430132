"""A BVH file that Blender converts to GLB and to FBX gives the same clip."""

import numpy as np
import pytest
from blender import convert_bvh, needs_blender
from clip_files import bvh_text
from helpers import shared
from scene_files import WALK

from canter import UsageError
from canter.motion import body, load_clip
from canter.motion.kinematics import root_rotations

pytestmark = [pytest.mark.slow, needs_blender]


@pytest.mark.parametrize("name", [None, "cmu_12_01_walk.bvh"])
def test_blender_s_copies_give_the_poses_within_two_degrees(tmp_path, name):
    pytest.importorskip("ufbx")
    (made := tmp_path / "made.bvh").write_text(bvh_text(WALK, orders=("ZYX", "XYZ")))
    source = shared(f"motion/{name}") if name else made
    convert_bvh([source], tmp_path)
    poses = load_clip(source).poses
    for suffix in (".glb", ".fbx"):
        copy = load_clip(file := tmp_path / (source.stem + suffix)).poses
        turns = (root_rotations(poses).inv() * root_rotations(copy)).magnitude()
        assert np.degrees(max(turns.max(), np.abs(copy - poses)[:, body.ANGLES].max())) < 2
        assert np.abs(copy - poses)[:, body.POSITION].max() < 0.02
        file.write_bytes(file.read_bytes()[: file.stat().st_size * 9 // 10])
        with pytest.raises(UsageError, match="cut short"):
            load_clip(file)
