"""One tiny run of each kind. Kinds share their sizes where they can, to share compilations."""

from typing import Any

from comparison.steps import Command, OnTwoRanks, Resume, Step, Train, Unity

Settings = dict[str, Any]

WALK, JAX_WALK = "../tasks.py:Walk", "../jax_tasks.py:JaxWalk"
NIM, PENALTIES, RELAY = "../games.py:Nim", "../games.py:Penalties", "../games.py:Relay"
BITS, LADDER = "../goal_tasks.py:Bits", "../goal_tasks.py:Ladder"
SACRIFICE = "../sacrifice.py:Sacrifice"
NARROW = {"hidden": [8]}
EVALUATED = {"every": 128}
LESSONS = [{"value": 0.3, "until": {"progress": 0.3}}, {"value": {"uniform": [1, 2]}}]


def tiny(learner_kind: str, env_id: str, **changes: Any) -> Settings:
    """The settings of a run of three reports. Each of `changes` is merged into its section."""
    settings: Settings = {
        "steps": 384,
        "env": {"id": env_id, "count": 4, "workers": 0},
        "learner": {"kind": learner_kind, "batch": 32, "learning_rate": 0.005},
        "network": NARROW,
        "evaluation": {"every": 0, "episodes": 4},
        "checkpoint": {"every": 256},
        "metrics": {"every": 128},
    }
    if learner_kind in ("ppo", "trpo", "poca"):
        settings["learner"] |= {"rollout": 16, "epochs": 2}
    elif learner_kind == "bc":
        settings["learner"] |= {"rollout": 16}
    else:
        settings["learner"] |= {"rollout": 8, "warmup": 64}
        settings["replay"] = {"size": 256}
    for name, value in changes.items():
        settings[name] = settings.get(name, {}) | value if isinstance(value, dict) else value
    return settings


def stopped_and_resumed(settings: Settings) -> list[Step]:
    return [Train(settings, stop_at=128), Resume()]


def unity_trainer(trainer_type: str, steps: int = 400, **sections: Any) -> Settings:
    """One behaviour's section of an ML-Agents trainer file."""
    return {
        "trainer_type": trainer_type,
        "hyperparameters": {"batch_size": 32, "buffer_size": 128, "learning_rate": 0.005},
        "network_settings": {"hidden_units": 8, "num_layers": 1},
        "max_steps": steps,
        "summary_freq": 100,
        "checkpoint_interval": 100,
        **sections,
    }


def unity_walls(steps: int) -> Settings:
    """A trainer file with two behaviours, two learners and a curriculum of three lessons."""
    criteria = {"behavior": "BigWallJump", "min_lesson_length": 20}
    by_reward = criteria | {"measure": "reward", "threshold": -1, "require_reset": True}
    by_progress = criteria | {"measure": "progress", "threshold": 0.6}
    drawn = {"sampler_type": "uniform", "sampler_parameters": {"min_value": 5, "max_value": 8}}
    lessons = [
        {"name": "low", "value": -5, "completion_criteria": by_reward},
        {"name": "level", "value": 0, "completion_criteria": by_progress},
        {"name": "high", "value": drawn},
    ]
    return {
        "behaviors": {
            "SmallWallJump": unity_trainer("sac", steps),
            "BigWallJump": unity_trainer("ppo", steps),
        },
        "environment_parameters": {"big_wall_height": {"curriculum": lessons}},
    }


PPO = tiny("ppo", WALK, evaluation=EVALUATED)
SAC = tiny("sac", WALK)
JAX_PPO = tiny("ppo", JAX_WALK, evaluation=EVALUATED)
SOFT_Q = tiny("softq", WALK, learner={"particles": 4, "value_samples": 4}, steps=128)
RECORDED = [Train(PPO, out="expert"), Command("record expert --out shown --sample")]
SHOWN = {"demos": "shown"}
BRIEF = {"max_steps": 10}
REVERSE = {"kind": "reverse", "starts": 4, "old_starts": 2, "walks": 8, "attempts": 2}
NAN_AT_TIMES = {"kwargs": {"trouble": "nan", "every": 37}}
SELF_PLAY = {"snapshot_every": 100, "swap_every": 50, "team_every": 200}
UNITY_SELF_PLAY = {"save_steps": 100, "swap_steps": 50, "team_change": 200}

KINDS: dict[str, list[Step]] = {
    "ppo": [Train(PPO)],
    "resumed": stopped_and_resumed(PPO),
    # The rate is so high that the last agent is not the best, and the two are then compared.
    "best-or-latest": [
        Train(tiny("ppo", WALK, learner={"learning_rate": 1}, evaluation={"every": 64}))
    ],
    "warm-start": [Train(PPO, out="first"), Command("train --from first --seed 1 --out run", PPO)],
    "workers": [Train(tiny("ppo", WALK, env={"workers": 2}))],
    "faults": [Train(tiny("ppo", WALK, env=NAN_AT_TIMES, evaluation=EVALUATED))],
    "seeds": [Command("train --seeds 2 --out run", PPO)],
    "recurrent": stopped_and_resumed(tiny("ppo", WALK, network={"memory": 4, "sequence": 4})),
    "sac": stopped_and_resumed(SAC),
    "dqn": [Train(tiny("dqn", "CartPole-v1", replay={"n_step": 3, "priority": "td"}))],
    "bc": [
        *RECORDED,
        *stopped_and_resumed(tiny("bc", WALK, cloning=SHOWN, evaluation=EVALUATED, steps=1536)),
    ],
    "gail-curiosity": [
        *RECORDED,
        Train(
            tiny("ppo", WALK, rewards={"gail": SHOWN | NARROW, "curiosity": NARROW}, cloning=SHOWN)
        ),
    ],
    "hindsight": stopped_and_resumed(tiny("dqn", BITS, env={"kwargs": {"size": 4}}, hindsight={})),
    "lessons": stopped_and_resumed(
        tiny(
            "ppo",
            "Pendulum-v1",
            env=BRIEF,
            curriculum={"parameters": {"x_init": LESSONS}},
        )
    ),
    "reverse-curriculum": stopped_and_resumed(tiny("ppo", LADDER, curriculum=REVERSE)),
    "compose": [
        Train(SOFT_Q, out="first"),
        Train(SOFT_Q | {"seed": 1}, out="second"),
        Command("compose first second --updates 10 --out run"),
    ],
    "jax-ppo": stopped_and_resumed(JAX_PPO),
    "jax-replay": stopped_and_resumed(tiny("ddpg", JAX_WALK)),
    "jax-hindsight": [Train(tiny("td3", "canter/Point-v0", env=BRIEF, hindsight={}))],
    "jax-reverse-curriculum": stopped_and_resumed(
        tiny("trpo", "canter/Maze-v0", env=BRIEF, curriculum=REVERSE)
    ),
    "jax-seeds": [Command("train --seeds 2 --out run", JAX_PPO), Command("resume run --steps 512")],
    "behaviours": stopped_and_resumed(
        tiny(
            "ppo",
            PENALTIES,
            env={"kwargs": {"late": True}},
            curriculum={"parameters": {"level": LESSONS}},
            evaluation=EVALUATED,
        )
    ),
    "poca": stopped_and_resumed(
        tiny("poca", SACRIFICE, env={"agents": {"*": {"group": "all"}}}, network={"attention": 8})
    ),
    "poca-turns": stopped_and_resumed(
        tiny(
            "poca", RELAY, env={"agents": {"runner_*": {"group": "all"}}}, network={"attention": 8}
        )
    ),
    "self-play": stopped_and_resumed(tiny("ppo", NIM, self_play=SELF_PLAY)),
    "unity-curriculum": [
        Unity("walls", unity_walls(400)),
        Unity("walls", unity_walls(600), "--resume"),
    ],
    "unity-self-play": [
        Unity("duel", {"behaviors": {"Duel": unity_trainer("poca", self_play=UNITY_SELF_PLAY)}})
    ],
    "two-devices": stopped_and_resumed(SAC),
    "two-devices-jax": [Train(JAX_PPO)],
    "two-ranks": [OnTwoRanks("train --out run", PPO)],
}


def device_count(kind: str) -> int:
    """The number of CPU devices that the kind's process needs."""
    return 2 if kind.startswith("two-devices") else 1
