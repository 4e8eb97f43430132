"""Brax's and MuJoCo Playground's environments, with and without their libraries' wrappers."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from brax import envs as brax
from brax.envs.wrappers import training
from brax_tasks import Counter, Guess
from helpers import assert_resumes_exactly, opened, tiny
from mujoco_playground import wrapper

import canter
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.core.errors import UsageError
from canter.core.records import Action
from canter.envs.factory import EnvFactory
from canter.envs.jax.brax import BraxEnv
from canter.envs.opening import open_envs
from canter.envs.settings import EnvSettings
from canter.training.build.environments import single_agent_traits

pytestmark = pytest.mark.slow
LANES = 3


def play(envs, actions):
    """The results `[step, lane]` of giving every lane each of `actions` in turn."""

    def step(lanes, inputs):
        action, key = inputs
        return envs.step(
            lanes, Action(jnp.full((LANES, 1), action), jnp.zeros((LANES, 0), int)), key
        )

    def run():
        lanes = envs.reset(jax.random.split(jax.random.key(0), LANES))
        keys = jax.random.split(jax.random.key(1), len(actions))
        return jax.lax.scan(step, lanes, (jnp.array(actions, float), keys))[1]

    return jax.device_get(jax.jit(run)())


class Doubled(brax.Wrapper):
    def step(self, state, action):
        state = self.env.step(state, action)
        return state.replace(reward=2 * state.reward)


@pytest.mark.parametrize(
    ("env", "settings", "repeat", "reward"),
    [
        (Counter, {"max_steps": 3}, 1, 1),
        (Counter, {"max_steps": 3, "action_repeat": 2}, 2, 2),
        (training.AutoResetWrapper(training.EpisodeWrapper(Counter(), 3, 1)), {}, 1, 1),
        (training.VmapWrapper(training.EpisodeWrapper(Counter(), 3, 1), batch_size=8), {}, 1, 1),
        (lambda: training.EvalWrapper(training.wrap(Counter(), 6, action_repeat=2)), {}, 2, 2),
        (Doubled(training.wrap(Doubled(Counter()), 3)), {}, 1, 4),
    ],
)
def test_episodes_end_truly_under_any_wrappers(env, settings, repeat, reward):
    with opened(env, LANES, **settings) as envs:
        steps = play(envs, [-1, -1, -1, -1, 1, -1, -1, 1])
    ages, drawn = steps.observation["observation"].T
    assert envs.env_info.max_steps == 3
    # Canter's own repeat stops at a termination, and that of Brax's wrapper does not.
    early = np.array([0, 0, 0, 0, 1, 0, 0, 1]) * ("action_repeat" in settings)
    assert (ages == repeat * np.array([1, 2, 3, 1, 2, 1, 2, 3]) - early).all()
    assert (steps.last.T == [0, 0, 1, 0, 1, 0, 0, 1]).all()
    assert (steps.terminal.T == [0, 0, 0, 0, 1, 0, 0, 1]).all()
    assert (steps.reward[:4] == reward).all()
    assert len(np.unique(drawn)) == 3 * LANES  # No episode starts from a stored state.


def test_the_users_wrappers_are_left_as_they_were():
    env = Doubled(inner := training.wrap(Counter(), 3))
    BraxEnv(env)
    assert env.env is inner


def test_an_object_serves_for_training_and_evaluation_without_a_copy():
    env = Counter()
    env.pipeline = sys  # Brax's own hold a module, which cannot be copied.
    factory = EnvFactory.find(EnvSettings(), env)
    settings = resolve(layers := SettingLayers(), single_agent_traits(layers, factory, {}))
    assert settings.env.count > 1 and settings.evaluation.every
    assert open_envs(factory, 2, fresh=True).lanes == 2
    with pytest.raises(UsageError, match="cannot use worker processes"):
        opened(env, workers=2)


def test_metrics_are_the_info():
    env = BraxEnv(training.wrap(Counter()))
    state, _ = env.reset(key := jax.random.key(0))
    assert env.step(state, -jnp.ones(1), key)[-1] == {"age": 1}
    assert env.max_steps == BraxEnv(Counter()).max_steps == 1000


def test_playgrounds_configuration_gives_the_length_and_the_repeat():
    with opened(Guess(episode_length=4, action_repeat=2), LANES) as envs:
        steps = play(envs, [0] * 4)
    assert (steps.observation["observation.privileged_state"][..., 2].T == [2, 4, 2, 4]).all()
    assert (steps.last.T == [0, 1, 0, 1]).all()
    assert not steps.terminal.any()


@pytest.mark.parametrize("impl", ["jax", "warp"])
def test_each_episode_draws_one_of_the_randomised_models(impl):
    def randomise(model):
        axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
        return model.tree_replace({"body_mass": jnp.array([[0, 5.0], [0, 7.0]])}), axes

    env = wrapper.wrap_for_brax_training(Guess(impl), episode_length=2, randomization_fn=randomise)
    own = env.mjx_model
    with opened(env, LANES) as envs:
        masses = play(envs, [0] * 40).observation["observation.privileged_state"][..., 1]
    assert (masses[::2] == masses[1::2]).all()
    assert all(set(lane) == {5, 7} for lane in masses.T)
    assert env.mjx_model is own


def test_a_change_to_a_warp_model_is_kept():
    env = Guess("warp")
    env._mjx_model = env.mjx_model.tree_replace({"body_mass": jnp.array([0, 9.0])})
    assert BraxEnv(env).reset(jax.random.key(0))[1]["privileged_state"][1] == 9


def test_only_the_critic_needs_the_privileged_state(tmp_path):
    run, env = tmp_path / "run", wrapper.wrap_for_brax_training(Guess(), 6)
    agent = canter.train(env, steps=4096, out=run, settings=tiny(checkpoint={"every": 2048}))
    assert agent.policy.unseen == {"observation.privileged_state"}
    assert agent.act({"state": [0.7]})[0] > 0.3 > -0.3 > agent.act({"state": [-0.7]})[0]
    agent.export(file := tmp_path / "policy.onnx")
    assert [x.name for x in onnxruntime.InferenceSession(file).get_inputs()] == [
        "observation.state"
    ]
    assert_resumes_exactly(run, env)


@pytest.mark.parametrize("dropped", ["state", "privileged_state"])
def test_the_policy_sees_what_is_left_after_a_drop(dropped):
    with opened(Guess, drop=[dropped]) as envs:
        assert envs.env_info.inputs is None


@pytest.mark.parametrize(
    ("name", "settings", "size"),
    [
        ("brax:inverted_pendulum", {"kwargs": {"episode_length": 50, "backend": "spring"}}, 4),
        ("fast", {"backend": "brax", "kwargs": {"episode_length": 100, "action_repeat": 2}}, 2),
        ("CartpoleBalance", {"kwargs": {"episode_length": 50}}, 5),
    ],
)
def test_the_libraries_own_environments_open_by_name(name, settings, size):
    with opened(name, **settings) as envs:
        assert envs.env_info.behaviour.observation.leaves["observation"].shape == (size,)
        assert envs.env_info.max_steps == 50


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("brax:hoper", {}, "Brax has no environment 'hoper'. Did you mean 'hopper'"),
        ("brax:reacher", {"speed": 5}, "env.kwargs: .*speed"),
        ("playground:CheetaRun", {}, "Did you mean 'CheetahRun'"),
        ("CheetahRun", {"episode_lenght": 5}, "episode_lenght: .* Did you mean 'episode_length'"),
        ("CartpoleBalance", {"vision_config": {"nworld": "x"}}, "vision_config.nworld: give a"),
        ("CartpoleBalance", {"vision": True}, "Leave `vision` off"),
    ],
)
def test_a_wrong_request_names_the_fix(name, kwargs, message):
    with pytest.raises(UsageError, match=message):
        opened(name, kwargs=kwargs)


@pytest.mark.parametrize(("name", "extra"), [("brax:ant", "brax"), ("Go1Getup", "playground")])
def test_a_missing_library_is_named(name, extra, monkeypatch):
    for module in ("brax.envs", "mujoco_playground"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf"canter\[{extra}\]"):
        opened(name)
