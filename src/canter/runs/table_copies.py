"""Copies of the tables that came from Python, which a folder keeps beside its settings file."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from canter.runs.files import replacing


def copy_name(digest: str) -> str:
    """The file name for the copy whose content has this hexadecimal `digest`."""
    return f"canter-table-{digest[:16]}.arrow"


def is_copy(path: Path) -> bool:
    return bool(re.fullmatch(r"canter-table-[0-9a-f]{16}\.arrow", path.name))


def copies_in(folder: Path) -> list[Path]:
    return sorted(filter(is_copy, folder.glob("canter-table-*")))


def keep_copies(copies: Iterable[Path], folder: Path) -> None:
    """Put each of the files `copies` into `folder`, unless it is there already."""
    for copy in copies:
        if not (folder / copy.name).exists():
            with replacing(folder / copy.name) as scratch:
                shutil.copyfile(copy, scratch)
