"""What goes to standard error, and how text is kept from acting on a terminal."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from confser.errors import ConfigError, ConfserError

# The library's remedies name Python arguments; these are the command's.
_REWORDINGS: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"\nload\(\.\.\., raw=True\).*": "",
    r"import the module that registers it, or load with opaque=True": "name its module with --import",
    r"\. Sound arrays can still be read with load\(.*": "",
    r"open it with dl4j\.load\(path, batch_size=\.\.\.\)": "open the zip with --dl4j batch_size=N",
    r'pass conv1d_release=.*="M1"': "convert it with --dl4j conv1d_release=beta7, or =M1",
    r'pass that one, as in encoding=.*"gbk"': "name it, as in --dl4j encoding=cp1252, or =gbk",
    r"pass ignore_keys=\['(.*)'\]": lambda found: (
        "convert it with --dl4j ignore_keys=" + found[1].replace("', '", ",")
    ),
    r"pass it as input_types=\{'(.*)': .*": (
        r"""convert it with --dl4j 'input_types={"\1": {"@class": "confser.FeedForward", "size": N}}'"""
    ),
    r"(add one with dl4j\.register\(.*\))": r"\1, in a module named by --import",
    r"dl4j\.read_weights gives the weights of a model that cannot run": (
        "converting it to .npz or .safetensors still gives its weights"
    ),
    r"read_weights gives the other weights": "converting the zip to .npz or .safetensors gives them all",
    r"add one, or pass the class to load": "add one, or name the file's class with --class",
    r"write it anew with write_config": "`confser convert` writes it anew, without them",
    r"run\.reconfigure\(loss=\.\.\.\)": "--set loss=...",
    r"; open it with read_\w+": "",
    r"with `part`": "with --part",
    r"set devices=cpus\((\d+)\)": r"add --set devices=\1",
    r"pass new_data=True": "add --new-data",
    r"Restore that first, save to another folder, or pass rewind=True.*": "Is another run writing there?",
    r"; read it with (confser|torch)\.[\w.]+": "",
}


def harmless(text: str) -> str:
    """The text with line breaks, escape codes and other unprintable characters spelt out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def explain(problem: Exception | str) -> str:
    if isinstance(problem, OSError) and problem.strerror:
        return f"{problem.filename}: {problem.strerror}" if problem.filename else problem.strerror
    if not isinstance(problem, ConfserError | Warning | str):
        return f"{type(problem).__name__}: {problem}\nSet CONFSER_TRACEBACK=1 to see where."
    message = str(problem)
    for pattern, wording in _REWORDINGS.items():
        message = re.sub(pattern, wording, message)
    return message


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Put the file's name in front of a config's errors."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from error


def tell(message: str) -> None:
    print("\n".join(map(harmless, message.split("\n"))), file=sys.stderr)
