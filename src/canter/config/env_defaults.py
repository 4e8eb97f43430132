"""Settings that follow from what an environment turns out to be."""

import logging

from gymnasium.vector import VectorEnv

from canter.config.layers import SettingLayers, Values
from canter.config.settings import Settings
from canter.core.errors import SettingError
from canter.core.ranks import gather, rank_count
from canter.core.settings import merge
from canter.curricula.settings import ReverseSettings
from canter.envs.checks.instances import check_instances, needed_offsets, needs_comparison
from canter.envs.env_info import EnvInfo
from canter.envs.factory import EnvFactory
from canter.envs.multiagent.base import MultiAgentEnv
from canter.envs.multiagent.pettingzoo.env import PettingZooEnv
from canter.evaluation.scores import evaluation_lanes

log = logging.getLogger(__name__)


def checked_factory(layers: SettingLayers, defaults: Values, factory: EnvFactory) -> EnvFactory:
    """`factory` with the results of the trials: its placement, masks and offsets.

    The results also go into `layers`, over what the user set, so that the run stores them. A
    resumed run keeps what it found at its start.
    """
    settings = layers.resolve(defaults)
    is_for_workers = settings.env.workers not in (0, "auto")
    if not is_for_workers:
        factory.peek()  # It may have `max_instances`.
    has_walker = isinstance(settings.curriculum, ReverseSettings)
    count = settings.env.count // rank_count() + bool(settings.evaluation.every) + has_walker
    factory = _after_trials(factory, count)
    layers.add({"env.placement": factory.placement}, "")
    for name in ("masks", "workers"):
        if (value := getattr(factory.settings, name)) != getattr(settings.env, name):
            layers.add({f"env.{name}": value}, "")
    if factory.placement == "alone":
        if has_walker:
            problem = f"its walks need a second instance, and {factory.label} can have only one."
            raise SettingError("curriculum.kind", problem)
        if settings.evaluation.every:
            log.info("So there is no evaluation during training. Evaluate the agent afterwards.")
        layers.add({"evaluation.every": 0, "evaluation.video": None}, "")
        if is_for_workers or not isinstance(factory.peek(), VectorEnv):
            layers.add({"env.count": rank_count()}, "")
    return with_offsets(layers, settings, factory)


def _after_trials(factory: EnvFactory, count: int) -> EnvFactory:
    """Trials are limited in time, so repeating one on resume could give another finding."""
    if factory.settings.placement is None:
        return check_instances(factory, count)
    if factory.placement != "unchecked" or not needs_comparison(factory, count):
        return factory
    # The settings of the resume put instances side by side for the first time.
    return check_instances(factory, count).with_settings(masks=factory.settings.masks)


def store_game_placement(layers: SettingLayers, scene: MultiAgentEnv, count: int) -> None:
    """Put into `layers` whether a PettingZoo scene could use all `count` games."""
    if isinstance(scene, PettingZooEnv) and count > 1:
        layers.add({"env.placement": "alone" if len(scene.games) == 1 else "any"}, "")


def with_offsets(layers: SettingLayers, settings: Settings, factory: EnvFactory) -> EnvFactory:
    """`factory` with `env.offsets` measured, unless the user or a stored run has set them.

    Measured offsets also go into `layers`, so that the run stores them.
    """
    if settings.env.offsets is not None:
        return factory
    # Without the normaliser, the networks are to read the values as the environment gives them.
    offsets = needed_offsets(factory) if settings.network.normalize else {}
    offsets = {name: tuple(values) for name, values in gather(offsets)[0].items()}  # Rank 0's.
    layers.add({"env.offsets": offsets}, "")
    return factory.with_settings(offsets=offsets)


def room_for_instances(layers: SettingLayers, defaults: Values, factory: EnvFactory) -> Values:
    """An environment's `max_instances` are shared between training, evaluation and filming."""
    if (most := factory.max_instances) is None or factory.placement == "alone":
        return {}
    if most == 1:
        fitted: Values = {"env": {"count": 1}, "evaluation": {"every": 0}}
    else:
        fitted = {
            "env": {"count": max(min((most - 1) // 2, layers.resolve(defaults).env.count), 1)}
        }
    settings = layers.resolve(merge(fitted, defaults))
    count, evaluation = settings.env.count, settings.evaluation
    beside = evaluation_lanes(evaluation.episodes, count) + bool(evaluation.video)
    if (needed := count + beside * bool(evaluation.every)) > most:
        raise SettingError(
            "env.count",
            f"{factory.label} can run {most} at a time, and training and evaluation would need "
            f"{needed}. Lower this or evaluation.episodes, or set evaluation.every to 0.",
        )
    return fitted


def take_over_normalizers(layers: SettingLayers, env_info: EnvInfo) -> None:
    """The wrappers are switched off, so the agent's normalisers are on, whatever was set."""
    keys = {"observation": "network.normalize", "reward": "rewards.extrinsic.normalize"}
    if signals := sorted(env_info.normalized):
        layers.add({keys[signal]: True for signal in signals}, "")
        names = " and ".join(f"Normalize{signal.capitalize()}" for signal in signals)
        log.info(
            f"The agent does the work of {names}, and keeps the statistics. "
            "Give it raw observations when it acts."
        )
