"""Every example runs as a user would run it, and gets the right answer."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

EXPECTED = {
    "actor_concurrency.py": r"One actor: 1 at.*Two actors: [12] at.*threads: [1-3] at.*async actor: [1-6] at",
    "batching.py": r"starts at 17,647 and takes 278 steps",
    "counters.py": r"North gate: 4\nSouth gate: 300\n",
    "forecast_fleet.py": r"3,003 series.*Fitted models +12\.\d+ .*\nNaive +15\.701 .*Skate on \d+ CPUs.*Plain loop",
    "parallel_tasks.py": r"63,951 primes below 800,000",
    "task_graph.py": r"\[2\.0, -1\.0, 0\.5\]",
    "tree_reduce.py": r"down to 16\n.*down to 4\n.*down to 1\n128,000 numbers, in order",
    "tune_digits.py": r"Trained for [12]?\d\d of 810 epochs\. Test accuracy: 9[4-9]\.",
    "tune_optuna.py": r"Cross-validated accuracy: 9[78]\.",
    "tune_pbt.py": r"reaches a loss of 0\.0[3-9].*Population-based training reaches 0\.0[01]",
    "wait_loop.py": r"(\w+ has arrived[^\n]*\n){6}Downloaded 124 MB",
    "word_count.py": r"\A *[\d,]+ the\n( *[\d,]+ \w+\n){9}\Z",
}


def run_example(name, *arguments, code=0):
    result = subprocess.run([sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True)
    assert result.returncode == code, result.stderr
    return result


@pytest.mark.parametrize("name", EXPECTED)
def test_the_example_gets_the_right_answer(name):
    if "import torch" in (EXAMPLES / name).read_text():
        pytest.importorskip("torch")
    output = run_example(name).stdout
    assert re.search(EXPECTED[name], output, re.DOTALL), output


def test_every_other_example_is_run_by_its_librarys_tests():
    tests = "".join(path.read_text() for path in Path(__file__).parents[1].glob("*/test_*.py"))
    assert not [path.name for path in EXAMPLES.glob("*.py") if path.stem not in tests]


def test_word_count_adds_up_across_files(tmp_path):
    (tmp_path / "a").write_text("Ice, ice; blade.")
    (tmp_path / "b").write_text("ICE blade rink")
    assert run_example("word_count.py", *tmp_path.iterdir()).stdout.split() == ["3", "ice", "2", "blade", "1", "rink"]


def test_the_fleet_scores_a_folder_of_m4_files(tmp_path):
    (tmp_path / "Quarterly-train.csv").write_text("Q1,10,20,30,40,20,30,40,50")
    (tmp_path / "Quarterly-test.csv").write_text("Q1,30,50")
    result = run_example("forecast_fleet.py", tmp_path)
    assert re.search(r"Seasonal naive +45\.000 +1\.500\nNaive +25\.000 +1\.000", result.stdout)
    assert "1/1" in result.stderr


def test_the_fleet_explains_a_bad_folder(tmp_path):
    errors = run_example("forecast_fleet.py", tmp_path, code=1).stderr
    assert "holds no NAME-train.csv" in errors
    assert "Traceback" not in errors
