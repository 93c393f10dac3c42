"""Options, checkpoints and stored runs, with no cluster."""

import gc
import json
import os
import pickle

import pytest

from skate import train
from skate.train import Checkpoint, CheckpointConfig, DataConfig, FailureConfig, Result, RunConfig, ScalingConfig
from skate.train._manifest import Entry, Manifest
from skate.train._storage import Folder
from skate.train.torch import TorchConfig, TorchTrainer
from train.training import column, contents


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: ScalingConfig(num_workers=0), "num_workers must be at least 1"),
        (lambda: ScalingConfig(num_workers=(3, 2)), "must be at least 3"),
        (lambda: ScalingConfig(num_workers=1.5), "whole number"),
        (lambda: ScalingConfig(resources_per_worker={"GPU": 1}), "Set use_gpu=True"),
        (lambda: ScalingConfig(resources_per_worker={"cpu": 1}), "Write 'CPU'"),
        (lambda: ScalingConfig(placement_strategy="pack"), "must be one of 'PACK'"),
        (lambda: ScalingConfig(use_tpu=True), "does not support TPUs"),
        (lambda: TorchTrainer(lambda: (yield {})), "cannot yield or be async"),
        (lambda: RunConfig(name="../up"), "name of a folder"),
        (lambda: RunConfig(storage_path="a", local_dir="b"), "only one"),
        (lambda: RunConfig(failure_config=3), "must be a FailureConfig"),
        (lambda: CheckpointConfig(num_to_keep=0), "at least 1"),
        (lambda: FailureConfig(max_failures=2, fail_fast=True), "must be 0"),
        (lambda: TorchConfig(timeout_s=0), "above 0"),
        (lambda: TorchTrainer(lambda a, b: None), "no argument or one"),
        (lambda: TorchTrainer(bool(1)), "must be a function"),
        (lambda: TorchTrainer(lambda: None, scaling_config={"num_workers": 2}), "must be a ScalingConfig"),
        (lambda: TorchTrainer(lambda: None, datasets={"train": "data.csv"}), "Cannot divide the dataset 'train'"),
        (lambda: TorchTrainer(lambda: None, dataset_config=DataConfig(["valid"])), r"names \['valid'\]"),
        (lambda: TorchTrainer(lambda: None, run_config=RunConfig(log_to_file=True)).fit(), "not support log_to_file"),
        (
            lambda: TorchTrainer(
                lambda: None, run_config=RunConfig(checkpoint_config=CheckpointConfig(1, "loss"))
            ).fit(),
            "looks like a loss",
        ),
        (lambda: TorchTrainer(lambda: None).as_trainable()({"lr": 1}), 'under "train_loop_config"'),
    ],
)
def test_a_bad_option_is_explained(make, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        make()


def test_a_worker_holds_a_cpu_or_else_a_gpu():
    assert ScalingConfig(num_workers=2).total_resources == {"CPU": 2}
    assert ScalingConfig(num_workers=(1, 3), use_gpu=True).total_resources == {"GPU": 3}


def test_a_training_function_can_simply_be_called():
    assert (train.get_context().get_world_size(), train.get_checkpoint()) == (1, None)
    with pytest.warns(UserWarning, match="records nothing"):
        train.report({})


def test_a_checkpoint_is_copied_with_its_metadata(tmp_path):
    (tmp_path / "a").mkdir()
    checkpoint = Checkpoint.from_directory(tmp_path / "a")
    checkpoint.set_metadata({"x": 1})
    checkpoint.update_metadata({"y": 2})
    assert Checkpoint(checkpoint.to_directory(tmp_path / "b")).get_metadata() == {"x": 1, "y": 2}
    with pytest.raises(ValueError, match="not made by from_dict"):
        checkpoint.to_dict()
    with pytest.raises(TypeError, match="Use as_directory"):
        os.fspath(checkpoint)
    with pytest.raises(FileNotFoundError, match="There is no checkpoint"):
        Checkpoint(tmp_path / "missing").to_directory()


def test_a_checkpoint_from_a_dict_travels_and_cleans_up():
    checkpoint = Checkpoint.from_dict({"step": 3})
    path, pickled = checkpoint.path, pickle.dumps(checkpoint)
    del checkpoint
    gc.collect()
    assert not os.path.exists(path)
    assert pickle.loads(pickled).to_dict() == {"step": 3}


@pytest.fixture
def stored(tmp_path):
    folder = Folder.at(tmp_path / "run")
    (folder / "checkpoint_000000").make().write("a", b"kept")
    Manifest({}, {}, checkpoints=[Entry("checkpoint_000000", {"n": 1}, 1)]).write(folder)
    folder.write("result.json", b'{"n": 1}\n{"n": 2}\n')
    return tmp_path / "run"


@pytest.mark.parametrize(
    "save",
    [lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), lambda text: text.strip().encode()],
    ids=["on Windows", "without a last newline"],
)
def test_a_run_is_read_however_its_files_were_saved_and_wherever_it_was_moved(stored, save):
    for name in ("run.json", "result.json"):
        (stored / name).write_bytes(save((stored / name).read_text()))
    result = Result.from_path(stored.rename(stored.with_name("moved")))
    assert (result.metrics, column(result, "n"), contents(result.checkpoint)) == ({"n": 2}, [1, 2], {"a": "kept"})


def test_only_the_last_line_of_the_history_may_be_cut_short(stored):
    (stored / "result.json").write_text('{"n": 1}\n{"n"')
    assert column(Result.from_path(stored), "n") == [1]
    (stored / "result.json").write_text('{"n": 1}\n{"n"\n{"n": 3}\n')
    with pytest.raises(ValueError, match=r"result\.json is damaged.*Line 2"):
        Result.from_path(stored)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda text: text[:20], "is not the manifest"),
        (lambda text: "[]", "is not the manifest"),
        (lambda text: json.dumps(json.loads(text) | {"discarded": [".."]}), "is not the manifest"),
        (lambda text: json.dumps(json.loads(text) | {"format_version": 2}), "format version 2.*Upgrade"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_stops_the_run_and_loses_nothing(stored, fit, change, complaint):
    (stored / "run.json").write_text(change((stored / "run.json").read_text()))
    with pytest.raises((ValueError, RuntimeError), match=complaint):
        fit(lambda: None)
    assert (stored / "checkpoint_000000" / "a").exists()


def test_a_folder_with_other_results_is_left_alone(stored, fit):
    (stored / "run.json").unlink()
    with pytest.raises(ValueError, match="not a Skate trainer's"):
        fit(lambda: None)
