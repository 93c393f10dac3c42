"""What users leave out is not shipped, by any way of shipping."""

import tempfile
from pathlib import Path

import pytest

import skate
from jobs.heads import zipped
from skate._client import packages


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def visible(folder="."):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("[!._]*") if path.is_file())


@pytest.fixture
def shipped(tmp_path):
    def ship(path, excludes=()):
        empty = Path(tempfile.mkdtemp(dir=tmp_path))
        return visible(packages.copy("working_dir", path, excludes, empty, tmp_path / "temp"))

    return ship


def test_either_kind_of_file_leaves_out_and_neither_overrules_the_other(shipped, tmp_path):
    rules = {
        ".rayignore": "*.env\n!public.env\n/data/\n!built\n".encode("utf-16"),
        ".gitignore": "built\n!secret.env\n",
        "sub/.rayignore": "/local\n!inner.env\n",
    }
    kept, left = ["local", "public.env", "sub/data/a", "sub/inner.env"], ["secret.env", "built", "data/a", "sub/local"]
    assert shipped(write(tmp_path / "code", rules | dict.fromkeys(kept + left, ""))) == kept


def test_a_zip_file_follows_excludes_and_its_rayignore(shipped, tmp_path):
    members = {".rayignore": "keys/", ".gitignore": "built", "keys/a": "", "built": "", "big": ""}
    assert shipped(write(tmp_path, {"code.zip": zipped(members)}) / "code.zip", ["big"]) == ["built"]


def test_skates_own_files_are_never_shipped(shipped, tmp_path, monkeypatch):
    monkeypatch.setenv("SKATE_STATE_DIR", str(tmp_path / "home/state"))
    monkeypatch.setenv("SKATE_AUTH_TOKEN_PATH", str(tmp_path / "home/token"))
    assert shipped(write(tmp_path / "home", dict.fromkeys(["state/jobs/log", "token", "main.py"], ""))) == ["main.py"]


def test_a_programs_folder_and_modules(start, tmp_path):
    write(tmp_path, {f"{name}/.rayignore": "secret" for name in ("code", "library")})
    write(tmp_path, dict.fromkeys(["code/secret", "code/a", "library/secret", "library/__init__.py", "library/b"], ""))
    start(runtime_env={"working_dir": str(tmp_path / "code"), "py_modules": [str(tmp_path / "library")]})
    look = skate.remote(lambda: (visible(), visible(__import__("library").__path__[0])))
    assert skate.get(look.remote()) == (["a"], ["b"])


def test_a_jobs_command_and_tasks_get_what_its_submitters_rules_chose(head, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_RUNTIME_ENV_IGNORE_GITIGNORE", "1")
    monkeypatch.setenv("RAY_OVERRIDE_RUNTIME_ENV_DEFAULT_EXCLUDES", "notes")
    source = (
        "import glob, ray; look = lambda: sorted(glob.glob('*')); print(look(), ray.get(ray.remote(look).remote()))"
    )
    write(tmp_path, {".rayignore": "secret", ".gitignore": "built", "main.py": source})
    write(tmp_path, dict.fromkeys(["secret", "built", "notes", "venv/a"], ""))
    names = ["built", "main.py", "venv"]
    assert head.output("python main.py", runtime_env={"working_dir": tmp_path}) == f"{names} {names}\n"
