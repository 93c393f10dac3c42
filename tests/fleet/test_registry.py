"""Versions, refits, and what survives a kill."""

import contextlib
import sqlite3
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from fleet.shops import Drift, Logged, logged, sales
from skate import fleet
from skate.fleet import Candidate, DataError, Fleet, FleetError, LibraryVersionWarning, UnknownSeriesError
from skate.fleet._packing import Packer
from skate.fleet._series import Series
from skate.fleet._writer import writing
from support import until

pytestmark = pytest.mark.usefixtures("shared")


def execute(folder, statement):
    with contextlib.closing(sqlite3.connect(folder / "index.sqlite", isolation_level=None)) as database:
        return database.execute(statement).fetchall()


def test_a_refit_touches_only_what_changed(fit, tmp_path):
    log, table = tmp_path / "log", sales(4)

    def touched(table, model=None, **options):
        fitted = fit(table, models=model or Logged(log), windows=0, **options)
        return logged(log), fitted.status().version

    assert touched(table) == ([0, 1, 2, 3], 1)
    assert touched(table[::-1]) == ([], 1)
    table.loc[40, "units"] += 1
    assert touched(table) == ([1], 2)
    table = table[table["shop"] != "000"]
    assert touched(table) == ([], 3)
    assert touched(table, Candidate(Logged(log), version="2")) == ([1, 2, 3], 4)
    assert touched(table, refit="all") == ([1, 2, 3], 5)
    assert touched(table, horizon=9) == ([1, 2, 3], 6)


def test_failed_series_are_tried_again_on_request(fit, tmp_path):
    class Needy(Drift):
        def fit(self, y, X):
            super().fit(y, X)
            if y[0] // 100 == 1:
                (tmp_path / "needed").stat()

    assert fit(sales(), models=Needy()).status().states == {"fitted": 2, "failed": 1}
    (tmp_path / "needed").touch()
    assert fit(sales(), models=Needy()).status().states == {"fitted": 2, "failed": 1}
    assert fit(sales(), models=Needy(), refit="failed").status().states == {"fitted": 3}


def test_a_refit_remembers_the_options(fit, folder, capsys):
    first = fit(sales(), models="naive,seasonal_naive", season=5, level=95, missing="zero").predict()
    again = fleet.fit(sales(), folder)
    assert again.status().version == 1 and "Kept from the last fit: id=['shop']" in capsys.readouterr().err
    longer = fleet.fit(sales(), folder, horizon=4).predict(horizon=3)
    assert longer["day"].equals(first["day"]) and "season 5, horizon 4" in again.status().calendar
    with pytest.raises(DataError, match="no column 'unique_id'"):
        fleet.fit(sales(), folder, remember=False)
    fit(sales())
    with pytest.raises(ValueError, match=r"models of your own.*--no-remember"):
        fleet.fit(sales(), folder)


def test_rolling_back_and_pruning(fit, folder):
    first, *_, last = (fit(sales(seed=seed)).predict() for seed in range(4))
    fleet, size = Fleet(folder), (folder / "packs/000001.pack").stat().st_size
    assert (fleet.rollback(), fleet.rollback(1)) == (3, 1)
    with pytest.raises(FleetError, match="no version before 1"):
        fleet.rollback()
    assert fleet.prune(1) == [2, 3]
    assert fleet.versions()[["version", "is_current"]].values.tolist() == [[1, True], [4, False]]
    assert [path.stat().st_size for path in (folder / "packs").iterdir()] == [size / 2]
    moved = Fleet(folder.rename(folder.with_name("moved ?#%")))
    pd.testing.assert_frame_equal(moved.predict(), first)
    pd.testing.assert_frame_equal(moved.predict(version=4), last)
    with pytest.raises(FleetError, match=r"no version 2\. It has 1, 4"):
        moved.rollback(2)
    with pytest.raises(UnknownSeriesError, match="shop='9'"):
        moved.predict(["9"])


PROGRAM = """
import sys
import cloudpickle
from fleet import shops
from skate import fleet

cloudpickle.register_pickle_by_value(shops)
model = fleet.Candidate(shops.Logged(sys.argv[2], hangs_at=25), params={})
fleet.fit(shops.sales(30), sys.argv[1], models=model, windows=0)
"""


def test_a_killed_fit_publishes_nothing_and_resumes(fit, folder, tmp_path):
    log, before = tmp_path / "log", fit(sales(2))
    with subprocess.Popen([sys.executable, "-c", PROGRAM, folder, log], cwd=Path(__file__).parents[1]) as driver:
        try:
            until(lambda: execute(folder, "SELECT count(*) FROM fits")[0][0] > 10, 60)
            with pytest.raises(FleetError, match="Another program is writing"):
                before.rollback()
        finally:
            driver.kill()
    done = execute(folder, "SELECT count(*) FROM fits")[0][0] - 2
    with open(folder / "packs/000001.pack", "ab") as pack:
        pack.write(b"half a record")
    assert before.status().series == 2
    resumed = fit(sales(30), models=Candidate(Logged(log := tmp_path / "later"), params={}), windows=0)
    assert len(logged(log)) == 30 - done and resumed.status().reused == done
    assert len(resumed.predict(horizon=4)) == 120


def test_another_version_of_a_library_is_named(fit, folder):
    fleet = fit(sales(1), models="ridge")
    execute(folder, """UPDATE versions SET libraries = replace(libraries, '"sklearn": "', '"sklearn": "0.')""")
    with pytest.warns(LibraryVersionWarning, match=r"fitted with sklearn 0\.\d.*\(here: \d"):
        fleet.predict()
    assert "sklearn 0." in str(fleet.status())


def test_a_folder_that_cannot_be_used_is_explained(fit, folder):
    with pytest.raises(FleetError, match="holds no fleet"):
        Fleet(folder)
    with writing(folder), pytest.raises(FleetError, match="no fit has finished"):
        Fleet(folder)
    fleet = fit(sales(1))
    (folder / "packs/000001.pack").write_bytes(b"")
    with pytest.raises(FleetError, match=r"000001.pack is missing or damaged"):
        fleet.predict()
    assert len(fit(sales(1), refit="all").predict()) == 3
    execute(folder, "PRAGMA user_version = 3")
    with pytest.raises(FleetError, match="has format 3"):
        fit(sales(1))
    (folder / "index.sqlite").rename(folder / "thesis.txt")
    with pytest.raises(FleetError, match=r"other things such as thesis\.txt"):
        fit(sales(1))


@pytest.mark.parametrize(("cost_s", "expected"), [(1, 1), (0.0101, 20), (1e-6, 1000)])
def test_batches_grow_to_a_fifth_of_a_second(cost_s, expected):
    packer = Packer(Series(str(n), 0, bytes(80)) for n in range(10**5))
    for _ in range(12):
        batch = packer.next_batch()
        packer.note_done(batch, len(batch), cost_s * len(batch))
    assert len(batch) == expected
