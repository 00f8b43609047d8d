"""Trees to and from YAML 1.2. ruamel.yaml is imported on first use."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from confser.errors import ConfigError
from confser.serial.problems import TOO_DEEP, Keys, Locate, Unreadable, show
from confser.serial.texts import check_size, text_of

_CORE = "tag:yaml.org,2002:"
# YAML 1.2 has no dates: the field decides what 2020-01-02 is.
_TEXT_TAGS = {_CORE + name for name in ("str", "timestamp", "value", "merge")}
_SCALAR_TAGS = {_CORE + name for name in ("null", "bool", "int", "float", "binary")}
# Text that any reader of YAML, of either version, takes for text.
_PLAIN_TEXT = r"(?!(?i:y|n|yes|no|on|off|true|false|null)$)[^\W\d][\w./ -]*"
_REMEDIES = {"@": '; write keys such as "@class" in quotes', "\t": "; indent with spaces, not tabs"}


def library(kind: str) -> Any:
    from ruamel.yaml import YAML

    yaml = YAML(typ=kind, pure=True)
    yaml.width = 2**30
    return yaml


@contextmanager
def explained(text: str) -> Iterator[None]:
    from ruamel.yaml.error import MarkedYAMLError
    from ruamel.yaml.reader import ReaderError

    try:
        yield
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        context = f"{error.context} (line {error.context_mark.line + 1}), " if error.context_mark else ""
        remedy = _REMEDIES.get(text[mark.index : mark.index + 1], "")
        if ":\xa0" in text:
            remedy = "; a colon is followed by a no-break space, which YAML does not take for a space"
        problem = "".join(filter(str.isprintable, f"{context}{error.problem}"[:300]))
        place = f"line {mark.line + 1}, column {mark.column + 1}"
        raise ConfigError(f"{place}: not valid YAML: {problem}{remedy}") from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"line {line}: YAML does not allow the character {error.character:#x}") from None
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None
    except ConfigError:
        raise
    except (AssertionError, ValueError, OverflowError) as error:  # An unknown version, or a bad escape.
        raise ConfigError(f"not valid YAML: {show(str(error))}") from None


def _at(node: Any, message: str) -> ConfigError:
    return ConfigError(f"line {node.start_mark.line + 1}: {message}")


class _Parser:
    """Builds plain values from ruamel's nodes, so that no tag can name anything else."""

    def __init__(self, text: str) -> None:
        self._yaml = library("safe")
        self._sizes: dict[int, int] = {}
        self._values: dict[int, Any] = {}
        self.root = self._yaml.compose(text)
        if self.root is None:
            raise ConfigError("the YAML document is empty")
        check_size(self._size(self.root), "YAML", "with its aliases written out, the document has over")

    def _size(self, node: Any) -> int:
        if node.id == "scalar":
            return len(node.value) + 1
        if id(node) not in self._sizes:
            parts = node.value if node.id == "sequence" else [part for pair in node.value for part in pair]
            self._sizes[id(node)] = 1 + sum(map(self._size, parts))
        return self._sizes[id(node)]

    def value(self, node: Any) -> Any:
        if id(node) not in self._values:
            self._values[id(node)] = self._build(node, str(node.tag))
        return self._values[id(node)]

    def _build(self, node: Any, tag: str) -> Any:
        if (node.id, tag) == ("mapping", _CORE + "map"):
            return {key: self.value(item) for key, (_, item) in self._entries(node).items()}
        if (node.id, tag) == ("sequence", _CORE + "seq"):
            return list(map(self.value, node.value))
        if node.id == "scalar" and tag in _TEXT_TAGS:
            return node.value
        if node.id != "scalar" or tag not in _SCALAR_TAGS:
            raise _at(node, f"the YAML tag {show(tag.replace(_CORE, '!!'))} is not allowed here")
        try:
            value = self._yaml.constructor.construct_object(node)
        except (ValueError, KeyError, IndexError):
            raise _at(node, f"{show(node.value)} is not a valid {tag.removeprefix(_CORE)}") from None
        if isinstance(value, float) and math.isinf(value) and "inf" not in node.value.lower():
            return Unreadable(f"{show(node.value)} is too large for a float")
        return value

    def _entries(self, node: Any) -> dict[Any, tuple[Any, Any]]:
        """The nodes of each key and its value, with those that `<<` merges in."""
        own: dict[Any, tuple[Any, Any]] = {}
        merged: dict[Any, tuple[Any, Any]] | None = None
        for key_node, item in node.value:
            if key_node.id != "scalar":
                raise _at(key_node, "a key must be text or a number")
            key, is_merge = self.value(key_node), str(key_node.tag) == _CORE + "merge"
            if merged is not None if is_merge else key in own:
                raise _at(key_node, f"the key {show(key)} is given more than once")
            if not is_merge:
                own[key] = key_node, item
                continue
            merged = {}
            for source in reversed(item.value) if item.id == "sequence" else [item]:
                if not isinstance(self.value(source), dict):
                    raise _at(key_node, "<< takes a mapping, or a list of them")
                merged |= self._entries(source)
        return (merged or {}) | own

    def locate(self, keys: Keys) -> int:
        node = marked = self.root
        for key in keys:
            if node.id == "mapping" and key in (entries := self._entries(node)):
                marked, node = entries[key]
            elif node.id == "sequence" and type(key) is int and key < len(node.value):
                marked = node = node.value[key]
            else:
                break
        return int(marked.start_mark.line) + 1


def parse_located_yaml(data: str | bytes) -> tuple[Any, Locate]:
    text = text_of(data, "YAML")
    with explained(text):
        parser = _Parser(text)
        return parser.value(parser.root), parser.locate


def parse_yaml(data: str | bytes) -> Any:
    """The tagged tree in YAML text, for `from_dict` or `diff`."""
    return parse_located_yaml(data)[0]


def styled(tree: Any) -> Any:
    """A tree in ruamel's own types, spelt so that readers of YAML 1.1, such as Hydra, agree on it."""
    from ruamel.yaml.comments import CommentedMap, CommentedSeq
    from ruamel.yaml.scalarstring import DoubleQuotedScalarString

    if isinstance(tree, dict):
        if list(tree) == ["@float"]:
            return float(tree["@float"])
        return CommentedMap((styled(key), styled(item)) for key, item in tree.items())
    if isinstance(tree, list):
        items = CommentedSeq(map(styled, tree))
        if all(isinstance(item, int | float) for item in tree):
            items.fa.set_flow_style()
        return items
    return (
        DoubleQuotedScalarString(tree)
        if isinstance(tree, str) and not re.fullmatch(_PLAIN_TEXT, tree)
        else tree
    )


def dump(document: Any, mapping: int = 2, sequence: int = 4, offset: int = 2) -> str:
    from ruamel.yaml.representer import RoundTripRepresenter

    class Representer(RoundTripRepresenter):
        def ignore_aliases(self, data: Any) -> bool:
            return getattr(getattr(data, "anchor", None), "value", None) is None

    def represent_float(representer: Any, number: float) -> Any:
        text = re.sub(r"^(-?\d+)e", r"\1.0e", repr(number)).replace("inf", ".inf").replace("nan", ".nan")
        return representer.represent_scalar(_CORE + "float", text)

    Representer.add_representer(float, represent_float)
    Representer.add_representer(type(None), lambda own, _: own.represent_scalar(_CORE + "null", "null"))
    yaml, output = library("rt"), io.StringIO()
    yaml.Representer = Representer
    # A list at the top has no key to be indented under.
    is_list = isinstance(document, list)
    yaml.indent(mapping=mapping, sequence=2 if is_list else sequence, offset=0 if is_list else offset)
    yaml.dump(document, output)
    return output.getvalue()


def write_yaml(tree: Any) -> str:
    text = dump(styled(tree))
    check_size(len(text.encode()), "YAML")
    return text
