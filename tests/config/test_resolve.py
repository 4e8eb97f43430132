"""The default rules and their order."""

import copy
from contextlib import ExitStack

import pytest
from games import Farm
from gymnasium import spaces
from helpers import WALK

import canter
from canter.config import resolve as resolver
from canter.config.env_traits import EnvTraits
from canter.config.layers import SettingLayers
from canter.config.resolve import provisional_settings, resolve
from canter.envs.describe import describe
from canter.envs.settings import EnvSettings
from canter.training.build.environments import find_factory
from canter.training.build.parts import build_parts

BOX = spaces.Box(-1, 1, (2,))
STEERING = describe(BOX, BOX, EnvSettings(), masked=False)
CHOOSING = describe(BOX, spaces.Discrete(3), EnvSettings(), masked=False)


def written(values):
    layers = SettingLayers()
    layers.add(values, "settings")
    return layers


def test_the_user_overrides_a_warm_start_which_overrides_a_fitted_default():
    env, inherited = EnvTraits(behaviour=STEERING, count=4), {"learner": {"batch": 32}}
    assert resolve(written({}), env).learner.batch == 256
    assert resolve(written({}), env, inherited).learner.batch == 32
    assert resolve(written({"learner.batch": 8}), env, inherited).learner.batch == 8


def test_resolving_changes_none_of_its_arguments():
    layers, inherited = written({"network.memory": 8}), {"network": {"inputs": {}}}
    before = copy.deepcopy((layers.values, inherited))
    resolve(layers, EnvTraits(behaviour=STEERING, count=4), inherited)
    assert (layers.values, inherited) == before


@pytest.mark.parametrize(
    ("env", "values", "count", "every"),
    [
        (EnvTraits(), {}, 16, "auto"),
        (EnvTraits(is_object=True), {}, 1, 0),
        (EnvTraits(is_object=True), {"evaluation.episodes": 2}, 1, "auto"),
        (EnvTraits(is_unity=True, is_multiagent=True), {"evaluation.episodes": 2}, 1, 0),
        (EnvTraits(is_multiagent=True), {"self_play": {}}, 16, 0),
        (EnvTraits(max_instances=1), {}, 1, 0),
        (EnvTraits(max_instances=10), {}, 4, "auto"),
        (EnvTraits(is_object=True, count=3), {}, 3, 0),
    ],
)
def test_how_many_instances_a_run_asks_for(env, values, count, every):
    settings = resolve(written(values), env)
    assert (settings.env.count, settings.evaluation.every) == (count, every)


@pytest.mark.parametrize(
    ("behaviour", "values", "kind", "relabels"),
    [
        (STEERING, {}, "sac", True),
        (CHOOSING, {}, "dqn", True),
        (STEERING, {"learner.kind": "td3"}, "td3", True),
        (STEERING, {"learner.kind": "ppo"}, "ppo", False),
    ],
)
def test_goals_choose_the_learner(behaviour, values, kind, relabels):
    settings = resolve(written(values), EnvTraits(goal_behaviour=behaviour))
    assert (settings.learner.kind, settings.relabels) == (kind, relabels)


def test_only_a_replay_of_the_default_size_shrinks_to_the_budget():
    env = EnvTraits(behaviour=STEERING, count=4, row_bytes=lambda settings: 10**6)
    assert resolve(written({"learner.kind": "sac"}), env).replay.size == 2000
    assert resolve(written({"learner.kind": "sac", "replay.size": 5000}), env).replay.size == 5000


@pytest.mark.parametrize(
    ("agents", "values", "row_bytes", "rollout"),
    [
        (2, {}, 100, 128),
        (4, {}, 100, 128),
        (50, {}, 100, 50 * 32),
        (50, {"learner.kind": "trpo"}, 100, 50 * 32),
        (50, {"env.count": 256}, 100, 50 * 16),
        (50, {"network.memory": 8, "network.sequence": 64}, 100, 50 * 64),
        (50, {"learner.rollout": 100}, 100, 100),
        (50, {"learner.kind": "sac", "env.count": 16}, 100, 2),
        (50, {}, 62_500, 500),  # The memory budget holds no more.
        (50, {}, 10**7, 128),
    ],
)
def test_a_default_rollout_grows_with_the_agents_in_a_game(agents, values, row_bytes, rollout):
    agents *= values.get("env.count", 16)
    env = EnvTraits(
        is_multiagent=True, behaviour=STEERING, agents=agents, row_bytes=lambda _: row_bytes
    )
    assert resolve(written(values), env).learner.rollout == rollout


@pytest.mark.slow
def test_many_agents_learn_from_a_delayed_reward_with_the_default_rollout():
    """With 2,048 steps among 400 agents, no rollout would hold both a choice and its reward."""
    reports = []
    settings = {"env.count": 8, "env.workers": 0, "evaluation.every": 0, "network.hidden": [16]}
    canter.train(Farm, steps=128_000, settings=settings, callback=reports.append)
    assert reports[-1].metrics["episode/return"] > 0.85


def test_a_setting_of_a_goal_learner_is_allowed_until_the_environment_is_known():
    layers = written({"learner.tau": 0.1, "seed": 3})
    assert provisional_settings(layers).seed == 3
    with pytest.raises(canter.UsageError, match=r"settings: learner\.tau: .* the learner is ppo"):
        resolve(layers, EnvTraits())


def test_building_a_plain_run_validates_four_times(monkeypatch):
    validate, calls = resolver.validate, []
    monkeypatch.setattr(resolver, "validate", lambda *x: calls.append(x) or validate(*x))
    layers = written({"env": {"id": WALK, "count": 1, "workers": 0}, "evaluation.every": 0})
    with ExitStack() as stack:
        build_parts(layers, find_factory(provisional_settings(layers), None, stack), {}, stack)
    assert len(calls) == 4


@pytest.mark.parametrize(
    ("limit", "gamma", "hold"), [(None, 0.99, 64), (2, 0.99, 1), (30, 0.99, 10), (1000, 0.995, 64)]
)
def test_the_discount_and_the_hold_suit_the_time_limit(limit, gamma, hold):
    settings = resolve(written({}), EnvTraits(behaviour=CHOOSING, max_steps=limit))
    assert (settings.rewards["extrinsic"].gamma, settings.learner.hold) == (gamma, hold)


@pytest.mark.parametrize(
    ("kind", "given", "follower", "neutral"),
    [
        ("ppo", {"learning_rate": 0}, "critic_learning_rate", None),
        ("ppo", {"entropy": 0.1}, "final_entropy", None),
        ("ppo", {"gae_lambda": 1}, "final_gae_lambda", None),
        ("sac", {"schedule": "cosine"}, "final_rate_share", 0),
    ],
)
def test_no_default_overrides_part_of_what_the_user_chose(kind, given, follower, neutral):
    def value(**learner):
        layers = written({"learner": {"kind": kind, **learner}})
        return getattr(resolve(layers, EnvTraits(behaviour=STEERING)).learner, follower)

    assert value() != neutral
    assert value(**given) == neutral


def test_a_hold_that_the_user_chose_is_not_shortened_but_still_ends():
    for network in ({}, {"memory": 8}):
        layers = written({"learner.hold": 32, "network": network})
        learner = resolve(layers, EnvTraits(behaviour=CHOOSING)).learner
        assert (learner.hold_share, learner.hold_until) == (None, 0.06)


def test_a_preset_lies_beneath_the_user_and_above_the_fitted_defaults():
    layers = written({"preset": "large", "learner.batch": 32})
    settings = resolve(layers, EnvTraits(behaviour=STEERING))
    assert (settings.learner.kind, settings.learner.batch) == ("sac", 32)
    assert (settings.learner.atoms, settings.network.for_critic.hidden) == (101, (256, 256))
