"""The agents of one behaviour in a scene. Each borrows a lane for an episode."""

import time
from collections import deque
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from canter.collect.acting_policy import HostPolicy
from canter.core.masks import MASK_KEY
from canter.core.tensors import Tensors, as_records, as_tensors
from canter.envs.multiagent.base import entry_dtype, view_dtype
from canter.networks.policy import Policy

PATIENCE = 1000
"""When lanes run out, an agent whose copy has asked so often without it is taken to be gone."""


class AgentTransitions(NamedTuple):
    """Decisions whose results have just arrived. Every field is `[move]`."""

    lanes: np.ndarray
    before: np.ndarray
    """How each lane stood once it had decided. Its totals include this result."""
    after: np.ndarray
    """The arrivals."""

    @property
    def ended(self) -> "AgentTransitions":
        """Those that brought an episode to a proper end."""
        return self.at(self.after["done"] & ~self.after["faulty"])

    def at(self, index: Any) -> "AgentTransitions":
        return AgentTransitions(*(column[index] for column in self))

    @staticmethod
    def joined(parts: Iterable["AgentTransitions"]) -> "AgentTransitions":
        return AgentTransitions(
            *(np.concatenate(x, dtype=x[0].dtype) for x in zip(*parts, strict=True))
        )


def _lane_dtype(policy: Policy) -> np.dtype:
    fields: list[Any] = [
        ("seen", view_dtype(policy.behaviour)),
        ("action", np.float32, (policy.behaviour.codec.width,)),
        ("recalled", np.float32, (policy.memory.recurrent,)),  # as the decision found it
        ("memory", np.float32, (policy.memory.size,)),  # as the decision left it
        *[(flag, bool) for flag in ("first", "faulty")],
        *[
            (name, np.int64)
            for name in ("copy", "team", "group", "came", "heard", "episode", "length")
        ],
        *[(name, np.float64) for name in ("return", "group_return")],
    ]
    return np.dtype(fields, align=True)


class AgentTable:
    """For each tick, `hear` and then `act`."""

    def __init__(self, policy: Policy, lanes: int) -> None:
        self.standing = np.zeros(lanes, _lane_dtype(policy))
        self.episodes = 0
        """How many have begun. Each lane holds the number of its own."""
        self.acting_seconds = 0.0
        self._leaves = tuple(policy.behaviour.observation.leaves)
        self._arrival = entry_dtype(policy.behaviour)
        self._masks: np.ndarray | None = None
        """`bool[asking, choice]`, if the scene gives masks to a policy that stores none."""
        self._lanes: dict[int, int] = {}
        # A lane is lent again as late as can be, so that all of a replay's lanes fill evenly.
        self._free = deque(range(lanes))
        self.asking = np.zeros(0, int)
        self._ticks = 0

    @property
    def playing(self) -> np.ndarray:
        """How the lanes stand that are lent."""
        return self.standing[list(self._lanes.values())]

    @property
    def agents(self) -> list[int]:
        """The id of each agent in `playing`."""
        return list(self._lanes)

    @property
    def silences(self) -> np.ndarray:
        """For each agent in `playing`, the ticks that have brought news only of other agents."""
        return self._ticks - self.standing["heard"][list(self._lanes.values())]

    def in_play(self) -> tuple[np.ndarray, np.ndarray]:
        """`bool[lane]`: which are lent, and which were so before the latest tick already."""
        is_lent = np.zeros(len(self.standing), bool)
        is_lent[list(self._lanes.values())] = True
        return is_lent, is_lent & (self.standing["came"] < self._ticks)

    def hear(self, arrivals: np.ndarray) -> AgentTransitions:
        """Ends come first, as an agent may start again at once. An end out of turn is ignored."""
        self._ticks += 1
        arrivals = self._fitted(arrivals)
        is_done, agents = arrivals["done"], arrivals["agent"].tolist()
        lanes, has_ends = np.empty(len(agents), int), is_done.any()
        if has_ends:
            lanes[is_done] = [self._lanes.pop(x, -1) for x in arrivals["agent"][is_done].tolist()]
            agents = arrivals["agent"][~is_done].tolist()
        lanes[~is_done] = [self._lanes.get(agent, -1) for agent in agents]
        is_known = lanes >= 0
        is_routine = not has_ends and is_known.all()
        transitions = self._close(
            *((lanes, arrivals) if is_routine else (lanes[is_known], arrivals[is_known]))
        )
        if not is_routine:
            self._free.extend(lanes[is_known & is_done].tolist())
            lanes, arrivals = lanes[~is_done], arrivals[~is_done]
            self._admit(lanes, arrivals)
        self._open(lanes, arrivals)
        return transitions

    def act(self, choose: HostPolicy, key: np.ndarray) -> np.ndarray:
        """`[agent, continuous + branches]` for those that asked, in their order."""
        began, standing, lanes = time.perf_counter(), self.standing, self.asking
        width, kept = standing["action"].shape[1], standing["recalled"].shape[1]
        if not len(lanes):
            return np.zeros((0, width), np.float32)
        # A power of two, so that only a few sizes are ever compiled.
        padded = lanes.take(np.arange(1 << (len(lanes) - 1).bit_length()), mode="clip")
        seen, memory = standing["seen"], standing["memory"][padded]
        observation = {name: seen[name][padded] for name in self._leaves}
        masks = seen[MASK_KEY][padded]
        if self._masks is not None:
            masks = self._masks.take(np.arange(len(padded)), axis=0, mode="clip")
        chosen = choose(observation, masks, memory, key)[: len(lanes)]
        standing["action"][lanes] = chosen[:, :width]
        if memory.size:
            standing["recalled"][lanes] = memory[: len(lanes), :kept]
            standing["memory"][lanes] = chosen[:, width:]
        self.acting_seconds += time.perf_counter() - began
        return chosen[:, :width]

    def forget(self, copies: Collection[int] | None) -> None:
        """Drop the unfinished episodes of these copies, or with None of all."""
        own = self.standing["copy"]
        self._evict(np.isin(own, own if copies is None else list(copies)))

    def snapshot(self) -> Tensors:
        return as_tensors(self.standing.copy(), "standing.") | {
            "lent": np.array(list(self._lanes.items()), np.int64).reshape(-1, 2),
            "free": np.array(self._free, np.int64),
            "counts": np.array([self._ticks, self.episodes]),
        }

    def restore(self, tensors: Tensors) -> None:
        self.standing = as_records(tensors, "standing.", self.standing.dtype)
        self._lanes, self._free = dict(tensors["lent"].tolist()), deque(tensors["free"].tolist())
        self._ticks, self.episodes = tensors["counts"].tolist()

    def recognises(self, arrivals: np.ndarray) -> bool:
        """In place of `hear` after a `restore`: whether these are asking as they were then."""
        arrivals = self._fitted(arrivals)
        self.asking = np.array([self._lanes.get(x, -1) for x in arrivals["agent"].tolist()], int)
        return bool(
            (self.asking >= 0).all()
            and (self.standing["seen"][self.asking] == arrivals["seen"]).all()
        )

    def _fitted(self, arrivals: np.ndarray) -> np.ndarray:
        """Convert arrivals to the record layout of the policy's behaviour.

        The layouts differ if the scene gives masks and the policy was made without, or the other
        way round. The scene's masks are then kept in `_masks`, so that `act` still obeys them.
        """
        self._masks = None
        if arrivals.dtype == self._arrival:
            return arrivals
        own: Any = np.zeros(len(arrivals), self._arrival)
        for name in set(own.dtype.names) - {"seen"}:
            own[name] = arrivals[name]
        seen, given = own["seen"], arrivals["seen"]
        for name in set(self._leaves).intersection(given.dtype.names or ()):
            # A leaf that only the critic reads may differ in a scene that is only played.
            if seen[name].shape == given[name].shape:
                seen[name] = given[name]
        masks = given[MASK_KEY]
        seen[MASK_KEY] = masks if masks.shape == seen[MASK_KEY].shape else True
        self._masks = masks[~arrivals["done"]] if masks.size else None
        return own

    def _close(self, lanes: np.ndarray, arrivals: np.ndarray) -> AgentTransitions:
        standing = self.standing
        standing["return"][lanes] += arrivals["reward"]
        standing["group_return"][lanes] += arrivals["group_reward"]
        standing["length"][lanes] += 1
        standing["heard"][lanes] = self._ticks
        transitions = AgentTransitions(lanes, standing[lanes], arrivals)
        # The agent goes on after a fault, but for Canter a new episode begins there.
        is_broken = arrivals["faulty"] | transitions.before["faulty"]
        standing["first"][lanes] = is_broken
        if is_broken.any():
            standing["memory"][lanes[is_broken]] = 0
        return transitions

    def _admit(self, lanes: np.ndarray, arrivals: np.ndarray) -> None:
        """Lend a lane to each agent that has none, and write it into `lanes`."""
        (new,) = np.nonzero(lanes < 0)
        if len(new) > len(self._free):
            copies = self.standing["copy"].max() + 1
            self._evict(self.standing["heard"] < self._ticks - PATIENCE * copies)
        while len(new) > len(self._free):
            self._free.extend(range(len(self.standing), 2 * len(self.standing)))
            self.standing = np.concatenate([self.standing, np.zeros_like(self.standing)])
        for index, agent in zip(new.tolist(), arrivals["agent"][new].tolist(), strict=True):
            if agent not in self._lanes:
                self._lanes[agent] = self._free.popleft()
            lanes[index] = self._lanes[agent]
        fresh: Any = np.zeros(len(new), self.standing.dtype)
        fresh["first"], fresh["came"], fresh["heard"] = True, self._ticks, self._ticks
        fresh["episode"] = self.episodes + np.arange(len(new))
        for name in ("copy", "team"):
            fresh[name] = arrivals[name][new]
        self.standing[lanes[new]] = fresh
        self.episodes += len(new)

    def _open(self, lanes: np.ndarray, arrivals: np.ndarray) -> None:
        for name in ("seen", "faulty", "group"):
            self.standing[name][lanes] = arrivals[name]
        self.asking = lanes

    def _evict(self, is_gone: np.ndarray) -> None:
        gone = [agent for agent, lane in self._lanes.items() if is_gone[lane]]
        self._free.extend(self._lanes.pop(agent) for agent in gone)
