"""The step buffer: one record per lane, in which host environments and a collector exchange a step.

It is a single structured array, so that workers can share it in place and a collector can log a
whole tick with one copy. `info` dicts and autoreset modes never get past it.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from canter.core.errors import EnvError
from canter.core.masks import MASK_KEY, as_mask, check_open, chosen_flags, most_preferred
from canter.core.observations import as_stored
from canter.core.spaces import FINITE_LIMIT
from canter.envs.aliases import Info, SpaceValue
from canter.envs.env_info import EnvInfo
from canter.envs.final_info import Numbers

log = logging.getLogger(__name__)

Lanes = slice | np.ndarray
Columns = Mapping[str, SpaceValue]
"""For each observation leaf, its values in several lanes, and any masks under `MASK_KEY`.

A lane whose mask is None may take every action.
"""
_Numbers = Sequence[object] | np.ndarray
"""One value per lane, which should be a number but has not been checked yet."""

ALL = slice(None)


def step_buffer_dtype(env_info: EnvInfo) -> np.dtype:
    """The type of one lane's record."""
    behaviour = env_info.behaviour
    fields: list[Any] = [
        # Written by the collector.
        ("action", np.float32, (behaviour.codec.width,)),  # continuous, then discrete
        ("idle", bool),  # this lane may be left alone for this tick
        ("episode_start", np.float64, (env_info.start_size,)),  # for the lane's next episode
        # What the last tick did; `Steps` explains each.
        ("outcome", behaviour.view_dtype),
        ("reward", np.float64),
        ("own_reward", np.float64),
        *[(flag, bool) for flag in ("decided", "faulty", "last", "terminal")],
        ("success", np.int8),
        ("ended_by", np.int8),  # the value of an `EndedBy`, where `last` is set
        ("info", [(name, np.float32, entry.shape) for name, entry in env_info.info.items()]),
        # Where the lane stands now: at the outcome, or at the start of its next episode.
        ("current", behaviour.view_dtype),
        # A mask that the environment returned although its behaviour was built without masks.
        ("has_late_mask", bool),
        ("late_mask", bool, (sum(behaviour.codec.branches) - behaviour.mask_size,)),
        ("age", np.int64),  # decisions so far in this episode
        ("episode", np.int64),  # a number that is unique among all lanes
    ]
    return np.dtype(fields, align=True)


class StepBuffer:
    """Reads actions from some lanes' `records`, and checks and writes the environments' results.

    `first_lane` is the number of the first of these lanes, for error messages.
    """

    def __init__(self, records: np.ndarray, env_info: EnvInfo, first_lane: int = 0) -> None:
        self.records = records
        self.behaviour = behaviour = env_info.behaviour
        self._label, self._first_lane = env_info.label, first_lane
        self._info = {name: records["info"][name] for name in env_info.info}
        self._odd_info: set[str] = set()
        self.episode_start = records["episode_start"]
        self._leaves = behaviour.observation.leaves
        names = [*self._leaves, *([MASK_KEY] if behaviour.masked else [])]
        # Looking a field up costs more than writing to it, so each view is made once.
        self._outcome = {name: records["outcome"][name] for name in names}
        self._current = {name: records["current"][name] for name in names}
        self._floats = [name for name, leaf in self._leaves.items() if leaf.is_real]
        self.idle, self.reward = records["idle"], records["reward"]
        self._own_reward = records["own_reward"]
        self._late_masks: dict[int, np.ndarray] = {}
        self._has_late_mask, self._late_mask = records["has_late_mask"], records["late_mask"]
        self.decided, self.faulty = records["decided"], records["faulty"]
        self.last, self.terminal = records["last"], records["terminal"]
        self.success, self.ended_by = records["success"], records["ended_by"]
        self.age = records["age"]
        self.episode = records["episode"]
        self._final_infos: dict[int, Numbers] = {}
        split = behaviour.codec.continuous
        self._continuous, self._discrete = np.split(records["action"], [split], axis=1)

    @classmethod
    def allocate(cls, env_info: EnvInfo, lanes: int) -> Self:
        """A buffer with new, zeroed records."""
        return cls(np.zeros(lanes, step_buffer_dtype(env_info)), env_info)

    def actions(self) -> dict[str, np.ndarray]:
        """Every lane's action in the environment's units, by leaf."""
        discrete = self._discrete
        if self._late_masks:
            discrete, branches = discrete.copy(), self.behaviour.codec.branches
            for lane, mask in self._late_masks.items():
                is_allowed = chosen_flags(mask, discrete[lane].astype(int), branches)
                discrete[lane, ~is_allowed] = most_preferred(mask, branches)[~is_allowed]
        return self.behaviour.codec.decode(self._continuous, discrete)

    def note_late_mask(self, lane: int, mask: SpaceValue) -> None:
        """Record the current mask, or None, of an environment that was thought to have no masks.

        The learner has no room for the mask. So `actions` replaces a forbidden choice by the first
        allowed one, which a policy in training experiences as a rule of the environment.
        """
        self._has_late_mask[lane] = mask is not None
        if mask is None:
            self._late_masks.pop(lane, None)
            return
        try:
            self._late_mask[lane] = self._late_masks[lane] = as_mask(mask, self.behaviour.codec)
        except ValueError as error:
            raise self.failure(lane, error) from None

    def write_masks(self, lanes: np.ndarray, masks: Sequence[SpaceValue]) -> None:
        """Replace the action masks that apply to the next action of each of `lanes`."""
        self._write({MASK_KEY: self._current[MASK_KEY]}, lanes, {MASK_KEY: masks})

    def choose(self, continuous: ArrayLike = 0, preferences: np.ndarray | int = 1) -> None:
        """Write an action for every lane without a policy, as trials and random walks need.

        `continuous` is the continuous part. Each branch takes the allowed choice with the highest
        `preferences[lane, choice]`, which must be positive. The defaults are zeros and the first
        allowed choice.
        """
        self._continuous[:] = continuous
        if branches := self.behaviour.codec.branches:
            allowed = self._current.get(MASK_KEY, np.ones(sum(branches)))
            self._discrete[:] = most_preferred(preferences * allowed, branches)

    def has_choice(self) -> bool:
        """Whether every lane's mask allows some choice in each branch."""
        masks = [*self._late_masks.values(), *self._current.get(MASK_KEY, ())]
        try:
            if masks:
                check_open(np.array(masks), self.behaviour.codec.branches)
        except ValueError:
            return False
        return True

    def write_info(self, lane: int, info: Info) -> None:
        """Store the values of one lane's `info` for the keys that `EnvInfo.info` lists.

        A missing value is stored as zero. So is a value that does not fit, with one warning per
        key.
        """
        for name, column in self._info.items():
            try:
                column[lane] = info.get(name, 0)
            except (ValueError, TypeError):
                # Not an error, since the reward may not depend on this key.
                column[lane] = 0
                if name not in self._odd_info:
                    self._odd_info.add(name)
                    log.warning(
                        f"{self._label}: info[{name!r}] is {info[name]!r:.60}, not numbers of "
                        f"shape {column.shape[1:]} as before. compute_reward is given zeros for it."
                    )

    def write_final_info(self, lane: int, numbers: Numbers) -> None:
        """Keep the numbers in the `info` with which the lane's current episode has just ended.

        They are not part of the records, since their keys are not known before an episode ends.
        """
        self._final_infos[int(self.episode[lane])] = numbers

    def take_final_infos(self) -> dict[int, Numbers]:
        """Return and forget all that `write_final_info` has kept, by episode number."""
        taken, self._final_infos = self._final_infos, {}
        return taken

    def write_outcomes(
        self,
        lanes: Lanes,
        columns: Columns,
        rewards: _Numbers,
        terminated: _Numbers,
        truncated: _Numbers,
    ) -> None:
        """Record one decision of `lanes`. The other lanes are marked as not having decided."""
        if lanes is not ALL:
            self.decided[:] = self.faulty[:] = self.last[:] = False
        self.decided[lanes] = True
        self.age[lanes] += 1
        self._write(self._outcome, lanes, columns)
        self._write_numbers(self.reward, lanes, rewards, "the reward")
        self._write_numbers(self.terminal, lanes, terminated, "`terminated`")
        self._write_numbers(self.last, lanes, truncated, "`truncated`")
        self.last |= self.terminal if lanes is ALL else self.terminal & self.decided
        broken = self._not_finite(self._outcome, lanes)
        if broken is None and _is_surely_finite(self.reward):
            self.faulty.fill(False)
        else:
            self._mark_faults(lanes, broken, rewards)
        self._own_reward[lanes] = self.reward[lanes]
        for name, current in self._current.items():
            current[lanes] = self._outcome[name][lanes]
        if self.behaviour.masked:
            self._check_masks(np.flatnonzero(self.decided & ~self.last & ~self.faulty))

    def write_own_rewards(self, lanes: Lanes, rewards: _Numbers) -> None:
        """Record the task's own rewards, if wrappers change them. Call after `write_outcomes`."""
        own = self._own_reward
        self._write_numbers(own, lanes, rewards, "the reward")
        # An infinite penalty that a wrapper has clipped would make every return infinite.
        np.copyto(own, self.reward, where=self.faulty | ~(np.abs(own) < FINITE_LIMIT))

    def write_starts(self, lanes: np.ndarray, columns: Columns) -> np.ndarray:
        """Record the first observation of new episodes. Returns the lanes with a NaN or inf."""
        self.age[lanes] = 0
        self._write(self._current, lanes, columns)
        broken = self._not_finite(self._current, lanes)
        if self.behaviour.masked:
            self._check_masks(lanes if broken is None else lanes[~broken])
        return lanes[:0] if broken is None else lanes[broken]

    def failure(self, lane: int, problem: object) -> EnvError:
        """Return an `EnvError` for `problem` that names the environment, lane and episode step."""
        age = self.age[lane]
        moment = f"step {age} of its episode" if age else "reset"
        return EnvError(
            f"{self._label}, environment {self._first_lane + lane}, {moment}: {problem}"
        )

    def _write(self, view: dict[str, np.ndarray], lanes: Lanes, columns: Columns) -> None:
        for name, target in view.items():
            try:
                target[lanes] = self._convert(name, columns[name])
            except ValueError:
                # The slow path: lane by lane, to accept mixed forms or to find the one at fault.
                for lane, value in zip(np.arange(len(target))[lanes], columns[name], strict=False):
                    try:
                        target[lane] = self._convert(name, [value])[0]
                    except ValueError as error:
                        raise self.failure(lane, error) from None

    def _convert(
        self, name: str, values: Sequence[SpaceValue]
    ) -> Sequence[np.ndarray] | np.ndarray:
        if name == MASK_KEY:
            codec, size = self.behaviour.codec, self.behaviour.mask_size
            return [np.ones(size, bool) if x is None else as_mask(x, codec) for x in values]
        return as_stored(name, self._leaves[name], values)

    def _write_numbers(self, target: np.ndarray, lanes: Lanes, values: _Numbers, what: str) -> None:
        try:
            target[lanes] = values
        except (ValueError, TypeError):
            for lane, value in zip(np.arange(len(target))[lanes], values, strict=False):
                try:
                    target[lane] = np.asarray(value, np.float64).item()
                except (ValueError, TypeError):
                    problem = f"{what} should be one number, but is {value!r:.60}"
                    raise self.failure(lane, problem) from None

    def _mark_faults(self, lanes: Lanes, broken: np.ndarray | None, rewards: _Numbers) -> None:
        """Mark as faulty each of `lanes` whose observation or reward is not finite.

        `broken` is the result of `_not_finite` for the observations. A faulty lane's reward and
        real-valued observations are zeroed. Raises an `EnvError` if a reward is None.
        """
        self.faulty[lanes] = ~(np.abs(self.reward[lanes]) < FINITE_LIMIT)
        if broken is not None:
            self.faulty[lanes] |= broken
        if any(reward is None for reward in rewards):  # NumPy has read it as NaN.
            raise self.failure(int(self.faulty.argmax()), "the reward is None, not a number")
        for name in self._floats:  # No NaN may reach a network, even with weight zero.
            self._outcome[name][self.faulty] = 0
        self.reward[self.faulty], self.last[self.faulty] = 0, False

    def _not_finite(self, view: dict[str, np.ndarray], lanes: Lanes) -> np.ndarray | None:
        """`bool[lanes]`: which observations hold NaN or infinity. None if none does."""
        broken = None
        for name in self._floats:
            if _is_surely_finite(values := view[name][lanes]):
                continue
            if not (finite := np.abs(values) < FINITE_LIMIT).all():
                here = ~finite.reshape(len(finite), -1).all(axis=1)
                broken = here if broken is None else broken | here
        return broken

    def _check_masks(self, lanes: np.ndarray) -> None:
        masks, branches = self._current[MASK_KEY], self.behaviour.codec.branches
        try:
            check_open(masks[lanes], branches)
        except ValueError:
            for lane in lanes:
                try:
                    check_open(masks[lane][None], branches)
                except ValueError as error:
                    raise self.failure(lane, error) from None


def _is_surely_finite(values: np.ndarray) -> bool:
    """Return True if all values are finite. False means that each value has to be checked.

    It takes only one NumPy call, because it runs at every tick.
    """
    return float(np.vdot(values, values)) < FINITE_LIMIT**2


def success_of(info: Info) -> int:
    """The success that an episode's last `info` reports: 1 or 0, or -1 if it reports none."""
    reported = info.get("is_success", info.get("success"))
    return -1 if reported is None else int(np.all(reported))
