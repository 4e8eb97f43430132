"""`canter.tune`: starting a search or going on with one, and its result."""

import logging
import os
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from canter.config.file import layers_text
from canter.config.layers import SettingLayers
from canter.config.offline import choose_learner_for_data
from canter.config.paths import table_copies
from canter.config.targets import add_target
from canter.core.errors import UsageError, for_caller, import_extra
from canter.core.settings import Values
from canter.core.system.capacity import available_bytes
from canter.core.system.machine import core_count
from canter.runs.files import replacing
from canter.runs.folder import RunFolder
from canter.runs.seed_folder import SeedFolder
from canter.runs.table_copies import keep_copies
from canter.training.display import Display
from canter.tuning import text
from canter.tuning.planning import Planner
from canter.tuning.pool import Pool
from canter.tuning.records import BEST_FILE, SEARCH_FILE, Plan, SearchRecord, read_search
from canter.tuning.request import Request, budget_of, flattened, whole_number
from canter.tuning.schedule import Budget
from canter.tuning.space import read_space

if TYPE_CHECKING:
    from optuna.storages import BaseStorage

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
_LEAST_WORKER_BYTES = 10**9


@dataclass(frozen=True)
class SearchResult:
    """What a search has found. Printing it gives the comparison with the defaults."""

    settings: Values
    """The winner's settings, nested, for `canter.train(target, settings=...)`."""
    file: Path | None
    """The same as a settings file, `best.yaml`, if the search has a folder."""
    scores: list[float]
    """The winner's score on each fresh seed."""
    default_scores: list[float]
    """The score of the defaults on the same seeds."""
    trials: list[Values] = field(repr=False)
    """A row for each trial, with its settings by dotted key, as `pandas.DataFrame` takes them."""
    summary: str = field(repr=False)

    def __str__(self) -> str:
        return self.summary


def tune(
    target: object,
    algo: str | None = None,
    steps: float | str | None = None,
    *,
    trials: int | None = None,
    time: float | str | timedelta | None = None,
    space: PathLike | Mapping[str, object] | None = None,
    settings: Mapping[str, object] | None = None,
    out: PathLike | None = None,
    seeds: int = 5,
    workers: int | None = None,
    storage: str | None = None,
    progress: bool = True,
) -> SearchResult:
    """Search for the settings that train the best agent, and compare them with the defaults.

    Args:
        target: What `train` takes, apart from a ready environment. A settings file's values are
            the defaults from which the search starts.
        algo: The learner. By default it is searched too, unless `space` or the target says more.
        steps: The length of each trial. By default it is fitted to `time`.
        trials: The most trials, counting those of earlier calls on the same `out`.
        time: The longest that the whole search takes: seconds, or text such as `"30m"`. With
            neither limit, half an hour.
        space: A YAML file or a dict, with a list of choices or `{"low": ..., "high": ...}` for each
            key. By default, what matters most for the learner.
        settings: As for `train`. They hold in every trial, and are not searched.
        out: The search's folder. The same call goes on with the search that is in it. Without
            one, nothing is written.
        seeds: The fresh seeds on which each finalist, and the defaults, are trained.
        workers: How many trials train at a time. By default one for each core.
        storage: The URL of a database through which several machines share the search.
        progress: Show each trial's outcome on standard error.

    Raises:
        UsageError: The request cannot work. No trial has run.
        RunError: The storage failed, or every trial did.
    """
    began, layers, fixed = monotonic(), SettingLayers(), SettingLayers()
    factory = add_target(layers, target)
    for each in (layers, fixed):
        each.add({} if settings is None else settings, "settings")
        each.add_given({"learner.kind": algo, "steps": steps})
    request = request_of(layers, fixed, factory, space)
    budget, folder = budget_of(trials, time, seeds), None if out is None else Path(out)
    with Display(quiet=not progress):
        return run_search(request, budget, folder, storage, workers, began)


def request_of(
    layers: SettingLayers, fixed: SettingLayers, factory: object, space: object
) -> Request:
    """`fixed` holds those of the settings in `layers` that flags or arguments gave."""
    choose_learner_for_data(layers)
    keys = [key for key, value in flattened(fixed.values) if value != {}]
    if space is None:
        return Request(layers, keys, factory)
    source = Path(space) if isinstance(space, str | os.PathLike) else space
    return Request(layers, keys, factory, *read_space(source))


def run_search(
    request: Request,
    budget: Budget,
    folder: Path | None,
    url: str | None,
    workers: int | None,
    began: float,
) -> SearchResult:
    """Run this machine's part of a search. `began` is when its time began, by `time.monotonic`."""
    with _quiet_optuna():
        from canter.tuning.search import Search
        from canter.tuning.storage import JOURNAL, open_storage, storage_errors
        from canter.tuning.study import Study, stored_plan

        if url is not None and folder is None:
            raise UsageError("a shared search is named after its folder. Give `out` too.")
        home = folder or Path.cwd()
        name = "search" if url is None else home.resolve().name
        known = _search_in(folder, has_journal=(home / JOURNAL).exists()) if folder else None
        size = _worker_count(_LEAST_WORKER_BYTES)
        size = size if workers is None else whole_number(workers, "workers", 1)
        with storage_errors(), Pool(size, request.factory) as pool:
            storage: BaseStorage | None = None
            if url is not None or (folder and (folder / JOURNAL).exists()):
                storage = open_storage(folder, url)
            plan = stored_plan(storage, name) if storage else None
            _check_same_storage(known, plan, home)
            if plan is None:
                proposed = Planner(request, budget, pool, began).plan(home)
                storage = storage or open_storage(folder, url)
                plan = stored_plan(storage, name, proposed)
            assert plan and storage
            request.check_continues(plan, home)
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
            if workers is None:
                pool.size = min(size, 1 if plan.is_exclusive else _worker_count(plan.worker_bytes))
            log.info(text.of_plan(plan, pool.size))
            study = Study(storage, name, plan, monotonic() - began)
            return _result(request, Search(request, budget, study, pool, folder).run(), folder)


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    """Import Optuna, and keep it from logging what the search tells the user itself."""
    optuna = import_extra("optuna", "tune")
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def _worker_count(worker_bytes: int) -> int:
    """One worker for each core, as far as they fit in memory with half as much again to spare."""
    return max(min(core_count(), int(available_bytes() / (1.5 * worker_bytes))), 1)


def _search_in(folder: Path, *, has_journal: bool) -> SearchRecord | None:
    """Return the search in `folder`, if any. Refuses a folder whose content would be in danger."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"{nearest} is not a folder that can be written to. Choose another one.")
    if RunFolder(folder).holds_run or SeedFolder(folder).exists:
        raise UsageError(f"{folder} holds a run. Choose another folder for the search.")
    known = read_search(folder)
    if not (known or has_journal) and (folder / BEST_FILE).exists():
        raise UsageError(f"{folder / BEST_FILE} would be overwritten. Choose another folder.")
    return known


def _check_same_storage(known: SearchRecord | None, stored: Plan | None, folder: Path) -> None:
    if known and not (stored and stored.identity == known.plan.identity):
        storage = for_caller(command="--storage", python="`storage`")
        raise UsageError(
            f"{folder / SEARCH_FILE} is of a search that is not in this storage. Give {storage} as "
            "when that search began, or choose another folder."
        )


def _result(request: Request, search: SearchRecord, folder: Path | None) -> SearchResult:
    """Return the result of a search that has ended, and write its `best.yaml`."""
    from canter.tuning.storage import locked

    verdict = search.verdict
    assert verdict
    values = request.with_changes(verdict.winner.changes).values
    file = folder and folder / BEST_FILE
    if folder and file:
        lines = textwrap.wrap(f"The winner of a search. {verdict.summary}", 98)
        content = "".join(f"# {line}\n" for line in lines) + layers_text(values, folder)
        with locked(file), replacing(file) as scratch:
            keep_copies(table_copies(values), folder)
            scratch.write_text(content, encoding="utf-8")
    columns = {"number", "name", "state", "score", "seed", "seconds", "error"}
    rows = [trial.model_dump(include=columns) | trial.changes for trial in search.trials]
    scores = verdict.winner.scores, verdict.finalists[0].scores
    return SearchResult(values, file, *scores, rows, text.of_search(search))
