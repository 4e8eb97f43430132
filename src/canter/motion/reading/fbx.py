"""Reads a skeleton's animation from an FBX file, binary or ASCII, with ufbx."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import UsageError, require_extra
from canter.motion.clips.animation import Animation
from canter.motion.clips.settings import ClipSettings
from canter.motion.reading.files import MAX_NUMBER, MAX_SCENE_BYTES, chosen_frames, read_bytes
from canter.motion.reading.keyframes import Timeline, differ, timeline
from canter.motion.reading.nodes import NodeTree, Transform, check_node_count, posed
from canter.motion.reading.takes import Take, choose

MAX_WORK_SECONDS = 120

_WORKER = Path(__file__).with_name("fbx_worker.py")


def read_fbx(file: Path, settings: ClipSettings) -> Animation:
    """The frames, the animation and the character that `settings` choose, turned to have Y up."""
    data = read_bytes(file, MAX_SCENE_BYTES)
    require_extra("ufbx", "fbx")
    outline = json.loads(_ask_worker(file, data, None))
    check_node_count(file, len(outline["names"]))
    tree = NodeTree(
        file,
        [name or f"node{index}" for index, name in enumerate(outline["names"])],
        outline["parents"],
        _transform(np.array(outline["rest"])),
        outline["skins"],
        set(outline["props"]),
    )
    index, name, nodes = choose(tree, [_take(each) for each in outline["takes"]], settings)
    used = [*tree.above(nodes[0]), *nodes]
    line = _timeline(outline["takes"][index], used, outline["rate"])
    times = line.times(chosen_frames(file, line.length, line.frame_seconds, len(used), settings))
    values = np.frombuffer(_ask_worker(file, data, [index, used, times.tolist()]))
    tracks = dict(zip(used, values.reshape(len(used), len(times), -1), strict=True))
    animation = posed(tree, nodes, line.frame_seconds, lambda node: _transform(tracks[node]))
    unit = outline["unit"] if 0 < outline["unit"] < MAX_NUMBER else None
    facts = {"name": name, "index": index, "start_seconds": times[0], "file_frames": line.length}
    return replace(animation, up="y", unit=unit, **facts)


def _ask_worker(file: Path, data: bytes, request: object) -> bytes:
    given = json.dumps(request).encode() + b"\n" + data
    try:
        done = subprocess.run(
            [sys.executable, "-P", _WORKER],
            input=given,
            capture_output=True,
            timeout=MAX_WORK_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise UsageError(
            f"reading {file} is over the limit of {MAX_WORK_SECONDS} s. Export only the character "
            "and one animation."
        ) from None
    if done.returncode:
        *_, reason = "it crashed", *done.stderr.decode(errors="replace").strip().splitlines()
        raise UsageError(
            f"{file} is cut short or damaged, or is not an FBX file (ufbx: {reason:.200}). Export "
            "it again."
        )
    return done.stdout


def _transform(values: np.ndarray) -> Transform:
    return Transform(values[:, :3], values[:, 3:7], values[:, 7:])


def _take(take: dict[str, Any]) -> Take:
    moving = {node for node, _, _, least, most in take["curves"] if differ(least, most)}
    return Take(take["name"], {node for node, *_ in take["curves"]}, moving)


def _timeline(take: dict[str, Any], nodes: list[int], rate: float) -> Timeline:
    """The frames that are within both the take's span and the keys of `nodes`.

    A span is often the editor's whole time slider, and takes may be spans of the same long curves.
    """
    curves = np.array(take["curves"])
    times = curves[np.isin(curves[:, 0], nodes) & (curves[:, 1] < curves[:, 2]), 1:3]
    first, last = (times.min(), times.max()) if len(times) else take["span"]
    if max(first, take["span"][0]) < min(last, take["span"][1]):
        first, last = np.clip(take["span"], first, last)
    return timeline(np.clip([first, last, *take["key_times"]], first, last), rate)
