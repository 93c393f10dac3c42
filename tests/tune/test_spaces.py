import math
import random
import statistics

import numpy as np
import pytest

from skate import tune
from skate.tune.search import BasicVariantGenerator


def configs(space, num_samples=1, **options):
    searcher = BasicVariantGenerator(**{"random_state": 0} | options)
    searcher.set_search_properties(None, None, space)
    return [searcher.suggest(str(number)) for number in range(searcher._trials_for(num_samples))]


@pytest.mark.parametrize(
    ("domain", "values"),
    [
        (tune.randint(1, 4), {1, 2, 3}),
        (tune.randint(-2, 0), {-2, -1}),
        (tune.qrandint(2, 8, 2), {2, 4, 6, 8}),
        (tune.qrandint(1, 10, 4), {4, 8}),
        (tune.lograndint(1, 4), {1, 2, 3}),
        (tune.qlograndint(2, 8, 2), {2, 4, 6, 8}),
        (tune.quniform(0.1, 0.4, 0.1), {0.1, 0.2, 0.3, 0.4}),
        (tune.qloguniform(0.5, 2, 0.5), {0.5, 1.0, 1.5, 2.0}),
        (tune.choice(["a", "b"]), {"a", "b"}),
        (tune.choice(np.array([3, 5])), {3, 5}),
    ],
    ids=lambda value: repr(sorted(value) if isinstance(value, set) else value),
)
def test_a_discrete_domain_gives_exactly_its_values(domain, values):
    drawn = {config["x"] for config in configs({"x": domain}, 300)}
    assert drawn == values
    assert set(map(type, drawn)) == set(map(type, values))


def test_continuous_domains_have_their_distributions():
    space = {"u": tune.uniform(2, 4), "log": tune.loguniform(1e-4, 1), "n": tune.randn(5, 2), "q": tune.qrandn(0, 3, 2)}
    columns = {name: [config[name] for config in configs(space, 2000)] for name in space}
    assert min(columns["u"]) >= 2 and max(columns["u"]) <= 4
    assert statistics.quantiles(columns["u"]) == pytest.approx([2.5, 3, 3.5], abs=0.08)
    assert statistics.quantiles(map(math.log10, columns["log"])) == pytest.approx([-3, -2, -1], abs=0.15)
    assert (statistics.mean(columns["n"]), statistics.stdev(columns["n"])) == pytest.approx((5, 2), abs=0.15)
    assert {-4, 0, 4} <= set(columns["q"]) <= set(range(-20, 20, 2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tune.uniform(2, 1), "holds no value"),
        (lambda: tune.randint(3, 3), "holds no value"),
        (lambda: tune.quniform(0.1, 0.2, 1), "holds no value"),
        (lambda: tune.loguniform(0, 1), "must start above 0"),
        (lambda: tune.uniform(0, math.inf), "finite bounds"),
        (lambda: tune.uniform("0", 1), "must be numbers"),
        (lambda: tune.quniform(0, 1, 0), "above 0"),
        (lambda: tune.randn(0, -1), "sd above 0"),
        (lambda: tune.choice([]), "at least one"),
        (lambda: tune.grid_search("abc"), "list of values"),
        (lambda: tune.sample_from(3), "needs a function"),
        (lambda: configs({"a": tune.choice([tune.grid_search([1])])}), "inside a random choice"),
        (lambda: configs({"a": 1}, points_to_evaluate=[{"b": 1}]), r"has 'b'.*\['a'\]"),
        (lambda: configs({"a": tune.sample_from(lambda config: config["a"])}), "depends on its own value"),
    ],
)
def test_a_bad_space_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_domain_samples_by_itself():
    domain = tune.uniform(0, 1)
    assert domain.sample(random_state=1) == domain.sample(random_state=1) != domain.sample(random_state=2)
    assert domain.sample(size=3, random_state=np.random.default_rng(0)).shape == (3,)
    assert tune.sample_from(lambda spec: spec.config.x + 1).sample({"x": 1}) == 2


def test_each_sample_covers_the_grid_with_fresh_draws():
    space = {"a": tune.grid_search([1, 2]), "b": {"c": {"grid_search": ["x", "y", "z"]}}, "r": tune.uniform(0, 1)}
    made = configs(space, 2)
    assert [(each["a"], each["b"]["c"]) for each in made] == [(a, c) for c in "xyz" for a in (1, 2)] * 2
    assert len({each["r"] for each in made}) == 12
    assert len({each["r"] for each in configs(space, 2, constant_grid_search=True)}) == 2


def test_a_huge_grid_is_never_built():
    searcher = BasicVariantGenerator()
    searcher.set_search_properties(None, None, {name: tune.grid_search(range(10**12)) for name in "abc"})
    assert searcher._trials_for(1) == 10**36
    assert [searcher.suggest(name) for name in "01"] == [{"a": 0, "b": 0, "c": 0}, {"a": 1, "b": 0, "c": 0}]


def test_spaces_nest_in_containers_choices_and_grids():
    space = {
        "layers": [tune.choice([8]), (tune.randint(1, 2), 5)],
        "model": tune.grid_search(
            [{"depth": tune.grid_search([1, 2])}, {"width": tune.choice([{"w": tune.randint(7, 8)}])}]
        ),
    }
    made = configs(space)
    assert [each["model"] for each in made] == [{"depth": 1}, {"depth": 2}, {"width": {"w": 7}}]
    assert made[0]["layers"] == [8, (1, 5)]


def test_sample_from_reads_other_values_in_any_order_and_spelling():
    space = {
        "d": tune.sample_from(lambda spec: spec.config.inner.c + spec["config"]["b"]),
        "inner": {"c": tune.sample_from(lambda config: config["b"] * 10)},
        "b": tune.sample_from(lambda config: config.get("a") + 1),
        "a": tune.grid_search([1, 2]),
        "copy": tune.sample_from(lambda config: config["inner"]),
        "pair": [tune.sample_from(lambda: 4), tune.sample_from(lambda config: tune.choice([config["pair"][0]]))],
    }
    assert configs(space)[1] == {"a": 2, "b": 3, "inner": {"c": 30}, "d": 33, "copy": {"c": 30}, "pair": [4, 4]}


def test_points_come_first_and_count_as_samples():
    space = {"a": tune.grid_search([1, 2]), "n": {"b": tune.randint(0, 1)}}
    made = configs(space, 3, points_to_evaluate=[{"a": 9, "n/b": 5}, {"n": {"b": 7}}])
    assert [(each["a"], each["n"]["b"]) for each in made] == [(9, 5), (1, 7), (2, 7), (1, 0), (2, 0)]


def test_a_seed_repeats_a_search_and_so_does_numpys():
    space = {"x": tune.uniform(0, 1)}
    assert configs(space, 5, random_state=3) == configs(space, 9, random_state=3)[:5] != configs(space, 5)
    runs = []
    for seed in (1, 1, 2):
        np.random.seed(seed)
        random.seed()
        runs.append(configs(space, 3, random_state=None))
    assert runs[0] == runs[1] != runs[2]
