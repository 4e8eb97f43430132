"""Top-down pictures of the built-in tasks."""

import numpy as np
from numpy.typing import ArrayLike

PIXELS, FPS = 256, 30

Colour = tuple[int, int, int]
FLOOR: Colour = (246, 244, 238)
WALL: Colour = (70, 74, 84)
GOAL: Colour = (120, 196, 130)
AGENT: Colour = (40, 96, 200)


class Canvas:
    """An RGB image of the square from `low` to `high` on both axes, with y upwards."""

    def __init__(self, low: float, high: float) -> None:
        centres = low + (np.arange(PIXELS) + 0.5) * (high - low) / PIXELS
        self.points = np.stack(np.meshgrid(centres, centres[::-1]), axis=-1)
        """`[row, column, 2]`: the (x, y) of each pixel's centre."""
        self.pixels = np.full((PIXELS, PIXELS, 3), FLOOR, np.uint8)

    def fill(self, where: ArrayLike, colour: Colour) -> None:
        """Colour the pixels at which the mask `where[row, column]` is true."""
        self.pixels[np.asarray(where)] = colour

    def disc(self, centre: ArrayLike, radius: float, colour: Colour) -> None:
        self.fill(np.linalg.norm(self.points - np.asarray(centre), axis=-1) <= radius, colour)
