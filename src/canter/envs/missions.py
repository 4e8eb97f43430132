"""MiniGrid's and BabyAI's missions, which are text, as leaves of an observation."""

import itertools
import math
from typing import Any

from canter.core.errors import UsageError
from canter.core.spaces import Leaf
from canter.core.words import words_in
from canter.envs.kinds import is_kind

_BABYAI_WORDS = (
    "go to pick up open put next and then after the a object door key ball box "
    "red green blue purple yellow grey in front of you behind on your left right"
)
"""BabyAI's space declares nothing. These are all the words of the grammar in its verifier."""
_BABYAI_LENGTH = 72
"""Four instructions of up to 17 words each, joined by "and" twice and by "after you"."""
_MOST_MISSIONS = 100_000


def is_mission(space: object) -> bool:
    """Whether `space` is a `MissionSpace`."""
    return is_kind(space, "MissionSpace")


def is_fixed_mission(space: Any) -> bool:
    """Whether `space` holds only one mission, which therefore tells the agent nothing."""
    if not is_mission(space) or is_kind(space, "BabyAIMissionSpace"):
        return False
    return all(len(values) == 1 for values in space.ordered_placeholders or ())


def mission_leaf(space: Any, name: str) -> Leaf:
    """The leaf that can hold every mission of `space`, word by word. `name` is for messages."""
    if is_kind(space, "BabyAIMissionSpace"):
        vocabulary, length = set(words_in(_BABYAI_WORDS)), _BABYAI_LENGTH
    else:
        placeholders = space.ordered_placeholders or ()
        if math.prod(map(len, placeholders)) > _MOST_MISSIONS:
            raise UsageError(
                f"{name} has over {_MOST_MISSIONS:,} missions, too many to search for their words. "
                "Convert it with a wrapper, such as MiniGrid's DictObservationSpaceWrapper."
            )
        missions = [words_in(space.mission_func(*x)) for x in itertools.product(*placeholders)]
        vocabulary, length = set(itertools.chain(*missions)), max(map(len, missions))
    words = tuple(sorted(vocabulary))
    return Leaf("discrete", (length,), "int64", (0,), (len(words),), words=words)
