"""What the readers of clips share: their limits, and errors that give the line."""

import codecs
from pathlib import Path

from canter.core.errors import UsageError
from canter.core.recording import refuse_lfs_pointer

MAX_BYTES = 2**26
MAX_SECONDS = 600
MAX_NUMBER = 1e9
SHORTEST_FRAME, LONGEST_FRAME = 1e-4, 1.0


def read_text(file: Path) -> str:
    """A clip file's text with `\\n` line endings. Bytes that do not decode are replaced."""
    try:
        refuse_lfs_pointer(file)
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"the clip {file} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{file} is over the limit of {MAX_BYTES >> 20} MB. Split it up.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def fault(file: Path, line: int, problem: str) -> UsageError:
    """The error to raise for a `problem` on one line of a clip file."""
    return UsageError(f"{file}, line {line}: {problem}.")


def check_length(file: Path, seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise UsageError(
            f"{file} lasts {seconds:,.0f} s, over the limit of {MAX_SECONDS}. "
            "Take a part of it with `frames: [first, last]`."
        )
