"""Runs scripts in Blender, for the tests and benchmarks that hold Canter's files to it."""

import json
import shutil
import subprocess

import pytest

needs_blender = pytest.mark.skipif(not shutil.which("blender"), reason="Blender is not installed")

_PREAMBLE = """
import json, sys
import bpy, io_anim_bvh.import_bvh, numpy
# The add-ons of Debian 12's Blender use a name and a file mode that its NumPy and Python lack.
numpy.bool = numpy.bool_
io_anim_bvh.import_bvh.open = lambda path, mode="r", **kw: open(path, mode.replace("U", ""), **kw)
arguments = json.load(sys.stdin)
"""
_CONVERT = """
for source, stem, options in arguments:
    bpy.ops.wm.read_factory_settings(use_empty=True)
    bpy.ops.import_anim.bvh(filepath=source, update_scene_fps=True, **options)
    scene = bpy.context.scene
    scene.frame_start, scene.frame_end = map(int, bpy.data.actions[0].frame_range)
    bpy.ops.export_scene.gltf(filepath=stem + ".glb")
    bpy.ops.export_scene.fbx(filepath=stem + ".fbx")
"""


def run_blender(script, *arguments):
    """Run Python code that sees `bpy`, `json` and `arguments`, and return what Blender prints."""
    command = ["blender", "--background", "--factory-startup", "--threads", "1"]
    command += ["--python-exit-code", "1", "--python-expr", _PREAMBLE + script]
    given = json.dumps(arguments, default=str)
    done = subprocess.run(command, input=given, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def convert_bvh(files, folder, **options):
    """Write each BVH file into `folder` as a .glb and a .fbx. `options` go to the BVH importer."""
    run_blender(_CONVERT, *([file, folder / file.stem, options] for file in files))
