"""Fast reinforcement learning on JAX, with runs that resume bit for bit."""

import importlib
from typing import TYPE_CHECKING, Any

from canter.tasks import register_tasks

if TYPE_CHECKING:
    from canter.agent.agent import Agent, load
    from canter.agent.evaluation import Score
    from canter.core.errors import CanterError, RunError, UsageError
    from canter.training.composition import compose
    from canter.training.critic import load_critic
    from canter.training.reports import Report
    from canter.training.scoring import evaluate
    from canter.training.start import resume, train

__all__ = [
    "Agent",
    "CanterError",
    "Report",
    "RunError",
    "Score",
    "UsageError",
    "compose",
    "evaluate",
    "load",
    "load_critic",
    "resume",
    "train",
]

# Names are imported on first use, so that `canter --help` and worker processes never load JAX.
_HOMES = {
    "Agent": "agent.agent",
    "CanterError": "core.errors",
    "Report": "training.reports",
    "RunError": "core.errors",
    "Score": "agent.evaluation",
    "UsageError": "core.errors",
    "compose": "training.composition",
    "evaluate": "training.scoring",
    "load": "agent.agent",
    "load_critic": "training.critic",
    "resume": "training.start",
    "train": "training.start",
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
