"""Building the stand-in TORCS, finding the real one, and driving by rule."""

import os
import shlex
import sys
import time
from pathlib import Path

import psutil
import pytest
from players import base_port, notes, notes_file
from systems import IS_WINDOWS, write_program

from canter.torcs.network import allows_namespaces

SERVER = Path(__file__).with_name("stand_in") / "scr_server.py"


def build_torcs(folder, fault="none"):
    """The `env.kwargs` for it. Like the real one on Linux, it is a script that exits with 0."""
    file = folder / ("torcs.exe" if IS_WINDOWS else "torcs")
    arguments = [str(first_port()), str(notes_file(file)), fault]
    if IS_WINDOWS:
        write_program(file, SERVER, *arguments)
    else:
        command = shlex.join([sys.executable, "-S", "-E", str(SERVER), *arguments])
        file.write_text(f'#!/bin/sh\n{command} "$@"\nexit 0\n')
        file.chmod(0o755)
    return {"executable": str(file)}


def first_port():
    """The port of the stand-in's first driver."""
    return base_port() + 50


def real_torcs():
    """The `env.kwargs` for the real server, which no test may open to the network."""
    if not os.environ.get("TORCS"):
        pytest.skip("the variable TORCS does not name the `torcs` of a build with SCR's patch")
    if not allows_namespaces():
        pytest.skip("this system cannot give the real TORCS a network namespace")
    return {"executable": os.environ["TORCS"]}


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


def steering(sensors):
    """The steering that keeps to the middle of the track."""
    return (sensors.one("angle") - 0.5 * sensors.one("trackPos")) / 0.3665


def by_rule(env, speed):
    """An action that keeps to the middle of the track, at so many km/h, if there are no aids."""
    sensors = env.unwrapped.sensors
    return [steering(sensors), (speed - sensors.one("speedX")) / 10]


def drive(env, policy, seed=0):
    """The steps of one episode."""
    env.reset(seed=seed)
    steps = [env.step(policy(env))]
    while not any(steps[-1][2:4]):
        steps.append(env.step(policy(env)))
    return steps
