"""Short random play of a PettingZoo game before a run: to find its masks, and to try its copies."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from canter.core.behaviour import Behaviour
from canter.core.masks import MASK_KEY
from canter.envs.checks.independence import Frame, Play, global_generators_kept
from canter.envs.checks.trials import allowed_action
from canter.envs.describe import describe, has_mask_entry
from canter.envs.masks.readers import info_keys, mask_in
from canter.envs.multiagent.pettingzoo.agent_mapping import AgentMapping
from canter.envs.multiagent.pettingzoo.games import AgentEntry, Game
from canter.envs.settings import EnvSettings

_MASK_STEPS = 64


def cast_agents(game: Game, settings: EnvSettings, *, is_contest: bool) -> AgentMapping:
    """The game's behaviours, which are masked if a mask shows after a reset or in a few steps."""
    env, entries = game.env, game.start(0, None)
    keys = info_keys(looks_everywhere=settings.masks != "reset")
    infos = [entry.info for entry in entries if entry.info]
    has_masks = settings.masks == "always" or any(
        MASK_KEY in info or mask_in(info, keys) is not None for info in infos
    )
    agent_mapping = AgentMapping(env, settings, has_masks, is_contest)
    is_settled = all(x.masked or not x.codec.branches for x in agent_mapping.behaviours.values())
    if is_settled or settings.masks == "reset" or not settings.restore:
        return agent_mapping
    with global_generators_kept():
        steps = itertools.islice(RandomPlayer(game, settings).play(0), _MASK_STEPS)
        has_masks = any(
            entry.mask is not None and not has_mask_entry(env.observation_space(entry.agent))
            for entry in itertools.chain.from_iterable(steps)
        )
        if has_masks:
            game.start(0, None)  # A game may list only the agents that it has at present.
    return AgentMapping(env, settings, True, is_contest) if has_masks else agent_mapping


def trial_play(game: Game, settings: EnvSettings) -> Play:
    player = RandomPlayer(game, settings)
    return lambda seed: (Frame(values_of(x), not game.asking) for x in player.play(seed))


def values_of(entries: list[AgentEntry]) -> np.ndarray:
    """`[n]`: every number in the entries, by which two plays of a game are compared."""
    numbers = _numbers([(x.observation, x.reward, x.terminated, x.truncated) for x in entries])
    return np.concatenate([np.zeros(0, np.float32), *numbers])


def _numbers(value: Any) -> Iterator[np.ndarray]:
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _numbers(part)
    elif (array := np.asarray(value)).dtype.kind in "fiub":
        yield array.ravel()


class RandomPlayer:
    """Plays a game with random actions, among those that its masks allow."""

    def __init__(self, game: Game, settings: EnvSettings) -> None:
        @functools.cache
        def behaviour_of(agent: Any) -> Behaviour:
            spaces = game.env.observation_space(agent), game.env.action_space(agent)
            return describe(*spaces, settings, masked=has_mask_entry(spaces[0]))

        game.look_inside(settings)
        self._game, self._behaviour_of = game, behaviour_of

    def play(self, seed: int) -> Iterator[list[AgentEntry]]:
        """The entries of each reset and step, without end. The seed decides the actions too."""
        game, rng = self._game, np.random.default_rng([seed, 1])
        for number in itertools.count():
            yield game.start(seed + number, None)
            while game.asking:
                yield game.step([self._allowed_action(entry, rng) for entry in game.asking])

    def _allowed_action(self, entry: AgentEntry, rng: np.random.Generator) -> Any:
        return allowed_action(self._behaviour_of(entry.agent).codec, entry.mask, rng)
