"""Scoring, recording and filming in environments with several agents."""

import json

import episode_script
import minari
import numpy as np
import pytest
from episode_script import BREAKS, LENGTH, Life, ScriptedParallel, ScriptedTurns
from games import Nim, Penalties
from helpers import final_state, restless_agent, rows, tiny
from PIL import Image
from players import base_port, build_player

import canter


@pytest.fixture(scope="module")
def agent():
    return restless_agent(episode_script.OBSERVATIONS, episode_script.ACTIONS)


def scripted_returns(games):
    """`[game, agent]`. An episode that breaks has had one sound step."""
    rngs = map(np.random.default_rng, range(games))
    return np.array([[1 if Life(x).ending == BREAKS else LENGTH for _ in "ab"] for x in rngs])


@pytest.mark.parametrize("game", [ScriptedParallel, ScriptedTurns])
def test_a_score_counts_games_and_keeps_an_episodes_return_up_to_its_fault(game, agent):
    score, expected = canter.evaluate(agent, game, 8), scripted_returns(8)
    assert (score.episodes, score.returns) == (8, expected.ravel().tolist())
    assert 0 < score.faults == (expected == 1).any(1).sum() < (expected == 1).sum()


def test_a_match_reports_faults_and_keeps_those_episodes_returns(agent):
    score = canter.evaluate(agent, ScriptedParallel, 8, against="random")
    expected = scripted_returns(8)[np.arange(8), np.arange(8) // 4]
    assert (score.returns, score.faults) == (expected.tolist(), (expected == 1).sum())
    assert 0 < score.faults < 8 == score.wins + score.draws + score.losses


def test_a_fault_in_the_first_observation_is_counted_too(agent):
    class Blind(ScriptedParallel):
        def reset(self, seed=None, options=None):
            return dict.fromkeys(super().reset(seed)[0], np.full(3, np.nan)), {}

    for against in (None, "random"):
        score = canter.evaluate(agent, Blind, 2, against=against)
        assert (score.faults, set(score.returns)) == (2, {0})


def test_each_agent_of_a_turn_based_game_is_cut_after_its_own_decisions(agent):
    score = canter.evaluate(agent, ScriptedTurns, 1, seed=1, settings={"evaluation.max_steps": 3})
    assert (score.returns, score.cut) == ([3, 3], 1)


@pytest.mark.slow
def test_one_behaviour_is_recorded_while_the_others_play_along(cli):
    settings = tiny(env={"kwargs": {"late": True}})
    canter.train(f"games:{Penalties.__name__}", steps=128, out="run", settings=settings)
    assert "Give one of kicker, keeper" in cli("record", "run", "--out=set").err
    flags = "run", "--behaviour=keeper", "--episodes=3"
    assert "6 episodes" in cli("record", *flags, "--out=set").out
    assert "over 6 episodes in 3 games" in cli("eval", *flags).out
    episodes = list(minari.MinariDataset("set/data"))
    assert [(len(x.actions), x.truncations[-1]) for x in episodes] == [(3, True), (2, True)] * 3
    scored = json.loads(cli("eval", *flags, "--json").out)["returns"]
    assert [episode.rewards.sum() for episode in episodes] == scored


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: Nim, Nim], ids=["factory", "object"])
def test_evaluations_are_filmed_during_training_and_change_nothing_else(make, tmp_path):
    def train(video):
        settings = tiny(evaluation={"every": 128, "video": video})
        canter.train(make(), steps=256, out=(run := tmp_path / str(video)), settings=settings)
        return final_state(run), [row.get("eval/mean_return") for row in rows(run)]

    assert train("gif") == train(False)
    lengths = [Image.open(file).n_frames for file in (tmp_path / "gif/videos").iterdir()]
    assert [4 <= length <= 11 for length in lengths] == [True, True]


def test_a_scene_that_gives_no_pictures_is_refused_at_the_start(agent, tmp_path):
    player, settings = build_player(tmp_path), tiny(evaluation={"every": 128, "video": "gif"})
    for target, problem in [(player, "Unity hands over no pictures"), (Penalties, "no picture")]:
        with pytest.raises(canter.UsageError, match=f"evaluation.video: .*{problem}"):
            canter.train(target, out=tmp_path / "run", settings=settings)
        with pytest.raises(canter.UsageError, match=problem):
            canter.evaluate(agent, target, video=tmp_path / "a.gif")
    assert [path.name for path in tmp_path.iterdir()] == [player.name]


@pytest.mark.slow
def test_unity_counts_agents_episodes_in_scores_and_datasets(cli, tmp_path):
    player = build_player(tmp_path, "--scene=script")
    settings = tiny(env={"count": 1, "kwargs": {"port": base_port()}})
    canter.train(player, steps=32, out="run", settings=settings)
    for limit, returns in [(9, {1, LENGTH}), (3, {1, 3})]:
        flags = "run", "--episodes=11", f"--set=evaluation.max_steps={limit}"
        score = json.loads(cli("eval", *flags, "--json").out)
        assert (len(score["returns"]), set(score["returns"])) == (11, returns)
        assert score["faults"] == score["returns"].count(1)
        assert score.get("cut", 0) == score["returns"].count(3)
    assert cli("record", *flags, "--out=set").code == 0
    assert [x.rewards.sum() for x in minari.MinariDataset("set/data")] == score["returns"]
