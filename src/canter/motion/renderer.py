"""Renders the humanoid, alone or beside its reference."""

import numpy as np

from canter.core.errors import import_extra
from canter.motion.model import rendering_xml

CHARACTER, REFERENCE = ".85 .45 .2", ".35 .55 .8"
_WIDTH, _HEIGHT = 480, 320
_LIGHT_DISTANCE = 3
"""How far the light is moved back, since only what lies in front of it casts a shadow."""
_BESIDE = np.array([0.9, 0.7])
"""The (x, y) from each humanoid to the next, chosen so that the camera sees both from the side."""


class Renderer:
    """Draws one humanoid for each of `colours`, which are MuJoCo RGB strings."""

    def __init__(self, *colours: str) -> None:
        self._mujoco = mujoco = import_extra("mujoco", "mujoco")
        self._model = mujoco.MjModel.from_xml_string(rendering_xml(list(colours), _WIDTH, _HEIGHT))
        self._data, self._camera = mujoco.MjData(self._model), mujoco.MjvCamera()
        self._camera.distance, self._camera.azimuth, self._camera.elevation = 3.3, 105, -10
        if not hasattr(mujoco, "Renderer"):  # MuJoCo hides this failed import.
            raise ImportError("MuJoCo could load no OpenGL library")
        self._renderer = mujoco.Renderer(self._model, _HEIGHT, _WIDTH)

    def picture(self, *poses: np.ndarray) -> np.ndarray:
        """Render an RGB image of `poses`, one for each colour.

        The other humanoids are drawn beside the first, and the camera follows them.
        """
        placed = np.array(poses)
        placed[:, :2] = placed[0, :2] + np.outer(np.arange(len(placed)), _BESIDE)
        self._data.qpos[:] = placed.ravel()
        self._camera.lookat[:] = self._model.light_pos[0] = self._model.stat.center[:] = (
            *placed[:, :2].mean(0),
            0.85,
        )
        self._model.light_pos[0] -= _LIGHT_DISTANCE * self._model.light_dir[0]
        self._mujoco.mj_kinematics(self._model, self._data)
        self._mujoco.mj_camlight(self._model, self._data)
        self._renderer.update_scene(self._data, self._camera)
        return self._renderer.render()

    def close(self) -> None:
        self._renderer.close()
