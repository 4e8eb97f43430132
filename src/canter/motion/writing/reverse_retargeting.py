"""Retargeting in reverse: the humanoid's motion on the skeleton that its clip came from.

The skeleton starts in the source's pose at the matching frame. Then each joint that stands for one
of the humanoid's links is turned as that link is, times a correction that is fitted from the source
and its retargeted clip. All other joints keep the source's pose relative to those. Last, the hands
and feet that the humanoid has on the ground are put on the source's floor.

The work is done in the axes and units of the clip: Z up, and metres.
"""

import itertools
from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from canter.motion import body
from canter.motion.clips.animation import Animation
from canter.motion.clips.clip import RATE, Clip
from canter.motion.clips.clip_source import ClipSource
from canter.motion.clips.posing import Rig, shortest_turn, smoothed
from canter.motion.kinematics import about_z, poses_of, root_rotations
from canter.motion.retargeting.finishing import floor_heights
from canter.motion.retargeting.retarget import Retargeting
from canter.motion.retargeting.tracks import role_tracks
from canter.motion.writing.humanoid_skeleton import named_links
from canter.motion.writing.skeleton_contacts import LIMBS, Floor, bend_of, hinge_axis, keep_contacts

_MOST_SWING = 0.3
"""By how many radians a bone may point away from where its link points, to follow the source.

That much is left for what the humanoid cannot do, such as to curve its spine.
"""
_SMOOTHING_FRAMES = 1.0
_STILL = 1e-3
"""A joint stays in place if the standard deviation of its position is below this many metres."""
_LEVER = 0.2
"""To judge whether a joint is fixed to another, a radian counts as this many metres."""
_LOOSE, _MUCH_FIRMER = 0.01, 0.2
"""A joint that strays by `_LOOSE` metres from its parent's frame may follow another joint.

It has to stray less than `_MUCH_FIRMER` times as far from that one's.
"""
_UP = np.array([0.0, 0, 1])
_LEVEL = np.array([1.0, 1, 0])


def source_animation(clip: Clip, source: ClipSource) -> Animation:
    """`clip` on the skeleton of `source`, in that file's units and axes, at `RATE` frames a second.

    It starts at the place and with the heading that the source has at the matching frame.
    """
    count, found = len(clip.poses), source.retargeting
    poses, source, margin = clip.poses, source.for_length(count), 0
    if clip.loops:
        # With another cycle before and after it, a cycle's two ends come out alike.
        margin = count - 1
        cycles, rows = np.divmod(np.arange(3 * margin + 1), margin)
        poses, source = poses[rows], source.at(rows)
        poses[:, :2] += np.outer(cycles, clip.travel)
    rig = _followed(poses, margin, source)
    kept, back = slice(margin, margin + count), found.rotation.inv()
    return replace(
        found.source,
        frame_seconds=1 / RATE,
        positions=np.stack([back.apply(x[kept]) for x in rig.positions], axis=1) / found.scale,
        quaternions=np.stack([(back * x[kept]).as_quat() for x in rig.rotations], axis=1),
    )


def _followed(poses: np.ndarray, start: int, source: ClipSource) -> Rig:
    """The source's skeleton in the humanoid's `poses`. The pose `start` is where the source is."""
    found = source.retargeting
    found = found._replace(joints={**found.joints, **role_tracks(found.source, found.joints).loose})
    original = Rig.sampled(found.source, source.times, found.rotation, found.scale)
    chains, reference = _chains(found), found.clip.poses.copy()
    reference[:, 2] -= floor_heights(found.clip)
    links = named_links(reference)
    floor = Floor.fitted(original, found.joints, reference)
    rig = _at_matching_frames(original, _leaders(original, found, chains), source)
    hips, first = _hips(original, found), source.frames[start]
    poses = _aligned(poses, start, hips[first], root_rotations(reference)[first])
    performed = named_links(poses)
    for link, joints in chains.items():
        if link not in floor.feet:
            correction = links.rotations[link].inv() * original.rotations[joints[-1]]
            rig.orient(joints, performed.rotations[link] * _matched(_steadied(correction), source))
    for end, roles in LIMBS.items():
        limb = [found.joints[role] for role in roles]
        least = np.arctan2(*bend_of(original, limb, hinge_axis(links, end)))[source.frames]
        _limit_bend(rig, limb, hinge_axis(performed, end), least.clip(max=0))
    for link, foot in floor.feet.items():
        # Its correction is constant: a foot that rocked on the humanoid's would not stay flat.
        rig.orient(chains[link], performed.rotations[link] * foot.correction)
    rise = np.median(hips[:, 2] - reference[:, 2])
    shift = poses[:, body.POSITION] + rise * _UP - _hips(rig, found)
    # A root bone that carries the source's travel along the ground carries this motion's too.
    movers = _movers(original, found.source.chain(chains["pelvis"][0]))
    rig.move(movers[0], shift * _LEVEL)
    rig.move(movers[-1], shift * _UP)
    keep_contacts(rig, movers[-1], found.joints, poses, floor)
    return rig


def _chains(found: Retargeting) -> dict[str, list[int]]:
    """By link, from the pelvis outwards: the joints that share its turn. The last stands for it."""

    def common(*roles: str) -> list[int]:
        chains = [found.source.chain(found.joints[role]) for role in roles]
        return [joint for joint in chains[0] if all(joint in chain for chain in chains)]

    arms, thighs = ([f"{side}_{part}" for side in body.SIDES] for part in ("arm", "thigh"))
    trunk, chest = common(*arms, *thighs), common(*arms)
    head = common("head") if "head" in found.joints else []
    chains = {
        "pelvis": trunk[-1:],
        "chest": chest[len(trunk) :],
        "head": [joint for joint in head if joint not in chest],
    }
    limbs = [link.name for link in body.LINKS if link.limits and link.name not in chains]
    return {link: joints for link, joints in chains.items() if joints} | {
        link: [found.joints[link]] for link in limbs
    }


def _leaders(rig: Rig, found: Retargeting, chains: dict[str, list[int]]) -> list[int]:
    """For each joint, the joint that it is to follow.

    That is its parent, unless the source keeps it fixed to a joint elsewhere in the body. Game rigs
    have such joints: IK targets, props, and copies of the limbs that carry the skin.
    """
    ends = [*found.joints.values(), *(joints[-1] for joints in chains.values())]
    driven = sorted({joint for end in ends for joint in found.source.chain(end)})
    some = slice(None, None, len(rig.positions[0]) // 100 + 1)
    few = Rig(rig.parents, [x[some] for x in rig.positions], [x[some] for x in rig.rotations])

    def looseness(base: int, joint: int) -> float:
        offsets, turns = few.seen_from(base, joint)
        return _spread(offsets) + _LEVER * float((turns * turns.mean().inv()).magnitude().mean())

    def preference(base: int, joint: int) -> float:
        # Of joints that never move against each other, the nearest is the likeliest.
        distance = np.linalg.norm(few.positions[joint][0] - few.positions[base][0])
        return looseness(base, joint) + 0.01 * float(distance)

    leaders = list(rig.parents)
    for joint, parent in enumerate(rig.parents):
        if joint not in driven and (own := looseness(parent, joint)) > _LOOSE:
            _, best = min((preference(base, joint), base) for base in driven)
            leaders[joint] = best if looseness(best, joint) < _MUCH_FIRMER * own else parent
    # A rig that was animated with IK may keep its feet outside its legs.
    for roles in LIMBS.values():
        for upper, lower in itertools.pairwise(found.joints[role] for role in roles):
            if upper not in found.source.chain(lower):
                leaders[lower] = upper
    return leaders


def _movers(rig: Rig, chain: list[int]) -> list[int]:
    """The joints of `chain` that the source moves relative to their parents, or else its last."""
    moving = [x for x in chain if _spread(rig.seen_from(rig.parents[x], x)[0]) > _STILL]
    return moving or chain[-1:]


def _spread(positions: np.ndarray) -> float:
    return float(np.linalg.norm(positions.std(0)))


def _hips(rig: Rig, found: Retargeting) -> np.ndarray:
    return np.mean([rig.positions[found.joints[f"{side}_thigh"]] for side in body.SIDES], axis=0)


def _at_matching_frames(rig: Rig, leaders: list[int], source: ClipSource) -> Rig:
    """`rig` at `source.frames`, with `leaders` as its parents. A cycle is closed, in one place."""
    offsets, turns = [], []
    for joint, leader in enumerate(leaders):
        offset, turn = rig.seen_from(leader, joint)
        if cycle := source.cycle:
            gap = offset[cycle.start] - offset[cycle.stop - 1]
            offset = offset + _progress(cycle, len(offset)) * gap
        offsets.append(offset[source.frames])
        turns.append(_matched(turn, source))
    return Rig.from_local(leaders, offsets, turns)


def _matched(rotations: Rotation, source: ClipSource) -> Rotation:
    """`rotations` at `source.frames`. The gap between a cycle's ends is spread over the cycle."""
    if cycle := source.cycle:
        gap = (rotations[cycle.start] * rotations[cycle.stop - 1].inv()).as_rotvec()
        rotations = Rotation.from_rotvec(_progress(cycle, len(rotations)) * gap) * rotations
    return rotations[source.frames]


def _progress(cycle: slice, count: int) -> np.ndarray:
    """`[frame, 1]`, which rises from 0 to 1 over `cycle`."""
    return np.interp(np.arange(count), [cycle.start, cycle.stop - 1], [0, 1])[:, None]


def _steadied(corrections: Rotation) -> Rotation:
    """The rotations from a link to its joint, without jitter and within `_MOST_SWING` of usual.

    Every link's bone lies along its Z. The twist about that is kept, since the humanoid's forearm
    has none.
    """
    corrections = smoothed(corrections, _SMOOTHING_FRAMES)
    bone = corrections.apply(_UP, inverse=True).mean(0)
    swings = shortest_turn(_UP, corrections.apply(bone)).as_rotvec()
    angles = np.maximum(np.linalg.norm(swings, axis=1, keepdims=True), _MOST_SWING)
    return Rotation.from_rotvec(swings * (_MOST_SWING / angles - 1)) * corrections


def _limit_bend(rig: Rig, limb: list[int], hinge: np.ndarray, least: np.ndarray) -> None:
    """Bend an elbow or a knee by at least `least`, so that it does not bend the wrong way.

    The humanoid may bend more than the source, to reach the same place with a longer limb. The
    correction for that would be too large once it straightens.
    """
    lacking = (least - np.arctan2(*bend_of(rig, limb, hinge))).clip(0)
    rig.turn(limb[1], Rotation.from_rotvec(lacking[:, None] * hinge))


def _aligned(poses: np.ndarray, start: int, place: np.ndarray, rotation: Rotation) -> np.ndarray:
    """`poses`, moved along the ground and turned so that the pose `start` is like the given one."""
    rotations, positions = root_rotations(poses), poses[:, body.POSITION]
    *_, z, w = (rotation * rotations[start].inv()).as_quat()
    turn = about_z(2 * np.arctan2(z, w))
    positions = turn.apply(positions - positions[start] * _LEVEL) + place * _LEVEL
    return poses_of(positions, turn * rotations, poses[:, body.ANGLES])
