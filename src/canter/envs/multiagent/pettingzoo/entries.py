"""Checking the entries of PettingZoo games, and packing them into a scene's arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.core.behaviour import Behaviour
from canter.core.masks import MASK_KEY, as_mask, check_open
from canter.core.records import UNKNOWABLE
from canter.core.spaces import FINITE_LIMIT, as_stored
from canter.envs.host.step_buffer import success_of
from canter.envs.multiagent.base import arrival_dtype, blank_faults
from canter.envs.multiagent.pettingzoo.agent_mapping import AgentSlot
from canter.envs.multiagent.pettingzoo.games import AgentEntry
from canter.envs.multiagent.pettingzoo.meters import RewardPair

Heard = list[tuple[int, AgentSlot, AgentEntry]]
"""Entries, each with the number of its copy and its agent's seat."""


def unique_id(copy: Any, number: Any) -> Any:
    """For an agent's or a group's number, one that no other copy of the game has."""
    return copy * 2**32 + number


def as_arrivals(heard: Heard, behaviour: Behaviour, *, is_metered: bool = False) -> np.ndarray:
    """`[entry]` of `arrival_dtype`. If `is_metered`, a reward may be a `RewardPair`."""
    copies, seats, entries = zip(*heard, strict=True)
    arrivals: Any = np.zeros(len(heard), arrival_dtype(behaviour))
    numbers, _, teams, groups = zip(*seats, strict=True)
    _, observations, rewards, terminated, truncated, infos, _ = zip(*entries, strict=True)
    arrivals["copy"], arrivals["team"] = copies, teams
    arrivals["reward"] = _with_wrapped_rewards(arrivals, rewards) if is_metered else rewards
    arrivals["agent"] = unique_id(arrivals["copy"], numbers)
    if any(groups):
        arrivals["group"] = unique_id(arrivals["copy"], groups) * np.sign(groups)
    has_ended = np.array(terminated, bool)
    arrivals["done"] = is_done = has_ended | np.array(truncated, bool)
    arrivals["interrupted"], arrivals["success"] = is_done & ~has_ended, -1
    if ended := is_done.nonzero()[0].tolist():
        reported = [(success_of(infos[n] or {}), entries[n].is_last) for n in ended]
        arrivals["success"][ended] = [x if x >= 0 or last else UNKNOWABLE for x, last in reported]
    space, seen = behaviour.observation, arrivals["seen"]
    parts = None if space.name in space.leaves else [space.split(x) for x in observations]
    for name, leaf in space.leaves.items():
        seen[name] = as_stored(name, leaf, [x[name] for x in parts] if parts else observations)
    if behaviour.masked:
        seen[MASK_KEY] = _masks([entry.mask for entry in entries], behaviour)
        check_open(seen[MASK_KEY][~is_done], behaviour.codec.branches)
    blank_faults(arrivals, behaviour)
    return arrivals


def _with_wrapped_rewards(arrivals: np.ndarray, rewards: Sequence[Any]) -> np.ndarray:
    """Write the wrapped half of each `RewardPair`, and give the rewards that are scored."""
    own, wrapped = np.array([RewardPair.of(reward) for reward in rewards], np.float64).T
    is_sane = np.abs(wrapped) < FINITE_LIMIT
    arrivals["is_wrapped"], arrivals["wrapped_reward"] = True, np.where(is_sane, wrapped, 0)
    # Only the wrapped reward makes a fault: a wrapper may be there to clip an infinite penalty.
    return np.where(is_sane & (np.abs(own) < FINITE_LIMIT), own, wrapped)


def _masks(masks: Sequence[Any], behaviour: Behaviour) -> Any:
    size = behaviour.mask_size
    if all(isinstance(mask, np.ndarray) and mask.shape == (size,) for mask in masks):
        return masks
    return [np.ones(size, bool) if x is None else as_mask(x, behaviour.codec) for x in masks]
