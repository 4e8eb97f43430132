"""Writing frames into an MP4 or a GIF file, or showing them in a window."""

import contextlib
import math
import os
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from canter.core.errors import RunError, UsageError, import_extra
from canter.envs.cameras import has_display
from canter.runs.files import replacing

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_FPS = 50
"""Frames beyond this rate are skipped: viewers slow a faster GIF down, and rendering is costly."""

FrameSink = Callable[[np.ndarray], None]
"""A function that is called with each frame, `uint8[height, width, 3]`."""

_LIBRARIES = {".mp4": "imageio_ffmpeg", ".gif": "PIL.Image"}
VIDEO_SUFFIXES = tuple(_LIBRARIES)


def check_video(path: Path) -> None:
    """Raise a `UsageError` unless `path` names a format whose library is installed."""
    if path.suffix.lower() not in _LIBRARIES or path.is_dir():
        raise UsageError(f"{path} is not the name of an .mp4 or a .gif file.")
    import_extra(_LIBRARIES[path.suffix.lower()], "video")


def check_display() -> None:
    """Raise a `UsageError` if no window can be opened."""
    if not (has_display() or "SDL_VIDEODRIVER" in os.environ):
        raise UsageError("there is no display to open a window on. Use --video FILE instead.")


def frame_stride(fps: float) -> int:
    """The `n` for which showing every `n`th frame stays within `MOST_FPS`."""
    return math.ceil(fps / MOST_FPS)


@contextlib.contextmanager
def video(path: Path, fps: float) -> Iterator[FrameSink]:
    """Yield a function that appends a frame to the video at `path`.

    The file appears only when the context ends without an error.
    """
    check_video(path)
    with (
        replacing(path) as scratch,
        (_gif if path.suffix.lower() == ".gif" else _mp4)(scratch, fps) as add,
    ):
        sizes: list[tuple[int, ...]] = []

        def add_fitted(frame: np.ndarray) -> None:
            """Crop or pad each frame to the size of the first frame."""
            sizes[:] = sizes or [frame.shape]
            frame = frame[tuple(map(slice, sizes[0]))]
            add(np.pad(frame, [(0, lack) for lack in np.subtract(sizes[0], frame.shape)]))

        yield add_fitted


@contextlib.contextmanager
def _mp4(path: Path, fps: float) -> Iterator[FrameSink]:
    ffmpeg = import_extra("imageio_ffmpeg", "video")
    # The writer is opened at the first frame, which gives the size.
    writers: list[Generator[None, np.ndarray, None]] = []

    def add(frame: np.ndarray) -> None:
        # H.264 takes even sides only, and stretching would blur a small picture.
        frame = np.pad(frame, [(0, side % 2) for side in frame.shape[:2]] + [(0, 0)], "edge")
        if not writers:
            writers.append(
                ffmpeg.write_frames(str(path), frame.shape[1::-1], fps=fps, macro_block_size=2)
            )
            next(writers[0])
        writers[0].send(frame)

    try:
        yield add
    finally:
        for writer in writers:
            writer.close()


@contextlib.contextmanager
def _gif(path: Path, fps: float) -> Iterator[FrameSink]:
    image = import_extra("PIL.Image", "video")
    pictures: list[Image] = []
    yield lambda frame: pictures.append(image.fromarray(frame).quantize(method=image.FASTOCTREE))
    if not pictures:
        raise RunError(f"{path.name} was not written: the environment gave no frame.")
    pictures[0].save(path, save_all=True, append_images=pictures[1:], duration=1000 / fps, loop=0)


@contextlib.contextmanager
def window(title: str, fps: float) -> Iterator[FrameSink]:
    """Yield a function that displays a frame in a window, at most `fps` times a second.

    That function raises `KeyboardInterrupt` if the user has closed the window.
    """
    check_display()
    pygame = import_extra("pygame", "video")
    pygame.display.init()
    pygame.display.set_caption(title)
    clock = pygame.time.Clock()

    def show(frame: np.ndarray) -> None:
        surface = pygame.display.get_surface() or pygame.display.set_mode(frame.shape[1::-1])
        surface.blit(pygame.surfarray.make_surface(frame.swapaxes(0, 1)), (0, 0))
        pygame.display.flip()
        clock.tick(fps)
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise KeyboardInterrupt

    try:
        yield show
    finally:
        pygame.display.quit()
