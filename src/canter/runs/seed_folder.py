"""The parent of several seeds: `seed-K` is an ordinary run, and `summary.json` lists them."""

import json
from pathlib import Path
from typing import Any

from canter.core.errors import UsageError
from canter.runs.files import replacing
from canter.runs.folder import RunFolder

_FORMAT, _VERSION = "seeds", 1


class SeedFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.summary = path, path / "summary.json"

    @property
    def exists(self) -> bool:
        return self.content().get("format") == _FORMAT

    @property
    def runs(self) -> dict[int, RunFolder]:
        content = self.content()
        if content["version"] > _VERSION:
            raise UsageError(f"{self.summary} is from a later Canter. Upgrade to open it.")
        return {seed: self.run(seed) for seed in content["seeds"]}

    def run(self, seed: int) -> RunFolder:
        return RunFolder(self.path / f"seed-{seed}")

    def check_free(self, seeds: list[int], *, force: bool) -> None:
        own = RunFolder(self.path)
        if own.config.exists() or (self.summary.exists() and not self.exists):
            taken = own.config if own.config.exists() else self.summary
            raise UsageError(f"{self.path} holds {taken.name} of its own. Choose another folder.")
        if self.exists and not force:
            raise UsageError(
                f"{self.path} already holds seeds. Continue them with `canter resume {self.path}`, "
                "replace them with --force, or choose another folder."
            )
        for run in (own, *map(self.run, seeds)):
            run.check_free(force=force)

    def clear(self) -> None:
        """Remove the seeds' own files. The summary lists the seeds, so it goes last."""
        if self.exists:
            for run in self.runs.values():
                run.clear()
            self.summary.unlink()

    def write(self, seeds: list[int], **results: Any) -> None:
        content = {"format": _FORMAT, "version": _VERSION, "seeds": seeds, **results}
        with replacing(self.summary) as scratch:
            scratch.write_text(json.dumps(content, indent=2) + "\n")

    def content(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.summary.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}
