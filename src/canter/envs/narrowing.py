"""Narrowing an environment's actions to those of an agent that was trained from a table alone."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from canter.core.behaviour import Behaviour
from canter.core.columns import Column, TableColumns, choices_of, leaf_of, spread
from canter.core.errors import UsageError, setting_hint
from canter.core.spaces import Leaf, Nest, Space


def narrowed(behaviour: Behaviour, columns: TableColumns) -> Behaviour:
    """Return an environment's `behaviour` with the action bounds and choices of a table's columns.

    The policy's actions then mean in the environment what they mean in `Agent.act`. Raises a
    `UsageError` if the environment does not have all of the agent's actions.
    """
    try:
        for column in (*columns.observation, *columns.action):
            if column.words and not column.is_stated:
                raise ValueError(
                    f"nothing says which of its numbers the words of '{column.name}' stand for. "
                    "data.words lists them in the environment's order"
                )
        spread(behaviour.observation, columns.observation)  # For its errors.
        action = _narrowed_space(behaviour.action, columns.action, keeps_order=behaviour.masked)
        result = replace(behaviour, action=action, columns=columns, wider_action=behaviour.action)
        if behaviour.masked and result.codec.branches != behaviour.codec.branches:
            raise ValueError("its action masks cover choices that are not in the table")
    except ValueError as error:
        raise UsageError(
            f"the agent was trained from a table that does not fit this environment: {error}. To "
            f"train it in the environment's spaces, add {setting_hint('env.id', 'ID')} to that run."
        ) from None
    return result


def _narrowed_space(space: Space, columns: Sequence[Column], *, keeps_order: bool) -> Space:
    shares = spread(space, columns)
    if not keeps_order and isinstance(root := space.root, Nest) and root.kind == "dict":
        # Gymnasium sorts a Dict's keys, whereas the policy's outputs are in the columns' order.
        ranks = {space.paths[x][0]: columns.index(own[0]) for x, own in shares.items() if own}
        children = sorted(root.children, key=lambda child: ranks.get(child[0], 0))
        space = Space(space.name, Nest("dict", tuple(children)))
    placed = [column for name in space.leaves for column in shares[name]]
    if sorted(placed, key=lambda x: x.kind) != sorted(columns, key=lambda x: x.kind):
        raise ValueError(f"its actions are in the order {', '.join(x.name for x in placed)}")
    leaves = {name: _narrowed_leaf(space.leaves[name], x) for name, x in shares.items() if x}
    return space.with_leaves(leaves)


def _narrowed_leaf(leaf: Leaf, columns: Sequence[Column]) -> Leaf:
    names = ", ".join(f"'{x.name}'" for x in columns)
    if len({x.kind for x in columns}) > 1:
        raise ValueError(f"of {names}, some were taken for discrete, and it has one array for all")
    own = replace(leaf_of(columns, leaf.shape), dtype=leaf.dtype)
    if own.kind == "box" and leaf.kind == "discrete":
        raise ValueError(f"{names} was taken for continuous, and its action is {leaf}")
    if leaf.kind == "discrete" and any(leaf.low) and any(x.words for x in columns):
        raise ValueError(f"the words of {names} are numbered from 0, and its action is {leaf}")
    low, high = own.bounds
    values = [x for column in columns if column.kind == "discrete" for x in choices_of(column)]
    if values:
        low, high = np.array([(min(x), max(x)) for x in values]).T
    # A log of float32 actions has rounded them.
    least, most, low, high = (x.astype(np.float32) for x in (*leaf.bounds, low, high))
    is_whole = all(value.is_integer() for each in values for value in map(float, each))
    if (low < least).any() or (high > most).any() or not (is_whole or "float" in leaf.dtype):
        raise ValueError(f"{names} goes from {low.min():g} to {high.max():g}, and it has {leaf}")
    return own
