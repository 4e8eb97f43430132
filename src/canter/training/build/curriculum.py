"""Building the curriculum that a single-agent run's settings describe."""

from contextlib import ExitStack

from canter.config.settings import Settings
from canter.core.errors import SettingError
from canter.curricula.base import Curriculum
from canter.curricula.lessons import Lessons, parameter_starts
from canter.curricula.reverse import Reverse
from canter.curricula.settings import (
    FramesSettings,
    LessonSettings,
    ReverseSettings,
    SuppliedSettings,
)
from canter.curricula.supplied import Supplied
from canter.envs.factory import EnvFactory
from canter.envs.starts.episode_starts import EpisodeStarts, StateStarts, SuppliedStarts
from canter.envs.starts.walks import open_walker
from canter.tasks import is_batched


def open_curriculum(
    run: Settings, factory: EnvFactory, stack: ExitStack
) -> tuple[Curriculum, EpisodeStarts]:
    """Return the curriculum, and the `EpisodeStarts` that turns its choices into reset options."""
    if isinstance(settings := run.curriculum, SuppliedSettings):
        function = settings.function
        if not (callable(function) or (isinstance(function, str) and ":" in function)):
            raise SettingError("curriculum.function", "name one, as in `file.py:fresh_options`.")
        episode_starts = SuppliedStarts(function, run.seed)
        return Supplied(episode_starts, settings.every, run.total_steps), episode_starts
    if isinstance(settings, LessonSettings):
        return Lessons(settings), parameter_starts(settings)
    if isinstance(settings, FramesSettings):
        if not is_batched(factory.spec):
            problem = f"frames is for canter/Mimic-v0, and {factory.label} has no clips."
            raise SettingError("curriculum.kind", problem)
        from canter.curricula.frames import FRAME_STARTS, Frames  # SciPy is slow to import.

        return Frames(settings, factory.peek().unwrapped.clips, factory.settings), FRAME_STARTS
    assert isinstance(settings, ReverseSettings)
    walker = open_walker(factory, stack)
    return Reverse(settings, walker), StateStarts(walker.size)
