"""Training the stand-in player, with `canter unity` and with `canter train`."""

import json
import re
import socket
import struct
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import rows, tiny, weights, write_settings
from players import PLAYER, STAND_IN_FILES, assert_all_ended, base_port, block, build_player, notes
from systems import held_open, only_on_windows, press_ctrl_c, start_in_terminal
from tensorboardX.proto.event_pb2 import Event

import canter
from canter import extend
from canter.core.settings import merge
from canter.unity.channels import CHANNELS

pytestmark = pytest.mark.slow

RUN = Path("results/ppo")
BRIEF = {"behaviors": {"3DBall": block(1200, checkpoint_interval=500, keep_checkpoints=2)}}


@pytest.fixture
def unity(cli, tmp_path):
    def run(content, *flags, player=(), code=0):
        file, game = write_settings(tmp_path / "a.yaml", content), build_player(tmp_path, *player)
        result = cli("unity", file, "--env", game, "--base-port", base_port(), "--seed=0", *flags)
        assert result.code == code, result.err
        return result

    return run


def rewards(result, name):
    return [
        float(x) for x in re.findall(rf"\[INFO\] {name}\. .*Mean Reward: (\S+)\. Std", result.out)
    ]


def tags(folder):
    """Each one's latest step and value."""
    found = {}
    for file in sorted(folder.glob("events.out.tfevents.*")):
        data = file.read_bytes()
        while data:
            (size,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            found |= {x.tag: (event.step, x.simple_value) for x in event.summary.value}
    return found


@pytest.mark.parametrize(
    ("scene", "player", "changes", "least"),
    [
        ("balance", ["--package=1.0.8"], {}, 5),
        ("recall", [], {}, 0.9),
        ("crowd", [], {"max_steps": 15_000}, 0.78),
    ],
)
def test_each_scene_is_learned(scene, player, changes, least, unity):
    (name,) = STAND_IN_FILES[scene]["behaviors"]
    content = merge(STAND_IN_FILES[scene], {"behaviors": {name: changes}})
    found = rewards(unity(content, player=["--scene", scene, *player]), name)
    assert found[0] < least < found[-1]
    assert_all_ended("Game.x86_64")


def test_the_model_plays_the_grid_from_pictures_as_unity_feeds_them(unity):
    unity(STAND_IN_FILES["grid"], player=["--scene=grid", "--pixels=floats"])
    model = onnxruntime.InferenceSession(RUN / "GridWorld.onnx")
    pictures = np.zeros((4, 3, 3, 3), np.float32)
    pictures[:, 0, 1, 1] = pictures[range(4), 1, [0, 2, 1, 1], [1, 1, 0, 2]] = 1
    fed = {"obs_0": pictures.repeat(7, 2).repeat(8, 3), "action_masks": np.ones((4, 4), "f")}
    assert model.run(["deterministic_discrete_actions"], fed)[0].ravel().tolist() == [0, 1, 2, 3]


def test_two_behaviours_learn_apart_through_their_lessons(unity):
    result = unity(STAND_IN_FILES["walls"], "--num-envs=2", player=["--scene=walls"])
    assert min(rewards(result, name)[-1] for name in ("SmallWallJump", "BigWallJump")) > 0.8
    assert [
        note["seed"] for note in sorted(notes("Game.x86_64", "pid"), key=lambda x: x["port"])
    ] == [0, 1]
    assert len(notes("Game.x86_64", "reset")) == 4
    big, small = tags(RUN / "BigWallJump"), tags(RUN / "SmallWallJump")
    assert big["Environment/Lesson Number/big_wall_height"] == (9000, 1)
    assert 0.5 < big["Height"][1] < 0.8 < 100 < big["Jumps"][1]
    common = "Environment/Cumulative Reward_hist, Environment/Episode Length, Hyperparameters, Policy/Entropy, Policy/Learning Rate, Policy/Extrinsic Reward, Losses/Policy Loss, Losses/Value Loss"  # noqa: E501
    assert {*common.split(", "), "Policy/Extrinsic Value Estimate", "Policy/Beta"} <= set(big)
    assert {*common.split(", "), "Losses/Q2 Loss", "Policy/Discrete Entropy Coeff"} <= set(small)
    assert canter.load(RUN / "SmallWallJump").provenance.learner == "sac"

    Path("Game.x86_64.notes").unlink()
    longer = merge(STAND_IN_FILES["walls"], {"behaviors": {"BigWallJump": {"max_steps": 9200}}})
    unity(longer, "--resume", player=["--scene=walls"])
    assert notes("Game.x86_64", "parameter")[0]["value"] >= 5
    assert canter.load(RUN / "BigWallJump").provenance.step >= 9200

    def kept():
        return {x: x.read_bytes() for x in RUN.rglob("*") if x.suffix in (".onnx", ".safetensors")}

    before, lacking = kept(), {"behaviors": {"SmallWallJump": block(3000, "sac")}}
    unity(lacking, "--force", player=["--scene=walls"], code=2)
    assert "from itself" in unity(longer, "--force", "--initialize-from=ppo/", code=2).err
    assert kept() == before


def test_a_results_folder_is_resumed_replaced_and_started_from(unity):
    unity(BRIEF)
    status = json.loads((RUN / "run_logs/training_status.json").read_text())["3DBall"]
    kept = [Path(x["file_path"]) for x in status["checkpoints"]]
    assert sorted(RUN.glob("3DBall/*.onnx")) == kept
    assert (len(kept), kept[-1].read_bytes()) == (2, (RUN / "3DBall.onnx").read_bytes())
    assert "Continue it with --resume" in unity(BRIEF, code=2).err

    def edited(**changes):
        return merge(BRIEF, {"behaviors": {"3DBall": {"max_steps": 1700, **changes}}})

    wider = unity(edited(network_settings={"hidden_units": 8}), "--resume", code=2)
    assert re.search(r"a.yaml, line 1 \(network_settings.hidden_units\).* cannot change", wider.err)
    trained = canter.load(RUN / "3DBall")
    flags = "--resume", "--seed=5", "--num-envs=2", "--max-message=9"
    unity(edited(hyperparameters={"learning_rate": 0}), *flags)
    unity(edited(hyperparameters={"learning_rate": 0}), "--initialize-from=ppo", "--run-id=next")
    for run in (RUN, "results/next"):
        agent = canter.load(Path(run, "3DBall"))
        assert (weights(agent), agent.provenance.step >= 1700) == (weights(trained), True)

    (RUN / "3DBall/notes.txt").write_text("mine")
    again = json.loads(
        subprocess.check_output(
            [sys.executable, "-m", "canter", "inspect", RUN / "configuration.yaml", "--json"]
        )
    )
    assert again["settings"]["3DBall"]["steps"] == 1700
    unity(edited(max_steps=500), "--force")
    assert [x.name for x in RUN.glob("3DBall/*.onnx")] == [
        f"3DBall-{rows(RUN / '3DBall')[-1]['step']}.onnx"
    ]
    assert (RUN / "3DBall/notes.txt").exists()


@pytest.mark.parametrize(
    "flags", [[], ["--force"], ["--resume"], ["--run-id=b", "--initialize-from=ppo"]]
)
def test_what_mlagents_wrote_is_left_alone(flags, unity):
    (RUN / "3DBall").mkdir(parents=True)
    files = [RUN / "3DBall/checkpoint.pt", RUN / "3DBall.onnx", RUN / "configuration.yaml"]
    for file in files:
        file.write_text("theirs")
    assert "cannot continue from its .pt files" in unity(BRIEF, *flags, code=2).err
    assert {x: x.read_text() for x in RUN.parent.rglob("*") if x.is_file()} == dict.fromkeys(
        files, "theirs"
    )


@pytest.mark.parametrize(
    ("mishap", "flags", "message"),
    [
        ("crash", ["--restarts-rate-limit-n=0"], "player 0 ended with exit code 7"),
        ("hang", ["--timeout-wait=6", "--max-lifetime-restarts=0"], "player 0 was silent for 6 s"),
        ("quit", [], "player 0 quit. It has had the 1 restart"),
        ("garbage", [], "malformed message: its bytes are damaged"),
        ("short", [], "malformed message: an observation of shape [8] has 0 values"),
        ("unannounced", [], "'Ghost?team=0', which was never announced"),
        ("huge", ["--max-message=1"], "a message of 2 MiB, over the limit of 1 MiB"),
    ],
)
def test_a_failure_is_named_after_the_model_is_written(mishap, flags, message, unity):
    result = unity(BRIEF, *flags, player=["--mishap", mishap, "--after=45"], code=1)
    assert message in result.err
    assert canter.load(RUN / "3DBall").provenance.step >= 512
    assert (RUN / "3DBall.onnx").exists()
    assert_all_ended("Game.x86_64")


@pytest.mark.system
@pytest.mark.parametrize(("mishap", "starts", "faults"), [("crash", 2, 0), ("nan", 1, 2)])
def test_a_run_outlives_one_mishap(mishap, starts, faults, unity):
    content = BRIEF | {"environment_parameters": {"gravity": 5}}
    unity(content, player=["--mishap", mishap, "--after=4", "--once=done"])
    assert [note["value"] for note in notes("Game.x86_64", "parameter")] == [5] * starts
    last = rows(RUN / "3DBall")[-1]
    assert (last["step"] >= 1200, last["faults"]) == (True, faults)


@pytest.mark.system
def test_a_game_that_cannot_be_trained_is_refused_and_ended(unity):
    assert "speaks protocol '2.0.0'" in unity(BRIEF, player=["--protocol=2.0.0"], code=2).err
    missing = unity(BRIEF, player=["--names", "Other"], code=2)
    assert "has the behaviour 'Other'" in missing.err
    assert "ended with exit code 2" in unity(BRIEF, player=["--scene=absent"], code=1).err
    with socket.create_server(("127.0.0.1", base_port() + 1)):
        assert f"port {base_port() + 1} is in use" in unity(BRIEF, "--num-envs=2", code=2).err
    assert_all_ended("Game.x86_64")


def test_the_editor_is_awaited_and_may_leave_play_mode(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("canter.unity.player.EDITOR_PORT", base_port())

    def played(*flags):
        own = f"--mlagents-port={base_port()}", "--mishap=quit", "--after=60"
        with subprocess.Popen([sys.executable, PLAYER, *own]):
            result = cli("unity", write_settings(tmp_path / "a.yaml", BRIEF), *flags)
        assert (result.code, "Press Play" in result.err, "left Play mode" in result.err) == (
            0,
            1,
            1,
        )
        return result.out

    assert ". Training." in played()
    written = {file: file.read_bytes() for file in RUN.rglob("*") if file.is_file()}
    assert RUN / "3DBall.onnx" in written
    assert ". Not Training." in played("--inference", "--resume")
    assert {file: file.read_bytes() for file in RUN.rglob("*") if file.is_file()} == written


@pytest.mark.system
def test_ctrl_c_writes_the_model_and_ends_the_player(tmp_path):
    file = write_settings(
        tmp_path / "a.yaml",
        merge(BRIEF, {"behaviors": {"3DBall": {"max_steps": 10**7, "checkpoint_interval": 10**7}}}),
    )
    flags = "--env", build_player(tmp_path), "--base-port", str(base_port())
    command = [sys.executable, "-m", "canter", "unity", file, *flags]
    with start_in_terminal(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        next(line for line in process.stdout if "Step: 1000." in line)
        press_ctrl_c(process)
    assert (process.returncode, (tmp_path / RUN / "3DBall.onnx").exists()) == (130, True)
    assert canter.load(tmp_path / RUN / "3DBall").provenance.step >= 512
    assert_all_ended(tmp_path / "Game.x86_64")


@pytest.mark.system
@only_on_windows("other systems let an open file be removed")
def test_an_old_model_that_is_open_does_not_end_the_run(unity):
    unity(BRIEF)
    longer = merge(BRIEF, {"behaviors": {"3DBall": {"max_steps": 2600}}})
    with held_open(min(RUN.glob("3DBall/*.onnx"))):
        unity(longer, "--resume")
    assert canter.load(RUN / "3DBall").provenance.step >= 2600


def test_a_users_side_channel_talks_with_the_game(unity, monkeypatch):
    monkeypatch.setattr(CHANNELS, "_parts", {})
    heard = []

    @extend.register("echo")
    class Echo(extend.SideChannel):
        id = uuid.UUID("621f0a70-4f87-11ea-a6bf-784f4387d1f7")

        def __init__(self):
            self.send(b"abc")

        def receive(self, payload):
            heard.append(payload)
            if len(heard) < 2:
                self.send(payload + b"d")

    unity(BRIEF)
    assert heard == [b"cba", b"dabc"]


@pytest.mark.parametrize("kind", ["trpo", "td3"])
def test_a_player_is_a_target_for_any_learner(kind, cli, tmp_path):
    player = build_player(tmp_path, "--scene=walls", "--agents=0")
    lessons = [{"value": -5, "until": {"reward": 0.8}}, {"value": {"uniform": [5, 8]}}]
    settings = tiny(
        kind, env={"count": 1, "kwargs": {"port": base_port()}}, evaluation={"every": 2000}
    )
    settings["learner"] |= (
        {"rollout": 128, "target_kl": 0.1} if kind == "trpo" else {"updates_per_step": 0.5}
    )
    settings["curriculum"] = {"parameters": {"big_wall_height": lessons}}
    agent = canter.train(player, steps=5000, out="run", settings=settings)
    assert agent.act([0.6])[0] == pytest.approx([0.6], abs=0.15)
    assert rows(Path("run"))[-1]["curriculum/lesson/big_wall_height"] == 1
    assert len(json.loads(cli("eval", "run", "--episodes=9", "--json").out)["returns"]) == 9
    assert "episodes restart" in cli("resume", "run", "--steps=5300").err
    assert canter.load_critic("run").values([[0.6]]) > 0.5
    assert_all_ended(player)


def test_each_behaviour_of_a_target_has_a_run_of_its_own(cli, tmp_path):
    player = build_player(tmp_path, "--scene=walls", "--names", "Small", "../Big")
    settings = tiny(env={"count": 1, "kwargs": {"port": base_port()}}, learner={"rollout": 128})
    canter.train(player, steps=2000, out="run", settings=settings)
    assert "Give one of Small, _._Big" in cli("eval", "run").err
    assert cli("resume", "run", "--steps=2300").code == 0
    for name in ("Small", "../Big"):
        assert canter.load("run", behaviour=name).provenance.step >= 2300
        score = json.loads(cli("eval", "run", "--behaviour", name, "--json").out)
        assert score["mean_return"] > 0.9


@pytest.mark.parametrize("names", [["Duel"], ["Red", "Blue"]], ids=["symmetric", "asymmetric"])
def test_teams_learn_by_poca_and_self_play(names, unity, cli):
    self_play = {"save_steps": 1000, "team_change": 1000, "swap_steps": 300}
    content = {"behaviors": dict.fromkeys(names, block(6000, "poca", self_play=self_play))}
    result = unity(content, player=["--scene=duel", "--names", *names])
    assert re.search(r"Mean Group Reward: \S+ Training\. ELO: \d", result.out)
    for name in names:
        agent = canter.load(RUN / name)
        chances = np.exp(agent.log_prob([[-1, 0, 0], [1, 0, 0], [-1, 1, 0], [1, 1, 0]], [0, 1] * 2))
        assert chances.min() > 0.8
        assert {"Self-play/ELO", "Losses/Baseline Loss"} <= set(tags(RUN / name))
    match = json.loads(
        cli("eval", RUN / names[0], "--against=random", "--episodes=60", "--json").out
    )
    assert match["wins"] > 3 * match["losses"]


def test_a_scene_without_teams_or_groups_is_told_so(unity):
    content = {"behaviors": {"3DBall": block(1200, "poca")}}
    assert "No agent of 3DBall is in a group" in unity(content).err
    content = {"behaviors": {"3DBall": block(1200, self_play={})}}
    assert "are in one team, so self_play has no effect" in unity(content, "--force").err
