"""Recording each agent's groupmates, for a critic that sees the whole group, as POCA's does."""

import logging
from typing import Literal

import numpy as np

from canter.collect.multiagent.agent_table import AgentTable, AgentTransitions
from canter.core import groups
from canter.core.tensors import Tensors, as_records, as_tensors
from canter.envs.multiagent.base import entry_dtype, training_reward
from canter.networks.policy import Policy

log = logging.getLogger(__name__)

_HELD_PARTS = ("lanes", "before", "after", "company")
"""The names in checkpoints of a held transition's three fields, and of its mates record."""


class GroupTracker:
    """Adds groupmates' observations, actions and rewards to each transition.

    Call `complete` after `AgentTable.receive`, and `note_actions` after acting. Each transition
    gets a *mates record*, whose field names are tensor names in checkpoints:

    - `before` and `after`, each `[mate]`: the mates when the agent decided, and at its result;
    - `shared`: the rewards that the mates earned in between;
    - `has_left`: the agent ended and some mate plays on. `is_over`: the whole group has ended.

    The transition by which an agent leaves its group is held back until the mates' next entries,
    because its value is what the mates then observe and earn.
    """

    def __init__(self, policy: Policy, mates: int) -> None:
        """`mates` is the most groupmates that a mates record holds."""
        behaviour, self._recurrent, self._size = policy.behaviour, policy.memory.recurrent, mates
        self._leaves = tuple(behaviour.observation.leaves)
        self._entry_dtype = entry_dtype(behaviour)
        mate = [
            ("seen", behaviour.view_dtype),
            ("memory", np.float32, (self._recurrent,)),
            ("action", np.float32, (behaviour.codec.width,)),
            ("present", bool),
        ]
        self._mate_dtype = np.dtype(mate, align=True)
        moments = [(moment, self._mate_dtype, (mates,)) for moment in ("before", "after")]
        self._dtype = np.dtype([*moments, ("shared", float), ("has_left", bool), ("is_over", bool)])
        self.pending: np.ndarray = np.zeros(0, self._dtype)
        """`[lane]`: the mates record of each agent's latest decision, which awaits its result."""
        self.held: list[tuple[AgentTransitions, np.ndarray]] = []
        """The transitions that are held back, one to an item, each with its mates record."""
        self._has_warned = False

    def complete(
        self, transitions: AgentTransitions, entries: np.ndarray, table: AgentTable
    ) -> tuple[AgentTransitions, np.ndarray]:
        """Return the transitions that are ready to be learned from, and their mates records.

        `transitions` is what `table.receive` has just returned for the tick's `entries`.
        """
        records, (is_occupied, has_stayed) = table.records, table.occupancy()
        if len(records) > len(self.pending):
            more = np.zeros(len(records) - len(self.pending), self._dtype)
            self.pending = np.concatenate([self.pending, more])
        mates = self.pending[transitions.lanes]
        group, earned = transitions.before["group"], training_reward(transitions.after)
        mates["shared"] += _same_group(group, group) @ earned - earned * (group != 0)
        self.pending["shared"] += _same_group(records["group"], group) @ earned
        transitions, mates = self._with_released(transitions, mates, table)

        group, after = transitions.before["group"], transitions.after
        has_ended = after["done"] & ~after["interrupted"]
        # An agent that plays on may have newcomers as mates. One that ends has only older agents.
        is_there = np.where(after["done"][:, None], has_stayed, is_occupied)
        is_there &= np.arange(len(records)) != transitions.lanes[:, None]
        was_cut = after["interrupted"] & after["done"][:, None] & ~np.eye(len(group), dtype=bool)
        candidates = np.concatenate(
            [self._as_mates(records, "memory"), self._as_mates(transitions.before, "memory")]
        )
        candidates["seen"][len(records) :] = after["seen"]
        is_mate = np.hstack([is_there, was_cut])
        is_mate &= _same_group(group, np.append(records["group"], group))
        mates["after"] = self._gather(candidates, is_mate)
        mates["has_left"] = has_ended & is_mate.any(1)
        mates["is_over"] = has_ended & ~is_mate.any(1)
        return self._without_held(transitions, mates, entries)

    def note_actions(self, table: AgentTable) -> None:
        """Start the mates records of the agents for which `table` has just chosen actions."""
        records, lanes, (is_occupied, _) = table.records, table.asking, table.occupancy()
        is_mate = is_occupied & _same_group(records["group"][lanes], records["group"])
        is_mate[np.arange(len(lanes)), lanes] = False
        self.pending["before"][lanes] = self._gather(self._as_mates(records, "recalled"), is_mate)
        self.pending["shared"][lanes] = 0

    def columns(
        self, mates: np.ndarray, moment: Literal["before", "after"]
    ) -> dict[str, np.ndarray]:
        """Return the groupmates' data as extra columns of the tape, by column name.

        With `before`, the columns are for the tape rows that the transitions start from. With
        `after`, they are for the rows that the transitions lead to.
        """
        own = mates[moment]
        columns = {groups.SEEN + name: own["seen"][name] for name in self._leaves}
        columns |= {groups.MEMORY: own["memory"], groups.PRESENT: own["present"]}
        led_here = {groups.ACTION: mates["before"]["action"], groups.HAS_LEFT: mates["has_left"]}
        return columns | (led_here if moment == "after" else {})

    def state(self) -> Tensors:
        tensors = as_tensors(self.pending.copy(), "lanes.")
        for number, (transition, mates) in enumerate(self.held):
            for part, records in zip(_HELD_PARTS, (*transition, mates), strict=True):
                tensors |= as_tensors(records.copy(), f"held.{number}.{part}.")
        return tensors

    def restore(self, tensors: Tensors, table: AgentTable) -> None:
        self.pending = as_records(tensors, "lanes.", self._dtype)
        dtypes = table.records.dtype, self._entry_dtype, self._dtype
        while (lanes := tensors.get(f"{(prefix := f'held.{len(self.held)}.')}lanes")) is not None:
            # An entry's fields that an older checkpoint lacks are zero.
            blank = as_tensors(np.zeros(len(lanes), self._entry_dtype), f"{prefix}after.")
            before, after, mates = (
                as_records(blank | tensors, f"{prefix}{part}.", dtype)
                for part, dtype in zip(_HELD_PARTS[1:], dtypes, strict=True)
            )
            self.held.append((AgentTransitions(np.array(lanes), before, after), mates))

    def _with_released(
        self, transitions: AgentTransitions, mates: np.ndarray, table: AgentTable
    ) -> tuple[AgentTransitions, np.ndarray]:
        """Release the held transitions that are ready, and return them before `transitions`.

        A held transition is ready once a groupmate has stepped, no groupmate is left, or its lane
        has been reused. The mates records are returned in the same order.
        """
        released: list[tuple[AgentTransitions, np.ndarray]] = []
        (_, has_stayed), held, self.held = table.occupancy(), self.held, []
        for transition, own in held:
            (group,) = transition.before["group"]
            is_mate = transitions.before["group"] == group
            if is_mate.any():
                # A mate's group reward covers the whole step, and not only its first part.
                transition.after["group_reward"] = transitions.after["group_reward"][is_mate].mean()
                own["shared"] += training_reward(transitions.after)[is_mate].sum()
            is_waiting = not is_mate.any() and group in table.records["group"][has_stayed]
            stays_held = is_waiting and transition.lanes not in transitions.lanes
            (self.held if stays_held else released).append((transition, own))
        if not released:
            return transitions, mates
        all_transitions, all_mates = zip(*released, (transitions, mates), strict=True)
        return AgentTransitions.joined(all_transitions), np.concatenate(all_mates)

    def _without_held(
        self, transitions: AgentTransitions, mates: np.ndarray, entries: np.ndarray
    ) -> tuple[AgentTransitions, np.ndarray]:
        """Move the transitions that must wait into `held`, and return the others.

        A transition waits if its agent has just left a group whose remaining agents have no entry
        in this tick.
        """
        if not mates["has_left"].any():
            return transitions, mates
        has_entry = np.isin(transitions.before["group"], entries["group"][~entries["done"]])
        is_new = np.isin(transitions.after["agent"], entries["agent"])
        is_held = mates["has_left"] & is_new & ~has_entry
        self.held += [(transitions.at([n]), mates[[n]]) for n in np.flatnonzero(is_held).tolist()]
        return transitions.at(~is_held), mates[~is_held]

    def _as_mates(self, records: np.ndarray, memory_field: str) -> np.ndarray:
        mates: np.ndarray = np.zeros(len(records), self._mate_dtype)
        mates["seen"], mates["action"], mates["present"] = records["seen"], records["action"], True
        mates["memory"] = records[memory_field][:, : self._recurrent]
        return mates

    def _gather(self, candidates: np.ndarray, is_mate: np.ndarray) -> np.ndarray:
        """Return each agent's groupmates, `[agent, mate]`, as `is_mate[agent, candidate]` says.

        Unused slots are zero. Groupmates that do not fit are dropped, with a warning the first
        time.
        """
        rows, columns = np.nonzero(is_mate)
        ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
        fits = ranks < self._size
        if not (self._has_warned or fits.all()):
            self._has_warned = True
            log.warning(
                f"A group has {ranks.max() + 2} agents, and the critic sees only "
                f"{self._size + 1}. Raise learner.group_size."
            )
        mates = np.zeros((len(is_mate), self._size), self._mate_dtype)
        mates[rows[fits], ranks[fits]] = candidates[columns[fits]]
        return mates


def _same_group(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`bool[some, others]`: whether two group ids name the same group. The id 0 names none."""
    return (some[:, None] == others) & (others != 0)
