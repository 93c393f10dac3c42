"""An algorithm's checkpoint, apart from its policy's folder."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skate.rl import _files, _registry
from skate.rl._spellings import current_name
from skate.train import Result
from skate.tune.registry import get_env_creator, register_env

if TYPE_CHECKING:
    from skate.rl.algorithms.algorithm_config import AlgorithmConfig

LEARNER_FILE = f"{_files.LEARNER_FOLDER}/state.pt"
REPLAY_FILE = "replay.npz"
_MANIFEST_FILE = "algorithm.json"
_CODE_FILE = "config.pkl"
_CREATOR = "the environment's creator"


class Saved(Result):
    """What `save` returns. Older programs take it for a path."""

    def __fspath__(self) -> str:
        return self.path

    __str__ = __fspath__


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Give a folder to write in, and then move its files over. A failure while writing harms no earlier checkpoint."""
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as name:
        yield (staging := Path(name))
        stale = [folder / name for name in (_CODE_FILE, REPLAY_FILE) if not (staging / name).exists()]
        for file in sorted(staging.rglob("*.*"), key=lambda file: file.name == _MANIFEST_FILE):
            (target := folder / file.relative_to(staging)).parent.mkdir(parents=True, exist_ok=True)
            os.replace(file, target)
        for file in stale:
            file.unlink(missing_ok=True)


def write_manifest(folder: Path, config: AlgorithmConfig, counters: Mapping[str, Any]) -> None:
    """The options that JSON can hold exactly go there, and the others into a pickle that `restore` never reads."""
    data = {
        name: _files.as_data(value) for name, value in vars(config).items() if _is_data(value, name != "env_config")
    }
    code = {name: value for name, value in vars(config).items() if name not in data}
    if isinstance(config.env, str) and (creator := get_env_creator(config.env)):
        code[_CREATOR] = creator
    _files.write_code(folder / _CODE_FILE, code)
    manifest = {"algorithm": config._ALGORITHM, "config": data, "pickled": list(code), "counters": counters}
    _files.write_json(folder / _MANIFEST_FILE, manifest)


def read_counters(folder: Path, config: AlgorithmConfig) -> dict[str, Any]:
    manifest = _files.read_json(folder / _MANIFEST_FILE)
    if manifest["algorithm"] != config._ALGORITHM:
        raise ValueError(f"{folder} is a checkpoint of {manifest['algorithm']}, which {config._ALGORITHM} cannot use.")
    return dict(manifest["counters"])


def read_config(folder: Path, overrides: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The algorithm's class, and its config. What is overridden is not unpickled."""
    manifest = _files.read_json(folder / _MANIFEST_FILE)
    config = dict(manifest["config"])
    for name in set(manifest["pickled"]) - set(map(current_name, overrides)):
        if name != _CREATOR:
            config[name] = _files.read_code(folder / _CODE_FILE, name)
        elif "env" not in overrides and get_env_creator(env := manifest["config"]["env"]) is None:
            register_env(env, _files.read_code(folder / _CODE_FILE, name))
    return _registry.algorithm_class(manifest["algorithm"]), config | dict(overrides)


def _is_data(value: Any, tuples_may_be_lists: bool) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_data(item, tuples_may_be_lists) for key, item in value.items())
    if type(value) is list or (type(value) is tuple and tuples_may_be_lists):
        return all(_is_data(item, tuples_may_be_lists) for item in value)
    return value is None or type(value) in (bool, int, float, str)
