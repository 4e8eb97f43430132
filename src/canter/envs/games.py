"""One PettingZoo environment, parallel or turn-based, as a stream of its agents' entries."""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple


class Entry(NamedTuple):
    agent: Hashable
    observation: Any
    reward: Any
    """All that it has earned since its last entry, on whoever's turn."""
    terminated: bool
    truncated: bool
    info: Any
    is_last: bool = False
    """Its game is over for all."""


class Game(abc.ABC):
    """An episode is over when nobody is `asking`."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.asking: list[Entry] = []
        self.starts = 0
        self.on_step: Callable[[], None] | None = None

    def start(self, seed: int, options: dict[str, Any] | None) -> list[Entry]:
        self.starts += 1
        return self._noted(self._start({"seed": seed} | ({"options": options} if options else {})))

    def step(self, actions: Sequence[Any]) -> list[Entry]:
        """With one for each agent that is `asking`."""
        return self._noted(self._step(actions))

    def _noted(self, entries: list[Entry]) -> list[Entry]:
        self.asking = [entry for entry in entries if not (entry.terminated or entry.truncated)]
        return entries if self.asking else [entry._replace(is_last=True) for entry in entries]

    def _stepped(self, action: Any) -> Any:
        result = self.env.step(action)
        if self.on_step:
            self.on_step()
        return result

    @abc.abstractmethod
    def _start(self, arguments: dict[str, Any]) -> list[Entry]: ...

    @abc.abstractmethod
    def _step(self, actions: Sequence[Any]) -> list[Entry]: ...


class ParallelGame(Game):
    def _start(self, arguments: dict[str, Any]) -> list[Entry]:
        seen, infos = self.env.reset(**arguments)
        return [Entry(x, seen[x], 0, False, False, infos.get(x)) for x in self.env.agents]

    def _step(self, actions: Sequence[Any]) -> list[Entry]:
        before = {entry.agent: entry.observation for entry in self.asking}
        seen, rewards, ended, cut, infos = self._stepped(dict(zip(before, actions, strict=True)))
        present = dict.fromkeys(self.env.agents)
        return [
            Entry(
                agent,
                seen[agent] if agent in seen or agent in present else before[agent],
                rewards.get(agent, 0),
                # One that leaves without a word has ended.
                ended.get(agent) or not (agent in present or cut.get(agent)),
                cut.get(agent, False),
                infos.get(agent),
            )
            for agent in before | present
        ]


class TurnGame(Game):
    def _start(self, arguments: dict[str, Any]) -> list[Entry]:
        self.env.reset(**arguments)
        return self._until_a_turn()

    def _step(self, actions: Sequence[Any]) -> list[Entry]:
        self._stepped(actions[0])
        return self._until_a_turn()

    def _until_a_turn(self) -> list[Entry]:
        entries: list[Entry] = []
        while self.env.agents:
            entry = Entry(self.env.agent_selection, *self.env.last())
            if not (entry.terminated or entry.truncated):
                return [*entries, entry]
            if any(entry.agent == earlier.agent for earlier in entries):
                raise RuntimeError(f"{entry.agent} has ended, and step(None) does not remove it")
            entries.append(entry)
            self.env.step(None)
        return entries


def game_of(env: Any) -> Game:
    is_parallel = any(kind.__name__ == "ParallelEnv" for kind in type(env).__mro__)
    return ParallelGame(env) if is_parallel else TurnGame(env)
