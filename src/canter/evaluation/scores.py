"""Scoring a policy over whole episodes."""

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from canter.collect.acting_policy import ActingPolicy
from canter.collect.episodes import Episodes
from canter.envs.env_info import EnvInfo
from canter.envs.final_info import LEFT_OUT, MOST_KEYS, TOO_MANY_KEYS
from canter.evaluation.action_variation import ActionVariation
from canter.evaluation.play import DEFAULT_LIMIT, EpisodeRunner, episode_limit, play_episodes
from canter.networks.policy import Policy

log = logging.getLogger(__name__)

_LONGEST_WHOLE = 100_000
"""The most decisions to which `Evaluator.unshortened` extends an episode."""
_METRICS = ("mean_return", "std_return", "success_rate", "faults")
"""The fields of `Score` that become the metrics `eval/NAME`."""


@dataclass(frozen=True)
class Score:
    """The result of an evaluation.

    In a PettingZoo environment, `episodes`, `faults` and `cut` are numbers of games, and `returns`
    has an entry for each of the evaluated agents in each game.
    """

    episodes: int
    mean_return: float
    std_return: float
    success_rate: float | None
    """The share of episodes whose last `info` had a true `is_success` or `success`."""
    returns: list[float]
    faults: int = 0
    """Episodes that a NaN or an infinity ended. Each counts with the return it had by then."""
    wins: int | None = None
    """The games won against an opponent. Like `draws` and `losses`, None without an opponent."""
    draws: int | None = None
    losses: int | None = None
    by_team: dict[int, tuple[int, int, int]] | None = None
    """The wins, draws and losses, for each team that the agent played as."""
    cut: int = 0
    """Episodes that a limit ended before the task did. Each counts with its return by then."""
    info: dict[str, float] = field(default_factory=dict)
    """For each number in the `info` of episodes' last steps, its mean over those that have it."""

    @classmethod
    def of(cls, played: Episodes, count: int) -> "Score":
        """Compute the score of what `play_episodes` returned, and log a warning about any faults.

        `count` is the number of episodes, or of games, that were requested.
        """
        if faults := played.count_where(played.faulty):
            log.warning(f"NaN or infinity ended {faults} of {count} evaluation episodes.")
        mean, deviation = float(played.returns.mean()), float(played.returns.std())
        returns, cut = played.returns.tolist(), played.count_where(played.cut)
        reported = [x for x in played.reported.items() if x[0] != LEFT_OUT][:MOST_KEYS]
        info = {key: float(values.mean()) for key, values in sorted(reported)}
        return cls(count, mean, deviation, played.success_rate, returns, faults, cut=cut, info=info)

    @property
    def metrics(self) -> dict[str, float]:
        """The score under the names that a run's metrics give it, such as `eval/mean_return`."""
        values = {name: getattr(self, name) for name in _METRICS} | {"cut": self.cut or None}
        values |= {f"info/{key}": value for key, value in self.info.items()}
        return {f"eval/{name}": value for name, value in values.items() if value is not None}

    @staticmethod
    def measures(metric: str) -> bool:
        """Whether `metric` is one that playing episodes can give, as a key of `metrics`."""
        return metric.startswith("eval/info/") or metric in (f"eval/{name}" for name in _METRICS)

    def as_dict(self) -> dict[str, object]:
        """Return what `canter eval --json` prints: the fields, except any at their defaults."""
        usual = {each.name: each.default for each in dataclasses.fields(self)}
        return {k: x for k, x in dataclasses.asdict(self).items() if x not in (usual[k], {})}


class Evaluator:
    """Scores policies in one environment, with one limit on the length of episodes."""

    def __init__(
        self,
        runner: EpisodeRunner,
        max_steps: int | None = None,
        open_unshortened: Callable[[], EpisodeRunner] | None = None,
    ) -> None:
        """`open_unshortened` opens the same environment without `env.max_steps`."""
        self.runner, self._max_steps = runner, max_steps
        self._open_unshortened = open_unshortened
        self._unshortened: Evaluator | None = None
        self._has_warned_of_cut = self._has_warned_of_keys = False

    def score(
        self,
        policy: Policy,
        episodes: int,
        seed: int,
        *,
        deterministic: bool = True,
        variation: ActionVariation | None = None,
    ) -> Score:
        """Play `episodes` episodes from `seed`, and return their `Score`.

        The first call in which an episode is cut logs a warning. The episodes' actions are added to
        `variation`, if one is given.
        """
        played = self.play(policy, episodes, seed, deterministic=deterministic, variation=variation)
        score = Score.of(played, episodes)
        if (
            LEFT_OUT in played.info or len(played.info) > MOST_KEYS
        ) and not self._has_warned_of_keys:
            self._has_warned_of_keys = True
            log.warning(f"In evaluation, {TOO_MANY_KEYS}")
        if score.cut and not self._has_warned_of_cut:
            self._has_warned_of_cut = True
            log.warning(
                f"{score.cut} of {episodes} evaluation episodes were cut short, after "
                f"{played.lengths[played.cut].max():,} steps, so their returns are not the whole "
                "task's. env.max_steps, evaluation.max_steps or a wrapper ended them."
            )
        return score

    def play(
        self,
        policy: Policy,
        episodes: int,
        seed: int,
        *,
        deterministic: bool = True,
        variation: ActionVariation | None = None,
    ) -> Episodes:
        """Play the same episodes as `score`, and return each episode's result."""
        acting_policy = ActingPolicy(policy, deterministic=deterministic)
        return play_episodes(
            self.runner, acting_policy, episodes, seed, self._max_steps, variation=variation
        )

    def unshortened(self, env_info: EnvInfo) -> "Evaluator":
        """Return an evaluator that plays to the task's own limit, even if settings stop sooner.

        It is built on the first call, which may open another environment, and then reused.
        """
        if self._unshortened is None:
            own_limit = env_info.own_limit if env_info.is_shortened else env_info.max_steps
            runner, limit = self.runner, min(own_limit or DEFAULT_LIMIT, _LONGEST_WHOLE)
            if env_info.is_shortened and self._open_unshortened:
                runner = self._open_unshortened()
            else:
                limit = max(limit, episode_limit(runner, self._max_steps))
            self._unshortened = Evaluator(runner, limit)
            self._unshortened._has_warned_of_cut = self._has_warned_of_cut and runner is self.runner
        return self._unshortened


def evaluation_lanes(episodes: int, most: int) -> int:
    """Return the fewest lanes that need no more batches for `episodes` than `most` lanes do.

    For 10 episodes and at most 8 lanes that is 5, since two batches are needed either way.
    """
    batches = -(-episodes // most)
    return -(-episodes // batches)
