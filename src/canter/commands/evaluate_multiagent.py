"""Scoring an agent in a scene: beside its companions or against an opponent, and on film."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from canter.config.settings import Settings
from canter.core.errors import UsageError
from canter.envs.cameras import PICTURES, as_rgb, rendering
from canter.envs.errors import close_all
from canter.envs.factory import EnvFactory
from canter.envs.multiagent.base import MultiAgentEnv
from canter.envs.multiagent.opening import open_scene
from canter.envs.multiagent.pettingzoo.env import PettingZooEnv
from canter.evaluation.matches import Match
from canter.evaluation.multiagent import SceneEvaluator
from canter.evaluation.scores import Score
from canter.evaluation.screens import Screen, video, window
from canter.networks.policy import Policy


class RenderOptions(NamedTuple):
    """Where the first episodes of an evaluation are to be seen."""

    file: Path | None
    on_screen: bool = False
    episodes: int = 1


class OtherPolicies(NamedTuple):
    """Who else plays, by behaviour."""

    companions: Mapping[str, Policy] = {}
    opponents: Mapping[str, Policy] | None = None
    """None for no match, and empty for one against random play."""


def score_in_scene(
    policy: Policy,
    cast: OtherPolicies,
    settings: Settings,
    factory: EnvFactory,
    show: RenderOptions | None,
    *,
    deterministic: bool,
) -> Score:
    evaluation, name = settings.evaluation, policy.behaviour.name
    if show and factory.is_unity:
        raise UsageError(f"{factory.label} hands over no pictures. Watch its own window.")
    if show and not factory.is_object:
        close_all([factory.spare.pop()] if factory.spare else [])
        factory = rendering(factory, PICTURES)
    with ExitStack() as stack:
        is_contest = cast.opponents is not None
        in_process = factory.with_settings(count=1, workers=0)
        scene = open_scene(in_process, settings.seed, is_contest=is_contest)
        stack.enter_context(closing(scene))
        if cast.opponents is None:
            scorer = SceneEvaluator(scene, evaluation.max_steps, lambda: cast.companions)
            _film(scene, show, stack)
            return scorer.score(
                policy, evaluation.episodes, settings.seed, deterministic=deterministic
            )
        ours = {**cast.companions, name: policy}
        match = Match(
            scene, ours, cast.opponents, evaluation.max_steps, deterministic=deterministic
        )
        seats = match.seats(name)
        _film(scene, show, stack)
        return match.score(seats, evaluation.episodes, settings.seed)


def _film(scene: MultiAgentEnv, show: RenderOptions | None, stack: ExitStack) -> None:
    if not (show and isinstance(scene, PettingZooEnv)):
        return
    game = scene.games[0]
    fps, first = getattr(game.env, "metadata", {}).get("render_fps", 10), game.starts
    screens: list[Screen] = [stack.enter_context(video(show.file, fps))] if show.file else []
    screens += [stack.enter_context(window(scene.label, fps))] if show.on_screen else []

    def expose() -> None:
        if game.starts - first <= show.episodes:
            if (picture := game.env.render()) is None:
                raise UsageError(
                    f"{scene.label} gives no picture when its render_mode is '{PICTURES}'."
                )
            for screen in screens:
                screen(as_rgb(np.asarray(picture), scene.label))

    game.on_step = expose
