import re
import shlex
from pathlib import Path

import pytest

GUIDE = Path(__file__).parents[2] / "docs" / "reference" / "cli.md"


def test_the_commands_in_the_guide_run(confser):
    pytest.importorskip("matplotlib")
    text = GUIDE.read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})
    Path("typed.yaml").write_text(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])
    lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "").splitlines()
    assert len(lines) > 10
    for line in lines:
        outcome = confser("", *shlex.split(re.split(r" > | \|\| ", line)[0], comments=True)[1:])
        assert outcome.status == (1 if "||" in line else 0), (line, outcome.err)
