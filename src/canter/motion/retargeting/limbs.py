"""Finds the pairs of limbs in a skeleton, from the distances between its joints as it moves."""

import itertools
import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from canter.motion.clips.animation import Animation
from canter.motion.retargeting.joint_names import may_be
from canter.motion.retargeting.tracks import ARM, LEG, USUAL_RATIO, unit

_SAMPLES, _MOST_JOINTS, _MOST_LIMBS, _MOST_PAIRS = 48, 8, 100, 30
_NAMED = 3
"""What the usual names add to a limb's score. It outweighs odd proportions, but no wrong shape."""


class Limb(NamedTuple):
    """Three joints, each below the last, that may be an arm or a leg."""

    joints: tuple[int, int, int]
    length: float
    score: float
    named: int
    """1 if the joints are named as a leg's, -1 if as an arm's, and else 0."""


class Pair(NamedTuple):
    """Two limbs that mirror each other."""

    limbs: tuple[Limb, Limb]
    base: int
    """The lowest joint that both hang from, or -1."""
    length: float
    score: float


class Shape:
    """A skeleton's joints in some frames that are spread over its motion."""

    def __init__(self, motion: Animation) -> None:
        frames = np.unique(np.linspace(0, len(motion.positions) - 1, _SAMPLES).astype(int))
        self.joints = motion.joints
        self.points = motion.positions[frames].swapaxes(0, 1)
        """`[joint, frame, 3]`."""
        self.chains: list[list[int]] = []
        """For each joint, the joints from the root down to it."""
        self.children: list[list[int]] = [[] for _ in self.joints]
        """For each joint, its children that are not sites."""
        for index, joint in enumerate(self.joints):
            self.chains.append(
                [*self.chains[joint.parent], index] if joint.parent >= 0 else [index]
            )
            if joint.parent >= 0 and not joint.is_site:
                self.children[joint.parent].append(index)
        sizes = Counter(joint for chain in self.chains for joint in chain)
        kinds: dict[tuple[int, int], list[int]] = {}
        self.peers = [kinds.setdefault((len(x), sizes[x[-1]]), []) for x in self.chains]
        """For each joint, those that have as many joints above and below them."""
        for index, peers in enumerate(self.peers):
            peers.append(index)
        self._spans: dict[tuple[int, int], tuple[float, float]] = {}

    def span(self, first: int, second: int) -> tuple[float, float]:
        """The usual distance between two joints, and the share of that by which it varies."""
        if (first, second) not in self._spans:
            distances = np.sort(np.linalg.norm(self.points[first] - self.points[second], axis=1))
            usual, outliers = float(distances[len(distances) // 2]), len(distances) // 12
            spread = float(distances[-1 - outliers] - distances[outliers])
            self._spans[first, second] = usual, spread / max(usual, 1e-30)
        return self._spans[first, second]

    def distance(self, first: int, second: int) -> float:
        """The usual distance between two joints."""
        return self.span(first, second)[0]

    def below(self, joint: int) -> list[int]:
        """The joints below `joint` that are not sites, the nearest first."""
        found = list(self.children[joint])
        for each in found:
            found.extend(self.children[each])
        return found

    def bend(self, joints: tuple[int, int, int]) -> np.ndarray:
        """`[frame, 3]`: the axis about which the middle joint is bent, times the bend's sine."""
        first, middle, last = self.points[list(joints)]
        return np.cross(unit(middle - first), unit(last - middle))


def mirrored_pairs(shape: Shape) -> list[Pair]:
    """The likeliest pairs of limbs, the best first. Several may share joints."""
    limbs: list[Limb] = []
    for last, chain in enumerate(shape.chains):
        options = (
            _limb(shape, (*x, last)) for x in itertools.combinations(chain[-_MOST_JOINTS:-1], 2)
        )
        limbs += sorted(filter(None, options), key=lambda limb: -limb.score)[:2]
    limbs = sorted(limbs, key=lambda limb: -limb.score)[:_MOST_LIMBS]
    pairs = filter(None, (_pair(shape, *two) for two in itertools.combinations(limbs, 2)))
    # Variants of one pair must not crowd out the others, so few are kept for the same two hinges.
    by_hinges: dict[frozenset[int], list[Pair]] = {}
    for pair in sorted(pairs, key=lambda pair: -pair.score):
        by_hinges.setdefault(frozenset(x.joints[1] for x in pair.limbs), []).append(pair)
    return [pair for variants in by_hinges.values() for pair in variants[:2]][:_MOST_PAIRS]


def _limb(shape: Shape, joints: tuple[int, int, int]) -> Limb | None:
    """Score three joints as a limb: two long and rigid bones of about one length, with a hinge."""
    first, middle, last = joints
    (upper, upper_spread), (lower, lower_spread) = (
        shape.span(first, middle),
        shape.span(middle, last),
    )
    is_site = shape.joints[last].is_site
    lower = USUAL_RATIO * upper if is_site and lower > 1e-3 * upper else lower
    if not 0.3 * upper < lower < 3 * upper or _is_trunk(shape, first, middle):
        return None
    score = 2.5 * math.log(upper + lower) - min(5 * math.log(lower / upper / USUAL_RATIO) ** 2, 2)
    score -= min(30 * (upper_spread + lower_spread), 6) + 2.5 * is_site
    score -= (1 + 3 * is_site) * (_detour(shape, first, middle) + _detour(shape, middle, last))
    score += min(4 * float(np.linalg.norm(shape.bend(joints), axis=1).max()), 1.5)
    score += 0.3 * bool(shape.children[last])
    names = [shape.joints[joint].name for joint in joints[: 3 - is_site]]
    named = all(map(may_be, names, LEG)) - all(map(may_be, names, ARM))
    return Limb(joints, upper + lower, score + _NAMED * abs(named), named)


def _is_trunk(shape: Shape, joint: int, below: int) -> bool:
    """Whether `joint` bears both `below` and its mirror image, as a chest bears two shoulders.

    A stiff trunk is as rigid as a bone, and would otherwise crowd out the arms that hang from it.
    """
    reach = shape.distance(joint, below)
    return any(
        joint in shape.chains[peer]
        and abs(shape.distance(joint, peer) - reach) < 0.05 * reach
        and shape.distance(below, peer) > 0.3 * reach
        for peer in shape.peers[below]
    )


def _detour(shape: Shape, start: int, end: int) -> float:
    """The cost of taking the joints between `start` and `end` for the twist bones of one bone."""
    chain, cost = shape.chains[end], 0.0
    length = shape.distance(start, end)
    for joint in chain[chain.index(start) + 1 : -1]:
        before, after = shape.distance(start, joint) / length, shape.distance(joint, end) / length
        if min(before, after) < 0.02:
            cost += 0.01  # A helper bone, in the same place as a joint.
        else:
            # A joint near the end is rather a wrist or an ankle, with a hand or a foot beyond it.
            cost += 0.3 + 0.7 * (after < 0.3) + min(30 * (before + after - 1), 3)
            cost += len(shape.children[joint]) > 2
    return cost


def _pair(shape: Shape, one: Limb, other: Limb) -> Pair | None:
    tops = one.joints[0], other.joints[0]
    chains = [shape.chains[top] for top in tops]
    length, mismatch = (one.length + other.length) / 2, abs(math.log(one.length / other.length))
    if mismatch > 0.2 or tops[0] in chains[1] or tops[1] in chains[0]:
        return None
    width, spread = shape.span(*tops)
    if not 0.03 * length < width < 2 * length:
        return None
    base = max(set(chains[0]) & set(chains[1]), default=-1)
    score = one.score + other.score - 10 * mismatch - min(2 * spread, 2)
    score -= 0.5 * min(abs(len(chains[0]) - len(chains[1])), 4) + 2 * (one.named != other.named)
    return Pair((one, other), base, length, score)
