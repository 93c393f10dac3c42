"""Whole programs: killed, interrupted, on several nodes, and on either engine."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import skate
from skate import tune
from skate.cluster_utils import Cluster
from skate.train._delivery import Inbox
from skate.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from support import is_gone, run_script, until

RESUMABLE = """
import os, sys, time
import ray
from ray import tune

HERE = os.path.dirname(os.path.abspath(__file__))

def climb(config):
    checkpoint = tune.get_checkpoint()
    first = checkpoint.to_dict()["step"] if checkpoint else 0
    with open(f"{HERE}/starts", "a") as log:
        log.write(f"{config['x']} {first} {os.getpid()}\\n")
    for step in range(first + 1, 5):
        while config["x"] == 5 and step == 3 and os.path.exists(f"{HERE}/hold"):
            time.sleep(0.01)
        score = -config["x"] if config["x"] > 20 else config["x"]
        tune.report({"score": score}, checkpoint=tune.Checkpoint.from_dict({"step": step}))

ray.init(num_cpus=2)
if tune.Tuner.can_restore(f"{HERE}/run"):
    tuner = tune.Tuner.restore(f"{HERE}/run", climb)
else:
    scheduler = tune.schedulers.ASHAScheduler(max_t=10, grace_period=2, reduction_factor=2)
    tuner = tune.Tuner(
        climb,
        param_space={"x": tune.grid_search(range(25))},
        tune_config=tune.TuneConfig(metric="score", mode="max", scheduler=scheduler, max_concurrent_trials=1),
        run_config=tune.RunConfig(name="run", storage_path=HERE, verbose=0),
    )
print(len(tuner.fit()))
"""


def launch(folder):
    (folder / "program.py").write_text(RESUMABLE)
    command, pipe = [sys.executable, "-m", "skate", "run", "program.py"], subprocess.PIPE
    return subprocess.Popen(command, cwd=folder, stdout=pipe, stderr=pipe, text=True, start_new_session=True)


def starts(folder):
    text = (folder / "starts").read_text() if (folder / "starts").exists() else ""
    return [tuple(map(int, line.split())) for line in text.split("\n")[:-1]]


def steps_of(folder):
    return {trial.config["x"]: trial.last_result.get("training_iteration", 0) for trial in trials(folder)}


def trials(folder):
    return tune.ExperimentAnalysis(folder / "run").trials if tune.Tuner.can_restore(folder / "run") else []


def check_finished(folder):
    output, errors = (program := launch(folder)).communicate(timeout=100)
    assert (program.returncode, output) == (0, "25\n"), errors
    # The last four lose to trials that ran before the interruption.
    assert steps_of(folder) == {x: 2 if x > 20 else 4 for x in range(25)}
    for trial in trials(folder):
        history = tune.Result.from_path(trial.path).metrics_history
        assert [row["training_iteration"] for row in history] == list(range(1, len(history) + 1))
    until(lambda: all(is_gone(pid) for *_, pid in starts(folder)))


def test_sigkill_repeats_no_finished_trial_and_no_saved_step(tmp_path):
    checks = []
    for enough in (2, 9, 15, 21):
        with launch(tmp_path) as program:
            until(lambda: len(starts(tmp_path)) >= enough, timeout=60)  # noqa: B023
            program.kill()
        until(lambda: all(is_gone(pid) for *_, pid in starts(tmp_path)))
        finished = {trial.config["x"] for trial in trials(tmp_path) if trial.is_finished()}
        checks.append((len(starts(tmp_path)), finished, steps_of(tmp_path)))
    check_finished(tmp_path)
    for seen, finished, steps in checks:
        assert all(x not in finished and first >= steps.get(x, 0) for x, first, _ in starts(tmp_path)[seen:])


def test_ctrl_c_stops_cleanly_and_says_how_to_resume(tmp_path):
    (tmp_path / "hold").touch()
    with launch(tmp_path) as program:
        until(lambda: steps_of(tmp_path).get(5) == 2, timeout=60)
        os.killpg(program.pid, signal.SIGINT)
        output, errors = program.communicate(timeout=60)
    assert (program.returncode, output) == (0, "6\n")
    assert f"Tuner.restore('{tmp_path}/run', trainable=climb).fit()" in errors and "Traceback" not in errors
    assert [trial.status for trial in trials(tmp_path)] == ["TERMINATED"] * 5 + ["PENDING"]
    (tmp_path / "hold").unlink()
    check_finished(tmp_path)
    assert [(x, first) for x, first, _ in starts(tmp_path) if x == 5] == [(5, 0), (5, 2)]


def test_a_lost_cluster_fails_no_trial(start, fit, folder, caplog):
    others = set(psutil.Process().children())
    start()
    (node,) = (child.pid for child in psutil.Process().children() if child not in others)

    def trainable(config):
        if tune.get_checkpoint():
            return {"resumed": True}
        tune.report({}, checkpoint=tune.Checkpoint.from_dict({}))
        os.kill(node, signal.SIGKILL)
        signal.pause()

    with pytest.raises(skate.exceptions.NodeDiedError):
        fit(trainable)
    assert f"Tuner.restore('{folder}', trainable=trainable).fit()" in caplog.text
    skate.shutdown()
    start()
    (result,) = tune.Tuner.restore(folder, trainable).fit()
    assert (result.error, result.metrics["resumed"]) == (None, True)


def test_importing_loads_nothing_heavy_and_rays_paths_lead_here(tmp_path):
    source = """
        import sys
        from ray import air, train, tune
        from ray.tune import CLIReporter, Tuner, JupyterNotebookReporter
        assert not {"numpy", "optuna", "pandas", "pyarrow", "rich", "torch"} & set(sys.modules)
        from ray.tune.tuner import Tuner as Same
        from ray.tune.registry import register_env
        from ray.tune.logger import pretty_print, LoggerCallback, TBXLoggerCallback
        from ray.tune.schedulers.pbt import PopulationBasedTraining
        from ray.tune.schedulers import AsyncHyperBandScheduler, HyperBandForBOHB
        from ray.tune.search.sample import Domain
        from ray.tune.suggest import ConcurrencyLimiter
        from ray.tune.suggest.optuna import OptunaSearch
        from ray.tune.execution.placement_groups import PlacementGroupFactory
        assert Same is Tuner and tune.RunConfig is air.RunConfig is train.RunConfig
        assert all(hasattr(tune, name) for name in tune.__all__) and tune.search.BasicVariantGenerator
    """
    run_script(tmp_path, source, command=(sys.executable, "-m", "skate", "run"))


def grow(config):
    total = (tune.get_checkpoint() or tune.Checkpoint.from_dict({"total": 0})).to_dict()["total"]
    while True:
        total += config["x"]
        metrics = {"score": total, "node": skate.get_runtime_context().get_node_id(), "gpus": skate.get_gpu_ids()}
        print("step")
        tune.report(metrics, checkpoint=tune.Checkpoint.from_dict({"total": total}))
        assert tune.get_checkpoint().to_dict() == {"total": total}


def check_population(fit, trainable, **options):
    scheduler = PopulationBasedTraining(
        "training_iteration", perturbation_interval=2, custom_explore_fn=dict, synch=True
    )
    space, options = {"x": tune.grid_search([1, 2, 3])}, {"metric": "score", "mode": "max", **options}
    grid = fit(trainable, space, scheduler=scheduler, stop={"training_iteration": 4}, **options)
    assert [result.checkpoint.to_dict()["total"] for result in grid] == [12, 8, 12]
    return grid


@pytest.mark.conformance
def test_trials_are_paused_and_copied(cluster, fit):
    check_population(fit, grow)


@pytest.mark.conformance
def test_trials_are_stopped_retried_and_given_bundles(cluster, fit):
    def trainable(config, offset):
        if not Path("crashed").exists():
            Path("crashed").touch()
            os._exit(1)
        while True:
            tune.report({"score": skate.get(skate.remote(lambda x: x + offset).remote(config["x"]))})

    request = tune.PlacementGroupFactory([{"CPU": 1}, {"CPU": 1}])
    grid = fit(
        tune.with_resources(tune.with_parameters(trainable, offset=10), request),
        {"x": tune.grid_search([2, 1])},
        scheduler=ASHAScheduler(metric="score", mode="max", max_t=3),
        failure_config=tune.FailureConfig(max_failures=1),
    )
    assert [(result.metrics["score"], result.metrics["training_iteration"]) for result in grid] == [(12, 3), (11, 1)]


@pytest.fixture
def nodes():
    with Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "num_gpus": 0}) as nodes:
        nodes.workers = [nodes.add_node(num_cpus=1, num_gpus=1) for _ in range(2)]
        skate.init(nodes.address)
        yield nodes
        skate.shutdown()


def test_checkpoints_and_logs_cross_nodes_that_share_no_disk(nodes, fit, monkeypatch):
    monkeypatch.setattr(Inbox, "__reduce__", lambda inbox: (Inbox, (None,)))
    grid = check_population(fit, tune.with_resources(grow, {"cpu": 1, "gpu": 0.5}), log_to_file="log")
    rows = [row for result in grid for row in result.metrics_history]
    assert len({row["node"] for row in rows}) == 2 and all(len(row["gpus"]) == 1 for row in rows)
    assert [Path(result.path, "log").read_text() for result in grid] == ["step\n" * 4] * 3


def test_a_lost_nodes_trials_go_on_elsewhere(nodes, fit, tmp_path):
    class Saboteur(tune.Callback):
        def on_trial_result(self, trials, **info):
            if len(nodes.workers) == 2 and all(trial.last_result for trial in trials):
                nodes.remove_node(nodes.workers.pop())
                removed.touch()

    removed = tmp_path / "removed"
    options = {"callbacks": [Saboteur()], "failure_config": tune.FailureConfig(max_failures=2)}
    grid = fit(
        grow, {"x": 1}, num_samples=2, stop=lambda _, result: removed.exists() and result["score"] > 5, **options
    )
    assert not grid.errors and len({result.metrics["node"] for result in grid}) == 1
    assert all(result.metrics["score"] == result.metrics["training_iteration"] for result in grid)
