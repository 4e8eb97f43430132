"""An environment whose best settings are known, and records of searches that never ran."""

import os
import sys
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from canter.tuning.records import LearnerPlan, Plan, RunRecord, SearchRecord
from canter.tuning.space import Range

DELAY = f"{__file__}:Delay"
RATE = "learner.learning_rate"


class Delay(gymnasium.Env):
    """Pays `now` at once, or 3 after waiting for three steps. A low discount takes the former.

    `trouble` strikes at an instance's 200th step, which no check before a run reaches.
    """

    observation_space, action_space = spaces.Box(0, 3, (1,)), spaces.Discrete(2)

    def __init__(self, now=1.0, trouble=None, armed=None):
        self.now, self.trouble, self.armed, self.lifetime = now, trouble, armed, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.waited = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.lifetime += 1
        if self.lifetime == 200:
            self.make_trouble()
        is_hasty = self.waited == 0 and action == 0
        self.waited += not is_hasty
        reward = self.now if is_hasty else 3.0 * (self.waited == 3)
        observation, is_over = np.float32([self.waited]), bool(is_hasty or self.waited == 3)
        return observation, reward, is_over, False, {"regret": 3 - reward}

    def make_trouble(self):
        if self.trouble == "raise":
            raise ZeroDivisionError("the simulator broke")
        if self.trouble == "exit":
            os._exit(7)
        if self.trouble == "kill the search" and Path(self.armed).exists():
            Path(self.armed).unlink()
            os.kill(int(sys.argv[1]), 9)  # On Windows a worker's parent may be a launcher.


def plan(goal="max", seconds=10.0, workers=2, space=None, starts=None):
    space = space or {RATE: Range(low=1e-4, high=1e-2, log=True)}
    learner = LearnerPlan(
        steps=1000, seconds=seconds, space=space, starts=starts or {"defaults": {}}
    )
    return Plan(
        **{"identity": "one", "command": {}, "label": "Delay", "metric": "eval/mean_return"},
        **{"goal": goal, "seed": 0, "learners": {"ppo": learner}, "workers": workers},
        **{"is_exclusive": False, "worker_bytes": 1},
    )


def changes(rate=None):
    return {"learner.kind": "ppo", "steps": 1000} | ({} if rate is None else {RATE: rate})


def run(rate, score, seed=0, number=0, **fields):
    """A run that failed if it has no score."""
    fields = {"state": "failed" if score is None else "complete", "seconds": 10} | fields
    return RunRecord(
        number=number, name=str(rate), changes=changes(rate), seed=seed, score=score, **fields
    )


def search(trials=(), finals=(), seconds=0.0, **of_plan):
    trials = [trial.model_copy(update={"number": number}) for number, trial in enumerate(trials)]
    return SearchRecord(plan=plan(**of_plan), seconds=seconds, trials=trials, finals=list(finals))
