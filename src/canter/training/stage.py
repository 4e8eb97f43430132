"""What a behaviour's engine shares with the others of its scene."""

from dataclasses import dataclass

from canter.envs.multiagent.base import MultiAgentEnv
from canter.selfplay.league import League
from canter.training.tutor import Tutor


@dataclass(frozen=True)
class Stage:
    scene: MultiAgentEnv
    league: League
    is_first: bool = False
    """The first behaviour's checkpoints also hold the scene's own state, and the lessons."""
    tutor: Tutor | None = None
