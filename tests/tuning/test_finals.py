"""How a search shares out its time, picks its finalists and names a winner."""

import math

import pytest
from searches import RATE, run, search

from canter.tuning import schedule
from canter.tuning.schedule import Budget
from canter.tuning.verdict import judge

AMPLE = Budget(trials=100, seconds=math.inf, seeds=3)
TRIALS = [run(None, 9), run(0.1, 5), run(0.2, 8), run(0.3, None), run(0.4, 7), run(0.5, 6)]


def verdict(defaults, other, goal="max", late=()):
    pairs = (None, defaults), (0.1, other), (0.2, late)
    finals = [run(rate, x, seed) for rate, scores in pairs for seed, x in enumerate(scores)]
    return judge(search([run(0.9, -50)], finals, goal=goal))


@pytest.mark.parametrize(
    ("defaults", "other", "goal", "winner", "words"),
    [
        (
            [1, 2, 3],
            [21, 22, 23],
            "max",
            "0.1",
            "wins by 20 +- 0.816 (standard error), which is cl",
        ),
        ([1, 2, 3], [2, 3, 4], "max", "0.1", "could be luck"),
        ([1, 2, 3], [21, 22, 23], "min", "defaults", "Nothing has beaten the defaults"),
        ([21, 22, 23], [1, 2, 3], "min", "0.1", "wins by 20"),
        ([5, 5], [5, 5], "max", "defaults", "Nothing has beaten the defaults"),
        ([0, 10, 20], [1, 11, 21], "max", "defaults", "a tie"),
        ([1, 2, 3], [9, 9, None], "max", "defaults", "of -10.667"),
        ([1, 2, 900], [8, 9], "max", "0.1", "On 2 fresh seeds"),
        ([1, 2, 3], [900], "max", "defaults", "No other settings were compared"),
    ],
)
def test_only_a_lead_on_the_same_fresh_seeds_beats_the_defaults(
    defaults, other, goal, winner, words
):
    found = verdict(defaults, other, goal)
    assert found.winner.name == winner
    assert words in found.summary


def test_a_finalist_that_came_too_late_does_not_undo_the_comparison():
    found = verdict([1, 2, 3, 4], [5, 6, 7, 8], late=[90, 91])
    assert (found.winner.name, found.winner.scores) == ("0.1", [5, 6, 7, 8])


@pytest.mark.parametrize(("goal", "rates"), [("max", [0.2, 0.4, 0.5]), ("min", [0.1, 0.5, 0.4])])
def test_the_finalists_are_the_defaults_and_the_best_other_trials(goal, rates):
    found = schedule.finalists(search([*TRIALS, run(0.2, 7.5)], goal=goal), AMPLE)
    assert [each.changes.get(RATE) for each in found] == [None, *rates]


def test_settings_that_were_lucky_once_rank_below_those_that_are_good_on_every_seed():
    steady, lucky = [run(0.1, 8)] * 3, [run(0.2, 10), run(0.2, None)]
    found = schedule.finalists(search([*lucky, run(0.3, 9), *steady, *[run(0.4, 0)] * 4]), AMPLE)
    assert [each.changes.get(RATE) for each in found] == [None, 0.1, 0.3, 0.2]


def test_a_small_budget_has_fewer_finalists():
    for budget in (Budget(4, math.inf, 3), Budget(math.inf, 90, 3)):
        assert len(schedule.finalists(search(TRIALS), budget)) == 2


def test_the_finalists_take_turns_on_seeds_that_no_trial_had():
    record, order = search(TRIALS), []
    while final := schedule.next_final(record, AMPLE):
        order.append(final)
        record.finals.append(run(final[0].changes.get(RATE), 1, final[1]))
    assert [seed for _, seed in order] == [1000] * 4 + [1001] * 4 + [1002] * 4
    assert schedule.trial_seed(record, 0) > 1000 + schedule.MOST_SEEDS
    record.finals[5].state = "interrupted"
    assert schedule.next_final(record, AMPLE) == order[5]


def test_only_the_defaults_begin_their_fresh_seeds_while_a_trial_runs():
    trials = [*TRIALS, run(0.6, None, state="running")]
    finals = [run(None, 1, seed) for seed in (1000, 1001, 1002)]
    assert schedule.next_final(search(trials, finals[:1]), AMPLE)[1] == 1001
    assert schedule.next_final(search(trials, finals), AMPLE) is None


def test_trials_end_in_time_for_the_fresh_seeds():
    # 12 runs of over 10 s on two workers need more than a minute.
    budget = Budget(math.inf, 600, 3)
    assert schedule.has_room_for_trial(search(TRIALS, seconds=450), budget, 2)
    assert not schedule.has_room_for_trial(search(TRIALS, seconds=530), budget, 2)


def test_a_late_trial_is_stopped_only_if_there_are_finalists_to_make_room_for():
    budget, late = Budget(math.inf, 600, 3), run(0.6, None, state="running")
    assert not schedule.are_trials_overdue(search([*TRIALS, late], seconds=520), budget, 2)
    assert schedule.are_trials_overdue(search([*TRIALS, late], seconds=590), budget, 2)
    assert not schedule.are_trials_overdue(search([TRIALS[0], late], seconds=590), budget, 2)


def test_the_time_that_a_trial_spent_compiling_is_not_set_aside_again():
    slow = {"seconds": 100, "first_seconds": 92, "curve": [(200, 1), (1000, 1)]}
    record = search([run(None, 9, **slow), run(0.1, 5, **slow)], seconds=450)
    assert schedule.has_room_for_trial(record, Budget(math.inf, 600, 3), 2)


def test_an_interrupted_trial_does_not_count():
    budget, lost = Budget(7, math.inf, 3), run(0.6, None, state="interrupted")
    assert schedule.has_room_for_trial(search([*TRIALS, lost]), budget, 2)
    assert not schedule.has_room_for_trial(search([*TRIALS, run(0.6, None)]), budget, 2)
