"""SeaweedFS, a real S3 server, on the loopback interface and with dummy keys."""

import json
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

BUCKET = "runs"
KEY, SECRET = "DUMMYKEYOFTHETESTS", "dummy-secret-of-the-tests"
READER_KEY = "DUMMYKEYOFAREADER"
MISSING = "needs SeaweedFS: `weed` is not on the PATH"

_IDENTITIES = [
    {"name": name, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
    for name, key, actions in [
        ("writer", KEY, ["Admin", "Read", "List", "Write"]),
        ("reader", READER_KEY, ["Read", "List"]),
    ]
]


def is_installed():
    return shutil.which("weed") is not None


def options_for(port, **more):
    return {"endpoint": f"http://127.0.0.1:{port}", "access_key_id": KEY, "secret_access_key": SECRET, **more}


def environment_for(port):
    endpoint = f"http://127.0.0.1:{port}"
    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    return {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true", **keys}


def client_for(port):
    """Another library's view of the server."""
    import boto3  # Slow to import, and every test run loads this module.
    from botocore.config import Config

    return boto3.client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        region_name="us-east-1",
        config=Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required"),
    )


@contextmanager
def serving():
    """Gives the port of a server that has the one empty bucket."""
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = _free_ports(len(names))
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        Path(folder, "keys.json").write_text(json.dumps({"identities": _IDENTITIES}))
        command = [
            *("weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-s3.port.iceberg=0", "-s3.config=keys.json", "-dir=."),
            *("-volume.max=64", "-master.volumeSizeLimitMB=1024", "-volume.minFreeSpace=0"),
            *(f"-{part}.localSocket={folder}/{part}.sock" for part in ("s3", "filer")),
            *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
        ]
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            if not _comes_up(server, client_for(ports[0])):
                raise RuntimeError(f"SeaweedFS did not start:\n{Path(folder, 'log').read_text()[-3000:]}")
            yield ports[0]
        finally:
            server.kill()
            server.wait()


def _comes_up(server, client):
    from botocore.exceptions import BotoCoreError, ClientError

    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            for _ in range(2):  # A new server takes 20 seconds over one of its first writes.
                client.put_object(Bucket=BUCKET, Key="probe", Body=bytes(10_000))
            client.delete_object(Bucket=BUCKET, Key="probe")
            return True
        except (BotoCoreError, ClientError):
            time.sleep(0.2)
    return False


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]
