"""Settings that follow from what an environment turns out to be."""

import logging

from gymnasium.vector import VectorEnv

from canter.agent.evaluation import evaluation_lanes
from canter.core.errors import SettingError
from canter.core.ranks import gather, rank_count
from canter.core.settings import merge
from canter.curricula.settings import ReverseSettings
from canter.envs.host import Task
from canter.envs.instances import check_instances, needed_offsets, needs_comparison
from canter.envs.pettingzoo import GameScene
from canter.envs.scene import Scene
from canter.envs.source import Source
from canter.training.draft import Draft, Values
from canter.training.settings import Settings

log = logging.getLogger(__name__)


def checked_source(draft: Draft, defaults: Values, source: Source) -> Source:
    """`source` with the results of the trials: its placement, masks and offsets.

    The results also go into `draft`, over what the user set, so that the run stores them. A resumed
    run keeps what it found at its start.
    """
    settings = draft.resolve(defaults)
    is_for_workers = settings.env.workers not in (0, "auto")
    if not is_for_workers:
        source.peek()  # It may have `max_instances`.
    has_walker = isinstance(settings.curriculum, ReverseSettings)
    count = settings.env.count // rank_count() + bool(settings.evaluation.every) + has_walker
    source = _after_trials(source, count)
    draft.add({"env.placement": source.placement}, "")
    for name in ("masks", "workers"):
        if (value := getattr(source.settings, name)) != getattr(settings.env, name):
            draft.add({f"env.{name}": value}, "")
    if source.placement == "alone":
        if has_walker:
            problem = f"its walks need a second instance, and {source.label} can have only one."
            raise SettingError("curriculum.kind", problem)
        if settings.evaluation.every:
            log.info("So there is no evaluation during training. Evaluate the agent afterwards.")
        draft.add({"evaluation.every": 0, "evaluation.video": None}, "")
        if is_for_workers or not isinstance(source.peek(), VectorEnv):
            draft.add({"env.count": rank_count()}, "")
    return with_offsets(draft, settings, source)


def _after_trials(source: Source, count: int) -> Source:
    """Trials are limited in time, so repeating one on resume could give another finding."""
    if source.settings.placement is None:
        return check_instances(source, count)
    if source.placement != "unchecked" or not needs_comparison(source, count):
        return source
    # The settings of the resume put instances side by side for the first time.
    return check_instances(source, count).with_settings(masks=source.settings.masks)


def store_game_placement(draft: Draft, scene: Scene, count: int) -> None:
    """Put into `draft` whether a PettingZoo scene could use the `count` games that it asked for."""
    if isinstance(scene, GameScene) and count > 1:
        draft.add({"env.placement": "alone" if len(scene.games) == 1 else "any"}, "")


def with_offsets(draft: Draft, settings: Settings, source: Source) -> Source:
    """`source` with `env.offsets` measured, unless the user or a stored run has set them.

    Measured offsets also go into `draft`, so that the run stores them.
    """
    if settings.env.offsets is not None:
        return source
    # Without the normaliser, the networks are to read the values as the environment gives them.
    offsets = needed_offsets(source) if settings.network.normalize else {}
    offsets = {name: tuple(values) for name, values in gather(offsets)[0].items()}  # Rank 0's.
    draft.add({"env.offsets": offsets}, "")
    return source.with_settings(offsets=offsets)


def room_for_instances(draft: Draft, defaults: Values, source: Source) -> Values:
    """An environment's `max_instances` are shared between training, evaluation and filming."""
    if (most := source.max_instances) is None or source.placement == "alone":
        return {}
    if most == 1:
        fitted: Values = {"env": {"count": 1}, "evaluation": {"every": 0}}
    else:
        fitted = {"env": {"count": max(min((most - 1) // 2, draft.resolve(defaults).env.count), 1)}}
    settings = draft.resolve(merge(fitted, defaults))
    count, evaluation = settings.env.count, settings.evaluation
    beside = evaluation_lanes(evaluation.episodes, count) + bool(evaluation.video)
    if (needed := count + beside * bool(evaluation.every)) > most:
        raise SettingError(
            "env.count",
            f"{source.label} can run {most} at a time, and training and evaluation would need "
            f"{needed}. Lower this or evaluation.episodes, or set evaluation.every to 0.",
        )
    return fitted


def take_over_normalizers(draft: Draft, task: Task) -> None:
    """The wrappers are switched off, so the agent's normalisers are on, whatever was set."""
    keys = {"observation": "network.normalize", "reward": "rewards.extrinsic.normalize"}
    if signals := sorted(task.normalized):
        draft.add({keys[signal]: True for signal in signals}, "")
        names = " and ".join(f"Normalize{signal.capitalize()}" for signal in signals)
        log.info(
            f"The agent does the work of {names}, and keeps the statistics. "
            "Give it raw observations when it acts."
        )
