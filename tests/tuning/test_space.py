"""Search spaces, the built-in ones and users' files, and the arguments of a search."""

import datetime
import math

import numpy as np
import pytest

from canter import UsageError
from canter.config.settings import default_settings, each_setting
from canter.core.settings import tracing_of
from canter.learners.kinds import LEARNERS
from canter.tuning import recipes
from canter.tuning.request import budget_of
from canter.tuning.space import Choices, Range, read_space


def test_a_space_may_be_dotted_or_nested_and_a_file_or_a_dict(tmp_path):
    (file := tmp_path / "space.yaml").write_text(
        "learner:\n  clip: {low: '0.1', high: 0.3}\n  batch: [64, 128]\n"
        "network.hidden: [[8], [8, 8]]\nreplay.size: {low: 10k, high: 1e6, log: true}\n"
    )
    space, places = read_space(file)
    assert space == {
        "learner.clip": Range(low=0.1, high=0.3),
        "learner.batch": Choices(options=[64, 128]),
        "network.hidden": Choices(options=[[8], [8, 8]]),
        "replay.size": Range(low=10_000, high=10**6, log=True),
    }
    assert places["learner.batch"] == f"{file}, line 3"
    given = {"learner": {"batch": 2 ** np.arange(6, 8)}, "network.hidden": [(8,), (8, 8)]}
    assert read_space(given)[0].items() <= space.items()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "should name the settings to search"),
        ("[a, b]", "should name the settings to search"),
        ("learner.clip: 0.2", "line 1: learner.clip: 0.2 is a single value"),
        ("learner: {clip: 0.2}", "a range has no 'clip'"),
        ("learner.clip: {values: [1, 2]}", "put the list right after"),
        ("learner.clip: [0.2]", "two or more choices"),
        ("learner.clip: [0.2, 0.2]", "no two alike"),
        ("learner.clip: {low: 0.1, hihg: 0.3}", "Did you mean 'high'"),
        ("learner.clip: {low: 0.1}", "`high` is missing"),
        ("learner.clip: {low: 0.3, high: 0.1}", "low should be less than high"),
        ("learner.clip: {low: a, high: 0.1}", "finite numbers, not 'a'"),
        ("learner.clip: {low: 0, high: .inf}", "finite numbers, not inf"),
        ("learner.clip: {low: 0, high: 1, log: true}", "needs a low above 0"),
        ("learner.clip: {low: 0, high: 1, log: complement}", "needs a high below 1"),
        ("learner.clip: {low: 0.1, high: 1, log: ten}", "true, false or complement"),
        ("seed: [1, 2]", "changes how trials are compared"),
        ("evaluation: {episodes: [1, 2]}", "changes how trials are compared"),
        ("checkpoint.keep: [1, 2]", "does not change what is learned"),
        ("learner.clip: [1, 2]\nlearner: {clip: [3, 4]}", "line 2: .* in the space already"),
    ],
)
def test_a_wrong_space_is_refused_with_its_cause(text, cause, tmp_path):
    (file := tmp_path / "space.yaml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        read_space(file)


@pytest.mark.parametrize("kind", sorted(set(LEARNERS.built_in) - {"bc"}))
def test_a_learners_own_space_has_the_discount_and_compiles_nothing(kind):
    fields = {key: (field, x) for key, field, x in each_setting(default_settings(kind))}
    defaults = {key: value for key, (_, value) in fields.items()}
    space = recipes.default_space(defaults, fixed=[])
    assert recipes.GAMMA in space
    # Dropout is one program at zero, and another at every other value.
    assert all(tracing_of(fields[key][0]) is True for key in space.keys() - {"learner.dropout"})
    points = recipes.starting_points(space, defaults)
    assert points["defaults"] == {key: defaults[key] for key in space}
    assert len(points) >= 4
    assert all(
        x.low <= point[key] <= x.high for point in points.values() for key, x in space.items()
    )


def test_what_is_fixed_or_off_is_not_searched_and_a_range_holds_its_default():
    defaults = {recipes.GAMMA: 0.5, "learner.clip": 0.2, "learner.adaptive_kl": None}
    space = recipes.default_space(defaults, fixed=["learner.clip"])
    assert list(space) == [recipes.GAMMA]
    assert space[recipes.GAMMA].low == 0.5


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("30m", 1800), ("1h 30min", 5400), ("1.5H", 5400), (45, 45), (datetime.timedelta(1), 86400)],
)
def test_times_are_read(time, seconds):
    assert budget_of(None, time, 5).seconds == seconds


def test_a_search_always_has_a_limit():
    assert budget_of(None, None, 5).seconds == 1800
    assert (budget_of("1k", None, 5).trials, budget_of(9, None, 5).seconds) == (1000, math.inf)


@pytest.mark.parametrize(
    "arguments",
    [(0, None, 5), (2.5, None, 5), (5, None, 1)]
    + [(None, time, 5) for time in ("30", "-5m", "0s", "soon", "", "5ms", math.nan, True)],
)
def test_a_wrong_budget_is_refused(arguments):
    with pytest.raises(UsageError, match="should be"):
        budget_of(*arguments)
