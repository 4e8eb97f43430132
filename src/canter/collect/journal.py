"""A roster's moves, gathered into blocks of steps."""

from typing import Any

import numpy as np

from canter.collect.crews import Crews
from canter.collect.roster import Moves
from canter.core.masks import MASK_KEY
from canter.core.records import Action, Situation, Steps
from canter.core.trees import updated
from canter.envs.scene import training_reward
from canter.networks.policy import Policy

_MOST_PADDING, _FEWEST_TICKS = 8, 64


class Journal:
    """Each lane's moves are packed from the block's first tick on, whenever they were made."""

    def __init__(self, policy: Policy, crews: Crews | None = None) -> None:
        self.count = 0
        self._behaviour, self._recurrent = policy.behaviour, policy.memory.recurrent
        self._crews = crews
        self._moves: list[Moves] = []
        self._companies: list[np.ndarray] = []
        self._counts = np.zeros(0, int)
        self.shape = 0, 0
        """The ticks and the lanes of its blocks."""

    def add(self, moves: Moves, lanes: int, company: np.ndarray | None = None) -> None:
        """With `crews`, each move comes with the company that they give it."""
        if lanes > len(self._counts):
            self._counts = np.pad(self._counts, (0, lanes - len(self._counts)))
        if len(moves.lanes):
            self._moves.append(moves)
            self._companies += [] if company is None else [company]
            self._counts[moves.lanes] += 1
            self.count += len(moves.lanes)

    def is_full(self, quota: int) -> bool:
        """Or a few agents decide so much more than the rest that it would be mostly padding."""
        most = max(_MOST_PADDING * quota // max(len(self._counts), 1), _FEWEST_TICKS)
        return self.count >= quota or (len(self._moves) >= most and self._counts.max() >= most)

    def take(self) -> tuple[Moves, Steps, Steps]:
        """The block so far: its moves, its steps with the task's own rewards, and the learner's."""
        moves = Moves.joined(self._moves)
        order, counts = np.argsort(moves.lanes, kind="stable"), np.bincount(moves.lanes)
        times = np.empty_like(order)
        times[order] = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
        if self.shape[0] < counts.max() or self.shape[1] != len(self._counts):
            # One that has been outgrown shows that blocks vary.
            room = 1.5 if self.shape[0] else 1.02
            self.shape = _rounded_up(int(room * counts.max()) + 1), len(self._counts)

        def packed(values: np.ndarray) -> np.ndarray:
            grid = np.zeros(self.shape, values.dtype)
            grid[times, moves.lanes] = values
            return grid

        before, after, decided = map(packed, (*moves[1:], np.ones(len(order), bool)))
        own = self._as_steps(before, after, decided)
        steps = updated(own, reward=training_reward(after) + after["group_reward"])
        if self._crews:
            company = packed(np.concatenate(self._companies, dtype=self._companies[0].dtype))
            opening, extras = (self._crews.columns(company, x) for x in ("before", "after"))
            shared = {"reward": steps.reward + company["shared"], "terminal": company["is_over"]}
            steps = updated(own, **shared, extras=extras, opening_extras=opening)
        self._moves, self._companies, self._counts[:], self.count = [], [], 0, 0
        return moves, own, steps

    def _as_steps(self, before: Any, after: Any, decided: Any) -> Steps:
        def situation(seen: Any, memory: Any) -> Situation:
            leaves = {name: seen[name] for name in self._behaviour.observation.leaves}
            return Situation(leaves, seen[MASK_KEY], memory[..., : self._recurrent])

        halves: Any = np.split(before["action"], [self._behaviour.codec.continuous], axis=-1)
        faulty = before["faulty"] | after["faulty"]
        return Steps(
            before=situation(before["seen"], before["recalled"]),
            action=Action(halves[0], halves[1].astype(np.int32)),
            reward=after["reward"] + after["group_reward"],
            after=situation(after["seen"], before["memory"]),
            first=before["first"],
            decided=decided,
            faulty=faulty,
            last=after["done"] & ~faulty,
            terminal=after["done"] & ~after["interrupted"],
            success=after["success"],
        )


def _rounded_up(ticks: int) -> int:
    """To one of 2, 3, 4, 6, 8, 12 and so on, since each length is compiled."""
    power = 1 << (ticks - 1).bit_length()
    return 3 * power // 4 if 3 * power // 4 >= ticks else power
