"""The engine of behavioural cloning, which plays no environment."""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp

from canter.core.records import Metrics
from canter.core.repetition import repeat
from canter.core.tensors import Tensors
from canter.core.trees import as_key, updated
from canter.learners.bc import BC
from canter.learners.cloning import draw_demonstrated
from canter.training.build.parts import JobParts
from canter.training.engine import Engine, Iteration
from canter.training.interrupts import Interrupts
from canter.training.pipeline import Pipeline
from canter.training.replay_updater import UpdateArgs

_STATISTICS_SAMPLE = 1024


class OfflineEngine(Engine):
    """Its steps are demonstrated decisions that it has learned from."""

    def __init__(self, parts: JobParts) -> None:
        super().__init__(parts)
        learner = self.settings.learner
        study = functools.partial(_study, updates=learner.rollout, batch=learner.batch)
        self._study = self.shards.compile(study, (0,))

    def _iterate(
        self, number: int, step: int, episode_starts: Any, interrupts: Interrupts
    ) -> Iteration:
        began, learner = time.perf_counter(), self.settings.learner
        args = self._update_args(number, step, decisions=0)
        self.is_sound = False
        self.pipeline, metrics = self._study(self.pipeline, args)
        metrics = self._checked(metrics, step)
        seconds = {"updating": time.perf_counter() - began}
        return Iteration(learner.rollout * learner.batch, metrics, seconds)

    def _start_lanes(self) -> None:
        """It has none."""

    def _restore_lanes(self, tensors: Tensors) -> None:
        """It has none."""

    def _lane_tensors(self) -> Tensors:
        return {}


def _study(
    pipeline: Pipeline, args: UpdateArgs, updates: int, batch: int
) -> tuple[Pipeline, Metrics]:
    shown = args.demonstrations["cloning"]
    positions = jax.random.randint(args.key_for(0), (_STATISTICS_SAMPLE,), 0, shown.held_from)
    rows, exists = updated(shown.tape, frames=1).read(positions, 0 * positions, 1)
    pipeline = pipeline.normalising(rows.policy_input.observation, exists)

    def step(learner: Any, index: jax.Array) -> tuple[Any, Metrics]:
        draw_key, update_key = jax.random.split(jax.random.fold_in(as_key(args.key), index))
        window = draw_demonstrated(learner, shown, batch, draw_key)
        return learner.update(pipeline.rewards(window), args.progress, update_key)[:2]

    learner, metrics = repeat(step, pipeline.learner, jnp.int32(updates))
    assert isinstance(learner, BC)
    pipeline = updated(pipeline, learner=learner)
    return pipeline, metrics | learner.assess(shown) | pipeline.vitals
