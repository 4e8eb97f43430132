"""`canter unity`, from its flags to its last model."""

import logging
import secrets
from contextlib import ExitStack, closing
from pathlib import Path

import jax

from canter.collect.multiagent.scene_runner import SceneRunner
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.core.errors import UsageError, require_extra
from canter.core.settings import Values
from canter.core.system.runtime import find_devices
from canter.envs.factory import EnvFactory
from canter.envs.multiagent.base import MultiAgentEnv
from canter.envs.multiagent.opening import open_scene
from canter.envs.settings import EnvSettings
from canter.mlagents.config import Config
from canter.mlagents.curriculum import MLAgentsCurriculum
from canter.mlagents.flags import Flags
from canter.mlagents.inference import run_inference
from canter.mlagents.layers import behaviour_layers, env_section
from canter.mlagents.replacement import keeping_old_results, settle_old_results
from canter.mlagents.results import ResultsFolder
from canter.mlagents.training import UnityJobs, weights_to_start_from
from canter.runs.folder import RunFolder
from canter.training.build.threads import run_threads
from canter.training.display import Display
from canter.training.job_builder import JobBuilder
from canter.unity.launching import find_player

log = logging.getLogger(__name__)

_FIRST_GPU = ("cuda", "cuda:0", "mps")
"""PyTorch has these on Windows and macOS, where JAX has only the CPU."""


def run_unity(flags: Flags) -> None:
    """Run `canter unity`. All checks that need no game are made before the game starts."""
    with ExitStack() as stack:
        display = stack.enter_context(Display())
        config = Config.read(flags)
        if config.file.debug:
            display.show_details()
        saving = config.file.checkpoint_settings
        path, resume = Path(saving.results_dir, saving.run_id), saving.resume or saving.load_model
        settle_old_results(path)
        manifests = (run.checkpoints.newest_body() for run in ResultsFolder(path).runs if resume)
        stack.enter_context(run_threads(SettingLayers(), next(filter(None, manifests), {})))
        stack.enter_context(jax.default_device(_device(config.file.torch_settings.device)))
        plugins = SettingLayers()
        plugins.add_plugins(flags.others.plugin or ())
        plugins.load_plugins()
        results = _checked_results(config, resume=resume)
        if not saving.inference:
            stack.enter_context(RunFolder(results.path).locked())
        if not (saving.inference or resume):
            stack.enter_context(keeping_old_results(results))
        seed = config.file.env_settings.seed
        seed = seed if seed >= 0 else secrets.randbelow(10_000)
        scene = stack.enter_context(closing(_open(config, results, seed)))
        curriculum = MLAgentsCurriculum(
            config.file.environment_parameters, results.lessons if resume else {}, seed
        )
        curriculum.announce(scene)
        # The behaviours print their own summaries, so their jobs show no progress.
        builder, deterministic = JobBuilder(stack, Display(quiet=True)), flags.others.deterministic
        if saving.inference:
            resumed = results if resume else None
            run_inference(
                config, resumed, scene, builder.interrupts, seed, deterministic=deterministic
            )
            return
        runner = SceneRunner(scene)
        UnityJobs(config, results, curriculum, builder, runner, seed, resume, deterministic).train()


def _device(name: str | None) -> jax.Device:
    try:
        return find_devices(name or "auto")[0]
    except UsageError as error:
        if name not in _FIRST_GPU:
            raise
        device = find_devices("auto")[0]
        log.warning(f"Training on {device}. {error}")
        return device


def _checked_results(config: Config, *, resume: bool) -> ResultsFolder:
    saving, players = config.file.checkpoint_settings, config.file.env_settings
    for module in ("grpc", "PIL", "onnx", "onnxruntime"):
        require_extra(module, "unity")
    results = ResultsFolder(Path(saving.results_dir, saving.run_id))
    for name in (*config.file.behaviors, *[""] * bool(config.file.default_settings)):
        resolve(behaviour_layers(config, name, None))
        start = None if resume else weights_to_start_from(config, name)
        if (
            start
            and start.resolve().is_relative_to(results.path.resolve())
            and not saving.inference
        ):
            raise UsageError("a run cannot start from itself. Use --resume, or another --run-id.")
    if players.env_path:
        find_player(Path(players.env_path))
    elif players.num_envs > 1:
        raise UsageError("the Editor is one environment. For --num-envs, give a player as --env.")
    if saving.initialize_from and not resume:
        other = ResultsFolder(Path(saving.results_dir, saving.initialize_from))
        other.check_is_canters("Train from the start instead.")
        if not other.runs:
            raise UsageError(f"--initialize-from: there is no run in {other.path}.")
    if resume or not saving.inference:
        results.check_ready(resume=resume, force=saving.force)
    return results


def _open(config: Config, results: ResultsFolder, seed: int) -> MultiAgentEnv:
    env: Values = env_section(config) | {"count": config.file.env_settings.num_envs}
    logs = None if config.file.checkpoint_settings.inference else str(results.logs)
    env["kwargs"]["logs"] = logs
    trainers = *config.file.behaviors.values(), config.file.default_settings
    is_contest = any(trainer and trainer.self_play for trainer in trainers)
    return open_scene(EnvFactory(EnvSettings(**env)), seed, is_contest=is_contest)
