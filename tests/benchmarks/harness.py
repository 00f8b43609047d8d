"""Times confser beside its peers: in one run, alternating, as medians."""

import os
import random
import statistics
import time

# Long enough for a peer's spinning worker threads to go to sleep.
SETTLE_SECONDS = 0.15


def race(contenders, rounds=7, calls=1):
    """The median seconds per call of each named function, after one call to warm it up."""
    times = {name: [] for name in contenders}
    for function in contenders.values():
        function()
    # In changing order, since each leaves the disk and the free memory in a state that the next one meets.
    order = random.Random(0)
    for _ in range(rounds):
        for name, function in order.sample(list(contenders.items()), len(contenders)):
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            for _ in range(calls):
                function()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def synced(save, path):
    def run():
        save(path)
        for each in [path, *path.rglob("*")]:
            descriptor = os.open(each, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    return run


def report(work, times, targets=None):
    """Print one Markdown row per peer. `targets` maps a peer to the speed-up that confser must reach."""
    ours = times["confser"]
    for peer, seconds in times.items():
        if peer != "confser":
            target = (targets or {}).get(peer)
            ratio = seconds / ours
            verdict = "" if target is None else f"{target:g}x, {'met' if ratio >= target else 'missed'}"
            cells = [work, f"{ours * 1e3:.3g} ms", peer, f"{seconds * 1e3:.3g} ms", f"{ratio:.2f}x", verdict]
            print("|", " | ".join(cells), "|", flush=True)
