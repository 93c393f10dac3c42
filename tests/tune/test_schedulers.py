"""Each scheduler against its paper's rule, and on problems with known answers. No process is started."""

import math
import random
import statistics
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skate import tune
from skate.train._storage import Folder
from skate.tune.experiment import Trial
from skate.tune.schedulers import (
    ASHAScheduler,
    FIFOScheduler,
    HyperBandScheduler,
    MedianStoppingRule,
    PopulationBasedTraining,
)
from skate.tune.search import BasicVariantGenerator, ConcurrencyLimiter

GOAL = {"metric": "score", "mode": "max"}
NAN = math.nan


def steps_allowed(scheduler, curves):
    """Report each curve in turn, until it is stopped."""
    lengths = []
    for number, curve in enumerate(curves):
        trial = Trial("f", str(number), {}, Folder("/unused"))
        reports = ({"training_iteration": step, "score": value} for step, value in enumerate(curve, 1))
        verdicts = (scheduler.on_trial_result(None, trial, report) for report in reports)
        lengths.append(next((step for step, verdict in enumerate(verdicts, 1) if verdict == "STOP"), len(curve)))
    return lengths


class Stateful(tune.Trainable):
    def setup(self, config):
        self.state = 0.0

    def save_checkpoint(self, folder):
        return {"state": self.state}

    def load_checkpoint(self, checkpoint):
        self.state = checkpoint["state"]


class Flat(Stateful):
    def step(self):
        self.state += 1
        if self.config["x"] in self.config.get("fails", ()):
            raise ValueError("on purpose")
        return {"score": self.config["x"], "steps_remembered": self.state}


def lengths(grid):
    return [result.metrics.get("training_iteration", 0) for result in grid]


# ASHA


@given(st.lists(st.integers(0, 20), min_size=1, max_size=60), st.sampled_from([2, 3, 4]), st.booleans())
def test_asha_keeps_the_top_fraction_of_each_rung(scores, eta, is_max):
    rungs, expected = {eta**power: [] for power in range(3)}, []
    for score in scores:
        for time, seen in rungs.items():
            seen.append(score)
            if sum(other > score for other in seen) >= max(1, len(seen) // eta):
                expected.append(time)
                break
        else:
            expected.append(eta**3)
    scheduler = ASHAScheduler(metric="score", mode="max" if is_max else "min", max_t=eta**3, reduction_factor=eta)
    assert steps_allowed(scheduler, [[score if is_max else -score] * 100 for score in scores]) == expected


def test_asha_waits_out_the_grace_period_and_stops_nan():
    scheduler = ASHAScheduler(**GOAL, max_t=20, grace_period=5, reduction_factor=2)
    assert steps_allowed(scheduler, [[value] * 30 for value in (1, NAN, NAN, NAN, NAN, 0, 2)]) == [
        20,
        5,
        5,
        5,
        5,
        10,
        20,
    ]


def test_asha_shares_trials_among_brackets_that_start_later():
    scheduler = ASHAScheduler(**GOAL, max_t=9, reduction_factor=3, brackets=3)
    stopped_at = Counter(steps_allowed(scheduler, [[-number] * 9 for number in range(165)]))
    assert (stopped_at[1], stopped_at[3], stopped_at[9]) == (89, 44, 32)  # 9 to 4.5 to 3, and each one's first goes on


def test_asha_judges_a_restarted_trial_once():
    scheduler = ASHAScheduler(**GOAL, max_t=4, reduction_factor=2)
    assert steps_allowed(scheduler, [[1] * 4, [5] * 4, [0] * 4]) == [4, 4, 1]
    assert steps_allowed(scheduler, [[1] * 4, [5] * 4, [0] * 4]) == [4, 4, 1]


class Noisy(tune.Trainable):
    """A loss that falls towards a floor that the config sets, at a speed that it sets too."""

    def step(self):
        x, speed = self.config["x"], self.config["speed"]
        noise = random.Random(f"{x}/{self.iteration}").gauss(0, 0.005)
        return {"loss": (x - 0.3) ** 2 + math.exp(-speed * (self.iteration + 1)) + noise}


@pytest.mark.parametrize("seed", range(3))
def test_asha_matches_the_full_search_in_under_a_third_of_the_steps(in_process, fit, seed):
    def search(**options):
        space = {"x": tune.uniform(-1, 1), "speed": tune.uniform(0.15, 0.4)}
        searcher = BasicVariantGenerator(random_state=seed)
        return fit(Noisy, space, num_samples=50, search_alg=searcher, metric="loss", mode="min", **options)

    full = search(stop={"training_iteration": 27})
    early = search(scheduler=ASHAScheduler(max_t=27, reduction_factor=3))
    assert early.get_best_result().metrics["loss"] < full.get_best_result().metrics["loss"] + 0.02
    assert sum(lengths(early)) < sum(lengths(full)) / 3


# HyperBand


def test_hyperband_follows_the_bracket_table_for_81_and_3(in_process, fit):
    # (n_i, r_i) by Algorithm 1, whose brackets start with ceil(5 / (s + 1) * 3**s) configs.
    table = [
        [(81, 1), (27, 3), (9, 9), (3, 27), (1, 81)],
        [(34, 3), (11, 9), (3, 27), (1, 81)],
        [(15, 9), (5, 27), (1, 81)],
        [(8, 27), (2, 81)],
        [(5, 81)],
    ]
    scores = random.Random(0).sample(range(143), 143)
    results = list(fit(Flat, {"x": tune.grid_search(scores)}, scheduler=HyperBandScheduler(), **GOAL))
    for rounds in table:
        bracket, results = results[: rounds[0][0]], results[rounds[0][0] :]
        best_first = sorted(bracket, key=lambda result: -result.config["x"])
        assert lengths(best_first) == [max(r for n, r in rounds if rank < n) for rank in range(len(bracket))]
        assert [result.metrics["steps_remembered"] for result in best_first] == lengths(best_first)


@pytest.mark.parametrize(
    ("space", "options", "expected"),
    [
        ({"x": tune.grid_search([1, 4, 3, 2, 6, 5])}, {}, [1, 1, 1, 1, 9, 3]),
        ({"x": tune.grid_search([1, 4, 3, 2, 6, 5]), "fails": [6]}, {}, [1, 3, 1, 1, 0, 9]),
        ({"x": tune.grid_search([NAN, 1, NAN])}, {}, [1, 9, 1]),
        ({"x": tune.grid_search([1, 4, 3, 2, 6, 5])}, {"max_concurrent_trials": 1}, [1, 1, 1, 1, 9, 3]),
    ],
    ids=["part full", "a failure", "nan", "one at a time"],
)
def test_hyperband_finishes_a_bracket_that_is_short_of_trials(in_process, fit, space, options, expected):
    assert lengths(fit(Flat, space, scheduler=HyperBandScheduler(max_t=9), **GOAL, **options)) == expected


def test_hyperband_does_not_wait_for_a_searcher_that_waits_for_it(in_process, fit):
    searcher = ConcurrencyLimiter(BasicVariantGenerator(), 3)
    grid = fit(
        Flat, {"x": tune.grid_search(range(9))}, scheduler=HyperBandScheduler(max_t=9), search_alg=searcher, **GOAL
    )
    assert grid.num_terminated == 9 and grid.get_best_result().metrics["training_iteration"] == 9


# Median stopping


@given(st.lists(st.lists(st.integers(0, 9), min_size=6, max_size=6), min_size=1, max_size=12))
def test_the_median_rule_compares_the_best_so_far_with_running_averages(curves):
    seen = []
    for curve in curves:
        for step in range(1, 7):
            averages = [sum(other[:step]) / step for other in seen if len(other) >= step]
            if len(averages) >= 2 and max(curve[:step]) < statistics.median(averages):
                break
        seen.append(curve[:step])
    scheduler = MedianStoppingRule("training_iteration", **GOAL, grace_period=1, min_samples_required=2)
    assert steps_allowed(scheduler, curves) == list(map(len, seen))


def test_the_median_rule_waits_out_the_grace_period_and_stops_nan():
    scheduler = MedianStoppingRule("training_iteration", **GOAL, grace_period=3, min_samples_required=2)
    assert steps_allowed(scheduler, [[value] * 6 for value in (5, 7, 1, NAN, 9)]) == [6, 6, 3, 3, 6]


def test_a_soft_stop_puts_a_trial_last(in_process, fit):
    class Order(tune.Callback):
        finished = ()

        def on_trial_complete(self, trial, **info):
            self.finished += (trial.config["x"],)

    scheduler = MedianStoppingRule("training_iteration", grace_period=1, min_samples_required=1, hard_stop=False)
    options = {"stop": {"training_iteration": 3}, "max_concurrent_trials": 1, "callbacks": [order := Order()]}
    assert lengths(fit(Flat, {"x": tune.grid_search([5, 1, 9])}, scheduler=scheduler, **GOAL, **options)) == [3, 3, 3]
    assert order.finished == (5, 9, 1)


# Population-based training


class Climber(Stateful):
    """The best step is a tenth of the distance left, so no fixed one is good for long."""

    def step(self):
        left, rate = 1 - self.state, self.config["rate"]
        self.state += left * 0.2 * math.exp(-(math.log(rate / left) ** 2))
        return {"score": self.state}


def pbt(**options):
    defaults = {"perturbation_interval": 2, "hyperparam_mutations": {"x": tune.uniform(100, 200)}, "seed": 0}
    return PopulationBasedTraining("training_iteration", **defaults | options)


def test_synchronous_pbt_replaces_the_worst_quarter_by_perturbed_copies_of_the_best(in_process, fit):
    class Sum(Stateful):
        def step(self):
            self.state += self.config["x"]
            return {"score": self.state}

    scheduler = pbt(synch=True, resample_probability=0)
    space = {"x": tune.grid_search([float(x) for x in range(1, 9)])}
    grid = list(fit(Sum, space, scheduler=scheduler, stop={"training_iteration": 3}, **GOAL))
    assert [(result.config["x"], result.metrics["score"]) for result in grid[2:]] == [(x, 3 * x) for x in range(3, 9)]
    for result in grid[:2]:
        source = (result.metrics["score"] - result.config["x"]) / 2
        assert round(source, 6) in (7, 8) and round(result.config["x"] / source, 6) in (0.8, 1.2)
        assert [row["config"]["x"] in (1, 2) for row in result.metrics_history] == [True, True, False]


def test_pbt_mutates_each_kind_of_value_by_its_rule():
    mutations = {"real": lambda: -1.0, "whole": tune.randint(-2, -1), "deep": {"listed": [1, 2, 4, 8, 16]}}
    scheduler = pbt(hyperparam_mutations=mutations)
    made = [scheduler._explore({"real": 1.0, "whole": 10, "deep": {"listed": 2}}, mutations) for _ in range(2000)]
    shares = {value: count / 2000 for value, count in Counter(config["real"] for config in made).items()}
    assert shares == pytest.approx({-1: 0.25, 0.8: 0.375, 1.2: 0.375}, abs=0.03)
    assert {repr(config["whole"]) for config in made} == {"-2", "8", "12"}
    assert {value for value, _ in Counter(config["deep"]["listed"] for config in made).most_common(2)} == {1, 4}


def test_pbt_takes_turns_when_trials_outnumber_the_cpus(in_process, fit):
    class Watch(tune.Callback):
        widest_gap = most_running = 0

        def on_step_end(self, trials, **info):
            steps = [trial.last_result.get("training_iteration", 0) for trial in trials]
            self.widest_gap = max(self.widest_gap, max(steps) - min(steps))
            self.most_running = max(self.most_running, sum(trial.status == "RUNNING" for trial in trials))

    options = {"stop": {"training_iteration": 12}, "callbacks": [watch := Watch()], "num_samples": 6}
    grid = fit(Flat, scheduler=pbt(quantile_fraction=0), **GOAL, **options)
    assert [result.metrics["steps_remembered"] for result in grid] == [12] * 6
    assert all(100 <= result.config["x"] <= 200 for result in grid)
    assert (watch.most_running, watch.widest_gap) == (2, 2)


@pytest.mark.parametrize(("seed", "synch"), [(0, False), (1, False), (2, True)])
def test_pbt_beats_its_own_fixed_population(in_process, fit, seed, synch):
    def distance_left(**options):
        options |= {"search_alg": BasicVariantGenerator(random_state=seed), "stop": {"training_iteration": 45}}
        return 1 - fit(Climber, space, num_samples=8, **GOAL, **options).get_best_result().metrics["score"]

    space = {"rate": tune.loguniform(0.05, 1)}
    scheduler = pbt(
        hyperparam_mutations=space, perturbation_interval=3, perturbation_factors=(0.5, 1.5), seed=seed, synch=synch
    )
    assert distance_left(scheduler=scheduler) < distance_left() / 2


def widen(config):
    step = tune.get_checkpoint().to_dict()["step"] if tune.get_checkpoint() else 0
    while step < config["steps"]:
        step += 1
        made_by = {"step": step, "width": config["width"], "x": config["x"]}
        saved = None if step % config["every"] else tune.Checkpoint.from_dict(made_by)
        tune.report(made_by | {"score": config["width"] / step}, checkpoint=saved)


@pytest.mark.parametrize(("steps", "every", "synch"), [(2, 1, True), (2, 1, False), (4, 1, True), (3, 2, True)])
@pytest.mark.parametrize("keep", [None, 1])
def test_a_results_config_metrics_and_checkpoints_belong_together(in_process, fit, folder, steps, every, synch, keep):
    space = {"width": tune.grid_search([32, 24, 16, 8]), "steps": steps, "every": every, "shape": (1, 2)}
    keeping = tune.CheckpointConfig(keep, "score")
    grid = fit(widen, space, scheduler=pbt(synch=synch), checkpoint_config=keeping, max_concurrent_trials=1, **GOAL)
    restored = tune.Tuner.restore(folder, widen).fit()
    assert restored[3].config == grid[3].config
    for each in grid, restored, tune.ResultGrid(tune.ExperimentAnalysis(folder)):
        for result, trial in zip(each, each._experiment_analysis.trials, strict=True):
            read = tune.Result.from_path(result.path)
            made_by = [result.metrics, trial.config, read.config]
            made_by += [checkpoint.to_dict() for checkpoint, _ in result.best_checkpoints + read.best_checkpoints]
            assert {(one["width"], one["x"]) for one in made_by} == {(result.config["width"], result.config["x"])}
            if steps % every == 0:
                assert result.checkpoint.to_dict()["step"] == result.metrics["step"] == steps
    # The last was cloned. It is its old self if it never trained again, and otherwise offers only what it made since.
    assert (grid[3].config["width"], grid[3].checkpoint is None) == (8 if steps == 2 else 32, steps == 3)


def test_a_clone_that_is_interrupted_is_shown_as_it_was_and_goes_on_as_a_clone(in_process, fit, folder):
    class Budget(PopulationBasedTraining):
        def _exploit(self, controller, trial, best):
            super()._exploit(controller, trial, best)
            controller.halt("time_budget_s")

    scheduler = Budget("training_iteration", perturbation_interval=2, custom_explore_fn=dict, synch=True)
    space = {"width": tune.grid_search([32, 8]), "steps": 3, "every": 1, "x": 0}
    _, cut = fit(widen, space, scheduler=scheduler, checkpoint_config=tune.CheckpointConfig(1), **GOAL)
    assert (cut.config["width"], cut.checkpoint.to_dict()["width"], cut.end_reason) == (8, 8, "time_budget_s")
    _, clone = tune.Tuner.restore(folder, widen).fit()
    assert (clone.config["width"], clone.checkpoint.to_dict()["width"], clone.end_reason) == (32, 32, "finished")


# All of them


def test_a_scheduler_and_a_stopper_can_be_used_for_a_second_experiment(in_process, fit):
    options = {
        "scheduler": ASHAScheduler(max_t=4),
        "stop": tune.stopper.ExperimentPlateauStopper("score", top=6, std=9),
    }
    for mode, values in ("max", [9, 8, 7]), ("max", [3, 2, 1]), ("min", [1, 2, 3]):
        space = {"x": tune.grid_search(values)}
        assert lengths(fit(Flat, space, metric="score", mode=mode, max_concurrent_trials=1, **options)) == [4, 1, 1]


def test_a_scheduler_of_ones_own_can_pause_and_stop(in_process, fit):
    class Own(FIFOScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            return self.STOP if result["training_iteration"] == trial.config["x"] else self.PAUSE

    grid = fit(Flat, {"x": tune.grid_search([3, 1, 2])}, scheduler=Own())
    assert [result.metrics["steps_remembered"] for result in grid] == [3, 1, 2]


def test_a_scheduler_that_runs_nothing_ends_the_experiment(in_process, fit, caplog):
    class Idle(FIFOScheduler):
        def choose_trial_to_run(self, tune_controller):
            return None

    assert lengths(fit(Flat, {"x": 1}, scheduler=Idle())) == [0]
    assert "Idle has nothing to run" in caplog.text


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda fit: ASHAScheduler(max_t=2, grace_period=3), "beyond max_t"),
        (lambda fit: ASHAScheduler(reduction_factor=1), "above 1"),
        (lambda fit: HyperBandScheduler(mode="largest"), "mode must be"),
        (lambda fit: PopulationBasedTraining(), "needs hyperparam_mutations"),
        (lambda fit: pbt(hyperparam_mutations={"x": tune.grid_search([1])}), "must be a list"),
        (lambda fit: fit(Flat, scheduler=ASHAScheduler()), "needs a metric and a mode"),
        (lambda fit: fit(Flat, scheduler=pbt(), num_samples=-1, **GOAL), "cannot be -1"),
        (lambda fit: tune.schedulers.HyperBandForBOHB(), "OptunaSearch"),
    ],
)
def test_bad_options_are_refused(fit, make, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        make(fit)
