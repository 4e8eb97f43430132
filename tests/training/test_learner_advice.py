"""Telling the user of a slow environment that a replay learner would need fewer steps."""

import pytest
from helpers import WALK, tiny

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
    assert f"at 20.0 ms each: {kind} usually needs fewer" in banner(target, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "kind"), [(1e-4, "ppo"), (0.02, "sac")])
def test_quick_steps_and_replay_learners_get_no_advice(banner, seconds, kind):
    assert "steps are slow" not in banner(WALK, seconds, kind)
