"""Changes a YAML file that a person wrote, keeping its comments."""

import re
from collections import Counter
from typing import Any

from confser.errors import ConfigError, Remedy
from confser.serial.retyping import renamed_keys, same
from confser.serial.texts import text_of
from confser.serial.values import children
from confser.serial.yaml_text import dump, explained, library, parse_yaml, styled


def rewrite_yaml(data: str | bytes, tree: Any) -> str:
    """Change the content of a YAML text, and keep its comments and its spelling, as `confser migrate` does.

    Args:
        data: The old text, or the bytes of its file.
        tree: The new content, as plain data such as `to_dict` gives.

    Returns:
        The new text, with the keys in the order of `tree`.

    Raises:
        ConfigError: `data` is not YAML, or cannot be rewritten with its comments.

    Examples:
        >>> print(cs.rewrite_yaml("rate: 0.1  # found by a sweep", {"rate": 0.2}))
        rate: 0.2  # found by a sweep
    """
    text = text_of(data, "YAML")
    old = parse_yaml(text)
    if same(old, tree):
        return text
    lines = text.replace("\r\n", "\n")
    # ruamel drops whatever stands above the "---" that starts a document.
    head = re.match(r"((?:[ \t]*(?:[#%].*)?\n)*---[ \t]*(?:#.*)?\n)?", lines)[0]  # type: ignore[index]
    yaml = library("rt")
    yaml.preserve_quotes = True
    with explained(lines):
        document = _updated(yaml.load(lines[len(head) :]), old, tree, {})
    new = head + dump(document, *_indents(lines))
    # After a longer key, ruamel leaves one space before the comment.
    spaced = set(re.findall(r"(?m)(?<=  )#.*$", lines)).intersection(_comments(lines))
    new = re.sub(r"(?m)(?<=\S) (#.*)$", lambda found: " " * (found[1] in spaced) + found[0], new)
    # A comment that ruamel had tied to a key that is gone moves to the end.
    lost = Counter(_comments(lines)) - Counter(_comments(new))
    new += "".join(f"{comment}\n" for comment in lost.elements())
    if not same(parse_yaml(new), tree):
        remedy = Remedy("write_config", "write it anew with write_config")
        raise ConfigError("this YAML cannot be rewritten with its comments", remedy=remedy)
    return new.replace("\n", "\r\n") if "\r\n" in text else new


def _comments(text: str) -> list[str]:
    """What the parser passes over between tokens."""
    gaps, end = [], 0
    for token in library("safe").scan(text):
        gaps.append(text[end : token.start_mark.index])
        end = max(end, token.end_mark.index)
    return [comment.rstrip() for comment in re.findall("#.*", "\n".join(gaps))]


def _indents(text: str) -> tuple[int, int, int]:
    """The indents of a nested mapping, of a list's items and of their dashes, from the first of each."""
    opens = r"^( *)[^\s#-].*:(?: +&\S+)?[ \t]*(?:#.*)?\n(?:[ \t]*(?:#.*)?\n)*\1"
    mapping = re.search(opens + r"( +)[^\s#-]", text, re.MULTILINE)
    items = re.search(opens + r"( *)(- +)", text, re.MULTILINE)
    offset, dash = (len(items[2]), len(items[3])) if items else (2, 2)
    return len(mapping[2]) if mapping else 2, offset + dash, offset


def _updated(node: Any, old: Any, new: Any, anchored: dict[int, tuple[Any, Any]]) -> Any:
    """ruamel's form of `new`, from `node`, its form of `old`. Aliases share nodes, so this makes new ones."""
    if same(old, new):
        return node
    if not isinstance(old, dict | list) or type(old) is not type(new):
        return styled(new)
    if id(node) in anchored and same(anchored[id(node)][0], new):
        return anchored[id(node)][1]
    result = type(node)()
    result.ca.comment, result.ca.end = node.ca.comment, node.ca.end
    if node.fa.flow_style():
        result.fa.set_flow_style()
    if node.anchor.value and id(node) not in anchored:
        anchored[id(node)] = new, result
        # An unchanged use of the node elsewhere is written out in full.
        result.yaml_set_anchor(node.anchor.value, always_dump=True)
        node.yaml_set_anchor(None)
    before, after = dict(children(old)), dict(children(new))
    spelt = dict(zip(before, node, strict=True)) if isinstance(node, list) else {}
    sources = {name: key for key, name in renamed_keys(before, after).items()}
    for key, item in after.items():
        source = sources.get(key, key)
        if source in before:
            inner = spelt[source] if isinstance(node, list) else _item(node, source)
            item = _updated(inner, before[source], item, anchored)
        else:
            item = styled(item)
        if isinstance(result, list):
            result.append(item)
        else:
            result[next((own for own in node if own == key), styled(key))] = item
        if source in node.ca.items:
            result.ca.items[key] = node.ca.items[source]
    return result


def _item(node: Any, key: Any) -> Any:
    return node[key] if key in node else node[next(own for own in node if str(own) == key)]
