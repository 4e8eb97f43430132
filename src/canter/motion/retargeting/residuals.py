"""The errors that fitting makes small, and how each of them changes with the pose."""

import itertools
from typing import NamedTuple

import numpy as np

from canter.motion import body
from canter.motion.kinematics import LinkFrames, link_frames
from canter.motion.retargeting.tracks import fade

FREEDOMS = 6 + body.ANGLE_COUNT
"""The pelvis's moves along and turns about the world's axes, and then the joint angles."""
ENDS = [*body.FEET, *body.HANDS]
TRACKED = [0, *ENDS]
"""The links whose joints have target positions."""

_CENTRES, _HALVES, _RADII = (
    np.array([getattr(link, name) for link in body.LINKS], float)
    for name in ("centre", "half", "radius")
)
_SOLE = np.array([(x, y, -1) for x in (-1, 1) for y in (-1, 1)])
TOUCH_LINKS = np.repeat(ENDS, [len(_SOLE), len(_SOLE), 1, 1])
TOUCH_POINTS = _CENTRES[TOUCH_LINKS] + _HALVES[TOUCH_LINKS] * np.vstack([_SOLE] * 3)[:10]
"""The points that can be held still on the ground: each sole's corners and each hand's centre."""

_ROUND = np.flatnonzero(_RADII)
_CORNERS = np.vstack([_SOLE, -_SOLE] * 2)
_BOXES = np.repeat(body.FEET, 2 * len(_SOLE))

_TURN_WEIGHTS = np.array([
    {"pelvis": (2, 2, 2), "chest": (2, 2, 2), "arm": (1, 1, 0.4), "forearm": (1, 1, 0),
     "hand": (0, 0, 0), "thigh": (1, 1, 0.6), "shin": (1, 1, 0), "foot": (2, 2, 1),
     "head": (0.7, 0.7, 0.7)}[name.rpartition("_")[2]]
    for name in body.NAMES
])  # fmt: skip
"""`[link, 3]`: the weight of a radian about each of a link's axes. Z runs along a limb."""
_GROUND_WEIGHT, _OVERLAP_WEIGHT = 100, 20
_SLACK = 0.005
"""Links may overlap by this many metres at no cost."""
_FOOT_RADIUS = 0.04
"""Against other links, a foot counts as a capsule of this radius."""
_THICKNESSES = np.where(_RADII, _RADII, _FOOT_RADIUS)
_SPANS = np.where(_RADII[:, None], _HALVES, (_HALVES - _FOOT_RADIUS / 2) * [1, 0, 0])


def _named(*parts: str) -> list[int]:
    return [i for i, name in enumerate(body.NAMES) if name.endswith(parts)]


_PAIRS = np.array([
    pair
    for firsts, seconds in (
        (("forearm", "hand"), ("pelvis", "chest", "head", "thigh")),
        (("left_forearm", "left_hand"), ("right_forearm", "right_hand")),
        (("_arm",), ("head",)),
        (("thigh",), ("chest",)),
        (("left_thigh", "left_shin", "left_foot"), ("right_thigh", "right_shin", "right_foot")),
    )
    for pair in itertools.product(_named(*firsts), _named(*seconds))
]).T  # fmt: skip
"""`[2, pair]`: the links that are kept out of each other."""


def _moved_by() -> np.ndarray:
    moved = np.ones((len(body.LINKS), FREEDOMS))
    moved[:, 6:] = np.arange(len(body.LINKS))[:, None] == body.HINGE_LINKS
    for link, parent in enumerate(body.PARENTS[1:], 1):
        moved[link, 6:] += moved[parent, 6:]
    return moved


_MOVED_BY = _moved_by()
"""`[link, freedom]`: 1 if the freedom moves the link, and else 0."""


class Errors(NamedTuple):
    """Weighted errors `[frame, error]`, and their derivatives `[frame, error, freedom]`."""

    values: np.ndarray
    slopes: np.ndarray


def points_on(frames: LinkFrames, links: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """World positions `[frame, point, 3]` of points at `offsets[point, 3]` in their `links`."""
    turned = np.einsum("fpij,pj->fpi", frames.rotations[:, links], offsets)
    return frames.joints[:, links] + turned


class Linearisation:
    """The humanoid in `poses[frame, 35]`, with a method for each kind of error."""

    def __init__(self, poses: np.ndarray) -> None:
        self.frames = joints, rotations = link_frames(poses)
        above = rotations[:, np.take(body.PARENTS, body.HINGE_LINKS)]
        flexions = poses[:, body.ANGLES][:, np.arange(body.ANGLE_COUNT) - body.HINGE_AXES, None]
        abduction_axes = np.cos(flexions) * above[..., 0] + np.sin(flexions) * above[..., 2]
        choices = [-above[..., 1], abduction_axes, rotations[..., 2][:, body.HINGE_LINKS]]
        axes = np.zeros((len(poses), FREEDOMS, 3))
        axes[:, 3:6], axes[:, 6:] = np.eye(3), np.choose(body.HINGE_AXES[:, None], choices)
        drifts = np.cross(joints[:, np.append([0] * 6, body.HINGE_LINKS)], axes)
        drifts[:, :3] = np.eye(3)
        # A unit of a freedom moves the point p by cross(axis, p) + drift.
        self._axes, self._drifts = axes.mT, drifts.mT

    def turns(self, wanted: np.ndarray) -> Errors:
        """How far each link is turned from the world rotations `wanted[frame, link, 3, 3]`."""
        rotations = self.frames.rotations
        gap = rotations.mT @ wanted
        # Swing and twist are measured apart, so that a twist out of reach does not bend the limb.
        near = np.maximum(1 + gap[..., 2, 2], 0.2)
        swing, twist = np.sqrt(2 / near), (gap[..., 0, 1] - gap[..., 1, 0]) / near
        values = np.stack([swing * gap[..., 1, 2], -swing * gap[..., 0, 2], twist], axis=-1)
        links, axes = np.nonzero(_TURN_WEIGHTS)
        weights = _TURN_WEIGHTS[links, axes]
        slopes = rotations.mT[:, links, axes] @ self._axes * (weights[:, None] * _MOVED_BY[links])
        return Errors(weights * values[:, links, axes], slopes)

    def places(self, wanted: np.ndarray, weights: np.ndarray, *, leans: bool) -> Errors:
        """How far the `TRACKED` joints are from `wanted`. Both arrays are `[frame, joint, 3]`.

        Unless the body `leans`, only its arm is used to bring a hand to its place.
        """
        moved = _MOVED_BY[TRACKED]
        if not leans:
            moved[-len(body.HANDS) :] -= _MOVED_BY[body.NAMES.index("chest")]
        points, count = self.frames.joints[:, TRACKED], len(wanted)
        directions = (weights[..., None] * np.eye(3)).reshape(count, -1, 3)
        slopes = self._slopes(points.repeat(3, 1), directions, moved.repeat(3, 0))
        return Errors((weights * (points - wanted)).reshape(count, -1), slopes)

    def touches(self) -> Errors:
        """The x and y of each of `TOUCH_POINTS`, with no weights."""
        points = points_on(self.frames, TOUCH_LINKS, TOUCH_POINTS)
        directions = np.tile(np.eye(3)[:2], (len(points), len(TOUCH_LINKS), 1))
        slopes = self._slopes(points.repeat(2, 1), directions, _MOVED_BY[TOUCH_LINKS].repeat(2, 0))
        return Errors(points[..., :2].reshape(len(points), -1), slopes)

    def depths(self) -> Errors:
        """How far underground each corner of a foot is, and each other link's lowest point."""
        centres, halves = (x[:, _ROUND] for x in self._capsules())
        corners = points_on(self.frames, _BOXES, _CENTRES[_BOXES] + _HALVES[_BOXES] * _CORNERS)
        points = np.concatenate([centres - np.sign(halves[..., 2:]) * halves, corners], axis=1)
        links = np.append(_ROUND, _BOXES)
        heights = points[..., 2] - _RADII[links]
        return self._one_sided(heights, points, np.eye(3)[2], _MOVED_BY[links], _GROUND_WEIGHT)

    def overlaps(self) -> Errors:
        """How far the links of each of `_PAIRS` are inside each other."""
        centres, halves = self._capsules()
        first, second = _closest(*(x[:, links] for links in _PAIRS for x in (centres, halves)))
        # The added length lets the push fade where two axes cross, instead of changing sides.
        distances = np.sqrt(np.square(first - second).sum(-1) + 0.02**2)
        gaps, normals = (
            distances - _THICKNESSES[_PAIRS].sum(0),
            (first - second) / distances[..., None],
        )
        moved = _MOVED_BY[_PAIRS[0]] - _MOVED_BY[_PAIRS[1]]
        return self._one_sided(gaps + _SLACK, first, normals, moved, _OVERLAP_WEIGHT)

    def _capsules(self) -> tuple[np.ndarray, np.ndarray]:
        """Each link's centre, and the vector from there to one end of its axis."""
        centres = points_on(self.frames, np.arange(len(body.LINKS)), _CENTRES)
        return centres, np.vecdot(self.frames.rotations, _SPANS[:, None])

    def _one_sided(
        self,
        gaps: np.ndarray,
        points: np.ndarray,
        normals: np.ndarray,
        moved: np.ndarray,
        weight: float,
    ) -> Errors:
        """Errors for the `gaps` that are negative. Points that are never near one are left out."""
        # A point that has just got clear keeps some slope, or the next step would put it back.
        weights = weight * fade(weight * gaps, 0, 0.3)
        used = weights.any(0)
        directions = (weights[..., None] * normals)[:, used]
        slopes = self._slopes(points[:, used], directions, moved[used])
        return Errors(weight * gaps[:, used].clip(max=0), slopes)

    def _slopes(self, points: np.ndarray, directions: np.ndarray, moved: np.ndarray) -> np.ndarray:
        """How fast each freedom moves each of `points[frame, point, 3]` along its direction."""
        return (np.cross(points, directions) @ self._axes + directions @ self._drifts) * moved


def _closest(
    centre: np.ndarray, half: np.ndarray, other_centre: np.ndarray, other_half: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Nearly the closest points of two line segments, by projecting back and forth."""

    def nearest(point: np.ndarray, middle: np.ndarray, reach: np.ndarray) -> np.ndarray:
        share = np.vecdot(point - middle, reach) / (np.vecdot(reach, reach) + 1e-12)
        return middle + share.clip(-1, 1)[..., None] * reach

    first = second = other_centre
    for _ in range(3):
        first = nearest(second, centre, half)
        second = nearest(first, other_centre, other_half)
    return first, second
