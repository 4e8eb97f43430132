"""Holding each action of a Gymnasium environment for several steps."""

import functools

import gymnasium
import numpy as np

from canter.core.actions import ActionCodec
from canter.core.masks import allows, as_mask
from canter.envs.aliases import EnvResult, SpaceValue
from canter.envs.describe import action_codec, has_choices
from canter.envs.masks.readers import MaskReader
from canter.envs.wrappers.own_reward import OWN_REWARD


class ActionRepeat(gymnasium.Wrapper):
    """Repeats each action `times` times, and adds up the rewards.

    It stops early when the episode ends. If `heeds_masks` is true, it also stops when a mask
    forbids the action.
    """

    def __init__(self, env: gymnasium.Env, times: int, *, heeds_masks: bool = True) -> None:
        super().__init__(env)
        self.times, self.heeds_masks = times, heeds_masks
        self._read_mask = MaskReader(env) if heeds_masks and has_choices(env.action_space) else None

    def step(self, action: SpaceValue) -> EnvResult:
        total = own_total = 0.0
        for left in reversed(range(self.times)):
            result: EnvResult = self.env.step(action)
            observation, reward, terminated, truncated, info = result
            total += reward
            if has_own := bool(info) and OWN_REWARD in info:
                own_total += info[OWN_REWARD]
            if terminated or truncated or not left:
                break
            mask = self._read_mask(observation, info) if self._read_mask else None
            if mask is not None and not is_allowed(action, mask, self._codec):
                break
        info = {**info, OWN_REWARD: own_total} if has_own else info
        return observation, total, terminated, truncated, info

    @functools.cached_property
    def _codec(self) -> ActionCodec:
        return action_codec(self.action_space)


def is_allowed(action: object, mask: object, codec: ActionCodec) -> bool:
    """Whether `mask` allows `action`. Both are in the form that the environment uses."""
    (stored,) = np.hstack(codec.encode(codec.space.split(action), 1))
    return bool(allows(as_mask(mask, codec), stored, codec))
