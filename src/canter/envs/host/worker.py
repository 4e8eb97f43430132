"""A worker process: it steps a `SyncEnvs` on its share of a board in shared memory.

Requests arrive on standard input and replies leave on what was standard output. A step, which
is the only frequent message, is a single byte each way.
"""

import contextlib
import mmap
import os
import pickle
import select
import signal
import threading
import time
import warnings
from pathlib import Path
from typing import IO, Any

import gymnasium
import numpy as np
import psutil

from canter.core.errors import CanterError, EnvError, SettingError
from canter.core.goals import GoalBatch, GoalRewards
from canter.core.spaces import Offsets
from canter.core.system.capacity import instances_that_fit
from canter.envs.checks.offsets import find_offsets
from canter.envs.checks.probes import Findings, examine
from canter.envs.env_info import user_traceback
from canter.envs.factory import EnvFactory, attribute_of, is_single
from canter.envs.host.step_buffer import step_buffer_dtype
from canter.envs.host.sync_envs import SyncEnvs, close_all

STEP, CALL = b"s", b"c"
DONE, VALUE, FAILED = b"d", b"v", b"f"
_SECONDS_AWAKE = 0.002


def map_records(path: Path, dtype: np.dtype) -> np.ndarray:
    """The file's bytes as records that every process mapping it shares."""
    with path.open("r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype)


class Worker:
    """The methods that a request can name."""

    factory: EnvFactory
    group: SyncEnvs

    def __init__(self) -> None:
        self.envs: list[Any] = []

    def register(self, specs: list[bytes]) -> None:
        warnings.filterwarnings("ignore", message=".*Overriding environment")
        for pickled in specs:
            with contextlib.suppress(Exception):  # If the run needs it, building will say so.
                spec = pickle.loads(pickled)
                gymnasium.registry.setdefault(spec.id, spec)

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

    def examine(self, compares: bool) -> Findings:
        if attribute_of(self.envs[0], "max_instances"):
            return Findings()
        return examine(self.factory, self.envs[0], compares=compares)

    def find_offsets(self) -> Offsets:
        return find_offsets(self.envs[0], self.factory)

    def goal_reward_fn(self, goal_batch: GoalBatch) -> GoalRewards:
        return self.group.goal_reward_fn(goal_batch)


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    worker = Worker()
    while kind := _next_request(requests):
        try:
            if kind == STEP:
                worker.group.step()
                reply = DONE
            else:
                method, arguments = pickle.load(requests)
                reply = VALUE + pickle.dumps(getattr(worker, method)(*arguments))
        except CanterError as error:
            reply = FAILED + pickle.dumps(error)
        except Exception as error:
            reply = FAILED + pickle.dumps(EnvError(user_traceback(error)))
        with contextlib.suppress(OSError):  # The trainer has gone, and the next read ends the loop.
            replies.write(reply)
            replies.flush()
    close_all(worker.envs)


def _next_request(requests: IO[bytes]) -> bytes:
    """Stay awake briefly before blocking: waking an idle core can take longer than a tick."""
    if hasattr(os, "sched_yield"):
        deadline = time.perf_counter() + _SECONDS_AWAKE
        while not select.select([requests], [], [], 0)[0] and time.perf_counter() < deadline:
            os.sched_yield()
    return requests.read(1)


def main(trainer_id: int) -> None:
    # The environment may print or read, so it must not keep the pipes as its standard streams.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # A signal sent to the whole job is for the trainer, which saves and then ends its workers.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_follow, args=(trainer_id,), daemon=True).start()
    serve(requests, replies)


def _follow(trainer_id: int) -> None:
    """End this process after the trainer's, even if an environment is stuck in a step."""
    with contextlib.suppress(psutil.Error):
        trainer = psutil.Process(trainer_id)
        while trainer.is_running() and trainer.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    time.sleep(2)  # A worker that is not stuck closes its environments in this time.
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(1)
