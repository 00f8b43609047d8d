"""Runs the examples of the manual, as a reader would."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
OPTIONAL = ("torch", "jax", "optax", "mpi4py", "lightning", "transformers", "accelerate", "flax")


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S))


def skip_without_libraries(code):
    for library in OPTIONAL:
        imported = re.search(rf"^(import|from) (confser\.interop\.)?{library}\b", code, re.M)
        if imported and not find_spec(library):
            pytest.skip(f"needs {library}")


def name_of(page):
    return str(page.relative_to(ROOT))


def run(script, folder):
    finished = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name_of)
def test_a_pages_examples_run_in_order(page, tmp_path, request):
    code = examples(page)
    if "s3://" in code:
        request.getfixturevalue("place")  # The environment then leads to the test server.
    skip_without_libraries(code)
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    run("example.py", tmp_path)


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=name_of)
def test_the_links_of_pages_outside_the_site_lead_somewhere(page):
    """`make docs` checks those within it."""
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        text = (ROOT / file if file else page).read_text(encoding="utf-8")
        headings = re.findall(r"^#+ (.*)", text, re.M)
        anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings]
        assert anchor in ["", *anchors], file


def test_the_demo_resumes_exactly_and_learns(tmp_path):
    printed = run(ROOT / "docs/examples/digits.py", tmp_path)
    resumed, unbroken = re.findall(r"SHA-256 +(\w+)", printed)
    assert resumed == unbroken
    assert float(re.search(r"accuracy +([\d.]+)%", printed)[1]) >= 96
    assert (tmp_path / re.search(r"checkpoint +(\S+)", printed)[1]).is_file()
