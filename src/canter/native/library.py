"""Loads the build of the kernels that suits this processor. `hatch_build.py` compiles them."""

import ctypes
import functools
import os
from pathlib import Path

FOLDER = Path(__file__).with_name("built")
_SWITCH = "CANTER_KERNELS"


@functools.cache
def kernels() -> ctypes.CDLL | None:
    """The library of kernels, or None if Canter was installed without it, or it is turned off."""
    if why_no_kernels():
        return None
    widest = _load("baseline").widest_instructions
    widest.restype = ctypes.c_char_p
    return _load(widest().decode())


def why_no_kernels() -> str | None:
    """Why `kernels` returns None, as the end of a sentence. None if there are kernels."""
    if os.environ.get(_SWITCH) == "0":
        return f"{_SWITCH} is 0"
    if not (FOLDER / "baseline.bin").exists():
        return "the install found no C++ compiler that could build them (pip install -v shows why)"
    try:
        _load("baseline")
    except OSError as error:
        return f"they cannot be loaded ({error})"
    return None


def _load(instructions: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(FOLDER / f"{instructions}.bin"))
