"""Worker processes: the same results, clear failures, and nothing left behind."""

import os
import subprocess
import sys
import threading
import time

import gymnasium
import psutil
import pytest
from helpers import (
    TASKS,
    WALK,
    checkpoint_steps,
    collect,
    final_state,
    opened,
    timeless,
    tiny,
    weights,
)
from systems import IS_WINDOWS
from tasks import Walk

import canter
from canter.envs.checks.instances import check_instances, needed_offsets
from canter.envs.factory import EnvFactory
from canter.envs.multiagent.opening import is_scene
from canter.envs.settings import EnvSettings
from canter.envs.workers.pool import WorkerPool

pytestmark = [pytest.mark.slow, pytest.mark.system]


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


def test_the_number_of_workers_changes_nothing(tmp_path):
    for workers in (0, 3, "auto"):
        env = {"workers": workers, "kwargs": {"trouble": "nan", "every": 70}}
        settings = tiny(env=env, evaluation={"every": 256})
        canter.train(WALK, steps=512, out=tmp_path / str(workers), settings=settings)
    for other in ("3", "auto"):
        assert final_state(tmp_path / other) == final_state(tmp_path / "0")
        assert timeless(tmp_path / other) == timeless(tmp_path / "0")


def test_the_timeout_is_for_one_step_even_if_a_worker_plays_a_whole_block(on_cpu):
    def slow():
        return gymnasium.wrappers.TransformReward(Walk(), lambda r: time.sleep(0.1) or r)

    with opened(slow, count=1, workers=1, timeout=2) as envs:
        envs.step = None  # The trainer takes no part in a tick.
        assert collect(envs, ticks=35).decided.sum() == 35


def test_the_trials_before_a_run_share_one_worker(monkeypatch):
    sizes, start = [], WorkerPool.__init__

    def counted(self, kind, factory, count, size):
        sizes.append(size)
        start(self, kind, factory, count, size)

    monkeypatch.setattr(WorkerPool, "__init__", counted)
    factory = EnvFactory.find(EnvSettings(workers=2), lambda: Walk())
    assert not is_scene(factory)
    assert needed_offsets(check_instances(factory, 4)) == {}
    assert sizes == [1]


def test_auto_gives_slow_environments_to_workers(monkeypatch):
    monkeypatch.setattr("canter.envs.opening.core_count", lambda: 2)

    def slow():
        return gymnasium.wrappers.TransformReward(Walk(), lambda r: time.sleep(0.002) or r)

    with opened(slow, count=4, workers="auto") as envs:
        assert envs.placement == "in 2 workers"
    lock = threading.Lock()
    with opened(lambda: lock and slow(), count=4, workers="auto") as envs:
        assert envs.placement == "in process"  # A lock cannot be sent to a worker.


@pytest.mark.parametrize(
    ("trouble", "expected"),
    [
        (
            "raise",
            r"(?s)worker 0: .*Traceback.*make_trouble.*ZeroDivisionError: the simulator broke",
        ),
        ("exit", "worker 0 died with exit code 7"),
        ("SIGKILL", "worker 0 died with exit code " + ("9$" if IS_WINDOWS else r"-9 \(Killed")),
        ("hang", r"worker 0 hung.*env\.timeout"),
    ],
)
def test_a_failing_worker_is_reported_and_the_run_resumes_exactly(trouble, expected, tmp_path):
    armed = tmp_path / "armed"
    armed.touch()
    env = {"workers": 2, "timeout": 4, "kwargs": {"trouble": trouble, "at": 70, "armed": armed}}
    with pytest.raises(canter.RunError, match=expected):
        canter.train(WALK, steps=512, out=tmp_path / "run", settings=tiny(env=env))
    assert checkpoint_steps(tmp_path / "run")[-1] == 256
    armed.unlink()
    resumed = canter.resume(tmp_path / "run", settings={"env.workers": 0})
    assert weights(resumed) == weights(canter.train(WALK, steps=512, settings=tiny()))


def test_workers_end_when_the_trainer_raises():
    def explode(report):
        assert len(psutil.Process().children()) >= 2
        raise LookupError

    with pytest.raises(LookupError):
        canter.train(WALK, settings=tiny(env={"workers": 2}), callback=explode)


def test_a_stuck_worker_ends_when_the_trainer_is_killed():
    script = """
import psutil
from helpers import WALK, opened
with opened(WALK, workers=2, kwargs={"trouble": "hang", "at": 1}) as envs:
    envs.reset(0)
    print(*(child.pid for child in psutil.Process().children()), flush=True)
    envs.step()
"""
    env = os.environ | {"PYTHONPATH": str(TASKS.parent)}
    with subprocess.Popen(
        [sys.executable, "-c", script], env=env, stdout=subprocess.PIPE
    ) as trainer:
        workers = [psutil.Process(int(pid)) for pid in trainer.stdout.readline().split()]
        time.sleep(0.5)
        trainer.kill()
    assert len(workers) == 2
    _, alive = psutil.wait_procs(workers, timeout=10)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)


def test_a_script_needs_no_main_guard_and_its_environments_may_print(python, tmp_path):
    (tmp_path / "script.py").write_text("""
import sys, gymnasium, canter, tasks
from helpers import tiny

class Chatty(tasks.Walk):
    def step(self, action):
        sys.stdout.write(f"jax loaded: {'jax' in sys.modules}\\n")
        return super().step(action)

print("script ran")
gymnasium.register("Chatty-v0", Chatty)
for target in (Chatty, "Chatty-v0", lambda: gymnasium.make("Chatty-v0")):
    canter.train(target, steps=128, settings=tiny(env={"workers": 2}))
""")
    result = python("script.py")
    assert (result.code, result.out) == (0, "script ran\n"), result.err
    assert "jax loaded: False" in result.err
    assert "jax loaded: True" not in result.err
