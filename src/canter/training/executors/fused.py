"""Collecting and learning in one compiled call, for environments that are written in JAX."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.collect.base import Block
from canter.collect.held_noise import HeldNoise
from canter.collect.jax import JaxCollector, RolloutInputs, RolloutState, RolloutSummary
from canter.core.errors import RunError
from canter.core.ranks import all_lanes
from canter.core.records import Metrics
from canter.core.system.machine import core_count
from canter.core.trees import PyTree, to_device, unstacked
from canter.distributed.shards import Shards
from canter.experience.store import Store
from canter.training.executors.base import Executor
from canter.training.job import Iteration, Job
from canter.training.pipeline import Pipeline
from canter.training.replay_updater import UpdateArgs

_State = tuple[Pipeline, Store, RolloutState]
_Outputs = tuple[RolloutSummary, Metrics]


class _Inputs(NamedTuple):
    """What the fused call takes at each iteration, besides the state."""

    random_share: jax.Array | None
    held_noise: HeldNoise | None
    rollout: RolloutInputs
    update: UpdateArgs


_Program = Callable[[Mapping[Job, _Inputs]], Mapping[Job, _Outputs]]
"""Runs one iteration of each job, replaces the job's state, and returns its outputs."""


class FusedExecutor(Executor):
    """Runs one job, or several seeds of the same settings, with a single compiled program.

    The whole call counts as time spent updating, since collecting cannot be timed apart.
    """

    def __init__(self, jobs: Sequence[Job], *, are_seeds: bool = False) -> None:
        super().__init__(jobs)
        self.has_independent_jobs = are_seeds
        # On a CPU, XLA spreads one program badly over the cores, and a batch outgrows the cache.
        is_batched = are_seeds and jobs[0].trainer.shards.device.platform != "cpu"
        self._program: _Program = (VmappedProgram if is_batched else ThreadedProgram)(jobs)

    def step(self) -> Mapping[Job, Iteration | RunError]:
        began, jobs = time.perf_counter(), self.jobs_that_are("running")
        if not jobs:  # Every seed has failed while it prepared this iteration.
            return {}
        inputs = {job: _inputs_of(job) for job in jobs}
        for job in jobs:
            job.trainer.is_sound = False
        with jobs[0].naming_step():
            outputs = self._program(inputs)
        return {job: _iteration_of(job, outputs[job], began) for job in jobs}


class ThreadedProgram:
    """Runs the single-seed compiled iteration once for each job, in one thread for each core."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._shards = jobs[0].trainer.shards
        self._iterate = self._shards.compile(functools.partial(_iterate, jobs[0]), (0,))
        self._is_compiled = False

    def __call__(self, inputs: Mapping[Job, _Inputs]) -> dict[Job, _Outputs]:
        if len(inputs) == 1 or not self._is_compiled:  # Each thread would compile for itself.
            self._is_compiled = True
            return {job: self._advance(job, own) for job, own in inputs.items()}
        with ThreadPoolExecutor(core_count()) as pool:
            outputs = pool.map(self._advance_in_thread, inputs, inputs.values())
        return dict(zip(inputs, outputs, strict=True))

    def _advance(self, job: Job, inputs: _Inputs) -> _Outputs:
        state, outputs = self._iterate(_state_of(job), inputs)
        _set_state(job, state)
        return outputs

    def _advance_in_thread(self, job: Job, inputs: _Inputs) -> _Outputs:
        with jax.default_device(self._shards.device):  # The default is a thread's own.
            return jax.device_get(self._advance(job, inputs))


class VmappedProgram:
    """Runs all seeds in one call, on arrays that have a leading axis of seeds.

    A seed that has ended stays in the batch, and its outputs are ignored. A program for fewer seeds
    would round differently, and a resume would not be exact.
    """

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs = jobs
        update_axes: PyTree = dict.fromkeys(UpdateArgs._fields, 0) | {"demonstrations": None}
        axes: PyTree = (0, 0, 0, UpdateArgs(**update_axes))
        iterate = jax.vmap(functools.partial(_iterate, jobs[0]), (0, _Inputs(*axes)))
        self._iterate = jax.jit(iterate, donate_argnums=0)
        stack = jax.jit(lambda states: jax.tree.map(lambda *leaves: jnp.stack(leaves), *states))
        self._share(stack([_state_of(job) for job in jobs]))
        for number, job in enumerate(jobs):
            view = _SeedView(job.trainer.shards.device, number)
            job.trainer.shards = _collector_of(job).shards = view

    def __call__(self, inputs: Mapping[Job, _Inputs]) -> dict[Job, _Outputs]:
        first = next(iter(inputs.values()))
        each = [inputs.get(job, first) for job in self._jobs]
        each = [x._replace(update=x.update._replace(demonstrations={})) for x in each]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
        update = stacked.update._replace(demonstrations=first.update.demonstrations)
        state, outputs = self._iterate(self._state, stacked._replace(update=update))
        self._share(state)
        return dict.fromkeys(inputs, jax.device_get(outputs))

    def _share(self, state: _State) -> None:
        self._state = state
        for job in self._jobs:
            _set_state(job, state)


class _SeedView(Shards):
    """Lets one seed's job read its own part of arrays that have a leading axis of seeds."""

    def __init__(self, device: jax.Device, number: int) -> None:
        super().__init__(device)
        self._number = number

    def split(self, tree: PyTree) -> list[PyTree]:
        return [unstacked(tree, self._number)]

    def first(self, tree: PyTree) -> PyTree:
        return to_device(unstacked(tree, self._number))


def _iterate(job: Job, state: _State, inputs: _Inputs) -> tuple[_State, _Outputs]:
    """Collect and learn once on one device, as a pure function.

    Only constants are read from `job`: its environment and its rollout length.
    """
    (pipeline, store, rollout_state), collector = state, _collector_of(job)
    policy = ActingPolicy(pipeline.policy, inputs.random_share, held_noise=inputs.held_noise)
    rollout_state, steps, summary = collector.rollout(
        rollout_state, policy, inputs.rollout, job.settings.learner.rollout
    )
    goal_reward_fn = collector.envs.goal_reward_fn
    pipeline, store, metrics = pipeline.learn(store, steps, inputs.update, goal_reward_fn)
    return (pipeline, store, rollout_state), (summary, metrics)


def _inputs_of(job: Job) -> _Inputs:
    trainer, iteration, step = job.trainer, job.counters.iterations, job.counters.step
    devices = len(trainer.shards.own)
    return _Inputs(
        trainer.shards.join([trainer.random_share(step)] * devices),
        trainer.shards.join([trainer.held_noise(job.counters)] * devices),
        _collector_of(job).rollout_inputs(iteration, step, job.next_starts),
        trainer.update_args(iteration, step, _steps_in_rollout(job)),
    )


def _iteration_of(job: Job, outputs: _Outputs, began: float) -> Iteration | RunError:
    try:
        with job.naming_step():
            outcomes = _collector_of(job).outcomes(outputs[0])
            metrics = job.trainer.checked(outputs[1], job.counters.step)
    except RunError as error:
        return error
    block = Block(None, all_lanes(outcomes), {"updating": time.perf_counter() - began})
    return Iteration(_steps_in_rollout(job), block, metrics)


def _steps_in_rollout(job: Job) -> int:
    return job.settings.learner.rollout * job.settings.env.count


def _collector_of(job: Job) -> JaxCollector:
    assert isinstance(job.collector, JaxCollector)
    return job.collector


def _state_of(job: Job) -> _State:
    return job.trainer.pipeline, job.trainer.store, _collector_of(job).rollout_state


def _set_state(job: Job, state: _State) -> None:
    job.trainer.pipeline, job.trainer.store, _collector_of(job).rollout_state = state
