"""Making a learning rate that is given on resume the rate of the next update.

The run's settings are rewritten so that the schedule starts again at the checkpoint's step. They
then say all that a later resume needs, and no checkpoint holds anything about the schedule.
"""

import logging

from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.config.settings import Settings
from canter.core.settings import Values, merge
from canter.learners.settings import LearnerSettings

log = logging.getLogger(__name__)

_RATES = ("learning_rate", "critic_learning_rate", "schedule")


def start_given_rates(layers: SettingLayers, stored: SettingLayers, step: int) -> None:
    """Change `layers` so that each rate that the caller gave is used at `step`, and falls from it.

    `stored` holds the run's settings without the caller's changes. A caller who only repeats the
    run's rates and steps changes nothing, so that a script can give one command after every kill.
    """
    given = [name for name in _RATES if layers.is_from_caller(f"learner.{name}")]
    if not given:
        return
    now, before = resolve(layers), resolve(stored)
    learner = now.learner
    if now.total_steps == before.total_steps:
        given = [name for name in given if getattr(learner, name) != getattr(before.learner, name)]
    if isinstance(learner.schedule, str):
        starts = {
            "schedule_start": "learning_rate",
            "critic_schedule_start": "critic_learning_rate",
        }
        changes: Values = {start: step for start, rate in starts.items() if rate in given}
    else:
        changes = _changed_points(now, given, step)
    # Not as a layer, which the other behaviours of a scene would get too. They are at other steps.
    layers.values = merge(layers.values, {"learner": changes})
    actor, critic = _rates_at(learner.model_copy(update=changes), now.total_steps, step)
    own = "" if learner.critic_learning_rate is None else f", and the critic's from {critic:.4g}"
    log.info(f"The learning rate's schedule goes on from {actor:.4g}{own}.")


def _changed_points(settings: Settings, given: list[str], step: int) -> Values:
    """Return the `learner` keys to change, if the schedule is points and these keys are `given`."""
    learner, total = settings.learner, settings.total_steps
    assert not isinstance(learner.schedule, str)
    if "schedule" in given:
        return {"schedule_start": step}
    changes: Values = {}
    if "learning_rate" in given:
        later = (point for point in learner.schedule if point[0] > step)
        changes = {"schedule": ((step, learner.learning_rate), *later), "schedule_start": step}
    if given and (critic := learner.critic_learning_rate):
        # The critic's own rate follows the points' shape, so its setting is scaled to fit.
        wanted = critic if "critic_learning_rate" in given else _rates_at(learner, total, step)[1]
        if found := _rates_at(learner.model_copy(update=changes), total, step)[1]:
            changes["critic_learning_rate"] = critic * wanted / found
    return changes


def _rates_at(learner: LearnerSettings, total_steps: int, step: int) -> tuple[float, float]:
    actor, critic = learner.for_run_of(total_steps).rates(step / total_steps)
    return float(actor), float(critic)
