"""The path of a GPU's tensors, on a stand-in whose copies happen as late as a real stream's may."""

import threading
from functools import partial

import numpy as np
import pytest

import confser as cs

torch = pytest.importorskip("torch")

from confser.interop.torch.state import devices

nn = torch.nn
BUFFER = 100_000


class StandIn:
    def __init__(self):
        self.pinned_memory, self.moved, self.threads = [], 0, set()
        self.queued = []
        """Work of the training thread that the device has yet to do."""
        self.unfinished, self.most_unfinished = set(), 0
        self.storages = set()

    def settle(self):
        while self.queued:
            self.queued.pop()()

    def pinned(self, size):
        self.pinned_memory.append(torch.full((size,), 0xAB, dtype=torch.uint8))
        return self.pinned_memory[-1]

    def start(self, copies):
        pinned = {each.untyped_storage() for each in self.pinned_memory}
        assert all(sum(each.untyped_storage() in pinned for each in pair) == 1 for pair in copies)
        self.moved += sum(len(target) for target, _ in copies)
        self.threads.add(threading.get_ident())
        self.unfinished.add(event := Event(self, copies))
        self.most_unfinished = max(self.most_unfinished, len(self.unfinished))
        return event

    def holding(self, tensor):
        self.storages.add(tensor.untyped_storage())
        return tensor


class Event:
    def __init__(self, device, copies):
        self.device, self.copies = device, copies

    def synchronize(self):
        for target, source in self.copies:
            target.copy_(source)
        self.copies = []
        self.device.unfinished.discard(self)


@pytest.fixture
def gpu(monkeypatch):
    space = devices.DeviceSpace(device := StandIn())
    monkeypatch.setattr(devices, "BUFFER_BYTES", BUFFER)
    monkeypatch.setattr(
        devices, "space_of", lambda t: space if t.untyped_storage() in device.storages else None
    )
    yield device
    assert not device.unfinished


def tensors(place, seed):
    generator = torch.Generator().manual_seed(seed)

    def new(*shape, dtype=torch.float32):
        return place(torch.randn(shape, generator=generator).to(dtype))

    large = new(1500, 1001)
    others = {
        "turned": new(300, 200).T,
        "gaps": new(400, 300)[:, 7::3],
        "half": new(33, dtype=torch.bfloat16),
    }
    return others | {
        "large": large,
        "tied": large.detach(),
        "row": large[5],
        "small": [new(n) for n in range(40)],
    }


def round_trip(place, path, background):
    state, expected = tensors(place, 0), tensors(lambda tensor: tensor, 0)
    with cs.Checkpoints(path, background=background) as store:
        file = store.save(1, state)
        state["large"].zero_()
    assert cs.differences(cs.load(file), expected) == []
    assert file.stat().st_size < 1.2 * state["large"].nbytes
    target = tensors(place, 1)
    between = target["gaps"]._base[:, 8::3].clone()
    cs.restore(file, target)
    assert all(torch.equal(target[name].cpu(), expected[name]) for name in expected.keys() - {"small"})
    assert cs.differences(target["small"], expected["small"]) == []
    assert torch.equal(target["gaps"]._base[:, 8::3], between)


@pytest.mark.parametrize("background", [False, True])
def test_tensors_come_back_and_ties_are_stored_once(gpu, tmp_path, background):
    round_trip(gpu.holding, tmp_path, background)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("background", [False, True])
def test_so_they_do_on_a_gpu(tmp_path, background):
    round_trip(partial(torch.Tensor.to, device="cuda"), tmp_path, background)


@pytest.mark.parametrize("restoring", [False, True])
def test_each_byte_streams_once_through_a_few_buffers(gpu, tmp_path, restoring):
    values = torch.arange(5_000_000.0)
    cs.save(tmp_path / "a.h5", [values] * 2)
    there = gpu.holding(torch.zeros_like(values))
    if restoring:
        cs.restore(tmp_path / "a.h5", [there, there.detach()])
        assert torch.equal(there, values)
    else:
        gpu.queued.append(lambda: there.copy_(values))
        cs.save(tmp_path / "b.h5", [there, there.detach()])
        assert torch.equal(cs.load(tmp_path / "b.h5")[1], values)
    assert gpu.moved == values.nbytes
    assert sum(map(len, gpu.pinned_memory)) <= 2 * devices.LANES * BUFFER
    assert gpu.most_unfinished > 1, "a copy is on its way while the last is dealt with"


def test_background_saves_keep_one_pinned_copy(gpu, tmp_path):
    state = [gpu.holding(torch.zeros(300_000)) for _ in range(3)]
    with cs.Checkpoints(tmp_path, background=True) as store:
        for step in range(3):
            store.save(step, [each.fill_(step) for each in state])
    assert len(gpu.pinned_memory) == 1 and gpu.threads == {threading.get_ident()}
    assert [np.unique(cs.load(store.path(step))).tolist() for step in range(3)] == [[0], [1], [2]]


def test_damage_leaves_the_device_as_it_was(gpu, tmp_path):
    cs.save(path := tmp_path / "a.h5", [torch.ones(5_000_000)])
    with path.open("r+b") as file:
        file.seek(19_000_000)
        file.write(b"damage")
    with pytest.raises(cs.DamageError):
        cs.restore(path, target := [gpu.holding(torch.zeros(5_000_000))])
    assert not target[0].any()
