import tempfile
from dataclasses import fields

import pytest

import skate
from skate import tune


@pytest.fixture
def in_process():
    """Trials run in this process, two at a time. With class trainables, the order of events is always the same."""
    skate.init(local_mode=True, num_cpus=2)
    yield
    skate.shutdown()


@pytest.fixture(scope="module")
def shared_cluster():
    skate.init(num_cpus=2, num_gpus=2, resources={"licence": 1})
    yield
    skate.shutdown()


@pytest.fixture
def fit(tmp_path):
    """Run an experiment in `tmp_path/"experiment"`, with the options of `TuneConfig` and `RunConfig` side by side."""

    def fit(trainable, space=None, **options):
        searching = {field.name: options.pop(field.name) for field in fields(tune.TuneConfig) if field.name in options}
        running = tune.RunConfig(**{"name": "experiment", "storage_path": tmp_path, "verbose": 0} | options)
        tuner = tune.Tuner(trainable, param_space=space, tune_config=tune.TuneConfig(**searching), run_config=running)
        return tuner.fit()

    return fit


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "experiment"


@pytest.fixture
def own_temp(tmp_path, monkeypatch):
    """Call it to move to another machine, as far as a driver's local files go."""

    def move():
        monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))

    move()
    return move
