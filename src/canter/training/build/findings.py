"""Testing an environment before a run, and writing the results into the run's settings.

The results are such settings as `env.placement`, `env.masks` and `env.offsets`. Unlike defaults,
they override what the user wrote, as they are added to the `SettingLayers` last. The run stores
them in its `config.yaml`, so a resumed run uses the same values as at its start.
"""

import logging

from gymnasium.vector import VectorEnv

from canter.config.layers import SettingLayers
from canter.config.settings import Settings
from canter.core.errors import SettingError
from canter.core.ranks import gather, rank_count
from canter.curricula.settings import ReverseSettings
from canter.envs.checks.instances import check_instances, needed_offsets, needs_comparison
from canter.envs.env_info import EnvInfo
from canter.envs.factory import EnvFactory
from canter.envs.multiagent.base import MultiAgentEnv
from canter.envs.multiagent.pettingzoo.env import PettingZooEnv

log = logging.getLogger(__name__)


def checked_factory(layers: SettingLayers, settings: Settings, factory: EnvFactory) -> EnvFactory:
    """Test spare instances, and return `factory` with the resulting placement, masks and offsets.

    The results are also added to `layers` as settings. If only one instance can be used, that
    includes turning evaluation off and lowering `env.count`, and a reverse curriculum raises a
    `SettingError`. A resumed run keeps the results that it stored at its start.
    """
    if not settings.env.asked_workers:
        factory.peek()  # It may have `max_instances`.
    has_walker = isinstance(settings.curriculum, ReverseSettings)
    evaluates = bool(settings.evaluation.every) and not settings.evaluation.has_own_env
    count = settings.env.count // rank_count() + evaluates + has_walker
    factory = _tested_once(factory, count)
    layers.add({"env.placement": factory.placement}, "")
    for name in ("masks", "workers"):
        if (value := getattr(factory.settings, name)) != getattr(settings.env, name):
            layers.add({f"env.{name}": value}, "")
    if factory.placement == "alone":
        if has_walker:
            problem = f"its walks need a second instance, and {factory.label} can have only one."
            raise SettingError("curriculum.kind", problem)
        if evaluates:
            log.info("So there is no evaluation during training. Evaluate the agent afterwards.")
        if not settings.evaluation.has_own_env:
            layers.add({"evaluation.every": 0, "evaluation.video": None}, "")
        if settings.env.asked_workers or not isinstance(factory.peek(), VectorEnv):
            layers.add({"env.count": rank_count()}, "")
    return with_offsets(layers, settings, factory)


def _tested_once(factory: EnvFactory, count: int) -> EnvFactory:
    """Return `factory` after `check_instances`, or unchanged if a resumed run stored the results.

    The tests have time limits, so repeating them could change the results. A resumed run is tested
    only if it now needs several instances that were never compared, and it keeps its `env.masks`.
    """
    if factory.settings.placement is None:
        return check_instances(factory, count)
    if factory.placement != "unchecked" or not needs_comparison(factory, count):
        return factory
    # The settings of the resume put instances side by side for the first time.
    return check_instances(factory, count).with_settings(masks=factory.settings.masks)


def store_game_placement(layers: SettingLayers, scene: MultiAgentEnv, count: int) -> None:
    """Add `env.placement` to `layers`, for a PettingZoo scene that was asked for several games.

    It is "alone" if the scene could open only one of the `count` games, and otherwise "any".
    """
    if isinstance(scene, PettingZooEnv) and count > 1:
        layers.add({"env.placement": "alone" if scene.game_count == 1 else "any"}, "")


def with_offsets(layers: SettingLayers, settings: Settings, factory: EnvFactory) -> EnvFactory:
    """Return `factory` with `env.offsets` measured, unless the user or a stored run has set them.

    Measured offsets also go into `layers`, so that the run stores them.
    """
    if settings.env.offsets is not None:
        return factory
    # Without the normaliser, the networks are to read the values as the environment gives them.
    offsets = needed_offsets(factory) if settings.network.normalize else {}
    offsets = {name: tuple(values) for name, values in gather(offsets)[0].items()}  # Rank 0's.
    layers.add({"env.offsets": offsets}, "")
    return factory.with_settings(offsets=offsets)


def take_over_normalizers(layers: SettingLayers, env_info: EnvInfo) -> None:
    """Add settings to `layers` that turn on the agent's own observation or reward normaliser.

    This is done, and logged, for each signal whose normalising wrapper Canter has switched off.
    """
    keys = {"observation": "network.normalize", "reward": "rewards.extrinsic.normalize"}
    if signals := sorted(env_info.normalized):
        layers.add({keys[signal]: True for signal in signals}, "")
        names = " and ".join(f"Normalize{signal.capitalize()}" for signal in signals)
        log.info(
            f"The agent does the work of {names}, and keeps the statistics. "
            "Give it raw observations when it acts."
        )
