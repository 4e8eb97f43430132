"""The results of one side's episodes in a scene, and when to give up an episode that never ends."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from canter.collect.episodes import Episodes
from canter.collect.multiagent.agent_table import PATIENCE, AgentTable, AgentTransitions
from canter.envs.multiagent.base import MultiAgentEnv


class Outcome(NamedTuple):
    """One episode's fields of `Episodes`."""

    earned: float
    length: int
    success: int
    faulty: bool
    cut: bool


def as_episodes(outcomes: Iterable[Outcome]) -> Episodes:
    return Episodes(*map(np.array, zip(*outcomes, strict=True)))


def finished(transitions: AgentTransitions, limit: int | None = None) -> dict[int, Outcome]:
    """By number, the episodes that these moves end, break with a NaN, or bring to the `limit`."""
    before, after = transitions.before, transitions.after
    is_over = after["done"] | after["faulty"]
    (places,) = np.nonzero(is_over | (before["length"] >= limit) if limit else is_over)
    return {
        int(before["episode"][n]): Outcome(
            float(before["return"][n] + before["group_return"][n]),
            int(before["length"][n]),
            int(after["success"][n]) if after["done"][n] else -1,
            bool(after["faulty"][n]),
            not is_over[n],
        )
        for n in places
    }


def given_up(agent_table: AgentTable, held: Mapping[int, float]) -> dict[int, Outcome]:
    """By number, every episode in play as it stands. `held` is the scene's `held_rewards`."""
    return {
        int(lane["episode"]): Outcome(
            float(lane["return"] + lane["group_return"]) + held.get(agent, 0),
            int(lane["length"]) + (agent in held),
            -1,
            False,
            True,
        )
        for agent, lane in zip(agent_table.agents, agent_table.playing, strict=True)
    }


def is_past(limit: int, heard: Iterable[AgentTransitions]) -> bool:
    """Whether any of these moves is by an agent that has made `limit` decisions and plays on."""
    return any(((x.before["length"] >= limit) & ~x.after["done"]).any() for x in heard)


def longest_wait(scene: MultiAgentEnv, limit: int, *, for_game: bool) -> int:
    """The ticks to wait for an agent's next decision, or for the end of a whole game."""
    takers = sum(role.lanes for role in scene.behaviours.values()) if for_game else 1
    return max(limit * takers, PATIENCE)
