"""Each release of Unity's package: an agent must see in training what its model is fed later."""

import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from demo_files import demo_bytes, floats, png, record
from helpers import tiny, write_settings
from players import base_port, block, build_player, notes
from pytest import approx

import canter
from canter.demos.finding import read_recording
from canter.envs.multiagent.unity import UnityEnv
from canter.envs.multiagent.unity_behaviours import UnityBehaviour
from canter.envs.settings import EnvSettings
from canter.envs.starts.samplers import Sampler
from canter.experience.demonstrations import DemoSettings
from canter.training.build import demonstrations
from canter.unity.messages_pb2 import AgentInfo, BehaviourSpec, DemoRecord

sys.path.append(str(Path(__file__).parents[1] / "support/stand_in"))
import gallery
from packages import RELEASES, Package
from sensors import Camera, Grid

SPEC = BehaviourSpec(name="A", old_sizes=[2])
GREY_ROUNDING = 0.34 / 255


def assert_as_fed(seen, package, episode, age, only=""):
    """`seen` holds one step's values for each sensor of the gallery."""
    sensors = gallery.sensors_at(package, int(episode), int(age), False, only)
    for values, sensor in zip(seen, sensors, strict=True):
        values = values / 255 if values.dtype == np.uint8 else values
        np.testing.assert_allclose(values, sensor.fed, 0, GREY_ROUNDING, err_msg=sensor.name)


def assert_recorded_as_fed(recording, package, only=""):
    for row in zip(*recording.observation.values(), strict=True):
        assert_as_fed(row, package, *row[-1], only)


def write_demo(file, package, is_compressed, episodes, only=""):
    spec, records = gallery.recorded(package, episodes, is_compressed, only)
    file.write_bytes(demo_bytes([DemoRecord(**fields) for fields in records], **spec))
    return str(file)


def open_game(folder, *arguments, **kwargs):
    player = build_player(folder, *arguments)
    settings = EnvSettings(id=f"unity:{player}", count=1, kwargs={"port": base_port(), **kwargs})
    return player, closing(UnityEnv(settings, 0, 0, is_contest=False))


@pytest.mark.parametrize("is_compressed", [True, False])
@pytest.mark.parametrize("release", RELEASES)
def test_live_and_recorded_observations_are_what_the_model_is_fed(release, is_compressed, tmp_path):
    package = Package(release)
    spec, records = gallery.recorded(package, 1, is_compressed)
    infos = [AgentInfo(**fields["info"]) for fields in records]
    live = UnityBehaviour(BehaviourSpec(**spec), infos[0], package.number, EnvSettings(), None)
    for age, info in enumerate(infos):
        seen = live.read([info], 0, 0)["seen"][0]
        assert_as_fed([seen[name] for name in live.behaviour.observation.leaves], package, 0, age)
        assert seen["action_mask"].tolist() == [x != age % 3 for x in range(3)] + [True] * 2

    settings = DemoSettings(demos=write_demo(tmp_path / "a.demo", package, is_compressed, 5))
    recording = read_recording(settings, presumed=live.interleaved)
    assert_recorded_as_fed(recording, package)
    assert recording.mask[:, 3:].all()
    # The action that was taken at the age n is n + 1.
    ages, choices = (list(x.values())[-1] for x in (recording.observation, recording.action))
    assert np.array_equal(choices[1:, 0][~recording.first[1:]], (ages[~recording.last, 1] + 1) % 3)
    assert (recording.returns.tolist(), recording.terminal.sum()) == ([1] * 5, 5)


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_each_release_connects_and_gets_its_actions_and_parameters(release, tmp_path, caplog):
    arguments = "--scene=gallery", f"--package={release}"
    player, opened = open_game(tmp_path, *arguments, time_scale=150, areas=2)
    package, sent, rng = Package(release), [], np.random.default_rng(0)
    with opened as game:
        game.set_parameter("mass", Sampler(uniform=(2, 3)), 0)
        for _ in range(10):
            entries = game.receive().entries["Gallery"]
            assert (entries["group"] != 0).tolist() == [package.has("groups")] * len(entries)
            actions = np.c_[rng.integers(-4, 5, (2, 2)) / 4, rng.integers([3, 2], size=(2, 2))]
            actions = actions if package.has("hybrid_actions") else actions[:, 2:]
            game.answer({"Gallery": actions})
            sent += actions.tolist()
        game.receive()
    assert [note["action"] for note in notes(player, "action")] == sent
    assert notes(player, "warning") == []
    masses = {note["value"] for note in notes(player, "parameter")}
    assert all(2 < mass < 3 for mass in masses)
    # Where the game cannot draw, it gets a value at first and after each of two episodes.
    assert len(masses) == (1 if package.has("samplers") else 3)
    is_capped = notes(player, "time_scale")[0]["time_scale"] == 100
    assert ("The game runs at 100" in caplog.text) == is_capped == (release == "1.0.8")
    assert ("2 areas were asked for" in caplog.text) == (notes(player, "areas")[0]["areas"] == 1)
    assert caplog.text.count("has masked every action of a branch") == 1


@pytest.mark.slow
def test_what_unity_would_pass_over_is_named_or_done_here(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "7.0.0")
    player, opened = open_game(tmp_path, "--package=1.0.8", time_scale=0.5)
    with opened as game:
        game.receive()
        with pytest.raises(canter.UsageError, match="never find the parameter 'höhe'"):
            game.set_parameter("höhe", Sampler(constant=1), 0)
    assert "time_scale is 0.5, but player 0 takes none below 1" in caplog.text

    player, opened = open_game(tmp_path, "--scene=count")
    with opened as game:
        game.set_parameter("cost", Sampler(ranges=[(1, 1), (5, 5)]), 0)
        for _ in range(60):
            game.receive()
            game.answer({"Count": np.zeros((4, 1))})
    assert {note["value"] for note in notes(player, "parameter")} == {1, 5}


@pytest.fixture
def recordings(monkeypatch):
    """Those that a run has been given."""
    found, fitted = [], demonstrations.rows_and_split

    def spy(behaviour, recording, *rest):
        found.append(recording)
        return fitted(behaviour, recording, *rest)

    monkeypatch.setattr(demonstrations, "rows_and_split", spy)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_canter_unity_trains_each_release_beside_its_recording(release, recordings, cli, tmp_path):
    package = Package(release)
    demo = write_demo(tmp_path / "a.demo", package, False, 2, "Tags3")
    trainer = block(
        36,
        hyperparameters={"batch_size": 16, "buffer_size": 16},
        network_settings={"vis_encode_type": "fully_connected"},
        behavioral_cloning={"demo_path": demo},
    )
    file = write_settings(tmp_path / "a.yaml", {"behaviors": {"Gallery": trainer}})
    arguments = "--scene=gallery", "--only=Tags3", "--pixels=floats", f"--package={release}"
    player = build_player(tmp_path, *arguments)
    result = cli("unity", file, "--env", player, "--base-port", base_port())
    assert result.code == 0, result.err
    assert_recorded_as_fed(*recordings, package, "Tags3")
    taken = [(note["step"][1], note["action"][-2]) for note in notes(player, "action")]
    assert len(taken) >= 32
    assert all(choice != age % 3 for age, choice in taken)


@pytest.mark.slow
def test_canter_train_reads_a_recording_in_the_order_that_it_is_told_for_the_game(
    recordings, tmp_path
):
    package = Package("4.1.0")
    player = build_player(tmp_path, "--scene=gallery", "--only=Tags3", "--package=3.0.0")
    env = {"count": 1, "kwargs": {"port": base_port(), "interleaved": False}}
    cloning = {"demos": write_demo(tmp_path / "a.demo", package, False, 2, "Tags3")}
    canter.train(player, steps=8, settings=tiny(env=env, cloning=cloning))
    assert_recorded_as_fed(*recordings, package, "Tags3")


def blobs(count=12):
    """Pictures of a coloured square that moves over a plain floor."""
    for time in range(count):
        pixels = np.full((20, 24, 3), (40, 90, 30), np.uint8)
        pixels[time : time + 7, 15 - time : 22 - time] = 200, 10, 120
        yield Camera(pixels, is_compressed=False)


def dots(count=12):
    rng = np.random.default_rng(0)
    return (Grid(rng.random((8, 8, 3)) < 0.05, is_compressed=False) for _ in range(count))


def recording_of(file, sensors, release, presumed=None, **settings):
    file.write_bytes(demo_bytes([record(x.message(Package(release))) for x in sensors]))
    recording = read_recording(DemoSettings(demos=str(file), **settings), presumed=presumed)
    return recording.observation["observation"] / 255


@pytest.mark.parametrize("presumed", [None, False, True])
@pytest.mark.parametrize("release", ["3.0.0", "4.1.0"])
def test_a_recording_of_pictures_shows_its_own_order(release, presumed, tmp_path):
    seen = recording_of(tmp_path / "a.demo", blobs(), release, presumed)
    assert seen == approx(np.stack([camera.fed for camera in blobs()]))


@pytest.mark.parametrize(("release", "interleaved"), [("3.0.0", True), ("4.1.0", False)])
def test_a_recording_that_hides_its_order_needs_a_game_or_a_setting(
    release, interleaved, tmp_path, cli
):
    file, fed = tmp_path / "a.demo", np.stack([grid.fed for grid in dots()])
    with pytest.raises(canter.UsageError, match=r"a\.demo .* Set `interleaved`"):
        recording_of(file, dots(), release)
    assert cli("inspect", file).code == 0
    assert np.array_equal(recording_of(file, dots(), release, presumed=interleaved), fed)
    told = recording_of(file, dots(), release, presumed=not interleaved, interleaved=interleaved)
    assert np.array_equal(told, fed)


def test_live_images_that_contradict_the_version_are_reported(caplog):
    for sender in ("4.0.0", "4.1.0"):
        assert "scrambled" not in caplog.text
        infos = [AgentInfo(observations=[x.message(Package(sender))]) for x in blobs()]
        UnityBehaviour(SPEC, infos[0], (4, 0, 0), EnvSettings(), None).check_image_order(infos)
    assert "look scrambled" in caplog.text


@pytest.mark.parametrize(
    ("name", "share"),
    [("CameraSensor", 1 / 3), ("Walls", 1), ("Camera-OneHot", 1), ("RenderTextureSensor", 1 / 3)],
)
def test_red_alone_is_a_grid_unless_the_name_says_camera(name, share):
    red = np.full((4, 4, 3), (255, 0, 0), np.uint8)
    info = AgentInfo(observations=[png([red], (4, 4, 1), name=name)])
    seen = UnityBehaviour(SPEC, info, (2, 0, 1), EnvSettings(), None).read([info], 0, 0)["seen"]
    assert (seen["observation"] == 255 * share).all()


@pytest.mark.parametrize("first", [True, False])
def test_agents_may_differ_in_their_compression(first):
    pixels = next(blobs()).pixels
    cameras = [Camera(pixels, is_compressed=x) for x in (first, not first)]
    infos = [AgentInfo(observations=[x.message(Package("3.0.0"))]) for x in cameras]
    live = UnityBehaviour(SPEC, infos[0], (3, 0, 0), EnvSettings(), None)
    for batch in (infos, infos[1:]):
        seen = live.read(batch, 0, 0)["seen"]["observation"]
        assert np.allclose(seen * (1 if first else 255), pixels, atol=1e-3)


def test_a_folder_may_mix_images_of_bytes_and_of_floats(tmp_path):
    for name, level in (("a", 1), ("b", 2.5)):
        data = demo_bytes([record(floats(np.full((3, 3, 2), level)))] * 2)
        (tmp_path / f"{name}.demo").write_bytes(data)
    seen = read_recording(DemoSettings(demos=str(tmp_path))).observation["observation"]
    assert seen[:, 0, 0, 0].tolist() == [1, 1, 2.5, 2.5]


def test_an_oblong_grid_is_named_as_the_cause():
    info = AgentInfo(observations=[png([np.zeros((4, 6, 3), np.uint8)], (6, 4, 2))])
    with pytest.raises(ValueError, match="x and z must be equal"):
        UnityBehaviour(SPEC, info, (2, 0, 1), EnvSettings(), None).read([info], 0, 0)
