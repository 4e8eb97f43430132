"""Accepting kinds in any letter case, such as `SAC` for `sac`.

This covers the settings that are read before validation or may name a plugin. Every other choice
is a `Literal`, which `Section` respells as it validates.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import get_args

from canter.core.errors import canonical
from canter.core.settings import merge
from canter.curricula.settings import KINDS
from canter.hindsight.settings import Strategy
from canter.learners.kinds import LEARNERS
from canter.networks.inputs import RESERVED_KINDS
from canter.networks.kinds import ENCODERS
from canter.rewards.kinds import REWARDS


def _encoder(kind: str) -> str:
    reserved = canonical(kind, [*map(str, RESERVED_KINDS), *ENCODERS])
    return reserved if reserved in RESERVED_KINDS else ENCODERS.spelling(kind)


_SPELLINGS: dict[str, Callable[[str], str]] = {
    "device": str.lower,
    "learner.kind": LEARNERS.spelling,
    "rewards.*.kind": REWARDS.spelling,
    "network.vision": _encoder,
    "network.inputs.*.kind": _encoder,
    "curriculum.kind": functools.partial(canonical, options=KINDS),
    "hindsight.strategy": functools.partial(canonical, options=get_args(Strategy)),
}


def with_canonical_kinds(values: Mapping[str, object]) -> dict[str, object]:
    """Return a copy of nested settings, with each kind spelt as it was registered."""
    result = dict(values)
    if isinstance(streams := result.get("rewards"), dict):
        result["rewards"] = merge(*({_stream_name(*pair): pair[1]} for pair in streams.items()))
    for key, spell in _SPELLINGS.items():
        result = _respelt(result, key.split("."), spell)
    return result


def _stream_name(name: str, section: object) -> str:
    """Return a reward stream's name, respelt as a registered kind if its section has no `kind`.

    Without a `kind`, the name itself says the kind. With one, the name is the user's and is kept.
    """
    has_kind = isinstance(section, dict) and section.get("kind")
    return REWARDS.spelling(name) if isinstance(name, str) and not has_kind else name


def _respelt(
    section: dict[str, object], path: Sequence[str], spell: Callable[[str], str]
) -> dict[str, object]:
    """Return a copy of `section` with `spell` applied to the text at `path`. `*` is any key."""
    name, *rest = path
    result = dict(section)
    for key in section if name == "*" else section.keys() & {name}:
        if rest and isinstance(value := section[key], dict):
            result[key] = _respelt(value, rest, spell)
        elif not rest and isinstance(value := section[key], str):
            result[key] = spell(value)
    return result
