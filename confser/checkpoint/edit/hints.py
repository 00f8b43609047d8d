"""Guesses the migration that would make saved weights fit their target."""

import sys
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from confser.checkpoint.arrays.boxes import Shape
from confser.checkpoint.edit.models import Found, SavedModel
from confser.checkpoint.edit.nested import NestedModel
from confser.checkpoint.edit.origins import Parts
from confser.checkpoint.edit.places import common_length, is_within, parts_of
from confser.checkpoint.edit.versions import is_module, versions_of
from confser.checkpoint.edit.walking import parts_and_models
from confser.checkpoint.tree.kinds import TreePeers
from confser.checkpoint.tree.nodes import Node, join
from confser.errors import CheckpointMismatchError, Remedy

Shapes = dict[Parts, Shape]

_MOST_LINES = 24


class _Call(NamedTuple):
    template: str
    names: tuple[Parts, ...]


def suggested_edit(saved: Node, target: Any, *, is_one_model: bool = False) -> Remedy | None:
    """Code for a message, or None if all names and shapes fit. With one model, `edit` takes no path."""
    peers, root = TreePeers(target), Found("", saved, target)
    models = [each for each in parts_and_models(root, peers) if isinstance(each, SavedModel)]
    blocks: dict[str, dict[str, None]] = {}
    for model in [each for each in models if each.found.live is not None] or [NestedModel(root, peers)]:
        try:
            calls = list(_calls(*_unmatched(model)))
        except CheckpointMismatchError:  # No edit could name its weights.
            continue
        for call in calls:
            heading, line = _written(model, call, is_one_model)
            blocks.setdefault(heading, {})[line] = None
    text = ""
    for heading, lines in blocks.items():
        shown = [*list(lines)[:_MOST_LINES], *(["..."] if len(lines) > _MOST_LINES else [])]
        text += f"\n{heading}" + "".join(f"\n        {line}" for line in shown)
    return Remedy("edit", text.lstrip()) if text else None


def _unmatched(model: SavedModel) -> tuple[Shapes, Shapes]:
    theirs = {parts_of(name): getattr(origin.value, "shape", None) for name, origin in model.top.origins()}
    # Such as what was added, and the state of an optimizer, which follows by itself.
    closed = [parts_of(name) for name, each in model.top.walk() if not each.children and not each.weight]
    ours = {
        name: shape
        for name, shape in model.shapes.items()
        if theirs.get(name, ...) != shape and not any(is_within(name, at) for at in closed if at)
    }
    theirs = {name: shape for name, shape in theirs.items() if model.shapes.get(name, ...) != shape}
    return (
        {
            name: shape
            for name, shape in theirs.items()
            if shape is not None and ours.get(name, ()) is not None
        },
        {
            name: shape
            for name, shape in ours.items()
            if shape is not None and theirs.get(name, ()) is not None
        },
    )


def _calls(theirs: Shapes, ours: Shapes) -> Iterator[_Call]:
    if len(theirs) * len(ours) > 10_000_000:  # Two different models, for which no guess is of use.
        return
    for name in [name for name in theirs if name in ours]:
        if theirs.pop(name)[::-1] == ours.pop(name):
            yield _Call("rearrange({}, lambda w: w.T)", (name,))
        else:
            yield from (_Call("drop({})  # or rearrange it", (name,)), _Call("add({})", (name,)))
    yield from _regroupings(theirs, ours, "join([{many}], {one}, axis={axis})")
    yield from _regroupings(ours, theirs, "split({one}, [{many}], axis={axis}{sizes})")
    for old in list(theirs):
        fitting = [name for name, shape in ours.items() if theirs[old] in (shape, shape[::-1])]
        if fitting:
            new = max(fitting, key=lambda name: (name[-1] == old[-1], common_length(name, old)))
            is_turned = theirs.pop(old) != ours.pop(new)
            tail = common_length(old[:0:-1], new[:0:-1])
            tail = (
                min(tail, min(len(old), len(new)) - common_length(old, new) - 1)
                if common_length(old, new)
                else tail
            )
            tail = max(tail, 0)
            yield _Call("rename({}, {})", (old[: len(old) - tail], new[: len(new) - tail]))
            if is_turned:
                yield _Call("rearrange({}, lambda w: w.T)", (new,))
    yield from (_Call("drop({})", (name,)) for name in theirs)
    yield from (_Call("add({})", (name,)) for name in ours)


def _regroupings(many: Shapes, ones: Shapes, template: str) -> Iterator[_Call]:
    """Where like-named weights of neighbouring submodules together have the shape of one."""
    for one, shape in list(ones.items()):
        siblings = [name for name in many if name[:-2] == one[:-2] and name[-1:] == one[-1:]]
        if any(many[name] in (shape, shape[::-1]) for name in siblings):
            continue
        for turn, axis in ((turn, axis) for turn in (1, -1) for axis in range(len(shape))):
            whole = shape[::turn]
            if names := _adding_up(siblings, many, whole, axis):
                lengths = [many.pop(name)[axis] for name in names]
                del ones[one]
                sizes = f", sizes={lengths}" if len(set(lengths)) > 1 else ""
                blanks = ", ".join(f"{{{at}}}" for at in range(1, len(names) + 1))
                call = _Call(template.format(one="{0}", many=blanks, axis=axis, sizes=sizes), (one, *names))
                turning = [_Call("rearrange({}, lambda w: w.T)", (one,))] if turn < 0 else []
                yield from [*turning, call] if template.startswith("split") else [call, *turning]
                break


def _adding_up(names: list[Parts], shapes: Mapping[Parts, Shape], whole: Shape, axis: int) -> list[Parts]:
    def fits(name: Parts) -> bool:
        own = shapes[name]
        return len(own) == len(whole) and (own[:axis], own[axis + 1 :]) == (whole[:axis], whole[axis + 1 :])

    for run in (list(run) for is_fitting, run in groupby(names, fits) if is_fitting):
        for count in range(2, len(run) + 1):
            if sum(shapes[name][axis] for name in run[:count]) == whole[axis]:
                return run[:count]
    return []


def _written(model: SavedModel, call: _Call, is_one_model: bool) -> tuple[str, str]:
    """In the innermost class of the user's own that holds all the names, or else as an edit."""
    depth = min(min(common_length(call.names[0], name), len(name) - 1) for name in call.names)
    holders = [call.names[0][:length] for length in range(depth, -1, -1)]
    holder = next((at for at in holders if _is_the_users(model.classes.get(at))), None)
    if holder is None:
        holder = call.names[0][: min(depth, 1)] if isinstance(model, NestedModel) and not is_one_model else ()
        path = join(model.found.path, "/".join(holder)).rstrip("/")
        edit = "edit" if is_one_model else f"{{{path!r}: edit}}"
        heading = f"This would probably do, passed as edit={edit}:\n    def edit(weights):"
    else:
        cls = model.classes[holder]
        own = next((each for each in versions_of(cls) if each.cls is cls), None)
        tag, version = (own.tag, own.version) if own else (f"yourproject.{cls.__name__}", 1)
        heading = (
            f"This would probably do, in the class {cls.__qualname__}, under "
            f"@confser.versioned({tag!r}, version={version + 1}):\n"
            f"    @confser.weights_migration(from_version={version})\n"
            f"    def _from_version_{version}(weights):"
        )
    names = (repr(model.editing.separator.join(name[len(holder) :])) for name in call.names)
    return heading, "weights." + call.template.format(*names)


def _is_the_users(cls: type | None) -> bool:
    """Whether it is the class of a module, and no installed library's."""
    return cls is not None and is_module(cls) and (bool(versions_of(cls)) or not _is_installed(cls))


def _is_installed(cls: type) -> bool:
    return "-packages" in (getattr(sys.modules.get(cls.__module__), "__file__", None) or "")
