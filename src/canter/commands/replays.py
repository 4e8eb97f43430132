"""Reading the replay that a run's newest checkpoint holds."""

import functools
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from canter.config.resolve import resolve
from canter.core.behaviour import Behaviour
from canter.core.records import Rows
from canter.core.tensors import Tensors
from canter.core.trees import take, updated
from canter.distributed.layouts import separated
from canter.experience.tape import Tape
from canter.runs.folder import RunFolder
from canter.training.pipeline import Pipeline, stored_lanes
from canter.training.run_writer import Manifest, read_config


def read_replay(run: Path, behaviour: Behaviour) -> list[Tape]:
    """Return the run's replay, as one tape for each device of each rank.

    The list is empty if `run` is an agent file, or if its checkpoints hold no replayed step.
    """
    folder, prefix = RunFolder(run), f"{behaviour.name}.tape."
    shares = _shares(folder, prefix) if run.is_dir() else []
    filled = [share for share in shares if share[f"{prefix}ring.size"].max() >= 2]
    if not (filled and (settings := resolve(read_config(folder))).replay):
        return []
    pipeline = updated(Pipeline.create(settings, behaviour, blank=True), extras=())
    lanes, devices = stored_lanes(filled[0], behaviour), len(shares)
    empty = jax.jit(lambda: pipeline.empty_store(lanes, devices).tape)
    return [empty().refilled(share, prefix) for share in filled]


def episodes_in(tapes: list[Tape]) -> Iterator[Rows]:
    """Yield the `[row]` arrays of each episode on the `tapes`, about in the order of playing.

    A lane's oldest episode may have lost its start, and its newest may be unfinished.
    """
    found = []
    for tape in jax.device_get(tapes):
        ring = tape.ring
        for lane, (cursor, size) in enumerate(zip(ring.cursor, ring.size, strict=True)):
            slots = (cursor - size + np.arange(size)) % ring.capacity
            starts = np.flatnonzero(tape.rows.first[slots, lane])
            for start, own in zip([0, *starts], np.split(slots, starts), strict=True):
                if len(own) > 1:
                    found.append((start - size, tape, own, lane))
    for _, tape, slots, lane in sorted(found, key=lambda episode: episode[0]):
        yield take(tape.rows, (slots, lane))


def _shares(folder: RunFolder, prefix: str) -> list[Tensors]:
    """Return each device's tape tensors, from the newest checkpoint that is intact on all ranks.

    The list is empty if there is no such checkpoint.
    """
    newest = functools.partial(folder.checkpoints.newest, lambda name: prefix in name)
    limit = None
    while first := newest(at_most=limit):
        layout = Manifest.model_validate(first.body).layout
        others = [newest(rank=rank, at_most=first.step) for rank in range(1, layout.ranks)]
        parts = [first, *filter(None, others)]
        if (limit := min(part.step for part in parts)) == first.step:
            each = layout.devices // layout.ranks
            return [share for part in parts for share in separated(part.tensors, each)]
    return []
