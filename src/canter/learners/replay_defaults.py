"""The defaults that replay learners share."""

from canter.core.goals import ACHIEVED, DESIRED
from canter.core.settings import Values, merge
from canter.learners.base import Problem
from canter.networks.inputs import can_subtract, plan_inputs

DEFAULTS: Values = {
    "env": {"count": 4},
    "learner": {"schedule": "constant", "max_grad_norm": None, "rollout": 8},
    "network": {
        "hidden": [128, 128],
        "activation": "relu",
        "sequence": 16,
        "burn_in": 8,
    },
}


def defaults_for(problem: Problem) -> Values:
    """Return a replay learner's defaults for the problem's lanes, images, memory and goals."""
    defaults: Values = {"learner": {"rollout": max(32 // problem.lanes, 1)}}
    if problem.has_images:
        defaults["learner"] |= {"batch": 64, "updates_per_step": 0.25, "learning_rate": 3e-4}
        # On a board, a shift would be another position.
        can_shift = problem.has_only_cameras and not problem.network.subtract_background
        defaults["replay"] = {"shift": 4 if can_shift else 0}
    if problem.network.has_memory:
        # At a constant learning rate a recurrent policy's return keeps oscillating, and the run may
        # end in a dip.
        defaults["learner"] |= {"updates_per_step": 0.125, "schedule": "linear"}
        # The LSTM states in the replay take much memory, and old ones are stale.
        defaults = merge(defaults, {"replay": {"size": 200_000}})
    return merge(defaults, _for_hindsight(problem)) if problem.relabels else defaults


def for_actor_critic(problem: Problem) -> Values:
    """Return `defaults_for`, with what SAC and TD3 add for continuous control from vectors."""
    codec = problem.behaviour.codec
    if codec.branches or not problem.is_plain:
        return defaults_for(problem)
    learner = {
        "atoms": 51,
        "critic_optimiser": "muon",
        "batch": 128,
        "updates_per_step": 1.0,
        "policy_delay": 2,
        # An actor as quick as its critics settles on their early errors.
        "learning_rate": 3e-4,
        "critic_learning_rate": 1e-3,
        "warmup": min(max(problem.steps // 6, 1000), 5000),
        "hold": problem.suitable_hold,
    }
    return merge(defaults_for(problem), {"learner": learner, "network": {"layer_norm": True}})


def _for_hindsight(problem: Problem) -> Values:
    inputs = {each.name: each for each in plan_inputs(problem.behaviour, problem.network)}
    goals = [inputs.get(f"observation.{key}") for key in (DESIRED, ACHIEVED)]
    is_offset = goals[0] and goals[1] and can_subtract(goals[0], goals[1])
    return {
        # A policy that heads straight for each goal would never find the way round an obstacle.
        "learner": {"warmup": 500, "random_share": 0.3},
        "network": {"inputs": {DESIRED: {"relative_to": ACHIEVED}} if is_offset else {}},
        # After relabelling, the later actions in an n-step return were chosen for another goal,
        # which biases the return low.
        "replay": {"n_step": 1},
        "rewards": {"extrinsic": {"gamma": 0.95}},
    }
