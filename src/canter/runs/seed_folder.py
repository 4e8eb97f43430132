"""The folder of a run with several seeds."""

import json
from pathlib import Path

from canter.core.errors import UsageError, for_caller, resume_hint
from canter.core.settings import Values
from canter.runs.files import remove, replacing
from canter.runs.folder import RunFolder

_FORMAT, _VERSION = "seeds", 1


class SeedFolder:
    """A folder in which each `seed-K` is an ordinary run, and `summary.json` lists the seeds."""

    def __init__(self, path: Path) -> None:
        self.path, self.summary = path, path / "summary.json"

    @property
    def exists(self) -> bool:
        return self.content().get("format") == _FORMAT

    @property
    def runs(self) -> dict[int, RunFolder]:
        """The run folder of each seed that the summary lists."""
        content = self.content()
        if content["version"] > _VERSION:
            raise UsageError(f"{self.summary} is from a later Canter. Upgrade to open it.")
        return {seed: self.run(seed) for seed in content["seeds"]}

    def run(self, seed: int) -> RunFolder:
        return RunFolder(self.path / f"seed-{seed}")

    def check_free(self, seeds: list[int], *, force: bool) -> None:
        """Raise a `UsageError` if training `seeds` here would overwrite files.

        `force` allows earlier seeds to be replaced, but never a single run or other files.
        """
        own = RunFolder(self.path)
        if own.config.exists() or (self.summary.exists() and not self.exists):
            taken = own.config if own.config.exists() else self.summary
            raise UsageError(f"{self.path} holds {taken.name} of its own. Choose another folder.")
        if self.exists and not force:
            raise UsageError(
                f"{self.path} already holds seeds. Continue them with `{resume_hint(self.path)}`, "
                f"replace them with {for_caller(command='--force', python='force=True')}, "
                "or choose another folder."
            )
        for run in (own, *map(self.run, seeds)):
            run.check_free(force=force)

    def clear(self) -> None:
        """Remove each seed's run files, and then the summary, which is needed to find them."""
        if self.exists:
            for run in self.runs.values():
                run.clear()
            remove(self.summary)

    def write(self, seeds: list[int], **results: object) -> None:
        """Write `summary.json`, with `results` as further keys."""
        content = {"format": _FORMAT, "version": _VERSION, "seeds": seeds, **results}
        with replacing(self.summary) as scratch:
            scratch.write_text(json.dumps(content, indent=2) + "\n")

    def content(self) -> Values:
        """The content of `summary.json`, or {} if the file is missing or unreadable."""
        try:
            return dict(json.loads(self.summary.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}
