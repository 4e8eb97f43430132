"""Files that another program has open, names that Windows refuses, and flushing on macOS."""

import os
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from systems import IS_WINDOWS, held_open, not_on_windows, only_on_windows

from canter.core.errors import RunError
from canter.runs import files
from canter.runs.checkpoints import Checkpoints
from canter.runs.folder import RunFolder, folder_name
from canter.runs.metrics import MetricsWriter

refuses_open_files = only_on_windows("other systems let an open file be renamed and removed")


@pytest.fixture
def checkpoints(tmp_path):
    saved = Checkpoints(tmp_path / "checkpoints")
    for step in (1, 2, 3):
        saved.save(step, {"x": np.full(2, step)}, {})
    return saved


def overwrite(file):
    with files.replacing(file) as scratch:
        scratch.write_text("new")


@pytest.mark.parametrize("has_note", [False, True])
def test_an_open_checkpoint_is_pruned_once_it_is_closed(has_note, checkpoints):
    if has_note:
        (checkpoints.folder / "1/note.txt").touch()
    with held_open(checkpoints.files()[0]):
        checkpoints.prune(keep=1)
        assert checkpoints.steps() == [1] * IS_WINDOWS + [3]
    checkpoints.prune(keep=1)
    assert sorted(os.listdir(checkpoints.folder)) == ["1"] * has_note + ["3"]  # noqa: PTH208


CHANGES = {
    "replace": ("agent.safetensors", lambda run: overwrite(run.agent)),
    "clear an agent": ("agent.safetensors", RunFolder.clear),
    "clear a checkpoint": ("checkpoints/3/state.safetensors", RunFolder.clear),
    "set aside": ("checkpoints/3/state.safetensors", lambda x: x.checkpoints.set_aside_after(2)),
}


@refuses_open_files
@pytest.mark.parametrize(("name", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_waits_for_an_open_file_or_says_to_close_it(
    name, change, checkpoints, tmp_path, monkeypatch
):
    (run := RunFolder(tmp_path)).agent.write_text("old")
    before = (file := tmp_path / name).read_bytes()
    with ExitStack() as holder, monkeypatch.context() as patch:
        holder.enter_context(held_open(file))
        patch.setattr(files, "time", clock := type("Clock", (), {"sleep": lambda _: None}))
        with pytest.raises(RunError, match="Close any program that has it open"):
            change(run)
        assert file.read_bytes() == before
        clock.sleep = lambda _: holder.close()
        change(run)
    assert not file.exists() or file.read_text() == "new"


@pytest.mark.parametrize("name", ["aux", "CON", "nul.1", "com1", "red ", "auxiliary"])
def test_any_behaviour_gets_a_folder(name, tmp_path):
    (folder := RunFolder(tmp_path).beside(name)).write_config("{}")
    assert list(RunFolder(tmp_path).others) == [folder.path.name]
    assert (folder_name(name) == name) == (not IS_WINDOWS or name == "auxiliary")


def test_a_path_that_is_too_long_for_windows_is_named_as_the_cause(tmp_path, monkeypatch):
    file = tmp_path / ("x" * 250)
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(RunError, match="turn on long paths"), files.writing(file):
        file.read_bytes()


@not_on_windows("it imitates macOS through fcntl, which Windows lacks")
@pytest.mark.parametrize("is_offered", [True, False])
def test_macos_flushes_the_drive_if_it_can(is_offered, tmp_path, monkeypatch):
    import fcntl

    def flush(descriptor, command):
        if not is_offered:
            raise OSError
        flushed.add((command, os.fstat(descriptor).st_ino))

    metrics, flushed = MetricsWriter(tmp_path, 0, has_events=False), set()
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", "drive", raising=False)
    monkeypatch.setattr(fcntl, "fcntl", flush)
    monkeypatch.setattr(os, "fsync", lambda x: flushed.add(("system", os.fstat(x).st_ino)))
    metrics.sync()
    Checkpoints(tmp_path).save(1, {}, {})
    paths = tmp_path, *tmp_path.rglob("*")
    assert flushed == {("drive" if is_offered else "system", x.stat().st_ino) for x in paths}
