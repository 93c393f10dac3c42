"""Trials in processes of their own."""

import csv
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import skate
from skate import air, train, tune
from skate.tune import _sweep
from skate.tune.schedulers import ASHAScheduler, HyperBandScheduler, PopulationBasedTraining
from support import is_gone, until

pytestmark = pytest.mark.usefixtures("shared_cluster")

GOAL = {"metric": "score", "mode": "max"}


def count(config):
    """Goes on from its checkpoint, and may die once at some step."""
    checkpoint = tune.get_checkpoint()
    total, first = checkpoint.to_dict().values() if checkpoint else (0, 0)
    for step in range(first, config.get("steps", 4)):
        if step == config.get("dies_at") and not os.path.exists("died"):
            Path("died").touch()
            config["death"]()
        total += config["x"]
        saved = tune.Checkpoint.from_dict({"total": total, "step": step + 1})
        tune.report({"score": total, "first": first}, checkpoint=None if (step + 1) % config.get("every", 1) else saved)


def column(result, name):
    return [row[name] for row in result.metrics_history]


def most_at_once(grid):
    spans = [(result.metrics["began"], result.metrics["ended"]) for result in grid]
    return max(sum(began <= moment < ended for began, ended in spans) for moment, _ in spans)


def meet(config):
    """Waits until `together` trials have begun."""
    began, folder = time.time(), Path(tune.get_context().get_trial_dir())
    (folder / "here").touch()
    until(lambda: len(list(folder.parent.glob("*/here"))) >= config["together"])
    time.sleep(0.05)
    held = skate.get_runtime_context().get_assigned_resources()
    return {"began": began, "ended": time.time(), "gpus": os.environ["CUDA_VISIBLE_DEVICES"], "held": held}


def test_every_way_to_report(fit):
    def generator(config):
        yield 1
        yield {"score": 2}

    ways = {
        "dict": lambda: tune.report({"score": np.float32(1), "deep": {"er": 2}}),
        "keywords": lambda: tune.report(score=1),
        "number": lambda: tune.report(1),
        "train": lambda: train.report({"score": 1}),
        "air": lambda: air.session.report({"score": 1}),
        "returned dict": lambda: {"score": 1},
        "returned number": lambda: 1,
        "done": lambda: [tune.report({"score": 1, "done": True}), tune.report({"score": 2})],
        "thread": lambda: (
            (thread := threading.Thread(target=tune.report, args=[{"score": 1}])).start() or thread.join()
        ),
        "exit": lambda: tune.report(score=1) or sys.exit(0),
    }
    grid = fit(lambda config: ways[config["way"]](), {"way": tune.grid_search(ways)})
    assert not grid.errors
    assert [result.metrics.get("score", result.metrics.get("_metric")) for result in grid] == [1] * len(ways)
    assert all(result.metrics["done"] and result.metrics["training_iteration"] == 1 for result in grid)
    assert len({result.metrics["pid"] for result in grid}) == len(ways)
    assert fit(generator)[0].metrics_dataframe[["_metric", "score"]].sum().tolist() == [1, 2]


def test_a_trial_has_its_context_folder_and_files(fit, folder):
    def trainable(config):
        context = tune.get_context()
        Path("artifact").write_text("kept")
        with tempfile.TemporaryDirectory() as checkpoint:
            Path(checkpoint, "weights").write_text("7")
            tune.report({"score": 1}, checkpoint=tune.Checkpoint.from_directory(checkpoint))
        names = context.get_trial_id(), context.get_trial_name(), context.get_trial_dir(), context.get_experiment_name()
        tune.report({"score": 2, "names": names, "cpus": context.get_trial_resources().required_resources["CPU"]})

    (result,) = fit(trainable, {"x": 1}, trial_name_creator=lambda trial: f"x is {trial.config['x']}")
    path = Path(result.path)
    assert result.metrics["names"] == (result.metrics["trial_id"], "x is 1", result.path, "experiment")
    assert result.metrics["cpus"] == 1
    added = "training_iteration done trial_id time_this_iter_s time_total_s timestamp date pid hostname node_ip config "
    added += "time_since_restore iterations_since_restore checkpoint_dir_name experiment_tag"
    assert set(result.metrics) == {"score", "names", "cpus", *added.split()}
    assert (path / "artifact").exists() and (path / "checkpoint_000000/weights").read_text() == "7"
    assert json.loads((path / "params.json").read_text()) == {"x": 1}
    assert [json.loads(line)["score"] for line in (path / "result.json").read_text().splitlines()] == [1, 2]
    header, *rows = (path / "progress.csv").read_text().splitlines()
    assert header.startswith("score,") and header.endswith(",names,cpus") and len(rows) == 2
    assert tune.Result.from_path(path).checkpoint == result.checkpoint
    assert sorted(each.name for each in folder.iterdir()) == [".lock", "experiment.db", path.name]


@pytest.mark.parametrize("reuse_actors", [False, True])
def test_a_trial_gets_a_clean_process_unless_they_are_reused(fit, reuse_actors):
    def dirty(config):
        os.environ["TIMES"] = os.environ.get("TIMES", "") + "x"
        return {"times": len(os.environ["TIMES"]), "here": os.getcwd(), "random": np.random.rand()}

    grid = fit(dirty, num_samples=4, max_concurrent_trials=1, reuse_actors=reuse_actors)
    assert [result.metrics["times"] for result in grid] == ([1, 2, 3, 4] if reuse_actors else [1] * 4)
    assert all(result.metrics["here"] == result.path for result in grid)
    assert len({result.metrics["random"] for result in grid}) == 4
    until(lambda: all(is_gone(result.metrics["pid"]) for result in grid))


class Counter(tune.Trainable):
    def setup(self, config, log=None):
        self.total, self.log = 0, log

    def step(self):
        self.total += self.config["x"]
        return {"score": self.total, "own_id": self.trial_id, "logdir": self.logdir}

    def save_checkpoint(self, folder):
        Path(folder, "total").write_text(str(self.total))

    def load_checkpoint(self, folder):
        self.total = int(Path(folder, "total").read_text())

    def reset_config(self, config):
        self.total = 0
        return config["x"] != 3

    def cleanup(self):
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{self.total} ")


def test_a_class_is_saved_reset_and_cleaned_up(fit, tmp_path):
    options = {"stop": {"training_iteration": 5}, "reuse_actors": True, "max_concurrent_trials": 1}
    keeping = tune.CheckpointConfig(num_to_keep=2, checkpoint_frequency=2)
    trainable = tune.with_parameters(Counter, log=tmp_path / "log")
    grid = fit(trainable, {"x": tune.grid_search([1, 2, 3])}, checkpoint_config=keeping, **options)
    assert (tmp_path / "log").read_text() == "0 15 "
    for x, result in enumerate(grid, 1):
        assert column(result, "score") == [x * step for step in range(1, 6)]
        assert (result.metrics["own_id"], result.metrics["logdir"]) == (result.metrics["trial_id"], result.path)
        assert [metrics["training_iteration"] for _, metrics in result.best_checkpoints] == [4, 5]
        assert len(list(Path(result.path).glob("checkpoint_*"))) == 2
    alone = Counter({"x": 1})
    alone.restore(grid[2].checkpoint)
    assert (alone.train()["score"], alone.iteration) == (16, 6)


def start_sleeper():
    return subprocess.Popen(["sleep", "600"]).pid


def leave_a_subprocess(config):
    tune.report({"child": start_sleeper() if config["x"] == 1 else None})


class LeavesASubprocess(tune.Trainable):
    def setup(self, config):
        self.own = start_sleeper()

    def step(self):
        return {"child": start_sleeper() if self.config["x"] == 1 else None, "own": self.own}

    def reset_config(self, config):
        return config["x"] != 4


@pytest.mark.parametrize("trainable", [leave_a_subprocess, LeavesASubprocess])
def test_a_stopped_trials_subprocesses_end_even_if_processes_are_reused(fit, trainable):
    class Check(tune.Callback):
        def on_trial_result(self, trials, result, **info):
            earlier = [trial.last_result.get(name) for trial in trials[:-1] for name in ("child", "own")]
            until(lambda: all(is_gone(pid) for pid in earlier if pid and pid != result.get("own")))

    options = {"reuse_actors": True, "max_concurrent_trials": 1, "stop": {"training_iteration": 1}}
    grid = fit(trainable, {"x": tune.grid_search([1, 2, 3, 4])}, callbacks=[Check()], **options)
    assert not grid.errors and len({result.metrics["pid"] for result in list(grid)[1:]}) == 1
    assert grid[1].metrics.get("own") == grid[2].metrics.get("own")


def test_an_error_in_a_stopped_functions_finally_block_is_logged(fit, caplog):
    def trainable(config):
        try:
            tune.report({"score": 1})
        finally:
            raise OSError("could not save the model")

    fit(trainable, stop={"training_iteration": 1})
    assert "could not save the model" in caplog.text


def test_parameters_and_refs_reach_every_trial(fit):
    def trainable(config, data, *, scale):
        return {"score": data.sum() * scale + skate.get(captured) + skate.get(config["ref"])}

    captured = skate.put(10)
    given = tune.with_resources(functools.partial(trainable, scale=2), {"cpu": 0.5})
    inner = tune.with_parameters(given, data=np.ones(100_000))

    @functools.wraps(inner)
    def wrapped(*args, **kwargs):
        assert tune.get_context().get_trial_resources().head_cpus == 0.5
        return inner(*args, **kwargs)

    grid = fit(wrapped, {"ref": skate.put(1)}, num_samples=2)
    assert [result.metrics["score"] for result in grid] == [200_011] * 2


@pytest.mark.parametrize(
    ("resources", "options", "together", "gpus"),
    [
        ({"cpu": 1}, {}, 2, {""}),
        ({"CPU": 2}, {}, 1, {""}),
        ({"gpu": 1}, {}, 2, {"0", "1"}),
        ({"gpu": 0.4}, {}, 4, {"0", "1"}),
        ({"GPU": 2}, {}, 1, {"0,1"}),
        ({"cpu": 0.1}, {"max_concurrent_trials": 3}, 3, {""}),
        ({"cpu": 0.1, "custom_resources": {"licence": 1}}, {}, 1, {""}),
        (lambda config: {"cpu": 2 / config["together"]}, {}, 4, {""}),
    ],
)
def test_as_many_trials_run_as_their_resources_allow(fit, resources, options, together, gpus):
    grid = fit(tune.with_resources(meet, resources), {"together": together}, num_samples=together + 1, **options)
    assert not grid.errors and most_at_once(grid) == together
    assert {result.metrics["gpus"] for result in grid} == gpus


@pytest.mark.parametrize("head", [{}, {"CPU": 1}])
def test_further_bundles_are_for_a_trials_own_tasks(fit, head):
    def trainable(config):
        return {"gpus": skate.get(skate.remote(num_gpus=0.5)(lambda: len(skate.get_gpu_ids())).remote())}

    request = tune.PlacementGroupFactory([head, {"CPU": 1, "GPU": 0.5}])
    assert [result.metrics["gpus"] for result in fit(tune.with_resources(trainable, request), num_samples=3)] == [1] * 3
    until(lambda: skate.available_resources().get("CPU") == 2)


def test_resources_that_can_never_fit_are_an_error(fit):
    for request in ({"gpu": 3}, tune.PlacementGroupFactory([{"CPU": 2}, {"CPU": 1}])):
        with pytest.raises(tune.TuneError, match=r"No trial can have.*with_resources"):
            fit(tune.with_resources(count, request), {"x": 1})
    grid = fit(tune.with_resources(count, lambda config: {"cpu": config["x"]}), {"x": tune.grid_search([3, 1])})
    assert [result.error is None for result in grid] == [False, True]


DEATHS = {
    "exception": (lambda: 1 / 0, "ZeroDivisionError"),
    "exit": (lambda: sys.exit(3), r"sys.exit\(3\)"),
    "kill": (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
}


@pytest.mark.parametrize(("death", "message"), DEATHS.values(), ids=list(DEATHS))
def test_a_crash_is_retried_as_told_and_stops_no_other_trial(fit, death, message):
    space = {"x": 1, "steps": 5, "every": 2, "dies_at": tune.grid_search([3, None]), "death": death}
    failed, other = fit(count, space)
    with pytest.raises(skate.exceptions.RayError, match=message):
        raise failed.error
    assert failed.metrics["score"] == 3 and Path(failed.path, "error.txt").exists() and other.metrics["score"] == 5
    retried, _ = fit(count, space, failure_config=tune.FailureConfig(max_failures=1))
    assert retried.error is None and not Path(retried.path, "error.txt").exists()
    assert column(retried, "score") == column(retried, "training_iteration") == [1, 2, 3, 4, 5]
    assert column(retried, "first") == [0, 0, 2, 2, 2]
    assert tune.Result.from_path(retried.path).metrics_history == retried.metrics_history


def test_failing_fast(fit, tmp_path):
    space = {"x": 1, "dies_at": 0, "death": lambda: 1 / 0}
    assert len(fit(count, space, num_samples=50, failure_config=tune.FailureConfig(fail_fast=True))) <= 3
    with pytest.raises(ZeroDivisionError):
        fit(count, space, failure_config=tune.FailureConfig(fail_fast="raise"))
    with pytest.raises(tune.TuneError, match="Trials did not complete"):
        tune.run(count, config=space, storage_path=tmp_path, verbose=0)
    assert tune.run(count, config=space, storage_path=tmp_path, verbose=0, raise_on_failed_trial=False).trials[0].error


def stuck(config):
    tune.report({"score": config["x"]})
    if config["x"]:
        threading.Event().wait()


def test_a_stuck_trial_is_stopped_at_its_timeout(fit, caplog):
    options = {"trial_timeout_s": 2, "failure_config": tune.FailureConfig(max_failures=3)}
    slow, quick = fit(stuck, {"x": tune.grid_search([1, 0])}, **options)
    assert isinstance(slow.error, TimeoutError) and "trial_timeout_s=2" in str(slow.error) and quick.error is None
    assert (slow.metrics["score"], slow.end_reason, quick.end_reason) == (1, "trial_timeout_s", "finished")
    until(lambda: is_gone(slow.metrics["pid"]))
    assert "nhandled" not in caplog.text


def test_stuck_trials_are_stopped_at_the_time_budget(fit):
    grid = fit(stuck, {"x": 1}, num_samples=-1, time_budget_s=1)
    assert [result.end_reason for result in grid] == ["time_budget_s"] * 2 and grid.num_terminated == 0
    until(lambda: skate.available_resources().get("CPU") == 2)


@pytest.mark.parametrize("reason", ["time_budget_s", "fail_fast"])
def test_a_trial_that_is_cut_short_says_so_and_goes_on_later(fit, folder, tmp_path, monkeypatch, capsys, reason):
    on_time, reported, logs_ended = _sweep.Sweep.on_time, tmp_path / "reported", []
    monkeypatch.setattr(_sweep, "_LAST_REPORT_S", 0)
    monkeypatch.setattr(_sweep.Sweep, "on_time", lambda sweep, now: on_time(sweep, now + 1000 * reported.exists()))

    class Log(tune.logger.LoggerCallback):
        def log_trial_end(self, trial, failed=False):
            logs_ended.append(trial.config["x"])

    def trainable(config):
        if config["x"]:
            return until(reported.exists) and 1 / 0
        if tune.get_checkpoint() is None:
            tune.report({"score": 1}, checkpoint=tune.Checkpoint.from_dict({}))
            reported.touch()
            threading.Event().wait()
        return {"score": 2}

    if reason == "fail_fast":
        options, space = {"failure_config": tune.FailureConfig(fail_fast=True)}, {"x": tune.grid_search([0, 1])}
    else:
        options, space = {"time_budget_s": 1000}, {"x": 0}
    grid = fit(trainable, space, callbacks=[Log()], verbose=2, **options, **GOAL)
    cut = grid.get_best_result()
    assert (cut.end_reason, cut.metrics["done"], cut.error, grid.num_terminated) == (reason, False, None, 0)
    assert logs_ended.count(0) == 1 and tune.ExperimentAnalysis(folder).trials[0].end_reason == reason
    log = capsys.readouterr().err
    assert f"1 pending ({reason}: 1)" in log and f"PENDING ({reason})" in log and "Best score: 1" in log
    reported.unlink()
    if reason == "time_budget_s":
        assert tune.Tuner.restore(folder, trainable).fit()[0].end_reason == reason
    finished = tune.Tuner.restore(folder, trainable, time_budget_s=9000).fit()[0]
    assert (finished.end_reason, column(finished, "score")) == ("finished", [1, 2])


def test_a_stopped_function_unwinds(fit):
    def trainable(config):
        try:
            while True:
                try:  # noqa: SIM105
                    tune.report({"score": config["x"]})
                except Exception:
                    pass
        finally:
            Path("unwound").touch()

    scheduler = ASHAScheduler(max_t=4)
    grid = fit(trainable, {"x": tune.grid_search([2, 1])}, scheduler=scheduler, max_concurrent_trials=1, **GOAL)
    assert [column(result, "done") for result in grid] == [[False, False, False, True], [True]]
    assert all(Path(result.path, "unwound").exists() for result in grid)


def test_functions_are_paused_and_copied(fit):
    space = {"x": tune.grid_search([1.0, 2.0, 3.0, 4.0]), "steps": 9}
    assert [r.metrics["score"] for r in fit(count, space, scheduler=HyperBandScheduler(max_t=9), **GOAL)] == [
        1,
        2,
        3,
        36,
    ]
    scheduler = PopulationBasedTraining(
        "training_iteration", perturbation_interval=3, custom_explore_fn=dict, synch=True
    )
    keeping = tune.CheckpointConfig(num_to_keep=1)
    grid = fit(count, space, scheduler=scheduler, stop={"training_iteration": 9}, checkpoint_config=keeping, **GOAL)
    assert [result.metrics["score"] for result in grid] == [36, 36, 27, 36]
    assert column(grid[0], "first") == [0, 0, 0, 3, 3, 3, 6, 6, 6]


def test_a_misspelt_metric_is_an_error_that_lists_the_metrics(fit, monkeypatch):
    for options in ({"metric": "scor"}, {"scheduler": ASHAScheduler(metric="scor", mode="max")}):
        with pytest.raises(ValueError, match=r"did not report 'scor'.*\['first', 'score', "):
            fit(count, {"x": 1}, **options)
    until(lambda: skate.available_resources().get("CPU") == 2)
    monkeypatch.setenv("TUNE_DISABLE_STRICT_METRIC_CHECKING", "1")
    assert fit(count, {"x": 1}, metric="scor").num_terminated == 1


@pytest.mark.parametrize("read", [open, np.loadtxt, lambda name: open(f"tests/{name}.new", "x")])  # noqa: SIM115
def test_a_path_relative_to_the_launch_folder_is_explained(fit, read):
    (result,) = fit(lambda config: read("pyproject.toml"))
    assert "a folder of its own" in str(result.error) and "RAY_CHDIR_TO_TRIAL_DIR=0" in str(result.error)


def test_trials_can_run_in_the_launch_folder(fit, monkeypatch):
    assert fit(lambda config: Path("nowhere").read_text())[0].error.cause.strerror == "No such file or directory"
    assert fit(lambda config: {"here": os.environ["TUNE_ORIG_WORKING_DIR"]})[0].metrics["here"] == os.getcwd()
    monkeypatch.setenv("RAY_CHDIR_TO_TRIAL_DIR", "0")
    assert fit(lambda config: {"here": os.getcwd()})[0].metrics["here"] == os.getcwd()


def test_output_goes_to_files(fit):
    (result,) = fit(lambda config: print("out") or print("err", file=sys.stderr), log_to_file=True)
    assert [Path(result.path, name).read_text() for name in ("stdout", "stderr")] == ["out\n", "err\n"]


def test_an_old_program_runs(tmp_path):
    seen = []

    class Log(tune.logger.Logger):
        def on_result(self, result):
            seen.append(result["loss"])

    def trainable(config, checkpoint_dir=None):
        first = int(Path(checkpoint_dir, "step").read_text()) + 1 if checkpoint_dir else 0
        for step in range(first, first + 3):
            with tune.checkpoint_dir(step) as folder:
                Path(folder, "step").write_text(str(step))
            tune.report(loss=abs(step - 1))

    tune.register_trainable("old", trainable)
    options = {"local_dir": tmp_path, "verbose": 0, "metric": "loss", "mode": "min"}
    analysis = tune.run(
        "old",
        keep_checkpoints_num=1,
        checkpoint_score_attr="min-loss",
        resources_per_trial={"cpu": 1, "gpu": 0},
        loggers=[*tune.logger.DEFAULT_LOGGERS, Log],
        queue_trials=True,
        **options,
    )
    assert sorted(path.name for path in Path(analysis.best_logdir).glob("check*")) == [
        f"checkpoint_00000{n}" for n in "12"
    ]
    assert seen == [1, 0, 1] and analysis.best_trial.trainable_name == "old"
    again = tune.run(trainable, restore=analysis.best_checkpoint.path, **options)
    assert again.best_dataframe["loss"].tolist() == [1, 2, 3]


def test_a_registered_environment_reaches_trials(fit):
    tune.register_env("double", lambda config: 2 * config)
    assert fit(lambda config: tune.registry.get_env_creator("double")(4))[0].metrics["_metric"] == 8


def test_text_stays_text_in_progress_csv(fit):
    (result,) = fit(lambda config: {"=name": config["text"], "loss": -1, "signed": "-2.5"}, {"text": "=1+1"})
    with open(Path(result.path, "progress.csv"), newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["'=name"], row["loss"], row["signed"], result.metrics["=name"]) == ("'=1+1", "-1", "-2.5", "=1+1")
