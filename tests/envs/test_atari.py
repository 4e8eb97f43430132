"""An Atari game's id alone gives the standard preprocessing, and the game's own scores."""

import sys

import ale_py
import gymnasium
import numpy as np
import pytest
from helpers import opened, rows, tiny
from PIL import Image

import canter
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.training.executors.sequential import SequentialExecutor

INVADERS = "ALE/SpaceInvaders-v5"


def env_settings(**env):
    layers = SettingLayers()
    layers.add({"env": env}, "")
    return resolve(layers).env


@pytest.mark.parametrize("name", [INVADERS, f"ale_py:{INVADERS}", "ALE/Pong", "PongNoFrameskip-v4"])
def test_every_form_of_id_is_preprocessed(name):
    settings = env_settings(id=name)
    assert (settings.backend, settings.frame_stack, settings.atari.size) == ("ale", 4, 84)


@pytest.mark.parametrize(
    "own",
    [
        {"backend": "gymnasium"},
        {"wrappers": ["GrayscaleObservation"]},
        {"kwargs": {"obs_type": "ram"}},
        {"id": "CartPole-v1"},
    ],
    ids=str,
)
def test_a_users_own_preprocessing_is_left_alone(own):
    settings = env_settings(**{"id": INVADERS} | own)
    assert (settings.backend, settings.frame_stack, settings.atari) == ("gymnasium", 1, None)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"kwargs": {"mode": 1}}, "env.kwargs.mode: the ale backend .* env.backend to gymnasium"),
        ({"kwargs": {"repeat_action_probability": 2}}, "env.kwargs.repeat_action_probability: "),
        ({"kwargs": {"max_num_frames_per_episode": None}}, "per_episode: should be a whole number"),
        ({"kwargs": {"num_threads": -1}}, "env.kwargs.num_threads: "),
        ({"atari": {"size": 8}}, "env.atari.size: "),
        ({"atari": {"size": 64}, "backend": "gymnasium"}, "env.atari: only the ale backend"),
        ({"atari": {"size": 64}, "wrappers": ["GrayscaleObservation"]}, "env.atari: only the ale"),
        ({"atari": {"size": 64}, "id": "CartPole-v1"}, "env.atari: only the ale backend"),
        ({"action_repeat": 2}, "env.action_repeat: Canter cannot apply"),
        ({"workers": 2}, "env.workers: .* ale-py's threads"),
        ({"id": "CartPole-v1", "backend": "ale"}, "env.backend: ale runs Atari games"),
    ],
)
def test_what_the_backend_cannot_do_is_refused(env, message):
    with pytest.raises(canter.UsageError, match=message):
        canter.train(env.pop("id", INVADERS), settings={"env": env})


def test_the_first_lines_say_when_the_preprocessing_is_off(capsys, monkeypatch):
    def stop(*_):
        raise canter.RunError("announced")

    monkeypatch.setattr(SequentialExecutor, "step", stop)
    env = {"count": 1, "kwargs": {"obs_type": "ram"}, "check_instances": False}
    with pytest.raises(canter.RunError, match="announced"):
        canter.train(INVADERS, settings=tiny(env=env))
    assert "Atari: the standard preprocessing is off" in capsys.readouterr().err


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    monkeypatch.delitem(gymnasium.registry, INVADERS)
    with pytest.raises(canter.UsageError, match=r'pip install "canter\[atari\]"'):
        canter.train(INVADERS)


def play(envs, choices):
    """The step buffer's records after each of `choices`, in one lane, until the game ends."""
    envs.reset(7)
    history = []
    for choice in choices:
        envs.records["action"] = choice
        envs.step()
        history.append(envs.records[0].copy())
        if history[-1]["last"]:
            break
    return np.array(history)


def test_a_game_lasts_all_its_lives_and_only_the_learners_reward_is_clipped():
    choices = np.random.default_rng(0).integers(6, size=3000)
    with opened(INVADERS, count=1, backend="ale", atari={"fire": False}) as envs:
        history = play(envs, choices)
    plain = ale_py.AtariVectorEnv(
        "space_invaders",
        num_envs=1,
        repeat_action_probability=0.25,
        reward_clipping=False,
        use_fire_reset=False,
    )
    plain.reset(seed=7)
    steps = [plain.step(choice[None]) for choice in choices[: len(history)]]
    rewards = np.ravel([step[1] for step in steps])
    assert steps[-1][2] and steps[-1][4]["lives"] == 0 and rewards.max() > 1
    assert (history["own_reward"] == rewards).all()
    assert (history["reward"] == np.sign(rewards)).all()
    assert (history["outcome"]["observation"] == [step[0][0, -1] for step in steps]).all()


@pytest.mark.parametrize("fire", [True, False])
def test_an_agent_that_never_serves_still_loses_all_its_lives(fire):
    settings = {"backend": "ale", "atari": {"fire": fire}, "max_steps": 400}
    with opened("ALE/Breakout-v5", count=1, **settings) as envs:
        assert envs.env_info.own_limit == 27_000
        history = play(envs, [3] * 1000)
    assert (history[-1]["terminal"], len(history) == 400) == (fire, not fire)


@pytest.mark.slow
def test_an_agent_keeps_its_preprocessing(tmp_path, caplog):
    caplog.set_level("INFO", "canter")
    env = {"count": 2, "max_steps": 150, "atari": {"size": 42, "frame_skip": 6}}
    canter.train(INVADERS, steps=384, out=tmp_path, settings=tiny("pqn", env=env))
    assert "grey 42x42 screens, a decision every 6 frames" in caplog.text
    assert "25% sticky actions" in caplog.text and "Wrappers change" not in caplog.text
    # Every alien is worth a multiple of 5 points, and this is the mean of two games.
    (score,) = (row["episode/return"] for row in rows(tmp_path) if "episode/return" in row)
    assert score > 0 and 2 * score % 5 == 0
    canter.resume(tmp_path, steps=448)

    agent, video = canter.load(tmp_path), tmp_path / "game.gif"
    assert agent.behaviour.atari.frame_skip == 6
    short = {"env": {"max_steps": 30}}
    assert canter.evaluate(agent, INVADERS, 2, settings=short, video=video).cut == 2
    assert Image.open(video).size == (160, 210)
    assert agent.export(tmp_path / "model.onnx").action == 0
