"""Every client that a test makes has a loopback endpoint and dummy keys, and so looks for no other host."""

import itertools
import os
from datetime import timedelta

import pytest

import confser as cs
from tests.buckets import server
from tests.buckets.proxy import proxy_for

QUICK_RETRIES = {
    "max_retries": 3,
    "backoff": {"init_backoff": timedelta(milliseconds=2), "max_backoff": timedelta(milliseconds=10)},
}

_numbers = itertools.count()


class Place:
    """An empty folder in the server's bucket, behind a proxy of its own."""

    def __init__(self, client, proxy):
        self.client, self.proxy, self.prefix = client, proxy, f"test-{next(_numbers)}/"
        self.options = server.options_for(proxy.port, retry_config=QUICK_RETRIES)
        self.text = f"s3://{server.BUCKET}/{self.prefix[:-1]}"
        self.url = cs.Url(self.text, self.options)

    def store(self, *arguments, **options):
        return cs.Checkpoints(self.text, *arguments, storage_options=self.options, **options)

    def names(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=server.BUCKET, Prefix=self.prefix
        )
        return [each["Key"].removeprefix(self.prefix) for page in pages for each in page.get("Contents", [])]

    def read(self, name):
        return self.client.get_object(Bucket=server.BUCKET, Key=self.prefix + name)["Body"].read()

    def write(self, name, data):
        self.client.put_object(Bucket=server.BUCKET, Key=self.prefix + name, Body=data)

    def delete(self, name):
        self.client.delete_object(Bucket=server.BUCKET, Key=self.prefix + name)

    def damage(self, name, array):
        data = bytearray(self.read(name))
        data[data.index(array.tobytes()[:4096])] ^= 1
        self.write(name, bytes(data))

    def unfinished_uploads(self):
        uploads = self.client.list_multipart_uploads(Bucket=server.BUCKET).get("Uploads", [])
        return [each["Key"] for each in uploads if each["Key"].startswith(self.prefix)]


@pytest.fixture(scope="session")
def s3_server():
    """Its port, and another library's client of it."""
    if not server.is_installed():
        pytest.skip(server.MISSING)
    with server.serving() as port:
        yield port, server.client_for(port)


@pytest.fixture
def place(s3_server, monkeypatch):
    port, client = s3_server
    with proxy_for(port) as proxy:
        for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
            monkeypatch.delenv(name)
        for name, value in server.environment_for(proxy.port).items():
            monkeypatch.setenv(name, value)
        yield Place(client, proxy)
