"""Registries of the parts that settings name by `kind`, both built in and from plugins."""

import functools
import importlib.metadata
import logging
import pkgutil
from collections.abc import Iterator, Mapping
from typing import TypeVar

from canter.core.errors import SettingError, UsageError, canonical, for_caller, suggest

log = logging.getLogger(__name__)

Part = TypeVar("Part")

ENTRY_POINTS = "canter.plugins"


class Registry(Mapping[str, Part]):
    """Maps each `kind` to a part of one family, such as the learners.

    `noun` is what error messages call such a part, as in "there is no learner 'x'". A built-in
    part may be given as the string `module:name`, and is then imported when it is first used.
    """

    def __init__(self, noun: str, built_in: Mapping[str, Part | str]) -> None:
        self.built_in = tuple(built_in)
        self._noun = noun
        self._parts = dict(built_in)

    def add(self, kind: str, part: Part) -> None:
        """Register a plugin's part. Raises a `UsageError` if `kind` is built in.

        Registering a kind again replaces its part, as when a notebook's cell is rerun.
        """
        if kind in self.built_in:
            raise UsageError(f"'{kind}' is one of Canter's own {self._noun}s. Pick another name.")
        self._parts[kind] = part

    def spelling(self, kind: str) -> str:
        """The registered kind that is `kind` in any letter case, or else `kind` itself."""
        if kind not in self._parts:
            _load_installed_plugins()
        return canonical(kind, self._parts)

    def find(self, kind: str, key: str) -> Part:
        """The part registered as `kind`. If there is none, raises a `SettingError` for `key`."""
        if kind not in self._parts:
            _load_installed_plugins()
        if kind not in self._parts:
            own = for_caller(command="give --plugin FILE", python="import its file first")
            raise SettingError(
                key,
                f"there is no {self._noun} '{kind}'. {suggest(kind, self._parts)} "
                f"For one of your own, {own}.",
            )
        return self[kind]

    def installed(self) -> list[Part]:
        """Every registered part, after loading the plugins that installed packages declare."""
        _load_installed_plugins()
        return list(self.values())

    def __getitem__(self, kind: str) -> Part:
        part = self._parts[kind]
        return pkgutil.resolve_name(part) if isinstance(part, str) else part

    def __contains__(self, kind: object) -> bool:
        return kind in self._parts

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


@functools.cache
def _load_installed_plugins() -> None:
    """Import every installed `canter.plugins` entry point, and warn of any that fails.

    All are imported, so that a name in a settings or agent file cannot choose what is imported.
    """
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:
            log.warning(f"The plugin '{entry.name}' failed to load: {error!r}")
