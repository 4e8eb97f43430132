"""Lessons in a scene, which is told of samplers and draws from them itself."""

import numpy as np

from canter.collect.multiagent.agent_table import AgentTransitions
from canter.core.seeds import SEED_RANGE, Purpose, generator
from canter.core.tensors import Tensors
from canter.curricula.base import EpisodeResults
from canter.curricula.lessons import Lessons
from canter.curricula.settings import LessonSettings
from canter.envs.multiagent.base import MultiAgentEnv


class Tutor:
    """It goes by the episodes of one behaviour, in whose checkpoints it is kept."""

    def __init__(self, settings: LessonSettings, scene: MultiAgentEnv, seed: int) -> None:
        self._settings, self._scene, self._seed = settings, scene, seed
        self._lessons = Lessons(settings)
        self._since = 0
        """The number of the first episode that began in the lessons that are in play."""
        self._announce()

    def review(
        self, transitions: AgentTransitions, begun: int, progress: float
    ) -> dict[str, float]:
        """Take in the `transitions` of a block, by whose end so many episodes had `begun`."""
        lessons, (_, before, after) = self._lessons, transitions.ended
        returns, advances = before["return"] + before["group_return"], lessons.advances
        tickets = np.where(before["episode"] >= self._since, advances, -1)
        succeeded = self._settings.successes(returns, after["success"])
        metrics = lessons.record(EpisodeResults(tickets, returns, before["length"], succeeded))
        lessons.prepare(progress, generator(self._seed, Purpose.WALKS))
        if lessons.advances > advances:
            self._since = begun
            self._announce()
        return metrics

    def snapshot(self) -> Tensors:
        return self._lessons.snapshot() | {"since": np.array(self._since)}

    def restore(self, tensors: Tensors) -> None:
        self._lessons.restore(tensors)
        self._since = int(tensors["since"])
        self._announce()

    def _announce(self) -> None:
        rng = generator(self._seed, Purpose.OPENINGS, self._lessons.advances)
        for name, sampler in self._lessons.samplers.items():
            self._scene.set_parameter(name, sampler, int(rng.integers(SEED_RANGE)))
