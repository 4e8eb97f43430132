"""Recognising a human in a BVH skeleton, by the names of its joints."""

import itertools
import re
from collections.abc import Mapping

from canter.core.errors import UsageError, suggest
from canter.motion.body import SIDES
from canter.motion.clips.animation import Animation

_LIMBS = {
    "thigh": ("upleg", "upperleg", "thigh", "femur", "hip"),
    "shin": ("lowleg", "lowerleg", "shin", "calf", "knee", "tibia", "leg"),
    "foot": ("foot", "ankle"),
    "toe": ("toebase", "toe", "toes", "toe0", "ball"),
    # `shoulder` comes last: in a skeleton that has one of the other names, it is the collar bone.
    "arm": ("uparm", "upperarm", "arm", "shldr", "humerus", "shoulder"),
    "forearm": ("forearm", "lowarm", "lowerarm", "elbow", "radius"),
    "hand": ("wrist", "hand"),
}
_SUFFIX = re.compile(r"(bend|[_ ](jnt|joint|bone)|\.\d{3})$", re.IGNORECASE)
_TIPS = {"toe": "foot", "hand": "forearm"}
"""If a toe or a hand is not recognised, the first child of the foot or forearm is used."""
_CHAINS = (("thigh", "shin", "foot", "toe"), ("arm", "forearm", "hand"))
ROLES = ("head", *(f"{side}_{part}" for side in SIDES for part in _LIMBS))
_REQUIRED = [role for role in ROLES if role.rpartition("_")[2] not in ("head", "toe")]


def match_joints(motion: Animation, given: Mapping[str, str]) -> dict[str, int]:
    """Map each role in `ROLES`, such as `left_shin`, to the index of its joint in `motion`.

    `given` maps roles to joint names, and the other roles are recognised from the joints' names.
    The head and the toes may be missing. Raises a `UsageError` if any other role is.
    """
    names = {x.name: i for i, x in reversed(list(enumerate(motion.joints))) if not x.is_site}
    found = _recognised(motion)
    for role, name in given.items():
        if role not in ROLES:
            raise UsageError(
                f"{motion.file}: `joints` has no role '{role}'. {suggest(role, ROLES)}"
            )
        if name not in names:
            raise UsageError(f"{motion.file} has no joint '{name}'. {suggest(name, names)}")
        found[role] = names[name]
    for side, (tip, base) in ((side, pair) for side in SIDES for pair in _TIPS.items()):
        if f"{side}_{base}" in found and (below := motion.children(found[f"{side}_{base}"])):
            if tip == "hand" or not (
                motion.joints[below[0]].is_site or motion.joints[below[0]].name.endswith("_end")
            ):
                found.setdefault(f"{side}_{tip}", below[0])
    if problem := _problem(motion, found):
        raise UsageError(
            f"{motion.file}: {problem}. Its joints are {', '.join(reversed(names))}. Map them in "
            f"the clip's settings, as in `joints: {{left_thigh: NAME}}`, or try that out with "
            f"`canter inspect --set joints.left_thigh=NAME`. The roles are {', '.join(ROLES)}."
        )
    return {role: found[role] for role in ROLES if role in found}


def _recognised(motion: Animation) -> dict[str, int]:
    known: dict[str, int] = {}
    for index, joint in enumerate(motion.joints):
        for spelling in () if joint.is_site else _spellings(joint.name):
            known.setdefault(spelling, index)
    wanted = {"head": ["head", "neck"]} | {
        f"{side}_{part}": [
            form.format(mark, alias)
            for alias in aliases
            for mark in (side, side[0])
            for form in ("{0}{1}", "{1}{0}")
        ]
        for side in SIDES
        for part, aliases in _LIMBS.items()
    }
    matches = {role: [known[x] for x in names if x in known] for role, names in wanted.items()}
    return {role: joints[0] for role, joints in matches.items() if joints}


def _spellings(name: str) -> list[str]:
    """The forms of `name` to match: in lower case, without separators, and with prefixes dropped.

    For example, `mixamorig:LeftArm` becomes `mixamorigleftarm` and `leftarm`.
    """
    name = _SUFFIX.sub("", name)
    words = re.findall(r"[a-z0-9]+", re.sub("(?<=[a-z0-9])(?=Left|Right)", " ", name).lower())[-6:]
    return ["".join(words[start:]) for start in range(len(words))]


def _problem(motion: Animation, found: dict[str, int]) -> str | None:
    if lacking := [role for role in _REQUIRED if role not in found]:
        return f"no joint was recognised as {', '.join(lacking)}"
    for side, chain in ((side, chain) for side in SIDES for chain in _CHAINS):
        roles = [role for part in chain if (role := f"{side}_{part}") in found]
        for upper, lower in itertools.pairwise(roles):
            if found[upper] not in motion.chain(found[lower])[:-1]:
                names = (motion.joints[found[role]].name for role in (lower, upper))
                return "{} was taken for {}, but is not below {}".format(next(names), lower, *names)
    return None
