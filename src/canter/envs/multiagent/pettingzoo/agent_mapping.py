"""Giving each agent of a PettingZoo environment its behaviour, its team and its group."""

import dataclasses
import fnmatch
import re
from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError, suggest
from canter.core.settings import merge
from canter.envs.describe import describe, has_mask_entry
from canter.envs.env_info import EnvInfo
from canter.envs.multiagent.base import BehaviourInfo
from canter.envs.settings import AgentSettings, EnvSettings


class AgentSlot(NamedTuple):
    number: int
    behaviour: str
    team: int
    group: int
    """0 is none."""


class AgentMapping:
    """By default agents with equal spaces share a behaviour, and all are one team in no group.

    In a contest, an agent whose team is not given is a team by itself.
    """

    def __init__(self, env: Any, settings: EnvSettings, has_masks: bool, is_contest: bool) -> None:
        self._env, self._settings = env, settings
        self._has_masks, self._is_contest = has_masks, is_contest
        self.behaviours: dict[str, Behaviour] = {}
        self.seats: dict[Hashable, AgentSlot] = {}
        self._teams: dict[Hashable, int] = {}
        self._groups: dict[tuple[str, int, str], int] = {}
        self._unnamed: dict[Behaviour, str] = {}
        agents = list(getattr(env, "possible_agents", None) or env.agents)
        names = list(map(str, agents))
        for pattern in settings.agents:
            if hasattr(env, "possible_agents") and not fnmatch.filter(names, pattern):
                problem = f"no agent has this name. {suggest(pattern, names)}"
                raise SettingError(f"env.agents.{pattern}", problem)
        unnamed = {self._spaces_of(x) for x in agents if self._wishes(x).behaviour is None}
        self._is_uniform = len(unnamed) == 1 and not any(
            x.behaviour for x in settings.agents.values()
        )
        for agent in agents:
            self.seat(agent)

    @property
    def team_count(self) -> int:
        return len(self._teams)

    def seat(self, agent: Hashable) -> AgentSlot:
        """An agent that the environment did not list gets one when it appears."""
        if agent not in self.seats:
            wishes, name = self._wishes(agent), self._behaviour_of(agent)
            label = (agent,) if wishes.team is None and self._is_contest else wishes.team
            team = self._teams.setdefault(label, len(self._teams))
            group = 0
            if wishes.group is not None:
                group = self._groups.setdefault((name, team, wishes.group), len(self._groups) + 1)
            self.seats[agent] = AgentSlot(len(self.seats), name, team, group)
        return self.seats[agent]

    def role(self, name: str, label: str, count: int) -> BehaviourInfo:
        """A behaviour, in a scene of `count` copies of the game."""
        seats = [seat for seat in self.seats.values() if seat.behaviour == name]
        sizes = Counter(seat.group for seat in seats if seat.group).values()
        env_info = EnvInfo(self.behaviours[name], label if self._is_uniform else f"{label}, {name}")
        placement = f"in {count} game{'s' * (count > 1)}"
        return BehaviourInfo(env_info, len(seats) * count, placement, {}, max(sizes, default=0))

    def _wishes(self, agent: Hashable) -> AgentSettings:
        """Later patterns win."""
        rules = self._settings.agents.items()
        fitting = (x for pattern, x in rules if fnmatch.fnmatchcase(str(agent), pattern))
        return AgentSettings(**merge(*(each.model_dump(exclude_none=True) for each in fitting)))

    def _spaces_of(self, agent: Hashable) -> Behaviour:
        seen, actions = self._env.observation_space(agent), self._env.action_space(agent)
        return describe(
            seen, actions, self._settings, masked=self._has_masks or has_mask_entry(seen)
        )

    def _behaviour_of(self, agent: Hashable) -> str:
        spaces, name = self._spaces_of(agent), self._wishes(agent).behaviour
        if name is None:
            name = self._unnamed.setdefault(spaces, self._free_name(agent))
        own = dataclasses.replace(spaces, name=name)
        if (known := self.behaviours.setdefault(name, own)) != own:
            other = next(key for key, seat in self.seats.items() if seat.behaviour == name)
            raise SettingError(
                "env.agents",
                f"{other} and {agent} both have the behaviour '{name}', but their spaces differ. "
                "Give them one each."
                + "".join(
                    f"\n  {x}: {y.observation}; {y.action}"
                    for x, y in ((other, known), (agent, own))
                ),
            )
        return name

    def _free_name(self, agent: Hashable) -> str:
        given = {each.behaviour for each in self._settings.agents.values()}
        usual = [Behaviour.name] * self._is_uniform
        options = *usual, re.sub(r"[_ -]?\d+$", "", str(agent)), str(agent)
        taken = {"", *self.behaviours, *given}
        return next((x for x in options if x not in taken), f"{agent}-{len(self.behaviours)}")
