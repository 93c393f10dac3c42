"""What counts as a score, and which end of it is the best. No process is started."""

import contextlib
import sqlite3
from types import MappingProxyType

import numpy as np
import pytest

from skate import tune
from skate.tune.schedulers import ASHAScheduler
from skate.tune.search.optuna import OptunaSearch

pytestmark = pytest.mark.usefixtures("in_process")

SPACE = {"x": tune.uniform(1, 2)}


def dip(config):
    for loss in (3, 1, 2, 4):
        tune.report(
            {"loss": loss, "accuracy": -loss * config["x"]}, checkpoint=tune.Checkpoint.from_dict({"loss": loss})
        )


def kept(result):
    return [checkpoint.to_dict()["loss"] for checkpoint, _ in result.best_checkpoints]


def test_one_element_arrays_in_nested_mappings_are_numbers_to_all(fit):
    def trainable(config):
        for loss in (3, 1, 2, 4):
            metrics = {"val": MappingProxyType({"loss": np.array([loss * config["x"]])})}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_dict({"loss": loss}))

    searcher = OptunaSearch(points_to_evaluate=[{"x": 1.0}, {"x": 2.0}])
    options = {"scheduler": ASHAScheduler(), "search_alg": searcher, "num_samples": 2, "max_concurrent_trials": 1}
    keeping = tune.CheckpointConfig(1, "val/loss")
    grid = fit(trainable, SPACE, metric="val/loss", mode="min", checkpoint_config=keeping, **options)
    assert [(result.end_reason, kept(result)) for result in grid] == [("finished", [1, 4]), ("scheduler", [3])]
    assert grid.get_best_result().config == {"x": 1} and [each.value for each in searcher.study.trials] == [4, 6]


class Vector(tune.Trainable):
    def step(self):
        return {"loss": np.ones(2)}


def vector(config):
    tune.report({"loss": 1}, checkpoint=tune.Checkpoint.from_dict({"loss": 1}))
    tune.report({"loss": np.ones(2)}, checkpoint=tune.Checkpoint.from_dict({"loss": 2}))


@pytest.mark.parametrize(
    ("trainable", "options", "checkpoints"),
    [
        (vector, {"checkpoint_config": tune.CheckpointConfig(1, "loss", "min")}, [1]),
        (vector, {"metric": "loss", "mode": "min"}, [1]),
        (Vector, {"stop": {"loss": 0}}, []),
        (lambda config: {"loss": "low"}, {"scheduler": ASHAScheduler(metric="loss", mode="min")}, []),
    ],
)
def test_a_score_that_cannot_be_ranked_fails_its_report(fit, trainable, options, checkpoints):
    (result,) = fit(trainable, **options)
    assert "names 'loss', but report() gave" in str(result.error) and kept(result) == checkpoints


@pytest.mark.parametrize(("name", "checkpoints"), [("loss", [1, 3]), ("Loss", [0, 1, 2, 3])])
def test_a_score_may_come_late_beside_a_variant_of_its_name(fit, caplog, recwarn, name, checkpoints):
    def trainable(config):
        for n in range(4):
            metrics = {"train/loss": 1} | ({name: n} if n % 2 else {})
            tune.report(metrics, checkpoint=tune.Checkpoint.from_dict({"loss": n}))

    (result,) = fit(trainable, checkpoint_config=tune.CheckpointConfig(1, "loss", "min"))
    assert (result.error, kept(result)) == (None, checkpoints)
    assert name == "loss" or "checkpoint_score_attribute" in caplog.text + "".join(str(w.message) for w in recwarn)


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"metric": "loss", "mode": "min"},
        lambda: {"scheduler": ASHAScheduler(metric="loss", mode="min"), "metric": "accuracy", "mode": "max"},
        lambda: {"search_alg": OptunaSearch(metric=["accuracy", "loss"], mode=["max", "min"])},
    ],
)
def test_an_order_that_is_not_given_follows_the_sweep(fit, make):
    assert kept(fit(dip, SPACE, checkpoint_config=tune.CheckpointConfig(1, "loss"), **make())[0]) == [1, 4]


def test_the_order_in_older_programs_and_when_nothing_says(fit, folder, tmp_path):
    options = {"keep_checkpoints_num": 1, "checkpoint_score_attr": "loss", "storage_path": tmp_path, "verbose": 0}
    assert tune.run(dip, config=SPACE, metric="loss", mode="min", **options).best_checkpoint.to_dict() == {"loss": 1}
    with pytest.raises(ValueError, match="checkpoint_score_order"):
        fit(dip, SPACE, checkpoint_config=tune.CheckpointConfig(1, "loss"), metric="accuracy", mode="max")
    assert not folder.exists()


def test_a_stored_order_stands_only_if_it_is_known_to_have_been_given(fit, folder):
    fit(dip, SPACE, checkpoint_config=tune.CheckpointConfig(1, "loss", "max"), metric="loss", mode="min")
    assert kept(tune.Tuner.restore(folder, dip, num_samples=2).fit()[1]) == [4]
    with contextlib.closing(sqlite3.connect(folder / "experiment.db")) as database, database:
        database.execute("DELETE FROM settings WHERE name = 'score_order_is_settled'")
    assert kept(tune.Tuner.restore(folder, dip, num_samples=3).fit()[2]) == [1, 4]


def test_a_mode_is_not_carried_over_to_a_metric_that_it_does_not_suit(fit):
    grid = fit(dip, {"x": tune.grid_search([1, 2])}, metric="loss", mode="min")
    with pytest.raises(ValueError, match="mode='min' was given for 'loss', and may not suit 'accuracy'"):
        grid.get_best_result("accuracy")
    assert grid.get_best_result("accuracy", "max").config == {"x": 1}
    with pytest.raises(ValueError, match="Give AsyncHyperBandScheduler a mode"):
        fit(dip, SPACE, metric="accuracy", mode="max", scheduler=ASHAScheduler(metric="loss"))
