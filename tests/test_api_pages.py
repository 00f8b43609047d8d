"""The API pages leave out a name with no docstring, and only warn of a wrong one. Here both fail."""

import re

import griffe
import pytest

from tests.test_docs import ROOT

PAGES = sorted(ROOT.glob("docs/api/*.md"))


@pytest.fixture(scope="module")
def package():
    extensions = griffe.load_extensions(str(ROOT / "docs/.site/griffe_confser.py"))
    return griffe.load("confser", search_paths=[ROOT], extensions=extensions, docstring_parser="google")


def listed(owner, kind):
    sections = owner.docstring.parsed if owner.docstring else ()
    return {entry.name.lstrip("*") for each in sections if each.kind == kind for entry in each.value}


def faults_of(member):
    """A field may be described by its class, and a member that overrides another by a base class."""
    owners = [member.parent, *member.parent.mro()] if member.parent.is_class else []
    if not member.docstring and not any(
        member.name in listed(owner, "parameters") | listed(owner, "attributes")
        or (member.name in owner.members and owner[member.name].docstring)
        for owner in owners
    ):
        yield f"{member.path} has no docstring"
    if arguments := listed(member, "parameters"):
        for name in {each.name for each in member.parameters} - {"self", "cls"} - arguments:
            yield f"{member.path} lacks {name} under Args"
    if member.is_class:
        for each in member.members.values():
            if not each.name.startswith("_"):
                yield from faults_of(each)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_public_name_has_a_docstring_that_fits_it(page, package, caplog):
    (path,) = re.findall(r"^::: confser\.(.*)", page.read_text(encoding="utf-8"), re.M)
    public = [each for each in package[path].members.values() if each.is_public and not each.is_module]
    assert public
    faults = [fault for each in public for fault in faults_of(each.final_target if each.is_alias else each)]
    assert not faults + caplog.messages, "\n".join(faults + caplog.messages)
