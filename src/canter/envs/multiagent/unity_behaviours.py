"""Reading the messages of one Unity behaviour's agents into records."""

import logging
from collections.abc import Sequence

import numpy as np

from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError, for_caller, suggest
from canter.core.masks import MASK_KEY
from canter.core.settings import Values
from canter.envs.multiagent.base import blank_faults, entry_dtype
from canter.envs.settings import EnvSettings
from canter.unity import releases
from canter.unity.actions import ActionSpec
from canter.unity.image_order import order_evidence
from canter.unity.messages_pb2 import AgentInfo, BehaviourSpec
from canter.unity.sensors import Sensor, as_dtype, observation_space

log = logging.getLogger(__name__)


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
        self.actions, is_new = ActionSpec.of(spec), package >= releases.CHANNELS_FIRST
        self._sensors = [Sensor.of(each, channels_first=is_new) for each in first.observations]
        self.interleaved = releases.is_interleaved(package) if interleaved is None else interleaved
        """Whether uncompressed channels-first images come pixel by pixel. None before package 3."""
        self._has_warned_of_mask = False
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

    def reads_like(self, other: "UnityBehaviour") -> bool:
        """Whether both have the same sensors and actions, compressed or not."""
        return (self._sensors, self.actions) == (other._sensors, other.actions)

    def check_image_order(self, infos: Sequence[AgentInfo]) -> None:
        """Warn if images are clearly in another order than the package's version says.

        A package from Unity's repository bears the version of the release before it.
        """
        whole = [info for info in infos if len(info.observations) == len(self._sensors)]
        evident = order_evidence(self._sensors, whole).is_interleaved
        if evident not in (None, bool(self.interleaved)):
            key, value = "env.kwargs.interleaved", str(evident).lower()
            command = f"pass --interleaved {value}, or set {key}={value} in `canter train`"
            fix = for_caller(command=command, python=f"set {key}={evident}")
            log.warning(
                f"The images of {self.behaviour.name} look scrambled. If the game's ML-Agents "
                f"package is no release, {fix}."
            )

    def read(self, infos: Sequence[AgentInfo], copy: int, team: int) -> np.ndarray:
        """The agents' messages from player number `copy`, as `[entry]` of `entry_dtype`."""
        entries, leaves = np.zeros(len(infos), self._dtype), self.behaviour.observation.leaves
        seen, sent = entries["seen"], [info.observations for info in infos]
        if odd := {len(each) for each in sent} - {len(self._sensors)}:
            raise ValueError(f"an agent has {odd.pop()} observations, not {len(self._sensors)}")
        for index, name in enumerate(self._names):
            if name in leaves:
                own, sensor = [each[index] for each in sent], self._sensors[index]
                values = sensor.read_all(own, interleaved=bool(self.interleaved))
                # A game may switch compression at any time, and for each agent.
                seen[name] = as_dtype(values, seen[name].dtype)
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
            seen[MASK_KEY] = self._masks(infos, entries["done"])
        blank_faults(entries, self.behaviour)
        return entries

    def _masks(self, infos: Sequence[AgentInfo], done: np.ndarray) -> np.ndarray:
        allowed = self.actions.allowed(infos)
        closed = self.actions.closed(allowed)
        if not self._has_warned_of_mask and closed[~done].any():
            self._has_warned_of_mask = True
            log.warning(
                f"An agent of {self.behaviour.name} has masked every action of a branch. As in "
                "ML-Agents, it may then take any of them. A debug build of the game would stop."
            )
        return allowed | closed
