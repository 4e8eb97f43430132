"""The interface to a scene: an environment in which many agents come, go and decide at any time.

A scene runs several copies of a game or a Unity player. Each step of the scene brings *entries*:
one record for each agent that must act or has ended, with its observation and its reward.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from canter.core.behaviour import Behaviour
from canter.core.errors import EnvError
from canter.core.settings import Values
from canter.core.spaces import FINITE_LIMIT
from canter.core.statistics import Statistic
from canter.envs.env_info import EnvInfo
from canter.envs.final_info import Numbers
from canter.envs.starts.samplers import Sampler

NOT_REPEATED = "the environment did not repeat itself from the same seed and actions"
UNKNOWABLE = -2
"""The `success` of an agent that left its game early with no result. Success rates skip it."""

_Copies = TypeVar("_Copies", int, np.ndarray)


class SceneClosedError(EnvError):
    """The user has ended the scene, as by leaving the Unity Editor's Play mode."""


class TeamResult(NamedTuple):
    """How a game went for one team."""

    team: int
    points: float
    """1 for a win, 0.5 for a draw and 0 for a loss."""
    is_rated: bool = True
    """Whether the result should move Elo ratings."""


class MultiAgentStep(NamedTuple):
    """One step of a scene: the entries and events of every copy that is waiting for actions."""

    entries: dict[str, np.ndarray]
    """The entries by behaviour, each `[entry]` of `entry_dtype`.

    An agent has two entries if it ends one episode and starts the next in the same step.
    """
    restarted: tuple[int, ...] = ()
    """The copies that were reset from outside. Their unfinished episodes will never end."""
    statistics: tuple[Statistic, ...] = ()
    """Values that the environment has reported for the metrics."""
    has_crashed: bool = False
    """Whether a Unity player was lost in this step, and has been started again."""
    results: tuple[TeamResult, ...] = ()
    """Who won the games that ended. Empty unless the scene was opened with `is_contest`."""
    ended_games: tuple[int, ...] = ()
    """The copies whose game came to its end in this step. Empty for Unity, which has no games.

    Such a copy's entries are the final ones of the old game, then the first ones of the next game.
    """
    final_infos: Mapping[int, Numbers] = {}
    """By agent id, the numbers in the last `info` of the agents whose entries are `done`."""


@dataclass(frozen=True)
class BehaviourInfo:
    """What is known about one behaviour of a scene, and about the agents that have it."""

    env_info: EnvInfo
    lanes: int
    """How many of the behaviour's agents are expected to play at once, in all copies together."""
    placement: str
    """Where the agents play, in a few words for the user."""
    inputs: Values
    """Defaults for `network.inputs`, where the environment says what kind of input each one is."""
    group_size: int = 0
    """The number of agents in the behaviour's largest group so far."""
    interleaved: bool | None = None
    """In Unity, whether uncompressed channels-first images come pixel by pixel."""

    @property
    def name(self) -> str:
        return self.env_info.behaviour.name


class MultiAgentEnv(Protocol):
    """A scene. The caller alternates `receive` and `answer`, beginning with `receive`."""

    label: str
    """The environment's name, for messages."""
    behaviours: dict[str, BehaviourInfo]
    """The behaviours by name. A new behaviour may be added at any step."""
    teams: dict[int, set[str]]
    """For each team that has played so far, the names of the behaviours that played in it."""

    def receive(self) -> MultiAgentStep:
        """Run the scene until some copy needs actions, and return that step."""

    def answer(self, actions: Mapping[str, np.ndarray]) -> None:
        """Supply the actions for the step that `receive` last returned, by behaviour name.

        Each array is `[entry, continuous + branches]`, with a row for each entry that is not done.
        """

    def reset(self, seed: int | None = None) -> None:
        """Restart every copy in place of its next step.

        With a `seed`, a scene that can be seeded plays the sequence of games that the seed fixes.
        """

    def set_parameter(self, name: str, sampler: Sampler, seed: int) -> None:
        """Have later episodes draw the environment parameter `name` from `sampler`."""

    def held_rewards(self) -> dict[int, float]:
        """Return the pending final reward of each agent that has left an unfinished game, by id.

        The final entry of such an agent is held back, because the game may still reward the agent.
        """

    def bookmark(self) -> Callable[[], dict[str, np.ndarray]]:
        """Return a function that serialises the scene's current state as tensors for `restore`.

        Call this between a `receive` and its `answer`. It is cheap, and the returned function can
        be called at any later time.
        """

    def restore(self, tensors: dict[str, np.ndarray], *, replays: bool) -> MultiAgentStep | str:
        """Return the scene to the state in `tensors`, from `bookmark`, by replaying its actions.

        Actions are replayed only if `replays` is true. Returns the step that was awaiting its
        actions at the bookmark. If the state cannot be restored, returns the reason as text, and
        the episodes restart.
        """

    def close(self) -> None:
        """Close the environments, and end any processes that the scene started."""


def unique_id(copy: _Copies, number: _Copies) -> _Copies:
    """Turn the number of an agent or a group within one copy into an id among all copies."""
    return copy * 2**32 + number


@functools.cache
def entry_dtype(behaviour: Behaviour) -> np.dtype:
    """The record of one entry. Checkpoints store the names of its fields."""
    fields = [
        ("seen", behaviour.view_dtype),
        # `agent` and `group` are unique among all copies. Group 0 is none.
        *[(name, np.int64) for name in ("copy", "agent", "team", "group")],
        # Both are rewards for the agent's previous action.
        *[(name, np.float64) for name in ("reward", "group_reward")],
        # `interrupted` is a `done` by truncation. `faulty` marks a NaN or an infinity.
        *[(flag, bool) for flag in ("done", "interrupted", "faulty")],
        ("success", np.int8),
        # If `is_wrapped`, then `reward` is the game's own, and its wrappers gave `wrapped_reward`.
        ("is_wrapped", bool),
        ("wrapped_reward", np.float64),
    ]
    return np.dtype(fields, align=True)


def training_reward(entries: np.ndarray) -> np.ndarray:
    """The reward that a learner trains on, for each record of `entry_dtype`."""
    return np.where(entries["is_wrapped"], entries["wrapped_reward"], entries["reward"])


def blank_faults(entries: np.ndarray, behaviour: Behaviour) -> None:
    """Mark the entries that hold NaN or infinity as faulty, and zero those values in place."""
    reals = (name for name, leaf in behaviour.observation.leaves.items() if leaf.is_real)
    columns = [entries["reward"], entries["group_reward"], *(entries["seen"][x] for x in reals)]
    for column in columns:
        is_finite = np.abs(column) < FINITE_LIMIT
        if np.count_nonzero(is_finite) < is_finite.size:
            entries["faulty"] |= ~is_finite.reshape(len(entries), -1).all(1)
            column[~is_finite] = 0
