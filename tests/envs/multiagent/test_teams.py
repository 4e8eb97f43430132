"""PettingZoo's environments: turns, the agents' behaviours and teams, and a game's outcome."""

import json
from pathlib import Path

import numpy as np
import pytest
from by_hand import as_entries
from games import Nim, Penalties
from helpers import (
    NIM,
    PENALTIES,
    WALK,
    final_state,
    tiny,
)
from scripted_games import opened

import canter
from canter.core.settings import merge
from canter.envs.multiagent.base import TeamResult
from canter.envs.multiagent.outcome_rule import OutcomeRule


@pytest.mark.parametrize("mask", ["observation", "info"])
def test_a_turn_based_game_pays_each_agent_at_its_next_entry(mask):
    with opened(lambda: Nim(mask), is_contest=True) as scene:
        ticks = [scene.receive()]
        while not ticks[-1].results:
            scene.answer({"agent": np.zeros((1, 1), "f")})
            ticks.append(scene.receive())
    *turns, last = (tick.entries["agent"] for tick in ticks)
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
            scene.answer({name: np.zeros((1, 1), "f") for name in scene.behaviours})
            scene.receive()
            return {k: (x.lanes, x.group_size) for k, x in scene.behaviours.items()}, scene.teams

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


def test_in_unity_a_result_waits_for_the_whole_group():
    outcome_rule = OutcomeRule()
    outcome_rule.results([as_entries({"agent": 1}, {"agent": 2})], ())
    assert outcome_rule.results([as_entries({"agent": 1, "done": True})], ()) == ()
    final = as_entries({"agent": 2, "done": True, "group_reward": -3}, {"agent": 1}, {"agent": 2})
    assert outcome_rule.results([final], ()) == (TeamResult(0, 0),)
