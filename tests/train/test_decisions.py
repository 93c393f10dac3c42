"""The parts that decide, as orders of events."""

import collections
import dataclasses
import functools
import subprocess
import sys
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from skate.train import CheckpointConfig, DataConfig
from skate.train._lockstep import PATIENCE_S, REPORT, RETURNED, Lockstep, Progress, Pulse
from skate.train._metrics import ScoreError, parse_lines, plain, score, to_json
from skate.train._retention import check_rankable, settle_order, settle_stored_order, surplus
from skate.train._seats import Whereabouts, assign_seats
from skate.train._settings import describe, differences
from skate.train._shards import make_shards

LONG = 100 * PATIENCE_S
Record = dataclasses.make_dataclass("Record", ["weights"])


def linger(lockstep, rank, progress, *, in_collective=True, busy=False, spins=False):
    for now in (0, LONG / 2, LONG):
        lockstep.pulse(rank, Pulse(progress, in_collective, now * busy, spins), now)


def test_ranks_go_on_when_all_have_met_in_one_place():
    lockstep = Lockstep(3)
    for _ in range(2):
        assert [lockstep.park(rank, REPORT, Progress(), 0) for rank in (2, 0, 1)] == [False, False, True]
    assert lockstep.verdict(LONG) is None


@pytest.mark.parametrize(
    ("progress", "state", "is_stuck"),
    [
        (Progress(2, 2), {}, True),
        (Progress(2, 1, 1), {"busy": True, "in_collective": False, "spins": True}, True),
        (Progress(2, 2), {"busy": True}, False),
        (Progress(2, 2), {"in_collective": False}, False),
        (Progress(1, 1), {}, False),
        (Progress(1, 1), {"busy": True, "spins": True}, False),
    ],
    ids=["ahead and waiting", "ahead under NCCL", "computing", "asleep elsewhere", "slow link", "level under NCCL"],
)
def test_a_rank_is_stuck_only_if_it_waits_for_what_a_parked_rank_never_began(progress, state, is_stuck):
    lockstep = Lockstep(2)
    lockstep.park(0, REPORT, Progress(1, 1), 0)
    linger(lockstep, 1, progress, **state)
    assert bool(lockstep.verdict(LONG)) == is_stuck


def test_ranks_that_all_wait_in_the_same_step_are_only_slow():
    lockstep = Lockstep(2)
    for rank in range(2):
        linger(lockstep, rank, Progress(5, 0, 9))
    assert lockstep.verdict(LONG) is None


def test_a_mismatch_waits_a_moment_for_the_rest_so_that_the_minority_is_named():
    lockstep = Lockstep(3)
    lockstep.park(0, RETURNED, Progress(), 0)
    lockstep.park(2, REPORT, Progress(), 0)
    assert lockstep.verdict(0) is None
    assert lockstep.verdict(LONG) is not None
    lockstep.park(1, REPORT, Progress(), 0)
    assert lockstep.verdict(0)[0] == 0


def test_the_home_node_has_the_first_ranks_and_gpus_are_numbered_within_a_node():
    places = [("far", ("10",)), ("home", ("3",)), ("far", ("2",))]
    seats = assign_seats([Whereabouts(node, "", 0, gpus) for node, gpus in places], "home")
    assert [(seat.world_rank, seat.local_rank, seat.node_rank) for seat in seats] == [(2, 1, 1), (0, 0, 0), (1, 0, 1)]
    assert [seat.variables()["CUDA_VISIBLE_DEVICES"] for seat in seats] == ["2,10", "3", "2,10"]
    assert [(seat.gpu_indices, seat.any_gpu_is_shared) for seat in seats] == [([1], False), ([0], False), ([0], False)]


@given(st.lists(st.integers(0, 9), min_size=1), st.integers(1, 4))
def test_pruning_as_it_goes_keeps_the_best_and_the_latest(scores, count):
    kept = []
    for position, value in enumerate(scores):
        kept.append({"score": value, "position": position})
        for unwanted in reversed(surplus(kept, CheckpointConfig(count, "score"))):
            del kept[unwanted]
    assert len(kept) <= count + 1
    assert kept[-1]["position"] == len(scores) - 1
    assert sorted(each["score"] for each in kept)[-count:] == sorted(scores)[-count:]


@pytest.mark.parametrize(
    "value",
    [
        torch.tensor([[0.5]], requires_grad=True),
        np.array([0.5]),
        np.float16(0.5),
        np.longdouble(0.5),
        pd.Series([0.5]),
        Decimal("0.5"),
        Fraction(1, 2),
        [0.5],
    ],
    ids=lambda value: type(value).__name__,
)
def test_one_number_is_a_score_in_any_wrapping_and_after_being_stored(value):
    metrics = plain({"val": collections.OrderedDict(loss=value)})
    check_rankable(metrics, CheckpointConfig(1, "val/loss"))
    assert score(metrics, "val/loss") == score(parse_lines(to_json(metrics).encode())[0], "val/loss") == 0.5


@pytest.mark.parametrize(
    ("metrics", "complaint"),
    [
        ({"loss": "0.5"}, "gave '0.5' for it. Report one number"),
        ({"loss": np.zeros(2)}, "Report one number"),
        ({"loss": 1j}, "Report one number"),
        ({"loss": {"val": 0.5}}, "such as 'loss/val'"),
    ],
)
def test_a_score_that_cannot_be_ranked_is_refused_and_never_pruned(metrics, complaint):
    keeping = CheckpointConfig(1, "loss", "min")
    with pytest.raises(ScoreError, match=complaint):
        check_rankable(metrics, keeping)
    assert surplus([metrics] * 3, keeping) == []


def test_checkpoints_without_the_score_are_pruned_only_once_another_has_it():
    keeping, unscored = CheckpointConfig(1, "val_loss", "min"), [{"loss": 1}, {"val_loss": None}, {}]
    for metrics in unscored:
        check_rankable(metrics, keeping)
    assert surplus(unscored, keeping) == []
    assert surplus([*unscored, {"val_loss": 2}, {"val_loss": "1"}, {"val_loss": float("nan")}, {}], keeping) == [
        0,
        1,
        2,
        5,
    ]


@pytest.mark.parametrize("name", ["loss", "val/loss", "valLoss", "test_RMSE", "top5_error", "mlogloss", "perplexity"])
def test_the_order_of_a_loss_comes_from_the_sweep_or_is_asked_for(name):
    assert settle_order(CheckpointConfig(1, name), {name: "min"}).checkpoint_score_order == "min"
    assert settle_order(CheckpointConfig(1, name, "max"), {name: "min"}).checkpoint_score_order == "max"
    assert settle_order(CheckpointConfig(None, name)).num_to_keep is None
    with pytest.raises(ValueError, match='Pass checkpoint_score_order="min"'):
        settle_order(CheckpointConfig(1, name), {"accuracy": "max"})
    assert settle_stored_order(CheckpointConfig(1, name, "max"), {name: "min"}) == CheckpointConfig(1, name, "min")
    assert settle_stored_order(CheckpointConfig(1, name, "max")).num_to_keep is None


@pytest.mark.parametrize("name", [None, "accuracy", "neg_mean_squared_error", "glossary_hits", "answer_rate"])
def test_any_other_score_is_best_at_its_highest(name):
    assert settle_order(CheckpointConfig(1, name), {"loss": "min"}).checkpoint_score_order == "max"


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (tuple, list),
        (np.array, list),
        (torch.tensor, torch.Tensor.tolist),
        (lambda rows: pd.DataFrame({"x": rows}, index=rows[::-1]), lambda frame: list(frame["x"])),
        (lambda rows: pa.table({"x": rows}), lambda table: table["x"].to_pylist()),
    ],
)
def test_training_shards_are_equal_and_lose_no_row_and_evaluation_shards_repeat_none(make, read):
    shards = make_shards(dict.fromkeys(["train", "val_set"], make(list(range(7)))), DataConfig(), 3)
    assert [read(own["train"]) for own in shards] == [[0, 3, 6], [0, 1, 4], [1, 2, 5]]
    assert [read(own["val_set"]) for own in shards] == [[0, 3, 6], [1, 4], [2, 5]]


def test_settings_are_described_alike_by_every_process():
    program = """if True:
        import argparse, dataclasses, numpy, pathlib
        from skate.train._settings import describe
        class Plain:
            def __init__(self):
                self.names, self.hook = set("abcdefgh"), lambda: 0
        records = [dataclasses.make_dataclass("Record", ["names"])(Plain().names), argparse.Namespace(**vars(Plain()))]
        print(describe([Plain(), *records, object(), pathlib.Path("a"), {1: print}, numpy.random.default_rng(0)]))
    """
    assert len({subprocess.check_output([sys.executable, "-c", program]) for _ in range(3)}) == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (1, 1.5),
        (1, True),
        ("x" * 1000, "x" * 1000 + "y"),
        (list(range(1000)), [*range(999), 0]),
        (np.zeros(5000), np.eye(1, 5000, 2500)[0]),
        (np.zeros(500_000), np.eye(1, 500_000, 250_001)[0]),
        (torch.zeros(9, 9, dtype=torch.bfloat16).T, torch.eye(9, dtype=torch.bfloat16, requires_grad=True)),
        (pd.DataFrame({"a": ["x"] * 99}), pd.DataFrame({"a": [*"x" * 49, "y", *"x" * 49]})),
        (functools.partial(max, 1), functools.partial(max, 2)),
        ({"a": {"b": 1}}, {"a": {}}),
        (Record(np.zeros(5000)), Record(np.eye(1, 5000, 2500)[0])),
    ],
)
def test_a_changed_setting_is_noticed(old, new):
    assert not differences({"it": describe(old)}, {"it": describe(old)})
    assert differences({"it": describe(old)}, {"it": describe(new)})
