"""The action masks of a vector environment's lanes, wherever that vector keeps them."""

from collections.abc import Iterable

from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from canter.core.masks import MASK_KEY, unbatch
from canter.envs.aliases import Info, SpaceValue
from canter.envs.describe import has_mask_entry
from canter.envs.masks.readers import (
    METHOD,
    MaskReader,
    MaskWatch,
    as_given_mask,
    info_keys,
    mask_in,
)


class VectorMasks:
    """Reads each lane's mask from the observation, from `info`, or from an attribute.

    The attribute may belong to the vector or to its environments.
    """

    def __init__(self, env: VectorEnv, info: Info, *, reads_attributes: bool) -> None:
        """`info` is from a reset of `env` that has just happened."""
        self._lanes, self._base = env.num_envs, env.unwrapped
        self._is_observed = has_mask_entry(env.single_observation_space)
        self._is_nested = isinstance(env.single_action_space, spaces.Tuple)
        self._info_keys = info_keys(looks_everywhere=reads_attributes)
        self._of_vector = MaskReader(env) if reads_attributes else None
        self._of_lanes: list[MaskReader] = []
        self._remote_name = None
        if reads_attributes and isinstance(self._base, SyncVectorEnv):
            self._of_lanes = [MaskReader(lane) for lane in self._base.envs]
        elif reads_attributes and isinstance(self._base, AsyncVectorEnv):
            # Asking for an attribute that is absent would end the vector's processes.
            names = (METHOD,) if MASK_KEY in info else (METHOD, MASK_KEY)
            found = (name for name in names if all(self._base.call("has_wrapper_attr", name)))
            self._remote_name = next(found, None)
        self._watch = MaskWatch([*self._of_lanes, *filter(None, [self._of_vector])])

    def may_exist(self, info: Info) -> bool:
        """A quick test for every step: False if the vector surely gives no mask now."""
        return bool(self._is_observed or self._remote_name) or self._watch.may_find([info])

    def in_info(self, info: Info, lane: int) -> SpaceValue:
        """One lane's mask from a batched `info`, or None."""
        return mask_in(lane_info(info, lane, self._info_keys), self._info_keys)

    def __call__(self, observations: SpaceValue, info: Info) -> list[SpaceValue]:
        """For each lane its mask in the environment's own form, or None if it gives none now."""
        lanes = range(self._lanes)
        if self._is_observed:
            return [unbatch(observations[MASK_KEY], lane) for lane in lanes]
        infos = [{MASK_KEY: self.in_info(info, lane)} for lane in lanes]
        if self._of_lanes:
            masks = [x.beside_observation(y) for x, y in zip(self._of_lanes, infos, strict=True)]
        elif self._remote_name and isinstance(self._base, AsyncVectorEnv):
            masks = [as_given_mask(value) for value in self._base.call(self._remote_name)]
        else:
            masks = [each.get(MASK_KEY) for each in infos]
        batch = self._of_vector.beside_observation(None) if self._of_vector else None
        if batch is None:
            return masks
        # A tuple is what `VectorEnv.call` returns, unless the actions are a tuple themselves.
        batch = list(batch) if isinstance(batch, tuple) and not self._is_nested else batch
        return [unbatch(batch, lane) if masks[lane] is None else masks[lane] for lane in lanes]


def lane_info(info: Info, lane: int, keys: Iterable[str]) -> Info:
    """Return one lane's values for `keys` from a vector's batched `info`.

    A key is left out if the lane lacks it. Gymnasium's `info["_KEY"]` says which lanes have `KEY`.
    """
    return {
        key: unbatch(info[key], lane)
        for key in keys
        if key in info and (f"_{key}" not in info or info[f"_{key}"][lane])
    }
