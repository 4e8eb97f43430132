"""Recognises a human in a skeleton, by its shape and with the help of its joints' names."""

import itertools
from collections.abc import Mapping

import numpy as np

from canter.core.errors import UsageError, suggest
from canter.motion.body import SIDES
from canter.motion.clips.animation import Animation
from canter.motion.retargeting.joint_names import may_be
from canter.motion.retargeting.limbs import Shape
from canter.motion.retargeting.proportions import Figure, find_figure, inhuman_trait
from canter.motion.retargeting.tracks import ARM, LEG, unit

ROLES = ("head", *(f"{side}_{part}" for side in SIDES for part in (*LEG, "toe", *ARM)))
_REQUIRED = [role for role in ROLES if not role.endswith(("head", "toe"))]
_MOST_NAMES = 40
_CROWN = 0.55
"""A joint that is more trunk lengths than this above the shoulders marks the top of the head."""


def match_joints(motion: Animation, given: Mapping[str, str]) -> dict[str, int]:
    """Map each role in `ROLES`, such as `left_shin`, to the index of its joint in `motion`.

    `given` maps roles to joint names, and the other roles are recognised. The head and the toes
    may be missing, and a hand or a foot may be a site. Raises a `UsageError` if the skeleton is
    not a human's, unless all the limbs are given.
    """
    names = {x.name: i for i, x in reversed(list(enumerate(motion.joints))) if not x.is_site}
    for role, name in given.items():
        if role not in ROLES:
            raise UsageError(
                f"{motion.file}: `joints` has no role '{role}'. {suggest(role, ROLES)}"
            )
        if name not in names:
            raise UsageError(f"{motion.file} has no joint '{name}'. {suggest(name, names)}")
    shape = Shape(motion)
    figure = find_figure(shape, mirrored=motion.mirrored)
    trait = inhuman_trait(shape, figure) if figure else "it lacks two legs and two arms on a trunk"
    found = _roles(shape, figure) if figure and not trait else {}
    found = _overridden(shape, found, {role: names[name] for role, name in given.items()})
    is_whole = found.keys() >= set(_REQUIRED)
    problem = _problem(shape, found) if is_whole else f"this is not a human's skeleton: {trait}"
    if problem:
        listed = [*reversed(names)][:_MOST_NAMES] + ["..."] * (len(names) > _MOST_NAMES)
        raise UsageError(
            f"{motion.file}: {problem}. If it is a person, map its joints in the clip's settings, "
            f"as in `joints: {{left_thigh: NAME}}`, or try that out with `canter inspect --set "
            f"joints.left_thigh=NAME`. The roles are {', '.join(ROLES)}. Its joints are "
            f"{', '.join(listed)}."
        )
    return {role: found[role] for role in ROLES if role in found}


def _roles(shape: Shape, figure: Figure) -> dict[str, int]:
    found = {"head": _head(shape, figure)}
    for side, leg, arm in zip(("left", "right"), figure.legs.limbs, figure.arms.limbs, strict=True):
        roles = (f"{side}_{part}" for part in (*LEG, *ARM))
        found |= zip(roles, (*leg.joints, *arm.joints), strict=True)
        found[f"{side}_toe"] = _toe(shape, figure, leg.joints)
    return {role: joint for role, joint in found.items() if joint is not None}


def _toe(shape: Shape, figure: Figure, leg: tuple[int, int, int]) -> int | None:
    """Of the first joints that are some way beyond the ankle, the one that is furthest forward."""
    _, knee, ankle = leg
    far = [x for x in shape.below(ankle) if shape.distance(ankle, x) > 0.07 * figure.legs.length]
    forward = unit(np.cross(shape.points[ankle] - shape.points[knee], figure.hips))
    reaches = {
        toe: np.vecdot(shape.points[toe] - shape.points[ankle], forward).mean()
        for toe in far
        if shape.joints[toe].parent not in far
    }
    return max((x for x in reaches if reaches[x] > 0), key=reaches.__getitem__, default=None)


def _head(shape: Shape, figure: Figure) -> int | None:
    """The joint of that name above the shoulders, or else the end of the chain that is there."""
    tops = [limb.joints[0] for limb in figure.arms.limbs]
    offsets = (shape.points - shape.points[tops].mean(0)) / figure.height
    heights = np.vecdot(offsets, unit(figure.trunk)).mean(1)
    sideways = np.vecdot(offsets, unit(np.subtract(*shape.points[tops]))).mean(1)
    spine = [
        x for x in shape.chains[tops[0]] if x not in shape.chains[figure.legs.limbs[0].joints[0]]
    ]
    options = [
        joint
        for joint in (shape.below(spine[0]) if spine else [])
        if -0.1 < heights[joint] < 1.2 and abs(sideways[joint]) < 0.15
        and not any(top in shape.chains[joint] or joint in shape.chains[top] for top in tops)
    ]  # fmt: skip
    named = [x for x in options if may_be(shape.joints[x].name, "head")]
    if named and figure.legs.limbs[0].named:
        return named[0]
    if not options:
        return None
    # The head is where the chain ends, or forks into the bones of a face.
    neck = [x for x in shape.chains[max(options, key=heights.__getitem__)] if x in options]
    for joint in neck:
        forks = [
            x for x in shape.children[joint] if shape.distance(joint, x) > 0.05 * figure.height
        ]
        if len(forks) > 1 and heights[joint] > 0.1:
            return joint
    return next((x for x in neck[::-1] if heights[x] < _CROWN), neck[0])


def _overridden(shape: Shape, found: dict[str, int], given: dict[str, int]) -> dict[str, int]:
    """`found` with the `given` roles. If those are on the other side, all the sides are swapped."""
    other = {"left": "right", "right": "left"}
    swapped = {"_".join(other.get(x, x) for x in role.split("_")): i for role, i in found.items()}
    joints = max(found, swapped, key=lambda x: len(x.items() & given.items())) | given
    for side in SIDES:
        forearm, foot, toe = (joints.get(f"{side}_{x}") for x in ("forearm", "foot", "toe"))
        if tips := [i for i, joint in enumerate(shape.joints) if joint.parent == forearm]:
            joints.setdefault(f"{side}_hand", tips[0])
        if toe is not None and f"{side}_toe" not in given and foot not in shape.chains[toe][:-1]:
            del joints[f"{side}_toe"]
    return joints


def _problem(shape: Shape, found: dict[str, int]) -> str | None:
    """What is wrong with roles that a user has mapped, if anything."""
    bones = [("left_thigh", "right_thigh"), ("left_arm", "right_arm")]
    for side, chain in itertools.product(SIDES, (LEG, ARM)):
        for upper, lower in itertools.pairwise(f"{side}_{part}" for part in chain):
            if found[upper] not in shape.chains[found[lower]][:-1]:
                names = (shape.joints[found[role]].name for role in (lower, upper))
                return "{} was taken for {}, but is not below {}".format(next(names), lower, *names)
            bones.append((upper, lower))
    lengths = {(a, b): shape.distance(found[a], found[b]) for a, b in bones}
    for (first, second), length in lengths.items():
        if length <= 1e-3 * max(lengths.values()):
            return f"its {first} and its {second} are in the same place"
    return None
