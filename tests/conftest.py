import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=HealthCheck,
)
settings.load_profile("seeded")

# A job that a shell starts in the background inherits an ignored SIGINT, which the tests of Ctrl-C send.
signal.signal(signal.SIGINT, signal.default_int_handler)


pytest_plugins = ["tests.buckets.fixtures"]


@pytest.fixture(scope="session")
def corpus():
    """The folder of real DL4J files and of the answers that the JVM gave for them."""
    folder = os.environ.get("CONFSER_DL4J_CORPUS")
    if not folder:
        pytest.skip("CONFSER_DL4J_CORPUS does not name the DL4J corpus")
    return Path(folder)
