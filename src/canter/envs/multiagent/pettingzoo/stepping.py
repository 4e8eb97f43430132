"""Stepping the copies of a PettingZoo game, in this process or spread over worker processes.

Workers only call the games. Agent ids, rewards, records and the log of actions are all worked out
in the trainer's process, copy after copy, so the number of workers cannot change a result.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from canter.core.seeds import Purpose, generator
from canter.core.settings import Values
from canter.envs.checks.independence import Frame, Play
from canter.envs.errors import blamed_on
from canter.envs.factory import EnvFactory
from canter.envs.multiagent.pettingzoo.agent_mapping import AgentSpaces, spaces_in
from canter.envs.multiagent.pettingzoo.entries import AgentEntry
from canter.envs.multiagent.pettingzoo.games import Game, game_of
from canter.envs.multiagent.pettingzoo.trials import trial_play
from canter.envs.settings import EnvSettings
from canter.envs.starts.samplers import Sampler
from canter.envs.workers.pool import WorkerPool
from canter.envs.workers.process import Worker

# Plain tuples, because a named one takes longer to make than some games take to step.
GameRequest: TypeAlias = tuple[int, Sequence[object] | None, int | None, Values | None]
"""What to do with one copy of the game: `(copy, actions, seed, options)`.

The copy takes a step with `actions`. If `actions` is None, it abandons its game instead. If the
game is then over or abandoned, and `seed` is not None, the copy is reset with `seed` and `options`.
If `options` is None, they are drawn from the samplers of `set_parameters`.
"""

GameReply: TypeAlias = tuple[int, list[AgentEntry], list[AgentEntry], Values | None]
"""The outcome of one step or one reset: `(copy, entries, asking, options)`.

`asking` holds the entries that await an action. `options` is None after a step, and after a reset
holds the options that the reset was given.
"""


class SyncGames:
    """Copies of a game that are stepped in turn in this process. They are numbered from `first`."""

    def __init__(self, games: list[Game], settings: EnvSettings, first: int = 0) -> None:
        self.local, self.count, self._first, self._settings = games, len(games), first, settings
        self._parameters: Mapping[str, Sampler] = {}
        for game in games:
            game.configure(settings)
        self.is_metered = any(game.meter for game in games)

    def play(self, requests: Iterable[GameRequest]) -> Iterator[GameReply]:
        """Carry out the requests in order, with one reply for each step and each reset."""
        for copy, actions, seed, options in requests:
            game = self.local[copy - self._first]
            if actions is not None:
                yield copy, game.step(actions), game.asking, None
            if seed is not None and (actions is None or not game.asking):
                options = self._draw_options(seed) if options is None else options
                yield copy, game.start(seed, options), game.asking, options

    def set_parameters(self, parameters: Mapping[str, Sampler]) -> None:
        """Set the distributions from which later resets draw their options."""
        self._parameters = parameters

    def spaces_of(self, copy: int, agent: Hashable) -> AgentSpaces:
        """Return the spaces of an agent that appeared in the latest reply of this copy."""
        return spaces_in(self.local[copy - self._first].env, agent)

    def _draw_options(self, seed: int) -> Values:
        if not self._parameters:
            return {}
        # A game makes its own generator with `default_rng(seed)`, and would draw the same numbers.
        is_separate = self._settings.parameter_seed == "separate"
        rng = generator(seed, Purpose.OPENINGS) if is_separate else np.random.default_rng(seed)
        return {name: x.draw(1, rng).item() for name, x in sorted(self._parameters.items())}


class WorkerGames:
    """`count` copies of a game, spread over worker processes, with the methods of `SyncGames`."""

    def __init__(self, factory: EnvFactory, count: int, workers: int) -> None:
        self.local: list[Game] = []
        self._pool = pool = WorkerPool(GameWorker, factory, count, workers)
        self.count, self.placement, self.is_metered = count, pool.placement, any(pool.prepared)
        self._worker_of = [number for number, share in enumerate(pool.shares) for _ in share]
        self._spaces: dict[Hashable, AgentSpaces] = {}

    def play(self, requests: Sequence[GameRequest]) -> Iterator[GameReply]:
        by_worker: dict[int, list[GameRequest]] = defaultdict(list)
        for request in requests:
            by_worker[self._worker_of[request[0]]].append(request)
        arguments = {number: (own,) for number, own in by_worker.items()}
        is_step = all(actions is not None for _, actions, _, _ in requests)
        for replies, spaces in self._pool.call("play", arguments, is_step=is_step):
            self._spaces |= spaces
            yield from replies

    def set_parameters(self, parameters: Mapping[str, Sampler]) -> None:
        self._pool.call_all("set_parameters", parameters)

    def spaces_of(self, copy: int, agent: Hashable) -> AgentSpaces:
        return self._spaces[agent]

    def trial_play(self, seed: int) -> Iterator[Frame]:
        """A `Play` of a spare instance in the first worker, to compare with an instance here."""
        self._pool.call_first("begin_trial", seed)
        while True:
            yield self._pool.call_first("next_trial_frame")

    def close(self) -> None:
        self._pool.close()


class GameWorker(Worker):
    """The part of `WorkerGames` that runs in each worker process, around a `SyncGames`."""

    def prepare(self, share: range) -> bool:
        """Set up the games numbered `share`, and return whether any of them has a reward meter."""
        self._described: set[Hashable] = set()
        games = [game_of(x, late_rewards=self.factory.settings.late_rewards) for x in self.envs]
        self._games = SyncGames(games, self.factory.settings, share.start)
        return self._games.is_metered

    def play(
        self, requests: Sequence[GameRequest]
    ) -> tuple[list[GameReply], dict[Hashable, AgentSpaces]]:
        """The replies to the requests, and the spaces of the agents that are new to this worker."""
        replies, spaces = [], {}
        with blamed_on(self.factory.label):
            for reply in self._games.play(requests):
                replies.append(reply)
                for agent in {entry.agent for entry in reply[1]} - self._described:
                    spaces[agent] = self._games.spaces_of(reply[0], agent)
                    self._described.add(agent)
        return replies, spaces

    def set_parameters(self, parameters: Mapping[str, Sampler]) -> None:
        self._games.set_parameters(parameters)

    def begin_trial(self, seed: int) -> None:
        self._trial = self._spare_play(seed)

    def next_trial_frame(self) -> Frame:
        return next(self._trial)

    @functools.cached_property
    def _spare_play(self) -> Play:
        self.add_instance()
        settings = self.factory.settings
        return trial_play(game_of(self.envs[-1], late_rewards=settings.late_rewards), settings)
