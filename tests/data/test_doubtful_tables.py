"""Cells and rows that only look like amounts or totals, and tables that pandas or Skate itself wrote."""

import datetime
import json

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import csv as arrow_csv

from data.datasets import column
from skate import data
from skate.data._files import lines

pytestmark = pytest.mark.usefixtures("shared")

UTC = datetime.timezone.utc


@pytest.fixture
def save(tmp_path):
    def save(text, name="t.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return save


@pytest.mark.parametrize("delimiter", ",;")
def test_phones_addresses_and_lists_stay_text(save, delimiter):
    frame = pd.DataFrame(
        {
            "abroad": ["+33 612 345 678", "+351 612 045 679", "+1.555.123.456", "unknown"],
            "home": ["555 123 456", "555 023 457", "555 123 000", "555 123 458"],
            "ip": ["192.168.100.200", "10.100.200.101", "10.100.200.102", "10.100.200.103"],
            "ids": ["101,102", "103,104,105", "106", "7"],
            "zip": ["02134", "90210", "10001", "unknown"],
        }
    )
    assert data.read_csv(save(frame.to_csv(sep=delimiter, index=False))).take_all() == frame.to_dict("records")


def test_grouped_digits_are_amounts_only_if_a_cell_shows_it(save):
    rows = data.read_csv(save('a,b,c\n"1,234","250,000","123,456"\n987,"125,500",12\n')).take_all()
    assert rows == [{"a": 1234, "b": 250000, "c": 123456}, {"a": 987, "b": 125500, "c": 12}]
    path = save('a,b\n"101,102",x\n106,y\n')
    with pytest.raises(ValueError, match=r"'101,102'.*may be lists.*column_types="):
        data.read_csv(path)
    assert column(data.read_csv(path, column_types={"a": float}), "a") == [101102, 106]


@pytest.mark.parametrize("delimiter", ",\t")
def test_csv_of_the_first_release_is_read_without_guessing(tmp_path, delimiter):
    table = pa.table(
        {
            " co": ["BP", " Shell", "Total"],
            "usd": ["$5", "$6", "$7"],
            "ip": ["192.168.100.200"] * 3,
            "code": ["9", "100", "05"],
            "f": [1.234, 2.0, 3.234],
        }
    )
    path = str(tmp_path / "1767225600000000-0a1b2c3d-000000.csv")
    arrow_csv.write_csv(table, path, arrow_csv.WriteOptions(delimiter=delimiter))
    assert data.read_csv(tmp_path).take_all() == table.to_pylist()


def test_text_cells_of_a_workbook_are_numbers_only_if_nothing_is_lost(tmp_path):
    texts = {"version": ["1.10", "1.1"], "code": ["1E5", "2E3"]}
    pd.DataFrame(texts | {"n": ["1", "20"], "price": ["12.50", "3.25"]}).to_excel(tmp_path / "t.xlsx", index=False)
    assert data.read_excel(tmp_path).to_pandas().to_dict("list") == texts | {"n": [1, 20], "price": [12.5, 3.25]}


def test_the_label_and_the_arithmetic_together_make_totals(save, tmp_path):
    for text in (
        "shop;n\na;1,5\nb;2,5\nSumme;4,0\n",
        "shop,x,All\nAllen,1,1\nb,2,2\nAll,3,3\n",
        'shop,n\na,"$1,000"\nb,$2\nSubtotal,"$1,002"\nc,$400\nGrand Total,"$1,402"\n',
    ):
        with pytest.raises(ValueError, match=r"adds up the rows above it.*keep_totals=False"):
            data.read_csv(save(text))
        assert data.read_csv(save(text), keep_totals=False).count() == text.count("\n") - 2
    for rows in ([("BP", 10), ("Shell", 20), ("Total", 17)], [("Total", 17)], [("a", 1), ("b", 2), ("c", 3)]):
        (frame := pd.DataFrame(rows, columns=["co", "n"])).to_excel(tmp_path / "t.xlsx", index=False)
        for ds in (data.read_csv(save(frame.to_csv(index=False))), data.read_excel(tmp_path)):
            assert ds.take_all() == frame.to_dict("records")
    data.from_items(own := [{"co": "BP", "n": 7}, {"co": "Total", "n": 7}]).write_excel(tmp_path / "t.xlsx")
    assert data.read_excel(tmp_path).take_all() == own


def test_totals_are_checked_against_the_whole_of_a_divided_file(save, monkeypatch, context):
    monkeypatch.setattr(lines, "_SAMPLE_BYTES", 1)
    context.target_max_block_size = 150_000
    start = "shop,n\n" + "a,1\n" * 100_000
    with pytest.raises(ValueError, match="keep_totals=False"):
        data.read_csv(save(start + "Total,100000\n")).sum("n")
    assert data.read_csv(save(start + "Total,5\n")).sum("n") == 100_005


def test_the_delimiter_is_found_beside_other_options_and_by_the_name(save):
    path = save('id\ttext\n1\t"open\n2\tx\n', "t.txt")
    with pytest.raises(ValueError, match="quote_char=False"):
        data.read_csv(path)
    assert column(data.read_csv(path, parse_options=arrow_csv.ParseOptions(quote_char=False)), "text") == ['"open', "x"]
    assert data.read_csv(save("a;b\n1;2\n"), parse_options=arrow_csv.ParseOptions(delimiter=",")).columns() == ["a;b"]
    assert column(data.read_csv(save("name\nSmith, J\nDoe, A\n", "t.tsv")), "name") == ["Smith, J", "Doe, A"]


def test_notes_are_passed_over_unless_they_are_part_of_the_table(save, tmp_path):
    save("id,n\n1,1\n"), save("0a1b  t.csv\n", "SHA256SUMS.txt"), save("Some words, by hand\nand more\n", "notes.txt")
    assert column(data.read_csv(tmp_path)) == [1]
    save("id,n\n2,1\n", "notes.txt")
    assert column(data.read_csv(tmp_path)) == [2, 1]


def test_a_word_among_whole_numbers_is_named(save):
    start = "k,x\n" + "".join(f"a,{n}\n" for n in range(101))
    with pytest.raises(ValueError, match=r"null_values=\['unknown'\]"):
        data.read_csv(save(start + "a,unknown\n"))
    with pytest.raises(TypeError, match=r"null_values=\['lots'\]"):
        data.read_csv(path := save(start + "a,lots\n")).sum("x")
    assert data.read_csv(path, null_values=["lots"]).max("x") == 100


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_frames_that_pandas_wrote_as_json(save, orient):
    frame = pd.DataFrame({"s": ["a", "b", None], "n": [1, 2, 3]})
    rows = [{"s": "a", "n": 1}, {"s": "b", "n": 2}, {"s": None, "n": 3}]
    assert data.read_json(save(frame.to_json(orient=orient), "t.json")).take_all() == rows
    path = save(frame.iloc[[2, 0]].to_json(orient=orient, indent=2), "t.json")
    assert data.read_json(path).take_all() == [{"index": at} | rows[at] for at in (2, 0)]


def test_an_object_of_objects_that_may_be_a_row_is_asked_about(save):
    path = save(text := json.dumps(row := {"x": {"a": 1, "b": 2}, "y": {"a": 3, "b": 4}}), "t.json")
    with pytest.raises(ValueError, match=r'orient="columns".*orient="index".*orient="records"'):
        data.read_json(path)
    assert data.read_json(path, orient="columns").take(1) == [{"index": "a", "x": 1, "y": 3}]
    assert data.read_json(path, orient="index").take(1) == [{"index": "x", "a": 1, "b": 2}]
    assert (
        data.read_json(path, orient="records").take_all() == data.read_json(save(text, "t.jsonl")).take_all() == [row]
    )
    assert data.read_json(save(f"{text}\n{text}", "t.json")).take_all() == [row, row]


def test_json_times_with_fractions_of_a_second(save, tmp_path, monkeypatch):
    late, early = '{"t":"2024-01-01T05:00:00-05:00"}\n', '{"t":"2024-01-01T09:00:00.500+02:00"}\n'
    times = [datetime.datetime(2024, 1, 1, 7, 0, 0, 500_000, UTC), datetime.datetime(2024, 1, 1, 10, tzinfo=UTC)]
    assert column(data.read_json(save(late + early, "t.jsonl")).sort("t"), "t") == times
    rows = [{"t": one, "local": one.replace(tzinfo=None), "in": {"t": [one]}} for one in times]
    data.from_items(rows, override_num_blocks=2).write_json(tmp_path / "own")
    assert data.read_json(tmp_path / "own").take_all() == rows
    monkeypatch.setattr(lines, "_SAMPLE_BYTES", 1)
    for text in (late * 20_000 + early, early + late * 20_000):
        assert data.read_json(save(text, "t.jsonl")).unique("t") == times


def test_a_json_column_of_mixed_types_may_be_read_as_text(save):
    path = save('{"a":1.10,"b":1}\n{"a":"A12"}\n{"a":null}\n{"a":true}\n', "t.jsonl")
    with pytest.raises(ValueError, match=r"column_types=\{'a': str\}"):
        data.read_json(path)
    assert column(data.read_json(path, column_types={"a": str}), "a") == ["1.10", "A12", None, "true"]


def test_unnamed_indexes_in_a_join_are_refused_with_remedies_that_work(save):
    left, right = (data.read_csv(save(pd.DataFrame({"k": ["a"], one: [1]}).to_csv(), f"{one}.csv")) for one in "xy")
    with pytest.raises(ValueError, match=r'right_suffix.*drop_columns\(\[""\]\)'):
        left.join(right, on=("k",)).count()
    assert left.drop_columns([""]).join(right.drop_columns([""]), on=("k",)).take_all() == [{"k": "a", "x": 1, "y": 1}]
    assert left.join(right, on=("k",), right_suffix="_r").take_all() == [{"": 0, "k": "a", "x": 1, "_r": 0, "y": 1}]


def test_dates_meet_text_and_times(save):
    days = data.read_csv(save("day,n\n2024-01-01,1\n2024-01-02,2\n"))
    for condition in ("day == '2024-01-02'", "'2024-01-01 12:00' < day", "day in ['2024-01-02']"):
        assert column(days.filter(expr=condition), "n") == [2]
    with pytest.raises(ValueError, match="Write it as in 2024-01-31"):
        days.filter(expr="day > '1/2/2024'").count()
    times = data.read_json(save('{"day":"2024-01-02","m":5}\n', "t.jsonl"))
    assert days.join(times, on=("day",)).take_all() == [{"day": datetime.datetime(2024, 1, 2), "n": 2, "m": 5}]
    assert days.union(times).unique("day") == [datetime.datetime(2024, 1, day) for day in (1, 2)]
