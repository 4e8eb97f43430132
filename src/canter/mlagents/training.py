"""Training a scene's behaviours as a trainer file says, into a results folder."""

import functools
import json
import logging
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from canter.collect.multiagent.agent_table import AgentTransitions
from canter.config.layers import SettingLayers
from canter.core.errors import CanterError, UsageError
from canter.envs.multiagent.base import BehaviourInfo, MultiAgentEnv, MultiAgentStep
from canter.mlagents.config import Config
from canter.mlagents.curriculum import MLAgentsCurriculum
from canter.mlagents.layers import behaviour_layers
from canter.mlagents.results import ModelWriter, ResultsFolder
from canter.mlagents.summaries import Summaries
from canter.mlagents.translation import idle_keys
from canter.runs.folder import RunFolder
from canter.runs.migrations import ADDED_IN_VERSION_2
from canter.runs.yaml_files import format_yaml
from canter.selfplay.league import League
from canter.training.build.parts import assemble_role
from canter.training.director import Director
from canter.training.launch import Launcher, check_same_learner, read_warm_start
from canter.training.loop import Loop
from canter.training.run_writer import read_config
from canter.training.scene_engine import SceneEngine
from canter.training.stage import Stage

log = logging.getLogger(__name__)

_OF_THE_START = ("seed", "learner.initial_temperature", "learner.group_size")
"""Settings that were settled before the first step, and so stay as they were."""


def weights_to_start_from(config: Config, name: str) -> Path | None:
    saving, own = config.file.checkpoint_settings, config.trainer(name).init_path
    other = saving.initialize_from and ResultsFolder(
        Path(saving.results_dir, saving.initialize_from)
    )
    if own and Path(own).suffix == ".pt":
        raise UsageError(
            f"{config.origin(name, 'init_path')}: Canter cannot continue from a .pt file of "
            "mlagents-learn. Give the folder of a behaviour that it trained, or its agent file."
        )
    if own and (len(Path(own).parts) > 1 or not other):
        return Path(own)
    return other.behaviour(name).path / (own or "") if other else None


class UnityTraining:
    def __init__(
        self,
        config: Config,
        results: ResultsFolder,
        syllabus: MLAgentsCurriculum,
        scene: MultiAgentEnv,
        launcher: Launcher,
        seed: int,
        *,
        resume: bool,
        deterministic: bool,
    ) -> None:
        self._config, self._results, self._syllabus, self._scene = config, results, syllabus, scene
        self._launcher, self._seed, self._began = launcher, seed, time.monotonic()
        self._is_resumed, self._is_deterministic = resume, deterministic
        self._summaries: dict[str, Summaries] = {}
        self._stage = Stage(scene, League(scene))
        self._director = Director(
            scene, self._enrol, self._stage.league, launcher.interrupts, self._watch
        )

    def run(self) -> None:
        if self._is_resumed:
            file, runs = self._config.file, self._results.runs
            usual = file.default_settings.max_steps if file.default_settings else 0
            totals = {name: trainer.max_steps for name, trainer in file.behaviors.items()}
            self._director.wait_for(runs, lambda name: totals.get(name, usual))
        try:
            self._director.run()
        except BaseException:
            try:
                self._finish()
            except CanterError as error:  # It must not hide why the run has ended.
                log.warning(str(error))
            raise
        self._finish()

    def _enrol(self, role: BehaviourInfo) -> Loop:
        name, config = role.name, self._config
        trainer, folder = config.trainer(name), self._results.behaviour(name)
        layers = behaviour_layers(config, name, role.inputs)
        self._launcher.open_archive = functools.partial(
            ModelWriter, functools.partial(self._record_model, name)
        )
        with layers.locating():
            is_known = self._is_resumed and folder.config.exists()
            loop = (self._take_up if is_known else self._begin)(layers, role, folder)
        if idle := idle_keys(trainer):
            log.warning(f"{name}: these have no effect in Canter: {', '.join(idle)}.")
        assert isinstance(loop.engine, SceneEngine)
        loop.engine.is_deterministic = (
            self._is_deterministic or trainer.network_settings.deterministic
        )
        lessons, step = self._syllabus.numbers, loop.ledger.step
        summaries = Summaries(name, trainer.summary_freq, step, self._began, lessons)
        summaries.events = self._launcher.stack.enter_context(
            closing(self._results.open_events(name))
        )
        text = "    " + format_yaml(trainer.model_dump(mode="json")).replace("\n", "\n    ")
        summaries.events.add_text(step, "Hyperparameters", text)
        summaries.is_training, self._summaries[name] = True, summaries
        is_continuous = bool(role.env_info.behaviour.codec.continuous)
        loop.callback = functools.partial(summaries.report, loop.settings, is_continuous)
        self._write_configuration()
        return loop

    def _begin(self, layers: SettingLayers, role: BehaviourInfo, folder: RunFolder) -> Loop:
        start = None if self._is_resumed else weights_to_start_from(self._config, role.name)
        has_own = self._config.trainer(role.name).init_path
        place = self._config.origin(role.name, "init_path") if has_own else "--initialize-from"
        layers.add_given({"seed": self._seed, "warm_start": start}, place)
        parts, warm = assemble_role(layers, role, self._stage, {}), read_warm_start(layers)[0]
        return self._launcher.begin(parts, warm, folder, force=False)

    def _take_up(self, layers: SettingLayers, role: BehaviourInfo, folder: RunFolder) -> Loop:
        self._launcher.stack.enter_context(folder.locked())
        check_same_learner(layers, folder)
        stored = read_config(folder)
        kept = *_OF_THE_START, "warm_start", *ADDED_IN_VERSION_2
        layers.add_given({key: stored.get(key) for key in kept})
        return self._launcher.take_up(
            layers, lambda: assemble_role(layers, role, self._stage, {}), folder
        )

    def _watch(self, tick: MultiAgentStep, heard: Mapping[str, AgentTransitions]) -> None:
        for summaries in self._summaries.values() if tick.statistics else ():
            summaries.hear(tick.statistics)
        for name, transitions in heard.items():
            if pool := self._stage.league.pools.get(name):
                self._summaries[name].rating = pool.latest.rating
            self._summaries[name].add(transitions)
        if self._syllabus.numbers:
            for name, transitions in heard.items():
                self._syllabus.record(name, transitions.ended.before["return"].tolist())
            loops = self._director.loops
            progress = {
                k: x.step / loops[k].settings.total_steps for k, x in self._summaries.items()
            }
            self._syllabus.review(progress, self._scene)

    def _record_model(self, name: str, step: int) -> None:
        pool = self._stage.league.pools.get(name)
        notes = {"reward": self._summaries[name].mean_reward}
        self._results.record_model(
            name, step, notes | ({"elo": pool.latest.rating} if pool else {})
        )
        self._results.write_status(self._syllabus.numbers)

    def _write_configuration(self) -> None:
        values = self._config.file.model_dump(mode="json", exclude_none=True)
        for name in self._summaries:
            values["behaviors"][name] = self._config.trainer(name).model_dump(
                mode="json", exclude_none=True
            )
        self._results.write(self._results.configuration, format_yaml(values))

    def _finish(self) -> None:
        if not (loops := self._director.loops):
            return
        for loop in loops.values():
            assert isinstance(loop.archive, ModelWriter)
            if loop.archive.newest_checkpoint() is not None:
                loop.archive.export()
        self._results.write_status(self._syllabus.numbers)
        children = {
            name: {"children": {k: {"total": x} for k, x in loop.ledger.seconds_by_phase.items()}}
            for name, loop in loops.items()
        }
        timers = {"name": "root", "total": time.monotonic() - self._began, "children": children}
        self._results.write(self._results.timers, json.dumps(timers, indent=2))
