"""Reads the latest episodes from the replay in a run's checkpoint, as plain arrays."""

from collections.abc import Collection

import numpy as np

from canter.core.errors import UsageError
from canter.core.tensors import Tensors, under
from canter.report.histories import RunHistory

_MOST_ROWS = 4000


def stored(run: RunHistory, prefixes: tuple[str, ...]) -> Tensors:
    """The newest checkpoint's tensors whose names start with one of `prefixes`.

    Returns {} if there is no checkpoint. An unreadable one counts as none, since the run may be
    replacing it.
    """
    try:
        checkpoint = run.folder and run.folder.checkpoints.newest(
            lambda name: name.startswith(prefixes)
        )
    except (UsageError, OSError):
        return {}
    return checkpoint.tensors if checkpoint else {}


def latest_episodes(run: RunHistory, leaves: Collection[str], most: int) -> list[Tensors]:
    """Up to `most` complete episodes from the replay in the newest checkpoint, newest first.

    Each is a dict from the observation leaf names in `leaves` to arrays `[step, ...]`.
    """
    assert run.behaviour
    tape, seen = f"{run.behaviour.name}.tape.", "rows.situation.observation."
    wanted = "ring.", "rows.first", "rows.last", *(seen + leaf for leaf in leaves)
    tensors = under(tape, stored(run, tuple(tape + name for name in wanted)))
    if not len(tensors.get("rows.first", ())):
        return []
    found = []
    for lane, (cursor, size) in enumerate(
        zip(tensors["ring.cursor"], tensors["ring.size"], strict=True)
    ):
        slots = np.arange(cursor - min(size, _MOST_ROWS), cursor) % len(tensors["rows.first"])
        for episode in np.split(slots, np.flatnonzero(tensors["rows.first"][slots, lane]))[1:]:
            if tensors["rows.last"][episode[-1], lane]:
                found.append(((cursor - episode[-1]) % len(tensors["rows.first"]), episode, lane))
    found.sort(key=lambda each: each[0])
    return [
        {x: tensors[seen + x][episode, lane] for x in leaves} for _, episode, lane in found[:most]
    ]
