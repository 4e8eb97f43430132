"""Agents that do not step together: their lanes, and the steps that they leave."""

import jax
import numpy as np
import pytest
from by_hand import BEHAVIOUR, Stage
from helpers import new_pipeline, tiny
from pytest import approx

from canter.collect.acting_policy import ActingPolicy
from canter.collect.multiagent import agent_table
from canter.experience.tape import rows_of
from canter.learners.rollout import Rollout
from canter.maths.returns import piece_ends


def test_agents_are_told_apart_by_id_and_ends_come_first():
    stage = Stage()
    assert len(stage.tick((7, 10), (3, 20), (9, 0, "done"))) == 2
    assert len(stage.tick()) == 0
    assert len(stage.tick((3, 30), (3, 21, "done"), (3, 22, "done"))) == 1
    assert len(stage.tick((7, 11, "done", "interrupted"))) == 0
    actions = stage.tick((5, 40), (3, 31), (6, 50))
    stage.tick((6, 51), (5, 41))
    assert stage.transitions() == [
        (10, 11, True, True, False),
        (20, 21, True, True, True),
        (30, 31, True, False, False),
        (40, 41, True, False, False),
        (50, 51, True, False, False),
    ]
    assert stage.steps.action.continuous[stage.steps.reward == 51] == actions[2]


def test_a_fault_drops_the_steps_around_it_and_a_restart_drops_what_was_pending():
    stage = Stage()
    for entry in [(1, 1), (1, 2), (1, 0, "faulty"), (1, 4), (1, 5)]:
        stage.tick(entry)
    stage.agent_table.forget([0])
    stage.tick((1, 10))
    stage.tick((1, 11))
    assert [each[:3] for each in stage.transitions()] == [
        (1, 2, True),
        (4, 5, True),
        (10, 11, True),
    ]
    assert stage.steps.faulty.sum() == 2


@pytest.mark.parametrize(("says_so", "most"), [(True, 4), (False, 16)])
def test_lanes_stay_few_while_ids_keep_changing(says_so, most, monkeypatch):
    monkeypatch.setattr(agent_table, "PATIENCE", 10)
    stage = Stage()
    for agent in range(1, 300):
        stage.tick((0, agent), (agent, 1), *[(agent - 1, 2, "done")] * (says_so and agent > 1))
    assert len(stage.agent_table.records) <= most
    assert stage.agent_table.records["length"].max() == 298


def test_a_block_ends_early_when_it_would_be_mostly_padding():
    stage = Stage()
    stage.tick(*((agent, 0) for agent in range(256)))
    while not stage.packer.is_full(1000):
        stage.tick((0, 1))
    assert stage.packer.count == 64


def test_an_update_replays_the_memory_that_each_agent_acted_with():
    pipeline = new_pipeline(
        BEHAVIOUR, tiny(network={"memory": 4, "sequence": 3, "previous_action": True})
    )
    stage, rng = Stage(pipeline.policy), np.random.default_rng(0)
    stage.group.set_policy(ActingPolicy(pipeline.policy, deterministic=True))
    for _ in range(40):
        agents = rng.permutation(5)[:3].tolist()
        stage.tick(*((x, rng.normal(), *["done"] * (rng.random() < 0.15)) for x in agents))
    steps = stage.packer.take()[1]

    @jax.jit
    def replayed(steps):
        _, window = pipeline._rollout(pipeline.empty_store(8).tape, steps)
        learner = pipeline.learner
        rows, samples, counted = Rollout.of(
            pipeline.rewards(window), learner, learner.settings
        ).whole(learner)
        mode = learner.policy.actor.over(learner.policy.read(rows), rows).mode()
        return mode.continuous, samples.action.continuous, counted

    again, taken, counted = jax.device_get(replayed(steps))
    assert counted.sum() == steps.decided.sum() > 80
    assert again[counted] == approx(taken[counted], abs=1e-7)


@pytest.mark.parametrize("priority", ["none", "td"])
def test_a_replay_keeps_its_newest_rows_as_its_lanes_grow(priority):
    pipeline = new_pipeline(BEHAVIOUR, tiny("sac", replay={"size": 24, "priority": priority}))
    stage = Stage()
    for tick in range(10):
        stage.tick((0, tick), *[(1, 50 + tick)] * (tick < 3))

    @jax.jit
    def drawn(steps):
        wider = pipeline.empty_store(4).taking_over(pipeline.empty_store(2).append(*rows_of(steps)))
        return wider.tape.window(*wider.draw(jax.random.key(0), 200, 1)[:2], 1)

    window = jax.device_get(drawn(stage.packer.take()[1]))
    before, after = window.rows.policy_input.observation["observation"][..., 0]
    assert set(before.tolist()) == {4, 5, 6, 7, 8, 50, 51}
    assert (after == before + 1)[window.valid[0]].all()


def test_a_horizon_is_counted_from_each_episodes_start():
    valid = np.array([1, 1, 1, 1, 1, 0, 1, 1, 1], bool)[:, None]
    assert np.flatnonzero(piece_ends(valid, 2) & valid).tolist() == [1, 3, 7]
