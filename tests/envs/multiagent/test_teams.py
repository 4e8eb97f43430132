"""PettingZoo's environments, self-play, and POCA."""

import json
from contextlib import closing
from pathlib import Path

import jax
import numpy as np
import pytest
from games import Nim, Penalties
from gymnasium import spaces
from helpers import WALK, assert_resumes_exactly, final_state, rows, tiny
from PIL import Image
from pytest import approx
from test_agent_table import BEHAVIOUR, Stage, new_policy

import canter
from canter.collect.multiagent.group_tracker import GroupTracker
from canter.core import groups
from canter.core.settings import merge
from canter.envs.factory import EnvFactory
from canter.envs.multiagent.base import TeamResult, arrival_dtype
from canter.envs.multiagent.opening import open_scene
from canter.envs.multiagent.outcome_rule import OutcomeRule
from canter.envs.settings import EnvSettings
from canter.selfplay.league import League, rating_change
from canter.selfplay.pool import SnapshotPool
from canter.selfplay.settings import SelfPlaySettings

GAMES = Path(__file__).parents[2] / "support/games.py"
NIM, PENALTIES = f"{GAMES}:Nim", f"{GAMES}:Penalties"
SACRIFICE = f"{GAMES.parents[1] / 'examples/sacrifice.py'}:Sacrifice"
SELF_PLAY = {"snapshot_every": 500, "swap_every": 200, "team_every": 256, "window": 3}
PAIR = {"agents": {"*": {"group": "pair"}}}


def opened(factory, is_contest=False, **settings):
    source = EnvFactory(EnvSettings(**{"count": 1} | settings), factory)
    return closing(open_scene(source, 0, is_contest=is_contest))


def as_entries(*entries):
    arrivals = np.zeros(len(entries), arrival_dtype(BEHAVIOUR))
    for arrival, entry in zip(arrivals, entries, strict=True):
        arrival["seen"]["observation"] = entry.pop("seen", 0)
        for name, value in ({"group": 1} | entry).items():
            arrival[name] = value
    return arrivals


@pytest.mark.parametrize("mask", ["observation", "info"])
def test_a_turn_based_game_pays_each_agent_at_its_next_entry(mask):
    with opened(lambda: Nim(mask), is_contest=True) as scene:
        ticks = [scene.receive()]
        while not ticks[-1].results:
            scene.answer({"agent": np.zeros((1, 1), "f")})
            ticks.append(scene.receive())
    *turns, last = (tick.arrivals["agent"] for tick in ticks)
    assert [turn["team"].tolist() for turn in turns] == [[n % 2] for n in range(len(turns))]
    assert turns[-1]["seen"]["action_mask"].tolist() == [[True, False]]
    winner = turns[-1]["team"][0]
    assert sorted(last[["done", "reward", "team"]].tolist()) == [
        (0, 0, 0),
        (1, -1, 1 - winner),
        (1, 1, winner),
    ]
    assert [tick.ended_games for tick in ticks] == [()] * len(turns) + [(0,)]
    assert set(ticks[-1].results) == {TeamResult(winner, 1), TeamResult(1 - winner, 0)}


def test_agents_are_cast_by_their_spaces_unless_they_are_mapped():
    def cast(is_contest=False, **agents):
        with opened(lambda: Penalties(late=True), is_contest, agents=agents) as scene:
            scene.receive()
            scene.answer({name: np.zeros((1, 1), "f") for name in scene.roles})
            scene.receive()
            return {k: (x.lanes, x.group_size) for k, x in scene.roles.items()}, scene.teams

    assert cast() == ({"kicker": (1, 0), "keeper": (2, 0)}, {0: {"kicker", "keeper"}})
    assert cast(True)[1] == {0: {"kicker"}, 1: {"keeper"}, 2: {"keeper"}}
    assert cast(True, **{"keeper*": {"team": "b", "group": 0, "behaviour": "goal"}}) == (
        {"kicker": (1, 0), "goal": (2, 2)},
        {0: {"kicker"}, 1: {"goal"}},
    )


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        (WALK, {"self_play": {}}, "self_play: it needs two teams.* single agent"),
        (
            NIM,
            {"self_play": {}, "env.agents": {"*": {"team": 1}}},
            "two teams, and games.py:Nim has one",
        ),
        (WALK, {"learner.kind": "poca"}, "poca needs groups of agents"),
        (NIM, {"learner.kind": "poca"}, "poca needs groups, and no two agents"),
        (
            PENALTIES,
            {"env.agents": {"*": {"behaviour": "all"}}},
            "kicker_0 and keeper_0 .* spaces differ",
        ),
        (NIM, {"env.agents": {"playr_0": {}}}, "no agent has this name.*'player_0'"),
        (NIM, {"env.agents": {"*": {"teem": 1}}}, "Did you mean 'team'"),
        (WALK, {"env.agents": {"*": {}}}, "env.agents: it is for PettingZoo"),
        (NIM, {"env.action_repeat": 2}, "env.action_repeat: Nim is played in turns"),
        (NIM, {"self_play.windw": 1}, "Did you mean 'self_play.window'"),
        ("pettingzoo:classic/conect_four-v3", {}, "Did you mean 'classic/connect_four-v3'"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(target, settings, message, tmp_path):
    with pytest.raises(canter.UsageError, match=message):
        canter.train(target, out=tmp_path / "run", settings=settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_each_behaviour_learns_and_is_found_by_its_name(cli):
    settings = tiny(env={"kwargs": {"late": True}}, evaluation={"every": 2000})
    settings["curriculum"] = {"parameters": {"wind": 3}}
    canter.train(PENALTIES, steps=4000, out="run", settings=settings)
    for name, least in (("kicker", 2.5), ("keeper", 2.3)):
        assert (
            json.loads(cli("eval", "run", "--behaviour", name, "--json").out)["mean_return"] > least
        )
    assert cli("export", "run", "--behaviour=kicker", "--out=k.onnx").code == 0
    assert "Give one of kicker, keeper" in cli("export", "run", "--out=k.onnx").err
    assert cli("train", "run/config.yaml", "--out=again").code == 0
    assert final_state(Path("again/behaviours/keeper")) == final_state(
        Path("run/behaviours/keeper")
    )
    assert "episodes restart" in cli("resume", "run", "--steps=4200").err
    assert canter.load("run", behaviour="kicker").provenance.step >= 4200
    canter.train(
        env := Penalties(),
        steps=1,
        settings=merge(settings, {"env": {"count": 1, "kwargs": {}}})
        | {"env": {}, "evaluation": {"every": 0}},
    )
    assert env.options[-1] == {"wind": 3}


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


def test_in_unity_a_result_waits_for_the_whole_group():
    outcome_rule = OutcomeRule()
    outcome_rule.results([as_entries({"agent": 1}, {"agent": 2})], ())
    assert outcome_rule.results([as_entries({"agent": 1, "done": True})], ()) == ()
    final = as_entries({"agent": 2, "done": True, "group_reward": -3}, {"agent": 1}, {"agent": 2})
    assert outcome_rule.results([final], ()) == (TeamResult(0, 0),)


def test_an_agent_that_leaves_is_credited_with_what_its_group_next_sees_and_earns():
    stage, group_tracker, done = Stage(), GroupTracker(new_policy(BEHAVIOUR), mates=2), []
    for entries in (
        [{"agent": 1, "seen": 10}, {"agent": 2, "seen": 20}, {"agent": 3, "seen": 30, "group": 2}],
        [{"agent": 1, "seen": 11, "done": True, "reward": -1, "group_reward": 2}],
        [{"agent": 3, "seen": 31, "group": 2, "reward": 50}],
        [{"agent": 2, "seen": 21, "reward": 4, "group_reward": 7}],
        [{"agent": 2, "seen": 22, "done": True}, {"agent": 1, "seen": 40}],
    ):
        arrivals = as_entries(*entries)
        moves, company = group_tracker.complete(
            stage.agent_table.hear(arrivals), arrivals, stage.agent_table
        )
        stage.side.act(stage.rng)
        group_tracker.note(stage.agent_table, stage.agent_table.asking)
        for move, own in zip(moves.after, company, strict=True):
            mates = [
                x["seen"]["observation"][x["present"]].ravel().tolist()
                for x in (own["before"], own["after"])
            ]
            earned = move["reward"] + move["group_reward"] + own["shared"]
            done.append((move["agent"], *mates, earned, own["has_left"], own["is_over"]))
    assert done == [
        (3, [], [], 50, False, False),
        (1, [20], [21], -1 + 7 + 4, True, False),
        (2, [10], [], 4 + 7 - 1, False, False),
        (2, [], [], 0, False, True),
    ]
    assert set(group_tracker.columns(company, "after")) == set(
        groups.group_columns(BEHAVIOUR, 0, 2)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sections", "is_solved"),
    [
        ("poca", {}, True),
        ("poca", {"network": {"memory": 8, "sequence": 4}, "env": {"frame_stack": 2}}, True),
        ("ppo", {}, False),
    ],
    ids=["poca", "poca with a past", "ppo"],
)
def test_only_poca_learns_to_give_itself_up(kind, sections, is_solved, tmp_path):
    settings = tiny(
        kind,
        env=PAIR | {"kwargs": {"length": 5}},
        learner={"learning_rate": 0.003, "entropy": 0.1},
        network={"attention": 16, "normalize": False},
        checkpoint={"every": 15_000},
    )
    agent = canter.train(SACRIFICE, steps=16_000, out=tmp_path, settings=merge(settings, sections))
    success = canter.evaluate(agent, tmp_path / "config.yaml", 100).success_rate
    assert success > 0.9 if is_solved else success < 0.5
    if kind == "poca":
        assert (
            rows(tmp_path)[-1]["critic/baseline_loss"] < rows(tmp_path)[2]["critic/baseline_loss"]
        )
        assert_resumes_exactly(tmp_path)
