"""Masks under other names, beneath wrappers, in a game's methods, and late in training."""

from contextlib import closing

import gymnasium
import habit_tasks
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FlattenObservation, vector
from habit_tasks import Turnstile
from helpers import collect, new_policy, opened, tiny
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper, aec_to_parallel, parallel_to_aec

import canter
from canter.collect.acting_policy import ActingPolicy
from canter.core.errors import UsageError
from canter.core.trees import updated
from canter.envs.factory import EnvFactory
from canter.envs.multiagent.opening import open_scene
from canter.envs.settings import EnvSettings
from canter.evaluation.play import play_episodes
from canter.evaluation.runners import episode_runner

PLACE = spaces.Box(-99, 99, (1,))
WITH_MASK = spaces.Dict(place=PLACE, action_mask=spaces.MultiBinary(5))


@pytest.fixture(autouse=True)
def nothing_forbidden_is_taken():
    habit_tasks.FORBIDDEN.clear()
    yield
    assert not habit_tasks.FORBIDDEN


class Plural(Turnstile):
    def show(self):
        return np.float32([self.age]), {"action_masks": self.flags()}

    def flags(self):
        return np.int8(np.ones(5) if self.mask is None else self.mask)


class Observed(Plural):
    observation_space = WITH_MASK

    def show(self):
        return {"place": np.float32([self.age]), "action_mask": self.flags()}, {}


def lanes(make):
    return SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (Plural, {}),
        (lambda: lanes(Plural), {}),
        (Observed, {"wrappers": ["FlattenObservation"], "action_repeat": 2}),
        (lambda: lanes(lambda: FlattenObservation(Observed())), {}),
        (lambda: vector.FlattenObservation(SyncVectorEnv([Observed] * 2)), {}),
    ],
)
def test_a_mask_in_the_plural_or_beneath_a_wrapper_is_obeyed(make, settings):
    with opened(make, **settings) as envs:
        assert envs.env_info.behaviour.masked
        collect(envs, 20)
    with opened(make, masks="reset", **settings) as envs:
        assert not envs.env_info.behaviour.masked


class Dial(ParallelEnv):
    """Each agent has one allowed choice, which depends on the agent and the step."""

    metadata, possible_agents, render_mode = {}, ["a", "b"], None

    def observation_space(self, agent):
        return PLACE

    def action_space(self, agent):
        return spaces.Discrete(5)

    def flags(self, agent):
        return np.arange(5) == (self.age + 2 * (agent == "b")) % 5

    def each(self, function):
        return {agent: function(agent) for agent in self.possible_agents}

    def show(self):
        return self.each(lambda _: np.zeros(1, np.float32)), self.each(lambda _: {})

    def reset(self, seed=None, options=None):
        self.agents, self.age = list(self.possible_agents), 0
        return self.show()

    def step(self, actions):
        habit_tasks.FORBIDDEN.extend(k for k, x in actions.items() if not self.flags(k)[x])
        self.age += 1
        self.agents = self.agents if self.age < 3 else []
        (seen, infos), ended = self.show(), self.each(lambda _: not self.agents)
        return seen, self.each(lambda _: 0.0), ended, self.each(lambda _: False), infos


class ByDict(Dial):
    def action_masks(self):
        return self.each(self.flags)


class ByAgent(Dial):
    action_mask = Dial.flags


class ByRows(Dial):
    def show(self):
        self.action_masks = np.array([self.flags(agent) for agent in self.possible_agents])
        return super().show()


class ByInfo(Dial):
    def show(self):
        return super().show()[0], self.each(lambda x: {"action_masks": self.flags(x)})


class ByObservation(Dial):
    def observation_space(self, agent):
        return WITH_MASK

    def show(self):
        seen, infos = super().show()
        return self.each(lambda x: {"place": seen[x], "action_mask": self.flags(x)}), infos


class Bare(BaseParallelWrapper):
    def observation_space(self, agent):
        return PLACE

    def reset(self, seed=None, options=None):
        return self.bare(*self.env.reset(seed=seed))

    def step(self, actions):
        return self.bare(*self.env.step(actions))

    def bare(self, seen, *rest):
        return {agent: x["place"] for agent, x in seen.items()}, *rest


class BareTurns(BaseWrapper):
    observation_space = Bare.observation_space

    def observe(self, agent):
        return self.env.observe(agent)["place"]


class OfMover(BaseWrapper):
    def action_mask(self):
        return self.unwrapped.flags(self.agent_selection)


def scene_of(make, **settings):
    return closing(open_scene(EnvFactory(EnvSettings(count=2, **settings), make), 0))


@pytest.mark.parametrize(
    "make",
    [
        *(ByDict, ByAgent, ByRows, ByInfo),
        lambda: parallel_to_aec(ByAgent()),
        lambda: OfMover(parallel_to_aec(Dial())),
        lambda: Bare(ByObservation()),
        lambda: BareTurns(parallel_to_aec(ByObservation())),
    ],
)
def test_a_games_masks_are_found_wherever_it_keeps_them(make):
    with scene_of(make) as scene:
        assert scene.behaviours["agent"].env_info.behaviour.masked
        for _ in range(8):
            entries = scene.receive().entries["agent"]
            masks = entries["seen"]["action_mask"][~entries["done"]]
            assert (masks.sum(1) == 1).all()
            scene.answer({"agent": np.float32(masks.argmax(1, keepdims=True))})
    with scene_of(make, masks="reset", check_instances=False) as scene:
        assert not scene.behaviours["agent"].env_info.behaviour.masked


def test_a_mask_of_the_mover_alone_is_refused_when_all_agents_act_at_once():
    with pytest.raises(UsageError, match="let the method take the agent"):
        scene_of(lambda: aec_to_parallel(OfMover(parallel_to_aec(Dial()))))


class Late(gymnasium.Env):
    """From an instance's 40th step on, choice 0 is forbidden. Its first episodes pay the most."""

    observation_space, action_space, steps = PLACE, spaces.Discrete(5), 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), self.info()

    def step(self, action):
        if self.info() and not self.info()["action_mask"][action]:
            habit_tasks.FORBIDDEN.append(action)
        self.steps += 1
        return np.zeros(1, np.float32), -float(self.steps), True, False, self.info()

    def info(self):
        return {"action_mask": np.arange(5) > 0} if self.steps >= 40 else {}


def test_in_evaluation_the_agent_itself_chooses_under_a_late_mask():
    taken = []

    class Watched(Late):
        steps = 39

        def step(self, action):
            taken.append(int(action))
            return super().step(action)

        def info(self):
            return {"action_mask": np.arange(5) < 4} if self.steps >= 40 else {}

    with opened(Watched, restore=False) as envs:
        policy = new_policy(envs.env_info.behaviour)
    scores = policy.actor.head.logits
    scores = updated(scores, weight=0 * scores.weight, bias=np.float32([0, 1, 2, 3, 4]))
    head = updated(policy.actor.head, logits=scores)
    acting_policy = ActingPolicy(
        updated(policy, actor=updated(policy.actor, head=head)), deterministic=True
    )
    with opened(Watched, restore=False) as envs:
        for _ in range(2):
            play_episodes(episode_runner(envs), acting_policy, 1, seed=0, max_steps=1)
    assert (taken[0], taken[-1]) == (4, 3)


@pytest.mark.slow
def test_after_a_late_mask_every_agent_of_the_run_and_its_export_need_one(tmp_path, caplog):
    settings = tiny(env={"restore": False}, evaluation={"every": 128, "episodes": 2})
    agent = canter.train(Late, steps=384, out=tmp_path / "run", settings=settings)
    assert not agent.behaviour.masked
    assert caplog.text.count("has begun to give action masks") == 1
    for choice in ("best", "latest"):
        with pytest.raises(UsageError, match="mask="):
            canter.load(tmp_path / "run", **{choice: True}).act([0])
    agent.export(tmp_path / "late.onnx")
    model = onnxruntime.InferenceSession(tmp_path / "late.onnx")
    inputs = {"observation": np.zeros((5, 1), "f"), "action_mask": np.eye(5, dtype="f")}
    assert model.run(None, inputs)[0].tolist() == list(range(5))
