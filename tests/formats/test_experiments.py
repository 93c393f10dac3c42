"""What later features make of the first version's experiment."""

import shutil
from pathlib import Path

import pytest

from formats import stored
from skate import tune
from support import by_value


@pytest.fixture
def experiment(shared, tmp_path):
    with by_value(stored):
        yield shutil.copytree(Path(__file__).with_name("1") / "experiment", tmp_path / "experiment")


def test_it_goes_on_after_its_name_was_used_again(experiment):
    tune.Tuner(lambda config: 1, run_config=tune.RunConfig("experiment", experiment.parent, verbose=0)).fit()
    (earlier,) = experiment.glob("experiment-*.db")
    grid = tune.Tuner.restore(earlier, stored.objective, num_samples=2).fit()
    assert [result.checkpoint.to_dict()["x"] for result in grid] == [2, 3, 2, 3]
    # That version did not record why a trial ended.
    assert [result.end_reason for result in grid][:3] == [None, None, "finished"]
