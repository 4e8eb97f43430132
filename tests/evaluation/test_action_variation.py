"""How much an evaluation's actions vary."""

from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

from canter.core.records import Action
from canter.envs.describe import describe
from canter.envs.settings import EnvSettings
from canter.evaluation.action_variation import ActionVariation

LEVER, SWITCH = spaces.Box(-5, 5, (1,)), spaces.Discrete(3)


def variation(*blocks):
    """Each block is a list of one lane's steps: a lever's position, a choice, and if it counts."""
    codec = describe(LEVER, spaces.Tuple([LEVER, SWITCH]), EnvSettings(), masked=False).codec
    measured = ActionVariation(codec)
    for block in blocks:
        lever, choice, kept = (np.array(column)[:, None] for column in zip(*block, strict=True))
        action = Action(lever[..., None], choice[..., None])
        measured.add(SimpleNamespace(action=action, kept=kept))
    return measured.value


def test_it_is_that_of_the_part_that_varies_most():
    assert variation([(0.3, 2, True)] * 4) == 0
    assert variation([(0.3, 2, True)] * 3, [(0.2, 0, True)]) == 0.25
    assert variation([(0.3, 2, True)] * 3, [(-0.5, 0, True)]) == pytest.approx(0.4)


def test_actions_beyond_a_bound_are_the_same_action():
    assert variation([(1.5, 0, True), (7.0, 0, True)]) == 0


def test_only_steps_that_count_are_measured():
    assert variation([(0.0, 0, True)] * 2, [(1.0, 1, False)]) == 0
    assert variation([(0.0, 0, True), (1.0, 1, False)]) is None
