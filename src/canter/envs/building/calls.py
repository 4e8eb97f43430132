"""Calling a user's constructor, and telling wrong arguments from a failure inside it."""

import dis
import inspect
from collections.abc import Callable
from typing import TypeVar

from canter.core.errors import SettingError
from canter.core.settings import Values
from canter.envs.building.copies import own_copy

T = TypeVar("T")


def call_with(
    function: Callable[..., T], kwargs: Values, key: str, *, copies_objects: bool = True
) -> T:
    """Return `function(**kwargs)`, with the arguments first copied by `own_copy`.

    Raises a `SettingError` for the setting `key` if `function` does not accept these arguments.
    """
    try:
        return function(**own_copy(kwargs, copies_objects=copies_objects))
    except TypeError as error:
        check_signature(function, kwargs, key)
        cause = error.__cause__ or error  # `gymnasium.make` raises the error anew.
        if kwargs and isinstance(cause, TypeError) and _is_from_forwarding(cause):
            raise SettingError(key, str(cause)) from None
        raise


def check_signature(function: Callable[..., object], kwargs: Values, key: str) -> None:
    """Raise a `SettingError` for the setting `key` if the signature does not fit `kwargs`."""
    try:
        signature = inspect.signature(function)
    except (ValueError, TypeError):  # Compiled code may have no signature.
        return
    # Arguments are tried singly first, so that the error can name the setting at fault.
    trials = [(f"{key}.{name}", signature.bind_partial, {name: None}) for name in kwargs]
    for blamed, bind, arguments in [*trials, (key, signature.bind, kwargs)]:
        try:
            bind(**arguments)
        except TypeError as error:
            name = getattr(getattr(function, "func", function), "__name__", "the constructor")
            known = ", ".join(signature.parameters) or "no arguments"
            raise SettingError(blamed, f"{name}: {error}. It takes {known}.") from None


def _is_from_forwarding(error: TypeError) -> bool:
    """Whether `error` arose as a function passed its `**kwargs` on, before the callee started.

    Such a function's own signature accepts every argument, so `check_signature` cannot tell.
    """
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not (code := last.tb_frame.f_code).co_flags & inspect.CO_VARKEYWORDS:
        return False
    return dis.opname[code.co_code[last.tb_lasti]] == "CALL_FUNCTION_EX"
