"""docs/api.md is made from the signatures and docstrings: `python -m tests.test_api_reference`."""

import inspect
from importlib import import_module
from pathlib import Path
from types import FunctionType, MethodType

import pytest

import confser as cs

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
# Each part, with where its names are imported from and its guides.
PARTS = {
    "serial": ("confser", "configs.md", "versions.md"),
    "checkpoint": ("confser", "checkpoints.md", "folders.md", "distributed.md"),
    "optim": ("confser", "optimizers.md"),
    "preprocessors": ("confser", "preprocessors.md"),
    "nn": ("confser", "layers.md", "losses.md"),
    "training": ("confser", "training.md", "distributed.md"),
    "errors": ("confser",),
    "testing": ("confser.testing", "golden-files.md"),
    "interop.torch": ("confser.interop.torch", "pytorch.md"),
    "interop.lightning": ("confser.interop.lightning", "lightning.md"),
    "interop.transformers": ("confser.interop.transformers", "transformers.md"),
    "interop.weights": ("confser.interop.weights", "weights.md"),
    "interop.dl4j": ("confser.interop.dl4j", "dl4j.md"),
}
INTRODUCTION = """# API reference

Every public name, with its arguments and the first paragraph of its docstring.
`help(name)` has the rest, with the types.
"""


def arguments_of(value):
    if inspect.isclass(value) and not inspect.isfunction(value.__init__):
        return ""
    parameters = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else Text(each.default)
        )
        for each in inspect.signature(value).parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


class Text:
    """A default as the page shows it: long ones are left out."""

    def __init__(self, value):
        text = repr(value)
        self.text = text if len(text) <= 24 and "<" not in text else "..."

    def __repr__(self):
        return self.text


def row(name, value):
    own = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    summary = " ".join(inspect.cleandoc(own or "").split("\n\n")[0].split())
    call = name + (arguments_of(value) if callable(value) else "")
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in (f"`{call}`", summary)) + " |"


def rows(name, value):
    yield row(name, value)
    if inspect.isclass(value) and value not in cs.registered_classes("confser").values():
        for member, function in vars(value).items():
            function = getattr(value, member) if isinstance(function, classmethod) else function
            if (
                not member.startswith("_")
                and isinstance(function, property | FunctionType | MethodType)
                and function.__doc__
            ):
                yield row(f"{name}.{member}", function)


def page():
    lines = [INTRODUCTION]
    for part, (source, *guides) in PARTS.items():
        module = import_module(f"confser.{part}")
        see = " See " + " and ".join(f"[{guide}]({guide})" for guide in guides) + "." if guides else ""
        lines += [f"## {part}\n", f"Import from `{source}`.{see}\n", "| Name | Summary |", "|---|---|"]
        lines += [
            line
            for name in sorted(module.__all__, key=str.lower)
            for line in rows(name, getattr(module, name))
        ]
        lines.append("")
    return "\n".join(lines)


def test_the_reference_is_up_to_date():
    pytest.importorskip("torch")
    assert PAGE.read_text(encoding="utf-8") == page(), "run python -m tests.test_api_reference"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
