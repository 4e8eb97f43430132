"""Built-in tasks. Each is written once in JAX, and is a Gymnasium environment too."""

import gymnasium
from gymnasium.envs.registration import EnvSpec

_ENTRY_POINT = "canter.tasks.adapter:GymnasiumTask"
_TASKS = {
    "Point-v0": ("point:Point", 100),
    "FourRoom-v0": ("point:FourRoom", 100),
    "MultiGoal-v0": ("multigoal:MultiGoal", 30),
    "Maze-v0": ("maze:Maze", None),  # Its limit depends on its layout.
}


def register_tasks() -> None:
    """By name, so that nothing imports JAX until a task is made."""
    for name, (task, limit) in _TASKS.items():
        if f"canter/{name}" not in gymnasium.registry:
            gymnasium.register(
                f"canter/{name}",
                entry_point=_ENTRY_POINT,
                max_episode_steps=limit,
                kwargs={"task": task},
            )


def is_built_in(spec: EnvSpec | None) -> bool:
    return spec is not None and spec.entry_point == _ENTRY_POINT
