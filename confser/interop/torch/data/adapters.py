"""Loaders in checkpoints, and accelerate's count of the batches that it has accumulated."""

import sys
from typing import Any, ClassVar

from torch.utils.data import DataLoader

from confser.checkpoint import Adapter, Peers, Varying
from confser.errors import CheckpointError
from confser.interop.torch.data import shells
from confser.interop.torch.data.loader import ResumableLoader


class LoaderAdapter(Adapter):
    name = "torch.ResumableLoader"
    types: ClassVar[tuple[type, ...] | None] = (ResumableLoader,)
    divides_work = True

    def loader_of(self, value: Any, restoring: bool) -> ResumableLoader:
        return value  # type: ignore[no-any-return]

    def get_state(self, value: Any, peers: Peers) -> Any:
        return self.loader_of(value, False).state_dict()

    def restore_target(self, value: Any, saved: Any, peers: Peers) -> Any:
        self.loader_of(value, True).check_state_dict(saved)
        return Varying(None)

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        self.loader_of(value, True).load_state_dict(state)
        return value

    def regroup(self, states: list[Any], rank: int, size: int) -> Any:
        return {"regrouped": states}

    def takes_other_work(self, value: Any, saved: Any) -> bool:
        """On another mesh, the same ranks share an epoch in another way."""
        return self.loader_of(value, True).has_other_share(saved)


class PreparedLoaderAdapter(LoaderAdapter):
    """A loader of accelerate or Fabric is made resumable in place, since the script holds on to it."""

    types = None

    def handles(self, value: Any) -> bool:
        return shells.is_accelerates(value) or shells.is_fabrics(value)

    def note(self, value: Any, peers: Peers) -> None:
        self.loader_of(value, False)

    def loader_of(self, value: Any, restoring: bool) -> ResumableLoader:
        if isinstance(value, ResumableLoader):
            return value
        if shells.is_fabrics(value):
            return _inside_fabrics(value, restoring)
        if value in value.gradient_state.dataloader_references:
            raise CheckpointError(_BEGUN)
        loader = ResumableLoader(shells.twin_of(value))
        loader.set_epoch(value.iteration)
        vars(value).clear()
        vars(object)["__class__"].__set__(value, _Adopted)  # Its own `__class__` is a property.
        vars(value).update(vars(loader))
        return value  # type: ignore[no-any-return]


class _Plain:
    pass


class _Adopted(_Plain, ResumableLoader):
    """With a plain class first, its objects are laid out as accelerate's are, which can then change class."""


_BEGUN = (
    "this prepared loader began its epoch before confser saw it; call restore before the loop, "
    "or wrap it in confser.interop.torch.ResumableLoader"
)


def _inside_fabrics(shell: Any, restoring: bool) -> ResumableLoader:
    if not isinstance(shell._dataloader, ResumableLoader):
        if shell._num_iter_calls and not restoring:
            raise CheckpointError(_BEGUN)
        shell._dataloader = ResumableLoader(shell._dataloader)
    if not hasattr(type(shell), "__getattr__"):  # So that the script can read `epoch` and `position`.
        shell.__class__ = type(type(shell).__name__, (type(shell),), {"__getattr__": _of_the_inner_loader})
    return shell._dataloader


def _of_the_inner_loader(shell: Any, name: str) -> Any:
    return getattr(vars(shell).get("_dataloader"), name)


class PlainLoaderAdapter(LoaderAdapter):
    """Only there to say what to do."""

    name = "torch.DataLoader"
    types = (DataLoader,)

    def handles(self, value: Any) -> bool:
        return isinstance(value, DataLoader) and not hasattr(value, "load_state_dict")

    def loader_of(self, value: Any, restoring: bool) -> ResumableLoader:
        raise CheckpointError(
            "a DataLoader does not know its place; wrap it in confser.interop.torch.ResumableLoader"
        )


class AcceleratorAdapter(Adapter):
    name = "torch.Accelerator"

    def handles(self, value: Any) -> bool:
        return "accelerate" in sys.modules and isinstance(value, sys.modules["accelerate"].Accelerator)

    def get_state(self, value: Any, peers: Peers) -> Any:
        return {"step": value.step, "sync_gradients": value.sync_gradients, "scaler": value.scaler}

    def set_state(self, value: Any, state: Any, peers: Peers) -> Any:
        value.step, value.sync_gradients = state["step"], state["sync_gradients"]
        return value
