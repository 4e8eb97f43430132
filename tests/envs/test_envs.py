"""The adapters: every kind of environment must give the same account of the same episodes."""

import functools
import sys

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from helpers import TASKS, WALK, collect, new_policy, opened, tiny
from jax_tasks import JaxCounter, JaxDoors, JaxWalk
from tasks import UNIT, Counter, Doors, Walk

import canter
from canter.collect.acting_policy import ActingPolicy
from canter.collect.jax import RolloutState
from canter.core.masks import as_mask
from canter.core.records import Rows
from canter.envs.describe import describe
from canter.envs.jax.jax_envs import JaxEnvs
from canter.envs.opening import useful_workers
from canter.envs.settings import EnvSettings
from canter.experience.tape import Tape, rows_of
from canter.runs.migrations import migrated_settings


def play(target, ticks, count=2, **settings):
    """The steps, and for each lane the transitions that a tape holds of them."""
    with opened(target, count, **settings) as envs:
        behaviour = envs.env_info.behaviour
        if isinstance(envs, JaxEnvs):
            lanes, acting_policy = (
                RolloutState.start(envs, 0, np.arange(count)),
                ActingPolicy(new_policy(behaviour)),
            )
            _, steps = lanes.collect(envs, acting_policy, ticks, jax.random.key(0))
        else:
            steps = collect(envs, ticks)

    @jax.jit
    def store(steps):
        tape = Tape.empty(Rows.layout(behaviour, 0, 0), 2 * ticks, count).append(*rows_of(steps))
        return tape.newest(tape.ring.size, 2 * ticks - 1)

    window = jax.device_get(store(steps))
    seen = next(iter(window.rows.policy_input.observation.values()))[..., 0]
    table = np.stack([seen[:-1], window.rows.reward[1:], seen[1:], window.rows.terminal[1:]], -1)
    return steps, [table[window.valid[:, lane], lane].tolist() for lane in range(count)]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_autoreset_mode_stores_the_same_transitions(mode):
    makers = [lambda: Counter(2, terminated=True, truncated=False), lambda: Counter(3)]
    steps, (short, long) = play(lambda: SyncVectorEnv(makers, autoreset_mode=mode), 9)
    assert short[:6] == [[0, 1, 1, False], [1, 1, 2, True]] * 3
    assert long[:6] == [[0, 1, 1, False], [1, 1, 2, False], [2, 1, 3, False]] * 2
    assert steps.decided.sum() == len(short) + len(long)
    assert [set(steps.success[steps.last[:, n], n]) for n in range(2)] == [{1}, {-1}]


@pytest.mark.parametrize("make", [lambda: Counter(5, terminated=True), lambda: JaxCounter(5)])
def test_action_repeat_adds_rewards_and_stops_at_the_end(make):
    _, (lane, _) = play(make, 4, action_repeat=2)
    assert lane == [[0, 2, 2, False], [2, 2, 4, False], [4, 1, 5, True], [0, 2, 2, False]]


@pytest.mark.parametrize("make", [lambda: Counter(99), lambda: JaxCounter(99)])
def test_the_episode_limit_counts_decisions_and_does_not_terminate(make):
    _, (lane, _) = play(make, 4, action_repeat=3, max_steps=2)
    assert lane == [[0, 3, 3, False], [3, 3, 6, False]] * 2


def test_the_episode_limit_replaces_a_registered_one():
    with opened("Pendulum-v1", count=1, max_steps=205) as envs:
        assert np.flatnonzero(collect(envs, 210).last).tolist() == [204]


def test_wrappers_apply_innermost_first():
    clip = {"id": "ClipReward", "kwargs": {"max_reward": 4}}
    scale = f"{TASKS}:Scaled"
    assert play(Counter, 4, wrappers=[scale, clip])[1][0][0][1] == 4
    assert (
        play(Counter, 4, wrappers=[clip, {"id": scale, "kwargs": {"factor": 7}}])[1][0][0][1] == 7
    )


FAULTY = {
    "observation": lambda: Walk("nan", at=3),
    "reward": lambda: Walk("infinite reward", at=3),
    "huge": lambda: Walk("huge", at=3),
    "jax": lambda: JaxWalk(nan_at=3),
    **{
        mode.name: functools.partial(
            SyncVectorEnv, [lambda: Walk("nan", at=3)] * 2, autoreset_mode=mode
        )
        for mode in AutoresetMode
    },
    "no single resets": lambda: VectorWrapper(SyncVectorEnv([lambda: Walk("nan", at=3), Walk])),
}


@pytest.mark.parametrize("make", FAULTY.values(), ids=FAULTY)
def test_a_non_finite_step_is_dropped_and_ends_its_episode(make):
    steps, (lane, _) = play(make, 4)
    assert steps.faulty[:, 0].tolist() == [False, False, True, False]
    assert steps.first[:, 0].tolist() == [True, False, False, True]
    assert len(lane) == 3
    assert lane[2][0] != lane[1][2]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(steps))


def test_a_reset_that_is_never_finite_is_an_error():
    with pytest.raises(canter.RunError, match="resets in a row"):
        play(lambda: Walk(offset=np.nan), 1)


def test_a_misfit_observation_names_its_environment_and_step():
    troubles = iter([None, "shape"])
    expected = r"environment 1, step 3 of its episode: observation has shape \(3,\).*\(2,\)"
    with pytest.raises(canter.RunError, match=expected):
        play(lambda: Walk(next(troubles), at=3), 4)


def test_overstepped_bounds_get_one_warning(caplog):
    class Narrow(Counter):
        observation_space = gymnasium.spaces.Box(0, 1, (1,))

    play(Narrow, 9)
    (record,) = caplog.records
    assert "environment 0, step 2 of its episode: observation[0] is 2, outside" in record.message


def test_the_old_four_value_step_is_explained():
    class Old(Counter):
        def step(self, action):
            return super().step(action)[:4]

    with pytest.raises(canter.RunError, match=r"should return \(observation, reward, terminated"):
        play(Old, 1)


@pytest.mark.parametrize("source", ["info", "observation"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environments_masks_are_obeyed(source, mode):
    with opened(lambda: SyncVectorEnv([lambda: Doors(source)] * 2, autoreset_mode=mode)) as envs:
        steps = collect(envs, 30)
    allowed = np.take_along_axis(steps.before.mask, steps.action.discrete, axis=-1)
    assert allowed[steps.decided].all()
    assert (steps.before.mask[steps.decided].sum(-1) == 2).all()


def test_a_nested_mask_follows_the_order_of_the_action_space():
    actions = spaces.Dict(move=spaces.Discrete(3), aim=UNIT, attack=spaces.Discrete(2))
    codec = describe(UNIT, actions, EnvSettings(), masked=True).codec
    assert codec.branches == (3, 2)
    assert as_mask({"attack": [1, 0], "move": [0, 0, 1]}, codec).tolist() == [0, 0, 1, 1, 0]


def test_a_jax_state_that_changes_type_is_named():
    class Drifting(JaxCounter):
        def step(self, count, action, key):
            return count + 0.5, *super().step(count, action, key)[1:]

    with pytest.raises(canter.UsageError, match=r"state is int32\[\] after reset, and float32"):
        opened(Drifting)


def test_a_mask_that_forbids_everything_names_the_environment_and_branch():
    with pytest.raises(canter.RunError, match=r"environment 0.*every choice of branch 0"):
        play(lambda: Doors(sealed=True), 1)


@pytest.mark.slow
def test_a_jax_environments_closed_mask_is_named_in_training_and_in_evaluation():
    agent = canter.train(JaxDoors, steps=128, settings=tiny())
    sealed, problem = lambda: JaxDoors(sealed=True), r"environment 0.*every choice of branch 0"
    with pytest.raises(canter.RunError, match=problem):
        canter.train(sealed, steps=128, settings=tiny())
    with pytest.raises(canter.RunError, match=problem):
        canter.evaluate(agent, sealed)


def test_a_mask_of_the_wrong_length_is_named_with_the_right_one():
    class Short(Doors):
        def action_masks(self):
            return [True] * 3

    with pytest.raises(canter.CanterError, match="mask has 3 entries, but should have 4"):
        play(Short, 1)


@pytest.mark.parametrize("name", ["wrappers", "action_repeat", "max_steps"])
def test_a_setting_that_cannot_reach_inside_a_vector_is_refused(name):
    value = ["ClipAction"] if name == "wrappers" else 2
    with pytest.raises(canter.UsageError, match=f"env.{name}"):
        opened(f"{TASKS}:walk_vector", **{name: value})


@pytest.mark.parametrize(
    ("target", "backend", "reason"),
    [
        ("canter/Point-v0", "gymnasium", "is a JAX environment"),
        (JaxCounter(3), "gymnasium", "is a JAX environment"),
        (SyncVectorEnv([Walk]), "gymnasium", "is a vector"),
        ("CartPole-v1", "envpool", "env.kwargs.num_threads"),
    ],
)
def test_workers_are_refused_where_none_can_run(target, backend, reason):
    with pytest.raises(canter.UsageError, match=f"env.workers: .*{reason}"):
        opened(target, backend=backend, workers=2)


@pytest.mark.parametrize(
    ("env", "workers"),
    [
        ({"id": "canter/Point-v0"}, "auto"),
        ({"id": "CartPole-v1", "backend": "envpool"}, "auto"),
        ({"id": "canter/Point-v0", "wrappers": ["ClipAction"]}, 2),
        ({"id": "CartPole-v1"}, 2),
    ],
)
def test_an_old_run_loses_only_the_workers_that_it_never_had(env, workers):
    stored = {"version": 1, "env": env | {"workers": 2}}
    assert migrated_settings(stored)["env"]["workers"] == workers


def test_a_type_error_inside_a_constructor_is_not_blamed_on_its_arguments():
    def make(size=1, **others):
        raise TypeError("got an unexpected keyword argument 'size'")

    with pytest.raises(canter.RunError, match=r"(?s)Traceback.*in make"):
        opened(make, kwargs={"size": 2})


@pytest.mark.parametrize(
    ("target", "settings", "expected"),
    [
        ("CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("cartpole-v1", {}, "Did you mean 'CartPole-v1'"),
        ("Pendulum-v0", {}, "Did you mean 'Pendulum-v1'"),
        ("no_such_module:Thing-v0", {}, "no module 'no_such_module'"),
        (f"{TASKS}:Wakl", {}, "Did you mean 'Walk'"),
        (f"{TASKS.with_name('taks.py')}:Walk", {}, "Did you mean 'tasks.py'"),
        (str(TASKS), {}, "tasks.py:make"),
        (WALK, {"wrappers": ["ClipActon"]}, "Did you mean 'ClipAction'"),
        (WALK, {"kwargs": {"ofset": 1}}, "env.kwargs.ofset"),
        ("Pendulum-v1", {"kwargs": {"gravity": 1}}, "env.kwargs.gravity"),
        ("canter/Point-v0", {"kwargs": {"sise": 1}}, "env.kwargs: .*'sise'"),
        (lambda **kwargs: Walk(**kwargs), {"kwargs": {"ofset": 1}}, "env.kwargs: .*'ofset'"),
        (lambda size: Walk(), {}, "env.kwargs: .*missing .*'size'"),
        (WALK, {"wrappers": ["TimeLimit"]}, "env.wrappers.0: .*'max_episode_steps'"),
        (lambda: 5, {}, "gave int, which is not an environment"),
    ],
)
def test_a_wrong_name_gets_the_nearest_right_one(target, settings, expected):
    with pytest.raises(canter.UsageError, match=expected):
        opened(target, **settings)


@pytest.mark.parametrize(
    ("seconds", "count", "cores", "expected"),
    [
        (15e-6, 16, 8, 0),
        (15e-6, 64, 8, 4),
        (35e-6, 4, 2, 0),
        (35e-6, 8, 2, 2),
        (150e-6, 16, 2, 2),
        (90e-6, 16, 64, 8),
        (100e-6, 16, 64, 8),
        (1.0, 3, 8, 3),
        (1.0, 16, 1, 0),
    ],
)
def test_workers_are_used_only_where_they_pay(seconds, count, cores, expected):
    assert useful_workers(seconds, count, cores) == expected


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["envpool", "gymnax"])
def test_other_backends_keep_final_observations_and_tell_limits_from_terminations(backend):
    pytest.importorskip(backend, reason=f"the {backend} extra is not installed")
    steps, (lane, _) = play("CartPole-v1", 9, backend=backend, max_steps=4)
    assert steps.last[:, 0].sum() == 2
    assert not any(terminal for *_, terminal in lane)
    joined = [lane[t][2] == lane[t + 1][0] for t in range(6)]
    assert joined == [True, True, True, False, True, True]
    with pytest.raises(canter.UsageError, match="Did you mean 'CartPole-v1'"):
        opened("CartPol-v1", backend=backend)


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(canter.UsageError, match=r'pip install "canter\[envpool\]"'):
        opened("CartPole-v1", backend="envpool")
