"""Built-in tasks. Those in this package are written once in JAX, and are Gymnasium's too."""

import gymnasium
from gymnasium.envs.registration import EnvSpec

_ENTRY_POINT = "canter.tasks.adapter:GymnasiumTask"
_TASKS = {
    "Point-v0": ("point:Point", 100),
    "FourRoom-v0": ("point:FourRoom", 100),
    "MultiGoal-v0": ("multigoal:MultiGoal", 30),
    "Maze-v0": ("maze:Maze", None),  # Its limit depends on its layout.
}
_MIMIC = "canter.motion.env:Mimic"
_SIMULATORS = {
    "canter/Mimic-v0": (_MIMIC, "clips"),
    "canter/Torcs-v0": ("canter.torcs.env:Torcs", "executable"),
}
"""Each with its argument that names files."""
CLIP_SUFFIXES = (".bvh", ".txt", ".json")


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
    for name in _SIMULATORS.keys() - gymnasium.registry.keys():
        gymnasium.register(name, entry_point=_SIMULATORS[name][0])


def file_argument(name: object) -> str | None:
    """Which of the `kwargs` of the environment with this id names files, if that is known."""
    found = (key for known, (_, key) in _SIMULATORS.items() if name in (known, known[:-3]))
    return next(found, None)


def is_batched(spec: EnvSpec | None) -> bool:
    """Whether it has `as_batch`, which gives a `Simulator`."""
    return spec is not None and spec.entry_point == _MIMIC


def has_registered_limit(task: str) -> bool:
    return dict(_TASKS.values()).get(task) is not None


def is_built_in(spec: EnvSpec | None) -> bool:
    return spec is not None and spec.entry_point == _ENTRY_POINT
