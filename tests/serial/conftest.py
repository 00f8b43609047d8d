import pytest

from confser.serial.registry import REGISTRY

pytest.register_assert_rewrite("tests.serial.routes")


@pytest.fixture(autouse=True)
def private_registry():
    """Forget the classes that a test registers under "acme."."""
    before = dict(REGISTRY)
    yield
    for tag in [tag for tag in REGISTRY if tag.startswith("acme.")]:
        del REGISTRY[tag]
    REGISTRY.update(before)
