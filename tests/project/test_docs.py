"""Each `python` block in the docs runs as a script of its own."""

import re
import sys
from pathlib import Path

import pytest

from support import run_script

ROOT = Path(__file__).parents[2]


def blocks():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text(encoding="utf-8")
        for found in re.finditer(r"^ *```python\n(.*?)^ *```$", text, re.MULTILINE | re.DOTALL):
            line = text.count("\n", 0, found.start()) + 1
            marks = [pytest.mark.torch] if re.search(r"\b(torch|rl|rllib|sgd)\b", found[1]) else []
            yield pytest.param(found[1], id=f"{page.name}:{line}", marks=marks)


@pytest.mark.parametrize("source", list(blocks()))
def test_the_block_runs(tmp_path, source):
    is_ray_program = re.search(r"^ *(import|from) ray\b", source, re.MULTILINE) and "alias_ray" not in source
    command = (sys.executable, "-m", "skate", "run") if is_ray_program else (sys.executable,)
    result = run_script(tmp_path, source, command=command, check=False)
    assert result.returncode == 0, result.stderr
