"""Building the stand-in TORCS, and driving in it by rule."""

import shlex
import sys
import time
from pathlib import Path

import psutil
from players import base_port, notes

SERVER = Path(__file__).with_name("stand_in") / "scr_server.py"


def build_torcs(folder, fault="none"):
    """The `env.kwargs` for it. Like the real one, it is a script that always exits with 0."""
    file, port = folder / "torcs", base_port() + 50
    command = shlex.join([sys.executable, "-S", "-E", str(SERVER), str(port)])
    file.write_text(f'#!/bin/sh\n{command} "$0.notes" {fault} "$@"\nexit 0\n')
    file.chmod(0o755)
    return {"executable": str(file), "port": port}


def running(kwargs, patience=10):
    """The servers that have not ended by then."""

    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids = [note["pid"] for note in notes(kwargs["executable"], "pid")]
    assert pids
    deadline = time.monotonic() + patience
    while (pids := list(filter(is_alive, pids))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return pids


def by_rule(env, speed):
    """An action that keeps to the middle of the track, at so many km/h."""
    angle, position, own = map(env.unwrapped.sensors.one, ("angle", "trackPos", "speedX"))
    return [(angle - 0.5 * position) / 0.3665, (speed - own) / 10]


def drive(env, policy, seed=0):
    """The steps of one episode."""
    env.reset(seed=seed)
    steps = [env.step(policy(env))]
    while not any(steps[-1][2:4]):
        steps.append(env.step(policy(env)))
    return steps
