import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("seed", "environment"), [(1, {}), (2, {"SKATE_ARENA": "file"})], ids=["memfd", "file"])
def test_random_graphs_give_right_answers_while_workers_are_killed(monkeypatch, seed, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, Path(__file__).with_name("run.py"), "--seconds=8", f"--seed={seed}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=110)
    assert result.returncode == 0, result.stdout + result.stderr
    counts = {name: int(count) for count, name in re.findall(r"(\d+) ([a-z ]+)", result.stdout.split("Passed:")[1])}
    assert counts["kills"] > 0
    assert counts["right answers"] > counts.get("expected errors", 0)
