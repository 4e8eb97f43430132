"""Reads a trainer file's YAML as `mlagents-learn` does, which is with PyYAML.

That differs from the YAML 1.2 of Canter's own files: `no` and `off` are false, `010` is octal,
`1e5` is text, and of two equal keys the later one counts.
"""

import logging
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from canter.core.errors import UsageError
from canter.mlagents.keys import Key, Tree, key_at, located, overlaid, place_of
from canter.runs.yaml_files import parse_yaml, read_yaml_text

log = logging.getLogger(__name__)

_TAG = "tag:yaml.org,2002:"
_TEXT_IN_PYYAML = re.compile(r"[yYnN]|[-+]?[\d_]+[eE][-+]?\d+|[-+]?[\d_.]+[eE]\d+|[-+]?0\d*[89]\d*")
"""What ruamel's YAML 1.1 takes for a truth value or a number, and PyYAML does not."""


def read_tree(path: Path, *, warns: bool = True) -> Tree:
    """Read a YAML file into nested dicts, in which each key is a `Key` with its file and line.

    With `warns`, a warning is logged for each key that a later one overrides.
    """
    text = read_yaml_text(path)
    try:
        parse_yaml(text, str(path))  # It names any mistake, and refuses a file that is too large.
    except UsageError as error:
        if not isinstance(error.__context__, DuplicateKeyError):
            raise
    reader = _NodeReader(path)
    root = YAML(typ="safe", pure=True).compose(text)
    if not isinstance(content := root and reader.value(root), dict):
        found = "is empty" if content is None else f"holds a {type(content).__name__}"
        raise UsageError(f"{path} {found}. A trainer file begins with `behaviors:`.")
    for warning in dict.fromkeys(reader.warnings) if warns else ():
        log.warning(warning)
    return content


class _NodeReader:
    """Converts the parsed nodes of one file to plain data."""

    def __init__(self, path: Path) -> None:
        self._path, self._yaml = path, YAML(typ="safe", pure=True)
        self._yaml.version = (1, 1)
        self.warnings: list[str] = []

    def value(self, node: Node) -> Any:
        if isinstance(node, MappingNode):
            return self._mapping(node)
        if isinstance(node, SequenceNode):
            return [self.value(item) for item in node.value]
        assert isinstance(node, ScalarNode)
        return self._scalar(node)

    def _scalar(self, node: ScalarNode) -> object:
        # A scalar that is longer than its text has quotes, a tag or an anchor.
        is_marked = node.end_mark.index - node.start_mark.index > len(node.value)
        is_text = node.style or (is_marked and not node.anchor and node.tag == f"{_TAG}str")
        if is_text or _TEXT_IN_PYYAML.fullmatch(node.value):
            return node.value
        tag = self._yaml.resolver.resolve(ScalarNode, node.value, (True, False))
        if str(tag).removeprefix(_TAG) not in ("null", "bool", "int", "float"):
            return node.value
        try:
            return self._yaml.constructor.construct_object(ScalarNode(tag, node.value))
        except ValueError:
            return node.value

    def _mapping(self, node: MappingNode) -> Tree:
        merged: Tree = {}
        own: Tree = {}
        for name, item in node.value:
            key, value = (
                Key(name.value, f"{self._path}, line {name.start_mark.line + 1}"),
                self.value(item),
            )
            if name.tag == f"{_TAG}merge":
                for part in reversed(value if isinstance(value, list) else [value]):
                    if not isinstance(part, dict):
                        raise UsageError(located(key, "should name a section, as in `<<: *name`."))
                    merged = overlaid(merged, part, deep=False)
                continue
            if earlier := key_at(own, [key]):
                line = place_of(key).rpartition(", ")[2]
                self.warnings.append(
                    located(earlier, f"it has no effect, since {line} sets it again.")
                )
                del own[key]
            own[key] = value
        return overlaid(merged, own, deep=False)
