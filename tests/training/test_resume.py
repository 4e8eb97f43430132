"""A run is never lost: however it stops, it goes on to the same weights, bit for bit."""

import logging
import shutil
import signal

import numpy as np
import pytest
from helpers import (
    JAX_TASKS,
    TASKS,
    WALK,
    checkpoint_steps,
    final_state,
    rows,
    timeless,
    tiny,
    weights,
    write_settings,
)
from safetensors.numpy import load_file
from systems import IS_WINDOWS, KILLED, held_open
from tasks import Walk

import canter
from canter.runs.checkpoints import Checkpoints

STEPS = 1280
KINDS = ["ppo", "sac"]


def settings_for(kind, **env):
    schedule = {"evaluation": {"every": 384}, "checkpoint": {"every": 256, "keep": 2}}
    return tiny(kind, steps=STEPS, env={"id": WALK, **env}, **schedule)


def train(out, settings, **arguments):
    return canter.train(settings["env"]["id"], out=out, settings=settings, **arguments)


def stop_at(step):
    return lambda report: report.step < step


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    runs = {kind: tmp_path_factory.mktemp(kind) for kind in KINDS}
    for kind, run in runs.items():
        train(run, settings_for(kind))
    return runs


def assert_same_run(run, reference):
    assert final_state(run) == final_state(reference)
    assert timeless(run) == timeless(reference)
    for name in ("agent.safetensors", "best.safetensors"):
        assert (run / name).read_bytes() == (reference / name).read_bytes()
    assert canter.load(run).provenance == canter.load(reference).provenance


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_only_the_seed_decides_the_weights(kind, unbroken):
    bare = settings_for(kind) | {"evaluation": {"every": 0}, "metrics": {"every": 999}}
    assert weights(train(None, bare)) == (
        latest := weights(canter.load(unbroken[kind], latest=True))
    )
    assert weights(train(None, bare, seed=1)) != latest


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_stopped_run_resumes_exactly(kind, unbroken, tmp_path, caplog):
    assert train(tmp_path, settings_for(kind), callback=stop_at(128)).provenance.step == 128
    canter.resume(tmp_path, callback=stop_at(896))
    canter.resume(tmp_path)
    assert_same_run(tmp_path, unbroken[kind])
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    canter.resume(tmp_path)  # Once it has ended, that changes nothing.
    assert_same_run(tmp_path, unbroken[kind])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_jax_environment_resumes_exactly(kind, tmp_path):
    settings = settings_for(kind, id=f"{JAX_TASKS}:JaxWalk")
    train(tmp_path / "unbroken", settings)
    train(tmp_path / "resumed", settings, callback=stop_at(640))
    canter.resume(tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")


KILLER = """
import os, sys
from canter.cli import main

event, pattern, count = sys.argv[1:4]
del sys.argv[1:4]
seen = 0

def kill_at_the_moment(name, arguments):
    global seen
    if name == event and pattern in str(arguments[:2]):
        seen += 1
        if seen == int(count):
            if name == "open":  # Leave it half written.
                os.truncate(arguments[0], os.path.getsize(arguments[0]) // 2 + 1)
            os.kill(os.getpid(), 9)

sys.addaudithook(kill_at_the_moment)
main()
"""


@pytest.mark.slow
@pytest.mark.system
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_survives_sigkill_at_every_kind_of_moment(kind, unbroken, python, tmp_path):
    armed, run = tmp_path / "armed", tmp_path / "run"
    trouble = {"trouble": "SIGKILL", "at": 101, "armed": armed}
    file = write_settings(tmp_path / "settings.yaml", settings_for(kind, kwargs=trouble))
    command = ["train", file, "--out", run]
    saving = [
        ("os.rename", "agent.safetensors", 1),  # Before the first checkpoint.
        ("open", "state.safetensors", 2),  # Halfway through writing one.
        ("os.rename", "best.safetensors", 1),  # Between an evaluation and its row.
        ("os.rename", "partial-512", 1),  # With one written, but not yet in place.
        ("os.rename", "partial-old", 1),  # Before an old one is removed.
    ]
    # Saving is the same for every learner, and SAC has the most to save. Each moment is a process.
    for moment in [*saving * (kind == "sac"), ("in a step", "", 0)]:
        if moment[0] == "in a step":
            armed.touch()
        result = python("-c", KILLER, *moment, *command)
        assert result.code == KILLED, (moment, result.err)
        assert "damaged" not in result.err
        command = ["resume", run]
    armed.unlink()
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 99')
    canter.resume(run)
    assert_same_run(run, unbroken[kind])
    assert checkpoint_steps(run) == [1024, 1280]
    assert not list(run.rglob("*partial*"))


@pytest.mark.slow
@pytest.mark.system
@pytest.mark.parametrize("trouble_with", ["a reader", "its own mapping"])
def test_a_checkpoint_in_use_does_not_end_the_run(trouble_with, unbroken, tmp_path, monkeypatch):
    train(tmp_path, settings_for("sac"), callback=stop_at(256))
    if trouble_with == "a reader":
        with held_open(tmp_path / "checkpoints/256/state.safetensors"):
            canter.resume(tmp_path, callback=stop_at(1024))
    else:
        monkeypatch.setattr("canter.runs.tensor_files._MAPPED_FROM_VALUES", 64)
    canter.resume(tmp_path)
    assert_same_run(tmp_path, unbroken["sac"])
    assert sorted(x.name for x in (tmp_path / "checkpoints").iterdir()) == ["1024", "1280"]


@pytest.mark.slow
@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "code"), [("SIGINT", 130), ("SIGTERM", 143), *[("SIGBREAK", 130)] * IS_WINDOWS]
)
def test_a_signal_saves_first(name, code, unbroken, cli, tmp_path):
    armed = tmp_path / "armed"
    armed.touch()
    trouble = {"trouble": name, "at": 170, "armed": armed}
    file = write_settings(tmp_path / "settings.yaml", settings_for("ppo", kwargs=trouble))
    handler = signal.getsignal(signal.Signals[name])
    result = cli("train", file, "--out", "run")
    assert (result.code, result.out) == (code, "")
    assert "checkpoint is of step 640; continue with: canter resume run" in result.err
    assert signal.getsignal(signal.Signals[name]) is handler
    armed.unlink()
    assert cli("resume", "run").code == 0
    assert_same_run(tmp_path / "run", unbroken["ppo"])


@pytest.mark.slow
def test_a_signal_during_a_save_waits_for_it(unbroken, tmp_path, monkeypatch):
    def save(self, step, *content):
        if step == 512:
            signal.raise_signal(signal.SIGINT)
        return original(self, step, *content)

    original = Checkpoints.save
    monkeypatch.setattr(Checkpoints, "save", save)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, settings_for("ppo"))
    assert checkpoint_steps(tmp_path)[-1] == 512
    canter.resume(tmp_path)
    assert_same_run(tmp_path, unbroken["ppo"])


def test_an_environment_that_raises_leaves_its_traceback_and_a_checkpoint(cli, tmp_path):
    settings = settings_for("ppo", kwargs={"trouble": "raise", "at": 170})
    result = cli("train", write_settings(tmp_path / "settings.yaml", settings), "--out", "run")
    assert result.code == 1
    assert "in make_trouble" in result.err
    assert "ZeroDivisionError: the simulator broke" in result.err
    assert checkpoint_steps(tmp_path / "run")[-1] == 640


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-200] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-10]),
    "empty": lambda file: file.write_bytes(b""),
    "missing": lambda file: file.unlink(),
    "one bit": flip_a_bit,
    "its counters": lambda file: file.write_bytes(file.read_bytes().replace(b": 1280", b": 1281")),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, unbroken, tmp_path, caplog):
    run = shutil.copytree(unbroken["sac"], tmp_path / "run")
    damage(run / "checkpoints/1280/state.safetensors")
    canter.resume(run, settings={"env.id": WALK})
    assert "damaged checkpoint for that of step 1024" in caplog.text
    assert_same_run(run, unbroken["sac"])


@pytest.mark.slow
def test_a_run_with_no_whole_checkpoint_is_not_silently_restarted(unbroken, tmp_path):
    run = shutil.copytree(unbroken["ppo"], tmp_path / "run")
    for file in run.glob("checkpoints/*/*"):
        flip_a_bit(file)
    with pytest.raises(canter.UsageError, match="every checkpoint"):
        canter.resume(run, settings={"env.id": WALK})
    assert rows(run) == rows(unbroken["ppo"])


@pytest.mark.slow
@pytest.mark.usefixtures("without_accelerator")  # The limit would stop its compiler too.
def test_a_full_disk_keeps_the_last_good_checkpoint(unbroken, python, tmp_path):
    pytest.importorskip("resource", reason="the limit on file sizes is POSIX's")
    settings = settings_for("sac") | {"checkpoint": {"every": 256, "keep": 1}}
    train(tmp_path / "run", settings, callback=stop_at(256))
    # The next checkpoint holds more of the replay, so its write fails partway, as on a full disk.
    room = (tmp_path / "run/checkpoints/256/state.safetensors").stat().st_size + 1000
    script = f"""
import resource
from canter.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))
main()
"""
    result = python("-c", script, "resume", "run", JAX_ENABLE_COMPILATION_CACHE="0")
    assert result.code == 1
    assert "could not write" in result.err
    assert "last checkpoint is of step 256" in result.err
    assert "Traceback" not in result.err
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["256"]
    canter.resume(tmp_path / "run")
    assert_same_run(tmp_path / "run", unbroken["sac"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"kwargs": {"trouble": "unseeded", "every": 1}}, "did not repeat itself"),
        ({"restore": False}, "env.restore is off"),
        ({"id": f"{TASKS}:walk_vector"}, "a vector environment"),
    ],
)
def test_episodes_that_cannot_be_restored_restart_with_one_line(env, reason, tmp_path, caplog):
    stopped = train(tmp_path, settings_for("ppo", **env), callback=stop_at(256))
    frozen = {"learner": {"learning_rate": 0, "critic_learning_rate": 0.01}}
    frozen["evaluation"] = {"result": "latest"}
    resumed = canter.resume(tmp_path, settings=frozen)
    (warning,) = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert "episodes restart" in warning
    assert reason in warning
    assert resumed.provenance.step >= STEPS
    assert weights(resumed)["actor.head.mean.weight"] == weights(stopped)["actor.head.mean.weight"]


def test_an_environment_that_rejects_the_replayed_actions_restarts(tmp_path, caplog):
    train(tmp_path, settings_for("ppo"), callback=stop_at(256))
    fails_once = iter(["raise"])
    canter.resume(tmp_path, env=lambda: Walk(next(fails_once, None), at=1))
    assert "episodes restart: replaying their actions failed (ZeroDivisionError" in caplog.text
    assert canter.resume(tmp_path).provenance.step == STEPS  # It still knows its environment.


@pytest.mark.slow
def test_a_row_that_was_due_at_a_checkpoint_is_written_once(unbroken, tmp_path):
    def fail(report):
        if report.step == 384:
            raise LookupError

    with pytest.raises(LookupError):
        train(tmp_path / "run", settings_for("ppo"), callback=fail)
    # A copy made now is what a kill would leave: the row is written, the checkpoint is older.
    killed = tmp_path / "killed"

    def copy(report):
        if report.step == 512:
            shutil.copytree(tmp_path / "run", killed)

    canter.resume(tmp_path / "run", callback=copy)
    canter.resume(killed)
    assert_same_run(killed, unbroken["ppo"])


@pytest.mark.slow
def test_a_large_replay_resumes_from_a_mapped_file(unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr("canter.runs.tensor_files._MAPPED_FROM_VALUES", 100)
    train(tmp_path, settings_for("sac"), callback=stop_at(384))
    canter.resume(tmp_path)
    assert_same_run(tmp_path, unbroken["sac"])


@pytest.mark.slow
def test_hardware_gets_one_instance_and_no_step_beyond_the_runs_own(tmp_path):
    built = []

    def robot():
        built.append(Walk())
        return built[-1]

    env = {"count": 1, "workers": "auto", "restore": False}
    canter.train(robot, steps=64, out=tmp_path, settings=tiny(env=env))
    canter.resume(tmp_path, env=robot, steps=96)
    assert [(walk.lifetime, walk.closed) for walk in built] == [(64, True), (32, True)]


@pytest.mark.slow
def test_a_run_that_began_from_an_object_needs_it_again(tmp_path):
    settings, env = tiny(env={"count": 1}), Walk()
    unbroken = canter.train(Walk(), steps=256, settings=settings)
    canter.train(env, steps=256, out=tmp_path, settings=settings, callback=stop_at(128))
    assert (env.lifetime, env.closed) == (128, False)
    with pytest.raises(canter.UsageError, match="began from a Python object"):
        canter.resume(tmp_path)
    assert weights(canter.resume(tmp_path, env=Walk())) == weights(unbroken)


@pytest.mark.slow
def test_a_moved_project_still_resumes(unbroken, tmp_path):
    (project := tmp_path / "project").mkdir()
    shutil.copy(TASKS, project / "my_env.py")
    settings = settings_for("ppo", id=f"{project}/my_env.py:Walk")
    train(project / "runs/walk", settings, callback=stop_at(256))
    moved = project.rename(tmp_path / "elsewhere")
    assert "id: ../../my_env.py:Walk" in (moved / "runs/walk/config.yaml").read_text()
    canter.resume(moved / "runs/walk")
    assert_same_run(moved / "runs/walk", unbroken["ppo"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_runs_settings_file_repeats_it(kind, unbroken, tmp_path):
    canter.train(unbroken[kind] / "config.yaml", out=tmp_path)
    assert_same_run(tmp_path, unbroken[kind])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("network.hidden=[16]", "network.hidden"),
        ("network.activation=elu", "network.activation"),
        ("env.count=2", "env.count"),
        ("replay.size=50", "replay.size"),
        ("learner.kind=ppo", "learner.kind"),
        ("seed=4", "seed"),
        ("steps=100", "steps"),
        ("env.id=Pendulum-v1", "env.id"),
    ],
)
def test_resume_refuses_what_would_alter_a_stored_shape(change, named, unbroken, cli):
    before = (unbroken["sac"] / "config.yaml").read_text()
    result = cli("resume", unbroken["sac"], "--set", change)
    assert result.code == 2
    assert f"--set: {named}: " in result.err
    assert (unbroken["sac"] / "config.yaml").read_text() == before


@pytest.mark.slow
def test_resume_takes_new_rates_and_the_temperature_moves_on(tmp_path, cli):
    train(tmp_path, settings_for("sac"), callback=stop_at(256))
    changes = ["--set", "learner.updates_per_step=0.25", "--set", "metrics.every=32"]
    assert cli("resume", tmp_path, "--steps", "320", *changes).code == 0
    before, *after = rows(tmp_path)[-3:]
    assert [row["updates"] - before["updates"] for row in after] == [8, 16]
    assert "updates_per_step: 0.25" in (tmp_path / "config.yaml").read_text()
    stored = load_file(tmp_path / "checkpoints/256/state.safetensors")
    temperature = np.exp(stored["agent.learner.log_temperature"])
    assert after[0]["policy/temperature"] == pytest.approx(temperature, rel=0.05)
    assert after[1]["policy/temperature"] != after[0]["policy/temperature"]
