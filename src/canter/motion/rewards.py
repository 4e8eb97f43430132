"""The imitation reward, and the differences from the reference that it is computed from."""

from typing import NamedTuple

import numpy as np

from canter.motion import body
from canter.motion.kinematics import Placement
from canter.motion.references import ReferenceFrames
from canter.motion.settings import ImitationRewardSettings

_MASS_FRACTIONS = (body.MASSES / body.MASSES.sum()).astype(np.float32)
_PARTS = [name.rpartition("_")[2] for name in body.NAMES]


class PoseDifferences(NamedTuple):
    """Each character's state minus its reference's, with arrays `[lane, ...]`.

    Position along the ground is left out: the reference moves along with the character.
    """

    height: np.ndarray
    turn: np.ndarray
    """The difference in the pelvis's orientation, as a rotation vector in the world."""
    angles: np.ndarray
    velocities: np.ndarray
    centres: np.ndarray
    shortfall: np.ndarray
    """The reference's ground speed minus the character's speed towards the goal, at least 0.

    NaN if the clip has no goal.
    """

    @classmethod
    def of(
        cls,
        poses: np.ndarray,
        velocities: np.ndarray,
        placement: Placement,
        reference: ReferenceFrames,
    ) -> "PoseDifferences":
        to_goal = reference.goals - poses[:, :2]
        speed = (velocities[:, :2] * to_goal).sum(1) / np.maximum(np.hypot(*to_goal.T), 1e-6)
        return cls(
            poses[:, 2] - reference.poses[:, 2],
            _turns(reference.poses[:, body.ROTATION], poses[:, body.ROTATION]),
            poses[:, body.ANGLES] - reference.poses[:, body.ANGLES],
            velocities - reference.velocities,
            np.subtract(placement.centres, reference.centres, order="C"),
            np.maximum(np.hypot(*reference.velocities[:, :2].T) - speed, 0),
        )


def _turns(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The shortest world rotation from each start to its end, as rotation vectors `[lane, 3]`.

    Both are unit quaternions `[lane, 4]`, with w first. SciPy takes several times as long for this.
    """
    (w, x, y, z), (w0, x0, y0, z0) = ends.T, starts.T
    cosine = w * w0 + x * x0 + y * y0 + z * z0
    axis = np.column_stack([
        x * w0 - w * x0 - y * z0 + z * y0,
        y * w0 - w * y0 - z * x0 + x * z0,
        z * w0 - w * z0 - x * y0 + y * x0,
    ])  # fmt: skip
    sine = np.sqrt(np.square(axis).sum(1)) + 1e-30
    return axis * np.copysign(2 * np.arctan2(sine, np.abs(cosine)) / sine, cosine)[:, None]


class ImitationReward:
    """DeepMimic's reward: a weighted mean of terms `exp(-sharpness * squared error)`."""

    def __init__(self, settings: ImitationRewardSettings) -> None:
        self._terms = {name: term for name, term in settings.terms.items() if term.weight}
        by_part = {str(part): weight for part, weight in settings.joints.items()}
        weights = np.array([by_part.get(part, 0.0) for part in _PARTS])
        self._pelvis, self._hinges = weights[0], weights[body.HINGE_LINKS]
        self._ends = np.isin(_PARTS, settings.end_links).astype(np.float32)

    def __call__(self, differences: PoseDifferences) -> np.ndarray:
        """Each lane's reward, from 0 to 1. The goal term is left out where there is no goal."""
        speeds, turn = np.square(differences.velocities), np.square(differences.turn).sum(1)
        spin = speeds[:, 3:6].sum(1)
        # A matrix product would round a lane's sum differently in batches of different sizes.
        errors = {
            "pose": (np.square(differences.angles) * self._hinges).sum(1) + self._pelvis * turn,
            "velocity": (speeds[:, 6:] * self._hinges).sum(1) + self._pelvis * spin,
            "root": np.square(differences.height) + 0.1 * turn,
            "root_velocity": speeds[:, :3].sum(1) + 0.1 * spin,
            "ends": (np.square(differences.centres).sum(-1) * self._ends).sum(1),
            "centre": np.square((differences.centres * _MASS_FRACTIONS[:, None]).sum(1)).sum(1),
            "goal": np.square(differences.shortfall),
        }
        rewards = np.array([np.exp(-x.sharpness * errors[name]) for name, x in self._terms.items()])
        weights = np.array([[term.weight] for term in self._terms.values()]) * ~np.isnan(rewards)
        return np.nansum(weights * rewards, axis=0) / weights.sum(0)
