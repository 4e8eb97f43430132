"""Self-play: opponents, their pool of snapshots, and ratings."""

import json

import jax
import numpy as np
import pytest
from by_hand import BEHAVIOUR
from games import Nim
from gymnasium import spaces
from helpers import (
    NIM,
    PENALTIES,
    assert_resumes_exactly,
    final_state,
    new_policy,
    rows,
    tiny,
)
from PIL import Image
from pytest import approx
from scripted_games import opened

import canter
from canter.envs.multiagent.base import TeamResult
from canter.selfplay.league import League, rating_change
from canter.selfplay.pool import SnapshotPool
from canter.selfplay.settings import SelfPlaySettings

SELF_PLAY = {"snapshot_every": 500, "swap_every": 200, "team_every": 256, "window": 3}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ppo", "dqn"])
def test_self_play_masters_both_seats_and_resumes_exactly(kind, cli, tmp_path):
    network = {"memory": 4, "sequence": 4} if kind == "ppo" else {}
    settings = tiny(kind, self_play=SELF_PLAY, checkpoint={"every": 7700}, network=network)
    settings["metrics"]["every"] = 1000
    agent = canter.train(NIM, steps=8000, out="run", settings=settings)
    for pile in (4, 5, 7, 8):
        assert agent.act({"observation": pile, "action_mask": [1, 1]})[0] == pile % 3
    assert_resumes_exactly(tmp_path / "run")
    ratings = [row["self_play/rating"] for row in rows(tmp_path / "run")]
    assert canter.load("run", best=True).provenance.rating == max(ratings) > 1200
    assert final_state(tmp_path / "run").keys() >= {
        "lanes.self_play.pool.policy.3.actor.head.logits.bias"
    }

    match = json.loads(cli("eval", "run", "--against=random", "--episodes=100", "--json").out)
    assert (match["wins"] + match["losses"], match["draws"], match["wins"] > 80) == (100, 0, True)
    assert [sum(record) for record in match["by_team"].values()] == [50, 50]
    assert "as team 1:" in cli("eval", "run", "--against=run", "--video=a.gif").out
    assert 4 <= Image.open("a.gif").n_frames <= 11


@pytest.mark.slow
def test_a_swap_of_opponents_compiles_nothing(caplog):
    def note(report):
        counts.append(caplog.text.count("Compiling "))

    counts, often = [], SELF_PLAY | {"swap_every": 16, "snapshot_every": 128, "team_every": 10**6}
    with jax.log_compiles():
        canter.train(
            NIM, steps=2500, settings=tiny(self_play=often, network={"hidden": [7]}), callback=note
        )
    assert 0 < counts[len(counts) // 2] == counts[-2]


@pytest.mark.slow
def test_two_behaviours_take_turns_and_keep_their_pools_through_a_resume(cli, tmp_path):
    settings = tiny(self_play=SELF_PLAY | {"rating_step": 4})
    canter.train(PENALTIES, steps=2500, out="run", settings=settings)
    folders = tmp_path / "run", tmp_path / "run/behaviours/keeper"
    before = [final_state(folder) for folder in folders]
    assert cli("resume", "run").code == 0
    for folder, state in zip(folders, before, strict=True):
        pool = [name for name in state if ".pool." in name]
        assert len(pool) > 20
        assert [final_state(folder)[name] for name in pool] == [state[name] for name in pool]
        assert rows(folder)[-1]["episode/return"] > 2
    assert cli("resume", "run", "--steps=3000").code == 0
    assert [rows(folder)[-1]["step"] >= 3000 for folder in folders] == [True, True]
    match = cli("eval", "run", "--behaviour=kicker", "--against=random", "--episodes=100", "--json")
    assert json.loads(match.out)["wins"] > 70  # At best 7 in 8.


class Table(Nim):
    """It lists a seat that stays empty, and charges the second player before its first move."""

    def __init__(self):
        super().__init__()
        self.possible_agents = [*Nim.possible_agents, "absent"]

    def observation_space(self, agent):
        return spaces.Discrete(2) if agent == "absent" else super().observation_space(agent)

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.agents, self._cumulative_rewards["player_1"] = self.agents[:2], -10

    def step(self, action):
        self._cumulative_rewards[self.agent_selection] = 0
        super().step(action)


@pytest.mark.slow
def test_nothing_waits_for_an_agent_that_never_plays_and_early_rewards_count(tmp_path):
    env = {"agents": {"player*": {"behaviour": "player"}}}
    canter.train(Table, steps=700, out=tmp_path, settings=tiny(self_play=SELF_PLAY, env=env))
    agent = canter.load(tmp_path, behaviour="player")
    score = canter.evaluate(agent, Table, 8, against="random", settings={"env": env})
    assert (agent.provenance.step >= 700, score.by_team[1]) == (True, (0, 0, 4))
    assert set(score.returns[4:]) <= {-9, -11}
    with pytest.raises(canter.UsageError, match="cannot change on resume"):
        canter.resume(tmp_path, settings={"env.agents": {"player*": {"behaviour": "other"}}})


def test_ratings_move_by_elos_rule_between_the_learner_and_its_opponent():
    assert rating_change(1600, 1200, 0.5, 11) == approx(5.5 - 10)
    with opened(Nim, is_contest=True) as scene:
        league = League(scene)
        scene.teams |= {0: {"agent"}, 1: {"agent"}}
        league.pools["agent"] = pool = SnapshotPool(SelfPlaySettings(latest_share=0, window=2), 0)
        pool.add_snapshot(new_policy(BEHAVIOUR))
        league.rate([TeamResult(0, 1), TeamResult(1, 0), TeamResult(0, 0, is_rated=False)])
        assert (pool.latest.rating, pool.snapshots[0].rating) == (1200.5, 1199.5)
        assert [league.count(6, every=10) for _ in range(4)] == [False, True, False, True]
        pool.opponents[1] = pool.latest
        league.rate([TeamResult(0, 1)])
        assert pool.latest.rating == 1200.5


def test_opponents_are_drawn_from_the_window_and_the_latest_by_their_shares():
    pool, drawn = SnapshotPool(SelfPlaySettings(latest_share=0.2, window=2, swap_every=10), 0), []
    for rating in range(4):
        pool.add_snapshot(new_policy(BEHAVIOUR))
        pool.latest.rating = rating + 1
    for _ in range(2000):
        drawn.append(pool.opponent(1).rating)
        pool.count_opposing(5)
    assert drawn[::2] == drawn[1::2]
    assert np.bincount(drawn) / len(drawn) == approx([0, 0, 0.4, 0.4, 0.2], abs=0.05)
