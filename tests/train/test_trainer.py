"""What a run gives its training function, and what it records."""

import collections
import errno
import fcntl
import json
import os
import tempfile
import threading
import time

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import skate
from skate import train
from skate.air import session
from skate.train import Checkpoint, CheckpointConfig, DataConfig, Result, TrainingFailedError, UserCallback
from skate.train.collective import barrier, broadcast_from_rank_zero
from skate.train.torch import TorchTrainer
from support import is_gone, until
from train.training import column, contents, descend, gather, rank, report_files, trainer

pytestmark = pytest.mark.usefixtures("shared")


def test_each_rank_knows_its_place_and_is_in_the_process_group(fit):
    def loop(config):
        context, dist = train.get_context(), torch.distributed
        place = context.get_world_rank(), context.get_local_rank(), session.get_world_rank(), dist.get_rank()
        sizes = context.get_world_size(), context.get_local_world_size(), dist.get_world_size()
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_ADDR")
        assert int(os.environ["MASTER_PORT"]) > 0
        assert (dist.get_backend(), train.torch.get_device().type, context.get_node_rank()) == ("gloo", "cpu", 0)
        assert (context.get_experiment_name(), context.get_metadata(), config) == ("run", {"m": 1}, {"lr": 0.1})
        return gather((set(place), set(sizes), [os.environ[name] for name in names]))

    result = fit(loop, 3, train_loop_config={"lr": 0.1}, metadata={"m": 1})
    assert result.return_value == [({n}, {3}, [str(n), str(n), "3", "3", "0", "127.0.0.1"]) for n in range(3)]
    assert (result.metrics, result.checkpoint, result.error, result.config) == (None, None, None, {"lr": 0.1})


def test_one_worker_gets_its_model_as_it_is_and_every_batch(fit):
    def loop():
        model, loader = torch.nn.Linear(1, 1), torch.utils.data.DataLoader(range(4))
        return train.torch.prepare_model(model) is model, list(map(int, train.torch.prepare_data_loader(loader)))

    assert fit(loop, 1).return_value == (True, [0, 1, 2, 3])


def test_a_rank_has_as_many_threads_as_cpus(fit):
    assert fit(lambda: gather(torch.get_num_threads()), resources_per_worker={"CPU": 2}).return_value == [2, 2]


def test_on_one_node_nothing_listens_beyond_loopback(fit):
    def loop():
        train.torch.prepare_model(torch.nn.Linear(1, 1))
        return gather([each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"])

    assert {address for addresses in fit(loop).return_value for address in addresses} == {"127.0.0.1"}


def test_a_run_leaves_no_worker_or_reservation(fit):
    for pid in fit(lambda: gather(os.getpid())).return_value:
        until(lambda: is_gone(pid))  # noqa: B023
    until(lambda: skate.available_resources().get("CPU") == 4)


def test_metrics_are_the_last_report_with_or_without_a_checkpoint(fit, tmp_path):
    def loop():
        report_files({"loss": torch.tensor(2.0 + rank()), "eval": {"accuracy": np.float32(0.5)}}, {"a": "first"})
        train.report({"loss": 1.0 + rank(), "note": "end"})

    for result in (fit(loop), Result.from_path(tmp_path / "run")):
        assert result.metrics == {"loss": 1.0, "note": "end"}
        assert contents(result.checkpoint) == {"a": "first"}
        assert result.best_checkpoints == [(result.checkpoint, {"loss": 2.0, "eval": {"accuracy": 0.5}})]
        frame = result.metrics_dataframe
        assert (list(frame["loss"]), list(frame["training_iteration"])) == ([2, 1], [1, 2])
        assert frame["eval/accuracy"][0] == 0.5
    manifest = json.loads((tmp_path / "run" / "run.json").read_text())
    assert (manifest["format_version"], manifest["status"]) == (1, "finished")


def test_tensorboard_reads_the_metrics(fit):
    result = fit(lambda: [train.report({"loss": 1 / n, "a": {"b": n}, "text": "no"}) for n in (1, 2, 4)])
    events = EventAccumulator(result.path).Reload()
    assert sorted(events.Tags()["scalars"]) == ["a/b", "loss"]
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(1, 1), (2, 0.5), (3, 0.25)]


def test_progress_is_shown_unless_turned_off(fit, capsys):
    def loop():
        for epoch in range(3):
            train.report({"epoch": epoch, "loss": 0.123456})

    fit(loop, name="quiet")
    assert capsys.readouterr().err == ""
    fit(loop, verbose=None)
    shown = capsys.readouterr().err
    assert "training on 2 workers" in shown
    assert "report 3  epoch=2  loss=0.1235" in shown
    assert "finished, with results in" in shown


def test_a_terminal_shows_a_report_while_the_run_goes_on(fit, tmp_path, monkeypatch):
    def watch():
        seen = b""
        while b"loss=0.25" not in seen:
            seen += os.read(screen, 1000)
        (tmp_path / "seen").touch()

    def loop():
        train.report({"loss": 0.5})
        train.report({"loss": 0.25})
        until((tmp_path / "seen").exists)

    screen, terminal = os.openpty()
    threading.Thread(target=watch, daemon=True).start()
    with open(screen, "rb"), open(terminal, "w") as file, monkeypatch.context() as patch:
        patch.setattr("sys.stderr", file)
        patch.setenv("TERM", "xterm")
        assert fit(loop, verbose=1).error is None


def test_a_checkpoint_has_all_ranks_files_and_each_rank_gets_its_own_back(fit):
    def loop():
        report_files({}, {"model": "same", "state": f"of {rank()}", f"shards/{rank()}": "x"})
        own = contents(train.get_checkpoint())
        report_files({}, own | {"state": "same"})
        report_files({}, {"only": "2"}) if rank() == 2 else train.report({})
        return gather((own["state"], own["model"], own["shards/1"], contents(train.get_checkpoint())))

    result = fit(loop, 3)
    first, second, _ = (contents(checkpoint) for checkpoint, _ in result.best_checkpoints)
    common = {"model": "same"} | {f"shards/{n}": "x" for n in range(3)}
    assert first == common | {"state": "of 0", ".ranks/1/state": "of 1", ".ranks/2/state": "of 2"}
    assert second == common | {"state": "same"}
    assert result.return_value == [(f"of {n}", "same", "x", {"only": "2"}) for n in range(3)]


def test_scores_in_tensors_and_nested_mappings_keep_the_best_and_reach_everything(fit):
    def loop():
        for loss in (0.75, 0.25, 0.5, 1.0, 0.0):
            metrics = {"val": collections.defaultdict(float, loss=torch.tensor([loss])), "seen": np.array([loss])}
            report_files(metrics, {"loss": str(loss)})

    result = fit(loop, 1, checkpoint_config=CheckpointConfig(1, "val/loss", "min"), stop={"seen": 1})
    for each in (result, Result.from_path(result.path)):
        assert [contents(checkpoint)["loss"] for checkpoint, _ in each.best_checkpoints] == ["0.25", "1.0"]
        assert contents(each.get_best_checkpoint("val/loss", "min")) == {"loss": "0.25"}
        assert each.metrics_dataframe["val/loss"].tolist() == [0.75, 0.25, 0.5, 1.0]
    assert [event.value for event in EventAccumulator(result.path).Reload().Scalars("seen")] == [0.75, 0.25, 0.5, 1.0]


def test_a_score_that_cannot_be_ranked_raises_in_report_and_deletes_nothing(fit, caplog):
    def loop():
        for score in (0.5, "0.9", 0.1):
            report_files({"score": score}, {"score": str(score)})

    with pytest.raises(TrainingFailedError, match=r"(?s)in loop.*'score', but report\(\) gave '0.9'") as caught:
        fit(loop, checkpoint_config=CheckpointConfig(1, "score"), max_failures=1)
    assert [contents(each)["score"] for each, _ in caught.value.result.best_checkpoints] == ["0.5", "0.9"]
    assert "Restarting" not in caplog.text
    with pytest.raises(TrainingFailedError, match="stop names 'score'"):
        fit(lambda: train.report({"score": torch.ones(2)}), 1, name="other", stop={"score": 1})


@pytest.mark.parametrize(
    ("keeping", "kept"),
    [
        (CheckpointConfig(), [0, 1, 2, 3, 4]),
        (CheckpointConfig(2), [3, 4]),
        (CheckpointConfig(2, "score"), [1, 3, 4]),
        (CheckpointConfig(1, "score", "min"), [0, 4]),
    ],
)
def test_the_best_checkpoints_and_the_latest_are_kept(fit, tmp_path, keeping, kept):
    scores = [1, 9, float("nan"), 8, 2]
    result = fit(lambda: [report_files({"score": s}, {"s": str(s)}) for s in scores], checkpoint_config=keeping)
    assert sorted(path.name for path in tmp_path.glob("run/checkpoint*")) == [f"checkpoint_00000{n}" for n in kept]
    assert [contents(checkpoint)["s"] for checkpoint, _ in result.best_checkpoints] == [str(scores[n]) for n in kept]
    assert contents(result.get_best_checkpoint("score", "max"))["s"] == str(np.nanmax([scores[n] for n in kept]))[0]
    assert not list(tmp_path.glob("run/.incoming*"))


def test_a_checkpoint_of_the_same_name_is_replaced_whole(fit):
    result = fit(lambda: [report_files({"n": n}, {f"file {n}": ""}, "latest") for n in range(3)])
    assert (os.path.basename(result.checkpoint.path), contents(result.checkpoint)) == ("latest", {"file 2": ""})
    assert len(result.best_checkpoints) == 1


@pytest.mark.parametrize(
    ("loop", "complaint"),
    [
        (lambda: train.report(0.5), "metrics must be a dict"),
        (lambda: train.report({}, "/some/path"), "must be a Checkpoint"),
        (lambda: train.report({}, Checkpoint.from_directory("/no/such/folder")), "There is no folder"),
        (lambda: report_files({}, {}, "../outside"), "must be the name of a folder"),
        (lambda: report_files({}, {}, "run.json"), "could clash with the run's own files"),
        (lambda: report_files({}, {}, f"of {rank()}"), "different names"),
        (lambda: train.get_dataset_shard("train"), "has no dataset 'train'"),
    ],
)
def test_a_bad_call_is_explained(fit, loop, complaint):
    with pytest.raises(TrainingFailedError, match=complaint):
        fit(loop)


def test_a_run_can_begin_from_another_checkpoint(fit):
    first = fit(lambda: descend(2), name="first")
    result = fit(lambda: descend(4), resume_from_checkpoint=first.checkpoint)
    assert result.return_value == (fit(lambda: descend(4), name="whole").return_value[0], 2)


def test_changed_settings_under_one_name_are_refused_and_nothing_is_touched(fit, tmp_path):
    def loop(config):
        report_files({}, {"a": ""})

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    fit(loop, train_loop_config={"optimizer": {"lr": 0.1}})
    before = files()
    with pytest.raises(ValueError, match=r"optimizer/lr was 0.1 and is now 0.2.*another name"):
        fit(loop, train_loop_config={"optimizer": {"lr": 0.2}})
    with pytest.raises(ValueError, match="num_workers was 2 and is now 3"):
        fit(loop, 3, train_loop_config={"optimizer": {"lr": 0.1}})
    assert files() == before


@pytest.mark.parametrize(("name", "kept", "warnings"), [("loss", [1, 3], 1), ("Loss", [0, 1, 2, 3], 2)])
def test_a_score_may_come_late_beside_a_variant_of_its_name(fit, caplog, name, kept, warnings):
    def loop():
        for epoch in range(4):
            report_files({"epoch": epoch, "train/loss": 1} | ({name: epoch} if epoch % 2 else {}), {})

    result = fit(loop, 1, checkpoint_config=train.CheckpointConfig(1, "loss", "min"), stop={"loss": 9})
    assert [metrics["epoch"] for _, metrics in result.best_checkpoints] == kept
    assert caplog.text.count("checkpoint_score_attribute is 'loss', but") == warnings
    assert caplog.text.count("stop names 'loss', but so far report() gave only 'train/loss'") == 1


def test_a_finished_run_refuses_other_inputs_and_a_failed_one_takes_a_fix(fit, tmp_path):
    def run(rows, divisor):
        def loop():
            if not train.get_checkpoint():
                report_files({}, {})
            if not (tmp_path / "done").exists():
                train.report({"mean": sum(train.get_dataset_shard("d")) / divisor})

        return fit(loop, 1, datasets={"d": rows})

    with pytest.raises(TrainingFailedError, match="ZeroDivisionError"):
        run([1, 1], 0)
    assert run([1, 1], 2).metrics == {"mean": 1}
    (tmp_path / "done").touch()
    with pytest.raises(ValueError, match=r"has finished, with other inputs: the dataset 'd' has changed\. Give"):
        run([5, 5], 2)
    with pytest.raises(ValueError, match="the variable divisor was 2 and is now 4"):
        run([1, 1], 4)
    again = run(lambda: [1, 1], 2)
    assert (again.metrics, len(again.metrics_history)) == ({"mean": 1}, 2)


def test_a_stopped_ranks_temporary_directory_is_removed_but_not_what_it_meant_to_keep(fit, tmp_path):
    def loop():
        with tempfile.TemporaryDirectory() as folder:
            train.report({"n": 1, "folder": folder, "kept": tempfile.mkdtemp()})

    metrics = fit(loop, 1, stop={"n": 1}).metrics
    until(lambda: not os.path.exists(metrics["folder"]))
    os.rmdir(metrics["kept"])


def test_two_runs_cannot_share_a_folder(fit):
    class Intruder(UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            fit(lambda: None)

    with pytest.raises(RuntimeError, match="A run is going on in"):
        fit(lambda: train.report({}), callbacks=[Intruder()])


def test_storage_without_locks_can_be_used(fit, monkeypatch):
    def flock(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert contents(fit(lambda: report_files({}, {"a": "b"})).checkpoint) == {"a": "b"}


class Unloadable:
    def __reduce__(self):
        return int, ("only on a rank",)


@pytest.mark.parametrize("make", [threading.Lock, Unloadable])
def test_a_return_value_that_cannot_reach_the_driver_fails_only_when_it_is_read(fit, make):
    def loop():
        train.report({"done": True})
        return make()

    result = fit(loop, 1)
    assert (result.metrics, result.error) == ({"done": True}, None)
    with pytest.raises(RuntimeError, match="cannot reach the driver"):
        _ = result.return_value


def test_a_prepared_model_is_returned_as_the_model_inside(fit):
    returned = fit(lambda: {"model": train.torch.prepare_model(torch.nn.Linear(1, 1))}).return_value
    assert type(returned["model"]) is torch.nn.Linear


def test_the_older_restore_takes_its_options_from_the_run(fit, tmp_path):
    def loop(config):
        return descend(config["epochs"])

    assert not TorchTrainer.can_restore(tmp_path / "run")
    assert fit(loop, train_loop_config={"epochs": 4}, stop={"epoch": 1}).metrics["epoch"] == 1
    assert TorchTrainer.can_restore(tmp_path / "run")
    result = TorchTrainer.restore(tmp_path / "run", loop).fit()
    assert (result.return_value[1], column(result, "epoch"), result.metrics["workers"]) == (2, [0, 1, 2, 3], 2)


def test_a_callback_sees_every_ranks_metrics_and_the_stored_checkpoint(fit):
    seen = []

    class Recorder(UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            seen.append((run_context.get_run_config().name, metrics, checkpoint and contents(checkpoint)))

    fit(lambda: [train.report({"r": rank()}), report_files({}, {"a": "b"})], callbacks=[Recorder()])
    assert seen == [("run", [{"r": 0}, {"r": 1}], None), ("run", [{}, {}], {"a": "b"})]


def test_ranks_meet_and_share_values(fit, tmp_path):
    def loop():
        time.sleep(0.1 * rank())
        (tmp_path / f"arrived {rank()}").touch()
        barrier()
        return gather((len(list(tmp_path.glob("arrived*"))), broadcast_from_rank_zero({"from": rank()})))

    assert fit(loop, 3).return_value == [(3, {"from": 0})] * 3


def test_a_thread_of_the_training_function_can_report(fit):
    def loop():
        thread = threading.Thread(target=train.report, args=[{"from": "thread"}])
        thread.start()
        thread.join()

    assert fit(loop).metrics == {"from": "thread"}


def test_a_loader_with_processes_of_its_own_works(fit):
    def loop():
        loader = train.torch.prepare_data_loader(torch.utils.data.DataLoader(range(8), 2, num_workers=2))
        batches = [batch.tolist() for batch in loader]
        train.report({})
        return gather(batches)

    assert fit(loop).return_value == [[[0, 2], [4, 6]], [[1, 3], [5, 7]]]


class Stream:
    """Has the two methods by which a dataset is known."""

    def streaming_split(self, count, equal):
        return [f"part {n} of {count}, equal={equal}" for n in range(count)]

    def iterator(self):
        return "whole"


def test_datasets_are_divided_or_given_whole(fit):
    def loop():
        listed, array, frame, *others = map(train.get_dataset_shard, datasets)
        return gather([listed, array.tolist(), list(frame["x"]), *others])

    datasets = {"list": [0, 1, 2, 3, 4], "array": np.arange(4), "frame": pd.DataFrame({"x": range(5)})}
    datasets |= {"stream": Stream(), "made late": lambda: ["abc"], "valid": Stream()}
    config = DataConfig(["list", "array", "frame", "stream"])
    assert fit(loop, datasets=datasets, dataset_config=config).return_value == [
        [[0, 2, 4], [0, 2], [0, 2, 4], "part 0 of 2, equal=True", ["abc"], "whole"],
        [[0, 1, 3], [1, 3], [0, 1, 3], "part 1 of 2, equal=True", ["abc"], "whole"],
    ]


def test_workers_get_their_runtime_env(fit):
    assert fit(lambda: os.environ["STAGE"], worker_runtime_env={"env_vars": {"STAGE": "x"}}).return_value == "x"


def test_runs_without_a_name_never_meet(tmp_path):
    unnamed = trainer(tmp_path, lambda: report_files({}, {}), 1, name=None)
    assert unnamed.fit().path != unnamed.fit().path
