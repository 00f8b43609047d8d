"""Unbroken and resumed DDP runs on gloo ranks: `python -m tests.distributed.bucket_runs RANKS FOLDER`."""

import copy
import json
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from confser.interop.torch.ranks import ddp_buckets
from confser.interop.torch.ranks.ddp_buckets import bucket_state, set_bucket_state


def counting_hook(run, bucket):
    run.sums += 1
    return allreduce_hook(None, bucket)


STEPS = 6
SMALL = {"bucket_cap_mb": 0.002}
CASES = {
    "plain": {},
    "several buckets": SMALL,
    "two dtypes": SMALL | {"double": True},
    "sparse": {"sparse": True},
    "hook": SMALL | {"hook": counting_hook},
    "built-in hook": {"hook": dist.BuiltinCommHookType.FP16_COMPRESS},
    "accumulating": SMALL | {"every": 2},
    "views": SMALL | {"gradient_as_bucket_view": True},
    "views kept": {"gradient_as_bucket_view": True, "keep": True},
    "views accumulating": {"gradient_as_bucket_view": True, "every": 2},
    "views kept accumulating": {"gradient_as_bucket_view": True, "every": 2, "keep": True},
    "unused": SMALL | {"find_unused_parameters": True},
    "unused accumulating": SMALL | {"find_unused_parameters": True, "every": 2},
    "unused views kept": {"find_unused_parameters": True, "gradient_as_bucket_view": True, "keep": True},
    "static": SMALL | {"static_graph": True},
    "static views kept": {"static_graph": True, "gradient_as_bucket_view": True, "keep": True},
    "static accumulating": SMALL | {"static_graph": True, "every": 2, "first": 0},
}


class Network(nn.Module):
    def __init__(self, spare, double, sparse):
        super().__init__()
        self.out = nn.Linear(24, 5)
        self.spare = nn.Linear(24, 24) if spare else None
        self.table = nn.Embedding(6, 24, sparse=sparse)
        self.middle = nn.Linear(24, 24, dtype=torch.float64 if double else None)
        self.first = nn.Sequential(nn.Linear(7, 24), nn.BatchNorm1d(24))

    def forward(self, x, detour):
        x = self.first(x) + self.table(torch.arange(len(x)))
        x = self.middle(x.to(self.middle.weight.dtype)).float().tanh()
        return self.out(self.spare(x) if detour else x)


class Run:
    def __init__(self, every=1, first=1, keep=False, double=False, sparse=False, hook=None, **options):
        torch.manual_seed(0)
        self.every, self.first, self.keep, self.step, self.sums = every, first, keep, 0, 0
        self.detours = options.get("find_unused_parameters", False)
        self.network = Network(self.detours or "static_graph" in options, double, sparse)
        self.ddp = nn.parallel.DistributedDataParallel(self.network, **options)
        if callable(hook):
            self.ddp.register_comm_hook(self, hook)
        elif hook is not None:
            self.ddp._register_builtin_comm_hook(hook)
        self.optimizer = torch.optim.SGD(self.network.parameters(), 0.3)

    def syncs(self, step):
        return step % self.every == self.first % self.every

    def advance(self):
        if not self.step or self.syncs(self.step - 1):
            self.optimizer.zero_grad(set_to_none=not self.keep)
        x = torch.randn(6, 7, generator=torch.Generator().manual_seed(10 * self.step + dist.get_rank()))
        with nullcontext() if self.syncs(self.step) else self.ddp.no_sync():
            self.ddp(x, self.detours and self.step % 2 == 0).square().mean().backward()
        if self.syncs(self.step):
            self.optimizer.step()
        self.step += 1

    def snapshot(self):
        unused = self.step and not self.syncs(self.step - 1)
        grads = [each.grad if unused else None for each in self.network.parameters()]
        return copy.deepcopy((self.step, self.sums, self.network.state_dict(), grads, bucket_state(self.ddp)))

    def resume(self, snapshot, with_buckets=True):
        self.step, self.sums, weights, grads, state = copy.deepcopy(snapshot)
        self.network.load_state_dict(weights)
        for parameter, grad in zip(self.network.parameters(), grads, strict=True):
            parameter.grad = grad
        if with_buckets:
            set_bucket_state(self.ddp, json.loads(json.dumps(state)))
        return self

    def finish(self):
        snapshots = [self.snapshot()]
        while self.step < STEPS:
            self.advance()
            snapshots.append(self.snapshot())
        return snapshots


def faults(expected, snapshots):
    found = []
    for step, sums, weights, _, state in snapshots:
        _, right_sums, right_weights, _, right_state = expected[step]
        if not all(torch.equal(weights[name], right_weights[name]) for name in weights):
            found.append(f"weights at step {step}")
        if (sums, state) != (right_sums, right_state):
            found.append(f"state at step {step}: {sums} {state}, not {right_sums} {right_state}")
    return found[:1]


def resumes(options):
    whole = Run(**options).finish()
    found = {}
    for stop in range(STEPS - 1):
        run = Run(**options).resume(whole[stop])
        found[f"from {stop}"] = faults(whole, later := run.finish())
        if stop == 1:
            found["twice"] = faults(whole, Run(**options).resume(later[1]).finish())
        if stop in (0, 3):
            found[f"rolled back to {stop}"] = faults(whole, run.resume(whole[stop]).finish())
    return {name: each for name, each in found.items() if each}


def alone(snapshot):
    """The first rank restores, and sends its weights to the others."""
    run = Run()
    if dist.get_rank() == 0:
        run.resume(snapshot)
    run.step = snapshot[0]
    for tensor in run.network.state_dict().values():
        dist.broadcast(tensor, 0)
    ddp_buckets._PATIENCE_SECONDS = 0.2
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        weights = run.finish()[-1][2]
    return weights, [str(each.message) for each in caught]


def main(rank, size, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    report = {name: resumes(options) for name, options in CASES.items()}
    whole = Run().finish()
    report["without"] = faults(whole, Run().resume(whole[3], with_buckets=False).finish()[-1:])
    good = whole[3][-1]
    run = Run()
    unfit = [
        {"order": good["order"][1:]},
        {"order": ["other", *good["order"][1:]]},
        {"views": [[]]},
        {"synced": 2},
    ]
    for state in None, [], {}, *(good | change for change in unfit):
        set_bucket_state(run.ddp, state)
    report["unfit"] = faults(whole, run.finish())
    weights, report["warnings"] = alone(whole[3])
    report["alone"] = max(
        (weights[name] - whole[-1][2][name]).abs().max().item() for name in ("out.weight", "table.weight")
    )
    Path(folder, f"{rank}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    size = int(sys.argv[1])
    torch.optim.SGD([torch.zeros(1)])  # Its slow imports then happen once.
    torch.multiprocessing.start_processes(main, (size, sys.argv[2]), size, start_method="fork")
