"""The trackers that `--track` can name, and the environment variables that their clients get."""

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from canter.core.errors import UsageError, canonical, for_caller, require_extra, suggest


def _wandb_variables() -> dict[str, str]:
    """The caller's variables, with the project, server and mode of a run that the caller has open.

    Without those, a caller's offline run would not keep Canter's run offline.
    """
    # These tie a process to the caller's own run.
    own = ("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH")
    variables = {name: value for name, value in os.environ.items() if name not in own}
    if run := getattr(sys.modules.get("wandb"), "run", None):
        found = {
            "WANDB_MODE": "online" if run.settings.mode == "shared" else run.settings.mode,
            "WANDB_BASE_URL": run.settings.base_url,
            "WANDB_API_KEY": run.settings.api_key,
            "WANDB_ENTITY": run.settings.entity,
            "WANDB_PROJECT": run.settings.project,
            "WANDB_RUN_GROUP": run.settings.run_group,
            "WANDB_DIR": run.settings.root_dir,
        }
        variables |= {name: value for name, value in found.items() if value}
    return variables | {"WANDB_ERROR_REPORTING": "false"}


PARENT_RUN = "CANTER_MLFLOW_PARENT_RUN"
"""The variable that holds the id of the MLflow run that the caller has open."""


def _mlflow_variables() -> dict[str, str]:
    """The caller's variables, to which `set_tracking_uri` and `set_experiment` write too."""
    # The uploader tries again by itself. MLflow's own retries would hide a failure for minutes.
    variables = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"} | dict(os.environ)
    # A folder called `mlflow` imports too, and has no functions.
    if run := getattr(sys.modules.get("mlflow"), "active_run", lambda: None)():
        variables.pop("MLFLOW_EXPERIMENT_NAME", None)
        variables |= {PARENT_RUN: run.info.run_id, "MLFLOW_EXPERIMENT_ID": run.info.experiment_id}
    return variables | {"MLFLOW_DISABLE_TELEMETRY": "true"}


class TrackerKind(NamedTuple):
    """One tracker. Its name is also that of its client's module, and of Canter's extra."""

    run_class: str
    """The `TrackedRun`, as `module:name`. Only the uploader imports it."""
    variables: Callable[[], dict[str, str]]


TRACKERS = {
    "wandb": TrackerKind("canter.trackers.wandb_run:WandbRun", _wandb_variables),
    "mlflow": TrackerKind("canter.trackers.mlflow_run:MlflowRun", _mlflow_variables),
}


def find_tracker(name: object) -> str:
    """Return the tracker's key in `TRACKERS`. Raises a `UsageError` if it is unknown or missing."""
    if (kind := canonical(str(name), TRACKERS)) not in TRACKERS:
        place = for_caller(command="--track", python="track")
        raise UsageError(f"{place}: {name!r} is not a tracker. {suggest(kind, TRACKERS)}")
    require_extra(kind, kind)
    return kind
