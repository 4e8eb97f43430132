"""Turning the numbers in the `info` of training episodes into the metrics `info/KEY`."""

import json
import logging

import numpy as np

from canter.core.tensors import Tensors
from canter.envs.final_info import LEFT_OUT, MOST_KEYS, TOO_MANY_KEYS
from canter.training.hooks.base import Hook
from canter.training.job import Iteration, Job

log = logging.getLogger(__name__)

_KEYS = "info_keys"


class InfoHook(Hook):
    """Averages each number over the episodes that have reported it since the last row."""

    def set_up(self, job: Job, checkpoint: Tensors | None) -> None:
        stored = checkpoint.get(_KEYS) if checkpoint else None
        self._keys: list[str] = [] if stored is None else json.loads(stored.tobytes())
        """The keys that are logged: the first `MOST_KEYS` that the run has seen."""
        self._has_warned = False

    def on_iteration(self, job: Job, iteration: Iteration) -> None:
        outcomes = iteration.block.outcomes
        if not (outcomes and outcomes.final_info):
            return
        ends = outcomes.decided & outcomes.last
        for key, column in outcomes.final_info.items():
            values = column[ends]
            if len(values := values[np.isfinite(values)]) and self._admits(key):
                job.counters.add_metric(f"info/{key}", float(values.mean(dtype=float)), len(values))

    def state(self) -> Tensors:
        text = json.dumps(self._keys).encode()
        return {_KEYS: np.frombuffer(text, np.uint8)} if self._keys else {}

    def _admits(self, key: str) -> bool:
        if key in self._keys:
            return True
        if has_room := key != LEFT_OUT and len(self._keys) < MOST_KEYS:
            self._keys.append(key)
        elif not self._has_warned:
            self._has_warned = True
            log.warning(TOO_MANY_KEYS)
        return has_room
