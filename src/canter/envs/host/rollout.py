"""The loop of acting and stepping. It needs no JAX, so a worker process can run it too."""

import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from canter.core.masks import MASK_KEY
from canter.core.structured import opaque
from canter.envs.final_info import as_columns
from canter.envs.host.base import HostEnvs


class Chooser(Protocol):
    """A policy that is called with NumPy arrays. `HostPolicy` explains the arguments.

    One that has a memory also needs that class's `with_memory_on_device`.
    """

    @property
    def holds_noise(self) -> bool: ...

    def __call__(
        self,
        observation: Mapping[str, np.ndarray],
        mask: np.ndarray,
        memory: np.ndarray,
        key: np.ndarray | None,
    ) -> np.ndarray: ...


def noise_positions(episodes: np.ndarray, ages: np.ndarray) -> np.ndarray:
    """Each lane's episode number and age, `uint32[lane, 2]`, from which held noise follows."""
    return np.array([episodes, ages], np.uint32).T


class HostRollout:
    """Steps host environments with a policy, and keeps the ticks of the current block.

    Training calls `play` for each block. Evaluation calls `begin_block`, and then `tick` until the
    block is full or its episodes have ended.
    """

    history: np.ndarray
    """`[tick + 1, lane]`: the step buffer's records before the block, and after each tick."""
    memories: np.ndarray
    """`[2, tick, lane, recurrent]`: the LSTM's state before and after each decision."""
    ticks: int
    """How many ticks the block holds so far."""

    def __init__(
        self,
        envs: HostEnvs,
        policy: Chooser,
        memory: np.ndarray,
        recurrent: int = 0,
        *,
        obeys_late_masks: bool = False,
    ) -> None:
        """`memory` is the policy's, `[lane, size]`, and its first `recurrent` values are an LSTM's.

        A *late mask* is an action mask from an environment that declared none. With
        `obeys_late_masks`, the policy chooses only actions that such a mask allows. Training cannot
        do that, because its losses would not know the masks.
        """
        records, self.env_info = envs.records, envs.env_info
        self._memory: Any = memory  # After a tick it is on the policy's device.
        self._has_memory, self._state = memory.size > 0, memory[:, :recurrent]
        self._is_new = np.zeros(len(records), bool)
        self.acting_seconds = 0.0
        self._envs, self._recurrent = envs, recurrent
        self._policy: Any = policy
        # Looking a field up costs more than reading it, so each view is made once.
        leaves = envs.env_info.behaviour.observation.leaves
        self._observation = {name: records["current"][name] for name in leaves}
        self._mask, self._bytes = records["current"][MASK_KEY], opaque(records)
        self._action, self._age, self._episode = (records[x] for x in ("action", "age", "episode"))
        self._has_late_mask = records["has_late_mask"] if obeys_late_masks else None

    @property
    def memory(self) -> np.ndarray:
        """The policy's memory for the next decision, `[lane, size]`. Zero at an episode's start."""
        memory = np.array(self._memory)
        memory[self._is_new] = 0
        return memory

    def play(
        self,
        keys: np.ndarray,
        episode_starts: np.ndarray | None,
        after_tick: Callable[[], None] = lambda: None,
    ) -> None:
        """Play a new block, with `keys[tick]` and a curriculum's `episode_starts[tick, lane]`."""
        self.begin_block(len(keys))
        for tick, key in enumerate(keys):
            if episode_starts is not None:
                self._envs.records["episode_start"] = episode_starts[tick]
            self.tick(key)
            after_tick()

    def take_final_info(self) -> dict[str, np.ndarray]:
        """The block's `Steps.final_info`. Call this once, when the block is complete."""
        ends = self.history["last"][1 : self.ticks + 1]
        if not np.count_nonzero(ends):
            return {}
        episodes, infos = self.history["episode"][: self.ticks], self._envs.take_final_infos()
        return as_columns(ends, (infos.get(x, {}) for x in episodes[ends].tolist()))

    def begin_block(self, ticks: int) -> None:
        """Make room for a new block of at most `ticks` ticks."""
        records, self.ticks = self._envs.records, 0
        self.history = np.empty((ticks + 1, len(records)), records.dtype)
        self._history_bytes = opaque(self.history)
        self._history_bytes[0] = self._bytes
        self.memories = np.empty((2, ticks, len(records), self._recurrent), np.float32)

    def tick(self, key: np.ndarray) -> None:
        """Choose an action in every lane and step the environments. `HostPolicy` explains `key`."""
        began, masks, has_late = time.perf_counter(), self._mask, self._has_late_mask
        if has_late is not None and np.count_nonzero(has_late):
            masks = self._envs.records["late_mask"] | ~has_late[:, None]
        if self._policy.holds_noise:
            key = noise_positions(self._episode, self._age)
        if self._has_memory:
            arguments = self._observation, masks, self._memory, self._is_new, key
            chosen, self._memory = self._policy.with_memory_on_device(*arguments)
        else:
            chosen = self._policy(self._observation, masks, self._memory, key)
        width = self._action.shape[1]
        self._action[:] = chosen[:, :width]
        self.acting_seconds += time.perf_counter() - began
        self._envs.step()
        if self._has_memory:
            self._is_new, state = self._age == 0, chosen[:, width:]
            self.memories[0, self.ticks], self.memories[1, self.ticks] = self._state, state
            self._state = np.where(self._is_new[:, None], 0, state)
        self.ticks += 1
        self._history_bytes[self.ticks] = self._bytes
