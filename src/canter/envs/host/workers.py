"""Gymnasium environments spread over a few worker processes, each stepping many of them."""

import contextlib
import mmap
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import gymnasium
import numpy as np

from canter.core.errors import SettingError
from canter.core.goals import GoalBatch, GoalRewards
from canter.core.system.capacity import instances_that_fit
from canter.envs.env_info import EnvInfo
from canter.envs.factory import EnvFactory
from canter.envs.host.step_buffer import step_buffer_dtype
from canter.envs.host.sync_envs import SyncEnvs
from canter.envs.kinds import is_single
from canter.envs.workers.pool import WorkerPool, pickled_factory
from canter.envs.workers.process import Worker

T = TypeVar("T")


class WorkerEnvs:
    """`HostEnvs` whose lanes are divided among `workers` processes that share one step buffer."""

    replayable = True
    records: np.ndarray

    def __init__(self, factory: EnvFactory, lanes: int, workers: int) -> None:
        self.lanes, self.workers = lanes, workers
        self._file: Path | None = None
        recipe = pickled_factory(factory)
        self._pool = WorkerPool(EnvWorker, workers, factory.settings.timeout)
        self.placement = self._pool.placement
        try:
            self._start(recipe, self._pool.shares(lanes))
        except BaseException:
            self.close()
            raise

    def reset(self, seed: int) -> None:
        self._pool.call_all("reset", seed)

    def step(self) -> None:
        self._pool.step()

    def goal_reward_fn(self, goal_batch: GoalBatch) -> GoalRewards:
        return self._pool.call_first("goal_reward_fn", goal_batch)

    def inspect(self, function: Callable[[gymnasium.Env, EnvFactory], T]) -> T:
        """Return `function(env, factory)` for the first instance, called in that one's worker."""
        return self._pool.call_first("inspect", function)

    def close(self) -> None:
        self._pool.close()
        self.records = np.empty(0)  # Unmaps the file.
        self._remove_file()

    def _start(self, recipe: bytes, shares: list[range]) -> None:
        builds = {n: (recipe, len(share)) for n, share in enumerate(shares)}
        self.env_info: EnvInfo = self._pool.call("build", builds)[0]
        dtype = step_buffer_dtype(self.env_info)
        # A plain file, because `multiprocessing.shared_memory` leaves a tracker process running.
        descriptor, name = tempfile.mkstemp(prefix="canter-steps-")
        self._file = Path(name)
        with os.fdopen(descriptor, "wb") as file:
            file.write(bytes(self.lanes * dtype.itemsize))
        self.records = _map_records(self._file, dtype)
        self._pool.call("attach", {n: (self._file, x.start) for n, x in enumerate(shares)})
        self._remove_file()

    def _remove_file(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # Windows refuses while the file is mapped.
                self._file.unlink(missing_ok=True)


class EnvWorker(Worker):
    """The part of `WorkerEnvs` in each process: a `SyncEnvs` on a share of the step buffer."""

    factory: EnvFactory
    adapter: SyncEnvs

    def build(self, recipe: bytes, count: int) -> EnvInfo:
        """Build `count` instances from a pickled `EnvFactory`."""
        factory: EnvFactory = pickle.loads(recipe)
        for _ in instances_that_fit(count):
            self.envs.append(factory.build())
            if not is_single(self.envs[-1]):
                problem = "only single Gymnasium environments run in workers. Set it to 0 or auto."
                raise SettingError("env.workers", problem)
        self.factory, self.adapter = factory, SyncEnvs(self.envs, factory)
        return self.adapter.env_info

    def attach(self, path: Path, first_lane: int) -> None:
        """Map the step buffer in the file `path`, and use its lanes from `first_lane` onwards."""
        records = _map_records(path, step_buffer_dtype(self.adapter.env_info))
        share = records[first_lane : first_lane + self.adapter.lanes]
        self.adapter.attach(share, first_lane, len(records))

    def reset(self, seed: int) -> None:
        self.adapter.reset(seed)

    def step(self) -> None:
        self.adapter.step()

    def inspect(self, function: Callable[[gymnasium.Env, EnvFactory], object]) -> object:
        return function(self.envs[0], self.factory)

    def goal_reward_fn(self, goal_batch: GoalBatch) -> GoalRewards:
        return self.adapter.goal_reward_fn(goal_batch)


def _map_records(path: Path, dtype: np.dtype) -> np.ndarray:
    """The file's bytes as records that every process mapping it shares."""
    with path.open("r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype)
