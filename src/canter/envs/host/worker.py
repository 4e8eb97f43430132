"""The part of `WorkerEnvs` that runs in each worker process."""

import mmap
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import SettingError
from canter.core.goals import GoalBatch, GoalRewards
from canter.core.spaces import Offsets
from canter.core.system.capacity import instances_that_fit
from canter.envs.checks.offsets import find_offsets
from canter.envs.checks.probes import Findings, examine
from canter.envs.factory import EnvFactory, attribute_of, is_single
from canter.envs.host.step_buffer import step_buffer_dtype
from canter.envs.host.sync_envs import SyncEnvs
from canter.envs.workers.process import Worker


def map_records(path: Path, dtype: np.dtype) -> np.ndarray:
    """The file's bytes as records that every process mapping it shares."""
    with path.open("r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype)


class EnvWorker(Worker):
    """Steps a `SyncEnvs` on this worker's share of a step buffer in shared memory."""

    factory: EnvFactory
    group: SyncEnvs

    def build(self, recipe: bytes, count: int) -> Any:
        factory: EnvFactory = pickle.loads(recipe)
        for _ in instances_that_fit(count):
            self.envs.append(factory.build())
            if not is_single(self.envs[-1]):
                problem = "only single Gymnasium environments run in workers. Set it to 0 or auto."
                raise SettingError("env.workers", problem)
        self.factory, self.group = factory, SyncEnvs(self.envs, factory)
        return self.group.env_info

    def attach(self, path: Path, first_lane: int) -> None:
        records = map_records(path, step_buffer_dtype(self.group.env_info))
        share = records[first_lane : first_lane + self.group.lanes]
        self.group.attach(share, first_lane, len(records))

    def reset(self, seed: int) -> None:
        self.group.reset(seed)

    def step(self) -> None:
        self.group.step()

    def examine(self, compares: bool) -> Findings:
        if attribute_of(self.envs[0], "max_instances"):
            return Findings()
        return examine(self.factory, self.envs[0], compares=compares)

    def find_offsets(self) -> Offsets:
        return find_offsets(self.envs[0], self.factory)

    def goal_reward_fn(self, goal_batch: GoalBatch) -> GoalRewards:
        return self.group.goal_reward_fn(goal_batch)
