"""Why each trial ended, wherever that is shown. No process is started."""

import re

import pytest
from click.testing import CliRunner

from skate import tune
from skate.tune._cli import tune as command
from skate.tune.schedulers import ASHAScheduler, HyperBandScheduler

pytestmark = pytest.mark.usefixtures("in_process")

GOAL = {"metric": "score", "mode": "max"}


def end(config):
    """Each ends for the reason that it is named after."""
    way = config["way"]
    for _ in range(1 if way in ("finished", "failed") else 99):
        tune.report({"score": {"scheduler": 0, "failed": 9}.get(way, 5), "is_enough": way == "stop"})
    if way == "failed":
        raise ValueError("on purpose")


def test_each_end_gives_its_reason_and_a_failed_trial_is_never_the_best(fit, folder, capsys):
    ways = ["max_t", "finished", "stop", "scheduler", "failed"]
    options = {"scheduler": ASHAScheduler(max_t=3), "stop": {"is_enough": 1}, "max_concurrent_trials": 1}
    grid = fit(end, {"way": tune.grid_search(ways)}, verbose=2, **options, **GOAL)
    analysis = tune.ExperimentAnalysis(folder)
    for each in grid, tune.ResultGrid(analysis), tune.Tuner.restore(folder, end).fit():
        assert [result.end_reason for result in each] == each.get_dataframe()["end_reason"].tolist() == ways
        assert each.get_best_result().metrics["score"] == each.get_best_result(scope="all").metrics["score"] == 5
    assert analysis.best_result["score"] == 5 and analysis.results_df["end_reason"].tolist() == ways
    log = capsys.readouterr().err
    assert re.findall(r"^end_\w+ ([\w' ]+): score", log, re.MULTILINE) == [
        "was stopped at the scheduler's max_t",
        "finished",
        "met its stop condition",
        "was stopped by the scheduler",
    ]
    assert "4 terminated (max_t: 1, stop: 1, scheduler: 1), 1 error of 5. Best score: 5," in log
    printed = CliRunner().invoke(command, ["report", str(folder)]).output
    assert "1 failed, and is not ranked." in printed and "ERROR" not in printed
    page = (folder / "report.html").read_text()
    assert '"status": "ERROR", "rank": null' in page
    for way in ("max_t", "stop", "scheduler"):
        assert all(f"TERMINATED ({way})" in text for text in (log, printed, page, repr(grid)))


def test_a_lone_trial_that_failed_is_not_the_best(fit):
    grid = fit(end, {"way": "failed"}, **GOAL)
    with pytest.raises(RuntimeError, match=r"1 of them failed: see .*error\.txt"):
        grid.get_best_result()


def test_hyperband_tells_its_winner_from_its_losers(fit):
    grid = fit(end, {"way": tune.grid_search(["scheduler", "max_t"])}, scheduler=HyperBandScheduler(max_t=3), **GOAL)
    assert [result.end_reason for result in grid] == ["scheduler", "max_t"]


def test_a_stopper_that_ends_the_experiment_is_named(fit):
    class AtOnce(tune.Stopper):
        has_heard = False

        def __call__(self, trial_id, result):
            self.has_heard = True

        def stop_all(self):
            return self.has_heard

    grid = fit(end, {"way": "any"}, stop=AtOnce())
    assert (grid[0].end_reason, grid.num_terminated) == ("stop_all", 1)
