"""Scoring an agent in an environment that settings describe."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Literal

from canter.agent.agent import Agent
from canter.agent.evaluation import Evaluator, Score, evaluation_lanes
from canter.agent.filming import Filmer
from canter.collect.chooser import Chooser
from canter.core.errors import UsageError, canonical
from canter.envs.cameras import choose_opengl
from canter.envs.instances import check_instances
from canter.envs.opening import Envs, open_envs
from canter.envs.scenes import is_scene
from canter.envs.source import Source
from canter.training.draft import Draft
from canter.training.scene_scoring import Cast, Show, score_in_scene
from canter.training.settings import Settings
from canter.training.targets import add_target


def evaluate(
    agent: Agent,
    target: Any,
    episodes: int = 20,
    seed: int = 0,
    *,
    deterministic: bool = True,
    settings: Mapping[str, Any] | None = None,
    video: str | os.PathLike[str] | None = None,
    against: Agent | Literal["random"] | None = None,
    companions: Iterable[Agent] = (),
    bvh: str | os.PathLike[str] | None = None,
) -> Score:
    """Play whole episodes, the `i`th of them reset with the seed `seed + i`.

    Args:
        agent: From `train`, `resume` or `load`. Evaluation never changes it.
        target: Anything that `train` takes. A run's `config.yaml` gives its own environment.
        episodes: How many.
        seed: Of the first episode, and of any actions that are drawn.
        deterministic: Take the most likely action, or else draw one.
        settings: Such as `{"env": {"kwargs": ...}}` or `{"evaluation": {"max_steps": 5000}}`.
        video: An .mp4 or .gif file, into which the first episode is played once more.
        against: In a scene with teams, the opponent. The score then has wins, draws and losses.
        companions: The agents of a scene's other behaviours, which otherwise act at random.
        bvh: For `canter/Mimic-v0`, a file for the character's motion in the first episode.
    """
    if not isinstance(agent, Agent):
        raise UsageError(f"expected an Agent, not {type(agent).__name__}. Use canter.load first.")
    draft = Draft()
    given = add_target(draft, target)
    draft.add({} if settings is None else settings, "settings")
    draft.add({"evaluation.episodes": episodes, "seed": seed}, "")
    show = None if video is None else Show(Path(video))
    is_random = isinstance(against, str) and canonical(against, ["random"]) == "random"
    if not (against is None or is_random or isinstance(against, Agent)):
        raise UsageError("`against` should be an Agent or 'random'. Use canter.load first.")
    rivals = [against] if isinstance(against, Agent) else []
    ours, theirs = ({x.behaviour.name: x.policy for x in side} for side in (companions, rivals))
    cast = Cast(ours, None if against is None else theirs)
    motion = None if bvh is None else Path(bvh)
    return score_agent(agent, draft, given, show, cast, motion, deterministic=deterministic)


def score_agent(
    agent: Agent,
    draft: Draft,
    given: Any,
    show: Show | None,
    cast: Cast,
    bvh: Path | None = None,
    *,
    deterministic: bool,
) -> Score:
    """Over the draft's `evaluation.episodes`, from its `seed`."""
    if show:
        choose_opengl()
    with arena(agent, draft, given) as (settings, source, envs), ExitStack() as stack:
        limit, episodes = settings.evaluation.max_steps, settings.evaluation.episodes
        chooser = Chooser(agent.policy, deterministic=deterministic)
        if bvh:
            from canter.training.clips import write_performance  # SciPy is slow to import.

            write_performance(chooser, source, settings, bvh)
        if envs is None:
            return score_in_scene(
                agent.policy, cast, settings, source, show, deterministic=deterministic
            )
        if cast.opponents is not None:
            raise UsageError(
                f"{source.label} has a single agent, so there is nobody to play against."
            )
        if show:
            source.built.clear()  # An environment object serves both, one after the other.
            filmer = Filmer.open(
                source, limit, stack, show.file, on_screen=show.on_screen, fresh=False
            )
            filmer.film(chooser, show.episodes, settings.seed, show.file)
        return Evaluator(envs, limit).score(
            agent.policy, episodes, settings.seed, deterministic=deterministic
        )


@contextmanager
def arena(
    agent: Agent, draft: Draft, given: Any, *, keeps_info: bool = False
) -> Iterator[tuple[Settings, Source, Envs | None]]:
    """Environments that the agent can play. They may keep the `info` that hindsight needs.

    None for a scene, which the caller opens.
    """
    draft.load_plugins()
    settings = draft.provisional({"env": agent.behaviour.env_settings})
    with draft.locating():
        source = Source.find(settings.env, given)
        if is_scene(source):
            yield settings, source, None
            return
        if keeps_info and settings.hindsight:
            source = dataclasses.replace(source, info=settings.hindsight.info)
        wanted = 1 if source.is_object else min(settings.env.count, settings.evaluation.episodes)
        source = check_instances(source, wanted, may_use_processes=False)
        most = min(settings.env.count, source.max_instances or settings.env.count)
        lanes = evaluation_lanes(settings.evaluation.episodes, most)
        with closing(open_envs(source, 1 if source.is_object else lanes)) as envs:
            if conflict := agent.policy.conflict_with(envs.task.behaviour, acting_only=True):
                raise UsageError(f"this agent cannot play {source.label}: {conflict}")
            yield settings, source, envs
