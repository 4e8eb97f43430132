"""Clip files that are damaged or too large, and references that lead out of a folder."""

import contextlib
import http.server
import os
import struct
import threading
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from clip_files import bvh_text
from hypothesis import given, settings
from hypothesis import strategies as st
from scene_files import TIMES, WALK, Fbx, Gltf, walking_gltf

from canter import UsageError
from canter.motion import load_clip
from canter.motion.clips.settings import ClipSettings
from canter.motion.reading import gltf_document
from canter.motion.reading.fbx import read_fbx
from canter.motion.reading.gltf import read_gltf


def read(file, **values):
    return read_gltf(file, ClipSettings(path=file, **values))


@pytest.fixture
def folder(tmp_path):
    """An empty folder. Beside it is `walk.bin`, with which a file would load if it were read."""
    (tmp_path / "walk.bin").write_bytes(walking_gltf().data)
    (tmp_path / "walk").mkdir()
    return tmp_path / "walk"


@pytest.fixture
def server():
    """The address of a web server on this machine, and the list of the connections that it gets."""
    connections = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def handle(self):
            connections.append(self.client_address)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{running.server_port}", connections
        running.shutdown()


def test_no_reference_leads_out_of_the_folder(folder, server, monkeypatch):
    outside, (address, connections) = folder.parent / "walk.bin", server
    uris = ["../walk.bin", "..\\walk.bin", "%2e%2e%2fwalk.bin", "a/../../walk.bin", "a%00.bin"]
    uris += [str(outside), quote(str(outside), safe=""), outside.as_uri(), "C:walk.bin", "C:/a.bin"]
    uris += [f"{start}{address}/walk.bin" for start in ("http://", "HTTPS://", "//", "\\\\")]
    opened, real_open = set(), Path.open
    monkeypatch.setattr(Path, "open", lambda x, *a, **k: opened.add(x) or real_open(x, *a, **k))
    for uri in uris:
        with pytest.raises(UsageError, match="nothing outside the file's folder"):
            read(walking_gltf().save(folder / "a.gltf", uri))
        (document := walking_gltf()).add("images", uri=uri)
        file = document.save(folder / "a.gltf")
        assert read(file).file_frames == len(TIMES)
        with pytest.raises(UsageError, match="nothing outside the file's folder"):
            gltf_document.open_gltf(file).image(0)
    assert opened == {folder / "a.gltf"} and not connections


def test_a_link_is_followed_only_within_the_folder(folder):
    with contextlib.suppress(OSError):
        (folder / "out.bin").symlink_to(folder.parent / "walk.bin")
    if not (folder / "out.bin").is_symlink():
        pytest.skip("symbolic links cannot be made here")
    (folder / "up").symlink_to(folder.parent, target_is_directory=True)
    (folder / "in.bin").symlink_to(folder / "a.bin")
    (folder / "a.bin").write_bytes(walking_gltf().data)
    for uri in ("out.bin", "up/walk.bin"):
        with pytest.raises(UsageError, match="nothing outside the file's folder"):
            read(walking_gltf().save(folder / "a.gltf", uri))
    assert read(walking_gltf().save(folder / "up/walk/a.gltf", "in.bin")).file_frames == len(TIMES)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="it needs a named pipe")
def test_an_fbx_file_s_references_are_never_opened(folder, server, monkeypatch):
    pytest.importorskip("ufbx")
    monkeypatch.setattr("canter.motion.reading.fbx.MAX_WORK_SECONDS", 20)
    for name in ("pipe", "pipe.xml"):
        os.mkfifo(folder.parent / name)  # Opening one would wait for ever.
    scene, pipe = Fbx(), folder.parent / "pipe"
    for name in (pipe, f"{pipe}.xml", "../pipe", f"http://{server[0]}/a.png"):
        text = f'FileName: "{name}"\nFilename: "{name}"\nRelativeFilename: "{name}"'
        cache = {"CacheFileName": f'"{name}"', "CacheAbsoluteFileName": f'"{name}"'}
        for kind in ("Texture", "Video", "Cache"):
            scene.add(kind, "a", properties=cache, text=text)
    monkeypatch.chdir(folder)
    file = scene.walk(scene.human()).save(folder / "a.fbx")
    assert read_fbx(file, ClipSettings(path=file)).file_frames == len(TIMES)
    assert not server[1]


@pytest.mark.parametrize("uri", ["absent.bin", "", "a" * 5000, "\ud800"], ids=range(4))
def test_a_missing_buffer_is_named(folder, uri):
    with pytest.raises(UsageError, match=r"needs the file|not a file's name"):
        read(walking_gltf().save(folder / "a.gltf", uri))


def test_a_file_without_a_skeleton_or_an_animation_says_which_it_lacks(tmp_path):
    still, cube, face, pose = Gltf(), Gltf(), Gltf(), Gltf()
    still.human()
    for document, path, keys in (cube, "scale", np.eye(3)[:2]), (face, "weights", [0, 1]):
        document.animation()
        document.channel(document.node(mesh=0), path, [0, 1], keys)
    pose.walk(pose.human(), times=TIMES[:1], frames=slice(1))
    causes = {still: r"has no animation\.", Gltf(): "no skeleton and no animation"}
    causes |= {cube: r"no skeleton\.", face: r"no skeleton\.", pose: "no joint moves in 'Walk'"}
    for document, cause in causes.items():
        with pytest.raises(UsageError, match=cause):
            load_clip(document.save(tmp_path / "a.glb"))
    with pytest.raises(UsageError, match="only one pose"):
        load_clip(tmp_path / "a.glb", animation="Walk")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "not a glTF file"),
        (lambda data: data[:7], "cut short after 7 bytes"),
        (lambda data: data[:-1], "cut short after"),
        (lambda data: data[:4] + struct.pack("<I", 1) + data[8:], "is glTF 1. Export it as glTF 2"),
        (lambda data: b'{"asset": {"version": "1.0"}}', "is glTF 1.0"),
        (lambda data: b"Kaydara FBX Binary  \0\x1a\0\xe8", "not a glTF file"),
        (lambda data: b"[" * 100_000, "not a glTF file"),
        (lambda data: b"[" + b"0," * 5_000_000, "limit of 5,000,000 JSON values"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data[:-4] + np.float32("nan").tobytes(), "huge or not finite"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, change, cause):
    file = walking_gltf().save(tmp_path / "a.glb")
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(UsageError, match=cause):
        load_clip(file)


@pytest.mark.parametrize(
    ("collection", "index", "keys", "cause"),
    [
        ("nodes", 2, {"children": [0]}, "its own ancestor"),
        ("nodes", 2, {"children": [1]}, "two parents"),
        ("nodes", 2, {"children": [-1]}, "at nodes.2.children.0, `nodes` has no item -1"),
        ("nodes", 2, {"rotation": [0, 0, 0, 0]}, "transform of 'Head'"),
        ("nodes", 2, {"scale": [1, 1]}, "at nodes.2.scale"),
        ("accessors", 0, {"count": 10**12}, "limit of 20,000,000 keys"),
        ("accessors", 0, {"count": 4_000_000}, "limit of 10,000,000 numbers"),
        ("accessors", 0, {"count": 1000}, "past the end of buffer view"),
        ("accessors", 0, {"count": 2}, "do not fit their times"),
        ("bufferViews", 0, {"byteOffset": 10**9}, "past the end of its buffer"),
    ],
)
def test_a_wrong_or_huge_declaration_is_refused(tmp_path, collection, index, keys, cause):
    document = walking_gltf()
    document.content[collection][index] |= keys
    with pytest.raises(UsageError, match=cause):
        load_clip(document.save(tmp_path / "a.glb"))


def places(value):
    """Every `(container, key)` in a JSON value."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    return [place for key in keys for place in [(value, key), *places(value[key])]]


@pytest.mark.slow
@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from([None, -1, 0, 3, 2**70, 0.5, "", [], {}, [9], ...]))
def test_no_change_to_the_json_gives_a_traceback(tmp_path_factory, number, value):
    document = walking_gltf()
    container, key = (found := places(document.content))[number % len(found)]
    container[key] = value
    if value is ...:
        del container[key]
    try:
        animation = read(document.save(tmp_path_factory.getbasetemp() / "changed.glb"))
    except UsageError as error:
        assert "changed.glb" in str(error)
    else:
        assert np.isfinite(animation.positions).all()


@pytest.mark.parametrize(
    ("extra", "nested", "seconds", "cause"),
    [
        (200, True, 1, "limit of 128 levels"),
        (1000, False, 1, "limit of 1,000"),
        (100_000, False, 1, "limit of 100,000"),
        (900, False, 500, "5,000,000 frames times joints"),
        (0, False, 1e8, "limit of 600"),
    ],
)
def test_a_small_file_cannot_ask_for_a_huge_animation(tmp_path, extra, nested, seconds, cause):
    document = Gltf()
    hips = parent = document.human()[0]
    for _ in range(extra):
        parent = document.node(parent if nested else hips)
    document.animation()
    document.channel(hips, "translation", [0, seconds], np.eye(3)[:2])
    with pytest.raises(UsageError, match=cause):
        load_clip(file := document.save(tmp_path / "a.glb"))
    if seconds > 1:
        assert len(read(file, frames=(30, 59)).positions) == 30


def test_a_bvh_file_is_held_to_the_limit_on_frames_times_joints(tmp_path):
    sites = "End Site { OFFSET 0 0 1 }\n" * 999
    head = f"HIERARCHY ROOT a {{ OFFSET 0 0 0 CHANNELS 1 Xrotation {sites} }}"
    (tmp_path / "a.bvh").write_text(f"{head} MOTION Frames: 6000 Frame Time: 0.01\n" + "0\n" * 6000)
    with pytest.raises(UsageError, match="6,000 frames of 1,000 joints, over the limit"):
        load_clip(tmp_path / "a.bvh")


@pytest.mark.parametrize("name", ["a.glb", "a.fbx", "a.bin"])
def test_a_file_over_the_size_limit_is_refused(tmp_path, name):
    with (tmp_path / name).open("wb") as stream:
        stream.truncate(2**28 + 1)
    file = walking_gltf().save(tmp_path / "a.gltf", name) if name == "a.bin" else tmp_path / name
    with pytest.raises(UsageError, match="limit of 256 MB"):
        load_clip(file)


def test_a_bvh_file_has_no_animations_to_choose_from(tmp_path):
    (tmp_path / "a.bvh").write_text(bvh_text(WALK))
    with pytest.raises(UsageError, match="`animation` does not apply"):
        load_clip(tmp_path / "a.bvh", animation="Walk")
