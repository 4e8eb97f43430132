"""What PettingZoo games hand over: arrays that they reuse, late rewards, and endless episodes."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_resumes_exactly, rows, tiny
from pettingzoo import ParallelEnv
from PIL import Image
from scripted_games import Plain, Race, Turns, opened, play, untrained

import canter
from canter.envs.multiagent.base import TeamResult
from canter.envs.starts.samplers import Sampler


class Reuser(Plain, ParallelEnv):
    """All instances write into one observation, mask and info, which say which seed is in play."""

    possible_agents, seen = ["a"], {"place": (np.zeros(1, np.float32),)}
    info = {"action_mask": np.ones(2, bool)}

    def observation_space(self, agent):
        return spaces.Dict(place=spaces.Tuple([spaces.Box(-99, 99, (1,))]))

    def reset(self, seed=None, options=None):
        self.agents, self.seed = ["a"], seed
        return self.show(seed, False), {"a": self.info}

    def show(self, value, is_over):
        self.seen["place"][0][:], self.info["action_mask"][:] = value, (True, is_over)
        self.info["is_success"] = is_over
        return {"a": self.seen}

    def step(self, actions):
        self.agents = []
        return self.show(50 + self.seed, True), {"a": 1}, {}, {"a": True}, {"a": self.info}


def test_arrays_are_read_before_any_copy_of_the_game_moves_on():
    with opened(Reuser, count=2) as scene:
        arrivals = play(scene, 2)[1].entries["agent"]
    assert arrivals["seen"]["observation.place.0"].ravel().tolist() == [50, 2, 51, 3]
    assert arrivals["seen"]["action_mask"][:, 1].tolist() == [True, False, True, False]
    assert arrivals["success"].tolist() == [1, -1, 1, -1]


def test_a_turn_based_game_may_show_all_agents_one_buffer():
    with opened(Turns) as scene:
        arrivals = play(scene, 5)[4].entries["agent"]
    assert arrivals["seen"]["observation"].ravel().tolist() == [1, 14, 0]


@pytest.mark.parametrize(
    "game",
    [
        lambda: Race(),
        lambda: Race(stays_listed=True),
        *(lambda x=x: Turns(x) for x in ("cleared", "stale", "cumulative", "abrupt")),
    ],
)
def test_a_reward_after_an_agent_has_left_counts_in_its_score_and_wins_the_game(game):
    agent = untrained(game)
    assert canter.evaluate(agent, game, 2).returns == [6, 3, 6, 3]
    match = canter.evaluate(agent, game, 2, against="random")
    assert (match.by_team, match.returns) == ({0: (1, 0, 0), 1: (0, 0, 1)}, [6, 3])


def test_late_rewards_can_be_left_out_as_stored_runs_did():
    with opened(Race, is_contest=True, late_rewards=False) as scene:
        ticks = play(scene, 4)
    assert ticks[1].entries["agent"][["done", "reward"]].tolist() == [(True, 1), (False, 1)]
    assert ticks[3].results == (TeamResult(0, 0), TeamResult(1, 1))


def test_under_poca_an_agent_ends_at_once_and_its_late_reward_goes_to_its_group():
    with opened(Race, agents={"*": {"group": "all"}}) as scene:
        scene.pooled.add("agent")
        ticks = [x.entries["agent"][["agent", "done", "reward"]].tolist() for x in play(scene, 4)]
    assert (sorted(ticks[1]), ticks[3][0]) == ([(0, True, 1), (1, False, 1)], (1, True, 6))


class Spawner(Plain, ParallelEnv):
    """Each agent acts once, and is paid a step after it has left. Names repeat every `names`."""

    possible_agents = ()

    def __init__(self, names):
        self.names = names

    def reset(self, seed=None, options=None):
        self.agents, self.age = [0], 0
        return {0: [0]}, {}

    def step(self, actions):
        self.age += 1
        self.agents, paid = [self.age % self.names], {(self.age - 2) % self.names: 7}
        return {self.agents[0]: [0]}, paid if self.age > 1 else {}, {}, {}, {}


@pytest.mark.parametrize(("names", "count"), [(2, 39), (1000, 8)])
def test_in_an_endless_game_agents_end_when_they_return_or_many_others_have_left(names, count):
    with opened(lambda: Spawner(names)) as scene:
        arrivals = np.concatenate([tick.entries["agent"] for tick in play(scene, 41)])
    assert arrivals["reward"][arrivals["done"]].tolist() == [7] * count


class Bet(Race):
    """The bonus is paid only if `early` chose 1 before it left."""

    def step(self, actions):
        self.bonus = 5.0 * actions["early"] if "early" in actions else self.bonus
        return super().step(actions)


@pytest.mark.slow
def test_a_late_reward_is_learned_logged_and_resumed_exactly(tmp_path):
    agent = canter.train(Bet, steps=2200, out=tmp_path, settings=tiny(checkpoint={"every": 1900}))
    assert agent.act([0])[0] == 1
    assert 4.2 < rows(tmp_path)[-2]["episode/return"] < 4.6  # At best the mean of 6 and 3.
    assert_resumes_exactly(tmp_path, Bet)


@pytest.mark.parametrize(
    ("game", "returns"),
    [
        (lambda: Race(None, leaves=False), [10, 10]),
        (lambda: Race(None), [6, 10]),
        (lambda: Turns(length=None), [6, 10]),
    ],
)
def test_an_endless_game_is_cut_and_restarted(game, returns):
    agent, settings = untrained(game), {"evaluation.max_steps": 10}
    score = canter.evaluate(agent, game, 3, settings=settings)
    assert (score.returns, score.cut) == (returns * 3, 3)
    match = canter.evaluate(agent, game, 2, settings=settings, against="random")
    assert (match.returns, match.draws, match.cut) == (returns, 2, 2)


def test_an_agent_that_never_gets_another_turn_is_given_up():
    class Benched(Turns):
        def step(self, action):
            self._cumulative_rewards["late"], self.agent_selection = 1, "late"

    score = canter.evaluate(untrained(Benched), Benched, 1, settings={"evaluation.max_steps": 5})
    assert (score.returns, score.cut) == ([0, 6], 1)


def test_a_film_of_an_endless_game_ends_at_the_limit(tmp_path):
    settings = {"evaluation.max_steps": 6, "env.kwargs": {"length": None}}
    canter.evaluate(untrained(Race), Race, 4, settings=settings, video=tmp_path / "a.gif")
    assert Image.open(tmp_path / "a.gif").n_frames == 6


def test_a_nan_is_counted_as_a_fault_in_a_match_and_moves_no_rating():
    match = canter.evaluate(untrained(Race), lambda: Race(bonus=np.nan), 2, against="random")
    assert (match.faults, match.draws) == (1, 2)
    with opened(lambda: Race(bonus=np.inf), is_contest=True) as scene:
        assert [result.is_rated for result in play(scene, 4)[3].results] == [False, False]


@pytest.mark.parametrize(("seeding", "correlation"), [("separate", 0), ("episode", 1)])
def test_parameters_are_drawn_apart_from_the_games_own_numbers(seeding, correlation):
    class Windy(Race):
        def reset(self, seed=None, options=None):
            if options:
                drawn.append((options.pop("wind"), np.random.default_rng(seed).normal()))
            return super().reset()

    drawn = []
    with opened(lambda: Windy(1), parameter_seed=seeding) as scene:
        scene.set_parameter("wind", Sampler(gaussian=(0, 1)), 0)
        play(scene, 400)
        assert b"wind" in scene.bookmark()()["notes"].tobytes()
    assert np.corrcoef(np.transpose(drawn))[0, 1] == pytest.approx(correlation, abs=0.25)
