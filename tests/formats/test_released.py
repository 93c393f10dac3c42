"""What each version of a stored format looked like must open, whole, for ever."""

import contextlib
import shutil
from pathlib import Path

import pytest

from formats import stored
from skate import fleet, rl, train, tune
from skate._jobs.history import History
from skate.util import sgd
from support import by_value


@pytest.fixture(scope="module", autouse=True)
def _programs_travel_by_value(shared):
    with by_value(stored):
        yield


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("1"), tmp_path / "stored")


def test_job_records(folder):
    with contextlib.closing(History(str(folder / "jobs.sqlite"))) as history:
        assert [(job.submission_id, job.status) for job in history.all()] == [("nightly", "SUCCEEDED")]


def test_a_training_run(folder):
    result = train.Result.from_path(folder / "run")
    assert result.metrics["epoch"] == result.checkpoint.to_dict()["epoch"] == 1
    assert stored.trainer(folder).fit().metrics["epoch"] == 2


def test_an_experiment(folder):
    best = tune.Tuner.restore(folder / "experiment", stored.objective).get_results().get_best_result()
    assert (best.config, best.metrics["loss"], best.checkpoint.to_dict()) == ({"x": 2}, 4, {"x": 2})
    extended = tune.Tuner.restore(folder / "experiment", stored.objective, num_samples=2).fit()
    assert sorted(result.metrics["loss"] for result in extended) == [4, 4, 9, 9]


def test_a_trainables_checkpoint(folder):
    (counting := stored.Counting({"step": 1})).restore(folder / "trainable")
    assert (counting.train()["total"], counting.iteration) == (6, 2)


def test_an_sgd_trainers_state(folder):
    trainer = sgd.TorchTrainer(training_operator_cls=stored.Operator, config={"weight": 0})
    trainer.load(folder / "sgd.pt")
    assert trainer.get_model().weight.item() == 7
    trainer.shutdown()


def test_an_algorithms_checkpoint(folder, tmp_path):
    with rl.Algorithm.from_checkpoint(folder / "algorithm", log_dir=tmp_path) as algorithm:
        assert algorithm.train()["num_env_steps_sampled_lifetime"] == 64


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_fleet(tmp_path, version):
    pytest.importorskip("numpy", "2")  # which pickled its models
    folder = shutil.copytree(Path(__file__).with_name(version) / "fleet", tmp_path / "fleet")
    index = (folder / "index.sqlite").read_bytes()
    frame = (opened := fleet.Fleet(folder)).predict(horizon=4)
    assert frame["forecast"].tolist() == [1, 2, 3, 1] and str(frame["ds"][1].date()) == "2025-02-28"
    assert opened.status().worst[0]["mae"] == 0 and (folder / "index.sqlite").read_bytes() == index
    for number in (fleet.fit(stored.SALES, folder, progress=False).status().version, 1):
        assert opened.predict(horizon=4, version=number).equals(frame)
