"""Reads and writes YAML 1.2. Reading limits size and depth, and finds each key's line number."""

import io
import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, StreamMark, YAMLError
from ruamel.yaml.reader import ReaderError

from canter.core.errors import UsageError

MAX_BYTES = 256 * 2**10
MAX_DEPTH = 32
MAX_VALUES = 20_000
"""The most values in a file, with aliases expanded so that a few lines cannot make a billion."""

KeyPath = tuple[str, ...]


def read_yaml(path: Path) -> tuple[Any, dict[KeyPath, int]]:
    """Return a YAML file's content, and the line number of each key by its path."""
    text = read_yaml_text(path)
    content = parse_yaml(text, str(path))
    return content, dict(_key_lines(_yaml().compose(text), ()))


def read_yaml_text(path: Path) -> str:
    """Return the text of a YAML file, in whichever Unicode encoding it has."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is over the {MAX_BYTES >> 10} KB limit on settings files")
    # YAML and JSON tell their encodings apart in the same way. Bytes that are not Unicode are
    # harmless in a comment; `_check_limits` refuses them anywhere else.
    return data.decode(json.detect_encoding(data), errors="replace")


def parse_yaml(text: str, source: str) -> Any:
    """Parse YAML `text` into plain data. Errors name `source` and the line."""
    try:
        with warnings.catch_warnings(action="ignore"):
            _check_limits(text, source)
            return _yaml().load(text)
    except DuplicateKeyError as error:
        key = str(error.problem).partition(" with value")[0].removeprefix("found ")
        place = _place(source, error.problem_mark)
        raise UsageError(f"{place}: {key}. Keep only one of the two.") from None
    except MarkedYAMLError as error:
        problem = ", ".join(filter(None, (error.context, error.problem)))
        place = _place(source, error.problem_mark or error.context_mark)
        raise UsageError(
            f"{place}: not valid YAML: {problem}.{_hint(text, error.problem_mark)}"
        ) from None
    except ReaderError as error:
        line = _line_at(text, error.position)
        raise UsageError(f"{source}, line {line}: a character that is not text") from None
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError) as error:
        raise UsageError(f"{source}: not valid YAML: {error}") from None


def format_yaml(content: Mapping[str, object]) -> str:
    """Block-style YAML with the keys in their given order."""
    yaml = _yaml()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda data: True
    stream = io.StringIO()
    yaml.dump(content, stream)
    return stream.getvalue()


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)

    class _DatelessConstructor(yaml.Constructor):  # type: ignore[name-defined]
        """YAML 1.2 has no dates, and a settings file has no use for them."""

    _DatelessConstructor.add_constructor(
        "tag:yaml.org,2002:timestamp", _DatelessConstructor.construct_yaml_str
    )
    yaml.Constructor = _DatelessConstructor
    return yaml


def _place(source: str, mark: StreamMark | None) -> str:
    return f"{source}, line {mark.line + 1}" if mark else source


def _hint(text: str, mark: StreamMark | None) -> str:
    """A hint for a parse error that a tab or a no-break space may have caused, or else "".

    Neither character can be seen in an editor.
    """
    if mark and text[mark.index : mark.index + 1] == "\t":
        return " Indent with spaces, not tabs."
    if (position := text.find("\N{NO-BREAK SPACE}")) >= 0:
        return f" Line {_line_at(text, position)} has a no-break space; use an ordinary one."
    return ""


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _check_limits(text: str, source: str) -> None:
    """Refuse YAML that is too deep or too large, from the parser's events and before loading it."""
    values = 0
    # For each open collection: its anchor, the values before it, and the deepest level inside.
    stack: list[list[Any]] = [[None, 0, 0]]
    anchored: dict[str, tuple[int, int]] = {}
    for event in _yaml().parse(text):
        place, depth = _place(source, event.start_mark), len(stack)
        if isinstance(event, events.CollectionStartEvent):
            anchored.pop(event.anchor, None)
            stack.append([event.anchor, values, depth])
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before, depth = stack.pop()
            anchored[anchor] = (values - before, depth - len(stack))
        elif isinstance(event, events.AliasEvent):
            if event.anchor not in anchored:
                raise UsageError(f"{place}: *{event.anchor} names no complete earlier value")
            size, height = anchored[event.anchor]
            values, depth = values + size, depth + height
        elif isinstance(event, events.ScalarEvent):
            if "\N{REPLACEMENT CHARACTER}" in event.value:
                raise UsageError(f"{place}: this text is not Unicode. Save the file as UTF-8.")
            anchored[event.anchor] = (1, 0)
            values += 1
        stack[-1][2] = max(stack[-1][2], depth)
        if depth > MAX_DEPTH:
            raise UsageError(f"{place}: nested deeper than the limit of {MAX_DEPTH} levels")
        if values > MAX_VALUES:
            raise UsageError(f"{place}: more than the limit of {MAX_VALUES:,} values")


def _key_lines(node: nodes.Node | None, path: KeyPath) -> Iterator[tuple[KeyPath, int]]:
    if isinstance(node, nodes.MappingNode):
        children = [(str(key.value), key, value) for key, value in node.value]
    elif isinstance(node, nodes.SequenceNode):
        children = [(str(index), item, item) for index, item in enumerate(node.value)]
    else:
        return
    for name, start, child in children:
        yield (*path, name), start.start_mark.line + 1
        yield from _key_lines(child, (*path, name))
