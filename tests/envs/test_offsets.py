"""Observations that are too far from zero for float32 keep their precision on every path."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_resumes_exactly, opened, tiny
from pettingzoo import ParallelEnv
from pytest import approx

import canter
from canter.core.goals import GoalBatch
from canter.core.system.onnx_runtime import OnnxRunner
from canter.envs.checks.instances import needed_offsets
from canter.envs.factory import EnvFactory
from canter.envs.settings import EnvSettings

FAR = 1e8


class Gauge(gymnasium.Env):
    """One step: say whether the first reading is above `offset`. The second is of a usual size."""

    action_space = spaces.Discrete(2)

    def __init__(self, offset=FAR, size=1.0, declared="float64", given="float64"):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.dtype(declared))
        self.offset, self.size, self.given = offset, size, given

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.value = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.5, 1)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action == (self.value > 0)), True, False, {}

    def observe(self):
        return np.array([self.offset + self.size * self.value, self.np_random.normal()], self.given)


class GaugeGame(ParallelEnv):
    metadata, possible_agents = {"name": "gauge"}, ["a"]

    def __init__(self):
        self.gauge = Gauge()

    def observation_space(self, agent):
        return self.gauge.observation_space

    def action_space(self, agent):
        return self.gauge.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["a"]
        return {"a": self.gauge.reset(seed=seed)[0]}, {"a": {}}

    def step(self, actions):
        self.agents = []
        return tuple({"a": part} for part in self.gauge.step(actions["a"]))


class Zeroed(Gauge):
    """It starts every episode at `offset` exactly, and moves only with a step."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.value = 0
        return self.observe(), {}

    def step(self, action):
        self.value = self.np_random.uniform(-1, 1)
        return self.observe(), 0.0, False, False, {}


def gauges():
    return gymnasium.vector.SyncVectorEnv([Gauge] * 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "settings", "offset"),
    [
        (Gauge, {}, FAR),
        (Gauge, {"workers": 1}, FAR),
        (Gauge, {"kwargs": {"declared": "float32"}}, FAR),
        (Gauge, {"kwargs": {"offset": 1, "size": 1e-8}}, 1),
        (Gauge, {"kwargs": {"size": 0}}, FAR),
        (Gauge, {"kwargs": {"size": 1e6}}, None),
        (Gauge, {"kwargs": {"offset": 5, "size": 0}}, None),
        (Gauge, {"kwargs": {"given": "float32"}}, None),
        (Zeroed, {"kwargs": {"offset": 5000, "size": 1e-4}}, 5000),
        (Zeroed, {"kwargs": {"offset": 5000}}, None),
        (gauges, {}, FAR),
        (GaugeGame, {}, FAR),
    ],
)
def test_only_an_element_that_float32_would_spoil_gets_an_offset(factory, settings, offset):
    found = needed_offsets(EnvFactory.find(EnvSettings(**settings), factory))
    assert found == ({} if offset is None else {"observation": (offset, 0)})


@pytest.mark.slow
def test_it_is_learned_resumed_exported_recorded_and_cloned(tmp_path, cli):
    onnx = pytest.importorskip("onnx", reason="the export extra is not installed")
    pytest.importorskip("minari", reason="the demos extra is not installed")
    run, settings = tmp_path / "run", tiny(checkpoint={"every": 1024})
    canter.train(Gauge, steps=2048, out=run, settings=settings)
    assert_resumes_exactly(run)
    agent, seen = canter.load(run), np.array([[FAR - 0.75, 0], [FAR + 0.75, 0]])
    assert agent.act_batch(seen)[0].tolist() == [0, 1]
    assert canter.evaluate(agent, Gauge).mean_return == 1
    agent.export(tmp_path / "a.onnx")
    assert OnnxRunner(onnx.load(tmp_path / "a.onnx"))({"observation": seen})["action"].tolist() == [
        0,
        1,
    ]
    with pytest.raises(canter.UsageError, match="varies too little against its size"):
        agent.export(tmp_path / "b.onnx", "unity")

    assert cli("record", run, "--out", "shown", "--episodes", 40).code == 0
    clone = canter.train(tmp_path / "shown", steps=4096, settings=tiny("bc"))
    assert clone.act_batch(seen)[0].tolist() == [0, 1]


@pytest.mark.slow
def test_a_game_is_learned():
    agent = canter.train(GaugeGame, steps=2048, settings=tiny())
    assert canter.evaluate(agent, GaugeGame).mean_return == 1


@pytest.mark.slow
def test_an_export_takes_float32_where_that_loses_nothing(tmp_path):
    onnx = pytest.importorskip("onnx", reason="the export extra is not installed")
    env = {"kwargs": {"size": 1e6}, "offsets": {"observation": [FAR, 0]}}
    agent = canter.train(Gauge, steps=2048, settings=tiny(env=env))
    agent.export(tmp_path / "a.onnx")
    agent.export(tmp_path / "b.onnx", "unity")
    seen = np.float32([[FAR - 7e5, 0], [FAR + 7e5, 0]])
    assert OnnxRunner(onnx.load(tmp_path / "a.onnx"))({"observation": seen})["action"].tolist() == [
        0,
        1,
    ]


class FarGoal(gymnasium.Env):
    entry = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    observation_space = spaces.Dict(achieved_goal=entry, desired_goal=entry)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {"achieved_goal": np.array([FAR]), "desired_goal": np.array([FAR + 100])}, {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}

    def compute_reward(self, achieved, desired, info):
        return achieved[..., 0] - FAR


def test_both_goals_share_an_offset_and_are_judged_without_it():
    offsets = needed_offsets(EnvFactory.find(EnvSettings(), FarGoal))
    assert offsets == {f"observation.{key}_goal": (FAR,) for key in ("achieved", "desired")}
    goal = {"observation.desired_goal": np.float32([[0.25]])}
    with opened(FarGoal, offsets=offsets) as envs:
        assert envs.goal_reward_fn(GoalBatch(goal, goal, {}, np.ones(1, bool))).reward == approx(
            [0.25]
        )
