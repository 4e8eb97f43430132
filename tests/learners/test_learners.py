"""The update rules: values worked by hand, and probes whose true values are known."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import TASKS, WALK, collect, new_pipeline, opened, rows, tiny, weights
from pytest import approx
from safetensors.numpy import load_file
from tasks import UNIT, Counter, Quiz

import canter
from canter.core.tensors import to_tensors
from canter.learners.base import Update
from canter.learners.minibatches import Minibatches
from canter.learners.ppo import PPO, clipped_objective, value_error
from canter.maths.optimiser import Adam
from canter.training.replay_updater import UpdateArgs

COUNTER = f"{TASKS}:Counter"
ZERO = np.zeros((1, 1))


def test_the_clipped_objective_is_pessimistic():
    ratios, advantages = jnp.array([1.5, 0.5, 1.5, 0.5]), jnp.array([2.0, 2, -2, -2])
    assert np.array(clipped_objective(ratios, advantages, 0.2)) == approx([2.4, 1, -3, -1.6])


def test_value_clipping_withholds_the_gain_of_a_long_move():
    value, old, target = jnp.array([3.0, 0.5, -2]), jnp.zeros(3), jnp.full(3, 4.0)
    assert np.array(value_error(value, old, target, None)) == approx([0.5, 6.125, 18])
    assert np.array(value_error(value, old, target, 1.0)) == approx([4.5, 6.125, 18])


def test_adam_clips_the_whole_gradient_and_takes_steps_of_its_rate():
    start = {"b": jnp.array([1.0]), "a": jnp.array([[1.0]])}
    gradient = {"b": jnp.array([-4.0]), "a": jnp.array([[3.0]])}
    moved, adam = Adam(start, max_norm=1.0).step(start, gradient, 0.5)
    assert (moved["a"].item(), moved["b"].item()) == approx((0.5, 1.5), rel=1e-4)
    assert np.array(adam.first_moment) == approx([0.06, -0.08])


def test_each_epoch_visits_each_usable_sample_once():
    valid = np.arange(20) % 2 == 0
    minibatches = Minibatches.shuffle(valid, limit=12, size=4, epochs=2, key=jax.random.key(0))
    drawn = [
        np.asarray(chosen)[np.asarray(counts)]
        for chosen, counts in (minibatches[i] for i in range(6))
    ]
    assert minibatches.count == 6
    assert [len(batch) for batch in drawn] == [4, 3, 3] * 2
    first, second = np.concatenate(drawn).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(0, 20, 2))
    assert first != second


def train_probe(tmp_path, kind, kwargs, **sections):
    sections["rewards"] = {"extrinsic": {"gamma": 0.9, **sections.pop("extrinsic", {})}}
    settings = tiny(kind, env={"kwargs": kwargs}, **sections)
    if "replay" in settings:
        settings["learner"] |= {"tau": 0.1, "schedule": "linear"}
    if kind == "sac":
        settings["learner"]["temperature"] = 0
    steps = 4000 if "replay" in settings else 12_000
    canter.train(COUNTER, steps=steps, out=tmp_path, settings=settings)
    return canter.load_critic(tmp_path)


LEARNERS = {
    "ppo": ("ppo", {}),
    "ppo, lambda 0": ("ppo", {"learner": {"gae_lambda": 0}}),
    "sac": ("sac", {}),
    "sac, 3 steps": ("sac", {"replay": {"n_step": 3}}),
    "trpo": ("trpo", {}),
    "trpo, linear": ("trpo", {"learner": {"critic": "linear"}}),
    "td3, priorities": ("td3", {"replay": {"priority": "td"}}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "sections"), LEARNERS.values(), ids=LEARNERS)
def test_a_time_limit_bootstraps_but_termination_wins(kind, sections, tmp_path):
    cut = train_probe(tmp_path / "cut", kind, {"length": 8, "blind": True}, **sections)
    assert cut.values(ZERO) == approx([10], rel=0.05)
    both = train_probe(tmp_path / "both", kind, {"length": 3, "terminated": True}, **sections)
    assert both.values([[0], [1], [2]]) == approx([2.71, 1.9, 1], abs=0.1)


@pytest.mark.slow
def test_the_reward_weight_scales_values(tmp_path):
    extrinsic = {"weight": 0.5, "normalize": False}
    critic = train_probe(tmp_path, "ppo", {"length": 3, "terminated": True}, extrinsic=extrinsic)
    assert critic.values([[0], [2]]) == approx([1.355, 0.5], abs=0.05)


def parabola():
    return Quiz(UNIT, UNIT, lambda rng: (0.0, None), lambda _, action: -8 * action[0] ** 2)


@pytest.mark.slow
def test_a_fixed_temperature_gives_the_boltzmann_policy(tmp_path):
    settings = tiny("sac", learner={"temperature": 0.64, "schedule": "linear"})
    agent = canter.train(parabola, steps=6000, out=tmp_path, settings=settings)
    actions, _ = agent.act_batch(np.zeros((4000, 1)), deterministic=False)
    # exp(-8 a^2 / 0.64) is a Gaussian with deviation 0.2.
    assert (actions.mean(), actions.std()) == approx((0, 0.2), abs=0.04)
    values = canter.load_critic(tmp_path).values(np.zeros((2, 1)), actions=[[0], [0.3]])
    assert values == approx([0, -0.72], abs=0.1)
    assert rows(tmp_path)[-1]["policy/temperature"] == approx(0.64)


@pytest.mark.slow
def test_the_temperature_is_tuned_to_the_target_entropy_with_a_delayed_actor(tmp_path):
    # At a falling rate, the temperature would stop before it had settled.
    learner = {"policy_delay": 2, "updates_per_step": 1, "schedule": "constant"}
    settings = tiny("sac", learner=learner | {"target_entropy": -1.5})
    canter.train(parabola, steps=6000, out=tmp_path, settings=settings)
    assert np.mean([row["policy/entropy"] for row in rows(tmp_path)[-10:]]) == approx(-1.5, abs=0.2)
    counts = load_file(tmp_path / "checkpoints/6016/state.safetensors")
    assert (
        counts["agent.learner.critics.optimiser.count"]
        == rows(tmp_path)[-1]["updates"]
        == 6016 - 64
    )
    assert counts["agent.learner.optimiser.actor.count"] == (6016 - 64) / 2


@pytest.mark.slow
def test_each_update_but_the_first_sees_the_inputs_that_acting_saw(monkeypatch):
    def spy(learner, batch, progress, key):
        moments = learner.policy.preprocessor.moments["observation"]
        return Update(learner, {"mean": moments.mean[0]})

    monkeypatch.setattr(PPO, "update", spy)
    with opened(Counter, count=1) as envs:
        steps, pipeline = (
            collect(envs, 3),
            new_pipeline(envs.env_info.behaviour, tiny(env={"count": 1})),
        )
    args = UpdateArgs(0.0, 0, np.zeros(2, np.uint32))
    pipeline, store, first = pipeline.learn(pipeline.empty_store(1), steps, args)
    steps.before.observation["observation"][...] += 4
    pipeline, _, second = pipeline.learn(store, steps, args)
    assert (first["mean"], second["mean"]) == (1, 1)
    assert pipeline.policy.preprocessor.moments["observation"].mean == 3


@pytest.mark.slow
def test_the_ratio_stays_one_while_observations_drift():
    seen = []

    def record(report):
        seen.append((report.metrics, to_tensors(report.agent.policy)))

    drifting = {"kwargs": {"length": 10_000}}
    settings = tiny(env=drifting, learner={"learning_rate": 0, "critic_learning_rate": 0.01})
    canter.train(COUNTER, steps=512, settings=settings, callback=record)
    assert [metrics["policy/kl"] for metrics, _ in seen] == approx([0] * 4, abs=1e-9)
    assert [metrics["policy/clipped_share"] for metrics, _ in seen] == [0] * 4
    means = [tensors["normaliser.moments.observation.mean"].item() for _, tensors in seen]
    assert means == approx([15.5, 31.5, 47.5, 63.5])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_actor_and_critic_have_their_own_rates(kind, tmp_path):
    rates = {"learning_rate": 0, "critic_learning_rate": 0.01}
    settings = tiny(kind, learner=rates, checkpoint={"every": 128, "keep": 9})
    canter.train(WALK, steps=256, out=tmp_path, settings=settings)
    start, end = (load_file(tmp_path / f"checkpoints/{n}/state.safetensors") for n in (0, 256))
    moved = {
        name for name in start if "learner" in name and not np.array_equal(start[name], end[name])
    }
    assert any(name.startswith("agent.learner.critic") for name in moved)
    assert not any(name.startswith("agent.learner.policy.actor") for name in moved)


@pytest.mark.slow
def test_the_kl_limit_ends_an_update_early(tmp_path):
    for name, limit in (("free", None), ("limited", 1e-6)):
        settings = tiny(learner={"target_kl": limit})
        canter.train(WALK, steps=256, out=tmp_path / name, settings=settings)
    assert [row["updates"] for row in rows(tmp_path / "free")] == [8, 16]
    # An update's first minibatch is always at zero, and its second, over the limit, is not used.
    assert [row["updates"] for row in rows(tmp_path / "limited")] == [1, 2]


def test_the_learning_rate_falls_over_the_runs_total(tmp_path):
    canter.train(WALK, steps=256, out=tmp_path, settings=tiny(learner={"adaptive_kl": 100}))
    canter.resume(tmp_path, steps=512)
    assert [row["policy/learning_rate"] for row in rows(tmp_path)] == approx(
        [0.01, 0.005, 0.005, 0.0025]
    )


@pytest.mark.slow
def test_the_entropy_bonus_holds_a_policy_open_until_its_schedule_ends(tmp_path):
    def coin():
        return Quiz(UNIT, spaces.Discrete(2), lambda rng: (0.0, None), lambda _, action: action)

    settings = tiny(learner={"entropy": 6, "final_entropy": 0, "schedule": "constant"})
    canter.train(coin, steps=8000, out=tmp_path, settings=settings)
    entropies = [row["policy/entropy"] for row in rows(tmp_path)]
    assert entropies[20] > 0.9 * math.log(2)
    assert entropies[-1] < 0.3 * math.log(2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"value_clip": 0.01}, {"final_clip": 0.0}, {"max_grad_norm": 1e-4}]
)
def test_an_optional_limit_reaches_the_update(change):
    plain = canter.train(WALK, steps=384, settings=tiny())
    assert weights(canter.train(WALK, steps=384, settings=tiny(learner=change))) != weights(plain)


@pytest.mark.slow
def test_sac_warms_up_with_uniform_actions():
    actions = []

    def recorder():
        mark = lambda _, action: actions.append(action[0]) or 0  # noqa: E731
        return Quiz(UNIT, spaces.Box(2, 6, (1,)), lambda rng: (0.0, None), mark)

    agent = canter.train(recorder, steps=800, settings=tiny("sac", learner={"warmup": 800}))
    assert np.histogram(actions, bins=8, range=(2, 6))[0] == approx([100] * 8, rel=0.35)
    assert agent.act([0.0])[0] == approx([4])
