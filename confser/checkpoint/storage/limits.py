"""The operating system's limit of open files, which a checkpoint of a thousand shards would pass."""

import sys
from contextlib import suppress

_OTHER_FILES = 200


def allow_open_files(count: int) -> None:
    """Of two checkpoints at once, as in a comparison, and as far as the hard limit allows."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (wanted := 2 * count + _OTHER_FILES):
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
