"""Playing a scene with several policies."""

import functools
from collections.abc import Callable, Collection, Mapping

import numpy as np

from canter.collect.acting_policy import ActingPolicy, HostPolicy
from canter.collect.multiagent.agent_table import AgentTable, AgentTransitions
from canter.core.seeds import draw_keys
from canter.envs.multiagent.base import BehaviourInfo, MultiAgentEnv, MultiAgentStep


class PolicyGroup:
    """Some agents, and the policy that they follow."""

    def __init__(self, acting_policy: ActingPolicy, lanes: int) -> None:
        self.agent_table = AgentTable(acting_policy.policy, lanes)
        self.follow(acting_policy)

    def follow(self, acting_policy: ActingPolicy) -> None:
        """Its agents keep their memories, so the policy must have the same form."""
        self._choose = HostPolicy(acting_policy)

    def act(self, rng: np.random.Generator) -> np.ndarray:
        return self.agent_table.act(self._choose, draw_keys(rng))


class PolicyGroups:
    """One behaviour's agents. A team is all on one side, which several teams may share."""

    def __init__(self, side_of: Callable[[int], PolicyGroup]) -> None:
        self._side_of = side_of
        self.known: dict[PolicyGroup, None] = {}
        self._asking: dict[PolicyGroup, np.ndarray | None] = {}

    def hear(self, arrivals: np.ndarray) -> dict[PolicyGroup, AgentTransitions]:
        return {side: side.agent_table.hear(own) for side, own in self._divided(arrivals).items()}

    def recognise(self, arrivals: np.ndarray) -> bool:
        """In place of `hear`, once the rosters have been restored."""
        return all(
            side.agent_table.recognises(own) for side, own in self._divided(arrivals).items()
        )

    def silence(self) -> None:
        """Nobody is to act, since the scene restarts."""
        self._asking = {}

    def act(self, rng: np.random.Generator) -> np.ndarray | None:
        """In the order of the arrivals, or None if there have been none since it last acted."""
        asking, self._asking, actions = self._asking, {}, None
        for side, is_own in asking.items():
            own = side.act(rng)
            if is_own is None:
                return own
            actions = np.empty((len(is_own), own.shape[1]), "f") if actions is None else actions
            actions[is_own] = own
        return actions

    def forget(self, copies: Collection[int] | None) -> None:
        for side in self.known:
            side.agent_table.forget(copies)

    def _divided(self, arrivals: np.ndarray) -> dict[PolicyGroup, np.ndarray]:
        teams: dict[PolicyGroup, list[int]] = {}
        for team in sorted(set(arrivals["team"].tolist())):
            teams.setdefault(self._side_of(team), []).append(team)
        self.known |= dict.fromkeys(teams)
        if len(teams) == 1:
            self._asking = dict.fromkeys(teams)
            return dict.fromkeys(teams, arrivals)
        is_own = {side: (arrivals["team"][:, None] == own).any(1) for side, own in teams.items()}
        self._asking = {side: flags[~arrivals["done"]] for side, flags in is_own.items()}
        return {side: arrivals[flags] for side, flags in is_own.items()}


class MultiAgentPlayer:
    """A scene that is played with no learning. `cast` gives each team of a role its side."""

    def __init__(
        self,
        scene: MultiAgentEnv,
        cast: Callable[[BehaviourInfo, int], PolicyGroup],
        rng: np.random.Generator,
    ) -> None:
        self._scene, self._cast, self._rng = scene, cast, rng
        self._sides: dict[str, PolicyGroups] = {}

    def tick(self) -> tuple[MultiAgentStep, Mapping[PolicyGroup, AgentTransitions]]:
        chosen = {name: sides.act(self._rng) for name, sides in self._sides.items()}
        self._scene.answer({name: x for name, x in chosen.items() if x is not None})
        tick = self._scene.receive()
        transitions: dict[PolicyGroup, AgentTransitions] = {}
        for sides in self._sides.values() if tick.restarted else ():
            sides.forget(tick.restarted)
        for name, arrivals in tick.entries.items():
            if name not in self._sides:
                self._sides[name] = PolicyGroups(
                    functools.partial(self._cast, self._scene.behaviours[name])
                )
            transitions |= self._sides[name].hear(arrivals)
        return tick, transitions
