"""The sides of one behaviour's teams while they are not learning."""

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
    """A snapshot has the form of the latest policy, so a swap compiles nothing."""

    def __init__(self, league: League, pool: SnapshotPool, lanes: int) -> None:
        self.league, self.pool, self._lanes = league, pool, lanes
        self.sides: dict[int, PolicyGroup] = {}
        self.steps = 0
        """That they have taken since the last `review`."""
        self._followed: dict[int, RatedPolicy] = {}

    def keep_up(self, policy: Policy) -> None:
        """With the latest policy, whose earlier arrays an update has used up."""
        self._latest, self._followed = policy, {}
        if not self.pool.snapshots:
            self.pool.add_snapshot(policy)

    def side_of(self, team: int) -> PolicyGroup | None:
        """None for the team that is learning."""
        if team == self.league.learning:
            return None
        if team not in self.sides:
            self.sides[team] = PolicyGroup(ActingPolicy(self._latest), self._lanes)
        return self.sides[team]

    def count(self, heard: Mapping[PolicyGroup, AgentTransitions]) -> None:
        steps = sum(len(heard[side].lanes) for side in self.sides.values() if side in heard)
        self.pool.count_opposing(steps)
        self.steps += steps

    def prepare(self) -> None:
        """Before they act."""
        for team, side in self.sides.items():
            if team != self.league.learning:
                opponent = self.pool.opponent(team)
                if self._followed.get(team) is not opponent:
                    self._followed[team] = opponent
                    side.follow(ActingPolicy(opponent.policy or self._latest))

    def review(self, before: int, after: int, policy: Policy) -> bool:
        """Once the steps between these have been learned from. True if another team now learns."""
        settings, self.steps = self.pool.settings, 0
        if after // settings.snapshot_every > before // settings.snapshot_every:
            self.pool.add_snapshot(policy)
        return self.league.count(after - before, settings.team_every)

    def bookmark(self) -> Callable[[], Tensors]:
        pool = self.pool.bookmark()
        rosters = {k: x.agent_table.snapshot() for k, x in self.sides.items()}
        rest = {
            "league": self.league.snapshot(),
            "roster": rosters,
            "teams": np.array([*rosters], int),
        }
        return lambda: to_tensors(rest | {"pool": pool()})

    def restore(self, tensors: Tensors, policy: Policy) -> None:
        self.pool.restore(under("pool.", tensors), policy)
        self.league.restore(under("league.", tensors))
        self.keep_up(policy)
        for team in tensors["teams"].tolist():
            self.sides[team] = PolicyGroup(ActingPolicy(policy), self._lanes)
            self.sides[team].agent_table.restore(under(f"roster.{team}.", tensors))
