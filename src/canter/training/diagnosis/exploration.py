"""What to try for a policy that has not come upon a better way to act."""

from canter.learners.base import FEW_DIMENSIONS
from canter.training.diagnosis.history import History


def exploration_remedy(run: History) -> str:
    """A clause that says how `run` could explore more, given how it already holds its noise."""
    # Held noise topples a body with many joints more often than it finds a reward.
    if run.behaviour and run.behaviour.codec.continuous > FEW_DIMENSIONS:
        return "add a curriculum, curiosity or demonstrations"
    if run.settings.get("learner.hold", 1) == 1:
        # Held noise biases the gradient of a learner that keeps no replay, so it has to end.
        until = "" if run.uses("replay") else " and learner.hold_until: 0.2"
        return f"set learner.hold: 32{until}, to hold exploration noise for several decisions"
    share, lengths = run.settings.get("learner.hold_share"), run.metrics.get("episode/length")
    if share and lengths and share * lengths.recent_mean < run.settings["learner.hold"]:
        return "raise learner.hold_share, to hold exploration noise for more of an episode"
    if run.settings.get("learner.hold_until") and not run.is_waiting:
        return "raise learner.hold_until, to hold exploration noise for more of the run"
    return "raise learner.hold, to hold exploration noise for more decisions"
