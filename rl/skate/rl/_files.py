"""The files of checkpoints. Reading JSON or tensors runs no code from them."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from skate.train import Checkpoint, Result

logger = logging.getLogger("skate.rl")

FORMAT_VERSION = 1
LEARNER_FOLDER = "learner_group/learner"
MODULE_FOLDER = f"{LEARNER_FOLDER}/rl_module/default_policy"

Source = str | os.PathLike[str] | Checkpoint | Result


@contextlib.contextmanager
def opened(source: Source) -> Iterator[Path]:
    """A local folder with the checkpoint's files."""
    given: Any = source.checkpoint if isinstance(source, Result) else source
    if given is None:
        raise ValueError("There is no checkpoint to read. In Tune, ask for one with CheckpointConfig.")
    with (given if isinstance(given, Checkpoint) else Checkpoint(given)).as_directory() as folder:
        yield Path(folder)


def write_json(path: Path, fields: Mapping[str, Any]) -> None:
    path.write_text(json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=1), encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(
            f"{path.parent} is not a checkpoint of skate.rl, since it has no {path.name}. "
            "Give the folder that save() wrote. RLlib's own checkpoints cannot be read."
        )
    with reading(path):
        fields: dict[str, Any] = json.loads(path.read_bytes())
        is_newer = fields["format_version"] > FORMAT_VERSION
    if is_newer:
        raise ValueError(
            f"{path} has format version {fields['format_version']}, and this Skate reads up to {FORMAT_VERSION}. "
            "Upgrade Skate."
        )
    return fields


def read_tensors(path: Path) -> Any:
    with reading(path):
        return torch.load(path, map_location="cpu", weights_only=True)


def write_code(path: Path, values: Mapping[str, Any]) -> None:
    """Pickle each value by itself. One that cannot be pickled must not cost the checkpoint its weights."""
    pickles = {}
    for name, value in values.items():
        try:
            pickles[name] = cloudpickle.dumps(value)
        except Exception as error:
            logger.warning("The checkpoint lacks %s (%r). Build the algorithm, and call restore().", name, error)
            pickles[name] = b""
    if pickles:
        path.write_bytes(pickle.dumps(pickles))


def read_code(path: Path, name: str) -> Any:
    """Like any pickle, it can run code."""
    try:
        return pickle.loads(pickle.loads(path.read_bytes())[name])
    except Exception as error:
        raise ValueError(
            f"Cannot load {name} from {path} ({error!r}). Make its module importable, or build the algorithm yourself "
            "and call restore(), which reads no code."
        ) from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"Cannot read {path}, which is missing or damaged ({error!r}). Use another checkpoint."
        ) from error


def as_data(value: Any) -> Any:
    """The value as JSON would give it back. NumPy's numbers, which search spaces may give, become Python's."""
    return json.loads(json.dumps(value, default=lambda number: number.item()))
