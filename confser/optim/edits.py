"""A saved `Optimizer` under an edit of its parameters."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from confser.checkpoint import (
    ArraySource,
    Editing,
    Origin,
    Parts,
    Place,
    Saved,
    SavedModel,
    Weight,
    describe,
    is_within,
    load_arrays,
    nodes,
    outline,
    pack,
    parts_of,
    unpack,
)
from confser.errors import CheckpointMismatchError
from confser.optim import layout
from confser.serial import diff, from_dict, replace, to_dict

Node = nodes.Node


class SavedParameters(SavedModel):
    """Its `found.live` is the target's optimizer."""

    @cached_property
    def editing(self) -> Editing:
        return Editing("/")

    @property
    def records(self) -> Mapping[Parts, Mapping[str, int]]:
        return {}

    @property
    def classes(self) -> Mapping[Parts, type]:
        return {}

    @cached_property
    def shapes(self) -> Mapping[Parts, tuple[int, ...]]:
        return {parts_of(each.name): each.shape for each in self.found.live.parameters}

    def fill(self, top: Place) -> None:
        for name, array in self._part("params").items():
            top.make_saved(name, "/").weight = Weight(Saved(name, array, [parts_of(name)]))

    def is_bare(self, place: Place) -> bool:
        return False

    def rebuilt(self) -> Node:
        live, saved = self.found.live, nodes.children_of(self.found.node)
        origins = dict(self.top.origins())
        new = [parts_of(name) for name, place in self.top.walk() if place.is_kept]
        kept = [name for name in live.params if any(is_within(parts_of(name), each) for each in new)]
        origins |= {name: Origin(name, describe(live.params[name])) for name in kept}
        slots = {parts_of(name): nodes.children_of(entry) for name, entry in self._part("state").items()}
        lags = {parts_of(name): lag for name, lag in outline(saved["lags"]).items()}
        state, new_lags, plan = dict[str, Node](), dict[str, int](), live.plan
        for name, origin in origins.items():
            own = dict(self.state_of(origin, slots))
            lag = origin.agreed(lambda source: source.find(lags, 0), "their skipped steps", None)
            if name in plan and not own:
                own = self._fresh(name, origin)
                # New state corrects its bias from its own first step.
                lag = outline(saved["iteration"]) if own or lag is None else lag
            state |= {name: nodes.DictNode(own)} if own else {}
            new_lags |= {name: lag} if lag else {}
        params = nodes.DictNode({name: origin.array for name, origin in origins.items()})
        children = {"params": params, "state": nodes.DictNode(state), "lags": describe(new_lags)}
        return nodes.ObjectNode({**saved, **children}, self._config(origins))

    def _part(self, key: str) -> Mapping[Any, Node]:
        return nodes.children_of(nodes.children_of(self.found.node)[key])

    def _fresh(self, name: str, origin: Origin) -> dict[str, Node]:
        settings, array = self.found.live.plan[name], origin.array
        initial, dtype = settings.updater.initial_state(), layout.working_dtype(array.dtype)
        return {
            slot: describe(
                load_arrays([array])[0].astype(dtype)
                if slot == layout.MASTER
                else np.broadcast_to(dtype.type(initial[slot]), array.shape)
            )
            for slot in layout.slots_of(settings, half=array.dtype.itemsize == 2)
        }

    def _config(self, origins: Mapping[str, Origin]) -> bytes:
        """The target's, if its rules, roles and layers give each parameter the settings that it had."""
        node, live = self.found.node, self.found.live
        assert isinstance(node, nodes.ObjectNode)
        config = from_dict(unpack(node.packed, lists=True))
        by_names = {"rules": live.config.rules, "roles": live.config.roles, "layers": live.config.layers}
        if type(config) is not type(live.config) or diff(replace(config, **by_names), live.config):
            return node.packed
        saved = nodes.by_path(nodes.DictNode(dict(self._part("params"))), ArraySource).items()
        blank = {name: np.broadcast_to(np.zeros((), each.dtype), each.shape) for name, each in saved}
        before, now = config.plan(blank), live.plan
        for name, origin in origins.items():
            for source in origin.sources():
                if name in now and before[source.name] != now[name]:
                    raise CheckpointMismatchError(
                        f"{source.name!r} had {before[source.name]}, but {name!r} has {now[name]}; give the "
                        "target's rules the new names"
                    )
        return pack(to_dict(live.config))
