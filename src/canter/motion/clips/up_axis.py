"""Works out which of a file's axes points up."""

import numpy as np

from canter.motion.clips.animation import Animation
from canter.motion.clips.tracks import Points, between

AXES = {
    sign + name: np.eye(3)[index] * (-1 if sign else 1)
    for index, name in enumerate("xyz")
    for sign in ("", "-")
}


def find_up(motion: Animation, points: Points) -> str:
    """The name of the axis that points up."""
    rise = (between(points, "arm") - between(points, "foot")).mean(0)
    return max(AXES, key=lambda name: AXES[name] @ rise)
