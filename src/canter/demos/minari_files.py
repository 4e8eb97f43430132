"""Reads and writes Minari datasets, through the `minari` package."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from canter.core.actions import ActionCodec
from canter.core.errors import CanterError, UsageError, import_extra, install_hint
from canter.core.masks import MASK_KEY, as_mask, unbatch
from canter.core.observations import as_stored
from canter.core.offsets import is_wide
from canter.core.recording import Columns, Recording, refuse_lfs_pointer
from canter.core.settings import Values
from canter.core.spaces import Leaf, Space, SpaceValue
from canter.core.trees import PyTree
from canter.envs.describe import as_gymnasium, describe, has_mask_entry, paths_of_kind
from canter.envs.settings import EnvSettings
from canter.envs.step_info import MAX_VALUES
from canter.runs.files import replacing_folder
from canter.runs.folder import RunFolder

_METADATA = "metadata.json"


def data_folder(path: Path) -> Path | None:
    """The folder that holds the files of the dataset at `path`, or None if `path` is no dataset."""
    return next((x for x in (path / "data", path) if (x / _METADATA).is_file()), None)


def read_dataset(data: Path, label: str, *, until_reward: bool = False) -> Recording:
    """Read the dataset in the folder `data`. Nothing that the dataset names is imported or run.

    With `until_reward`, the episodes after the first one that has a reward are left out.
    """
    minari = import_extra("minari", "demos")
    for file in (*data.glob("*.*"), *data.glob("0/*.*")):
        refuse_lfs_pointer(file)
    try:
        metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(data)
        if not {"observation_space", "action_space"} <= metadata.keys():
            # Minari would build the environment that the file names, to ask it.
            raise ValueError("it does not state its spaces")
        return _recording(minari.MinariDataset(data), metadata, label, until_reward)
    except ImportError as error:
        raise UsageError(f"{label} cannot be read: {error}. {install_hint('demos')}") from None
    except CanterError:
        raise
    except Exception as error:  # Minari, HDF5 and Arrow raise nearly every kind, and assert too.
        problem = str(error) or type(error).__name__
        raise UsageError(f"{label} is not a whole Minari dataset: {problem}") from None


def _recording(dataset: Any, metadata: Values, label: str, until_reward: bool) -> Recording:
    space, actions = (
        _in_stored_order(getattr(dataset, name), json.loads(metadata[name]))
        for name in ("observation_space", "action_space")
    )
    notes = metadata.get("canter", {})
    dropped = notes.get("dropped", [])
    gaps = [path for path in paths_of_kind(space, spaces.Discrete) if path in dropped]
    settings = EnvSettings(drop=(*paths_of_kind(space, spaces.Text), *gaps), image_size=None)
    behaviour = describe(space, actions, settings, masked=has_mask_entry(space))
    episodes = []
    for episode in dataset.iterate_episodes():
        try:
            episodes.append(_columns(episode, behaviour.observation, behaviour.codec))
        except ValueError as error:
            raise ValueError(f"in episode {episode.id}, {error}") from None
        if until_reward and episode.rewards.any():
            break
    if not episodes:
        raise UsageError(f"{label} holds no episodes. Record some.")
    shared = set.intersection(*(set(episode["info"]) for episode in episodes))
    for episode in episodes:
        episode["info"] = {name: episode["info"][name] for name in shared}
    columns = jax.tree.map(lambda *parts: np.concatenate(parts), *episodes)
    return Recording(
        label,
        behaviour.observation.with_ragged(notes.get("entities", ())),
        behaviour.action,
        **columns | {"mask": None if columns["mask"].all() else columns["mask"]},
        action_repeat=notes.get("action_repeat"),
        dropped=tuple(dict.fromkeys([*dropped, *settings.drop])),
    )


def _in_stored_order(space: spaces.Space, stored: Values) -> spaces.Space:
    """A copy of `space` whose Dict keys are in the order of `stored`, the space's JSON.

    Minari sorts the keys when it loads a space, but recorded masks follow the file's order.
    """
    parts = stored.get("subspaces", ())
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _in_stored_order(space[key], parts[key])) for key in parts])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_in_stored_order, space, parts))
    return space


def _columns(episode: Any, space: Space, codec: ActionCodec) -> dict[str, PyTree]:
    """One episode's arrays, by the names of the fields of `Recording`."""
    count, infos = len(episode.rewards) + 1, episode.infos or {}

    def with_first_row(values: np.ndarray) -> np.ndarray:
        """Repeat the first value, as a filler for the first row, which no step leads to."""
        return np.concatenate([values[:1], values])

    seen = space.split(episode.observations)
    observation = {name: _checked(name, space.leaves[name], x) for name, x in seen.items()}
    action = {name: with_first_row(x) for name, x in codec.space.split(episode.actions).items()}
    if {len(column) for column in (observation | action).values()} != {count}:
        raise ValueError(f"{count - 1} rewards do not match the observations and actions")
    holder = episode.observations if isinstance(episode.observations, dict) else {}
    in_info = infos.get(MASK_KEY, infos.get("action_masks"))
    masks = holder.get(MASK_KEY, in_info) if codec.branches else None
    return {
        "observation": observation,
        "action": action,
        "reward": with_first_row(episode.rewards).astype(np.float32),
        "first": np.arange(count) == 0,
        "terminal": (np.arange(count) == count - 1) & bool(episode.terminations[-1]),
        "mask": _masks(masks, count, codec),
        "info": _numbers(infos, count),
    }


def _checked(name: str, leaf: Leaf, values: np.ndarray) -> np.ndarray:
    """Validate one leaf's `values[row, ...]`, and return them as `[row, *leaf.shape]`.

    The result has the leaf's stored dtype, except that real values in a dtype more precise than
    float32 are returned as float64. The training run subtracts its offset from them later, and
    needs the full precision for that. Raises a `ValueError` if the values do not fit the leaf.
    """
    if not (leaf.is_real and not leaf.ragged and is_wide(np.asarray(values).dtype)):
        return as_stored(name, leaf, values)
    as_stored(name, leaf, values[:1])  # Only the shape can be wrong, and one row shows that.
    return np.asarray(values, np.float64).reshape(len(values), *leaf.shape)


def _masks(masks: SpaceValue, count: int, codec: ActionCodec) -> np.ndarray:
    if masks is None:
        return np.ones((count, sum(codec.branches)), bool)
    return np.array([as_mask(unbatch(masks, row), codec) for row in range(count)])


def _numbers(infos: Values, count: int) -> Columns:
    """One episode's numeric `info` arrays by key, each as `float32[count, ...]`.

    `count` is the number of observations. Some datasets lack the `info` of the reset, and so have
    one row fewer: their first row is then repeated. Action masks, and values of more than
    `MAX_VALUES` numbers, are left out.
    """
    return {
        name: np.concatenate([x[: count - len(x)], x]).astype(np.float32)
        for name, x in infos.items()
        if isinstance(x, np.ndarray) and x.dtype.kind in "fiub" and name != MASK_KEY
        if x.ndim and len(x) in (count - 1, count) and x[0].size <= MAX_VALUES
    }


def check_free(folder: Path, *, force: bool) -> None:
    """Raise a `UsageError` if writing a dataset in `folder` would overwrite files.

    `force` allows an earlier dataset to be replaced, but nothing else.
    """
    import_extra("minari.dataset._storages.hdf5_storage", "demos")
    data = folder / "data"
    if (
        folder.is_file()
        or RunFolder(folder).config.exists()
        or (data.exists() and data_folder(folder) != data)
    ):
        raise UsageError(f"{folder} is in use, and is not a dataset. Choose another folder.")
    if data.exists() and not force:
        raise UsageError(f"{folder} already holds a dataset. Replace it with --force.")


@contextmanager
def dataset_writer(
    folder: Path, spec: EnvSpec | None, description: str
) -> Iterator[Callable[[Recording], None]]:
    """Yield a function that writes one episode to disk. It must be called at least once.

    The dataset appears in `folder` only when the block ends without an error.
    """
    minari, storage = import_extra("minari", "demos"), None

    def write(episode: Recording) -> None:
        nonlocal storage
        storage = storage or _new_storage(minari, data, episode, spec)
        storage.update_episodes([minari.data_collector.EpisodeBuffer(**_fields(episode))])

    with replacing_folder(folder.resolve() / "data", _is_minaris) as data:
        yield write
        assert storage
        name = re.sub(r"[^\w-]+", "-", folder.resolve().name)
        identity = name if re.search(r".-v\d+$", name) else f"{name}-v0"
        storage.update_metadata(
            {
                "dataset_id": identity,
                "minari_version": minari.__version__,
                "description": description,
            }
        )


def _new_storage(minari: ModuleType, data: Path, episode: Recording, spec: EnvSpec | None) -> Any:
    pair = (as_gymnasium(x.root) for x in (episode.observation_space, episode.action_space))
    # HDF5 reads a slash in a key as a level of nesting, so such keys need the Arrow format.
    has_slash = any("/" in name for name in episode.observation | episode.action | episode.info)
    # JPEG is lossy, so a learner would train on other pixels than the environment returns.
    storage = minari.dataset.minari_storage.MinariStorage.new(
        data, *pair, spec, "arrow" if has_slash else "hdf5", jpeg_encoding=False
    )
    ragged = [name for name, leaf in episode.observation_space.leaves.items() if leaf.ragged]
    notes = {"action_repeat": episode.action_repeat, "entities": ragged, "dropped": episode.dropped}
    storage.update_metadata({"canter": notes})
    return storage


def _fields(episode: Recording) -> dict[str, object]:
    def nested(space: Space, columns: Columns, start: int) -> SpaceValue:
        count = len(episode.first) - start
        typed = {name: columns[name][start:].astype(x.dtype) for name, x in space.leaves.items()}
        return space.join(typed, gap=np.zeros(count, int))

    masks = {} if episode.mask is None else {MASK_KEY: episode.mask.astype(np.int8)}
    return {
        "observations": nested(episode.observation_space, episode.observation, 0),
        "actions": nested(episode.action_space, episode.action, 1),
        "rewards": episode.reward[1:],
        "terminations": episode.terminal[1:],
        "truncations": (episode.last & ~episode.terminal)[1:],
        "infos": episode.info | masks,
    }


def _is_minaris(entry: Path) -> bool:
    """Whether Minari writes this file or sub-folder of a dataset's `data` folder."""
    is_episode = entry.is_dir() and entry.name.isdecimal()  # The Arrow format has one for each.
    return is_episode or entry.name in (_METADATA, "main_data.hdf5")
