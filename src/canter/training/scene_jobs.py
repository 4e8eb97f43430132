"""Building the jobs of a scene that `canter train` or `canter resume` is given."""

import copy
import dataclasses
import functools
from contextlib import closing, nullcontext

from canter.agent.file import read_agent
from canter.collect.multiagent.scene_runner import SceneRunner
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.config.settings import Settings
from canter.core.errors import SettingError, UsageError, for_caller
from canter.core.ranks import rank_count
from canter.core.seeds import Purpose, episode_seed
from canter.core.settings import Values
from canter.curricula.lessons import Lessons
from canter.curricula.settings import LessonSettings
from canter.envs.factory import EnvFactory
from canter.envs.multiagent.base import BehaviourInfo, MultiAgentEnv
from canter.envs.multiagent.opening import is_scene, open_scene
from canter.envs.multiagent.pettingzoo.env import PettingZooEnv
from canter.evaluation.multiagent import SceneEpisodeRunner
from canter.evaluation.scores import Evaluator
from canter.evaluation.video import GameCamera, VideoRecorder
from canter.learners.kinds import LEARNERS, is_offline
from canter.networks.policy import Policy
from canter.runs.folder import RunFolder
from canter.training.build.environments import scene_traits
from canter.training.build.evaluators import (
    blaming_evaluation_env,
    blaming_video_setting,
    evaluation_factory,
    evaluation_info,
    video_options,
)
from canter.training.build.findings import with_offsets
from canter.training.build.parts import JobParts, build_behaviour_parts
from canter.training.executors.multiagent import MultiAgentExecutor
from canter.training.hooks.curriculum import CurriculumHook, SamplerSender
from canter.training.job import Job, JobOptions
from canter.training.job_builder import JobBuilder, read_warm_start
from canter.training.resume_checks import check_fits_stored_agent


class SceneJobs:
    """Opens a scene, and builds a job for each of its behaviours when `executor` asks for one.

    The first behaviour has the run's folder, and each other one a folder inside it.
    """

    def __init__(
        self,
        builder: JobBuilder,
        layers: SettingLayers,
        factory: EnvFactory,
        inherited: Values,
        folder: RunFolder | None,
        eval_env: object = None,
        *,
        resumes: bool = False,
        force: bool = False,
    ) -> None:
        """`inherited` holds the default settings that come from a warm start's agent.

        `eval_env` is a game or a function from Python to evaluate in.
        """
        self._builder, self._layers, self._folder = builder, layers, folder
        self._resumes, self._force = resumes, force
        self._traits, self._inherited = scene_traits(factory), inherited
        self._settings = settings = resolve(layers, self._traits, inherited)
        _check_fits_a_scene(settings, factory)
        factory = with_offsets(layers, settings, factory)
        self._factory = factory.with_settings(count=settings.env.count)
        self._evaluation_factory = evaluation_factory(settings, factory, eval_env, builder.stack)
        self._scene = self._open(self._factory, episode_seed(settings.seed, Purpose.EPISODES))
        _check_teams_and_groups(settings, self._scene)
        self._runner, self._lessons = SceneRunner(self._scene), None
        if isinstance(settings.curriculum, LessonSettings):
            lessons = Lessons(settings.curriculum)
            sender = SamplerSender(lessons, self._scene, settings.seed)
            self._lessons = CurriculumHook(lessons, sender)
        self.executor = MultiAgentExecutor(self._runner, self._make_job, builder.interrupts)
        self._first = self._stored_first_behaviour(folder if resumes else None)
        if resumes and folder:
            runs = folder, *folder.others.values()
            self.executor.wait_for(runs, lambda name: settings.total_steps)

    def check(self, stored: RunFolder | None) -> None:
        """Raise what building the jobs would raise, and write nothing.

        This covers the behaviours that the scene knows from the start. `stored` is the run that the
        jobs would continue, if any.
        """
        first = self._stored_first_behaviour(stored)
        for name, info in self._scene.behaviours.items():
            run = stored and (stored if first in (None, name) else stored.beside(name))
            layers = copy.deepcopy(self._layers)
            if run and run is not stored and run.config.exists():
                layers = layers.over(run.config)
            build_behaviour_parts(layers, self._scene, info, self._traits, self._inherited)
            if run and first and run.agent.exists():
                check_fits_stored_agent(run, info.env_info.behaviour)

    def _stored_first_behaviour(self, stored: RunFolder | None) -> str | None:
        if stored and stored.agent.exists():
            name = read_agent(stored.agent)[0].behaviour.name
        elif not (name := next(iter(self._builder.snapshots), "")):
            return None
        if (behaviours := self._scene.behaviours) and name not in behaviours:
            raise SettingError(
                "env.agents",
                f"the run has the behaviour '{name}', and the environment now has "
                f"{', '.join(behaviours)}. This cannot change on resume.",
            )
        return name

    def _make_job(self, info: BehaviourInfo) -> Job:
        builder, layers, folder = self._builder, self._layers, self._folder
        self._first = self._first or info.name
        is_first = info.name == self._first
        lessons = self._lessons if is_first else None
        options = JobOptions(self._runner, is_first, lessons, shows_progress=is_first)
        if snapshot := builder.snapshots.get(info.name):
            layers = layers if is_first else layers.over(snapshot.layers().values)
            build_parts = functools.partial(self._build_parts, layers, info, self._inherited)
            return builder.continued_job(layers, build_parts, options, snapshot)
        if folder and not is_first:
            folder = folder.beside(info.name)
        if not (self._resumes and folder and folder.config.exists()):
            warm, inherited = read_warm_start(layers, info.name)
            layers = layers if is_first else _for_another(layers, info.name)
            parts = self._build_parts(layers, info, inherited)
            return builder.new_job(parts, options, warm, folder, force=self._force)
        if not is_first:
            builder.stack.enter_context(folder.locked())
            layers = layers.over(folder.config)
        build_parts = functools.partial(self._build_parts, layers, info, self._inherited)
        with layers.locating():
            return builder.resumed_job(layers, build_parts, options, folder)

    def _build_parts(
        self, layers: SettingLayers, info: BehaviourInfo, inherited: Values
    ) -> JobParts:
        parts = build_behaviour_parts(layers, self._scene, info, self._traits, inherited)
        if not (evaluation := parts.settings.evaluation).every:
            return parts
        scene, camera = self._evaluation_scene
        runner, limit = SceneEpisodeRunner(scene, self._policies), evaluation.max_steps
        recorder = VideoRecorder(camera, runner, limit) if camera else None
        evaluator = Evaluator(runner, limit)
        return dataclasses.replace(
            parts,
            evaluation_info=evaluation_info(parts.settings, parts.env_info, evaluator),
            evaluator=evaluator,
            video_recorder=recorder,
        )

    def _policies(self) -> dict[str, Policy]:
        """Return each behaviour's policy: its job's result if chosen, or else its latest policy."""
        return {job.behaviour: (job.result or job.trainer).policy for job in self.executor.jobs}

    @functools.cached_property
    def _evaluation_scene(self) -> tuple[MultiAgentEnv, GameCamera | None]:
        """A second instance of the scene, in which all behaviours are evaluated, and its camera."""
        settings, factory = (
            self._settings,
            self._evaluation_factory.with_settings(count=1, workers=0),
        )
        seed, is_held_out = episode_seed(settings.seed, Purpose.EVALUATION), settings.evaluation.env
        with blaming_evaluation_env() if is_held_out else nullcontext():
            beside = self._beside_held_out(factory) if is_held_out else self._scene
            if not settings.evaluation.video:
                return self._open(factory, seed, beside), None
            with blaming_video_setting():
                camera = GameCamera(factory, seed, self._builder.stack, beside)
        return camera.scene, camera

    def _beside_held_out(self, factory: EnvFactory) -> MultiAgentEnv | None:
        """Check the scene of `evaluation.env`, and return the `beside` to open it with."""
        if not is_scene(factory):
            raise SettingError("evaluation.env", f"{factory.label} has a single agent.")
        if not isinstance(scene := self._scene, PettingZooEnv):
            return scene  # Its players have taken some ports.
        if scene.has_one_instance and not self._settings.evaluation.has_own_env:
            problem = f"it needs a second instance, and {scene.label} can have only one."
            raise SettingError("evaluation.env", problem)
        return None  # Beside the training scene, it might be given one of that scene's instances.

    def _open(
        self, factory: EnvFactory, seed: int, beside: MultiAgentEnv | None = None
    ) -> MultiAgentEnv:
        scene = open_scene(factory, seed, beside, is_contest=self._settings.self_play is not None)
        return self._builder.stack.enter_context(closing(scene))


def _for_another(layers: SettingLayers, behaviour: str) -> SettingLayers:
    """Return the settings for a behaviour other than the scene's first.

    `layers` is returned unchanged unless it comes from a run's `config.yaml`, which describes the
    sensors of that run's first behaviour. Then this behaviour's own `config.yaml` replaces that
    file, or if there is none, `network.inputs` is removed.
    """
    if not (layers.file and (run := RunFolder(layers.file.parent)).agent.exists()):
        return layers
    if (file := run.beside(behaviour).config).exists():
        return layers.over(file)
    own = copy.deepcopy(layers)
    own.values.get("network", {}).pop("inputs", None)
    return own


def _check_fits_a_scene(settings: Settings, factory: EnvFactory) -> None:
    if rank_count() > 1:
        fix = for_caller(command="Drop --distributed.", python="Do not initialise jax.distributed.")
        raise UsageError(f"{factory.label} is a scene, which one process trains. {fix}")
    if is_offline(settings.learner.kind):
        problem = "bc needs no scene. Give the demonstrations as the target."
        raise SettingError("learner.kind", problem)
    if settings.relabels:
        raise SettingError("hindsight", f"{factory.label} has no compute_reward. Remove this.")
    if settings.curriculum and not isinstance(settings.curriculum, LessonSettings):
        problem = f"{factory.label} cannot be reset to a state. Use lessons."
        raise SettingError("curriculum.kind", problem)
    if settings.evaluation.video:
        video_options(settings, factory)  # This refuses Unity before a player is started.


def _check_teams_and_groups(settings: Settings, scene: MultiAgentEnv) -> None:
    """Refuse self-play without teams and POCA without groups, if that is known before any step."""
    kind, behaviours = settings.learner.kind, scene.behaviours.values()
    if settings.self_play and isinstance(scene, PettingZooEnv) and scene.team_count == 1:
        problem = f"it needs two teams, and {scene.label} has one. Part its agents in env.agents."
        raise SettingError("self_play", problem)
    if LEARNERS[kind].reads_groups and behaviours and max(x.group_size for x in behaviours) < 2:
        raise SettingError(
            "env.agents",
            f"{kind} needs groups, and no two agents of one behaviour and team are in one. "
            "Say which are, as in `env: {agents: {'*': {group: all}}}`, or use ppo.",
        )
