"""The calendar that a table's series share, and what stands in for the rows that they lack."""

import numpy as np
import pandas as pd
import pytest

from fleet.shops import Echo, one
from skate.fleet import DataError

pytestmark = pytest.mark.usefixtures("shared")

DAYS = pd.date_range("2024-01-01", periods=84)
LIVE = one(DAYS, 5.0, "live")


def firsts(frame):
    """Each series' first date and forecast."""
    return {row.shop: (str(row.day)[:10], row.forecast) for row in frame.groupby("shop").head(1).itertuples()}


def test_a_series_that_stopped_is_inactive_and_is_forecast_from_the_tables_end(fit):
    table = pd.concat([LIVE, one(DAYS[:28], 10.0, "dead")])
    with_zeros = pd.concat([table, one(DAYS[28:], 0.0, "dead")])
    for given, options in ((table, {"missing": "zero"}), (with_zeros, {})):
        fitted = fit(given, **options)
        assert firsts(fitted.predict()) == {"dead": ("2024-03-25", 0), "live": ("2024-03-25", 5)}
        assert fitted.series()["state"].tolist() == ["inactive", "fitted"]
    with pytest.raises(DataError, match=r"1 of the 2 series end well before.*--missing zero.*--ends own"):
        fit(table)
    one_of_three = fit(pd.concat([table, one(DAYS, 7.0, "open")]), remember=False)
    assert one_of_three.series()["state"].tolist() == ["inactive", "fitted", "fitted"]
    unknown = fit(table, missing="interpolate")
    assert firsts(unknown.predict())["dead"][0] == "2024-03-25" and unknown.predict(["dead"])["forecast"].isna().all()
    assert firsts(unknown.predict(observations=one(DAYS[-1:] + DAYS.freq, 3.0, "dead")))["dead"] == ("2024-03-26", 3)
    assert firsts(fit(table, ends="own").predict())["dead"] == ("2024-01-29", 10)


def test_plain_steps_end_with_each_series_unless_they_are_years_or_absent_rows_are_zeros(fit):
    def starts(first, **options):
        table = pd.concat([one(range(first, first + 20)), one(range(first, first + 18), shop="b")])
        return fit(table, horizon=1, **options).predict()["day"].tolist()

    assert (starts(0), starts(0, missing="zero"), starts(2000)) == ([20, 18], [20, 20], [2020, 2020])


def test_a_series_that_is_a_little_late_keeps_its_season(fit):
    fitted = fit(pd.concat([LIVE, one(DAYS[:-3], DAYS.day_of_week[:-3])]), models="seasonal_naive")
    for options in ({}, {"level": 90}):
        assert fitted.predict(["a"], **options)["forecast"].tolist() == [0, 1, 2]
    news = pd.concat([one(DAYS[-3:-2], 9.0), one(DAYS[-1:] + DAYS.freq, 5.0, "live")])
    later = fitted.predict(["a"], observations=news, horizon=5)
    assert later["forecast"].tolist() == [1, 2, 3, 9, 5] and str(later["day"][0].date()) == "2024-03-26"


def test_many_gaps_are_not_filled_unasked(fit):
    table = pd.concat([LIVE, one(DAYS[3::10], 6.0, "slow")])
    with pytest.raises(DataError, match=r"shop='slow' has no row at 72 of 81 steps.*--missing zero"):
        fit(table)
    with pytest.raises(DataError, match=r"a blank cell at 41 of 83 steps.*write 0"):
        fit(one(DAYS, [1, np.nan] * 42))
    fitted = fit(table, missing="zero", models=Echo(), horizon=80)
    assert fitted.predict(["slow"])["forecast"].mean() == 0.6
    assert "Of 165 steps: 72 absent rows taken as 0" in str(fitted.status())


def test_an_absent_row_a_blank_cell_and_a_zero_are_three_things(fit, seen, capsys):
    table = one([0, 1, 2, 3, 5, 6, 7], [np.nan, 1, np.nan, 3, 7, 8, np.nan])
    assert seen(table, 6, progress=True) == ([1, 2, 3, 5, 7, 8], ["7", "8"])
    assert "1 absent rows interpolated, 1 blank cells interpolated" in capsys.readouterr().err
    assert seen(table, 6, missing="zero") == ([1, 2, 3, 0, 7, 8], ["7", "8"])
    with pytest.raises(DataError, match="shop='a', 0 lacks a value"):
        seen(table, missing="error")


def test_observations_move_every_series_on(fit):
    fitted = fit(pd.concat([LIVE[:80], one(DAYS[:80], 2.0)]), missing="zero", models="naive")
    assert firsts(fitted.predict(observations=LIVE)) == {"a": ("2024-03-25", 0), "live": ("2024-03-25", 5)}


def test_no_promotion_is_carried_across_absent_days(fit):
    class Terms:
        def fit(self, y, X):
            self.X = X

        def predict(self, horizon, X):
            return np.resize(self.X[3:5], horizon)

    table = one([0, 1, 2, 5, 6], 9.0).assign(promo=[np.nan, np.nan, 1, 1, np.nan], price=[4, 4, 3, 3, 4])
    fitted = fit(table, regressors=["promo", "price"], models=Terms(), missing="zero", min_length=1, horizon=4)
    assert fitted.predict(future=one(range(7, 11)).assign(promo=0, price=4))["forecast"].tolist() == [0, 4, 0, 4]


@pytest.mark.parametrize("options", [{}, {"season": 7, "missing": "zero"}, {"freq": "D"}])
def test_days_that_no_series_has_are_closed(fit, options):
    days = DAYS[DAYS.day_of_week != 6]
    fitted = fit(one(days, days.day_of_week), models="seasonal_naive", horizon=8, **options)
    frame = fitted.predict()
    assert frame["forecast"].tolist() == frame["day"].dt.day_of_week.tolist() == [0, 1, 2, 3, 4, 5, 0, 1]
    assert "(closed on Sun), season 6" in fitted.status().calendar


def test_all_series_are_summed_to_the_same_whole_weeks(fit):
    table = pd.concat([one(DAYS[:79], 10.0).drop(index=30), one(DAYS[3:79], 10.0, "b")])
    fitted = fit(table, freq="W", duplicates="sum", models=Echo(), horizon=11)
    frame = fitted.predict()
    assert {*frame["forecast"]} == {70} and {*firsts(frame).values()} == {("2024-03-18", 70)}
    assert fitted.status().filled["part_periods"] == 3
    fitted = fit(table, freq="W", duplicates="sum", models="naive")
    more = one(pd.date_range("2024-03-18", periods=9), 20.0)
    assert firsts(fitted.predict(observations=more)) == {"a": ("2024-03-25", 140), "b": ("2024-03-25", 70)}


@pytest.mark.parametrize(
    ("times", "freq", "sums", "following"),
    [
        (DAYS[10:], "M", [29, 29], "2024-03-01"),
        (DAYS, "ME", [31, 29], "2024-03-31"),
        (DAYS, "W-SAT", [7, 7], "2024-03-30"),
        (DAYS[DAYS.day_of_week < 5], "W", [5, 5], "2024-03-25"),
        (pd.date_range("2023-02", periods=12, freq="MS"), "Q", [3, 3], "2024-01-01"),
        (pd.date_range("2024-03-30 05:00", periods=80, freq="h", tz="Europe/Berlin"), "D", [23, 24], "2024-04-02"),
        (
            pd.DatetimeIndex([day + pd.Timedelta(hours=h) for day in DAYS for h in (9, 17)])[:-1],
            "D",
            [2, 2],
            "2024-03-24",
        ),
    ],
)
def test_a_part_period_is_not_counted_as_a_whole_one(seen, times, freq, sums, following):
    values, (first, _) = seen(one(times, 1.0), freq=freq, duplicates="sum")
    assert (values, first[:10]) == (sums, following)


@pytest.mark.parametrize(
    ("actual", "given"), [("MS", "ME"), ("ME", "MS"), ("QS", "QE"), ("W-MON", "W-FRI"), ("MS", "D"), ("QS", "M")]
)
def test_a_freq_that_contradicts_the_dates_is_refused(fit, actual, given):
    table = one(pd.date_range("2021", periods=12, freq=actual))
    with pytest.raises(DataError, match=r"contradicts the table's times.*--freq [MQW]"):
        fit(table, freq=given, missing="zero")
    assert fit(table, freq=actual).predict()["day"][0] == pd.date_range("2021", periods=13, freq=actual)[-1]


@pytest.mark.parametrize("stray", ["2042-02-10", "2004-02-10", "2025-02-10"])
def test_a_date_far_from_the_others_is_refused(fit, stray):
    with pytest.raises(DataError, match=f"shop='a' has a row at {stray}"):
        fit(pd.concat([LIVE, one(pd.to_datetime([stray]))]), missing="zero")


@pytest.mark.parametrize(
    ("freq", "season"), [("h", 24), ("D", 7), ("B", 5), ("W", 52), ("MS", 12), ("QS", 4), ("YS", 1)]
)
def test_the_season_and_the_horizon_follow_from_the_step(fit, freq, season):
    table = one(pd.date_range("1990", periods=60, freq=freq))
    assert fit(table, models="seasonal_naive", horizon=None).predict()["forecast"].tolist() == [*range(60 - season, 60)]


def test_duplicates_and_a_coarser_step(seen):
    table = one(pd.to_datetime(["2024-01-01 09:00", "2024-01-01 17:30", "2024-01-02 08:00"]), [1, 2, 5])
    assert seen(table, freq="D", duplicates="sum") == ([3, 5], ["2024-01-03 00:00:00", "2024-01-04 00:00:00"])
    assert seen(table, freq="D", duplicates="mean")[0] == [1.5, 5]
    with pytest.raises(DataError, match=r"not a whole number of steps.*--freq"):
        seen(table)


@pytest.mark.parametrize(
    ("start", "freq", "zone"),
    [
        ("2023-03-31", "ME", None),
        ("2023-03-01", "MS", None),
        ("2022-03-31", "QE", None),
        ("2010-01-01", "YS", None),
        ("2024-01-03", "W-WED", None),
        ("2024-01-01", "B", None),
        ("2024-01-01", "15min", None),
        ("2024-03-21", "D", "Europe/Berlin"),
        ("2024-03-25", "D", "Europe/Berlin"),
        ("2024-03-30 20:00", "h", "Europe/Berlin"),
        ("2024-10-26 17:00", "h", "Europe/Berlin"),
        ("2024-10-26 20:00", "h", "Europe/Berlin"),
    ],
)
def test_the_calendar_goes_on_as_pandas_would(seen, start, freq, zone):
    times = pd.date_range(start, periods=12, freq=freq, tz=zone)
    assert seen(one(times[:10]), 10) == (list(range(10)), list(map(str, times[10:])))


def test_offsets_in_text_tell_a_repeated_hour_apart(seen, tmp_path):
    times = pd.date_range("2024-10-27", periods=6, freq="h", tz="Europe/Berlin")
    one(times).to_csv(tmp_path / "t.csv", index=False)
    values, (following, _) = seen(tmp_path / "t.csv", 6)
    assert (values, following) == (list(range(6)), "2024-10-27 04:00:00+00:00")
    with pytest.raises(DataError, match="2024-10-27T02:00:00 has 2 rows"):
        seen(one(times.tz_localize(None)))
