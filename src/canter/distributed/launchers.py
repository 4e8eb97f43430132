"""What Open MPI and Slurm tell a process about its job, through environment variables."""

import os
import zlib
from typing import NamedTuple

_DYNAMIC_PORTS = range(61440, 65536)
_SALLOC_SHELL = str(0xFFFFFFFA)
"""The number of the step in which Slurm runs the shell of `salloc`. It starts no other task."""


class LauncherJob(NamedTuple):
    """The set of ranks that Open MPI or Slurm has started, and this process's place in it."""

    size: int
    rank: int
    local_rank: int
    """This process's number among the ranks on its own machine."""
    is_on_one_machine: bool
    name: str

    @classmethod
    def find(cls) -> "LauncherJob | None":
        """Read the job from the launcher's environment variables. None without a launcher."""
        get = os.environ.get
        # Open MPI comes first, since inside a Slurm job its ranks inherit Slurm's variables.
        if size := get("OMPI_COMM_WORLD_SIZE"):
            ranks = get("OMPI_COMM_WORLD_RANK", 0), get("OMPI_COMM_WORLD_LOCAL_RANK", 0)
            is_one = size == get("OMPI_COMM_WORLD_LOCAL_SIZE")
            name = get("PMIX_NAMESPACE") or get("OMPI_MCA_orte_hnp_uri", "")
        # SLURM_NTASKS may count the tasks that the allocation has room for, started or not.
        elif (size := get("SLURM_STEP_NUM_TASKS")) and get("SLURM_STEP_ID") != _SALLOC_SHELL:
            ranks = get("SLURM_PROCID", 0), get("SLURM_LOCALID", 0)
            is_one = not set(get("SLURM_STEP_NODELIST", "")) & set(",[")
            name = f"{get('SLURM_JOB_ID')}.{get('SLURM_STEP_ID')}"
        else:
            return None
        return cls(int(size), int(ranks[0]), int(ranks[1]), is_one, name)

    @property
    def port(self) -> int:
        """The coordinator's port: `JAX_COORDINATOR_PORT`, or else a hash of the job's name.

        The hash keeps two jobs on one machine from choosing the same port.
        """
        usual = _DYNAMIC_PORTS[zlib.crc32(self.name.encode()) % len(_DYNAMIC_PORTS)]
        return int(os.environ.get("JAX_COORDINATOR_PORT") or usual)

    @property
    def gpu(self) -> int | None:
        """This rank's GPU, as an index into those that it sees. None if the user has chosen.

        JAX would take the local rank, but with `--gpus-per-task=1` each rank sees only one GPU.
        """
        if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
            return None
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return self.local_rank % len(visible.split(",")) if visible else self.local_rank
