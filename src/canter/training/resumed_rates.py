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

_STARTS = {"learning_rate": "schedule_start", "critic_learning_rate": "critic_schedule_start"}
"""For each rate, the setting that holds the step from which it falls."""
_FINAL = "learner.final_learning_rate"


def start_given_rates(layers: SettingLayers, stored: SettingLayers, step: int) -> None:
    """Change `layers` so that each rate that the caller gave is used at `step`, and falls from it.

    `stored` holds the run's settings without the caller's changes. A caller who only repeats the
    run's rates and steps changes nothing, so that a script can give one command after every kill.
    """
    given = [name for name in (*_STARTS, "schedule") if layers.is_from_caller(f"learner.{name}")]
    if not given:
        return
    now, before = resolve(layers), resolve(stored)
    learner = now.learner
    if now.total_steps == before.total_steps:
        given = [
            name for name in given if getattr(learner, name) != _stored_value(before.learner, name)
        ]
    if not given:
        log.info("The rates and the steps are as they were, so the schedule goes on unchanged.")
        return
    if isinstance(learner.schedule, str):
        changes: Values = {start: step for rate, start in _STARTS.items() if rate in given}
        final, keeps_final = learner.final_learning_rate, layers.is_from_caller(_FINAL)
        if "learning_rate" in given and final and final > learner.learning_rate and not keeps_final:
            changes["final_learning_rate"] = learner.learning_rate  # Or else the rate would rise.
    else:
        changes = _changed_points(now, given, step)
    # Not as a layer, which the other behaviours of a scene would get too. They are at other steps.
    layers.values = merge(layers.values, {"learner": changes})
    if "learning_rate" in given:
        keeps_own = learner.critic_learning_rate and "critic_learning_rate" not in given
        note = " The critic keeps its learner.critic_learning_rate." * bool(keeps_own)
        log.info(f"The learning rate goes on from {learner.learning_rate:g}.{note}")


def _stored_value(learner: LearnerSettings, name: str) -> object:
    """The value of the setting `name`. The first of any points stands for `learning_rate`."""
    if name == "learning_rate" and not isinstance(learner.schedule, str):
        return learner.schedule[0][1]
    return getattr(learner, name)


def _changed_points(settings: Settings, given: list[str], step: int) -> Values:
    """Return the `learner` keys to change, if the schedule is points and these keys are `given`."""
    learner, total = settings.learner, settings.total_steps
    assert not isinstance(learner.schedule, str)
    if "schedule" in given and "learning_rate" not in given:
        return {"schedule_start": step}
    changes: Values = {}
    if "learning_rate" in given:
        later = (point for point in learner.schedule if point[0] > step)
        changes = {"schedule": ((step, learner.learning_rate), *later), "schedule_start": step}
    if critic := learner.critic_learning_rate:
        # The critic's own rate follows the points' shape, so its setting is scaled to fit.
        wanted = critic if "critic_learning_rate" in given else _critic_rate(learner, total, step)
        if found := _critic_rate(learner.model_copy(update=changes), total, step):
            changes["critic_learning_rate"] = critic * wanted / found
    return changes


def _critic_rate(learner: LearnerSettings, total_steps: int, step: int) -> float:
    return float(learner.for_run_of(total_steps).rates(step / total_steps)[1])
