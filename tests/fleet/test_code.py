"""A model's identity includes its code, and a version forecasts with the code that fitted it."""

import importlib
import subprocess
import sys

import pytest

from fleet.shops import one
from skate.fleet import FleetError
from skate.fleet._code import code_of

TABLE = one(range(12), 10.0)
MODULE = """
import functools, logging, threading
import numpy as np

FACTOR = 2
WEIGHTS = {"last": 1}
log, lock, cache = logging.getLogger(__name__), threading.Lock(), {}

@functools.cache
def offset():
    return 0

class Base:
    def update(self, y, X):
        self.last = y[-1]

class Model(Base):
    calls = 0

    def fit(self, y, X):
        "Remembers the last value."
        with lock:
            log.debug("fitting")
        self.last = y[-1]

    def predict(self, horizon, X):
        cache[horizon] = np.full(horizon, self.last * FACTOR * WEIGHTS["last"] + offset())
        Model.calls += 1
        return cache[horizon]
"""


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Writes the module `forecaster` with one replacement, and imports it afresh."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edited(old="", new=""):
        assert old in MODULE
        (tmp_path / "forecaster.py").write_text(MODULE.replace(old, new))
        importlib.invalidate_caches()
        return importlib.reload(importlib.import_module("forecaster"))

    yield edited
    sys.modules.pop("forecaster", None)


def test_what_counts_as_an_edit(edited, tmp_path):
    before = code_of(edited().Model())[0]
    program = "import forecaster, skate.fleet._code as code; print(code.code_of(forecaster.Model())[0])"
    assert subprocess.check_output([sys.executable, "-B", "-c", program], cwd=tmp_path, text=True).strip() == before
    for edit in [("Remembers", "Keeps"), ("class Base", "# More lines\nUNUSED = 1\nclass Base"), ("{}", "{1: 2}")]:
        assert code_of(edited(*edit).Model())[0] == before, edit
    for edit in [
        ("= 2", "= 3"),
        (": 1}", ": 2}"),
        ("return 0", "return 1"),
        ("+ offset", "- offset"),
        ("[-1]\n\nc", "[0]\n\nc"),
    ]:
        assert code_of(edited(*edit).Model())[0] != before, edit


def test_an_edited_module_is_fitted_again_and_older_versions_refuse_to_run_it(edited, start, fit):
    module = edited()
    start()
    fitted = fit(TABLE, models=module.Model())
    assert [fitted.predict(horizon=horizon)["forecast"][0] for horizon in (3, 4, 5)] == [20] * 3
    module.FACTOR = 4
    with pytest.raises(FleetError, match="other code: it no longer gives the forecast that was stored"):
        fitted.predict(horizon=4)
    module = edited("FACTOR = 2", "FACTOR = 3.0")
    assert fit(TABLE, models=module.Model()).predict(horizon=4)["forecast"].tolist() == [30] * 4
    assert fitted.predict(version=1)["forecast"].tolist() == [20] * 3
    with pytest.raises(FleetError, match=r"other code: forecaster\.FACTOR has changed"):
        fitted.predict(version=1, horizon=4)
    edited()
    assert fitted.predict(version=1, horizon=4)["forecast"].tolist() == [20] * 4


def test_a_closure_is_part_of_a_model_and_each_version_keeps_its_own(cluster, fit):
    class Scaled:
        def fit(self, y, X):
            self.last = y[-1]

        def predict(self, horizon, X):
            return [self.last * factor] * horizon

    for factor in (2, 2, 3):  # noqa: B007
        fitted = fit(TABLE, models=Scaled())
    assert [fitted.predict(version=number, horizon=4)["forecast"][0] for number in (2, 1)] == [30, 20]
    assert fit(TABLE, models=Scaled()).status().version == 2
