"""Crediting each reward of a PettingZoo episode to an action, and deciding who has won."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import TypeAlias

from canter.envs.multiagent.base import TeamResult
from canter.envs.multiagent.pettingzoo.agent_mapping import AgentSlot
from canter.envs.multiagent.pettingzoo.entries import AgentEntry, PlacedEntry
from canter.envs.multiagent.pettingzoo.meters import Reward

_SlotEntry: TypeAlias = tuple[AgentSlot, AgentEntry]


class EpisodeRewards:
    """Credits each reward of one game to an action of the agent that earned it.

    A reward from before an agent's first action is credited to that action, and a reward from
    after the agent has left is credited to its last action. For that purpose, the final entry of
    an agent that leaves is held back until the game ends or the agent returns.

    Args:
        copy: The number of the game among the scene's copies.
        most_held: How many final entries may be held at once, which bounds the lanes of a game
            that keeps making new agents. With 0, rewards after an agent has left are not counted.
        pooled: The behaviours whose learner adds groupmates' rewards to an agent's own. Such an
            agent ends at once if a groupmate plays on, and that groupmate gets its late rewards.
    """

    def __init__(self, copy: int, most_held: int, pooled: Container[str]) -> None:
        self._copy, self._most_held, self._pooled = copy, most_held, pooled
        self.held: dict[AgentSlot, AgentEntry] = {}
        """The final entries that are being held back."""
        self.has_lost_reward = False
        """Whether a late reward came for an agent whose final entry had already been released."""
        self._playing: dict[AgentSlot, None] = {}
        self._left: set[AgentSlot] = set()
        self._owed: dict[AgentSlot, Reward] = {}
        """What is to be added to each agent's next reward."""
        self._returns: dict[AgentSlot, float] = defaultdict(float)

    def credit(self, placed: list[PlacedEntry], *, is_over: bool) -> list[PlacedEntry]:
        """Credit one step's rewards, and return the entries that are ready for learning.

        The result omits final entries that are now held back, and includes earlier ones that are
        now released. `is_over` says that the game has ended, which releases them all.
        """
        for _, slot, entry in placed:
            if entry.terminated or entry.truncated or slot not in self._playing:
                break
        else:
            if not (self._owed or is_over):  # Most steps, in which nobody comes or goes.
                return placed
        ready: list[_SlotEntry] = []
        for _, slot, entry in placed:
            if entry.terminated or entry.truncated:
                ready += self._end(slot, entry)
            elif slot in self._playing:
                ready.append((slot, self._with_owed(slot, entry)))
            else:
                ready += self._join(slot, entry)
        for slot in list(self.held):
            if is_over or len(self.held) > self._most_held or self._mate_of(slot, self._playing):
                ready.append((slot, self.held.pop(slot)))
        return [(self._copy, slot, entry) for slot, entry in ready]

    def add_to_returns(self, placed: list[PlacedEntry]) -> None:
        """Add the entries' rewards to their agents' returns, from which `results` finds winners."""
        for _, slot, entry in placed:
            self._returns[slot] += float(entry.reward)

    def results(self) -> list[TeamResult]:
        """Each team's result: a win if its agents' mean return is above every other team's."""
        teams: dict[int, list[float]] = defaultdict(list)
        for slot, earned in self._returns.items():
            teams[slot.team].append(earned)
        means = {team: sum(each) / len(each) for team, each in sorted(teams.items())}
        if not all(map(math.isfinite, means.values())):
            return [TeamResult(team, 0.5, is_rated=False) for team in means]
        results = []
        for team, own in means.items():
            best = max((mean for other, mean in means.items() if other != team), default=0)
            results.append(TeamResult(team, 0.5 + 0.5 * (own > best) - 0.5 * (own < best)))
        return results

    def _join(self, slot: AgentSlot, entry: AgentEntry) -> list[_SlotEntry]:
        self._playing[slot] = None
        self._left.discard(slot)
        self._pay(slot, entry.reward)
        earlier_life = [(slot, self.held.pop(slot))] if slot in self.held else []
        return [*earlier_life, (slot, entry._replace(reward=0) if entry.reward else entry)]

    def _end(self, slot: AgentSlot, entry: AgentEntry) -> list[_SlotEntry]:
        if not self._most_held:
            self._playing[slot] = None
            return [(slot, self._with_owed(slot, entry))]
        if slot in self._left or entry.observation is None:
            self._pay(slot, entry.reward)
        else:
            self._playing.pop(slot, None)
            self._left.add(slot)
            self.held[slot] = self._with_owed(slot, entry)
        return []

    def _pay(self, slot: AgentSlot, reward: Reward) -> None:
        """Credit a reward that came before an agent's first action, or after the agent left.

        It is added to the agent's held final entry, or else to its next reward. If the final entry
        is no longer held, the reward goes to a groupmate, or counts only for who has won.
        """
        if not reward:
            return
        if slot in self._left and slot not in self.held:
            mate = self._mate_of(slot, self._playing | self.held)
            if mate is None:
                self.has_lost_reward = True
                self._returns[slot] += float(reward)
                return
            slot = mate
        if slot in self.held:
            self.held[slot] = self.held[slot]._replace(reward=self.held[slot].reward + reward)
        else:
            self._owed[slot] = self._owed.get(slot, 0) + reward

    def _with_owed(self, slot: AgentSlot, entry: AgentEntry) -> AgentEntry:
        owed = self._owed.pop(slot, None)
        return entry._replace(reward=entry.reward + owed) if owed else entry

    def _mate_of(self, slot: AgentSlot, slots: Iterable[AgentSlot]) -> AgentSlot | None:
        """Return the first of `slots` in the same group as `slot`, if that group pools rewards.

        Returns None if there is no such slot.
        """
        if not (slot.group and slot.behaviour in self._pooled):
            return None
        return next((other for other in slots if other.group == slot.group), None)
