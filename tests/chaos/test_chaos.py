import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("flags", "environment"),
    [
        pytest.param("--seed=1", {}, id="memfd"),
        pytest.param("--seed=2", {"SKATE_ARENA": "file"}, id="file"),
        pytest.param("--seed=3 --nodes=3", {}, id="three nodes"),
        pytest.param("--seed=4 --nodes=3 --lose-nodes", {}, id="nodes lost"),
    ],
)
def test_random_graphs_give_right_answers_while_workers_are_killed(monkeypatch, flags, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, Path(__file__).with_name("run.py"), "--seconds=8", *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=110)
    assert result.returncode == 0, result.stdout + result.stderr
    counts = {name: int(count) for count, name in re.findall(r"(\d+) ([a-z ]+)", result.stdout.split("Passed:")[1])}
    assert counts["kills"] > 0
    assert counts["right answers"] > counts.get("expected errors", 0)
