"""Wrappers that end episodes early, lie outside a normaliser, or run in other processes."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from habit_tasks import Plain
from helpers import collect, new_policy, opened

import canter
from canter.collect.episodes import EpisodeTracker, StepOutcomes
from canter.envs.factory import EnvFactory
from canter.envs.settings import EnvSettings
from canter.evaluation.runners import episode_runner
from canter.evaluation.scores import Evaluator

pytestmark = pytest.mark.filterwarnings("ignore:os.fork")


class Changed(gymnasium.Wrapper):
    """Applies `change` to one item of each step's result."""

    def __init__(self, env, index, change):
        super().__init__(env)
        self.index, self.change = index, change

    def step(self, action):
        result = list(self.env.step(action))
        result[self.index] = self.change(result)
        return tuple(result)


class Clip(gymnasium.Wrapper):
    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        return np.clip(observation, -10, 10), info

    def step(self, action):
        observation, reward, *rest, info = self.env.step(action)
        return np.clip(observation, -10, 10), np.clip(reward, -10, 10), *rest, info


class Skip(gymnasium.Wrapper):
    def step(self, action):
        results = [self.env.step(action) for _ in range(2)]
        return results[1][0], results[0][1] + results[1][1], *results[1][2:4], {}


class VectorGiveUp(VectorWrapper):
    def step(self, actions):
        *result, truncated, info = self.env.step(actions)
        return *result, np.ones_like(truncated), info


class Endless(Plain):
    def step(self, action):
        return self.observe(), -1.0, False, False, {}


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    entries = {
        "Eight-v0": {"entry_point": Endless, "max_episode_steps": 8, "reward_threshold": -5},
        "Plain-v0": {"entry_point": Plain},
        "Doubled-v0": {"entry_point": lambda: Changed(Plain(), 1, lambda x: 2 * x[1])},
    }
    for name, entry in entries.items():
        spec = gymnasium.envs.registration.EnvSpec(name, **entry)
        monkeypatch.setitem(gymnasium.registry, name, spec)


def eight():
    return gymnasium.make("Eight-v0")


def gives_up(env, index=3):
    return Changed(env, index, lambda _: True)


SKIP = f"{__file__}:Skip"
MAX_AND_SKIP = {"id": "MaxAndSkipObservation", "kwargs": {"skip": 2}}
ENDINGS = {
    "truncated": (lambda: gives_up(eight()), {}, True),
    "terminated": (lambda: gives_up(eight(), 2), {}, True),
    "no threshold": (lambda: gives_up(gymnasium.make("Plain-v0")), {}, False),
    "frame skip": (lambda: Skip(eight()), {}, False),
    "max_steps beneath a skip": ("Eight-v0", {"max_steps": 4, "wrappers": [SKIP]}, True),
    "beneath Gymnasium's": ("Eight-v0", {"max_steps": 4, "wrappers": [MAX_AND_SKIP]}, True),
    "the full max_steps": ("Eight-v0", {"max_steps": 8, "wrappers": [SKIP]}, False),
    "max_steps around a skip": (lambda: Skip(eight()), {"max_steps": 4}, False),
    "async": (lambda: gymnasium.make_vec("Eight-v0", 2, "async", wrappers=[gives_up]), {}, True),
    "vector skip": (lambda: SyncVectorEnv([lambda: Skip(eight())] * 2), {}, False),
    **{
        mode.name: (
            lambda mode=mode: VectorGiveUp(SyncVectorEnv([eight] * 2, autoreset_mode=mode)),
            {},
            True,
        )
        for mode in (AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED)
    },
}


@pytest.mark.parametrize(("target", "settings", "is_cut"), ENDINGS.values(), ids=ENDINGS)
def test_an_episode_is_cut_if_the_task_did_not_end_it(target, settings, is_cut):
    with opened(target, **settings) as envs:
        trained = EpisodeTracker(np.zeros(2), np.zeros(2, int)).add(
            StepOutcomes.of(collect(envs, 7)), envs.env_info
        )
        score = Evaluator(episode_runner(envs)).score(
            new_policy(envs.env_info.behaviour), 2, seed=0
        )
    assert score.cut == 2 * is_cut
    assert set(trained.cut) == {is_cut}


@pytest.mark.parametrize(("limit", "threshold"), [(8, -5), (4, None)])
def test_the_limit_of_an_async_vector_is_read_in_its_processes(limit, threshold):
    with opened(
        lambda: gymnasium.make_vec("Eight-v0", 1, "async", max_episode_steps=limit)
    ) as envs:
        assert (envs.env_info.own_limit, envs.env_info.reward_threshold) == (limit, threshold)


@pytest.mark.parametrize(("name", "scored"), [("Plain-v0", 10), ("Doubled-v0", 20)])
def test_a_registered_environment_is_scored_as_registered(name, scored):
    with opened(lambda: Changed(gymnasium.make(name), 1, lambda _: 0.5)) as envs:
        steps = collect(envs, 7)
    assert set(steps.reward.ravel()) == {0.5}
    assert set(StepOutcomes.of(steps).reward.ravel()) == {scored}


def normalized(env=None):
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(env or Plain(pay=500)))


@pytest.mark.parametrize(
    ("wrap", "reward"),
    [
        (Clip, 500),
        (lambda env: Changed(env, 0, lambda x: np.clip(x[0], -5, 5, out=x[0])), 500),
        (lambda env: Skip(Clip(env)), 1000),
    ],
)
def test_a_clip_in_step_is_undone(wrap, reward):
    with opened(lambda: wrap(normalized())) as envs:
        steps = collect(envs, 7)
    for policy_input in (steps.before, steps.after):
        assert set(policy_input.observation["observation"].ravel()) == {100}
    assert set(steps.reward.ravel()) == {reward}


@pytest.mark.parametrize(
    ("index", "change"),
    [
        (0, lambda x: np.where(abs(x[0]) > 1000, 0, x[0])),
        (1, lambda x: x[1] - abs(x[0][0])),
        (2, lambda x: x[0][0] > 1000),
    ],
)
def test_a_wrapper_that_needs_normalised_values_is_refused_before_any_step(index, change):
    inner = Plain()
    factory = EnvFactory.find(
        EnvSettings(), lambda: Changed(wrappers.NormalizeObservation(inner), index, change)
    )
    with pytest.raises(canter.CanterError, match="Put Changed inside NormalizeObservation"):
        factory.build()
    assert inner.steps == 0


def test_a_change_that_made_up_values_miss_is_refused_at_a_final_step():
    def make():
        return Changed(normalized(), 0, lambda x: np.tanh(x[0]) if x[2] else x[0])

    with pytest.raises(canter.CanterError, match="Put Changed inside"), opened(make) as envs:
        collect(envs, 7)


class Far(Plain):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def observe(self):
        return np.array([1e8 + 0.5])


def far():
    return normalized(Far())


@pytest.mark.parametrize(
    "make",
    [
        far,
        lambda: Clip(far()),
        lambda: wrappers.FlattenObservation(wrappers.FrameStackObservation(far(), 2)),
        lambda: wrappers.TimeAwareObservation(wrappers.TimeLimit(far(), 9)),
        lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([Far])),
        functools.partial(SyncVectorEnv, [far]),
        functools.partial(AsyncVectorEnv, [far]),
    ],
)
def test_raw_observations_keep_their_precision(make):
    env = EnvFactory.find(EnvSettings(), make).build()
    seen = env.reset(seed=0)[0], env.step(env.action_space.sample())[0]
    env.close()
    assert env.observation_space.dtype == np.float64
    assert [float(x.flat[0]) for x in seen] == [1e8 + 0.5] * 2


@pytest.mark.parametrize("restore", [True, False])
def test_an_async_vector_keeps_its_changes_and_normalises_after_a_run(restore, tmp_path):
    def make():
        if (tmp_path / "started").exists():
            raise OSError("the port is taken")
        return normalized()

    vector = AsyncVectorEnv([make] * 2)
    vector.set_attr("pay", [70.0, 90.0])
    (tmp_path / "started").touch()
    for _ in range(2):
        with opened(vector, restore=restore) as envs:
            steps = collect(envs, 7)
        assert set(steps.reward[steps.decided]) == {70, 90}
        assert set(steps.before.observation["observation"].ravel()) == {100}
        assert abs(vector.reset()[0]).max() < 1
    vector.close()


def test_a_refusal_in_an_async_vector_leaves_its_processes_running():
    vector = AsyncVectorEnv([lambda: Changed(normalized(), 0, lambda x: np.tanh(x[0]))])
    with pytest.raises(canter.CanterError, match="Put Changed inside"):
        EnvFactory.find(EnvSettings(), vector).peek()
    assert vector.get_attr("pay") == (500,)
    vector.close()
