"""CSV, JSON and text, in the ways that people save them."""

import csv
import datetime
import gzip
import io
import json
import random

import pyarrow as pa
import pytest
from pyarrow import csv as arrow_csv

from data.datasets import column
from skate import data
from skate.data._files import lines

pytestmark = pytest.mark.usefixtures("shared")

CLEAN = "id,name,price,day\n007,Zoë,1.5,2024-01-02\n12,NA,,2024-03-04\n"
ROWS = [
    {"id": "007", "name": "Zoë", "price": 1.5, "day": datetime.date(2024, 1, 2)},
    {"id": "12", "name": "NA", "price": None, "day": datetime.date(2024, 3, 4)},
]


@pytest.fixture
def save(tmp_path):
    def save(content, name="t.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def small_sample(monkeypatch, context):
    """So that a file of a megabyte is sampled and divided as one of gigabytes is."""
    monkeypatch.setattr(lines, "_SAMPLE_BYTES", 1)
    context.target_max_block_size = 150_000


SAVED = {
    "clean": (CLEAN, {}),
    "byte-order mark and CRLF": (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), {}),
    "CR": (CLEAN.replace("\n", "\r"), {}),
    "no last line break": (CLEAN.strip(), {}),
    "semicolons": (CLEAN.replace(",", ";"), {}),
    "tabs": (CLEAN.replace(",", "\t"), {}),
    "declared delimiter": ("sep=|\n" + CLEAN.replace(",", "|"), {}),
    "blank rows": ("\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"), {}),
    "blank columns": (CLEAN.replace("\n", ",,\n"), {}),
    "all quoted": ('"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"', {}),
    "padded numbers": (CLEAN.replace("1.5", " 1.5 "), {}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "UTF-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    "title": ("Sales\n\n" + CLEAN, {"skip_rows": 2}),
    "no header": (CLEAN.partition("\n")[2], {"column_names": ["id", "name", "price", "day"]}),
    "decimal comma": (CLEAN.replace(",", ";").replace(".", ","), {}),
    "Arrow's options": (
        "x\n" + CLEAN.replace(",", ":").replace("::", ":?:"),
        {
            "read_options": arrow_csv.ReadOptions(skip_rows=1),
            "parse_options": arrow_csv.ParseOptions(delimiter=":"),
            "convert_options": arrow_csv.ConvertOptions(null_values=["?"]),
        },
    ),
    "rows left out": (
        CLEAN + "1,2\n",
        {"parse_options": arrow_csv.ParseOptions(invalid_row_handler=lambda row: "skip")},
    ),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_csv_reads_the_same_however_it_was_saved(save, way):
    content, options = SAVED[way]
    assert data.read_csv(save(content), **options).take_all() == ROWS


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (CLEAN.encode("cp1252"), "not utf-8 text.*encoding="),
        (CLEAN.encode("utf-16"), "not utf-8 text.*encoding="),
        ("a,b\n1,2\n".encode("utf-16-le"), "not utf-8 text.*encoding="),
        ("Sales\na,b\nc,d\n", "has 1 columns, but the row .* has 2.*skip_rows="),
        ("Sales,\na,b\nc,d\n", "column 2 has values but no name.*skip_rows="),
        ("Sales\na;b\nc;d\ne;f\n", "skip_rows="),
        ('a,b\n"1,5",2\n', "values such as '1,5' in the column 'a'.*decimal_point="),
        ("a,b;c\n1,2;3\n", "delimiter="),
        ("5.1,3.5,x\n4.9,3.0,y\n", "looks like data.*column_names="),
        ("a,a\n1,2\n", "'a' twice"),
        ("a,b\n1,2\n3\n", "the row '3' has 1"),
        ('a,b\n1,"x\n2,y\n', "quote is never closed"),
        ('a,b\n"1,x\n2,y\n', "quote is never closed"),
    ],
)
def test_an_ambiguous_csv_is_refused_with_the_remedy(save, content, complaint):
    with pytest.raises(ValueError, match=rf"Cannot read \S+t\.csv: .*{complaint}"):
        data.read_csv(save(content)).take_all()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0", "-0", "10", "NA"], [0, 0, 10, None]),
        (["0.5", "-0.5", "1e3", "+2"], [0.5, -0.5, 1000, 2]),
        (["1", "02"], None),
        (["1.5", "-01.5"], None),
        (["0x1F", "10"], None),
        (["+4915112345678", "1"], None),
        (["12345678901234567890123", "1"], None),
        (["9007199254740993", "0.5"], None),
        (["9007199254740993", "1"], [2**53 + 1, 1]),
        (["true", "False"], [True, False]),
    ],
)
def test_no_digit_is_lost(save, cells, expected):
    assert column(data.read_csv(save("v,w\n" + "".join(f"{cell},x\n" for cell in cells))), "v") == (expected or cells)


def test_types_can_be_given(save):
    path = save(CLEAN.replace(",", ";"))
    assert column(data.read_csv(path, column_types={"id": int})) == [7, 12]
    assert data.read_csv(path, column_types=str).take(1) == [{name: str(value) for name, value in ROWS[0].items()}]
    with pytest.raises(ValueError, match=r"'name' is read as int64, but has the value 'Zoë'"):
        data.read_csv(path, column_types={"name": "int64"}).take_all()
    with pytest.raises(ValueError, match=r"names \['idd'\]"):
        data.read_csv(path, column_types={"idd": str})


def test_the_columns_of_several_files_are_unified(save, tmp_path):
    save("a,b,c\n1,1,\n", "1.csv"), save("", "2.csv"), save("a,b,c\n", "3.csv")
    save(gzip.compress(b"b;a;d\n02;2.5;x\n"), "10.csv.gz"), save("# Notes", "README.md"), save("", "_SUCCESS")
    assert [tuple(row.values()) for row in data.read_csv(tmp_path).take_all()] == [
        (1, "1", None, None),
        (2.5, "02", None, "x"),
    ]
    assert data.read_csv(tmp_path / "2.csv").count() == 0 and data.read_csv(tmp_path / "3.csv").columns() == [
        "a",
        "b",
        "c",
    ]


def test_a_type_that_changes_late_is_widened_or_refused_by_name(save, small_sample):
    start = "n,late\n" + "1,\n" * 100_000
    frame = data.read_csv(save(start + "2.5,007\n")).to_pandas()
    assert (frame["n"].sum(), frame["late"].iloc[-1]) == (100_002.5, "007")
    for value in ("007", "many"):
        with pytest.raises(ValueError, match=rf"t\.csv: the column 'n' .* value '{value}'.*column_types="):
            data.read_csv(save(f"{start}{value},\n")).take_all()
        assert data.read_csv(save(f"{start}{value},\n"), column_types={"n": str}).max("n") in ("1", "many")


@pytest.mark.parametrize("seed", range(8))
def test_a_divided_csv_keeps_its_quoted_line_breaks(save, small_sample, seed):
    rng, text = random.Random(seed), io.StringIO()
    pieces = ["a", ",", '"', "\n", "\r\n", "é", "1,x,y\n", " "]
    rows = [[at, *("x" + "".join(rng.choices(pieces, k=rng.randrange(12))) for _ in "ab")] for at in range(20_000)]
    csv.writer(text).writerows([["id", "a", "b"], *rows])
    path = save(gzip.compress(text.getvalue().encode(), 1), "t.csv.gz") if seed == 3 else save(text.getvalue())
    ds = data.read_csv(path).materialize()
    assert [list(row.values()) for row in ds.take_all()] == rows and ds.num_blocks() > 3


def test_a_cell_that_imitates_rows_is_never_misread(save, small_sample):
    path = save("a,b\n" + "1,x\n" * 40_000 + '2,"' + "3,y\n" * 100_000 + '"\n')
    with pytest.raises(ValueError, match=r"t\.csv: .*newlines_in_values"):
        data.read_csv(path).take_all()
    assert data.read_csv(path, parse_options=arrow_csv.ParseOptions(newlines_in_values=True)).count() == 40_001


@pytest.mark.parametrize("ending", ['"', 'the end"', "the,very,end\n"])
def test_a_piece_that_may_begin_inside_a_cell_says_so_when_it_fails(save, small_sample, ending):
    """It cannot tell this file from the last test's, and may fail before the piece that holds the opening quote."""
    with pytest.raises(ValueError, match=r"t\.csv: .*newlines_in_values"):
        data.read_csv(save("a,b\n" + "3,y\n" * 140_000 + ending + "\n")).take_all()


RECORDS = [{"id": "007", "n": 1, "tags": ["é"], "at": {"x": 1.5}}, {"id": "8", "n": None, "tags": [], "at": None}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in RECORDS)


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        ("\n" + LINES).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.strip(),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
        "\n".join(json.dumps(row, indent=1) for row in RECORDS),
    ],
    ids=["lines", "from Windows", "no last line break", "array", "indented array", "indented objects"],
)
def test_json_reads_the_same_however_it_was_saved(save, content):
    assert data.read_json(save(content, "t.json")).take_all() == RECORDS


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('{"a": 1}\n{"a": "x"}\n', "'a' has values of two types"),
        ('{"a": 1}\n{"a": \n', "JSON"),
        ('[{"a": 1}', "not valid JSON"),
        ('{"a": 1}\n{"a": Inf}\n', "the line .*Inf.* is not standard JSON"),
        ("[1, 2]", "each row must be an object"),
        ('{"a": 1}\nnull\n', "each row must be an object"),
        ('null\n{"a": 1}\n', "each row must be an object"),
        ('{"a": 18446744073709551615}\n', "'a' has the integer 18446744073709551615"),
        (LINES.encode("utf-16"), "encoding="),
    ],
)
def test_bad_json_is_refused_by_name(save, content, complaint):
    with pytest.raises(ValueError, match=rf"Cannot read \S+t\.json: .*{complaint}"):
        data.read_json(save(content, "t.json")).take_all()


def test_json_types_are_unified_across_pieces_and_files(save, small_sample, tmp_path):
    save(
        '{"n": 1, "s": "x", "o": {"t": "x"}}\n'
        + '{"n": 1, "s": "2020-01-01", "o": {"t": "2020-01-01"}}\n' * 9000
        + '{"n": 2.5, "new": 1}',
        "1.jsonl",
    )
    save("", "2.json"), save("[]", "3.json"), save('{"s": "2021-01-01", "o": {"u": 1}}', "4.json")
    rows = data.read_json(tmp_path).take_all()
    assert len(rows) == 9003 and rows[-3] == {
        "n": 1,
        "s": "2020-01-01",
        "o": {"t": "2020-01-01", "u": None},
        "new": None,
    }
    assert (rows[-2]["n"], rows[-1]["s"]) == (2.5, "2021-01-01")
    save('{"n": "one"}', "5.json")
    with pytest.raises(ValueError, match=r"5\.json: the column 'n' is string here, but int64 elsewhere"):
        data.read_json(tmp_path)


def test_text_is_read_by_lines(save, small_sample):
    path = save("\ufeffé one\r\n\r\n  \ntwo\u2028\x0cmore\rthree", "t.txt")
    assert column(data.read_text(path), "text") == ["é one", "two\u2028\x0cmore", "three"]
    assert data.read_text(path, drop_empty_lines=False).count() == 5
    assert column(data.read_text(save("é\n".encode("utf-16")), encoding="utf-16"), "text") == ["é"]
    assert data.read_text(save("")).count() == 0
    rng = random.Random(0)
    many = [rng.choice(["", "é" * rng.randrange(99), "x" * 200_000 * (at % 1000 == 0)]) for at in range(20_000)]
    assert column(data.read_text(save("\r\n".join(many) + "\r\n"), drop_empty_lines=False), "text") == many


@pytest.mark.parametrize("compression", [None, "gzip", "zstd"])
@pytest.mark.parametrize("kind", ["csv", "json"])
def test_what_is_written_reads_back(tmp_path, kind, compression):
    rows = [{"id": f"{at:03}", "x": at / 7, "n": at or None, "s": 'a,"b"\n'} for at in range(20)]
    getattr(data.from_items(rows), f"write_{kind}")(tmp_path, compression=compression)
    found = getattr(data, f"read_{kind}")(tmp_path)
    assert found.take_all() == rows and found.schema().types[2] == pa.int64()


def test_the_nan_that_python_writes_is_a_missing_number(save):
    rows = [{"x": float("nan"), "s": 'NaN \\" NaN'}, {"x": 1.5, "s": ""}]
    for content in (json.dumps(rows), "\n".join(map(json.dumps, rows))):
        frame = data.read_json(save(content, "t.json")).to_pandas()
        assert (frame["x"].isna().tolist(), frame["s"][0]) == ([True, False], rows[0]["s"])
