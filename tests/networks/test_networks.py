"""Attention, goals, entries for the critic only, and Gaussian heads."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from helpers import RIDDLE, tiny
from pytest import approx
from tasks import UNIT, Quiz

import canter
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.envs.describe import describe
from canter.envs.settings import EnvSettings
from canter.networks.attention import Attention
from canter.networks.body import MLP
from canter.networks.inputs import plan_inputs
from canter.networks.settings import NetworkSettings


@pytest.mark.slow
def test_attention_ignores_order_and_padding():
    rng = np.random.default_rng(0)
    attention, context = Attention({"set": 2}, 1, 8, rng), np.ones((1, 1), np.float32)
    real = np.c_[rng.standard_normal((3, 2)), np.ones(3)]
    padding = np.c_[rng.standard_normal((2, 2)), np.zeros(2)]

    def summary(*rows):
        return np.array(attention({"set": np.concatenate(rows, dtype=np.float32)[None]}, context))

    assert summary(padding, real[::-1]) == approx(summary(real), abs=1e-5)
    assert summary(real[:2]) != approx(summary(real), abs=1e-2)
    assert not summary(padding).any()


def test_a_goal_changes_the_last_layers_weights():
    settings = NetworkSettings(hidden=(4,), activation="tanh", hypernetwork=3)
    hypernetwork = MLP(3, settings, np.random.default_rng(0), goal_size=1).hypernetwork

    def matrix(goal):
        return jax.jacobian(hypernetwork, 1)(np.float32([[goal]]), np.zeros((1, 3), np.float32))

    assert np.abs(matrix(1) - matrix(-1)).max() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("is_goal", [True, False])
def test_a_goal_lets_one_unit_multiply(is_goal):
    """The answer is the sign times the goal, which one plain unit cannot tell."""
    env = {"kwargs": {"observation": "goal"}}
    network = {"hidden": [1], "hypernetwork": 8, "inputs": {"goal": {"goal": is_goal}}}
    agent = canter.train(RIDDLE, steps=6000, settings=tiny(env=env, network=network))
    score = canter.evaluate(agent, RIDDLE, episodes=100, settings={"env": env})
    assert (score.success_rate > 0.95) == is_goal


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ppo", "sac"])
def test_an_entry_for_the_critic_reaches_it_and_not_the_policy(kind, tmp_path):
    def ask(rng):
        view, secret = 2.0 * rng.integers(2, size=2) - 1
        return {"view": [view], "secret": [secret]}, (view, secret)

    def task():
        mark = lambda asked, action: asked[1] + (action == (asked[0] > 0))  # noqa: E731
        return Quiz(spaces.Dict(view=UNIT, secret=UNIT), spaces.Discrete(2), ask, mark)

    settings = tiny(kind, network={"inputs": {"secret": {"critic_only": True}}})
    canter.train(task, steps=4000, out=tmp_path, settings=settings)
    agent = canter.load(tmp_path)
    assert [agent.act({"view": [view]})[0] for view in (-1, 1)] == [0, 1]
    both = {"view": [[1], [1]], "secret": [[-1], [1]]}
    assert np.ptp(agent.log_prob(both, [0, 0])) == 0
    assert canter.load_critic(tmp_path).values(both) == approx([0, 2], abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("squash", [False, True])
@pytest.mark.parametrize("deviation", ["free", "state"])
def test_each_gaussian_head_learns_and_only_one_kind_of_width_follows_the_state(deviation, squash):
    def task():
        """Only in state 1 does the action matter."""
        ask = lambda rng: ([bit := rng.integers(2)], bit)  # noqa: E731
        return Quiz(UNIT, UNIT, ask, lambda bit, action: -bit * abs(action[0] - 0.3))

    settings = tiny(network={"deviation": deviation, "squash": squash}, learner={"entropy": 0.05})
    agent = canter.train(task, steps=6000, settings=settings)
    assert agent.act([1.0])[0] == approx([0.3], abs=0.08)
    idle, careful = (
        agent.act_batch(np.full((500, 1), state), deterministic=False)[0] for state in (0, 1)
    )
    assert np.abs([idle, careful]).max() <= 1
    assert (idle.std() > 2 * careful.std()) == (deviation == "state")


MISTAKES = {
    "no entry 'gaol'. Did you mean 'goal'": {"inputs": {"gaol": {"goal": True}}},
    "no kind 'vectro'. Did you mean 'vector'": {"inputs": {"dial": "vectro"}},
    "no encoder 'natrue'. Did you mean 'nature'": {"vision": "natrue"},
    "an image has a height": {"inputs": {"dial": "image"}},
    "entities are a Sequence": {"inputs": {"dial": "entities"}},
    "every entry is critic_only": {"inputs": {"observation": {"critic_only": True}}},
    "a goal sets the last dense layer": {"hidden": [], "inputs": {"goal": {"goal": True}}},
    "no such setting. Did you mean 'critic_only'": {"inputs": {"dial": {"criticonly": True}}},
}


@pytest.mark.slow
@pytest.mark.parametrize("problem", MISTAKES)
def test_an_entry_that_cannot_be_read_as_asked_is_refused(problem):
    settings = tiny(env={"kwargs": {"observation": "goal"}}, network=MISTAKES[problem])
    with pytest.raises(canter.UsageError, match=problem):
        canter.train(RIDDLE, settings=settings)


def test_a_closer_key_and_a_later_layer_add_to_an_entrys_settings():
    layers = SettingLayers()
    layers.add({"network.inputs": {"state": {"critic_only": True}, "state.a": "vector"}}, "")
    layers.add({"network.inputs": {"state.a": {"scale": 2}}}, "")
    space = spaces.Dict(view=UNIT, state=spaces.Dict(a=UNIT))
    behaviour = describe(space, UNIT, EnvSettings(), masked=False)
    found = plan_inputs(behaviour, resolve(layers).network)
    (settings,) = (each.settings for each in found if each.name == "observation.state.a")
    assert (settings.critic_only, settings.kind, settings.scale) == (True, "vector", 2)
