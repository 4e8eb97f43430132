"""Reward streams: what each pays for, that agents learn by them, and that they resume."""

import jax.numpy as jnp
import pytest
from demo_tasks import Pier, diver, stroller
from helpers import (
    DEMO_TASKS,
    JAX_TASKS,
    WALK,
    assert_resumes_exactly,
    demonstrate,
    rows,
    tiny,
)
from pytest import approx
from tasks import Counter

import canter
from canter import extend

PIER, LOCK = f"{DEMO_TASKS}:Pier", f"{DEMO_TASKS}:Lock"
SMALL = {"hidden": [32], "batch": 64, "learning_rate": 0.003}


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    return {
        (expert, camera): demonstrate(tmp_path_factory.mktemp("pier"), Pier(camera), expert)
        for expert in (diver, stroller)
        for camera in (False, True)
    }


def imitating(kind, demos, **gail):
    gail = SMALL | {"demos": demos, "gamma": 0.9, "updates_per_step": 0.03} | gail
    rewards = {"extrinsic": {"weight": 0}, "gail": gail}
    return tiny(kind, rewards=rewards, steps=6000 if kind == "ppo" else 2500)


def steps_on_the_pier(settings, seed=0, **arguments):
    agent = canter.train(PIER, seed=seed, settings=settings, **arguments)
    return canter.evaluate(agent, PIER, settings={"env": settings["env"]}).mean_return


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "actions"), [("ppo", False), ("sac", True)])
def test_gail_learns_to_finish_or_to_survive_as_it_is_shown(kind, actions, shown):
    for seed in (0, 1):
        finishing, surviving = (
            imitating(kind, shown[x, False], actions=actions) for x in (diver, stroller)
        )
        assert steps_on_the_pier(finishing, seed) <= Pier.LENGTH
        assert steps_on_the_pier(surviving, seed) == Pier.LIMIT


@pytest.mark.slow
def test_gail_never_finishes_if_endings_are_not_paid_for(shown):
    settings = imitating("ppo", shown[diver, False], actions=False, endings=False)
    assert steps_on_the_pier(settings) == Pier.LIMIT


@pytest.mark.slow
def test_vail_learns_from_images_and_narrows_its_bottleneck(shown, tmp_path):
    settings = imitating("ppo", shown[diver, True], bottleneck=8, information=0.01)
    settings["env"]["kwargs"] = {"camera": True}
    settings["network"]["vision"] = "flat"
    assert steps_on_the_pier(settings, out=tmp_path) <= Pier.LENGTH
    weights = [row["gail/kl_weight"] for row in rows(tmp_path)]
    assert 0 <= weights[0] < weights[-1]


@pytest.mark.slow
def test_the_gradient_penalty_softens_the_discriminator(shown):
    def estimate(penalty):
        settings, seen = imitating("ppo", shown[diver, False], gradient_penalty=penalty), []
        settings["learner"]["learning_rate"], settings["rewards"]["gail"]["steepest"] = 0, 0.5
        canter.train(PIER, settings=settings, callback=seen.append)
        return seen[-1].metrics["gail/agent_estimate"]

    assert estimate(0) < estimate(100) - 0.03


def exploring(kind, *streams):
    rewards = {name: SMALL | {"gamma": 0.95, "updates_per_step": 0.03} for name in streams}
    if kind == "ppo":
        return tiny(
            rewards=rewards, steps=40_000, learner={"entropy": 0.05, "learning_rate": 0.003}
        )
    replay = {"size": 12_000, "n_step": 1}
    # With held choices or layer norms, DQN can open the lock with no stream.
    plain = {"learner": {"exploration": 0.02, "hold": 1}, "network": {"layer_norm": False}}
    return tiny(kind, rewards=rewards, steps=30_000, replay=replay, **plain)


def opens_the_lock(settings, seed):
    rates = []

    def watch(report):
        rates.append(report.metrics.get("episode/success_rate", 0))
        return rates[-1] < 0.5

    canter.train(LOCK, seed=seed, settings=settings, callback=watch)
    return max(rates) >= 0.5


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "stream"), [("ppo", "rnd"), ("ppo", "curiosity"), ("dqn", "rnd")])
def test_exploration_opens_a_lock(kind, stream):
    assert all(opens_the_lock(exploring(kind, stream), seed) for seed in (0, 1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ppo", "dqn"])
def test_chance_does_not_open_the_lock(kind):
    assert not opens_the_lock(exploring(kind), seed=0)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "memory", "frames"), [("trpo", 4, 1), ("sac", 0, 2)])
def test_all_streams_together_resume_exactly_with_images(kind, memory, frames, shown, tmp_path):
    gail = SMALL | {"demos": shown[stroller, True], "bottleneck": 4}
    settings = tiny(
        kind,
        env={"kwargs": {"camera": True}, "frame_stack": frames},
        network={"memory": memory},
        rewards={"gail": gail, "curiosity": SMALL, "rnd": SMALL},
        checkpoint={"every": 256},
    )
    canter.train(PIER, steps=384, out=tmp_path, settings=settings)
    assert all(rows(tmp_path)[-1][f"{name}/reward"] > 0 for name in ("gail", "curiosity", "rnd"))
    assert_resumes_exactly(tmp_path)


@pytest.mark.slow
def test_streams_compile_with_a_jax_environment_and_carry_over_to_a_run_with_fewer(tmp_path):
    target = f"{JAX_TASKS}:JaxWalk"
    settings = tiny(rewards={"curiosity": SMALL}, checkpoint={"every": 256})
    canter.train(target, steps=384, out=tmp_path, settings=settings)
    assert_resumes_exactly(tmp_path)
    assert canter.train(target, steps=1, settings=tiny(), warm_start=tmp_path).provenance.step
    with pytest.raises(canter.UsageError, match="rewards: the stored run has a value head"):
        canter.resume(tmp_path, settings={"rewards": {"rnd": {}}})


class WageSettings(extend.RewardSettings):
    wage: float = extend.setting(1.0, "For each step.")


@extend.register("wage")
class Wage(extend.Reward):
    Settings = WageSettings
    settings: WageSettings = extend.static()

    @classmethod
    def create(cls, settings, context, rng):
        return cls(settings)

    def __call__(self, window):
        return jnp.full(window.valid.shape, self.settings.wage)


@extend.register("pension")
class Pension(Wage):
    is_episodic = False


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ppo", "td3"])
def test_each_stream_has_its_own_weight_discount_and_value(kind, tmp_path):
    rewards = {
        "extrinsic": {"weight": -1, "normalize": False},
        "bonus": {"kind": "wage", "wage": 0.25, "weight": 2},
        "pension": {"gamma": 0.5},
    }

    def make():
        return Counter(length=1, terminated=True, blind=True)

    canter.train(make, steps=3000, out=tmp_path, settings=tiny(kind, rewards=rewards))
    values = [canter.load_critic(tmp_path).values([[0]], stream=name)[0] for name in rewards]
    assert values == approx([-1, 0.5, 2], abs=0.05)


@pytest.mark.parametrize(
    ("rewards", "problem"),
    [
        ({"curiousity": {}}, "no reward 'curiousity'. Did you mean 'curiosity'"),
        ({"rnd": {"wieght": 1}}, "rewards.rnd.wieght: no such setting. Did you mean 'weight'"),
        ({"rnd": {"gamma": 1}}, "rewards.rnd.gamma: should be less than 1"),
        ({"rnd": 0.5}, "rewards.rnd: should be a section"),
        ({"extrinsic": None, "rnd": None}, "to leave it out, give it `weight: 0`"),
        (["rnd"], "rewards: should be a section"),
        ({"extrinsic": {"kind": "rnd"}}, "this is the environment's"),
    ],
)
def test_a_mistaken_stream_is_refused(rewards, problem):
    with pytest.raises(canter.UsageError, match=problem):
        canter.train(WALK, settings={"rewards": rewards})
