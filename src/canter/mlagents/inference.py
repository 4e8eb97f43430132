"""`--inference`: the behaviours act until the user ends it, and nothing is learned or written."""

import functools
import logging
import time

import numpy as np

from canter.agent.file import find_agent, read_agent
from canter.collect.multiagent.fixed_policies import scene_ticks
from canter.collect.multiagent.policy_groups import PolicyGroup
from canter.envs.multiagent.base import MultiAgentEnv, SceneClosedError
from canter.evaluation.multiagent import policy_group
from canter.mlagents.config import Config
from canter.mlagents.results import ResultsFolder
from canter.mlagents.summaries import Summaries
from canter.mlagents.training import weights_to_start_from
from canter.training.interrupts import Interrupts

log = logging.getLogger(__name__)


def run_inference(
    config: Config,
    resumed: ResultsFolder | None,
    scene: MultiAgentEnv,
    interrupts: Interrupts,
    seed: int,
    *,
    deterministic: bool,
) -> None:
    """Step `scene` and print summaries, until Ctrl-C or until the Editor leaves Play mode.

    Each behaviour follows its agent in `resumed`, or else the weights that `config` starts it
    from, or else acts at random.
    """
    summaries: dict[PolicyGroup, Summaries] = {}
    began = time.monotonic()

    @functools.cache
    def group_for(name: str) -> PolicyGroup:
        trainer = config.trainer(name)
        path = resumed.behaviour(name).path if resumed else weights_to_start_from(config, name)
        if not path:
            log.warning(f"{name} acts at random. To load what it has learned, add --resume.")
        group = policy_group(
            read_agent(find_agent(path))[0] if path else None,
            scene.behaviours[name],
            deterministic=deterministic or trainer.network_settings.deterministic,
        )
        summaries[group] = Summaries(name, trainer.summary_freq, 0, began, {})
        return group

    ticks = scene_ticks(scene, lambda name, _: group_for(name), np.random.default_rng(seed))
    try:
        with interrupts.allowed():
            for _, by_group in ticks:
                for group, transitions in by_group.items():
                    summaries[group].add(transitions)
    except SceneClosedError as closed:
        log.info(str(closed))
