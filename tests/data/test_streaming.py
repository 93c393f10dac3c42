"""Back-pressure, freeing, and stages that must share a small machine."""

import gc
import os
import signal
import time

import numpy as np
import pytest

import skate
from data.datasets import Identity, column, die_once, is_first, is_idle
from skate import data
from skate.data._execution import dispatch
from support import until


def ids(shard, **options):
    return [int(one) for batch in shard.iter_batches(**options) for one in batch["id"]]


def test_a_slow_reader_holds_the_work_back_and_leaving_frees_all(cluster, tmp_path):
    def note(batch):
        (tmp_path / str(batch["id"][0])).touch()
        return {"id": batch["id"], "padding": np.zeros((len(batch["id"]), 2**16))}

    ds = data.range(1000, override_num_blocks=1000).map_batches(note).map_batches(Identity, num_cpus=0.5)
    batches = iter(ds.iter_batches(batch_size=1))
    for read in range(1, 30):
        next(batches)
        assert len(os.listdir(tmp_path)) <= read + 20
    del batches
    until(lambda: gc.collect() >= 0 and is_idle())


def test_an_error_frees_all_even_while_its_traceback_is_kept(cluster):
    with pytest.raises(ZeroDivisionError) as _kept:
        data.range(10**6).map_batches(Identity, num_cpus=1).map_batches(lambda batch: 1 / 0).count()
    until(lambda: skate.available_resources().get("CPU") == 2)


def test_four_times_the_store_is_mapped_and_sorted(start):
    start(object_store_memory=(store := 2**26))
    rows = 4 * store // 1024

    def widen(batch):
        return {"key": batch["id"] * 7919 % rows, "padding": np.zeros((len(batch["id"]), 127))}

    ds = data.range(rows, override_num_blocks=64).map_batches(widen).sort("key")
    keys = np.concatenate([batch["key"] for batch in ds.iter_batches(batch_size=None)])
    np.testing.assert_array_equal(keys, np.arange(rows))


@pytest.mark.conformance
@pytest.mark.parametrize(
    "options", [{}, {"concurrency": 2}, {"num_cpus": 1, "concurrency": 2}, {"num_cpus": 2}], ids=str
)
def test_two_pools_share_two_cpus(cluster, options):
    ds = data.range(40).map_batches(Identity, **options).map(lambda row: row).map_batches(Identity, **options)
    assert column(ds) == list(range(40))


def test_an_actor_that_starts_too_late_for_work_hides_no_result(cluster, tmp_path, monkeypatch):
    class Late:
        def __init__(self):
            if not is_first(tmp_path / "started"):
                until((tmp_path / "called").exists)

        def __call__(self, batch):
            (tmp_path / "called").touch()
            time.sleep(0.3)
            return batch

    def wait_backwards(refs, wait=skate.wait, **options):
        """Of several refs that are ready, Ray may choose the same one each time."""
        return wait(refs[::-1], **options)

    monkeypatch.setattr(skate, "wait", wait_backwards)
    assert column(data.range(1).map_batches(Late, concurrency=2)) == [0]


def test_trials_that_hold_every_cpu_can_each_run_a_dataset(cluster, tmp_path):
    from skate import tune

    def trial(config):
        ds = data.range(config["rows"]).map_batches(Identity, num_cpus=1).sort("id", descending=True)
        return {"total": sum(ids(ds))}

    space, run = {"rows": tune.grid_search([10, 20, 30])}, tune.RunConfig(storage_path=tmp_path, verbose=0)
    grid = tune.Tuner(trial, param_space=space, run_config=run).fit()
    assert [result.metrics["total"] for result in grid] == [45, 190, 435]


@pytest.mark.conformance
@pytest.mark.parametrize(("share", "expected"), [(1, 1), (0.5, 2)])
def test_cpu_stages_feed_a_gpu_stage(start, share, expected):
    start(num_gpus=1)

    class Predict:
        def __call__(self, batch):
            seen = f"{os.environ['CUDA_VISIBLE_DEVICES']} {skate.get_runtime_context().get_assigned_resources()['GPU']}"
            return batch | {"gpu": [seen] * len(batch["id"])}

    ds = data.range(64).map(lambda row: row).map_batches(Predict, num_gpus=share, batch_size=4, concurrency=2)
    batches = iter(ds.iter_batches(batch_size=8))
    assert set(next(batches)["gpu"]) == {f"0 {float(share)}"}
    until(lambda: skate.available_resources().get("GPU", 0) == 1 - share * expected)
    assert np.concatenate([batch["id"] for batch in batches]).tolist() == list(range(8, 64))
    until(lambda: skate.available_resources().get("GPU") == 1)


@pytest.mark.conformance
@pytest.mark.parametrize("is_pool", [False, True])
def test_a_killed_worker_changes_nothing(cluster, tmp_path, is_pool):
    def pieces(batch):
        yield batch
        if 50 in batch["id"]:
            die_once(tmp_path / "died")

    fn = type("Pieces", (), {"__call__": lambda self, batch: pieces(batch)}) if is_pool else pieces
    ds = data.range(100).map_batches(fn).materialize()
    assert column(ds) == list(range(100)) and "retried" in ds.stats()


def test_a_task_that_always_crashes_is_named(cluster):
    with pytest.raises(skate.exceptions.WorkerCrashedError) as caught:
        data.range(1).map(lambda row: os._exit(1), max_retries=1).count()
    assert "Map(<lambda>)->Count failed 2 times" in str(caught.value.__cause__)


@pytest.mark.parametrize("speculative", [True, False])
def test_a_straggler_is_backed_up_only_on_request(cluster, tmp_path, speculative):
    def mapper(row):
        if row["id"] == 7 and is_first(tmp_path / "slow"):
            signal.pause() if speculative else time.sleep(1)
        yield row["id"] % 2, 1

    ds = data.range(8).map_reduce(mapper, lambda key, values: sum(values), speculative=speculative).materialize()
    assert sorted(tuple(row.values()) for row in ds.take_all()) == [(0, 4), (1, 4)]
    assert ("backed up" in ds.stats()) == speculative
    until(lambda: skate.available_resources().get("CPU") == 2)


@pytest.mark.torch
def test_torch_batches(cluster):
    import torch

    ds = data.range_tensor(5, shape=(2,))
    batches = list(ds.iter_torch_batches(batch_size=2, dtypes=torch.float16, drop_last=True))
    assert [batch["data"].tolist() for batch in batches] == [[[0, 0], [1, 1]], [[2, 2], [3, 3]]]
    assert batches[0]["data"].dtype == torch.float16
    assert next(iter(ds.iter_torch_batches(device="meta")))["data"].is_meta
    assert list(ds.iter_torch_batches(collate_fn=lambda batch: int(batch["data"].sum()))) == [20]
    with pytest.raises(TypeError, match=r"'item' cannot become a tensor.*collate_fn"):
        list(data.from_items(["a"]).iter_torch_batches())


@pytest.mark.conformance
def test_shards_get_each_row_once_an_epoch(cluster):
    read = skate.remote(lambda shard: [ids(shard), ids(shard)])
    shards = data.range(100).random_shuffle().streaming_split(2)
    (first, second), (third, fourth) = skate.get([read.remote(shard) for shard in shards])
    assert sorted(first + third) == sorted(second + fourth) == list(range(100)) and first != second


def test_no_shard_waits_for_another(cluster):
    shards = data.range(101).random_shuffle().streaming_split(3, equal=True)
    next(iter(shards[0].iter_rows()))
    for shard in shards[1:]:
        ids(shard)
    rows = list(map(ids, shards))
    assert list(map(len, rows)) == [33] * 3 and len({one for part in rows for one in part}) == 99


@pytest.mark.torch
def test_a_trainer_that_holds_every_cpu_reads_equal_shards(cluster, tmp_path):
    import torch

    from skate import train

    def loop():
        epochs = []
        for _ in range(2):
            own = [batch["id"] for batch in train.get_dataset_shard("train").iter_torch_batches(batch_size=7)]
            torch.distributed.all_gather_object(seen := [None, None], torch.cat(own).tolist())
            epochs.append(seen)
        return epochs

    result = train.torch.TorchTrainer(
        loop,
        datasets={"train": data.range(50).map_batches(Identity).random_shuffle()},
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(storage_path=tmp_path, verbose=0),
    ).fit()
    for first, second in result.return_value:
        assert len(first) == 25 and sorted(first + second) == list(range(50))


@pytest.mark.conformance
def test_files_shuffles_and_values_on_either_engine(cluster, tmp_path):
    rows = [{"id": at, "shop": f"{at % 3:02}", "tensor": np.full(2, at)} for at in range(30)]
    data.from_items(rows, override_num_blocks=3).write_parquet(tmp_path)
    ds = data.read_parquet(tmp_path)
    assert column(ds.groupby("shop").sum("id"), "sum(id)") == [135, 145, 155]
    assert ds.random_shuffle(seed=1).sort("id").take_batch(30)["tensor"].tolist() == [[at, at] for at in range(30)]
    assert ds.join(data.range(5)).count() == 5


def test_a_stage_that_fails_reads_the_error_of_a_task_that_ended_before_its_cancellation(cluster, monkeypatch):
    """The node would otherwise log that error as unhandled, under the one that is raised."""

    @skate.remote
    def fail():
        yield 1
        raise ValueError("second")

    read = []
    monkeypatch.setattr(skate, "cancel", lambda stream: None)
    monkeypatch.setattr(dispatch, "_ignore", read.append)
    dispatch._cancel([fail.remote()], 60)
    with pytest.raises(ValueError, match="second"):
        skate.get(read[0])
