"""The humanoid's body: 45 kg and 1.62 m, with the dimensions and gains of Peng et al. 2018.

X is forward, Y left and Z up. A *pose* is 35 numbers: the pelvis's position, its quaternion with w
first, and 28 joint angles. A ball joint is three hinges: flexion, abduction and twist.
"""

from typing import NamedTuple

import numpy as np

Vector = tuple[float, float, float]

SIDES = ("right", "left")
AXES = ((0, -1, 0), (1, 0, 0), (0, 0, 1))
"""The hinge axes for flexion, abduction and twist. Each is rotated by the hinges before it."""
DAMPING_SECONDS = 0.1
"""Every joint's damping is its stiffness times this."""


class Link(NamedTuple):
    """One rigid body part, and the joint that attaches it to its parent. Units are SI.

    Its shape is a box with the half-sizes `half`, grown by `radius`: a sphere, a capsule or a box.
    `stiffness` is the gain of the joint's PD controller, and `torque` is that controller's limit.
    """

    name: str
    parent: str | None
    joint: Vector
    """The position of the link's joint, relative to the parent's joint."""
    centre: Vector
    """The centre of the link's shape, relative to the link's own joint."""
    half: Vector
    radius: float
    mass: float
    stiffness: float = 0
    torque: float = 0
    limits: tuple[tuple[float, float], ...] = ()
    """The lowest and highest angle of each of the joint's hinges."""


def _limbs(side: str) -> tuple[list[Link], list[Link]]:
    out = 1 if side == "left" else -1

    def link(name: str, parent: str, *measures: object) -> Link:
        parent = parent if parent in ("pelvis", "chest") else f"{side}_{parent}"
        return Link(f"{side}_{name}", parent, *measures)  # type: ignore[arg-type]

    # Wider than the paper's, which real runs and dances exceed.
    shoulder = (-1.6, 3.2), (-0.7, 3.2) if out > 0 else (-3.2, 0.7), (-2.2, 2.2)
    hip, ankle = ((-1.57, 2.57), (-1.2, 1.2), (-1, 1)), ((-1.57, 1.57), (-1, 1), (-1, 1))
    arm = [
        link("arm", "chest", (-0.02405, out * 0.18311, 0.2435), (0, 0, -0.14),
             (0, 0, 0.09), 0.045, 1.5, 400, 100, shoulder),
        link("forearm", "arm", (0, 0, -0.274788), (0, 0, -0.12),
             (0, 0, 0.0675), 0.04, 1, 300, 60, ((0, 3.14),)),
        link("hand", "forearm", (0, 0, -0.258947), (0, 0, 0), (0, 0, 0), 0.04, 0.5),
    ]  # fmt: skip
    leg = [
        link("thigh", "pelvis", (0, out * 0.084887, 0), (0, 0, -0.21),
             (0, 0, 0.15), 0.055, 4.5, 500, 200, hip),
        link("shin", "thigh", (0, 0, -0.421546), (0, 0, -0.2),
             (0, 0, 0.155), 0.05, 3, 500, 150, ((-3.14, 0),)),
        link("foot", "shin", (0, 0, -0.40987), (0.045, 0, -0.0225),
             (0.0885, 0.045, 0.0275), 0, 1, 400, 90, ankle),
    ]  # fmt: skip
    return arm, leg


_ARMS, _LEGS = zip(*map(_limbs, SIDES), strict=True)
LINKS = (
    Link("pelvis", None, (0, 0, 0), (0, 0, 0.07), (0, 0, 0), 0.09, 6),
    Link("chest", "pelvis", (0, 0, 0.236151), (0, 0, 0.12),
         (0, 0, 0), 0.11, 14, 1000, 200, ((-1.2, 1.2),) * 3),
    Link("head", "chest", (0, 0, 0.223894), (0, 0, 0.175),
         (0, 0, 0), 0.1025, 2, 100, 50, ((-1, 1),) * 3),
    *(link for limb in (*_ARMS, *_LEGS) for link in limb),
)  # fmt: skip
"""All links in depth-first order, which is also the order of the angles in a pose."""

NAMES = tuple(link.name for link in LINKS)
PARENTS = tuple(NAMES.index(link.parent) if link.parent else -1 for link in LINKS)
HINGE_LINKS, HINGE_AXES = np.transpose(
    [(index, axis) for index, link in enumerate(LINKS) for axis in range(len(link.limits))]
)
"""For each angle: the link that it turns, and which of `AXES` it is."""
LOWEST, HIGHEST = np.transpose([limit for link in LINKS for limit in link.limits])
DAMPING = DAMPING_SECONDS * np.array([link.stiffness for link in LINKS])[HINGE_LINKS]
MASSES = np.array([link.mass for link in LINKS])

ANGLE_COUNT = len(HINGE_LINKS)
POSITION, ROTATION, ANGLES = slice(0, 3), slice(3, 7), slice(7, None)
POSE_SIZE = 7 + ANGLE_COUNT
FEET = [NAMES.index(f"{side}_foot") for side in SIDES]
HANDS = [NAMES.index(f"{side}_hand") for side in SIDES]
THIGH, SHIN = (-link.joint[2] for link in _LEGS[0][1:])
"""The lengths of the thigh and the shin."""
