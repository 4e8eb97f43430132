"""A run in a scene. Its first behaviour has the run's folder, and each other one a folder in it."""

import copy
import dataclasses
import functools
from contextlib import closing

from canter.agent.agent import Agent
from canter.agent.file import read_agent
from canter.agent.scene_evaluation import SceneEvaluator
from canter.core.errors import SettingError, UsageError, for_caller
from canter.core.ranks import rank_count
from canter.core.seeds import Purpose, episode_seed
from canter.core.settings import merge
from canter.curricula.settings import LessonSettings
from canter.envs.pettingzoo import GameScene
from canter.envs.scene import Role, Scene
from canter.envs.scenes import open_scene, scene_defaults
from canter.envs.source import Source
from canter.learners.kinds import LEARNERS, is_offline
from canter.runs.folder import RunFolder
from canter.selfplay.league import League
from canter.training.assembly import Parts, assemble_role
from canter.training.director import Director
from canter.training.display import Display
from canter.training.draft import Draft, Values
from canter.training.env_defaults import with_offsets
from canter.training.launch import Launcher, read_warm_start
from canter.training.loop import Loop
from canter.training.settings import Settings
from canter.training.stage import Stage
from canter.training.tutor import Tutor


class SceneRun:
    def __init__(
        self,
        launcher: Launcher,
        draft: Draft,
        source: Source,
        inherited: Values,
        folder: RunFolder | None,
    ) -> None:
        self._launcher, self._draft, self._folder = launcher, draft, folder
        self._defaults, self._inherited = scene_defaults(source), inherited
        if draft.get("self_play") is not None:  # Against itself, a policy's return says nothing.
            self._defaults["evaluation"] = {"every": 0}
        self._settings = settings = draft.resolve(merge(self._defaults, inherited))
        _check_fits_a_scene(settings, source)
        source = with_offsets(draft, settings, source)
        self._source = source.with_settings(count=settings.env.count)
        self._scene = self._open(self._source, episode_seed(settings.seed, Purpose.EPISODES))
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

    def _enrol(self, role: Role) -> Loop:
        launcher, draft, folder = self._launcher, self._draft, self._folder
        self._first = self._first or role.name
        if role.name != self._first:
            folder = folder and folder.beside(role.name)
        if self._is_resumed and folder and folder.config.exists():
            if role.name != self._first:
                launcher.stack.enter_context(folder.locked())
                draft = draft.over(folder.config)
            with draft.locating():
                loop = launcher.take_up(
                    draft, lambda: self._assemble(draft, role, self._inherited), folder
                )
        else:
            warm, inherited = read_warm_start(draft, role.name)
            if role.name != self._first:
                draft = _for_another(draft, role.name)
            parts = self._assemble(draft, role, inherited)
            loop = launcher.begin(parts, warm, folder, force=self._force)
        if role.name != self._first:
            loop.display = Display(quiet=True)
        return loop

    def _assemble(self, draft: Draft, role: Role, inherited: Values) -> Parts:
        is_first = role.name == self._first
        stage = Stage(self._scene, self._league, is_first, self._tutor if is_first else None)
        parts = assemble_role(draft, role, stage, merge(self._defaults, inherited))
        evaluation, evaluator = parts.settings.evaluation, None
        if evaluation.every:
            evaluator = SceneEvaluator(self._arena, evaluation.max_steps, self._director.policies)
        return dataclasses.replace(parts, evaluator=evaluator)

    @functools.cached_property
    def _arena(self) -> Scene:
        """Where all behaviours are evaluated."""
        seed = episode_seed(self._settings.seed, Purpose.EVALUATION)
        return self._open(self._source.with_settings(count=1), seed, self._scene)

    def _open(self, source: Source, seed: int, beside: Scene | None = None) -> Scene:
        scene = open_scene(source, seed, beside, is_contest=self._settings.self_play is not None)
        return self._launcher.stack.enter_context(closing(scene))


def _for_another(draft: Draft, behaviour: str) -> Draft:
    """A run's settings file is that of its first behaviour, whose sensors it describes."""
    if not (draft.file and (run := RunFolder(draft.file.parent)).agent.exists()):
        return draft
    if (file := run.beside(behaviour).config).exists():
        return draft.over(file)
    own = copy.deepcopy(draft)
    own.values.get("network", {}).pop("inputs", None)
    return own


def _check_fits_a_scene(settings: Settings, source: Source) -> None:
    if rank_count() > 1:
        fix = for_caller(command="Drop --distributed.", python="Do not initialise jax.distributed.")
        raise UsageError(f"{source.label} is a scene, which one process trains. {fix}")
    if is_offline(settings.learner.kind):
        problem = "bc needs no scene. Give the demonstrations as the target."
        raise SettingError("learner.kind", problem)
    if settings.relabels:
        raise SettingError("hindsight", f"{source.label} has no compute_reward. Remove this.")
    if settings.curriculum and not isinstance(settings.curriculum, LessonSettings):
        problem = f"{source.label} cannot be reset to a state. Use lessons."
        raise SettingError("curriculum.kind", problem)
    if settings.evaluation.video:
        way = for_caller(command="`canter eval --video`", python="canter.evaluate(..., video=)")
        raise SettingError("evaluation.video", f"a scene is filmed only by {way}.")


def _check_cast(settings: Settings, scene: Scene) -> None:
    """Of a scene that knows its agents from the start."""
    kind, roles = settings.learner.kind, scene.roles.values()
    if settings.self_play and isinstance(scene, GameScene) and scene.team_count == 1:
        problem = f"it needs two teams, and {scene.label} has one. Part its agents in env.agents."
        raise SettingError("self_play", problem)
    if LEARNERS[kind].reads_groups and roles and max(role.group_size for role in roles) < 2:
        raise SettingError(
            "env.agents",
            f"{kind} needs groups, and no two agents of one behaviour and team are in one. "
            "Say which are, as in `env: {agents: {'*': {group: all}}}`, or use ppo.",
        )
