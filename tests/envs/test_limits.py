"""An environment's own episode limit, and episodes that `env.max_steps` ends before it."""

import gymnasium
import pytest
from helpers import new_policy, opened
from jax_tasks import JaxCounter
from tasks import Counter

from canter.collect.acting_policy import ActingPolicy
from canter.evaluation.play import play_episodes
from canter.evaluation.runners import episode_runner


@pytest.mark.parametrize(
    ("target", "settings", "expected"),
    [
        ("MountainCar-v0", {"max_steps": 100}, 200),
        ("MountainCar-v0", {"action_repeat": 3}, 67),
        (lambda: gymnasium.make("MountainCar-v0"), {"max_steps": 100}, 200),
        (lambda: gymnasium.wrappers.TimeLimit(Counter(99), 9), {"max_steps": 4}, 9),
        (Counter, {"max_steps": 4}, None),
        (lambda: gymnasium.make_vec("MountainCar-v0", 2, "sync"), {}, 200),
        (lambda: gymnasium.make_vec("CartPole-v1", 2, "vector_entry_point"), {}, 500),
        ("canter/Point-v0", {"max_steps": 4}, 100),
        ("MountainCar-v0", {"max_steps": 4, "backend": "envpool"}, 200),
        ("MountainCar-v0", {"max_steps": 4, "backend": "gymnax"}, 200),
    ],
)
def test_a_task_knows_its_own_limit(target, settings, expected):
    pytest.importorskip(settings.get("backend", "gymnasium"))
    with opened(target, **settings) as envs:
        assert envs.env_info.own_limit == expected


@pytest.mark.parametrize(("limit", "threshold"), [(200, -110), (100, None)])
def test_a_threshold_holds_only_for_the_limit_that_it_was_registered_with(limit, threshold):
    with opened("MountainCar-v0", kwargs={"max_episode_steps": limit}) as envs:
        assert envs.env_info.reward_threshold == threshold


class LimitedJaxCounter(JaxCounter):
    max_steps = 5


def limited_counter(length):
    return gymnasium.wrappers.TimeLimit(Counter(length, terminated=True, truncated=False), 5)


@pytest.mark.parametrize("make", [limited_counter, LimitedJaxCounter])
@pytest.mark.parametrize(
    ("length", "max_steps", "is_cut"), [(9, 3, True), (3, 3, False), (9, 5, False)]
)
def test_an_episode_is_cut_only_if_max_steps_ended_it_early(make, length, max_steps, is_cut):
    with opened(make, kwargs={"length": length}, max_steps=max_steps) as envs:
        acting_policy = ActingPolicy(new_policy(envs.env_info.behaviour), deterministic=True)
        played = play_episodes(episode_runner(envs), acting_policy, 2, seed=0, max_steps=20)
    assert played.cut.tolist() == [is_cut] * 2
    assert played.returns.tolist() == [max_steps] * 2
