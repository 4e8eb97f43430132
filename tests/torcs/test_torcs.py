"""The TORCS client, against real recorded datagrams and against the stand-in server."""

import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from helpers import assert_resumes_exactly, shared, tiny
from players import base_port, notes
from races import build_torcs, by_rule, drive, first_port, running

import canter
from canter.core.errors import CanterError, EnvError
from canter.core.system.processes import kill_group, start_group
from canter.torcs import driving, protocol

TORCS = "canter/Torcs-v0"


def make(**kwargs):
    return closing(gymnasium.make(TORCS, **{"aids": False, "shaping": False} | kwargs))


def steadily(env):
    return by_rule(env, 50)


def recorded(name, sender="server"):
    lines = map(json.loads, shared(f"torcs/{name}.jsonl").read_text().splitlines())
    return [line["data"].encode() for line in lines if line["from"] == sender]


@contextmanager
def replay_updater(*states):
    """A server that sends these, each in answer to a message. Gives its port and what it heard."""
    heard = []

    def serve():
        for message in states:
            said, client = server.recvfrom(1000)
            heard.append(said)
            if len(heard) == 1:
                server.sendto(b"***identified***\0", client)
            server.sendto(message, client)

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(20)
        (thread := threading.Thread(target=serve, daemon=True)).start()
        yield server.getsockname()[1], heard
        thread.join(20)


@contextmanager
def started(kwargs, *flags):
    """A server that the user has started, and the `env.kwargs` that attach to it."""
    process = start_group([kwargs["executable"], *flags])
    try:
        yield {"port": first_port()}
    finally:
        kill_group(process)


def test_a_real_start_skips_the_countdown_and_pays_the_metres_gained():
    states = recorded("start")[1:]
    with replay_updater(*states) as (port, heard), make(port=port, hold=1, scatter=0) as env:
        env.reset()
        assert env.unwrapped.sensors["curLapTime"] == [0.018]
        steps = [env.step([0.25, -0.5]) for _ in states[50:]]
        sensors = env.unwrapped.sensors
    assert heard[0] == recorded("start", "client")[0]
    assert heard[-1].startswith(b"(accel 0)(brake 0.5)(gear ")
    assert heard[-1].endswith(b"(steer 0.25)(clutch 0)(focus 360)(meta 0)")
    assert not any(step[2] or step[3] for step in steps)
    assert sum(step[1] for step in steps) == pytest.approx(sensors["distRaced"][0], abs=0.01)
    assert sensors["distRaced"][0] > 50
    assert "speedGlobalX" in sensors
    assert len(sensors["opponents"]) == 36


def test_a_real_car_that_leaves_the_track_fails_at_that_tick():
    states = recorded("off-track")[:31]
    with replay_updater(*states) as (port, _), make(port=port, hold=1, scatter=0) as env:
        steps = drive(env, steadily)
    observation, reward, terminated, truncated, info = steps[-1]
    assert (len(steps), terminated, truncated) == (30, True, False)
    assert info["failure"] == "off the track"
    assert -20 < reward < -19
    assert set(observation[:5]) == set(observation[6:25]) == {-1}


def test_a_real_shutdown_cuts_the_episode():
    with replay_updater(*recorded("finish")) as (port, _), make(port=port, scatter=0) as env:
        _, _, terminated, truncated, info = drive(env, steadily)[-1]
    assert (terminated, truncated, info["lap_time"]) == (False, True, 95.044)


def test_the_observation_has_its_37_values_in_order():
    def state(speed, angle, position):
        beams = " ".join(str(10 * x) for x in range(19))
        return protocol.Sensors(
            f"(rpm 5e3)(angle {angle})(speedX {speed})(speedY 2)(speedZ -4)(track {beams})"
            f"(trackPos {position})(new 1 2)(wheelSpinVel 10 20 30 40)".encode()
        )

    beams = np.arange(19) / 20
    rest = [-0.5, 0.5, 0.01, -0.02, 0.1, 0.2, 0.3, 0.4, 0.5, 3, 1, -2.5]
    seen = driving.observation(state(100, 0.3, -0.5), state(97, 0.2, -0.25))
    np.testing.assert_allclose(seen, [*beams[7:12], 0.3 / np.pi, *beams, *rest], rtol=1e-5)


def test_the_aids_smooth_the_controls_narrow_the_steering_and_soften_the_brake():
    def sent(speed, steer, pedal):
        aids, sensors = driving.DrivingAids(), protocol.Sensors(f"(speedX {speed})".encode())
        return [aids.apply(steer, pedal, sensors) for _ in range(100)]

    assert sent(20, 1, 1)[:2] == [pytest.approx((x, x)) for x in (0.15, 0.2775)]
    assert sent(20, -0.5, 0.5)[-1] == pytest.approx((-0.5, 0.5))
    assert sent(160, 1, -0.5)[-1] == pytest.approx((0.25, -0.25))


@pytest.mark.parametrize(
    ("position", "has_failed", "metres"),
    [(0.4, False, 0.2), (-0.75, False, 0.2 + 2.5), (1, True, 0.2 + 10 + 648)],
)
def test_shaping_charges_for_time_the_edge_and_the_speed_of_a_crash(position, has_failed, metres):
    sensors = protocol.Sensors(f"(speedX 180)(trackPos {position})".encode())
    assert driving.shaping_cost(sensors, 0.1, has_failed=has_failed) == pytest.approx(metres)


def test_aids_and_shaping_are_on_by_default():
    states = recorded("off-track")[:31]
    with (
        replay_updater(*states) as (port, heard),
        closing(gymnasium.make(TORCS, port=port, hold=1, scatter=0)) as env,
    ):
        reward = drive(env, lambda env: [0, 1])[-1][1]
        crash = 200 * (env.unwrapped.sensors.one("speedX") / 100) ** 2
    assert heard[1].startswith(b"(accel 0.15)")
    assert reward == pytest.approx(-20 - crash, abs=2)
    assert crash > 10


def test_laps_are_counted_in_a_process_for_each_episode(tmp_path):
    kwargs = build_torcs(tmp_path)
    with make(**kwargs, track="road/ring", laps=2, opponents=["bt", "berniw", "bt"]) as env:
        first, again, other = (drive(env, steadily, seed) for seed in (0, 0, 1))
        assert env.unwrapped.sensors["gear"] == [1]
        assert len(running(kwargs, patience=0)) == 1
    assert first[-1][2:4] == (False, True)
    assert first[-1][4] == {"is_success": True, "laps": 2, "lap_time": pytest.approx(7.2, abs=1)}
    assert sum(step[1] for step in first) == pytest.approx(225, abs=12)
    assert np.array_equal(first[-1][0], again[-1][0])
    assert not np.array_equal(first[0][0], other[0][0])
    races = notes(kwargs["executable"], "pid")
    assert len(races) == 3
    assert races[0]["cars"] == [["scr_server", "0"], ["bt", "0"], ["berniw", "1"], ["bt", "1"]]
    assert not running(kwargs)
    assert not Path(races[0]["home"]).exists()


@pytest.mark.parametrize(
    ("action", "failure"), [([0, -1], "stalled"), ([1, 0.3], "off the track"), ([-1, 0.3], "back")]
)
def test_failures_terminate(tmp_path, action, failure):
    with make(**build_torcs(tmp_path), scatter=0) as env:
        _, reward, terminated, _, info = drive(env, lambda env: action)[-1]
    assert terminated
    assert reward < -18
    assert failure in info["failure"]
    assert np.isnan(info["lap_time"])


def test_an_init_that_was_sent_twice_leaves_no_lag(tmp_path):
    with make(**build_torcs(tmp_path, "slow"), hold=1, scatter=0) as env:
        env.reset()
        for _ in range(10):
            env.step([0, 0])
        threading.Event().wait(0.1)
        assert env.step([0, 1])[0][34] > 0.5


def test_it_attaches_to_a_running_server_and_restarts_its_race(tmp_path):
    kwargs = build_torcs(tmp_path)
    with started(kwargs, "-t", "60000000") as attached:
        for episodes in (2, 1):  # A second client finds the race as the first one did.
            with make(**attached) as env:
                assert all(drive(env, steadily)[-1][4]["is_success"] for _ in range(episodes))
    assert len(notes(kwargs["executable"], "pid")) == 1


@pytest.mark.parametrize(
    ("fault", "more", "said"),
    [
        (
            "silent",
            {"timeout": 1},
            r"(?s)has (not answered for|opened no port in) 1 s.*Waiting for request on port",
        ),
        ("crash", {}, r"(?s)has (ended|stopped listening).*Segmentation fault"),
        ("none", {"track": "road/absent"}, r"(?s)has the track road/absent.*Segmentation fault"),
        ("unpatched", {}, "env.kwargs.executable: this TORCS has no driver scr_server"),
        ("garbled", {}, "may not be an SCR server: 'hello'"),
    ],
)
def test_a_failing_server_is_reported_in_its_own_words(tmp_path, fault, more, said):
    kwargs = build_torcs(tmp_path, fault)
    with make(**kwargs, **more) as env, pytest.raises(CanterError, match=said):
        drive(env, steadily)
    assert not running(kwargs)


def test_a_server_that_does_not_wait_is_noticed(tmp_path, caplog):
    with started(build_torcs(tmp_path)) as attached, make(**attached, scatter=0) as env:
        env.reset(seed=0)
        env.step([0, 0])
        time.sleep(0.5)
        env.step([0, 0])
    assert caplog.text.count("Start it with -t") == 1


def test_a_crash_in_training_is_told_without_a_traceback(cli, tmp_path):
    kwargs = json.dumps(build_torcs(tmp_path, "crash"), default=str)
    result = cli("train", TORCS, "--envs=1", "--set", f"env.kwargs={kwargs}")
    assert (result.code, "Segmentation fault" in result.err) == (1, True), result.err
    assert "Traceback" not in result.err


def test_no_server_to_attach_to_is_an_error_and_not_a_hang():
    with make(port=base_port() + 70, timeout=0.2) as env, pytest.raises(EnvError, match="Start a"):
        env.reset()


@pytest.mark.parametrize(
    ("kwargs", "said"),
    [
        ("{executable: ./absent}", "absent was not found"),
        ("{executable: sh, lap: 3}", "Did you mean 'laps'?"),
        ("{executable: ./absent, opponents: [sparkle, sparkle]}", "at most 1 of sparkle"),
        ("{track: road/wheel-1}", "`track` only with `executable`"),
    ],
)
def test_mistakes_are_refused_at_the_start(cli, kwargs, said):
    result = cli("train", TORCS, "--set", f"env.kwargs={kwargs}")
    assert (result.code, said in result.err) == (2, True), result.err


def test_a_file_that_is_no_program_is_an_error(tmp_path):
    (file := tmp_path / "torcs.exe").write_bytes(bytes(100))
    file.chmod(0o755)
    with make(executable=file) as env, pytest.raises(CanterError, match=r"torcs\.exe"):
        env.reset()


@pytest.mark.slow
@pytest.mark.system
def test_a_killed_trainer_leaves_no_server(tmp_path):
    kwargs = build_torcs(tmp_path)
    script = f"import canter, gymnasium, os; env = gymnasium.make('{TORCS}', **{kwargs})"
    subprocess.run([sys.executable, "-c", f"{script}; env.reset(); os.kill(os.getpid(), 9)"])
    assert not running(kwargs)


@pytest.mark.slow
def test_the_example_learns_a_lap_and_resumes_exactly(tmp_path):
    kwargs = build_torcs(tmp_path) | {"track": "road/ring"}
    example, run = Path(__file__).parents[2] / "examples/trpo-torcs.yaml", tmp_path / "run"
    settings = tiny("trpo", env={"kwargs": kwargs}, checkpoint={"every": 9728})
    settings["learner"] = {"rollout": 128, "target_kl": 0.03}
    agent = canter.train(example, steps=10_240, out=run, settings=settings)
    assert canter.evaluate(agent, run / "config.yaml", 4).success_rate >= 0.5
    assert_resumes_exactly(run)
    assert not running(kwargs)
