"""The engine of behavioural cloning, which plays no environment."""

import functools
import time
from typing import Any

from canter.core.tensors import Tensors
from canter.training.build.parts import JobParts
from canter.training.engine import Engine, Iteration
from canter.training.interrupts import Interrupts
from canter.training.pipeline import Pipeline


class OfflineEngine(Engine):
    """Its steps are demonstrated decisions that it has learned from."""

    def __init__(self, parts: JobParts) -> None:
        super().__init__(parts)
        learner = self.settings.learner
        study = functools.partial(
            Pipeline.learn_offline, updates=learner.rollout, batch=learner.batch
        )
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
