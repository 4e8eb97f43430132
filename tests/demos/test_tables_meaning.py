"""What a table's rows and columns are taken to mean: episodes, spaces, words and masks."""

import re

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from gymnasium import spaces
from table_logs import logged_actions, read, recording_of, steps, write

from canter import UsageError
from canter.demos.fitting import behaviour_of, rows_and_split
from canter.envs.describe import describe
from canter.envs.settings import EnvSettings
from canter.experience.demonstrations import Demonstrations
from canter.experience.held_out import random_episodes

XU = {"observation": "x", "action": "u", "reward": "r"}


def seen(rows, name="observation"):
    return rows.policy_input.observation[name].squeeze().tolist()


def env_behaviour(observation, action, *, masked=False, **settings):
    return describe(observation, action, EnvSettings(**settings), masked=masked)


def box(*shape, low=-1.0, high=1.0):
    return spaces.Box(low, high, shape)


def test_rows_with_no_episode_column_end_only_where_a_flag_says():
    table = steps(r=[1, 2, 4, 8, 16, 32], done=[0, 1, 0, 0, 0, 0], limit=[0, 1, 0, 1, 0, 0])
    assert recording_of(table, **XU).mean_return == 63
    data = XU | {"termination": "done", "truncation": "limit"}
    assert recording_of(table, **data).mean_return == 63 / 3
    rows = read(table, **data)[1]
    assert seen(rows) == [0, 0.5, 0.5, 1, 1.5, 2, 2.5]
    assert rows.reward.tolist() == [0, 1, 2, 0, 4, 0, 16]
    assert np.flatnonzero(rows.terminal).tolist() == [2]


def test_a_termination_within_an_id_starts_another_episode_and_single_rows_count():
    table = steps(r=[1, 2, 4, 8, 16, 32], e=[7, 7, 7, 7, 8, 9], done=[0, 1, 0, 0, 0, 1])
    data = XU | {"episode": "e", "termination": "done"}
    assert recording_of(table, **data).mean_return == 63 / 4
    rows = read(table, **data)[1]
    assert np.flatnonzero(rows.first).tolist() == [0, 3, 5, 6]
    assert rows.reward[~rows.first].tolist() == [1, 2, 4, 32]


@pytest.mark.parametrize(
    "times",
    [
        [2, 10, 1, 2.5, 0, 3],
        [f"2024-03-01 {hour:02}:00" for hour in (2, 10, 1, 3, 0, 4)],
        [
            f"2024-03-01T{x}"
            for x in ("02:00Z", "10:00Z", "03:00+02:00", "03:00Z", "00:00Z", "04:00Z")
        ],
        ["03.01.2024", "01.06.2024", "02.01.2024", "01.02.2024", "31.12.2023", "01.03.2024"],
        np.array([2, 10, 1, 3, 0, 4], "datetime64[s]"),
    ],
    ids=["numbers", "times", "zones", "day first", "typed"],
)
def test_a_column_orders_each_episodes_rows(times):
    table = steps(x=np.arange(6), e=["b", "a"] * 3, t=times)
    assert seen(read(table, **XU, episode="e")[1]) == [1, 3, 5, 0, 2, 4]
    assert seen(read(table, **XU, episode="e", order="t")[1]) == [3, 5, 1, 4, 2, 0]


def test_a_split_table_gives_the_tape_that_splitting_its_rows_does():
    rng = np.random.default_rng(0)
    table = steps(300, e=rng.integers(20, size=300), r=rng.random(300), done=rng.random(300) < 0.1)
    recording = recording_of(table, **XU, episode="e", termination="done")
    behaviour, split = behaviour_of(recording, EnvSettings()), random_episodes(recording.first, 0.2)
    plain, _ = rows_and_split(behaviour, recording, {}, None)
    ordered, rest = rows_and_split(behaviour, recording, {}, split)
    assert seen(plain) != seen(ordered)
    tapes = Demonstrations.of(plain, 1, split=split), Demonstrations.of(ordered, 1, split=rest)
    jax.tree.map(np.testing.assert_array_equal, *tapes)


@pytest.mark.parametrize(
    ("values", "data", "space"),
    [
        ([0, 1, 1, 0, 1, 0], {}, "discrete int64[] from 0 to 1"),
        ([1.0, 3, 2, 1, 1, 1], {}, "discrete int64[] from 1 to 3"),
        ([True, False] * 3, {}, "discrete int64[] from 0 to 1"),
        ([0, 50, 3000] * 2, {}, "discrete int64[] among 0, 50, 3000"),
        ([0, 2] * 3, {"bounds": {"u": [0, 3]}}, "discrete int64[] from 0 to 3"),
        ([0, 2] * 3, {"continuous": "u"}, "box float32[1] from 0 to 2"),
        ([0.5, 1.5] * 3, {"discrete": "u"}, "discrete float32[] among 0.5, 1.5"),
        ([0.5, 1.5] * 3, {"bounds": [-2, 2]}, "box float32[1] from -2 to 2"),
        (np.arange(6) + 2.0**30 + 0.5, {}, "box float64[1] from 1.07374e+09 to 1.07374e+09"),
        ([[0, 1], [2, 0]] * 3, {}, "discrete int64[2] from 0 to 2"),
        ([[0, 50], [50, 0]] * 3, {}, "discrete int64[2] among 0, 50; 0, 50"),
        ([[0.5, 1], [2, 0]] * 3, {}, "box float32[2] from 0 to 2"),
    ],
)
def test_an_action_space_comes_from_the_data_and_gives_its_actions_back(values, data, space):
    behaviour, rows = read(steps(u=values), **XU, **data)
    assert str(behaviour.action) == f"action: {space}"
    actions = logged_actions(behaviour, rows)["action"]
    np.testing.assert_allclose(actions.ravel(), np.ravel(values[:5]), atol=1e-6, rtol=0)


def test_many_whole_numbers_are_continuous_and_a_constant_stays_what_it_is(caplog):
    table = steps(30, u=np.arange(30), v=np.full(30, 7))
    behaviour, rows = read(table, observation="x", action=["u", "v"])
    leaf = behaviour.action.leaves["action"]
    assert (leaf.kind, leaf.low, leaf.high) == ("box", (0, 7), (29, 7))
    assert (logged_actions(behaviour, rows)["action"][:, 1] == 7).all()
    assert "'v' is the same in every row" in caplog.text
    assert not rows.reward.any()


def test_words_are_numbered_in_sorted_or_in_stated_order():
    table = steps(m=["on", " off ", "Auto"] * 2, g=["P", "1", "2"] * 2)
    behaviour, rows = read(table, observation=["m", "x"], action="u")
    assert behaviour.columns.observation[0].words == ("Auto", "off", "on")
    assert seen(rows, "observation.m") == [2, 1, 0] * 2
    words = {"m": ["off", "on", "boost", "auto"], "g": ["P", 1, 2]}
    behaviour, rows = read(table, observation="m", action=["u", "g"], words=words)
    assert seen(rows) == [1, 0, 3] * 2
    assert behaviour.codec.branches == (3,)
    assert rows.action.discrete[1:, 0].tolist() == [0, 1, 2, 0, 1]


def test_another_table_is_read_by_the_agents_words_names_and_bounds():
    data = {"observation": ["x", "y", "m"], "action": "u"}
    behaviour = read(steps(y=np.ones(6), m=["a", "b", "c"] * 2), **data)[0]
    other = steps(2, y=[5, 6], m=["c", "B"], u=[1.7, 0])
    rows = read(other, behaviour, observation=["m", "y", "x"], action="u")[1]
    assert seen(rows, "observation.m") == [2, 1]
    assert seen(rows, "observation.numbers") == [[0, 5], [0.5, 6]]
    assert rows.action.continuous[1, 0] == pytest.approx(2)
    with pytest.raises(UsageError, match=r"row 1 .*column 'm': 'z' is not one of its words"):
        read(other | {"m": ["a", "z"]}, behaviour, **data)


def test_numbers_may_be_discrete_observations():
    table = steps(zone=[3, 5, 4] * 2, code=[80331, 10115] * 3)
    rows = read(table, observation=["zone", "code"], action="u", discrete=["zone", "code"])[1]
    assert seen(rows, "observation.zone") == [3, 5, 4] * 2
    assert seen(rows, "observation.code") == [1, 0] * 3


def test_a_reading_far_from_zero_keeps_its_precision():
    behaviour, rows = read(steps(x=1e9 + np.arange(6) / 8), **XU)
    assert behaviour.observation.offsets == {"observation": (1e9,)}
    assert seen(rows) == (np.arange(6) / 8).tolist()


def test_masks_give_the_number_of_choices():
    masks = np.array([[1, 1, 0], [0, 1, 1]] * 3, bool)
    behaviour, rows = read(steps(u=[0, 1] * 3, m=masks), **XU, mask="m")
    assert behaviour.masked and behaviour.codec.branches == (3,)
    np.testing.assert_array_equal(rows.policy_input.mask, masks)


def test_every_kind_of_object_reads_alike_and_stays_unchanged(tmp_path):
    rng = np.random.default_rng(0)
    images, vectors = rng.integers(256, size=(6, 8, 8, 3), dtype=np.uint8), rng.random((6, 2))
    table = steps(i=images, v=vectors, m=["a", "b"] * 3, e=[1, 0] * 3)
    for array in (images, vectors):
        array.flags.writeable = False
    cells = {name: list(column) for name, column in table.items()}
    frame = pd.DataFrame(cells).astype({"m": "category"}).set_index("e")
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(images)
    arrow = pa.table(cells | {"i": tensors})
    pa.parquet.write_table(pa.table(cells | {"i": images.tolist()}), tmp_path / "log.parquet")
    with_notes = table | {"metadata": {"algorithm": "sac", "weights": np.ones(9)}}
    order = [1, 3, 5, 0, 2, 4]
    for each in (with_notes, frame, arrow, tmp_path / "log.parquet"):
        rows = read(each, observation=["v", "i", "m", "x"], action="u", episode="e")[1]
        found = rows.policy_input.observation
        assert found["observation.i"].dtype == np.uint8
        np.testing.assert_array_equal(found["observation.i"], images[order])
        numbers = np.c_[vectors, table["x"]].astype(np.float32)
        np.testing.assert_array_equal(found["observation.numbers"], numbers[order])
        assert found["observation.m"].tolist() == [1, 1, 1, 0, 0, 0]


def test_a_dataframes_empty_rows_are_skipped():
    frame = pd.DataFrame(steps(3)).reindex([0, 9, 1, 2])
    assert seen(read(frame, **XU)[1]) == [0, 0.5, 1]


@pytest.mark.parametrize(
    ("columns", "data", "message"),
    [
        (
            {"x": [1, 2, np.nan, 4, 5, 6]},
            {},
            "row 2 (counted from 0), column 'x': the cell is empty",
        ),
        ({"x": pd.Series([1, 2, 3, "?", 5, 6])}, {}, "row 3 (counted from 0), column 'x': '?' is"),
        ({"x": [[1, 2]] * 5 + [[1]]}, {}, "row 5 (counted from 0), column 'x': '[1]' is empty, or"),
        ({"x": [[1, 2]] * 5 + [[1, np.inf]]}, {}, "row 5 (counted from 0), column 'x'"),
        ({"x": ["eco", "Eco"] * 3}, {}, "'Eco' is nearly 'eco'"),
        ({"x": ["a", "b", "c", "7", "a", "b"]}, {}, "row 3 (counted from 0), column 'x': '7' is"),
        ({"x": ["a", "b", "NA"] * 2}, {}, "row 2 (counted from 0), column 'x': 'NA' is not"),
        ({"t": ["23:59", "00:01"] * 3}, {"order": "t"}, "'23:59' is neither"),
        ({"x": ["a", None] * 3}, {}, "row 1 (counted from 0), column 'x': the cell is empty"),
        ({"x": [{"a": 1}] * 6}, {}, "cannot be read. Convert the column"),
        ({"x": np.arange(7)}, {}, "'x' has 7 rows, and other columns have 6"),
        ({"r": np.ones((6, 2))}, {}, "the cell holds 2 values"),
        ({"u": np.ones(6)}, {}, "'u' is the same in every row"),
        ({}, {"observation": ["x", "r"]}, "data.reward: 'r' is named in data.observation too"),
        ({}, {"observation": ["x", "U"]}, "data.action: 'u' is named in data.observation too"),
        ({}, {"observation": ["x", "x"]}, "'x' is named twice"),
        ({}, {"episode": "x"}, "has one row and no termination"),
        ({}, {"bounds": [-1, 0.5]}, "row 4 (counted from 0), column 'u'"),
        ({}, {"bounds": {"v": [0, 1]}}, "'v' is not in data.observation or data.action"),
        ({}, {"bounds": {"u": [1, 0]}}, "Swap them"),
        ({"t": ["01/02/2024"] * 6}, {"order": "t"}, "nor a time like 2024-03-01 13:30:00"),
        ({"t": ["2024-03-01"] * 5 + ["soon"]}, {"order": "t"}, "row 5 (counted from 0)"),
        ({"u": [0, 1] * 3, "m": [[1, 0]] * 6}, {"mask": "m"}, "row 1 (counted from 0), the mask"),
        ({"m": [[1, 0]] * 6}, {"mask": "m"}, "2 flag(s), and the actions have 0"),
        ({"u": ["a", "b"] * 3, "m": [[1, 1]] * 6}, {"mask": "m"}, "data.words: list the words"),
    ],
)
def test_what_cannot_be_meant_is_refused(columns, data, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(steps(**columns), **XU | data)


def test_columns_fill_an_environments_entries_by_name_or_else_in_order():
    observation = spaces.Dict(x=box(1), arm=box(2), gear=spaces.Discrete(3))
    behaviour = env_behaviour(
        observation, spaces.Tuple([box(1, low=-2, high=2), spaces.Discrete(4)])
    )
    table = steps(a=np.full(6, 7), b=np.full(6, 8), g=["hi", "lo"] * 3, k=[3, 0] * 3)
    data = {"observation": ["x", "a", "b", "g"], "action": ["u", "k"]}
    rows = read(table, behaviour, **data, words={"g": ["off", "lo", "hi"]})[1]
    assert seen(rows, "observation.x") == table["x"].tolist()
    assert seen(rows, "observation.arm") == [[7, 8]] * 6
    assert seen(rows, "observation.gear") == [2, 1] * 3
    np.testing.assert_allclose(rows.action.continuous[1:, 0], table["u"][:5] / 2, rtol=1e-6)
    assert rows.action.discrete[1:, 0].tolist() == [3, 0, 3, 0, 3]


def test_words_are_not_fitted_to_numbers_that_start_elsewhere():
    table, data = steps(u=["a", "b"] * 3), XU | {"words": {"u": ["a", "b"]}}
    action = spaces.Discrete(3, start=-1)
    with pytest.raises(UsageError, match="numbered from 0"):
        read(table, env_behaviour(box(1), action), **data)
    with pytest.raises(UsageError, match="numbered from 0"):
        env_behaviour(box(1), action, **read(table, **data)[0].env_settings)


def test_an_image_takes_the_environments_axes_and_scale():
    images = np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8)
    rows = read(steps(x=images), env_behaviour(box(3, 8, 8, low=0), box(1)), **XU)[1]
    np.testing.assert_allclose(seen(rows), images.transpose(0, 3, 1, 2) / 255, rtol=1e-6)


@pytest.mark.parametrize(
    ("observation", "action", "columns", "message"),
    [
        (box(3), box(1), {}, "data.observation: the columns x hold 1 value(s) where 3 are needed"),
        (box(1), box(1, high=0.5), {}, "row 4 (counted from 0), column 'u': '0.58"),
        (box(1), spaces.Discrete(2), {"u": [0, 1, 2] * 2}, "'2' is not a choice of the action"),
        (box(1), spaces.Discrete(2), {"u": ["l", "r"] * 3}, "List its words with data.words"),
        (spaces.Discrete(9), box(1), {}, "'0.5' is not a value of the observation"),
        (box(2, 3), box(1), {"x": np.ones((6, 3, 2))}, "'x' has shape (3, 2)"),
    ],
)
def test_columns_that_do_not_fit_an_environment_are_refused(observation, action, columns, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(steps(**columns), env_behaviour(observation, action), **XU)


@pytest.mark.parametrize(
    ("action", "columns"),
    [
        (box(2, low=-2, high=2), {"u": np.linspace(-1.97, 1.99, 6), "v": np.linspace(0, 0.3, 6)}),
        (box(1, low=-2, high=2), {"u": [-2, 2] * 3}),
        (spaces.Discrete(4), {"u": [1, 2] * 3}),
        (spaces.MultiDiscrete([4, 3]), {"u": [0, 3] * 3, "v": [1, 2] * 3}),
        (spaces.Tuple([spaces.Discrete(3), box(1)]), {"u": [0, 1] * 3, "v": [0.1, 0.7] * 3}),
        (spaces.Dict({"v": box(1), "a": box(1)}), {"v": [0.1, 0.7] * 3, "a": [-0.5, 0.2] * 3}),
    ],
)
def test_an_environment_gets_the_actions_that_the_table_holds(action, columns):
    own, rows = read(steps(**columns), observation="x", action=list(columns))
    narrowed = env_behaviour(box(1), action, **own.env_settings)
    assert own.conflict_with(narrowed) is None
    actions = logged_actions(narrowed, rows)
    found = np.hstack([x.reshape(5, -1) for x in actions.values()])
    np.testing.assert_allclose(found, np.transpose(list(columns.values()))[:5], atol=1e-6)
    assert action.contains(narrowed.action.join({name: x[0] for name, x in actions.items()}))
    again = read(steps(**columns), narrowed, observation="x", action=list(columns))[1]
    jax.tree.map(np.testing.assert_array_equal, rows, again)


@pytest.mark.parametrize(
    ("action", "values", "message"),
    [
        (box(1), [0.5, 1.5] * 3, "'u' goes from 0.5 to 1.5, and it has box"),
        (spaces.Discrete(2), [0, 2] * 3, "'u' goes from 0 to 2"),
        (spaces.Discrete(2), [0.1, 0.9] * 3, "'u' was taken for continuous"),
        (spaces.Discrete(2), ["left", "right"] * 3, "data.words lists them"),
        (box(2), [0.1, 0.9] * 3, "1 value(s) where 2 are needed"),
    ],
)
def test_an_environment_that_lacks_the_agents_actions_is_refused(action, values, message):
    own = read(steps(u=values), **XU)[0]
    with pytest.raises(UsageError, match=re.escape(message)):
        env_behaviour(box(1), action, **own.env_settings)


def test_an_agent_from_an_environment_is_still_refused_on_wider_bounds():
    trained = env_behaviour(box(1), box(1))
    wider = env_behaviour(box(1), box(1, low=-2, high=2), **trained.env_settings)
    assert "the action spaces differ" in trained.conflict_with(wider)


@pytest.mark.parametrize("typed", ["O", "10"])
def test_a_mistyped_id_does_not_join_the_steps_around_it(typed, tmp_path):
    ids = ["0", "0", "0", typed, "0", "0", "1", "1"]
    lines = ["day,x,u", *(f"{day},{n},{n / 4}" for n, day in enumerate(ids))]
    with pytest.raises(UsageError, match=f"row 5, column 'day': no other row has the id '{typed}'"):
        read(write(tmp_path, "\n".join(lines)), observation="x", action="u", episode="day")
