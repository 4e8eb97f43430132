"""The first of two passes over a table: checking every cell, and finding episodes and spaces.

The second pass, in `rows`, stores observations, actions and rewards once the behaviour is known. So
they are only ever held in the form in which they are learnt from.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from canter.core.behaviour import Behaviour
from canter.core.columns import TableColumns, places_of, plain_word, spread
from canter.core.errors import SettingError, UsageError, for_caller, suggest
from canter.core.offsets import offsets_for
from canter.core.recording import refuse_lfs_pointer
from canter.demos.tables import sources
from canter.demos.tables.cells import Cells
from canter.demos.tables.csv_files import CsvTable
from canter.demos.tables.episodes import EpisodeIds, Timeline, stray_row, timeline_of
from canter.demos.tables.kinds import columns_of, is_listed
from canter.demos.tables.notation import Notation, notation_of
from canter.demos.tables.settings import DataSettings
from canter.demos.tables.survey import RewardSurvey, Survey
from canter.demos.tables.table import ArrowTable, ParquetTable, Table
from canter.envs.describe import with_offsets
from canter.envs.settings import EnvSettings
from canter.runs.table_copies import is_copy

_DTYPES = {"episode": np.int32, "order": np.float64, "termination": bool, "truncation": bool}
"""The columns that decide the episodes, by their settings. The first pass keeps only these."""
_MAY_SHARE = ({"observation", "order"}, {"observation", "episode"}, {"observation", "mask"})
"""The roles that one column may have at once. Any other pair would give the agent the answer."""


@dataclass(frozen=True)
class TableRecording:
    """A table's episodes, laid out as in a `Recording`, whose observations are not yet read."""

    table: Table
    data: DataSettings
    notation: Notation
    observation: list[Survey]
    action: list[Survey]
    rewards: RewardSurvey | None
    masks: dict[int, int]
    """The number of flags in each column of action masks, by its place in the header."""
    timeline: Timeline
    inputs: Mapping[str, object] = field(default_factory=dict)
    """As for a `Recording`. A table states none."""

    @property
    def label(self) -> str:
        return self.table.label

    @property
    def first(self) -> np.ndarray:
        return self.timeline.first

    @property
    def has_rewards(self) -> bool:
        return bool(self.rewards and (self.rewards.low or self.rewards.high))

    @property
    def pays_alike(self) -> bool:
        """As for a `Recording`."""
        return not (
            self.timeline.terminal.any() or (self.rewards and self.rewards.low < self.rewards.high)
        )

    @property
    def mean_return(self) -> float | None:
        """The mean over episodes of the sum of the rewards in all their rows, if there are any."""
        return self.rewards.total / int(self.first.sum()) if self.rewards else None

    @functools.cached_property
    def columns(self) -> TableColumns:
        """The columns as the table alone shows them, with no environment or agent to fit."""
        return columns_of(self.observation, self.action, self.data, sum(self.masks.values()))

    def behaviour(self, settings: EnvSettings) -> Behaviour:
        """The behaviour of a run with no environment. An earlier run's `env.columns` are kept."""
        if settings.drop:
            raise SettingError("env.drop", "for a table, take the column off data.observation.")
        columns, offsets = settings.columns or self.columns, settings.offsets
        observation, action = columns.spaces()
        if offsets is None:
            offsets = {} if settings.columns else offsets_for(observation, self._extremes())
        return Behaviour(
            with_offsets(observation, offsets).with_image_size(settings.image_size),
            action,
            masked=bool(self.masks),
            action_repeat=settings.action_repeat,
            frame_stack=settings.frame_stack,
            keeps_normalizers=settings.keep_normalizers,
            image_size=settings.image_size,
            columns=columns,
        )

    def _extremes(self) -> dict[str, np.ndarray]:
        """Each observation leaf's least and greatest numbers, as `float64[2, size]`."""
        ranges = {x.name: np.reshape([x.low, x.high], (2, -1)) for x in self.observation}
        shares = spread(self.columns.spaces()[0], self.columns.observation)
        return {name: np.hstack([ranges[x.name] for x in own]) for name, own in shares.items()}


def open_table(path: Path, wanted: Sequence[str] = ()) -> Table:
    """Open the table at `path`. A text file's header is looked for by the `wanted` names."""
    suffix, label = sources.format_suffix(path), "the table" if is_copy(path) else str(path)
    if not path.exists():
        others = sorted(x.name for x in path.parent.glob("*") if sources.is_table(x))
        raise UsageError(
            f"{path} does not exist. {suggest(path.name, others) * bool(others)}".strip()
        )
    if suffix in sources.SPREADSHEET_SUFFIXES:
        raise UsageError(f"{path} is a spreadsheet. Save it as CSV in UTF-8, and name that file.")
    refuse_lfs_pointer(path)
    if suffix in sources.TEXT_SUFFIXES:
        return CsvTable(path, label, wanted)
    return (ParquetTable if suffix in sources.PARQUET_SUFFIXES else ArrowTable)(path, label)


def read_table(path: Path, data: DataSettings | None) -> TableRecording:
    """Check the table at `path`, whose columns `data` names, and find its episodes."""
    data = data or DataSettings()
    table = open_table(path, [name for _, name in data.roles()])
    places = _places(table, data)
    observation, action = (_surveys(key, data, places[key]) for key in ("observation", "action"))
    _check_options(data, [*observation, *action])
    used = set().union(*places.values())
    labels = {*places["episode"], *(x.place for x in (*observation, *action) if x.words)}
    notation = notation_of(table, sorted(used - labels), data.decimal)
    rewards = RewardSurvey(places["reward"][0]) if places["reward"] else None
    ids, count, masks = EpisodeIds(), 0, {}
    # A bytearray grows in place, whereas pieces would be held twice while they are joined.
    gathered = {key: bytearray() for key in _DTYPES if places[key]}
    for batch in table.batches(sorted(used)):
        cells = {place: Cells.of(table, batch, place, notation) for place in batch.columns}
        for survey in (*observation, *action):
            survey.add(cells[survey.place])
        if rewards:
            rewards.add(cells[rewards.place])
        for key, values in gathered.items():
            values += _per_row(key, cells[places[key][0]], ids).tobytes()
        masks = {place: cells[place].flags()[0].size for place in places["mask"]}
        count += len(batch.rows)
    if not count:
        raise UsageError(f"{table.label} has a header, but no rows. Save it again with its steps.")
    columns = {x: np.frombuffer(gathered.pop(x), _DTYPES[x]) for x in list(gathered)}
    if data.episode is not None:
        where = f"{table.label}, column '{data.episode}'"
        columns["episode"] = ids.sorted(columns["episode"], where)
        if (row := stray_row(columns["episode"], columns.get("termination"))) is not None:
            raise _stray_id_error(table, places["episode"][0], row, notation)
    timeline = timeline_of(count, columns)
    if timeline.first.all():
        raise UsageError(
            f"every episode of {table.label} has one row and no termination, so no step leads "
            "anywhere. Check data.episode, or name a data.termination. If each row is a whole "
            "task, add a column that is true in every row, and name that."
        )
    return TableRecording(table, data, notation, observation, action, rewards, masks, timeline)


def _stray_id_error(table: Table, place: int, row: int, notation: Notation) -> UsageError:
    """The error for the id in `row`, which is counted over the table's steps from 0."""
    with closing(table.batches([place])) as batches:
        while row >= len((batch := next(batches)).rows):
            row -= len(batch.rows)
    cells = Cells.of(table, batch, place, notation)
    return cells.error(
        row,
        f"no other row has the id '{cells.shown(row):.60}', and this one lies inside another "
        "episode. Correct the id, or remove the row if it is no step of that episode.",
    )


def _places(table: Table, data: DataSettings) -> Mapping[str, list[int]]:
    """The places in the header of the columns that each setting names."""
    for key in (key for key in ("observation", "action") if not getattr(data, key)):
        example = for_caller(
            command="--set data.observation=[A,B] --set data.action=C --set data.reward=D "
            "--set data.episode=E",
            python="settings={'data': {'observation': ['A', 'B'], 'action': 'C', 'reward': 'D', "
            "'episode': 'E'}}",
        )
        problem = f"say what the columns of {table.label} mean, as in {example}"
        raise SettingError(f"data.{key}", f"{problem}. Its columns are: {table.listed}.")
    places, roles = defaultdict(list), defaultdict[int, list[str]](list)
    for key, name in data.roles():
        places[key].append(place := table.find(key, name))
        for other in (other for other in roles[place] if {key, other} not in _MAY_SHARE):
            where = "twice" if other == key else f"in data.{other} too"
            raise SettingError(
                f"data.{key}",
                f"'{name}' is named {where}. Name it once. To let the agent see the previous "
                "row's value, add a column that holds it.",
            )
        roles[place].append(key)
    return places


def _surveys(key: str, data: DataSettings, places: list[int]) -> list[Survey]:
    def stated(values: Mapping[str, tuple], name: str) -> tuple:
        found = places_of(name, list(values))
        return list(values.values())[found[0]] if found else ()

    return [
        Survey(
            name,
            place,
            stated(data.words, name),
            stated(data.bounds, name) or None,
            counts_values=key == "action" or is_listed(name, data.discrete),
        )
        for name, place in zip(getattr(data, key), places, strict=True)
    ]


def _check_options(data: DataSettings, surveys: list[Survey]) -> None:
    """Refuse what `data` says of a column, if that is impossible or would have no effect."""
    names = [x.name for x in surveys]
    for key in ("bounds", "discrete", "continuous", "words"):
        for name in (name for name in getattr(data, key) if not is_listed(name, names)):
            problem = f"'{name}' is not in data.observation or data.action."
            raise SettingError(f"data.{key}", f"{problem} {suggest(name, names)}")
    for name in (name for name in data.continuous if is_listed(name, data.discrete)):
        raise SettingError("data.continuous", f"'{name}' is in data.discrete too. Choose one.")
    for name, (low, high) in data.bounds.items():
        if not is_listed(name, (*data.action, *data.discrete)):
            problem = f"'{name}' is an observation, which needs none unless it is in data.discrete."
            raise SettingError("data.bounds", problem)
        if low > high:
            raise SettingError("data.bounds", f"'{name}' has {low:g} above {high:g}. Swap them.")
    for name, words in data.words.items():
        if len(set(words)) < len(words) or not all(map(plain_word, words)):
            raise SettingError("data.words", f"'{name}' should list each word once, none empty.")


def _per_row(key: str, cells: Cells, ids: EpisodeIds) -> np.ndarray:
    """The one value in each of `cells`, for the setting `data.{key}`."""
    if key == "episode":
        return ids.numbers(cells)
    return cells.times() if key == "order" else cells.single(cells.flags())
