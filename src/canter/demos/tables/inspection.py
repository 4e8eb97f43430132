"""What `canter inspect` shows of a table."""

from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from canter.core.columns import Column
from canter.core.errors import SettingError, UsageError
from canter.core.settings import Values
from canter.demos.fitting import behaviour_of, rows_for
from canter.demos.tables.cells import Cells
from canter.demos.tables.notation import Notation, notation_of
from canter.demos.tables.reading import open_table, read_table
from canter.demos.tables.settings import DataSettings
from canter.demos.tables.survey import Survey
from canter.envs.settings import EnvSettings

_MOST_SHOWN = 12


def list_columns(path: Path, decimal: str | None = None) -> Values:
    """Describe every column of the table at `path`, for a user who has named none yet."""
    table = open_table(path)
    places = [place for place, name in enumerate(table.names) if name]
    if table.separator is None:  # Such a file's columns are read by name.
        places = [place for place in places if table.names.count(table.names[place]) == 1]
    try:
        notation, notes = notation_of(table, places, decimal), {}
    except SettingError as error:
        notation, notes = Notation(), {"ambiguous": str(error)}
    surveys = {x: Survey(table.names[x], x, counts_values=True) for x in places}
    problems, count = dict[int, str](), 0
    with closing(table.batches(places)) as batches:
        for batch in batches:
            count += len(batch.rows)
            for place in (place for place in places if place not in problems):
                try:
                    surveys[place].add(cells := Cells.of(table, batch, place, notation))
                except UsageError as error:
                    problems[place] = _other_content(error, cells)
    columns: Values = {}
    for place, survey in surveys.items():
        name = f"{survey.name} (column {place + 1})" if survey.name in columns else survey.name
        columns[name] = problems.get(place) or _content(survey)
    return {"kind": "table", "format": table.format, "rows": count, "columns": columns} | notes


def describe_table(path: Path, data: DataSettings) -> Values:
    """Describe the episodes and the spaces that a run would find in the table at `path`."""
    recording = read_table(path, data)
    behaviour = behaviour_of(recording, EnvSettings())
    rows_for(behaviour, recording, {})  # For its errors.
    timeline, columns = recording.timeline, recording.columns
    rows, episodes = len(timeline.first), int(timeline.first.sum())
    leaves = behaviour.observation.leaves | behaviour.action.leaves
    places = columns.places(behaviour.observation, behaviour.action)
    surveys = (*recording.observation, *recording.action)
    for column, survey in zip((*columns.observation, *columns.action), surveys, strict=True):
        places[column.name] |= _range(column, survey)
    return {
        "kind": "table",
        "format": recording.table.format,
        "rows": len(timeline.places),
        "transitions": rows - episodes,
        "episodes": episodes,
        "terminations": int(timeline.terminal.sum()),
        "mean_return": recording.mean_return,
        "spaces": {name: str(leaf) for name, leaf in leaves.items()},
        "columns": places,
        "masked": behaviour.masked,
    }


def _range(column: Column, survey: Survey) -> Values:
    if column.words:
        return {}
    low, high = (float(f"{x:.10g}") for x in (survey.low.min(), survey.high.max()))
    return {"least": low, "greatest": high}


def _content(survey: Survey) -> str:
    if survey.words:
        more = f", and {len(survey.words) - _MOST_SHOWN} more" * (len(survey.words) > _MOST_SHOWN)
        return f"text: {', '.join(survey.words[:_MOST_SHOWN])}{more}"
    if not survey.low.size:
        return "empty"
    kind = "whole numbers" if survey.is_whole else "numbers"
    shape = f" of shape {list(survey.shape)}" * bool(survey.shape)
    low, high = np.min(survey.low), np.max(survey.high)
    count = f", {len(survey.values)} different" if survey.values is not None else ""
    return f"{kind}{shape} from {low:.10g} to {high:.10g}{count * survey.is_whole}"


def _other_content(error: UsageError, cells: Cells) -> str:
    """Describe a column that can be no observation or action. It may still order or name rows."""
    with suppress(UsageError):
        cells.times()
        return "dates or times"
    cause = str(error).removeprefix(f"{cells.table.label}, ")
    cause = cause.replace(f", column '{cells.name}'", "", 1)
    return f"other ({cause.partition('. ')[0].removesuffix('.')})"
