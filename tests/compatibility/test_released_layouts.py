"""Runs that a release stored with several behaviours, devices or ranks still open and resume."""

import json
import shutil
from pathlib import Path

import pytest
from players import notes
from release.layouts import LAYOUTS, RUNS, last_checkpoints, run_canter, unity_arguments
from safetensors import safe_open

import canter

SPECIAL_NAMES = {
    "behaviours": "lanes.lessons.",
    "self_play": "lanes.self_play.pool.",
    "groups": "lanes.crews.held.",
    "devices": "device/1/",
    "ranks": "rank-1.safetensors",
}
"""For each run, a part of the stored names that the run is there to cover."""
UNITY_RUNS = [Path("results/ppo/SmallWallJump"), Path("results/ppo/BigWallJump")]


@pytest.fixture(autouse=True, params=sorted(LAYOUTS.glob("*.zip")), ids=lambda file: file.stem)
def unpacked(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)


def dotted_keys(value, prefix):
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield f"{prefix}.{key}"
        yield from dotted_keys(inner, f"{prefix}.{key}")


def stored_names(run):
    """The tensor names and the manifest's keys, in every file of the run's newest checkpoints."""
    names = set()
    for file in (file for folder in last_checkpoints(run) for file in folder.iterdir()):
        with safe_open(file, "np") as stored:
            manifest = json.loads(json.loads(stored.metadata()["canter"])["body"])
            found = [*stored.keys(), *dotted_keys(manifest, "manifest")]
        names |= {f"{file.parents[2].name}/{file.name}: {name}" for name in found}
    return names


def last_rows(run):
    """The last row of each behaviour's metrics."""
    files = sorted(Path(run).rglob("metrics.jsonl"))
    return [json.loads(file.read_text().splitlines()[-1]) for file in files]


def test_every_behaviour_opens(cli):
    folders = [file.parent for file in Path().rglob("agent.safetensors")]
    assert len(folders) == 9
    for name in ("behaviours", "self_play"):
        kicker, keeper = (canter.load(name, behaviour=each) for each in ("kicker", "keeper"))
        assert kicker.act([1])[0].shape == (1,)
        assert keeper.act([1, 0])[0] in (0, 1)
    for run in (*map(Path, RUNS), *UNITY_RUNS):
        behaviour = "kicker" if (run / "behaviours").exists() else None
        assert canter.load(run, behaviour=behaviour).provenance.step >= 384
        result = cli("inspect", run, "--json")
        assert result.code == 0 and json.loads(result.out), result.err


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_resume_goes_as_it_did_in_the_release_and_keeps_every_name(name, cli):
    """The run loses its last checkpoints, which the release also reached by resuming."""
    names, rows = stored_names(name), last_rows(name)
    for folder in last_checkpoints(name):
        shutil.rmtree(folder)
    assert any(SPECIAL_NAMES[name] in each for each in names & stored_names(name))

    if name in ("devices", "ranks"):
        said = run_canter(name, "resume", name)
    else:
        result = cli("resume", name)
        assert result.code == 0, result.err
        said = result.err
    assert ("episodes restart" in said) == Path(name, "behaviours").exists(), said
    assert not names - stored_names(name)
    for then, now in zip(rows, last_rows(name), strict=True):
        assert now["seconds"] != then["seconds"], "the row was not written again"
        for key in ("step", "updates", "episodes", "episode/return", "critic/loss"):
            assert now[key] == pytest.approx(then[key], rel=1e-3), key
        assert now.get("curriculum/lesson/level") == then.get("curriculum/lesson/level")
        assert now.get("self_play/rating") == pytest.approx(then.get("self_play/rating"))


@pytest.mark.slow
def test_a_unity_run_goes_on_in_its_lesson_and_keeps_every_name(cli):
    names = stored_names("results")
    result = cli(*unity_arguments(1300), "--resume")
    assert result.code == 0, result.err
    assert notes("Game.x86_64", "parameter")[0]["value"] == 5
    assert all(canter.load(run).provenance.step >= 1300 for run in UNITY_RUNS)
    assert not names - stored_names("results")
