"""OmegaConf's nodes, which Hydra gives to an app. The library is loaded if there is a node."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from marshmallow import ValidationError

from confser.serial.layouts import SECRET_NAMES, layout_of


def is_node(value: Any) -> bool:
    return "omegaconf" in sys.modules and isinstance(value, sys.modules["omegaconf"].Container)


def keys(node: Any) -> Iterable[Any]:
    return range(len(node)) if sys.modules["omegaconf"].OmegaConf.is_list(node) else list(node)


def dump(node: Any, with_secrets: bool = False) -> Any:
    """Lists and dicts of the values that a program reads.

    An interpolation stays as its text if it cannot be resolved, or if it names a secret.
    """
    omegaconf = sys.modules["omegaconf"]
    plain = omegaconf.OmegaConf.to_container(node)
    layout = layout_of(omegaconf.OmegaConf.get_type(node) or dict)
    secrets = () if with_secrets else SECRET_NAMES if layout is None else layout.secrets
    for key in keys(node):
        quotes = omegaconf.OmegaConf.is_interpolation(node, key) and key not in secrets
        if quotes and not with_secrets and any(name in plain[key] for name in (*SECRET_NAMES, *secrets)):
            continue
        with suppress(omegaconf.errors.OmegaConfBaseException):
            value = None if key in secrets else node[key]
            plain[key] = dump(value, with_secrets) if is_node(value) else value
    return plain


def resolved(node: Any, tag_key: str) -> Any:
    """The tree to load, in which a structured config names its live class in place of a tag."""
    omegaconf = sys.modules["omegaconf"]
    tree = omegaconf.OmegaConf.to_container(node)
    errors: dict[Any, Any] = {}
    for key in keys(node):
        try:
            value = node[key]
            tree[key] = resolved(value, tag_key) if is_node(value) else value
        except omegaconf.errors.MissingMandatoryValue:
            errors[key] = ["missing; it is still ???"]
        except omegaconf.errors.OmegaConfBaseException as error:
            errors[key] = [str(error).partition("\n")[0]]
        except ValidationError as error:
            errors[key] = error.messages
    if errors:
        raise ValidationError(errors)
    cls = omegaconf.OmegaConf.get_type(node)
    return tree if cls in (dict, list, None) else {tag_key: cls, **tree}


def fill(target: Any, new: Any) -> None:
    """Change only what differs, so that interpolations, types and flags stay."""
    # An interpolation may come right by itself, once the values that it refers to have.
    for interpolations in (False, True):
        _fill(target, dump(new), interpolations)


def _fill(target: Any, after: Any, interpolations: bool) -> None:
    omegaconf = sys.modules["omegaconf"]
    before = dump(target)
    with omegaconf.flag_override(target, ["readonly", "struct"], False):
        if isinstance(after, list) and len(before) != len(after):
            target.clear()
            target.extend(after)
            return
        if isinstance(after, list):
            before, after = dict(enumerate(before)), dict(enumerate(after))
        for key in before.keys() - after.keys():
            del target[key]
        for key, value in after.items():
            if key not in before:
                target[key] = value
            elif repr(before[key]) != repr(value):
                is_interpolation = omegaconf.OmegaConf.is_interpolation(target, key)
                if not is_interpolation and type(before[key]) is type(value) in (dict, list):
                    _fill(target[key], value, interpolations)
                elif interpolations or not is_interpolation:
                    target[key] = value
