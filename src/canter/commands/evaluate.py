"""Scoring an agent in an environment that settings describe."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Literal

from canter.agent.agent import Agent
from canter.collect.acting_policy import ActingPolicy
from canter.commands.evaluate_multiagent import OtherPolicies, RenderOptions, score_in_scene
from canter.config.layers import SettingLayers
from canter.config.resolve import provisional_settings
from canter.config.settings import Settings
from canter.config.targets import add_target
from canter.core.errors import UsageError, canonical
from canter.envs.cameras import choose_opengl
from canter.envs.checks.instances import check_instances
from canter.envs.factory import EnvFactory
from canter.envs.multiagent.opening import is_scene
from canter.envs.opening import Envs, open_envs
from canter.evaluation.scores import Evaluator, Score, evaluation_lanes
from canter.evaluation.video import VideoRecorder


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
    layers = SettingLayers()
    given = add_target(layers, target)
    layers.add({} if settings is None else settings, "settings")
    layers.add({"evaluation.episodes": episodes, "seed": seed}, "")
    show = None if video is None else RenderOptions(Path(video))
    is_random = isinstance(against, str) and canonical(against, ["random"]) == "random"
    if not (against is None or is_random or isinstance(against, Agent)):
        raise UsageError("`against` should be an Agent or 'random'. Use canter.load first.")
    rivals = [against] if isinstance(against, Agent) else []
    ours, theirs = ({x.behaviour.name: x.policy for x in side} for side in (companions, rivals))
    cast = OtherPolicies(ours, None if against is None else theirs)
    motion = None if bvh is None else Path(bvh)
    return score_agent(agent, layers, given, show, cast, motion, deterministic=deterministic)


def score_agent(
    agent: Agent,
    layers: SettingLayers,
    given: Any,
    show: RenderOptions | None,
    cast: OtherPolicies,
    bvh: Path | None = None,
    *,
    deterministic: bool,
) -> Score:
    """Over the draft's `evaluation.episodes`, from its `seed`."""
    if show:
        choose_opengl()
    with arena(agent, layers, given) as (settings, factory, envs), ExitStack() as stack:
        limit, episodes = settings.evaluation.max_steps, settings.evaluation.episodes
        acting_policy = ActingPolicy(agent.policy, deterministic=deterministic)
        if bvh:
            from canter.commands.clips import write_performance  # SciPy is slow to import.

            write_performance(acting_policy, factory, settings, bvh)
        if envs is None:
            return score_in_scene(
                agent.policy, cast, settings, factory, show, deterministic=deterministic
            )
        if cast.opponents is not None:
            raise UsageError(
                f"{factory.label} has a single agent, so there is nobody to play against."
            )
        if show:
            factory.built.clear()  # An environment object serves both, one after the other.
            video_recorder = VideoRecorder.open(
                factory, limit, stack, show.file, on_screen=show.on_screen, fresh=False
            )
            video_recorder.film(acting_policy, show.episodes, settings.seed, show.file)
        return Evaluator(envs, limit).score(
            agent.policy, episodes, settings.seed, deterministic=deterministic
        )


@contextmanager
def arena(
    agent: Agent, layers: SettingLayers, given: Any, *, keeps_info: bool = False
) -> Iterator[tuple[Settings, EnvFactory, Envs | None]]:
    """Environments that the agent can play. They may keep the `info` that hindsight needs.

    None for a scene, which the caller opens.
    """
    layers.load_plugins()
    settings = provisional_settings(layers, {"env": agent.behaviour.env_settings})
    with layers.locating():
        factory = EnvFactory.find(settings.env, given)
        if is_scene(factory):
            yield settings, factory, None
            return
        if keeps_info and settings.hindsight:
            factory = dataclasses.replace(factory, info=settings.hindsight.info)
        wanted = 1 if factory.is_object else min(settings.env.count, settings.evaluation.episodes)
        factory = check_instances(factory, wanted, may_use_processes=False)
        most = min(settings.env.count, factory.max_instances or settings.env.count)
        lanes = evaluation_lanes(settings.evaluation.episodes, most)
        with closing(open_envs(factory, 1 if factory.is_object else lanes)) as envs:
            if conflict := agent.policy.conflict_with(envs.env_info.behaviour, acting_only=True):
                raise UsageError(f"this agent cannot play {factory.label}: {conflict}")
            yield settings, factory, envs
