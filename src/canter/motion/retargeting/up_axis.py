"""Works out which of a file's axes points up, from how the body rests on the floor."""

import numpy as np

from canter.core.errors import UsageError
from canter.motion.clips.animation import Animation
from canter.motion.clips.clip import RATE
from canter.motion.retargeting.tracks import Points, across, between, fade, limb_joints, unit

AXES = {
    sign + name: np.eye(3)[index] * (-1 if sign else 1)
    for index, name in enumerate("xyz")
    for sign in ("", "-")
}
_CUSTOMS, _RARE, _DECLARED = {"y": 0.0, "z": -0.5, "-y": -5.6}, -4.0, 2.0
"""What is added to an axis's evidence. A format's word counts for little: converters copy it.

A handstand with y up is likelier than a person who stands as still with -y up.
"""
_STANDING, _ROLLING, _LEAST_LEAD = 5, 12, 0.5


def find_up(motion: Animation, points: Points) -> str:
    """The name of the axis that points up. `points` are in metres, along the file's axes.

    Raises a `UsageError` if two axes are about as likely.
    """
    priors = _CUSTOMS | ({motion.up: _DECLARED} if motion.up else {})
    stands = {name: _standing(points, axis) for name, axis in AXES.items()}
    fits = {name: priors.get(name, _RARE) + _floor_fit(points, x) for name, x in AXES.items()}
    fits = {name: fit + _ROLLING * _rolling(points, AXES[name]) for name, fit in fits.items()}
    # No program has x up, so only a body that stands along it can show that it is.
    scores = {x: fits[x] + _STANDING * stands[x] for x in AXES if "x" not in x or stands[x] > 0.3}
    best, second = sorted(scores, key=lambda name: -scores[name])[:2]
    # Lying still with y up and the feet near z = 0 is the same as standing still with z up.
    is_either = (best, second) == ("z", "y") and abs(fits["z"] - fits["y"]) < 1
    is_either = is_either and _floor_at_zero(points, AXES["y"]) > 0.9
    if scores[best] - scores[second] >= _LEAST_LEAD and not is_either:
        return best
    if motion.up in (best, second):
        return motion.up
    raise UsageError(
        f"{motion.file}: its motion does not show whether {best} or {second} is up. Say which in "
        f"the clip's settings, as in `up: {best}`, or try it out with `canter inspect --set "
        f"up={best}`."
    )


def _standing(points: Points, up: np.ndarray) -> float:
    """The share of the frames in which the shoulders are above the feet."""
    return fade(unit(between(points, "arm") - between(points, "foot")) @ up, 0.95, 0.7).mean()


def _rolling(points: Points, up: np.ndarray) -> float:
    """How surely the body lies on a floor at zero and rolls over, from 0 to 1.

    Seen from its head, such a body stands and spins, on a floor that is much steadier.
    """
    spine = unit(between(points, "arm") - between(points, "foot"))
    lies = fade(np.abs(spine @ up), 0.3, 0.5).mean()
    turns = fade(np.ptp(unit(across(points, "thigh")) @ up), 0.8, 0.4)
    touches = fade(np.abs((limb_joints(points) @ up).min() - 0.04), 0.1, 0.15)
    return float(lies * turns * touches * fade((between(points, "thigh") @ up).max(), 0.45, 0.6))


def _floor_at_zero(points: Points, up: np.ndarray) -> float:
    """The share of the frames in which the lowest joint is just above zero.

    It may be a little below, unless the hips are at zero too: then the body is only at the origin.
    """
    lowest, hips = (limb_joints(points) @ up).min(1), between(points, "thigh") @ up
    dips = fade(lowest, -0.05, -0.1) * fade(hips, 0.09, 0.04)
    return (np.maximum(fade(lowest, 0.03, 0), dips) * fade(lowest, 0.17, 0.25)).mean()


def _floor_fit(points: Points, up: np.ndarray) -> float:
    """How well the motion fits a floor at right angles to `up`, as a log-likelihood.

    The weights are near those of a logistic regression on pieces of public clips that stand, lie,
    crawl, tumble and climb.
    """
    joints = limb_joints(points)
    heights = joints @ up
    lowest = heights.min(1)
    supports = np.exp((lowest[:, None] - heights) / 0.06)
    supports /= supports.sum(1, keepdims=True)
    centre = (between(points, "thigh") + between(points, "arm") + joints.mean(1)) / 3
    overhang = np.cross(centre - np.einsum("fj,fjk->fk", supports, joints), up)
    speeds = np.vecdot(supports, RATE * np.linalg.norm(np.gradient(joints, axis=0), axis=-1))
    return float(
        7.7 * _floor_at_zero(points, up)
        # The floor stays at one height, and what touches it is still and is under the weight.
        - 1.2 * np.log(0.01 + np.ptp(np.quantile(lowest, [0.1, 0.6])))
        - 1.4 * np.log(0.02 + np.quantile(RATE * np.abs(np.diff(lowest)), 0.3))
        - 0.3 * np.log(0.05 + np.quantile(speeds, 0.4))
        - 3.6 * np.median(np.linalg.norm(overhang, axis=1))
    )
