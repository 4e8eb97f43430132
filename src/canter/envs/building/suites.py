"""Popular suites: which package provides an id, and how to install that package."""

import importlib
import importlib.util
import re
from typing import NamedTuple

import gymnasium

from canter.core.errors import UsageError


class Suite(NamedTuple):
    """A package that adds ids to Gymnasium's registry when it is imported."""

    ids: str
    """A pattern for the start of the ids that are this suite's."""
    modules: tuple[str, ...]
    """The modules that have to be installed. Importing the last one registers the ids."""
    requirement: str
    """What to give `pip install`."""
    may_have: str = "(?!)"
    """A pattern for ids that may as well be another package's, so that this one is not demanded."""

    @property
    def missing(self) -> str | None:
        """The first of `modules` that is not installed, if any."""
        return next((name for name in self.modules if not importlib.util.find_spec(name)), None)


ATARI = Suite(r"ALE/|\w+NoFrameskip", ("ale_py",), '"canter[atari]"', r"[A-Z]\w+(-v[04])?$")
SUITES = (
    ATARI,
    Suite(r"(?i)(MiniGrid|BabyAI)-", ("minigrid",), "minigrid"),
    Suite(
        r"(exit|highway|intersection|lane-keeping|merge|parking|racetrack|random-road|roundabout"
        r"|two-way|u-turn)(-|$)",
        ("highway_env",),
        "highway-env",
    ),
    Suite(
        r"Fetch(Reach|Push|Slide|PickAndPlace)|Hand(Reach|Manipulate)|AdroitHand|FrankaKitchen"
        r"|(Point|Ant)Maze_",
        ("gymnasium_robotics",),
        'gymnasium-robotics "mujoco<3.12"',
    ),
    Suite(r"dm_control/", ("dm_control", "shimmy"), '"shimmy[dm-control]"'),
)

_PLAYGROUND_NAME = (
    r"(AcrobotSwingup|BallInCup|Cartpole(Balance|Swingup)|CheetahRun|Finger(Spin|Turn)|FishSwim"
    r"|Hopper(Hop|Stand)|PendulumSwingup|PointMass|Reacher(Easy|Hard)|SwimmerSwimmer"
    r"|(Humanoid|Walker)(Stand|Walk|Run)|Aero|Aloha|Apollo|Barkour|BerkeleyHumanoid|G1|Go1|H1|Leap"
    r"|Op3|Panda|Spot|T1)([A-Z0-9][A-Za-z0-9]*)?"
)


def register(name: str, suites: tuple[Suite, ...] = SUITES) -> None:
    """Import the one of `suites` that registers the id `name`, unless Gymnasium knows it already.

    Raises a `UsageError` if the id is that of a suite which is not installed.
    """
    for suite in suites:
        is_its_own = re.match(suite.ids, name)
        if not (is_its_own or re.match(suite.may_have, name)) or is_registered(name):
            continue
        if suite.missing is None:
            importlib.import_module(suite.modules[-1])
        elif is_its_own:
            raise UsageError(
                f"{name} needs {suite.missing}, which is not installed. "
                f"Install it with: pip install {suite.requirement}"
            )


def is_registered(name: str) -> bool:
    """Whether Gymnasium has the id `name`, or some version of it if `name` states none."""
    return name in gymnasium.registry or any(
        re.sub(r"-v\d+$", "", known) == name for known in gymnasium.registry
    )


def backend_named_by(name: str) -> str:
    """The `env.backend` that the id `name` implies.

    That is "brax" for `brax:ant`, "playground" for `playground:CheetahRun` and for a plain
    `CheetahRun`, and "gymnasium" for any other id.
    """
    home, _, rest = name.rpartition(":")
    # Playground's own module has another name, so one called `playground` is the user's.
    if home == "brax" or (home == "playground" and not _is_users_module(home, rest)):
        return home
    is_playgrounds = re.fullmatch(_PLAYGROUND_NAME, name) and not is_registered(name)
    return "playground" if is_playgrounds else "gymnasium"


def _is_users_module(home: str, name: str) -> bool:
    spec = importlib.util.find_spec(home)
    # A mere folder of that name counts as a module without an origin.
    return bool(spec and spec.origin) and not re.fullmatch(_PLAYGROUND_NAME, name)
