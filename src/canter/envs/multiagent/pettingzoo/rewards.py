"""Crediting each reward of a PettingZoo episode to an action, and deciding who has won."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any

from canter.envs.multiagent.base import TeamResult
from canter.envs.multiagent.pettingzoo.agent_mapping import AgentSlot
from canter.envs.multiagent.pettingzoo.entries import Heard
from canter.envs.multiagent.pettingzoo.games import AgentEntry

Seated = tuple[AgentSlot, AgentEntry]


class EpisodeRewards:
    """Early rewards pay for an agent's first action, and late rewards for its last.

    So the final entry of an agent that leaves is held back until the game ends or it returns.

    Args:
        copy: The number of the game among the scene's copies.
        most_held: How many final entries may be held at once, which bounds the lanes of a game
            that keeps making new agents. With 0, rewards after an agent has left are not counted.
        pooled: The behaviours whose learner pays each agent its groupmates' rewards too. An agent
            of these ends at once if a mate plays on, and that mate then receives its rewards.
    """

    def __init__(self, copy: int, most_held: int, pooled: Container[str]) -> None:
        self._copy, self._most_held, self._pooled = copy, most_held, pooled
        self.held: dict[AgentSlot, AgentEntry] = {}
        self.has_lost_reward = False
        """A reward came for an agent whose final entry could be held no longer."""
        self._playing: dict[AgentSlot, None] = {}
        self._left: set[AgentSlot] = set()
        self._owed: dict[AgentSlot, Any] = {}
        """What is to be added to each agent's next reward."""
        self._returns: dict[AgentSlot, float] = defaultdict(float)

    def credit(self, heard: Heard, *, is_over: bool) -> Heard:
        """Take in the entries of one step, and give those that are ready to be learned from."""
        for _, seat, entry in heard:
            if entry.terminated or entry.truncated or seat not in self._playing:
                break
        else:
            if not (self._owed or is_over):  # Most steps, in which nobody comes or goes.
                return heard
        ready: list[Seated] = []
        for _, seat, entry in heard:
            if entry.terminated or entry.truncated:
                ready += self._end(seat, entry)
            elif seat in self._playing:
                ready.append((seat, self._with_owed(seat, entry)))
            else:
                ready += self._join(seat, entry)
        for seat in list(self.held):
            if is_over or len(self.held) > self._most_held or self._mate_of(seat, self._playing):
                ready.append((seat, self.held.pop(seat)))
        return [(self._copy, seat, entry) for seat, entry in ready]

    def add_to_returns(self, heard: Heard) -> None:
        for _, seat, entry in heard:
            self._returns[seat] += float(entry.reward)

    def results(self) -> list[TeamResult]:
        """Each team's mean return, against the best of the other teams'."""
        teams: dict[int, list[float]] = defaultdict(list)
        for seat, earned in self._returns.items():
            teams[seat.team].append(earned)
        means = {team: sum(each) / len(each) for team, each in sorted(teams.items())}
        if not all(map(math.isfinite, means.values())):
            return [TeamResult(team, 0.5, is_rated=False) for team in means]
        results = []
        for team, own in means.items():
            best = max((mean for other, mean in means.items() if other != team), default=0)
            results.append(TeamResult(team, 0.5 + 0.5 * (own > best) - 0.5 * (own < best)))
        return results

    def _join(self, seat: AgentSlot, entry: AgentEntry) -> list[Seated]:
        self._playing[seat] = None
        self._left.discard(seat)
        self._pay(seat, entry.reward)
        earlier_life = [(seat, self.held.pop(seat))] if seat in self.held else []
        return [*earlier_life, (seat, entry._replace(reward=0) if entry.reward else entry)]

    def _end(self, seat: AgentSlot, entry: AgentEntry) -> list[Seated]:
        if not self._most_held:
            self._playing[seat] = None
            return [(seat, self._with_owed(seat, entry))]
        if seat in self._left or entry.observation is None:
            self._pay(seat, entry.reward)
        else:
            self._playing.pop(seat, None)
            self._left.add(seat)
            self.held[seat] = self._with_owed(seat, entry)
        return []

    def _pay(self, seat: AgentSlot, reward: Any) -> None:
        """Credit a reward that came before an agent's first action, or after the agent left.

        It is added to the agent's held final entry, or else to its next reward. If the final entry
        is no longer held, the reward goes to a groupmate, or counts only for who has won.
        """
        if not reward:
            return
        if seat in self._left and seat not in self.held:
            mate = self._mate_of(seat, self._playing | self.held)
            if mate is None:
                self.has_lost_reward = True
                self._returns[seat] += float(reward)
                return
            seat = mate
        if seat in self.held:
            self.held[seat] = self.held[seat]._replace(reward=self.held[seat].reward + reward)
        else:
            self._owed[seat] = self._owed.get(seat, 0) + reward

    def _with_owed(self, seat: AgentSlot, entry: AgentEntry) -> AgentEntry:
        owed = self._owed.pop(seat, None)
        return entry._replace(reward=entry.reward + owed) if owed else entry

    def _mate_of(self, seat: AgentSlot, seats: Iterable[AgentSlot]) -> AgentSlot | None:
        if not (seat.group and seat.behaviour in self._pooled):
            return None
        return next((other for other in seats if other.group == seat.group), None)
