"""Launched races: each in a network namespace where the system allows that."""

import json
import shutil
import socket
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import gymnasium
import pytest
from players import notes
from races import build_torcs, first_port, running

import canter
from canter.core.errors import EnvError
from canter.torcs import env as torcs_env
from canter.torcs import network
from canter.torcs.network import allows_namespaces

TORCS = "canter/Torcs-v0"
needs_namespaces = pytest.mark.skipif(
    not allows_namespaces(), reason="this system gives no network namespaces"
)


def make(**kwargs):
    return closing(gymnasium.make(TORCS, **kwargs))


def take_ports(stack, count):
    """Sockets of another program, on the ports of the first drivers."""
    others = [stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(count)]
    for port, other in enumerate(others, first_port()):
        other.bind(("127.0.0.1", port))
        other.setblocking(False)
    return others


def drivers(kwargs):
    return [int(race["cars"][0][1]) for race in notes(kwargs["executable"], "pid")]


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    for variable in ("CANTER_SAID_TORCS_IS_OPEN", "CANTER_SAID_TORCS_TAKES_NO_PORT"):
        monkeypatch.setenv(variable, "")  # So that it is unset again after the test.
        monkeypatch.delenv(variable)


@pytest.fixture
def no_namespaces(monkeypatch):
    monkeypatch.setattr(torcs_env, "allows_namespaces", lambda: False)


@needs_namespaces
def test_more_than_ten_races_run_at_once_and_take_no_port_of_the_machine(tmp_path, caplog):
    kwargs = build_torcs(tmp_path)
    with ExitStack() as stack:
        envs = [stack.enter_context(make(**kwargs, scatter=0)) for _ in range(11)]
        for env in envs:
            env.reset()
        take_ports(stack, 10)
        for _ in range(5):
            speeds = [env.step([0, number % 2])[0][26] for number, env in enumerate(envs)]
        races = notes(kwargs["executable"], "pid")
        networks = {Path(f"/proc/{x}/ns/net").readlink() for x in ("self", *running(kwargs, 0))}
    assert [speed > 0 for speed in speeds] == [number % 2 == 1 for number in range(11)]
    assert len(networks) == 12
    assert len({race["home"] for race in races}) == 11
    assert not caplog.text


@needs_namespaces
@pytest.mark.slow
def test_seeds_are_started_side_by_side(cli, tmp_path, monkeypatch):
    at_once = []
    monkeypatch.setattr("canter.commands.seeds.core_count", lambda: 2)
    monkeypatch.setattr(
        "canter.commands.seeds.run_side_by_side", lambda names, n: at_once.append(n) or [*names]
    )
    cli("train", TORCS, "--seeds=2", "--set", f"env.kwargs={json.dumps(build_torcs(tmp_path))}")
    assert at_once == [2]


@pytest.mark.usefixtures("no_namespaces")
def test_without_namespaces_ten_races_share_the_ports_and_that_is_said_once(tmp_path, caplog):
    kwargs = build_torcs(tmp_path)
    with ExitStack() as stack:
        others = take_ports(stack, 8)
        first, second, spare = (stack.enter_context(make(**kwargs)) for _ in range(3))
        first.reset()
        second.reset()
        assert drivers(kwargs) == [*range(9), *range(10)]
        with pytest.raises(EnvError, match="all 10 of SCR's ports"):
            spare.reset()
        first.close()
        assert len(running(kwargs, patience=1)) == 1
        spare.reset()
        assert drivers(kwargs)[-1] == 8
        for other in others:
            with pytest.raises(BlockingIOError):
                other.recv(1000)
    assert caplog.text.count("open to the network") == 1
    assert not running(kwargs)
    with pytest.raises(canter.UsageError, match=r"env\.count: .* can run 10 at a time"):
        canter.train(TORCS, envs=9, settings={"env.kwargs": kwargs})


@pytest.mark.skipif(not shutil.which("unshare"), reason="this system has no `unshare`")
@pytest.mark.parametrize("refused", ["", "--net --ipc -*", "--net --ipc /*", "*"])
def test_namespaces_are_used_wherever_the_system_gives_any(tmp_path, monkeypatch, refused):
    """`refused` is a pattern of arguments: none, a user namespace, all but that, and all."""
    script = f'case "$*" in {refused.replace(" ", "?") or "none"}) exit 1;; esac'
    (unshare := tmp_path / "unshare").write_text(
        f'#!/bin/sh\n{script}\nexec {shutil.which("unshare")} "$@"\n'
    )
    unshare.chmod(0o755)
    trials = ([unshare, "--net", "--ipc", *more, "/bin/true"] for more in ([], ["--map-root-user"]))
    is_possible = any(subprocess.run(each, capture_output=True).returncode == 0 for each in trials)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert bool(network._unshare.__wrapped__()) == is_possible


@pytest.mark.parametrize("is_isolated", [pytest.param(True, marks=needs_namespaces), False])
def test_a_launched_race_is_found_whatever_port_was_asked_for(
    tmp_path, monkeypatch, caplog, is_isolated
):
    monkeypatch.setattr(torcs_env, "allows_namespaces", lambda: is_isolated)
    with make(**build_torcs(tmp_path), port=first_port() + 20, timeout=5) as env:
        env.reset()
    assert caplog.text.count("port has no effect with `executable`") == 1
