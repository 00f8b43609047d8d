from tests.serial.conftest import private_registry  # noqa: F401
