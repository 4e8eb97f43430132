"""Packing the transitions of agents that act at different times into `[time, lane]` steps."""

from collections.abc import Mapping

import numpy as np

from canter.collect.multiagent.agent_table import AgentTransitions
from canter.collect.multiagent.group_tracker import GroupTracker
from canter.core.masks import MASK_KEY
from canter.core.records import Action, PolicyInput, Steps
from canter.core.structured import joined, opaque
from canter.core.trees import assembled, updated
from canter.envs.final_info import Numbers, as_columns
from canter.envs.multiagent.base import training_reward
from canter.networks.policy import Policy

_MOST_PADDING, _FEWEST_TICKS = 8, 64
"""Limits on padding. `StepPacker.is_full` explains how they end a block early."""


class StepPacker:
    """Packs agents' transitions into one block of `[time, lane]` steps.

    A lane's `n`th transition in the block goes to time `n`, and the rest of the lane is padding. So
    the time axis counts an agent's own decisions, and not the scene's ticks.
    """

    def __init__(self, policy: Policy, group_tracker: GroupTracker | None = None) -> None:
        """With a `group_tracker`, the steps carry each agent's groupmates, as POCA needs."""
        self.count = 0
        """The number of transitions in the unfinished block."""
        self.shape = 0, 0
        """The blocks' padded shape, `(ticks, lanes)`. It rarely changes, as each shape compiles."""
        self._behaviour, self._recurrent = policy.behaviour, policy.memory.recurrent
        self._group_tracker = group_tracker
        self._transitions: list[AgentTransitions] = []
        self._mates: list[np.ndarray] = []
        self._counts = np.zeros(0, int)
        self._awaiting: dict[int, Numbers] = {}
        """By agent id, the final `info` of agents whose last transition has yet to be added."""
        self._final_infos: dict[tuple[int, int], Numbers] = {}
        """The final `info` of each episode that ends in the block, by time and lane."""

    def note_final_infos(self, infos: Mapping[int, Numbers]) -> None:
        """Keep a scene step's `final_infos`, until `add` gets those agents' last transitions."""
        self._awaiting |= infos

    def add(
        self, transitions: AgentTransitions, lanes: int, mates: np.ndarray | None = None
    ) -> None:
        """Append one tick's transitions to the block.

        `lanes` is the number of lanes in the `AgentTable`. `mates` holds the transitions' mates
        records, if there is a `GroupTracker`.
        """
        if lanes > len(self._counts):
            self._counts = np.pad(self._counts, (0, lanes - len(self._counts)))
        if len(transitions.lanes):
            self._transitions.append(transitions)
            self._mates += [] if mates is None else [mates]
            for row in transitions.after["done"].nonzero()[0] if self._awaiting else ():
                lane, agent = transitions.lanes[row], transitions.after["agent"][row]
                if numbers := self._awaiting.pop(agent, None):
                    self._final_infos[self._counts[lane], lane] = numbers
            self._counts[transitions.lanes] += 1
            self.count += len(transitions.lanes)

    def is_full(self, quota: int) -> bool:
        """Whether the block has `quota` transitions, or would be mostly padding if it grew.

        The second case arises when a few agents decide far more often than the others. The block
        then ends when its padded size reaches `_MOST_PADDING * quota`, but not before its longest
        lane has `_FEWEST_TICKS` transitions.
        """
        most = max(_MOST_PADDING * quota // max(len(self._counts), 1), _FEWEST_TICKS)
        return self.count >= quota or (
            len(self._transitions) >= most and self._counts.max() >= most
        )

    def take(self) -> tuple[AgentTransitions, Steps]:
        """Empty the packer, and return its transitions in order of arrival and as padded `Steps`.

        In the steps, `reward` is what the learner trains on, and `own_reward` is the agent's reward
        before any wrapper. Both include the group reward. With a `GroupTracker`, `reward` also
        includes the groupmates' rewards.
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
            opaque(grid)[times, transitions.lanes] = opaque(values)
            return grid

        grid = AgentTransitions(*map(packed, transitions))
        steps = self._as_steps(grid, packed(np.ones(len(order), bool)))
        if tracker := self._group_tracker:
            mates = packed(joined(self._mates))
            steps = updated(
                steps,
                reward=steps.reward + mates["shared"],
                terminal=mates["is_over"],
                extras=tracker.columns(mates, "after"),
                opening_extras=tracker.columns(mates, "before"),
            )
        self._transitions, self._mates, self._counts[:], self.count = [], [], 0, 0
        self._final_infos = {}
        return transitions, steps

    def _as_steps(self, grid: AgentTransitions, decided: np.ndarray) -> Steps:
        def policy_input(seen: np.ndarray, memory: np.ndarray) -> PolicyInput:
            leaves = {name: seen[name] for name in self._behaviour.observation.leaves}
            memory = memory[..., : self._recurrent]
            return assembled(PolicyInput, observation=leaves, mask=seen[MASK_KEY], memory=memory)

        _, before, after = grid
        infos = (self._final_infos.get(tuple(place), {}) for place in np.argwhere(grid.last))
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
            final_info=as_columns(grid.last, infos) if self._final_infos else {},
        )


def _rounded_up(ticks: int) -> int:
    """Round up to one of 2, 3, 4, 6, 8, 12 and so on, since each length is compiled."""
    power = 1 << (ticks - 1).bit_length()
    return 3 * power // 4 if 3 * power // 4 >= ticks else power
