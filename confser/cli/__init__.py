"""The `confser` command. Each subcommand's module is imported when it runs, so that help comes at once."""

import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence

from confser.cli.app import app
from confser.cli.output.messages import explain, tell

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command, and exit with its status."""
    if arguments is None:
        # On a small file, the collector would take a fifth of the time to search what was imported.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    told: set[str] = set()

    def show_warning(message: Warning | str, *where: object, **details: object) -> None:
        if str(message) not in told:
            told.add(str(message))
            tell(f"warning: {explain(message)}")

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        try:
            app(arguments, prog_name="confser")
        except Exception as error:
            if os.environ.get("CONFSER_TRACEBACK"):
                raise
            tell(f"error: {explain(error)}")
            sys.exit(1)
