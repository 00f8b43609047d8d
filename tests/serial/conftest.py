import pytest

from confser.checkpoint.edit import versions
from confser.serial.class_schemas import SCHEMAS
from confser.serial.registry import REGISTRY
from confser.serial.values import HEADERS

pytest.register_assert_rewrite("tests.serial.routes")


@pytest.fixture(autouse=True)
def private_registry():
    """Forget the classes that a test registers under "acme."."""
    before = dict(REGISTRY)
    yield
    for tag in [tag for tag in REGISTRY if tag.startswith("acme.")]:
        cls = REGISTRY.pop(tag).cls
        HEADERS.pop(cls, None)
        SCHEMAS.pop(cls, None)
    REGISTRY.update(before)
    forget_modules()


def forget_modules():
    for known in (versions.BY_NAME, versions._by_class, versions._with_migrations):
        known.clear()
    versions.versions_of.cache_clear()
    versions.record_of.cache_clear()
