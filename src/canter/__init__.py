"""Fast reinforcement learning on JAX, with runs that resume bit for bit."""

import importlib
from typing import TYPE_CHECKING, Any

from canter.core.system import import_time as _import_time  # noqa: F401
from canter.tasks import register_tasks

if TYPE_CHECKING:
    from canter.agent.agent import Agent, load
    from canter.commands.compose import compose
    from canter.commands.estimate import estimate
    from canter.commands.evaluate import evaluate
    from canter.commands.load_critic import load_critic
    from canter.commands.train import resume, train
    from canter.core.errors import CanterError, RunError, UsageError
    from canter.evaluation.estimates import Estimate
    from canter.evaluation.scores import Score
    from canter.report.document import make_report
    from canter.sb3.importing import import_sb3
    from canter.training.reports import Report
    from canter.tuning.tune import SearchResult, tune

__all__ = [
    "Agent",
    "CanterError",
    "Estimate",
    "Report",
    "RunError",
    "Score",
    "SearchResult",
    "UsageError",
    "compose",
    "estimate",
    "evaluate",
    "import_sb3",
    "load",
    "load_critic",
    "make_report",
    "resume",
    "train",
    "tune",
]

# Names are imported on first use, so that `canter --help` and worker processes never load JAX.
_HOMES = {
    "Agent": "agent.agent",
    "CanterError": "core.errors",
    "Estimate": "evaluation.estimates",
    "Report": "training.reports",
    "RunError": "core.errors",
    "Score": "evaluation.scores",
    "SearchResult": "tuning.tune",
    "UsageError": "core.errors",
    "compose": "commands.compose",
    "estimate": "commands.estimate",
    "evaluate": "commands.evaluate",
    "import_sb3": "sb3.importing",
    "load": "agent.agent",
    "load_critic": "commands.load_critic",
    "make_report": "report.document",
    "resume": "commands.train",
    "train": "commands.train",
    "tune": "tuning.tune",
}

register_tasks()


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("canter")
    if name not in _HOMES:
        raise AttributeError(f"module 'canter' has no attribute {name!r}")
    return getattr(importlib.import_module(f"canter.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
