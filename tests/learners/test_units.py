"""Learning does not depend on the units of observations and rewards, nor on one absurd value."""

import gymnasium
import jax
import numpy as np
import pytest
from goal_tasks import Bits
from gymnasium import spaces
from helpers import rows, tiny
from pytest import approx

import canter
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.core.system.onnx_runtime import OnnxRunner
from canter.maths.moments import RunningMoments
from canter.maths.outliers import OutlierLimit
from canter.report.histories import read_histories
from canter.training.diagnosis.checks import findings

EVERYWHERE = np.ones(64, bool)


class Aim(gymnasium.Env):
    """One step: aim at the sign of the first value. That pays 1, and the other sign 0.

    The second value is `idle` throughout. Step 100 of each instance has the `glitch`.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, discrete=False, size=1.0, offset=0.0, pay=1.0, glitch=None, idle=0.0):
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,))
        self.size, self.offset, self.pay, self.glitch, self.idle = size, offset, pay, glitch, idle
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.value = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.5, 1)
        is_glitch = self.glitch == "observation" and self.steps == 100
        return self.shown(1e14 if is_glitch else self.value), {}

    def step(self, action):
        self.steps += 1
        aim = np.ravel(action)[0] * 2 - 1 if self.action_space.shape == () else action[0]
        reward = (1 + aim * np.sign(self.value)) / 2 * self.pay
        is_glitch = self.glitch == "reward" and self.steps == 100
        if self.glitch == "first reward" and self.steps < 150:
            reward, is_glitch = 0, self.steps == 100
        return self.shown(self.value), 1e14 if is_glitch else reward, True, False, {}

    def shown(self, value):
        return np.float32([value * self.size + self.offset, self.idle])


def trained(kind, out=None, sections=None, seed=0, **units):
    settings = tiny(
        kind, env={"kwargs": {"discrete": kind in ("dqn", "pqn"), **units}}, **sections or {}
    )
    if kind == "td3":  # Else its actor may reach a bound before the critic knows which is right.
        settings["learner"] |= {"policy_delay": 8, "random_share": 0.3, "updates_per_step": 1}
    steps = 4096 if kind in ("ppo", "trpo") else 1024
    return canter.train(Aim, steps=steps, seed=seed, out=out, settings=settings)


def score(agent, **units):
    kwargs = {
        "discrete": agent.provenance.learner in ("dqn", "pqn"),
        **units,
        "pay": 1,
        "glitch": None,
    }
    return canter.evaluate(agent, Aim, 40, settings={"env.kwargs": kwargs}).mean_return


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ppo", "trpo", "sac", "td3", "dqn", "pqn"])
def test_each_learner_learns_in_any_units_and_values_them_rightly(kind, tmp_path):
    for name, units in {
        "small": {"size": 1e-8, "pay": 1e-6},
        "large": {"size": 1e3, "offset": 1e8, "pay": 1e6},
    }.items():
        assert score(trained(kind, tmp_path / name, **units), **units) > 0.85, name
        seen = [Aim(**units).shown(value) for value in (-0.75, 0.75)]
        values = canter.load_critic(tmp_path / name).values(seen)
        assert values / units["pay"] == approx([1, 1], abs=0.25), name


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ppo", "sac"])
@pytest.mark.parametrize("glitch", ["reward", "first reward", "observation"])
def test_one_absurd_value_does_not_ruin_a_run(kind, glitch, tmp_path):
    assert score(trained(kind, tmp_path, glitch=glitch)) > 0.85
    assert 0.2 < canter.load_critic(tmp_path).values([[0.75, 0]]) < 1.25


@pytest.mark.slow
def test_a_value_that_never_varied_is_ignored_also_in_the_export(tmp_path):
    onnx = pytest.importorskip("onnx", reason="the export extra is not installed")
    agent = trained("ppo", size=1e-8)
    seen = np.float32([[2e-9, 0], [2e-9, 0.01], [2e-9, -50]])
    actions, _ = agent.act_batch(seen)
    assert abs(actions[0, 0]) < 1
    assert actions == approx(np.repeat(actions[:1], 3, 0))
    agent.export(tmp_path / "a.onnx")
    exported = OnnxRunner(onnx.load(tmp_path / "a.onnx"))({"observation": seen})["action"]
    assert exported == approx(actions, abs=1e-5)


class ScaledBits(Bits):
    """It pays 1e-6 at the goal, and nothing elsewhere."""

    def compute_reward(self, achieved, desired, info):
        return 1e-6 * np.all(achieved == desired, axis=-1)


@pytest.mark.slow
def test_hindsight_scales_rewards_that_no_real_step_has_paid(tmp_path):
    settings = tiny("dqn", env={"kwargs": {"size": 24}})
    canter.train(ScaledBits, steps=256, out=tmp_path, settings=settings)
    assert not any(row["reward/nonzero_share"] for row in rows(tmp_path))
    stream = canter.load_critic(tmp_path)._pipeline.rewards.streams["extrinsic"]
    assert (stream.unit, stream.limit.largest) == approx((1e-6, 1e-6), rel=1e-3)


@pytest.mark.slow
def test_the_report_names_a_bad_scale_in_place_of_its_symptoms(tmp_path):
    raw = {"network": {"normalize": False}, "rewards": {"extrinsic": {"normalize": False}}}
    trained("sac", tmp_path / "bad", raw, size=1e4, pay=1e-6)
    trained("sac", tmp_path / "good", raw)
    bad, good = (
        [each.title for each in findings(history) if "bottleneck" not in each.title]
        for history in read_histories([tmp_path / "bad", tmp_path / "good"])
    )
    assert bad == ["The observations are badly scaled", "The rewards are badly scaled"]
    assert not any("scaled" in title for title in good)


@pytest.mark.parametrize(("size", "offset"), [(1e-8, 0), (1e-8, 1e-3), (1e8, -1e8), (1, 1e6)])
def test_robust_moments_find_the_true_deviation(size, offset):
    values = np.float32(offset + size * np.random.default_rng(0).standard_normal((20, 64)))
    moments, include = RunningMoments.empty(normalizer="robust"), RunningMoments.including
    for batch in values:
        moments = jax.jit(include)(moments, batch, EVERYWHERE)
    assert moments.divisor == approx(values.astype(float).std(), rel=0.01)


@pytest.mark.parametrize("batch", [0, 5])
def test_robust_moments_resist_an_outlier_and_follow_a_real_change(batch):
    values = np.float32(5000 + np.random.default_rng(0).standard_normal((20, 64)))
    values[batch, 7] = 1e14
    moments, include = RunningMoments.empty(normalizer="robust"), RunningMoments.including
    for each in values:
        moments = jax.jit(include)(moments, each, EVERYWHERE)
    assert 0.9 < moments.deviation < 1.1
    for _ in range(200):
        moments = jax.jit(include)(moments, np.float32([5000] * 63 + [9000]), EVERYWHERE)
    assert moments.deviation == approx(4000 / 8, rel=0.1)


def test_a_prize_that_comes_again_is_believed_and_a_glitch_is_not():
    def limits(prize, times):
        limit, found = OutlierLimit(growth=100).including(np.full(64, -0.1, "f"), EVERYWHERE), []
        for _ in range(times):
            limit = limit.including(np.float32([-0.1] * 63 + [prize]), EVERYWHERE)
            found.append(float(limit(np.float32(prize))))
        return found

    assert limits(500, 3) == approx([10, 500, 500])
    assert limits(-1e14, 3) == approx([-0.2, -0.4, -0.8])


@pytest.mark.parametrize(
    ("kind", "learner", "normalizes"),
    [
        ("sac", {}, True),
        ("softq", {}, False),
        ("sac", {"temperature": 0.1}, False),
        ("td3", {"target_clip": [-20, 0]}, False),
        ("dqn", {"huber": 1}, False),
    ],
)
def test_a_setting_in_the_rewards_own_units_keeps_its_meaning(kind, learner, normalizes):
    layers = SettingLayers()
    layers.add({"learner": {"kind": kind, **learner}}, "")
    assert resolve(layers).rewards["extrinsic"].normalize == normalizes
