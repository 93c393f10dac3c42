"""Numbers, titles and workbooks as people save them, and the other files that lie beside them."""

import datetime
import gzip
import json
import lzma
import math
import re
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data.datasets import column, whole
from skate import data
from skate.data import spreadsheets
from skate.data._files import csv, lines

pytestmark = pytest.mark.usefixtures("shared")

UTC = datetime.timezone.utc
ROWS = [{"sku": "A, b", "day": datetime.date(2024, 1, 2), "y": 1200}, {"sku": "C", "day": None, "y": 3}]
CLEAN = 'sku,day,y\n"A, b",2024-01-02,1200\nC,,3\n'


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "t.csv").write_text(text, encoding="utf-8")
        return data.read_csv(tmp_path / "t.csv", **options)

    return read


@pytest.fixture
def amounts(read):
    def amounts(cells, delimiter=",", **options):
        return column(read(f"v{delimiter}w\n" + "".join(f'"{cell}"{delimiter}x\n' for cell in cells), **options), "v")

    return amounts


@pytest.mark.parametrize(
    ("cells", "delimiter", "expected"),
    [
        (["1,200", "3", "12,34,567"], ",", [1200, 3, 1234567]),
        (["$1,000.50", "($5.00)", "-$2", "$ (3)", " $-  ", "N/A"], ",", [1000.5, -5, -2, -3, 0, None]),
        (["1.200", "3"], ",", [1.2, 3]),
        (["\u22124", "7-", "1'200", "CHF 5"], ",", [-4, -7, 1200, 5]),
        (["1.200,50 €", "3 €"], ";", [1200.5, 3]),
        (["1\u202f200,5", "2,5"], ";", [1200.5, 2.5]),
        (["1.200", "1.200.000"], ";", [1200, 1200000]),
        (["1.200", "0.125"], "\t", [1.2, 0.125]),
        (["9", "05", "007", "012"], ",", None),
        (["02134", "90210", "2134", "10001"], ",", None),
        (["098", "100", "101", "1000"], ",", None),
        (["09", "10", "11"], ",", None),
        (["$1", "€2"], ",", None),
        (["yes", "no"], ",", None),
        (["1.5", "#DIV/0!"], ",", [1.5, None]),
        (["250.1", "401.9", "272.4", "V27"], ",", None),
        (["1", "2", "3", "more"], ",", None),
        (["1.2.3", "1.10.100"], ";", None),
    ],
)
def test_numbers_as_people_write_them(amounts, cells, delimiter, expected):
    assert amounts(cells, delimiter) == (expected or cells)


@pytest.mark.parametrize(
    ("cells", "delimiter", "option", "expected"),
    [
        (["1.200", "300"], ";", {"decimal_point": ","}, [1200, 300]),
        (["1.200", "300"], ";", {"decimal_point": "."}, [1.2, 300]),
        (["1,200", "300"], "\t", {"decimal_point": "."}, [1200, 300]),
        (["1,5", "2"], ",", {"decimal_point": ","}, [1.5, 2]),
        (["9", "100", "05"], ",", {"column_types": {"v": float}}, [9, 100, 5]),
        (["25", "100", "05"], ",", {"column_types": {"v": int}}, [25, 100, 5]),
        (["1.5", "10.5", "05.5"], ",", {"column_types": {"v": float}}, [1.5, 10.5, 5.5]),
        (["1", "2", "3", "-"], ",", {"null_values": ["-"]}, [1, 2, 3, None]),
        (["1.5", "2", "3", "about 4"], ",", {"null_values": ["about 4"]}, [1.5, 2, 3, None]),
        (["1", "2", "3", "None"], ",", {"null_values": ["None"]}, [1, 2, 3, None]),
        (["1.5", "2.5", "3.5", "4,5"], ";", {"null_values": ["4,5"]}, [1.5, 2.5, 3.5, None]),
        (["5 123 456", "5 123 457"], ",", {"column_types": {"v": str}}, ["5 123 456", "5 123 457"]),
    ],
)
def test_a_doubt_is_refused_with_an_option_that_works(amounts, cells, delimiter, option, expected):
    with pytest.raises(ValueError, match=rf"Cannot read \S+t\.csv: .*'v'.*{next(iter(option))}="):
        amounts(cells, delimiter)
    assert amounts(cells, delimiter, **option) == expected


def test_one_column_shows_the_decimal_mark_of_another(read, tmp_path):
    assert read("a;b\n1.200;2,5\n").take_all() == [{"a": 1200, "b": 2.5}]
    assert read("a;b\n1.200;2.5\n").take_all() == [{"a": 1.2, "b": 2.5}]
    (tmp_path / "commas.csv").write_text("a\n1.5\n")
    read("a;b\n1.200;2\n", column_types=str)
    with pytest.raises(ValueError, match=r"t\.csv: .*decimal_point="):
        data.read_csv(tmp_path)


def test_numbers_that_first_appear_after_the_sample(read, monkeypatch, context):
    monkeypatch.setattr(lines, "_SAMPLE_BYTES", 1)
    context.target_max_block_size = 150_000
    start = "n;refund;note;never\n" + "1;;;\n" * 100_000
    ds = read(start + "1;9;12;\n1;100;x;\n")
    assert (ds.max("refund"), ds.schema().types[1:]) == (100, [pa.int64(), pa.string(), pa.null()])
    with pytest.raises(ValueError, match=r"'1\.200' in the column 'n'.*decimal_point="):
        read(start + "1.200;;;\n").sum("n")
    monkeypatch.setattr(csv, "_SEARCHED_BYTES", 1)
    with pytest.raises(ValueError, match=r"'refund' is empty in the first.*column_types="):
        read(start + "1;9;;\n").take_all()
    assert read(start + "1;;x;\n").max("note") == "x"


def test_the_style_of_numbers_is_gathered_from_blocks():
    blocks = [pa.array(["1.200", "", None]), pa.array([" TRUE", "no", "(2,5)"])]
    first, second = (spreadsheets.NumberStyle.of("y", block) for block in blocks)
    assert (first.decimal_mark(usual="."), (first | second).decimal_mark(usual=".")) == (".", ",")
    assert spreadsheets.read_numbers(pa.chunked_array(blocks), ",").to_pylist() == [1200, None, None, 1, 0, -2.5]
    for cells, complaint in {("1.200",): "pass --mark=. or", ("5 kg",): "'5 kg'", ("$1", "£1"): "currencies"}.items():
        with pytest.raises(ValueError, match=complaint):
            spreadsheets.NumberStyle.of("y", pa.array(cells)).decimal_mark(option="--mark={}".format)


@pytest.mark.parametrize(
    "text",
    [
        "Sales\n" + CLEAN,
        "Sales,,\nBy day,,\n,,\n" + CLEAN,
        "Sales, March 2024\n\n" + CLEAN,
        "Sales, by day\n" + CLEAN.replace(",", ";").replace("; b", ", b"),
        'sku, day, y\n"A, b", 2024-01-02, 1200\nC, , 3\n',
        'y   , day       , sku\r\n1200, 2024-01-02, "A, b"\r\n   3,           , C  \r\n',
        CLEAN.replace("sku,day", " sku ,day "),
    ],
)
def test_titles_and_spaces_change_nothing(read, text):
    assert read(text).take_all() == ROWS


def test_what_might_be_a_title_is_not_dropped(read):
    for text in ("name\nSmith, John\nDoe, Jane\n", "a,b,\n1,NA,x\n2,3,y\n", "Sales, March\n\nsku,y\nA,1\nB,2\n"):
        with pytest.raises(ValueError, match="skip_rows="):
            read(text).take_all()
    assert read("Sales, March\n\nsku,y\nA,1\n", skip_rows=2).take_all() == [{"sku": "A", "y": 1}]
    assert read("Sales\nsku,2024-01,2024-02\nA,1,2\n").columns() == ["sku", "2024-01", "2024-02"]
    assert read('a,b\n" x"," y"\n" z"," w"\n').take(1) == [{"a": " x", "b": " y"}]


def test_a_folder_gives_all_of_its_tables_and_no_notes(tmp_path):
    for at, (ending, pack) in enumerate({"": bytes, ".xz": lzma.compress, ".gzip": gzip.compress}.items()):
        (tmp_path / f"{at}.csv{ending}").write_bytes(pack(b"id\n%d\n" % at))
    with pa.output_stream(tmp_path / "3.csv.br", compression="brotli") as file:
        file.write(b"id\n3\n")
    pd.DataFrame({"id": [4]}).to_csv(tmp_path / "4.csv.zip", index=False)
    for name, text in {"5.txt": "id\n5\n", "README.txt": "Made\nby hand\n", "LICENSE": "MIT", "0.csv.md5": "0"}.items():
        (tmp_path / name).write_text(text)
    assert column(data.read_csv(tmp_path)) == [0, 1, 2, 3, 4, 5] and spreadsheets.file_format(tmp_path) == "csv"
    for name in ("other.txt", "0.csv.1", "6.csv.7z"):
        (tmp_path / name).write_text("Made\nby hand\n")
        with pytest.raises(ValueError, match=rf"{name}: .*file_extensions="):
            data.read_csv(tmp_path)
        assert data.read_csv(tmp_path, file_extensions=["csv"]).count() == 5
        (tmp_path / name).unlink()


def test_parquet_from_other_programs(tmp_path):
    index = pd.RangeIndex(100, 106, 2, name="customer")
    pd.DataFrame({"x": [5, 6, 7]}, index).to_parquet(tmp_path / "a.parquet.gzip", compression="gzip", row_group_size=2)
    pd.DataFrame({"x": [8]}).to_parquet(tmp_path / "b.parquet.snappy")
    (tmp_path / "c.parquet.gz").write_bytes(gzip.compress(pd.DataFrame({"x": [9]}).to_parquet()))
    ds = data.read_parquet(tmp_path)
    assert (column(ds, "x"), column(ds.select_columns("customer"), "customer")) == (
        [5, 6, 7, 8, 9],
        [*index, None, None],
    )
    assert spreadsheets.file_format(tmp_path) == "parquet"
    times = [datetime.datetime(9999, 12, 31, 0, 0, 0, 1), datetime.datetime(1600, 1, 1)]
    pq.write_table(pa.table({"t": times}), tmp_path / "t.pq", use_deprecated_int96_timestamps=True, store_schema=False)
    assert column(data.read_parquet(tmp_path / "t.pq"), "t") == times
    (frame := pd.DataFrame({"month": pd.PeriodIndex(["2024-12", None], freq="M")})).to_parquet(tmp_path / "t.pq")
    ds = data.read_parquet(tmp_path / "t.pq")
    assert column(ds, "month") == [pd.Period("2024-12"), None] and ds.to_pandas().equals(frame)


def test_json_times_keep_their_zones(tmp_path):
    late, instant = "2024-03-11T23:30:00-05:00", datetime.datetime(2024, 3, 12, 4, 30, tzinfo=UTC)
    rows = [
        {"at": at, "in": {"at": [at]}, "day": "2024-03-11", "mixed": mixed}
        for at, mixed in ((late, late), ("2024-03-12T04:30:00Z", "2024-03-11 10:00:00"))
    ]
    (tmp_path / "t.json").write_text("\n".join(map(json.dumps, rows)))
    same = {"at": instant, "in": {"at": [instant]}, "day": datetime.datetime(2024, 3, 11)}
    assert data.read_json(tmp_path).take_all() == [row | same for row in rows]


@pytest.fixture
def book(tmp_path):
    def book(rows, change=lambda sheet: None):
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        change(workbook.active)
        workbook.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    return book


def test_a_workbook_reads_as_the_clean_table(book, tmp_path):
    header, day = ["sku", "day", "y"], datetime.datetime(2024, 1, 2)
    for rows in (
        [header, ["A, b", day, 1200], ["C", None, 3]],
        [["Sales"], [], [None, *header], [None, "A, b", "2024-01-02", "$1,200.00"], [], [None, "C", "#N/A", 3]],
    ):
        assert data.read_excel(book(rows)).take_all() == ROWS
    (tmp_path / "~$t.xlsx").write_text("lock")
    texts = data.read_excel(book([["a", day, 2024], [1.5, day, True]]).parent, column_types=str)
    assert texts.take_all() == [{"a": "1.5", "2024-01-02": "2024-01-02", "2024": "true"}]

    def decorate(sheet):
        sheet.merge_cells("A2:A3")
        sheet["B2"].number_format = sheet["B3"].number_format = "000"

    path = book([["shop", "sku", "code"], ["x", 7, "007"], [None, 123, 12]], decorate)
    assert [list(row.values()) for row in data.read_excel(path).take_all()] == [["x", "007", "007"], ["x", "123", "12"]]


def test_a_workbook_that_could_mean_two_things_is_refused(book, tmp_path):
    path = book([["a"], [1]], lambda sheet: sheet.parent.create_sheet("More").append(["b"]))
    with pytest.raises(ValueError, match=r"sheets \['Sheet', 'More'\].*sheet="):
        data.read_excel(path)
    assert (data.read_excel(path, sheet=0).count(), data.read_excel(path, sheet="More").columns()) == (1, ["b"])
    with pytest.raises(ValueError, match="formula in A3 was saved without its value"):
        data.read_excel(book([["a"], [1], ["=A2+1"]]))
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "computed.xlsx", "w") as computed:
        for name in source.namelist():
            computed.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>2</v>", source.read(name)))
    assert column(data.read_excel(tmp_path / "computed.xlsx"), "a") == [1, 2]
    (tmp_path / "old.xls").write_bytes(b"\xd0\xcf\x11\xe0")
    with pytest.raises(ValueError, match=r"old\.xls: .*Save it as \.xlsx"):
        data.read_excel(tmp_path / "old.xls")


def test_totals_and_stray_cells_are_not_read_silently(read, book):
    rows = [["day", "y"], *([datetime.date(2024, 1, day), day + 0.5] for day in (1, 2, 3)), ["Total", 7.5]]

    def readers(rows):
        yield lambda **options: read("".join(f"{a},{b}\n" for a, b in rows) + ",\n", **options)
        yield lambda **options: data.read_excel(book(rows), **options)

    for reader in readers(rows):
        with pytest.raises(ValueError, match=r"'Total'.*keep_totals=False"):
            reader()
        assert reader(keep_totals=False).take_all() == [dict(zip(rows[0], row, strict=True)) for row in rows[1:4]]
        assert reader(keep_totals=True).count() == 4
    for reader in readers([["sex", "n"], ["Total", 1], ["F", 1], ["Total", 2]]):
        assert reader().count() == 3
    for reader in readers([*rows[:4], [datetime.date(2024, 1, 4), "?"]]):
        with pytest.raises(ValueError, match=r"null_values=\['\?'\]"):
            reader()
        assert reader(null_values=["?"]).sum("y") == 7.5


def test_a_written_workbook_keeps_text_as_text(tmp_path):
    table = pa.table(
        {
            "=id": ["=1+1", "#N/A", None],
            "code": ["12", "13", "14"],
            "long": [2**62 + 1, 1, None],
            "x": [0.1 + 0.2, math.inf, None],
            "day": [datetime.date(2024, 1, 2), None, None],
            "ok": [True, False, None],
        }
    )
    data.from_arrow(table).write_excel(path := tmp_path / "new/out.xlsx")
    assert {cell.data_type for cell in openpyxl.load_workbook(path).active["A"][:3]} == {"s"}
    assert whole(data.read_excel(path)).to_pylist() == table.to_pylist()
    beyond = {"at": datetime.datetime(2024, 1, 2, 3, tzinfo=UTC), "day": datetime.date(1800, 1, 1)}
    spreadsheets.write_excel(pd.DataFrame([beyond] * 3), path)
    assert data.read_excel(path).take(1) == [{name: value.isoformat() for name, value in beyond.items()}]
    with pytest.raises(ValueError, match="control characters"):
        spreadsheets.write_excel(pd.DataFrame({"a": ["\x01"]}), path)
    with pytest.raises(ValueError, match="at most 1,048,575 rows"):
        data.range(2**20).write_excel(path)
    assert list(path.parent.iterdir()) == [path] and data.read_excel(path).count() == 3
