"""Each instance of a PettingZoo game is the user's, and none gets a forbidden action."""

import itertools

import numpy as np
import pytest
from games import Nim
from gymnasium.utils import EzPickle
from helpers import assert_resumes_exactly, rows, tiny
from pettingzoo import ParallelEnv
from scripted_games import Plain, Race, opened, play, untrained

import canter
from canter.envs.multiagent.base import NOT_REPEATED


class Counter(Plain, ParallelEnv):
    """An episode is 20 moves, each of which pays `wage`."""

    possible_agents, wage = ["a"], 1

    def __init__(self, config=None):
        self.board, self.wage = {}, (config or {}).pop("wage", 1)

    def reset(self, seed=None, options=None):
        self.agents, self.board["moves"] = ["a"], 0
        return {"a": [0]}, {}

    def step(self, actions):
        self.board["moves"] += 1
        self.agents = ["a"] * (self.board["moves"] < 20)
        return {"a": [self.board["moves"]]}, {"a": self.wage}, {}, {}, {}


class Sharing(Counter):
    board = {}

    def __init__(self):
        pass


class Rebuilt(Counter, EzPickle):
    def __init__(self):
        Counter.__init__(self)
        EzPickle.__init__(self)


class Forgetful(Counter):
    def __deepcopy__(self, memo):
        return Forgetful()


def test_each_copy_gets_its_own_arguments(caplog):
    with opened(Counter, count=3, kwargs={"config": {"wage": 50}}) as scene:
        assert play(scene, 2)[1].entries["agent"]["reward"].tolist() == [50, 50, 50]
    assert "one instance" not in caplog.text


@pytest.mark.parametrize(("kind", "count"), [(Counter, 3), (Rebuilt, 1), (Forgetful, 1)])
def test_an_object_is_copied_only_if_its_copies_keep_its_changes(kind, count, caplog):
    env = kind()
    env.wage = 7
    with opened(env, count=3) as scene:
        assert play(scene, 2)[1].entries["agent"]["reward"].tolist() == [7] * count
    assert caplog.text.count("one instance is used") == (count == 1)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 4])
def test_games_that_share_state_train_and_evaluate_on_one_instance(count, tmp_path, caplog):
    sections = {"env": {"count": count}, "learner": {"rollout": 128 // count}}
    settings = tiny(evaluation={"every": 128}, checkpoint={"every": 256}, **sections)
    canter.train(Sharing, steps=384, out=tmp_path, settings=settings)
    assert caplog.text.count("share state") == 1
    assert {row[x] for row in rows(tmp_path) for x in ("episode/return", "eval/mean_return")} == {
        20
    }
    assert rows(tmp_path)[-1]["episodes"] == 384 // 20
    assert_resumes_exactly(tmp_path, Sharing)


class Strict(Race):
    """From its step number `since` on, and never at a reset, it allows `late` only one action."""

    def __init__(self, since=1):
        super().__init__(leaves=False)
        self.since, self.steps = since, 0

    def reset(self, seed=None, options=None):
        self.allowed, self.rng = None, np.random.default_rng(seed)
        return super().reset()

    def step(self, actions):
        assert self.allowed in (None, actions["late"]), "a forbidden action"
        self.steps += 1
        self.allowed = self.rng.integers(2) if self.steps >= self.since else None
        infos = {} if self.allowed is None else {"late": {"action_mask": np.eye(2)[self.allowed]}}
        return *super().step(actions)[:4], infos


@pytest.mark.slow
@pytest.mark.parametrize(("since", "is_found"), [(1, True), (20, True), (70, False)])
def test_a_late_mask_is_obeyed_by_an_agent_without_masks_and_by_random_play(since, is_found):
    with opened(lambda: Strict(since)) as scene:
        assert scene.behaviours["agent"].env_info.behaviour.masked == is_found
    assert canter.evaluate(untrained(Race), lambda: Strict(since), 30).mean_return == 3
    match = canter.evaluate(untrained(Race), lambda: Strict(since), 60, against="random")
    assert match.episodes == 60


def test_an_agent_with_masks_plays_a_game_without():
    assert canter.evaluate(untrained(Strict), Race, 1).returns == [6, 3]


@pytest.mark.slow
def test_a_mask_that_first_comes_in_training_is_obeyed(caplog):
    agent = canter.train(lambda: Strict(70), steps=1024, settings=tiny())
    assert (agent.provenance.step, caplog.text.count("has begun to give action masks")) == (1024, 1)


def test_a_resume_replays_no_action_that_the_game_now_forbids():
    class Unseeded(Nim):
        def reset(self, seed=None, options=None):
            super().reset(seed)
            self.pile = next(piles)
            self.tell()

    piles = itertools.repeat(11)
    with opened(Unseeded) as scene:
        scene.receive()
        for _ in range(3):
            scene.answer({"agent": np.ones((1, 1), "f")})
            scene.receive()
        tensors, piles = scene.bookmark()(), itertools.repeat(3)
        assert scene.restore(tensors, replays=True) == NOT_REPEATED
