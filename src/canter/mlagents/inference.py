"""`--inference`: the behaviours act until the user ends it, and nothing is learned or written."""

import functools
import logging
import time
from pathlib import Path

import numpy as np

from canter.agent.file import find_agent, read_agent
from canter.collect.acting_policy import ActingPolicy
from canter.collect.multiagent.policy_groups import MultiAgentPlayer, PolicyGroup
from canter.envs.multiagent.base import MultiAgentEnv, SceneClosedError
from canter.evaluation.multiagent import fitting_side, random_side
from canter.mlagents.config import Config
from canter.mlagents.results import ResultsFolder
from canter.mlagents.summaries import Summaries
from canter.mlagents.training import weights_to_start_from
from canter.training.interrupts import Interrupts

log = logging.getLogger(__name__)


def act_only(
    config: Config,
    resumed: ResultsFolder | None,
    scene: MultiAgentEnv,
    interrupts: Interrupts,
    seed: int,
    *,
    deterministic: bool,
) -> None:
    summaries: dict[PolicyGroup, Summaries] = {}
    began = time.monotonic()

    @functools.cache
    def side_for(name: str) -> PolicyGroup:
        trainer, role = config.trainer(name), scene.behaviours[name]
        path: Path | None = (
            resumed.behaviour(name).path if resumed else weights_to_start_from(config, name)
        )
        if path:
            is_sure = deterministic or trainer.network_settings.deterministic
            side = fitting_side(ActingPolicy(read_agent(find_agent(path))[0], None, is_sure), role)
        else:
            log.warning(f"{name} acts at random. To load what it has learned, add --resume.")
            side = random_side(role)
        summaries[side] = Summaries(name, trainer.summary_freq, 0, began, {})
        return side

    play = MultiAgentPlayer(
        scene, lambda role, team: side_for(role.name), np.random.default_rng(seed)
    )
    try:
        with interrupts.allowed():
            while True:
                for side, moves in play.tick()[1].items():
                    summaries[side].add(moves)
    except SceneClosedError as closed:
        log.info(str(closed))
