"""Stoppers, callbacks, and reading results. No process is started."""

import math
import pickle
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from skate import tune
from skate.tune import stopper
from skate.tune.logger import LoggerCallback, pretty_print

pytestmark = pytest.mark.usefixtures("in_process")

CURVES = {"late": [5, 4, 1], "early": [9, 0, 3], "steady": [2, 2, 2], "nan": [0.5, 0.5, math.nan], "inf": [-math.inf]}


def follow(config):
    for value in CURVES[config["curve"]]:
        tune.report({"loss": value, "deep": {"gain": -value}}, checkpoint=tune.Checkpoint.from_dict({"loss": value}))


def forever(config):
    while True:
        tune.report({"flat": 1, "deep": {"x": config.get("x", 0)}})


@pytest.fixture(params=["as returned", "read from the folder", "pickled"])
def grid(request, fit, folder):
    grid = fit(follow, {"curve": tune.grid_search(CURVES), "inner": {"rate": 1}}, metric="loss", mode="min")
    if request.param == "pickled":
        return pickle.loads(pickle.dumps(grid))
    return grid if request.param == "as returned" else tune.ResultGrid(tune.ExperimentAnalysis(folder))


def test_the_best_result_is_never_nan(grid):
    def best(*args, **options):
        return grid.get_best_result(*args, **options).config["curve"]

    assert [best(scope=scope) for scope in ("last", "all", "avg", "last-5-avg")] == [
        "late",
        "early",
        "steady",
        "steady",
    ]
    assert (best("loss", "max"), best("deep/gain", "max"), best(filter_nan_and_inf=False)) == ("early", "late", "inf")
    with pytest.raises(RuntimeError, match=r"No trial reported 'los'.*\['deep/gain', 'loss', "):
        best("los")


def test_a_grid_has_results_checkpoints_and_frames(grid, folder):
    assert (len(grid), grid.num_terminated, grid.num_errors, grid.experiment_path) == (5, 5, 0, str(folder))
    early = grid[1]
    assert early.metrics["done"] and early.metrics["config"] == early.config == {"curve": "early", "inner": {"rate": 1}}
    assert (early.checkpoint.to_dict(), early.get_best_checkpoint("loss", "min").to_dict()) == (
        {"loss": 3},
        {"loss": 0},
    )
    assert early.metrics_dataframe["deep/gain"].tolist() == [-9, 0, -3]
    assert grid.get_dataframe()["loss"].tolist()[:3] == [1, 3, 2]
    best_rows = grid.get_dataframe("loss", "min")
    assert best_rows["loss"].tolist()[:4] == [1, 0, 2, 0.5] and best_rows["config/inner/rate"].tolist() == [1] * 5
    assert repr(grid).splitlines()[2].split()[1:3] == ["TERMINATED", "late"]


def test_an_analysis_answers_as_rays_does(tmp_path):
    analysis = tune.run(follow, config={"curve": tune.grid_search(["early", "late"])}, storage_path=tmp_path, verbose=0)
    early, late = analysis.trials
    with pytest.raises(ValueError, match=r"Give a metric and a mode.*'loss'"):
        analysis.get_best_config()
    assert (analysis.get_best_trial("loss", "min"), analysis.get_best_trial("loss", "min", "all")) == (late, early)
    assert analysis.get_best_checkpoint(early, "loss", "min").to_dict() == {"loss": 0}
    assert analysis.get_best_logdir("loss", "max") == early.path
    assert (early.status, early.trainable_name, early.metric_analysis["loss"]["avg"]) == ("TERMINATED", "follow", 4)
    read = tune.ExperimentAnalysis(analysis.experiment_path, default_metric="loss", default_mode="min")
    assert (read.best_config, read.best_result["loss"], read.best_logdir) == ({"curve": "late"}, 1, late.path)
    assert read.best_checkpoint == late.checkpoint and read.results_df.loc[late.trial_id, "config/curve"] == "late"
    assert read.trial_dataframes[early.trial_id]["loss"].tolist() == [9, 0, 3]


def test_with_no_number_there_is_no_best(fit):
    assert fit(follow, {"curve": "late"}).get_best_result().metrics["loss"] == 1
    with pytest.raises(RuntimeError, match=r"None of the 2 trials.*1 of them failed"):
        fit(follow, {"curve": tune.grid_search(["nan", "missing"])}, metric="loss", mode="min").get_best_result()
    assert (
        fit(lambda config: config["x"], {"x": tune.grid_search([1, 3, 2])}, mode="max").get_best_result().config["x"]
        == 3
    )
    assert fit(follow, num_samples=0).get_dataframe().empty


def test_awkward_values_are_kept_and_stay_in_their_folder(fit, folder):
    names = ["../../up", "a" * 500, "\udcff'\"; DROP TABLE trials; --", "line\nbreak"]

    def trainable(config):
        return {"array": np.arange(2), 7: {"key": (1, 2)}, "object": len, config["name"]: 10**400}

    grid = fit(
        trainable, {"name": tune.grid_search(names), (1, 2): b"bytes"}, trial_name_creator=lambda t: t.config["name"]
    )
    assert {Path(result.path).parent for result in grid} == {folder} and grid[0].metrics["object"] is len
    read = tune.ExperimentAnalysis(folder).trials
    assert [trial.config["name"] for trial in read] == names and read[0].last_result["array"] == [0, 1]
    assert (
        len({result.path for result in fit(lambda config: 1, num_samples=3, trial_dirname_creator=lambda t: "same")})
        == 3
    )
    with pytest.raises(ValueError, match="trial_dirname_creator"):
        fit(trainable, trial_dirname_creator=lambda trial: "../up")


def test_results_have_what_a_function_wrote_into_its_config(fit, folder):
    def trainable(config):
        tune.report({"loss": 2})
        config["depth"], config["tree"]["leaves"] = int(config["depth"]), [8]
        config["model"] = (each for each in "cannot be pickled")
        return {"loss": config.pop("rate")}

    given = {"depth": 3.0, "rate": 1, "tree": {"shape": (1, 2)}}
    edited = {"depth": 3, "rate": 1, "tree": {"shape": (1, 2), "leaves": [8]}}
    for result in (fit(trainable, given)[0], *tune.Tuner.restore(folder, trainable, num_samples=2).fit()):
        assert repr(result.config) == repr(edited)
        assert [repr(row["config"]["depth"]) for row in result.metrics_history] == ["3.0", "3"]
    for trial in tune.ExperimentAnalysis(folder).trials:
        assert repr((trial.config["depth"], trial.last_result["config"]["depth"])) == "(3.0, 3)"


def test_tensorboard_reads_the_logs(fit):
    (result,) = fit(follow, {"curve": "late"})
    events = EventAccumulator(result.path).Reload()
    assert [(each.step, each.value) for each in events.Scalars("ray/tune/deep/gain")] == [(1, -5), (2, -4), (3, -1)]


class AfterFive(tune.Stopper):
    reports = 0

    def __call__(self, trial_id, result):
        self.reports += 1
        return False

    def stop_all(self):
        return self.reports >= 5


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ({"training_iteration": 3, "deep/x": 1}, [3, 1]),
        ({"training_iteration": 2, "deep": {"x": 1}}, [2, 1]),
        (lambda trial_id, result: result["training_iteration"] > result["config"]["x"], [1, 2]),
        (stopper.MaximumIterationStopper(2), [2, 2]),
        (stopper.TrialPlateauStopper("flat", num_results=2, grace_period=3), [3, 3]),
        (
            stopper.CombinedStopper(
                stopper.TrialPlateauStopper("deep/x", metric_threshold=0.5, mode="max"),
                stopper.MaximumIterationStopper(6),
            ),
            [6, 4],
        ),
        (stopper.ExperimentPlateauStopper("flat", top=3, patience=2), [4]),
        (stopper.TimeoutStopper(0), []),
        (AfterFive(), [5]),
    ],
)
def test_stoppers(fit, stop, expected):
    grid = fit(forever, {"x": tune.grid_search([0, 1])}, stop=stop, max_concurrent_trials=1)
    assert [result.metrics["training_iteration"] for result in grid] == expected
    assert grid.num_terminated == len(expected)


def test_a_misspelt_name_elsewhere_lists_the_metrics(fit, caplog):
    keeping = tune.CheckpointConfig(checkpoint_score_attribute="acc")
    scheduler = tune.schedulers.ASHAScheduler("epoch", "loss", "min")
    fit(follow, {"curve": "late"}, stop={"los": 1}, checkpoint_config=keeping, scheduler=scheduler)
    assert [message.count("['deep/gain', 'loss', ") for message in caplog.messages] == [1, 1, 1]
    with pytest.raises(ValueError, match=r"needs 'los'.*'loss'"):
        fit(follow, {"curve": "late"}, stop=stopper.TrialPlateauStopper("los"))
    assert tune.get_checkpoint() is None  # the abandoned trial's is not the driver's


def test_callbacks_hear_everything_in_order(fit):
    heard = []

    class Hear(tune.Callback):
        def __getattribute__(self, hook):
            if hook.startswith(("on_trial", "on_check", "on_exp", "setup")):
                return lambda **info: heard.append(hook.removeprefix("on_").removeprefix("trial_"))
            return super().__getattribute__(hook)

    class Log(LoggerCallback):
        def log_trial_end(self, trial, failed=False):
            heard.append(failed)

    def trainable(config):
        tune.report({"a": 1}, checkpoint=None if tune.get_checkpoint() else tune.Checkpoint.from_dict({}))
        raise ValueError("on purpose")

    fit(trainable, callbacks=[Hear(), Log()], failure_config=tune.FailureConfig(max_failures=1))
    first, second = ["start", "result", "save", "checkpoint", "recover"], ["start", "restore", "result", "error", True]
    assert heard == ["setup", *first, *second, "experiment_end"]


def test_a_trainable_works_by_itself(tmp_path):
    class Old(tune.Trainable):
        def step(self):
            return {"timesteps_this_iter": 10}

        def save_checkpoint(self, folder):
            (path := Path(folder, "model")).touch()
            return str(path)

        def load_checkpoint(self, path):
            self.loaded = path

    (first := Old()).train()
    (second := Old()).restore(first.save(tmp_path / "saved"))
    result = second.train()
    assert (second.loaded, result["timesteps_total"], second.iteration) == (str(tmp_path / "saved/model"), 20, 2)
    assert "\ntraining_iteration: 2\n" in pretty_print(result) and "config" not in pretty_print(result)


async def later(config):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tune.Tuner(lambda config, data: 1), "with_parameters"),
        (lambda: tune.Tuner(dict), "subclass of tune.Trainable"),
        (lambda: tune.Tuner(later), "asyncio.run"),
        (lambda: tune.Tuner("Unknown"), "No trainable is named 'Unknown'"),
        (lambda: tune.Tuner(follow, param_space=[1]), "param_space must be a dict"),
        (lambda: tune.Tuner(follow, run_config=tune.RunConfig(callbacks=[tune.Callback])), "an instance of"),
        (lambda: tune.Tuner(follow, run_config=tune.RunConfig(stop=AfterFive)), "an instance"),
        (lambda: tune.Tuner(follow).get_results(), r"Call fit\(\)"),
        (lambda: tune.run(follow, checkpoint_freq=1), "need a Trainable class"),
        (lambda: tune.run(follow, export_formats=["model"]), "export_formats"),
        (lambda: tune.TuneConfig(mode="minimum"), "mode must be one of"),
        (lambda: tune.TuneConfig(num_samples=-2), "at least -1"),
        (lambda: tune.TuneConfig(trial_timeout_s="1h"), "must be a number"),
        (lambda: tune.with_parameters(follow, data=1), r"cannot take a config and \['data'\]"),
        (lambda: tune.with_resources(follow, {"gpu": 1.5}), "whole GPUs"),
        (lambda: tune.with_resources(follow, {"cpu": -1}), "at least 0"),
        (lambda: tune.report("text"), "needs a dict"),
        (lambda: tune.CLIReporter(colour=True), "no option 'colour'"),
    ],
)
def test_bad_input_is_refused_where_it_is_given(make, message):
    with pytest.raises((TypeError, ValueError, RuntimeError, tune.TuneError), match=message):
        make()
