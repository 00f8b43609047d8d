"""Writes the bytes of one file."""

from collections.abc import Callable

import numpy as np

from confser.checkpoint.arrays.boxed import pieces_of
from confser.checkpoint.arrays.copying import read_bytes
from confser.checkpoint.arrays.memory import (
    HOST,
    THREADED_BYTES,
    Column,
    Scratch,
    Space,
    address_of,
    column,
    split_by,
    window,
)
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.arrays.strided import Strided
from confser.checkpoint.format.blocks import Request
from confser.checkpoint.format.header import DIGEST_BYTES, FORMAT_VERSION, HEADER_BYTES, Header, digest
from confser.checkpoint.format.layout import INDEX_OFFSET, Content, is_dense
from confser.checkpoint.storage.locating import Location
from confser.errors import CheckpointError
from confser.threads import run_tasks, usable_cores

Write = Callable[[int, memoryview], None]

_HASHING_THREADS = 8

_scratch = Scratch()


def write_file(
    location: Location, content: Content, naming: Callable[[bytes], str] | None = None, replace: bool = True
) -> bytes:
    """Returns the file's identity: the digest that ends its header. `naming` makes its name from that."""
    store, name = location
    data = _Data(content, store.write_bytes)
    if store.writes_in_order:
        # The digests come first, so there is one pass to hash, and one to write that must find the same.
        digests = data.run(store.parallelism, None)
        (header, *others), identity = _around(content, digests)
        name = naming(identity) if naming else name
        with store.create(name, content.layout.data_end) as upload:
            for piece in header, *others[:3]:
                upload.write(*piece)
            if data.run(1, upload.write) != digests:
                result = "which is as it was" if store.is_remote else "which is now unsound"
                raise CheckpointError(
                    f"an array changed while it was saved to {location}, {result}; "
                    "a save to a local path, or in the background, takes such an array as it finds it"
                )
            for piece in others[3:]:
                upload.write(*piece)
            upload.commit(name, replace=replace)
    else:
        with store.create(name, content.layout.data_end) as upload:
            pieces, identity = _around(content, data.run(store.parallelism, upload.write))
            for piece in pieces:
                upload.write(*piece)
            upload.commit(naming(identity) if naming else name, replace=replace)
    return identity


def block_digests(content: Content) -> list[bytes]:
    """What the index would have for each block."""
    digests = _Data(content, THREADED_BYTES).run(min(usable_cores(), _HASHING_THREADS), None)
    return content.blocks.split(digests)


def _around(content: Content, digests: bytes) -> tuple[list[tuple[int, memoryview]], bytes]:
    """The four pieces before the data and the two after it, with their offsets; and the file's identity."""
    from confser.checkpoint.format.structure import build_structure  # Only saving needs h5py.

    layout, blocks = content.layout, content.blocks
    structure = build_structure(layout)
    index = content.manifest + np.array([blocks.offsets, blocks.sizes], "<u8").T.tobytes() + digests
    data_end = INDEX_OFFSET + layout.index_room + int(blocks.sizes.sum())
    after_index, after_data = bytes(layout.index_room - len(index)), bytes(layout.data_end - data_end)
    header = Header(
        version=FORMAT_VERSION,
        file_bytes=layout.data_end + len(structure.tail),
        index_offset=INDEX_OFFSET,
        index_bytes=len(index),
        manifest_bytes=len(content.manifest),
        block_count=len(blocks.sizes),
        index_digest=digest([index]),
        structure_digest=digest([structure.head, after_index, after_data, structure.tail]),
    ).pack()
    offsets = 0, HEADER_BYTES, INDEX_OFFSET, INDEX_OFFSET + len(index), data_end, layout.data_end
    parts: list[bytes | memoryview] = [header, structure.head, index, after_index, after_data, structure.tail]
    return [(at, memoryview(part)) for at, part in zip(offsets, parts, strict=True)], header[-DIGEST_BYTES:]


class _Data:
    """Each request's bytes are copied to a buffer, and hashed and written from there: whatever happens to
    the arrays meanwhile, the digests are those of the bytes written."""

    def __init__(self, content: Content, request_bytes: int) -> None:
        spaces: dict[Space, int] = {}
        numbers = [
            (spaces.setdefault(array.space, len(spaces)), array.address, array.nbytes)  # type: ignore[attr-defined]
            if is_dense(array)
            else (spaces.setdefault(_InCOrder(array), len(spaces)), 0, array.nbytes)
            for array in content.arrays
        ]
        self._spaces = list(spaces)
        self._space_numbers, self._addresses, sizes = np.array(numbers, np.int64).reshape(-1, 3).T
        self._requests = content.blocks.requests(content.addresses, sizes, request_bytes)
        self._lie_in_host = self._spaces == [HOST] and len(sizes) == len(content.blocks.sizes)
        self._chunk_count = content.blocks.chunk_count
        # A device's arrays belong to the caller's thread, which alone knows the stream that computes them.
        unusual = pieces_of(space.array for space in spaces if isinstance(space, _InCOrder))
        self._threaded = sizes.sum() > THREADED_BYTES and all(type(array) is Strided for array in unusual)

    def run(self, threads: int, write: Write | None) -> bytes:
        """The digests of all chunks."""
        digests = [b""] * self._chunk_count

        def serve(request: Request, scratch: Scratch) -> None:
            data, address = scratch.for_request(request.offset, request.size)
            for parts in split_by(request.parts, self._space_numbers[request.parts[:, 0]]):
                arrays, in_array, in_request, sizes = parts.T
                space = self._spaces[self._space_numbers[arrays[0]]]
                space.copy(self._addresses[arrays] + in_array, sizes, in_request + address)
            for number, found in request.digests([data]):
                digests[number] = found
            if write:
                write(request.offset, data)

        def hash_in_place(request: Request, scratch: Scratch) -> None:
            arrays, in_array, _, sizes = request.parts.T
            parts = list(map(window, (self._addresses[arrays] + in_array).tolist(), sizes.tolist()))
            for number, found in request.digests(parts):
                digests[number] = found

        # No chunk then has more than one array in it.
        task = hash_in_place if self._lie_in_host and not write else serve
        tasks = [(_scratch.lent, (task, request)) for request in self._requests]
        run_tasks(tasks, threads if self._threaded else 1, in_order=True)
        return b"".join(digests)


class _InCOrder(Space):
    """The bytes that any array would have in C order."""

    def __init__(self, array: ArraySource) -> None:
        self.array = array

    def copy(self, starts: Column, sizes: Column, targets: Column) -> None:
        parts = [
            read_bytes(self.array, int(start), int(start + size))
            for start, size in zip(starts, sizes, strict=True)
        ]
        if [len(part) for part in parts] != sizes.tolist():
            raise CheckpointError(
                f"a {type(self.array).__name__} gave values of another shape or dtype than its own"
            )
        HOST.copy(column([address_of(part) for part in parts]), sizes, targets)
