"""Where a distributed run listens. Every socket here is on loopback, or is never opened."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import canter
from canter.distributed import coordinator
from canter.distributed.cluster import Cluster
from canter.distributed.coordinator import Address, agree_on_address

SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_NTASKS": "2",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}
OPEN_MPI = {
    "OMPI_COMM_WORLD_SIZE": "2",
    "OMPI_COMM_WORLD_RANK": "0",
    "OMPI_COMM_WORLD_LOCAL_RANK": "0",
    "OMPI_MCA_orte_hnp_uri": "4096.0;tcp://192.0.2.8,192.0.2.9:1",
}


@pytest.fixture
def debian(monkeypatch):
    """A machine whose name `debian1` leads to loopback. Gives the list of its network addresses."""

    def resolve(host, port, **_):
        ip = {"debian1": "127.0.1.1", "localhost": "127.0.0.1"}.get(host, host)
        return [(socket.AF_INET, None, None, None, (ip, port))]

    addresses = ["192.0.2.1"]
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(coordinator, "network_addresses", lambda: addresses)
    return addresses


@pytest.mark.parametrize(
    ("given", "more"), [("localhost:7000", []), ("127.0.0.1:7000", []), (None, ["192.0.2.2"])]
)
def test_a_job_on_several_machines_refuses_loopback(given, more, debian, monkeypatch):
    for name, value in (SLURM | {"SLURM_STEP_NODELIST": "debian[1-2]"}).items():
        monkeypatch.setenv(name, value)
    debian += more
    with pytest.raises(canter.UsageError, match=r"--coordinator ADDRESS.* has: 192\.0\.2\.1"):
        Cluster(given)._address(0)


def test_ranks_with_no_launcher_check_in_at_the_network_address(debian, monkeypatch):
    monkeypatch.setattr("canter.distributed.cluster.agree_on_address", lambda given, *_: given)
    assert Cluster("debian1:7000", 0, 2)._address(0) == ("192.0.2.1", 7000)
    assert Cluster("localhost:7000", 0, 2)._address(0) == ("127.0.0.1", 7000)


@pytest.mark.parametrize(
    ("variables", "given", "expected"),
    [
        (SLURM | {"SLURM_STEP_NODELIST": "node7"}, None, "127.0.0.1:"),
        (SLURM | {"SLURM_STEP_NODELIST": "node7"}, "node7:7000", "127.0.0.1:7000"),
        (SLURM | {"SLURM_STEP_NODELIST": "192.0.2.[5-6]"}, None, "192.0.2.5:"),
        (SLURM | {"SLURM_STEP_NODELIST": "debian[1-2]"}, None, "192.0.2.1:"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, "node7:7000", "127.0.0.1:7000"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, None, "192.0.2.8:"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "192.0.2.9:7000", "192.0.2.9:7000"),
    ],
)
def test_the_coordinator_binds_to_loopback_or_to_the_address_that_ranks_use(
    variables, given, expected, monkeypatch, debian
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    calls = []
    monkeypatch.setattr("jax.config.update", lambda *_: None)
    monkeypatch.setattr("jax.distributed.initialize", lambda *x, **named: calls.append((x, named)))
    monkeypatch.setattr("canter.distributed.cluster._talk_on_coordinators_network", lambda _: None)
    Cluster(given)._meet()
    [((address, *_), named)] = calls
    assert address.startswith(expected)
    assert named["coordinator_bind_address"] == address


@pytest.fixture
def given():
    """A second loopback address, which stands for the machine's address on a network."""
    try:
        with socket.create_server(("127.0.0.2", 0)) as server:
            return Address(*server.getsockname())
    except OSError:
        pytest.skip("this system has one loopback address")


@pytest.mark.parametrize(
    ("are_here", "expected"), [([True, True], "127.0.0.1"), ([True, False], "127.0.0.2")]
)
def test_ranks_with_no_launcher_find_out_whether_they_share_a_machine(
    are_here, expected, given, monkeypatch
):
    answers = iter(are_here)
    monkeypatch.setattr(coordinator, "_is_own", lambda _: next(answers))
    monkeypatch.setattr(coordinator, "_LOOPBACK_ONLY_SECONDS", 0.5)
    deadline = time.monotonic() + 60
    with ThreadPoolExecutor(3) as pool:
        agreed = set(pool.map(lambda rank: agree_on_address(given, rank, 3, deadline), range(3)))
    assert agreed == {Address(expected, given.port)}
    agreed.pop().check_free()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_waits_alone_gives_up(rank, given):
    with pytest.raises(TimeoutError):
        agree_on_address(given, rank, 2, time.monotonic() + 0.2)
