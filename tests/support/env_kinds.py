"""Which features work with which kinds of environment.

`test_features.py` tests every cell, and `make docs` prints the table in docs/features.md.
"""

import itertools
from pathlib import Path
from typing import NamedTuple

from helpers import demonstrate, tiny
from players import base_port, build_player

from canter.core.settings import merge

COUNTING = Path(__file__).with_name("counting.py")
KINDS = ["Gymnasium", "Vector", "EnvPool", "JAX", "PettingZoo", "Unity", "Dataset"]
FEATURES = {
    "workers": "[`env.workers`](environments.md#workers)",
    "wrappers": "[`env.wrappers`](environments.md#episode-limit-action-repeat-and-wrappers)",
    "max_steps": "`env.max_steps`",
    "action_repeat": "`env.action_repeat`",
    "evaluation": "[Periodic evaluation](run-folder.md#metrics)",
    "held_out": "[`evaluation.env`](recipes.md#evaluate-on-a-held-out-variant)",
    "video": "[`evaluation.video`](export.md#video)",
    "record": "[`canter record`](demonstrations.md#minari)",
    "lessons": "[Lessons](curricula.md)",
    "resume": "[Exact resume](run-folder.md#resuming)",
    "callback": "[Callback](getting-started.md#from-python)",
    "seeds": "[Several seeds](scaling.md#several-seeds)",
    "devices": "[Several devices](scaling.md#several-devices)",
    "hosts": "[Several hosts](scaling.md#several-hosts)",
    "self_play": "[Self-play](teams.md#self-play)",
    "hindsight": "[Hindsight](hindsight.md)",
}


class Limit(NamedTuple):
    """Why a feature does not work, or works only in part, with some kinds of environment."""

    feature: str
    kinds: list[str]
    message: str
    """A pattern for what Canter says."""
    reason: str
    mark: str = "no"


SINGLE_AGENT = [kind for kind in KINDS if kind not in ("PettingZoo", "Unity")]
# fmt: off
LIMITS = [
    Limit("workers", ["Vector"], "env.workers: .* decides itself where",
          "A vector decides itself where its environments run. Return an `AsyncVectorEnv`."),
    Limit("workers", ["EnvPool"], "env.workers: .* EnvPool's threads",
          "EnvPool runs on its own threads. Set `env.kwargs.num_threads`."),
    Limit("workers", ["JAX"], "env.workers: .* compiled with the learner",
          "A JAX environment is compiled into one program with the learner."),
    Limit("workers", ["Unity"], "env.workers: .* already a process",
          "Each player is already a process. Set `env.count`."),
    Limit("wrappers", ["Vector", "EnvPool"], "env.wrappers: .* wraps one environment",
          "A wrapper wraps one environment, and Canter is given only the whole batch."),
    Limit("wrappers", ["JAX"], "env.wrappers: .* compiled",
          "A Gymnasium wrapper is Python code, which cannot run inside a compiled program."),
    Limit("wrappers", ["Unity"], "env.wrappers: .*Unity",
          "The game is not a Python object."),
    Limit("max_steps", ["Vector"], "env.max_steps: .* resets its environments itself",
          "A vector resets its environments itself. Put a `TimeLimit` around each."),
    Limit("max_steps", ["Unity"], "env.max_steps: .*Max Step",
          "Unity cannot be told to end one agent's episode. Set the agent's Max Step."),
    Limit("action_repeat", ["Vector", "EnvPool"], "env.action_repeat: .* steps all",
          "The batch steps all environments together, so one whose episode ends within a repeat "
          "would go on into its next episode."),
    Limit("action_repeat", ["Unity"], "env.action_repeat: .*Decision Period",
          "The game sets the pace, for the exported model too. Set its Decision Period."),
    Limit("video", ["Unity"], "evaluation.video: .*Unity",
          "Unity's protocol sends the agents' observations, and no picture of the game."),
    Limit("lessons", ["Vector", "EnvPool"], "curriculum.kind: .* takes no parameters at reset",
          "The batch resets its environments itself, and passes no `options`."),
    Limit("lessons", ["Dataset"], "curriculum: bc learns from demonstrations alone",
          "Lessons shape the training episodes, and an offline run plays none."),
    Limit("resume", ["Vector", "EnvPool", "Unity"], "episodes restart",
          "The learner resumes exactly, but unfinished episodes restart, because Canter cannot "
          "reset one of these environments with its episode's seed and replay the actions.",
          mark="in part"),
    Limit("hosts", ["PettingZoo", "Unity"], "is a scene, which one process trains",
          "Multi-agent training on several hosts has not been built.", mark="not yet"),
    Limit("self_play", SINGLE_AGENT, "self_play: it needs two teams",
          "Self-play needs two teams, and there is a single agent."),
    Limit("hindsight", ["EnvPool", "PettingZoo", "Unity"], "hindsight: .*compute_reward",
          "Relabelling asks the environment for another goal's reward, and these interfaces have "
          "no `compute_reward`."),
    Limit("hindsight", ["Dataset"], "hindsight: bc keeps no replay",
          "Relabelling changes the rewards in a replay, and cloning uses no rewards."),
]
# fmt: on
LIMIT_OF = {(limit.feature, kind): limit for limit in LIMITS for kind in limit.kinds}

_RANKS, _DEVICES = "distributed/test_distributed.py", "distributed/on_two_devices.py"
_OTHER_RANKS = f"{_RANKS}::test_ranks_share_each_other_kind_of_environment"
_OTHER_DEVICES = f"{_DEVICES}::test_run_of_each_other_kind_of_environment"
_HINDSIGHT = "hindsight/test_hindsight.py"
_VALUES = f"{_HINDSIGHT}::test_values_stay_below_the_one_reward_that_an_episode_can_earn"
TESTED_ELSEWHERE = {
    "devices": {
        "Gymnasium": f"{_DEVICES}::test_run_with_hindsight_and_priorities",
        "JAX": f"{_DEVICES}::test_run_learns_in_a_jax_environment",
        "PettingZoo": f"{_DEVICES}::test_run_of_a_scene",
        "Dataset": f"{_DEVICES}::test_run_with_every_reward_and_with_cloning",
        **dict.fromkeys(["Vector", "EnvPool", "Unity"], _OTHER_DEVICES),
    },
    "hosts": {
        "Gymnasium": f"{_RANKS}::test_two_ranks_under_open_mpi_learn",
        "JAX": f"{_RANKS}::test_ranks_share_a_jax_environment",
        **dict.fromkeys(["Vector", "EnvPool", "Dataset", "PettingZoo", "Unity"], _OTHER_RANKS),
    },
    "self_play": {
        "PettingZoo": "selfplay/test_self_play.py::test_self_play_masters_both_seats",
        "Unity": "mlagents/test_unity_training.py::test_teams_learn_by_poca_and_self_play",
    },
    "hindsight": {
        "Gymnasium": _VALUES,
        "Vector": _VALUES,
        "JAX": f"{_HINDSIGHT}::test_each_learner_reaches_a_narrow_goal",
    },
}
"""For cells that need their own task or processes: the file, and the start of the test's name."""


def kinds_with(feature):
    """The kinds of environment with which `feature` works in full."""
    return [kind for kind in KINDS if (feature, kind) not in LIMIT_OF]


def refused_cells():
    """Each feature and kind whose refusal `test_features.py` tests."""
    return [
        (feature, kind)
        for feature, kind in itertools.product(FEATURES, KINDS)
        if (limit := LIMIT_OF.get((feature, kind))) and limit.mark == "no"
    ]


def settings_of(kind, folder, *changes, learner="ppo"):
    """Settings for two iterations of the counting task. Files that it needs go in `folder`."""
    names = {"Vector": "vector", "JAX": "JaxCount", "PettingZoo": "CountTogether"}
    settings = tiny(learner, env={"id": f"{COUNTING}:{names.get(kind, 'Count')}"}, steps=256)
    if kind == "EnvPool":
        kwargs = {"max_episode_steps": 6}
        settings["env"] |= {"id": "MountainCar-v0", "backend": "envpool", "kwargs": kwargs}
    if kind == "Unity":
        player = build_player(folder, "--scene=count")
        settings["env"] |= {"id": f"unity:{player}", "count": 1, "kwargs": {"port": base_port()}}
        settings["learner"]["rollout"] = 128
    if kind == "Dataset":
        from counting import Count

        if not (demos := folder / "shown/expert-v0").exists():
            demonstrate(folder, Count(), lambda env: 2)
        settings = tiny("bc", env=settings["env"], cloning={"demos": str(demos)}, steps=2048)
    return merge(settings, *changes)
