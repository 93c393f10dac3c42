"""The examples and the benchmark, as a user runs them. The benchmark's timings are not judged here."""

import re

import pytest

from optional import downloaded
from support import output_of


def test_the_irises():
    output = output_of("examples/data_iris.py")
    assert re.search(r"num_rows=150.*'petal area': 0\.2799.*0\.37\n.*5\.72\n.*11\.30\n150 rows", output, re.DOTALL)


def test_words_add_up_across_files(tmp_path):
    (tmp_path / "a").write_text("Ice, ice; blade.")
    (tmp_path / "b").write_text("ICE blade\nrink")
    assert output_of("examples/data_word_count.py", tmp_path).split() == ["3", "ice", "2", "blade", "1", "rink"]


@pytest.mark.timeout(600)
@pytest.mark.torch
def test_the_model_tells_praise_from_blame():
    folder = downloaded("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    output = output_of("examples/data_inference.py", folder)
    assert re.findall(r"^[A-Z]{8}", output, re.MULTILINE) == ["POSITIVE", "NEGATIVE"] * 2 and "200 rows" in output


@pytest.mark.parametrize(("group", "lines"), [("speed", 3), ("scale", 6)])
def test_the_benchmark_runs_when_scaled_down(sandboxed, group, lines):
    table = output_of("benchmarks/data.py", group, "--rounds=1", "--rows=5000")
    assert len(re.findall(r"^\| (Map|Group by|Sort) ", table, re.MULTILINE)) == lines
