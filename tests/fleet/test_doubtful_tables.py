"""Tables that invite a wrong forecast. Each gives the right one, or an error whose advice does."""

import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest

from fleet.shops import Echo, one
from skate.fleet import DataError
from skate.fleet._candidates import BUILT_IN
from skate.fleet._series import filled

pytestmark = pytest.mark.usefixtures("shared")

DAYS = pd.date_range("2024-01-01", periods=84)
SHOPS = pd.concat([one(DAYS, 100.0, f"s{n}") for n in range(6)], ignore_index=True)


class Regressor:
    """Forecasts the first regressor."""

    def fit(self, y, X):
        pass

    def predict(self, horizon, X):
        return X[:, 0]


def test_a_promotion_is_a_flag_or_mostly_zero():
    columns = [[1, 1, 1, 1, 1], [0, 10, 12, np.nan, 11], [0, 0, 0.2, np.nan, 0], [0, 1, 1, np.nan, 1]]
    assert filled(np.array(columns).T)[1][3].tolist() == [12, 0, 0]


def test_a_blank_future_promotion_is_off_but_a_price_and_a_row_are_needed(fit):
    table = one(range(70), 9.0).assign(promo=[1, *[np.nan] * 69], price=4)
    future = one(range(70, 73)).assign(promo=[np.nan, 1, np.nan], price=4)
    fitted = fit(table, regressors=["promo", "price"], models=Regressor())
    assert fitted.predict(future=future)["forecast"].tolist() == [0, 1, 0]
    for lacking, name in ((future.assign(price=np.nan), "price"), (future[:2], "promo")):
        with pytest.raises(DataError, match=f"needs the regressor '{name}'"):
            fitted.predict(future=lacking)


def test_a_few_rows_do_not_move_the_tables_end(fit):
    later = DAYS[-1:] + pd.Timedelta(days=20)
    for missing in (None, "zero"):
        with pytest.raises(DataError, match=r"shop='s3' has a row at 2024-04-13.*end at 2024-03-24.*--ends own"):
            fit(pd.concat([SHOPS, one(later, 1.0, "s3")]), missing=missing)
    assert (
        fit(pd.concat([SHOPS, one(later, 1.0, "s3")]), missing="zero", ends="own").predict(["s0"])["forecast"][0] == 100
    )
    reopened = pd.concat([SHOPS, *(one(later, 100.0, f"s{n}") for n in range(6))])
    for table in (reopened, reopened[reopened["shop"] == "s0"]):
        assert str(fit(table, missing="zero").predict()["day"][0].date()) == "2024-04-14"
    for seed in range(3):
        slow = SHOPS.sample(frac=0.1, random_state=seed)
        assert fit(slow, missing="zero").predict()["day"][0] == slow["day"].max() + DAYS.freq


def test_a_partly_loaded_last_day_is_left_out(fit):
    fitted = fit(SHOPS[(SHOPS["day"] < DAYS[-1]) | (SHOPS["shop"] > "s3")], missing="zero", horizon=1)
    frame = fitted.predict()
    assert ({*frame["forecast"]}, {*frame["day"]}) == ({100}, {DAYS[-1]})
    assert "1 last steps left out" in str(fitted.status())


def test_how_one_file_was_written_does_not_misread_the_next(fit, tmp_path):
    path, table = tmp_path / "t.csv", one(range(9), 1.234, "Köln")
    table.to_csv(path, index=False, encoding="cp1252", sep=";", decimal=",")
    fitted = fit(path, encoding="cp1252", decimal=",")
    assert fitted.predict(observations=path, decimal=",")["shop"][0] == "Köln"
    for encoding in ("utf-8", "cp1252"):
        table.to_csv(path, index=False, encoding=encoding, sep=";", decimal=",")
        assert fit(path, remember=True).predict().loc[0, ["shop", "forecast"]].tolist() == ["Köln", 1.234]
    with pytest.raises(DataError, match="--encoding cp1252"):
        fit(path)
    table.to_csv(path, index=False)
    with pytest.raises(DataError, match="--decimal"):
        fit(path, remember=True)
    table.assign(units=1.5).to_csv(path, index=False)
    assert fit(path, remember=True).predict()["forecast"][0] == 1.5
    with pd.ExcelWriter(book := tmp_path / "t.xlsx") as writer:
        for name in "ab":
            table.assign(units=1).to_excel(writer, sheet_name=name, index=False)
    fit(book, sheet=1)
    with pytest.raises(DataError, match="sheet"):
        fit(book, remember=True)


@pytest.mark.parametrize(
    ("times", "complaint"),
    [
        ([202351, 202352, 202353, 202401], "'202353' is week 53"),
        (["2023-W51", "2023-W52", "2023-W53"], "'2023-W53' is week 53"),
        (pd.Timestamp("2021-01-02") + pd.to_timedelta(np.cumsum([28, 28, 35] * 14), "D"), "four or five weeks apart"),
    ],
)
def test_fiscal_periods_can_be_consecutive_steps(fit, seen, times, complaint):
    table, count = one(times), len(times)
    with pytest.raises(DataError, match=f"{complaint}.*--date-format order"):
        fit(table)
    assert seen(table[::-1], count, date_format="order") == ([*range(count)], [str(count + 1), str(count + 2)])
    with pytest.raises(DataError, match="cannot place new ones"):
        fit(table, date_format="order").predict(observations=table)


@pytest.mark.parametrize("end", ["2024-10-26 12:00", "2024-10-29 12:00", "2024-03-30 12:00", "2024-04-02 12:00"])
def test_a_season_of_hours_follows_the_wall_and_forecasts_skip_no_hour(fit, end):
    hours = pd.date_range(end=end, periods=240, freq="h", tz="Europe/Berlin")
    following = pd.date_range(hours[-1], periods=25, freq="h")[1:]
    table, future = (one(times, times.hour).assign(price=times.hour + 1) for times in (hours, following))
    fitted = fit(table, models="seasonal_naive", horizon=24)
    for frame in (fitted.predict(), fit(table[:-100], models="seasonal_naive", horizon=24).predict(observations=table)):
        assert frame["day"].tolist() == [*following] and frame["forecast"].tolist() == pytest.approx([*following.hour])
    priced = fit(table, regressors="price", models=Regressor(), horizon=24).predict(future=future)
    assert priced["forecast"].tolist() == future["price"].tolist()


def test_a_season_follows_offsets_in_text_and_a_repeated_hour_is_summed_once(fit, tmp_path):
    times = pd.date_range("2024-10-24", "2024-10-27 23:45", freq="15min", tz="Europe/Berlin")
    one(times, times.hour).to_csv(path := tmp_path / "t.csv", index=False)
    frame = fit(path, freq="h", duplicates="sum", models=Echo(), horizon=96).predict()
    assert frame["forecast"].tolist() == [*range(0, 96, 4)] * 4 and str(frame["day"][0]) == "2024-10-27 23:00:00+00:00"


@pytest.mark.parametrize("missing", [None, "zero"])
def test_a_series_without_a_whole_period_is_forecast_at_its_rate(fit, missing):
    table = pd.concat([SHOPS[:84], one(DAYS[33:], 10.0, "new"), one(DAYS[70:], 20.0, "newer")])
    fitted = fit(table, freq="M", duplicates="sum", missing=missing, horizon=1)
    assert fitted.predict(["new", "newer"])["forecast"].tolist() == pytest.approx([300, 600])
    assert fitted.status().filled["estimated"] == 2
    brief = pd.concat([one(pd.date_range("2023", "2024"), 1.0), one(pd.date_range("2023-01-05", periods=9), 1.0, "b")])
    states = fit(brief, freq="M", duplicates="sum", missing=missing or "interpolate").series()["state"]
    assert states.tolist() == ["fitted", "inactive"]


def test_a_total_is_told_by_its_label_and_its_sum(fit):
    total = one(DAYS, 600.0, "Total")
    wide = pd.concat([SHOPS, total.assign(shop="Gesamt")]).pivot(index="shop", columns="day", values="units")
    for table in (pd.concat([SHOPS, total]), wide):
        with pytest.raises(DataError, match=r"'(Total|Gesamt)' looks like the sum"):
            fit(table)
    by_item = pd.concat([SHOPS.assign(item="x"), SHOPS.assign(item="y"), total.assign(item="y")])
    with pytest.raises(DataError, match="shop='Total', item='y' looks like the sum"):
        fit(by_item, id=["shop", "item"])
    assert len(fit(pd.concat([SHOPS, total.assign(units=70.0)])).series()) == 7


def test_a_wide_tables_subtotals_and_footnote_are_passed_over_and_a_dash_is_refused(seen, tmp_path):
    (path := tmp_path / "t.csv").write_text("shop,2021-11,2021-12,Total 2021,2022-01\na,1,2,3,4\nSource: SAP,,,,\n")
    assert seen(path, 3)[0] == [1, 2, 4]
    path.write_text("shop,2021-11,2021-12\na,1,-\n")
    with pytest.raises(DataError, match=r"has a dash.*Write 0"):
        seen(path)


@pytest.mark.parametrize(
    ("times", "date_format", "following"),
    [
        (["FY24 Q3", "FY24 Q4"], "FY%y Q%q", "2025-01-01"),
        (["3Q24", "4Q24"], "%qQ%y", "2025-01-01"),
        (["2020-51", "2020-52", "2021-01"], "%Y-%W", "2021-01-11"),
        (["2020-51", "2020-52", "2021-01"], "%Y-%U", "2021-01-10"),
        (["12.2020", "01.2021"], None, "2021-02-01"),
    ],
)
def test_patterns_of_periods(seen, times, date_format, following):
    assert seen(one(times), date_format=date_format)[1][0] == f"{following} 00:00:00"


def test_the_advice_for_rows_off_the_step_works(seen):
    months = one(pd.date_range("2021", periods=42, freq="BME"))
    with pytest.raises(DataError, match="--freq M"):
        seen(months)
    assert seen(months, 42, freq="M")[0] == [*range(42)]
    fridays = pd.date_range("2024-01-05", periods=30, freq="7D")
    for place in (0, 12):
        weeks = one(fridays - pd.to_timedelta((np.arange(30) == place) * 1, "D"))
        with pytest.raises(DataError, match=f"{weeks['day'][place].date()} is not.*--freq W-FRI"):
            seen(weeks)
        for freq in ("W-FRI", "W"):
            assert seen(weeks, 30, freq=freq) == ([*range(30)], ["2024-08-02 00:00:00", "2024-08-09 00:00:00"])


def test_a_version_without_any_forecast_is_not_published(fit, seen, folder):
    table, options = one(pd.date_range("2021", periods=60, freq="SMS"), 100.0), {"freq": "M", "duplicates": "sum"}
    for missing in (None, "interpolate"):
        with pytest.raises(DataError, match="--missing zero") as caught:
            fit(table, missing=missing, **options)
        assert "interpolate" not in str(caught.value) and not folder.exists()
    assert seen(table, missing="zero", **options)[0] == [200, 200]


def test_a_constant_series_gives_no_warning():
    pytest.importorskip("statsforecast")
    model = BUILT_IN["theta"](7)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert model.fit(np.full(60, 5.0)).predict(2).tolist() == pytest.approx([5, 5])
    assert not caught


def test_the_command_imports_a_model_from_the_current_folder(tmp_path):
    (tmp_path / "mine.py").write_text(
        "class Seven:\n    def fit(self, y, X): pass\n    def predict(self, horizon, X): return [7] * horizon\n"
    )
    one(range(9)).to_csv(tmp_path / "t.csv", index=False)
    script = (
        "import mine, skate.fleet as f; f.fit('t.csv', 'f', id='shop', time='day', target='units', models=mine.Seven())"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    # Like the installed command, and unlike -m or -c, a script elsewhere does not search the current folder.
    (command := tmp_path / "f" / "command.py").write_text("from skate.fleet._cli import fleet; fleet()")
    line = [sys.executable, command, "predict", "f", "--horizon=2"]
    assert "a,10,7.0," in subprocess.check_output(line, cwd=tmp_path, text=True)


def test_coming_months_that_are_filled_with_zeros_are_asked_about(fit):
    months = pd.date_range("2023", periods=24, freq="MS")
    table = pd.concat([one(months, [9.0] * 18 + [0.0] * 6, shop) for shop in "ab"])
    with pytest.raises(DataError, match=r"All 2 series end in zeros.*--missing zero"):
        fit(table)
    assert fit(table, missing="zero").predict()["forecast"].tolist() == [0] * 6
    assert str(fit(table.replace(0.0, float("nan"))).predict()["day"][0].date()) == "2024-07-01"
