"""One table as people save it, and times as calendars have them."""

import numpy as np
import pandas as pd
import pytest

from fleet.shops import Echo, one, sales
from skate import data
from skate.fleet import DataError

pytestmark = pytest.mark.usefixtures("shared")

SALES = sales(12)
CLEAN = SALES.to_csv(index=False)


@pytest.fixture
def save(tmp_path):
    def save(content):
        (path := tmp_path / "sales.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def seen(fit):
    """The first `count` values that a model is given, and the first two times that it forecasts."""

    def seen(table, count=2, **options):
        frame = fit(table, models=Echo(), horizon=count, windows=0, min_length=1, **options).predict()
        return frame["forecast"].tolist(), [str(time) for time in frame["day"][:2]]

    return seen


WAYS = {
    "clean": (CLEAN, {}),
    "unsorted": (SALES.sample(frac=1, random_state=0).to_csv(index=False), {}),
    "another case": (CLEAN.replace("shop,day,units", "Shop, DAY ,Units"), {}),
    "from a spreadsheet": ((CLEAN.replace("\n", "\r\n") + ",,\r\n\r\n").encode("utf-8-sig"), {}),
    "with spaces": (CLEAN.replace(",", ", "), {}),
    "tabs": (CLEAN.replace(",", "\t"), {}),
    "German": (SALES.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y"), {}),
    "British": (SALES.to_csv(index=False, date_format="%d/%m/%Y"), {}),
    "American": (SALES.to_csv(index=False, date_format="%m/%d/%Y", float_format="{:,.2f}".format), {}),
    "with a title": (f"Sales\n{CLEAN}", {"skip_rows": 1}),
    "compact dates": (SALES.to_csv(index=False, date_format="%Y%m%d"), {"date_format": "%Y%m%d"}),
    "UTF-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_file_is_the_same_table_however_it_was_saved(fit, save, way):
    expected, (content, options) = fit(SALES).predict(), WAYS[way]
    fleet = fit(save(content), **options)

    pd.testing.assert_frame_equal(fleet.predict().set_axis(expected.columns, axis=1), expected)
    assert expected["shop"][0] == "000"


def test_parquet_and_datasets(fit, tmp_path):
    expected = fit(SALES).predict()
    SALES.astype({"shop": "category"}).assign(day=SALES["day"].dt.date).to_parquet(tmp_path / "t.parquet")
    data.from_pandas(SALES).write_parquet(tmp_path / "parts", partition_cols="shop")
    for table in (tmp_path / "t.parquet", tmp_path / "parts", data.from_pandas(SALES).random_shuffle()):
        pd.testing.assert_frame_equal(fit(table).predict(), expected)


def test_several_ids_keep_their_types_and_stay_data(fit):
    names = ["../../x", "a'; DROP TABLE fits; --", "<b>", "é", "é "]
    table = pd.concat([one(range(9)).assign(shop=name, aisle=aisle) for name in names for aisle in (7, 10)])
    fleet = fit(table, id=["shop", "aisle"])
    assert sorted(fleet.predict(horizon=1)[["shop", "aisle"]].values.tolist()) == sorted(
        [name, aisle] for name in names for aisle in (7, 10)
    )
    assert fleet.predict([("<b>", 7), {"aisle": np.int64(10), "shop": "é "}])["day"].tolist() == [9, 10, 11] * 2


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (
            "shop,day,units\na,01/02/2024,1\na,01/03/2024,2",
            r"day first or with the month first.*--date-format %d/%m/%Y",
        ),
        ("shop;day;units\na;1;1.234\na;2;2.500", r"'1.234' in the column 'units'.*--decimal"),
        ('shop,day,units\na,1,"1,234"\na,2,2', r"'1,234' in the column 'units'.*--decimal"),
        ("shop,day,units\na,1,3 kg\na,2,2", "Cannot read '3 kg' in the column 'units'"),
        ("shop,day,units\na,2024-01-01,1\na,2024-02-30,2", "has '2024-02-30'"),
        ("shop,day,units\na,20240101,1\na,20240102,2", "look like dates.*--date-format %Y%m%d"),
        ("shop,day,unit\na,1,1", "no column 'units'.*Did you mean 'unit'.*--target"),
        ("shop,day,units\n,1,1", "has no 'shop'"),
        ("shop,day,units\na,1,1\na,2,2\na,2,3", "shop='a', 2 has 2 rows.*--duplicates sum"),
        ("shop,day,units\na,2024-01-01,1", "step between them is unknown.*--freq"),
        ("shop,day,units\na,1,1\na,2,1\na,99999999999,1", "the most is 10,000,000"),
        ("shop,day,units\n", "no rows"),
        ("", "empty"),
        ("shop,day,units\né,1,1".encode("latin-1"), "encoding"),
    ],
)
def test_doubt_is_an_error_that_names_the_remedy(fit, save, folder, content, complaint):
    with pytest.raises(DataError, match=complaint) as caught:
        fit(save(content))
    assert "Traceback" not in str(caught.value) and not folder.exists()


def test_options_settle_the_doubts(seen, save):
    path = save("shop;day;units\na;01/02/2024;1.234\na;01/03/2024;2.500")
    assert seen(path, date_format="%d/%m/%Y", decimal=",") == (
        [1234, 2500],
        ["2024-04-01 00:00:00", "2024-05-01 00:00:00"],
    )
    assert seen(path, date_format="%m/%d/%Y", decimal=".")[0] == [1.234, 2.5]


def test_gaps_and_missing_values(seen):
    table = one([0, 1, 2, 4, 5, 6], [np.nan, 1, np.nan, 7, 8, np.nan])
    assert seen(table, 5) == ([1, 3, 5, 7, 8], ["6", "7"])
    assert seen(table, 7, missing="zero") == ([0, 1, 0, 0, 7, 8, 0], ["7", "8"])
    with pytest.raises(DataError, match="shop='a', 0 lacks a value"):
        seen(table, missing="error")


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


def test_offsets_in_text_tell_a_repeated_hour_apart(seen, save):
    times = pd.date_range("2024-10-27", periods=6, freq="h", tz="Europe/Berlin")
    values, (following, _) = seen(save(one(times).to_csv(index=False)), 6)
    assert (values, following) == (list(range(6)), "2024-10-27 04:00:00+00:00")
    with pytest.raises(DataError, match="2024-10-27T02:00:00 has 2 rows"):
        seen(one(times.tz_localize(None)))
