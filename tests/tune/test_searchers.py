import importlib
import math
import statistics

import optuna
import pytest
from hyperopt import hp

from skate import tune
from skate.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Searcher
from skate.tune.search.hyperopt import HyperOptSearch
from skate.tune.search.optuna import OptunaSearch

GOAL = {"metric": "loss", "mode": "min"}
SEARCHERS = {
    "random": lambda seed=0, **options: BasicVariantGenerator(random_state=seed, **options),
    "optuna": lambda seed=0, **options: OptunaSearch(seed=seed, **options),
    "hyperopt": lambda seed=0, **options: HyperOptSearch(random_state_seed=seed, n_initial_points=10, **options),
}
each_searcher = pytest.mark.parametrize("make", SEARCHERS.values(), ids=list(SEARCHERS))


def search(searcher, space, loss, count, mode="min"):
    searcher.set_search_properties("loss", mode, space)
    made = []
    for number in range(count):
        made.append(searcher.suggest(str(number)))
        searcher.on_trial_complete(str(number), {"loss": loss(made[-1])})
    return made


@each_searcher
def test_every_kind_of_space_is_searched_within_its_bounds(make):
    space = {
        "real": tune.uniform(1, 2),
        "log": tune.qloguniform(0.5, 2, 0.5),
        "whole": tune.randint(0, 3),
        "stepped": tune.qrandint(2, 6, 2),
        "normal": tune.randn(100, 1),
        "twice": tune.sample_from(lambda config: 2 * config["whole"]),
        "layers": [tune.lograndint(1, 4), 7],
        "model": tune.choice([{"depth": tune.randint(1, 3)}, {"act": tune.choice([abs, (1, 2), None])}]),
    }
    made = search(make(), space, lambda config: 0.0, 40)
    assert all(1 <= each["real"] <= 2 and 94 < each["normal"] < 106 for each in made)
    assert all(each["twice"] == 2 * each["whole"] and each["layers"] in ([1, 7], [2, 7], [3, 7]) for each in made)
    assert {each["log"] for each in made} <= {0.5, 1, 1.5, 2}
    assert {repr(each["whole"]) for each in made} == {"0", "1", "2"} and {each["stepped"] for each in made} == {2, 4, 6}
    models = {item for each in made for item in each["model"].items()}
    assert {name for name, _ in models} == {"depth", "act"}
    assert models <= {("depth", 1), ("depth", 2), ("act", abs), ("act", (1, 2)), ("act", None)}
    assert made == search(make(), space, lambda config: 0.0, 40)


@each_searcher
def test_points_to_evaluate_come_first(make):
    space = {"x": tune.uniform(0, 1), "deep": {"shape": tune.choice([(1,), (2, 3)]), "n": tune.randn()}}
    point = {"x": 0.25, "deep": {"shape": (2, 3), "n": pytest.approx(0.5)}}
    searcher = make(points_to_evaluate=[{"x": 0.25, "deep": {"shape": (2, 3), "n": 0.5}}])
    assert search(searcher, space, lambda config: 0.0, 2)[0] == point


@pytest.mark.parametrize(("name", "mode"), [("optuna", "min"), ("optuna", "max"), ("hyperopt", "max")])
def test_a_model_beats_random_search(name, mode):
    def distance(config):
        return (config["x"] - 2) ** 2 + (math.log10(config["rate"]) + 3) ** 2 + 3 * (config["kind"] != "b")

    def typical_best(make):
        space = {"x": tune.uniform(-10, 10), "rate": tune.loguniform(1e-6, 1), "kind": tune.choice(list("abc"))}
        sign = 1 if mode == "min" else -1
        runs = [search(make(seed), space, lambda config: sign * distance(config), 60, mode) for seed in range(5)]
        return statistics.median(min(map(distance, made)) for made in runs)

    assert typical_best(SEARCHERS[name]) < typical_best(SEARCHERS["random"]) / 2


def square(config):
    if config["x"] > 0.8:
        raise ValueError("on purpose")
    return {"loss": math.nan if config["x"] < 0.2 else config["x"] ** 2, "gain": config["x"]}


@each_searcher
def test_failures_and_nan_do_not_upset_a_searcher(in_process, fit, make):
    grid = fit(square, {"x": tune.uniform(0, 1), "constant": 3}, search_alg=make(), num_samples=25, **GOAL)
    assert grid.num_errors == sum(result.config["x"] > 0.8 for result in grid) > 0
    assert grid.get_best_result().config == {"x": min(x for r in grid if (x := r.config["x"]) >= 0.2), "constant": 3}


def by_run(trial):
    trial.suggest_float("x", 0.3, 0.4)
    return {"extra": 1}


@pytest.mark.parametrize(
    "make",
    [
        lambda: OptunaSearch(by_run, **GOAL),
        lambda: OptunaSearch({"x": optuna.distributions.FloatDistribution(0.3, 0.4), "extra": 1}, **GOAL),
        lambda: OptunaSearch(
            {"x": tune.uniform(0.3, 0.4), "extra": 1}, sampler=optuna.samplers.RandomSampler(), **GOAL
        ),
        lambda: HyperOptSearch(
            {"x": hp.uniform("x", 0.3, 0.4), "extra": hp.choice("e", [1])},
            points_to_evaluate=[{"x": 0.35, "extra": 1}],
            **GOAL,
        ),
    ],
)
def test_a_searcher_may_have_a_space_of_its_own(in_process, fit, make):
    grid = fit(square, {"constant": 3}, search_alg=make(), num_samples=3)
    assert [result.config for result in grid] == [{"x": pytest.approx(0.35, abs=0.05), "extra": 1, "constant": 3}] * 3
    with pytest.raises(ValueError, match="has a space of its own"):
        fit(square, {"y": tune.uniform(0, 1)}, search_alg=make())


def test_optuna_finds_a_pareto_front(in_process, fit):
    def trade_off(config):
        return {"cost": config["x"] + config["waste"], "gain": config["x"]}

    searcher = OptunaSearch(metric=["cost", "gain"], mode=["min", "max"], seed=0)
    grid = fit(trade_off, {"x": tune.uniform(0, 1), "waste": tune.choice([0, 2])}, search_alg=searcher, num_samples=30)
    front = {trial.params["x"] for trial in searcher.study.best_trials}
    assert front >= {result.config["x"] for result in grid if not result.config["waste"]}
    assert len(front) < 30
    assert grid.get_best_result("gain").config["x"] == max(front)


def test_optuna_starts_from_rewards_that_are_known(tmp_path):
    searcher = OptunaSearch(points_to_evaluate=[{"x": 0.5}], evaluated_rewards=[-1.0])
    assert search(searcher, {"x": tune.uniform(0, 1)}, lambda config: 0.0, 1) != [{"x": 0.5}]
    searcher.save(tmp_path / "saved")
    (other := OptunaSearch()).restore(tmp_path / "saved")
    assert (other.study.best_params, len(other.study.trials)) == ({"x": 0.5}, 2)


def test_sweeps_that_share_an_optuna_storage_keep_their_own_goals(tmp_path):
    def study_after(mode, **options):
        searcher = OptunaSearch(storage=storage, **options)
        search(searcher, {"x": tune.uniform(0, 1)}, lambda config: config["x"], 3, mode)
        return searcher.study.study_name, searcher.study.direction.name, len(searcher.study.trials)

    storage = f"sqlite:///{tmp_path}/studies.db"
    assert [study_after("min"), study_after("max")] == [("optuna", "MINIMIZE", 3), ("optuna-2", "MAXIMIZE", 3)]
    assert study_after("min", study_name="optuna") == ("optuna", "MINIMIZE", 6)
    for mode, options in ("max", {}), ("min", {"metric": "seconds"}):
        with pytest.raises(ValueError, match=r"has the modes \['min'\] for \['loss'\].*another study_name"):
            study_after(mode, study_name="optuna", **options)


@pytest.mark.parametrize("name", ["optuna", "hyperopt"])
def test_what_a_searcher_knows_is_not_used_for_another_goal(name, tmp_path):
    search(searcher := SEARCHERS[name](), space := {"x": tune.uniform(0, 1)}, lambda config: 0.0, 1)
    search(searcher, space, lambda config: 0.0, 1)
    with pytest.raises(ValueError, match=r"about mode='min'.*new searcher"):
        search(searcher, space, lambda config: 0.0, 1, "max")
    searcher.save(tmp_path / "saved")
    with pytest.raises(ValueError, match="about metric='loss'"):
        SEARCHERS[name](metric="gain").restore(tmp_path / "saved")


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("num_samples", [6, -1])
@pytest.mark.parametrize(
    "make",
    [lambda: optuna.samplers.GridSampler({"x": [0.3, 0.5, 0.9], "n": [0, 1]}), optuna.samplers.BruteForceSampler],
)
def test_an_exhaustive_sampler_gives_each_point_once(in_process, fit, folder, make, num_samples):
    searcher, space = OptunaSearch(sampler=make()), {"x": tune.choice([0.3, 0.5, 0.9]), "n": tune.randint(0, 2)}
    grid = fit(square, space, search_alg=searcher, num_samples=num_samples, **GOAL)
    points = sorted((result.config["x"], result.config["n"]) for result in grid)
    assert points == [(x, n) for x in (0.3, 0.5, 0.9) for n in (0, 1)]
    assert (len(searcher.study.trials), searcher.study.best_params["x"]) == (6, 0.3)
    assert len(tune.Tuner.restore(folder, square, num_samples=10).fit()) == 6


class Countdown(Searcher):
    def __init__(self):
        super().__init__()
        self.left, self.heard = 5, []

    def suggest(self, trial_id):
        self.left -= 1
        self.heard.append("suggest")
        return {"x": self.left / 10 + 0.2} if self.left >= 0 else Searcher.FINISHED

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.heard.append(result["config/x"])


@pytest.mark.parametrize(("limit", "batch", "pattern"), [(1, False, "s.s.s.s.s.s"), (2, True, "ss..ss..ss.")])
def test_a_searcher_of_ones_own_is_limited_and_can_finish(in_process, fit, limit, batch, pattern):
    grid = fit(square, search_alg=ConcurrencyLimiter(searcher := Countdown(), limit, batch), num_samples=-1, **GOAL)
    assert "".join("s" if each == "suggest" else "." for each in searcher.heard)[: len(pattern) - 2] == pattern[:-2]
    assert sorted(each for each in searcher.heard if each != "suggest") == sorted(result.config["x"] for result in grid)
    assert len(grid) == 5


@pytest.mark.parametrize(
    "name", ["search.bayesopt.BayesOptSearch", "suggest.bayesopt.BayesOptSearch", "search.ax.AxSearch"]
)
def test_other_searchers_point_to_optuna(name):
    module, _, searcher = f"skate.tune.{name}".rpartition(".")
    with pytest.raises(NotImplementedError, match=f"{searcher}.*OptunaSearch"):
        getattr(importlib.import_module(module), searcher)(metric="loss")


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({"x": tune.grid_search([1])}, {"search_alg": "optuna", **GOAL}, "cannot search the grid at 'x'"),
        ({"x": 1}, {"search_alg": "optuna", **GOAL}, "nothing to search"),
        ({"x": tune.uniform(0, 1)}, {"search_alg": "hyperopt"}, "needs a metric and a mode"),
        ({}, {"search_alg": "bohb"}, "Use 'optuna'"),
    ],
)
def test_a_search_that_cannot_work_is_refused(fit, space, options, message):
    with pytest.raises(ValueError, match=message):
        fit(square, space, **options)
