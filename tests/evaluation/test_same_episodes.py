"""An episode follows from its seed alone, so scores, videos and datasets show the same episodes."""

import json

import jax
import minari
import numpy as np
import pytest
from gymnasium import spaces
from helpers import restless_agent
from pettingzoo import ParallelEnv
from pytest import approx
from tasks import ANY, UNIT, Counter

import canter

LENGTH = 70
"""More steps than a block has."""
SHOWN = []
"""The total reward at each frame that was rendered."""


def picture(total):
    SHOWN.append(float(total))
    return np.zeros((2, 2, 3), np.uint8)


class JaxDice:
    """Pays its action plus noise. Each step may be the last."""

    observation_space, action_space, max_steps = ANY, UNIT, LENGTH

    def reset(self, key):
        return {"total": 0.0, "key": key}, 0.0

    def step(self, state, action, key):
        noise, chance = jax.random.uniform(key, (2,))
        reward = action[0] + noise
        return state | {"total": state["total"] + reward}, noise, reward, chance < 0.01, False, {}

    def render(self, state):
        return picture(state["total"])


class Dice(Counter):
    def reset(self, *, seed=None, options=None):
        self.total, self.length = 0.0, LENGTH - seed % 3
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        self.total += (reward := action[0] + self.np_random.random())
        return observation, reward, *rest

    def render(self):
        return picture(self.total)


class DiceGame(ParallelEnv):
    """Two agents and a referee of another behaviour, who rolls for both."""

    metadata, possible_agents = {}, ["agent_0", "agent_1", "referee"]

    def __init__(self, render_mode=None):
        self.renders = render_mode == "rgb_array"

    def observation_space(self, agent):
        return ANY

    def action_space(self, agent):
        return spaces.Discrete(3) if agent == "referee" else UNIT

    def reset(self, seed=None, options=None):
        self.agents, self.total, self.left = list(self.possible_agents), 0.0, 4 + seed % 3
        return dict.fromkeys(self.agents, np.zeros(1)), {}

    def step(self, actions):
        rewards = {x: actions[x][0] + actions["referee"] for x in self.agents[:2]}
        self.total, self.left = self.total + rewards["agent_0"], self.left - 1
        self.agents = self.agents if self.left else []
        return dict.fromkeys(actions, np.ones(1)), rewards, {}, {}, {}

    def render(self):
        return picture(self.total) if self.renders else None


@pytest.fixture
def play(cli):
    """Run a command on an untrained agent, which samples its actions."""
    restless_agent(ANY, UNIT, memory=4).save("agent.safetensors")

    def run(command, target, *flags):
        name = f"--set=env.id={__name__}:{target.__name__}"
        result = cli(command, "agent.safetensors", "--sample", name, *flags)
        assert result.code == 0, result.err
        return result.out

    return run


def returns(play, target, *flags):
    return json.loads(play("eval", target, "--json", *flags))["returns"]


@pytest.mark.parametrize(("target", "agents"), [(JaxDice, 1), (Dice, 1), (DiceGame, 2)])
class TestWithRandomDynamicsAndSampledActions:
    @pytest.mark.slow
    def test_an_episode_depends_on_no_lane_and_no_batch(self, target, agents, play):
        together = returns(play, target, "--episodes=3", "--seed=5", "--set=env.count=2")
        alone = returns(play, target, "--episodes=1", "--seed=7")
        assert len(set(together)) == 3 * agents
        assert alone == approx(together[2 * agents :], abs=1e-3)

    @pytest.mark.slow
    def test_the_video_shows_the_scored_episodes(self, target, agents, play):
        for shown in (1, 2):
            scored = returns(play, target, "--episodes=3", "--video=a.gif", f"--shown={shown}")
            assert SHOWN[-1] == approx(scored[agents * (shown - 1)], abs=1e-3)

    def test_the_dataset_holds_the_scored_episodes(self, target, agents, play):
        flags = "--episodes=3", "--set=env.count=2"
        assert f"{3 * agents} episodes" in play("record", target, "--out=set", *flags)
        recorded = [episode.rewards.sum() for episode in minari.MinariDataset("set/data")]
        assert recorded == approx(returns(play, target, *flags), abs=1e-3)


@pytest.mark.parametrize(("limit", "steps"), [(None, 3), (2, 2)])
def test_a_lone_environment_takes_no_step_past_its_episodes(limit, steps):
    class Robot(Counter):
        def step(self, action):
            taken.append(self.count)
            return super().step(action)

    taken, settings = [], {"env.restore": False, "evaluation.max_steps": limit}
    canter.evaluate(restless_agent(ANY, UNIT, memory=4), Robot(), 2, settings=settings)
    assert taken == [*range(steps)] * 2
