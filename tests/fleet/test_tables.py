"""One table as people save it."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

from fleet.shops import one, sales
from skate import data
from skate.fleet import DataError
from skate.fleet.models import Lags

pytestmark = pytest.mark.usefixtures("shared")

SALES = sales(12)
CLEAN = SALES.to_csv(index=False)


@pytest.fixture
def save(tmp_path):
    def save(content):
        (path := tmp_path / "sales.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


WIDE = SALES.pivot(index="shop", columns="day", values="units")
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
    "with a title": (f"Sales\n{CLEAN}", {}),
    "with a title that is counted": (f"Sales\n{CLEAN}", {"skip_rows": 1}),
    "wide": (WIDE.to_csv(), {}),
    "compact dates": (SALES.to_csv(index=False, date_format="%Y%m%d"), {}),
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
    names = ["../../x", "a'; DROP TABLE fits; --", "<b>", "é"]
    table = pd.concat([one(range(9)).assign(shop=name, aisle=aisle) for name in names for aisle in (7, 10)])
    fleet = fit(table, id=["shop", "aisle"])
    assert sorted(fleet.predict(horizon=1)[["shop", "aisle"]].values.tolist()) == sorted(
        [name, aisle] for name in names for aisle in (7, 10)
    )
    assert fleet.predict([("<b>", 7), {"aisle": np.int64(10), "shop": "é"}])["day"].tolist() == [9, 10, 11] * 2


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (
            "shop,day,units\na,01/02/2024,1\na,01/03/2024,2",
            r"day first or with the month first.*--date-format %d/%m/%Y",
        ),
        ("shop;day;units\na;1;1.234\na;2;2.500", r"'1.234' in the column 'units'.*--decimal"),
        ("shop,day,units\na,1,3 kg\na,2,2", "Cannot read '3 kg' in the column 'units'"),
        ("shop,day,units\na,2024-01-01,1\na,2024-02-30,2", "has '2024-02-30'"),
        ("shop,day,units\na,202401,1\na,202402,2", "a month or with a week.*--date-format %Y%m.*%G%V"),
        ("shop,day,units\na,202351,1\na,202352,2\na,202360,2", "has '202360'.*--date-format steps"),
        ("shop,day,units\na,24-01-13,1\na,24-01-14,2", "year first or with the year last.*--date-format %y-%m-%d"),
        ("shop,day,units\na,2024-01-01,1\na,2024-01-02,2\nTotal,,3", "'Total'.* has no 'day'"),
        ("shop,2024-01,2024-02\na,1,2\nTotal,1,2", "'Total' looks like the sum"),
        ("shop,2024-01,2024-02,2O24-03\na,1,2,3", "has '2O24-03'"),
        ("shop,day,unit\na,1,1", "no column 'units'.*Did you mean 'unit'.*--target"),
        ("shop,day,units\n,1,1", "has no 'shop'"),
        ("shop,day,units\na,1,1\na,2,2\na,2,3", "shop='a', 2 has 2 rows.*--duplicates sum"),
        ("shop,day,units\na,2024-01-01,1", "step between them is unknown.*--freq"),
        ("shop,day,units\na,1,1\na,2,1\na,99999999999,1", "the most is 10,000,000"),
        ("shop,day,units\n", "no rows"),
        ("shop,day,units\na,1,\na,2,", "'units' has no values"),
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


def test_ids_that_differ_only_by_spaces_or_unicode_form_are_one_series(fit):
    spellings = ["caf\u00e9", "cafe\u0301", " caf\u00e9\u00a0"] * 3
    fleet = fit(one(range(9)).assign(shop=spellings), horizon=1)
    assert fleet.predict(spellings[:3]).values[:, :3].tolist() == [["café", 9, 9]] * 3
    assert fleet.predict(observations=one([9], [20], "cafe\u0301 "))["forecast"].item() == 21


def test_workbooks_and_wide_frames(fit, tmp_path):
    expected = fit(SALES).predict()
    with pd.ExcelWriter(book := tmp_path / "sales.xlsx") as writer:
        SALES.to_excel(writer, sheet_name="long", index=False)
        WIDE.to_excel(writer, sheet_name="wide")
    for table, options in [
        (book, {"sheet": "long"}),
        (book, {"sheet": "wide"}),
        (WIDE, {}),
        (WIDE.to_period(axis=1), {}),
    ]:
        pd.testing.assert_frame_equal(fit(table, **options).predict(), expected)
    with pytest.raises(DataError, match="sheet="):
        fit(book)
    moved_on = fit(WIDE.iloc[:, :30]).predict(observations=WIDE.iloc[:, 30:])
    assert moved_on["day"].equals(expected["day"])


def test_an_empty_cell_of_a_wide_table_is_an_absent_row(seen, save):
    assert seen(save("shop,name,2024-01,2024-02,2024-03,2024-04,Total\na,x,4,,6,,10"), 3, missing="zero", freq="M") == (
        [4, 0, 6],
        ["2024-04-01 00:00:00", "2024-05-01 00:00:00"],
    )


def test_amounts_and_flags_as_a_spreadsheet_shows_them(fit, seen, save):
    assert seen(save('shop,day,units\na,1,"$1,200.50"\na,2,($30.00)'))[0] == [1200.5, -30]
    table = one(range(20), [10, 40] * 10).assign(promo=[False, True] * 10)
    fleet = fit(save(table.to_csv(index=False)), regressors="promo", models=Lags(LinearRegression(), 1), horizon=1)
    assert fleet.predict(future=save("shop,day,promo\na,20,FALSE"))["forecast"].item() == pytest.approx(10)


@pytest.mark.parametrize(
    ("times", "following"),
    [
        ([202351, 202352, 202401], "2024-01-08"),
        ([202051, 202052, 202053], "2021-01-04"),
        ([202311, 202312, 202401], "2024-02-01"),
        ([20233, 20234, 20241], "2024-04-01"),
        ([20240130, 20240131, 20240201], "2024-02-02"),
        ([45292.0, 45293.0, 45294.0], "2024-01-04"),
        ([1704067200, 1704153600, 1704240000], "2024-01-04"),
        (["2024-W03", "2024-W04", "2024-W05"], "2024-02-05"),
        (["2024Q2", "2024Q3", "2024Q4"], "2025-01-01"),
        (["Q2 2024", "Q3 2024", "Q4 2024"], "2025-01-01"),
        (["Nov-23", "Dec-23", "Jan-24"], "2024-02-01"),
        (["01/13/24", "01/14/24", "01/15/24"], "2024-01-16"),
        (pd.period_range("2024-10", periods=3, freq="M"), "2025-01-01"),
        (pd.period_range("2024-01-01", periods=3, freq="W"), "2024-01-22"),
    ],
)
def test_periods_are_dates(seen, save, tmp_path, times, following):
    (table := one(times)).to_parquet(tmp_path / "t.parquet")
    for given in (table, save(table.to_csv(index=False)), tmp_path / "t.parquet"):
        values, (first, _) = seen(given, 3)
        assert (values, first) == ([0, 1, 2], f"{following} 00:00:00")


def test_numbers_that_look_like_periods_can_be_steps_or_weeks(seen):
    assert seen(one([202411, 202412]), date_format="steps")[1] == ["202413", "202414"]
    assert seen(one([202411, 202412]), date_format="%G%V")[1][0] == "2024-03-25 00:00:00"
    with pytest.raises(DataError, match="--date-format steps"):
        seen(one([202351, 202352]), freq=1)
