"""The model and the file reader behind the forecasting example."""

import numpy as np
import pytest

from forecasting import model, scores
from forecasting.series import DataError, Series, load_m4

TRAIN = '"V1","V2","V3","V4","V5"\n"Y1","1","2.5","3",\n"Y2","4","5","6","7"\n'
TEST = '"V1","V2"\n"Y2","8"\n"Y1","4"\n'


@pytest.fixture
def load(tmp_path):
    def load(train=TRAIN, test=TEST):
        for name, content in {"Yearly-train.csv": train, "Yearly-test.csv": test}.items():
            if content is not None:
                (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [(series.name, list(series.train), list(series.test)) for series in load_m4(tmp_path)]

    return load


@pytest.mark.parametrize(
    "train",
    [
        TRAIN,
        TRAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        TRAIN.replace('"', "").replace(",", " , "),
        TRAIN.replace("\n", "\n\n,,,\n"),
        TRAIN.partition("\n")[2],
    ],
    ids=["as published", "from a spreadsheet", "with spaces", "with empty rows", "without a header"],
)
def test_files_are_read_however_they_were_saved(load, train):
    assert load(train) == [("Y1", [1, 2.5, 3], [4]), ("Y2", [4, 5, 6, 7], [8])]


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"train": TRAIN.replace("2.5", "2,5")}, "line 2, column 3: '2,5' is not a number"),
        ({"train": TRAIN.replace("2.5", "nan")}, "line 2, column 3: 'nan' is not a number"),
        ({"train": TRAIN.replace("2.5", "")}, "line 2, column 3: the cell is empty"),
        ({"train": TRAIN.replace('"', "").replace(",", ";")}, "line 1: .* separated by commas"),
        ({"train": TRAIN[:-2]}, "line 3: not comma-separated text"),
        ({"train": TRAIN.replace("Y2", "Y1")}, "line 3: the series 'Y1' appears a second time"),
        ({"train": TRAIN.replace(',"3"', "")}, "'Y1' has 2 values, and a model needs 3"),
        ({"train": TRAIN.encode("utf-16")}, "not UTF-8"),
        ({"test": TEST.replace("Y2", "Y3")}, "train.csv has the series 'Y2', but .*test.csv does not"),
        ({"test": ""}, "test.csv holds no series"),
        ({"test": None}, "has no Yearly-test.csv"),
    ],
)
def test_a_bad_file_is_explained(load, files, complaint):
    with pytest.raises(DataError, match=complaint):
        load(**files)


@pytest.mark.parametrize("length", [20, 21, 22, 23])
def test_the_model_continues_a_season_in_phase(length):
    values = np.resize([80.0, 100.0, 130.0, 90.0], length + 6)
    assert model.fit(values[:length], 4).forecast(6) == pytest.approx(values[length:])


def test_a_season_that_factors_cannot_describe_is_repeated():
    values = np.resize([-5.0, 0.0, 9.0], 40)
    assert list(model.fit(values[:35], 3).forecast(5)) == list(values[35:])


def test_the_model_follows_a_trend_with_caution():
    steps = np.diff(model.fit(np.arange(100.0, 140.0), 1).forecast(6), prepend=139)
    assert all((steps > 0.5) & (steps < 1))


def test_a_series_of_zeros_is_forecast_without_error():
    series = Series("flat", 4, np.zeros(20), np.zeros(4))
    assert scores.smape(series, model.fit(series.train, series.period).forecast(4)) == 0
