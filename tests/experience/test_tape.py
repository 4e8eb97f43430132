"""The tape against a plain list for each lane."""

import collections
import functools
from unittest import mock

import jax
import numpy as np
import pytest
from by_hand import BLOCK, LANES, append, block_tags, blocks, filled, store_append, tagged
from helpers import collect, opened
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from tasks import Counter

from canter.collect.action_log import ActionLog
from canter.collect.episodes import EpisodeTracker, StepOutcomes
from canter.core.records import Rows
from canter.core.trees import updated
from canter.experience.priorities import SumTree
from canter.experience.store import Store, WindowStarts
from canter.experience.tape import Tape, row_bytes, rows_of

draw = jax.jit(Store.draw, static_argnums=(2, 3))


@jax.jit
def whole(tape):
    return tape.newest(tape.ring.size, tape.ring.capacity - 1)


@functools.partial(jax.jit, static_argnums=(2, 3))
def sample(tape, key, count, length):
    return tape.window(*tape.ring.draw(key, count), length)


def is_transition(lane, position):
    return position + 1 < len(lane) and not lane[position + 1][1]


@pytest.mark.parametrize("capacity", [4, 11])
@given(history=blocks)
def test_a_whole_read_gives_each_lanes_newest_rows(capacity, history):
    tape, model = filled(capacity, history)
    window = jax.device_get(whole(tape))
    for index, lane in enumerate(model):
        assert window.rows.reward[: len(lane), index].tolist() == [tag for tag, _ in lane]
        assert window.valid[:, index].tolist() == [
            is_transition(lane, t) for t in range(capacity - 1)
        ]


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [4, 11])
@given(history=blocks)
def test_sampled_windows_follow_their_lane_and_reach_every_transition(capacity, history):
    tape, model = filled(capacity, history)
    places = {tag: (lane, t) for lane in model for t, (tag, _) in enumerate(lane)}
    window = jax.device_get(sample(tape, jax.random.key(0), 600, 3))
    seen = set()
    for tags, valid in zip(window.rows.reward.T, window.valid.T, strict=True):
        if not valid.any():
            continue
        lane, start = places[tags[0]]
        assert valid.tolist() == [is_transition(lane, start + t) for t in range(3)]
        expected = [tag for tag, _ in lane[start : start + 4]]
        assert tags[: len(expected)].tolist() == expected
        seen |= {tags[0]} if valid[0] else set()
    assert seen == {tag for tag, place in places.items() if is_transition(*place)}


def test_sampling_is_uniform_over_lanes_of_different_lengths():
    present = np.arange(BLOCK)[:, None] < np.array([6, 0, 2])
    tape, _ = filled(11, [(present, np.zeros_like(present))])
    counts = collections.Counter(sample(tape, jax.random.key(0), 6000, 1).rows.reward[0].tolist())
    assert list(counts.values()) == pytest.approx([1000] * 6, rel=0.15)


@given(history=blocks)
def test_a_tape_comes_back_whole_from_its_tensors(history):
    tape, model = filled(11, history)
    tensors = tape.to_tensors("")
    assert len(tensors["rows.reward"]) == max(map(len, model))
    with mock.patch("canter.experience.tape._PIECE_BYTES", 2 * 4 * LANES):
        restored = filled(11, [])[0].refilled(tensors, "")
    assert jax.tree.all(jax.tree.map(np.array_equal, restored, tape))


def test_the_last_observation_survives_a_wrapped_replay():
    with opened(Counter, count=1) as envs:
        steps, layout = collect(envs, 20), Rows.layout(envs.env_info.behaviour, 0, 0)
    tape = append(Tape.empty(layout, 8, 1), *rows_of(steps))
    window = jax.device_get(sample(tape, jax.random.key(0), 200, 1))
    before, after = window.rows.policy_input.observation["observation"][:, window.valid[0], 0]
    assert set(zip(before, after, strict=True)) == {(0, 1), (1, 2), (2, 3)}
    assert row_bytes(layout) == 4 + 4 + 4 + 3  # One observation, not two.


@given(history=blocks)
def test_stacked_frames_stay_in_their_episode_and_are_never_made_up(history):
    tape, model = filled(11, history)
    window = jax.device_get(whole(updated(tape, frames=3)))
    stacks = window.rows.policy_input.observation["observation"]

    def frames(lane, position):
        """None if one of them has been overwritten."""
        places = [position]
        for _ in range(2):
            places.insert(0, places[0] - (places[0] < 0 or not lane[places[0]][1]))
        return [lane[place][0] for place in places] if places[0] >= 0 else None

    for index, lane in enumerate(model):
        for t in range(len(lane) - 1):
            assert window.valid[t, index] == (is_transition(lane, t) and bool(frames(lane, t)))
            if window.valid[t, index]:
                assert stacks[t : t + 2, index].tolist() == [frames(lane, t), frames(lane, t + 1)]


def test_a_sum_tree_draws_in_proportion_across_its_levels():
    items, priorities = np.array([3, 40, 40, 1500, 7]), np.float32([1, 2, 0.5, 5, 9])
    tree = SumTree.empty(2000).set(items, np.full(5, 30, np.float32), items != 7)
    tree = tree.set(items, priorities, items != 7)
    counts = collections.Counter(tree.draw(jax.random.key(0), 8000).tolist())
    assert counts == pytest.approx({3: 1000, 40: 2000, 1500: 5000}, rel=0.1)


def prioritised(capacity, history):
    store = Store.empty(filled(capacity, [])[0], prioritised=True)
    for number, (present, first) in enumerate(history):
        store = store_append(store, tagged(block_tags(number), first), present)
    return store


@pytest.mark.slow
@given(history=blocks)
def test_priorities_reach_every_transition(history):
    store, (_, model) = prioritised(11, history), filled(11, history)
    positions, lanes, chance = jax.device_get(draw(store, jax.random.key(0), 600, 1))
    drawn = set(zip(lanes[chance > 0].tolist(), positions[chance > 0].tolist(), strict=True))
    assert drawn == {
        (index, t) for index, lane in enumerate(model) for t in range(11) if is_transition(lane, t)
    }


@pytest.mark.slow
def test_errors_set_the_chance_of_a_draw_and_new_rows_get_the_highest():
    present = np.arange(BLOCK)[:, None] < np.array([4, 0, 0])
    opening = present & (np.arange(BLOCK)[:, None] == 0)
    store = prioritised(11, [(present, opening)])
    places = WindowStarts(np.arange(3), np.zeros(3, int), None)
    store = store.with_errors(places, np.float32([[1, -4, 9]]), np.ones((1, 3), bool), 0.5)
    store = store_append(store, tagged(block_tags(1), np.zeros_like(opening)), opening)
    positions, _, chance = jax.device_get(draw(store, jax.random.key(0), 90_000, 1))
    assert np.bincount(positions) == pytest.approx([10_000, 20_000, 30_000, 30_000], rel=0.05)
    assert chance == pytest.approx(np.array([1, 2, 3, 3])[positions], rel=1e-4)

    # A window of two is drawn as often as its transitions are together, each from two starts.
    positions, _, chance = jax.device_get(draw(store, jax.random.key(0), 9000, 2))
    assert chance == pytest.approx(np.array([3, 5, 6, 3])[positions], rel=1e-4)
    assert np.bincount(positions)[1:] == pytest.approx([2500, 3000, 1500], rel=0.1)


@given(st.lists(arrays(bool, (2, BLOCK, LANES), fill=st.nothing()), min_size=1, max_size=4))
def test_episodes_and_their_actions_are_tracked_across_blocks(history):
    tracker, action_log = EpisodeTracker(np.zeros(LANES), np.zeros(LANES, int)), ActionLog(LANES, 1)
    model = [[] for _ in range(LANES)]
    for number, (last, faulty) in enumerate(history):
        rewards = np.arange(BLOCK * LANES, dtype=np.float32).reshape(BLOCK, LANES) + number
        first, expected, faulty = np.zeros_like(last), [], faulty & ~last
        for time, lane in np.ndindex(BLOCK, LANES):
            first[time, lane] = not model[lane]
            model[lane].append(rewards[time, lane])
            if last[time, lane]:
                expected.append((sum(model[lane]), len(model[lane])))
            if last[time, lane] or faulty[time, lane]:
                model[lane] = []
        episodes = tracker.add(StepOutcomes(rewards, first, np.ones_like(last), faulty, last, last))
        assert list(zip(episodes.returns, episodes.lengths, strict=True)) == expected

        ages = np.array([len(lane) for lane in model])
        action_log.extend(rewards[..., None], ages)
        actions = ActionLog.unpack(action_log.pack(), ages)
        assert [actions[len(actions) - age :, n, 0].tolist() for n, age in enumerate(ages)] == model


def test_an_endless_episode_stops_being_recorded(monkeypatch):
    monkeypatch.setattr("canter.collect.action_log.MAX_LENGTH", 10)
    action_log = ActionLog(1, 1)
    for age in (6, 12, 18):
        action_log.extend(np.ones((6, 1, 1), np.float32), np.array([age]))
    assert len(action_log.pack()) == 0
    assert ActionLog.unpack(action_log.pack(), np.array([18])) is None
