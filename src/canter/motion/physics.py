"""Many humanoids, stepped by MuJoCo on a pool of threads."""

import numpy as np

from canter.core.errors import import_extra
from canter.motion import body
from canter.motion.clips.clip import RATE
from canter.motion.model import SUBSTEPS, simulation_xml

_FASTEST = 1e3
"""A simulation has diverged once any velocity passes this, in metres or radians a second."""


class Physics:
    """Steps a batch of humanoids in MuJoCo.

    No state is kept between calls, so a result depends neither on the threads nor on the other
    humanoids.
    """

    def __init__(self, threads: int) -> None:
        mujoco = import_extra("mujoco", "mujoco")
        self._model = mujoco.MjModel.from_xml_string(simulation_xml())
        self._data = [mujoco.MjData(self._model) for _ in range(threads)]
        pooled = threads if threads > 1 else 0
        self._pool = import_extra("mujoco.rollout", "mujoco").Rollout(nthread=pooled)
        self._inputs = mujoco.mjtState.mjSTATE_CTRL | mujoco.mjtState.mjSTATE_QFRC_APPLIED

    def step(
        self,
        poses: np.ndarray,
        velocities: np.ndarray,
        targets: np.ndarray,
        rates: np.ndarray,
        pushes: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Simulate one clip frame, with PD control towards target joint angles and speeds.

        `targets` are the angles and `rates` the speeds. `pushes` are world forces on the pelvis.
        All arrays are `[lane, ...]`. Returns the new poses, the new velocities, and which lanes
        diverged. A lane that diverged keeps its old state.
        """
        count = len(poses)
        before = np.column_stack([np.zeros(count), poses, velocities])
        # The target speeds act through an applied force. Through the motors, the torque
        # limits would cap a knee at 3 rad/s, and a run needs 11.
        inputs = np.column_stack([targets, pushes, np.zeros((count, 3)), body.DAMPING * rates])
        states = np.empty((count, SUBSTEPS, before.shape[1]))
        self._pool.rollout(
            [self._model] * count,
            self._data,
            before,
            np.repeat(inputs[:, None], SUBSTEPS, axis=1),
            control_spec=self._inputs,
            skip_checks=True,
            nstep=SUBSTEPS,
            state=states,
        )
        after, split = states[:, -1], 1 + body.POSE_SIZE
        # After a NaN, MuJoCo resets the simulation, so its time is not that of one frame.
        is_sound = (np.abs(after[:, 0] * RATE - 1) < 1e-6) & np.isfinite(inputs).all(1)
        is_sound &= (np.abs(after[:, split:]) < _FASTEST).all(1)
        if not is_sound.all():
            after = np.where(is_sound[:, None], after, np.nan_to_num(before))
        return after[:, 1:split], after[:, split:], ~is_sound

    def close(self) -> None:
        self._pool.close()
