"""Which rows an offline learner holds out."""

import numpy as np
import pytest

from canter.experience.held_out import random_episodes


def firsts(lengths):
    return np.concatenate([np.arange(length) == 0 for length in lengths])


@pytest.mark.parametrize("seed", range(5))
def test_random_episodes_stay_whole_and_come_from_all_over_the_log(seed):
    first = firsts(np.random.default_rng(seed).integers(1, 30, 200))
    split = random_episodes(first, 0.2)
    rows = split.rows(np.arange(len(first)))
    assert sorted(rows) == list(range(len(first)))
    assert (first[rows[1:]] | (np.diff(rows) == 1)).all()
    held = rows[split.held_from :]
    assert first[held[0]] and split.held_steps == (~first[held]).sum()
    assert len(held) / len(first) == pytest.approx(0.2, abs=0.01)
    assert 0.25 < (held < len(first) / 2).mean() < 0.75


@pytest.mark.parametrize("lengths", [[1000], [995, 5], [5, 995], [3, 990, 7]])
def test_a_long_episode_is_split_rather_than_holding_out_all_or_nothing(lengths):
    assert random_episodes(firsts(lengths), 0.2).held_from == 800
