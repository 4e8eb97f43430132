"""The script that calls ufbx, in a process of its own.

The process contains whatever a damaged file makes native code do, and `_keep_for_ever`.

Its input is a line of JSON and then the file's bytes. For `null` it prints the scene's outline as
JSON. For `[take, nodes, times]` it prints `[node, time, 10]` doubles: translation, quaternion and
scale. It imports nothing of Canter's, so that it starts at once.
"""

import ctypes
import json
import os
import re
import sys
from array import array
from typing import Any

import ufbx

_MEMORY_BYTES = 2**32
_TRANSFORM_PROPERTIES = ("Lcl Translation", "Lcl Rotation", "Lcl Scaling")


def _load(data: bytes) -> Any:
    # ufbx gets no file name and may load no other file, so it follows no reference.
    axis = ufbx.CoordinateAxis
    scene = ufbx.load_memory(
        data,
        file_format=ufbx.FileFormat.FBX,
        load_external_files=False,
        ignore_geometry=True,
        ignore_embedded=True,
        inherit_mode_handling=ufbx.InheritModeHandling.COMPENSATE,
        target_axes=ufbx.CoordinateAxes(axis.POSITIVE_X, axis.POSITIVE_Y, axis.POSITIVE_Z),
        handedness_conversion_axis=ufbx.MirrorAxis.X,
    )
    _keep_for_ever(scene)
    # ufbx takes a text file that ends early, and the last joints would then silently stand still.
    bare = re.sub(rb'"[^"\n]*"|;[^\r\n]*', b"", data) if scene.metadata.ascii else b""
    if bare.count(b"{") > bare.count(b"}"):
        raise ufbx.TruncatedFileError("Truncated file")
    return scene


def _keep_for_ever(scene: Any) -> None:
    """Raise each element's reference count so far that it is never freed.

    Release 0.0.5 of the binding hands out elements without counting the reference, so one that is
    used twice would be freed too soon, and Python would crash.
    """
    for element in scene.elements:
        ctypes.c_ssize_t.from_address(id(element)).value += 2**30


def _outline(scene: Any) -> dict[str, Any]:
    nodes = list(scene.nodes)
    skins = [
        [cluster.bone_node.typed_id for cluster in skin.clusters if cluster.bone_node]
        for skin in scene.skin_deformers
    ]
    indices = {node.element_id: node.typed_id for node in nodes}
    return {
        "names": [node.name for node in nodes],
        "parents": [node.parent.typed_id if node.parent else -1 for node in nodes],
        "rest": [_numbers(node.local_transform) for node in nodes],
        "skins": [*filter(None, skins), *([node.typed_id] for node in nodes if node.bone)],
        "props": [node.typed_id for node in nodes if node.mesh or node.camera or node.light],
        "rate": scene.settings.frames_per_second,
        "unit": scene.settings.unit_meters,
        "takes": [_take(stack, indices) for stack in scene.anim_stacks],
    }


def _take(stack: Any, indices: dict[int, int]) -> dict[str, Any]:
    curves = [
        (indices[each.element.element_id], curve)
        for layer in stack.layers
        for each in layer.anim_props
        if each.prop_name in _TRANSFORM_PROPERTIES and each.element.element_id in indices
        for curve in each.anim_value.curves
        if curve and len(curve.keyframes)
    ]
    densest: Any = max((curve.keyframes for _, curve in curves), key=len, default=[])
    return {
        "name": stack.name,
        "span": [stack.time_begin, stack.time_end],
        "key_times": [key.time for key in densest],
        "curves": [(node, x.min_time, x.max_time, x.min_value, x.max_value) for node, x in curves],
    }


def _numbers(transform: Any) -> tuple[float, ...]:
    return (*transform.translation, *transform.rotation, *transform.scale)


def _serve() -> None:
    if sys.platform == "linux":
        import resource

        most = resource.getrlimit(resource.RLIMIT_AS)[0]
        if not 0 <= most < _MEMORY_BYTES:
            resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    request, output = json.loads(sys.stdin.buffer.readline()), sys.stdout.buffer
    try:
        scene = _load(sys.stdin.buffer.read())
    except ufbx.UfbxError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    if request is None:
        output.write(json.dumps(_outline(scene)).encode())
    else:
        take, indices, times = request
        anim = scene.anim_stacks[take].anim
        for node in (scene.nodes[index] for index in indices):
            transforms = (node.evaluate_transform(anim, time) for time in times)
            output.write(array("d", [x for each in transforms for x in _numbers(each)]))
    output.flush()
    os._exit(0)


if __name__ == "__main__":
    _serve()
