"""What an agent remembers of its run, so that `canter.resume(agent)` can go on from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from canter.agent.agent import Agent
from canter.core.errors import UsageError, resume_hint
from canter.core.settings import Values
from canter.runs.folder import RunFolder
from canter.training.job import Job
from canter.training.snapshot import Snapshot


@dataclass(frozen=True)
class Continuation:
    """The end of an agent's run: in its folder if it has one, and otherwise in memory."""

    env: object
    """The environment or the factory that came from Python, or None if settings name it."""
    eval_env: object
    folder: RunFolder | None = None
    newest_checkpoint: Values = field(default_factory=dict)
    """The JSON body of the folder's newest checkpoint, by which a later change is noticed."""
    snapshots: dict[str, Snapshot] = field(default_factory=dict)
    """Without a folder, each behaviour's job by name. The agent's own is the first."""

    @staticmethod
    def of(agent: Agent) -> "Continuation":
        """Return the continuation of `agent`, or raise a `UsageError` that says why it has none."""
        if not isinstance(found := agent.continuation, Continuation):
            raise UsageError(
                "this agent is only a policy, as it is not from canter.train or canter.resume. "
                "Give canter.resume its run's folder, or train a new run with warm_start=."
            )
        if found.folder and found.folder.checkpoints.newest_body() != found.newest_checkpoint:
            raise UsageError(
                f"{found.folder.path} has changed since this agent was returned. Go on from its "
                f"present state with {resume_hint(found.folder.path)}. To go on from one agent "
                "several times, train it without `out`."
            )
        return found


def hand_over(jobs: Sequence[Job], env: object, eval_env: object) -> Agent:
    """Return the agent of a run whose `jobs` have stopped, with its history and its continuation.

    That is the run's result, or the latest agent if the run was interrupted. In a scene, it is the
    agent of the first behaviour, whose job stores the scene.
    """
    first, *others = sorted(jobs, key=lambda job: not job.options.stores_scene)
    agent = first.result or first.agent()
    agent.history = first.history()
    if not first.writer or first.is_staged:
        snapshots = {job.behaviour: job.snapshot() for job in (first, *others)}
        agent.continuation = Continuation(env, eval_env, snapshots=snapshots)
    else:
        folder = RunFolder(first.writer.folder.path.absolute())
        agent.continuation = Continuation(env, eval_env, folder, folder.checkpoints.newest_body())
    return agent
