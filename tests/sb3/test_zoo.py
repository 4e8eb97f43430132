"""RL Zoo's hyperparameters become settings."""

import math

import pytest
from pytest import approx

from canter.runs.yaml_files import read_yaml
from canter.sb3.hyperparameters import Translation

PPO = """
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: 'CnnPolicy'
  n_timesteps: !!float 1e7
CartPole-v1: &usual
  n_envs: 2
  n_timesteps: !!float 128
  policy: 'MlpPolicy'
  n_steps: 32
  gamma: 0.9
  learning_rate: lin_3e-4
  clip_range: lin_0.1
Pendulum-v1:
  <<: *usual
  normalize: "{'norm_obs': True, 'norm_reward': False, 'clip_reward': 3}"
  vf_coef: 0.25
  normalize_advantage: false
  env_wrapper:
    - gymnasium.wrappers.TimeLimit: {max_episode_steps: 50}
    - sb3_contrib.common.wrappers.TimeFeatureWrapper
  policy_kwargs: "dict(log_std_init=-2, activation_fn=nn.GELU,
                       net_arch=[4, dict(pi=[8], vf=[6])], optimizer_class=open('touched', 'w'))"
"""
STORED = """!!python/object/apply:collections.OrderedDict
- - - policy
    - MlpPolicy
  - - n_envs
    - 2
  - - train_freq
    - !!python/tuple
      - 8
      - step
  - - gradient_steps
    - 4
"""


def translated(cli, tmp_path, *arguments):
    result = cli("import", *arguments, "--out", "settings.yaml", "--force")
    assert result.code == 0, result.err
    return read_yaml(tmp_path / "settings.yaml")[0], result.err


@pytest.mark.slow
def test_an_entry_trains_and_what_is_lost_is_named(cli, tmp_path):
    (tmp_path / "ppo.yml").write_text(PPO, encoding="utf-8-sig", newline="\r\n")
    _, said = translated(cli, tmp_path, "ppo.yml", "--env", "Pendulum-v1")
    for lost in ("TimeFeatureWrapper", "clip_reward = 3", "optimizer_class", "normalize_advantage"):
        assert lost in said and lost in (tmp_path / "settings.yaml").read_text()
    assert said.count("warning") == 4 and not (tmp_path / "touched").exists()
    assert cli("train", "settings.yaml", "--out", "run", "--set", "evaluation.every=0").code == 0
    run = read_yaml(tmp_path / "run/config.yaml")[0]
    expected = {"rollout": 32, "batch": 64, "learning_rate": 3e-4, "schedule": "linear"}
    expected |= {"clip": 0.1, "final_clip": 0, "value_weight": 0.5, "critic_learning_rate": None}
    assert expected.items() <= run["learner"].items()
    network, reward = run["network"], run["rewards"]["extrinsic"]
    assert (network["hidden"], network["critic"]["hidden"]) == ([4, 8], [4, 6])
    assert (network["activation"], network["normalize"], reward["normalize"]) == (
        "gelu",
        True,
        False,
    )
    assert network["log_std"] == approx(-2 - math.log(2), abs=1e-3)  # The torque spans 4, not 2.
    assert (run["steps"], run["env"]["count"], reward["gamma"]) == (128, 2, 0.9)
    assert run["env"]["wrappers"] == [{"id": "TimeLimit", "kwargs": {"max_episode_steps": 50}}]


def test_an_atari_game_and_another_version_find_their_entries(cli, tmp_path):
    (tmp_path / "ppo.yml").write_text(PPO)
    settings, _ = translated(cli, tmp_path, "ppo.yml", "--env", "ALE/Pong-v5")
    expected = {"vision": "nature_relu", "image_features": 512, "hidden": []}
    assert expected.items() <= settings["network"].items() and "wrappers" not in settings["env"]
    assert translated(cli, tmp_path, "ppo.yml", "--env", "CartPole-v0")[0]["steps"] == 128


def test_the_file_beside_a_trained_model(cli, tmp_path):
    (tmp_path / "config.yml").write_text(STORED + "  - - target_update_interval\n    - 100\n")
    (tmp_path / "args.yml").write_text("- - [algo, dqn]\n  - [env, CartPole-v1]\n")
    settings, _ = translated(cli, tmp_path, "config.yml")
    expected = {"kind": "dqn", "rollout": 8, "updates_per_step": 0.25, "target_every": 25}
    assert expected.items() <= settings["learner"].items()
    assert settings["env"]["id"] == "CartPole-v1"


@pytest.mark.parametrize(
    ("name", "text", "arguments", "message"),
    [
        ("ppo.yml", PPO, "", "Give --env"),
        ("ppo.yml", PPO, "--env Pendulun-v1", "Did you mean 'Pendulum-v1'"),
        ("ppo.yml", PPO, "--env Acrobot-v1", "no entry for Acrobot-v1"),
        ("tqc.yml", PPO, "--env CartPole-v1", "Give --algo"),
        ("ppo.yml", "", "--env CartPole-v1", "it is empty"),
        ("ppo.yml", "policy: x\npolicy_kwargs: dict(", "--env CartPole-v1", "not valid Python"),
        ("ppo.yml", "policy: x\ngamma: 2", "--env CartPole-v1", "ppo.yml: rewards.extrinsic.gamma"),
        ("out.yaml", PPO, "--env CartPole-v1 --algo ppo --force", "out.yaml exists"),
    ],
    ids=range(8),
)
def test_a_mistake_is_named_and_nothing_is_written(cli, tmp_path, name, text, arguments, message):
    (tmp_path / name).write_text(text)
    result = cli("import", name, "--out", "out.yaml", *arguments.split())
    assert result.code == 2 and message in result.err
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: text}


def test_dqns_target_stays_fixed_through_the_updates_after_a_rollout():
    entry = {"train_freq": 256, "gradient_steps": 128, "target_update_interval": 128, "tau": 0.5}
    learner = Translation("DQN", entry).settings["learner"]
    assert (learner["target_every"], learner["tau"]) == (128, 0.75)
