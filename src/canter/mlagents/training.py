"""Turning a trainer file into the settings and hooks of one job for each behaviour."""

import functools
import json
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from canter.collect.multiagent.agent_table import AgentTransitions
from canter.collect.multiagent.scene_runner import SceneRunner
from canter.config.env_traits import EnvTraits
from canter.config.layers import SettingLayers
from canter.core.errors import CanterError, UsageError
from canter.envs.multiagent.base import BehaviourInfo, MultiAgentStep
from canter.mlagents.config import Config
from canter.mlagents.curriculum import MLAgentsCurriculum
from canter.mlagents.hooks import ModelHook, SummaryHook
from canter.mlagents.layers import behaviour_layers
from canter.mlagents.results import ResultsFolder
from canter.mlagents.summaries import Summaries
from canter.runs.migrations import ADDED_IN_VERSION_2
from canter.runs.yaml_files import format_yaml
from canter.training.build.parts import build_behaviour_parts
from canter.training.executors.multiagent import MultiAgentExecutor
from canter.training.job import Job, JobOptions
from canter.training.job_builder import JobBuilder, read_warm_start
from canter.training.resume_checks import check_same_learner
from canter.training.run import run
from canter.training.run_writer import read_config

_OF_THE_START = ("seed", "learner.initial_temperature", "learner.group_size")
"""Settings that are decided at the start of a run. A resume keeps their stored values."""


def weights_to_start_from(config: Config, name: str) -> Path | None:
    """Return the run or agent file that this behaviour starts from, or None if there is none.

    The path comes from the behaviour's `init_path`, from `--initialize-from`, or from both.
    """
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


@dataclass
class UnityJobs:
    """Builds a job for each behaviour that appears in the game, and updates the results folder."""

    config: Config
    results: ResultsFolder
    curriculum: MLAgentsCurriculum
    builder: JobBuilder
    runner: SceneRunner
    seed: int
    resumes: bool
    deterministic: bool

    def train(self) -> None:
        self._began = time.monotonic()
        self._summaries: dict[str, Summaries] = {}
        self._executor = MultiAgentExecutor(self.runner, self._make_job, self.builder.interrupts)
        self.runner.observers.insert(0, self._observe)
        if self.resumes:
            file = self.config.file
            usual = file.default_settings.max_steps if file.default_settings else 0
            totals = {name: trainer.max_steps for name, trainer in file.behaviors.items()}
            self._executor.wait_for(self.results.runs, lambda name: totals.get(name, usual))
        try:
            run(self._executor, self.builder.interrupts)
        except BaseException:
            with suppress(CanterError):  # It must not hide why the run has ended.
                self._write_status_and_timers()
            raise
        self._write_status_and_timers()

    def _make_job(self, info: BehaviourInfo) -> Job:
        name, lessons = info.name, self.curriculum.numbers
        trainer = self.config.trainer(name)
        summaries = Summaries(name, trainer.summary_freq, 0, self._began, lessons)
        options = JobOptions(
            self.runner,
            deterministic=self.deterministic or trainer.network_settings.deterministic,
            hooks=[SummaryHook(summaries), ModelHook(self.results, summaries, lessons)],
            writes_events=False,
            resume_command="the same command, and --resume",
        )
        layers = behaviour_layers(self.config, name, info.inputs)
        with layers.locating():
            job = self._new_or_resumed_job(layers, info, options)
        events = self.builder.stack.enter_context(closing(self.results.open_events(name)))
        text = "    " + format_yaml(trainer.model_dump(mode="json")).replace("\n", "\n    ")
        events.add_text(job.counters.step, "Hyperparameters", text)
        summaries.start_training(job.counters.step, events)
        self._summaries[name] = summaries
        self._write_configuration()
        return job

    def _new_or_resumed_job(
        self, layers: SettingLayers, info: BehaviourInfo, options: JobOptions
    ) -> Job:
        config, builder, folder = self.config, self.builder, self.results.behaviour(info.name)
        traits = EnvTraits(is_unity=True, is_multiagent=True)
        build = functools.partial(build_behaviour_parts, layers, self.runner.env, info, traits, {})
        if self.resumes and folder.config.exists():
            builder.stack.enter_context(folder.locked())
            check_same_learner(layers, read_config(folder))
            stored, kept = read_config(folder), (*_OF_THE_START, "warm_start", *ADDED_IN_VERSION_2)
            layers.add_given({key: stored.get(key) for key in kept})
            return builder.resumed_job(layers, build, options, folder)
        start = None if self.resumes else weights_to_start_from(config, info.name)
        has_own = config.trainer(info.name).init_path
        place = config.origin(info.name, "init_path") if has_own else "--initialize-from"
        layers.add_given({"seed": self.seed, "warm_start": start}, place)
        return builder.new_job(build(), options, read_warm_start(layers)[0], folder)

    def _observe(self, step: MultiAgentStep, observed: Mapping[str, AgentTransitions]) -> None:
        """Update the summaries and the curriculum with one step of the scene.

        ML-Agents writes summaries and ends lessons at any step, and not only after updates.
        """
        for summaries in self._summaries.values() if step.statistics else ():
            summaries.add_statistics(step.statistics)
        for name, transitions in observed.items():
            if pool := self.runner.league.pools.get(name):
                self._summaries[name].rating = pool.latest.rating
            self._summaries[name].add(transitions)
        if self.curriculum.numbers:
            for name, transitions in observed.items():
                self.curriculum.record(name, transitions.ended.before["return"].tolist())
            progress = {
                job.behaviour: self._summaries[job.behaviour].step / job.settings.total_steps
                for job in self._executor.jobs
            }
            self.curriculum.review(progress, self.runner.env)

    def _write_configuration(self) -> None:
        values = self.config.file.model_dump(mode="json", exclude_none=True)
        for name in self._summaries:
            trainer = self.config.trainer(name)
            values["behaviors"][name] = trainer.model_dump(mode="json", exclude_none=True)
        self.results.write(self.results.configuration, format_yaml(values))

    def _write_status_and_timers(self) -> None:
        if not self._executor.jobs:
            return
        self.results.write_status(self.curriculum.numbers)
        children = {
            job.behaviour: {
                "children": {k: {"total": x} for k, x in job.counters.seconds_by_phase.items()}
            }
            for job in self._executor.jobs
        }
        timers = {"name": "root", "total": time.monotonic() - self._began, "children": children}
        self.results.write(self.results.timers, json.dumps(timers, indent=2))
