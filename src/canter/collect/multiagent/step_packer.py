"""A roster's moves, gathered into blocks of steps."""

from typing import Any

import numpy as np

from canter.collect.multiagent.agent_table import AgentTransitions
from canter.collect.multiagent.group_tracker import GroupTracker
from canter.core.masks import MASK_KEY
from canter.core.records import Action, PolicyInput, Steps
from canter.core.trees import updated
from canter.envs.multiagent.base import training_reward
from canter.networks.policy import Policy

_MOST_PADDING, _FEWEST_TICKS = 8, 64


class StepPacker:
    """Each lane's moves are packed from the block's first tick on, whenever they were made."""

    def __init__(self, policy: Policy, group_tracker: GroupTracker | None = None) -> None:
        self.count = 0
        self._behaviour, self._recurrent = policy.behaviour, policy.memory.recurrent
        self._group_tracker = group_tracker
        self._transitions: list[AgentTransitions] = []
        self._companies: list[np.ndarray] = []
        self._counts = np.zeros(0, int)
        self.shape = 0, 0
        """The ticks and the lanes of its blocks."""

    def add(
        self, transitions: AgentTransitions, lanes: int, company: np.ndarray | None = None
    ) -> None:
        """With `group_tracker`, each move comes with the company that they give it."""
        if lanes > len(self._counts):
            self._counts = np.pad(self._counts, (0, lanes - len(self._counts)))
        if len(transitions.lanes):
            self._transitions.append(transitions)
            self._companies += [] if company is None else [company]
            self._counts[transitions.lanes] += 1
            self.count += len(transitions.lanes)

    def is_full(self, quota: int) -> bool:
        """Or a few agents decide so much more than the rest that it would be mostly padding."""
        most = max(_MOST_PADDING * quota // max(len(self._counts), 1), _FEWEST_TICKS)
        return self.count >= quota or (
            len(self._transitions) >= most and self._counts.max() >= most
        )

    def take(self) -> tuple[AgentTransitions, Steps, Steps]:
        """The block so far: its moves, its steps with the task's own rewards, and the learner's."""
        transitions = AgentTransitions.joined(self._transitions)
        order, counts = np.argsort(transitions.lanes, kind="stable"), np.bincount(transitions.lanes)
        times = np.empty_like(order)
        times[order] = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
        if self.shape[0] < counts.max() or self.shape[1] != len(self._counts):
            # One that has been outgrown shows that blocks vary.
            room = 1.5 if self.shape[0] else 1.02
            self.shape = _rounded_up(int(room * counts.max()) + 1), len(self._counts)

        def packed(values: np.ndarray) -> np.ndarray:
            grid = np.zeros(self.shape, values.dtype)
            grid[times, transitions.lanes] = values
            return grid

        before, after, decided = map(packed, (*transitions[1:], np.ones(len(order), bool)))
        own = self._as_steps(before, after, decided)
        steps = updated(own, reward=training_reward(after) + after["group_reward"])
        if self._group_tracker:
            company = packed(np.concatenate(self._companies, dtype=self._companies[0].dtype))
            opening, extras = (self._group_tracker.columns(company, x) for x in ("before", "after"))
            shared = {"reward": steps.reward + company["shared"], "terminal": company["is_over"]}
            steps = updated(own, **shared, extras=extras, opening_extras=opening)
        self._transitions, self._companies, self._counts[:], self.count = [], [], 0, 0
        return transitions, own, steps

    def _as_steps(self, before: Any, after: Any, decided: Any) -> Steps:
        def policy_input(seen: Any, memory: Any) -> PolicyInput:
            leaves = {name: seen[name] for name in self._behaviour.observation.leaves}
            return PolicyInput(leaves, seen[MASK_KEY], memory[..., : self._recurrent])

        halves: Any = np.split(before["action"], [self._behaviour.codec.continuous], axis=-1)
        faulty = before["faulty"] | after["faulty"]
        return Steps(
            before=policy_input(before["seen"], before["recalled"]),
            action=Action(halves[0], halves[1].astype(np.int32)),
            reward=after["reward"] + after["group_reward"],
            after=policy_input(after["seen"], before["memory"]),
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
