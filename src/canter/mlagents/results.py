"""The results folder of `mlagents-learn`. Each behaviour's folder in it is a run of Canter's."""

import importlib.metadata
import json
import logging
import re
import time
from collections.abc import Mapping
from pathlib import Path

from canter.core.errors import UsageError
from canter.runs.events import EventFile
from canter.runs.files import replacing
from canter.runs.folder import RunFolder, folder_name

log = logging.getLogger(__name__)

VERSION = 1
"""The format version of what Canter adds to `training_status.json`."""
_EVENTS = "events.out.tfevents.*.canter-unity"


class ResultsFolder:
    """The folder `results/RUN_ID`, with the status file that ML-Agents' tools read."""

    def __init__(self, path: Path) -> None:
        self.path, self.logs = path, path / "run_logs"
        self.configuration, self.timers = path / "configuration.yaml", self.logs / "timers.json"
        self._status_file = self.logs / "training_status.json"
        try:
            self._status = json.loads(self._status_file.read_bytes())
            self._is_marked = "canter_version" in self._status["metadata"]
        except (OSError, ValueError, LookupError, TypeError):
            self._is_marked = False
        self._status = self._status if self._is_marked else {}

    @property
    def runs(self) -> list[RunFolder]:
        """The run folder of each behaviour that has been trained here."""
        found = (RunFolder(file.parent) for file in sorted(self.path.glob("*/config.yaml")))
        return list(filter(_is_behaviour, found))

    def behaviour(self, name: str) -> RunFolder:
        return RunFolder(self.path / folder_name(name))

    def check_is_canters(self, fix: str) -> None:
        """Raise a `UsageError` if another program wrote this folder. `fix` ends the message.

        Canter cannot read the weights of `mlagents-learn`, and never changes its files.
        """
        if weights := next(self.path.glob("*/*.pt"), None):
            raise UsageError(
                f"{self.path} was written by mlagents-learn. Canter cannot continue from its .pt "
                f"files, such as {weights.name}, and leaves them as they are. {fix}"
            )
        is_used = self.path.is_file() or any(self.path.glob("[!.]*"))
        if is_used and not (self._is_marked or any(x.agent.exists() for x in self.runs)):
            raise UsageError(f"{self.path} holds something that Canter did not write. {fix}")

    def check_ready(self, *, resume: bool, force: bool) -> None:
        """Refuse a folder that does not suit the flags `--resume` and `--force`."""
        self.check_is_canters("Choose another --run-id.")
        if resume and not self.runs:
            raise UsageError(f"there is no run to resume in {self.path}. Check --run-id.")
        if self.runs and not (resume or force):
            raise UsageError(
                f"{self.path} already holds a run. Continue it with --resume, replace it with "
                "--force, or choose another --run-id."
            )

    @property
    def has_updated(self) -> bool:
        """Whether some behaviour has a checkpoint from after its first update."""
        counters = (run.checkpoints.newest_body().get("ledger", {}) for run in self.runs)
        return any(each.get("updates") for each in counters)

    def own_files(self) -> list[Path]:
        """Return every file that Canter wrote here, except the Unity players' logs."""
        notes = (x for x in self._status.values() if isinstance(x, dict))
        listed = {Path(x["file_path"]).name for own in notes for x in own.get("checkpoints", ())}
        files = [self.configuration, self.timers]
        for run in self.runs:
            steps, models = run.checkpoints.steps(), models_in(run).items()
            files += (file for step, file in models if step in steps or file.name in listed)
            files += [final_model(run), *run.path.glob(_EVENTS), *run.own_files()]
        return [file for file in dict.fromkeys([*files, self._status_file]) if file.is_file()]

    def clear_status(self) -> None:
        self._status = {}
        self.write_status({})

    def open_events(self, name: str) -> EventFile:
        return EventFile(self.behaviour(name).path, _EVENTS)

    @property
    def lessons(self) -> dict[str, int]:
        """By parameter, the number of the lesson that the stored run had reached."""
        entries = ((name, x) for name, x in self._status.items() if isinstance(x, dict))
        return {
            name: x["lesson_num"] for name, x in entries if isinstance(x.get("lesson_num"), int)
        }

    def record_model(self, name: str, step: int, notes: dict[str, float | None]) -> None:
        """Add the model that the behaviour `name` exported at `step` to the in-memory status.

        The model becomes the `final_checkpoint`, and earlier models whose files are gone are
        removed from the list. `reward` is popped from `notes` and stored with the model. Any other
        notes, such as `elo`, are stored with the behaviour. `write_status` saves the status.
        """
        run, own = self.behaviour(name), self._status.setdefault(name, {})
        models, state = models_in(run), str(run.checkpoints.folder / str(step))
        entry = {"steps": step, "file_path": str(models[step]), "reward": notes.pop("reward")}
        entry |= {"creation_time": time.time(), "auxillary_file_paths": [state]}
        earlier = (x for x in own.get("checkpoints", ()) if x["steps"] in models.keys() - {step})
        final = entry | {"file_path": str(final_model(run))}
        own |= notes | {"checkpoints": [*earlier, entry], "final_checkpoint": final}

    def write_status(self, lessons: Mapping[str, int]) -> None:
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


def _is_behaviour(run: RunFolder) -> bool:
    """Whether this is a behaviour's own run, and not a user's folder or renamed copy of a run."""
    name = run.checkpoints.newest_body().get("agent", {}).get("behaviour", {}).get("name")
    return folder_name(name) == run.path.name if name else run.is_run() or run.agent.exists()


def final_model(run: RunFolder) -> Path:
    """The path of the behaviour's latest model, beside its folder."""
    return run.path.with_name(f"{run.path.name}.onnx")


def models_in(run: RunFolder) -> dict[int, Path]:
    """The behaviour's exported models, by step."""
    pattern = re.compile(rf"{re.escape(run.path.name)}-(\d+)\.onnx")
    matches = ((pattern.fullmatch(file.name), file) for file in run.path.glob("*.onnx"))
    return {int(match[1]): file for match, file in matches if match}
