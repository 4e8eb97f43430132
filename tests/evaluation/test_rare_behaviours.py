"""A behaviour that takes part in only some of a PettingZoo environment's games."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import rows, tiny
from pettingzoo import ParallelEnv
from PIL import Image

import canter


class Visits(ParallelEnv):
    """A game of one step. A guest joins every fifth seed, and is paid that seed's last digit."""

    metadata = {"name": "visits", "render_modes": ["rgb_array"]}
    possible_agents = ["host", "guest"]
    render_mode = None

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1 + (agent == "guest"),))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.seed = seed or 0
        self.agents = self.possible_agents[: 1 + (self.seed % 5 == 4)]
        return self._seen(), {agent: {} for agent in self.agents}

    def step(self, actions):
        seen, self.agents = self._seen(), []
        each = (self.seed % 10, True, False, {})
        return seen, *(dict.fromkeys(seen, value) for value in each)

    def render(self):
        return np.full((4, 4, 3), 20 * (self.seed % 10), np.uint8)

    def _seen(self):
        return {x: np.zeros(self.observation_space(x).shape, "f") for x in self.agents}


def train(out):
    settings = tiny(evaluation={"every": 128, "episodes": 1})
    canter.train(Visits, steps=128, out=out, settings=settings)
    (guest,) = (out / "behaviours").iterdir()
    return guest


def test_only_its_own_games_are_scored_and_filmed(tmp_path):
    guest = train(tmp_path / "run")
    assert rows(guest)[-1]["eval/mean_return"] in (4, 9)
    video = tmp_path / "clip.gif"
    score = canter.evaluate(canter.load(guest), Visits, episodes=3, video=video)
    assert (score.episodes, score.returns) == (3, [4, 9, 4])
    with Image.open(video) as clip:
        assert clip.convert("RGB").getpixel((0, 0))[0] == pytest.approx(80, abs=8)


def test_one_too_rare_to_score_does_not_end_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("canter.evaluation.multiagent._MOST_EMPTY_GAMES", 1)
    monkeypatch.setattr("canter.training.hooks.evaluation.episode_seed", lambda *_: 0)
    guest = train(tmp_path)
    assert "too rarely to be evaluated" in capsys.readouterr().err
    assert "eval/mean_return" in rows(tmp_path)[-1]
    assert rows(guest)[-1]["step"] == 128 and "eval/mean_return" not in rows(guest)[-1]
