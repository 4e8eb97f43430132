"""Short random play of a PettingZoo game before a run, to find masks and to compare instances."""

import itertools
import pickle
import statistics
import time
from collections.abc import Iterator

import numpy as np

from canter.core.masks import MASK_KEY
from canter.envs.checks.independence import Frame, Play, global_generators_kept
from canter.envs.checks.trials import allowed_action
from canter.envs.describe import has_mask_entry
from canter.envs.errors import attempt
from canter.envs.masks.readers import info_keys, mask_in
from canter.envs.multiagent.pettingzoo.agent_mapping import AgentMapping
from canter.envs.multiagent.pettingzoo.entries import AgentEntry
from canter.envs.multiagent.pettingzoo.games import Game
from canter.envs.settings import EnvSettings

_MASK_STEPS = 64
_TIMED_STEPS, _TIMED_SECONDS = 12, 0.05


class RandomPlayer:
    """Plays a game with random actions, among those that its masks allow."""

    def __init__(self, game: Game, settings: EnvSettings) -> None:
        game.configure(settings)
        self._game = game

    def play(self, seed: int) -> Iterator[list[AgentEntry]]:
        """Yield the entries of each reset and step, game after game, without end.

        `seed` determines both the games' seeds and the random actions.
        """
        game, rng = self._game, np.random.default_rng([seed, 1])
        for number in itertools.count():
            yield game.start(seed + number, None)
            while game.asking:
                yield game.step(self.actions(rng))

    def actions(self, rng: np.random.Generator) -> list[object]:
        """One allowed action for each agent that the game is waiting for."""
        game = self._game
        return [allowed_action(game.codec_of(x.agent), x.mask, rng) for x in game.asking]


def map_agents(game: Game, settings: EnvSettings, *, is_contest: bool) -> AgentMapping:
    """Return the `AgentMapping` of the game's agents, with masked behaviours if it has masks.

    This resets the game. If the reset leaves it open whether there are masks, and the settings
    allow, it also plays up to `_MASK_STEPS` random steps to look for one.
    """
    env, entries = game.env, game.start(0, None)
    keys = info_keys(looks_everywhere=settings.masks != "reset")
    infos = [entry.info for entry in entries if entry.info]
    has_masks = settings.masks == "always" or any(
        MASK_KEY in info or mask_in(info, keys) is not None for info in infos
    )
    mapping = AgentMapping(env, settings, has_masks, is_contest)
    is_settled = all(x.masked or not x.codec.branches for x in mapping.behaviours.values())
    if is_settled or settings.masks == "reset" or not settings.restore:
        return mapping
    with global_generators_kept():
        steps = itertools.islice(RandomPlayer(game, settings).play(0), _MASK_STEPS)
        has_masks = any(
            entry.mask is not None and not has_mask_entry(env.observation_space(entry.agent))
            for entry in itertools.chain.from_iterable(steps)
        )
        if has_masks:
            game.start(0, None)  # A game may list only the agents that it has at present.
    return AgentMapping(env, settings, True, is_contest) if has_masks else mapping


def seconds_to_gain(game: Game, settings: EnvSettings) -> float:
    """Estimate the seconds of each game step that worker processes could take over.

    It times a few random steps. The result is the median of a step's duration minus twice the time
    to pickle and unpickle its actions and entries, and is at least zero. It is also zero for a game
    that fails here, because the run itself will report the failure.
    """
    gains: list[float] = []
    rng, deadline = np.random.default_rng(0), time.perf_counter() + _TIMED_SECONDS
    with attempt("Timing the game"):
        # Masks are obeyed wherever they are, so that timing takes no forbidden action.
        player = RandomPlayer(game, settings.model_copy(update={"masks": "always"}))
        while len(gains) < _TIMED_STEPS and (len(gains) < 2 or time.perf_counter() < deadline):
            if not game.asking:
                game.start(len(gains), None)
            actions, began = player.actions(rng), time.perf_counter()
            entries, stepped = game.step(actions), time.perf_counter()
            pickle.loads(pickle.dumps((actions, entries)))
            # Two workers save half of the step, and the trainer waits for all of the transfer.
            gains.append(stepped - began - 2 * (time.perf_counter() - stepped))
        return max(statistics.median_low(gains), 0.0)
    return 0.0


def trial_play(game: Game, settings: EnvSettings) -> Play:
    """Return a `Play` that steps `game` with random allowed actions, for comparing instances.

    `checks.independence` compares the `Frame`s that it yields, one for each reset and step.
    """
    player = RandomPlayer(game, settings)
    return lambda seed: (Frame(values_of(x), not game.asking) for x in player.play(seed))


def values_of(entries: list[AgentEntry]) -> np.ndarray:
    """Return the entries' observations, rewards and done flags as one flat array, to compare."""
    numbers = _numbers([(x.observation, x.reward, x.terminated, x.truncated) for x in entries])
    return np.concatenate([np.zeros(0, np.float32), *numbers])


def _numbers(value: object) -> Iterator[np.ndarray]:
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _numbers(part)
    elif (array := np.asarray(value)).dtype.kind in "fiub":
        yield array.ravel()
