"""The examples and the benchmark, as a user runs them. The benchmark's timings are not judged here."""

import re
import shutil

import pytest

from optional import downloaded
from support import output_of

needs_wrk = pytest.mark.skipif(not shutil.which("wrk"), reason="wrk is not installed")


def test_the_classifier_names_each_species():
    assert re.findall(r"is (\w+),", output_of("examples/serve_classifier.py")) == ["setosa", "versicolor", "virginica"]


@pytest.mark.torch
def test_the_torch_model_answers_in_batches_and_refuses_a_bad_image():
    output = output_of("examples/serve_batched.py")
    right, largest = map(int, re.search(r"(\d+) of 450 right, in batches of up to (\d+)", output).groups())
    assert right > 420 and largest > 1
    assert "Send a JSON list" in output


@pytest.mark.timeout(600)
@pytest.mark.torch
def test_the_language_model_answers():
    pytest.importorskip("transformers", "4.56")
    folder = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "Paris" in output_of("examples/serve_text_stream.py", folder)


@needs_wrk
def test_the_benchmark_compares_with_uvicorn(sandboxed):
    table = output_of("benchmarks/serve.py", "overhead", "--rounds=1", "--seconds=1")
    assert len(re.findall(r"at once: .*\| +[\d,.]+ \| +[\d,.]+ \| +[\d.]+x \|", table)) == 6
