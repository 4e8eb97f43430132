"""Every instance is the user's environment: its own arguments, true copies, no shared state."""

import functools
import itertools
import random
from contextlib import ExitStack

import gymnasium
import habit_tasks
import numpy as np
import pytest
from gymnasium.utils import EzPickle
from habit_tasks import Plain, Ruled, SharedClock, SharedFile
from helpers import opened, tiny

import canter
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.envs.checks import independence, instances
from canter.envs.checks.instances import check_instances, workers_agree
from canter.envs.checks.trials import Findings
from canter.envs.factory import EnvFactory
from canter.envs.settings import EnvSettings
from canter.training.build.environments import find_factory
from canter.training.build.findings import checked_factory


def checked(given, may_use_processes=False, **settings):
    factory = EnvFactory.find(EnvSettings(**{"workers": 0} | settings), given)
    return check_instances(factory, 2, may_use_processes=may_use_processes)


class Configured(Plain):
    def __init__(self, config):
        super().__init__(config.pop("pay", 1))


class ConfiguredWrapper(gymnasium.Wrapper):
    def __init__(self, env, config):
        super().__init__(env)
        env.pay = config.pop("pay", 1)


def test_each_instance_gets_its_own_arguments():
    config = {"pay": 50}
    wrapper = {"id": f"{__file__}:ConfiguredWrapper", "kwargs": {"config": config}}
    for given, settings in [
        (Configured, {"kwargs": {"config": config}}),
        (functools.partial(Configured, config), {}),
        (Plain, {"wrappers": [wrapper]}),
    ]:
        factory = EnvFactory.find(EnvSettings(**settings), given)
        assert [factory.build().unwrapped.pay for _ in range(3)] == [50] * 3
    assert config == {"pay": 50}


class SharedTarget(Plain):
    """With noise that no seed controls beside the value that its instances share."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, *, seed=None, options=None):
        SharedTarget.target = random.random()
        return super().reset(seed=seed)

    def observe(self):
        return np.float32([self.target, np.random.default_rng().random()])


class Reseeding(Plain):
    def reset(self, *, seed=None, options=None):
        random.seed(seed)
        return super().reset(seed=seed)

    def observe(self):
        return np.float32([random.random()])


class LongClock(Plain):
    length, moves = 60, 0

    def reset(self, *, seed=None, options=None):
        LongClock.moves = 0
        return super().reset(seed=seed)

    def step(self, action):
        LongClock.moves += 1
        return self.observe(), 1.0, self.moves >= self.length, False, {}


class VeryLongClock(LongClock):
    length = 10**6


class NoisyWalk(Plain):
    position = np.zeros(1)

    def reset(self, *, seed=None, options=None):
        self.position[:] = 0
        return super().reset(seed=seed)

    def observe(self):
        self.position += 1
        return np.float32(self.position + np.random.default_rng().normal(0, 0.01))


class UnseededTarget(Plain):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        UnseededTarget.target = self.rng.random()
        return super().reset(seed=seed)

    def observe(self):
        return np.float32([self.target])


@pytest.mark.parametrize("make", [LongClock, VeryLongClock])
def test_shared_state_is_found_in_episodes_longer_than_the_trial(make, monkeypatch):
    monkeypatch.setattr(independence, "_SHORT", (15, 60))
    monkeypatch.setattr(independence, "_LONG", (70, 60))
    assert checked(make).max_instances == 1


@pytest.mark.parametrize("make", [SharedClock, SharedTarget, Reseeding, NoisyWalk, UnseededTarget])
def test_shared_state_is_found(make, caplog):
    caplog.set_level("INFO")
    assert checked(make).max_instances == 1
    assert "disturb each other" in caplog.text


def observing(draw):
    return lambda: gymnasium.wrappers.TransformObservation(Drawn(), lambda _: [draw()], None)


class Drawn(Plain):
    pass


class Alternating(Plain):
    def reset(self, *, seed=None, options=None):
        self.reading = -self.reading
        return super().reset(seed=seed)


class Logging(Plain):
    total, episode = 0, []

    def reset(self, *, seed=None, options=None):
        self.episode.clear()
        return super().reset(seed=seed)

    def observe(self):
        Logging.total += 1
        self.episode.append(self.age)
        return np.float32([np.random.default_rng().normal()])


HARMLESS = {
    "noisy, with a shared counter and log": Logging,
    "steady": Plain,
    "global generator": observing(random.random),
    "unseeded coin": observing(lambda: np.random.default_rng().integers(2)),
    "carries state over": Alternating,
    "varied on purpose": functools.partial(lambda ranks: Plain(next(ranks)), itertools.count()),
}


@pytest.mark.parametrize("make", HARMLESS.values(), ids=HARMLESS)
def test_an_environment_that_is_merely_random_or_varied_passes(make):
    state = random.getstate()
    factory = checked(make)
    assert factory.max_instances is None
    assert random.getstate() == state
    assert factory.build().unwrapped.steps == 0


@pytest.mark.slow
def test_a_resume_keeps_what_the_trial_found_at_the_start(tmp_path, monkeypatch):
    canter.train(Plain, steps=128, out=tmp_path, settings=tiny())
    found = Findings(has_late_masks=True, copy_differs=True)
    monkeypatch.setattr(instances, "examine", lambda *_, **__: found)
    reports = []
    canter.resume(tmp_path, steps=256, callback=reports.append)
    assert reports[-1].metrics["step"] == 256


def test_a_resumed_run_gives_each_instance_a_process_again():
    layers = SettingLayers()
    layers.add({"env.placement": "own process", "env.offsets": {}}, "")
    with ExitStack() as stack:
        settings = resolve(layers)
        factory = checked_factory(layers, settings, find_factory(settings, Plain, stack))
    assert factory.placement == "own process"


def test_hardware_is_not_stepped():
    robot = Plain()
    checked(robot, restore=False)
    assert robot.steps == 0


class Rebuilt(Plain, EzPickle):
    def __init__(self):
        super().__init__()
        EzPickle.__init__(self)


@pytest.mark.slow
def test_an_object_whose_copies_differ_trains_alone():
    env, reports = Rebuilt(), []
    assert checked(env).max_instances is None
    env.pay = 3
    canter.train(env, steps=128, settings=tiny(evaluation={"every": 64}), callback=reports.append)
    assert reports[-1].metrics["episode/return"] == 15
    assert "eval/mean_return" not in reports[-1].metrics


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_copy_of_a_mujoco_object_keeps_what_was_changed(workers):
    pytest.importorskip("mujoco")
    env = gymnasium.make("InvertedPendulum-v5")
    env.unwrapped.model.opt.gravity[2] = -100
    env.reset(seed=1)
    expected = env.step(np.zeros(1, np.float32))[0]
    with opened(env, workers=workers) as envs:
        envs.records["episode"] = [0, 1]
        envs.reset(0)
        envs.step()
        assert envs.records["outcome"]["observation"][1] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_instances_that_share_a_module_get_a_process_each():
    reports, settings = [], tiny(env={"count": 2}, evaluation={"every": 128, "episodes": 1})
    canter.train(SharedClock, steps=128, settings=settings, callback=reports.append)
    assert [reports[-1].metrics[name] for name in ("episode/return", "eval/mean_return")] == [
        40,
        40,
    ]


@pytest.mark.slow
def test_instances_that_share_a_file_run_alone(tmp_path):
    kwargs = {"path": str(tmp_path / "state")}
    assert checked(SharedFile, may_use_processes=True, kwargs=kwargs).max_instances == 1


@pytest.mark.slow
def test_a_worker_that_lacks_a_change_to_the_module_is_noticed(monkeypatch):
    monkeypatch.setitem(habit_tasks.RULES, "pay", 7.0)
    assert not workers_agree(checked(Ruled))
