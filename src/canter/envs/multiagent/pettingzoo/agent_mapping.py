"""Assigning each agent of a PettingZoo environment a behaviour, a team and a POCA group."""

import dataclasses
import fnmatch
import re
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

import gymnasium

from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError, suggest
from canter.core.settings import merge
from canter.envs.describe import describe, has_mask_entry
from canter.envs.env_info import EnvInfo
from canter.envs.multiagent.base import BehaviourInfo
from canter.envs.multiagent.pettingzoo.layers import GameEnv
from canter.envs.settings import AgentSettings, EnvSettings

AgentSpaces: TypeAlias = tuple[gymnasium.Space, gymnasium.Space]
"""An agent's observation space and its action space."""


def spaces_in(env: GameEnv, agent: Hashable) -> AgentSpaces:
    """The spaces that `env` declares for one agent."""
    return env.observation_space(agent), env.action_space(agent)


class AgentSlot(NamedTuple):
    """One named agent's number, behaviour, team and POCA group, the same in every game copy."""

    number: int
    """Counts the agents in the order in which they became known."""
    behaviour: str
    team: int
    group: int
    """0 for an agent that is in no group."""


class AgentMapping:
    """Gives each agent an `AgentSlot`, following the patterns in `env.agents`.

    By default, agents with equal spaces share a behaviour, and all are one team in no group. In a
    contest, which is self-play or a match, an agent whose team is not given is a team by itself.
    """

    def __init__(
        self, env: GameEnv, settings: EnvSettings, has_masks: bool, is_contest: bool
    ) -> None:
        self._settings, self._has_masks, self._is_contest = settings, has_masks, is_contest
        self.behaviours: dict[str, Behaviour] = {}
        self.slots: dict[Hashable, AgentSlot] = {}
        self.listed_count = len(getattr(env, "possible_agents", ()))
        """How many agents the game lists in `possible_agents`."""
        self._teams: dict[Hashable, int] = {}
        self._groups: dict[tuple[str, int, str], int] = {}
        self._default_names: dict[Behaviour, str] = {}
        agents = list(getattr(env, "possible_agents", None) or env.agents)
        names = list(map(str, agents))
        for pattern in settings.agents:
            if hasattr(env, "possible_agents") and not fnmatch.filter(names, pattern):
                problem = f"no agent has this name. {suggest(pattern, names)}"
                raise SettingError(f"env.agents.{pattern}", problem)
        spaces = {agent: spaces_in(env, agent) for agent in agents}
        unnamed = (x for agent, x in spaces.items() if self._settings_of(agent).behaviour is None)
        has_names = any(x.behaviour for x in settings.agents.values())
        self._is_uniform = len(set(map(self._describe, unnamed))) == 1 and not has_names
        for agent, own in spaces.items():
            self.add(agent, own)

    @property
    def team_count(self) -> int:
        return len(self._teams)

    def add(self, agent: Hashable, spaces: AgentSpaces) -> AgentSlot:
        """Create and return the slot of a new agent, adding its behaviour if that is new too.

        An agent that is not in `possible_agents` is added when it first appears.
        """
        wanted, name = self._settings_of(agent), self._behaviour_name(agent, spaces)
        label = (agent,) if wanted.team is None and self._is_contest else wanted.team
        team = self._teams.setdefault(label, len(self._teams))
        group = 0
        if wanted.group is not None:
            group = self._groups.setdefault((name, team, wanted.group), len(self._groups) + 1)
        self.slots[agent] = slot = AgentSlot(len(self.slots), name, team, group)
        return slot

    def behaviour_info(self, name: str, label: str, count: int, placement: str) -> BehaviourInfo:
        """Describe the behaviour `name`, in a scene that has `count` copies of the game `label`."""
        slots = [slot for slot in self.slots.values() if slot.behaviour == name]
        sizes = Counter(slot.group for slot in slots if slot.group).values()
        label = label if self._is_uniform else f"{label}, {name}"
        env_info = EnvInfo(self.behaviours[name], label, self._settings.max_steps)
        return BehaviourInfo(env_info, len(slots) * count, placement, {}, max(sizes, default=0))

    def _settings_of(self, agent: Hashable) -> AgentSettings:
        """Merge the sections of `env.agents` whose pattern matches the agent. Later ones win."""
        rules = self._settings.agents.items()
        fitting = (x for pattern, x in rules if fnmatch.fnmatchcase(str(agent), pattern))
        return AgentSettings(**merge(*(each.model_dump(exclude_none=True) for each in fitting)))

    def _describe(self, spaces: AgentSpaces) -> Behaviour:
        masked = self._has_masks or has_mask_entry(spaces[0])
        return describe(*spaces, self._settings, masked=masked)

    def _behaviour_name(self, agent: Hashable, spaces: AgentSpaces) -> str:
        """The name of the agent's behaviour, which is added to `behaviours` if it is new."""
        described, name = self._describe(spaces), self._settings_of(agent).behaviour
        if name is None:
            name = self._default_names.setdefault(described, self._free_name(agent))
        own = dataclasses.replace(described, name=name)
        if (known := self.behaviours.setdefault(name, own)) != own:
            other = next(key for key, slot in self.slots.items() if slot.behaviour == name)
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
        """An unused name for a behaviour: if possible, the agent's own without its number."""
        given = {each.behaviour for each in self._settings.agents.values()}
        usual = [Behaviour.name] * self._is_uniform
        options = *usual, re.sub(r"[_ -]?\d+$", "", str(agent)), str(agent)
        taken = {"", *self.behaviours, *given}
        return next((x for x in options if x not in taken), f"{agent}-{len(self.behaviours)}")
