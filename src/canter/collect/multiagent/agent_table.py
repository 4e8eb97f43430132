"""Giving each agent of a scene a lane, and pairing its decisions with their results."""

import time
from collections import deque
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from canter.collect.acting_policy import HostPolicy
from canter.core import structured
from canter.core.masks import MASK_KEY
from canter.core.tensors import Tensors, as_records, as_tensors
from canter.envs.host.rollout import noise_positions
from canter.envs.multiagent.base import entry_dtype
from canter.networks.policy import Policy

PATIENCE = 1000
"""When lanes run out, an agent loses its lane after this many ticks without an entry.

The number is multiplied by the number of copies of the scene.
"""


class AgentTransitions(NamedTuple):
    """Decisions of some agents, each with its result. Every field is `[transition]`."""

    lanes: np.ndarray
    before: np.ndarray
    """The lane's record in the `AgentTable`, with the observation and the action of the decision.

    The record's return and length already include this transition.
    """
    after: np.ndarray
    """The scene's entry, of `entry_dtype`, with the reward and the next observation."""

    @property
    def faulty(self) -> np.ndarray:
        """Whether each transition starts from a NaN or an infinity, or leads to one."""
        return self.before["faulty"] | self.after["faulty"]

    @property
    def last(self) -> np.ndarray:
        """Whether each transition ends its episode without a fault."""
        return self.after["done"] & ~self.faulty

    @property
    def ended(self) -> "AgentTransitions":
        """The transitions that end an episode without a fault.

        Their `before` records hold the return and the length of the whole episode.
        """
        return self.at(self.last)

    def at(self, index: np.ndarray | list[int]) -> "AgentTransitions":
        return AgentTransitions(*(column[index] for column in self))

    @staticmethod
    def joined(parts: Iterable["AgentTransitions"]) -> "AgentTransitions":
        return AgentTransitions(*map(structured.joined, zip(*parts, strict=True)))


def _record_dtype(policy: Policy) -> np.dtype:
    """The layout of one lane. The field names are tensor names in checkpoints."""
    fields = [
        ("seen", policy.behaviour.view_dtype),  # the latest observation and mask
        ("action", np.float32, (policy.behaviour.codec.width,)),
        ("recalled", np.float32, (policy.memory.recurrent,)),  # the memory before the decision
        ("memory", np.float32, (policy.memory.size,)),  # the memory after the decision
        *[(flag, bool) for flag in ("first", "faulty")],  # both about `seen`
        *[(name, np.int64) for name in ("copy", "team", "group")],
        *[(name, np.int64) for name in ("came", "heard")],  # the agent's first and latest tick
        *[(name, np.int64) for name in ("episode", "length")],
        *[(name, np.float64) for name in ("return", "group_return")],
    ]
    return np.dtype(fields, align=True)


class AgentTable:
    """The agents that follow one policy. Each holds a lane from its first entry to its last.

    At each tick, call `receive` with the scene's entries, and then `act`.
    """

    def __init__(self, policy: Policy, lanes: int) -> None:
        """`lanes` is the initial number of lanes. It doubles whenever the agents outnumber it."""
        self.records = np.zeros(lanes, _record_dtype(policy))
        """`[lane]`: each agent's latest observation, action and memory, and its totals."""
        self.lanes: dict[int, int] = {}
        """By agent id, the lane of each agent that is in the scene."""
        self.asking = np.zeros(0, int)
        """The lanes of the agents that await an action, in the order of their entries."""
        self.episode_count = 0
        """How many episodes have begun. They are numbered in that order."""
        self.acting_seconds = 0.0
        self._leaves = tuple(policy.behaviour.observation.leaves)
        self._entry_dtype = entry_dtype(policy.behaviour)
        self._masks: np.ndarray | None = None
        """The scene's action masks, `bool[agent, choice]`, for the agents in `asking`.

        None unless the scene's entries have masks and a layout that differs from the policy's.
        """
        # A freed lane is reused as late as possible, so that all of a replay's lanes fill evenly.
        self._free = deque(range(lanes))
        self._ticks = 0

    @property
    def silent_ticks(self) -> np.ndarray:
        """`[lane]`: how many calls of `receive` have passed since the agent's latest entry."""
        return self._ticks - self.records["heard"]

    def occupancy(self) -> tuple[np.ndarray, np.ndarray]:
        """Return two `bool[lane]`: lanes with an agent, and lanes with one from an earlier tick."""
        is_occupied = np.zeros(len(self.records), bool)
        is_occupied[list(self.lanes.values())] = True
        return is_occupied, is_occupied & (self.records["came"] < self._ticks)

    def receive(self, entries: np.ndarray) -> AgentTransitions:
        """Record one tick's entries, and return the transitions that they complete.

        New agents get a lane, and finished agents free theirs. `asking` becomes the lanes of the
        agents that need an action.

        Final entries are handled first, because an agent may end and start again in one tick. The
        final entry of an agent that has no lane is ignored.
        """
        self._ticks += 1
        entries = self._converted(entries)
        is_done, agents = entries["done"], entries["agent"].tolist()
        lanes, has_ends = np.empty(len(agents), int), is_done.any()
        if has_ends:
            lanes[is_done] = [self.lanes.pop(x, -1) for x in entries["agent"][is_done].tolist()]
            agents = entries["agent"][~is_done].tolist()
        lanes[~is_done] = [self.lanes.get(agent, -1) for agent in agents]
        is_known = lanes >= 0
        if not has_ends and is_known.all():
            transitions = self._complete(lanes, entries)
        else:
            transitions = self._complete(lanes[is_known], entries[is_known])
            self._free.extend(lanes[is_known & is_done].tolist())
            lanes, entries = lanes[~is_done], entries[~is_done]
            self._admit(lanes, entries)
        for name in ("seen", "faulty", "group"):
            self.records[name][lanes] = entries[name]
        self.asking = lanes
        return transitions

    def act(self, policy: HostPolicy, key: np.ndarray) -> np.ndarray:
        """Choose, record and return actions `[agent, continuous + branches]` for `asking` lanes."""
        began, records, lanes = time.perf_counter(), self.records, self.asking
        width, recurrent = records["action"].shape[1], records["recalled"].shape[1]
        if not len(lanes):
            return np.zeros((0, width), np.float32)
        padded = lanes
        if not policy.native:  # A power of two, so that only a few sizes are ever compiled.
            padded = lanes.take(np.arange(1 << (len(lanes) - 1).bit_length()), mode="clip")
        seen, memory = records["seen"], records["memory"][padded]
        observation = {name: seen[name][padded] for name in self._leaves}
        masks = seen[MASK_KEY][padded]
        if self._masks is not None:
            masks = self._masks.take(np.arange(len(padded)), axis=0, mode="clip")
        if policy.holds_noise:
            key = noise_positions(records["episode"][padded], records["length"][padded])
        chosen = policy(observation, masks, memory, key)[: len(lanes)]
        records["action"][lanes] = chosen[:, :width]
        if memory.size:
            records["recalled"][lanes] = memory[: len(lanes), :recurrent]
            records["memory"][lanes] = chosen[:, width:]
        self.acting_seconds += time.perf_counter() - began
        return chosen[:, :width]

    def forget(self, copies: Collection[int] | None) -> None:
        """Drop the unfinished episodes in these copies of the scene, or with None in all."""
        own = self.records["copy"]
        self._evict(np.isin(own, own if copies is None else list(copies)))

    def state(self) -> Tensors:
        return as_tensors(self.records.copy(), "standing.") | {
            "lent": np.array(list(self.lanes.items()), np.int64).reshape(-1, 2),
            "free": np.array(self._free, np.int64),
            "counts": np.array([self._ticks, self.episode_count]),
        }

    def restore(self, tensors: Tensors) -> None:
        self.records = as_records(tensors, "standing.", self.records.dtype)
        self.lanes, self._free = dict(tensors["lent"].tolist()), deque(tensors["free"].tolist())
        self._ticks, self.episode_count = tensors["counts"].tolist()

    def resume(self, entries: np.ndarray) -> bool:
        """Set `asking` from the replayed scene's entries. After `restore`, this replaces `receive`.

        Returns whether those agents have the same observations as when the state was saved.
        """
        entries = self._converted(entries)
        self.asking = np.array([self.lanes.get(x, -1) for x in entries["agent"].tolist()], int)
        is_known = (self.asking >= 0).all()
        return bool(is_known and (self.records["seen"][self.asking] == entries["seen"]).all())

    def _converted(self, entries: np.ndarray) -> np.ndarray:
        """Convert entries to the record layout of the policy's behaviour.

        The layouts differ if the scene gives masks and the policy was made without, or the other
        way round. The scene's masks are then kept in `_masks`, so that `act` still obeys them.
        """
        self._masks = None
        if entries.dtype == self._entry_dtype:
            return entries
        converted: np.ndarray = np.zeros(len(entries), self._entry_dtype)
        for name in set(converted.dtype.names or ()) - {"seen"}:
            converted[name] = entries[name]
        seen, given = converted["seen"], entries["seen"]
        for name in set(self._leaves).intersection(given.dtype.names or ()):
            # A leaf that only the critic reads may differ in a scene that is only played.
            if seen[name].shape == given[name].shape:
                seen[name] = given[name]
        masks = given[MASK_KEY]
        seen[MASK_KEY] = masks if masks.shape == seen[MASK_KEY].shape else True
        self._masks = masks[~entries["done"]] if masks.size else None
        return converted

    def _complete(self, lanes: np.ndarray, entries: np.ndarray) -> AgentTransitions:
        records = self.records
        records["return"][lanes] += entries["reward"]
        records["group_return"][lanes] += entries["group_reward"]
        records["length"][lanes] += 1
        records["heard"][lanes] = self._ticks
        transitions = AgentTransitions(lanes, records.take(lanes), entries)
        # The agent goes on after a fault, but for Canter a new episode begins there. The totals
        # restart with `first`, which is the flag at which an `EpisodeTracker` restarts its own.
        records["first"][lanes] = is_faulty = transitions.faulty
        if is_faulty.any():
            for name in ("memory", "return", "group_return", "length"):
                records[name][lanes[is_faulty]] = 0
        return transitions

    def _admit(self, lanes: np.ndarray, entries: np.ndarray) -> None:
        """Assign a free lane to each new agent, and start its record.

        A new agent is marked by a negative value in `lanes`, which is overwritten in place.
        """
        (new,) = np.nonzero(lanes < 0)
        if len(new) > len(self._free):
            copies = self.records["copy"].max() + 1
            self._evict(self.silent_ticks > PATIENCE * copies)
        while len(new) > len(self._free):
            self._free.extend(range(len(self.records), 2 * len(self.records)))
            self.records = np.concatenate([self.records, np.zeros_like(self.records)])
        for index, agent in zip(new.tolist(), entries["agent"][new].tolist(), strict=True):
            if agent not in self.lanes:
                self.lanes[agent] = self._free.popleft()
            lanes[index] = self.lanes[agent]
        fresh: np.ndarray = np.zeros(len(new), self.records.dtype)
        fresh["first"], fresh["came"], fresh["heard"] = True, self._ticks, self._ticks
        fresh["episode"] = self.episode_count + np.arange(len(new))
        for name in ("copy", "team"):
            fresh[name] = entries[name][new]
        self.records[lanes[new]] = fresh
        self.episode_count += len(new)

    def _evict(self, is_gone: np.ndarray) -> None:
        gone = [agent for agent, lane in self.lanes.items() if is_gone[lane]]
        self._free.extend(self.lanes.pop(agent) for agent in gone)
