"""Telling the user of a slow environment that a replay learner would need fewer steps."""

import time

import gymnasium
import pytest
from helpers import WALK, tiny
from tasks import Walk

import canter
from canter.envs import opening


@pytest.fixture
def banner(monkeypatch, caplog):
    """What a run logs if its steps seem to take `seconds`, and workers would not help."""

    def run(target, seconds, kind="ppo"):
        monkeypatch.setattr(opening, "core_count", lambda: 2)
        monkeypatch.setattr(opening, "step_seconds", lambda env: seconds)
        monkeypatch.setattr(opening, "useful_workers", lambda *_: 0)
        caplog.set_level("INFO", "canter")
        canter.train(target, steps=1, settings=tiny(kind, env={"workers": "auto"}))
        return caplog.text

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("target", "kind"), [(WALK, "sac"), ("CartPole-v1", "dqn")])
def test_slow_steps_get_the_replay_learner_that_fits_the_actions(banner, target, kind):
    assert f"at one every 20.0 ms: {kind} usually needs fewer" in banner(target, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "kind"), [(1e-4, "ppo"), (0.02, "sac")])
def test_quick_steps_and_replay_learners_get_no_advice(banner, seconds, kind):
    assert "steps are slow" not in banner(WALK, seconds, kind)


@pytest.mark.slow
def test_an_object_that_cannot_be_timed_beforehand_gets_the_advice_once(caplog):
    slow = gymnasium.wrappers.TransformReward(Walk(), lambda x: time.sleep(0.003) or x)
    caplog.set_level("INFO", "canter")
    canter.train(slow, steps=192, settings=tiny(env={"count": 1}, learner={"rollout": 64}))
    assert caplog.text.count("sac usually needs fewer") == 1
