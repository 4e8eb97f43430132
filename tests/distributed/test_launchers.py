"""What a process reads from its launcher. Slurm's variables are those that version 22.05 sets."""

import pytest

import canter
from canter.cli.options import among_ranks
from canter.distributed.cluster import Cluster

SBATCH = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 2, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
FIRST_TASK = SBATCH | {"SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": "a", "SLURM_STEP_NUM_TASKS": 2}
SECOND_TASK = FIRST_TASK | {"SLURM_PROCID": 1, "SLURM_LOCALID": 1}
SALLOC = FIRST_TASK | {"SLURM_STEP_ID": 4294967290, "SLURM_STEP_NUM_TASKS": 1}
OPEN_MPI = {
    "OMPI_COMM_WORLD_SIZE": 3,
    "OMPI_COMM_WORLD_LOCAL_SIZE": 3,
    "OMPI_COMM_WORLD_RANK": 2,
    "OMPI_COMM_WORLD_LOCAL_RANK": 2,
}


@pytest.fixture
def launch(monkeypatch):
    def set_variables(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return set_variables


@pytest.mark.parametrize("variables", [SBATCH, SALLOC])
def test_the_shell_of_an_allocation_is_told_to_use_srun(variables, launch):
    launch(variables)
    with pytest.raises(canter.UsageError, match="srun, also inside sbatch or salloc"):
        Cluster()._check_flags()


@pytest.mark.parametrize(
    ("variables", "flags", "expected"),
    [
        (SECOND_TASK, {}, (2, 1, [1])),
        (SECOND_TASK, {"coordinator": "localhost:7000", "rank": 0, "size": 4}, (4, 0, [1])),
        (FIRST_TASK | {"SLURM_STEP_NUM_TASKS": 1}, {}, (1, 0, [0])),
        (FIRST_TASK | OPEN_MPI, {}, (3, 2, [2])),
        (SECOND_TASK | {"CUDA_VISIBLE_DEVICES": "0,1"}, {}, (2, 1, [1])),
        (SECOND_TASK | {"CUDA_VISIBLE_DEVICES": "1"}, {}, (2, 1, [0])),
        (SECOND_TASK | {"JAX_LOCAL_DEVICE_IDS": "0,1"}, {}, (2, 1, None)),
    ],
)
def test_jax_is_given_the_size_the_rank_and_a_gpu_that_the_rank_sees(
    variables, flags, expected, launch, monkeypatch
):
    def initialize(address, size, rank, local_device_ids, **_):
        calls.append((size, rank, local_device_ids))

    calls = []
    launch(variables)
    monkeypatch.setattr("jax.config.update", lambda *_: None)
    monkeypatch.setattr("jax.distributed.initialize", initialize)
    monkeypatch.setattr("canter.distributed.cluster._talk_on_coordinators_network", lambda _: None)
    Cluster(**flags)._meet()
    assert calls == [expected]


@pytest.mark.parametrize(
    ("variables", "warns"), [(SECOND_TASK, True), (FIRST_TASK, False), (SBATCH, False)]
)
def test_one_of_several_tasks_says_that_distributed_is_missing(variables, warns, launch, capsys):
    launch(variables)
    with among_ranks(False, None, None, None, 120):
        assert ("add --distributed" in capsys.readouterr().err) == warns
