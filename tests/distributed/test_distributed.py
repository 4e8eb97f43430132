"""Real processes that train one run, all on loopback."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from env_kinds import LIMIT_OF, settings_of
from helpers import JAX_TASKS, WALK, checkpoint_steps, rows, timeless, tiny, write_settings
from safetensors.numpy import load_file

import canter
from canter.commands.compose import ParentRun

pytestmark = pytest.mark.slow

CANTER = [sys.executable, "-m", "canter"]
SCHEDULE = {"steps": 8192, "checkpoint": {"every": 512, "keep": 4}, "evaluation": {"every": 4096}}
MPI = ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def ranks(tmp_path):
    """Start two ranks, the second with `further` arguments. They are killed in the end."""
    with ExitStack() as stack:

        def start(*arguments, further=(), numbers=(0, 1), **variables):
            cluster = "--distributed", f"--coordinator={free_address()}", "--size=2"
            processes = []
            for rank in numbers:
                command = [*CANTER, *arguments, *cluster, f"--rank={rank}", *further * rank]
                pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
                env = os.environ | {"JAX_PLATFORMS": "cpu"} | (variables if rank else {})
                processes.append(subprocess.Popen(command, cwd=tmp_path, env=env, **pipes))
                stack.enter_context(processes[-1])
                stack.callback(processes[-1].kill)
            return processes

        yield start


def ended(processes, seconds=120):
    """The exit codes, and what each wrote to standard error."""
    errors = [process.communicate(timeout=seconds)[1] for process in processes]
    return [process.returncode for process in processes], errors


def parts(run):
    folder = run / "checkpoints" / str(checkpoint_steps(run)[-1])
    files = (load_file(folder / f"{name}.safetensors") for name in ("state", "rank-1"))
    return [{name: tensor.tobytes() for name, tensor in file.items()} for file in files]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    if not shutil.which("mpirun"):
        pytest.skip("Open MPI is not installed")
    folder = tmp_path_factory.mktemp("mpi")
    file = write_settings(folder / "a.yaml", tiny(env={"id": WALK}, **SCHEDULE))
    command = ["mpirun", *MPI, "-n", "2", *CANTER, "train", file, "--distributed", "--out=run"]
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("8,192 steps") == done.stderr.count("in 2 processes") == 1
    return folder / "run"


def test_two_ranks_under_open_mpi_learn_the_same_weights_from_their_own_episodes(unbroken):
    assert canter.evaluate(canter.load(unbroken), WALK, 50).success_rate > 0.9
    first, second = parts(unbroken)
    differing = {name for name in first if first[name] != second[name]}
    assert "lanes.current.observation" in differing
    assert not [x for x in differing if ".learner." in x or "moments" in x]
    assert [row["step"] for row in rows(unbroken)] == list(range(128, 8193, 128))


@pytest.mark.parametrize(("rank", "stop"), [(1, 9), (0, 9), (1, signal.SIGTERM)])
def test_when_a_rank_ends_so_do_the_others_and_the_run_resumes(
    rank, stop, unbroken, ranks, tmp_path
):
    shutil.copytree(unbroken, run := tmp_path / "run")
    for step in checkpoint_steps(run)[1:]:
        shutil.rmtree(run / "checkpoints" / str(step))
    processes = ranks("resume", run, f"--set=env.id={WALK}")
    while len(checkpoint_steps(run)) < 2 and processes[0].poll() is None:
        time.sleep(0.005)
    processes[rank].send_signal(stop)
    codes, errors = ended(processes, seconds=60)
    if stop == signal.SIGTERM:
        assert codes == [128 + stop] * 2, errors
        assert checkpoint_steps(run)[-1] == rows(run)[-1]["step"]
        (run / f"checkpoints/{checkpoint_steps(run)[-1]}/rank-1.safetensors").write_text("cut")
    else:
        assert codes[1 - rank]
        said = ("another rank has ended", "JAX distributed service detected fatal errors")
        assert any(x in errors[1 - rank] for x in said[: 2 - rank]), errors
    assert checkpoint_steps(run)[-1] < 8192
    codes, errors = ended(ranks("resume", run))
    assert codes == [0, 0], errors
    assert (parts(run), timeless(run)) == (parts(unbroken), timeless(unbroken))


def test_one_process_goes_on_with_the_learner_and_says_what_restarts(unbroken, cli, tmp_path):
    shutil.copytree(unbroken, run := tmp_path / "run")
    result = cli("resume", run, "--steps=8320", f"--set=env.id={WALK}")
    assert "episodes restart: it ran on 2 devices in 2 ranks, and now has 1" in result.err
    assert canter.evaluate(canter.load(run), WALK, 50).success_rate > 0.9


def test_ranks_share_a_jax_environment_and_a_replay(ranks, tmp_path):
    settings = tiny("sac", env={"id": f"{JAX_TASKS}:JaxWalk"}, steps=192, checkpoint={"every": 128})
    file, run = write_settings(tmp_path / "a.yaml", settings), tmp_path / "run"
    codes, errors = ended(ranks("train", file, "--out=run"))
    assert codes == [0, 0], errors
    first, second = whole = parts(run)
    assert first["agent.tape.rows.reward"] != second["agent.tape.rows.reward"]
    assert all(first[name] == second[name] for name in first if ".learner." in name)
    tapes = ParentRun.read(run, canter.load(run).policy).tapes
    assert len({np.asarray(tape.rows.reward).tobytes() for tape in tapes}) == 2
    shutil.rmtree(run / "checkpoints/192")
    assert ended(ranks("resume", run))[0] == [0, 0]
    assert parts(run) == whole


SCRIPT = """
import sys, canter
from canter.distributed.cluster import Cluster
from helpers import GOAL_TASKS, tiny, weights
rank = int(sys.argv[2])
settings = tiny("dqn", curriculum={"parameters": {"wind": {"uniform": [0, 1]}}})
callback = None if rank else lambda report: report.step < 256
with Cluster(sys.argv[1], rank, 2).joined():
    agent = canter.train(f"{GOAL_TASKS}:Bits", steps=999, settings=settings, callback=callback)
print(agent.provenance.step, weights(agent))
"""


def test_the_first_ranks_callback_stops_a_run_with_hindsight_and_a_curriculum(python):
    address = free_address()
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda rank: python("-c", SCRIPT, address, rank), range(2)))
    assert [result.code for result in results] == [0, 0], results
    first, second = (result.out.splitlines()[-1] for result in results)
    assert first == second
    assert first.startswith("256 ")


EACH_FILE = """
import sys, canter
from canter.distributed.cluster import Cluster
with Cluster(sys.argv[1], int(sys.argv[2]), 2).joined():
    for kind in sys.argv[3:]:
        try:
            canter.train(f"{kind}.yaml", out=kind)
        except canter.UsageError as error:
            print(f"{kind}: {error}")
"""


def test_ranks_share_each_other_kind_of_environment_and_refuse_a_scene(python, tmp_path):
    trained, refused = ["Vector", "EnvPool", "Dataset"], ["PettingZoo", "Unity"]
    for kind in trained + refused:
        # Each rank builds a vector of four environments.
        totals = {"env": {"count": 8}, "steps": 512} if kind in ("Vector", "EnvPool") else {}
        write_settings(tmp_path / f"{kind}.yaml", settings_of(kind, tmp_path, totals))
    script = "-c", EACH_FILE, free_address()
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda rank: python(*script, rank, *trained, *refused), range(2)))
    assert [result.code for result in results] == [0, 0], results
    for kind in trained:
        first, second = parts(tmp_path / kind)
        assert first != second or kind == "Dataset"
        assert all(first[name] == second[name] for name in first if ".learner." in name)
        assert rows(tmp_path / kind)[-1]["updates"] > 0
    for kind in refused:
        assert re.search(f"{kind}: .*{LIMIT_OF['hosts', kind].message}", results[0].out)


@pytest.mark.parametrize(
    ("flags", "further", "said"),
    [
        (
            (),
            ("--set=learner.clip=0.1",),
            "differ in learner.clip: rank 0 has 0.2, and rank 1 has 0.1",
        ),
        (("--envs=3",), (), "env.count: 3 is the total, and does not divide over 2 devices"),
    ],
)
def test_ranks_that_cannot_work_together_say_why(flags, further, said, ranks, tmp_path):
    codes, errors = ended(ranks("train", WALK, "--out=run", *flags, further=further))
    assert (codes, [said in error for error in errors]) == ([2, 2], [True, True]), errors
    assert not (tmp_path / "run").exists()


def test_ranks_with_other_versions_say_so(ranks, tmp_path):
    (other := tmp_path / "site/canter-9.0.dist-info").mkdir(parents=True)
    (other / "METADATA").write_text("Name: canter\nVersion: 9.0\n")
    codes, errors = ended(ranks("train", WALK, "--out=run", PYTHONPATH=str(other.parent)))
    assert (codes, "differ in the version of canter" in errors[0]) == ([2, 2], True), errors


def test_a_coordinator_that_does_not_answer_is_given_up(ranks):
    codes, errors = ended(ranks("train", WALK, "--out=run", "--timeout=1", numbers=[1]), 60)
    assert (codes, "did not bring all ranks together in 1 s" in errors[0]) == ([1], True), errors


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--distributed --out=a", "start it with mpirun or srun"),
        ("--distributed", "needs --out"),
        ("--distributed --out=a --seeds=2", "Drop --seeds"),
        ("--rank=1", "go with --distributed"),
        ("--distributed --out=a --coordinator=localhost --rank=0 --size=2", "write HOST:PORT"),
        ("--distributed --out=a --coordinator=0.0.0.0:7 --rank=0 --size=2", "every interface"),
        ("--distributed --out=a --coordinator={} --rank=2 --size=2", "ranks count from 0"),
        ("--distributed --out=a --coordinator={} --rank=0 --size=2", "cannot listen there"),
    ],
)
def test_mistaken_flags_are_refused(flags, said, cli):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        address = f"127.0.0.1:{busy.getsockname()[1]}"
        result = cli("train", WALK, *flags.format(address).split())
    assert (result.code, said in result.err) == (2, True), result.err
