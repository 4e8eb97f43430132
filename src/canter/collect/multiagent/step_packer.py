"""Packing the transitions of agents that act at different times into `[time, lane]` steps."""

import numpy as np

from canter.collect.multiagent.agent_table import AgentTransitions
from canter.collect.multiagent.group_tracker import GroupTracker
from canter.core.masks import MASK_KEY
from canter.core.records import Action, PolicyInput, Steps
from canter.core.trees import assembled, updated
from canter.envs.multiagent.base import training_reward
from canter.networks.policy import Policy

_MOST_PADDING, _FEWEST_TICKS = 8, 64
"""A block ends early at this many times the size of its quota, but not before this many ticks."""


class StepPacker:
    """Gathers transitions into a block. Each lane's fill the block from its first row on.

    So the time axis counts an agent's own decisions, and not the scene's ticks.
    """

    def __init__(self, policy: Policy, group_tracker: GroupTracker | None = None) -> None:
        """With a `group_tracker`, the steps carry each agent's groupmates, as POCA needs."""
        self.count = 0
        """The number of transitions in the unfinished block."""
        self.shape = 0, 0
        """The ticks and the lanes of the blocks. It rarely changes, as each shape is compiled."""
        self._behaviour, self._recurrent = policy.behaviour, policy.memory.recurrent
        self._group_tracker = group_tracker
        self._transitions: list[AgentTransitions] = []
        self._mates: list[np.ndarray] = []
        self._counts = np.zeros(0, int)

    def add(
        self, transitions: AgentTransitions, lanes: int, mates: np.ndarray | None = None
    ) -> None:
        """Add transitions from a table of this many `lanes`, with `GroupTracker`'s records."""
        if lanes > len(self._counts):
            self._counts = np.pad(self._counts, (0, lanes - len(self._counts)))
        if len(transitions.lanes):
            self._transitions.append(transitions)
            self._mates += [] if mates is None else [mates]
            self._counts[transitions.lanes] += 1
            self.count += len(transitions.lanes)

    def is_full(self, quota: int) -> bool:
        """Whether the block has `quota` transitions, or would be mostly padding if it grew.

        The second case arises when a few agents decide far more often than the others.
        """
        most = max(_MOST_PADDING * quota // max(len(self._counts), 1), _FEWEST_TICKS)
        return self.count >= quota or (
            len(self._transitions) >= most and self._counts.max() >= most
        )

    def take(self) -> tuple[AgentTransitions, Steps]:
        """End the block, and return its transitions in the order they came, and as steps.

        The steps' `reward` is the learner's. Their `own_reward` is the game's own for the agent,
        with the group's reward.
        """
        transitions = AgentTransitions.joined(self._transitions)
        order, counts = np.argsort(transitions.lanes, kind="stable"), np.bincount(transitions.lanes)
        times = np.empty_like(order)
        times[order] = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
        if self.shape[0] < counts.max() or self.shape[1] != len(self._counts):
            # A shape that has been outgrown shows that blocks vary, so the next gets more room.
            room = 1.5 if self.shape[0] else 1.02
            self.shape = _rounded_up(int(room * counts.max()) + 1), len(self._counts)

        def packed(values: np.ndarray) -> np.ndarray:
            grid = np.zeros(self.shape, values.dtype)
            grid[times, transitions.lanes] = values
            return grid

        grid = AgentTransitions(*map(packed, transitions))
        steps = self._as_steps(grid, packed(np.ones(len(order), bool)))
        if tracker := self._group_tracker:
            mates = packed(np.concatenate(self._mates, dtype=self._mates[0].dtype))
            steps = updated(
                steps,
                reward=steps.reward + mates["shared"],
                terminal=mates["is_over"],
                extras=tracker.columns(mates, "after"),
                opening_extras=tracker.columns(mates, "before"),
            )
        self._transitions, self._mates, self._counts[:], self.count = [], [], 0, 0
        return transitions, steps

    def _as_steps(self, grid: AgentTransitions, decided: np.ndarray) -> Steps:
        def policy_input(seen: np.ndarray, memory: np.ndarray) -> PolicyInput:
            leaves = {name: seen[name] for name in self._behaviour.observation.leaves}
            memory = memory[..., : self._recurrent]
            return assembled(PolicyInput, observation=leaves, mask=seen[MASK_KEY], memory=memory)

        _, before, after = grid
        continuous, discrete = np.split(before["action"], [self._behaviour.codec.continuous], -1)
        return assembled(
            Steps,
            before=policy_input(before["seen"], before["recalled"]),
            action=assembled(Action, continuous=continuous, discrete=discrete.astype(np.int32)),
            reward=training_reward(after) + after["group_reward"],
            after=policy_input(after["seen"], before["memory"]),
            first=before["first"],
            decided=decided,
            faulty=grid.faulty,
            last=grid.last,
            terminal=after["done"] & ~after["interrupted"],
            success=after["success"],
            extras={},
            opening_extras={},
            own_reward=after["reward"] + after["group_reward"],
            ended_by=None,
        )


def _rounded_up(ticks: int) -> int:
    """Round up to one of 2, 3, 4, 6, 8, 12 and so on, since each length is compiled."""
    power = 1 << (ticks - 1).bit_length()
    return 3 * power // 4 if 3 * power // 4 >= ticks else power
