import importlib.util
import os
import sys
import zipfile
from pathlib import Path

import pytest

import skate
from probes import Counter, call, echo
from skate.exceptions import RayError, RuntimeEnvSetupError
from skate.runtime_env import RuntimeEnv

pytestmark = pytest.mark.conformance


def run_in(runtime_env, function, *args):
    return skate.get(call.options(runtime_env=runtime_env).remote(function, *args))


def variables(*names):
    return [os.environ.get(name) for name in names]


def attribute(module, name):
    return getattr(importlib.import_module(module), name)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.not_on_ray("workers have their node's environment")
def test_workers_inherit_the_environment_as_it_was_at_init(start, monkeypatch):
    monkeypatch.setenv("BEFORE", "1")
    start()
    monkeypatch.delenv("BEFORE")
    monkeypatch.setenv("AFTER", "1")
    assert run_in({}, variables, "BEFORE", "AFTER") == ["1", None]


@pytest.mark.parametrize("kind", [dict, RuntimeEnv])
def test_env_vars_reach_their_task_or_actor_and_no_other(cluster, kind):
    env = kind(env_vars={"COLOUR": "red"})
    for _ in range(3):
        assert run_in(env, variables, "COLOUR") == ["red"]
        assert run_in({}, variables, "COLOUR") == [None]
    assert skate.get(Counter.options(runtime_env=env).remote().call.remote(variables, "COLOUR")) == ["red"]
    assert "COLOUR" not in os.environ


def test_env_vars_merge_from_job_to_parent_to_child(start):
    def parent():
        return run_in({"env_vars": {"C": "child"}}, variables, "A", "B", "C"), run_in({}, variables, "A", "B", "C")

    start(runtime_env={"env_vars": {"A": "job", "B": "job", "C": "job"}})
    found = run_in({"env_vars": {"B": "parent"}}, parent)
    assert found == (["job", "parent", "child"], ["job", "parent", "job"])


@pytest.mark.not_on_ray("workers have their node's environment")
def test_env_vars_expand_variables(start, monkeypatch):
    monkeypatch.setenv("SEARCH", "/outer")
    start()
    assert run_in({"env_vars": {"SEARCH": "/inner:${SEARCH}"}}, variables, "SEARCH") == ["/inner:/outer"]


def test_variables_that_python_reads_at_start_take_effect(cluster, tmp_path):
    write_files(tmp_path, {"on_the_path.py": "VALUE = 1"})
    path = ":".join([str(tmp_path), *sys.path])  # where Ray is, on that engine
    assert run_in({"env_vars": {"PYTHONPATH": path}}, attribute, "on_the_path", "VALUE") == 1
    assert run_in({"env_vars": {"PYTHONHASHSEED": "0"}}, lambda: sys.flags.hash_randomization) == 0


def test_working_dir_is_a_snapshot_to_run_and_import_in(start, tmp_path):
    project = write_files(tmp_path / "project", {"local.py": "VALUE = 1", "data/input.txt": "original"})
    start(runtime_env={"working_dir": str(project)})
    (project / "data/input.txt").write_text("edited")
    assert run_in({}, lambda: Path("data/input.txt").read_text()) == "original"
    assert run_in({"env_vars": {"A": "1"}}, attribute, "local", "VALUE") == 1
    assert Path.cwd() != project


@pytest.mark.not_on_ray("only init takes this key")
def test_childs_working_dir_replaces_its_parents(start, tmp_path):
    first, second = (write_files(tmp_path / name, {"local.py": f"NAME = {name!r}"}) for name in ("first", "second"))
    start(runtime_env={"working_dir": first})
    assert run_in({"working_dir": second}, lambda: run_in({}, attribute, "local", "NAME")) == "second"
    assert run_in({}, attribute, "local", "NAME") == "first"


def test_working_dir_leaves_out_ignored_and_excluded_files(start, tmp_path):
    kept = {
        ".gitignore": "*.log\n!keep.log\n",
        "keep.log": "",
        "main.py": "",
        "sub/.gitignore": "/cache\n",
        "cache": "",
    }
    skipped = ["a.log", "sub/b.log", "sub/cache", "big/weights", ".git/HEAD", ".venv/x", "venv/x", "__pycache__/x"]
    project = write_files(tmp_path / "project", kept | dict.fromkeys(skipped, ""))
    start(runtime_env={"working_dir": str(project), "excludes": ["/big"]})
    assert run_in({}, lambda: {str(path) for path in Path().rglob("*") if path.is_file()}) == set(kept)


@pytest.mark.not_on_ray("only init takes this key")
def test_missing_folder_fails_where_it_is_named(start, tmp_path):
    with pytest.raises((ValueError, RuntimeEnvSetupError), match="absent"):
        start(runtime_env={"working_dir": str(tmp_path / "absent")})
    assert not skate.is_initialized()
    start()
    with pytest.raises((ValueError, RuntimeEnvSetupError), match="absent"):
        echo.options(runtime_env={"py_modules": [str(tmp_path / "absent")]}).remote()


@pytest.mark.not_on_ray("only init takes this key")
def test_py_modules_takes_folders_files_and_modules(cluster, tmp_path):
    names = ["as_folder", "as_file", "as_module"]
    write_files(tmp_path, {"as_folder/__init__.py": "N = 0", "as_file.py": "N = 1", "as_module/__init__.py": "N = 2"})
    spec = importlib.util.spec_from_file_location("as_module", tmp_path / "as_module/__init__.py")
    env = {"py_modules": [str(tmp_path / "as_folder"), tmp_path / "as_file.py", importlib.util.module_from_spec(spec)]}
    assert run_in(env, lambda: [attribute(name, "N") for name in names]) == [0, 1, 2]
    with pytest.raises(ModuleNotFoundError):
        run_in({}, attribute, "as_folder", "N")


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    """Two versions of a package, in the only place where pip may look."""
    folder = tmp_path / "wheels"
    folder.mkdir()
    for version in ("1.0", "2.0"):
        info = f"skate_sample-{version}.dist-info"
        with zipfile.ZipFile(folder / f"skate_sample-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("skate_sample.py", f"VERSION = {version!r}")
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: skate-sample\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return folder


@pytest.mark.not_on_ray("Ray installs packages, with its own tools and messages")
def test_pip_gives_each_task_its_own_version(start, wheels, tmp_path):
    start(_temp_dir=tmp_path)
    requirements = write_files(tmp_path, {"requirements.txt": "# pinned\nskate-sample==2.0\n"}) / "requirements.txt"
    wheel = str(wheels / "skate_sample-1.0-py3-none-any.whl")
    assert run_in({"pip": [wheel]}, attribute, "skate_sample", "VERSION") == "1.0"
    assert run_in({"pip": str(requirements)}, attribute, "skate_sample", "VERSION") == "2.0"
    assert run_in({"pip": {"packages": [wheel]}}, attribute, "psutil", "__name__") == "psutil"
    with pytest.raises(ModuleNotFoundError):
        run_in({}, attribute, "skate_sample", "VERSION")


@pytest.mark.not_on_ray("Ray installs packages, with its own tools and messages")
def test_pip_environment_is_built_once_and_serves_later_clusters(start, wheels, tmp_path):
    env, found = {"pip": ["skate-sample==1.0"]}, set()
    for _ in range(2):
        start(_temp_dir=tmp_path)
        found.update(skate.get([call.options(runtime_env=env).remote(attribute, "skate_sample", "__file__")] * 2))
        skate.shutdown()
        for wheel in wheels.iterdir():
            wheel.unlink()
    assert len(found) == 1


@pytest.mark.usefixtures("wheels")
@pytest.mark.not_on_ray("Ray installs packages, with its own tools and messages")
def test_failed_pip_install_reaches_tasks_and_actors_with_pips_reason(start, tmp_path):
    start(_temp_dir=tmp_path)
    env = {"pip": ["skate-sample==9.9"]}
    with pytest.raises(RuntimeEnvSetupError, match=r"(?s)No matching distribution.*9\.9"):
        run_in(env, int)
    with pytest.raises(RayError, match=r"9\.9"):
        skate.get(Counter.options(runtime_env=env).remote().add.remote())
    assert skate.get(echo.remote(1)) == 1


def test_setup_hook_runs_once_in_each_worker_before_its_work(start, journal):
    def is_set_up():
        return journal.read().count(os.getpid()) == 1

    start(runtime_env={"worker_process_setup_hook": lambda: journal.write(os.getpid())})
    assert all(skate.get([Counter.remote().call.remote(is_set_up), *(call.remote(is_set_up) for _ in range(20))]))
    assert os.getpid() not in journal.read()


def test_setup_hook_may_be_named_in_the_working_dir(start, tmp_path):
    project = write_files(tmp_path / "project", {"hooks.py": "import os\ndef setup(): os.environ['HOOKED'] = '1'"})
    start(runtime_env={"working_dir": str(project), "worker_process_setup_hook": "hooks.setup"})
    assert run_in({}, variables, "HOOKED") == ["1"]


@pytest.mark.not_on_ray("only init takes this key")
def test_failing_setup_hook_fails_the_task(cluster):
    with pytest.raises(RuntimeEnvSetupError, match="ZeroDivisionError"):
        run_in({"worker_process_setup_hook": lambda: 1 / 0}, int)
    assert skate.get(echo.remote(1)) == 1


@pytest.mark.not_on_ray("a task cannot name its own working_dir")
def test_excludes_are_inherited_and_cannot_change_an_inherited_folder(start, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        for file in ("kept.txt", "secret.key"):
            (tmp_path / name / file).write_text(name)
    start(runtime_env={"working_dir": str(tmp_path / "first"), "excludes": ["*.key"]})
    listing = skate.remote(os.listdir)
    assert skate.get(listing.options(runtime_env={"working_dir": str(tmp_path / "second")}).remote()) == ["kept.txt"]
    with pytest.raises(ValueError, match="same runtime_env"):
        listing.options(runtime_env={"excludes": ["*.txt"]}).remote()
