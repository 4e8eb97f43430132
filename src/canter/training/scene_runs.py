"""A run in a scene. Its first behaviour has the run's folder, and each other one a folder in it."""

import copy
import dataclasses
import functools
from contextlib import closing

from canter.agent.agent import Agent
from canter.agent.file import read_agent
from canter.config.layers import SettingLayers, Values
from canter.config.settings import Settings
from canter.core.errors import SettingError, UsageError, for_caller
from canter.core.ranks import rank_count
from canter.core.seeds import Purpose, episode_seed
from canter.core.settings import merge
from canter.curricula.settings import LessonSettings
from canter.envs.factory import EnvFactory
from canter.envs.multiagent.base import BehaviourInfo, MultiAgentEnv
from canter.envs.multiagent.opening import open_scene, scene_defaults
from canter.envs.multiagent.pettingzoo.env import PettingZooEnv
from canter.evaluation.multiagent import SceneEvaluator
from canter.learners.kinds import LEARNERS, is_offline
from canter.runs.folder import RunFolder
from canter.selfplay.league import League
from canter.training.build.findings import with_offsets
from canter.training.build.parts import JobParts, assemble_role
from canter.training.director import Director
from canter.training.display import Display
from canter.training.launch import Launcher, read_warm_start
from canter.training.loop import Loop
from canter.training.stage import Stage
from canter.training.tutor import Tutor


class SceneRun:
    def __init__(
        self,
        launcher: Launcher,
        layers: SettingLayers,
        factory: EnvFactory,
        inherited: Values,
        folder: RunFolder | None,
    ) -> None:
        self._launcher, self._layers, self._folder = launcher, layers, folder
        self._defaults, self._inherited = scene_defaults(factory), inherited
        if layers.get("self_play") is not None:  # Against itself, a policy's return says nothing.
            self._defaults["evaluation"] = {"every": 0}
        self._settings = settings = layers.resolve(merge(self._defaults, inherited))
        _check_fits_a_scene(settings, factory)
        factory = with_offsets(layers, settings, factory)
        self._factory = factory.with_settings(count=settings.env.count)
        self._scene = self._open(self._factory, episode_seed(settings.seed, Purpose.EPISODES))
        _check_cast(settings, self._scene)
        self._league, self._tutor = League(self._scene), None
        if isinstance(settings.curriculum, LessonSettings):
            self._tutor = Tutor(settings.curriculum, self._scene, settings.seed)
        self._director = Director(self._scene, self._enrol, self._league, launcher.interrupts)
        self._first: str | None = None

    def start(self, *, force: bool) -> Agent:
        self._is_resumed, self._force = False, force
        return self._run()

    def resume(self) -> Agent:
        assert self._folder
        self._is_resumed, self._force = True, False
        if self._folder.agent.exists():
            self._first = read_agent(self._folder.agent)[0].behaviour.name
            if (roles := self._scene.roles) and self._first not in roles:
                raise SettingError(
                    "env.agents",
                    f"the run has the behaviour '{self._first}', and the environment now has "
                    f"{', '.join(roles)}. This cannot change on resume.",
                )
        runs = self._folder, *self._folder.others.values()
        self._director.wait_for(runs, lambda name: self._settings.total_steps)
        return self._run()

    def _run(self) -> Agent:
        self._director.run()
        if not any(loop.is_stopping for loop in self._director.loops.values()):
            self._launcher.first_update.require()
        results = self._director.results()
        return results.get(self._first or "", next(iter(results.values())))

    def _enrol(self, role: BehaviourInfo) -> Loop:
        launcher, layers, folder = self._launcher, self._layers, self._folder
        self._first = self._first or role.name
        if role.name != self._first:
            folder = folder and folder.beside(role.name)
        if self._is_resumed and folder and folder.config.exists():
            if role.name != self._first:
                launcher.stack.enter_context(folder.locked())
                layers = layers.over(folder.config)
            with layers.locating():
                loop = launcher.take_up(
                    layers, lambda: self._assemble(layers, role, self._inherited), folder
                )
        else:
            warm, inherited = read_warm_start(layers, role.name)
            if role.name != self._first:
                layers = _for_another(layers, role.name)
            parts = self._assemble(layers, role, inherited)
            loop = launcher.begin(parts, warm, folder, force=self._force)
        if role.name != self._first:
            loop.display = Display(quiet=True)
        return loop

    def _assemble(self, layers: SettingLayers, role: BehaviourInfo, inherited: Values) -> JobParts:
        is_first = role.name == self._first
        stage = Stage(self._scene, self._league, is_first, self._tutor if is_first else None)
        parts = assemble_role(layers, role, stage, merge(self._defaults, inherited))
        evaluation, evaluator = parts.settings.evaluation, None
        if evaluation.every:
            evaluator = SceneEvaluator(self._arena, evaluation.max_steps, self._director.policies)
        return dataclasses.replace(parts, evaluator=evaluator)

    @functools.cached_property
    def _arena(self) -> MultiAgentEnv:
        """Where all behaviours are evaluated."""
        seed = episode_seed(self._settings.seed, Purpose.EVALUATION)
        return self._open(self._factory.with_settings(count=1), seed, self._scene)

    def _open(
        self, factory: EnvFactory, seed: int, beside: MultiAgentEnv | None = None
    ) -> MultiAgentEnv:
        scene = open_scene(factory, seed, beside, is_contest=self._settings.self_play is not None)
        return self._launcher.stack.enter_context(closing(scene))


def _for_another(layers: SettingLayers, behaviour: str) -> SettingLayers:
    """A run's settings file is that of its first behaviour, whose sensors it describes."""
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
        way = for_caller(command="`canter eval --video`", python="canter.evaluate(..., video=)")
        raise SettingError("evaluation.video", f"a scene is filmed only by {way}.")


def _check_cast(settings: Settings, scene: MultiAgentEnv) -> None:
    """Of a scene that knows its agents from the start."""
    kind, roles = settings.learner.kind, scene.roles.values()
    if settings.self_play and isinstance(scene, PettingZooEnv) and scene.team_count == 1:
        problem = f"it needs two teams, and {scene.label} has one. Part its agents in env.agents."
        raise SettingError("self_play", problem)
    if LEARNERS[kind].reads_groups and roles and max(role.group_size for role in roles) < 2:
        raise SettingError(
            "env.agents",
            f"{kind} needs groups, and no two agents of one behaviour and team are in one. "
            "Say which are, as in `env: {agents: {'*': {group: all}}}`, or use ppo.",
        )
