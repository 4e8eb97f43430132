"""Starts that grow outwards from the goal as the policy masters them (Florensa et al. 2017)."""

from dataclasses import dataclass, fields

import numpy as np

from canter.core.errors import SettingError
from canter.core.tensors import Tensors
from canter.curricula.base import Results
from canter.curricula.settings import ReverseSettings
from canter.envs.walks import Walker

_NOISE_GAIN, _MAX_NOISE_STEP = 2.0, 0.5
_WALK_ROUNDS = 10
"""How often walks go on from their ends, while they have not left the goal."""


@dataclass(frozen=True)
class Round:
    """Some starts, the new ones first, and how they have fared."""

    number: np.ndarray
    starts: np.ndarray
    tries: np.ndarray
    wins: np.ndarray
    archive: np.ndarray
    noise: np.ndarray
    walked: np.ndarray
    """Simulator decisions that all walks so far have taken."""


class Reverse:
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
        self._round = Round(zero - 1, empty, none, none, empty, np.array(settings.noise), zero)

    def prepare(self, progress: float, rng: np.random.Generator) -> None:
        settings, old = self._settings, self._round
        if old.tries.sum() < settings.attempts * len(old.starts):
            return
        rates = old.wins / np.maximum(old.tries, 1)
        is_good = (rates > settings.min_success) & (rates < settings.max_success)
        archive = self._archived(old.starts[is_good])
        noise = self._adapted_noise()
        pool, walked = self._grown(self._seeds(is_good, rates, archive), float(noise), rng)
        starts = np.concatenate([
            rng.choice(pool, settings.starts),
            rng.choice(archive if len(archive) else pool, settings.old_starts),
        ])  # fmt: skip
        zeros = np.zeros(len(starts), int)
        self._round = Round(
            old.number + 1, starts, zeros, zeros, archive, noise, old.walked + walked
        )

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        starts = self._round.starts
        chosen = rng.integers(len(starts), size=count)
        return starts[chosen], self._round.number * len(starts) + chosen

    def record(self, results: Results) -> dict[str, float]:
        now, size = self._round, len(self._round.starts)
        rounds, starts = np.divmod(results.tickets, size)
        current = rounds == now.number
        tries = now.tries + np.bincount(starts[current], minlength=size)
        wins = now.wins + np.bincount(starts[current & results.succeeded], minlength=size)
        self._round = Round(**vars(now) | {"tries": tries, "wins": wins})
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

    def _seeds(self, is_good: np.ndarray, rates: np.ndarray, archive: np.ndarray) -> np.ndarray:
        """Good starts; with none, go on from those that proved easy, or else fall back."""
        starts, settings = self._round.starts, self._settings
        is_easy = (rates >= settings.max_success) & (np.arange(len(rates)) < settings.starts)
        choices = starts[is_good], starts[is_easy], archive[-settings.starts :], self._goal
        return next(states for states in choices if len(states))

    def _archived(self, states: np.ndarray) -> np.ndarray:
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
        """The states that random walks from `seeds` pass, and the decisions that those took."""
        settings, origins = self._settings, rng.choice(seeds, self._settings.walks)
        for attempt in range(1, _WALK_ROUNDS + 1):
            states, is_live = self._walker.walk(origins, settings.walk_steps, noise, rng)
            if is_live.any():
                return states[is_live], attempt * is_live.size
            origins = np.where(np.isfinite(states[-1]), states[-1], origins)
        raise SettingError(
            "curriculum.walk_steps",
            "random walks found no state in which an episode goes on. "
            "Make them longer or noisier, or check that curriculum.goal is a valid state.",
        )
