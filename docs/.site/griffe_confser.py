"""Tells griffe, which reads the source for the API reference, what it cannot see without running it."""

import griffe

_DATACLASS = griffe.Decorator(griffe.ExprName("dataclasses.dataclass"), lineno=None, endlineno=None)


class Confser(griffe.Extension):
    def on_package(self, *, pkg, loader, **_):
        # Users have it as `cs.open`. It is not in `__all__`, since it would hide the built-in.
        pkg["checkpoint.open"].public = True
        for module in _within(pkg):
            loader.expand_exports(module)  # griffe stops at a package that has no `__all__`.
            module.docstring = None  # It is written for those who work on the module.
            for cls in _own(module.classes):
                if any(base.path == pkg["serial.Config"].canonical_path for base in cls.mro()):
                    cls.decorators.append(_DATACLASS)  # Its fields are then its arguments.


def _own(members):
    return [member for member in members.values() if not member.is_alias]


def _within(module):
    yield module
    for child in _own(module.modules):
        yield from _within(child)
