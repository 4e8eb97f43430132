"""Several seeds, and several devices."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import JAX_TASKS, WALK, checkpoint_steps, final_state, timeless, tiny, write_settings
from systems import press_ctrl_c, start_in_terminal

import canter
from canter.agent.result import run_outcome
from canter.runs.folder import RunFolder
from canter.training.executors import fused

JAX_WALK = f"{JAX_TASKS}:JaxWalk"


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["test_update", "test_run"])
def test_on_two_devices(prefix, python):
    file = Path(__file__).with_name("on_two_devices.py")
    result = python(
        "-m", "pytest", "-q", file, "-k", prefix, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu"
    )
    assert result.code == 0, result.out


def test_a_device_that_is_missing_is_named():
    with pytest.raises(canter.UsageError, match=r"device: JAX has no device 'cpu:7'.*jax\[cuda\]"):
        canter.train(WALK, settings={"device": "cpu:7"})


def states(parent):
    return {run.name: (final_state(run), timeless(run)) for run in sorted(parent.glob("seed-*"))}


def lose_last_checkpoint(run):
    shutil.rmtree(run / "checkpoints" / str(checkpoint_steps(run)[-1]))


@pytest.mark.slow
def test_a_vectorised_program_trains_every_seed_and_resumes_them_from_different_steps(
    cli, tmp_path, monkeypatch
):
    def program(jobs, single=fused.ThreadedProgram):
        return fused.VmappedProgram(jobs) if len(jobs) > 1 else single(jobs)

    monkeypatch.setattr(fused, "ThreadedProgram", program)
    schedule = {"checkpoint": {"every": 2048}, "evaluation": {"every": 3072, "episodes": 20}}
    file = write_settings(tmp_path / "a.yaml", tiny(env={"id": JAX_WALK}, steps=6144, **schedule))
    result = cli("train", file, "--seeds=3", "--seed=4", "--out=runs")
    assert (result.code, "over 3 seeds" in result.out) == (0, True), result.err
    unbroken = states(parent := tmp_path / "runs")
    assert list(unbroken) == ["seed-4", "seed-5", "seed-6"]
    assert len({str(state) for state in unbroken.values()}) == 3
    summary = json.loads((parent / "summary.json").read_text())
    assert summary["runs"]["seed-5"] == run_outcome(RunFolder(parent / "seed-5"))

    scores = json.loads(cli("eval", "runs", "--json").out)
    assert [x["success_rate"] > 0.8 for x in scores["seeds"].values()] == [True] * 3
    assert scores["seeds"]["seed-6"] == json.loads(cli("eval", "runs/seed-6", "--json").out)

    for seed in (5, 6, 6):
        lose_last_checkpoint(parent / f"seed-{seed}")
    assert cli("resume", "runs").code == 0
    assert states(parent) == unbroken
    assert "already holds seeds" in cli("train", file, "--seeds=2", "--out=runs").err
    assert "holds several seeds" in cli("train", file, "--out=runs", "--force").err
    assert "Name one of them" in cli("export", "runs", "--out=a.onnx").err
    assert json.loads(cli("inspect", "runs", "--json").out)["seeds"] == [4, 5, 6]
    shutil.copytree(parent / "seed-4", "other")
    for mistake in (
        "--set=env.id=No-v0",
        "--from=runs/seed-4",
        "--from=other --set=network.hidden=[3]",
    ):
        assert cli("train", file, "--seeds=2", "--out=runs", "--force", *mistake.split()).code == 2
    assert states(parent) == unbroken


@pytest.mark.slow
def test_a_seed_in_a_thread_keeps_a_replay_and_is_an_ordinary_run(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(fused, "VmappedProgram", fused.ThreadedProgram)
    settings = tiny("td3", env={"id": "canter/Point-v0"}, steps=384, checkpoint={"every": 256})
    assert cli("train", write_settings(tmp_path / "a.yaml", settings), "--seeds=2").code == 0
    unbroken = states(parent := tmp_path / "runs/a")
    lose_last_checkpoint(parent / "seed-1")
    assert cli("resume", parent).code == 0
    assert states(parent) == unbroken
    canter.train(tmp_path / "a.yaml", seed=1, out="alone")
    assert final_state(tmp_path / "alone") == unbroken["seed-1"][0] != unbroken["seed-0"][0]
    assert canter.resume(parent / "seed-1", steps=416).provenance.step == 416
    assert "settings of seed-1 differ" in cli("resume", parent).err


@pytest.mark.slow
@pytest.mark.system
@pytest.mark.parametrize("stop", [press_ctrl_c, subprocess.Popen.kill], ids=["Ctrl-C", "kill"])
def test_other_seeds_run_side_by_side_and_end_with_their_parent(stop, cli, tmp_path):
    settings = tiny(env={"id": WALK}, steps=8192, checkpoint={"every": 1024})
    file, parent = write_settings(tmp_path / "a.yaml", settings), tmp_path / "runs"
    command = [sys.executable, "-m", "canter", "train", file, "--seeds=3", "--out", parent]
    with start_in_terminal(command, stderr=subprocess.PIPE) as process:
        while len(checkpoint_steps(parent / "seed-0")) < 2 and process.poll() is None:
            time.sleep(0.01)
        children = psutil.Process(process.pid).children()
        stop(process)
        assert "seed-0: " in (said := process.communicate(timeout=60)[1])
    for child in children:
        while child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
    assert checkpoint_steps(parent / "seed-0")[-1] < 8192
    if stop is not press_ctrl_c:
        assert cli("resume", parent).code == 0
        assert cli("train", file, "--seed=0", "--out=alone").code == 0
        assert final_state(parent / "seed-0") == final_state(tmp_path / "alone")
        assert checkpoint_steps(parent / "seed-2")[-1] == 8192
    else:
        saved = f"Its last checkpoint is of step {checkpoint_steps(parent / 'seed-0')[-1]:,};"
        assert process.returncode == 130, said
        assert f"seed-0: warning: The run stopped early. {saved}" in said


@pytest.mark.slow
def test_a_seed_that_fails_is_named(cli, tmp_path):
    settings = tiny(env={"id": WALK, "kwargs": {"trouble": "raise", "at": 40}}, steps=512)
    result = cli("train", write_settings(tmp_path / "a.yaml", settings), "--seeds=2")
    assert (result.code, "seed-0, seed-1 failed" in result.err) == (1, True)
    assert "seed-1: ZeroDivisionError: the simulator broke" in result.err
