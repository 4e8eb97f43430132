"""Reverse curriculum generation (Florensa et al. 2017).

Episodes start near the goal, and further from it as the policy improves.
"""

import math
from dataclasses import dataclass, fields, replace

import numpy as np

from canter.core.errors import SettingError
from canter.core.tensors import Tensors
from canter.curricula.base import EpisodeResults
from canter.curricula.settings import ReverseSettings
from canter.envs.starts.walks import Walker

_NOISE_GAIN, _MAX_NOISE_STEP = 2.0, 0.5
_WALK_ROUNDS = 10
"""How many times the random walks are extended, while none has found a usable new state."""
_BORDER_FRACTION = 1 / 8
"""How many starts each extra selection in `_frontier` takes, as a fraction of `starts`."""
_MOST_HISTORY = 8192


@dataclass(frozen=True)
class Round:
    """The whole state of a reverse curriculum: this round's start states, and their results.

    The field names are tensor names in checkpoints, so they must not change.
    """

    number: np.ndarray
    starts: np.ndarray
    """`[start, size]`: the new start states, and then those drawn from the archive."""
    tries: np.ndarray
    """`[start]`: the episodes played from each start. `wins` counts the successful ones."""
    wins: np.ndarray
    decisions: np.ndarray
    """`[start]`: the total length of those episodes."""
    archive: np.ndarray
    """`[state, size]`: the good starts of earlier rounds."""
    noise: np.ndarray
    """The standard deviation of the random walks' actions."""
    walked: np.ndarray
    """The environment steps that all random walks so far have taken."""
    history: np.ndarray
    """`[start, 4]`, for plots: each past start's round, success rate and first two values."""


class Reverse:
    """A curriculum that finds new start states by random walks from the good starts of a round.

    A start is *good* if its success rate lies between `min_success` and `max_success`.
    """

    def __init__(self, settings: ReverseSettings, walker: Walker) -> None:
        self._settings, self._walker = settings, walker
        goal = walker.goal if settings.goal is None else np.array(settings.goal)
        if goal is None or goal.shape != (walker.size,):
            fault = "has no `goal_state`" if goal is None else f"cannot take {goal.size} values"
            problem = f"{walker.label} {fault}. Give a state at the goal: {walker.size} numbers."
            raise SettingError("curriculum.goal", problem)
        self._goal = goal[None].astype(np.float64)
        none, zero = np.zeros(0, int), np.array(0)
        empty = self._goal[:0]
        noise, history = zero + settings.noise, np.zeros((0, 4), np.float32)
        self._round = Round(zero - 1, empty, none, none, none, empty, noise, zero, history)

    def prepare(self, progress: float, rng: np.random.Generator) -> None:
        settings, old = self._settings, self._round
        if old.tries.sum() < settings.attempts * len(old.starts):
            return
        solved, unsolved = self._frontier()
        archive, noise = self._archived(solved), self._adapted_noise()
        # If this round solved no start, the walks also begin at the goal or at the latest archived
        # starts.
        fallback = np.vstack([self._goal, archive])[-settings.starts :]
        seeds = np.vstack([solved if len(solved) else fallback, unsolved])
        pool, walked = self._grown(seeds, float(noise), rng)
        starts = np.concatenate([
            rng.choice(pool, settings.starts),
            rng.choice(archive if len(archive) else pool, settings.old_starts),
        ])  # fmt: skip
        zeros = np.zeros(len(starts), int)
        totals = old.walked + walked, self._history()
        self._round = Round(old.number + 1, starts, zeros, zeros, zeros, archive, noise, *totals)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        starts = self._round.starts
        chosen = rng.integers(len(starts), size=count)
        return starts[chosen], self._round.number * len(starts) + chosen

    def record(self, results: EpisodeResults) -> dict[str, float]:
        now, size = self._round, len(self._round.starts)
        rounds, starts = np.divmod(results.tickets, size)
        current = rounds == now.number
        tries = now.tries + np.bincount(starts[current], minlength=size)
        wins = now.wins + np.bincount(starts[current & results.succeeded], minlength=size)
        decisions = now.decisions + np.bincount(starts[current], results.lengths[current], size)
        self._round = replace(now, tries=tries, wins=wins, decisions=decisions)
        distances = np.linalg.norm(now.starts[: self._settings.starts] - self._goal, axis=1)
        return {
            "curriculum/round": float(now.number),
            "curriculum/archive": len(now.archive),
            "curriculum/distance": float(distances.mean()),
            "curriculum/noise": float(now.noise),
            "curriculum/walked_steps": float(now.walked),
        }

    def snapshot(self) -> Tensors:
        return {name: np.asarray(value) for name, value in vars(self._round).items()}

    def restore(self, tensors: Tensors) -> None:
        self._round = Round(*(np.array(tensors[field.name]) for field in fields(Round)))

    def _frontier(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the starts to archive, and further starts that serve only as origins of walks.

        Whether a start measures as good is noisy, so a few others are added. The archive also gets
        the easy starts whose episodes were longest, and the easy starts furthest from the goal and
        the archive. The further origins are the hard starts nearest to the goal or the archive.
        """
        now, settings = self._round, self._settings
        starts, tries, wins, decisions = (
            column[now.tries > 0] for column in (now.starts, now.tries, now.wins, now.decisions)
        )
        is_hard = wins <= settings.min_success * tries
        is_easy = wins >= settings.max_success * tries
        known, few = (
            np.vstack([self._goal, now.archive]),
            math.ceil(_BORDER_FRACTION * settings.starts),
        )
        gaps = np.array([np.linalg.norm(known - start, axis=1).min() for start in starts])

        def least(measure: np.ndarray, among: np.ndarray) -> np.ndarray:
            return starts[among][np.argsort(measure[among], kind="stable")[:few]]

        easy = least(-decisions / tries, is_easy), least(-gaps, is_easy)
        return np.vstack([starts[~is_hard & ~is_easy], *easy]), least(gaps, is_hard)

    def _history(self) -> np.ndarray:
        """Return the history with this round's starts added.

        Past `_MOST_HISTORY` rows, each round with at least the mean number of rows loses every
        other row.
        """
        now, tried = self._round, self._round.tries > 0
        rates = now.wins[tried] / now.tries[tried]
        places = np.pad(now.starts[tried], [(0, 0), (0, 1)])[:, :2]
        fresh = np.column_stack([np.full(len(rates), now.number), rates, places])
        history = np.concatenate([now.history, fresh], dtype=np.float32)
        if len(history) <= _MOST_HISTORY:
            return history
        _, rounds, counts = np.unique(history[:, 0], return_inverse=True, return_counts=True)
        return history[(counts[rounds] < counts.mean()) | (np.arange(len(history)) % 2 == 0)]

    def _archived(self, states: np.ndarray) -> np.ndarray:
        """Return the archive with `states` added, skipping any within `spacing` of an entry.

        Only the newest `settings.archive` states are kept.
        """
        archive = self._round.archive
        for state in states:
            if (np.linalg.norm(archive - state, axis=1) > self._settings.spacing).all():
                archive = np.concatenate([archive, state[None]])
        return archive[-self._settings.archive :]

    def _adapted_noise(self) -> np.ndarray:
        settings, now = self._settings, self._round
        tries, wins = (counts[: settings.starts].sum() for counts in (now.tries, now.wins))
        if settings.target_success is None or not tries:
            return now.noise
        step = _NOISE_GAIN * (wins / tries - settings.target_success)
        noise = now.noise + np.clip(step, -_MAX_NOISE_STEP, _MAX_NOISE_STEP)
        return np.clip(noise, settings.min_noise, settings.max_noise)

    def _grown(
        self, seeds: np.ndarray, noise: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, int]:
        """The states that random walks from `seeds` visit, and the number of steps walked."""
        settings, origins = self._settings, rng.choice(seeds, self._settings.walks)
        for attempt in range(1, _WALK_ROUNDS + 1):
            states, is_live = self._walker.walk(origins, settings.walk_steps, noise, rng)
            if (is_live & (states != origins).any(-1)).any():
                return states[is_live], attempt * is_live.size
            origins = np.where(np.isfinite(states[-1]), states[-1], origins)
        raise SettingError(
            "curriculum.walk_steps",
            "random walks found no new state in which an episode goes on. "
            "Make them longer or noisier, or check that curriculum.goal is a valid state.",
        )
