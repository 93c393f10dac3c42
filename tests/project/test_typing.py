"""A user's type checker sees through `@skate.remote`."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

# Each comment is the start of what mypy must say about its line. It must say nothing about the others.
PROGRAM = """
    import skate

    @skate.remote
    def label(number: int) -> str:
        return str(number)

    @skate.remote(num_cpus=2)
    def scale(text: str, factor: float = 1.0) -> float:
        return len(text) * factor

    reveal_type(skate.get(label.remote(1)))  # note: Revealed type is "str"
    reveal_type(skate.get([label.remote(1)]))  # note: Revealed type is "list[str]"
    reveal_type(skate.get(scale.remote("a", factor=2)))  # note: Revealed type is "float"
    reveal_type(skate.get(label.remote(skate.put(1))))  # note: Revealed type is "str"
    reveal_type(skate.get(scale.remote(label.remote(1), 2)))  # note: Revealed type is "float"
    reveal_type(skate.get(skate.wait([label.remote(1)])[0]))  # note: Revealed type is "list[str]"
    label.remote("one")  # error
    label.remote()  # error

    async def main() -> None:
        reveal_type(await label.remote(1))  # note: Revealed type is "str"
"""


def test_mypy_knows_what_a_task_takes_and_returns(tmp_path):
    pytest.importorskip("mypy")
    source = textwrap.dedent(PROGRAM)
    (tmp_path / "program.py").write_text(source)
    config = Path(__file__).parents[2] / "pyproject.toml"  # it spares mypy from reading torch
    command = [sys.executable, "-m", "mypy", "--config-file", config, "program.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    said = {}
    for line in report.replace("builtins.", "").splitlines():
        if line.startswith("program.py:"):
            _, number, message = line.split(":", 2)
            said.setdefault(int(number), message.strip())
    expected = {number: line.split("# ")[1] for number, line in enumerate(source.splitlines(), 1) if "# " in line}
    assert {number: message[: len(expected.get(number, message))] for number, message in said.items()} == expected
