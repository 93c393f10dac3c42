"""Choosing, forecasting, and models that misbehave."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from statsforecast import models as statistical

from fleet.shops import Drift, Echo, Troubled, one, sales
from skate import fleet
from skate.fleet import Candidate, DataError, FleetError, UnknownSeriesError
from skate.fleet.models import Lags, SeasonalNaive

pytestmark = pytest.mark.usefixtures("shared")


def test_forecasts_and_intervals_equal_a_plain_loops(folder):
    table = sales().set_axis(["unique_id", "ds", "y"], axis=1)
    for name, model in {"ets": statistical.AutoETS(7), "theta": statistical.Theta(7)}.items():
        frame = fleet.fit(table, folder, models=name, season=7, windows=0, progress=False).predict()
        loop = [model.fit(rows["y"].to_numpy()).predict(7, level=[80]) for _, rows in table.groupby("unique_id")]
        assert list(frame) == ["unique_id", "ds", "forecast", "lower", "upper", "model"] and {*frame["model"]} == {name}
        for ours, theirs in {"forecast": "mean", "lower": "lo-80", "upper": "hi-80"}.items():
            np.testing.assert_array_equal(frame[ours], np.concatenate([each[theirs] for each in loop]))


def test_the_baselines_match_statsforecasts(fit):
    y = (table := sales(1))["units"].to_numpy()
    for name, model in {"naive": statistical.Naive(), "seasonal_naive": statistical.SeasonalNaive(7)}.items():
        frame, expected = fit(table, models=name, season=7).predict(horizon=16, level=95), model.fit(y)
        np.testing.assert_allclose(frame["upper"], expected.predict(16, level=[95])["hi-95"])


def test_each_series_gets_the_model_that_a_plain_backtest_picks(fit):
    table, models = sales(16), {"Drift": Drift(), "SeasonalNaive": SeasonalNaive(7)}

    def error(model, y):
        errors = []
        for origin in (len(y) - 21, len(y) - 14, len(y) - 7)[1:]:  # the first would have under half to train on
            model.fit(y[:origin], None)
            errors += [*(y[origin : origin + 7] - model.predict(7, None))]
        return np.sqrt(np.mean(np.square(errors)) / np.mean(np.diff(y) ** 2))

    errors = pd.DataFrame(
        {name: error(model, rows["units"].to_numpy()) for name, model in models.items()}
        for _, rows in table.groupby("shop")
    )
    series = (fitted := fit(table, models=list(models.values()), season=7, horizon=7, windows=3)).series()
    assert series["model"].tolist() == errors.idxmin(axis=1).tolist() and series["model"].nunique() == 2
    np.testing.assert_allclose(series[["rmsse", "baseline_rmsse"]].T, [errors.min(axis=1), errors["SeasonalNaive"]])
    assert fitted.status().median_ratio == pytest.approx((series["rmsse"] / series["baseline_rmsse"]).median())


def test_a_slow_seller_is_not_forecast_as_zero(fit):
    models = [statistical.ZeroModel(), statistical.HistoricAverage()]
    assert fit(one(range(80), [0, 0, 0, 4] * 20), models=models, horizon=8).predict()["forecast"].tolist() == [1] * 8


def test_nothing_is_negative_for_a_series_that_never_was(fit):
    falling = np.arange(20.0)[::-1] + 1
    fitted = fit(pd.concat([one(range(20), falling), one(range(20), falling - 2, "b")]))
    for options in ({}, {"horizon": 9}):
        lowest = fitted.predict(**options).groupby("shop")[["forecast", "lower", "upper"]].min()
        assert (lowest.loc["a"] == 0).all() and (lowest.loc["b"] < 0).all()
    assert fitted.predict(["a"], observations=one([20], [-1.0]))["forecast"].tolist() == [-2, -3, -4]


def test_a_forecast_that_explodes_is_out_of_the_running(fit):
    table = one(range(62), [0.0] * 50 + [1] + [0] * 7 + [1, 2, 6, 40])
    fitted = fit(table, models="ridge", season=7, horizon=28)
    assert fitted.predict()["forecast"].max() == 40 and fitted.status().states == {"exploded": 1}
    assert "never passed 40" in str(fitted.status())
    assert fit(table, models=["ridge", Drift()], season=7, horizon=28).status().models == {"Drift": 1}
    doubling = fit(one(range(20), 2.0 ** np.arange(20)), models=Lags(LinearRegression(), 1), horizon=1)
    assert doubling.predict(horizon=2)["forecast"].tolist() == pytest.approx([2**20, 2**21])
    assert doubling.predict(horizon=50)[["forecast", "model"]].values.tolist() == [[2**19, "naive"]] * 50


def test_a_series_that_is_too_short_for_its_season_says_so(fit):
    table = pd.concat(one(range(length), shop=f"{length:02}") for length in (9, 20, 24))
    for model, states in {
        "seasonal_naive": ["short", "fitted", "fitted"],
        "ridge": ["short", "short", "fitted"],
    }.items():
        series = fit(table, models=model, season=12).series()
        assert series["state"].tolist() == states and {*series["model"]} == {model}
        assert "a season of 12" in series["error"][0]
    assert fit(one(range(8), [5, 7, 6, 8] * 2), models="ets", season=52, windows=0).status().models == {"ets": 1}


def test_a_backtest_sees_nothing_of_what_it_forecasts_even_through_a_gap(fit):
    table = one(range(12), [5.0] * 8 + [np.nan, 1000, np.nan, 1000])
    assert fit(table, models="naive", windows=1).series()["mae"].item() == 995


def test_a_series_that_fails_hangs_or_crashes_gets_the_baseline_and_the_rest_go_on(fit):
    troubles = {"raises": 10, "exits": 20, "crashes": 30, "hangs": 40, "nan": 50}
    fitted = fit(sales(60), models=Troubled(**troubles), season=7, timeout_s=2)
    series = fitted.series().set_index("shop")
    failed = series[series["state"] == "failed"]
    assert list(failed.index) == ["010", "020", "030", "040", "050"] and {*failed["model"]} == {"seasonal_naive"}
    for error, cause in zip(failed["error"], ["no <b>sales", "SystemExit", "SIGSEGV", "timeout_s", "NaN"], strict=True):
        assert cause in error
    assert fitted.status().states == {"fitted": 55, "failed": 5}
    assert fitted.predict(["040"])["forecast"].tolist() == sales(60).query("shop == '040'")["units"][-7:-4].tolist()


def test_a_candidates_failure_leaves_the_others_in_the_running(fit):
    status = fit(sales(), models=[Troubled(raises=1), Echo()]).status()
    assert (status.states, status.models, status.with_errors) == ({"fitted": 3}, {"Troubled": 2, "Echo": 1}, 1)
    assert "Troubled: ArithmeticError" in str(status)


def test_short_and_empty_series_get_the_baseline(fit):
    table = pd.concat([one(range(9)), one([3], [7.0]).assign(shop="new"), one([3], [np.nan]).assign(shop="none")])
    fitted = fit(table, season=4, horizon=1)
    assert fitted.series()["state"].tolist() == ["fitted", "short", "short"]
    np.testing.assert_array_equal(fitted.predict()["forecast"], [9, 7, np.nan])


def test_nothing_is_published_if_every_series_fails(fit):
    before = fit(sales(1))
    with pytest.raises(FleetError, match=r"No series could be fitted.*ArithmeticError"):
        fit(sales(1), models=Troubled(raises=0))
    assert before.status().models == {"Drift": 1}


@pytest.fixture
def priced():
    price = np.random.default_rng(0).random(40) * 10
    return one(pd.date_range("2024-01-01", periods=40), 50 - 3 * price).assign(price=price)


def test_future_regressors(fit, priced, tmp_path):
    fitted = fit(priced[:30], regressors="price", models=Lags(LinearRegression(), 2))
    future = priced[30:].drop(columns="units")
    np.testing.assert_allclose(fitted.predict(future=future)["forecast"], priced["units"][30:33])
    future.to_csv(tmp_path / "f.csv", sep=";", decimal=",", index=False)
    later = fitted.predict(future=tmp_path / "f.csv", observations=priced[:34], horizon=6)
    np.testing.assert_allclose(later["forecast"], priced["units"][34:])
    with pytest.raises(DataError, match="shop='a' needs the regressor 'price' at 2024-02-10"):
        fitted.predict(future=future, horizon=11)


def test_the_default_model_uses_regressors_and_one_that_cannot_is_refused(fit, priced):
    table = pd.concat([priced[:37], priced[35:37].assign(shop="new")])
    frame = fit(table, regressors="price", models=None).predict(future=priced)
    np.testing.assert_allclose(frame["forecast"], [*priced["units"][37:], *[priced["units"][36]] * 3], rtol=0.02)
    for model in ("theta", "ridge,seasonal_naive", statistical.AutoETS()):
        with pytest.raises(ValueError, match="cannot use regressors"):
            fit(priced, regressors="price", models=model)


def test_new_observations_move_a_forecast_on_without_a_refit(fit):
    table = sales(1, 42)
    y, fitted = table["units"].to_numpy(), fit(table[:35], models="theta", season=7)
    before, moved = fitted.predict(), fitted.predict(observations=table[30:])
    np.testing.assert_allclose(moved["forecast"], statistical.Theta(7).fit(y[:35]).forward(y, 3)["mean"])
    assert str(moved["day"][0].date()) == "2024-02-12"
    pd.testing.assert_frame_equal(fitted.predict(observations=table[:35]), before)
    with pytest.raises(UnknownSeriesError, match="shop='0'"):
        fitted.predict(observations=table.assign(shop=0))
    with pytest.raises(DataError, match=r"Echo .* cannot take new observations"):
        fit(table[:35], models=Echo()).predict(observations=table)


def test_observations_are_put_on_the_fleets_clock(fit):
    times = pd.date_range("2024-03-20", periods=14, tz="Europe/Berlin")
    fitted = fit(one(times[:10]))
    for new in (times.tz_convert("UTC"), times.tz_localize(None)):
        assert fitted.predict(observations=one(new)[:13], horizon=1).iloc[0, 1:3].tolist() == [times[13], 13]


def test_many_models_are_run_in_tasks(fit):
    fitted = fit(sales(120, 8))
    pd.testing.assert_frame_equal(
        fitted.predict(horizon=4).groupby("shop").head(3).reset_index(drop=True), fitted.predict()
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"models": "ets,thetta"}, ValueError, "Did you mean 'theta'"),
        ({"models": [Drift(), Drift()]}, ValueError, "Tell them apart"),
        ({"models": Drift}, TypeError, "an instance"),
        ({"models": LinearRegression()}, TypeError, "Lags"),
        ({"models": Candidate(Troubled(lock=iter(())))}, TypeError, "params="),
        ({"models": "naive,theta", "windows": 0}, ValueError, "windows"),
        ({"level": 0.95}, ValueError, "percentage"),
        ({"horizon": 10**6}, ValueError, "10,000"),
        ({"freq": "fortnight"}, ValueError, "freq"),
        ({"target": "day"}, ValueError, "must all differ"),
        ({"num_gpus": 1}, Exception, "GPU"),
    ],
)
def test_misuse_is_explained(fit, options, error, message):
    with pytest.raises(error, match=message):
        fit(sales(1), **options)
