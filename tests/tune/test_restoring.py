"""Crashes at every moment, in this process. `test_programs.py` has real signals."""

import contextlib
import functools
import itertools
import json
import os
import random
import shutil
import sqlite3
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow.fs
import pytest

import skate
from skate import train, tune
from skate.train import _lease
from skate.tune import _memory, _mirror
from skate.tune._database import Database
from skate.tune.schedulers import ASHAScheduler, HyperBandScheduler, MedianStoppingRule, PopulationBasedTraining
from skate.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Searcher
from skate.tune.search.hyperopt import HyperOptSearch
from skate.tune.search.optuna import OptunaSearch
from skate.tune.stopper import CombinedStopper, ExperimentPlateauStopper, MaximumIterationStopper
from support import until

pytestmark = pytest.mark.usefixtures("in_process")

GOAL = {"metric": "score", "mode": "max"}
SPACE = {"x": tune.uniform(0, 1)}


class Crash(BaseException):
    pass


class Sum(tune.Trainable):
    def setup(self, config):
        self.total = 0

    def step(self):
        self.total += self.config["x"]
        return {"score": self.total}

    def save_checkpoint(self, folder):
        return {"total": self.total}

    def load_checkpoint(self, checkpoint):
        self.total = checkpoint["total"]


class Drawing(Searcher):
    """Would not make the same suggestions twice."""

    def __init__(self):
        super().__init__()
        self.suggested, self.completed = {}, []

    def suggest(self, trial_id):
        self.suggested[trial_id] = random.random()
        return {"x": self.suggested[trial_id], "known": [dict(self.suggested), list(self.completed)]}

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.completed.append(trial_id)


@pytest.fixture
def crashing(monkeypatch):
    """Inside `with crashing(n):`, the nth commit from now never happens."""

    @contextlib.contextmanager
    def crashing(after):
        commit, calls = Database.commit, itertools.count()

        def fail(database):
            if next(calls) == after:
                raise Crash
            commit(database)

        with monkeypatch.context() as patch, contextlib.suppress(Crash):
            patch.setattr(Database, "commit", fail)
            yield

    return crashing


def finish(crashing, start, restore, period):
    with crashing(period):
        return start()
    for _ in range(500):
        with crashing(period):
            return restore().fit()
    pytest.fail("it makes no progress")


def outcome(grid):
    return [[(row["config"], row["training_iteration"], row["score"]) for row in each.metrics_history] for each in grid]


PLUG_INS = {
    "asha": lambda: {"scheduler": ASHAScheduler(max_t=4, reduction_factor=2)},
    "median": lambda: {"scheduler": MedianStoppingRule("training_iteration", grace_period=1)},
    "hyperband": lambda: {"scheduler": HyperBandScheduler(max_t=4, reduction_factor=2)},
    "pbt": lambda: {
        "scheduler": PopulationBasedTraining(
            "training_iteration", perturbation_interval=2, hyperparam_mutations=SPACE, seed=0, synch=True
        )
    },
    "optuna": lambda: {"search_alg": ConcurrencyLimiter(OptunaSearch(seed=0), 1), "num_samples": 13},
    "hyperopt": lambda: {"search_alg": HyperOptSearch(random_state_seed=0, n_initial_points=3)},
    "stopper": lambda: {"stop": ExperimentPlateauStopper("score", std=10, top=9), "scheduler": ASHAScheduler(max_t=2)},
}


@pytest.mark.parametrize("name", PLUG_INS)
@pytest.mark.parametrize(("period", "pickles_often"), [(5, False), (8, True)])
def test_crashes_change_no_decision(fit, folder, crashing, monkeypatch, name, period, pickles_often):
    def start():
        keeping = tune.CheckpointConfig(checkpoint_frequency=1, num_to_keep=1)
        options = {"search_alg": BasicVariantGenerator(random_state=0), "stop": {"training_iteration": 4}}
        options |= {"num_samples": 7, "max_concurrent_trials": 1, "checkpoint_config": keeping}
        return fit(Sum, SPACE, **GOAL, **options | PLUG_INS[name]())

    if pickles_often:
        monkeypatch.setattr(_memory, "_SHORTEST_PERIOD_S", 0)
        monkeypatch.setattr(_memory, "_PERIOD_PER_COST", 10)
    expected = outcome(start())
    grid = finish(crashing, start, lambda: tune.Tuner.restore(folder, Sum), period)
    assert outcome(grid) == expected
    for result in grid:
        assert tune.Result.from_path(result.path).metrics_history == result.metrics_history
        assert result.checkpoint.to_dict() == {"total": result.metrics["score"]}
        assert len(list(Path(result.path).glob("checkpoint_*"))) == 1


def test_any_searcher_keeps_what_it_knew(fit, folder, crashing):
    def start():
        return fit(Sum, search_alg=Drawing(), num_samples=8, stop={"training_iteration": 1})

    grid = finish(crashing, start, lambda: tune.Tuner.restore(folder, Sum), 6)
    suggested, completed = grid[-1].config["known"]
    assert suggested == {result.metrics["trial_id"]: result.config["x"] for result in grid}
    assert len(completed) == len(set(completed)) >= 6


class CountingScheduler(ASHAScheduler):
    count = 0

    def on_trial_add(self, tune_controller, trial):
        trial.config["scheduler"] = self.count = self.count + 1


class DrawingSearcher(BasicVariantGenerator):
    """Each config has what it drew for the last, which a replay would draw anew."""

    drawn = None

    def suggest(self, trial_id):
        earlier, self.drawn = self.drawn, random.random()
        return super().suggest(trial_id) | {"earlier": earlier, "drawn": self.drawn}


class CountingStopper(MaximumIterationStopper):
    turns = 0

    def stop_all(self):
        self.turns += 1
        return False

    def __call__(self, trial_id, result):
        with open(result["config"]["log"], "a") as log:
            log.write(f"{self.turns} ")
        return super().__call__(trial_id, result)


class Collector(tune.Callback):
    seen = ()

    def on_trial_complete(self, trial, **info):
        self.seen += (trial.trial_id,)
        Path(trial.path, "seen").write_text(str(len(self.seen)))


def test_subclasses_of_what_is_built_in_keep_their_state(fit, folder, tmp_path):
    class Crashing(tune.Callback):
        def on_step_end(self, trials, **info):
            if sum(trial.is_finished() for trial in trials) == 4 and not (tmp_path / "crashed").exists():
                (tmp_path / "crashed").touch()
                raise Crash

    options = {"scheduler": CountingScheduler(), "search_alg": ConcurrencyLimiter(DrawingSearcher(), 1)}
    options |= {"stop": CombinedStopper(CountingStopper(1)), "callbacks": [Collector(), Tally(), Crashing()]}
    with pytest.raises(Crash):
        fit(Sum, SPACE | {"log": str(tmp_path / "log")}, num_samples=7, **options, **GOAL)
    grid = tune.Tuner.restore(folder, Sum).fit()
    assert [result.config["scheduler"] for result in grid] == [*range(1, 8)]
    assert all(one.config["drawn"] == later.config["earlier"] for one, later in itertools.pairwise(grid))
    turns = list(map(int, (tmp_path / "log").read_text().split()))
    assert turns == sorted(set(turns)) and len(turns) == 7
    assert [Path(grid[-1].path, name).read_text() for name in ("seen", "number")] == ["7", "7"]


@pytest.mark.parametrize("after", range(5, 8))
def test_a_crash_never_pairs_a_replaced_checkpoint_with_older_metrics(fit, folder, crashing, after):
    def trainable(config):
        for step in range(9):
            train.report({"step": step}, tune.Checkpoint.from_dict({"step": step}), "latest")

    with crashing(after):
        fit(trainable)
    (result,) = tune.Tuner.restore(folder, trainable, resume_unfinished=False).fit()
    assert result.checkpoint.to_dict()["step"] == result.metrics["step"] < 8
    assert not list(Path(result.path).glob(".replaced-*"))


def test_a_crash_at_the_very_start_leaves_an_experiment_or_none(fit, folder, crashing):
    for after in range(3):
        with crashing(after):
            fit(Sum, SPACE, stop={"training_iteration": 1})
        assert tune.Tuner.can_restore(folder) == (after > 0)
    assert tune.Tuner.restore(folder, Sum).fit().num_terminated == 1


def test_an_extended_experiment_equals_a_longer_one_even_after_a_move(fit, folder, tmp_path):
    def run(num_samples):
        space = SPACE | {"shape": tune.grid_search([(1, 2), abs])}
        options = {"search_alg": BasicVariantGenerator(random_state=1), "stop": {"training_iteration": 2}}
        return fit(Sum, space, num_samples=num_samples, **options, **GOAL)

    longer, short = run(3), run(1)
    assert len(tune.ExperimentAnalysis(next(folder.glob("experiment-*.db"))).trials) == 6
    moved = shutil.move(folder, tmp_path / "moved #1?")
    extended = tune.Tuner.restore(moved, Sum, num_samples=3).fit()
    assert [result.config for result in extended] == [result.config for result in longer]
    assert extended[0].metrics == short[0].metrics
    assert extended[0].checkpoint.path.startswith(str(moved)) and extended[0].checkpoint.to_dict()["total"] > 0
    assert len(tune.Tuner.restore(moved, Sum).fit()) == len(tune.Tuner.restore(moved, Sum).get_results()) == 6


class Fragile(Sum):
    def step(self):
        if self.iteration == 2 and Path(self.config["flag"]).exists():
            raise ValueError("on purpose")
        return super().step()


@pytest.mark.parametrize(
    ("option", "expected"), [(None, [1, 2]), ("resume_errored", [1, 2, 1]), ("restart_errored", [1, 2, 3])]
)
def test_failed_trials_are_left_resumed_or_restarted(fit, folder, tmp_path, option, expected):
    (flag := tmp_path / "flag").touch()
    options = {"stop": {"training_iteration": 3}, "checkpoint_config": tune.CheckpointConfig(checkpoint_frequency=1)}
    fit(Fragile, SPACE | {"flag": flag}, search_alg=OptunaSearch(), **options, **GOAL)
    flag.unlink()
    (result,) = tune.Tuner.restore(folder, Fragile, **{option: True} if option else {}).fit()
    assert [row["iterations_since_restore"] for row in result.metrics_history] == expected
    assert ("on purpose" in str(result.error)) == Path(result.path, "error.txt").exists() == (option is None)


def test_unfinished_trials_can_be_left_as_they_are(fit, folder, crashing):
    with crashing(8):
        fit(Sum, SPACE, num_samples=3, stop={"training_iteration": 20})
    grid = tune.Tuner.restore(folder, Sum, resume_unfinished=False).fit()
    assert [result.metrics["training_iteration"] < 20 for result in grid] == [True, True, False]
    assert [result.end_reason for result in grid] == ["interrupted", "interrupted", "stop"]


def test_run_resumes_by_name(tmp_path, crashing):
    options = {"config": SPACE, "stop": {"training_iteration": 5}, "storage_path": tmp_path, "name": "a", "verbose": 0}
    with pytest.raises(FileNotFoundError):
        tune.run(Sum, resume=True, **options)
    with crashing(8):
        tune.run(Sum, resume="AUTO", num_samples=3, **options)
    before = [trial.config for trial in tune.ExperimentAnalysis(tmp_path / "a").trials]
    trials = tune.run(Sum, resume="AUTO+ERRORED", num_samples=4, **options).trials
    assert [trial.config for trial in trials[:2]] == before
    assert [trial.last_result["training_iteration"] for trial in trials] == [5] * 4
    assert all(trial.checkpoint.to_dict() == {"total": trial.last_result["score"]} for trial in trials)
    longer = tune.run(Sum, resume=True, num_samples=5, **options | {"stop": {"training_iteration": 6}})
    assert longer.trials[-1].last_result["training_iteration"] == 6
    tune.run(Sum, **options, **GOAL)
    with pytest.raises(ValueError, match=r"are \{'score': 'max'\}, so it cannot go on with \{'score': 'min'\}"):
        tune.run(Sum, resume=True, metric="score", mode="min", **options)


def test_the_time_budget_counts_every_run(fit, folder):
    spent = len(fit(Sum, SPACE, num_samples=-1, time_budget_s=0.2, stop={"training_iteration": 1}))
    assert len(tune.Tuner.restore(folder, Sum).fit()) == spent
    assert len(tune.Tuner.restore(folder, Sum, time_budget_s=1000, num_samples=spent + 2).fit()) == spent + 2


def test_data_in_the_space_is_stored_once_and_refs_are_given_again(fit, folder):
    def trainable(config):
        return float(
            np.sum(skate.get(config["data"]) if isinstance(config["data"], skate.ObjectRef) else config["data"])
        )

    fit(trainable, {"data": np.ones(2**17)}, num_samples=10)
    assert (folder / "experiment.db").stat().st_size < 1.5 * 2**20
    assert tune.Tuner.restore(folder, trainable, num_samples=11).fit()[-1].metrics["_metric"] == 2**17
    fit(trainable, {"data": tune.choice([skate.put(1)]), **SPACE})
    with pytest.raises(ValueError, match="Pass it to restore"):
        tune.Tuner.restore(folder, trainable).fit()
    space = {**SPACE, "data": tune.choice([skate.put(2)])}
    assert tune.Tuner.restore(folder, trainable, param_space=space, num_samples=2).fit()[1].metrics["_metric"] == 2
    with pytest.raises(ValueError, match=r"x was .uniform\(0, 1\). and is now .uniform\(0, 2\)"):
        tune.Tuner.restore(folder, trainable, param_space=space | {"x": tune.uniform(0, 2)}).fit()


class Tally(tune.Callback):
    finished = 0

    def on_trial_complete(self, trial, **info):
        self.finished += 1
        Path(trial.path, "number").write_text(str(self.finished))

    def get_state(self):
        return {"finished": self.finished}

    def set_state(self, state):
        self.finished = state["finished"]


def test_callbacks_come_back_with_their_state(fit, folder, caplog):
    fit(Sum, SPACE, num_samples=2, stop={"training_iteration": 1}, callbacks=[Tally()])
    assert Path(tune.Tuner.restore(folder, Sum, num_samples=3).fit()[-1].path, "number").read_text() == "3"
    (unpicklable := Tally()).lock = threading.Lock()
    fit(Sum, SPACE, stop={"training_iteration": 1}, callbacks=[unpicklable])
    tune.Tuner.restore(folder, Sum, num_samples=2, callbacks=[again := Tally()]).fit()
    assert again.finished == 2
    tune.Tuner.restore(folder, Sum).fit()
    assert "without its callbacks" in caplog.text


def test_what_cannot_be_restored_is_refused(fit, folder, tmp_path):
    (searcher := Drawing()).lock = threading.Lock()
    with pytest.raises(TypeError, match=r"search_alg cannot be stored.*__getstate__"):
        fit(Sum, search_alg=searcher)
    fit(Sum, SPACE, stop={"training_iteration": 1})
    with pytest.raises(ValueError, match="tunes Sum, and cannot go on with Fragile"):
        tune.Tuner.restore(folder, Fragile)
    with pytest.raises(FileNotFoundError, match="one of the experiments in it: experiment"):
        tune.Tuner.restore(tmp_path, Sum)
    with contextlib.closing(sqlite3.connect(folder / "experiment.db")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(tune.TuneError, match="schema version 2"):
        tune.Tuner.restore(folder, Sum)
    (folder / "experiment.db").write_text("something else" * 20)
    with pytest.raises(tune.TuneError, match="Cannot read"):
        tune.ExperimentAnalysis(folder)


@pytest.mark.parametrize("table", ["settings", "trials", "events", "checkpoints", "pickles"])
def test_a_damaged_page_is_an_error_that_names_the_file(fit, folder, table):
    fit(Sum, SPACE, stop={"training_iteration": 1})
    with contextlib.closing(sqlite3.connect(folder / "experiment.db")) as database:
        (page,) = database.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", [table]).fetchone()
        (size,) = database.execute("PRAGMA page_size").fetchone()
    with open(folder / "experiment.db", "r+b") as file:
        file.seek((page - 1) * size)
        file.write(bytes(size))
    with pytest.raises(tune.TuneError, match=r"experiment\.db: database disk image is malformed"):
        tune.Tuner.restore(folder, Sum).fit()


# Storage


class During(tune.Callback):
    """Calls `action` when the third trial has finished."""

    def __init__(self, action):
        self.action, self.left = action, 3

    def on_trial_complete(self, **info):
        self.left -= 1
        if self.left == 0:
            self.action()

    def __reduce__(self):
        return tune.Callback, ()


@pytest.fixture(params=["bucket", "nfs"])
def far(request, tmp_path, monkeypatch, own_temp):
    """Storage in `tmp_path/"far"` that SQLite must not be run on."""
    (root := tmp_path / "far").mkdir()
    if request.param == "nfs":
        mounts = [SimpleNamespace(mountpoint="/", fstype="ext4"), SimpleNamespace(mountpoint=str(root), fstype="nfs4")]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
        path, filesystem = str(root), None
    else:
        path, filesystem = "far", pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())

    def start(fit, sync_period=1000, num_samples=6, **options):
        keeping = tune.CheckpointConfig(checkpoint_frequency=1, num_to_keep=1)
        options |= {
            "checkpoint_config": keeping,
            "sync_config": tune.SyncConfig(sync_period),
            "num_samples": num_samples,
        }
        return fit(
            Sum, SPACE, storage_path=path, storage_filesystem=filesystem, stop={"training_iteration": 3}, **options
        )

    def finished():
        trials = tune.ExperimentAnalysis(f"{path}/experiment", storage_filesystem=filesystem).trials
        return {trial.trial_id: trial.last_result for trial in trials if trial.is_finished()}

    return SimpleNamespace(
        folder=root / "experiment",
        start=start,
        restore=functools.partial(tune.Tuner.restore, f"{path}/experiment", Sum, storage_filesystem=filesystem),
        finished=finished,
    )


@pytest.fixture
def no_last_upload(monkeypatch):
    """A driver that is killed uploads nothing more, and leaves its lease."""

    @contextlib.contextmanager
    def killed():
        def finish(mirror):
            mirror._upload = lambda: None
            mirror._ended.set()
            mirror._thread.join()

        def leave_lease(lease, *exception):
            lease._ended.set()
            holder = lease._holder() | {"pid": 2**22 + 1}  # above any that Linux gives
            lease._folder.write(_lease.LEASE_FILE, json.dumps(holder).encode())

        with monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr(_mirror.Mirror, "finish", finish)
            patch.setattr(_lease.Lease, "__exit__", leave_lease)
            yield

    return killed


def crash():
    raise Crash


def check_whole(grid, far):
    assert grid.num_terminated == 6
    for result in grid:
        stored = far.folder / Path(result.path).name
        assert len((stored / "result.json").read_text().splitlines()) == 3
        assert result.checkpoint.to_dict() == {"total": pytest.approx(3 * result.config["x"])}
        assert json.loads((stored / "params.json").read_text()) == result.config
    assert not list(far.folder.glob(".d*")) and len(far.finished()) == 6


def test_an_experiment_can_be_restored_after_its_name_was_used_again(fit, folder, crashing, caplog):
    with crashing(12):
        fit(Sum, SPACE, num_samples=6, stop={"training_iteration": 3})
    fit(lambda config: 1)
    (first,) = folder.glob("experiment-*.db")
    assert repr(str(first)) in caplog.text and tune.Tuner.can_restore(first)
    with pytest.raises(ValueError, match=f"earlier experiment of this name: {first}"):
        tune.Tuner.restore(folder, Sum)
    assert tune.Tuner.restore(first, Sum).fit().num_terminated == 6
    assert [len(tune.Tuner.restore(first, Sum).get_results()), len(tune.ExperimentAnalysis(folder).trials)] == [6, 1]


def test_so_can_one_in_far_storage(fit, far, no_last_upload):
    with no_last_upload():
        far.start(fit, callbacks=[During(crash)])
    far.start(fit)
    (first,) = far.folder.glob("experiment-*.db")
    path = f"{far.restore.args[0]}/{first.name}"
    check_whole(tune.Tuner.restore(path, Sum, **far.restore.keywords).fit(), far)
    stored = tune.Tuner.restore(path, Sum, **far.restore.keywords).get_results()
    assert stored.num_terminated == 6 and not {each.metrics["trial_id"] for each in stored} & far.finished().keys()


def test_far_storage_gets_only_whole_snapshots(fit, far, tmp_path):
    def look():
        assert [path.name for path in far.folder.glob("experiment.db*")] == ["experiment.db"]
        until(lambda: len(far.finished()) >= 3)

    check_whole(far.start(fit, sync_period=0, callbacks=[During(look)]), far)
    assert len(list(far.folder.glob("*/checkpoint_*"))) == 6
    assert list(tmp_path.rglob("experiment.db")) == [far.folder / "experiment.db"]


def test_a_killed_driver_loses_nothing_if_its_machine_survives(fit, far, no_last_upload):
    seen = []

    class Starts(tune.Callback):
        def on_trial_start(self, trial, **info):
            seen.append(trial.trial_id)

    with no_last_upload():
        far.start(fit, callbacks=[During(crash), Starts()], max_concurrent_trials=1)
    assert not far.finished()
    check_whole(far.restore(callbacks=[Starts()]).fit(), far)
    assert set(Counter(seen).values()) == {1}


def test_a_lost_machine_costs_what_was_not_uploaded(fit, far, own_temp, no_last_upload, monkeypatch):
    with no_last_upload():
        far.start(fit, sync_period=0, callbacks=[During(lambda: until(lambda: len(far.finished()) >= 3) and crash())])
    finished = far.finished()
    own_temp()
    holder = json.loads((lease := far.folder / _lease.LEASE_FILE).read_text())
    lease.write_text(json.dumps(holder | {"pid": os.getpid()}))
    with pytest.raises(tune.TuneError, match=r"Another driver, on .* is running the experiment"):
        far.restore().fit()
    monkeypatch.setattr(_lease, "LEASE_S", 0)
    check_whole(far.restore().fit(), far)
    assert finished.items() <= far.finished().items()


def test_a_driver_that_has_been_replaced_stops_writing(fit, far):
    def take_over():
        (draft := far.folder / "draft").write_text(json.dumps({"token": "other", "host": "other", "time": time.time()}))
        draft.replace(far.folder / ".driver.json")

    with pytest.raises(tune.TuneError, match="taken over"):
        far.start(fit, num_samples=-1, sync_period=0, callbacks=[During(take_over)])
    assert json.loads((far.folder / ".driver.json").read_text())["token"] == "other"


def test_two_drivers_cannot_write_but_anyone_can_read(fit, folder):
    def intrude():
        for second in (tune.Tuner.restore(folder, Sum).fit, lambda: fit(Sum, SPACE)):
            with pytest.raises(tune.TuneError, match="Another driver is running"):
                second()
        assert sum(trial.is_finished() for trial in tune.ExperimentAnalysis(folder).trials) >= 3

    assert fit(Sum, SPACE, num_samples=6, stop={"training_iteration": 1}, callbacks=[during := During(intrude)])
    assert during.left == -3
