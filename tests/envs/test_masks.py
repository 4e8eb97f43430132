"""No forbidden action reaches an environment, wherever and whenever its mask first appears."""

import functools
from contextlib import closing

import gymnasium
import habit_tasks
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from habit_tasks import ANY, Turnstile
from helpers import collect, new_policy, opened
from tasks import Doors

from canter.collect.acting_policy import ActingPolicy
from canter.collect.base import Request
from canter.collect.host import HostCollector
from canter.collect.jax import RolloutState
from canter.envs.checks.instances import check_instances
from canter.envs.checks.trials import step_seconds
from canter.envs.factory import EnvFactory
from canter.envs.opening import open_envs
from canter.envs.settings import EnvSettings
from canter.envs.starts.walks import HostWalker

PLACES = ["info", "attribute", "method"]


@pytest.fixture(autouse=True)
def nothing_forbidden_is_taken():
    habit_tasks.FORBIDDEN.clear()
    yield
    assert not habit_tasks.FORBIDDEN


def checked(given, **settings):
    factory = EnvFactory.find(EnvSettings(workers=0, **settings), given)
    return closing(open_envs(check_instances(factory, 2), 2))


@pytest.mark.parametrize("since", [1, 300])
@pytest.mark.parametrize("where", PLACES)
def test_a_mask_that_appears_after_some_steps_is_found_at_the_start(where, since):
    with checked(lambda: Turnstile(where, since)) as envs:
        assert envs.env_info.behaviour.masked
        collect(envs, 12)


def test_an_environment_that_could_give_masks_and_does_not_is_unmasked():
    with checked(lambda: Turnstile(since=np.inf)) as envs:
        assert not envs.env_info.behaviour.masked


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("where", PLACES)
def test_the_masks_of_a_vectors_environments_are_obeyed(where, mode):
    with checked(
        lambda: SyncVectorEnv([lambda: Turnstile(where)] * 2, autoreset_mode=mode)
    ) as envs:
        assert envs.env_info.behaviour.masked
        collect(envs, 20)


@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_mask_method_is_called_in_an_async_vectors_processes():
    with opened(lambda: AsyncVectorEnv([lambda: Doors("method")] * 2)) as envs:
        assert envs.env_info.behaviour.masked
        collect(envs, 20)


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("where", ["info", "attribute"])
def test_a_mask_that_no_trial_has_seen_is_obeyed_too(where, is_vector):
    make = functools.partial(Turnstile, where, 3)
    with checked((lambda: SyncVectorEnv([make] * 2)) if is_vector else make, restore=False) as envs:
        assert not envs.env_info.behaviour.masked
        collect(envs, 20)


@pytest.mark.parametrize("where", PLACES)
def test_timing_obeys_masks(where):
    assert step_seconds(Turnstile(where)) > 0


def test_a_held_action_is_let_go_when_it_becomes_forbidden():
    with checked(Turnstile, action_repeat=3) as envs:
        assert collect(envs, 12).reward[1:6].tolist() == [[1, 1]] * 5


def test_a_replay_stops_before_an_action_that_is_now_forbidden():
    def collector(envs):
        return HostCollector(envs, seed=0, memory_size=0, replay_actions=True)

    with opened(lambda: Turnstile(since=np.inf), masks="always") as envs:
        first = collector(envs)
        first.start(policy := new_policy(envs.env_info.behaviour))
        first.begin(Request(ActingPolicy(policy), 6))
        first.collect()
        first.commit(lambda: policy)
    with opened(Turnstile, masks="always") as envs:
        assert "did not repeat itself" in collector(envs).restore(first.state(), policy)


class JaxTurnstile:
    """Pays 1 for the one allowed choice, and -100 for another. At first it allows all."""

    observation_space, action_space = ANY, gymnasium.spaces.Discrete(5)

    def __init__(self, where):
        self.where = where
        if where == "method":
            self.action_masks = self.mask

    def mask(self, age):
        return (jnp.arange(5) == age % 5) | (age == 0)

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, age, action, key):
        info = {} if self.where == "method" else {self.where: self.mask(age + 1)}
        return age + 1, jnp.zeros(1), jnp.where(self.mask(age)[action], 1, -100), False, False, info


@pytest.mark.parametrize("where", ["action_mask", "action_masks", "method"])
def test_a_jax_environments_mask_is_obeyed_under_action_repeat(where):
    with opened(JaxTurnstile(where), action_repeat=3) as envs:
        acting_policy = ActingPolicy(new_policy(envs.env_info.behaviour))
        _, steps = RolloutState.start(envs, 0, np.arange(2)).collect(
            envs, acting_policy, 6, jax.random.key(0)
        )
    assert steps.reward[1:].tolist() == [[1, 1]] * 5


class Placeable(Turnstile):
    """It forbids everything once its episode is over, which a walk would go on from."""

    def read_state(self):
        return [self.age]

    def reset_to(self, state):
        self.age = int(state[0])
        return self.show()

    def step(self, action):
        result = super().step(action)
        self.mask &= not result[2]
        return result


def test_a_walk_stops_where_every_action_is_forbidden():
    factory = EnvFactory.find(EnvSettings(), lambda: Placeable("method"))
    walker = HostWalker(factory.build(), factory)
    states, _ = walker.walk(np.array([[5.0]]), 4, 0.1, np.random.default_rng(0))
    np.testing.assert_array_equal(states.ravel(), [6, 7, np.nan, np.nan])
