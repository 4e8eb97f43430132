"""Scenes: environments in which many agents come, go, and decide when they please."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from canter.core.behaviour import Behaviour
from canter.core.errors import EnvError
from canter.core.masks import MASK_KEY
from canter.core.spaces import FINITE_LIMIT
from canter.core.statistics import Statistic
from canter.envs.env_info import EnvInfo
from canter.envs.starts.samplers import Sampler

NOT_REPEATED = "the environment did not repeat itself from the same seed and actions"


class SceneClosedError(EnvError):
    """The user has ended the scene, as by leaving the Editor's Play mode."""


class TeamResult(NamedTuple):
    """How a game went for one team."""

    team: int
    points: float
    """1 for a win, 0.5 for a draw and 0 for a loss."""
    is_rated: bool = True


class MultiAgentStep(NamedTuple):
    """What the copies of a scene that are waiting have to say."""

    arrivals: dict[str, np.ndarray]
    """By behaviour, `[entry]` of `arrival_dtype`. An agent may end and start again in one."""
    restarted: tuple[int, ...] = ()
    """Copies whose earlier episodes will never end."""
    statistics: tuple[Statistic, ...] = ()
    has_crashed: bool = False
    results: tuple[TeamResult, ...] = ()
    """Only in a scene that was opened as a contest."""
    ended_games: tuple[int, ...] = ()
    """The copies whose game came to its end in this step. Empty for Unity, which has no games.

    Such a copy's entries are the final ones of the old game, then the first ones of the next game.
    """


@dataclass(frozen=True)
class BehaviourInfo:
    """One of a scene's behaviours."""

    env_info: EnvInfo
    lanes: int
    """How many of its agents are expected at once, in all copies."""
    placement: str
    inputs: Mapping[str, Any]
    """What the scene says that `network.inputs` would otherwise have to guess."""
    group_size: int = 0
    """Of its largest group so far."""

    @property
    def name(self) -> str:
        return self.env_info.behaviour.name


class MultiAgentEnv(Protocol):
    label: str
    roles: dict[str, BehaviourInfo]
    """By name. One may join at any tick."""
    teams: dict[int, set[str]]
    """Those that have played so far, each with the behaviours that have."""

    def receive(self) -> MultiAgentStep:
        """Wait until some copy asks."""

    def answer(self, actions: Mapping[str, np.ndarray]) -> None:
        """By behaviour, `[continuous + branches]` for each entry of the tick that is not done."""

    def reset(self, seed: int | None = None) -> None:
        """Restart every copy in place of its next step; if it can, with episodes from `seed` on."""

    def set_parameter(self, name: str, sampler: Sampler, seed: int) -> None: ...

    def held_rewards(self) -> dict[int, float]:
        """By agent, the last reward of each that has left and whose final entry is held back."""

    def bookmark(self) -> Callable[[], dict[str, np.ndarray]]:
        """Between a tick and its answer. It is cheap, and its result works out the tensors."""

    def restore(self, tensors: dict[str, np.ndarray], *, replays: bool) -> MultiAgentStep | str:
        """The tick that awaited its answer at a bookmark, or else why episodes restart."""

    def close(self) -> None: ...


@functools.cache
def view_dtype(behaviour: Behaviour) -> np.dtype:
    """What an agent sees: each leaf of the observation, and the mask."""
    leaves = behaviour.observation.leaves.items()
    fields: list[Any] = [(name, leaf.stored_dtype, leaf.shape) for name, leaf in leaves]
    return np.dtype([*fields, (MASK_KEY, bool, (behaviour.mask_size,))], align=True)


@functools.cache
def arrival_dtype(behaviour: Behaviour) -> np.dtype:
    fields: list[Any] = [
        ("seen", view_dtype(behaviour)),
        # `agent` and `group` are unique among all copies. Group 0 is none.
        *[(name, np.int64) for name in ("copy", "agent", "team", "group")],
        # Both pay for the agent's previous action.
        *[(name, np.float64) for name in ("reward", "group_reward")],
        *[(flag, bool) for flag in ("done", "interrupted", "faulty")],
        ("success", np.int8),
        # If `is_wrapped`, then `reward` is the game's own, and its wrappers gave `wrapped_reward`.
        ("is_wrapped", bool),
        ("wrapped_reward", np.float64),
    ]
    return np.dtype(fields, align=True)


def training_reward(arrivals: np.ndarray) -> np.ndarray:
    """The reward that a learner trains on, in the shape of `arrivals`."""
    return np.where(arrivals["is_wrapped"], arrivals["wrapped_reward"], arrivals["reward"])


def blank_faults(arrivals: np.ndarray, behaviour: Behaviour) -> None:
    """Mark the entries that hold NaN or infinity, and zero them, since no network may see one."""
    reals = (name for name, leaf in behaviour.observation.leaves.items() if leaf.is_real)
    columns = [arrivals["reward"], arrivals["group_reward"], *(arrivals["seen"][x] for x in reals)]
    for column in columns:
        is_sane = np.abs(column) < FINITE_LIMIT
        if np.count_nonzero(is_sane) < is_sane.size:
            arrivals["faulty"] |= ~is_sane.reshape(len(arrivals), -1).all(1)
            column[~is_sane] = 0
