"""How far characters are from their clips, and what that earns."""

from typing import Any, NamedTuple

import numpy as np

from canter.motion import body
from canter.motion.kinematics import Placement, root_rotations
from canter.motion.references import Frames
from canter.motion.settings import RewardSettings

_SHARES = (body.MASSES / body.MASSES.sum()).astype(np.float32)
_PARTS: list[Any] = [name.rpartition("_")[2] for name in body.NAMES]


class Gaps(NamedTuple):
    """Characters less their references, which keep level with them along the ground."""

    height: np.ndarray
    turn: np.ndarray
    """The pelvis's, as a rotation vector in the world."""
    angles: np.ndarray
    velocities: np.ndarray
    centres: np.ndarray
    shortfall: np.ndarray
    """Of the speed towards the goal. NaN where there is none."""

    @classmethod
    def of(
        cls, poses: np.ndarray, velocities: np.ndarray, placement: Placement, wanted: Frames
    ) -> "Gaps":
        way = wanted.goals - poses[:, :2]
        speed = (velocities[:, :2] * way).sum(1) / np.maximum(np.hypot(*way.T), 1e-6)
        return cls(
            poses[:, 2] - wanted.poses[:, 2],
            (root_rotations(poses) * root_rotations(wanted.poses).inv()).as_rotvec(),
            poses[:, body.ANGLES] - wanted.poses[:, body.ANGLES],
            velocities - wanted.velocities,
            placement.centres - wanted.centres,
            np.maximum(np.hypot(*wanted.velocities[:, :2].T) - speed, 0),
        )


class Reward:
    def __init__(self, settings: RewardSettings) -> None:
        self._terms = {name: term for name, term in settings.terms.items() if term.weight}
        weights = np.array([settings.joints.get(part, 0.0) for part in _PARTS])
        self._pelvis, self._hinges = weights[0], weights[body.HINGE_LINKS]
        self._ends = np.isin(_PARTS, settings.end_links).astype(np.float32)

    def __call__(self, gaps: Gaps) -> np.ndarray:
        """`[lane]`, from 0 to 1."""
        speeds, turn = np.square(gaps.velocities), np.square(gaps.turn).sum(1)
        spin = speeds[:, 3:6].sum(1)
        errors = {
            "pose": np.square(gaps.angles) @ self._hinges + self._pelvis * turn,
            "velocity": speeds[:, 6:] @ self._hinges + self._pelvis * spin,
            "root": np.square(gaps.height) + 0.1 * turn,
            "root_velocity": speeds[:, :3].sum(1) + 0.1 * spin,
            "ends": (np.square(gaps.centres).sum(-1) * self._ends).sum(1),
            "centre": np.square((gaps.centres * _SHARES[:, None]).sum(1)).sum(1),
            "goal": np.square(gaps.shortfall),
        }
        paid = np.array([np.exp(-x.sharpness * errors[name]) for name, x in self._terms.items()])
        weights = np.array([[term.weight] for term in self._terms.values()]) * ~np.isnan(paid)
        return np.nansum(weights * paid, axis=0) / weights.sum(0)
