"""A bucket on a loopback S3 server, beside torch through s3fs and beside obstore's raw transfer."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import obstore
import s3fs
import torch

import confser as cs
from tests.benchmarks.harness import race, report
from tests.buckets import server
from tests.buckets.proxy import proxy_for

RAW, PEER = "obstore's raw transfer", "torch through s3fs"
TARGETS = {PEER: 1.5, RAW: 0.85}


def transfers(port):
    options = server.options_for(port)
    state = {f"layer{number}": torch.randn(1250, 1000) for number in range(60)}
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    whole = torch.cat(list(state.values())).numpy().reshape(-1).view(np.uint8)
    raw = obstore.store.S3Store(server.BUCKET, config=options, client_options={"allow_http": True})
    files = s3fs.S3FileSystem(key=server.KEY, secret=server.SECRET, endpoint_url=options["endpoint"])
    url = cs.Url(f"s3://{server.BUCKET}/run.h5", options)

    def torch_save():
        with files.open(f"{server.BUCKET}/run.pt", "wb") as file:
            torch.save(state, file)

    def torch_restore():
        with files.open(f"{server.BUCKET}/run.pt", "rb") as file:
            for name, tensor in torch.load(file).items():
                target[name].copy_(tensor)

    saves = {
        "confser": lambda: cs.save(url, state),
        PEER: torch_save,
        RAW: lambda: raw.put("raw", whole.data),
    }
    report("Save 300 MB to a bucket", race(saves, rounds=3), TARGETS)
    loads = {
        "confser": lambda: cs.restore(url, target),
        PEER: torch_restore,
        RAW: lambda: raw.get("raw").bytes(),
    }
    report("Restore 300 MB from a bucket", race(loads, rounds=3), TARGETS)


def requests(port):
    tree = {f"a{number}": np.full(512, number, np.float32) for number in range(3000)}
    client = server.client_for(port)
    cs.save(small := io.BytesIO(), {"w": np.ones(10)})

    def put(step):
        client.put_object(Bucket=server.BUCKET, Key=f"many/step-{step:08d}.h5", Body=small.getvalue())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, range(1000)))
    with proxy_for(port) as proxy:
        bucket = cs.Url(f"s3://{server.BUCKET}", server.options_for(proxy.port))
        cs.Checkpoints(bucket / "small").save(1, tree)
        for work, call in {
            "Restore 3,000 small arrays from a folder": lambda: cs.Checkpoints(bucket / "small").restore(
                tree
            ),
            "Find the latest of 1,000 checkpoints": lambda: cs.Checkpoints(bucket / "many").latest(),
        }.items():
            proxy.forget()
            call()
            count = len(proxy.requests)
            print(f"| {work} | {count} requests | | | | at most 10, {'met' if count <= 10 else 'missed'} |")


if __name__ == "__main__":
    if not server.is_installed():
        raise SystemExit(print(f"The benchmark of buckets {server.MISSING}"))
    with server.serving() as port:
        transfers(port)
        requests(port)
