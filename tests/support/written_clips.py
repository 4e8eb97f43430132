"""Checks of the animation files that Canter writes, by the Khronos validator and by Blender."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from blender import run_blender

_NODE = Path(sys.prefix, "node")
needs_validator = pytest.mark.skipif(
    not (shutil.which("node") and (_NODE / "node_modules/gltf-validator").exists()),
    reason="`make test` found no npm to install gltf-validator with",
)

_VALIDATE = """
const fs = require("fs"), path = require("path"), validator = require("gltf-validator");
const check = file => validator.validateBytes(new Uint8Array(fs.readFileSync(file)), {
  maxIssues: 0,
  externalResourceFunction: async uri =>
    new Uint8Array(fs.readFileSync(path.join(path.dirname(file), decodeURIComponent(uri)))),
}).then(report => report.issues.messages);
Promise.all(JSON.parse(fs.readFileSync(0, "utf8")).map(check))
  .then(reports => console.log(JSON.stringify(reports)));
"""
_IMPORT = """
found = []
for file, frame in arguments:
    bpy.ops.wm.read_factory_settings(use_empty=True)
    scene = bpy.context.scene
    scene.render.fps = 30
    if file.lower().endswith(".bvh"):
        bpy.ops.import_anim.bvh(filepath=file, frame_start=1)
        frame += 1
    else:
        bpy.ops.import_scene.gltf(filepath=file)
    scene.frame_set(frame)
    # The joints of a glTF file that has no skin become objects.
    found.append({each.name: list(each.matrix_world.translation) for each in scene.objects} | {
        bone.name: list(rig.matrix_world @ bone.head)
        for rig in scene.objects if rig.type == "ARMATURE" for bone in rig.pose.bones
    })
print("BONES", json.dumps(found))
"""


def validator_issues(*files):
    """For each glTF file, the codes of the validator's errors, and those of its warnings."""
    given = json.dumps([str(Path(file).absolute()) for file in files])
    command = ["node", "--eval", _VALIDATE]
    reports = json.loads(subprocess.check_output(command, input=given.encode(), cwd=_NODE))
    return [
        tuple([x["code"] for x in report if x["severity"] == level] for level in (0, 1))
        for report in reports
    ]


def bones_in_blender(*files_and_frames):
    """For each BVH or glTF file and frame, where Blender has each bone, in the file's own axes."""
    found = json.loads(run_blender(_IMPORT, *files_and_frames).partition("BONES")[2].split("\n")[0])
    return [{name: np.array([x, z, -y]) for name, (x, y, z) in bones.items()} for bones in found]
