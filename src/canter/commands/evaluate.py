"""`canter eval` and `canter.evaluate`: scoring an agent in the environment that settings name."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal, NamedTuple

from canter.agent.agent import Agent
from canter.collect.acting_policy import ActingPolicy
from canter.config.humanoid import env_of_agent
from canter.config.layers import SettingLayers
from canter.config.resolve import provisional_settings
from canter.config.settings import Settings
from canter.config.targets import add_target
from canter.core.errors import UsageError, canonical, setting_hint
from canter.envs.cameras import choose_opengl
from canter.envs.checks.instances import check_instances
from canter.envs.factory import EnvFactory
from canter.envs.multiagent.base import MultiAgentEnv
from canter.envs.multiagent.opening import is_scene, open_scene
from canter.envs.opening import open_envs
from canter.evaluation.matches import match_score, plan_match
from canter.evaluation.multiagent import SceneEpisodeRunner
from canter.evaluation.play import EpisodeRunner, episode_limit
from canter.evaluation.runners import episode_runner
from canter.evaluation.scores import Evaluator, Score, evaluation_lanes
from canter.evaluation.video import GameCamera, RenderOptions, VideoRecorder
from canter.networks.policy import Policy

log = logging.getLogger(__name__)


class OtherPolicies(NamedTuple):
    """The policies that play beside and against the evaluated one in a scene, by behaviour."""

    companions: Mapping[str, Policy] = {}
    opponents: Mapping[str, Policy] | None = None
    """The opponents' policies. None if there is no match, and empty for random opponents."""


class MotionFiles(NamedTuple):
    """The files to write a character's motion to, and the skeleton to write it on."""

    bvh: str | os.PathLike[str] | None = None
    gltf: str | os.PathLike[str] | None = None
    skeleton: str | None = None
    """`source` or `humanoid`. None leaves the choice to each format's writer."""


def evaluate(
    agent: Agent,
    target: object,
    episodes: int = 20,
    seed: int = 0,
    *,
    deterministic: bool = True,
    settings: Mapping[str, object] | None = None,
    video: str | os.PathLike[str] | None = None,
    against: Agent | Literal["random"] | None = None,
    companions: Iterable[Agent] = (),
    bvh: str | os.PathLike[str] | None = None,
    gltf: str | os.PathLike[str] | None = None,
    skeleton: Literal["source", "humanoid"] | None = None,
) -> Score:
    """Play whole episodes, the `i`th of them reset with the seed `seed + i`, and return the score.

    Args:
        agent: From `train`, `resume` or `load`. Evaluation never changes it.
        target: Anything that `train` takes. A run's `config.yaml` gives the environment that
            the run evaluates in.
        episodes: How many to play. In a PettingZoo environment, this is a number of games.
        seed: The seed of the first episode. An episode's sampled actions derive from its seed too.
        deterministic: Take the most likely action, or else sample one.
        settings: Such as `{"env": {"kwargs": ...}}` or `{"evaluation": {"max_steps": 5000}}`.
        video: An .mp4 or .gif file, into which the first episode is played once more.
        against: In a scene with teams, the opponent. The score then has wins, draws and losses.
        companions: The agents of a scene's other behaviours, which otherwise act at random.
        bvh: For `canter/Mimic-v0`, a .bvh file for the character's motion in the first episode.
        gltf: A .glb or .gltf file for the same motion.
        skeleton: Write it on the skeleton of the clip's own file, or on the humanoid's. By default
            `gltf` gets the source's, and `bvh` the humanoid's.
    """
    if not isinstance(agent, Agent):
        raise UsageError(f"expected an Agent, not {type(agent).__name__}. Use canter.load first.")
    layers = SettingLayers()
    given = add_target(layers, target)
    layers.add({} if settings is None else settings, "settings")
    layers.add({"evaluation.episodes": episodes, "seed": seed}, "")
    render = None if video is None else RenderOptions(Path(video))
    is_random = isinstance(against, str) and canonical(against, ["random"]) == "random"
    if not (against is None or is_random or isinstance(against, Agent)):
        raise UsageError("`against` should be an Agent or 'random'. Use canter.load first.")
    opponents = {against.behaviour.name: against.policy} if isinstance(against, Agent) else {}
    others = OtherPolicies(
        {companion.behaviour.name: companion.policy for companion in companions},
        None if against is None else opponents,
    )
    motion = MotionFiles(bvh, gltf, skeleton)
    return score_agent(agent, layers, given, render, others, motion, deterministic=deterministic)


def score_agent(
    agent: Agent,
    layers: SettingLayers,
    given: object,
    render: RenderOptions | None,
    others: OtherPolicies,
    motion: MotionFiles,
    *,
    deterministic: bool,
) -> Score:
    """Score `agent` over `evaluation.episodes` episodes, starting from the `seed` in `layers`.

    `render` also films or displays the first episodes, and `motion` names the files for the
    character's motion.

    `given` is the environment or the factory that came from Python, if there is one.
    """
    if render:
        render.check()
        choose_opengl()
    writers = {}
    if motion != MotionFiles():
        from canter.commands.clips import motion_writers, write_motion  # SciPy is slow to import.

        writers = motion_writers(*motion)
    if held_out := layers.get("evaluation.env"):
        provisional_settings(layers)  # For its errors, which name the keys as they were written.
        layers, given = layers.for_evaluation(), None if held_out.get("id") else given
        if given is None and layers.get("env.id") is None:
            raise UsageError(
                "the run was evaluated in a Python object. Give that to canter.evaluate, or name "
                f"an environment with {setting_hint('env.id', 'ID')}."
            )
        log.info(f"Playing the environment as evaluation.env changes it: {', '.join(held_out)}.")
    settings, factory = find_environment(agent, layers, given)
    limit, count = settings.evaluation.max_steps, settings.evaluation.episodes
    policy = ActingPolicy(agent.policy, deterministic=deterministic)
    with layers.locating(), ExitStack() as stack:
        runner, recorder = open_runner(agent.policy, settings, factory, others, stack, render)
        if writers:
            write_motion(policy, factory, settings, writers)
        if render and recorder:
            # A match has no teams for games beyond its last.
            shown = render.episodes if others.opponents is None else min(render.episodes, count)
            recorder.film(policy, shown, settings.seed, render.file)
        evaluator = Evaluator(runner, limit)
        if not (isinstance(runner, SceneEpisodeRunner) and runner.match):
            return evaluator.score(agent.policy, count, settings.seed, deterministic=deterministic)
        played = evaluator.play(agent.policy, count, settings.seed, deterministic=deterministic)
        return match_score(runner.match, runner.points, played, episode_limit(runner, limit))


def find_environment(
    agent: Agent, layers: SettingLayers, given: object
) -> tuple[Settings, EnvFactory]:
    """Load the plugins, and return the settings and the factory of the environment to play in.

    The `env` settings that `agent` was trained under serve as defaults.
    """
    layers.load_plugins()
    settings = provisional_settings(layers, {"env": env_of_agent(layers, agent.behaviour)})
    with layers.locating():
        return settings, EnvFactory.find(settings.env, given)


def open_runner(
    policy: Policy,
    settings: Settings,
    factory: EnvFactory,
    others: OtherPolicies,
    stack: ExitStack,
    render: RenderOptions | None = None,
    *,
    keeps_info: bool = False,
) -> tuple[EpisodeRunner, VideoRecorder | None]:
    """Open environments for `policy`, and return their runner and a video recorder.

    The recorder is None without `render`. `stack` closes both. With `keeps_info`, steps carry the
    `info` values that hindsight needs.
    """
    if is_scene(factory):
        return _open_scene_runner(policy, settings, factory, others, stack, render)
    if others.opponents is not None:
        raise UsageError(f"{factory.label} has a single agent, so there is nobody to play against.")
    if keeps_info and settings.hindsight:
        factory = dataclasses.replace(factory, info=settings.hindsight.info)
    count, episodes = 1 if factory.is_object else settings.env.count, settings.evaluation.episodes
    factory = check_instances(factory, min(count, episodes), may_use_processes=False)
    lanes = evaluation_lanes(episodes, min(count, factory.max_instances or count))
    envs = stack.enter_context(closing(open_envs(factory, lanes)))
    if conflict := policy.conflict_with(envs.env_info.behaviour, acting_only=True):
        raise UsageError(f"this agent cannot play {factory.label}: {conflict}")
    if not render:
        return episode_runner(envs), None
    factory.built.clear()  # An environment object is filmed and then scored.
    limit = settings.evaluation.max_steps
    return episode_runner(envs), VideoRecorder.open(factory, limit, stack, render, fresh=False)


def _open_scene_runner(
    policy: Policy,
    settings: Settings,
    factory: EnvFactory,
    others: OtherPolicies,
    stack: ExitStack,
    render: RenderOptions | None,
) -> tuple[EpisodeRunner, VideoRecorder | None]:
    factory, seed = factory.with_settings(count=1, workers=0), settings.seed
    evaluation, is_contest, match = settings.evaluation, others.opponents is not None, None
    if camera := render and GameCamera(factory, seed, stack, is_contest=is_contest):
        scene: MultiAgentEnv = camera.scene
    else:
        scene = stack.enter_context(closing(open_scene(factory, seed, is_contest=is_contest)))
    if others.opponents is not None:
        match = plan_match(scene, policy, others.companions, others.opponents, evaluation.episodes)
    runner = SceneEpisodeRunner(scene, lambda: others.companions, match)
    if not (render and camera):
        return runner, None
    return runner, VideoRecorder(camera, runner, evaluation.max_steps, has_window=render.on_screen)
