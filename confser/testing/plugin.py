"""The pytest plugin. It is loaded in every project, so it imports nothing more until `golden` is used."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from confser.errors import needing_extra

with needing_extra("testing", __name__):
    import pytest

if TYPE_CHECKING:
    from confser.testing.golden import Golden


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("confser").addoption(
        "--record-golden",
        action="store_true",
        help="write the golden files and schema locks that are missing; existing ones are never changed",
    )
    parser.addini("confser_golden_dir", "the folder of golden files, from the rootdir", default="fixtures")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Run schema locks last, so that one recording run is enough for the files that they look for."""
    items.sort(key=lambda item: "schema_lock" in getattr(item, "fixturenames", ()))


def _golden(config: pytest.Config) -> "Golden":
    from confser.testing.golden import Golden

    folder = config.rootpath / config.getini("confser_golden_dir")
    return Golden(folder, record=config.getoption("--record-golden"))


@pytest.fixture
def golden(pytestconfig: pytest.Config) -> "Golden":
    """Checks a config or a checkpoint against every version of it that was recorded."""
    return _golden(pytestconfig)


@pytest.fixture
def schema_lock(pytestconfig: pytest.Config) -> Callable[[str], None]:
    """Checks that no class of a namespace changed without a new version, or lacks a golden file."""
    return _golden(pytestconfig).lock
