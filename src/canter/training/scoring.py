"""Scoring an agent in an environment that settings describe."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from canter.agent.agent import Agent
from canter.agent.evaluation import Evaluator, Score, evaluation_lanes
from canter.core.errors import UsageError
from canter.envs.opening import open_envs
from canter.envs.source import Source
from canter.training.draft import Draft
from canter.training.targets import add_target


def evaluate(
    agent: Agent,
    target: Any,
    episodes: int = 20,
    seed: int = 0,
    *,
    deterministic: bool = True,
    settings: Mapping[str, Any] | None = None,
) -> Score:
    """Play whole episodes, the `i`th of them reset with the seed `seed + i`.

    Args:
        agent: From `train`, `resume` or `load`. Evaluation never changes it.
        target: Anything that `train` takes. A run's `config.yaml` gives its own environment.
        episodes: How many.
        seed: Of the first episode, and of any actions that are drawn.
        deterministic: Take the most likely action, or else draw one.
        settings: Such as `{"env": {"kwargs": ...}}` or `{"evaluation": {"max_steps": 5000}}`.
    """
    if not isinstance(agent, Agent):
        raise UsageError(f"expected an Agent, not {type(agent).__name__}. Use canter.load first.")
    draft = Draft()
    given = add_target(draft, target)
    draft.add({} if settings is None else settings, "settings")
    return score_agent(agent, draft, given, episodes, seed, deterministic=deterministic)


def score_agent(
    agent: Agent, draft: Draft, given: Any, episodes: int, seed: int, *, deterministic: bool
) -> Score:
    behaviour = agent.behaviour
    draft.add({"evaluation.episodes": episodes, "seed": seed}, "")
    draft.load_plugins()
    settings = draft.provisional({"env": behaviour.env_settings})
    episodes = settings.evaluation.episodes
    with draft.locating():
        source = Source.find(settings.env, given)
        lanes = 1 if source.is_object else evaluation_lanes(episodes, settings.env.count)
        with closing(open_envs(source, lanes)) as envs:
            if conflict := agent.policy.conflict_with(envs.task.behaviour, acting_only=True):
                raise UsageError(f"this agent cannot play {source.label}: {conflict}")
            evaluator = Evaluator(envs, settings.evaluation.max_steps)
            return evaluator.score(
                agent.policy, episodes, settings.seed, deterministic=deterministic
            )
