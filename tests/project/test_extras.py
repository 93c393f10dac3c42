"""A missing package's error gives a command that installs it, and the rest of its extra."""

import importlib.metadata
import sys

import pytest
from packaging.requirements import Requirement

from skate._common.packages import DISTRIBUTIONS, EXTRAS, check_installed, require


@pytest.mark.parametrize("extra", EXTRAS)
def test_the_known_packages_are_those_that_the_extra_installs(extra):
    requirements = map(Requirement, importlib.metadata.requires("skate"))
    setting = {"extra": extra, "python_version": "3.14"}
    declared = {one.name for one in requirements if one.marker and one.marker.evaluate(setting)}
    assert {DISTRIBUTIONS.get(name, name) for name in EXTRAS[extra]} == declared | ({"numpy"} & EXTRAS[extra])


@pytest.mark.parametrize("use", [lambda: require("yaml", "tune"), lambda: check_installed("tune", "yaml")])
def test_one_command_installs_all_that_is_missing_by_pips_names(monkeypatch, use):
    for package in ("yaml", "optuna"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=r"skate.tune needs yaml.* Run `pip install optuna pyyaml`, or"):
        use()


@pytest.mark.parametrize(("version", "ending"), [((3, 14), "`, or"), ((3, 15), " && pip install --upgrade pandas`")])
def test_statsforecast_comes_with_a_pandas_that_works(monkeypatch, version, ending):
    with monkeypatch.context() as patch, pytest.raises(ModuleNotFoundError) as caught:
        patch.setitem(sys.modules, "statsforecast", None)
        patch.setattr(sys, "version_info", version)
        require("statsforecast", "fleet")
    assert f"`pip install statsforecast{ending}" in str(caught.value)


def test_a_package_that_is_there_but_broken_keeps_its_own_error(tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("import what_it_lacks")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match=r"^No module named 'what_it_lacks'"):
        require("broken")
