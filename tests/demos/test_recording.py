"""`canter record` with long episodes, and of a run's replay."""

import minari
import numpy as np
import pytest
from helpers import tiny
from offline_tasks import Corridor

import canter

pytestmark = pytest.mark.slow


class LongCorridor(Corridor):
    LIMIT = 1500

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"place": self.place}


def test_a_long_episode_with_numbers_in_its_last_info_is_recorded(cli):
    canter.train(f"{__file__}:LongCorridor", steps=1, out="run", settings=tiny())
    assert cli("record", "run", "--episodes", 1, "--out", "set").code == 0
    assert minari.MinariDataset("set/data").total_steps == LongCorridor.LIMIT


def test_a_replay_that_has_wrapped_round_is_written_as_steps_that_really_happened(cli):
    settings = tiny("dqn", replay={"size": 200}, learner={"warmup": 10_000})
    canter.train(lambda: Corridor(cliff=True), steps=500, out="run", settings=settings)
    assert cli("record", "run", "--replay", "--out", "set").code == 0
    dataset, env = minari.MinariDataset("set/data"), Corridor(cliff=True)
    assert 150 < dataset.total_steps < 200
    for episode in dataset:
        env.reset()
        env.place = int(episode.observations[0, 0])
        seen, rewards, ended, *_ = zip(*map(env.step, episode.actions), strict=True)
        assert np.array_equal(seen, episode.observations[1:])
        assert rewards == pytest.approx(tuple(episode.rewards))
        assert list(ended) == episode.terminations.tolist()


def test_a_run_without_a_replay_is_refused(cli):
    canter.train(Corridor, steps=1, out="run", settings=tiny())
    assert "has no replay" in cli("record", "run", "--replay", "--out", "set").err
    assert "Leave out" in cli("record", "run", "--replay", "--sample", "--out", "set").err
