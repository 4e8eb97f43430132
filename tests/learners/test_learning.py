"""Tasks that cannot be solved unless one feature works. Each runs for two seeds."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import JAX_TASKS, TASKS, WALK, tiny
from tasks import UNIT, Quiz

import canter

pytestmark = pytest.mark.slow


def worst_score(target, settings, steps):
    agents = [canter.train(target, steps=steps, seed=seed, settings=settings) for seed in (0, 1)]
    env = {"env": settings["env"]}
    scores = [canter.evaluate(agent, target, episodes=40, settings=env) for agent in agents]
    return min(scores, key=lambda score: score.mean_return)


def ask_sign(rng):
    bit = int(rng.integers(2))
    return np.float32([2 * bit - 1]), bit


def near(action, best):
    return max(0, 1 - np.abs(np.asarray(action) - best).max() / 4)


HYBRID = spaces.Dict(aim=spaces.Box(0, 4, ()), tool=spaces.Tuple([spaces.Discrete(2, start=7)]))
ACTIONS = {
    "discrete": (spaces.Discrete(3, start=-1), lambda bit, action: action == 2 * bit - 1),
    "multi-discrete": (
        spaces.MultiDiscrete([2, 3], start=[4, -5]),
        lambda bit, action: action.tolist() == [4 + bit, -3 - 2 * bit],
    ),
    "multi-binary": (spaces.MultiBinary(2), lambda bit, action: action.tolist() == [bit, 1 - bit]),
    "asymmetric box": (
        spaces.Box(np.float32([0, -3]), np.float32([5, -1])),
        lambda bit, action: near(action, [0.3 + bit, -2.9]),
    ),
    "integer box": (spaces.Box(0, 3, (1,), np.int32), lambda bit, action: near(action, 3 * bit)),
    "unbounded box": (
        spaces.Box(-np.inf, np.inf, (1,)),
        lambda bit, action: near(action, 4 * bit - 2),
    ),
    "hybrid": (
        HYBRID,
        lambda bit, action: near(action["aim"], 1 + 2 * bit) * (action["tool"][0] == 7 + bit),
    ),
}


@pytest.mark.parametrize(
    ("kind", "name"),
    [*(("ppo", name) for name in ACTIONS), ("sac", "asymmetric box"), ("sac", "integer box")],
)
def test_every_action_space_is_learned(kind, name):
    space, mark = ACTIONS[name]
    steps = 8000 if kind == "ppo" else 3000
    assert (
        worst_score(lambda: Quiz(UNIT, space, ask_sign, mark), tiny(kind), steps).mean_return > 0.93
    )


def ask_nested(rng):
    """The answer is the parity of three leaves, so that no two of them tell anything."""
    bits = rng.integers(2, size=3)
    image = np.full((2, 2), 200 * bits[1], np.uint8)
    inner = {"level": 1000.0 + bits[0], "note": "ignore me"}
    return {"deep": inner, "pair": (image, int(bits[2]) - 3)}, int(bits.sum() % 2)


def test_every_leaf_of_a_nested_observation_is_read_and_normalised():
    space = spaces.Dict(
        deep=spaces.Dict(level=spaces.Box(0, 2000, ()), note=spaces.Text(9)),
        pair=spaces.Tuple([spaces.Box(0, 255, (2, 2), np.uint8), spaces.Discrete(2, start=-3)]),
    )

    def parity():
        return Quiz(space, spaces.Discrete(2), ask_nested, lambda bit, action: action == bit)

    network = {"hidden": [32, 32], "activation": "relu", "layer_norm": True}
    settings = tiny(env={"drop": ["deep.note"]}, network=network, learner={"entropy": 0.1})
    assert worst_score(parity, settings, 12_000).mean_return == 1


@pytest.mark.parametrize("source", ["info", "observation", "method"])
def test_masks_are_obeyed_while_learning(source):
    settings = tiny(env={"kwargs": {"source": source}})
    assert worst_score(f"{TASKS}:Doors", settings, 3000).mean_return == 1


@pytest.mark.parametrize("kind", ["ppo", "sac"])
@pytest.mark.parametrize("target", [WALK, f"{TASKS}:walk_vector", f"{JAX_TASKS}:JaxWalk"])
def test_each_kind_of_environment_is_learned(kind, target):
    score = worst_score(
        target, tiny(kind, learner={"learning_rate": 0.004}), 8000 if kind == "ppo" else 3000
    )
    assert score.success_rate > 0.9  # An untrained policy reaches about 0.15.


def test_return_normalisation_copes_with_tiny_rewards():
    def faint():
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda r: r * 1e-3)

    settings = {"env": {"workers": 0}, "evaluation": {"every": 0}}
    assert worst_score(faint, settings, 30_000).mean_return > 0.2


def test_blackjack_is_learned():
    agent = canter.train("Blackjack-v1", steps=20_000, settings=tiny())
    stick, hit = 0, 1
    assert agent.act((20, 6, 0))[0] == stick
    assert agent.act((11, 6, 0))[0] == hit


@pytest.mark.parametrize("backend", ["gymnasium", "envpool", "gymnax"])
def test_the_defaults_balance_a_pole(backend):
    pytest.importorskip(backend, reason=f"the {backend} extra is not installed")
    settings = {"env": {"backend": backend}}

    def until_solved(report):  # gymnax states no reward threshold.
        return report.step < 200_000 and report.metrics.get("eval/mean_return", 0) < 475

    for seed in (0, 1):
        agent = canter.train("CartPole-v1", seed=seed, settings=settings, callback=until_solved)
        assert canter.evaluate(agent, "CartPole-v1", settings=settings).mean_return > 400
