"""POCA: what an agent is told of its groupmates, and a task that needs the group's reward."""

import pytest
from by_hand import BEHAVIOUR, Stage, as_entries
from helpers import SACRIFICE, assert_resumes_exactly, new_policy, rows, tiny

import canter
from canter.collect.multiagent.group_tracker import GroupTracker
from canter.core import groups
from canter.core.settings import merge

PAIR = {"agents": {"*": {"group": "pair"}}}


def test_an_agent_that_leaves_is_credited_with_what_its_group_next_sees_and_earns():
    stage, group_tracker, done = Stage(), GroupTracker(new_policy(BEHAVIOUR), mates=2), []
    for entries in (
        [{"agent": 1, "seen": 10}, {"agent": 2, "seen": 20}, {"agent": 3, "seen": 30, "group": 2}],
        [{"agent": 1, "seen": 11, "done": True, "reward": -1, "group_reward": 2}],
        [{"agent": 3, "seen": 31, "group": 2, "reward": 50}],
        [{"agent": 2, "seen": 21, "reward": 4, "group_reward": 7}],
        [{"agent": 2, "seen": 22, "done": True}, {"agent": 1, "seen": 40}],
    ):
        arrivals = as_entries(*entries)
        moves, records = group_tracker.complete(
            stage.agent_table.receive(arrivals), arrivals, stage.agent_table
        )
        stage.group.act(stage.rng)
        group_tracker.note_actions(stage.agent_table)
        for move, own in zip(moves.after, records, strict=True):
            mates = [
                x["seen"]["observation"][x["present"]].ravel().tolist()
                for x in (own["before"], own["after"])
            ]
            earned = move["reward"] + move["group_reward"] + own["shared"]
            done.append((move["agent"], *mates, earned, own["has_left"], own["is_over"]))
    assert done == [
        (3, [], [], 50, False, False),
        (1, [20], [21], -1 + 7 + 4, True, False),
        (2, [10], [], 4 + 7 - 1, False, False),
        (2, [], [], 0, False, True),
    ]
    assert set(group_tracker.columns(records, "after")) == set(
        groups.group_columns(BEHAVIOUR, 0, 2)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sections", "is_solved"),
    [
        ("poca", {}, True),
        ("poca", {"network": {"memory": 8, "sequence": 4}, "env": {"frame_stack": 2}}, True),
        ("ppo", {}, False),
    ],
    ids=["poca", "poca with a past", "ppo"],
)
def test_only_poca_learns_to_give_itself_up(kind, sections, is_solved, tmp_path):
    settings = tiny(
        kind,
        env=PAIR | {"kwargs": {"length": 5}},
        learner={"learning_rate": 0.003, "entropy": 0.1, "hold": 1},
        network={"attention": 16, "normalize": False},
        checkpoint={"every": 15_000},
    )
    agent = canter.train(SACRIFICE, steps=16_000, out=tmp_path, settings=merge(settings, sections))
    success = canter.evaluate(agent, tmp_path / "config.yaml", 50).success_rate
    assert success > 0.9 if is_solved else success < 0.5
    if kind == "poca":
        assert (
            rows(tmp_path)[-1]["critic/baseline_loss"] < rows(tmp_path)[2]["critic/baseline_loss"]
        )
        assert_resumes_exactly(tmp_path)
