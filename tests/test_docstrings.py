"""Runs the examples of every docstring, with only `cs` and `np` at hand."""

import ast
import doctest
import sys
from types import ModuleType

import numpy as np
import pytest

import confser as cs
from tests.serial.conftest import private_registry  # noqa: F401
from tests.test_docs import ROOT, skip_without_libraries


def docstrings_with_examples():
    """They are read from the source, since a module may need a library that is not installed."""
    for file in sorted(ROOT.glob("confser/**/*.py")):
        source = file.read_text(encoding="utf-8")
        if ">>> " not in source:
            continue
        for node in ast.walk(ast.parse(source)):
            is_defined = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
            if is_defined and ">>> " in (text := ast.get_docstring(node) or ""):
                name = f"{file.relative_to(ROOT)}:{getattr(node, 'name', '')}"
                yield pytest.param(text, file, node.body[0].lineno - 1, id=name)


@pytest.mark.parametrize(("text", "file", "line"), list(docstrings_with_examples()))
def test_a_docstrings_examples_run(text, file, line, tmp_path, monkeypatch):
    test = doctest.DocTestParser().get_doctest(text, {}, file.stem, str(file), line)
    skip_without_libraries("".join(example.source for example in test.examples))
    # Classes look up their annotations in their module.
    module = ModuleType("example")
    module.cs, module.np, test.globs = cs, np, vars(module)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    if runner.run(test, out=report.append).failed:
        pytest.fail("".join(report), pytrace=False)
