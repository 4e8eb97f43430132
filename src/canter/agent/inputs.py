"""Checks the arguments that a user gives an agent, and converts them to the policy's form."""

from collections.abc import Container, Mapping

import numpy as np
from numpy.typing import ArrayLike

from canter.agent.columns import ColumnReader
from canter.core.behaviour import Behaviour
from canter.core.errors import UsageError
from canter.core.masks import MASK_KEY, as_mask, check_open, unbatch
from canter.core.observations import as_stored
from canter.core.records import Action, PolicyInput
from canter.core.spaces import Leaf, SpaceValue
from canter.core.trees import assembled
from canter.networks.policy import Policy


class InputReader:
    """Converts a user's observation, memory and mask to NumPy arrays for one policy."""

    def __init__(
        self, policy: Policy, *, for_critic: bool = False, needs_mask: bool = False
    ) -> None:
        """With `for_critic`, an observation must also have the `critic_only` leaves.

        With `needs_mask`, a missing mask is an error.
        """
        self._behaviour, self._memory_size = policy.behaviour, policy.memory.size
        self._unseen, self._needs_mask = () if for_critic else policy.unseen, needs_mask
        self._planar = {x.name for x in policy.seen if x.form == "image" and x.channels_first}
        columns, space = self._behaviour.columns, self._behaviour.observation
        self._columns = ColumnReader(space, columns.observation, self._unseen) if columns else None

    def __call__(
        self, observation: object, memory: ArrayLike | None, mask: object, *, batched: bool
    ) -> PolicyInput:
        """The result of `arrays`, as a `PolicyInput`."""
        leaves, masks, memories = self.arrays(observation, memory, mask, batched=batched)
        return assembled(PolicyInput, observation=leaves, mask=masks, memory=memories)

    def arrays(
        self, observation: object, memory: ArrayLike | None, mask: object, *, batched: bool
    ) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
        """The observation's leaves, the masks and the memories, each with a batch axis.

        Raises a `UsageError` for any value that does not fit.
        """
        behaviour = self._behaviour
        if mask is None and behaviour.masked and isinstance(observation, Mapping):
            mask = observation.get(MASK_KEY)
        if mask is None and self._needs_mask:
            raise UsageError(
                "this agent was trained with action masks, and without one it would choose "
                'forbidden actions. Pass the current one, as mask=info["action_mask"] or '
                "mask=env.action_masks(). To allow every action, pass a mask of ones."
            )
        try:
            if self._columns:
                observation = self._columns(observation, batched=batched)
            leaves = _observation(behaviour, observation, batched, self._unseen, self._planar)
            count = len(next(iter(leaves.values())))
            masks = _masks(behaviour, mask if batched or mask is None else [mask], count)
            return leaves, masks, _memories(self._memory_size, memory, count)
        except ValueError as error:
            raise UsageError(str(error)) from None


def as_action(behaviour: Behaviour, actions: object, count: int) -> Action:
    """Convert a batch of `count` actions in the environment's form to an `Action`."""
    try:
        if columns := behaviour.columns:
            actions = ColumnReader(behaviour.action, columns.action)(actions, batched=True)
        continuous, discrete = behaviour.codec.encode(behaviour.action.split(actions), count)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return assembled(Action, continuous=continuous, discrete=discrete)


def _observation(
    behaviour: Behaviour,
    observation: object,
    batched: bool,
    unseen: Container[str],
    planar: Container[str],
) -> dict[str, np.ndarray]:
    """The leaves that are not `unseen`. The `planar` ones are images with their channels first."""
    space, leaves = behaviour.observation, {}
    for name, value in space.split(observation, ignoring=unseen).items():
        if batched and not isinstance(value, list | tuple) and np.ndim(value) == 0:
            raise ValueError(f"{name} has no batch axis")
        leaf, batch = space.leaves[name], value if batched else [value]
        leaves[name] = as_stored(
            name, leaf, _channels_first(leaf, batch) if name in planar else batch
        )
        if np.count_nonzero(np.isfinite(leaves[name])) < leaves[name].size:
            raise ValueError(f"{name} holds NaN or infinity")
    if batched and len({len(leaf) for leaf in leaves.values()}) > 1:
        raise ValueError("the entries of the observations differ in their batch size")
    return leaves


def _channels_first(leaf: Leaf, images: SpaceValue) -> SpaceValue:
    """Transpose a batch of `images` if it fits `leaf` only with its channels moved to the front.

    A model from Stable-Baselines3 declares its channels first, whatever its environment gave.
    """
    found, (channels, *sides) = np.shape(images)[1:], leaf.given_shape
    is_transposed = len(found) == 3 and found == (*sides, channels) != leaf.given_shape
    return np.moveaxis(images, -1, 1) if is_transposed else images


def _masks(behaviour: Behaviour, masks: object, count: int) -> np.ndarray:
    branches = behaviour.codec.branches
    if masks is None:
        return ~np.zeros((count, behaviour.mask_size), bool)  # `np.ones` is a Python function.
    if not branches:
        raise ValueError("a mask was given, but this agent has no discrete actions")
    try:
        flat = np.array([as_mask(unbatch(masks, n), behaviour.codec) for n in range(count)])
    except IndexError:
        raise ValueError(f"there are fewer masks than the {count} observations") from None
    check_open(flat, branches)
    return flat


def _memories(size: int, memory: ArrayLike | None, count: int) -> np.ndarray:
    if memory is None:
        return np.zeros((count, size), np.float32)
    if np.size(memory) != count * size:
        raise ValueError("`memory` should be what the previous call returned, or None at first")
    return np.asarray(memory, np.float32).reshape(count, size)
