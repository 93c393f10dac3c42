"""What is public stays. To add to it, run `python tests/project/public.py > tests/project/public.txt`."""

from pathlib import Path

import pytest

from support import output_of


@pytest.mark.torch
def test_the_public_interface_is_the_recorded_one():
    recorded = set(Path(__file__).with_suffix(".txt").with_stem("public").read_text().splitlines())
    present = set(output_of("tests/project/public.py").splitlines())
    assert not recorded - present, "programs may use these"
    assert not present - recorded, "record these only if they are to stay for good"
