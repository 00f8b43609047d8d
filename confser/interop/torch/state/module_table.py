"""All that a module holds, found in one walk, under names that show none of torch's wrappers."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import nn

from confser.checkpoint import AsBuilt, Peers, as_built, digest, helpers_of, mark, memo_of, pack
from confser.interop.torch import internals
from confser.interop.torch.ranks.distributed import count_of_ranks
from confser.interop.torch.ranks.dtensors import is_dtensor
from confser.interop.torch.state.attributes import Attributes
from confser.interop.torch.state.tensors import has_values
from confser.serial import is_config, to_dict, to_plain

T = TypeVar("T")

_WRAPPED = (internals.COMPILED, internals.CHECKPOINTED)
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def table_of(module: nn.Module, peers: Peers = ()) -> "ModuleTable":
    memo, key = memo_of(peers), (ModuleTable, id(module))
    if key not in memo:
        memo[key] = ModuleTable(module)
    return memo[key]  # type: ignore[no-any-return]


def dotted(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class ModuleTable:
    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.places: list[tuple[str, str, nn.Module]] = []
        """Each submodule wherever it stands, wrappers too: its path in torch's words, and its plain path."""
        self.modules: dict[str, nn.Module] = {}
        """Each submodule once, and no wrapper."""
        self.wrappers: list[tuple[str, nn.Module]] = []
        self.tensors: dict[str, torch.Tensor] = {}
        """Parameters and persistent buffers, under each of their names."""
        self.parameters: dict[str, nn.Parameter] = {}
        """Each once."""
        self.transient: dict[str, torch.Tensor | None] = {}
        """The buffers that are not persistent."""
        self.is_ordinary = True
        """Whether `tensors` is the state dict, and loading one only copies them."""
        self._seen: set[int] = set()
        self._visit(root, "", "")

    @cached_property
    def attributes(self) -> Attributes:
        found = Attributes(helpers_of(self.modules[""]))
        found.values = {name: None for name, buffer in self.transient.items() if buffer is None}
        found.owners = dict(self.modules)
        for path, module in self.modules.items():
            if len(vars(module)) > len(internals.MODULE_ATTRIBUTES) and not isinstance(
                module, torch.jit.ScriptModule
            ):
                found.add(module, internals.MODULE_ATTRIBUTES, path)
        return found

    @cached_property
    def buffers(self) -> dict[str, torch.Tensor]:
        """Those that are not persistent, and have values."""
        return {name: each for name, each in self.transient.items() if each is not None and has_values(each)}

    @cached_property
    def switches(self) -> dict[str, list[str]]:
        return {
            "eval": [path for path, module in self.modules.items() if not module.training],
            "frozen": [name for name, parameter in self.parameters.items() if not parameter.requires_grad],
        }

    @cached_property
    def unreduced(self) -> list[tuple[Any, str]]:
        """Where FSDP holds gradients back."""
        sharded = filter(internals.is_fully_sharded, (module for _, _, module in self.places))
        return [place for module in sharded for place in internals.unreduced_gradients(module)]

    def as_built(self, *, is_exact: bool) -> AsBuilt:
        def extras() -> dict[str, Any]:
            return {**self.switches, "configs": self._config_digests(), "sample": self._sample()}

        return as_built(self.modules[""], self.attributes, self.buffers, is_exact, extras)

    def state_dict(self) -> dict[str, Any]:
        if self.is_ordinary:
            return dict(self.tensors)
        return self.plainly_named(self.root.state_dict(keep_vars=True))

    def plainly_named(self, state_dict: Mapping[str, T]) -> dict[str, T]:
        plain = self._plain_namer()
        return {plain(name): value for name, value in state_dict.items()}

    def versions(self) -> dict[str, int]:
        """Of the submodules that are past their first."""
        return {
            path: version
            for path, each in self.modules.items()
            if (version := internals.version_of(each)) != 1
        }

    def for_torch(self, entries: dict[str, Any], versions: dict[str, int] | None) -> Any:
        """The entries as `load_state_dict` wants them. With no `versions`, all are current."""
        # Of a wrapper and its module, which have one plain path, the module comes last.
        paths = {plain: real.replace(f".{internals.CHECKPOINTED}", "") for real, plain, _ in self.places}
        state = OrderedDict()
        for name, value in entries.items():
            path, _, rest = name.rpartition(".")
            while path not in paths:
                path, _, inner = path.rpartition(".")
                rest = f"{inner}.{rest}"
            state[dotted(paths[path].removeprefix(".").removeprefix(f"{internals.CHECKPOINTED}."), rest)] = (
                value
            )
        first = {id(module): path for path, module in self.modules.items()}
        internals.set_versions(
            state,
            {
                real.removeprefix("."): internals.version_of(module)
                if versions is None or id(module) not in first
                else versions.get(first[id(module)], 1)
                for real, _, module in self.places
            },
        )
        return state

    def _visit(self, module: nn.Module, real: str, path: str) -> None:
        """Each `real` path but the root's begins with a dot."""
        internals.reshard(module)
        parameters, buffers, transient, children = internals.members(module)
        self.places.append((real, path, module))
        self.is_ordinary = self.is_ordinary and internals.is_ordinary(module)
        prefix, seen = f"{path}." if path else "", self._seen
        is_first = id(module) not in seen
        seen.add(id(module))
        for name, parameter in parameters.items():
            if parameter is not None:
                self.tensors[name := prefix + name] = parameter
                if id(parameter) not in seen:
                    seen.add(id(parameter))
                    self.parameters[name] = parameter
        for name, buffer in buffers.items():
            if name not in transient and buffer is not None:
                self.tensors[prefix + name] = buffer
            elif name in transient and is_first:
                self.transient[prefix + name] = buffer
        wrapped = _wrapped_by(module, children) if children else None
        if wrapped:
            self.wrappers.append((path, module))
        elif is_first:
            self.modules[path] = module
        for name, child in children.items():
            if child is not None:
                self._visit(child, f"{real}.{name}", path if name == wrapped else prefix + name)

    def _plain_namer(self) -> Callable[[str], str]:
        if not self.wrappers:
            return lambda name: name

        def parts_of(name: str) -> list[str]:
            return [part for part in name.split(".") if part and part not in _WRAPPED]

        parallel = [
            [*parts_of(real), "module"] for real, _, each in self.places if isinstance(each, _PARALLEL)
        ]

        def plain(name: str) -> str:
            parts = parts_of(name)
            return ".".join(part for at, part in enumerate(parts) if parts[: at + 1] not in parallel)

        return plain

    def _config_digests(self) -> dict[str, bytes]:
        """Of the configs that submodules keep, such as a Transformers model's."""
        marks: dict[int, Any] = {}
        digests, found = {}, self.attributes
        helpers = {id(found.owners[path]) for path in found.helpers}  # They are judged value by value.
        for path, module in self.modules.items():
            own = vars(module)
            configs = [
                own[name]
                for name in sorted(own.keys() - internals.MODULE_ATTRIBUTES)
                if _is_config(own[name]) and id(own[name]) not in helpers
            ]
            for config in configs:
                if id(config) not in marks:
                    marks[id(config)] = mark(to_dict(config) if is_config(config) else config)
            if configs:
                digests[path] = digest([pack([marks[id(config)] for config in configs])])
        return digests

    def _sample(self) -> Any:
        """A few first values, which are the same at every start of a script that seeds its generators.

        None where each rank may have its own, which would tie the checkpoint to their number.
        """
        if count_of_ranks() > 1 and not any(isinstance(each, _PARALLEL) for _, each in self.wrappers):
            return None
        matrices = [
            each for each in self.parameters.values() if has_values(each) and each.ndim > 1 and each.numel()
        ]
        return [
            mark(each.detach()[(0,) * (each.ndim - 1)][:4])
            for each in matrices[:1] + matrices[-1:]
            if not (each.is_sparse or is_dtensor(each))
        ]


def _wrapped_by(module: nn.Module, children: dict[str, Any]) -> str | None:
    if internals.COMPILED in children:
        return internals.COMPILED
    if internals.CHECKPOINTED in children:
        return internals.CHECKPOINTED
    return "module" if isinstance(module, _PARALLEL) else None


def _is_config(value: Any) -> bool:
    plain = to_plain(value)
    return is_config(value) or (plain is not None and isinstance(plain[1], dict) and "maxlen" not in plain[1])
