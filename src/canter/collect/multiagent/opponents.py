"""The policies that one behaviour's teams follow in self-play while another team learns."""

from collections.abc import Callable, Mapping

import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.collect.multiagent.agent_table import AgentTransitions
from canter.collect.multiagent.policy_groups import PolicyGroup
from canter.core.tensors import Tensors, to_tensors, under
from canter.networks.policy import Policy
from canter.selfplay.league import League
from canter.selfplay.pool import RatedPolicy, SnapshotPool


class Opponents:
    """Keeps a `PolicyGroup` for each opposing team, with the policy that the pool draws for it.

    A snapshot has the architecture of the latest policy, so a swap compiles nothing.
    """

    def __init__(self, league: League, pool: SnapshotPool, lanes: int) -> None:
        self.league, self.pool, self._lanes = league, pool, lanes
        self.groups: dict[int, PolicyGroup] = {}
        """The `PolicyGroup` of each team that has been an opponent, by team id."""
        self.steps = 0
        """The opponents' steps since the latest `after_update`."""
        self._followed: dict[int, RatedPolicy] = {}

    def set_latest(self, policy: Policy) -> None:
        """Set the policy that is being trained. It also becomes a snapshot if the pool has none.

        Call this after every update, because an update donates the previous policy's arrays.
        """
        self._latest, self._followed = policy, {}
        if not self.pool.snapshots:
            self.pool.add_snapshot(policy)

    def group_of(self, team: int) -> PolicyGroup | None:
        """Return an opposing team's `PolicyGroup`, or None for the team that is learning."""
        if team == self.league.learning:
            return None
        if team not in self.groups:
            self.groups[team] = PolicyGroup(ActingPolicy(self._latest), self._lanes)
        return self.groups[team]

    def count(self, by_group: Mapping[PolicyGroup, AgentTransitions]) -> None:
        """Count the opponents' steps among one tick's transitions. They decide when to swap."""
        steps = sum(len(by_group[x].lanes) for x in self.groups.values() if x in by_group)
        self.pool.count_opposing(steps)
        self.steps += steps

    def swap_if_due(self) -> None:
        """Give each opposing team the policy that the pool now has for it. Call before acting."""
        for team, group in self.groups.items():
            if team != self.league.learning:
                opponent = self.pool.opponent(team)
                if self._followed.get(team) is not opponent:
                    self._followed[team] = opponent
                    group.set_policy(ActingPolicy(opponent.policy or self._latest))

    def after_update(self, before: int, after: int, policy: Policy) -> bool:
        """Take a snapshot if one fell due between the steps `before` and `after`.

        Returns whether it is now another team's turn to learn.
        """
        settings, self.steps = self.pool.settings, 0
        if after // settings.snapshot_every > before // settings.snapshot_every:
            self.pool.add_snapshot(policy)
        return self.league.count(after - before, settings.team_every)

    def bookmark(self) -> Callable[[], Tensors]:
        """Capture the current state, and return a function that converts it to tensors later.

        The conversion is costly, and is needed only if a checkpoint is written.
        """
        pool = self.pool.bookmark()
        tables = {team: group.agent_table.state() for team, group in self.groups.items()}
        # These keys are names in checkpoints.
        now = {
            "league": self.league.snapshot(),
            "roster": tables,
            "teams": np.array([*tables], int),
        }
        return lambda: to_tensors(now | {"pool": pool()})

    def restore(self, tensors: Tensors, policy: Policy) -> None:
        self.pool.restore(under("pool.", tensors), policy)
        self.league.restore(under("league.", tensors))
        self.set_latest(policy)
        for team in tensors["teams"].tolist():
            self.groups[team] = PolicyGroup(ActingPolicy(policy), self._lanes)
            self.groups[team].agent_table.restore(under(f"roster.{team}.", tensors))
