"""Runs that cannot fit are refused from their shapes. Nothing here trains."""

import functools
import tracemalloc

import pytest
from helpers import JAX_TASKS, WALK, tiny

import canter
from canter.core.errors import SettingError
from canter.core.system import capacity
from canter.training.build import memory
from canter.training.job_builder import JobBuilder

GAME = f"{JAX_TASKS.with_name('games.py')}:Penalties"
JAX_WALK = f"{JAX_TASKS}:JaxWalk"
HUGE = [30000, 30000]


class FitsError(Exception):
    """The run has passed every check."""


@pytest.fixture(autouse=True)
def eight_gigabytes(monkeypatch):
    def stop(*_, **__):
        raise FitsError

    monkeypatch.setattr(memory, "available_bytes", lambda device: 8 * 10**9)
    monkeypatch.setattr(JobBuilder, "new_job", stop)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "kind", "key", "value", "more"),
    [
        *[(WALK, x, "network.hidden", HUGE, {}) for x in ("ppo", "trpo", "sac", "td3", "softq")],
        ("CartPole-v1", "dqn", "network.hidden", HUGE, {}),
        (GAME, "ppo", "network.hidden", HUGE, {}),
        (GAME, "ppo", "learner.rollout", 1e10, {"steps": 1e11}),
        (WALK, "ppo", "learner.rollout", 1e10, {}),
        (WALK, "sac", "learner.rollout", 1e10, {}),
        (WALK, "ppo", "learner.epochs", 1e9, {}),
        (WALK, "sac", "learner.batch", 1e9, {}),
        (WALK, "softq", "learner.particles", 1e6, {}),
        (WALK, "ppo", "network.memory", 30000, {}),
        *[(WALK, x, "network.critic.hidden", HUGE, {}) for x in ("ppo", "sac")],
        (WALK, "ppo", "network.critic.memory", 30000, {}),
        (WALK, "sac", "learner.batch", 1e6, {"network.critic.hidden": [4096]}),
        (WALK, "ppo", "rewards.curiosity.hidden", HUGE, {}),
        (WALK, "ppo", "rewards.rnd.batch", 1e9, {}),
        (JAX_WALK, "ppo", "env.count", 2**20, {"learner.rollout": 512}),
        (JAX_WALK, "ppo", "evaluation.episodes", 1e9, {"evaluation.every": 128}),
        ("canter/Point-v0", "sac", "learner.updates_per_step", 1e6, {}),
        ("canter/Point-v0", "sac", "hindsight.model.hidden", HUGE, {"hindsight.strategy": "model"}),
    ],
)
def test_a_size_that_cannot_fit_is_named_before_it_is_allocated(target, kind, key, value, more):
    tracemalloc.start()
    try:
        with pytest.raises(canter.UsageError, match=rf"{key}: .* [\d,.]+ GB .* 8.0 GB is avail"):
            canter.train(target, settings=tiny(kind) | more | {key: value})
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        (WALK, {"learner.batch": 1e10}),  # A minibatch is at most the rollout.
        (WALK, {"evaluation.episodes": 1e9, "evaluation.every": 128}),  # They take turns.
        (GAME, {"learner.rollout": 1e10, "steps": 1000}),  # A scene stops at the run's end.
        (WALK, {"learner.rollout": 1e6}),
    ],
)
def test_a_large_setting_that_takes_little_memory_is_allowed(target, settings):
    with pytest.raises(FitsError):
        canter.train(target, settings=tiny() | settings)


def test_instances_are_refused_once_the_first_show_their_size(monkeypatch):
    built = []
    monkeypatch.setattr(capacity, "_used_bytes", lambda: len(built) * 10**7)
    monkeypatch.setattr(capacity, "available_bytes", functools.partial(int, 10**9))
    with pytest.raises(SettingError, match=r"env.count: each environment takes 10.00 MB"):
        built.extend(capacity.instances_that_fit(1000))
    assert len(built) == 9
    built.clear()
    built.extend(capacity.instances_that_fit(100))
    assert built == list(range(100))


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/", {"memory.max": 3000}),
        ("0::/job/step/task", {"job/memory.max": 3000, "job/step/memory.max": "max"}),
        ("0::/job/step", {"job/memory.max": 5000, "job/step/memory.max": 3000, "b/memory.max": 1}),
        ("5:cpu:/b\n4:memory:/job/step\n0::/", {"memory/job/memory.limit_in_bytes": 3000}),
        ("4:memory:/docker/hidden", {"memory/memory.limit_in_bytes": 3000}),
    ],
)
def test_the_limit_of_a_container_or_a_slurm_job_counts(own, limits, tmp_path, monkeypatch):
    for name, text in (limits | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(capacity, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(capacity, "_CGROUPS", tmp_path)
    monkeypatch.setattr(capacity, "_used_bytes", lambda: 1000)
    assert capacity.available_bytes() == 2000
