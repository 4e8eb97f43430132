"""The statistics that SB3's `VecNormalize` saved, and whether a model needs them."""

import io
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from canter.core.errors import UsageError, for_caller
from canter.core.recording import refuse_lfs_pointer
from canter.sb3.model import SavedModel, unpickled
from canter.sb3.pickles import Record, as_array, as_dict, blamed_on_file, read_pickle

log = logging.getLogger(__name__)

_MAX_BYTES = 2**28


class Moments(NamedTuple):
    """Running statistics, in float64. The variance includes `VecNormalize`'s epsilon."""

    samples: float
    mean: np.ndarray
    variance: np.ndarray


@dataclass(frozen=True)
class Normalizer:
    """What a `VecNormalize` did to observations and rewards. The default does nothing."""

    observations: dict[str | None, Moments] = field(default_factory=dict)
    """By the key of each normalised entry of a Dict, or under None for any other space."""
    clip: float = 10.0
    scales_rewards: bool = False
    returns: Moments | None = None
    """The statistics that rewards were divided by, if they were, and if those are known."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the file that `VecNormalize.save` wrote."""
        with blamed_on_file(path, "a file that VecNormalize.save wrote"):
            refuse_lfs_pointer(path)
            if path.stat().st_size > _MAX_BYTES:
                raise ValueError(f"it is over the limit of {_MAX_BYTES >> 20} MB")
            saved = read_pickle(io.BytesIO(path.read_bytes()))
            if not (isinstance(saved, Record) and saved.name.endswith(".VecNormalize")):
                raise ValueError("it holds another kind of object")
            state = as_dict(saved.state)
            epsilon, clip = (float(as_array(state[name])) for name in ("epsilon", "clip_obs"))
            if not clip > 0:
                raise ValueError("its clip_obs is not above zero")
            statistics = state["obs_rms"] if state["norm_obs"] else {}
            is_single = isinstance(statistics, Record) and statistics.entries is None
            by_key: Any = {None: statistics} if is_single else as_dict(statistics)
            if sum(as_array(as_dict(x.state)["mean"]).size for x in by_key.values()) > 2**24:
                raise ValueError("its statistics are too large")
            observations = {key: _moments(each, epsilon) for key, each in by_key.items()}
            returns = _moments(state["ret_rms"], epsilon) if state["norm_reward"] else None
            return cls(observations, min(clip, 1e30), returns is not None, returns)


def _moments(record: Record, epsilon: float) -> Moments:
    count, mean, variance = (as_array(as_dict(record.state)[x]) for x in ("count", "mean", "var"))
    if mean.shape != variance.shape or not all((abs(x) < 1e37).all() for x in (mean, variance)):
        raise ValueError("its statistics hold NaN or infinity, or differ in shape")
    if not (0 <= count < 1e30 and 0 <= epsilon < 1e30 and (variance >= 0).all()):
        raise ValueError("its statistics have an impossible count or variance")
    return Moments(float(count), mean.astype(np.float64), variance.astype(np.float64) + epsilon)


def normalizer_for(model: SavedModel, given: Path | str | None) -> Normalizer:
    """Read the normaliser that is `given`, or else the one that RL Zoo keeps beside `model`.

    `given` may be the word "none", for a model whose observations were not normalised. If there is
    no file, and the model shows that it needs one, a `UsageError` is raised.
    """
    if given is not None and str(given).lower() != "none":
        return Normalizer.read(Path(given))
    if given is not None:  # If there was a VecNormalize, it can only have scaled the rewards.
        return Normalizer(scales_rewards=model.is_on_policy and _shows_vec_normalize(model))
    if (beside := model.path.with_suffix("") / "vecnormalize.pkl").is_file():
        log.info(f"Taking the statistics of VecNormalize from {beside}.")
        return Normalizer.read(beside)
    flag = for_caller(command="--normalizer ", python="normalizer=")
    file, none = (for_caller(command=x, python=repr(x)) for x in ("FILE.pkl", "none"))
    if _shows_vec_normalize(model):
        raise UsageError(
            f"{model.path} was trained under VecNormalize, and would act wrongly without those "
            f"statistics. Give the file that `VecNormalize.save` wrote, as {flag}{file}. If "
            f"observations were not normalised (norm_obs=False), give {flag}{none}."
        )
    if not model.is_on_policy:
        log.warning(
            f"{model.algorithm} does not record whether it was trained under VecNormalize. "
            f"If it was, import it again with {flag}{file}."
        )
    return Normalizer()


def _shows_vec_normalize(model: SavedModel) -> bool:
    """Whether the observations that the model last saw prove that they were normalised."""
    if model.data.get("_last_original_obs") is None:
        return False
    if model.is_on_policy:  # The others keep that attribute in any case.
        return True
    seen, raw = (unpickled(model.data.get(x)) for x in ("_last_obs", "_last_original_obs"))
    if not isinstance(space := model.observation_space, spaces.Dict):
        return seen is not None and _is_changed(space, as_array(seen), as_array(raw))
    seen, raw = as_dict(seen or {}), as_dict(raw)
    return any(_is_changed(space[k], as_array(seen[k]), as_array(raw[k])) for k in seen)


def _is_changed(space: spaces.Space, seen: np.ndarray, raw: np.ndarray) -> bool:
    """Whether `seen` cannot be the raw observation that followed `raw`. Both are `[env, ...]`."""
    if not isinstance(space, spaces.Box) or seen.shape[1:] != space.shape:
        return False
    if (seen.dtype, seen.shape) != (raw.dtype, raw.shape):
        return True

    def excess(values: np.ndarray) -> np.ndarray:
        return np.maximum(space.low - values, values - space.high)

    # A simulator may overstep its bounds, but not by much more in one step.
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    with np.errstate(all="ignore"):
        seen, raw = seen.astype(np.float64), raw.astype(np.float64)
        return bool(((excess(raw) <= 0) & (excess(seen) > 0.1 * (high - low))).any())
