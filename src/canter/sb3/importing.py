"""`canter import` and `canter.import_sb3`: making a run from a model that SB3 saved."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from canter.agent.agent import Agent
from canter.agent.file import Provenance
from canter.config.env_traits import EnvTraits
from canter.config.file import config_text
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.config.settings import Settings
from canter.config.targets import add_target
from canter.core.behaviour import Behaviour
from canter.core.errors import UsageError, for_caller
from canter.core.settings import Values, merge
from canter.core.system.runtime import configure_jax
from canter.core.tensors import to_tensors
from canter.core.trees import updated
from canter.distributed.layouts import DeviceLayout
from canter.experience.tape import row_bytes
from canter.runs.checkpoints import Checkpoint
from canter.runs.folder import RunFolder
from canter.runs.replacement import finish_replacement, replacing_run
from canter.sb3.attributes import arguments_of
from canter.sb3.environment import describe_env
from canter.sb3.hyperparameters import PLAIN_NETWORK, Translation, normalising
from canter.sb3.inputs import Entry, matched, own_behaviour
from canter.sb3.model import KIND, SavedModel
from canter.sb3.networks import Networks
from canter.sb3.normalizer import normalizer_for
from canter.sb3.pickles import blamed_on_file
from canter.sb3.weights import Converter
from canter.training.counters import Counters
from canter.training.display import Display
from canter.training.pipeline import Pipeline
from canter.training.run_writer import RunWriter, manifest_body

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]

_REFILL = (1000, 5000)
"""The fewest and the most steps that the model's own policy takes before fine-tuning updates it.

The replay is not imported, and critics that are fitted to only a few steps get worse elsewhere.
"""
_SDE_MEAN_CLIP = 2.0


def import_sb3(
    model: PathLike,
    out: PathLike | None = None,
    *,
    normalizer: PathLike | None = None,
    env: object = None,
    settings: Mapping[str, object] | None = None,
    force: bool = False,
    progress: bool = True,
) -> Agent:
    """Convert a model of Stable-Baselines3. PyTorch is not needed, and no pickled code is run.

    Args:
        model: The .zip file of a PPO, A2C, SAC, TD3, DDPG, DQN or MaskablePPO model.
        out: The new run folder, which also keeps the critics and hyperparameters for a warm start.
        normalizer: The file that `VecNormalize.save` wrote, or "none" if observations were not
            normalised.
        env: The environment, in any form that `train` takes. It shows whether frames were stacked
            and images transposed. Without it, the agent has the spaces that the model declares.
        settings: Settings of `env`, such as `{"env": {"kwargs": ...}}`.
        force: Replace a run that is already in `out`.
        progress: Say on standard error what was imported.
    """
    layers = SettingLayers()
    given = None if env is None else add_target(layers, env)
    layers.add({} if settings is None else settings, "settings")
    statistics = None if normalizer is None else os.fspath(normalizer)
    folder = None if out is None else RunFolder(Path(out))
    with Display(quiet=not progress):
        return import_model(Path(model), statistics, layers, given, folder, force=force)


def import_model(
    path: Path,
    statistics: str | None,
    layers: SettingLayers,
    given: object,
    folder: RunFolder | None,
    *,
    force: bool,
) -> Agent:
    """Do the work of `import_sb3`. Of `layers`, only the `env` section and the plugins are used."""
    configure_jax()
    if folder:
        finish_replacement(folder.path)
        folder.check_free(force=force)
    # SB3's `save` and `load` both add the suffix.
    model = SavedModel.read(path if path.suffix or path.is_file() else Path(f"{path}.zip"))
    with blamed_on_file(model.path, KIND):
        networks, normalizer = Networks.of(model), normalizer_for(model, statistics)
        found, label = own_behaviour(model), "the model"
    layers = _env_layers(layers)
    if has_env := given is not None or layers.get("env.id") is not None:
        env_info = describe_env(layers, given)
        found, label = env_info.behaviour, env_info.label
    with blamed_on_file(model.path, KIND), np.errstate(all="ignore"):
        behaviour, entries = matched(model, normalizer, found, label, has_env=has_env)
        converter = Converter(model, networks, entries, normalizer)
        settings, notes = _settings(converter, behaviour, layers)
        pipeline = converter.filled(Pipeline.create(settings, behaviour, blank=True))
        pipeline = updated(pipeline, learner=pipeline.learner.with_targets_level())
        provenance = Provenance(
            learner=settings.learner.kind,
            step=min(max(int(model.data["num_timesteps"]), 0), 2**53),
            trained_with_masks=model.algorithm == "MaskablePPO",
            imported_from=f"Stable-Baselines3 {model.version}, {model.algorithm}",
        )
    _report(model, behaviour, entries, notes, has_env=has_env)
    if folder:
        _write(folder, settings, pipeline, provenance, force=force)
    return Agent(pipeline.policy, provenance)


def _env_layers(layers: SettingLayers) -> SettingLayers:
    """The part of `layers` that describes the environment. The model decides all the rest."""
    if not layers.file and (others := layers.values.keys() - {"env", "plugins"}):
        raise UsageError(
            f"only env.* can be set in an import, and not {min(others)}. Give other settings to "
            "the run that trains from it."
        )
    own = SettingLayers()
    own.add_given({key: layers.values.get(key) for key in ("env", "plugins")})
    own.add({"env.offsets": {}, "env.placement": None}, "")
    own.load_plugins()
    return own


def _settings(
    converter: Converter, behaviour: Behaviour, layers: SettingLayers
) -> tuple[Settings, list[str]]:
    """The settings of the imported run, and notes on where they differ from the model's."""
    model, normalizer = converter.model, converter.normalizer
    arguments, notes = arguments_of(model)
    translation = Translation(model.algorithm, arguments)
    observations, rewards = bool(normalizer.observations), normalizer.scales_rewards
    values = merge(
        translation.settings,
        normalising(observations=observations, rewards=rewards, clip=normalizer.clip),
        {"network": _network(converter, behaviour), "learner": _fine_tuning(converter)},
    )
    if model.algorithm == "SAC" and len(converter.networks.critics) != 2:
        notes.append("Canter's SAC has two critics, which start from the model's first ones.")
    size = values.get("replay", {}).pop("size", None)
    layers.add({"env": behaviour.env_settings}, "")

    def tape_row_bytes(settings: Settings) -> int:
        return row_bytes(Pipeline.create(settings, behaviour, blank=True).row_layout)

    notes += _drop_refused(values, layers, EnvTraits(behaviour=behaviour))
    try:
        settings = resolve(layers, EnvTraits(behaviour=behaviour, row_bytes=tape_row_bytes), values)
        if settings.replay and size < settings.replay.size:  # The default is what fits in memory.
            layers.add({"replay.size": size}, "")
            settings = resolve(layers, EnvTraits(behaviour=behaviour), values)
    except UsageError as error:
        raise UsageError(f"{model.path} needs a setting that Canter refuses: {error}") from None
    return settings, notes + translation.notes


def _drop_refused(values: Values, layers: SettingLayers, traits: EnvTraits) -> list[str]:
    """Remove from `values` each refused setting that only training reads, and return notes."""
    try:
        resolve(layers, traits, values)
    except UsageError as error:
        refused = re.findall(r"^(learner|replay)\.(\w+):", str(error), re.MULTILINE)
        return [
            f"{section}.{key} cannot be {values[section].pop(key)!r:.40}, so it has its default."
            for section, key in refused
            if key in values.get(section, {})
        ]
    return []


def _network(converter: Converter, behaviour: Behaviour) -> Values:
    model, networks, entries = converter.model, converter.networks, converter.entries
    network = PLAIN_NETWORK | networks.settings(model)
    network["inputs"] = {entry.name: entry.settings for entry in entries}
    if entries[0].frames > 1:
        network["frame_padding"] = "zeros"
    if any(entry.channels for entry in entries):
        network["vision"] = "nature_relu" if networks.actor.extractor else "flat"
    has_sde = isinstance(networks.log_std, np.ndarray) and networks.log_std.ndim == 2
    if model.algorithm == "SAC" and has_sde:
        network["mean_clip"] = model.policy_kwargs.get("clip_mean", _SDE_MEAN_CLIP) or None
    if model.is_on_policy and behaviour.codec.continuous:
        network["squash"] = bool(model.policy_kwargs.get("squash_output"))
        (part,) = behaviour.codec.parts.values()
        # The weights keep the sizes that the learning rate was chosen for, in any units of action.
        network["mean_scale"] = 1.0 if network["squash"] else 1 / (float(part.scale.max()) or 1)
    return network


def _fine_tuning(converter: Converter) -> Values:
    """The `learner` settings in which going on from a trained model differs from starting anew."""
    model = converter.model
    if model.is_on_policy:
        own = {} if "PPO" in model.algorithm else {"learning_rate": 1e-4}
        return own | {"hold": 1, "wait_for_reward": False}
    steps = int(model.data["num_timesteps"])
    learner: Values = {"warmup": min(max(steps // 10, _REFILL[0]), _REFILL[1])}
    if model.algorithm == "DQN":
        return learner | {"epsilon": model.data["exploration_final_eps"]}
    if model.algorithm != "SAC":
        return learner | {"critics": len(converter.networks.critics)}
    return learner


def _report(
    model: SavedModel,
    behaviour: Behaviour,
    entries: Sequence[Entry],
    notes: Sequence[str],
    *,
    has_env: bool,
) -> None:
    if (frames := entries[0].frames) > 1:
        log.info(f"The agent stacks {frames} frames itself, so give it single observations.")
    for entry in (entry for entry in entries if entry.is_normalized_first and entry.offset.any()):
        if not behaviour.observation.leaves[entry.name].offset:
            log.warning(
                f"VecFrameStack began each episode with the mean of {entry.name}. The agent has "
                "zeros there, so its actions differ from SB3's until the stack is full."
            )
    if behaviour.masked and model.algorithm != "MaskablePPO":
        log.warning(
            f"The environment has action masks, which {model.algorithm} ignored. Canter obeys them "
            "in training and evaluation, so scores may differ from SB3's."
        )
    if not has_env and any(entry.channels for entry in entries):
        flag = for_caller(command="--env", python="env=")
        log.warning(
            "The run has SB3's layout of images: channels first, with any frames stacked. "
            f"For an environment that gives them otherwise, import it with {flag}."
        )
    for note in notes:
        log.info(f"For fine-tuning: {note}")


def _write(
    folder: RunFolder,
    settings: Settings,
    pipeline: Pipeline,
    provenance: Provenance,
    *,
    force: bool,
) -> None:
    """Write the run: its settings, its agent, and a checkpoint that has no steps in its tape."""
    config, prefix = config_text(settings, folder.path), f"{pipeline.policy.behaviour.name}."
    tensors = to_tensors(pipeline, prefix)
    tensors[f"{prefix}tape.ring.size"] = np.zeros(settings.env.count, np.int32)
    counters = Counters(step=provenance.step)
    body = manifest_body(settings, pipeline.policy, provenance, counters, {}, DeviceLayout())
    with folder.locked():
        folder.check_free(force=force)
        with replacing_run(folder.path) as replacement:
            (staged := replacement.staged(folder)).begin()
            staged.write_config(config)
            with closing(RunWriter(staged, settings, 0)) as writer:
                writer.save(pipeline.policy, provenance, Checkpoint(counters.step, tensors, body))
