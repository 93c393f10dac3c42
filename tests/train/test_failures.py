"""Ranks raise, die and fall out of step."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from skate import train
from skate.train import Result, TrainingFailedError, UserCallback, _storage
from skate.train.collective import barrier
from skate.train.torch import TorchConfig, prepare_model
from support import is_gone, until
from train.training import column, contents, descend, die, first_time, gather, rank, report_files

pytestmark = pytest.mark.usefixtures("shared")

BOTH_WAYS = pytest.mark.parametrize("config", [TorchConfig(), TorchConfig(shared_memory=False)], ids=["memory", "gloo"])


def take_steps(count, before=lambda step: None, net=None):
    model = prepare_model(net or torch.nn.Linear(2, 2))
    for step in range(count):
        before(step)
        model(torch.randn(3, 2)).sum().backward()


@BOTH_WAYS
def test_one_ranks_exception_stops_the_others_and_is_the_error(fit, tmp_path, config):
    def fail(step):
        if (rank(), step) == (1, 2):
            raise KeyError("the cause")

    def loop():
        report_files({"pids": gather(os.getpid())}, {"a": "kept"})
        take_steps(5, fail)

    with pytest.raises(TrainingFailedError, match=r"(?s)Rank 1 of 3 .*raised KeyError.*in fail.*the cause") as caught:
        fit(loop, 3, torch_config=config)
    assert list(caught.value.worker_failures) == [1]
    assert isinstance(caught.value.__cause__, KeyError)
    until(lambda: all(map(is_gone, caught.value.result.metrics["pids"])))
    stored = Result.from_path(tmp_path / "run")
    assert "the cause" in str(stored.error)
    assert contents(stored.checkpoint) == {"a": "kept"}


def test_the_cause_is_shown_even_if_a_peer_fails_before_it_is_raised(fit):
    def loop():
        if rank() == 0:
            return dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        time.sleep(1)
        raise KeyError("the cause")

    with pytest.raises(TrainingFailedError, match=r"Rank 1 of 2 .*raised KeyError"):
        fit(loop)


@BOTH_WAYS
def test_a_death_is_blamed_on_the_dead(fit, config):
    with pytest.raises(TrainingFailedError, match=r"Rank 2 of 3 .*was lost.*SIGKILL"):
        fit(lambda: take_steps(5, lambda step: (rank(), step) == (2, 2) and die()), 3, torch_config=config)


def test_a_dead_ranks_loader_processes_neither_hide_its_death_nor_outlive_the_run(fit):
    def loop():
        model = prepare_model(torch.nn.Linear(2, 2))
        for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(9, 2), num_workers=1)):
            if step == 0:
                train.report({"pids": gather([child.pid for child in multiprocessing.active_children()])})
            elif rank() == 1:
                die()
            model(batch).sum().backward()

    with pytest.raises(TrainingFailedError, match=r"Rank 1 of 2 .*was lost") as caught:
        fit(loop)
    (first,), (second,) = caught.value.result.metrics["pids"]
    until(lambda: is_gone(first) and is_gone(second))


def test_an_exit_is_a_failure_only_with_a_code(fit):
    assert fit(lambda: sys.exit(), name="quiet").error is None
    with pytest.raises(TrainingFailedError, match=r"sys.exit\(3\)"):
        fit(lambda: sys.exit(3))


@BOTH_WAYS
def test_a_rank_that_hangs_is_timed_out(fit, config):
    config = TorchConfig(timeout_s=3, shared_memory=config.shared_memory)
    with pytest.raises(TrainingFailedError, match="Timed out waiting"):
        fit(lambda: take_steps(2, lambda step: time.sleep(100 * step * rank())), torch_config=config)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("mishap", [die, lambda: 1 / 0], ids=["killed", "raises"])
def test_after_a_failure_the_run_matches_an_uninterrupted_one(fit, tmp_path, caplog, victim, mishap):
    def interrupt(epoch, step):
        if (rank(), epoch, step) == (victim, 2, 1) and first_time(tmp_path / "failed"):
            mishap()

    result = fit(lambda: descend(4, interrupt), max_failures=1)
    assert result.return_value == (fit(lambda: descend(4), name="whole").return_value[0], 2)
    assert column(result, "epoch") == [0, 1, 2, 3]
    assert f"Restarting from {tmp_path}/run/checkpoint_000001 (restart 1 of 1)" in caplog.text


def test_restarts_end_at_max_failures(fit):
    failures = []

    class Counter(UserCallback):
        def after_exception(self, run_context, worker_exceptions):
            failures.extend(worker_exceptions)

    with pytest.raises(TrainingFailedError, match="ZeroDivisionError"):
        fit(lambda: 1 / (rank() - 1), max_failures=2, callbacks=[Counter()])
    assert failures == [1, 1, 1]


def test_reports_after_the_last_checkpoint_are_not_counted_twice(fit, tmp_path):
    def loop():
        if not train.get_checkpoint():
            report_files({"n": 1}, {})
        is_first = not (tmp_path / "failed").exists()
        train.report({"n": -2 if is_first else 2})
        if is_first and rank() == 0:
            first_time(tmp_path / "failed")
            die()
        train.report({"n": 3})

    result = fit(loop, max_failures=1)
    assert column(result, "n") == column(Result.from_path(result.path), "n") == [1, 2, 3]
    assert [event.value for event in EventAccumulator(result.path).Reload().Scalars("n")] == [1, 2, 3]


def test_a_checkpoint_that_one_rank_never_finished_does_not_count(fit, tmp_path):
    def loop():
        if checkpoint := train.get_checkpoint():
            return contents(checkpoint), sorted(path.name for path in tmp_path.glob("run/checkpoint*"))
        report_files({}, {f"{rank()}": "whole"})
        if rank() == 1:
            copy = _storage.shutil.copy
            _storage.shutil.copy = lambda *paths: (copy(*paths), die())
        report_files({}, {f"{rank()}": "half", f"{rank()} too": "half"})

    assert fit(loop, max_failures=1).return_value == ({"0": "whole", "1": "whole"}, ["checkpoint_000000"])


def test_a_full_disk_loses_no_checkpoint(fit, tmp_path, monkeypatch):
    def refuse(self, name=""):
        raise OSError(28, "No space left on device")

    class Filler(UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            monkeypatch.setattr(_storage.Folder, "flush", refuse)

    def loop():
        return descend(3)

    with pytest.raises(OSError, match="No space left"):
        fit(loop, callbacks=[Filler()], checkpoint_config=train.CheckpointConfig(1))
    monkeypatch.undo()
    assert fit(loop).return_value[1] == 1


def extra_report():
    for _ in range(2 + (rank() == 1)):
        train.report({})


def missing_step():
    take_steps(4 - (rank() == 1))
    train.report({})


def extra_step_with_buffers():
    take_steps(3 + (rank() == 1), net=torch.nn.BatchNorm1d(2))


def leaves_early():
    take_steps(4 - (rank() == 1))
    dist.destroy_process_group()


def skips_to_a_collective():
    take_steps(4 - (rank() == 1))
    dist.barrier()


@pytest.mark.parametrize(
    ("loop", "shared_memory", "description"),
    [
        (extra_report, True, r"after 2 reports.\n  rank 1: waits in report\(\)\n  ranks 0, 2: has returned"),
        (lambda: barrier() if rank() == 1 else train.report({}), True, r"rank 1: waits in barrier\(\)"),
        (missing_step, True, r"rank 1: waits in report\(\), having begun 3 steps\n  ranks 0, 2: .* 4 steps"),
        (missing_step, False, r"rank 1: waits in report\(\), having begun 3 steps"),
        (extra_step_with_buffers, True, r"rank 1: waits in a gradient step .* 4 steps"),
        (leaves_early, False, r"rank 1: has returned .* 3 steps"),
        (skips_to_a_collective, True, r"rank 1: waits .* 3 steps"),
    ],
)
def test_the_rank_that_is_out_of_step_is_named_and_not_restarted(fit, caplog, loop, shared_memory, description):
    with pytest.raises(TrainingFailedError, match=rf"(?s)Rank 1 is out of step.*{description}"):
        fit(loop, 3, torch_config=TorchConfig(shared_memory=shared_memory), max_failures=1)
    assert "Restarting" not in caplog.text


def test_ranks_that_train_different_models_at_once_are_told(fit):
    def loop():
        models = [prepare_model(torch.nn.Linear(2, 2)) for _ in range(2)]
        models[rank()](torch.ones(2)).sum().backward()

    with pytest.raises(TrainingFailedError, match="gradients of different models"):
        fit(loop)


def test_a_slow_rank_is_not_out_of_step(fit):
    def loop():
        take_steps(2, lambda step: time.sleep(4 * step * rank()))
        train.report({"done": True})

    assert fit(loop).metrics == {"done": True}


DRIVER = """
import os, sys, time
import skate
from skate.train import RunConfig, ScalingConfig
from skate.train.torch import TorchTrainer
from train.training import descend

def interrupt(epoch, step):
    if (epoch, step) == (2, 1):
        print("pid", os.getpid())
        time.sleep(100)

def loop():
    return descend(4, interrupt)

skate.init(num_cpus=2)
run = RunConfig(name="run", storage_path=sys.argv[1])
try:
    TorchTrainer(loop, scaling_config=ScalingConfig(num_workers=2), run_config=run).fit()
except KeyboardInterrupt:
    print("interrupted")
    time.sleep(100)
"""


def loop():
    return descend(4)


@pytest.mark.parametrize("signal", [9, 2], ids=["killed", "interrupted"])
def test_a_stopped_drivers_run_resumes_under_its_name_and_says_so(fit, tmp_path, caplog, signal):
    environment = os.environ | {"PYTHONPATH": os.path.dirname(os.path.dirname(__file__)), "PYTHONUNBUFFERED": "1"}
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-c", DRIVER, tmp_path]
        driver = stack.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))
        stack.callback(driver.kill)
        ranks = [int(driver.stdout.readline().split()[-1]) for _ in range(2)]
        driver.send_signal(signal)
        assert driver.stdout.readline() == ("interrupted\n" if signal == 2 else "")
        until(lambda: all(map(is_gone, ranks)))
    result = fit(loop)
    assert f"Resuming the run in {tmp_path}/run from checkpoint_000001" in caplog.text
    assert result.return_value == (fit(loop, name="whole").return_value[0], 2)
    assert column(result, "epoch") == [0, 1, 2, 3]
    assert not list(tmp_path.glob("run/.incoming*"))
