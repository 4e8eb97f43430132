"""Decides which pairs of limbs are the legs and arms, which side is left, and if it is a human."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from canter.motion.retargeting.joint_names import leftness
from canter.motion.retargeting.limbs import Pair, Shape, mirrored_pairs
from canter.motion.retargeting.tracks import unit


class Figure(NamedTuple):
    """Two pairs of limbs on one trunk. The first leg is on the same side as the first arm."""

    legs: Pair
    arms: Pair
    trunk: np.ndarray
    """`[frame, 3]`: from between the hips to between the shoulders."""
    hips: np.ndarray
    """`[frame, 3]`: from the second hip to the first."""
    score: float

    @property
    def height(self) -> float:
        """The trunk's usual length."""
        return float(np.median(np.linalg.norm(self.trunk, axis=1)))

    def swapped(self) -> "Figure":
        """The figure with its sides in the other order."""
        return self._replace(legs=_swapped(self.legs), arms=_swapped(self.arms), hips=-self.hips)


def find_figure(shape: Shape, *, mirrored: bool) -> Figure | None:
    """The likeliest legs and arms, with the left ones first. None if there are no such four."""
    choices = itertools.permutations(mirrored_pairs(shape), 2)
    figures = filter(None, (_figure(shape, legs, arms) for legs, arms in choices))
    if not (figure := max(figures, key=lambda each: each.score, default=None)):
        return None
    # Knees bend backwards, toes point forwards, and elbows mostly bend forwards. Names, which a
    # mirrored file gets wrong, decide only for a body that is too stiff to tell.
    knees, toes, elbows = _bends(shape, figure)
    limbs = zip((*figure.legs.limbs, *figure.arms.limbs), (1, -1, 1, -1), strict=True)
    names = sum(sign * leftness(shape.joints[x.joints[1]].name) for x, sign in limbs)
    is_left = knees - 0.5 * toes - 0.2 * elbows + 0.03 * names * (-1 if mirrored else 1) >= 0
    return figure if is_left else figure.swapped()


def inhuman_trait(shape: Shape, figure: Figure) -> str | None:
    """Why the figure is not a human's, or None if it may be.

    Cartoons have any proportions, and people crawl, so it takes both to make a quadruped or a bird.
    """
    arms, trunk = figure.arms.length / figure.legs.length, figure.height / figure.legs.length
    if not 0.35 < arms < 2:
        return f"its arms would be {arms:.1f} times as long as its legs"
    knees, toes, _ = _bends(shape, figure)
    if min(abs(knees), abs(toes)) > 0.3 and knees * toes > 0:
        return "its knees bend the other way, as a bird's legs seem to"
    hips, _, ankles = shape.points[[limb.joints for limb in figure.legs.limbs]].mean(0)
    is_level = np.median(np.vecdot(unit(ankles - hips), unit(figure.trunk))) > -0.6
    if is_level and (arms > 0.82 or trunk > 0.85):
        return (
            f"its legs stand across its spine, as an animal's do, and its trunk is {trunk:.1f} and "
            f"its arms are {arms:.1f} times as long as its legs, where a person's are about 0.6"
        )
    return None


def _figure(shape: Shape, legs: Pair, arms: Pair) -> Figure | None:
    """Score two pairs as the legs and the arms of one trunk, if they can be."""
    tops = [limb.joints[0] for limb in (*legs.limbs, *arms.limbs)]
    if legs.base == arms.base or any(
        a in shape.chains[b] for a, b in itertools.permutations(tops, 2)
    ):
        return None
    points = shape.points[tops]
    hips, shoulders = points[0] - points[1], points[2] - points[3]
    trunk = (points[2] + points[3] - points[0] - points[1]) / 2
    height = np.linalg.norm(trunk, axis=1).mean()
    slant = max(abs(np.vecdot(unit(x), unit(trunk)).mean()) for x in (hips, shoulders))
    parallel = np.vecdot(unit(hips), unit(shoulders)).mean()
    if not 0.25 < height / legs.length < 2.5 or slant > 0.6 or abs(parallel) < 0.4:
        return None
    widths = shape.distance(*tops[2:]) / shape.distance(*tops[:2])
    # Legs are longer, closer together and nearer to the root than arms are.
    hints = 2 * math.log(legs.length / arms.length) + math.log(widths)
    hints += (legs.base in shape.chains[tops[2]]) - (arms.base in shape.chains[tops[0]])
    hints += 0.5 * (sum(x.named for x in legs.limbs) - sum(x.named for x in arms.limbs))
    score = legs.score + arms.score + math.tanh(hints) - 3 * slant
    return Figure(legs, arms if parallel > 0 else _swapped(arms), trunk, hips, score)


def _bends(shape: Shape, figure: Figure) -> tuple[float, float, float]:
    """How far the knees, the ankles and the elbows are bent about the line of the hips."""
    ankles = []
    for _, knee, ankle in (limb.joints for limb in figure.legs.limbs):
        tips = [i for i, chain in enumerate(shape.chains) if ankle in chain[:-1]]
        tips = [i for i in tips if shape.distance(ankle, i) > 0.02 * figure.legs.length]
        tips = [i for i in tips if not shape.joints[i].is_site] or tips
        ankles.append(
            (knee, ankle, max(tips, key=lambda i: shape.distance(ankle, i), default=ankle))
        )
    groups = [x.joints for x in figure.legs.limbs], ankles, [x.joints for x in figure.arms.limbs]
    knees, toes, elbows = (
        float(np.vecdot([shape.bend(joints) for joints in group], unit(figure.hips)).mean())
        for group in groups
    )
    return knees, toes, elbows


def _swapped(pair: Pair) -> Pair:
    return pair._replace(limbs=pair.limbs[::-1])
