"""`force` keeps the old run until the new one has trained, and removes only what Canter wrote."""

import json
import os
import shutil
from pathlib import Path

import pytest
from games import Penalties
from helpers import WALK, checkpoint_steps, final_state, timeless, tiny, write_settings

import canter
from canter.config.resolve import resolve
from canter.runs.files import replacing_folder
from canter.runs.folder import RunFolder
from canter.runs.replacement import Replacement, finish_replacement
from canter.training.run_writer import read_config

BROKEN = {"kwargs": {"trouble": "raise", "at": 20}}


def contents(folder):
    files = (x for x in folder.rglob("*") if x.is_file() and x.name != ".canter-lock")
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    canter.train(WALK, steps=256, seed=1, out=folder, settings=tiny(evaluation={"every": 128}))
    return folder


@pytest.fixture
def old(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        tiny(env=BROKEN),
        tiny("sac", env=BROKEN, learner={"warmup": 200}, metrics={"every": 32}),
        tiny("sac", learner={"learning_rate": 1e30}),
    ],
    ids=["in its first rollout", "in its warm-up", "in its first update"],
)
def test_a_new_run_that_fails_leaves_the_old_one(settings, old, caplog):
    before = contents(old)
    with pytest.raises(canter.RunError):
        canter.train(WALK, steps=512, out=old, settings=settings, force=True)
    assert contents(old) == before
    assert "still holds the old one" in caplog.text and "continue with" not in caplog.text


@pytest.mark.slow
def test_the_old_run_gives_way_at_the_first_update_to_an_ordinary_run(old, tmp_path):
    def look(report):
        is_old.append(canter.load(old, latest=True).provenance.learner == "ppo")

    is_old, settings = [], tiny("sac", metrics={"every": 32}, checkpoint={"every": 64})
    canter.train(WALK, steps=128, out=old, settings=settings, force=True, callback=look)
    assert is_old == [True, True, False, False]
    canter.train(WALK, steps=128, out=(plain := tmp_path / "plain"), settings=settings)
    assert (final_state(old), timeless(old)) == (final_state(plain), timeless(plain))
    assert checkpoint_steps(old) == checkpoint_steps(plain)
    assert (old / "config.yaml").read_text() == (plain / "config.yaml").read_text()
    assert len(contents(old)) == len(contents(plain))


@pytest.mark.slow
def test_a_run_that_ends_or_is_stopped_within_its_warm_up_leaves_the_old_one(old, caplog):
    before, settings = contents(old), tiny("sac", metrics={"every": 32})
    with pytest.raises(canter.RunError, match="after 32 steps without an update"):
        canter.train(WALK, steps=32, out=old, settings=settings, force=True)
    assert contents(old) == before
    caplog.clear()
    canter.train(WALK, steps=128, out=old, settings=settings, force=True, callback=lambda _: False)
    assert contents(old) == before and "still holds the old one" in caplog.text


@pytest.mark.slow
def test_several_behaviours_replace_the_old_run_together(old):
    class Broken(Penalties):
        def step(self, actions):
            if len(self.options) > 3:
                raise ZeroDivisionError
            return super().step(actions)

    before = contents(old)
    with pytest.raises(canter.RunError):
        canter.train(Broken, steps=128, out=old, settings=tiny(), force=True)
    assert contents(old) == before
    for steps in (256, 128):
        canter.train(Penalties, steps=steps, out=old, settings=tiny(), force=True)
        assert checkpoint_steps(old) == checkpoint_steps(old / "behaviours/keeper")
        assert checkpoint_steps(old)[-1] == steps
    canter.train(WALK, steps=128, out=old, settings=tiny(), force=True)
    assert not RunFolder(old).others


class Killed(BaseException):
    pass


def test_a_kill_at_any_moment_of_the_swap_leaves_one_whole_run(original, tmp_path, monkeypatch):
    canter.train(WALK, steps=128, out=(new := tmp_path / "new"), settings=tiny())
    (new / ".canter-lock").unlink(missing_ok=True)  # On Windows it goes with the lock.

    def mortal(function):
        def call(*arguments, **keywords):
            if not next(lives):
                raise Killed
            return function(*arguments, **keywords)

        return call

    for moment in range(100):
        run = shutil.copytree(original, tmp_path / str(moment))
        shutil.copytree(new, (replacement := Replacement(run)).staging)
        lives = iter([True] * moment + [False] * 1000)
        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, mortal(getattr(os, name)))
            try:
                replacement.commit()
                break
            except Killed:
                pass
        finish_replacement(run)
        with RunFolder(run).locked():
            assert contents(run) == contents(new if moment else original), moment
    assert 10 < moment < 99


def test_resume_finishes_a_swap_that_a_kill_cut_short(old, tmp_path, monkeypatch):
    def die(replacement):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Replacement, "_move_in", die)
        canter.train(WALK, steps=128, out=old, settings=tiny(), force=True)
    canter.resume(old)
    canter.train(WALK, steps=128, out=tmp_path / "plain", settings=tiny())
    assert final_state(old) == final_state(tmp_path / "plain")


@pytest.mark.slow
def test_seeds_give_way_only_to_settings_that_train(original, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("canter.commands.seeds.run_side_by_side", lambda *_: [])
    for seed in (0, 1):
        shutil.copytree(original, tmp_path / f"all/seed-{seed}")
    (summary := tmp_path / "all/summary.json").write_text(
        '{"format": "seeds", "version": 1, "seeds": [0, 1]}'
    )
    put(tmp_path, "all/seed-1/notes.txt")
    before = contents(tmp_path / "all")
    file = write_settings(tmp_path / "a.yaml", tiny(env={"id": WALK} | BROKEN))
    command = "train", file, "--seeds=1", "--out=all", "--force"
    assert cli(*command).code == 1
    assert contents(tmp_path / "all") == before
    warm_up = write_settings(tmp_path / "b.yaml", tiny("sac", steps=32, env={"id": WALK}))
    assert "without an update" in cli("train", warm_up, *command[2:]).err
    assert contents(tmp_path / "all") == before
    assert cli(*command, "--set=env.kwargs.trouble=null").code == 0
    left = {name for name in contents(tmp_path / "all") if ".canter-run" not in name}
    assert left == {"summary.json", "seed-0/config.yaml", "seed-1/notes.txt"}
    assert json.loads(summary.read_text())["seeds"] == [0]


def test_a_resume_of_seeds_stores_its_changes_for_all_before_any_trains(
    original, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr("canter.commands.seeds.run_side_by_side", lambda *_: [])
    runs = [shutil.copytree(original, tmp_path / f"all/seed-{seed}") for seed in (0, 1)]
    (tmp_path / "all/summary.json").write_text('{"format": "seeds", "version": 1, "seeds": [0, 1]}')
    resume, before = ("resume", "all", f"--set=env.id={WALK}"), contents(tmp_path / "all")
    for mistake in ("--steps=8", "--set=network.hidden=[3]", "--set=env.id=CartPole-v1"):
        assert cli(*resume, mistake).code == 2
    assert contents(tmp_path / "all") == before
    assert cli(*resume, "--steps=512").code == 0
    assert [resolve(read_config(RunFolder(run))).steps for run in runs] == [512, 512]


def test_force_spares_videos_and_behaviours_that_are_the_users(old):
    mine = ["videos/2024.mp4", "videos/128.mp4", "behaviours/notes/config.yaml", "result.json"]
    put(old, *mine)
    folder = RunFolder(old)
    folder.claim_clip("256.mp4").write_text("Canter's")
    with pytest.raises(canter.RunError, match="did not write it"):
        folder.claim_clip("128.mp4")
    assert list(folder.clips) == [256]
    canter.train(WALK, steps=128, out=old, settings=tiny(), force=True)
    assert all((old / name).read_text() == "mine" for name in mine)
    assert not (old / "videos/256.mp4").exists()


def test_the_clips_of_a_run_that_listed_none_are_those_of_its_evaluations(old):
    (old / ".canter-run.json").write_text('{"format": "run", "version": 1}')
    put(old, "videos/128.gif", "videos/256.mp4", "videos/2024.gif")
    assert not RunFolder(old).clips
    config = old / "config.yaml"
    config.write_text(config.read_text().replace("video: null", "video: gif"))
    assert list(RunFolder(old).clips) == [128]


def test_a_replaced_folder_keeps_foreign_files_and_survives_a_failed_swap(tmp_path, monkeypatch):
    def replace():
        with replacing_folder(data, lambda entry: entry.name.startswith("own")) as scratch:
            (scratch / "own-new").write_text("new")

    def fail_on_new(source, target):
        if source.name == "new":
            raise Killed
        return original(source, target)

    put(data := tmp_path / "data", "own-old", "notes/a.txt")
    original = Path.replace
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "replace", fail_on_new)
        replace()
    assert set(contents(data)) == {"own-old", "notes/a.txt"}
    replace()
    assert set(contents(data)) == {"own-new", "notes/a.txt"}
