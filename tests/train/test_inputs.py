"""Which datasets and variables count as the same when a finished run's name is used again."""

import functools
import json
import threading
import time
from datetime import datetime, timezone

import numpy as np
import pandas as pd
import pytest
import torch

from skate.train._inputs import changed_inputs, describe_inputs, fingerprint
from support import run_script

PROGRAM = """
import logging
WIDTH, UNUSED, logger = {width}, {unused}, logging.getLogger("mine")

class Net:
    def __init__(self):
        self.width = WIDTH

def make(rate):
    def helper():
        return Net(), rate

    def loop(config, epochs={epochs}):
        logger.info(config.UNUSED, helper(), {code})

    return loop

loop = make({rate})
"""


def inputs(**changes):
    names = {"__name__": "program"}
    exec(PROGRAM.format(**{"width": 8, "unused": 0, "epochs": 3, "rate": 0.1, "code": 0} | changes), names)
    return describe_inputs(names["loop"], {}, {})


@pytest.mark.parametrize(
    ("change", "phrases"),
    [
        ({"width": 16}, ["the global variable WIDTH was 8 and is now 16"]),
        ({"rate": 0.2}, ["the variable rate of helper() was 0.1 and is now 0.2"]),
        ({"epochs": "'many'"}, ["the variable epochs has changed"]),
        ({"unused": 1}, []),
        ({"code": "UNUSED + 1"}, []),
    ],
)
def test_the_values_that_a_loop_reads_are_compared_and_its_code_is_not(change, phrases):
    assert changed_inputs(inputs(), inputs(**change)) == phrases


class Job:
    def __init__(self, rows):
        self._rows, self.itself = rows, self

    def loop(self):
        pass


@pytest.mark.parametrize(
    "make",
    [
        lambda n: list(range(n)),
        lambda n: np.eye(1, 500_000, n)[0],
        lambda n: torch.eye(9, dtype=torch.bfloat16) * n,
        lambda n: pd.DataFrame({"a": ["x"] * n + ["y"] * (9 - n)}),
        lambda n: torch.utils.data.TensorDataset(torch.full([3], n)),
        lambda n: functools.partial(max, n),
        lambda n: lambda: n,
        lambda n: eval(f"lambda x: x * {n}"),
        Job,
    ],
)
def test_values_are_compared_by_their_contents(make):
    assert fingerprint(make(2)) == fingerprint(make(2)) != fingerprint(make(3))


def test_a_methods_object_and_the_names_of_datasets_count_and_no_text_is_stored():
    old, new = describe_inputs(Job("secret").loop, {"a": []}, {}), describe_inputs(Job("other").loop, {"b": []}, {})
    phrases = ["the dataset 'a' is missing", "the dataset 'b' is new", "the loop's object has changed"]
    assert changed_inputs(old, new) == phrases
    assert "secret" not in json.dumps(old)


@pytest.mark.parametrize(
    "clock",
    [time.time, time.time_ns, time.monotonic, time.perf_counter, datetime.now, lambda: datetime.now(timezone.utc)],
)
def test_a_clock_reading_is_no_input(clock):
    for wrap in (lambda value: value, Job, lambda value: {"start": value}):
        assert fingerprint(wrap(clock())) == fingerprint(wrap(clock()))
    assert fingerprint({"start": clock(), "rate": 1}) != fingerprint({"start": clock(), "rate": 2})


def test_other_times_and_round_numbers_are_inputs():
    assert all(map(fingerprint, [time.time() - 10**7, datetime(2020, 1, 1), datetime.max, time.monotonic() // 1]))


def test_what_cannot_be_read_is_not_compared():
    locked, known = (describe_inputs(print, {"a": each}, {}) for each in (threading.Lock(), [1]))
    assert changed_inputs(locked, known) == []


def test_every_run_of_a_program_gets_the_same_fingerprints(tmp_path):
    (tmp_path / "rows.csv").write_text("id\n1\n2\n")
    program = """
        import skate
        from skate import data
        from skate.train import Checkpoint
        from skate.train._inputs import fingerprint

        skate.init(num_cpus=1)
        for n in (2, 3):
            lazy = data.read_csv("rows.csv").map(lambda row: row).limit(n)
            datasets = data.range(n), data.from_items([n]).map(lambda row: row), lazy, data.range(n).materialize()
            values = {*"abcdef", n}, skate.put([n]), Checkpoint.from_dict({"n": n})
            print(*map(fingerprint, datasets + values))
    """
    first, second = (run_script(tmp_path, program).stdout.split() for _ in range(2))
    assert first == second
    assert len(set(first) - {"None"}) == 14
