"""What goes to standard error, and how text is kept from acting on a terminal."""

import sys
from collections.abc import Callable
from shlex import quote
from typing import Any

from confser.errors import ConfserError, ConfserWarning, Remedy

# The library's remedies name Python's arguments. These are the command's, by name; "" where it has none.
_REMEDIES: dict[str, str | Callable[[Any], str]] = {
    "cls": "add one, or name the file's class with --class",
    "conv1d_release": "convert it with --dl4j conv1d_release=beta7, or =M1 if 1.0.0-M1 or later wrote it",
    "devices": lambda count: f"add --set devices={count}",
    "dl4j.read_weights": "converting it to .npz or .safetensors still gives its weights",
    "dl4j.register": lambda name: f"add one with dl4j.register({name!r}), in a module named by --import",
    "encoding": "name it, as in --dl4j encoding=cp1252, or =gbk",
    "ignore_keys": lambda keys: (
        f"if nothing, convert it with --dl4j {quote('ignore_keys=' + ','.join(keys))}"
    ),
    "import": "name its module with --import",
    "input_types": lambda name: (
        "convert it with --dl4j "
        + quote(f'input_types={{"{name}": {{"@class": "confser.FeedForward", "size": N}}}}')
    ),
    "loss": "set one with --set loss=...",
    "new_data": "if that is meant, add --new-data",
    "only": "",
    "opaque": "",
    "part": "choose one with --part",
    "raw": "",
    "reader": "",
    "reconfigure": "give such an option as --dl4j NAME=VALUE, or replace the setting with --set",
    "rewind": "is another run writing there?",
    "safe_globals": lambda name: (
        f"if you trust the file, pass {name} to torch.serialization.add_safe_globals in a module named by "
        "--import"
    ),
    "write_config": "`confser convert` writes it anew, without them",
}


def _for_a_command(remedy: Remedy) -> str:
    wording = _REMEDIES.get(remedy.name, remedy.text)
    return wording if isinstance(wording, str) else wording(remedy.value)


def harmless(text: str) -> str:
    """The text with line breaks, escape codes and other unprintable characters spelt out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def explain(problem: Exception | str) -> str:
    if isinstance(problem, ConfserError | ConfserWarning):
        return problem.worded(_for_a_command)
    if isinstance(problem, OSError) and problem.strerror:
        return f"{problem.filename}: {problem.strerror}" if problem.filename else problem.strerror
    if isinstance(problem, Warning | str):
        return str(problem)
    return f"{type(problem).__name__}: {problem}\nSet CONFSER_TRACEBACK=1 to see where."


def tell(message: str) -> None:
    print("\n".join(map(harmless, message.split("\n"))), file=sys.stderr)
