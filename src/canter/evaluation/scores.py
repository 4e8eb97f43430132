"""Scoring a policy over whole episodes."""

import abc
import copy
import dataclasses
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.collect.episodes import Episodes
from canter.collect.host import play_on_host
from canter.collect.jax import play_compiled
from canter.core.errors import UsageError
from canter.core.records import Rows
from canter.core.seeds import SEED_RANGE, Purpose, draw_keys, generator
from canter.core.system.capacity import available_bytes, gigabytes
from canter.core.trees import as_key
from canter.envs.env_info import EnvInfo
from canter.envs.jax.jax_envs import JaxEnvs
from canter.envs.opening import Envs
from canter.experience.tape import row_bytes
from canter.networks.policy import Policy

log = logging.getLogger(__name__)

DEFAULT_LIMIT = 10_000
"""Decisions after which an episode is given up, if the environment declares no limit."""
_LONGEST_WHOLE = 100_000
"""The most decisions to which `Scorer.unshortened` extends an episode."""


@dataclass(frozen=True)
class Score:
    episodes: int
    mean_return: float
    std_return: float
    success_rate: float | None
    """The share of episodes whose last `info` had a true `is_success` or `success`."""
    returns: list[float]
    faults: int = 0
    """Episodes that a NaN or an infinity ended. Each counts with the return it had by then."""
    wins: int | None = None
    """Of the games against an opponent, like `draws` and `losses`."""
    draws: int | None = None
    losses: int | None = None
    by_team: dict[int, tuple[int, int, int]] | None = None
    """Those three, for each team that the agent played as."""
    cut: int = 0
    """Episodes that a limit ended before the task did. Each counts with its return by then."""

    def as_dict(self) -> dict[str, Any]:
        """What `canter eval --json` prints. Those after `returns` appear only where they apply."""
        usual = {field.name: field.default for field in dataclasses.fields(self)}
        return {k: x for k, x in dataclasses.asdict(self).items() if x != usual[k]}


class Scorer(abc.ABC):
    def __init__(self, limit: int) -> None:
        """An episode is given up after `limit` decisions."""
        self._limit = limit
        self._has_warned_of_cut = False

    def score(
        self, policy: Policy, episodes: int, seed: int, *, deterministic: bool = True
    ) -> Score:
        played = self.play(policy, episodes, seed, deterministic=deterministic)
        if (cut := int(played.cut.sum())) and not self._has_warned_of_cut:
            self._has_warned_of_cut = True
            log.warning(
                f"{cut} of {episodes} evaluation episodes were cut short, after "
                f"{played.lengths[played.cut].max():,} steps, so their returns are not the whole "
                "task's. env.max_steps, evaluation.max_steps or a wrapper ended them."
            )
        if faults := int(played.faulty.sum()):
            log.warning(f"NaN or infinity ended {faults} of {episodes} evaluation episodes.")
        returns = np.asarray(played.returns, np.float64)
        mean, deviation = float(returns.mean()), float(returns.std())
        success = played.success_rate
        return Score(episodes, mean, deviation, success, returns.tolist(), faults, cut=cut)

    def play(
        self, policy: Policy, episodes: int, seed: int, *, deterministic: bool = True
    ) -> Episodes:
        """The episodes that `score` sums up."""
        return self._play(ActingPolicy(policy, deterministic=deterministic), episodes, seed)

    def unshortened(self, env_info: EnvInfo) -> "Scorer":
        """A scorer that plays to the task's own limit, where this one's settings stop sooner."""
        longer = copy.copy(self)
        longer._limit = max(self._limit, _whole_limit(env_info))
        return longer

    @abc.abstractmethod
    def _play(self, acting_policy: ActingPolicy, episodes: int, seed: int) -> Episodes: ...


class Evaluator(Scorer):
    """Episode `i` is seeded with `seed + i`, and every episode that is begun is counted.

    Taking the first episodes to finish instead would favour short ones.
    """

    def __init__(
        self,
        envs: Envs,
        max_steps: int | None = None,
        open_unshortened: Callable[[], Envs] | None = None,
    ) -> None:
        """`open_unshortened` opens the same environments without `env.max_steps`."""
        super().__init__(episode_limit(envs, max_steps))
        self.envs, self._open_unshortened = envs, open_unshortened
        self._unshortened: Evaluator | None = None
        if isinstance(envs, JaxEnvs):
            self._play_compiled = jax.jit(functools.partial(_play_compiled, envs))

    def unshortened(self, env_info: EnvInfo) -> Scorer:
        if not (env_info.is_shortened and self._open_unshortened):
            return super().unshortened(env_info)
        if self._unshortened is None:
            self._unshortened = Evaluator(self._open_unshortened(), _whole_limit(env_info))
        return self._unshortened

    def _play(self, acting_policy: ActingPolicy, episodes: int, seed: int) -> Episodes:
        envs, rng = self.envs, generator(seed, Purpose.EVALUATION)
        if isinstance(envs, JaxEnvs):
            _check_fits(envs, episodes)
            seeds = ((seed % SEED_RANGE + np.arange(episodes)) % SEED_RANGE).astype(np.int32)
            limit = np.int32(min(self._limit, 2**31 - 1))
            played, is_open = jax.device_get(
                self._play_compiled(acting_policy, seeds, limit, draw_keys(rng))
            )
            envs.check_stayed_open(is_open)
            return played
        numbers = range(episodes)
        rounds = [
            play_on_host(
                envs, acting_policy, numbers[start : start + envs.lanes], seed, self._limit, rng
            )
            for start in numbers[:: envs.lanes]
        ]
        return Episodes(*map(np.concatenate, zip(*rounds, strict=True)))


def episode_limit(envs: Envs, max_steps: int | None) -> int:
    return max_steps or envs.env_info.max_steps or DEFAULT_LIMIT


def _whole_limit(env_info: EnvInfo) -> int:
    own = env_info.own_limit if env_info.is_shortened else env_info.max_steps
    return min(own or DEFAULT_LIMIT, _LONGEST_WHOLE)


def evaluation_lanes(episodes: int, most: int) -> int:
    """The fewest lanes that play `episodes` in as few rounds as `most` lanes would."""
    rounds = -(-episodes // most)
    return -(-episodes // rounds)


def _check_fits(envs: JaxEnvs, episodes: int) -> None:
    """A JAX environment plays all episodes at once."""
    needed = episodes * row_bytes(Rows.layout(envs.env_info.behaviour, 0, 0))
    if needed > (available := available_bytes(jax.local_devices()[0])):
        raise UsageError(
            f"{episodes:,} episodes at once need at least {gigabytes(needed)} of memory, and "
            f"{gigabytes(available)} is available. Play fewer."
        )


def _play_compiled(
    envs: JaxEnvs, acting_policy: ActingPolicy, seeds: Any, limit: Any, key: Any
) -> Any:
    return play_compiled(envs, acting_policy, seeds, limit, as_key(key))
