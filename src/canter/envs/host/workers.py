"""Gymnasium environments spread over a few worker processes, each stepping many of them."""

import contextlib
import dataclasses
import mmap
import os
import tempfile
from pathlib import Path

import numpy as np
from gymnasium.vector import VectorEnv

from canter.core.errors import SettingError
from canter.core.goals import GoalBatch, GoalRewards
from canter.core.structured import opaque
from canter.envs.env_info import EnvInfo
from canter.envs.factory import EnvFactory
from canter.envs.final_info import Numbers
from canter.envs.host.batched import BatchedEnvs
from canter.envs.host.rollout import HostRollout
from canter.envs.host.step_buffer import step_buffer_dtype
from canter.envs.host.sync_envs import SyncEnvs
from canter.envs.kinds import is_single
from canter.envs.workers.pool import WorkerPool
from canter.envs.workers.process import Worker
from canter.native.actor import NativeActor


class WorkerEnvs:
    """`HostEnvs` whose lanes are divided among `workers` processes that share one step buffer."""

    replayable = True
    records: np.ndarray
    step_seconds: float | None = None
    """How long one instance's step takes, if `env.workers: auto` has timed it."""

    def __init__(
        self, factory: EnvFactory, lanes: int, workers: int, *, as_batches: bool = False
    ) -> None:
        """With `as_batches`, each worker steps its lanes in one `Simulator`."""
        self.lanes, self.workers, self.as_batches = lanes, workers, as_batches
        self._file: Path | None = None
        self._pool = WorkerPool(BatchWorker if as_batches else EnvWorker, factory, lanes, workers)
        self.placement = self._pool.placement
        self.env_info: EnvInfo = self._pool.prepared[0]
        try:
            self._share_buffer()
        except BaseException:
            self.close()
            raise

    def reset(self, seed: int) -> None:
        self._pool.call_all("reset", seed)

    def step(self) -> None:
        self._pool.step()

    def take_final_infos(self) -> dict[int, Numbers]:
        shares = self._pool.call("take_final_infos", dict.fromkeys(range(self.workers), ()))
        return {episode: numbers for share in shares for episode, numbers in share.items()}

    def play(
        self,
        rollout: HostRollout,
        actor: NativeActor,
        keys: np.ndarray,
        episode_starts: np.ndarray | None,
    ) -> None:
        """Do what `rollout.play` would, but each worker acts for its own lanes.

        The workers then wait for each other once for the block, and not at every tick.
        """
        shares = [slice(share.start, share.stop) for share in self._pool.shares]
        arguments = {
            number: (actor, keys, None if episode_starts is None else episode_starts[:, lanes])
            for number, lanes in enumerate(shares)
        }
        histories, seconds = zip(*self._pool.call("play", arguments, is_step=True), strict=True)
        rollout.begin_block(len(keys))
        np.concatenate(histories, axis=1, out=opaque(rollout.history))
        rollout.ticks, rollout.acting_seconds = len(keys), max(seconds)

    def goal_reward_fn(self, goal_batch: GoalBatch) -> GoalRewards:
        return self._pool.call_first("goal_reward_fn", goal_batch)

    def close(self) -> None:
        self._pool.close()
        self.records = np.empty(0)  # Unmaps the file.
        self._remove_file()

    def _share_buffer(self) -> None:
        dtype = step_buffer_dtype(self.env_info)
        # A plain file, because `multiprocessing.shared_memory` leaves a tracker process running.
        descriptor, name = tempfile.mkstemp(prefix="canter-steps-")
        self._file = Path(name)
        with os.fdopen(descriptor, "wb") as file:
            file.write(bytes(self.lanes * dtype.itemsize))
        self.records = _map_records(self._file, dtype)
        self._pool.call_all("attach", self._file)
        self._remove_file()

    def _remove_file(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # Windows refuses while the file is mapped.
                self._file.unlink(missing_ok=True)


class EnvWorker(Worker):
    """The part of `WorkerEnvs` in each process: a `SyncEnvs` on a share of the step buffer."""

    adapter: SyncEnvs | BatchedEnvs

    def add_instance(self) -> None:
        super().add_instance()
        if not is_single(self.envs[-1]):
            if not isinstance(self.envs[-1], VectorEnv):
                self.envs.pop()  # A JAX environment has no `close`.
            raise SettingError(
                "env.workers",
                "only single Gymnasium environments run in workers. A vector decides itself where "
                "its environments run, and a JAX environment is compiled with the learner. "
                "Set this to 0 or auto.",
            )

    def prepare(self, share: range) -> EnvInfo:
        self._lanes, self.adapter = share, SyncEnvs(self.envs, self.factory)
        return self.adapter.env_info

    def attach(self, path: Path) -> None:
        """Map the step buffer in the file `path`, and use this worker's lanes of it."""
        records, lanes = _map_records(path, step_buffer_dtype(self.adapter.env_info)), self._lanes
        self.adapter.attach(records[lanes.start : lanes.stop], lanes.start, len(records))

    def reset(self, seed: int) -> None:
        self.adapter.reset(seed)

    def step(self) -> None:
        self.adapter.step()

    def take_final_infos(self) -> dict[int, Numbers]:
        return self.adapter.take_final_infos()

    def play(
        self, actor: NativeActor, keys: np.ndarray, episode_starts: np.ndarray | None
    ) -> tuple[np.ndarray, float]:
        """Play a block, and return its history as bytes and the seconds that acting took."""
        actor = dataclasses.replace(actor, first_lane=self._lanes.start)
        rollout = HostRollout(self.adapter, actor, np.zeros((len(self._lanes), 0), np.float32))
        rollout.play(keys, episode_starts, after_tick=self.report_progress)
        return opaque(rollout.history), rollout.acting_seconds

    def goal_reward_fn(self, goal_batch: GoalBatch) -> GoalRewards:
        return self.adapter.goal_reward_fn(goal_batch)


class BatchWorker(EnvWorker):
    """An `EnvWorker` for an environment that has `as_batch`, of which it needs one instance."""

    def add_instance(self) -> None:
        if not self.envs:
            super().add_instance()

    def prepare(self, share: range) -> EnvInfo:
        self._lanes = share
        self.adapter = BatchedEnvs(self.envs[0].unwrapped, self.factory, len(share))
        return self.adapter.env_info


def _map_records(path: Path, dtype: np.dtype) -> np.ndarray:
    """Memory-map the file as an array of records, shared with every process that maps it."""
    # Windows cannot unlink a mapped file. With this flag it deletes the file after the last use.
    with os.fdopen(os.open(path, os.O_RDWR | getattr(os, "O_TEMPORARY", 0)), "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype)
