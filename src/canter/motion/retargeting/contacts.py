"""Finds where feet and hands rest on the ground, and makes them stay there."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from canter.motion import body
from canter.motion.clips.clip import RATE
from canter.motion.kinematics import LinkFrames, link_frames
from canter.motion.retargeting.fitting import Targets, fitted
from canter.motion.retargeting.residuals import ENDS, TOUCH_LINKS, TOUCH_POINTS, TRACKED, points_on
from canter.motion.retargeting.tracks import fade

# Each pair is a value up to which a test is fully met, and one from which it is not met at all.
_NEAR = 0.05, 0.09
"""Metres from the ground to the lowest point of a foot or hand."""
_LIFT, _LIFT_FRAMES = (0.01, 0.04), 15
"""Metres of a rise that ends within this many frames. The top of a hop is slow, but aloft."""
_LOWEST = 0.005, 0.04
"""Metres from that lowest point up to a corner of the sole."""
_SLOW = 0.2, 0.6
"""Metres a second of a point in contact. It is raised by a fifth for each m/s of the pelvis."""
_TOUCHING, _ALONE = (0.025, 0.05), (0.1, 0.04)
"""Metres from the ground to a foot that bears the body, and from that foot up to the other."""
_SKATE = 1.2, 2.0
"""Metres a second of a foot that bears the body."""
_WOBBLE = 0.02, 0.2
"""Metres a second at which a sole's fastest corner turns about its slowest."""
_GLIDE = 0.14, 0.26
"""Metres that a point in contact covers in one second. More than this is meant to slide."""
_STILL = 0.05, 0.35
"""Metres a second at which a sole's corners rise or fall, if the sole is to be laid flat."""
_LEVEL = 0.12, 0.4
"""Radians of tilt of a sole that is to be laid flat."""
_STRAIGHT, _LOCKED = (0.02, 0.12), 3
"""Radians of bend of a knee that is locked, and the stiffness with which it is kept so."""

_KNEES = np.flatnonzero([body.NAMES[link].endswith("shin") for link in body.HINGE_LINKS])
_OWNERS = np.array([ENDS.index(link) for link in TOUCH_LINKS])
_FIRSTS = np.unique(_OWNERS, return_index=True)[1]
_RADII = np.array([body.LINKS[link].radius for link in TOUCH_LINKS])
_WEIGHTS = np.array([(10, 10, 7), (4, 4, 20), (4, 4, 20), (2, 2, 2), (2, 2, 2)], float)
"""The weight of a metre along each axis by which the `TRACKED` joints leave the clip."""
_PRESS, _GRIP = 40, 150
"""The weights of a metre of height and of sliding, in full contact."""
_STIFFNESSES = np.array([200] * 3 + [4] * 3 + [0.7] * body.ANGLE_COUNT)
"""How much the correction of each freedom resists changing from frame to frame."""


def planted(poses: np.ndarray, *, loops: bool) -> np.ndarray:
    """Correct `poses[frame, 35]`, which are already about on the ground, to be physically sound.

    A foot or hand that is low and slow is put on the ground and held still, a sole that is nearly
    flat is laid flat, and links are moved out of the ground and out of each other. Contact is a
    matter of degree, so that a small change to a clip makes only a small change to the result.
    """
    frames, mode = link_frames(poses), "wrap" if loops else "nearest"
    points = points_on(frames, TOUCH_LINKS, TOUCH_POINTS)
    lowest = _lowest(points)
    lifts = lowest - ndimage.grey_opening(lowest, _LIFT_FRAMES, mode=mode, axes=0)
    near = fade(lowest, *_NEAR) * fade(np.minimum(lifts, lowest), *_LIFT)
    steps = np.diff(points, axis=0)
    pace = 1 + 0.2 * RATE * np.linalg.norm(np.diff(poses[:, :2], axis=0), axis=1, keepdims=True)
    slow = fade(RATE * np.linalg.norm(steps, axis=-1) / pace, *_SLOW)

    climbs = np.maximum.reduceat(RATE * np.abs(steps[..., 2]), _FIRSTS, axis=1)
    climbs = ndimage.gaussian_filter1d(np.maximum(*_either_side(climbs, loops)), 1.5, 0, mode=mode)
    still = fade(climbs, *_STILL)
    frames = _flattened(frames, near * still, mode)
    points = points_on(frames, TOUCH_LINKS, TOUCH_POINTS)
    lowest = _lowest(points)
    low = near[:, _OWNERS] * fade(points[..., 2] - _RADII - lowest[:, _OWNERS], *_LOWEST)
    low = np.minimum(low[:-1], low[1:])
    holds = np.maximum.reduceat(slow * low, _FIRSTS, axis=1)
    contacts = np.maximum(*_either_side(holds, loops))

    positions, weights = frames.joints[:, TRACKED], np.tile(_WEIGHTS, (len(poses), 1, 1))
    positions[:, 1:, 2] -= _eased(lowest.clip(min=0), contacts, mode) + lowest.clip(max=0)
    weights[:, 1:, 2] += _PRESS * contacts
    slides = _slides(steps[..., :2], low, holds, _bearing(lowest), mode)
    # Even a foot that slides is gripped, so that it returns to the clip's path only in the air.
    grips = _GRIP * low.repeat(2, axis=1)
    changes = np.insert(np.delete(np.diff(poses, axis=0), body.ROTATION, 1), [3] * 3, 0, axis=1)
    changes, slides, grips = (np.pad(x, [(0, 1), (0, 0)]) for x in (changes, slides, grips))
    stiffnesses = np.broadcast_to(_STIFFNESSES, changes.shape)
    # A straight leg under load would buckle, by much or not at all, for the sake of a millimetre.
    springs = np.zeros(changes.shape)
    springs[:, 6 + _KNEES] = _LOCKED * fade(-poses[:, body.ANGLES][:, _KNEES], *_STRAIGHT)
    targets = Targets(frames.rotations, positions, weights, changes, stiffnesses, slides, grips)
    return fitted(poses, targets._replace(springs=springs), loops=loops)


def _bearing(lowest: np.ndarray) -> np.ndarray:
    """`[step, 4]`: how surely each foot and hand is the only one that is on the ground."""
    second = np.sort(lowest, axis=1)[:, 1:2]
    shares = fade(second - lowest, *_ALONE) * fade(lowest, *_TOUCHING)
    return np.minimum(shares[:-1], shares[1:])


def _slides(
    steps: np.ndarray, low: np.ndarray, holds: np.ndarray, bearing: np.ndarray, mode: str
) -> np.ndarray:
    """The horizontal steps `[step, 20]` that `TOUCH_POINTS` should make.

    `steps[step, point, 2]` are those that they do make, and `low[step, point]` says which touch the
    ground. A foot or hand stops skating if it `holds[step, 4]`, or if it is `bearing[step, 4]` the
    body, as it must even in a capture by an inertial suit. It may still pivot about its slowest
    corner, unless it pivots so slowly that this is only a wobble.
    """
    votes = (low + 1e-6) / (np.square(RATE * steps).sum(-1) + 0.01)
    skates = np.add.reduceat(votes[..., None] * steps, _FIRSTS, 1)
    skates /= np.add.reduceat(votes, _FIRSTS, 1)[..., None]
    stops = np.maximum(holds, bearing * fade(RATE * np.linalg.norm(skates, axis=-1), *_SKATE))
    removed = stops[..., None] * skates
    glides = (4 * stops).clip(max=1)[..., None] * skates
    glides = RATE * ndimage.uniform_filter1d(glides, RATE, axis=0, mode=mode)
    shares = fade(np.linalg.norm(glides, axis=-1), *_GLIDE)

    pivots = steps - skates[:, _OWNERS]
    spins = np.maximum.reduceat(RATE * np.linalg.norm(pivots, axis=-1), _FIRSTS, 1)
    wobbles = low * (holds * fade(spins, *_WOBBLE))[:, _OWNERS]
    slides = steps - (shares[..., None] * removed)[:, _OWNERS] - wobbles[..., None] * pivots
    return slides.reshape(len(steps), -1)


def _lowest(points: np.ndarray) -> np.ndarray:
    """The height `[frame, 4]` of each foot and hand, from the positions of `TOUCH_POINTS`."""
    return np.minimum.reduceat(points[..., 2] - _RADII, _FIRSTS, axis=1)


def _either_side(steps: np.ndarray, loops: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each frame, the value of the step that leads to it, and of the step that leaves it."""
    padded = np.pad(steps, [(1, 1), (0, 0)], "wrap" if loops else "edge")
    return padded[:-1], padded[1:]


def _flattened(frames: LinkFrames, resting: np.ndarray, mode: str) -> LinkFrames:
    """`frames`, with each nearly level sole made level where `resting[frame, 4]` says so."""
    rotations = frames.rotations.copy()
    for end, link in enumerate(body.FEET):
        normals = rotations[:, link, :, 2]
        shares = resting[:, end] * fade(np.arccos(normals[:, 2].clip(-1, 1)), *_LEVEL)
        turns = _eased(np.cross(normals, [0, 0, 1]), shares[:, None], mode)
        rotations[:, link] = Rotation.from_rotvec(turns).as_matrix() @ rotations[:, link]
    return frames._replace(rotations=rotations)


def _eased(corrections: np.ndarray, shares: np.ndarray, mode: str) -> np.ndarray:
    """`shares` of the `corrections`, which die away over the frames around those with a share."""
    made = shares * corrections
    nearby, amounts = (ndimage.gaussian_filter1d(x, 2, axis=0, mode=mode) for x in (made, shares))
    return made + (1 - shares) * nearby / np.maximum(amounts, 0.5)
