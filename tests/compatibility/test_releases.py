"""What was written against a release, or stored by one, still works."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import final_state, rows
from players import base_port, build_player
from pytest import approx
from release.interface import DOCUMENTED_MEMBERS, interface, is_promised, still_takes
from release.runs import RELEASED, probe

import canter
from canter.training.job import Job


@pytest.fixture(params=sorted(RELEASED.glob("[0-9]*")), ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    """Its folder, with its runs unpacked into the working one."""
    shutil.unpack_archive(request.param / "runs.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return request.param


def test_no_documented_name_has_gone_and_every_call_still_fits(release):
    then, now = json.loads((release / "interface.json").read_text()), interface()
    assert not set(filter(is_promised, then["names"])) - set(now["names"])
    for name in filter(is_promised, then["calls"]):
        assert still_takes(then["calls"][name], now["calls"][name]), name


def test_only_undocumented_members_are_free_to_change():
    listed = {f"{kind}.{x}" for kind, names in DOCUMENTED_MEMBERS.items() for x in names.split()}
    assert not listed - set(interface()["names"])
    kept = "Agent.act", "canter.extend.Steps", "canter train --seeds", "settings.env.id"
    assert all(map(is_promised, kept))
    assert not any(map(is_promised, ("Steps.kept", "Policy.unseen")))


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        ("a= b= c= d= * e=", True),
        ("a b= *", False),
        ("a b * c=", False),
        ("b= a * c=", False),
        ("a * b= c=", False),
        ("a b= * c= d", False),
    ],
)
def test_which_changes_break_a_call(now, fits):
    assert still_takes("a b= * c=", now) == fits


@pytest.mark.slow
def test_its_program_runs(release, python):
    result = python(release / "program.py")
    assert result.code == 0, result.err


@pytest.mark.slow
def test_its_agents_act_as_they_did(release):
    for file, action in json.loads(Path("actions.json").read_text()).items():
        assert probe(canter.load(file)) == approx(action, abs=1e-4), file


@pytest.mark.slow
def test_its_checkpoints_and_metrics_are_read_whole(release, monkeypatch, cli):
    """A finished run is resumed, and made to save what it has read."""
    monkeypatch.setattr(
        Job, "save", lambda job, always=False, save=Job.save: save(job, always=True)
    )
    for run in sorted(folder.parent for folder in Path("runs").rglob("checkpoints")):
        stored, (file,) = (final_state(run), rows(run)), run.glob("checkpoints/*/*")
        written = file.stat().st_mtime_ns
        canter.resume(run)
        assert file.stat().st_mtime_ns > written, run
        assert stored[0].items() <= final_state(run).items(), run
        assert rows(run) == stored[1], run
    assert json.loads(cli("inspect", "runs/seeds", "--json").out)["seeds"] == [0, 1]
    assert cli("report", "runs/senses", "runs/seeds", "runs/self_play").code == 0


@pytest.mark.slow
def test_its_runs_go_on(release, cli):
    assert cli("resume", "runs/gail", "--steps", 384).code == 0
    assert [row["step"] for row in rows(Path("runs/gail"))] == [128, 256, 384]
    trainer = Path("trainer.yaml")
    trainer.write_text(trainer.read_text().replace('"max_steps": 600', '"max_steps": 1200'))
    flags = "--env", build_player(Path()), "--base-port", base_port(), "--resume"
    result = cli("unity", trainer, *flags)
    assert result.code == 0 and "Resuming" in result.out + result.err
    assert canter.load("results/ppo/3DBall").provenance.step >= 1200
