"""Unity's .demo files: those that Unity recorded, and small ones in every layout."""

import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from demo_files import counting, demo_bytes, floats, png, record
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc
from helpers import shared, tiny
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pytest import approx

import canter
from canter.demos.finding import read_recording
from canter.experience.demonstrations import DemoSettings
from canter.unity import messages_pb2

PICTURES = np.random.default_rng(0).integers(256, size=(2, 5, 7, 3), dtype=np.uint8)
PICTURE, PLANES = PICTURES[0], PICTURES[0].transpose(2, 0, 1)
FIRST = {"axis_properties": [1, 2, 2]}


@pytest.fixture
def read(tmp_path):
    def run(data, **options):
        (tmp_path / "test.demo").write_bytes(data)
        return read_recording(DemoSettings(demos=str(tmp_path / "test.demo"), **options))

    return run


def test_the_module_is_what_the_proto_file_compiles_to(tmp_path):
    source = Path(messages_pb2.__file__).with_name("messages.proto")
    flags = [f"-I{source.parents[2]}", f"--descriptor_set_out={tmp_path / 'set'}"]
    assert protoc.main(["protoc", *flags, str(source)]) == 0
    compiled = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file[0]
    shipped = FileDescriptorProto.FromString(messages_pb2.DESCRIPTOR.serialized_pb)
    assert re.sub(r" *json_name: .*\n", "", str(compiled)) == str(shipped), "Run `make proto`."


@pytest.mark.slow
def test_every_real_recording_has_the_steps_that_its_source_lists(cli):
    sources = shared("mlagents/SOURCES.md")
    listed = re.findall(r"^\| (demos/\S+) .* (\d+) steps", sources.read_text(), re.M)
    assert len(listed) >= 12
    for name, steps in listed:
        described = json.loads(cli("inspect", sources.parent / name, "--json").out)
        assert (described["kind"], described["steps"]) == ("demonstrations", int(steps))


@pytest.mark.parametrize("name", ["Expert3DBall.demo", "tests/test.demo"])
def test_in_old_and_new_real_recordings_an_action_explains_the_next_tilt(name):
    recording = read_recording(DemoSettings(demos=str(shared(f"mlagents/demos/{name}"))))
    tilt, within = np.diff(recording.observation["observation"][:, 0]), ~recording.first[1:]
    assert np.corrcoef(tilt[within], recording.action["action"][1:, 0][within])[0, 1] > 0.99


@pytest.mark.parametrize(
    ("shift", "led"), [(True, [0.2, 0.3, 0.5, 0.6]), (False, [0.1, 0.2, 0.4, 0.5])]
)
def test_records_become_episodes_with_the_actions_that_led_to_them(shift, led, read):
    recording = read(demo_bytes(counting()), action_shift=shift)
    assert recording.first.tolist() == [1, 0, 0, 1, 0, 0]
    assert recording.terminal.tolist() == [0, 0, 1, 0, 0, 0]
    assert recording.action["action"][~recording.first, 0] == approx(led)
    assert recording.returns.tolist() == [3, 9]


def test_the_shift_is_guessed_from_the_fields_and_from_how_episodes_open(read):
    def second_action(records):
        return read(demo_bytes(records)).action["action"][1, 0]

    old, cleared, new = counting(), counting(), counting()
    cleared[3].ClearField("action")
    for each in new:
        each.action.continuous[:] = each.action.old_values
    assert [second_action(x) for x in (old, cleared, new)] == approx([0.1, 0.2, 0.2])


def test_hybrid_actions_masks_and_time_limits(read):
    action = {"continuous": [0.5], "discrete": [2, 1], "old_values": [9]}
    records = [
        record(floats([0]), forbidden=[0, 1, 0, 0, 0]),
        record(floats([1]), action=action, forbidden=[1], reward=1, group_reward=2),
        record(floats([2]), done=True, interrupted=True),
    ]
    spec = {"continuous": 1, "branch_count": 2, "branches": [3, 2]}
    recording = read(demo_bytes(records, actions=spec))
    assert [x[1:].tolist() for x in recording.action.values()] == [[[0.5], [0]], [[2, 1], [0, 0]]]
    assert recording.mask.tolist() == [[1, 0, 1, 1, 1], [1] * 5, [1] * 5]
    assert (recording.returns.tolist(), recording.terminal.any()) == ([3], False)


GREY = PICTURES.mean(-1).round().transpose(1, 2, 0)
LAYOUTS = {
    "png, channels last": (png([PICTURE], (5, 7, 3)), PICTURE),
    "png, channels first": (png([PICTURE], (3, 5, 7), **FIRST), PICTURE),
    "png, grey": (png([PICTURE], (5, 7, 1)), GREY[..., :1]),
    "png, four channels": (png(PICTURES, (5, 7, 4)), np.dstack(PICTURES)[..., :4]),
    "png, stacked grey": (png(PICTURES, (5, 7, 2), channel_mapping=[0, 0, 0, 1, 1, 1]), GREY),
    "png, mapped": (png([PICTURE], (5, 7, 2), channel_mapping=[1, -1, 0]), PICTURE[..., [2, 0]]),
    "floats, channels last": (floats(PICTURE / 255, axis_properties=[2, 2, 1]), PICTURE),
    "floats, channels first": (floats(PLANES / 255, **FIRST), PICTURE),
    "floats, interleaved": (floats(PICTURE / 255, (3, 5, 7), **FIRST), PICTURE),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_an_image_gives_the_same_bytes(layout, read):
    observation, expected = LAYOUTS[layout]
    recording = read(demo_bytes([record(observation)] * 2), interleaved="interleaved" in layout)
    assert recording.observation["observation"].dtype == np.uint8
    assert np.array_equal(recording.observation["observation"][1], expected)


def test_a_grid_that_is_no_picture_keeps_its_floats(read):
    grids = [np.ones((5, 7, 2)), np.full((5, 7, 2), -0.3)]
    recording = read(demo_bytes([record(floats(grid)) for grid in grids]))
    assert recording.observation["observation"] == approx(np.stack(grids))


@pytest.mark.slow
def test_a_file_says_how_its_observations_are_read(tmp_path):
    sensors = png([PICTURE], (5, 7, 3)), floats(np.eye(3), axis_properties=[4, 1])
    (tmp_path / "a.demo").write_bytes(demo_bytes([record(*sensors, floats([1], role="GOAL"))] * 3))
    agent = canter.train(tmp_path / "a.demo", steps=1, settings=tiny("bc"))
    image, entities, goal = agent.policy.preprocessor.plan
    assert (image.form, entities.form, goal.settings.goal) == ("image", "entities", True)


def test_a_folder_joins_its_files_with_a_break(tmp_path):
    for name in ("a.demo", "b.DEMO"):
        (tmp_path / name).write_bytes(demo_bytes(counting(3, ends=())))
    (tmp_path / "._a.demo").write_bytes(b"an archive's notes")
    (tmp_path / "a.demo.meta").write_text("guid: 0")
    assert read_recording(DemoSettings(demos=str(tmp_path))).first.tolist() == [1, 0, 0, 1, 0, 0]
    (tmp_path / "c.demo").write_bytes(demo_bytes([record(floats([1, 2]))]))
    with pytest.raises(canter.UsageError, match=r"(?s)a\.demo: .*\[1\].*c\.demo: .*\[2\]"):
        read_recording(DemoSettings(demos=str(tmp_path)))


@pytest.mark.parametrize(("lost", "whole"), [(0, 6), (3, 5)])
def test_a_recording_that_was_never_closed_gives_its_whole_records(lost, whole, read, caplog):
    data = demo_bytes(counting(), closed=False)
    assert len(read(data[: len(data) - lost]).first) == whole
    assert f"never closed. Its {whole} whole records" in caplog.text


def huge_png():
    observation = png([PICTURE], (5, 7, 3))
    observation.png = observation.png[:16] + b"\0\1\0\0" * 2 + observation.png[24:]
    return observation


BAD_FILES = {
    r"record 5 of 6: .* cut short": demo_bytes(counting())[:-45],
    "its header: .* cut short": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "holds no records": demo_bytes([], closed=False),
    r"record 2 of 2: .* shape \[2\]": demo_bytes([record(floats([0])), record(floats([0, 1]))]),
    "record 1 of 1: .* NaN": demo_bytes([record(floats([np.nan]))]),
    "among the choices": demo_bytes([record(floats([0]), action={"discrete": [3]})], old_sizes=[3]),
    "not of 5x7 pixels": demo_bytes([record(huge_png())]),
    "too many for a file": demo_bytes([record(floats([0], (2000, 2000, 3)))]),
    "2000000000 continuous": demo_bytes(counting(), actions={"continuous": 2 * 10**9}),
}


@pytest.mark.parametrize("problem", BAD_FILES)
def test_a_bad_file_is_refused_with_the_cause(problem, read):
    with pytest.raises(canter.UsageError, match=rf"test\.demo.*{problem}"):
        read(BAD_FILES[problem])


def sample_file(closed):
    seen = png(PICTURES[:, :2, :2], (2, 2, 2), channel_mapping=[0, 0, 0, 1, 1, 1]), floats([1, 2])
    fields = {"action": {"continuous": [0.5], "discrete": [1]}, "forbidden": [0, 0, 1]}
    records = [record(*seen, done=n == 1, **fields) for n in range(3)]
    return demo_bytes(records, closed, actions={"continuous": 1, "branches": [3]})


places = st.integers(0, len(sample_file(True)))
patches = st.binary(max_size=3) | st.sampled_from([b"\xff\xff\xff\xff\x07", b"\xff" * 10])


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=600)
@given(st.booleans(), st.lists(st.tuples(places, patches, st.booleans()), max_size=3), places)
def test_a_cut_or_altered_file_is_refused_or_valid_and_stays_small(read, closed, edits, cut):
    data = bytearray(sample_file(closed))
    for place, patch, overwrites in edits:
        data[place : place + len(patch) * overwrites] = patch
    tracemalloc.start()
    try:
        recording = read(data[:cut] if cut % 2 else data)
    except canter.UsageError as error:
        assert "test.demo" in str(error)
    else:
        leaves = recording.observation_space.leaves | recording.action_space.leaves
        for name, values in (recording.observation | recording.action).items():
            assert values.shape == (len(recording.first), *leaves[name].shape)
            assert np.isfinite(values).all()
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 2**24
