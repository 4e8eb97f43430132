"""What each move's agent had for groupmates, and what it shares with them."""

import logging
from typing import Any

import numpy as np

from canter.collect.multiagent.agent_table import AgentTable, AgentTransitions
from canter.core import groups
from canter.core.tensors import Tensors, as_records, as_tensors
from canter.envs.multiagent.base import entry_dtype, training_reward, view_dtype
from canter.networks.policy import Policy

log = logging.getLogger(__name__)

_HELD = (*AgentTransitions._fields, "company")


class GroupTracker:
    """For each tick: `complete` what the roster has heard, and then `note` what it has chosen.

    The move by which an agent leaves its group is held back until the others are next heard, since
    it is worth what they then see and are paid.
    """

    def __init__(self, policy: Policy, mates: int) -> None:
        behaviour, self._recurrent, self._mates = policy.behaviour, policy.memory.recurrent, mates
        self._leaves, self._arrival = tuple(behaviour.observation.leaves), entry_dtype(behaviour)
        mate: list[Any] = [
            ("seen", view_dtype(behaviour)),
            ("memory", np.float32, (self._recurrent,)),
            ("action", np.float32, (behaviour.codec.width,)),
            ("present", bool),
        ]
        self._mate = np.dtype(mate, align=True)
        company: list[Any] = [(moment, self._mate, (mates,)) for moment in ("before", "after")]
        self._company = np.dtype(
            [*company, ("shared", float), ("has_left", bool), ("is_over", bool)]
        )
        self.lanes: Any = np.zeros(0, self._company)
        """Of each lane's pending move: `before`, and so far `shared`, its mates' rewards."""
        self.held: list[tuple[AgentTransitions, Any]] = []
        self._has_warned = False

    def complete(
        self, transitions: AgentTransitions, arrivals: np.ndarray, agent_table: AgentTable
    ) -> tuple[AgentTransitions, Any]:
        """The moves that are ready, and the company of each."""
        standing, (lent, stayed) = agent_table.standing, agent_table.in_play()
        if len(standing) > len(self.lanes):
            more = np.zeros(len(standing) - len(self.lanes), self._company)
            self.lanes = np.concatenate([self.lanes, more])
        company = self.lanes[transitions.lanes]
        group, earned = transitions.before["group"], training_reward(transitions.after)
        company["shared"] += _total(group, group, earned) - earned * (group != 0)
        self.lanes["shared"] += _total(standing["group"], group, earned)
        transitions, company = self._with_released(transitions, company, agent_table)

        group, after = transitions.before["group"], transitions.after
        has_ended = after["done"] & ~after["interrupted"]
        # One that plays on has all who are in the scene now; one that ends, those who outlast it.
        is_there = np.where(after["done"][:, None], stayed, lent)
        is_there &= np.arange(len(standing)) != transitions.lanes[:, None]
        was_cut = after["interrupted"] & after["done"][:, None] & ~np.eye(len(group), dtype=bool)
        pool = np.concatenate(
            [self._as_mates(standing, "memory"), self._as_mates(transitions.before, "memory")]
        )
        pool["seen"][len(standing) :] = after["seen"]
        is_mate = np.hstack([is_there, was_cut]) & _share(
            group, np.append(standing["group"], group)
        )
        company["after"] = self._first(pool, is_mate)
        company["has_left"] = has_ended & is_mate.any(1)
        company["is_over"] = has_ended & ~is_mate.any(1)
        return self._without_held(transitions, company, arrivals)

    def note(self, agent_table: AgentTable, lanes: np.ndarray) -> None:
        """Once the agents in these lanes have chosen."""
        standing, (lent, _) = agent_table.standing, agent_table.in_play()
        is_mate = lent & _share(standing["group"][lanes], standing["group"])
        is_mate[np.arange(len(lanes)), lanes] = False
        self.lanes["before"][lanes] = self._first(self._as_mates(standing, "recalled"), is_mate)
        self.lanes["shared"][lanes] = 0

    def columns(self, company: Any, moment: str) -> dict[str, Any]:
        """Those of a row: the one that moves start from (`before`), or lead to (`after`)."""
        mates = company[moment]
        columns = {groups.SEEN + name: mates["seen"][name] for name in self._leaves}
        columns |= {groups.MEMORY: mates["memory"], groups.PRESENT: mates["present"]}
        led_here = {
            groups.ACTION: company["before"]["action"],
            groups.HAS_LEFT: company["has_left"],
        }
        return columns | (led_here if moment == "after" else {})

    def snapshot(self) -> Tensors:
        held = {
            f"{number}.{part}": records.copy()
            for number, (move, own) in enumerate(self.held)
            for part, records in zip(_HELD, (*move, own), strict=True)
        }
        parts = (as_tensors(x, f"held.{name}.") for name, x in held.items())
        return as_tensors(self.lanes.copy(), "lanes.") | {k: x for y in parts for k, x in y.items()}

    def restore(self, tensors: Tensors, agent_table: AgentTable) -> None:
        self.lanes = as_records(tensors, "lanes.", self._company)
        types = agent_table.standing.dtype, self._arrival, self._company
        while (lanes := tensors.get(f"{(prefix := f'held.{len(self.held)}.')}lanes")) is not None:
            # An arrival's fields that an older checkpoint lacks are zero.
            blank = as_tensors(np.zeros(len(lanes), self._arrival), f"{prefix}after.")
            before, after, own = (
                as_records(blank | tensors, f"{prefix}{part}.", dtype)
                for part, dtype in zip(_HELD[1:], types, strict=True)
            )
            self.held.append((AgentTransitions(np.array(lanes), before, after), own))

    def _with_released(
        self, transitions: AgentTransitions, company: Any, agent_table: AgentTable
    ) -> tuple[AgentTransitions, Any]:
        """With the held moves of groups that have just moved, and of lanes in use again."""
        ready: list[tuple[AgentTransitions, Any]] = []
        (_, stayed), held, self.held = agent_table.in_play(), self.held, []
        for move, own in held:
            (group,), is_mate = (
                move.before["group"],
                transitions.before["group"] == move.before["group"],
            )
            if is_mate.any():
                # A mate's copy covers the whole step, and not only its first part.
                move.after["group_reward"] = transitions.after["group_reward"][is_mate].mean()
                own["shared"] += training_reward(transitions.after)[is_mate].sum()
            is_waiting = not is_mate.any() and group in agent_table.standing["group"][stayed]
            (self.held if is_waiting and move.lanes not in transitions.lanes else ready).append(
                (move, own)
            )
        if not ready:
            return transitions, company
        all_transitions, companies = zip(*ready, (transitions, company), strict=True)
        return AgentTransitions.joined(all_transitions), np.concatenate(companies)

    def _without_held(
        self, transitions: AgentTransitions, company: Any, arrivals: np.ndarray
    ) -> tuple[AgentTransitions, Any]:
        if not company["has_left"].any():
            return transitions, company
        is_heard = np.isin(transitions.before["group"], arrivals["group"][~arrivals["done"]])
        is_new = np.isin(transitions.after["agent"], arrivals["agent"])
        is_held = company["has_left"] & is_new & ~is_heard
        self.held += [(transitions.at([n]), company[[n]]) for n in np.flatnonzero(is_held)]
        return transitions.at(~is_held), company[~is_held]

    def _as_mates(self, standing: Any, memory: str) -> Any:
        mates: Any = np.zeros(len(standing), self._mate)
        mates["seen"] = standing["seen"]
        mates["action"] = standing["action"]
        mates["present"] = True
        mates["memory"] = standing[memory][:, : self._recurrent]
        return mates

    def _first(self, pool: Any, is_mate: np.ndarray) -> Any:
        """`[agent, mate]`, in the pool's order, from `is_mate[agent, pool]`."""
        rows, columns = np.nonzero(is_mate)
        ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
        fits = ranks < self._mates
        if not (self._has_warned or fits.all()):
            self._has_warned = True
            log.warning(
                f"A group has {ranks.max() + 2} agents, and the critic sees only "
                f"{self._mates + 1}. Raise learner.group_size."
            )
        mates = np.zeros((len(is_mate), self._mates), self._mate)
        mates[rows[fits], ranks[fits]] = pool[columns[fits]]
        return mates


def _share(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`bool[some, others]`: whether they are one group."""
    return (some[:, None] == others) & (others != 0)


def _total(groups: np.ndarray, earners: np.ndarray, earned: np.ndarray) -> np.ndarray:
    """What the `earners` in each of these groups have `earned` together."""
    return _share(groups, earners) @ earned
