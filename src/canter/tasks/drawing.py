"""Top-down pictures of the built-in tasks."""

from typing import Any

import numpy as np

PIXELS, FPS = 256, 30

Colour = tuple[int, int, int]
FLOOR: Colour = (246, 244, 238)
WALL: Colour = (70, 74, 84)
GOAL: Colour = (120, 196, 130)
AGENT: Colour = (40, 96, 200)


class Picture:
    """The square from `low` to `high` on both axes, with y upwards."""

    def __init__(self, low: float, high: float) -> None:
        centres = low + (np.arange(PIXELS) + 0.5) * (high - low) / PIXELS
        self.points = np.stack(np.meshgrid(centres, centres[::-1]), axis=-1)
        """`[row, column, 2]`: where each pixel is."""
        self.pixels = np.full((PIXELS, PIXELS, 3), FLOOR, np.uint8)

    def fill(self, where: Any, colour: Colour) -> None:
        self.pixels[np.asarray(where)] = colour

    def disc(self, centre: Any, radius: float, colour: Colour) -> None:
        self.fill(np.linalg.norm(self.points - centre, axis=-1) <= radius, colour)
