"""Which features combine. `test_matrix.py` trains every case, and `make docs` tabulates them."""

import itertools
from typing import NamedTuple


class Case(NamedTuple):
    learner: str
    actions: str
    observation: str
    memory: str = "none"
    mask: bool = False
    priorities: bool = False
    """With n-step returns."""

    @property
    def features(self):
        return [(name, value) for name, value in self._asdict().items() if value]

    @property
    def pairs(self):
        return set(itertools.combinations(self.features, 2))

    def __str__(self):
        return "-".join(name if value is True else value for name, value in self.features)


FEATURES = {
    "learner": ["ppo", "trpo", "sac", "td3", "ddpg", "dqn", "pqn", "softq", "iql"],
    "actions": ["continuous", "discrete", "branches", "hybrid"],
    "observation": ["vector", "cameras", "entities", "goal"],
    "memory": ["none", "lstm", "stack"],
    "mask": [True],
    "priorities": [True],
}

LABELS = {
    ("actions", "continuous"): "Continuous actions",
    ("actions", "discrete"): "One discrete branch",
    ("actions", "branches"): "Several branches",
    ("actions", "hybrid"): "Continuous and discrete together",
    ("mask", True): "Action masks",
    ("observation", "vector"): "Vectors",
    ("observation", "cameras"): "Cameras beside vectors",
    ("observation", "entities"): "Entities",
    ("observation", "goal"): "Goals, by hypernetwork",
    ("memory", "lstm"): "LSTM",
    ("memory", "stack"): "Stacked frames",
    ("priorities", True): "Priorities and n-step returns",
}

_CONTINUOUS_ONLY = [("actions", "discrete"), ("actions", "branches"), ("actions", "hybrid")]
_CONTINUOUS_LEARNERS = [("learner", "td3"), ("learner", "ddpg"), ("learner", "softq")]
_DISCRETE_LEARNERS = [("learner", "dqn"), ("learner", "pqn")]
REFUSED = {
    *itertools.product(_CONTINUOUS_LEARNERS, _CONTINUOUS_ONLY),
    *itertools.product(_DISCRETE_LEARNERS, [("actions", "continuous"), ("actions", "hybrid")]),
    *itertools.product(
        [("learner", kind) for kind in ("ppo", "trpo", "pqn", "iql")], [("priorities", True)]
    ),
}
MEANINGLESS = set(
    itertools.product([*_CONTINUOUS_LEARNERS, ("actions", "continuous")], [("mask", True)])
)

CASES = [
    Case("ppo", "branches", "vector", "stack", mask=True),
    Case("ppo", "continuous", "cameras"),
    Case("ppo", "hybrid", "cameras"),
    Case("ppo", "discrete", "entities"),
    Case("ppo", "hybrid", "goal", "lstm"),
    Case("trpo", "continuous", "vector", "lstm"),
    Case("trpo", "branches", "cameras"),
    Case("trpo", "hybrid", "entities", mask=True),
    Case("trpo", "discrete", "goal", "stack", mask=True),
    Case("sac", "hybrid", "vector", "stack", mask=True, priorities=True),
    Case("sac", "discrete", "cameras", priorities=True),
    Case("sac", "continuous", "entities"),
    Case("sac", "branches", "goal", "lstm", mask=True, priorities=True),
    Case("td3", "continuous", "vector", "stack"),
    Case("td3", "continuous", "cameras"),
    Case("td3", "continuous", "entities", "lstm", priorities=True),
    Case("td3", "continuous", "goal"),
    Case("ddpg", "continuous", "vector"),
    Case("ddpg", "continuous", "cameras", "stack"),
    Case("ddpg", "continuous", "entities"),
    Case("ddpg", "continuous", "goal", "lstm", priorities=True),
    Case("dqn", "discrete", "vector", mask=True),
    Case("dqn", "discrete", "cameras", "lstm", mask=True, priorities=True),
    Case("dqn", "branches", "entities", "stack", mask=True),
    Case("dqn", "branches", "goal"),
    Case("pqn", "branches", "vector", "lstm", mask=True),
    Case("pqn", "discrete", "cameras", "stack"),
    Case("pqn", "discrete", "entities"),
    Case("pqn", "discrete", "goal"),
    Case("softq", "continuous", "vector", "lstm", priorities=True),
    Case("softq", "continuous", "cameras"),
    Case("softq", "continuous", "entities"),
    Case("softq", "continuous", "goal", "stack"),
    Case("iql", "hybrid", "vector", "lstm", mask=True),
    Case("iql", "discrete", "cameras", mask=True),
    Case("iql", "continuous", "entities"),
    Case("iql", "branches", "goal", "stack"),
]
