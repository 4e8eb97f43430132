"""Reading the messages of one Unity behaviour's agents into records."""

from collections.abc import Sequence

import numpy as np

from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError, suggest
from canter.core.masks import MASK_KEY, check_open
from canter.core.settings import Values
from canter.envs.multiagent.base import blank_faults, entry_dtype
from canter.envs.settings import EnvSettings
from canter.unity.actions import ActionSpec
from canter.unity.messages_pb2 import AgentInfo, BehaviourSpec, Observation
from canter.unity.sensors import Sensor, observation_space

_CHANNELS_FIRST_SINCE = (3,)
_INTERLEAVED = ((3,), (4, 0, 0))
"""The first and last ML-Agents versions that declare images channels first, but send them channels
last."""


def split_name(key: str) -> tuple[str, int]:
    """The behaviour's name and the team in `NAME?team=N`."""
    name, _, team = key.partition("?team=")
    return name, int(team or 0)


class UnityBehaviour:
    """The spaces, sensors and actions of one Unity behaviour, read from one agent's message.

    `package` is the version of the game's ML-Agents package, which decides the layout of images.
    The methods raise a `ValueError` that says what is wrong with a malformed message.
    """

    def __init__(
        self,
        spec: BehaviourSpec,
        first: AgentInfo,
        package: tuple[int, ...],
        settings: EnvSettings,
        interleaved: bool | None,
    ) -> None:
        self.actions, is_new = ActionSpec.of(spec), package >= _CHANNELS_FIRST_SINCE
        self._sensors = [Sensor.of(each, assume_first=is_new) for each in first.observations]
        is_affected = _INTERLEAVED[0] <= package <= _INTERLEAVED[1]
        self._interleaved = is_affected if interleaved is None else interleaved
        types = (np.uint8 if x.compression else np.float32 for x in first.observations)
        space = observation_space(list(map(Sensor.leaf, self._sensors, types)))
        self._names = list(space.leaves)
        dropped = tuple(path.removeprefix("observation.") for path in settings.drop)
        known = [name.removeprefix("observation.") for name in self._names]
        for path in (path for path in dropped if path not in known):
            raise SettingError("env.drop", f"there is no sensor '{path}'. {suggest(path, known)}")
        self.behaviour = Behaviour(
            space.without(dropped),
            self.actions.space,
            masked=bool(self.actions.branches),
            frame_stack=settings.frame_stack,
            dropped=dropped,
            name=split_name(spec.name)[0],
        )
        self._dtype = entry_dtype(self.behaviour)

    @property
    def inputs(self) -> Values:
        """Defaults for `network.inputs`, from what Unity says about each sensor."""
        leaves = self.behaviour.observation.leaves
        pairs = zip(self._names, self._sensors, strict=True)
        return {name: x.input_settings for name, x in pairs if name in leaves and leaves[name].size}

    def read(self, infos: Sequence[AgentInfo], copy: int, team: int) -> np.ndarray:
        """The agents' messages from player number `copy`, as `[entry]` of `entry_dtype`."""
        entries, leaves = np.zeros(len(infos), self._dtype), self.behaviour.observation.leaves
        seen, sent = entries["seen"], [info.observations for info in infos]
        if odd := {len(each) for each in sent} - {len(self._sensors)}:
            raise ValueError(f"an agent has {odd.pop()} observations, not {len(self._sensors)}")
        for index, name in enumerate(self._names):
            if name in leaves:
                self._fill(seen[name], self._sensors[index], [each[index] for each in sent])
        ids, groups, *others = np.array(
            [(x.id, x.group, x.reward, x.group_reward, x.done, x.interrupted) for x in infos]
        ).T
        entries["copy"], entries["team"], entries["success"] = copy, team, -1
        entries["agent"] = ids + copy * 2**32
        entries["group"] = (groups + copy * 2**32) * (groups != 0)
        for name, column in zip(
            ("reward", "group_reward", "done", "interrupted"), others, strict=True
        ):
            entries[name] = column
        if self.actions.branches:
            seen[MASK_KEY] = self.actions.allowed(infos)
            check_open(seen[MASK_KEY][~entries["done"]], self.actions.branches)
        blank_faults(entries, self.behaviour)
        return entries

    def _fill(self, column: np.ndarray, sensor: Sensor, messages: Sequence[Observation]) -> None:
        values = sensor.read_all(messages, interleaved=self._interleaved)
        if values.dtype != column.dtype:
            raise ValueError("a sensor is compressed for some agents and not for others")
        column[:] = values
