"""Keeping credentials out of the settings that a tracker gets, and out of messages."""

import os
import re
from collections.abc import Mapping

HIDDEN = "(hidden)"

_SECRET_NAME = re.compile(
    r"secret|token|passw|passphrase|credential|cookie|api_?key|webhook"
    r"|(?<![a-z])(keys?|auth|authorization|pass|pwd?|pin|dsn|headers?)(?![a-z])",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(
    r"(?<=://)[^/\s]+(?=@)"  # A URL's user and password.
    r"|(?<=\?)[^\s=]+=\S+"  # A URL's query.
)
_ASSIGNED_SECRET = re.compile(
    r"""((?:password|pwd|token|secret|key)\s*=\s*|bearer\s+)('[^']*'|"[^"]*"|[^\s;]+)""",
    re.IGNORECASE,
)
_LIKE_A_KEY = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{20,}")
_SHORTEST_SECRET = 8


def is_secret_name(name: str) -> bool:
    """Whether a key or a variable with this name, such as `apiKey`, is likely to hold a secret."""
    return bool(_SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)))


def without_credentials(text: str) -> str:
    """Return `text` without the credentials in URLs, and the values of secret variables."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and value in text and name not in ("PWD", "OLDPWD"):
            text = text.replace(value, HIDDEN) if is_secret_name(name) else text
    return _ASSIGNED_SECRET.sub(rf"\1{HIDDEN}", _SECRET_TEXT.sub(HIDDEN, text))


def shareable(value: object, *, is_free: bool = False) -> object:
    """Return nested settings as plain data, with `HIDDEN` for whatever may be a secret.

    An object becomes the name of its type. `is_free` says that the user chose the keys, as under
    `kwargs`. Only there are values hidden because of their names, or because they look like keys.
    """
    if isinstance(value, Mapping):
        return {
            str(key): HIDDEN
            if is_free and is_secret_name(str(key))
            else shareable(item, is_free=is_free or key == "kwargs")
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        # In a command line, a secret follows its flag.
        flags = [isinstance(x, str) and x.startswith("-") and is_secret_name(x) for x in value]
        return [
            HIDDEN if is_free and n and flags[n - 1] else shareable(item, is_free=is_free)
            for n, item in enumerate(value)
        ]
    if isinstance(value, str):
        return HIDDEN if is_free and _LIKE_A_KEY.search(value) else without_credentials(value)
    return value if value is None or isinstance(value, int | float) else type(value).__name__
