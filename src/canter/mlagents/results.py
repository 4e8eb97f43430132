"""The results folder of `mlagents-learn`. Each behaviour's folder in it is a run of Canter's."""

import contextlib
import importlib.metadata
import json
import logging
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from canter.agent.exporting import export_policy
from canter.agent.file import Provenance, read_agent
from canter.core.errors import UsageError
from canter.core.tensors import Tensors
from canter.networks.policy import Policy
from canter.runs.events import EventFile
from canter.runs.files import replacing, writing
from canter.runs.folder import RunFolder, folder_name
from canter.training.archive import Archive
from canter.training.layouts import Layout
from canter.training.ledger import Ledger
from canter.training.settings import Settings

log = logging.getLogger(__name__)

VERSION = 1
"""Of what Canter adds to `training_status.json`."""
_EVENTS = "events.out.tfevents.*.canter-unity"


class Results:
    def __init__(self, path: Path) -> None:
        self.path, self.logs = path, path / "run_logs"
        self._old = path / ".canter-replaced"
        self._status_file = self.logs / "training_status.json"
        try:
            self._status = json.loads(self._status_file.read_bytes())
            self._is_marked = "canter_version" in self._status["metadata"]
        except (OSError, ValueError, LookupError, TypeError):
            self._is_marked = False
        self._status = self._status if self._is_marked else {}

    @property
    def runs(self) -> list[RunFolder]:
        return [RunFolder(file.parent) for file in sorted(self.path.glob("*/config.yaml"))]

    def behaviour(self, name: str) -> RunFolder:
        return RunFolder(self.path / folder_name(name))

    def check_is_canters(self, fix: str) -> None:
        """Canter neither changes what `mlagents-learn` wrote, nor can it read the weights."""
        if weights := next(self.path.glob("*/*.pt"), None):
            raise UsageError(
                f"{self.path} was written by mlagents-learn. Canter cannot continue from its .pt "
                f"files, such as {weights.name}, and leaves them as they are. {fix}"
            )
        is_used = self.path.is_file() or any(self.path.glob("[!.]*"))
        if is_used and not (self._is_marked or any(x.agent.exists() for x in self.runs)):
            raise UsageError(f"{self.path} holds something that Canter did not write. {fix}")

    def check_ready(self, *, resume: bool, force: bool) -> None:
        self.check_is_canters("Choose another --run-id.")
        if resume and not self.runs:
            raise UsageError(f"there is no run to resume in {self.path}. Check --run-id.")
        if self.runs and not (resume or force):
            raise UsageError(
                f"{self.path} already holds a run. Continue it with --resume, replace it with "
                "--force, or choose another --run-id."
            )

    @contextlib.contextmanager
    def replacing_run(self) -> Iterator[None]:
        """If the game never plays, or a late behaviour shows a mistake, the old run comes back."""
        self._discard_old()
        old, self._status = self._status, {}
        for run in self.runs:
            _move([run.path, final_model(run)], self._old)
        try:
            self.write_status({})
            yield
        except BaseException as error:
            if self._old.exists() and (isinstance(error, UsageError) or not self.runs):
                for run in self.runs:
                    _clear(run)
                    shutil.rmtree(run.path, ignore_errors=True)
                _move(self._old.iterdir(), self.path)
                self._status = old
                self.write_status({})
            raise
        finally:
            self._discard_old()

    def _discard_old(self) -> None:
        """Its own files, that is. Any others go back to where they were."""
        for file in self._old.glob("*/config.yaml"):
            _clear(RunFolder(file.parent))
        for file in self._old.glob("*/**/[!.]*"):
            home = self.path / file.relative_to(self._old)
            _move([file] if file.is_file() else [], home.parent)
        shutil.rmtree(self._old, ignore_errors=True)

    def open_events(self, name: str) -> EventFile:
        return EventFile(self.behaviour(name).path, _EVENTS)

    @property
    def lessons(self) -> dict[str, int]:
        entries = ((name, x) for name, x in self._status.items() if isinstance(x, dict))
        return {
            name: x["lesson_num"] for name, x in entries if isinstance(x.get("lesson_num"), int)
        }

    def record_model(self, name: str, step: int, notes: dict[str, Any]) -> None:
        """It lists the behaviour's models that are left, with the new one last."""
        run, own = self.behaviour(name), self._status.setdefault(name, {})
        models, state = models_in(run), str(run.checkpoints.folder / str(step))
        entry = {"steps": step, "file_path": str(models[step]), "reward": notes.pop("reward")}
        entry |= {"creation_time": time.time(), "auxillary_file_paths": [state]}
        earlier = (x for x in own.get("checkpoints", ()) if x["steps"] in models.keys() - {step})
        final = entry | {"file_path": str(final_model(run))}
        own |= notes | {"checkpoints": [*earlier, entry], "final_checkpoint": final}

    def write_status(self, lessons: dict[str, int]) -> None:
        for name, number in lessons.items():
            self._status.setdefault(name, {})["lesson_num"] = number
        self._status["metadata"] = {
            "stats_format_version": "0.3.0",
            "canter_version": importlib.metadata.version("canter"),
            "canter_format": VERSION,
        }
        self.write(self._status_file, json.dumps(self._status, indent=2))

    def write(self, file: Path, text: str) -> None:
        with replacing(file) as scratch:
            scratch.write_text(text, encoding="utf-8")


def _clear(run: RunFolder) -> None:
    for file in (*run.path.glob(_EVENTS), *models_in(run).values(), final_model(run)):
        with writing(file):
            file.unlink(missing_ok=True)
    run.clear()


def _move(paths: Iterable[Path], folder: Path) -> None:
    for path in list(filter(Path.exists, paths)):
        with writing(path):
            folder.mkdir(parents=True, exist_ok=True)
            path.replace(folder / path.name)


def final_model(run: RunFolder) -> Path:
    return run.path.with_name(f"{run.path.name}.onnx")


def models_in(run: RunFolder) -> dict[int, Path]:
    """By step."""
    pattern = re.compile(rf"{re.escape(run.path.name)}-(\d+)\.onnx")
    matches = ((pattern.fullmatch(file.name), file) for file in run.path.glob("*.onnx"))
    return {int(match[1]): file for match, file in matches if match}


class ModelArchive(Archive):
    """It writes a model for Unity with each checkpoint, and tells `on_model` of its step."""

    has_events = False
    resume_command = "the same command, and --resume"

    def __init__(
        self,
        on_model: Callable[[int], None],
        folder: RunFolder,
        settings: Settings,
        checksums: dict[str, int],
        reported_step: int,
    ) -> None:
        super().__init__(folder, settings, checksums, reported_step)
        self._on_model = on_model
        self._exported: int | None = None

    def save(
        self,
        policy: Policy,
        provenance: Provenance,
        tensors: Tensors,
        ledger: Ledger,
        layout: Layout,
    ) -> None:
        super().save(policy, provenance, tensors, ledger, layout)
        if ledger.step:
            self.export()

    def export(self) -> None:
        """The latest saved agent, unless that is done."""
        run, (policy, provenance) = self._folder, read_agent(self._folder.agent)
        if self._exported == provenance.step:
            return
        self._exported = provenance.step
        model = run.path / f"{run.path.name}-{provenance.step}.onnx"
        log.debug(export_policy(policy, provenance, model, "unity"))
        with replacing(final_model(run)) as scratch:
            shutil.copyfile(model, scratch)
        kept = run.checkpoints.steps()
        for file in (x for step, x in models_in(run).items() if step not in kept and x != model):
            with writing(file):
                file.unlink()
        self._on_model(provenance.step)
        log.info(f"Exported {final_model(run)} at step {provenance.step:,}.")
