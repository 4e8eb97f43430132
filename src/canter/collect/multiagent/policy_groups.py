"""Dividing one behaviour's agents by team, so that teams can follow different policies."""

from collections.abc import Callable, Collection

import numpy as np

from canter.collect.acting_policy import ActingPolicy, HostPolicy
from canter.collect.multiagent.agent_table import AgentTable, AgentTransitions
from canter.core.seeds import draw_keys


class PolicyGroup:
    """Some agents of one behaviour, and the policy that they all follow."""

    def __init__(self, policy: ActingPolicy, lanes: int) -> None:
        self.agent_table = AgentTable(policy.policy, lanes)
        self.set_policy(policy)

    def set_policy(self, policy: ActingPolicy) -> None:
        """Replace the policy. Agents keep their memories, so the architecture must not change."""
        self._policy = HostPolicy(policy)

    def act(self, rng: np.random.Generator) -> np.ndarray:
        """Return actions `[agent, continuous + branches]` for the agents that await one."""
        return self.agent_table.act(self._policy, draw_keys(rng))


class PolicyGroups:
    """Routes one behaviour's entries to each team's `PolicyGroup`, and merges the groups' actions.

    Several teams may share a group.
    """

    def __init__(self, group_of_team: Callable[[int], PolicyGroup]) -> None:
        self._group_of_team = group_of_team
        self.known: dict[PolicyGroup, None] = {}
        """The groups that have had agents, as an ordered set."""
        self._asking: dict[PolicyGroup, np.ndarray | None] = {}
        """For each policy group, a mask of its agents among all that await an action.

        None means that all of those agents belong to the group.
        """

    def receive(self, entries: np.ndarray) -> dict[PolicyGroup, AgentTransitions]:
        """Pass one tick's entries to their policy groups, and return each one's new transitions."""
        return {group: group.agent_table.receive(x) for group, x in self._divided(entries).items()}

    def resume(self, entries: np.ndarray) -> bool:
        """Call `AgentTable.resume` for each group, and return whether all of them succeed."""
        return all(group.agent_table.resume(x) for group, x in self._divided(entries).items())

    def drop_requests(self) -> None:
        """Cancel the pending requests for actions, because the scene is being reset."""
        self._asking = {}

    def act(self, rng: np.random.Generator) -> np.ndarray | None:
        """Return actions for the agents that await one, in the order of their entries.

        Returns None if no entries have been received since the previous call.
        """
        asking, self._asking, actions = self._asking, {}, None
        for group, is_own in asking.items():
            own = group.act(rng)
            if is_own is None:
                return own
            actions = np.empty((len(is_own), own.shape[1]), "f") if actions is None else actions
            actions[is_own] = own
        return actions

    def forget(self, copies: Collection[int] | None) -> None:
        """Drop the unfinished episodes in these copies of the scene, or with None in all."""
        for group in self.known:
            group.agent_table.forget(copies)

    def _divided(self, entries: np.ndarray) -> dict[PolicyGroup, np.ndarray]:
        teams: dict[PolicyGroup, list[int]] = {}
        for team in sorted(set(entries["team"].tolist())):
            teams.setdefault(self._group_of_team(team), []).append(team)
        self.known |= dict.fromkeys(teams)
        if len(teams) == 1:
            self._asking = dict.fromkeys(teams)
            return dict.fromkeys(teams, entries)
        is_own = {group: (entries["team"][:, None] == x).any(1) for group, x in teams.items()}
        self._asking = {group: flags[~entries["done"]] for group, flags in is_own.items()}
        return {group: entries[flags] for group, flags in is_own.items()}
