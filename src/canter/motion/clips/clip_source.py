"""`ClipSource`: the link from a clip back to the skeleton that it was retargeted from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from canter.core.errors import UsageError
from canter.motion.clips.animation import Animation

if TYPE_CHECKING:
    from canter.motion.clips.clip import Clip
    from canter.motion.retargeting.retarget import Retargeting


@dataclass(frozen=True, eq=False)
class ClipSource:
    """The skeleton file's animation that a clip came from, and which of its frames."""

    retargeting: "Retargeting"
    frames: np.ndarray
    """`int[pose]`: the frame of `retargeting.clip` that each of the clip's poses stands for.

    The numbers step back wherever a cycle starts again.
    """

    @classmethod
    def of(cls, retargeting: "Retargeting", clip: "Clip", first: int) -> Self:
        """The source of a `clip` that was cut out of `retargeting.clip`, from the frame `first`."""
        count = len(clip.poses)
        return cls(retargeting, first + np.arange(count) % (count - clip.loops))

    @property
    def cycle(self) -> slice | None:
        """The frames of one cycle, with the last that repeats the first. None if nothing recurs."""
        if not len(steps := np.flatnonzero(np.diff(self.frames) < 0)):
            return None
        last, first = self.frames[steps[0] : steps[0] + 2]
        return slice(first, min(last + 2, len(self.retargeting.clip.poses)))

    @property
    def times(self) -> np.ndarray:
        """The time of each frame of `retargeting.clip`, in seconds from the source's first."""
        return np.linspace(0, self.retargeting.source.times[-1], len(self.retargeting.clip.poses))

    def at(self, poses: np.ndarray) -> Self:
        """The source of a motion that stands for these `poses`, which are indices into the clip."""
        return replace(self, frames=self.frames[poses])

    def for_length(self, count: int) -> Self:
        """The source of `count` poses: a cycle goes on, and any other motion is held at its end."""
        last = self.frames[-1]
        cycle = self.cycle or slice(last, last + 2)
        steps = last - cycle.start + np.arange(1, count - len(self.frames) + 1)
        later = cycle.start + steps % (cycle.stop - cycle.start - 1)
        return replace(self, frames=np.concatenate([self.frames[:count], later]))


def check_unchanged(motion: Animation, names: Sequence[str | None]) -> None:
    """Raise a `UsageError` unless the joints of `motion` have the `names` that its file has now."""
    if list(names) != [joint.name for joint in motion.joints]:
        raise UsageError(f"{motion.file} has changed since its clip was loaded. Load it again.")
