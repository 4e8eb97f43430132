"""Unity's messages, layouts and side channels, and how players are found. No player runs here."""

import os
import struct
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
from demo_files import floats
from pytest import approx

import canter
from canter.envs.multiagent.unity_behaviours import UnityBehaviour
from canter.envs.settings import EnvSettings
from canter.unity import channels, launching
from canter.unity.messages_pb2 import AgentInfo, BehaviourSpec, Capabilities, Envelope, Observation
from canter.unity.settings import PlayerSettings

sys.path.append(str(Path(__file__).parents[1] / "support/stand_in"))
from packages import Package
from sensors import Camera

SPEC = BehaviourSpec(
    name="Ball?team=2", actions={"continuous": 1, "branch_count": 1, "branches": [3]}
)


def read(infos, package=(3, 0, 0), **env):
    behaviour = UnityBehaviour(SPEC, infos[0], package, EnvSettings(**env), None)
    return behaviour.read(infos, copy=1, team=2)


def test_the_first_reply_has_the_bytes_of_mlagents():
    able = {field.name: True for field in Capabilities.DESCRIPTOR.fields}
    welcome = {"seed": 1, "protocol": "1.5.0", "package": "1.1.0", "capabilities": able, "areas": 1}
    assert Envelope(
        header={"status": 200}, to_unity={"welcome": welcome}
    ).SerializeToString().hex() == (
        "0a0308c8011a24122208011205312e352e301a05312e312e30220e08011001180120012801300138012801"
    )


def test_side_channel_frames_have_the_bytes_of_mlagents():
    parameters = channels.ParameterChannel()
    parameters.set_constant("mass", 2.0)
    assert parameters.flush().hex() == (
        "1e894c530f81ea11a9d082248586040010000000040000006d6173730000000000000040"
    )
    engine = channels.EngineChannel(PlayerSettings()).flush()
    assert "2c3451e97e4fea11b238784f4387d1f708000000020000000000a041" in engine.hex()
    parameters.set_sampler("g", "ranges", [1, 2, 5, 6], seed=7)
    [(_, payload)] = channels.frames_in(parameters.flush())
    assert struct.unpack("<i1s4i4f", payload) == (1, b"g", 1, 7, 2, 4, 1, 2, 5, 6)


@pytest.mark.parametrize("tail", [b"\x05\0\0\0abc", b"\xff\xff\xff\xff", b"\0"])
def test_a_cut_frame_is_refused(tail):
    with pytest.raises(ValueError, match="cut short"):
        list(channels.frames_in(uuid.uuid4().bytes_le + tail))


@pytest.mark.parametrize("pixels", ["png", "floats"])
@pytest.mark.parametrize("package", ["1.0.8", "2.3.0", "3.0.0", "4.0.0", "4.0.1"])
def test_every_release_shows_the_same_picture(package, pixels):
    picture = np.random.default_rng(0).integers(256, size=(5, 4, 3), dtype=np.uint8)
    sensor = Camera(picture, is_compressed=pixels == "png").message(Package(package))
    for properties in (sensor["axis_properties"], []):
        info = AgentInfo(observations=[sensor | {"axis_properties": properties}])
        seen = read([info] * 2, tuple(map(int, package.split("."))))["seen"]["observation"]
        assert seen[1] * (255 if pixels == "floats" else 1) == approx(picture, abs=1e-3)


def test_an_entry_is_read_whole_with_packed_or_unpacked_floats():
    unpacked = Observation(shape=[2], floats=struct.pack("<BfBf", 13, 3, 13, 4))
    infos = [
        AgentInfo(
            observations=[floats([1, 2]), floats([9])], forbidden=[1, 0, 1], group=1, reward=0.5
        ),
        AgentInfo(
            id=1, observations=[unpacked, floats([9])], forbidden=[1], done=True, group_reward=2
        ),
        AgentInfo(id=2, observations=[floats([np.nan, 5]), floats([np.nan])]),
    ]
    arrivals = read(infos, drop=["1"])
    assert arrivals["seen"]["observation.0"].tolist() == [[1, 2], [3, 4], [0, 5]]
    assert arrivals["seen"]["action_mask"].tolist() == [[0, 1, 0], [1, 1, 1], [1, 1, 1]]
    assert arrivals[["agent", "group", "reward", "group_reward", "done", "faulty"]].tolist() == [
        (2**32, 2**32 + 1, 0.5, 0, False, False),
        (2**32 + 1, 0, 0, 2, True, False),
        (2**32 + 2, 0, 0, 0, False, True),
    ]


@pytest.mark.parametrize(
    ("platform", "files", "asked"),
    [
        ("linux", ["Game.x86_64", "Game.x86", "Game"], "Game.exe"),
        ("linux", ["my.exe.builds/Game"], "my.exe.builds/Game.x86"),
        ("darwin", ["Game.app/Contents/MacOS/Game", "Game.app/Contents/MacOS/A"], "Game"),
        ("darwin", ["Game.app/Contents/MacOS/Other"], "Game.app"),
        ("win32", ["Game/Z.exe", "Game/UnityCrashHandler64.exe"], "Game"),
    ],
)
def test_a_player_is_found_as_on_each_system(platform, files, asked, tmp_path):
    for file in map(tmp_path.joinpath, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o755)
    assert launching.find_player(tmp_path / asked, platform) == tmp_path / files[0]
    (tmp_path / files[0]).chmod(0o644)
    if os.name == "posix":  # Windows has no such permission.
        with pytest.raises(canter.UsageError, match=r"is not executable.* chmod"):
            launching.find_player(tmp_path / asked, platform)
    with pytest.raises(canter.UsageError, match="there is no Unity player at"):
        launching.find_player(tmp_path / "Absent", platform)


def test_a_players_arguments_come_in_the_order_of_mlagents(tmp_path):
    settings = PlayerSettings(graphics="first", logs=str(tmp_path), args=["-x", 1])
    assert launching.arguments(settings, 1) == [
        *("-nographics", "-batchmode", "--mlagents-port", "5006"),
        *("-logFile", str(tmp_path / "Player-1.log"), "-x", "1"),
    ]
    own_log = settings.model_copy(update={"args": ("-LOGFILE", "-")})
    assert launching.arguments(own_log, 0) == ["--mlagents-port", "5005", "-LOGFILE", "-"]
