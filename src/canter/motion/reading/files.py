"""What the readers of clips share: their limits, and errors that give the line."""

import codecs
from pathlib import Path

from canter.core.errors import UsageError
from canter.core.recording import refuse_lfs_pointer
from canter.motion.clips.settings import ClipSettings

MAX_BYTES = 2**26
MAX_SCENE_BYTES = 2**28
"""For glTF and FBX files, which hold meshes and textures too."""
MAX_JOINTS, MAX_DEPTH, MAX_FRAMES = 1000, 128, 100_000
MAX_JOINT_FRAMES = 5_000_000
"""The limit on frames times joints. Each takes 56 bytes, however few it takes in the file."""
MAX_SECONDS = 600
MAX_NUMBER = 1e9
SHORTEST_FRAME, LONGEST_FRAME = 1e-4, 1.0

_TAKE_A_PART = "Take a part of it with `frames: [first, last]`."


def read_bytes(file: Path, limit: int) -> bytes:
    """The content of a file that may have at most `limit` bytes."""
    try:
        refuse_lfs_pointer(file)
        with file.open("rb") as stream:
            if file.stat().st_size <= limit:
                return stream.read(limit)
    except OSError as error:
        raise UsageError(f"the clip {file} cannot be read: {error.strerror}.") from None
    raise UsageError(
        f"{file} is over the limit of {limit >> 20} MB. Export a shorter clip, or the skeleton "
        "alone."
    )


def read_text(file: Path) -> str:
    """A clip file's text with `\\n` line endings. Bytes that do not decode are replaced."""
    data = read_bytes(file, MAX_BYTES)
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def fault(file: Path, line: int, problem: str) -> UsageError:
    """The error to raise for a `problem` on one line of a clip file."""
    return UsageError(f"{file}, line {line}: {problem}.")


def frame_range(file: Path, count: int, settings: ClipSettings) -> slice:
    """The frames that `settings` choose, of the `count` that a file has."""
    if count < 2:
        raise UsageError(f"{file} has no animation, only one pose. A clip needs at least 2 frames.")
    first, last = settings.frames or (0, count - 1)
    if not first < last < count:
        raise UsageError(
            f"{file} has the frames 0 to {count - 1}, so `frames` cannot be [{first}, {last}]."
        )
    return slice(first, last + 1)


def chosen_frames(
    file: Path, count: int, frame_seconds: float, joints: int, settings: ClipSettings
) -> slice:
    """`frame_range` for a skeleton, checked against the limits before any pose is worked out."""
    frames = frame_range(file, count, settings)
    used = frames.stop - frames.start
    check_length(file, (used - 1) * frame_seconds)
    if used > MAX_FRAMES or used * joints > MAX_JOINT_FRAMES:
        raise UsageError(
            f"{file} has {used:,} frames of {joints:,} joints, over the limit of {MAX_FRAMES:,} "
            f"frames or {MAX_JOINT_FRAMES:,} frames times joints. {_TAKE_A_PART}"
        )
    return frames


def check_length(file: Path, seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise UsageError(
            f"{file} lasts {seconds:,.0f} s, over the limit of {MAX_SECONDS}. {_TAKE_A_PART}"
        )
