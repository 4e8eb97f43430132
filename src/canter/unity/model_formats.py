"""Which kind of model each version of Unity's ML-Agents package runs."""

import re
from dataclasses import dataclass

from canter.core.errors import UsageError


@dataclass(frozen=True)
class ModelFormat:
    """What a range of package versions asks of a model."""

    since: tuple[int, ...]
    """The first version of the range."""
    packages: str
    """The range, as messages name it."""

    @property
    def version(self) -> int:
        """The model's `version_number`."""
        return 2 if self.since < (2,) else 3

    @property
    def uses_barracuda(self) -> bool:
        """Whether Barracuda runs the model. Later packages use Sentis, or Inference Engine."""
        return self.since < (3,)

    @property
    def has_legacy_importer(self) -> bool:
        """Whether Barracuda is older than 1.3, and reads ONNX as if it were channels-last."""
        return self.since < (1, 8)

    @property
    def has_hybrid_actions(self) -> bool:
        """Whether continuous and discrete actions have an output each, so that both can exist."""
        return self.since >= (1, 7)

    @property
    def has_entities(self) -> bool:
        """Whether a sensor may have two axes, as a BufferSensor has."""
        return self.since >= (1, 8)

    def __str__(self) -> str:
        return f"ML-Agents package {self.packages}"


FORMATS = (
    ModelFormat((1,), "1.0 to 1.6"),
    ModelFormat((1, 7), "1.7"),
    ModelFormat((1, 8), "1.8 and 1.9"),
    ModelFormat((2,), "2.x"),
    ModelFormat((3,), "3 and later"),
)
NEWEST = FORMATS[-1]


def package_text(version: tuple[int, ...]) -> str | None:
    """The version that a player announced, as an agent stores it, or None if no package has it."""
    return ".".join(map(str, version)) if (1,) <= version < (100,) else None


def model_format(package: str) -> ModelFormat:
    """The format for a version such as `2`, `2.x`, `1.0.8` or `2.3.0-exp.3`.

    Raises a `UsageError` if the text is no version of the package.
    """
    if not (match := re.fullmatch(r"([1-9]\d?)(?:\.(\d+|x))?(\.(\d+|x))?(-[\w.]+)?", package)):
        raise UsageError(
            f"'{package:.40}' is not a version of com.unity.ml-agents. Give the one that Unity's "
            "Package Manager shows, such as 1.0.8, 2.0.1 or 4.0.0."
        )
    version = int(match[1]), int((match[2] or "0").replace("x", "0"))
    return next(each for each in reversed(FORMATS) if each.since <= version)
