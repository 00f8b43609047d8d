"""The guide to changing models, on the real distilgpt2."""

import re

import pytest

from tests.test_docs import ROOT, examples, run


@pytest.mark.stress
def test_the_guide_holds_for_distilgpt2(tmp_path):
    real = 'pretrained = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")'
    code, count = re.subn(
        r"^pretrained = .*", real, examples(ROOT / "docs/guides/changing-models.md"), flags=re.M
    )
    assert count == 1
    (tmp_path / "guide.py").write_text(code)
    run("guide.py", tmp_path)
