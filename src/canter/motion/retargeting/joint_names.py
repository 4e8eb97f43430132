"""What a joint's name suggests about its part of the body and its side."""

import functools
import re

_ENDINGS = {
    "thigh": ("leg", "thigh", "femur", "hip"),
    "shin": ("leg", "shin", "calf", "knee", "tibia"),
    "foot": ("foot", "ankle"),
    "arm": ("arm", "shldr", "humerus", "shoulder"),
    "forearm": ("forearm", "lowarm", "lowerarm", "loarm", "elbow", "radius"),
    "hand": ("wrist", "hand"),
    "head": ("head",),
}
_SIDES = {"left": 1, "l": 1, "right": -1, "r": -1}
_FILLERS = ("bend", "jnt", "joint", "bone")


def may_be(name: str, part: str) -> bool:
    """Whether a joint of this name may be a `part`, such as `shin`. A `Leg` may be two parts."""
    stem = "".join(word for word in _words(name) if word not in (*_SIDES, *_FILLERS))
    return stem.endswith(_ENDINGS[part])


def leftness(name: str) -> int:
    """1 if the name says left, -1 if it says right, and else 0."""
    words = _words(name)
    marks = [_SIDES[word] for word in words if word in _SIDES]
    # Names in one case have no breaks between their words, as in `LEFTARM` and `lhumerus`.
    marks += [sign for side, sign in _SIDES.items() if len(side) > 1 and side in name.lower()]
    marks += [_SIDES.get(x[0], 0) for x in words if any(x[1:] in e for e in _ENDINGS.values())]
    return marks[0] if marks else 0


@functools.lru_cache(maxsize=4096)
def _words(name: str) -> list[str]:
    """The words of a name in lower case: `mixamorig:LeftUpLeg2` has mixamorig, left, up and leg."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
