"""An LSTM, stacked frames and the previous action: learning reads them just as acting did."""

from contextlib import ExitStack

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import RIDDLE, WALK, collect, new_pipeline, opened, rows, tiny
from pytest import approx
from riddle import Riddle
from tasks import UNIT, Walk

import canter
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.core.trees import take, updated
from canter.experience.tape import Tape, rows_of
from canter.networks.lstm import LSTM, scan_steps
from canter.training.build.environments import find_factory
from canter.training.build.parts import build_parts

EVERYTHING = {"memory": 8, "previous_action": True, "sequence": 5, "burn_in": 2}


def test_one_lstm_step_by_hand():
    lstm = LSTM(1, 1, None)
    lstm = updated(lstm, input_layer=updated(lstm.input_layer, weight=np.float32([[0, -1, 1, 0]])))
    state, first = np.float32([[0, 2], [0, 2]]), np.array([[False, True]])
    outputs, state = lstm(np.ones((1, 2, 1), np.float32), state, first)
    # Every gate is half open, and the second lane's cell starts again from zero.
    cells = np.array([1, 0]) + np.tanh(1) / 2
    assert np.array(state) == approx(np.stack([np.tanh(cells) / 2, cells], axis=1), rel=1e-5)
    assert np.ravel(outputs) == approx(np.array(state[:, 0]))


def test_the_lstms_own_derivative_is_the_plain_one():
    rng = np.random.default_rng(0)
    lstm, first = LSTM(3, 4, rng), rng.random((6, 2)) < 0.3
    inputs, state = (rng.standard_normal(shape, np.float32) for shape in ((6, 2, 3), (2, 8)))

    def plain(lstm, inputs, state, first):
        halves = tuple(jnp.split(state, 2, axis=1))
        end, outputs = scan_steps(
            lstm.recurrent, halves, lstm.input_layer(inputs), ~first[..., None]
        )
        return outputs, jnp.concatenate(end, axis=1)

    def gradients(run):
        loss = lambda *given: sum(jnp.sin(part).sum() for part in run(*given, first))  # noqa: E731
        return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1, 2)))(lstm, inputs, state))

    for ours, reference in zip(gradients(LSTM.__call__), gradients(plain), strict=True):
        assert np.array(ours) == approx(np.array(reference), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "padding"),
    [(RIDDLE, "first"), (WALK, "first"), (WALK, "zeros")],
    ids=["episodes of 3", "uneven episodes", "padded with zeros"],
)
def test_sequences_replay_the_probabilities_that_acting_had(target, padding, tmp_path):
    """With the policy held still, any difference in what it remembers would move the ratio."""
    env = {"frame_stack": 3} | ({"kwargs": {"delay": 2}} if target == RIDDLE else {})
    still = {"learning_rate": 0, "critic_learning_rate": 0}
    network = EVERYTHING | {"log_std": -5, "frame_padding": padding}
    settings = tiny(env=env, network=network, learner=still)
    canter.train(target, steps=384, out=tmp_path, settings=settings)
    # The first update alone reads its inputs by other statistics than acting did.
    assert [row["policy/kl"] for row in rows(tmp_path)[1:]] == approx([0] * 2, abs=1e-7)


@pytest.mark.slow
def test_statistics_for_each_frame_start_as_the_shared_ones_do():
    shared, apart = (
        canter.train(
            WALK,
            steps=128,
            settings=tiny(env={"frame_stack": 2}, network={"inputs": {"observation": own}}),
        ).policy.preprocessor.moments["observation"]
        for own in ({}, {"per_frame": True})
    )
    assert np.asarray(apart.mean) == approx(np.stack([shared.mean] * 2), abs=1e-6)


def on_a_tape(kind, ticks):
    with opened(Walk, count=1, frame_stack=3) as envs:
        settings = tiny(kind, env={"count": 1}, network=EVERYTHING)
        pipeline = new_pipeline(envs.env_info.behaviour, settings)
        steps = collect(envs, ticks, pipeline.policy)
    rows, present = rows_of(steps, pipeline.learner.critic_memory_size)
    tape = Tape.empty(pipeline.row_layout, 2 * ticks, 1, frames=3).append(rows, present)
    return pipeline, steps, pipeline._with_critic_memory(tape, present)


def read(tape, start, count):
    return tape.read(jnp.array([start]), jnp.array([0]), count)[0]


@pytest.mark.slow
def test_a_window_from_anywhere_gives_what_the_whole_history_does():
    pipeline, steps, tape = on_a_tape("sac", 40)
    assert steps.first.sum() > 1

    @jax.jit
    def values(rows):
        return pipeline.learner.values(pipeline.policy.read(rows), rows, None)

    whole = np.array(values(read(tape, 0, 40)))
    for start in (3, 21, 30):
        assert np.array(values(read(tape, start, 8))) == approx(whole[start : start + 8], abs=1e-5)


@pytest.mark.slow
def test_burn_in_refreshes_a_stale_state():
    pipeline, _, tape = on_a_tape("td3", 8)
    lead, true = read(tape, 0, 4), read(tape, 4, 3)
    policy_input = updated(true.policy_input, memory=true.policy_input.memory + 1)
    stale = updated(true, policy_input=policy_input, critic_memory=true.critic_memory + 1)
    burned_in = jax.jit(type(pipeline.learner).burned_in)
    for has_lead, expected in jax.device_get([(True, true), (False, stale)]):
        found = take(burned_in(pipeline.learner, lead, jnp.array([has_lead]), stale), 0)
        assert np.array(found.policy_input.memory) == approx(
            expected.policy_input.memory[0], abs=1e-6
        )
        assert np.array(found.critic_memory) == approx(expected.critic_memory[0], abs=1e-6)


class Seesaw(gymnasium.Env):
    """Shows nothing, and pays for each action that differs from the one before."""

    observation_space, action_space = UNIT, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.previous, self.age = None, 0
        return [0.0], {}

    def step(self, action):
        reward, self.previous, self.age = action != self.previous, action, self.age + 1
        return [0.0], float(reward), self.age == 6, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(("sees_it", "best"), [(True, 6), (False, 1)])
def test_the_previous_action_is_an_input(sees_it, best):
    settings = tiny(
        "dqn", network={"previous_action": sees_it}, rewards={"extrinsic": {"gamma": 0}}
    )
    agent = canter.train(Seesaw, steps=1500, settings=settings)
    assert canter.evaluate(agent, Seesaw, episodes=1).mean_return == best


@pytest.mark.slow
def test_act_carries_all_memory_in_its_second_result(tmp_path):
    env = {"kwargs": {"delay": 4}, "frame_stack": 2}
    settings = tiny(env=env, network=EVERYTHING | {"sequence": 8})
    canter.train(RIDDLE, steps=12_000, out=tmp_path, settings=settings)
    agent, riddle = canter.load(tmp_path), Riddle(delay=4)

    def play(seed, remembers):
        (observation, _), memory, is_over = riddle.reset(seed=seed), None, False
        while not is_over:
            action, memory = agent.act(observation, memory if remembers else None)
            observation, reward, is_over, _, _ = riddle.step(action)
        return reward

    assert np.mean([play(seed, remembers=True) for seed in range(20)]) == 1
    assert np.mean([play(seed, remembers=False) for seed in range(20)]) < 0.8


def test_a_window_is_never_shorter_than_the_settings_say():
    def sizes(**given):
        layers = SettingLayers()
        layers.add({"env": {"id": WALK, "count": 128, "workers": 0}, "network.memory": 4}, "")
        layers.add(given | {"evaluation.every": 0}, "")
        with ExitStack() as stack:
            factory = find_factory(resolve(layers), None, stack)
            settings = build_parts(layers, factory, {}, stack).settings
        return settings.network.sequence, settings.learner.rollout, settings.learner.batch

    assert sizes(network={"sequence": 64}) == (64, 64, 256)
    assert sizes(learner={"rollout": 8}) == (8, 8, 128)
    with pytest.raises(canter.UsageError, match=r"longer than learner\.rollout, 8"):
        sizes(network={"sequence": 64}, learner={"rollout": 8})
