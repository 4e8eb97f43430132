"""One agent's result from a PettingZoo reset or step, and packing such entries into records."""

from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from canter.core.behaviour import Behaviour
from canter.core.masks import MASK_KEY, as_mask, check_open
from canter.core.observations import as_stored
from canter.core.spaces import FINITE_LIMIT
from canter.envs.final_info import floats_in
from canter.envs.host.step_buffer import success_of
from canter.envs.masks.readers import METHOD, mask_in
from canter.envs.multiagent.base import UNKNOWABLE, blank_faults, entry_dtype, unique_id
from canter.envs.multiagent.pettingzoo.agent_mapping import AgentSlot
from canter.envs.multiagent.pettingzoo.meters import Reward, RewardPair

_MASK_KEYS = (MASK_KEY, METHOD)
_INFO_KEYS = frozenset([*_MASK_KEYS, "is_success", "success"])
FINAL_NUMBERS = "canter.numbers"
_NUMBERS = (int, float, np.generic)


class AgentEntry(NamedTuple):
    """One agent's observation, reward and done flags after a reset or a step.

    It shares no array with the game.
    """

    agent: Hashable
    observation: object
    """None in an entry that only carries a reward for an agent that is not in the game."""
    reward: Reward
    """All that the agent has earned since its last entry, on any agent's turn."""
    terminated: bool
    truncated: bool
    info: dict[str, object] | None
    """Only the success flag and the mask. A mask that `find_masks` read is under `METHOD`.

    A final entry also has the numbers in the game's `info`, under `FINAL_NUMBERS`.
    """
    is_last: bool = False
    """Whether the game is over for all agents."""

    @property
    def mask(self) -> object:
        """The action mask in the observation, or else in the info. None if neither has one."""
        if isinstance(self.observation, dict) and MASK_KEY in self.observation:
            return self.observation[MASK_KEY]
        return mask_in(self.info, _MASK_KEYS) if self.info else None


PlacedEntry: TypeAlias = tuple[int, AgentSlot, AgentEntry]
"""`(copy, slot, entry)`: an entry, with the index of its game copy and its agent's slot."""


def new_entry(
    agent: Hashable,
    observation: object,
    reward: Reward,
    terminated: bool,
    truncated: bool,
    info: Mapping[str, object] | None,
) -> AgentEntry:
    """An entry with copies of the values, since the game may reuse its arrays at the next call."""
    kept = None
    if info and not _INFO_KEYS.isdisjoint(info):
        kept = {key: copied(info[key]) for key in _INFO_KEYS if key in info}
    if info and (terminated or truncated):
        kept = (kept or {}) | {FINAL_NUMBERS: floats_in(info)}
    seen = observation.copy() if type(observation) is np.ndarray else copied(observation)
    reward = reward.copy() if isinstance(reward, np.ndarray) else reward
    # Twice as quick as the constructor, which counts in a game whose step takes microseconds.
    return tuple.__new__(AgentEntry, (agent, seen, reward, terminated, truncated, kept, False))


def final_infos(placed: Sequence[PlacedEntry]) -> dict[int, Any]:
    """The `MultiAgentStep.final_infos` of these entries."""
    return {
        unique_id(copy, slot.number): (entry.info or {}).get(FINAL_NUMBERS, {})
        for copy, slot, entry in placed
        if entry.terminated or entry.truncated
    }


def late_reward(agent: Hashable, reward: Reward) -> AgentEntry:
    """Return an entry with no observation, for a reward to an agent that is not in the game."""
    return new_entry(agent, None, reward, True, False, None)


def copied(value: object) -> object:
    """A copy of nested arrays, several times quicker than `deepcopy`. Other objects are shared."""
    if type(value) is dict:
        return {k: x.copy() if type(x) is np.ndarray else copied(x) for k, x in value.items()}
    if isinstance(value, _NUMBERS):
        return value
    if type(value) is np.ndarray:
        return value.copy()
    if isinstance(value, Mapping):
        return copied(dict(value))
    if isinstance(value, list | tuple | deque):
        return [copied(part) for part in value]
    return np.asarray(value).copy() if hasattr(value, "__array__") else value


def as_records(
    placed: Sequence[PlacedEntry], behaviour: Behaviour, *, is_metered: bool
) -> np.ndarray:
    """Pack one behaviour's entries into an `[entry]` array of `entry_dtype`.

    If `is_metered` is true, a reward may be a `RewardPair`. Raises a `ValueError` or a `TypeError`
    for an observation or a mask that does not fit the behaviour.
    """
    copies, slots, entries = zip(*placed, strict=True)
    records: np.ndarray = np.zeros(len(placed), entry_dtype(behaviour))
    numbers, _, teams, groups = zip(*slots, strict=True)
    _, observations, rewards, terminated, truncated, infos, _ = zip(*entries, strict=True)
    records["copy"], records["team"] = copies, teams
    records["reward"] = _with_wrapped_rewards(records, rewards) if is_metered else rewards
    records["agent"] = unique_id(records["copy"], np.array(numbers))
    if any(groups):
        records["group"] = unique_id(records["copy"], np.array(groups)) * np.sign(groups)
    is_terminal = np.array(terminated, bool)
    records["done"] = is_done = is_terminal | np.array(truncated, bool)
    records["interrupted"], records["success"] = is_done & ~is_terminal, -1
    if ended := is_done.nonzero()[0].tolist():
        reported = [(success_of(infos[n] or {}), entries[n].is_last) for n in ended]
        records["success"][ended] = [x if x >= 0 or last else UNKNOWABLE for x, last in reported]
    space, seen = behaviour.observation, records["seen"]
    parts = None if space.name in space.leaves else [space.split(x) for x in observations]
    for name, leaf in space.leaves.items():
        seen[name] = as_stored(name, leaf, [x[name] for x in parts] if parts else observations)
    if behaviour.masked:
        seen[MASK_KEY] = _flat_masks([entry.mask for entry in entries], behaviour)
        check_open(seen[MASK_KEY][~is_done], behaviour.codec.branches)
    blank_faults(records, behaviour)
    return records


def _with_wrapped_rewards(records: np.ndarray, rewards: Sequence[Reward]) -> np.ndarray:
    """Write the rewards after wrappers into `records`, and return the game's own rewards.

    Where either reward is not finite, the wrapped reward is returned instead.
    """
    own, wrapped = np.array([RewardPair.of(reward) for reward in rewards], np.float64).T
    is_finite = np.abs(wrapped) < FINITE_LIMIT
    records["is_wrapped"], records["wrapped_reward"] = True, np.where(is_finite, wrapped, 0)
    # Only the wrapped reward makes a fault: a wrapper may be there to clip an infinite penalty.
    return np.where(is_finite & (np.abs(own) < FINITE_LIMIT), own, wrapped)


def _flat_masks(masks: Sequence[object], behaviour: Behaviour) -> Sequence[object]:
    """Each mask as a flat array. An agent without a mask may take every action."""
    size = behaviour.mask_size
    if all(isinstance(mask, np.ndarray) and mask.shape == (size,) for mask in masks):
        return masks
    return [np.ones(size, bool) if x is None else as_mask(x, behaviour.codec) for x in masks]
