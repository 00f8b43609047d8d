"""A DataLoader that knows its place, and whose batches depend on nothing but a seed and that place."""

import operator
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from copy import copy
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from confser.errors import CheckpointError, DataError
from confser.interop.torch.data import indexed, samplers, shells
from confser.interop.torch.data.streams import Opaque, Streamed, is_batch
from confser.interop.torch.data.workers import unchanged
from confser.interop.torch.ranks.distributed import count_of_ranks
from confser.interop.torch.state.seeding import Pass

_FIELDS = {"seed", "epoch", "turn", "position", "in_loop", "ranks", "notes"}


class Place(NamedTuple):
    epoch: int
    turn: int
    position: int
    mark: Any
    """The same, as the reader of an index or a stream needs it."""
    notes: Any = None
    """And as a shell does."""


class ResumableLoader(DataLoader[Any]):
    """Wraps a `DataLoader`, so that a checkpoint holds its exact place.

    Iterating gives the batches that remain of the current epoch, and then moves on to the next epoch. Batches
    that workers have prefetched do not count. Reading batches does not touch your loop's own random state.

    Args:
        loader: A `DataLoader` over any dataset or stream, also one that accelerate or Fabric has prepared, or
            a `StatefulDataLoader`. Any other iterable of batches is read as a stream.
        seed: The order and every random draw in the dataset follow from it, so the order differs from that of
            the bare loader. By default it is drawn once from the loader's generator, or else from torch's.
        **changes: For Lightning and Fabric, which build a loader anew to give it another `sampler`.

    Raises:
        DataError: `loader` is not iterable, or is an iterator, which can be read only once.

    Examples:
        >>> from torch.utils.data import DataLoader
        >>> from confser.interop.torch import ResumableLoader
        >>> first = ResumableLoader(DataLoader(range(6), batch_size=2))
        >>> next(iter(first))
        tensor([0, 1])
        >>> cs.save("place.h5", first)
        >>> second = ResumableLoader(DataLoader(range(6), batch_size=2))
        >>> cs.restore("place.h5", second)
        >>> list(second)
        [tensor([2, 3]), tensor([4, 5])]
    """

    seed: int
    place: Place
    """For confser's trainers: all that says where the loader is, which `state_dict` takes."""
    _flow: shells.Delivered | None
    _in_loop = _is_resumed_in_loop = False

    def __init__(self, loader: Iterable[Any], seed: int | None = None, **changes: Any) -> None:
        if isinstance(loader, Iterator) or not isinstance(loader, Iterable):
            raise DataError(f"expected a DataLoader, not a {type(loader).__name__}")
        if changes:
            loader = _with_sampler(loader, changes)
        shell = shells.shell_of(loader)
        if isinstance(shell.inner, ResumableLoader):
            seed = shell.inner.seed if seed is None else seed
            loader = loader if shell.inner is not loader else shell.inner.loader
            shell = shells.shell_of(loader)
            shell.inner = getattr(shell.inner, "loader", shell.inner)
        self._wrap(loader, shell)
        self.seed = _draw_seed(shell.inner) if seed is None else operator.index(seed)

    def _wrap(self, loader: Any, shell: shells.Shell) -> None:
        self.loader, self._shell, inner = loader, shell, shell.inner
        if hasattr(inner, "dataset"):  # Where Lightning looks for it.
            vars(self).update({"dataset": inner.dataset, "__dataset": inner.dataset})
        if not _iterates_as_torchs(inner):
            inner = DataLoader(Opaque(inner), batch_size=None, collate_fn=unchanged)
        is_stream = isinstance(inner.dataset, IterableDataset)
        self._source: Any = Streamed(inner) if is_stream else indexed.Indexed(inner)
        self._reader: object = None
        self._move_to(Place(0, 0, 0, self._source.start))

    @property
    def epoch(self) -> int:
        """The current epoch, from 0. It goes up when a loop ends that has received the last batch."""
        return self.place.epoch

    @property
    def position(self) -> int:
        """How many batches of this epoch the loop has received."""
        return self.place.position

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless it is the current one."""
        if operator.index(epoch) != self.epoch:
            self.begin(operator.index(epoch))

    def begin(self, epoch: int, turn: int = 0) -> None:
        """Start a pass of `epoch`. Passes with different values of `turn` get different random draws."""
        self._move_to(Place(epoch, turn, 0, self._source.after(self._pass, self.place.mark)))

    def skip(self, batches: int) -> None:
        """Pass over batches of this epoch. Those of a dataset with an index are not loaded."""
        if isinstance(self._source, indexed.Indexed) and not self._shell.dispatches:
            self.seed = self._shell.agreed(self.seed)
            mark = self._source.ahead(self._pass, self.place.mark, batches)
            self._move_to(self.place._replace(position=self.position + batches, mark=mark))
        else:
            deque(islice(self, batches), maxlen=0)

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        if name == "_is_accelerate_prepared":
            return self._prepare_with(sys._getframe(1).f_locals.get("self"))
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self._shell.inner if name == "worker_init_fn" else self, name, value)

    def _prepare_with(self, asker: Any) -> bool:
        """An Accelerator rebuilds a loader as a plain one, unless it answers that it is prepared."""
        accelerate = sys.modules.get("accelerate")
        if (
            accelerate
            and isinstance(asker, accelerate.Accelerator)
            and not shells.is_accelerates(self.loader)
        ):
            if self.position:
                raise DataError("a loader cannot be prepared in mid-epoch; prepare first, then restore")
            if not _iterates_as_torchs(self.loader):
                raise DataError(f"accelerate cannot share a {type(self.loader).__name__} among ranks")
            epoch, prepared = self.epoch, asker.prepare_data_loader(self.loader)
            self._wrap(prepared, shells.shell_of(prepared))
            self.set_epoch(epoch)
        return shells.is_accelerates(self.loader)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        reader = self._reader = object()
        # The loop that was saved gets to its end, even if no batch is left. A new loop never comes up empty.
        may_go_on, self._in_loop = self.position > 0 and not self._is_resumed_in_loop, True
        self._is_resumed_in_loop = False
        try:
            while True:
                flow = self._flow = self._flow or self._open()
                try:
                    batch, mark, notes = next(flow)
                except StopIteration:
                    self.begin(self.epoch + 1)
                    if may_go_on:
                        may_go_on = False
                        continue
                    return
                except BaseException:
                    self._flow = None
                    raise
                epoch, turn, position, earlier, _ = self.place
                self.place = Place(epoch, turn, position + is_batch(batch), mark or earlier, notes)
                if is_batch(batch):
                    may_go_on = False
                    yield batch
                    if self._reader is not reader:
                        raise DataError("two loops cannot share one ResumableLoader; make one for each")
                    self._is_resumed_in_loop = False
        except GeneratorExit:
            is_own = self._reader is reader and self._flow is not None
            if is_own and self._is_sized and self.position == len(self):
                self.begin(self.epoch + 1)
            raise
        finally:
            if self._reader is reader:
                self._in_loop = False

    def state_dict(self, place: Place | None = None) -> dict[str, Any]:
        """Plain data for `load_state_dict`. A caller that reads ahead passes the `place` that it had."""
        epoch, turn, position, mark, notes = place or self.place
        in_loop = bool(position) and (self._in_loop or self._is_resumed_in_loop)
        state = {"seed": self.seed, "epoch": epoch, "turn": turn, "position": position, "in_loop": in_loop}
        return state | {
            "ranks": count_of_ranks(),
            "notes": notes,
            **self._source.state(Pass(self.seed, epoch, turn), mark),
        }

    def check_state_dict(self, state: Any) -> None:
        """Raise a `CheckpointError` if `load_state_dict` would."""
        self._plan(state)

    def has_other_share(self, state: Any) -> bool:
        """Whether its sampler takes another part of each epoch than that of the rank with this state."""
        ours = self._source.state(self._pass, self._source.start).get("share")
        return isinstance(state, dict) and state.get("share", ours) != ours

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take one rank's state, or `{"regrouped": states}` with those of all ranks of another world size."""
        states, place = self._plan(state)
        self._move_to(place)
        self.seed, self._is_resumed_in_loop = states[0]["seed"], states[0]["in_loop"]
        self._source.loaded(states)

    def _plan(self, state: Any) -> tuple[list[Any], Place]:
        states = state.get("regrouped", [state]) if isinstance(state, dict) else [None]
        states = list(map(_upgraded, states))
        fields = _FIELDS | self._source.state(self._pass, self._source.start).keys()
        if not all(isinstance(each, dict) and each.keys() == fields for each in states):
            kind = "stream" if isinstance(self._source, Streamed) else "dataset with an index"
            raise CheckpointError(f"the checkpoint has no ResumableLoader over a {kind} here")
        states, notes = self._shell.regrouped(states, count_of_ranks())
        first = states[0]
        of = Pass(first["seed"], first["epoch"], first["turn"])
        position, mark = self._source.plan(of, first["position"], states)
        return states, Place(of.epoch, of.turn, position, mark, notes)

    @property
    def _pass(self) -> Pass:
        return Pass(self.seed, self.place.epoch, self.place.turn)

    @property
    def _is_sized(self) -> bool:
        """A stream's length is only an estimate where workers or ranks share it."""
        is_exact = isinstance(self._source, indexed.Indexed) or not getattr(self.loader, "num_workers", 0)
        return is_exact and samplers.length(self) is not None

    def _open(self) -> shells.Delivered:
        self.seed = self._shell.agreed(self.seed)
        batches = self._source.batches(self._pass, self.place.mark)
        return self._shell.around(batches, self.epoch, self.place.notes)

    def _move_to(self, place: Place) -> None:
        self.place, self._flow, self._is_resumed_in_loop = place, None, False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_flow": None, "_reader": None, "_in_loop": False}


def _iterates_as_torchs(loader: Any) -> bool:
    """A `StatefulDataLoader` does, apart from its own way of keeping a place."""
    owner = next((cls for cls in type(loader).__mro__ if "__iter__" in vars(cls)), object)
    return owner is DataLoader or owner.__module__.startswith("torchdata.stateful_dataloader")


def _draw_seed(loader: Any) -> int:
    generator = getattr(getattr(loader, "sampler", None), "generator", None) or getattr(
        loader, "generator", None
    )
    own = generator if isinstance(generator, torch.Generator) else None
    return int(torch.randint(1 << 62, (), generator=own, device=own.device if own else "cpu"))


def _with_sampler(loader: Any, changes: dict[str, Any]) -> Any:
    if not changes.keys() >= {"sampler", "batch_sampler"}:
        raise TypeError(f"ResumableLoader takes no {', '.join(changes)}; pass that to its DataLoader")
    sampler, batches = changes["sampler"], changes["batch_sampler"]
    if batches is None and loader.batch_sampler is not None:
        batches = BatchSampler(sampler, loader.batch_sampler.batch_size, loader.batch_sampler.drop_last)
    loader = copy(loader)
    vars(loader).update(sampler=getattr(batches, "sampler", sampler), batch_sampler=batches)
    return loader


def _upgraded(state: Any) -> Any:
    """From release 0.1, which did not note how the ranks shared an epoch."""
    if not (isinstance(state, dict) and state.keys() >= {"order", "past", "samples", "batches"}):
        return state
    past = tuple((epoch, 0, n) for epoch, n in zip(state["past"][::2], state["past"][1::2], strict=True))
    mark = indexed.Mark(state["position"], order=state["order"], past=past, by_sample=True)
    kept = {name: state[name] for name in ("seed", "epoch", "position")}
    sizes = [state["samples"], state["batches"]]
    unknown = {"turn": 0, "in_loop": True, "ranks": None, "notes": None, "share": [0, 0], "shuffle": None}
    return kept | unknown | {"mark": mark._asdict(), "sizes": sizes}
