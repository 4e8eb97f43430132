"""A built-in simulator that steps all lanes in one call."""

from typing import Any

import numpy as np

from canter.core.batches import Simulator
from canter.core.goals import Questions, Verdict
from canter.core.seeds import SEED_RANGE
from canter.envs.board import Board, board_dtype
from canter.envs.describe import describe
from canter.envs.host import Task
from canter.envs.source import Source


class BatchedEnvs:
    """It plays the episodes that as many single environments would."""

    replayable = True
    placement = "in one batch"

    def __init__(self, single: Any, source: Source, lanes: int) -> None:
        """`single` is the Gymnasium environment that has `as_batch`."""
        self._simulator: Simulator = single.as_batch(lanes)
        self.lanes, self._openings, self._seed = lanes, source.openings, 0
        spaces, settings = (single.observation_space, single.action_space), source.settings
        self.task = Task(
            describe(*spaces, settings, masked=False),
            source.label,
            max_steps=min(settings.max_steps or self._simulator.horizon, self._simulator.horizon),
            own_limit=self._simulator.horizon,
            opening_size=self._openings.size if self._openings else 0,
        )
        self.records = np.zeros(lanes, board_dtype(self.task))
        self._board = Board(self.records, self.task)

    def reset(self, seed: int) -> None:
        self._seed = seed
        self._start(np.arange(self.lanes))

    def step(self) -> None:
        board, behaviour = self._board, self.task.behaviour
        lanes = np.flatnonzero(~board.idle)
        results = self._simulator.step(lanes, behaviour.action.join(board.actions())[lanes])
        truncated = results.truncated | (board.age[lanes] + 1 == self.task.max_steps)
        columns = behaviour.observation.split(results.observations)
        board.write_outcomes(lanes, columns, results.rewards, results.terminated, truncated)
        board.success[lanes] = results.info["is_success"]
        if len(ended := np.flatnonzero(board.last | board.faulty)):
            board.episode[ended] += self.lanes
            self._start(ended)

    def judge(self, questions: Questions) -> Verdict:
        raise NotImplementedError("it has no goals")

    def close(self) -> None:
        self._simulator.close()

    def _start(self, lanes: np.ndarray) -> None:
        board, space = self._board, self.task.behaviour.observation
        while len(lanes):  # Once for each distinct opening.
            opening = board.opening[lanes[0]]
            is_alike = (board.opening[lanes] == opening).all(1)
            alike, lanes = lanes[is_alike], lanes[~is_alike]
            options = self._openings.options(opening) if self._openings else {}
            seeds = (self._seed + board.episode[alike]) % SEED_RANGE
            board.write_starts(alike, space.split(self._simulator.start(alike, seeds, options)))
